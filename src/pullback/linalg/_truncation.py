"""Functions that discard the small singular values of a matrix."""

import math
import numbers
from typing import Any

import numpy as np

from pullback._array.reductions import square_magnitude
from pullback._ir.node import Node, constant
from pullback._ir.sizes import Dim, Size, as_size, broadcast_shapes, smaller
from pullback._primitives.arithmetic import (
    bitwise_and,
    cast,
    less,
    maximum,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.linalg import spectral
from pullback._primitives.linalg.degeneracy import largest, limits
from pullback._primitives.linalg.hazards import Hazard, mark
from pullback._primitives.linalg.matrices import adjoint, as_column, columns
from pullback._primitives.linalg.splitting import split
from pullback._primitives.reductions import max_, sum_
from pullback._primitives.views import broadcast, iota, reshape, zeros
from pullback._support.dtypes import int64, real_of
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.placement import beside
from pullback._tensor.symint import SymInt
from pullback._tensor.tensor import Tensor, wrap
from pullback.linalg._operands import check_matrices, floating, matrices
from pullback.linalg._spectral import SVDResult, general_or_hermitian


def _above(operation: str, s: Node, tolerance: Any, relative: bool = True) -> Node:
    """Which values exceed a tolerance, which is one number or one for each matrix."""
    limit, stack = node_of(tolerance, s.dtype), s.shape[:-1]
    if broadcast_shapes(operation, limit.shape, stack) != stack:
        raise ValueError(f"{operation}: tolerances of shape {limit.shape} for a stack of {stack}")
    limit = maximum(as_column(limit), 0)
    return less(multiply(limit, _first(s)) if relative else limit, s)


def _first(s: Node) -> Node:
    """The largest of descending values, of which there may be none."""
    some = type(s.shape[-1]) is int and s.shape[-1] > 0
    return columns(s, 0, 1) if some else reshape(largest(s), (*s.shape[:-1], 1))


def _rounding(a: Node) -> Node:
    """The default relative tolerance."""
    size = maximum(*(constant(n, int64) for n in a.shape[-2:]))
    return multiply(cast(size, real_of(a.dtype)), float(np.finfo(a.dtype).eps))


def _count(kept: Node) -> Node:
    return sum_(cast(kept, int64), [kept.ndim - 1])


def _check_limits(operation: str, max_rank: Any, rtol: Any) -> None:
    if not isinstance(max_rank, int | np.integer | Size | SymInt | None):
        raise TypeError(f"{operation}: max_rank must be an integer, not {max_rank!r}")
    if isinstance(max_rank, int | np.integer) and max_rank < 0:
        raise ValueError(f"{operation}: max_rank must not be negative, but is {max_rank}")
    if not isinstance(rtol, float | numbers.Real | None):
        raise TypeError(f"{operation}: rtol must be a real number, not {rtol!r}")
    if rtol is not None and not 0 <= float(rtol) < math.inf:
        raise ValueError(f"{operation}: rtol must be finite and not negative, but is {rtol}")


def _rank(operation: str, s: Node, max_rank: Any, rtol: Any) -> tuple[Dim, Node | None]:
    """How many columns the results have, and which values pass `rtol` if there is one."""
    _check_limits(operation, max_rank, rtol)
    most = s.shape[-1] if max_rank is None else smaller(s.shape[-1], as_size("max_rank", max_rank))
    if rtol is None:
        return most, None
    passing = less(multiply(_first(s), float(rtol)), s)
    somewhere = max_(columns(passing, 0, most), range(s.ndim - 1))
    return known_size(_count(somewhere), most), passing


def truncated_svd(
    m: Any, /, *, max_rank: int | None = None, rtol: float | None = None
) -> SVDResult:
    """`svd` for at most `max_rank` singular values, each above `rtol` times the largest.

    A stack gets the largest of its ranks, and `S` is padded with zeros. With `rtol`, the size
    of the result depends on data, as that of `nonzero` does. Where values repeat, the derivative of
    `low_rank` is quicker and more accurate.

    >>> u, s, vh = pb.linalg.truncated_svd(pb.diag(pb.asarray([4.0, 1.0, 0.001])), rtol=0.01)
    >>> u.shape, s.tolist(), vh.shape
    ((3, 2), [4.0, 1.0], (2, 3))
    """
    x = matrices("truncated_svd", m)
    whole = spectral.svd.of("truncated_svd", stop_gradient(x) if x.flags else x, "reduced")
    rank, passing = _rank("truncated_svd", whole[1], max_rank, rtol)
    u, s, vh = spectral.truncate_svd(x, whole, rank)
    s = where(columns(passing, 0, rank), s, 0) if passing and x.ndim > 2 else s
    return SVDResult(wrap(u), wrap(s), wrap(vh))


def low_rank(
    m: Any, /, *, max_rank: int | None = None, rtol: float | None = None
) -> tuple[Tensor, Tensor]:
    """The factors `U * sqrt(S)` and `sqrt(S)[:, None] * Vh` of `truncated_svd`.

    Its derivatives are right at every order, however singular values repeat, for any loss that
    does not change when the factors `a, b` become `a @ q, q.conj().mT @ b` for a unitary `q`.
    A cut through repeated values has none, and gives NaN. Values that are only rounding error count
    as discarded, and leave zeros in the factors.

    >>> a, b = pb.linalg.low_rank(pb.diag(pb.asarray([4.0, 4.0, 1.0])), max_rank=2)
    >>> (a @ b).tolist()
    [[4.0, 0.0, 0.0], [0.0, 4.0, 0.0], [0.0, 0.0, 0.0]]
    """
    x = matrices("low_rank", m)
    u, s, vh = spectral.svd.of("low_rank", stop_gradient(x), "reduced")
    rank, passing = _rank("low_rank", s, max_rank, rtol)
    floor = multiply(_first(s), limits(s.dtype).zero)
    floor = mark(floor, floor, Hazard.FLOOR) if x.flags else floor
    kept = bitwise_and(less(floor, s), less(iota(s.shape[-1]), rank))
    kept = bitwise_and(kept, passing) if passing else kept
    a, b, _ = split("low_rank", x, (u, s, vh), kept, rank, may_rise=not rtol)
    return wrap(a), wrap(adjoint(b))


def _inverse_factors(operation: str, x: Node, rtol: Any) -> tuple[Node, Node, Node, Node]:
    """Two factors of the pseudo-inverse, the singular values, and which of them count."""
    u, s, vh = spectral.svd.of(operation, x, "reduced")
    kept = _above(operation, s, _rounding(x) if rtol is None else rtol)
    a, b, inverse = split(operation, x, (u, s, vh), kept, s.shape[-1])
    return matmul(b, inverse), matmul(inverse, adjoint(a)), s, kept


def pinv(x: Any, /, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest.

    `rtol`, or `rcond` by its older name, defaults to the type's epsilon times the longer side.
    `hermitian` reads only the lower triangle.

    >>> pb.linalg.pinv([[4.0, 0.0], [0.0, 0.0]]).tolist()
    [[0.25, 0.0], [0.0, 0.0]]
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pinv: give rtol or rcond, not both")
    a = general_or_hermitian("pinv", x, hermitian)
    return wrap(matmul(*_inverse_factors("pinv", a, rcond if rtol is None else rtol)[:2]))


def matrix_rank(x: Any, /, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `tol`, or else `rtol` times the largest, as in `pinv`.

    >>> pb.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]).item()
    1
    """
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: give tol or rtol, not both")
    a = node_of(x)
    a = reshape(a, (1, a.size)) if a.ndim < 2 else a
    a = general_or_hermitian("matrix_rank", a, hermitian)
    s = spectral.svd.of("matrix_rank", stop_gradient(a), "values")[0]
    tolerance = next(t for t in (tol, rtol, _rounding(a)) if t is not None)
    return wrap(_count(_above("matrix_rank", s, tolerance, relative=tol is None)))


def lstsq(a: Any, b: Any, /, rcond: Any = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` that minimises `|a @ x - b|`; its squared residuals; the rank of `a`; and
    its singular values. `rcond` is as in `pinv`, and a `b` of one axis is a vector.

    The residuals are empty unless `a` is tall. Unlike NumPy's, they are there at any rank.

    >>> x, residuals, rank, s = pb.linalg.lstsq([[4.0], [0.0]], [2.0, 3.0])
    >>> x.tolist(), residuals.tolist(), rank.item()
    ([0.5], [9.0], 1)
    """
    a, given = floating("lstsq", a, b)
    b = as_column(given) if given.ndim == 1 else given
    if check_matrices("lstsq", a).shape[-2:-1] != b.shape[-2:-1]:
        raise np.linalg.LinAlgError(f"lstsq: the sizes differ: {a.shape} and {given.shape}")
    stack = broadcast_shapes("lstsq", a.shape[:-2], b.shape[:-2])
    if isinstance(rcond, numbers.Real) and rcond < 0:  # LAPACK's way to ask for epsilon
        rcond = float(np.finfo(a.dtype).eps)
    left, right, s, kept = _inverse_factors("lstsq", a, rcond)
    left, right, a, b = (broadcast(x, (*stack, *x.shape[-2:])) for x in (left, right, a, b))
    x = matmul(left, matmul(right, b))
    if a.shape[-2] > a.shape[-1]:
        residuals = sum_(square_magnitude(subtract(matmul(a, x), b)), [b.ndim - 2])
    else:
        residuals = beside(zeros((*stack, 0), s.dtype), x)
    x = reshape(x, x.shape[:-1]) if given.ndim == 1 else x
    return wrap(x), wrap(residuals), wrap(_count(kept)), wrap(s)
