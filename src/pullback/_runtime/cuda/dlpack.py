"""Sharing the GPU's memory with other libraries, through DLPack."""

import ctypes
import math
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from pullback._ir.shapes import row_major
from pullback._runtime.cuda.driver import check_status, driver
from pullback._runtime.gpu.device import DeviceBuffer, Memory
from pullback._support.devices import DLPACK_CODES, Resident
from pullback._support.dtypes import bfloat16, canonical, uint16
from pullback._support.interrupts import FINALIZER

KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
BFLOAT, IS_COPIED = 4, 2
LEGACY_STREAM, NO_STREAM = 1, -1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


_OWNER = ("manager", c_void_p), ("deleter", ctypes.PYFUNCTYPE(None, c_void_p))


class _Managed(ctypes.Structure):
    _fields_ = ("tensor", _DLTensor), *_OWNER


class _Versioned(ctypes.Structure):
    _fields_ = ("version", c_int32 * 2), *_OWNER, ("flags", c_uint64), ("tensor", _DLTensor)


# A capsule keeps a pointer to its name, so the names live here.
_LAYOUTS: dict[bytes, tuple[Any, bytes]] = {
    b"dltensor": (_Managed, b"used_dltensor"),
    b"dltensor_versioned": (_Versioned, b"used_dltensor_versioned"),
}


def _capsule(verb: str, result: Any, capsule: Any, *name: bytes) -> Any:
    prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, *[c_char_p] * len(name))
    return prototype((f"PyCapsule_{verb}", ctypes.pythonapi))(capsule, *name)


def _open_capsule(capsule: Any) -> tuple[Any, bytes]:
    """What is in it, and the name that it gets once that is taken."""
    layout, used = _LAYOUTS[name := _capsule("GetName", c_char_p, capsule)]
    return layout.from_address(_capsule("GetPointer", c_void_p, capsule, name)), used


class _Export:
    """When it ends, either library may still have work queued on the memory, so the device waits
    before it calls `release`.
    """

    __del__ = FINALIZER

    def __init__(self, gpu: Any, release: Callable[[], Any]) -> None:
        self.on_delete = partial(gpu.ended_loans.append, release)


def exported(x: Resident, stream: int | None, max_version: Any, copy: bool) -> Any:
    """A capsule whose memory is ready for what is later put on `stream`."""
    if stream is not None and (type(stream) is not int or stream == 0 or stream < NO_STREAM):
        raise ValueError(f"DLPack export: {stream!r} is not a CUDA stream; the default one is 1")
    gpu, versioned = x.home, max_version is not None and max_version >= (1, 0)
    gpu.settle()
    x = gpu.copy(x) if copy else x
    if stream != NO_STREAM:
        with gpu.lock, gpu.context:
            check_status(driver.cuEventRecord(gpu.event, gpu.stream))
            check_status(driver.cuStreamWaitEvent(stream or LEGACY_STREAM, gpu.event, 0))
    # NumPy makes the capsule and its deleter, for an array that nothing else sees or reads.
    interface = {
        "version": 3,
        "shape": x.shape,
        "typestr": (uint16 if x.dtype is bfloat16 else x.dtype).str,
        "data": (x.memory.block.handle, versioned and not copy),
    }
    owner = SimpleNamespace(__array_interface__=interface, loan=_Export(gpu, [x.memory].clear))
    managed, _ = _open_capsule(capsule := np.asarray(owner).__dlpack__(max_version=max_version))
    managed.tensor.device_type = DLPACK_CODES[gpu.name]
    if x.dtype is bfloat16:
        managed.tensor.code = BFLOAT
    if versioned and copy:
        managed.flags |= IS_COPIED
    return capsule


def imported(gpu: Any, x: Any) -> tuple[Resident, tuple[int, ...], tuple[int, ...] | None]:
    """The memory of `x`, its shape, and its strides unless it is contiguous. If it is not, the
    memory is flat, from its lowest element to its highest.
    """
    gpu.settle()
    try:
        capsule = x.__dlpack__(stream=int(gpu.stream), max_version=(1, 0))
    except TypeError:  # it is older than version 1
        capsule = x.__dlpack__(stream=int(gpu.stream))
    managed, used = _open_capsule(capsule)
    if type(managed) is _Versioned and managed.version[0] != 1:
        raise BufferError(f"from_dlpack: DLPack {managed.version[0]} is not supported, only 1")
    tensor = managed.tensor
    if (tensor.device_type, tensor.device_id) != (DLPACK_CODES[gpu.name], 0):
        raise BufferError(f"from_dlpack: pullback uses GPU 0, not GPU {tensor.device_id}")
    kind = KINDS.get(tensor.code) if tensor.lanes == 1 else None
    try:
        dtype = canonical(kind if kind == "bool" else f"{kind}{tensor.bits}")
    except TypeError:
        raise BufferError(
            f"from_dlpack: no type has code {tensor.code} and {tensor.bits} bits"
        ) from None
    shape = tuple(tensor.shape[: tensor.ndim])
    if not math.prod(shape):
        return gpu.empty(shape, dtype), shape, None
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    start = tensor.data + tensor.byte_offset + sum(min(n, 0) for n in reaches) * dtype.itemsize
    if start % dtype.itemsize:
        raise BufferError(f"from_dlpack: the memory is not aligned for {dtype}")
    _capsule("SetName", ctypes.c_int, capsule, used)
    loan = _Export(gpu, partial(managed.deleter or id, ctypes.addressof(managed)))
    span = 1 + sum(map(abs, reaches))
    memory = Memory(DeviceBuffer(gpu.serial(), start, span * dtype.itemsize), None, loan)
    if reaches == [(n - 1) * stride for n, stride in zip(shape, row_major(shape), strict=True)]:
        return Resident(gpu, memory, shape, dtype), shape, None
    return Resident(gpu, memory, (span,), dtype), shape, strides
