"""Least squares without an SVD, for the matrices that are provably far from losing rank."""

from collections.abc import Callable
from functools import reduce

from pullback._array.reductions import square_magnitude
from pullback._control.branch import cond
from pullback._ir.node import Node, Tangents
from pullback._primitives.arithmetic import (
    add,
    bitwise_and,
    cast,
    equal,
    less,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul
from pullback._primitives.linalg import factorizations
from pullback._primitives.linalg.matrices import adjoint, diagonal, identity_like, per_matrix
from pullback._primitives.linalg.solving import broadcast_solve, substitute
from pullback._primitives.reductions import min_, sum_
from pullback._primitives.ruled import attach_jvp
from pullback._primitives.views import full
from pullback._support.dtypes import float64, int64, promote

MIN_COLUMNS = 32  # below this, the SVD costs less than compiling a second way
# Of the Gram matrix, once its diagonal is scaled to ones. One refinement squares the error of the
# solution, but that of a derivative stays up to this many roundings of a double.
MAX_CONDITION = 1e6
MAX_SCALE = 1e40  # of the Gram matrix and its inverse, so that products stay far from overflow


def suits(a: Node) -> bool:
    m, n = a.shape[-2:]
    return type(m) is int and type(n) is int and m >= n >= MIN_COLUMNS


def solve_if_safe(a: Node, b: Node, rtol: Node, otherwise: Callable[[], list[Node]]) -> list[Node]:
    """The solution and the rank, by the normal equations in double precision with one step of
    iterative refinement. `otherwise` gives them unless every matrix is well conditioned, and has no
    singular value near `rtol` times the largest.
    """
    wide, stack = promote(a.dtype, float64), a.shape[:-2]
    fixed = cast(stop_gradient(a), wide)
    gram = matmul(adjoint(fixed), fixed)
    factor, info = factorizations.cholesky(gram)
    safe = bitwise_and(equal(info, 0), _is_well_conditioned(gram, factor, stop_gradient(rtol)))
    factor = where(per_matrix(safe), factor, identity_like(factor))  # vmap runs both branches

    def solve(b: Node) -> Node:
        matrix = cast(a, wide)
        (lower,) = attach_jvp(_factor_rule, [factor], [matrix])

        def correction(residual: Node) -> Node:
            y = substitute(lower, matmul(adjoint(matrix), residual), lower=True)
            return substitute(lower, y, lower=True, adjoined=True)

        rough = stop_gradient(correction(b))  # any constant gives the same function
        return add(rough, correction(subtract(b, matmul(matrix, rough))))

    def quick() -> list[Node]:
        x = broadcast_solve(solve, stack, cast(b, wide))
        return [cast(x, a.dtype), full(stack, a.shape[-1], int64)]

    return cond(min_(safe, range(safe.ndim)), quick, otherwise, [a, b, rtol, factor])


def _is_well_conditioned(gram: Node, factor: Node, rtol: Node) -> Node:
    """The traces of `gram` and its inverse bound the squares of the extreme singular values."""
    inverse, last = substitute(factor, identity_like(factor), lower=True), [gram.ndim - 2]
    own, inverted = cast(diagonal(gram), float64), sum_(square_magnitude(inverse), last)
    largest, least, rtol = sum_(own, last), sum_(inverted, last), cast(rtol, float64)
    tests = [
        less(sum_(multiply(own, inverted), last), MAX_CONDITION),
        less(multiply(multiply(largest, least), multiply(rtol, rtol)), 0.25),
        less(add(largest, least), MAX_SCALE),
    ]
    return reduce(bitwise_and, tests)


def _factor_rule(results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
    assert tangents[1] is not None
    half = matmul(adjoint(operands[0]), tangents[1])
    return factorizations.cholesky.jvp_all([], results, [add(half, adjoint(half))], ())[:1]
