"""`scan`, `while_loop` and `cond`."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback._graph import dtypes
from pullback._graph.node import Node, describe, placeholder
from pullback._graph.sizes import Dim
from pullback._primitives.arithmetic import cast
from pullback._primitives.views import narrow, reshape
from pullback._tensor.boundary import (
    Slot,
    Trace,
    get_slots,
    set_slots,
    sources_of,
    trace_closure,
    with_slots,
)
from pullback._tensor.conversion import SCALAR_KIND, node_of, with_scalar
from pullback._tensor.scope import assign, read
from pullback._tensor.tensor import Tensor, wrap
from pullback._tensor.trees import Flat, Structure, is_numeric, matching, rebuild
from pullback._transforms import branch, loop
from pullback._transforms.compound import cut
from pullback._transforms.scan import scan as scan_nodes

MOST_RETRACES = 8  # a scalar carry can only widen a few times


def _truth(name: str, x: Any) -> Node:
    node = node_of(x)
    if node.size != 1:
        raise TypeError(f"{name}: the condition must be one value, not {describe(*node.type)}")
    return cast(reshape(node, ()), dtypes.bool_)


class _Loop:
    """A loop's traced body. What it carries: the user's carry, then the state that it writes.

    `step(carry, x)` gives the next carry and other results.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[Any, Any], tuple[Any, Any]],
        init: Any,
        x: Structure,
        xs: Sequence[Node],
    ) -> None:
        self.name, self.slots = name, list[Slot]()
        types: dict[int, dtypes.DType] = {}  # for the Python numbers in the carry
        for _ in range(MOST_RETRACES):
            self.flat = Flat((init, get_slots(self.slots)), is_numeric)
            self.init = [node_of(leaf, types.get(i)) for i, leaf in enumerate(self.flat.leaves)]
            self.trace = self._trace(step, x, xs)
            if more := self.trace.slots():
                self.slots = self.slots + more
            elif wider := self._widened():
                types |= wider
            else:
                break
        self._check()
        self.count, self.scanned = len(self.init), len(xs)
        first = self.count + self.scanned
        self.state = [index - first for index in self.trace.written if index >= first]
        self.captured = self.trace.captured_nodes()
        self.start = self.init + [self.captured[index] for index in self.state]

    def _trace(
        self, step: Callable[[Any, Any], tuple[Any, Any]], x: Structure, xs: Sequence[Node]
    ) -> Trace:
        def run(carried: Any, x: Any) -> Any:
            (carry, extra), values = with_slots(self.slots, carried[1], lambda: step(carried[0], x))
            leaves = matching(self.flat.structure, (carry, values), f"{self.name}: the carry")
            typed = (_like(leaf, node) for leaf, node in zip(leaves, self.init, strict=True))
            return list(typed), extra

        inputs = [*self.init, *xs]
        return Trace(
            self.name,
            run,
            [self.flat.structure, x],
            inputs,
            [None] * len(inputs),
            is_result=is_numeric,
        )

    def _widened(self) -> dict[int, dtypes.DType]:
        """A Python number in the carry takes the type that the body gives it."""
        found = {}
        for index, (leaf, node) in enumerate(zip(self.flat.leaves, self.init, strict=True)):
            dtype = self.trace.program.results[index][1]
            if type(leaf) in SCALAR_KIND and dtype is not node.dtype:
                found[index] = with_scalar(dtype, SCALAR_KIND[type(leaf)])
        return {
            index: dtype for index, dtype in found.items() if dtype is not self.init[index].dtype
        }

    def _check(self) -> None:
        program = self.trace.program
        pairs = [(i, i) for i in range(len(self.init))]
        pairs += [(i, at) for at, i in enumerate(self.trace.written, self.trace.count)]
        for before, after in ((program.inputs[i], program.results[at]) for i, at in pairs):
            if before != after:
                raise TypeError(
                    f"{self.name}: the carry must keep its shape and type, but "
                    f"{describe(*before)} becomes {describe(*after)}"
                )

    def typed_init(self) -> Any:
        """The user's initial carry, with its numbers as tensors of the types that they take."""
        pairs = zip(self.flat.leaves, self.init, strict=True)
        return rebuild(
            self.flat.structure, [x if isinstance(x, Tensor) else wrap(n) for x, n in pairs]
        )[0]

    def captured_at(self, carry: Sequence[Node]) -> list[Node]:
        nodes = list(self.captured)
        for index, node in zip(self.state, carry[self.count :], strict=True):
            nodes[index] = node
        return nodes

    def apply(
        self, carry: Sequence[Node], x: Sequence[Node]
    ) -> tuple[list[Node], list[Node], list[Node]]:
        """The next carry, the other results, and the new values of the inputs that it writes."""
        outputs = self.trace.program.apply(*carry[: self.count], *x, *self.captured_at(carry))
        following, extra, writes = cut(outputs, self.count, self.trace.count - self.count)
        inputs, state = cut(writes, len(self.trace.written) - len(self.state))
        return following + state, extra, inputs

    def finish(self, final: Sequence[Node], after_one_step: Callable[[], list[Node]]) -> Any:
        """Write state back, and give the user's carry."""
        sources, written = sources_of(self.flat.leaves), self.trace.written
        # As in a Python loop, `carry += x` changes the initial tensor for as long as the body
        # hands that same tensor on, and otherwise only in the first step.
        own = [(at, i) for at, i in enumerate(written) if i < self.count and sources[i] is not None]
        once = after_one_step() if any(self.trace.returned[i] != i for _, i in own) else []
        for at, index in own:
            assign(
                self.flat.leaves[index],
                final[index] if self.trace.returned[index] == index else once[at],
            )
        for index, node in zip(self.state, final[self.count :], strict=True):
            assign(self.trace.captured[index], node)
        carry, values = rebuild(self.flat.structure, map(wrap, final))
        set_slots(self.slots, values)
        self.trace.set_plain_attributes()
        return carry


