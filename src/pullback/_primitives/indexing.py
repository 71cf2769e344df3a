"""Reading and writing at indices that are tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import CONSTANT, Node, Params, Primitive, Step, Tangents, Type, constant
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim, Shape
from pullback._ir.source import Source
from pullback._primitives.arithmetic import (
    add,
    bitwise_invert,
    cast,
    chain,
    divide,
    equal,
    maximum,
    minimum,
    mul_no_nan,
    multiply,
    subtract,
    where,
)
from pullback._primitives.elementary import power
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.reductions import attains, first_true
from pullback._primitives.views import (
    all_batched,
    broadcast,
    full,
    iota,
    iota_along,
    is_zero,
    move_axis,
    or_zeros,
    positions,
    raise_rank,
    reshape,
    shift_axes,
    without,
    zeros,
)
from pullback._support import dtypes


class Failure(NamedTuple):
    """What a failed check raises. The message may name the {index} and the {size}."""

    kind: type[Exception]
    message: str

    def error(self, index: int, size: int, source: Source) -> Exception:
        return self.kind(f"{self.message.format(index=index, size=size)}, at {source.quote()}")


OUT_OF_RANGE = Failure(IndexError, "index {index} is out of bounds for size {size}")


class CheckIndex(Elementwise):
    """An int64 index as a position from 0. It raises unless `lowest <= index < size`."""

    sized, fallible = (0, 1), True

    def __call__(self, *operands: Any) -> Node:
        index, size, wraps = operands
        if index.dtype is dtypes.uint64:  # a huge value must not wrap round to a valid one
            index = minimum(index, (1 << 63) - 1)
        return self.bind((cast(index, dtypes.int64),), (size, -size if wraps else 0, OUT_OF_RANGE))

    def numpy(self, step: Step) -> Callable[..., Any]:
        size, lowest, failure = step.params

        def check(index: Any) -> Any:
            bad = (index < lowest) | (index >= size)
            if bad.any():
                raise failure.error(np.asarray(index)[bad][0], size, step.source)
            return np.where(index < 0, index + size, index)

        return check


check_index = CheckIndex("check_index", np.asarray, "i")


def ensure(holds: Node, x: Node, failure: Failure, harmless: bool = False) -> Node:
    """`x`, but computing it, or a derivative through it, raises unless `holds` everywhere.

    If a bad `x` is `harmless` to what reads it, that need not wait, and `x` is not copied.
    """
    checked = check_index.bind((cast(bitwise_invert(holds), dtypes.int64),), (1, 0, failure))
    return where(equal(checked, 0), x, x if harmless else 0)


def size_in(index: Node) -> Dim | None:
    """The value of an int64 scalar that is a constant or a size."""
    if index.op is not CONSTANT or index.shape or index.dtype is not dtypes.int64:
        return None
    return index.params[0] if index.value is None else int(index.value)


def selection_shape(shape: Shape, indices: Sequence[Node], axes: Sequence[int]) -> Shape:
    """The axes of the broadcast indices, then the axes that are not indexed."""
    return (*broadcast_shapes("index", *(i.shape for i in indices)), *without(shape, axes))


def _move_indexed_first(x: Any, axes: Sequence[int]) -> Any:
    return x.transpose(*axes, *without(range(x.ndim), axes))


def _batch_indices(
    indices: Sequence[Node], batched: Sequence[bool], size: Dim
) -> tuple[Node, list[Node]]:
    """The index of each batch element, and the indices, all ready to broadcast together."""
    pairs = list(zip(indices, batched, strict=True))
    ndim = 1 + max(index.ndim - has for index, has in pairs)
    element = iota_along((size, *[1] * (ndim - 1)), 0)
    return element, [raise_rank(index, ndim) if has else index for index, has in pairs]


class Gather(Primitive):
    """Reads `x` at valid int64 indices, one for each of `axes`. See `selection_shape`."""

    def __call__(self, x: Node, indices: Sequence[Node], axes: Sequence[int]) -> Node:
        return self.bind((x, *indices), (tuple(axes),))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return selection_shape(inputs[0].shape, inputs[1:], params[0]), inputs[0].dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda x, *indices: _move_indexed_first(x, step.params[0])[indices]

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and gather(tangents[0], node.inputs[1:], node.params[0])

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        x, *indices = node.inputs
        return [scatter(zeros(*x.type), cotangent, indices, node.params[0], add)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        (x, *indices), (axes,) = inputs, params
        if not any(batched[1:]):
            return move_axis(gather(x, indices, shift_axes(axes)), max(i.ndim for i in indices), 0)
        size = inputs[batched.index(True)].shape[0]
        element, indices = _batch_indices(indices, batched[1:], size)
        if batched[0]:
            return gather(x, [element, *indices], (0, *shift_axes(axes)))
        return gather(x, indices, axes)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return math.prod(step.shape)


class Scatter(Primitive):
    """`x` with the elements that `gather` would read combined with `new`, one after another.

    `combine` is `add`, `multiply`, `maximum` or `minimum`; None overwrites, so the last wins.
    """

    overwrites = True

    def __call__(
        self,
        x: Node,
        new: Node,
        indices: Sequence[Node],
        axes: Sequence[int],
        combine: Elementwise | None = None,
    ) -> Node:
        new = broadcast(new, selection_shape(x.shape, indices, axes))
        if x.dtype in dtypes.HALF and combine in (add, multiply) and may_repeat(indices):
            return _scatter_in_float32(x, new, indices, axes, combine)
        return self.bind((x, new, *indices), (tuple(axes), combine))

    def numpy(self, step: Step) -> Callable[..., Any]:
        axes, combine = step.params

        def write(x: Any, new: Any, *indices: Any) -> Any:
            if combine:
                combine.function.at(_move_indexed_first(x, axes), indices, new)
            else:  # NumPy follows the strides, and only this order lets the last one win
                places = tuple(np.array(i, order="C") for i in np.broadcast_arrays(*indices))
                _move_indexed_first(x, axes)[places] = np.asarray(new, order="C")
            return x

        return write

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, new, *indices), (axes, combine) = node.inputs, node.params
        dx, dnew = or_zeros(tangents[0], x), or_zeros(tangents[1], new)
        if combine is None or combine is add:
            return scatter(dx, dnew, indices, axes, combine)
        if combine is multiply:
            dx = (chain if tangents[1] else mul_no_nan)(
                dx, scatter(full(x.shape, 1, x.dtype), new, indices, axes, multiply)
            )
            others = mul_no_nan(gather(x, indices, axes), _other_factors(node))
            return scatter(dx, chain(dnew, others), indices, axes, add)
        assert combine in (maximum, minimum)
        stays, wins = attains(x, node), attains(new, gather(node, indices, axes))
        count = scatter(cast(stays, x.dtype), cast(wins, x.dtype), indices, axes, add)
        total = scatter(where(stays, dx, 0), where(wins, dnew, 0), indices, axes, add)
        return mul_no_nan(total, divide(1, count))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (x, _, *indices), (axes, combine) = node.inputs, node.params
        read = gather(cotangent, indices, axes)
        if combine is add:
            return [cotangent, read]
        if combine is not None:
            return super().transpose(node, cotangent, linear)
        if may_repeat(indices):
            read = where(_last_writes(x, indices, axes), read, 0)
        return [scatter(cotangent, constant(0, x.dtype), indices, axes), read]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        (x, new, *_), (axes, combine) = all_batched(inputs, batched), params
        if not any(batched[2:]):
            new = move_axis(new, 0, max(index.ndim for index in inputs[2:]))
            return self.bind((x, new, *inputs[2:]), (shift_axes(axes), combine))
        element, indices = _batch_indices(inputs[2:], batched[2:], x.shape[0])
        return self.bind((x, new, element, *indices), ((0, *shift_axes(axes)), combine))

    def add_into(self, node: Node, total: Node, add: Callable[[Node, Node], Node]) -> Node | None:
        if node.params[1] is add and is_zero(node.inputs[0]):
            return self.bind((total, *node.inputs[1:]), node.params)
        return None

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[1])


class StandIn(Primitive):
    """Its second input. Once batched, an element for which the first is false takes another's."""

    def __call__(self, live: Node, x: Node) -> Node:
        return x if x.op is CONSTANT else self.bind((live, x))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return inputs[1].type

    def lend(self, live: Node, x: Node) -> Node:
        """For a batch of both."""
        if live.shape[0] == 0:
            return x
        return gather(x, [where(live, iota(live.shape[0]), first_true(live, 0))], [0])


