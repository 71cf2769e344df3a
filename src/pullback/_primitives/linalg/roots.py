"""The principal square root of a matrix, and the Sylvester equation that its tangent solves.

The root is found by the Schur method (Björck and Hammarling, 1983), in real arithmetic for a real
matrix (Higham, 1987). Its derivatives divide only by sums of eigenvalues, and never by gaps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step, Tangents
from pullback._primitives.arithmetic import add, subtract
from pullback._primitives.contraction import matmul
from pullback._primitives.extern import ExternCall, lapack
from pullback._primitives.linalg.decompositions import NOT_FINITE
from pullback._primitives.linalg.degeneracy import times
from pullback._primitives.linalg.factorizations import Factorization
from pullback._primitives.linalg.matrices import adjoint, product
from pullback._primitives.views import or_zeros
from pullback._support.dtypes import KIND, Array, int32

NO_CONVERGENCE, NEGATIVE, DEFECTIVE = 1, 2, 3  # the statuses of `SchurRoot`, beside NOT_FINITE
_BLOCK = 48  # LAPACK's trsyl is unblocked, so larger equations are halved


def _middle(t: Array) -> int:
    """Where to halve a Schur form without cutting one of its 2 by 2 blocks."""
    half = len(t) // 2
    return half + bool(t[half, half - 1])


def _multiply(a: Array, b: Array) -> Array:
    """With SciPy's BLAS. NumPy's has threads of its own, which would spin against LAPACK's."""
    from scipy.linalg import get_blas_funcs

    result: Array = get_blas_funcs("gemm", (a, b))(1, a, b)
    return result


def _solve_sylvester(trsyl: Any, a: Array, b: Array, c: Array) -> Array:
    """`y` with `a @ y + y @ b == c`, for Schur forms `a` and `b`. It is NaN if there is none."""
    if not c.any():
        return c
    if max(c.shape) <= _BLOCK:
        y, scale, is_singular = trsyl(a, b, c)
        return np.full_like(c, np.nan) if is_singular else y / scale
    if len(a) >= len(b):
        h = _middle(a)
        low = _solve_sylvester(trsyl, a[h:, h:], b, c[h:])
        rest = c[:h] - _multiply(a[:h, h:], low)
        return np.vstack([_solve_sylvester(trsyl, a[:h, :h], b, rest), low])
    h = _middle(b)
    left = _solve_sylvester(trsyl, a, b[:h, :h], c[:, :h])
    rest = c[:, h:] - _multiply(left, b[:h, h:])
    return np.hstack([left, _solve_sylvester(trsyl, a, b[h:, h:], rest)])


def _root_of_schur_form(trsyl: Any, t: Array, roots: Array) -> Array:
    """The root of `t` that has these eigenvalues."""
    if len(t) == 1:
        return np.array([roots if KIND[t.dtype] == "c" else roots.real], t.dtype)
    if (h := _middle(t)) == len(t):  # a conjugate pair, with its real part on the diagonal
        u = t / (2 * roots[0].real)
        u[0, 0] = u[1, 1] = roots[0].real
        return np.asarray(u, t.dtype)
    u = np.zeros_like(t)
    u[:h, :h] = _root_of_schur_form(trsyl, t[:h, :h], roots[:h])
    u[h:, h:] = _root_of_schur_form(trsyl, t[h:, h:], roots[h:])
    u[:h, h:] = _solve_sylvester(trsyl, u[:h, :h], u[h:, h:], t[:h, h:])
    return u


