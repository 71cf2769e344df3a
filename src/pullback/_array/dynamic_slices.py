"""Windows of a fixed size whose starts are tensors."""

from collections.abc import Sequence
from typing import Any

from pullback._array.arguments import cast_index, check_kind, shape_of
from pullback._array.indexing import to_store
from pullback._array.view_map import Place, ViewMap
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Shape, at_most
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import Failure, check_index
from pullback._primitives.views import reshape
from pullback._support.dtypes import int64
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap


def _find_window(name: str, x: Node, starts: Any, sizes: Shape) -> ViewMap:
    starts = list(starts)
    if len(starts) != x.ndim or len(sizes) != x.ndim:
        raise ValueError(f"{name}: needs a start and a size for each axis of shape {x.shape}")
    failure = Failure(
        IndexError, f"{name}: a window starts at {{index}}, but must start below {{size}}"
    )
    places: list[Place] = []
    for start, count, size in zip(starts, sizes, x.shape, strict=True):
        if not (at_most(0, count, likely=True) and at_most(count, size, likely=True)):
            raise ValueError(f"{name}: a window of shape {sizes} does not fit in {x.shape}")
        if type(start) is int and start >= 0 and at_most(start + count, size):
            places.append((start, 1, count))
            continue
        first = cast_index(reshape(check_kind(name, node_of(start), "iu"), ()))
        first = ops.where(ops.less(first, 0), ops.add(first, constant(size, int64)), first)
        places.append((wrap(check_index.bind((first,), (size - count + 1, 0, failure))), 1, count))
    return ViewMap.of(x.shape)._replace(places=tuple(places))


def dynamic_slice(operand: Any, start_indices: Any, slice_sizes: Sequence[int]) -> Tensor:
    """The window of `operand` with these sizes, from starts that may be tensors.

    Args:
        start_indices: One integer for each axis. A negative one counts from the end.
        slice_sizes: The shape of the result.

    Raises:
        IndexError: If the window runs off the end. JAX would move it.
        ValueError: If the window is larger than `operand`, or has another number of axes.

    >>> pb.dynamic_slice(pb.arange(5), [pb.asarray(1)], [2]).tolist()
    [1, 2]
    """
    node, name = node_of(operand), "dynamic_slice"
    return wrap(_find_window(name, node, start_indices, shape_of(name, slice_sizes)).select(node))


def dynamic_update_slice(operand: Any, update: Any, start_indices: Any) -> Tensor:
    """`operand` with `update` in the window that `dynamic_slice` would read.

    Args:
        update: The new values, whose shape is the window's.
        start_indices: One integer for each axis. A negative one counts from the end.

    Raises:
        IndexError: If the window runs off the end. JAX would move it.
        ValueError: If `update` is larger than `operand`, or has another number of axes.

    >>> pb.dynamic_update_slice(pb.zeros(4), pb.ones(2), [pb.asarray(1)]).tolist()
    [0.0, 1.0, 1.0, 0.0]
    """
    node, name = node_of(operand), "dynamic_update_slice"
    new = to_store(name, update, node, truncates=False)
    return wrap(_find_window(name, node, start_indices, new.shape).replace(node, new))
