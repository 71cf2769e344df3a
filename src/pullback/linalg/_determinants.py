"""Determinants. The derivative of `det` is the adjugate, which singular matrices have too."""

import math
from typing import Any, NamedTuple

import numpy as np

from pullback._control.branch import cond
from pullback._ir.node import Node, Tangents, constant
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    cast,
    complex_,
    divide,
    equal,
    imag,
    is_complex,
    less,
    less_equal,
    mul_no_nan,
    multiply,
    negative,
    not_equal,
    real,
    sign,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import swap_last
from pullback._primitives.elementary import exp, log
from pullback._primitives.linalg.factorizations import lu, without_zero_pivots
from pullback._primitives.linalg.matrices import (
    adjoint,
    all_finite,
    as_column,
    as_row,
    columns,
    diagonal,
    diagonal_matrix,
    identity_like,
    on_diagonal,
    per_matrix,
    product,
    rows,
)
from pullback._primitives.linalg.solving import solve
from pullback._primitives.linalg.spectral import svd
from pullback._primitives.reductions import cumprod, min_, prod, sum_
from pullback._primitives.ruled import attach_jvp
from pullback._primitives.views import concat, flip, full, narrow, reshape
from pullback._support.dtypes import float64, promote, real_of
from pullback._tensor.tensor import Tensor
from pullback.linalg._operands import square_matrices
from pullback.linalg._shortcuts import computed


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def det(x: Any, /) -> Tensor:
    """The determinant. Its derivatives are right for singular matrices too.

    >>> pb.grad(pb.linalg.det)(pb.asarray([[1.0, 2.0], [2.0, 4.0]])).round(4).tolist()
    [[4.0, -2.0], [-2.0, 1.0]]
    """
    return computed(_det, [square_matrices("det", x)], quick=np.linalg.det)[0]


def slogdet(x: Any, /) -> SlogdetResult:
    """`sign, logabsdet` with `det(x) == sign * exp(logabsdet)`. A singular `x` gives 0 and `-inf`.

    >>> pb.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]]).sign.item()
    -1.0
    """
    return SlogdetResult(
        *computed(_slogdet, [square_matrices("slogdet", x)], quick=np.linalg.slogdet)
    )


def _pivots(a: Node) -> tuple[Node, Node, list[Node]]:
    """The pivots in double precision, whether their product has the right sign, and the factors."""
    packed, order, swaps, _ = lu(stop_gradient(a))
    pivots = cast(diagonal(packed), promote(a.dtype, float64))
    return pivots, equal(bitwise_and(swaps, 1), 0), [packed, order]


def _in_logarithms(pivots: Node, even: Node) -> tuple[Node, Node]:
    last = [pivots.ndim - 1]
    phase = prod(sign(pivots), last)
    return where(even, phase, subtract(0, phase)), sum_(log(abs_(pivots)), last)


def _det(a: Node) -> Node:
    if type(n := a.shape[-1]) is int and 2 <= n <= 3 and not is_complex(a):
        return attach_jvp(_cofactor_rule, [_eliminate(stop_gradient(a))], [a])[0]
    pivots, even, factors = _pivots(a)
    plain, (phase, size) = prod(pivots, [pivots.ndim - 1]), _in_logarithms(pivots, even)
    # The plain product is the more accurate, but it may leave the range of floats on its way.
    logarithmic = mul_no_nan(phase, cast(exp(size), phase.dtype))
    value = where(_is_normal(plain), where(even, plain, negative(plain)), logarithmic)
    return attach_jvp(_det_rule, [cast(value, a.dtype)], [a, *factors])[0]


def _eliminate(a: Node) -> Node:
    """LU with partial pivoting, written out on the elements, so that it fuses."""
    n, stack, pivots = a.shape[-1], a.shape[:-2], []
    cells = [[narrow(rows(a, i, i + 1), a.ndim - 1, j, 1) for j in range(n)] for i in range(n)]
    top, *rest = ([reshape(x, stack) for x in row] for row in cells)
    while rest:
        for at, row in enumerate(rest):  # a swap with a negation keeps the determinant
            swaps, pairs = less(abs_(top[0]), abs_(row[0])), list(zip(top, row, strict=True))
            top = [where(swaps, y, x) for x, y in pairs]
            rest[at] = [where(swaps, negative(x), y) for x, y in pairs]
        pivots.append(top[0])
        factors = (divide(row[0], where(equal(top[0], 0), 1, top[0])) for row in rest)
        top, *rest = [
            [subtract(y, multiply(factor, x)) for x, y in zip(top[1:], row[1:], strict=True)]
            for factor, row in zip(factors, rest, strict=True)
        ]
    if n == 2:
        return add(multiply(pivots[0], top[0]), 0)
    # One of the two orders stays in the range of floats, if the whole product does.
    (x, y), z = pivots, top[0]
    front = multiply(x, y)
    return add(where(_is_normal(front), multiply(front, z), multiply(x, multiply(y, z))), 0)