def _find_root(trsyl: Any, t: Array, values: Array) -> tuple[Array, int]:
    """The principal root of a Schur form with the eigenvalues `values`, and a status."""
    eps, size = float(np.finfo(t.dtype).eps), float(np.abs(t).max())
    noise = 8 * len(t) ** 0.5 * eps * size
    # Rounding must not send equal eigenvalues to opposite sides of the branch cut.
    on_cut = (values.real < 0) & (np.abs(values.imag) <= noise)
    is_zero = values.real >= -noise
    if (doubtful := on_cut & ~is_zero & (values.real >= -(eps**0.5) * size)).any():
        # Rounding moves the zeros of a matrix that is not normal further, but not its rank.
        nullity = (np.linalg.svdvals(t) <= noise).sum()
        is_zero |= doubtful & (np.abs(values).argsort().argsort() < nullity)
    values = np.where(on_cut, np.where(is_zero, 0, values.real), values)
    if KIND[t.dtype] != "c" and values[on_cut].any():
        return t, NEGATIVE
    vanishes = np.abs(values) < eps * size
    with np.errstate(all="ignore"):
        u = _root_of_schur_form(trsyl, t, np.sqrt(values))
        if vanishes.sum() < 2 and np.isfinite(u).all():
            return u, 0
        # Between two zeros, that divides rounding errors by almost nothing. With the zeros lifted,
        # the root keeps half its digits, and is huge only if they are defective.
        lifted = _root_of_schur_form(trsyl, t, np.sqrt(np.where(vanishes, eps * size, values)))
        if np.abs(lifted).max() <= size**0.5 / eps**0.25:
            return (u if np.abs(u - lifted).max() <= noise**0.5 else lifted), 0
    return u, 0 if np.isfinite(u).all() else DEFECTIVE


class SchurRoot(Factorization):
    """A unitary `q` and a Schur form `u`, such that `q @ u @ adjoint(q)` is the principal square
    root, and a status. Where that is not 0, both are the identity.
    """

    smooth, on_host = False, True

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type, inputs[0].type, (inputs[0].shape[:-2], int32)), None

    def factoriser(self, step: Step) -> Callable[[Any], Any]:
        (*_, n), dtype = step.shape[0]
        gees, trsyl, one = lapack("gees", dtype), lapack("trsyl", dtype), np.eye(n, dtype=dtype)

        def factorise(a: Array) -> tuple[Array, Array, int]:
            if not n or not np.isfinite(a).all():
                return one, one, NOT_FINITE if n else 0
            t, _, *w, q, _, info = gees(lambda *_: None, a, lwork=64 * n)
            if info:
                return one, one, NO_CONVERGENCE
            u, status = _find_root(trsyl, t, w[0] + 1j * w[1] if len(w) == 2 else w[0])
            return (one, one, status) if status else (q, u, 0)

        return factorise


class Sylvester(ExternCall):
    """The `y` with `x @ y + y @ x == c`. The inputs are `c`, `x`, and then constant factors of `x`.

    The value comes from the factors and the derivative from `x`, so every order uses the same ones.
    """

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (inputs[0].type,), None

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        (y,), dc, dx = outputs, or_zeros(tangents[0], inputs[0]), tangents[1]
        return self(subtract(dc, add(matmul(dx, y), matmul(y, dx))) if dx else dc, *inputs[1:])

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        return [adjoint(self(adjoint(cotangent[0]), *node.inputs[1:])[0])]


class SchurSylvester(Sylvester):
    """The factors are those of `SchurRoot`."""

    on_host = True

    def numpy(self, step: Step) -> Callable[..., Any]:
        trsyl = lapack("trsyl", step.shape[0][1])

        def solve(c: Array, x: Array, q: Array, u: Array) -> list[Array]:
            y = q.conj().mT @ c @ q
            for at in np.ndindex(c.shape[:-2]):
                y[at] = _solve_sylvester(trsyl, u[at], u[at], y[at])
            return [q @ y @ q.conj().mT]

        return solve


class HermitianSylvester(Sylvester):
    """The factors are the eigenvectors, and the reciprocal of each sum of two eigenvalues."""

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda c, x, v, weights: [v @ (v.conj().mT @ c @ v * weights) @ v.conj().mT]

    def expansion(self, inputs: list[Node], params: Params) -> list[Node]:
        c, _, v, weights = inputs
        return [product(v, times(product(adjoint(v), c, v), weights), adjoint(v))]


SCHUR_ROOT = SchurRoot("schur_root")
SCHUR_SYLVESTER = SchurSylvester("schur_sylvester")
HERMITIAN_SYLVESTER = HermitianSylvester("hermitian_sylvester")
