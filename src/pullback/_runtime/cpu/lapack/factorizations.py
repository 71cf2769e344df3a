"""The native versions of the triangular solve and of the Cholesky, LU and QR factorisations."""

from collections.abc import Callable
from functools import partial

from pullback._codegen.language import Value, Variable, lesser, load, store
from pullback._ir.node import Primitive
from pullback._primitives.linalg import factorizations, solving
from pullback._runtime.cpu.lapack.calling import Job, Matrix, Workspace
from pullback._support.dtypes import DType, int32, int64, part_count, real_of

_PANEL = 32  # columns of a block of reflectors


def substitution(job: Job, adjoined: bool, lower: bool, unit: bool) -> None:
    b, a, x = job.arrays
    n, k = b.shape
    job.copy(x, b)
    # BLAS sees every matrix transposed, so it solves from the right with the other triangle.
    triangle, operation = "U" if lower else "L", "C" if adjoined else "N"
    job.call("trsm", "R", triangle, operation, "U" if unit else "N", k, n, 1.0, a, n, x, k)


def cholesky(job: Job) -> None:
    a, lower, info = job.arrays
    job.copy(lower, a)
    # LAPACK sees the transpose, whose upper factor is the transpose of the lower one.
    job.call("potrf", "U", a.shape[0], lower, a.shape[0], info)
    _keep_triangle(job, lower, lower=True)


def lu(job: Job) -> None:
    a, packed, order, swaps, info = job.arrays
    m, n = a.shape
    work, pivots = job.scratch((m, n)), job.scratch((min(m, n),), int32)
    job.copy(work, a)
    job.call("getrf", m, n, work, m, pivots, info)
    job.copy(packed, work)
    job.run("order", _follow_pivots, order, swaps, pivots, m, min(m, n))


def qr(job: Job, mode: str) -> None:
    a, *q, r = job.arrays
    (m, n), k = a.shape, r.shape[0]
    work, tau, info = job.scratch((m, max(n, k))), job.scratch((min(m, n),)), job.scratch((), int32)
    job.copy(work.corner(m, n), a)
    if is_blocked := min(m, n) >= 2 * _PANEL:  # its recursive panels are thrice as quick
        blocks, spare = job.scratch((_PANEL, min(m, n))), job.scratch((_PANEL, max(n, k)))
        job.call("geqrt", m, n, _PANEL, work, m, blocks, _PANEL, spare, info)
    else:
        job.call("geqrf", m, n, work, m, tau, Workspace(n), info)
    job.copy(r, work.corner(k, n))
    _keep_triangle(job, r, lower=False)
    if mode == "r":
        return
    if is_blocked:
        basis = job.scratch((m, k))
        job.run(("identity", job.dtype.name), partial(_set_identity, job.dtype), basis, m, k)
        reflectors = min(m, n), _PANEL, work, m, blocks, _PANEL
        job.call("gemqrt", "L", "N", m, k, *reflectors, basis, m, spare, info)
    else:
        basis, name = work.corner(m, k), "ungqr" if job.is_complex else "orgqr"
        job.call(name, m, k, min(m, n), work, m, tau, Workspace(k), info)
    job.copy(q[0], basis)


def _set_identity(dtype: DType, x: Value, m: Value, k: Value) -> None:
    kernel, part, parts = x.kernel, real_of(dtype), part_count(dtype)
    for at in kernel.loop(0, m * k * parts):
        store(x, at, kernel.constant(0, part))
    for j in kernel.loop(0, k):
        store(x, j * (m + 1) * parts, kernel.constant(1, part))


def _keep_triangle(job: Job, x: Matrix, lower: bool) -> None:
    job.run(("triangle", x.dtype.name, lower), partial(_clear, x.dtype, lower), x, *x.shape)


def _clear(dtype: DType, lower: bool, x: Value, m: Value, n: Value) -> None:
    kernel, part = x.kernel, real_of(dtype)
    lanes = dtype.itemsize // part.itemsize
    for i in kernel.loop(0, m):
        for j in kernel.loop(i + 1, n) if lower else kernel.loop(0, lesser(i, n)):
            store(x, (i * n + j) * lanes, kernel.constant(0, part, lanes))


def _follow_pivots(order: Value, swaps: Value, pivots: Value, m: Value, count: Value) -> None:
    """LAPACK lists, from 1, the row that each row was swapped with in its turn."""
    kernel = order.kernel
    for i in kernel.loop(0, m):
        store(order, i, i)
    total = Variable(kernel.index(0))
    for i in kernel.loop(0, count):
        j = load(pivots, i, int32).to(int64) - 1
        mine, other = load(order, i, int64), load(order, j, int64)
        store(order, i, other)
        store(order, j, mine)
        total.set(total.get() + i.ne(j).to(int64))
    store(swaps, 0, total.get())


RECIPES: dict[Primitive, Callable[..., None]] = {
    solving.SUBSTITUTION: substitution,
    factorizations.cholesky: cholesky,
    factorizations.lu: lu,
    factorizations.qr: qr,
}