def _like(leaf: Any, node: Node) -> Any:
    """A Python number that the body returns takes the carry's type, if it can."""
    if kind := SCALAR_KIND.get(type(leaf)):
        return wrap(node_of(leaf, with_scalar(node.dtype, kind)))
    if not is_numeric(leaf):
        raise TypeError(f"the carry must stay a tensor, but it becomes {type(leaf).__name__}")
    return leaf


def _length(xs: Sequence[Node], given: int | None) -> Dim:
    lengths = {x.shape[0] if x.shape else None for x in xs} | ({given} - {None})
    if len(lengths) != 1 or None in lengths or (given or 0) < 0:
        shapes = ", ".join(str(x.shape) for x in xs) or "none"
        raise ValueError(
            f"scan: needs one length, from the leading axes of xs ({shapes}) or length={given}"
        )
    return lengths.pop()


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`. Gives the last carry and all `y`.

    It compiles to one native loop. The carry keeps its shapes and types.

    >>> total, partial = pb.scan(lambda c, x: (c + x, c + x), 0, pb.arange(4))
    >>> total.item(), partial.tolist()
    (6, [0, 1, 3, 6])
    """

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = f(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the function must return a pair, (carry, y)")
        return result[0], result[1]

    flat = Flat(xs, is_numeric)
    nodes = list(map(node_of, flat.leaves))
    steps = _length(nodes, length)
    body = _Loop(
        "scan", step, init, flat.structure, [placeholder(x.shape[1:], x.dtype) for x in nodes]
    )
    final, ys = scan_nodes(
        lambda c, x: body.apply(c, x)[:2], body.start, nodes, body.captured, steps, bool(reverse)
    )

    def after_one_step() -> list[Node]:
        if steps == 0:
            return [body.init[index] for index in body.trace.written if index < body.count]
        first = [reshape(narrow(x, 0, steps - 1 if reverse else 0, 1), x.shape[1:]) for x in nodes]
        return body.apply(body.start, first)[2]

    return body.finish(final, after_one_step), rebuild(
        body.trace.structure.children[1], map(wrap, ys)
    )


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Run `value = body_fun(value)` while `cond_fun(value)` holds, as one native loop.

    Both modes of differentiation work through it.

    >>> pb.while_loop(lambda x: x < 100, lambda x: x * 2, 1).item()
    128
    """

    def test(value: Any) -> Tensor:
        return wrap(_truth("while_loop", cond_fun(value)))

    def step(carry: Any, _: None) -> tuple[Any, None]:
        value = body_fun(carry[1])
        return (test(value), value), None

    nothing, init = Flat(None).structure, init_val
    if any(type(leaf) in SCALAR_KIND for leaf in Flat(init, is_numeric).leaves):
        init = _Loop(
            "while_loop", lambda value, _: (body_fun(value), None), init, nothing, []
        ).typed_init()
    # The test's result is carried, so that the test too may write state and draw numbers.
    body = _Loop("while_loop", step, (test(init), init), nothing, [])
    final = loop.while_(
        lambda carry: carry[0], lambda carry: body.apply(carry, [])[0], body.start, body.captured
    )

    def after_one_step() -> list[Node]:
        before = [body.init[index] for index in body.trace.written if index < body.count]
        return branch.cond(
            body.init[0],
            lambda: body.apply(body.start, [])[2],
            lambda: before,
            [*body.start, *body.captured],
        )

    return body.finish(final, after_one_step)[1]


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands)` if `pred` holds, else `false_fun(*operands)`. Only that one runs.

    Both give the same shapes and types.

    >>> pb.cond(pb.asarray(2) > 1, lambda x: x + 1, lambda x: x - 1, pb.zeros(())).item()
    1.0
    """
    test, slots = _truth("cond", pred), list[Slot]()
    numbers: list[list[Any]] = []

    def traced(f: Callable[..., Any], like: Structure | None) -> Trace:
        def run() -> Any:
            result = with_slots(slots, get_slots(slots), lambda: f(*operands))
            leaves = (
                matching(like, result, "cond: the branches")
                if like
                else Flat(result, is_numeric).leaves
            )
            numbers.append(leaves)
            return leaves if like else result

        return trace_closure("cond", run, is_result=is_numeric)

    while True:
        numbers.clear()
        yes = traced(true_fun, None)
        no = None if yes.slots() else traced(false_fun, yes.structure)
        if no and not no.slots():
            break
        slots += (no or yes).slots()
    written = {id(t.captured[i]): t.captured[i] for t in (yes, no) for i in t.written}
    nodes = {id(x): read(x) for x in (*yes.captured, *no.captured)}
    types = [_common(*pair) for pair in zip(*map(_typed, (yes, no), numbers), strict=True)]

    def side(trace: Trace, leaves: list[Any]) -> Callable[[], list[Node]]:
        def run() -> list[Node]:
            results, writes = cut(
                trace.program.apply(*(nodes[id(x)] for x in trace.captured)), trace.count
            )
            new = {
                id(trace.captured[i]): node for i, node in zip(trace.written, writes, strict=False)
            }
            results = [
                node_of(x, t) if type(x) in SCALAR_KIND else n
                for x, n, t in zip(leaves, results, types, strict=True)
            ]
            return results + [new.get(key, nodes[key]) for key in written]

        return run

    outputs = branch.cond(test, side(yes, numbers[0]), side(no, numbers[1]), nodes.values())
    for handle, node in zip(written.values(), outputs[yes.count :], strict=True):
        assign(handle, node)
    result, values = yes.result(outputs)
    set_slots(slots, values)
    yes.set_plain_attributes()
    no.set_plain_attributes()
    return result


def _typed(trace: Trace, leaves: list[Any]) -> list[tuple[Any, Any]]:
    return [
        (SCALAR_KIND.get(type(x)), type_)
        for x, type_ in zip(leaves, trace.program.results, strict=False)
    ]


def _common(first: tuple[Any, Any], second: tuple[Any, Any]) -> dtypes.DType:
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
    result: dtypes.DType = dtype
    return result
