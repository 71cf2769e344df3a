"""Rows for the solvers, on problems whose solutions NumPy can write down."""

import numpy as np
import scipy.linalg
from table import Row

import pullback as pb

REAL = ["float64"]
ROWS = []  # these are composite, so test_composites.py checks them


def definite(xp, a):
    return a @ a.T + xp.eye(a.shape[0], dtype=a.dtype)


def krylov(name):
    return Row(
        name,
        lambda a, b: getattr(pb.linalg, name)(definite(pb, a), b, rtol=1e-14),
        lambda a, b: np.linalg.solve(definite(np, a), b),
        REAL,
        lambda n: [(3, n), (3,)],
    )


def cube_root(name, solve):
    return Row(name, lambda a: solve(a, pb.ones_like(a)), np.cbrt, REAL, lambda n: [(2,)], 0.5, 2)


def flow(a, y):
    found = pb.integrate.solve_ivp(lambda t, y: a @ y, (0, 0.1), y, rtol=1e-14, atol=1e-15)
    return found.y[:, -1]


SOLVERS = [
    *map(krylov, ["cg", "gmres", "bicgstab"]),
    Row(
        "eigsh",
        lambda a: pb.linalg.eigsh(definite(pb, a), 1)[0],
        lambda a: np.linalg.eigvalsh(definite(np, a))[-1:],
        REAL,
        lambda n: [(3, n)],
        smallest=1,
    ),
    cube_root("root", lambda a, x: pb.optimize.root(lambda x: x**3 - a, x).x),
    cube_root(
        "fixed_point",
        lambda a, x: pb.optimize.fixed_point(lambda x: (2 * x + a / x**2) / 3, x, xtol=1e-14),
    ),
    cube_root(
        "least_squares", lambda a, x: pb.optimize.least_squares(lambda x: x**3 - a, x, xtol=1e-14).x
    ),
    cube_root(
        "minimize",
        lambda a, x: pb.optimize.minimize(lambda x: pb.sum(x**4 / 4 - a * x), x, tol=1e-14).x,
    ),
    Row(
        "solve_ivp",
        flow,
        lambda a, y: scipy.linalg.expm(0.1 * a) @ y,
        REAL,
        lambda n: [(2, 2), (2,)],
    ),
]
