"""Eigenvalues of symmetric matrices by cyclic Jacobi rotations, which need no branch.

A matrix that has converged only meets exact identities, so its neighbours change none of its bits.
"""

import math

import numpy as np

from pullback._codegen.language import (
    Value,
    Variable,
    any_lane,
    greater,
    load,
    math_op,
    select,
)
from pullback._codegen.math.arithmetic import FORMATS, bits_of
from pullback._primitives.linalg.decompositions import NOT_FINITE, SIGN_WEIGHTS
from pullback._runtime.cpu.stacks.matrices import LaneGroup, Stacked
from pullback._support.dtypes import bool_, int32

MAX_SWEEPS = 60  # convergence is quadratic, and takes fewer than 10 as a rule


def _normalize(group: LaneGroup, a: Stacked) -> tuple[Value, Value]:
    """Mirror the lower triangle, over a power of two that it gives, or make zeros if not finite."""
    form, kernel = FORMATS[group.dtype], group.kernel
    most = Variable(bits_of(group.fill(form.tiny)))  # by their bits, NaNs come above infinity
    for i, j in a.list_places():
        most.set(greater(most.get(), bits_of(abs(a.get(i, j)))))
    scale = (most.get() >> form.fraction << form.fraction).bits(group.dtype)
    for i in kernel.loop(0, a.rows):
        for j in kernel.loop(0, i + 1):
            a.set(i, j, x := select(scale < math.inf, a.get(i, j) / scale, 0))
            a.set(j, i, x)
    return scale, scale < math.inf


def _rotate(a: Stacked, vectors: Stacked | None, p: Value, q: Value) -> Value:
    """Make the element at `p, q` zero. It gives the lanes in which that was not negligible."""
    kernel, limits = p.kernel, np.finfo(a.dtype)
    first, second, off = a.get(p, p), a.get(q, q), a.get(p, q)
    is_needed = off * off > greater(
        abs(first * second) * limits.eps.item() ** 2, limits.tiny.item()
    )
    with kernel.when(any_lane(is_needed)):
        half = (second - first) * 0.5
        radius = math_op("copysign", math_op("sqrt", half * half + off * off), half)
        tangent = select(is_needed, off / (half + radius), 0)
        cosine = 1 / math_op("sqrt", 1 + tangent * tangent)
        for x in filter(None, (vectors, a)):
            for k in kernel.loop(0, a.rows):
                u, v = x.get(k, p), x.get(k, q)
                x.set(k, p, (u - tangent * v) * cosine)
                x.set(k, q, (v + tangent * u) * cosine)
        for k in kernel.loop(0, a.rows):
            for side in (p, q):
                a.set(side, k, a.get(k, side))
        a.set(p, p, first - tangent * off)
        a.set(q, q, second + tangent * off)
        for place in ((p, q), (q, p)):
            a.set(*place, select(is_needed, 0, off))
    return is_needed


def _sort(values: Stacked, vectors: Stacked | None) -> None:
    kernel, n = values.start.kernel, values.rows
    for i in kernel.loop(1, n):
        for step in kernel.loop(0, i):
            j = i - step
            values.swap((j - 1, 0), (j, 0), is_lower := values.get(j, 0) < values.get(j - 1, 0))
            for k in kernel.loop(0, n) if vectors else ():
                vectors.swap((k, j - 1), (k, j), is_lower)  # type: ignore[union-attr]


def _settle_signs(group: LaneGroup, vectors: Stacked) -> None:
    """As the NumPy tier does: see `has_settled_signs`."""
    kernel, weights = group.kernel, group.kernel.table(SIGN_WEIGHTS.tolist(), group.dtype)
    for j in kernel.loop(0, vectors.columns):
        total = Variable(group.fill(0))
        for i in kernel.loop(0, vectors.rows):
            total.set(total.get() + vectors.get(i, j) * load(weights, i, group.dtype))
        for i in kernel.loop(0, vectors.rows):
            vectors.set(i, j, select(total.get() < 0, -(x := vectors.get(i, j)), x))


def eigh(group: LaneGroup, arrays: list[Value], n: Value, _: Value, with_vectors: bool) -> None:
    a, values, kernel = group.load(arrays[0], n, n), group.allocate(n, 1), group.kernel
    scale, is_finite = _normalize(group, a)
    vectors = group.allocate(n, n) if with_vectors else None
    if vectors:
        vectors.set_identity()
    sweeps, moved = Variable(kernel.index(0)), Variable(kernel.constant(0, bool_, group.lanes))
    with kernel.forever():
        moved.set(False)
        for p in kernel.loop(0, n):
            for q in kernel.loop(p + 1, n):
                moved.set(moved.get() | _rotate(a, vectors, p, q))
        sweeps.set(sweeps.get() + 1)
        kernel.leave_if(~any_lane(moved.get()) | (sweeps.get() >= MAX_SWEEPS))
    for i in kernel.loop(0, n):
        values.set(i, 0, select(is_finite, a.get(i, i) * scale, 0))
    _sort(values, vectors)
    group.store(arrays[1], values)
    if vectors:
        _settle_signs(group, vectors)
        group.store(arrays[2], vectors)
    group.store_numbers(
        arrays[2 + with_vectors], select(is_finite, moved.get().to(int32), NOT_FINITE)
    )
