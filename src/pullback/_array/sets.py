"""Unique elements, and membership."""

from itertools import compress
from typing import Any, NamedTuple

from pullback._array.arguments import peek_type
from pullback._array.arithmetic import equal
from pullback._array.searching import comparable, insertion_points, order_along, sort_along
from pullback._array.selection import true_places
from pullback._control.branch import cond
from pullback._ir.node import Node
from pullback._ir.sizes import at_most
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.reductions import cumsum, max_, min_
from pullback._primitives.views import concat, full, iota, narrow, reshape, zeros
from pullback._support import dtypes
from pullback._support.dtypes import KIND
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Tensor, wrap


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(x: Any, equal_nan: bool = False, needs_order: bool = True) -> UniqueAll:
    """Sorting the values alone is quicker, if nobody will read the indices."""
    node = node_of(x)
    size = node.size
    flat = reshape(node, (size,))
    order = order_along(flat, 0)
    line = gather(flat, [order], [0]) if needs_order else sort_along(flat, 0)
    earlier = narrow(concat([zeros((1,), line.dtype), line], 0), 0, 0, size)
    differs = ops.not_equal(earlier, line)
    if equal_nan:
        differs = ops.where(ops.isnan(earlier), False, differs)
    is_first = ops.bitwise_or(ops.equal(iota(size), 0), differs)
    starts = true_places(is_first)
    ends = narrow(concat([starts, full((1,), size, dtypes.int64)], 0), 0, 1, starts.size)
    groups = ops.subtract(cumsum(ops.cast(is_first, dtypes.int64), 0), 1)
    inverse = reshape(scatter(zeros((size,), dtypes.int64), groups, [order], [0]), node.shape)
    indices = gather(order, [starts], [0])
    parts = gather(line, [starts], [0]), indices, inverse, ops.subtract(ends, starts)
    return UniqueAll(*map(wrap, parts))


def unique_all(x: Any, /) -> UniqueAll:
    """The sorted unique values, their first places, each element's place among them, and counts.

    Every NaN counts as different, here and in the other `unique_` functions.
    """
    return _unique(x)


def unique_counts(x: Any, /) -> UniqueCounts:
    """The sorted unique values, and how often each occurs."""
    found = _unique(x, needs_order=False)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The sorted unique values, and the indices into them that give back `x`."""
    found = _unique(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Tensor:
    """The sorted unique values."""
    return _unique(x, needs_order=False).values


def unique(
    x: Any,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    **foreign: Unexpected,
) -> Any:
    """NumPy's form of `unique_all`: the values, then what was asked for. All NaNs count as one."""
    if foreign:
        refuse_keywords(unique, foreign)
    values, *rest = _unique(x, True, return_index or return_inverse)
    wanted = list(compress(rest, (return_index, return_inverse, return_counts)))
    return (values, *wanted) if wanted else values


def _search(values: Node, members: Node) -> Node:
    """There may be no members, if their number is symbolic."""
    line = sort_along(members, 0)
    place = insertion_points(line, ops.cast(values, line.dtype), False)
    there = gather(concat([line, zeros((1,), line.dtype)], 0), [place], [0])
    is_same = ops.equal(values, there) if values.dtype is there.dtype else equal(values, there)
    return ops.bitwise_and(ops.less(place, line.size), node_of(is_same))


def _find_integers(values: Node, members: Node) -> Node:
    """Members that lie close together are marked in a table, whose last entry stays false."""
    size, low = values.size + 8 * members.size, ops.cast(min_(members, [0]), dtypes.int64)

    def locate(x: Node) -> Node:
        distance = ops.cast(ops.subtract(ops.cast(x, dtypes.int64), low), dtypes.uint64)
        return ops.cast(ops.minimum(distance, size), dtypes.int64)

    def look_up() -> list[Node]:
        marks = ops.less(places := locate(members), size)  # under vmap, it may run in vain
        table = scatter(zeros((size + 1,), dtypes.bool_), marks, [places], [0])
        return [gather(table, [locate(values)], [0])]

    fits = ops.less(locate(max_(members, [0])), size)
    return cond(fits, look_up, lambda: [_search(values, members)], [values, members, low])[0]


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Where the elements of `x1` occur in `x2`, or where they do not if `invert`."""
    values, members = comparable(x1, x2)
    if members.size == 0:
        return wrap(beside(full(values.shape, bool(invert), dtypes.bool_), values, members))
    if all(KIND[peek_type(x).dtype] in "iu" for x in (x1, x2)):  # no type holds int64 and uint64
        values, members = node_of(x1), node_of(x2)
    members = reshape(members, (members.size,))
    are_integers = values.dtype is members.dtype and values.dtype in (dtypes.int32, dtypes.int64)
    if are_integers and at_most(1, members.size, likely=True):
        found = _find_integers(values, members)
    else:
        found = _search(values, members)
    return wrap(ops.bitwise_invert(found) if invert else found)
