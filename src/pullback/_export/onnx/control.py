"""Writing a program into a graph, with its loops and branches as subgraphs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pullback._control.branch import COND
from pullback._control.scan import SCAN
from pullback._export.capture import refuse
from pullback._export.onnx.emitters import emit_node, fill, flip
from pullback._export.onnx.graph import LOOP_HEAD, GraphBuilder, UnknownSizeError
from pullback._export.rewrites import UNKNOWN_SIZE
from pullback._ir.data_sizes import measure, shown_by
from pullback._ir.node import PICK, Node, Type, placeholder, walk
from pullback._ir.program import Program
from pullback._primitives.masks import cut


def _branch(g: GraphBuilder, n: Node, test: str, *operands: str) -> list[str]:
    yes, no = (partial(write_program, program=side, inputs=operands) for side in n.params)
    return g.choose(test, yes, no, n.shape)


def _scan(g: GraphBuilder, n: Node, *operands: str) -> list[str]:
    program, carried, scanned, length, reverse = n.params
    init, xs, fixed = cut(operands, carried, scanned)

    def step(inner: GraphBuilder, inputs: list[str]) -> list[str]:
        counter, goes_on, *carry = inputs
        index = inner.add("Sub", inner.scalar(length - 1), counter) if reverse else counter
        rows = [inner.add("Gather", x, index, axis=0) for x in xs]
        return [goes_on, *write_program(inner, program, [*carry, *rows, *fixed])]

    body = g.make_subgraph(
        LOOP_HEAD + program.inputs[:carried], LOOP_HEAD[1:] + program.results, step
    )
    carry, ys = cut(
        g.add_many("Loop", [g.scalar(length), "", *init], len(n.shape), body=body), carried
    )
    pairs = zip(ys, n.shape[carried:], strict=True)  # with no step, a runtime cannot know the shape
    return carry + [flip(g, g.reshape(y, shape), [0] * reverse) for y, (shape, _) in pairs]


def _repeat_while(g: GraphBuilder, n: Node, *operands: str) -> list[str]:
    (program, test, *sizes), (init, fixed) = n.params, cut(operands, len(n.shape))
    changing = [size.atom for size in sizes[0]] if sizes else []

    def run(inner: GraphBuilder, which: Program, carry: list[str]) -> list[str]:
        """The sizes of a carry that grows are read anew."""
        outer = inner.sizes
        inner.sizes = {x: name for x, name in outer.items() if x.names.isdisjoint(changing)}
        outputs, inner.sizes = write_program(inner, which, carry + fixed), outer
        return outputs

    def step(inner: GraphBuilder, inputs: list[str]) -> list[str]:
        carry = run(inner, program, inputs[2:])
        return run(inner, test, carry) + carry

    types = program.inputs[: len(init)]
    body = g.make_subgraph(LOOP_HEAD + types, LOOP_HEAD[1:] + types, step)
    results = g.add_many("Loop", ["", *run(g, test, init), *init], len(init), body=body)
    _read_sizes(g, results, n.shape)
    return results


def _read_sizes(g: GraphBuilder, values: Sequence[str], types: Sequence[Type]) -> None:
    for name, (at, axis) in shown_by(types).items():
        if name.size not in g.sizes:
            g.sizes[name.size] = g.read_size(values[at], axis)


def _write_node(g: GraphBuilder, n: Node, inputs: list[Any]) -> Any:
    if n.op is measure:
        g.sizes[n.params[0]] = g.reshape(inputs[0], [1])
    elif n.dtype is None:
        return (_branch if n.op is COND else _scan if n.op is SCAN else _repeat_while)(
            g, n, *inputs
        )
    elif n.size == 0:
        return fill(g, n)
    else:
        return inputs[0][n.params[0]] if n.op is PICK else emit_node(g, n, inputs)
    return None


def write_program(g: GraphBuilder, program: Program, inputs: Sequence[str]) -> list[str]:
    """Gives the names of its outputs."""
    _read_sizes(g, inputs, program.inputs)
    arguments = [placeholder(*type_) for type_ in program.inputs]
    outputs, nodes = program.apply_all(arguments)
    serials = {
        x: min(name.serial for name in names) for x in nodes if (names := x.op.binds(x.params))
    }
    values: dict[Node, Any] = dict(zip(arguments, inputs, strict=True))
    for node in walk([*sorted(serials, key=serials.__getitem__), *outputs]):
        if node not in values:
            try:
                values[node] = _write_node(g, node, [values[x] for x in node.inputs])
            except UnknownSizeError:
                refuse("ONNX", UNKNOWN_SIZE, node, "Give it a fixed size.")
    return [values[node] for node in outputs]
