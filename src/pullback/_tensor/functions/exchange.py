"""Tensors from other objects and types, and tensors as NumPy arrays, text and pickles."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from pullback._graph.devices import CPU, DLPACK_CODES, GPUS, Resident
from pullback._graph.dtypes import KIND, Array, canonical
from pullback._graph.node import data, describe
from pullback._graph.source import warn
from pullback._primitives.arithmetic import cast, is_complex
from pullback._tensor.conversion import SCALAR_KIND, foreign_array, node_of
from pullback._tensor.placement import creates, device_named, moved
from pullback._tensor.scope import detached, on_tape, read
from pullback._tensor.sharing import borrowed, is_on_cuda, lent
from pullback._tensor.structured import Structured
from pullback._tensor.tensor import Tensor, has_value, peek, stored_value, value_of, wrap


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
    return wrap(data(_read_only(array)))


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


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def to_numpy(x: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    if copy is False and x._placed_on() in GPUS:
        raise ValueError(f"conversion to NumPy: copy=False, but the tensor is on {x.device}")
    view = _read_only(value_of(x, "conversion to NumPy", drops_derivative=True))
    return np.asarray(view, dtype, copy=copy)


def dlpack_device(x: Tensor) -> tuple[int, int]:
    """DLPack's code for the kind of device, and which one."""
    return DLPACK_CODES[x._placed_on() or CPU], 0


def to_dlpack(
    x: Tensor, stream: Any, max_version: tuple[int, int] | None, dl_device: Any, copy: bool | None
) -> Any:
    value = stored_value(x, "DLPack export", drops_derivative=True)
    # The old protocol cannot say that memory is read-only, so it shares only on request.
    old = max_version is None or max_version < (1, 0)
    copy = copy is not False if old else copy
    if type(value) is Resident:
        if dl_device != (DLPACK_CODES[CPU], 0):
            return lent(value, stream, max_version, bool(copy), dl_device)
        if copy is False:
            raise BufferError(f"DLPack export: copy=False, but the tensor is on {x.device}")
        copy, stream = True, None
    view = _read_only(np.asarray(value))
    if old:
        interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
        view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=view))
    return view.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)


def scalar(x: Tensor, purpose: str, drops_derivative: bool = False) -> Any:
    """The one element of `x`, as a Python number."""
    if (node := peek(x)).size != 1:
        raise (ValueError if purpose in ("bool()", "item()") else TypeError)(
            f"{purpose} needs a tensor with one element, but the shape is {node.shape}"
        )
    return value_of(x, purpose, drops_derivative).item()


def to_list(x: Tensor) -> Any:
    return value_of(x, "tolist()").tolist()


def representation(x: Tensor) -> str:
    name = type(x).__name__
    if not has_value(x):
        return f"{name}({describe(x.shape, x.dtype)})"
    array = value_of(x, "printing")
    shown = np.array2string(array, separator=", ", prefix=f"{name}(")
    hidden = array.size == 0 or array.size > np.get_printoptions()["threshold"]
    place = f", device={x.device!r}" * (x.device != CPU)
    return f"{name}({shown}, {f'shape={array.shape}, ' * hidden}dtype={array.dtype}{place})"


def formatted(x: Tensor, spec: str) -> str:
    if not has_value(x):
        return representation(x)
    array = value_of(x, "printing")
    return format(array if array.ndim else array.item(), spec) if spec else str(array)


def _state(x: Tensor) -> dict[str, Any]:
    return {k: v for k, v in vars(x).items() if k not in ("_node", "_scope", "_indexed_at")}


def duplicate(x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A tensor of the same class and value, and the attributes that it is still to get."""
    node = read(x)
    return wrap(detached(node) if x._taped else node, type(x)), _state(x)


def set_state(x: Tensor, state: dict[str, Any]) -> None:
    vars(x).update(state)
    if x._taped:
        x._node = on_tape(x, x._node)


def pickled(x: Tensor) -> tuple[Any, ...]:
    array = value_of(x, "pickling", drops_derivative=True)
    return unpickle, (type(x), array, x._placed_on()), _state(x)


def unpickle(kind: type[Tensor], array: Array, device: str | None = None) -> Tensor:
    return wrap(moved("unpickling", node_of(array), device_named("unpickling", device)), kind)


def for_numpy(value: Any) -> Any:
    """`value`, with NumPy arrays in place of the tensors in it."""
    if isinstance(value, Tensor):
        return to_numpy(value)
    if isinstance(value, dict):
        return {key: for_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(for_numpy, value))
    return value
