"""Functions that discard the small singular values of a matrix."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pullback._array.reductions import square_magnitude
from pullback._ir.node import Node, constant
from pullback._ir.shapes import as_size, broadcast_shapes
from pullback._ir.sizes import Dim, Size, smaller
from pullback._primitives.arithmetic import (
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    cast,
    equal,
    less,
    less_equal,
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
from pullback._primitives.linalg.matrices import (
    adjoint,
    all_finite,
    as_column,
    columns,
    finite_columns,
    per_matrix,
)
from pullback._primitives.linalg.splitting import split
from pullback._primitives.reductions import max_, sum_
from pullback._primitives.views import broadcast, concat, full, iota, reshape, zeros
from pullback._support.dtypes import bool_, int64, real_of
from pullback._tensor.conversion import node_of
from pullback._tensor.data_sizes import known_size
from pullback._tensor.placement import beside
from pullback._tensor.symint import SymInt
from pullback._tensor.tensor import Tensor, wrap
from pullback.linalg import _normal_equations
from pullback.linalg._failures import nan_unless, require, screen
from pullback.linalg._operands import check_matrices, floating, matrices
from pullback.linalg._spectral import SVDResult, general_or_hermitian

_NO_GROUP = "the cut goes through the first group of values within degeneracy_tol, so none is left"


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


def _check_limits(operation: str, max_rank: Any, **tolerances: Any) -> None:
    if not isinstance(max_rank, int | np.integer | Size | SymInt | None):
        raise TypeError(f"{operation}: max_rank must be an integer, not {max_rank!r}")
    if isinstance(max_rank, int | np.integer) and max_rank < 0:
        raise ValueError(f"{operation}: max_rank must not be negative, but is {max_rank}")
    for name, x in tolerances.items():
        if not isinstance(x, float | numbers.Real | None):
            raise TypeError(f"{operation}: {name} must be a real number, not {x!r}")
        if x is not None and not 0 <= float(x) < math.inf:
            raise ValueError(f"{operation}: {name} must be finite and not negative, but is {x}")


class _Cut(NamedTuple):
    rank: Dim  # how many columns the results have
    kept: Node | None  # which values pass the tolerances, if there are any
    finish: Callable[[Node], Tensor]  # makes a result fail where the cut has


def _cut(
    operation: str,
    x: Node,
    s: Node,
    max_rank: Any,
    rtol: Any,
    degeneracy_tol: Any,
    check: bool,
    floor: Node | None = None,
) -> _Cut:
    """Where to cut the values `s` of `x`, as the user gave it. `floor` is as in `_whole_groups`."""
    _check_limits(operation, max_rank, rtol=rtol, degeneracy_tol=degeneracy_tol)
    rank = s.shape[-1] if max_rank is None else smaller(s.shape[-1], as_size("max_rank", max_rank))
    kept, sound = None if rtol is None else less(multiply(_first(s), float(rtol)), s), None
    if degeneracy_tol is not None and s.shape[-1] != 0:
        allowed = broadcast(less(iota(s.shape[-1]), rank), s.shape)
        allowed = bitwise_and(allowed, kept) if kept else allowed
        kept = _whole_groups(s, allowed, float(degeneracy_tol), floor)
        is_needed = bitwise_and(allowed, less(0, s))
        sound = bitwise_or(less(0, _count(kept)), equal(_count(is_needed), 0))
    message = f"{operation}: {_NO_GROUP}"
    if not check:
        sound = bitwise_and(sound, all_finite(x)) if sound else all_finite(x)
    if kept and rtol is not None:
        counted = kept
        if sound:  # a result with no columns could not raise later
            counted = (
                require(sound, kept, message) if check else bitwise_and(kept, as_column(sound))
            )
        rank = known_size(_count(max_(columns(counted, 0, rank), range(s.ndim - 1))), rank)

    def finish(result: Node) -> Tensor:
        if sound and check:
            return wrap(require(sound, result, message))
        return wrap(nan_unless(sound, result, x) if sound else result)

    return _Cut(rank, kept, finish)


def _whole_groups(s: Node, allowed: Node, tolerance: float, floor: Node | None) -> Node:
    """The most of the `allowed` values that end between two groups. Values up to a `floor` are
    in no group.
    """
    k, last = s.shape[-1], s.ndim - 1
    upper, noise = columns(s, 0, k - 1), multiply(_first(s), 32 * float(np.finfo(s.dtype).eps))
    apart = less(add(multiply(upper, tolerance), noise), subtract(upper, columns(s, 1, k)))
    apart = bitwise_or(apart, less_equal(upper, floor)) if floor else apart
    ends = bitwise_and(allowed, concat([apart, full((*s.shape[:-1], 1), True, bool_)], last))
    return less(iota(k), max_(where(ends, iota(k, 1), 0), [last], True))


def truncated_svd(
    m: Any,
    /,
    *,
    max_rank: int | None = None,
    rtol: float | None = None,
    degeneracy_tol: float | None = None,
    check: bool = True,
) -> SVDResult:
    """The `svd` of a matrix, without its small singular values.

    Where values repeat, the derivative of `low_rank` is quicker and more accurate.

    Args:
        max_rank: Keep at most this many values.
        rtol: Keep those above this times the largest. The size of the result then depends on data,
            as that of `pb.nonzero` does.
        degeneracy_tol: Neighbours that differ by at most this share of the larger form a group, and
            a group that would be cut is dropped whole. Without `rtol`, it leaves zeros in all three
            results.

    Returns:
        A named tuple `(U, S, Vh)`. A stack gets the largest of its ranks, and `S` is padded with
        zeros.

    Raises:
        LinAlgError: For an infinity or a NaN, or if `degeneracy_tol` leaves nothing. With
            `check=False` it gives NaN instead.

    >>> u, s, vh = pb.linalg.truncated_svd(pb.diag(pb.asarray([4.0, 1.0, 0.001])), rtol=0.01)
    >>> u.shape, s.tolist(), vh.shape
    ((3, 2), [4.0, 1.0], (2, 3))
    >>> pair = pb.diag(pb.asarray([4.0, 1.0, 1.0]))
    >>> pb.linalg.truncated_svd(pair, max_rank=2, degeneracy_tol=1e-6).S.tolist()
    [4.0, 0.0]
    """
    given = matrices("truncated_svd", m)
    x = screen(given, check)[0]
    whole = spectral.svd.of("truncated_svd", stop_gradient(x) if x.flags else x, "reduced", check)
    rank, kept, finish = _cut(
        "truncated_svd", given, whole[1], max_rank, rtol, degeneracy_tol, check
    )
    u, s, vh = spectral.truncate_svd(x, whole, rank, None if degeneracy_tol is None else kept)
    s = where(columns(kept, 0, rank), s, 0) if kept and x.ndim > 2 else s
    return SVDResult(finish(u), finish(s), finish(vh))


def low_rank(
    m: Any,
    /,
    *,
    max_rank: int | None = None,
    rtol: float | None = None,
    degeneracy_tol: float | None = None,
    check: bool = True,
) -> tuple[Tensor, Tensor]:
    """The factors `U * sqrt(S)` and `sqrt(S)[:, None] * Vh` of `truncated_svd`, with its arguments.

    Its derivatives are right at every order, however singular values repeat, for any loss that
    does not change when the factors `a, b` become `a @ q, q.conj().mT @ b` for a unitary `q`.
    A cut through repeated values has none, and gives NaN; `degeneracy_tol` avoids such a cut.
    Values that are only rounding error count as discarded, and leave zeros in the factors.

    >>> a, b = pb.linalg.low_rank(pb.diag(pb.asarray([4.0, 4.0, 1.0])), max_rank=2)
    >>> (a @ b).tolist()
    [[4.0, 0.0, 0.0], [0.0, 4.0, 0.0], [0.0, 0.0, 0.0]]
    """
    given = matrices("low_rank", m)
    x = screen(given, check)[0]
    u, s, vh = spectral.svd.of("low_rank", stop_gradient(x), "reduced", check)
    # Vanishing values leave zeros anyway, and may grow apart, so they form no group.
    floor = multiply(_first(s), limits(s.dtype).zero)
    rank, passing, finish = _cut("low_rank", given, s, max_rank, rtol, degeneracy_tol, check, floor)
    floor = mark(floor, floor, Hazard.FLOOR) if x.flags else floor
    kept = bitwise_and(is_large := less(floor, s), less(iota(s.shape[-1]), rank))
    kept = bitwise_and(kept, passing) if passing else kept
    room = None if rtol else bitwise_invert(is_large)
    a, b, _ = split("low_rank", x, (u, s, vh), kept, rank, room)
    return finish(a), finish(adjoint(b))


def _inverse_factors(
    operation: str, x: Node, rtol: Any, check: bool
) -> tuple[Node, Node, Node, Node]:
    """Two factors of the pseudo-inverse, the singular values, and which of them count."""
    u, s, vh = spectral.svd.of(operation, x, "reduced", check)
    kept = _above(operation, s, _rounding(x) if rtol is None else rtol)
    a, b, inverse = split(operation, x, (u, s, vh), kept, s.shape[-1], check=check)
    return matmul(b, inverse), matmul(inverse, adjoint(a)), s, kept


def pinv(
    x: Any, /, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None, check: bool = True
) -> Tensor:
    """The pseudo-inverse, without the singular values up to `rtol` times the largest.

    `rtol`, or `rcond` by its older name, defaults to the type's epsilon times the longer side.
    `hermitian` reads only the lower triangle. `check` is as in `svd`.

    >>> pb.linalg.pinv([[4.0, 0.0], [0.0, 0.0]]).tolist()
    [[0.25, 0.0], [0.0, 0.0]]
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pinv: give rtol or rcond, not both")
    a, finish = screen(general_or_hermitian("pinv", x, hermitian), check)
    left, right, *_ = _inverse_factors("pinv", a, rcond if rtol is None else rtol, check)
    return wrap(finish(matmul(left, right)))


