"""DLPack for memory on a GPU."""

import importlib
from typing import Any

from pullback._ir.node import Node, data
from pullback._primitives.arithmetic import add, multiply
from pullback._primitives.indexing import gather
from pullback._primitives.views import broadcast, iota_along
from pullback._runtime.execute import gpu
from pullback._support.devices import DLPACK_CODES, Resident
from pullback._tensor.evaluation import evaluate

CUDA = "cuda"


def _protocol() -> Any:
    return importlib.import_module("pullback._runtime.cuda.dlpack")


def is_on_cuda(x: Any) -> bool:
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == DLPACK_CODES[CUDA]


def borrow_cuda_array(x: Any, copy: bool | None) -> Node:
    """Another library's array on CUDA. It is only copied if `copy`, or if it is not contiguous."""
    resident, shape, strides = _protocol().imported(gpu(CUDA), x)
    if strides is None:
        node = data(gpu(CUDA).copy(resident) if copy else resident, device=CUDA)
    elif copy is False:
        raise BufferError(
            "copy=False needs memory that is row-major and contiguous (given shape "
            f"{shape} and strides {strides})"
        )
    else:
        index: Any = -sum(min((n - 1) * step, 0) for n, step in zip(shape, strides, strict=True))
        for axis, step in enumerate(strides):
            index = add(multiply(iota_along(shape, axis), step), index)
        evaluate([node := gather(data(resident, device=CUDA), [broadcast(index, shape)], [0])])
    if copy or strides:  # its owner may now change it, on a stream of its own
        gpu(CUDA).wait()
    return node


def export_dlpack(
    resident: Resident, stream: Any, max_version: Any, copy: bool, dl_device: Any
) -> Any:
    name = resident.home.name
    if dl_device not in (None, (DLPACK_CODES[name], 0)):
        raise BufferError(f"DLPack export: a tensor on {name} cannot go to device {dl_device}")
    if name != CUDA:
        raise BufferError(
            f"DLPack export: memory on {name} cannot be shared. Ask for a copy, as "
            'numpy.from_dlpack(x, device="cpu") does, or move it with x.to_device("cpu").'
        )
    return _protocol().exported(resident, stream, max_version, copy)