gather, scatter, stand_in = Gather("gather"), Scatter("scatter"), StandIn("stand_in")


def may_repeat(indices: Sequence[Node]) -> bool:
    """Whether two writes may meet. They cannot if each axis of the selection has its own range."""
    shape = broadcast_shapes("index", *(index.shape for index in indices))
    covered = {_find_range_axis(index) for index in indices}
    return any(size != 1 and axis not in covered for axis, size in enumerate(shape, -len(shape)))


def _find_range_axis(index: Node) -> int | None:
    """The axis, from the end, along which it is a range plus a scalar, if it is that."""
    long = [axis for axis, size in enumerate(index.shape, -index.ndim) if size != 1]
    while index.op is reshape or (index.op is add and 1 in (x.size for x in index.inputs)):
        index = next((x for x in index.inputs if x.size != 1), index.inputs[0])
    return long[0] if index.op is iota and index.params[2] != 0 and len(long) == 1 else None


def last_turns(x: Node, indices: Sequence[Node], axes: Sequence[int]) -> Node:
    """For each write of a scatter, the number of the last one to the same place."""
    turn, places = positions(selection_shape((), indices, ())), range(len(axes))
    count = turn.size  # not every GPU can update 64 bits at once
    dtype = dtypes.int32 if type(count) is int and count < 1 << 31 else dtypes.int64
    board = zeros((x.shape[axis] for axis in axes), dtype)
    latest = scatter(board, cast(turn, dtype), indices, places, maximum)
    return cast(gather(latest, indices, places), dtypes.int64)


