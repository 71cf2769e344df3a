"""Repeating, rolling and padding."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from pullback._array.arguments import (
    along_or_flat,
    axis_of,
    check_kind,
    is_sequence,
    rename_errors,
    shape_of,
    size_of,
)
from pullback._array.indexing import to_store
from pullback._array.searching import insertion_points
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim, at_most, larger
from pullback._primitives import arithmetic as ops
from pullback._primitives import rolling
from pullback._primitives.indexing import Failure, ensure, gather
from pullback._primitives.reductions import cumsum, sum_
from pullback._primitives.views import (
    broadcast,
    concat,
    iota,
    move_axis,
    narrow,
    replace_axes,
    reshape,
)
from pullback._support import dtypes
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.tensor import Tensor, wrap


def _take(x: Node, index: Node, axis: int) -> Node:
    return move_axis(gather(x, [index], [axis]), 0, axis)


def _repeat_evenly(operation: str, x: Node, axis: int, count: Dim, each: bool) -> Node:
    """`count` copies of each element along `axis`, or of the whole axis."""
    if count < 0:
        raise ValueError(f"{operation}: cannot make {count} copies")
    size = x.shape[axis]
    one, many = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    with rename_errors("broadcast_to", operation):
        copies = broadcast(
            reshape(x, replace_axes(x.shape, axis, *one)), replace_axes(x.shape, axis, *many)
        )
    return reshape(copies, replace_axes(x.shape, axis, size * count))


def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element along `axis` repeated, by one count or its own. By default `x` is flattened.

    >>> pb.repeat(pb.asarray([7, 8]), [1, 3]).tolist()
    [7, 8, 8, 8]
    """
    node, axis = along_or_flat("repeat", node_of(x), axis)
    if type(repeats) is int:
        return wrap(_repeat_evenly("repeat", node, axis, repeats, each=True))
    counts = ops.cast(check_kind("repeat", node_of(repeats), "biu"), dtypes.int64)
    counts = ensure(
        ops.less_equal(0, counts), counts, Failure(ValueError, "repeat: a count is negative")
    )
    if counts.shape in ((), (1,)):
        return wrap(_repeat_evenly("repeat", node, axis, known_size(counts), each=True))
    if counts.shape != (node.shape[axis],):
        raise ValueError(f"repeat: {counts.shape} counts do not fit axis {axis} of {node.shape}")
    # As floats, counts that are absurdly large cannot wrap round to a small total.
    total = known_size(sum_(ops.cast(counts, dtypes.float64), [0]))
    with rename_errors("arange", "repeat"):
        return wrap(_take(node, insertion_points(cumsum(counts, 0), iota(total), True), axis))


def tile(x: Any, repetitions: Any, /) -> Tensor:
    """`x` repeated as a block, as many times along each axis as `repetitions` says."""
    node, counts = node_of(x), shape_of("tile", repetitions)
    node = reshape(node, (*[1] * (len(counts) - node.ndim), *node.shape))
    for axis, count in enumerate(counts, node.ndim - len(counts)):
        if count != 1:
            node = _repeat_evenly("tile", node, axis, count, each=False)
    return wrap(node)


