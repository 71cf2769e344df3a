"""Calling NVIDIA's driver."""

from functools import cache
from typing import Any

EXTRA = 'cuda needs its extra: pip install ".[cuda]" in a clone'
NO_DRIVER = (
    "It needs an NVIDIA GPU with a driver of version 580 or later; on Ubuntu, run: "
    "ubuntu-drivers install"
)
FORKED = (
    "cuda: the driver does not start, as happens after a fork if the parent process used the GPU. "
    'Start processes with multiprocessing.get_context("spawn").'
)

try:
    from cuda.bindings import driver, nvrtc
except ImportError as error:
    raise ImportError(EXTRA) from error

__all__ = ["driver", "nvrtc"]


def check_status(results: tuple[Any, ...]) -> Any:
    """What a call of the driver gave, if anything, besides its status."""
    if not (status := results[0]):
        return results[-1]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("cuda: the GPU is out of memory")
    raise RuntimeError(f"cuda: the driver reports {status.name}")


@cache
def first_gpu() -> Any:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise RuntimeError(f"cuda: there is no driver. {NO_DRIVER}") from error
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError(FORKED)
    if status:
        raise RuntimeError(f"cuda: the driver reports {status.name}. {NO_DRIVER}")
    if (version := check_status(driver.cuDriverGetVersion()) // 1000) < 13:
        raise RuntimeError(f"cuda: the driver is for CUDA {version}, not 13. {NO_DRIVER}")
    return check_status(driver.cuDeviceGet(0))


class Context:
    """Within `with`, this thread uses the GPU's primary context, which other libraries share.

    Afterwards it has its own again, so that PyTorch stays on the GPU that it chose.
    """

    def __init__(self, gpu: Any) -> None:
        self.handle = check_status(driver.cuDevicePrimaryCtxRetain(gpu))

    def __enter__(self) -> None:
        check_status(driver.cuCtxPushCurrent(self.handle))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()
