"""Assembling, cutting and turning tensors."""

from typing import Any

import pullback as pb
from pullback._array.arguments import (
    along_or_flat,
    axes_of,
    cast_index,
    check_kind,
    check_ndim,
    rename_errors,
    whole_number,
)
from pullback._array.indexing import to_store
from pullback._array.joining import split_along
from pullback._array.lenses import REARRANGED, RESHAPED, gives_part
from pullback._array.selection import normalize_index
from pullback._extras.operands import promote
from pullback._ir.source import called_by_user
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.views import replace_axes
from pullback._tensor.conversion import node_of
from pullback._tensor.parts import link
from pullback._tensor.tensor import Tensor, wrap


def _list_blocks(nested: Any, depth: int = 0) -> list[tuple[int, Any]]:
    if isinstance(nested, tuple):
        raise TypeError("block: arrange the blocks in lists, not in tuples")
    if not isinstance(nested, list):
        return [(depth, nested)]
    if not nested:
        raise ValueError("block: a list is empty")
    return [found for part in nested for found in _list_blocks(part, depth + 1)]


def block(arrays: Any, /) -> Tensor:
    """Nested lists of blocks, joined: the innermost along the last axis, and so on outwards.

    >>> pb.block([[pb.eye(2), pb.ones((2, 1))], [pb.zeros(2), 5]]).tolist()
    [[1.0, 0.0, 1.0], [0.0, 1.0, 1.0], [0.0, 0.0, 5.0]]
    """
    depths, given = zip(*_list_blocks(arrays), strict=True)
    if len(set(depths)) > 1:
        raise ValueError(f"block: the blocks lie at different depths, {sorted(set(depths))}")
    blocks = promote("block", *given)
    rank, remaining = max(depths[0], *(x.ndim for x in blocks)), iter(blocks)

    def join(nested: Any, depth: int) -> Tensor:
        if not depth:
            x = next(remaining)
            return pb.reshape(x, (*[1] * (rank - x.ndim), *x.shape))
        return pb.concat([join(part, depth - 1) for part in nested], -depth)

    with rename_errors("concat", "block"):
        return join(arrays, depths[0])


def _with_depth(x: Any) -> Tensor:
    shape = pb.shape(x)
    return pb.reshape(x, shape if len(shape) > 2 else (*(1, 1, *shape)[-2:], 1))


def atleast_3d(*arrays: Any) -> Any:
    """Each argument with three axes or more: `(n,)` as `(1, n, 1)`, and `(m, n)` as `(m, n, 1)`."""
    raised = tuple(map(_with_depth, arrays))
    for x, part in zip(arrays, raised, strict=True):
        if isinstance(x, Tensor) and called_by_user(1):
            link(part, x, RESHAPED, (_with_depth, (), {}))
    return raised[0] if len(raised) == 1 else raised


def dstack(arrays: Any, /) -> Tensor:
    """The tensors joined along the third axis, after `atleast_3d`."""
    with rename_errors("concat", "dstack"):
        return pb.concat([_with_depth(x) for x in arrays], 2)


def hsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the second axis, or the only one."""
    return split_along("hsplit", x, indices_or_sections, int(pb.ndim(x) > 1), even=True)


def vsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the first of at least two axes."""
    check_ndim("vsplit", node_of(x), 2)
    return split_along("vsplit", x, indices_or_sections, 0, even=True)


@gives_part(REARRANGED)
def fliplr(x: Any, /) -> Tensor:
    """`x` reversed along its second axis."""
    return pb.flip(check_ndim("fliplr", node_of(x), 2), 1)


@gives_part(REARRANGED)
def flipud(x: Any, /) -> Tensor:
    """`x` reversed along its first axis."""
    return pb.flip(check_ndim("flipud", node_of(x), 1), 0)


@gives_part(REARRANGED)
def rot90(x: Any, /, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """`x` turned `k` times by a right angle, from the first of `axes` towards the second.

    >>> pb.rot90(pb.asarray([[1, 2], [3, 4]])).tolist()
    [[2, 4], [1, 3]]
    """
    result = wrap(node_of(x))
    if len(plane := axes_of("rot90", axes, result.shape)) != 2:
        raise ValueError(f"rot90: needs two axes, not {axes}")
    for _ in range(whole_number("rot90", "k", k % 4, 0)):
        result = pb.swapaxes(pb.flip(result, plane[1]), *plane)
    return result


def _index_vector(operation: str, obj: Any, size: Any) -> Tensor:
    """`obj`, which is an index, several, a slice or a mask, as a vector of indices."""
    if isinstance(obj, slice):
        return pb.arange(size)[obj]
    index = check_ndim(operation, node_of(obj), 0, 1)
    if index.dtype == pb.bool:
        if index.shape != (size,):
            raise ValueError(
                f"{operation}: a mask of shape {index.shape} does not fit {size} places"
            )
        return pb.flatnonzero(index)
    return pb.ravel(cast_index(check_kind(operation, index, "iu") if index.size else index))


def delete(x: Any, /, obj: Any, axis: int | None = None) -> Tensor:
    """`x` without the places `obj` along `axis`: indices, a slice or a mask. None flattens it.

    Unless `obj` is one index, the size of the result depends on data.

    >>> pb.delete(pb.asarray([5, 6, 7, 8]), [0, -1]).tolist()
    [6, 7]
    """
    node, axis = along_or_flat("delete", node_of(x), axis)
    index = _index_vector("delete", obj, size := node.shape[axis])
    index = wrap(normalize_index("delete", node_of(index), axis, node.shape))
    if index.shape == (1,) and size != 0:
        kept = pb.arange(size - 1) + (pb.arange(size - 1) >= index)
    else:
        kept = pb.flatnonzero(pb.ones(size, pb.bool).at[index].set(False))
    return pb.take(node, kept, axis)


def insert(x: Any, /, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """`x` with `values`, in its type, put before the indices `obj` along `axis`. None flattens it.

    >>> pb.insert(pb.asarray([5, 6]), [0, 2], [1, 9]).tolist()
    [1, 5, 6, 9]
    """
    node, axis = along_or_flat("insert", node_of(x), axis)
    index = _index_vector("insert", obj, size := node.shape[axis])
    inside = pb.all((index >= -size) & (index <= size))
    outside = Failure(IndexError, f"insert: an index is out of bounds for axis {axis}")
    index = wrap(
        ensure(node_of(inside), node_of(pb.where(index < 0, index + size, index)), outside)
    )
    new = wrap(to_store("insert", values, node, truncates=True))
    new = pb.reshape(new, (*[1] * (node.ndim - new.ndim), *new.shape))
    if not isinstance(obj, slice) and pb.ndim(obj) == 0:  # each row of `values` is one new slice
        new = pb.moveaxis(new, 0, axis)
    count = new.shape[axis] if index.shape == (1,) else index.size
    with rename_errors("broadcast_to", "insert"):
        new = pb.broadcast_to(new, replace_axes(node.shape, axis, count))
    order = pb.argsort(pb.concat([pb.broadcast_to(index, (count,)), pb.arange(size)]))
    return pb.take(pb.concat([new, node], axis), order, axis)
