"""The rows for the factorisations and solvers. `n` is the size of the stack."""

from functools import partial

import numpy as np
import scipy.linalg
from table import Row, on_nodes

import pullback as pb
from pullback._primitives.linalg import solving
from pullback._primitives.ruled import attach_jvp

TYPES = ["float32", "float64", "complex64", "complex128"]
# Added to small random matrices, these keep them well conditioned and fix the order of pivots.
ROLLED = np.roll(np.eye(4, dtype=np.int8), 1, 0)
ONE = np.eye(3, dtype=np.int8)


def row(name, f, reference, *shapes, types=TYPES, **options):
    def stacked(n):
        return [(n, *shape) for shape in shapes]

    return Row(name, f, reference, types, stacked, -0.2, 0.2, **options)


def alike(name, f, *shapes):
    """`f` takes the library, whose `linalg` has this function as NumPy's does."""
    return row(name, lambda *xs: f(pb, *xs), lambda *xs: f(np, *xs), *shapes)


def lu_packed(lu, a):
    _, lower, upper = lu(a + ROLLED[:, :3])
    return lower @ (upper * upper)


def numpy_lu(a):
    return scipy.linalg.lu(a) if a.size else (None, a, a[:, :3])


def qr_joined(xp, a):
    q, r = xp.linalg.qr(a + ROLLED[:, :3])
    return q @ (r * r)


def substituted(a, b):
    return np.linalg.solve(np.triu(a + ONE), b)


def each(f):
    """SciPy's function of one matrix, whose result has that matrix's shape."""
    return lambda *xs: np.reshape([f(*x) for x in zip(*xs, strict=True)], xs[-1].shape)


def scaled(f):
    """The derivative as the matrix is scaled, which runs the primitives that only rules use."""
    return lambda a: pb.jvp(f, (a + ONE,), (a + ONE,))[1]


def scipy_polar(a):
    return scipy.linalg.polar(a)[1]


def lu_solved(linalg, a, b):
    return linalg.lu_solve(linalg.lu_factor(a + ROLLED), b)


ONE_TYPE = {"types": ["float64"], "smooth": False}  # tests/peers has the other types and orders
ROWS = [
    alike("cholesky", lambda xp, a: xp.linalg.cholesky(a + ONE), (3, 3)),
    alike("qr", qr_joined, (4, 3)),
    alike("solve", lambda xp, a, b: xp.linalg.solve(a + ROLLED, b), (4, 4), (4, 2)),
    row("lu", lambda a: lu_packed(pb.linalg.lu, a), lambda a: lu_packed(numpy_lu, a), (4, 3)),
    row(
        "solve_triangular",
        lambda a, b: pb.linalg.solve_triangular(a + ONE, b),
        substituted,
        (3, 3),
        (3, 2),
    ),
    row(
        "substitution",
        on_nodes(lambda a, b: solving.SUBSTITUTION(b, a, params=(False, False, True))[0]),
        lambda a, b: substituted(np.triu(a, 1), b),
        (3, 3),
        (3, 2),
        smooth=False,
    ),
    row(
        "lu_solve",
        partial(lu_solved, pb.linalg),
        each(partial(lu_solved, scipy.linalg)),
        (4, 4),
        (4, 2),
        **ONE_TYPE,
    ),
    row(
        "sqrtm_tangent",
        scaled(pb.linalg.sqrtm),
        each(lambda a: scipy.linalg.sqrtm(a + ONE) / 2),
        (3, 3),
        **ONE_TYPE,
    ),
    row(
        "polar_tangent",
        scaled(lambda a: pb.linalg.polar(a)[1]),
        each(lambda a: scipy_polar(a + ONE)),
        (3, 3),
        **ONE_TYPE,
    ),
    row("ruled", on_nodes(lambda x: attach_jvp(lambda *given: given[2], [x])[0]), lambda x: x, ()),
    alike("shortcut", lambda xp, a: a * xp.linalg.det(xp.eye(5, dtype=a.dtype) + 1), ()),
]
