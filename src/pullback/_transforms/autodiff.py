"""Forward mode applies each primitive's rule. Reverse mode transposes what that gives."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from pullback._ir.node import (
    PICK,
    Node,
    Params,
    Primitive,
    Step,
    Tangents,
    placeholder,
    walk,
)
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.source import attributed_to, inherited
from pullback._primitives.arithmetic import add, cast, convert
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import (
    HigherOrder,
    Pullback,
    find_active_outputs,
    inline_calls,
)
from pullback._primitives.masks import Mask, cut, dense, present, select_masked, spread
from pullback._primitives.reductions import sum_to
from pullback._primitives.squares import RECALLED, smooth_squares
from pullback._primitives.views import is_zero, zeros
from pullback._support.dtypes import INEXACT, accumulator_type, bool_
from pullback._support.ordering import sort_depth_first


class Dual(NamedTuple):
    primal: Node
    tangent: Node | None


class Adjoint:
    """The pullback of a loop or branch. It adds to the totals of the inputs that it `holds`, and so
    costs no more than the elements that it touches.

    `pull` takes the cotangents and those totals, and also gives the inputs that it restored, by
    result. The masks are over the active inputs.
    """

    def __init__(
        self,
        pull: Callable[[Tangents, Tangents], tuple[Tangents, dict[int, Node]]],
        results: int,
        holds: Mask,
        overwrites: Mask,
    ) -> None:
        self._pull, self._results, self.holds, self.overwrites = pull, results, holds, overwrites
        self._restored: dict[int, Node] | None = None

    def __call__(self, cotangents: Tangents, totals: Tangents = ()) -> Tangents:
        parts, self._restored = self._pull(cotangents, totals or [None] * sum(self.holds))
        return parts

    def find_restored(self, result: int) -> Node:
        """From the latest call, or else from one with no cotangents."""
        if self._restored is None:
            self([None] * self._results)
        return (self._restored or {})[result]


class _KnownByAdjoint(Primitive):
    """A linear map of which only the adjoint is known. Transposing it removes it."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return params[0], None


_KNOWN_BY_ADJOINT = _KnownByAdjoint("linear")


def by_adjoint(step: Step, seeds: Tangents, back: Pullback) -> Tangents:
    reached = step.op.influence(present(seeds), step.params)
    if reached is None or not any(reached):
        return [None] * len(step.shape)
    tangents = emit(_KNOWN_BY_ADJOINT, [t for t in seeds if t], step.shape, back)
    return spread(select_masked(tangents, reached), reached)


def differentiate(step: Step, operands: list[Dual], reverse: bool) -> Any:
    """One step's results with their tangents."""
    inputs, seeds = [x.primal for x in operands], [x.tangent for x in operands]
    if step.op is RECALLED:
        return Dual(inputs[0], seeds[1])
    if step.dtype is not None:
        node = replay(step, inputs)
        smooth = step.op.smooth and step.dtype in INEXACT and any(seeds)
        return Dual(node, step.op.jvp(node, seeds) if smooth else None)
    tangents_out: Tangents
    if not (step.op.smooth and any(seeds)):
        outputs = replay(step, inputs)
        tangents_out = [None] * len(outputs)
    elif not isinstance(step.op, HigherOrder):
        assert isinstance(step.op, ExternCall)
        outputs = replay(step, inputs)
        own = reverse and step.op.pullback(inputs, outputs, present(seeds), step.params)
        tangents_out = (
            by_adjoint(step, seeds, own)
            if own
            else step.op.jvp_all(inputs, outputs, seeds, step.params)
        )
    elif reverse:
        outputs, back = step.op.vjp_rule(inputs, present(seeds), step.params)
        tangents_out = by_adjoint(step, seeds, back)
    else:
        outputs, tangents_out = step.op.jvp_rule(inputs, seeds, step.params)
    return [
        Dual(y, t if y.dtype in INEXACT else None)
        for y, t in zip(outputs, tangents_out, strict=True)
    ]


def jvp(
    program: Program, primals: Sequence[Node], tangents: Tangents, reverse: bool = False
) -> tuple[list[Node], list[Node | None]]:
    """The outputs of `program` and their tangents, which are to be transposed if `reverse`."""

    smooth = smooth_squares(inline_calls(program), present(tangents))
    duals = smooth.interpret(
        list(map(Dual, primals, tangents)), partial(differentiate, reverse=reverse)
    )
    return [x.primal for x in duals], [x.tangent for x in duals]


