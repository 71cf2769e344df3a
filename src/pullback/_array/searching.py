"""Finding, choosing and ordering elements."""

import math
from typing import Any, NamedTuple, overload

from pullback._array.arguments import (
    along_or_flat,
    axis_of,
    check_choice,
    check_kind,
    check_ndim,
    peek_type,
    size_of,
    valid_shape,
)
from pullback._array.indexing import take
from pullback._array.reductions import nonempty
from pullback._array.selection import coordinates, true_places
from pullback._control.loop import while_
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Size
from pullback._primitives import arithmetic as ops
from pullback._primitives import reductions, sorting
from pullback._primitives.indexing import check_index, gather, take_along
from pullback._primitives.reductions import attains, first_true, keep_dims, max_, min_
from pullback._primitives.views import concat, iota_along, narrow, reshape, zeros
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT, KIND
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import SCALAR_KIND, node_of, promote_operands
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Tensor, wrap


@overload
def where(condition: Any, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Tensor | tuple[Tensor, ...]:
    """`x1` where `condition` holds, and `x2` elsewhere. With neither, it is `nonzero`.

    A NaN or infinity in the branch that is not taken does not reach the gradient.
    """
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise ValueError("where: needs both branches, or neither")
    return wrap(ops.where.bind((node_of(condition, dtypes.bool_), *promote_operands(x1, x2))))


def _arg_extreme(operation: str, op: reductions.Reduce, x: Any, axis: Any, keep: bool) -> Tensor:
    node = check_kind(operation, node_of(x), "biuf")
    node, axes = nonempty(operation, axis, node)
    line, axis = along_or_flat(operation, node, axis)
    index = first_true(attains(line, op(line, [axis], True)), axis)
    return wrap(reshape(index, keep_dims(node.shape, axes)) if keep else index)


def argmax(
    x: Any,
    /,
    axis: int | None = None,
    *surplus: Unexpected,
    keepdims: bool = False,
    **foreign: Unexpected,
) -> Tensor:
    """The index of the first largest element along `axis`. By default `x` is flattened."""
    if surplus or foreign:
        refuse_keywords(argmax, foreign)
    return _arg_extreme("argmax", max_, x, axis, keepdims)


def argmin(
    x: Any,
    /,
    axis: int | None = None,
    *surplus: Unexpected,
    keepdims: bool = False,
    **foreign: Unexpected,
) -> Tensor:
    """The index of the first smallest element along `axis`. By default `x` is flattened."""
    if surplus or foreign:
        refuse_keywords(argmin, foreign)
    return _arg_extreme("argmin", min_, x, axis, keepdims)


def nonzero(x: Any, /, **foreign: Unexpected) -> tuple[Tensor, ...]:
    """The indices of the nonzero elements, one tensor for each axis."""
    if foreign:
        refuse_keywords(nonzero, foreign)
    mask = check_ndim("nonzero", node_of(x, dtypes.bool_), 1)
    return tuple(map(wrap, coordinates(true_places(mask), mask.shape)))


def flatnonzero(x: Any, /) -> Tensor:
    """The indices of the nonzero elements of the flattened `x`."""
    return wrap(true_places(node_of(x, dtypes.bool_)))


def argwhere(x: Any, /) -> Tensor:
    """The indices of the nonzero elements, one row for each."""
    mask = node_of(x, dtypes.bool_)
    places = true_places(mask)
    columns = concat(coordinates(reshape(places, (places.size, 1)), mask.shape), 1)
    return wrap(narrow(columns, 1, 0, mask.ndim))


def unravel_index(indices: Any, /, shape: Any) -> tuple[Tensor, ...]:
    """Row-major positions in a tensor of `shape`, as one index for each axis."""
    shape = valid_shape("unravel_index", shape)
    places = check_index(
        check_kind("unravel_index", node_of(indices), "iu"), math.prod(shape), False
    )
    return tuple(map(wrap, coordinates(places, shape)[: len(shape)]))


def order_along(x: Node, axis: int, descending: bool = False) -> Node:
    """The stable order. Complex numbers go by their real parts, then by their imaginary parts."""
    if not ops.is_complex(x):
        return sorting.argsort(x, axis, descending)
    minor = sorting.argsort(ops.imag(x), axis, descending)
    major = take_along(ops.where(ops.isnan(x), math.nan, ops.real(x)), minor, axis)
    return take_along(minor, sorting.argsort(major, axis, descending), axis)


def sort_along(x: Node, axis: int, descending: bool = False) -> Node:
    if ops.is_complex(x):
        return take_along(x, order_along(x, axis, descending), axis)
    return sorting.sort(x, axis, descending)


def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    *surplus: Unexpected,
    descending: bool = False,
    stable: bool = True,
    **foreign: Unexpected,
) -> Tensor:
    """The indices that sort `x` along `axis`. It is always stable, and NaN counts as largest."""
    if surplus or foreign:
        refuse_keywords(argsort, foreign)
    return wrap(order_along(*along_or_flat("argsort", node_of(x), axis), descending))


