"""Integer powers and the exponential of matrices."""

import math
from functools import reduce
from typing import Any

from pullback._array import products
from pullback._array.arguments import size_of
from pullback._control.branch import cond
from pullback._control.loop import while_
from pullback._ir.node import Node
from pullback._primitives.arithmetic import (
    abs_,
    add,
    cast,
    ceil,
    less,
    maximum,
    minimum,
    multiply,
    negative,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import log2, power
from pullback._primitives.linalg.matrices import all_finite, as_column, identity_like, per_matrix
from pullback._primitives.reductions import max_, min_, sum_
from pullback._support import dtypes
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Tensor, wrap
from pullback.linalg._failures import screen
from pullback.linalg._operands import check_square, square_matrices
from pullback.linalg._shortcuts import computed
from pullback.linalg._solving import inverted

# The degree of the Taylor polynomial, and the norm up to which its backward error is below rounding
# (Al-Mohy and Higham, "Computing the action of the matrix exponential", 2011). It takes a few more
# matmuls than a Padé approximant, which cost less than that one's linear system.
_TAYLOR = {dtypes.float32: (12, 1.46), dtypes.float64: (20, 1.43)}
_SHORT_DEGREE, _SHORT_REACH = 12, 0.29  # this is enough for small norms, even in double precision


def matrix_power(x: Any, n: int, /, *, check: bool = True) -> Tensor:
    """`x @ x @ ... @ x`, with `n` factors. A negative `n` takes powers of the inverse.

    A singular `x` then raises `LinAlgError`, or without `check` gives NaN.
    """
    a, n = check_square("matrix_power", node_of(x)), size_of("matrix_power", n, "the exponent")
    if n == 0:
        return wrap(beside(identity_like(a), a))
    if n > 0:
        return _power(a, n)
    inverse = inverted(square_matrices("matrix_power", a), "matrix_power", check)
    inverse, finish = screen(inverse, check)
    return wrap(finish(node_of(_power(inverse, -n))))


def _power(a: Node, n: int) -> Tensor:
    result = base = wrap(a)
    for bit in f"{n:b}"[1:]:
        result = products.matmul(result, result)
        if bit == "1":
            result = products.matmul(result, base)
    return result


def expm(a: Any, /) -> Tensor:
    """The matrix exponential. A matrix with an infinity or a NaN gives NaNs.

    >>> pb.linalg.expm([[0.0, 2.0], [0.0, 0.0]]).round(4).tolist()
    [[1.0, 2.0], [0.0, 1.0]]
    """
    return computed(_expm, [square_matrices("expm", a)])[0]


def _expm(x: Node) -> Node:
    if x.size == 0:
        return x
    degree, reach = _TAYLOR[dtypes.real_of(x.dtype)]
    finite = per_matrix(all_finite(x))
    growth = per_matrix(_growth(stop_gradient(x)))
    halvings = ceil(log2(multiply(growth, 1 / reach)))
    # A norm that overflows is at most 2 ** 1024 times the number of rows.
    halvings = where(finite, minimum(maximum(halvings, 0), 1056), 0)
    shrink = where(finite, power(2, negative(halvings)), math.nan)

    def square(state: list[Node]) -> list[Node]:
        left, y = state
        return [subtract(left, 1), where(less(0, left), matmul(y, y), y)]

    is_small = min_(less(growth, _SHORT_REACH), range(x.ndim))
    series = _taylor(multiply(x, cast(shrink, x.dtype)), degree, is_small)
    start = [cast(halvings, dtypes.int64), series]
    return while_(lambda s: max_(less(0, s[0]), range(x.ndim)), square, start, [])[1]


def _growth(x: Node) -> Node:
    """A bound on `norm(x ** k) ** (1 / k)` for every `k` from 12 on.

    For a matrix that is far from normal it is much less than the norm, and each needless
    squaring would lose a bit. Such a `k` is a sum of fours and fives.
    """
    sizes, last = cast(abs_(x), dtypes.float64), x.ndim - 2
    sums = [sum_(sizes, [last])]  # of the columns of each power of `sizes`
    for _ in range(4):
        sums.append(sum_(multiply(as_column(sums[-1]), sizes), [last]))
    norm, fourth, fifth = (power(max_(sums[k - 1], [last]), 1 / k) for k in (1, 4, 5))
    bound = maximum(fourth, fifth)
    return where(less(bound, norm), bound, norm)  # the powers may have overflowed


def _taylor(x: Node, degree: int, is_small: Node) -> Node:
    """By Horner's rule in `x ** 4` (Paterson and Stockmeyer), for a `degree` that 4 divides."""
    x2 = matmul(x, x)
    powers, x4 = [identity_like(x), x, x2, matmul(x2, x)], matmul(x2, x2)

    def highest(order: int) -> Node:
        return multiply(x4, 1 / math.factorial(order))

    def horner(total: Node, high: int, low: int) -> Node:
        for start in range(high - 4, low - 1, -4):
            terms = (multiply(powers[k], 1 / math.factorial(start + k)) for k in (3, 2, 1, 0))
            total = reduce(add, terms, total)
            total = matmul(total, x4) if start else total
        return total

    if degree == _SHORT_DEGREE:
        return horner(highest(degree), degree, 0)
    (tail,) = cond(
        is_small,
        lambda: [highest(_SHORT_DEGREE)],
        lambda: [horner(highest(degree), degree, _SHORT_DEGREE)],
        [*powers[1:], x4],
    )
    return horner(tail, _SHORT_DEGREE, 0)
