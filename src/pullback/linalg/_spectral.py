"""Singular values and eigenvalues."""

from typing import Any, NamedTuple

from pullback._ir.node import Node
from pullback._primitives.linalg import spectral
from pullback._primitives.linalg.matrices import adjoint, hermitian_from_lower
from pullback._tensor.tensor import Tensor, wrap
from pullback.linalg._operands import check_square, matrices, square_matrices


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


def svd(
    x: Any, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """`U, S, Vh` with `x == (U * S) @ Vh`, where `S` descends; or `S` alone without `compute_uv`.

    With `full_matrices`, `U` and `Vh` are completed to square matrices. `hermitian` reads only the
    lower triangle. Values may repeat, if the loss does not depend on the basis of their vectors.

    >>> pb.linalg.svd([[0.0, 2.0], [-3.0, 0.0]]).S.tolist()
    [3.0, 2.0]
    """
    a = general_or_hermitian("svd", x, hermitian)
    if not compute_uv:
        return wrap(spectral.svd.of("svd", a, "values")[0])
    mode = "full" if full_matrices else "reduced"
    return SVDResult(*map(wrap, spectral.svd.of("svd", a, mode)))


def svdvals(x: Any, /) -> Tensor:
    """The singular values, in descending order."""
    return wrap(spectral.svd.of("svdvals", matrices("svdvals", x), "values")[0])


def _eigh(operation: str, x: Any, triangle: str, vectors: bool) -> list[Tensor]:
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"{operation}: UPLO must be 'L' or 'U', not {triangle!r}")
    a = square_matrices(operation, x)
    a = hermitian_from_lower(a if triangle in "Ll" else adjoint(a))
    return list(map(wrap, spectral.eigh.of(operation, a, vectors)))


def eigh(x: Any, /, UPLO: str = "L") -> EighResult:  # noqa: N803
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    It reads only the lower triangle, or the upper one if `UPLO` is "U", so the gradient lies in
    that triangle. Values may repeat, if the loss does not depend on the basis of their vectors.

    >>> pb.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues.tolist()
    [1.0, 3.0]
    """
    return EighResult(*_eigh("eigh", x, UPLO, True))


def eigvalsh(x: Any, /, UPLO: str = "L") -> Tensor:  # noqa: N803
    """The eigenvalues of `eigh` alone."""
    return _eigh("eigvalsh", x, UPLO, False)[0]


def eig(x: Any, /) -> EigResult:
    """The eigenvalues, in no set order, and the right eigenvectors as columns of length 1.

    Both are always complex. The loss must not depend on the phase or the basis of the vectors.

    >>> pb.linalg.eig([[0.0, -1.0], [1.0, 0.0]]).eigenvalues.tolist()
    [1j, -1j]
    """
    return EigResult(*map(wrap, spectral.eig.of("eig", square_matrices("eig", x))))


def eigvals(x: Any, /) -> Tensor:
    """The eigenvalues of `eig` alone."""
    return wrap(spectral.eig.of("eigvals", square_matrices("eigvals", x))[0])
