"""The square root of a matrix, and the polar decomposition."""

from typing import Any

from pullback._ir.node import Node, Tangents
from pullback._primitives.arithmetic import (
    add,
    divide,
    equal,
    is_complex,
    not_equal,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.linalg import factorizations, roots, solving, spectral
from pullback._primitives.linalg.decompositions import NOT_FINITE
from pullback._primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    hermitian_part,
    on_diagonal,
    per_matrix,
    product,
)
from pullback._primitives.ruled import attach_jvp
from pullback._tensor.tensor import Tensor
from pullback.linalg._failures import nan_unless, require, screen
from pullback.linalg._operands import matrices, square_matrices
from pullback.linalg._shortcuts import computed

_CAUSES = {
    NOT_FINITE: "the matrix holds an infinity or a NaN",
    roots.NO_CONVERGENCE: "LAPACK did not converge",
    roots.NEGATIVE: "a negative eigenvalue makes the root complex; pass a complex matrix",
    roots.DEFECTIVE: "the matrix has no principal root, since its eigenvalue 0 is defective",
}


def sqrtm(a: Any, /, *, check: bool = True) -> Tensor:
    """The principal square root: the `x` with `x @ x == a` and eigenvalues in the right half-plane.

    Its derivatives are right however eigenvalues repeat, unless one is 0.

    Raises:
        LinAlgError: If there is no such root, or a real matrix has a negative eigenvalue, since the
            result has the type of `a`. With `check=False` it gives NaN instead.

    >>> pb.linalg.sqrtm([[4.0, 5.0], [0.0, 9.0]]).tolist()
    [[2.0, 1.0], [0.0, 3.0]]
    """
    return computed(_sqrtm, [square_matrices("sqrtm", a)], bool(check))[0]


def _sqrtm(a: Node, check: bool) -> Node:
    q, u, status = roots.SCHUR_ROOT(stop_gradient(a))
    found = equal(status, 0)
    sound = a if check else where(per_matrix(found), a, 0)
    (x,) = attach_jvp(_sqrtm_rule, [product(q, u, adjoint(q))], [sound, q, u])
    if not check:
        return nan_unless(found, x, a)
    for code, cause in _CAUSES.items():
        x = require(not_equal(status, code), x, f"sqrtm: {cause}")
    return x


def _sqrtm_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    assert tangents[1] is not None
    return roots.SCHUR_SYLVESTER(tangents[1], results[0], *operands[1:])


def polar(a: Any, /, side: str = "right", *, check: bool = True) -> tuple[Tensor, Tensor]:
    """`u, p` with `a == u @ p`, or `a == p @ u` if `side` is "left".

    `u` has orthonormal columns or rows, and is the nearest such matrix to `a`. `p` is Hermitian and
    positive semidefinite. At full rank the derivatives are right however singular values repeat.
    An infinity or a NaN raises `LinAlgError`, or without `check` gives NaN.

    >>> u, p = pb.linalg.polar([[0.0, -3.0], [2.0, 0.0]])
    >>> (u + 0).tolist(), (p + 0).tolist()
    ([[0.0, -1.0], [1.0, 0.0]], [[2.0, 0.0], [0.0, 3.0]])
    """
    if side not in ("right", "left"):
        raise ValueError(f"polar: side must be 'right' or 'left', not {side!r}")
    u, p = computed(_polar, [matrices("polar", a)], side, bool(check))
    return u, p


def _polar(a: Node, side: str, check: bool) -> list[Node]:
    a, finish = screen(a, check)
    if a.shape[-2] >= a.shape[-1]:
        u = _nearest_isometry(a, check)
    else:
        u = adjoint(_nearest_isometry(adjoint(a), check))
    p = matmul(adjoint(u), a) if side == "right" else matmul(a, adjoint(u))
    return [finish(u), finish(hermitian_part(p))]


def _nearest_isometry(a: Node, check: bool) -> Node:
    """The `u` of a matrix that is not wide."""
    w, s, vh = spectral.svd.of("polar", stop_gradient(a), "reduced", check)
    return attach_jvp(_isometry_rule, [matmul(w, vh)], [a, s, adjoint(vh)])[0]


def _isometry_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    (u,), (a, s, v), da = results, operands, tangents[1]
    assert da is not None
    (m, n), p, seen = a.shape[-2:], hermitian_part(matmul(adjoint(u), a)), matmul(adjoint(u), da)
    weights = divide(1, add(as_row(s), as_column(s)))
    if not is_complex(a):  # a real turn has no diagonal, so one tiny value does no harm
        weights = where(on_diagonal(n, n), 0, weights)
    (turn,) = roots.HERMITIAN_SYLVESTER(subtract(seen, adjoint(seen)), p, v, weights)
    if m == n:
        return [matmul(u, turn)]
    packed, order, *_ = factorizations.lu(stop_gradient(p))
    leaving = solving.solve(p, packed, order, adjoint(subtract(da, matmul(u, seen))))
    return [add(matmul(u, turn), adjoint(leaving))]
