"""A tensor's value as a NumPy array, a DLPack capsule, Python's numbers or text."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from pullback._ir.node import describe
from pullback._support.devices import CPU, DLPACK_CODES, GPUS, Resident
from pullback._support.dtypes import Array
from pullback._tensor.sharing import export_dlpack
from pullback._tensor.tensor import Tensor, has_value, peek, stored_value, value_of


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def to_numpy(x: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    if copy is False and x._get_device() in GPUS:
        raise ValueError(f"conversion to NumPy: copy=False, but the tensor is on {x.device}")
    view = read_only(value_of(x, "conversion to NumPy", drops_derivative=True))
    return np.asarray(view, dtype, copy=copy)


def dlpack_device(x: Tensor) -> tuple[int, int]:
    """DLPack's code for the kind of device, and which one."""
    return DLPACK_CODES[x._get_device() or CPU], 0


def to_dlpack(
    x: Tensor, stream: Any, max_version: tuple[int, int] | None, dl_device: Any, copy: bool | None
) -> Any:
    value = stored_value(x, "DLPack export", drops_derivative=True)
    # The old protocol cannot say that memory is read-only, so it shares only on request.
    old = max_version is None or max_version < (1, 0)
    copy = copy is not False if old else copy
    if type(value) is Resident:
        if dl_device != (DLPACK_CODES[CPU], 0):
            return export_dlpack(value, stream, max_version, bool(copy), dl_device)
        if copy is False:
            raise BufferError(f"DLPack export: copy=False, but the tensor is on {x.device}")
        copy, stream = True, None
    view = read_only(np.asarray(value))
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


def format_tensor(x: Tensor, spec: str) -> str:
    if not has_value(x):
        return representation(x)
    array = value_of(x, "printing")
    return format(array if array.ndim else array.item(), spec) if spec else str(array)


def for_numpy(value: Any) -> Any:
    """`value`, with NumPy arrays in place of the tensors in it."""
    if isinstance(value, Tensor):
        return to_numpy(value)
    if isinstance(value, dict):
        return {key: for_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(for_numpy, value))
    return value
