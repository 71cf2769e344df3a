"""The Cholesky, LU and QR factorisations."""

from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import Node, Tangents, constant
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import (
    abs_,
    bitwise_and,
    cast,
    equal,
    is_complex,
    less,
    less_equal,
    multiply,
    stop_gradient,
    where,
)
from pullback._primitives.elementary import sqrt
from pullback._primitives.linalg import factorizations
from pullback._primitives.linalg.hazards import Hazard, mark
from pullback._primitives.linalg.matrices import (
    adjoint,
    all_finite,
    as_column,
    as_row,
    columns,
    diagonal,
    per_matrix,
    take_rows,
)
from pullback._primitives.reductions import sum_
from pullback._primitives.ruled import attach_jvp
from pullback._primitives.sorting import argsort
from pullback._primitives.views import iota
from pullback._support.dtypes import float64, int32, real_of
from pullback._tensor.tensor import Tensor
from pullback.linalg._failures import nan_unless, require
from pullback.linalg._operands import matrices, square_matrices
from pullback.linalg._pivots import pivots_of
from pullback.linalg._shortcuts import computed


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def cholesky(x: Any, /, *, upper: bool = False, check: bool = True) -> Tensor:
    """The lower triangular `l` with `l @ l.conj().mT == x`, or its adjoint if `upper`.

    It reads only that triangle of `x`, and raises `LinAlgError` unless `x` is positive definite.
    Without `check`, such a matrix gives NaN instead.

    >>> pb.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return cholesky_of("cholesky", square_matrices("cholesky", x), bool(upper), check)


def cho_factor(a: Any, /, lower: bool = False, *, check: bool = True) -> tuple[Tensor, bool]:
    """The pair that `cho_solve` takes: the upper or the `lower` Cholesky factor, and `lower`.

    It reads that triangle and fails as `cholesky` does. The factor's other triangle is zero.

    >>> pb.linalg.cho_solve(pb.linalg.cho_factor([[4.0, 2.0], [2.0, 2.0]]), [8.0, 6.0]).tolist()
    [1.0, 2.0]
    """
    factor = cholesky_of("cho_factor", square_matrices("cho_factor", a), not lower, check)
    return factor, bool(lower)


def cholesky_of(
    operation: str, a: Node, upper: bool, check: bool, subject: str = "the matrix"
) -> Tensor:
    if not check:
        return computed(_cholesky, [a], upper, None)[0]
    message = f"{operation}: {subject} is not positive definite"
    return computed(_cholesky, [a], upper, message, quick=_numpy_cholesky)[0]


def _numpy_cholesky(a: Any, upper: bool, message: str) -> Any:
    return np.linalg.cholesky(a, upper=upper)


def _cholesky(a: Node, upper: bool, message: str | None) -> Node:
    """It raises with the `message`, or gives NaN if there is none."""
    a = adjoint(a) if upper else a
    if message:
        lower, info = factorizations.cholesky(a)
        lower = require(equal(info, 0), lower, message)
    else:
        lower, info = factorizations.cholesky(stop_gradient(a))
        found = bitwise_and(equal(info, 0), all_finite(lower))
        (lower,) = attach_jvp(_cholesky_rule, [lower], [where(per_matrix(found), a, 0)])
        lower = nan_unless(found, lower, a)
    return adjoint(lower) if upper else lower


def _cholesky_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    return factorizations.cholesky.jvp_all(operands, results, tangents[1:], ())[:1]


def lu(a: Any, /, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Tensor, ...]:
    """`p, l, u` with `a == p @ l @ u`, by partial pivoting. `l` has ones on its diagonal.

    With `p_indices`, `p` is the order of the rows: `a == l[p] @ u`. With `permute_l`, the result
    is `p @ l, u`.

    >>> p, l, u = pb.linalg.lu([[1.0, 3.0], [2.0, 4.0]], p_indices=True)
    >>> p.tolist(), l.tolist(), u.tolist()
    ([1, 0], [[1.0, 0.0], [0.5, 1.0]], [[2.0, 4.0], [0.0, 1.0]])
    """
    return tuple(computed(_lu, [matrices("lu", a)], bool(permute_l), bool(p_indices)))


def _lu(a: Node, permute_l: bool, p_indices: bool) -> list[Node]:
    packed, order, *_ = factorizations.lu(a)
    lower, upper = factorizations.unpack_lu(*attach_jvp(_lu_hazard, [packed]))
    if permute_l or p_indices:
        p = argsort(order, order.ndim - 1)
        parts = [take_rows(lower, p)] if permute_l else [p, lower]
    else:
        p = equal(as_column(iota(order.shape[-1])), as_row(order))
        parts = [cast(p, real_of(packed.dtype)), lower]
    return [*parts, upper]


def lu_factor(a: Any, /) -> tuple[Tensor, Tensor]:
    """The pair that `lu_solve` takes: both factors of `lu` in one matrix, and the pivots.

    The ones on the diagonal of `l` are left out. Row `i` was swapped with row `pivots[i]`, for each
    `i` in turn. A singular matrix raises no error until it is solved with.

    >>> packed, pivots = pb.linalg.lu_factor([[1.0, 3.0], [2.0, 4.0]])
    >>> packed.tolist(), pivots.tolist()
    ([[2.0, 4.0], [0.5, 1.0]], [1, 1])
    """
    packed, pivots = computed(_lu_factor, [matrices("lu_factor", a)])
    return packed, pivots


def _lu_factor(a: Node) -> list[Node]:
    packed, order, *_ = factorizations.lu(a)
    return [*attach_jvp(_lu_hazard, [packed]), cast(pivots_of(order, min(a.shape[-2:])), int32)]


def qr(x: Any, /, mode: str = "reduced") -> Any:
    """`Q, R` with `x == Q @ R`, where `Q` has orthonormal columns and `R` is upper triangular.

    For `m` rows and `n` columns, `Q` has `min(m, n)` columns, or `m` in mode "complete". Mode
    "r" gives `R` alone. If the leading columns of `x` are dependent, what depends on the arbitrary
    columns of `Q` has NaN for a derivative.

    >>> pb.linalg.qr([[3.0], [4.0]]).R.tolist()
    [[-5.0]]
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    factors = computed(_qr, [matrices("qr", x)], mode, quick=np.linalg.qr)
    return factors[0] if mode == "r" else QRResult(*factors)


