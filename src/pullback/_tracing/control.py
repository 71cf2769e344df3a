"""`scan`, `while_loop` and `cond`."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._array.fixed_slices import retry_with_fixed_slices
from pullback._control import branch, loop
from pullback._control.dynamic_loop import scan_dynamic, while_dynamic
from pullback._control.scan import scan as scan_nodes
from pullback._ir.node import Node, Type, describe, placeholder
from pullback._ir.program import Program
from pullback._ir.shapes import as_size
from pullback._ir.sizes import Dim, Name
from pullback._primitives.arithmetic import cast
from pullback._primitives.higher_order import types_of
from pullback._primitives.masks import cut
from pullback._primitives.views import iota, narrow, reshape
from pullback._support import dtypes
from pullback._tensor.conversion import SCALAR_KIND, node_of, with_scalar
from pullback._tensor.scope import assign, identity, read
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import FlatTree, TreeDef, is_numeric, match_strictly, rebuild
from pullback._tracing.boundary import Slot, get_slots, set_slots, trace_closure, with_slots
from pullback._tracing.carry import Loop
from pullback._tracing.payloads import (
    add_leading_axis,
    find_covering_classes,
    patterns,
    payloads,
    take_axes,
    with_patterns,
)
from pullback._tracing.tree_checks import refuse_hidden


def _truth(name: str, x: Any) -> Node:
    node = node_of(x)
    if node.size != 1:
        raise TypeError(f"{name}: the condition must be one value, not {describe(*node.type)}")
    return cast(reshape(node, ()), dtypes.bool_)


def _length(xs: Sequence[Node], given: int | None) -> Dim:
    given = None if given is None else as_size("scan: length", given)
    lengths = {x.shape[0] if x.shape else None for x in xs} | ({given} - {None})
    if len(lengths) != 1 or None in lengths:
        shapes = ", ".join(str(x.shape) for x in xs) or "none"
        raise ValueError(
            f"scan: needs one length, from the leading axes of xs ({shapes}) or length={given}"
        )
    return lengths.pop()


def _run_dynamic_loop(
    run: Callable[[list[Node]], list[Node]], given: list[Node], body: Loop
) -> list[Node]:
    """Wrap a loop with data-dependent sizes in a call, which resolves them outside a trace."""
    captured = body.captured
    program = Program.build(types_of([*given, *captured]), run)
    body.captured = captured
    return call_on_tape(program, [*given, *captured])


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`, as one native loop.

    `f` is traced, not unrolled, and both modes of differentiation work through it. If the carry's
    sizes change, the steps are compiled and the loop is not.

    Args:
        init: The first carry, a tree. The carry must keep its structure, dtypes and numbers of
            axes.
        xs: A tree of tensors whose first axes have one length, or None.
        length: The number of steps. It is needed only without `xs`.
        reverse: Go from the last row to the first. Each `y` keeps the position of its `x`.

    Returns:
        `(carry, ys)`: the last carry, and every `y` stacked along a new first axis.

    Raises:
        TypeError: If `f` does not return a pair, or the carry changes its dtype or number of axes.
        ValueError: If the lengths disagree, or there is none.

    >>> total, partial = pb.scan(lambda c, x: (c + x, c + x), 0, pb.arange(4))
    >>> total.item(), partial.tolist()
    (6, [0, 1, 3, 6])
    """
    return _scan(f, init, xs, length, reverse)


def repeat(f: Callable[[Any, Tensor], Any], init: Any, counter: Name, count: Dim) -> Any:
    """Run `carry = f(carry, k)`, where `f` binds `counter` to `k`. It may be vectorised."""
    return _scan(lambda *args: (f(*args), None), init, wrap(iota(count)), None, False, counter)[0]


