"""Rows for the spectral decompositions. Each result is free of arbitrary signs and phases."""

import numpy as np
from spectra import TYPES
from table import Row, on_nodes

import pullback as pb
from pullback import linalg
from pullback._primitives.linalg.decompositions import EIG, EIGH, SVD
from pullback._support.dtypes import complex_of, real_of

STEPS = np.array([0.6, 0.35, 0.1])
DOUBLE = ["float64", "complex128"]


def row(name, f, reference, kinds=DOUBLE, **options):
    """Small changes to stacks of a matrix whose values are well apart."""

    def shifted(g):
        return lambda x: g(x + np.diag(STEPS).astype(x.dtype))

    shapes = lambda n: [(n, 3, 3)]  # noqa: E731
    return Row(name, shifted(f), shifted(reference), kinds, shapes, -0.02, 0.02, **options)


def leading(a):
    u, s, vh = np.linalg.svd(a)
    return u[..., :2] * s[..., None, :2] @ vh[..., :2, :]


def scaled(f):
    """The derivative as the matrix is scaled, which runs the primitives that only rules use."""
    return lambda a: pb.jvp(f, (a,), (a,))[1]


def of_eigh(xp):
    def square(a):
        w, v = xp.linalg.eigh(a)
        return v * w[..., None, :] ** 2 @ xp.conj(v).mT

    return square


def of_truncated_svd(a):
    u, s, vh = linalg.truncated_svd(a, max_rank=2)
    return u * s[..., None, :] @ vh


def of_low_rank(a):
    return pb.matmul(*linalg.low_rank(a, max_rank=2))


def squares(a):
    return np.sum(a * a.mT, (-2, -1)) + 0j


def lapack(routine, option, reference, result=real_of, then=lambda x: x):
    f = on_nodes(lambda a: routine(a, params=(option,))[0])
    return row(routine.name, lambda a: then(f(a)), reference, result=result, smooth=False)


ROWS = [
    row("svdvals", linalg.svdvals, np.linalg.svdvals, TYPES, result=real_of),
    row("eigh", of_eigh(pb), of_eigh(np)),
    row("eigvals", lambda a: pb.sum(linalg.eigvals(a) ** 2, axis=-1), squares, result=complex_of),
    row("truncated_svd_tangent", scaled(of_truncated_svd), leading, smooth=False),
    row("low_rank_tangent", scaled(of_low_rank), leading, smooth=False),
    lapack(SVD, "values", np.linalg.svdvals),
    lapack(EIGH, False, np.linalg.eigvalsh),
    lapack(EIG, None, squares, complex_of, lambda w: pb.sum(w**2, axis=-1)),
]
