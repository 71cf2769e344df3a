"""The native versions of the singular value and eigenvalue decompositions."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pullback._backends.cpu.lapack.calling import Job, Part, Workspace
from pullback._graph.dtypes import DType, int32, int64, real_of
from pullback._graph.node import Primitive
from pullback._kernel.language import Value, Variable, load, select, store
from pullback._primitives.spectral import EIG, EIGH, NOT_FINITE, SVD


@contextmanager
def _screened(job: Job) -> Iterator[Part]:
    """A copy of the matrix for LAPACK, with zeros in its place unless it is finite."""
    a, status, dtype = job.arrays[0], job.arrays[-1], real_of(job.dtype)
    work, verdict = job.scratch(a.shape), job.scratch((), int32)
    count = math.prod(a.shape) * (1 + job.is_complex)
    job.copy(work, a)
    job.run(("screen", dtype.name), partial(_screen, dtype), verdict, work, count)
    yield work
    job.run("report", _report, status, verdict)


def _screen(dtype: DType, verdict: Value, work: Value, count: Value) -> None:
    kernel = work.kernel
    found = Variable(kernel.constant(0, int32))
    for i in kernel.loop(0, count):
        found.set(select(abs(load(work, i, dtype)) < math.inf, found.get(), NOT_FINITE))
    store(verdict, 0, found.get())
    for i in kernel.loop(0, select(found.get().ne(0), count, 0)):
        store(work, i, kernel.constant(0, dtype))


def _report(status: Value, verdict: Value) -> None:
    found = load(verdict, 0, int32)
    store(status, 0, select(found.ne(0), found, load(status, 0, int32)))


def svd(job: Job, mode: str) -> None:
    a, *results, info = job.arrays
    (m, n), k, long = a.shape, min(a.shape), max(a.shape)
    if mode == "values":
        s, u, vh, reals = results[0], job.scratch((1, 1)), job.scratch((1, 1)), 7 * k
    else:
        s, u, vh = results[1], job.scratch(results[0].shape), job.scratch(results[2].shape)
        reals = k * max(5 * k + 5, 2 * long + 2 * k + 1)
    letter, rows = {"full": "A", "reduced": "S", "values": "N"}[mode], job.scratch((), int32)
    rwork = [job.scratch((reals,), real_of(job.dtype))] if job.is_complex else []
    iwork, least = job.scratch((8 * k,), int32), 4 * k + long
    with _screened(job) as work:
        shared = n, work, m, s, u, u.leading, vh, vh.leading
        job.call("gesdd", letter, m, *shared, Workspace(), *rwork, iwork, info)
        # gesvd is slower, but converges where gesdd does not. Given no rows, it returns at once.
        job.run("rows to retry", _rows_to_retry, rows, info, m)
        job.copy(work, a)
        job.call("gesvd", letter, letter, rows, *shared, job.scratch((least,)), least, *rwork, info)
    if mode != "values":
        job.copy(results[0], u)
        job.copy(results[2], vh)


def _rows_to_retry(rows: Value, info: Value, m: Value) -> None:
    store(rows, 0, select(load(info, 0, int32).ne(0), m, 0).to(int32))


def eigh(job: Job, with_vectors: bool) -> None:
    a, values, *vectors, info = job.arrays
    n, letter = a.shape[0], "V" if with_vectors else "N"
    name, rwork = ("heevd", [Workspace(values.dtype)]) if job.is_complex else ("syevd", [])
    with _screened(job) as work:
        job.call(name, letter, "L", n, work, n, values, Workspace(), *rwork, Workspace(int32), info)
    if with_vectors:
        job.copy(vectors[0], work)


def eig(job: Job, _: None) -> None:
    a, values, vectors, info = job.arrays
    n, right = a.shape[0], job.scratch(a.shape)
    sides = job.scratch((1, 1)), 1, right, n, Workspace()
    with _screened(job) as work:
        if job.is_complex:
            rwork = job.scratch((2 * n,), real_of(job.dtype))
            job.call("geev", "N", "V", n, work, n, values, *sides, rwork, info)
            job.copy(vectors, right)
        else:
            real, imag = job.scratch((n,)), job.scratch((n,))
            job.call("geev", "N", "V", n, work, n, real, imag, *sides, info)
            unpack = partial(_unpack_pairs, job.dtype)
            job.run(("pairs", job.dtype.name), unpack, values, vectors, real, imag, right, n)


def _unpack_pairs(dtype: DType, *operands: Value) -> None:
    """A conjugate pair shares two columns, the real and the imaginary part of its first vector.

    That is the one whose eigenvalue has a positive imaginary part.
    """
    values, vectors, real, imag, packed, n = operands
    for j in n.kernel.loop(0, n):
        part = load(imag, j, dtype)
        store(values, 2 * j, load(real, j, dtype))
        store(values, 2 * j + 1, part)
        # If LAPACK failed, the parts may be anything, and must not lead outside the matrix.
        first, second = (part > 0) & (j + 1 < n), (part < 0) & (j > 0)
        for i in n.kernel.loop(0, n):
            x = load(packed, (j - second.to(int64)) * n + i, dtype)
            y = load(packed, (j + first.to(int64)) * n + i, dtype)
            store(vectors, 2 * (i * n + j), x)
            store(vectors, 2 * (i * n + j) + 1, select(first, y, select(second, -y, 0.0)))


RECIPES: dict[Primitive, Callable[..., None]] = {SVD: svd, EIGH: eigh, EIG: eig}