def _qr(a: Node, mode: str) -> list[Node]:
    return attach_jvp(_qr_hazard, factorizations.qr(a, params=(mode,)), [a])


def _mark_pivots(upper: Node, m: Dim, count: Dim, tangents: Tangents) -> Tangents:
    """`tangents`, with a hazard if one of the first `count` pivots is only rounding error."""
    sizes = abs_(columns(upper, 0, k := min(upper.shape[-2:])))
    noise = multiply(sqrt(constant(m, float64)), 4 * float(np.finfo(sizes.dtype).eps))
    floor = multiply(sum_(sizes, [sizes.ndim - 2]), cast(noise, sizes.dtype))
    lost = bitwise_and(less_equal(diagonal(sizes), floor), less(iota(k), count))
    return [t and mark(t, lost, Hazard.PIVOT) for t in tangents]


def _lu_hazard(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    m, n = results[0].shape[-2:]
    count = n if m > n else m - 1  # nothing is divided by a pivot in the last row
    return _mark_pivots(factorizations.unpack_lu(results[0])[1], m, count, tangents)


def _qr_hazard(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    m, n = operands[0].shape[-2:]
    # The last column of a real square Q follows from the others. A complex one has a free phase.
    count = n if m > n else m if is_complex(operands[0]) else m - 1
    return _mark_pivots(results[-1], m, count, tangents[: len(results)])