def _cofactor_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    (a,), da, n = operands, tangents[1], operands[0].shape[-1]
    assert da is not None

    def shift(down: int, across: int) -> Node:
        x = concat([rows(a, down, n), rows(a, 0, down)], a.ndim - 2)
        return concat([columns(x, across, n), columns(x, 0, across)], a.ndim - 1)

    if n == 2:
        turned = flip(flip(a, a.ndim - 1), a.ndim - 2)
        cofactors = where(on_diagonal(2, 2), turned, negative(turned))
    else:
        cofactors = subtract(multiply(shift(1, 1), shift(2, 2)), multiply(shift(1, 2), shift(2, 1)))
    return [_total(mul_no_nan(cofactors, da))]


def _slogdet(a: Node) -> list[Node]:
    pivots, even, factors = _pivots(a)
    phase, size = _in_logarithms(pivots, even)
    return attach_jvp(
        _slogdet_rule, [cast(phase, a.dtype), cast(size, real_of(a.dtype))], [a, *factors]
    )


def _is_normal(x: Node) -> Node:
    size = abs_(x)
    return bitwise_and(less_equal(float(np.finfo(x.dtype).tiny), size), less(size, math.inf))


def _total(x: Node) -> Node:
    return sum_(x, [x.ndim - 2, x.ndim - 1])


def _trace_of_product(x: Node, y: Node) -> Node:
    return _total(mul_no_nan(swap_last(x), y))


def _inverse(a: Node, packed: Node, order: Node) -> Node:
    return solve(a, packed, order, identity_like(a))


def _slogdet_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    da = tangents[2]
    assert da is not None
    change = _trace_of_product(_inverse(*operands), da)
    if not is_complex(change):
        return [None, change]
    return [mul_no_nan(complex_(0, imag(change)), results[0]), real(change)]


def _det_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    da = tangents[1]
    assert da is not None
    value, a, packed, order = map(stop_gradient, [*results, *operands])
    quick = multiply(per_matrix(value), _inverse(a, without_zero_pivots(packed), order))
    sound = bitwise_and(_is_normal(value), all_finite(quick))
    (adjugate,) = cond(
        min_(sound, range(sound.ndim)),
        lambda: [quick],
        lambda: [where(per_matrix(sound), quick, _adjugate_by_svd(a))],
        [a, quick, sound],
    )
    return [_trace_of_product(attach_jvp(_adjugate_rule, [adjugate], operands)[0], da)]


def _adjugate_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    da = tangents[1]
    assert da is not None
    (adjugate,), (a, packed, order) = results, operands
    inverse = _inverse(a, without_zero_pivots(packed), order)

    def quick() -> list[Node]:
        growth = mul_no_nan(per_matrix(_trace_of_product(adjugate, da)), inverse)
        return [subtract(growth, product(adjugate, da, inverse))]

    # Those two terms cancel, and lose as many digits as the condition number has.
    condition = multiply(_total(abs_(a)), _total(abs_(inverse)))
    squared = cast(constant(a.shape[-1] * a.shape[-1], float64), condition.dtype)
    most = multiply(squared, float(np.finfo(a.dtype).eps) ** -0.4)
    sound = bitwise_and(as_column(less_equal(condition, most)), not_equal(diagonal(packed), 0))
    free = [a, da, adjugate, inverse]
    return cond(min_(sound, range(sound.ndim)), quick, lambda: [_adjugate_by_svd(a, da)], free)


def _adjugate_by_svd(a: Node, da: Node | None = None) -> Node:
    """The adjugate, or its tangent. It divides by nothing, so any rank will do."""
    finite, n = per_matrix(all_finite(a)), a.shape[-1]
    u, s, vh = svd.of("det", where(finite, a, 0), "reduced")
    s, left, right = cast(s, float64), adjoint(vh), adjoint(u)
    if da is None:
        middle = diagonal_matrix(cast(_others(s), a.dtype))
    else:
        same, seen = on_diagonal(n, n), product(right, da, left)
        weights = cast(where(same, 0, _others(where(same, 1, as_row(s)))), a.dtype)
        along = sum_(mul_no_nan(weights, as_row(diagonal(seen))), [a.ndim - 1])
        middle = subtract(diagonal_matrix(along), mul_no_nan(weights, seen))
    phase = where(finite, per_matrix(_slogdet(product(u, vh))[0]), math.nan)
    return multiply(phase, product(left, middle, right))


def _others(x: Node) -> Node:
    """For each element, the product of the others along the last axis."""
    last, one = x.ndim - 1, full((*x.shape[:-1], 1), 1, x.dtype)

    def earlier(y: Node) -> Node:
        return cumprod(columns(concat([one, y], last), 0, x.shape[-1]), last)

    return mul_no_nan(earlier(x), flip(earlier(flip(x, last)), last))