def roll(x: Any, /, shift: Any, axis: Any = None, **foreign: Unexpected) -> Tensor:
    """`x` shifted along `axis`, with what leaves one end entering at the other.

    By default it rolls the flattened `x`. A shift may be a tensor.
    """
    if foreign:
        refuse_keywords(roll, foreign)
    node = node_of(x)
    if axis is None:
        return wrap(reshape(node_of(roll(reshape(node, (node.size,)), shift, 0)), node.shape))
    shifts = list(shift) if is_sequence(shift) else [shift]
    axes = [axis_of("roll", one, node.shape) for one in shape_of("roll", axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: {len(shifts)} shifts do not fit the axes {axis}")
    pairs = zip(shifts, axes, strict=True) if len(shifts) == len(axes) else product(shifts, axes)
    for by, one in pairs:
        node = _roll_axis(node, by, one)
    return wrap(node)


def _roll_axis(x: Node, shift: Any, axis: int) -> Node:
    size = x.shape[axis]
    if size == 0:
        return x
    if isinstance(shift, Tensor):
        by = check_kind("roll", node_of(shift), "iu")
        by = by if by.dtype is dtypes.uint64 else ops.cast(by, dtypes.int64)
        return rolling.roll(x, ops.cast(ops.remainder(by, size), dtypes.int64), axis)
    if (by := size_of("roll", shift, "a shift") % larger(size, 1)) == 0:
        return x
    return rolling.roll(x, constant(by, dtypes.int64), axis)


def _pairs(x: Node, what: str, given: Any) -> list[Any]:
    """For before and after each axis, the row-major place of the element of `given` to use."""
    try:
        places = np.broadcast_to(np.arange(given.size).reshape(given.shape), (x.ndim, 2))
    except ValueError:
        raise ValueError(f"pad: {what} of shape {given.shape} does not fit {x.shape}") from None
    pairs: list[Any] = places.tolist()
    return pairs


def _mirror(index: Node, period: Dim, last: Dim) -> Node:
    index = ops.remainder(index, period)
    return ops.minimum(index, ops.subtract(last, index))


# For each mode, the element that stands at an index which may lie outside an axis of size n.
SOURCES: dict[str, Callable[[Node, Dim], Node]] = {
    "edge": lambda i, n: ops.minimum(ops.maximum(i, 0), n - 1),
    "wrap": lambda i, n: ops.remainder(i, n),
    "reflect": lambda i, n: _mirror(i, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda i, n: _mirror(i, 2 * n, 2 * n - 1),
}


def _slice_borders(x: Node, axis: int, before: Dim, after: Dim, mode: str) -> list[Node]:
    """Borders that are no wider than the axis are slices, and their derivatives need no scatter."""
    size, skip = x.shape[axis], int(mode == "reflect")
    if mode == "edge":
        ends = (narrow(x, axis, 0, 1), before), (narrow(x, axis, size - 1, 1), after)
        return [broadcast(end, replace_axes(x.shape, axis, width)) for end, width in ends]
    if mode == "wrap":
        return [narrow(x, axis, size - before, before), narrow(x, axis, 0, after)]
    return [
        narrow(x, axis, before - 1 + skip, before, -1),
        narrow(x, axis, size - 1 - skip, after, -1),
    ]


def pad(
    x: Any,
    /,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    **foreign: Unexpected,
) -> Tensor:
    """`x` with a border. `pad_width` is a number, `(before, after)`, or such a pair for each axis.

    The modes are NumPy's "constant", "edge", "reflect", "symmetric" and "wrap".

    >>> pb.pad(pb.asarray([1, 2, 3]), (2, 1), "reflect").tolist()
    [3, 2, 1, 2, 3, 2]
    """
    if foreign:
        refuse_keywords(pad, foreign)
    if mode != "constant" and mode not in SOURCES:
        raise ValueError(f"pad: there is no mode {mode!r}; the modes are {['constant', *SOURCES]}")
    node, given = node_of(x), np.array(pad_width, object)
    widths = shape_of("pad", given.ravel())
    fills = to_store("pad", constant_values, node, truncates=True)
    if any(width < 0 for width in widths):
        raise ValueError(f"pad: a width in {pad_width} is negative")
    sides = zip(
        _pairs(node, "pad_width", given), _pairs(node, "constant_values", fills), strict=True
    )
    for axis, (width_at, fill_at) in enumerate(sides):
        (before, after), size = (widths[at] for at in width_at), node.shape[axis]
        if before == after == 0:
            continue
        if mode == "constant":
            values = (narrow(reshape(fills, (fills.size,)), 0, at, 1) for at in fill_at)
            first, last = (
                broadcast(value if fills.shape else fills, replace_axes(node.shape, axis, width))
                for value, width in zip(values, (before, after), strict=True)
            )
            node = concat([*[first] * (before != 0), node, *[last] * (after != 0)], axis)
        elif size == 0:
            raise ValueError(
                f"pad: mode {mode!r} cannot extend the empty axis {axis} of {node.shape}"
            )
        elif at_most(larger(before, after) + (mode == "reflect"), size, likely=True):
            first, last = _slice_borders(node, axis, before, after, mode)
            node = concat([*[first] * (before != 0), node, *[last] * (after != 0)], axis)
        else:
            node = _take(node, SOURCES[mode](iota(before + size + after, -before), size), axis)
    return wrap(node)
