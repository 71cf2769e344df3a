"""LAPACK's singular value and eigenvalue decompositions.

They never raise: their last result is a status for each matrix, which is 0 on success. Their
checked forms, which have derivatives, are in `spectral.py`.
"""

import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step
from pullback._ir.sizes import Dim, smaller
from pullback._primitives.contraction import matmul
from pullback._primitives.extern import ExternCall, check_lapack_count, choose_workspace, lapack
from pullback._primitives.linalg.factorizations import qr
from pullback._support.dtypes import KIND, Array, DType, complex_of, int32, real_of

NOT_FINITE = -1  # the status of a matrix that LAPACK never saw, since it could hang on it

# From one matrix to its results and LAPACK's `info`.
Driver = Callable[[Array], tuple[Any, ...]]

# Numbers with no pattern, so that a singular vector is hardly ever orthogonal to them. There
# must be two for each column of the widest middling matrix, which has fewer than 270.
SIGN_WEIGHTS = 2 + np.sin(np.arange(1, 577) ** 2)


def is_middling(m: int, n: int) -> bool:
    """Whether compiled code uses its own SVD, and not LAPACK's, for a matrix of this size.

    Its signs differ from LAPACK's. So both tiers then choose the sign of each row of `vh`, with
    real and imaginary parts interleaved, by its dot product with `SIGN_WEIGHTS`. Up to size 25,
    LAPACK is better: it keeps the digits of tiny values.
    """
    return min(m, n) > 25 and m * n <= 200 * 200 and max(m, n) < 1.8 * min(m, n) - 1


def _is_tall(m: Dim, n: Dim) -> bool:
    """Whether its SVD is best taken of the triangle that our own call of QR leaves."""
    return type(m) is int and type(n) is int and m >= 2 * n >= 128


def has_singular_signs(m: int, n: int) -> bool:
    return is_middling(n if _is_tall(m, n) else m, n)


def has_settled_signs(n: int, dtype: DType) -> bool:
    """Whether a stack of such symmetric matrices is diagonalised by Jacobi rotations. The sign of
    each eigenvector is then chosen likewise, however many matrices there are.
    """
    return n <= 16 and KIND[dtype] == "f"


def _settle_signs(u: Array, vh: Array, k: int) -> None:
    rows = np.ascontiguousarray(vh[:k]).view(real_of(vh.dtype))
    flips = np.flatnonzero(rows @ SIGN_WEIGHTS[: rows.shape[1]] < 0)
    u[:, flips], vh[flips] = -u[:, flips], -vh[flips]


class Spectral(ExternCall):
    smooth = False

    def types(self, a: Node, option: Any) -> tuple[Any, ...]:
        """Those of the results before the status."""
        raise NotImplementedError(self.name)

    def driver(self, m: int, n: int, dtype: DType, option: Any) -> Driver:
        raise NotImplementedError(self.name)

    def min_workspaces(self, m: int, n: int, dtype: DType, option: Any) -> tuple[int, int]:
        """The least sizes of LAPACK's WORK, and of the RWORK that complex types have."""
        raise NotImplementedError(self.name)

    def query_workspace(
        self, name: str, dtype: DType, minimum: int, *sizes: int, **options: bool
    ) -> int:
        answer = lapack(f"{name}_lwork", dtype)(*sizes, **options)[0].real
        return choose_workspace(self.name, real_of(dtype).type(answer), minimum)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return (*self.types(inputs[0], *params), (inputs[0].shape[:-2], int32)), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda a: self.compute(a, step.shape[:-1], *step.params)

    def compute(self, a: Array, types: tuple[Any, ...], option: Any) -> list[Array]:
        """Results of the given types, and the status."""
        driver = _driver(self, *a.shape[-2:], a.dtype, option) if a.size else None
        status = np.where(np.isfinite(a).all((-2, -1)), 0, NOT_FINITE).astype(int32)
        results = [*(np.zeros(*type_) for type_ in types), status]
        if driver is None:  # the full bases of an empty matrix are not empty
            for basis in (x for x in results if x.ndim == a.ndim):
                basis[...] = np.eye(*basis.shape[-2:])
            return results
        for at in itertools.product(*map(range, status.shape)):
            if not status[at]:
                for result, part in zip(results, driver(a[at]), strict=True):
                    result[at] = part
        return results


@lru_cache(maxsize=1024)
def _driver(extern: Spectral, m: int, n: int, dtype: DType, option: Any) -> Driver:
    for count in m * n, *extern.min_workspaces(m, n, dtype, option):
        check_lapack_count(extern.name, count)
    return extern.driver(m, n, dtype, option)


