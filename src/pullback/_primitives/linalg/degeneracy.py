"""Measures of how near a spectrum is to degenerate, and of how much a loss depends on the
arbitrary choices in its vectors (the gauge). See docs/spectra.md.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pullback._ir.node import Node, Tangents
from pullback._primitives.arithmetic import (
    abs_,
    add,
    cast,
    conjugate,
    divide,
    equal,
    imag,
    maximum,
    mul_no_nan,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import sin
from pullback._primitives.linalg.hazards import Hazard, magnitude, mark
from pullback._primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    on_diagonal,
    per_matrix,
)
from pullback._primitives.reductions import max_, sum_
from pullback._primitives.views import broadcast, concat, iota, zeros
from pullback._support.dtypes import DType, float32, float64, real_of


class Tolerances(NamedTuple):
    error: float  # the rounding error that dividing by gaps may cost a plain rule
    gap: float  # a relative gap that is too small for a plain rule at any order and size
    condition: float  # so is an element of this size in the inverse of the eigenvectors
    zero: float  # `low_rank` discards values this small, relative to the largest
    negligible: float  # a term this small, relative to the rest, may be rounding error
    unit: float  # the least scale for gaps, since `exp(w)` and the like round tiny ones away


_LIMITS = {
    float64: Tolerances(3e-9, 1e-8, 1e5, 1e-12, 1e-9, 1e-2),
    float32: Tolerances(5e-4, 1e-5, 2e2, 1e-6, 1e-4, 0.1),
}


def limits(dtype: DType) -> Tolerances:
    return _LIMITS[real_of(dtype)]


def times(x: Node, factor: Node) -> Node:
    """`x`, which may be complex, times a factor that may be real."""
    return mul_no_nan(x, cast(factor, x.dtype))


def reciprocal(x: Node, dropped: Node | None = None) -> Node:
    """`1 / x`, or 0 where it is `dropped`, which by default is where `x` is 0."""
    dropped = dropped or equal(x, 0)
    return where(dropped, 0, divide(1, where(dropped, 1, x)))


def largest(values: Node) -> Node:
    """The largest magnitude for each matrix, shaped to broadcast against it, as a constant."""
    sizes, last = abs_(stop_gradient(values)), values.ndim - 1
    if type(count := sizes.shape[-1]) is not int or count == 0:  # there may be none
        sizes = concat([sizes, zeros((*sizes.shape[:-1], 1), sizes.dtype)], last)
    return per_matrix(max_(sizes, [last]))


def total(x: Node) -> Node:
    return sum_(magnitude(x), [x.ndim - 2, x.ndim - 1], keepdims=True)


def differences(values: Node) -> Node:
    return subtract(as_row(values), as_column(values))


def relative_gaps(values: Node, from_zero: bool = False) -> Node:
    """The level of `Hazard.GAP`. Its diagonal has the values themselves if `from_zero`."""
    values, n = stop_gradient(values), values.shape[-1]
    unit = divide(1, maximum(largest(values), limits(values.dtype).unit))
    own = multiply(as_row(values), unit) if from_zero else math.inf
    return where(on_diagonal(n, n), own, multiply(abs_(differences(values)), unit))


def dots(x: Node, y: Node) -> Node:
    """The inner product of each pair of columns."""
    return sum_(mul_no_nan(y, conjugate(x)), [x.ndim - 2])


def _mark_gauge(cotangents: Tangents, slope: Node, sizes: Sequence[Node]) -> Tangents:
    """`slope` is that of the loss along the gauge: a sum of terms, whose magnitudes are `sizes`."""
    share = multiply(total(slope), reciprocal(reduce(add, map(total, sizes))))
    level = stop_gradient(subtract(share, limits(slope.dtype).negligible))
    return [c and mark(c, level, Hazard.GAUGE) for c in cotangents]


def check_phases(cotangents: Tangents, bases: Sequence[Node]) -> Tangents:
    """Each column of the bases has an arbitrary phase, which they share."""
    terms = [mul_no_nan(c, conjugate(x)) for x, c in zip(bases, cotangents, strict=True) if c]
    slope = reduce(add, (sum_(imag(x), [x.ndim - 2], keepdims=True) for x in terms))
    return _mark_gauge(cotangents, slope, terms)


def check_basis(cotangents: Tangents, bases: Sequence[Node]) -> Tangents:
    """Mark the gauge of bases whose columns may be mixed by any one unitary matrix.

    The loss's slopes along such rotations form a matrix. Only its product with one vector is
    computed, which costs far less.
    """
    *stack, _, count = bases[0].shape
    probe = sin(cast(iota(count, 1), real_of(bases[0].dtype)))
    probe = broadcast(as_column(probe), (*stack, count, 1))
    terms, sizes = [], []
    for x, c in ((x, c) for x, c in zip(bases, cotangents, strict=True) if c):
        signed = cast(probe, x.dtype)
        terms.append(
            subtract(matmul(adjoint(x), matmul(c, signed)), matmul(adjoint(c), matmul(x, signed)))
        )
        sizes.append(multiply(*(sum_(abs_(y), [y.ndim - 1], keepdims=True) for y in (x, c))))
    return _mark_gauge(cotangents, reduce(add, terms), sizes)
