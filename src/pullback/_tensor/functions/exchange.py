"""Tensors from other objects and types, and their copies and pickles."""

from typing import Any

import numpy as np

from pullback._graph.dtypes import KIND, Array, canonical
from pullback._graph.node import data
from pullback._graph.source import warn
from pullback._primitives.arithmetic import cast, is_complex
from pullback._tensor.conversion import SCALAR_KIND, foreign_array, node_of
from pullback._tensor.functions.exporting import read_only
from pullback._tensor.placement import creates, device_named, moved
from pullback._tensor.scope import detached, read
from pullback._tensor.sharing import borrowed, is_on_cuda
from pullback._tensor.structured import Structured
from pullback._tensor.tape import join_tape
from pullback._tensor.tensor import Tensor, value_of, wrap


@creates
def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a number, a nested sequence, a buffer or another library's array.

    Foreign memory is copied. With `copy=False` it is shared: pullback never writes to it, and
    its owner must not while results are pending. A tensor of the right type is returned as it is,
    unless `copy=True`.

    >>> pb.asarray([[1, 2], [3, 4]], dtype=pb.float32).shape
    (2, 2)
    """
    if type(obj) is Structured:
        return obj._mapped(lambda payload: asarray(payload, dtype, copy=copy))
    dtype = None if dtype is None else canonical(dtype)
    if isinstance(obj, Tensor) and not copy and (dtype is None or dtype is obj.dtype):
        return obj
    if copy is None or copy:
        return wrap(node_of(obj, dtype))
    if type(obj) in SCALAR_KIND or isinstance(obj, Tensor | list | tuple | range):
        raise ValueError(f"asarray: copy=False, but this {type(obj).__name__} has to be copied")
    if is_on_cuda(obj):
        return asarray(wrap(borrowed(obj, copy)), dtype, copy=False)
    return _shared("asarray", foreign_array(obj), dtype)


@creates
def array(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = True
) -> Tensor:
    """`asarray`, which by default gives a new tensor even for a tensor."""
    return asarray(obj, dtype, copy=copy)


def copy(x: Any, /) -> Tensor:
    """A new tensor with the value of `x`. No memory is copied until one of them is changed."""
    if type(x) is Structured:
        return x._mapped(copy)
    return wrap(node_of(x))


def _can_share(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _shared(operation: str, array: Array, dtype: Any = None) -> Tensor:
    if dtype is not None and dtype is not canonical(array.dtype):
        raise ValueError(f"{operation}: copy=False, but {array.dtype} is to become {dtype}")
    if not _can_share(array):
        raise (ValueError if operation == "asarray" else BufferError)(
            f"{operation}: copy=False needs memory that is row-major, contiguous, aligned and in "
            f"this machine's byte order (given shape {array.shape} and strides {array.strides})"
        )
    return wrap(data(read_only(array)))


@creates
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, which is copied only if it must be.

    pullback never writes to that memory, and its owner must not while results are pending.
    """
    if isinstance(x, Tensor):
        return wrap(read(x))
    if is_on_cuda(x):
        return wrap(borrowed(x, copy))
    array = np.from_dlpack(x)
    if copy or (copy is None and not _can_share(array)):
        return wrap(node_of(array))
    return _shared("from_dlpack", array)


@creates
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` as another type. Floats become integers by truncating and saturating, and NaN gives 0."""
    if type(x) is Structured:
        return x._mapped(lambda payload: astype(payload, dtype, copy=copy))
    node, dtype = node_of(x), canonical(dtype)
    if not copy and node.dtype is dtype and isinstance(x, Tensor):
        return x
    if is_complex(node) and KIND[dtype] not in "bc":
        warn(f"astype: {dtype} drops the imaginary part", np.exceptions.ComplexWarning)
    return wrap(cast(node, dtype))


def _state(x: Tensor) -> dict[str, Any]:
    dropped = "_node", "_scope", "_indexed_at", "_owner"
    return {k: v for k, v in vars(x).items() if k not in dropped}


def duplicate(x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A tensor of the same class and value, and the attributes that it is still to get."""
    node = read(x)
    return wrap(detached(node) if x._taped else node, type(x)), _state(x)


def set_state(x: Tensor, state: dict[str, Any]) -> None:
    vars(x).update(state)
    if x._taped:
        join_tape(x)


def pickled(x: Tensor) -> tuple[Any, ...]:
    array = value_of(x, "pickling", drops_derivative=True)
    return unpickle, (type(x), array, x._placed_on()), _state(x)


def unpickle(kind: type[Tensor], array: Array, device: str | None = None) -> Tensor:
    return wrap(moved("unpickling", node_of(array), device_named("unpickling", device)), kind)
