"""The native versions of the singular value and eigenvalue decompositions."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from pullback._codegen.language import Value, Variable, greater, load, offset, select, store
from pullback._codegen.vectors import across_lanes, lane_sums, vector_loop
from pullback._ir.node import Primitive
from pullback._ir.sizes import round_up
from pullback._primitives.linalg.decompositions import (
    EIG,
    EIGH,
    NOT_FINITE,
    SIGN_WEIGHTS,
    SVD,
    has_settled_signs,
    has_singular_signs,
    is_middling,
)
from pullback._runtime.cpu.lapack.calling import Job, Matrix, Workspace
from pullback._runtime.cpu.lapack.reflections import PANEL, bidiagonalise, multiply_out, negligible
from pullback._runtime.cpu.lapack.rotations import MAX_SWEEPS, diagonalise, rotate
from pullback._support.dtypes import DType, float64, int32, int64, part_count, real_of, signed_of

_WORTH_SHARING = 48  # rows and columns
_SLOW_REFLECTORS = 100  # more complex ones leave the other thread time for all the rotations


@contextmanager
def _screen_input(job: Job) -> Iterator[tuple[Matrix, Matrix]]:
    """A copy of the matrix for LAPACK, with zeros in its place unless it is finite, and the
    largest of its numbers.
    """
    a, status, dtype = job.arrays[0], job.arrays[-1], real_of(job.dtype)
    work, verdict, largest = job.scratch(a.shape), job.scratch((), int32), job.scratch((), dtype)
    count = math.prod(a.shape) * (1 + job.is_complex)
    job.copy(work, a)
    job.run(("screen", dtype.name), partial(_screen, dtype), verdict, largest, work, count)
    yield work, largest
    job.run("report", _report, status, verdict)


def _screen(dtype: DType, verdict: Value, largest: Value, work: Value, count: Value) -> None:
    kernel, bits, width = work.kernel, signed_of(dtype), work.kernel.vector_bytes // dtype.itemsize
    most = Variable(kernel.constant(0, bits, width))  # by their bits, NaNs come above infinity
    for ((i, lanes),) in vector_loop(kernel, 0, count, width, masked=True):
        most.set(greater(abs(load(work, i, dtype, width, lanes.mask())).bits(bits), most.get()))
    found = across_lanes(lambda a, b: [greater(a[0], b[0])], [most.get()])[0].bits(dtype)
    store(largest, 0, found)
    store(verdict, 0, select(found < math.inf, kernel.constant(0, int32), NOT_FINITE))
    for i in kernel.loop(0, select(found < math.inf, 0, count)):
        store(work, i, kernel.constant(0, dtype))


def _report(status: Value, verdict: Value) -> None:
    found = load(verdict, 0, int32)
    store(status, 0, select(found.ne(0), found, load(status, 0, int32)))


def svd(job: Job, mode: str) -> None:
    a, *results, info = job.arrays
    (m, n), k, long = a.shape, min(a.shape), max(a.shape)
    size, reals = SVD.min_workspaces(m, n, job.dtype, mode)
    if mode == "values":
        s, u, vh = results[0], job.scratch((1, 1)), job.scratch((1, 1))
    else:
        s, u, vh = results[1], job.scratch(results[0].shape), job.scratch(results[2].shape)
    letter, least = {"full": "A", "reduced": "S", "values": "N"}[mode], 4 * k + long
    rwork = [job.scratch((reals,), real_of(job.dtype))] if job.is_complex else []
    iwork, plain = job.scratch((8 * k,), int32), job.scratch((), int32)

    def hand_over() -> None:
        for result, part in zip(results[::2], (u, vh), strict=True) if mode != "values" else ():
            job.copy(result, part)

    with _screen_input(job) as (work, largest):
        shared = m, n, work, m, s, u, u.leading, vh, vh.leading
        job.run("set", _set, plain, 1)
        if mode == "reduced":
            _svd_by_reflections(job, work, largest, plain)
        with job.when(plain):
            job.call("gesdd", letter, *shared, Workspace(size), *rwork, iwork, info)
            hand_over()
        job.copy(plain, info)
        with job.when(plain):  # gesvd is slower, but converges where gesdd does not
            job.copy(work, a)
            job.call("gesvd", letter, letter, *shared, job.scratch((least,)), least, *rwork, info)
            hand_over()
    if mode != "values":
        vectors = results[0], m, results[0].leading, results[2], n, k * has_singular_signs(m, n)
        job.run(("signs", job.dtype.name), partial(_settle_signs, job.dtype), *vectors)


def _settle_signs(dtype: DType, *operands: Value) -> None:
    """As the NumPy tier does: see `is_middling`."""
    u, m, columns, vh, n, k = operands
    kernel, real, parts = u.kernel, real_of(dtype), part_count(dtype)
    width = kernel.vector_bytes // real.itemsize
    weights = kernel.table(SIGN_WEIGHTS.tolist(), real)
    for i in kernel.loop(0, k):
        row, total = offset(vh, i * n, dtype), Variable(kernel.constant(0, real, width))
        for ((j, lanes),) in vector_loop(kernel, 0, n * parts, width, masked=True):
            x, weight = (load(array, j, real, width, lanes.mask()) for array in (row, weights))
            total.set(total.get() + x * weight)
        with kernel.when(lane_sums([total.get()])[0] < 0):
            for start, count, step in (row, n, 1), (offset(u, i, dtype), m, columns):
                for at in kernel.loop(0, count * step * parts, step * parts):
                    store(start, at, -load(start, at, real, parts))


def _svd_by_reflections(job: Job, work: Matrix, largest: Matrix, plain: Matrix) -> None:
    """Reflections as in gesdd and then rotations, arranged for two threads. It clears `plain` if
    the matrix is middling, and needs no rescaling.
    """
    (m, n), real, (_, left, s, right, info) = work.shape, real_of(job.dtype), job.arrays
    k, long, lanes = min(m, n), max(m, n), job.machine.vector_bytes // real.itemsize
    suits = is_middling(m, n)
    job.is_shared, (k, long) = suits and k >= _WORTH_SHARING, (k, long) if suits else (0, 0)
    chosen = job.scratch((), int32)
    e, width, tall = job.scratch((k,), real), round_up(k, PANEL * lanes), m >= n
    outer_u, outer_v = job.scratch((m, k)), job.scratch((n, k))
    rotations = [job.scratch((2 * k, MAX_SWEEPS * k), real) for _ in range(2)]
    sweeps, places = job.scratch((2 * MAX_SWEEPS * k + 1,), int64), job.scratch((k,), int64)
    noted = k, sweeps, job.scratch((2 * k + 1,), float64), places

    def side(rows: int, shift: int) -> tuple[Matrix | int, ...]:
        length = round_up(rows, PANEL * lanes)
        bank, spare = job.scratch((length + lanes, k)), job.scratch((width + lanes, rows))
        return rows, k, bank, length, job.scratch((k,)), shift, spare

    def run(write: Callable[..., None], *operands: Matrix | int) -> None:
        job.run((write.__name__, job.dtype.name), partial(write, job.dtype, lanes), *operands)

    def turn(result: Matrix, outer: Matrix, is_short: bool, phase: int) -> None:
        """By a real matrix, so a complex one counts as a real one of twice the rows."""
        inner, panel = job.scratch((width, k), real), job.scratch((PANEL * lanes, k), real)
        job.phase = 1 if job.is_complex and k > _SLOW_REFLECTORS else phase
        run(rotate, inner, width, rotations[is_short], int(is_short), panel, *noted)
        job.phase = phase
        rows = outer.leading * (1 + job.is_complex)
        operands = outer, rows, inner, max(width, 1), 0.0, result, rows
        job.call("gemm", "N", "N", rows, k, k, 1.0, *operands, real=True)

    job.run(("moderate", real.name), partial(_moderate, real), chosen, plain, largest, int(suits))
    with job.when(chosen):
        q, p = side(long, 0), side(k, 1)
        matrix = (work, 1, m) if tall else (work, m, 1)
        run(bidiagonalise, *matrix, long, k, *q[2:4], *p[2:4], q[4], p[4], s, e, q[6])
        job.phase = 1
        run(diagonalise, s, e, *rotations, info, *noted)
        job.phase = 2
        run(multiply_out, outer_u, *(q if tall else p))
        run(multiply_out, outer_v, *(p if tall else q))
        turn(work, outer_u, not tall, phase=3)
        job.copy(left.corner(m, k), work.corner(m, k))
        turn(right, outer_v, tall, phase=4)
    job.phase = 5


def _set(flag: Value, value: Value) -> None:
    store(flag, 0, value.to(int32))


def _moderate(dtype: DType, yes: Value, no: Value, largest: Value, suits: Value) -> None:
    """Whether the largest number is far from underflow and overflow."""
    size, least = load(largest, 0, dtype), negligible(dtype) / float(np.finfo(dtype).eps)
    _set(yes, fits := (size > least) & (size < 1 / least) & suits.ne(0))
    _set(no, ~fits)


def eigh(job: Job, with_vectors: bool) -> None:
    a, values, *vectors, info = job.arrays
    n, letter = a.shape[0], "V" if with_vectors else "N"
    size, reals = EIGH.min_workspaces(n, n, job.dtype, with_vectors)
    name, rwork = ("heevd", [Workspace(reals, values.dtype)]) if job.is_complex else ("syevd", [])
    iwork = Workspace(3 + 5 * n if with_vectors else 1, int32)
    with _screen_input(job) as (work, _):
        job.call(name, letter, "L", n, work, n, values, Workspace(size), *rwork, iwork, info)
    if with_vectors:
        # As the right vectors of an SVD with no left ones. They lie by columns, and so as rows.
        signs = work, 0, 1, work, n, n * has_settled_signs(n, job.dtype)
        job.run(("signs", job.dtype.name), partial(_settle_signs, job.dtype), *signs)
        job.copy(vectors[0], work)


def eig(job: Job, _: None) -> None:
    a, values, vectors, info = job.arrays
    n, right = a.shape[0], job.scratch(a.shape)
    size, reals = EIG.min_workspaces(n, n, job.dtype, None)
    sides = job.scratch((1, 1)), 1, right, n, Workspace(size)
    with _screen_input(job) as (work, _largest):
        if job.is_complex:
            rwork = job.scratch((reals,), real_of(job.dtype))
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