def sort(
    x: Any,
    /,
    axis: int | None = -1,
    *surplus: Unexpected,
    descending: bool = False,
    stable: bool = True,
    **foreign: Unexpected,
) -> Tensor:
    """`x` sorted along `axis`. It is always stable, and NaN counts as largest."""
    if surplus or foreign:
        refuse_keywords(sort, foreign)
    return wrap(sort_along(*along_or_flat("sort", node_of(x), axis), descending))


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(
    x: Any,
    /,
    k: int,
    axis: int = -1,
    *surplus: Unexpected,
    largest: bool = True,
    **foreign: Unexpected,
) -> TopK:
    """The `k` largest or smallest elements along `axis`, the most extreme first, and their indices.

    Returns:
        A named tuple `(values, indices)`, each of length `k` along `axis`.

    Raises:
        ValueError: If `k` is negative, or more than that axis holds.

    >>> values, indices = pb.topk(pb.asarray([3, 9, 1, 7]), 2)
    >>> values.tolist(), indices.tolist()
    ([9, 7], [1, 3])
    """
    if surplus or foreign:
        refuse_keywords(topk, foreign)
    node, k = check_kind("topk", node_of(x), "biuf"), size_of("topk", k, "k")
    axis = axis_of("topk", axis, node.shape)
    if not 0 <= k <= node.shape[axis]:
        raise ValueError(f"topk: cannot take {k} elements along axis {axis} of shape {node.shape}")
    index = sorting.argsort(node, axis, largest, k)
    return TopK(wrap(take_along(node, index, axis)), wrap(index))


def _precedes(a: Node, b: Node) -> Node:
    """Where `a` sorts strictly before `b`."""
    if ops.is_complex(a):
        (x, y), (u, v) = ((ops.real(z), ops.imag(z)) for z in (a, b))
        before = ops.where(ops.equal(x, u), ops.less(y, v), ops.less(x, u))
    else:
        before = ops.less(a, b)
    if a.dtype not in INEXACT:
        return before
    return ops.where(ops.isnan(a), False, ops.bitwise_or(before, ops.isnan(b)))


def insertion_points(line: Node, values: Node, right: bool) -> Node:
    """How many elements of the sorted `line` precede each value, or do not follow it if `right`.

    Several lines, along the last axis, broadcast against the values.
    """
    # The answer lies from `start` to `start + span`.
    start, span = zeros(values.shape, dtypes.int64), line.shape[-1]

    def advance(start: Node, half: Node | int) -> Node:
        last = half - 1 if isinstance(half, int) else ops.subtract(half, 1)
        stack = [iota_along(line.shape[:-1], axis) for axis in range(line.ndim - 1)]
        probe = gather(line, [*stack, ops.add(start, last)], range(line.ndim))
        if right:
            return ops.where(_precedes(values, probe), start, ops.add(start, half))
        return ops.where(_precedes(probe, values), ops.add(start, half), start)

    def step(state: list[Node]) -> list[Node]:
        half = ops.maximum(ops.right_shift(state[1], 1), 1)
        return [advance(state[0], half), ops.subtract(state[1], half)]

    if type(span) is Size:  # the number of steps is not known, so they cannot be unrolled
        line, values = ops.stop_gradient(line), ops.stop_gradient(values)
        state = [start, constant(span, dtypes.int64)]
        return while_(lambda state: ops.less(0, state[1]), step, state, [line, values])[0]
    while span:
        start = advance(start, half := max(span // 2, 1))
        span -= half
    return beside(start, line, values)


def searchsorted(
    x1: Any, x2: Any, /, side: str = "left", sorter: Any = None, **foreign: Unexpected
) -> Tensor:
    """Where to insert `x2` into the sorted vector `x1`: before its equals, or after ("right")."""
    if foreign:
        refuse_keywords(searchsorted, foreign)
    check_choice("searchsorted", "side", side, "left", "right")
    line, values = comparable(x1, x2)
    check_ndim("searchsorted", line, 1, 1)
    if sorter is not None:
        line = node_of(take(line, sorter))
    return wrap(insertion_points(line, values, side == "right"))


def comparable(x1: Any, x2: Any) -> list[Node]:
    """`promote_operands`, but it neither rounds integers to a narrow float nor refuses numbers."""
    kinds = [SCALAR_KIND.get(type(x)) or KIND[peek_type(x).dtype] for x in (x1, x2)]
    if not set(kinds) & set("fc"):
        return promote_operands(node_of(x1), node_of(x2))
    if set(kinds) & set("iu"):
        wide = dtypes.complex128 if "c" in kinds else dtypes.float64
        return [node_of(x1, wide), node_of(x2, wide)]
    return promote_operands(x1, x2)