class Svd(Spectral):
    """`u, s, vh` in mode "full" or "reduced", and `s` alone in mode "values"."""

    def types(self, a: Node, option: Any) -> tuple[Any, ...]:
        (*stack, m, n), dtype = a.type
        k = smaller(m, n)
        s, (left, right) = ((*stack, k), real_of(dtype)), (m, n) if option == "full" else (k, k)
        if option == "values":
            return (s,)
        return ((*stack, m, left), dtype), s, ((*stack, right, n), dtype)

    def expansion(self, inputs: list[Node], params: Params) -> list[Node] | None:
        if params == ("full",) or not _is_tall(*inputs[0].shape[-2:]):
            return None
        *q, r = qr(*inputs, params=("r" if params == ("values",) else "reduced",))
        first, *rest = self(r, params=params)
        return [matmul(q[0], first) if q else first, *rest]

    def min_workspaces(self, m: int, n: int, dtype: DType, option: Any) -> tuple[int, int]:
        k, long, is_complex = min(m, n), max(m, n), KIND[dtype] == "c"
        # gesdd first takes the QR factorisation of a long matrix, and keeps the triangle.
        by_qr = long >= (k * 17 // 9 if is_complex else k * 11 // 6)
        side = long if option == "full" or not by_qr else k
        if option == "values":
            return (2 * k + side, 7 * k) if is_complex else (3 * k + max(side, 7 * k), 0)
        if is_complex:
            return by_qr * k * k + 2 * k + side, k * max(5 * k + 5, 2 * long + 2 * k + 1)
        return by_qr * k * k + 3 * k + max(side, 3 * k * k + 4 * k), 0

    def driver(self, m: int, n: int, dtype: DType, option: Any) -> Driver:
        options = {"compute_uv": option != "values", "full_matrices": option == "full"}
        gesdd, minimum = lapack("gesdd", dtype), self.min_workspaces(m, n, dtype, option)[0]
        size = self.query_workspace("gesdd", dtype, minimum, m, n, **options)

        def svd(a: Array) -> tuple[Any, ...]:
            u, s, vh, info = gesdd(a, lwork=size, **options)
            if info:  # gesvd is slower, but converges where gesdd does not
                u, s, vh, info = lapack("gesvd", dtype)(a, **options)
            if option == "values":
                return s, info
            if has_singular_signs(m, n):
                _settle_signs(u, vh, len(s))
            return u, s, vh, info

        return svd


class Eigh(Spectral):
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors if the parameter is
    true.
    """

    def types(self, a: Node, option: Any) -> tuple[Any, ...]:
        values = a.shape[:-1], real_of(a.dtype)
        return (values, a.type) if option else (values,)

    def min_workspaces(self, m: int, n: int, dtype: DType, option: Any) -> tuple[int, int]:
        if KIND[dtype] == "c":
            return (n * n + 2 * n, 2 * n * n + 5 * n + 1) if option else (n + 1, n)
        return 2 * n * n + 6 * n + 1 if option else 2 * n + 1, 0

    def driver(self, m: int, n: int, dtype: DType, option: Any) -> Driver:
        name = "heevd" if KIND[dtype] == "c" else "syevd"
        evd, minimum = lapack(name, dtype), self.min_workspaces(m, n, dtype, option)[0]
        size = self.query_workspace(name, dtype, minimum, n, compute_v=option, lower=True)

        def eigh(a: Array) -> tuple[Any, ...]:
            w, v, info = evd(a, compute_v=option, lower=True, lwork=size)
            if option and has_settled_signs(n, dtype):
                np.negative(v, v, where=SIGN_WEIGHTS[:n] @ v < 0)
            return (w, v, info) if option else (w, info)

        return eigh


class Eig(Spectral):
    """The eigenvalues and right eigenvectors, which are always complex. Its parameter is unused.

    There is no mode for the values alone: LAPACK may order those differently, and their
    derivative needs the vector of each.
    """

    def types(self, a: Node, option: Any) -> tuple[Any, ...]:
        return (a.shape[:-1], complex_of(a.dtype)), (a.shape, complex_of(a.dtype))

    def min_workspaces(self, m: int, n: int, dtype: DType, option: Any) -> tuple[int, int]:
        return (2 * n, 2 * n) if KIND[dtype] == "c" else (4 * n, 0)

    def driver(self, m: int, n: int, dtype: DType, option: Any) -> Driver:
        geev, minimum = lapack("geev", dtype), self.min_workspaces(m, n, dtype, option)[0]
        size = self.query_workspace("geev", dtype, minimum, n, compute_vl=False)

        def eig(a: Array) -> tuple[Any, ...]:
            *w, _, v, info = geev(a, compute_vl=False, lwork=size)
            if KIND[dtype] == "c":
                return *w, v, info
            # A conjugate pair shares two columns: the parts of its first vector.
            first, v = np.flatnonzero(w[1][:-1] > 0), v.astype(complex_of(dtype))
            v.imag[:, first] = v.real[:, first + 1]
            v[:, first + 1] = v[:, first].conj()
            return w[0] + 1j * w[1], v, info

        return eig


SVD, EIGH, EIG = Svd("lapack_svd"), Eigh("lapack_eigh"), Eig("lapack_eig")