def _last_writes(x: Node, indices: Sequence[Node], axes: Sequence[int]) -> Node:
    """Which writes of a scatter are not overwritten by a later one."""
    last = last_turns(x, indices, axes)
    survives = equal(last, positions(last.shape))
    return reshape(survives, (*last.shape, *[1] * (x.ndim - len(axes))))


def _scatter_in_float32(
    x: Node, new: Node, indices: Sequence[Node], axes: Sequence[int], combine: Elementwise
) -> Node:
    """A scatter of a half type that rounds once. In bfloat16, adding ones would stop at 256."""
    new = cast(new, dtypes.float32)
    if is_zero(x):
        return cast(scatter(zeros(x.shape, new.dtype), new, indices, axes, combine), x.dtype)
    # The writes to each place are pooled first, so as not to widen the whole of `x`.
    last = last_turns(x, indices, axes)
    pools = full((last.size, *without(x.shape, axes)), int(combine is multiply), new.dtype)
    pooled = gather(scatter(pools, new, [last], [0], combine), [last], [0])
    total = combine(cast(gather(x, indices, axes), new.dtype), pooled)
    return scatter(x, cast(total, x.dtype), indices, axes)


def _other_factors(node: Node) -> Node:
    """For each factor of a multiplying scatter, the product of the others at its place.

    It keeps zeros apart, so as not to divide by them. Where three or more zeros meet, it is
    exact up to the second derivative, and the power of 1.5 makes any higher one infinite.
    """
    (x, new, *indices), (axes, _) = node.inputs, node.params

    def pool(values: Node, combine: Elementwise) -> Node:
        start = full(x.shape, int(combine is multiply), values.dtype)
        return gather(scatter(start, values, indices, axes, combine), indices, axes)

    zero = equal(new, 0)
    nonzeros, nils, ones = where(zero, 1, new), where(zero, new, 0), cast(zero, dtypes.int64)
    other_zeros = subtract(pool(ones, add), ones)
    others = subtract(pool(nils, add), nils)
    lone_zero = where(equal(other_zeros, 1), others, power(others, 1.5))
    rest = divide(pool(nonzeros, multiply), nonzeros)
    return mul_no_nan(rest, where(equal(other_zeros, 0), 1, lone_zero))


def take_along(x: Node, index: Node, axis: int) -> Node:
    """`x` at `index` along one axis, and at the same position along the others."""
    indices = [index if other == axis else iota_along(x.shape, other) for other in range(x.ndim)]
    return gather(x, indices, range(x.ndim))
