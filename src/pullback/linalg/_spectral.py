"""Singular values and eigenvalues."""

from typing import Any, NamedTuple

from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives.linalg import spectral
from pullback._primitives.linalg.matrices import (
    adjoint,
    hermitian_from_lower,
    hermitian_part,
)
from pullback._primitives.views import broadcast
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback.linalg._factorizations import cholesky_of
from pullback.linalg._failures import screen
from pullback.linalg._operands import check_square, floating, matrices, square_matrices
from pullback.linalg._solving import solve_triangular


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def general_or_hermitian(operation: str, x: Any, hermitian: bool) -> Node:
    a = matrices(operation, x)
    return hermitian_from_lower(check_square(operation, a)) if hermitian else a


def _decompose(
    kind: spectral.Decomposition, operation: str, a: Node, option: Any, check: bool
) -> list[Tensor]:
    a, finish = screen(a, check)
    return [wrap(finish(x)) for x in kind.of(operation, a, option, check)]


def svd(
    x: Any,
    /,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    check: bool = True,
) -> Any:
    """`U, S, Vh` with `x == (U * S) @ Vh`, where `S` descends; or `S` alone without `compute_uv`.

    With `full_matrices`, `U` and `Vh` are completed to square matrices. `hermitian` reads only the
    lower triangle. Values may repeat, if the loss does not depend on the basis of their vectors.
    An infinity or a NaN raises `LinAlgError`, or without `check` gives NaN.

    >>> pb.linalg.svd([[0.0, 2.0], [-3.0, 0.0]]).S.tolist()
    [3.0, 2.0]
    """
    a = general_or_hermitian("svd", x, hermitian)
    if not compute_uv:
        return _decompose(spectral.svd, "svd", a, "values", check)[0]
    mode = "full" if full_matrices else "reduced"
    return SVDResult(*_decompose(spectral.svd, "svd", a, mode, check))


def svdvals(x: Any, /, *, check: bool = True) -> Tensor:
    """The singular values, in descending order. `check` is as in `svd`."""
    return _decompose(spectral.svd, "svdvals", matrices("svdvals", x), "values", check)[0]


def _eigh(
    operation: str, x: Any, second: Any, b: Any, lower: bool, vectors: bool, check: bool
) -> list[Tensor]:
    triangle = second if isinstance(second, str) else "L"
    if not isinstance(second, str | None):  # SciPy has b where NumPy has UPLO
        if b is not None:
            raise TypeError(f"{operation}: b is given twice")
        b = second
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"{operation}: UPLO must be 'L' or 'U', not {triangle!r}")
    given = [
        check_square(operation, a) for a in floating(operation, *([x] if b is None else [x, b]))
    ]
    a, *metric = (a if lower and triangle in "Ll" else adjoint(a) for a in given)
    if metric:
        return _generalised_eigh(operation, hermitian_from_lower(a), metric[0], vectors, check)
    return _decompose(spectral.eigh, operation, hermitian_from_lower(a), vectors, check)


def _generalised_eigh(operation: str, a: Node, b: Node, vectors: bool, check: bool) -> list[Tensor]:
    """With `b = l @ adjoint(l)`, the values are those of `inv(l) @ a @ inv(adjoint(l))`."""
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"{operation}: the sizes differ: {a.shape} and {b.shape}")
    shape = broadcast_shapes(operation, a.shape, b.shape)
    factor = node_of(cholesky_of(operation, b, False, check, "b"))

    def divided(x: Node, trans: str = "N") -> Node:
        return node_of(solve_triangular(factor, x, trans, lower=True, check=check))

    reduced = hermitian_part(divided(adjoint(divided(broadcast(a, shape)))))
    values, *rest = _decompose(spectral.eigh, operation, reduced, vectors, check)
    return [values, *(wrap(divided(node_of(v), "C")) for v in rest)]


def eigh(
    x: Any,
    /,
    UPLO: Any = "L",  # noqa: N803
    *,
    b: Any = None,
    lower: bool = True,
    check: bool = True,
) -> EighResult:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    With a positive definite `b`, they solve `x @ v == b @ v * w`, and `v.conj().mT @ b @ v` is the
    identity. As in SciPy, `b` may be the second argument.

    It reads only lower triangles, or upper ones if `UPLO` is "U" or `lower` is false, so the
    gradient lies in those. Values may repeat, if the loss does not depend on the basis of their
    vectors. An infinity, a NaN or a `b` that is not positive definite raises `LinAlgError`, or
    without `check` gives NaN.

    >>> pb.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues.tolist()
    [1.0, 3.0]
    >>> pb.linalg.eigh([[2.0, 1.0], [1.0, 2.0]], 4 * pb.eye(2)).eigenvalues.tolist()
    [0.25, 0.75]
    """
    return EighResult(*_eigh("eigh", x, UPLO, b, lower, True, check))


def eigvalsh(
    x: Any,
    /,
    UPLO: Any = "L",  # noqa: N803
    *,
    b: Any = None,
    lower: bool = True,
    check: bool = True,
) -> Tensor:
    """The eigenvalues of `eigh` alone."""
    return _eigh("eigvalsh", x, UPLO, b, lower, False, check)[0]


def eig(x: Any, /, *, check: bool = True) -> EigResult:
    """The eigenvalues, in no set order, and the right eigenvectors as columns of length 1.

    Both are always complex. The loss must not depend on the phase or the basis of the vectors.
    An infinity or a NaN raises `LinAlgError`, or without `check` gives NaN.

    >>> pb.linalg.eig([[0.0, -1.0], [1.0, 0.0]]).eigenvalues.tolist()
    [1j, -1j]
    """
    return EigResult(*_decompose(spectral.eig, "eig", square_matrices("eig", x), None, check))


def eigvals(x: Any, /, *, check: bool = True) -> Tensor:
    """The eigenvalues of `eig` alone."""
    return _decompose(spectral.eig, "eigvals", square_matrices("eigvals", x), None, check)[0]