def accumulate(total: Node | None, part: Node) -> Node:
    """Add a cotangent. Half types lose small terms, so their sum stays in float32 until cast."""
    if total is None:
        return part
    total, part = widen(total), widen(part)
    sparse = part.op.add_into(part, total, add) or total.op.add_into(total, part, add)
    return sparse or add(total, part)


def widen(x: Node) -> Node:
    """`x` in its accumulator type. A few writes to zeros stay in that sparse form."""
    if (wide := accumulator_type(x.dtype)) is x.dtype:
        return x
    if x.op is convert and x.inputs[0].dtype is wide:
        return x.inputs[0]
    if x.op.overwrites and is_zero(x.inputs[0]):
        return x.op.bind((zeros(x.shape, wide), cast(x.inputs[1], wide), *x.inputs[2:]), x.params)
    return cast(x, wide)


def start_totals(totals: Tangents, primals: Sequence[Node]) -> list[Node]:
    """The initial accumulators for the cotangents of a loop's invariant inputs."""
    pairs = zip(totals, primals, strict=True)
    return [
        widen(total) if total else zeros(x.shape, accumulator_type(x.dtype)) for total, x in pairs
    ]


def _spread_forward(marked: set[Node], order: Sequence[Node]) -> None:
    for node in order:
        if not marked.isdisjoint(node.inputs):
            marked.add(node)


class _Totals:
    """The cotangents so far. A few elements wait for a dense part, to be added to it in place."""

    def __init__(self) -> None:
        self.dense: dict[Node, Any] = {}
        self._sparse: dict[Node, list[Node]] = {}

    def add(self, node: Node, part: Node) -> None:
        if part.op.overwrites and is_zero(part.inputs[0]):
            self._sparse.setdefault(node, []).append(part)
        else:
            self.dense[node] = accumulate(self.dense.get(node), part)

    def pop(self, node: Node) -> Any:
        total = reduce(accumulate, self._sparse.pop(node, ()), self.dense.pop(node, None))
        return total if total is None or node.dtype is None else cast(total, node.dtype)


def _put_reads_first(order: list[Node], linear: set[Node]) -> list[Node]:
    """An update's adjoint then gives a tensor its dense cotangent before any loop adds to that."""
    order = [node for node in order if node in linear]
    loops: dict[Node, list[Node]] = {}
    for node in (node for node in order if node.op is _KNOWN_BY_ADJOINT):
        for x in node.inputs:
            loops.setdefault(x, []).append(node)

    def list_readers(node: Node) -> list[Node]:
        is_loop = node.op is _KNOWN_BY_ADJOINT and isinstance(node.params[1], Adjoint)
        bases = (
            select_masked(node.inputs, node.params[1].overwrites)
            if is_loop
            else node.inputs[: node.op.overwrites]
        )
        return [reader for x in bases for reader in loops.get(x, ())]

    needs = {node: [x for x in node.inputs if x in linear] for node in order}
    return sort_depth_first(order, needs, list_readers) if loops else order


def transpose(
    inputs: Sequence[Node], outputs: Tangents, cotangents: Tangents, start: Tangents | None = None
) -> list[Node | None]:
    """Apply the adjoint of the linear graph from `inputs` to `outputs`, and add that to `start`."""
    linear, totals = set(inputs), _Totals()
    order = walk(filter(None, outputs))
    _spread_forward(linear, order)

    def credit(nodes: Tangents, parts: Tangents) -> None:
        for node, part in zip(nodes, parts, strict=False):
            if part is not None and node in linear:
                totals.add(node, sum_to(part, node.shape))

    credit(inputs, start or ())
    credit(outputs, cotangents)
    with attributed_to(None):
        for node in reversed(order if start is None else _put_reads_first(order, linear)):
            inherited.source = node.source
            if not node.inputs or (total := totals.pop(node)) is None:
                continue
            if node.op is PICK:
                (whole,) = node.inputs
                totals.dense.setdefault(whole, [None] * len(whole.shape))[node.params[0]] = total
            elif node.op is _KNOWN_BY_ADJOINT and isinstance(back := node.params[1], Adjoint):
                held = [totals.dense.pop(x, None) for x in select_masked(node.inputs, back.holds)]
                credit(node.inputs, back(total, held))
            else:
                credit(node.inputs, _adjoint(node, total, tuple(x in linear for x in node.inputs)))
    return list(map(totals.pop, inputs))