def matrix_rank(
    x: Any, /, tol: Any = None, hermitian: bool = False, *, rtol: Any = None, check: bool = True
) -> Tensor:
    """How many singular values exceed `tol`, or else `rtol` times the largest, as in `pinv`.

    An infinity or a NaN raises `LinAlgError`, or without `check` gives -1.

    >>> pb.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]).item()
    1
    """
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: give tol or rtol, not both")
    a = node_of(x)
    a = reshape(a, (1, a.size)) if a.ndim < 2 else a
    a, finish = screen(general_or_hermitian("matrix_rank", a, hermitian), check)
    s = spectral.svd.of("matrix_rank", stop_gradient(a), "values", check)[0]
    tolerance = next(t for t in (tol, rtol, _rounding(a)) if t is not None)
    return wrap(finish(_count(_above("matrix_rank", s, tolerance, relative=tol is None))))


def lstsq(
    a: Any, b: Any, /, rcond: Any = None, *, check: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` that minimises `|a @ x - b|`.

    `rcond` is as in `pinv`, and a `b` of one axis is a vector.

    Returns:
        `x`, its squared residuals, the rank of `a`, and its singular values. The residuals are
        empty unless `a` is tall. Unlike NumPy's, they are there at any rank.

    Raises:
        LinAlgError: For an infinity or a NaN in `a`. With `check=False` it gives NaN and a rank of
            -1 instead.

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
    rtol = _rounding(a) if rcond is None else node_of(rcond, real_of(a.dtype))
    b = broadcast(b, (*stack, *b.shape[-2:]))
    x, residuals, rank, s = (_least_squares if check else _unchecked_least_squares)(a, b, rtol)
    if a.shape[-2] > a.shape[-1]:
        residuals = reshape(residuals, (*stack, b.shape[-1]))
    else:
        residuals = beside(zeros((*stack, 0), s.dtype), x)
    x = reshape(x, x.shape[:-1]) if given.ndim == 1 else x
    return wrap(x), wrap(residuals), wrap(rank), wrap(s)


def _unchecked_least_squares(a: Node, b: Node, rtol: Node) -> list[Node]:
    sound, finish = screen(a, False)
    holds = bitwise_and(per_matrix(all_finite(a)), finite_columns(b))
    found = _least_squares(sound, where(holds, b, 0), rtol, False)
    return [*(nan_unless(holds, x, a, b) for x in found[:2]), *map(finish, found[2:])]


def _least_squares(a: Node, b: Node, rtol: Node, check: bool = True) -> list[Node]:
    """The solution, its squared residuals as a row, the rank and the singular values."""

    def by_svd() -> list[Node]:
        *factors, s, kept = _inverse_factors("lstsq", a, rtol, check)
        left, right = (broadcast(x, (*b.shape[:-2], *x.shape[-2:])) for x in factors)
        return [matmul(left, matmul(right, b)), _count(kept), s]

    if _normal_equations.suits(a) and not rtol.shape:
        x, rank = _normal_equations.solve_if_safe(a, b, rtol, lambda: by_svd()[:2])
        (s,) = spectral.svd.of("lstsq", a, "values", check)  # computed only if it is read
    else:
        x, rank, s = by_svd()
    misses = subtract(matmul(broadcast(a, (*b.shape[:-2], *a.shape[-2:])), x), b)
    return [x, sum_(square_magnitude(misses), [b.ndim - 2], True), rank, s]
