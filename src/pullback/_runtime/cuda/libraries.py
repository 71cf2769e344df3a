"""cuBLAS, cuSOLVER and cuFFT, through ctypes. Each loads when it is first needed.

The prototypes and the numbers here are tested against NVIDIA's headers.
"""

import ctypes
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

import numpy as np

from pullback._runtime.cuda.driver import EXTRA
from pullback._support.dtypes import DType, uint8

KINDS = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "c": ctypes.c_int8,
}
# Those of cuSOLVER's 64-bit interface, between its handle and options and its workspaces.
_GENERAL = {
    "potrf": "il ipl i",
    "getrf": "ll ipl p i",
    "geqrf": "ll ipl ip i",
    "gesvd": "ccll ipl ip ipl ipl i",
    "syevd": "iil ipl ip i",
    "geev": "iil ipl ip ipl ipl i",
}
PROTOTYPES = {
    "cublasCreate_v2": "p",
    "cublasSetStream_v2": "pp",
    "cublasSetWorkspace_v2": "ppz",
    "cublasSetMathMode": "pi",
    "cublasGemmStridedBatchedEx_64": "p ii lll p pill pill p pill l ii",
    **{f"cublas{x}trsm_v2": "p iiii ii p pi pi" for x in "SDCZ"},
    **{f"cublas{x}trsmBatched": "p iiii ii p pi pi i" for x in "SDCZ"},
    **{f"cublas{x}getrfBatched": "p i pi p p i" for x in "SDCZ"},
    "cusolverDnCreate": "p",
    "cusolverDnCreateParams": "p",
    "cusolverDnSetStream": "pp",
    **{f"cusolverDn{x}potrfBatched": "p i i pi p i" for x in "SDCZ"},
    **{f"cusolverDn{x}gqr": "p iii pi p pi p" for x in ("Sor", "Dor", "Cun", "Zun")},
    **{f"cusolverDn{x}gqr_bufferSize": "p iii pi p p" for x in ("Sor", "Dor", "Cun", "Zun")},
    **{f"cusolverDnX{x}": f"pp {kinds} pz pz p" for x, kinds in _GENERAL.items()},
    **{f"cusolverDnX{x}_bufferSize": f"pp {kinds} pp" for x, kinds in _GENERAL.items()},
    "cusolverDnXgetrf_bufferSize": "pp ll ipl i pp",  # it alone leaves an array out
    "cufftCreate": "p",
    "cufftDestroy": "i",
    "cufftSetAutoAllocation": "ii",
    "cufftMakePlanMany64": "i ip pll pll i l p",
    "cufftSetStream": "ip",
    "cufftSetWorkArea": "ip",
    **{f"cufftExec{x}": "ippi" for x in ("C2C", "Z2Z")},
    **{f"cufftExec{x}": "ipp" for x in ("R2C", "C2R", "D2Z", "Z2D")},
}


class LibraryEnum(IntEnum):
    CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_C_32F, CUDA_C_64F, CUDA_R_16BF = 0, 1, 2, 4, 5, 14
    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C = 0, 1, 2
    CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER = 0, 1
    CUBLAS_DIAG_NON_UNIT, CUBLAS_DIAG_UNIT, CUBLAS_SIDE_RIGHT = 0, 1, 1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77
    CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, CUBLAS_GEMM_DEFAULT = 16, -1
    CUSOLVER_EIG_MODE_NOVECTOR, CUSOLVER_EIG_MODE_VECTOR = 0, 1
    CUFFT_C2C, CUFFT_R2C, CUFFT_C2R = 0x29, 0x2A, 0x2C
    CUFFT_Z2Z, CUFFT_D2Z, CUFFT_Z2D = 0x69, 0x6A, 0x6C
    CUFFT_FORWARD, CUFFT_INVERSE = -1, 1
    CUBLAS_STATUS_ALLOC_FAILED, CUSOLVER_STATUS_ALLOC_FAILED, CUFFT_ALLOC_FAILED = 3, 2, 2


_NO_MEMORY = {
    "cublas": LibraryEnum.CUBLAS_STATUS_ALLOC_FAILED,
    "cusolver": LibraryEnum.CUSOLVER_STATUS_ALLOC_FAILED,
    "cufft": LibraryEnum.CUFFT_ALLOC_FAILED,
}
_TYPES = {
    "float16": LibraryEnum.CUDA_R_16F,
    "bfloat16": LibraryEnum.CUDA_R_16BF,
    "float32": LibraryEnum.CUDA_R_32F,
    "float64": LibraryEnum.CUDA_R_64F,
    "complex64": LibraryEnum.CUDA_C_32F,
    "complex128": LibraryEnum.CUDA_C_64F,
}
WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper


@cache
def type_code(dtype: DType) -> int:
    return _TYPES[dtype.name]


def letter(dtype: DType) -> str:
    return "SDCZ"["fdFD".index(dtype.char)]


@cache
def scalar(number: int, dtype: DType) -> Any:
    """For an argument that points to a number."""
    return np.array(number, dtype).ctypes


def load(library: str) -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)
    except DynamicLibNotFoundError as error:
        raise ImportError(EXTRA) from error


@cache
def _function(name: str) -> tuple[Any, str]:
    library = next(filter(name.startswith, _NO_MEMORY))
    function = getattr(load(library), name)
    function.argtypes = [KINDS[kind] for kind in PROTOTYPES[name].replace(" ", "")]
    return function, library


def call(name: str, *arguments: Any) -> None:
    function, library = _function(name)
    for kind, x in zip(function.argtypes, arguments, strict=True):
        if kind is ctypes.c_int and x >= 1 << 31:  # ctypes would wrap it
            raise ValueError(f"cuda: {name} takes sizes below 2**31, not {x}")
    if (status := function(*arguments)) == _NO_MEMORY[library]:
        raise MemoryError(f"cuda: the GPU has no memory left for {name}")
    if status:
        raise RuntimeError(f"cuda: {name} failed with status {status}")


def query(kind: Any, name: str, *arguments: Any) -> Any:
    """The result that a function leaves in its last argument."""
    call(name, *arguments, ctypes.byref(result := kind()))
    return result.value


class Handles:
    """Those of one device. They are made in its context, and work on its stream."""

    def __init__(self, device: Any) -> None:
        self._device = device

    @cached_property
    def blas(self) -> int:
        """With a workspace of its own, cuBLAS allocates nothing while a graph is captured."""
        self._workspace = self._device.allocate(WORKSPACE_BYTES, uint8)
        handle: int = query(ctypes.c_void_p, "cublasCreate_v2")
        call("cublasSetStream_v2", handle, int(self._device.stream))  # it resets the workspace
        call("cublasSetWorkspace_v2", handle, self._workspace.block.handle, WORKSPACE_BYTES)
        call(
            "cublasSetMathMode",
            handle,
            LibraryEnum.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
        )
        return handle

    @cached_property
    def solver(self) -> int:
        handle: int = query(ctypes.c_void_p, "cusolverDnCreate")
        call("cusolverDnSetStream", handle, int(self._device.stream))
        return handle

    @cached_property
    def solver_options(self) -> Any:
        return query(ctypes.c_void_p, "cusolverDnCreateParams")