def _scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    counter: Name | None = None,
) -> tuple[Any, Any]:
    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = f(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the function must return a pair, (carry, y)")
        return result[0], result[1]

    refuse_hidden("scan", flat := FlatTree(xs, is_numeric))
    take_axes(flat, [0] * len(flat.leaves))
    nodes = list(map(node_of, flat.leaves))
    steps = _length(nodes, length)

    def trace() -> tuple[Loop, Sequence[Type]]:
        body = Loop("scan", step, init, flat, [placeholder(x.shape[1:], x.dtype) for x in nodes])
        return body, body.list_stacked_types()

    body, rows = retry_with_fixed_slices(trace)
    start, touched = body.begin(init), []
    types, reverse = body.types(start), bool(reverse)

    def grown(given: list[Node]) -> list[Node]:
        first, scanned, body.captured = cut(given, len(start), len(nodes))
        carry, ys = scan_dynamic(
            body.apply, first, types, scanned, rows, body.captured, steps, reverse
        )
        return carry + ys

    if body.grows:
        final, ys = cut(_run_dynamic_loop(grown, [*start, *nodes], body), len(start))
    else:
        final, ys = scan_nodes(body.apply, start, nodes, body.captured, steps, reverse, counter)
    if body.touched and steps != 0:
        first = [reshape(narrow(x, 0, steps - 1 if reverse else 0, 1), x.shape[1:]) for x in nodes]
        touched = body.touch(start, first)
    return body.finish(final, touched), rebuild(add_leading_axis(body.extra), map(wrap, ys))


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Run `value = body_fun(value)` while `cond_fun(value)` holds, as one native loop.

    Both modes of differentiation work through it, and give the derivative of the steps taken. To
    differentiate the solution of an iteration, use `optimize.fixed_point`.

    Args:
        cond_fun: Takes the value, and returns one boolean.
        init_val: The first value, a tree. It follows the rules of the carry in `scan`.

    Returns:
        The first value for which `cond_fun` is false.

    Raises:
        TypeError: If the condition has several elements, or the value changes its dtype or number
            of axes.

    >>> pb.while_loop(lambda x: x < 100, lambda x: x * 2, 1).item()
    128
    """

    def test(value: Any) -> Tensor:
        return wrap(_truth("while_loop", cond_fun(value)))

    # The test's result is carried, so that the test too may write state and draw numbers.
    def step(carry: Any, _: None) -> tuple[Any, None]:
        value = body_fun(carry[1])
        return (test(value), value), None

    unknown = wrap(node_of(False))
    body = retry_with_fixed_slices(
        lambda: Loop("while_loop", step, (unknown, init_val), FlatTree(None), [])
    )
    init = body.cast_init((unknown, init_val))[1]
    start, touched = body.begin((test(init), init_val)), []
    parts = (lambda carry: carry[0]), (lambda carry: body.apply(carry, [])[0])

    def grown(given: list[Node]) -> list[Node]:
        first, body.captured = cut(given, len(start))
        return while_dynamic(*parts, first, body.types(start), body.captured)

    final = (
        _run_dynamic_loop(grown, start, body)
        if body.grows
        else loop.while_(*parts, start, body.captured)
    )
    if body.touched:
        touched = branch.cond(
            start[0],
            lambda: body.touch(start, []),
            lambda: [start[index] for index in body.touched],
            [*start, *body.captured],
        )
    return body.finish(final, touched)[1]


class _Branch:
    """One side of a `cond`, traced. It gives a tree `like` the other side's."""

    def __init__(self, f: Callable[[], Any], slots: list[Slot], like: TreeDef | None) -> None:
        def run() -> list[Tensor]:
            result = with_slots(slots, get_slots(slots), f)
            self.structure = like or FlatTree(result, is_numeric).structure
            parts = zip(self.structure.children, result, ("result", "attributes"), strict=True)
            leaves = [
                x for s, tree, what in parts for x in match_strictly(s, tree, f"cond: the {what}")
            ]
            needed = find_covering_classes(patterns(self.structure), leaves)
            self.structure = with_patterns(self.structure, iter(needed))
            leaves = payloads("cond", needed, leaves, project=False)
            self.numbers = [x if type(x) in SCALAR_KIND else None for x in leaves]
            return [wrap(node_of(leaf)) for leaf in leaves]

        self.trace = trace = trace_closure("cond", run)
        self.inputs = trace.read_captured()
        self.written = {identity(trace.captured[i]): trace.captured[i] for i in trace.written}

    def results(self) -> list[tuple[str | None, Type]]:
        """The kind of each result that is a Python number, and the type of each."""
        kinds = (SCALAR_KIND.get(type(number)) for number in self.numbers)
        return list(zip(kinds, self.trace.program.results, strict=False))

    def apply(self, types: list[dtypes.DType], state: dict[int, Node]) -> list[Node]:
        """Its results with the given types, and then what it leaves in `state`."""
        trace = self.trace
        results, writes = cut(trace.program.apply(*self.inputs), trace.count)
        keys = (identity(trace.captured[index]) for index in trace.written)
        triples = zip(self.numbers, results, types, strict=True)
        typed = [node if x is None else node_of(x, dtype) for x, node, dtype in triples]
        return [*typed, *(state | dict(zip(keys, writes, strict=True))).values()]


def _common(first: tuple[str | None, Type], second: tuple[str | None, Type]) -> dtypes.DType:
    """The type of a result of both branches. A Python number takes the other branch's."""
    (kind, (shape, dtype)), (other_kind, (other_shape, other)) = first, second
    if kind:
        dtype = with_scalar(other, kind)
    if other_kind:
        other = with_scalar(dtype, other_kind)
    if (shape, dtype) != (other_shape, other):
        raise TypeError(
            f"cond: the branches give {describe(shape, dtype)} and {describe(other_shape, other)}"
        )
    return dtype


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred` holds, else `false_fun(*operands)`. Only that one runs.

    Use it in place of `if` where the condition is traced, as under `jit`. Both branches are traced,
    and either may assign to tensors.

    Raises:
        TypeError: If `pred` has several elements, or the branches return different shapes or
            dtypes.

    >>> pb.cond(pb.asarray(2) > 1, lambda x: x + 1, lambda x: x - 1, pb.zeros(())).item()
    1.0
    """
    test, slots = _truth("cond", pred), list[Slot]()
    while True:  # until it is known which attributes the branches replace
        yes = _Branch(lambda: true_fun(*operands), slots, None)
        if not (more := yes.trace.slots()):
            no = _Branch(lambda: false_fun(*operands), slots, yes.structure)
            if not (more := no.trace.slots()):
                break
        slots += more
    if patterns(no.structure) != patterns(yes.structure):  # both give the denser structure
        yes = _Branch(lambda: true_fun(*operands), slots, no.structure)
    ours, theirs = yes.trace.plain_settings(), no.trace.plain_settings()
    for key in ours | theirs:
        if key not in ours or key not in theirs or ours[key].structure != theirs[key].structure:
            raise TypeError(
                f"cond: the branches leave the attribute `{key[1]}` different, and it is no tensor"
            )
    types = list(map(_common, yes.results(), no.results()))
    written = yes.written | no.written
    state = {key: read(handle) for key, handle in written.items()}
    free = [*yes.inputs, *no.inputs, *state.values()]
    outputs = branch.cond(
        test, lambda: yes.apply(types, state), lambda: no.apply(types, state), free
    )
    for handle, node in zip(written.values(), outputs[len(types) :], strict=True):
        assign(handle, node)
    result, values = rebuild(yes.structure, map(wrap, outputs))
    set_slots(slots, values)
    yes.trace.set_plain_attributes()
    return result
