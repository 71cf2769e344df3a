"""The calls of cuSOLVER, cuFFT and cuBLAS's solvers, on stacks as those libraries lay them out.

They go by columns, so the last two axes of a matrix here are its columns and then its rows. None
is ever captured in a graph, since they allocate and may wait.
"""

import ctypes
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.sizes import Dim, size_hint
from pullback._runtime.cuda.driver import check_status, driver
from pullback._runtime.cuda.launching import Owned
from pullback._runtime.cuda.libraries import LibraryEnum, call, letter, query, scalar, type_code
from pullback._support.dtypes import KIND, DType, float32, int32, int64, real_of, uint8

MAX_PLANS, FFT_ALIGNMENT = 64, 16
MAX_BATCHED_ROWS = 256  # larger matrices are taken to fill the GPU one at a time
_LOWER = LibraryEnum.CUBLAS_FILL_MODE_LOWER


class Stack(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def code(self) -> int:
        return type_code(self.dtype)

    @property
    def typed(self) -> tuple[int, int]:
        return self.code, self.address


def suits_batching(count: Dim, rows: Dim) -> bool:
    """Whether one call should take a whole stack."""
    return count != 1 and size_hint(rows) <= MAX_BATCHED_ROWS


def _each(*stacks: Stack) -> list[list[Stack]]:
    """For each matrix of the first, its part of all."""
    axes, count = len(stacks[0].shape) - 2, stacks[0].matrices
    return [
        [Stack(x.address + at * x.nbytes // count, x.shape[axes:], x.dtype) for x in stacks]
        for at in range(count)
    ]


def _copy(gpu: Any, target: Stack, source: Stack) -> None:
    size = min(target.nbytes, source.nbytes)
    check_status(driver.cuMemcpyDtoDAsync(target.address, source.address, size, gpu.stream))


def _pointers(gpu: Any, x: Stack) -> Any:
    """The address of each matrix, in memory that the caller holds until its work is queued."""
    step = math.prod(x.shape[-2:]) * x.dtype.itemsize
    return gpu.upload(np.arange(x.address, x.address + x.nbytes, step, dtype=int64)).memory


def _solve(gpu: Any, name: str, info: Stack, *arguments: Any, asking: Any = None) -> None:
    """One of cuSOLVER's 64-bit interface, with the workspaces that it asks for."""
    handles = gpu.handles.solver, gpu.handles.solver_options
    sizes = ctypes.c_size_t(), ctypes.c_size_t()
    call(f"cusolverDnX{name}_bufferSize", *handles, *asking or arguments, *map(ctypes.byref, sizes))
    here, there = np.empty(sizes[1].value, uint8), gpu.allocate(sizes[0].value, uint8)
    spaces = there.block.handle, sizes[0].value, here.ctypes.data, here.size
    try:
        call(f"cusolverDnX{name}", *handles, *arguments, *spaces, info.address)
    finally:
        if here.size:
            gpu.wait()


def trsm(gpu: Any, b: Stack, a: Stack, x: Stack, adjoined: bool, lower: bool, unit: bool) -> None:
    """These alone go by rows. cuBLAS sees their transposes, and so solves from the right."""
    _copy(gpu, x, b)
    (n, k), name = b.shape[-2:], f"cublas{letter(b.dtype)}trsm"
    shared = (
        gpu.handles.blas,
        LibraryEnum.CUBLAS_SIDE_RIGHT,
        LibraryEnum.CUBLAS_FILL_MODE_UPPER if lower else _LOWER,
        LibraryEnum.CUBLAS_OP_C if adjoined else LibraryEnum.CUBLAS_OP_N,
        LibraryEnum.CUBLAS_DIAG_UNIT if unit else LibraryEnum.CUBLAS_DIAG_NON_UNIT,
        *(k, n, scalar(1, b.dtype)),
    )
    if suits_batching(count := b.matrices, n):
        of_a, of_x = _pointers(gpu, a), _pointers(gpu, x)
        return call(f"{name}Batched", *shared, of_a.block.handle, n, of_x.block.handle, k, count)
    for matrix, solution in _each(a, x):
        call(f"{name}_v2", *shared, matrix.address, n, solution.address, k)


def potrf(gpu: Any, a: Stack, factors: Stack, infos: Stack) -> None:
    _copy(gpu, factors, a)
    n, count = a.shape[-1], a.matrices
    if suits_batching(count, n):
        name, each = f"cusolverDn{letter(a.dtype)}potrfBatched", _pointers(gpu, factors)
        return call(name, gpu.handles.solver, _LOWER, n, each.block.handle, n, infos.address, count)
    for x, info in _each(factors, infos):
        _solve(gpu, "potrf", info, _LOWER, n, *x.typed, n, x.code)


def getrf(gpu: Any, a: Stack, factors: Stack, pivots: Stack, infos: Stack) -> None:
    """Pivots of 32 bits ask for the batched routine, which only takes square matrices."""
    _copy(gpu, factors, a)
    n, m = a.shape[-2:]
    if pivots.dtype is int32:
        name, each = f"cublas{letter(a.dtype)}getrfBatched", _pointers(gpu, factors)
        results = pivots.address, infos.address, a.matrices
        return call(name, gpu.handles.blas, n, each.block.handle, n, *results)
    for x, swaps, info in _each(factors, pivots, infos):
        matrix = m, n, *x.typed, m
        _solve(gpu, "getrf", info, *matrix, swaps.address, x.code, asking=(*matrix, x.code))


def geqrf(gpu: Any, a: Stack, factors: Stack, taus: Stack, infos: Stack, *bases: Stack) -> None:
    _copy(gpu, factors, a)
    n, m = a.shape[-2:]
    name = f"cusolverDn{letter(a.dtype)}{'un' if KIND[a.dtype] == 'c' else 'or'}gqr"
    for x, tau, info, *wanted in _each(factors, taus, infos, *bases):
        _solve(gpu, "geqrf", info, m, n, *x.typed, m, *tau.typed, x.code)
        for q in wanted:
            _copy(gpu, q, x)
            shared = gpu.handles.solver, m, q.shape[0], min(m, n), q.address, m, tau.address
            count = query(ctypes.c_int, f"{name}_bufferSize", *shared)
            work = gpu.allocate(count, a.dtype)
            call(name, *shared, work.block.handle, count, info.address)


def gesvd(gpu: Any, a: Stack, spoilt: Stack, values: Stack, infos: Stack, *rest: Any) -> None:
    """cuSOLVER needs as many rows as columns, so the longer side counts as the rows.

    After the values come the bases, if any, for the last axis but one and the last, and the job.
    """
    _copy(gpu, spoilt, a)
    (*bases, job), (n, m) = rest, sorted(a.shape[-2:])
    bases = bases[::-1] if a.shape[-2] <= a.shape[-1] else bases
    for x, s, info, *sides in _each(spoilt, values, infos, *bases):
        u, vt = sides or [x._replace(address=0)] * 2
        results = *s.typed, *u.typed, m, *vt.typed, n
        _solve(gpu, "gesvd", info, ord(job), ord(job), m, n, *x.typed, m, *results, x.code)


def syevd(gpu: Any, a: Stack, vectors: Stack, values: Stack, infos: Stack, wanted: bool) -> None:
    _copy(gpu, vectors, a)
    n = a.shape[-1]
    mode = (
        LibraryEnum.CUSOLVER_EIG_MODE_VECTOR if wanted else LibraryEnum.CUSOLVER_EIG_MODE_NOVECTOR
    )
    for x, w, info in _each(vectors, values, infos):
        _solve(gpu, "syevd", info, mode, _LOWER, n, *x.typed, n, *w.typed, x.code)


def geev(gpu: Any, a: Stack, spoilt: Stack, values: Stack, vectors: Stack, infos: Stack) -> None:
    _copy(gpu, spoilt, a)
    n, code = a.shape[-1], a.code
    modes = LibraryEnum.CUSOLVER_EIG_MODE_NOVECTOR, LibraryEnum.CUSOLVER_EIG_MODE_VECTOR
    for x, w, v, info in _each(spoilt, values, vectors, infos):
        _solve(gpu, "geev", info, *modes, n, *x.typed, n, *w.typed, code, 0, n, *v.typed, n, code)


def _destroy_plan(plan: int) -> tuple[int]:
    call("cufftDestroy", plan)
    return (0,)


@lru_cache(MAX_PLANS)
def _plan(gpu: Any, kind: str, lengths: tuple[int, ...], count: int) -> tuple[Owned, int]:
    """And the bytes that it works in."""
    plan = Owned(query(ctypes.c_int, "cufftCreate"), _destroy_plan)
    call("cufftSetAutoAllocation", plan.handle, 0)
    sizes, dense = np.array(lengths, int64), (None, 1, 0)
    layout = len(lengths), sizes.ctypes, *dense, *dense, LibraryEnum[f"CUFFT_{kind}"], count
    size = query(ctypes.c_size_t, "cufftMakePlanMany64", plan.handle, *layout)
    call("cufftSetStream", plan.handle, int(gpu.stream))
    return plan, size


def fft(gpu: Any, x: Stack, y: Stack, rank: int, inverse: bool) -> None:
    """Over the last `rank` axes, with no scaling."""
    spoilt = KIND[y.dtype] == "f"  # a transform to reals overwrites its input
    if spoilt or x.address % FFT_ALIGNMENT:  # another library's memory may start anywhere
        room = gpu.allocate(x.nbytes, uint8)
        _copy(gpu, copy := x._replace(address=room.block.handle), x)
        x = copy
    letters = dict(zip("fc", "RC" if real_of(x.dtype) is float32 else "DZ", strict=True))
    kind, shape = f"{letters[KIND[x.dtype]]}2{letters[KIND[y.dtype]]}", (y if spoilt else x).shape
    plan, size = _plan(gpu, kind, shape[-rank:], math.prod(shape[:-rank]))
    work = gpu.allocate(size, uint8)
    call("cufftSetWorkArea", plan.handle, work.block.handle)
    direction = [LibraryEnum.CUFFT_INVERSE if inverse else LibraryEnum.CUFFT_FORWARD] * (
        x.dtype is y.dtype
    )
    call(f"cufftExec{kind}", plan.handle, x.address, y.address, *direction)