def _adjoint(node: Node, cotangent: Any, linear: Mask) -> Tangents:
    if node.op is _KNOWN_BY_ADJOINT:
        back: Pullback = node.params[1]
        return back(cotangent)
    if isinstance(node.op, HigherOrder):  # a linear map has the same adjoint everywhere, so at 0
        origin = [
            zeros(*x.type) if varies else x for x, varies in zip(node.inputs, linear, strict=True)
        ]
        return spread(node.op.vjp_rule(origin, linear, node.params)[1](cotangent), linear)
    return node.op.transpose(node, cotangent, linear)


@memoize_on_program
def jvp_program(program: Program, active: Mask, wanted: Mask) -> Program:
    """(inputs, tangents of the active ones) -> (outputs, tangents of the wanted ones)."""

    def body(nodes: list[Node]) -> list[Node]:
        primals, tangents = cut(nodes, len(active))
        outputs, tangents_out = jvp(program, primals, spread(tangents, active))
        return [*outputs, *dense(tangents_out, outputs, wanted)]

    return Program.build([*program.inputs, *select_masked(program.inputs, active)], body)


@memoize_on_program
def vjp_program(program: Program, active: Mask, given: Mask) -> Program:
    """(inputs, cotangents of the given outputs) -> (outputs, cotangents of the active inputs)."""

    def body(nodes: list[Node]) -> list[Node]:
        primals, cotangents = cut(nodes, len(active))
        seeds = [placeholder(*type_) for type_ in select_masked(program.inputs, active)]
        outputs, tangents_out = jvp(program, primals, spread(seeds, active), reverse=True)
        cotangents_in = transpose(seeds, tangents_out, spread(cotangents, given))
        return [*outputs, *dense(cotangents_in, seeds, present(seeds))]

    return Program.build([*program.inputs, *select_masked(program.results, given)], body)


def vjp_through(
    program: Program, inputs: Sequence[Node], active: Mask, cotangents: Tangents
) -> list[Node]:
    """The cotangents of the active inputs, computing `program` again on the way."""
    vjp = vjp_program(program, active, present(cotangents))
    return inline_calls(vjp).apply(*inputs, *filter(None, cotangents))[len(program.outputs) :]


def jvp_through(
    program: Program,
    inputs: Sequence[Node],
    tangents: Tangents,
    wrap: Callable[[Program, list[Node]], list[Node]],
) -> tuple[list[Node], Tangents]:
    """The outputs of `program` and their tangents, from one node that `wrap` makes."""
    wanted = find_active_outputs(program, present(tangents))
    joint = jvp_program(program, present(tangents), wanted)
    outputs, tangents_out = cut(wrap(joint, [*inputs, *filter(None, tangents)]), len(wanted))
    return outputs, spread(tangents_out, wanted)


@memoize_on_program
def split(program: Program, inputs: int, outputs: int) -> tuple[Program, Program]:
    """Partial evaluation: cut `program` into what its first inputs determine, and the rest.

    The first half gives the first outputs and then the residuals. The second half takes the
    residuals and then the other inputs.
    """
    nodes = [placeholder(*type_) for type_ in program.inputs]
    early, late = cut(inline_calls(program).apply(*nodes), outputs)
    order = walk([*early, *late])
    later = set(nodes[inputs:])
    _spread_forward(later, order)
    if not later.isdisjoint(early):  # a loop that carries primals and tangents together
        still = [zeros(*x.type) for x in nodes[inputs:]]
        early = inline_calls(program).apply(*nodes[:inputs], *still)[:outputs]
    # Views and constants cost nothing to make again, and would cost memory to keep.
    later.update(n for n in order if not n.flags or (n.op.view and n.op is not PICK))
    residuals = [n for n in walk(late, lambda n: n not in later) if n not in later]
    # Each data-dependent size passes to the second half in the shape of an empty tensor.
    found = sorted(inline_calls(program).bound, key=lambda name: name.serial)
    residuals += (zeros((name.size, 0), bool_) for name in found)
    first = Program.of(nodes[:inputs], [*early, *residuals])
    second = [*residuals, *nodes[inputs:]]
    return first, Program.of(second, late, walk(late, set(second).__contains__))
