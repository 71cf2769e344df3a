"""Joining tensors, and splitting them."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from pullback._array.arguments import axis_of, is_sequence, rename_errors, shape_of, size_of
from pullback._array.indexing import SLICED
from pullback._ir.node import Node
from pullback._ir.source import called_by_user
from pullback._primitives import views
from pullback._primitives.views import narrow, reshape
from pullback._support.dtypes import canonical
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.eager_join import is_wide, join_eagerly
from pullback._tensor.parts import link
from pullback._tensor.tensor import Tensor, wrap


def _list_parts(operation: str, arrays: Iterable[Any], dtype: Any = None) -> list[Node]:
    if not is_sequence(arrays):
        raise TypeError(f"{operation}: needs a sequence of tensors, not {arrays!r}")
    parts = (
        promote_operands(*arrays)
        if dtype is None
        else [node_of(x, canonical(dtype)) for x in arrays]
    )
    if not parts:
        raise ValueError(f"{operation}: needs at least one tensor")
    return parts


def _join(operation: str, parts: list[Node], axis: int) -> Tensor:
    with rename_errors("concat", operation):
        return wrap(views.concat(parts, axis_of(operation, axis, parts[0].shape)))


def concat(
    arrays: Iterable[Any], /, axis: int | None = 0, *, dtype: Any = None, **foreign: Unexpected
) -> Tensor:
    """The tensors joined along an axis that they have. None flattens them first."""
    if foreign:
        refuse_keywords(concat, foreign)
    if (joined := join_eagerly(arrays, axis, dtype, stacks=False)) is not None:
        return wrap(joined)
    parts = _list_parts("concat", arrays, dtype)
    if axis is None:
        parts, axis = [reshape(x, (x.size,)) for x in parts], 0
    return _join("concat", parts, axis)


def stack(
    arrays: Iterable[Any], /, axis: int = 0, *, dtype: Any = None, **foreign: Unexpected
) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    if foreign:
        refuse_keywords(stack, foreign)
    if (joined := join_eagerly(arrays, axis, dtype, stacks=True)) is not None:
        return wrap(joined)
    parts = _list_parts("stack", arrays, dtype)
    shape = parts[0].shape
    for x in parts:
        if x.shape != shape:
            raise ValueError(f"stack: the shapes {shape} and {x.shape} differ")
    axis = axis_of("stack", axis, shape, 1)
    return _join("stack", [reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


def _join_by_rank(arrays: Any, vectors: tuple[int, bool], axis: int) -> Tensor | None:
    """`join_eagerly` along `axis`. For `vectors`, give the axis and whether they are stacked."""
    if not is_wide(arrays) or not (rank := getattr(arrays[0], "ndim", 0)):
        return None
    axis, stacks = vectors if rank == 1 else (axis, False)
    joined = join_eagerly(arrays, axis, None, stacks)
    return None if joined is None else wrap(joined)


def vstack(arrays: Iterable[Any], /) -> Tensor:
    """The tensors joined along the first axis, with vectors as rows."""
    if (joined := _join_by_rank(arrays, (0, True), 0)) is not None:
        return joined
    rows = [x if x.ndim > 1 else reshape(x, (1, x.size)) for x in _list_parts("vstack", arrays)]
    return _join("vstack", rows, 0)


def hstack(arrays: Iterable[Any], /) -> Tensor:
    """The tensors joined along the second axis, or vectors end to end."""
    if (joined := _join_by_rank(arrays, (0, False), 1)) is not None:
        return joined
    parts = [x if x.ndim else reshape(x, (1,)) for x in _list_parts("hstack", arrays)]
    return _join("hstack", parts, int(parts[0].ndim > 1))


def column_stack(arrays: Iterable[Any], /) -> Tensor:
    """The tensors joined along the second axis, with vectors as columns."""
    if (joined := _join_by_rank(arrays, (1, True), 1)) is not None:
        return joined
    parts = _list_parts("column_stack", arrays)
    return _join("column_stack", [x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in parts], 1)


def append(x: Any, values: Any, /, axis: int | None = None) -> Tensor:
    """`concat([x, values], axis)`, which flattens by default."""
    with rename_errors("concat", "append"):
        return concat([x, values], axis)


def unstack(x: Any, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, without that axis."""
    node = node_of(x)
    axis = axis_of("unstack", axis, node.shape)
    rest = views.without(node.shape, [axis])
    parts = [wrap(reshape(narrow(node, axis, i, 1), rest)) for i in range(node.shape[axis])]
    return tuple(_link_all(parts, x, axis, range(len(parts))) if called_by_user(1) else parts)


def _link_all(parts: list[Tensor], x: Any, axis: int, items: Iterable[Any]) -> list[Tensor]:
    for part, item in zip(parts, items, strict=True) if isinstance(x, Tensor) else ():
        link(part, x, SLICED, (*[slice(None)] * axis, item))
    return parts


def split_along(operation: str, x: Any, sections: Any, axis: int, even: bool) -> list[Tensor]:
    node = node_of(x)
    axis = axis_of(operation, axis, node.shape)
    size = node.shape[axis]
    if is_sequence(sections):
        cuts = [0, *shape_of(operation, sections), size]
    else:
        count = size_of(operation, sections, "the number of parts")
        if count <= 0 or (even and size % count != 0):
            raise ValueError(
                f"{operation}: cannot cut axis {axis} of {node.shape} into {count} equal parts"
            )
        cuts = [0, *accumulate(size // count + (i < size % count) for i in range(count))]
    whole, spans = wrap(node), [slice(*span) for span in pairwise(cuts)]
    parts = [whole[(*[slice(None)] * axis, span)] for span in spans]
    return _link_all(parts, x, axis, spans) if called_by_user(2) else parts


def split(
    x: Any, /, indices_or_sections: Any, axis: int = 0, **foreign: Unexpected
) -> list[Tensor]:
    """`x` cut into a number of equal parts, or before each of the given indices.

    >>> [part.tolist() for part in pb.split(pb.arange(5), [1, 3])]
    [[0], [1, 2], [3, 4]]
    """
    if foreign:
        refuse_keywords(split, foreign)
    return split_along("split", x, indices_or_sections, axis, even=True)


def array_split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`split`, where the first parts may be one element longer than the rest."""
    return split_along("array_split", x, indices_or_sections, axis, even=False)
