"""Linear systems and inverses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pullback._ir.node import Node, constant
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives.arithmetic import (
    bitwise_and,
    cast,
    conjugate,
    equal,
    less,
    less_equal,
    not_equal,
    stop_gradient,
    where,
)
from pullback._primitives.indexing import Failure, ensure
from pullback._primitives.linalg import factorizations, solving
from pullback._primitives.linalg.matrices import (
    all_finite,
    as_column,
    diagonal,
    finite_columns,
    identity_like,
    per_matrix,
)
from pullback._primitives.reductions import min_
from pullback._primitives.views import broadcast, reshape
from pullback._support.dtypes import KIND, int64
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor
from pullback.linalg._failures import nan_unless, require
from pullback.linalg._operands import check_square, floating, square_matrices
from pullback.linalg._pivots import order_of
from pullback.linalg._shortcuts import computed

# From matrices and right-hand sides with the same stack, to the solutions.
_Solver = Callable[[Node, Node], Node]


def _if_regular(
    operation: str, check: bool, regular: Node | None, solver: _Solver, a: Node, b: Node
) -> Node:
    """`solver(a, b)`, which fails for the matrices that are not `regular`.

    Without `check`, so does a matrix or a column of `b` that is not finite, since it may be the
    result of an earlier failure.
    """
    if check:
        x = solver(a, b)
        return require(regular, x, f"{operation}: the matrix is singular") if regular else x
    sound = per_matrix(bitwise_and(regular, all_finite(a)) if regular else all_finite(a))
    holds = bitwise_and(sound, finite_columns(b))
    return nan_unless(holds, solver(where(sound, a, 0), where(holds, b, 0)), a, b)


def _solved(operation: str, check: bool, a: Node, b: Node) -> Node:
    """`inv(a) @ b` for stacks of one shape."""
    packed, order, _, info = factorizations.lu(stop_gradient(a))

    def solver(a: Node, b: Node) -> Node:
        return solving.solve(a, packed, order, b)

    return _if_regular(operation, check, equal(info, 0), solver, a, b)


def _system(operation: str, a: Node, given: Node, solver: _Solver) -> Node:
    """Check and broadcast a system for `solver`. A `b` of one axis is a vector."""
    b = as_column(given) if given.ndim == 1 else given
    if check_square(operation, a).shape[-1:] != b.shape[-2:-1]:
        raise ValueError(f"{operation}: the sizes differ: {a.shape} and {given.shape}")
    try:
        stack = broadcast_shapes(operation, a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"{operation}: the stacks do not broadcast: {a.shape} and {b.shape}"
        ) from None
    b = broadcast(b, (*stack, *b.shape[-2:]))
    x = solving.broadcast_solve(lambda columns: solver(a, columns), a.shape[:-2], b)
    return reshape(x, x.shape[:-1]) if given.ndim == 1 else x


def _substituted(
    operation: str, check: bool, solver: _Solver, a: Node, b: Node, unit: bool = False
) -> Node:
    """A system whose `solver` divides by the diagonal of `a`, unless that is `unit`."""
    a = check_square(operation, a)
    regular = None if unit else min_(not_equal(diagonal(a), 0), [a.ndim - 2])
    return _system(operation, a, b, partial(_if_regular, operation, check, regular, solver))


def _read_triangle(operation: str, a: Node, lower: bool, unit: bool, check: bool) -> Node:
    """Without `check`, a NaN that the solver never reads must not count as a failure."""
    a = check_square(operation, a)
    return a if check else solving.substitute.mask_unread(a, (False, lower, unit))


def _transposition(operation: str, trans: int | str) -> int:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"{operation}: trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    return "NTC".index(trans) if isinstance(trans, str) else int(trans)


def solve(x1: Any, x2: Any, /, *, check: bool = True) -> Tensor:
    """The `x` with `x1 @ x == x2`. It raises `LinAlgError` if `x1` is singular.

    `x2` is a vector if it has one axis, and otherwise a stack of matrices. Without `check`, a
    singular matrix gives NaN instead of the error.

    >>> pb.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0]).tolist()
    [1.0, 2.0]
    """
    operands = floating("solve", x1, x2)
    if not check:
        return computed(_solve, operands, False)[0]
    return computed(_solve, operands, quick=np.linalg.solve)[0]


def _solve(a: Node, b: Node, check: bool = True) -> Node:
    return _system("solve", a, b, partial(_solved, "solve", check))


def inv(x: Any, /, *, check: bool = True) -> Tensor:
    """The inverse. A singular `x` raises `LinAlgError`, or without `check` gives NaN."""
    a = square_matrices("inv", x)
    if not check:
        return computed(inverted, [a], "inv", False)[0]
    return computed(inverted, [a], quick=np.linalg.inv)[0]


def inverted(a: Node, operation: str = "inv", check: bool = True) -> Node:
    return _solved(operation, check, a, identity_like(a))


def solve_triangular(
    a: Any,
    b: Any,
    /,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *,
    check: bool = True,
    **foreign: Unexpected,
) -> Tensor:
    """`solve(a, b)` for the upper triangle of `a`, or the `lower` one. The rest is not read.

    A `trans` of 1 or "T" solves with the transpose, and 2 or "C" with the adjoint.
    `unit_diagonal` takes the diagonal for ones. A zero on the diagonal raises `LinAlgError`, or
    without `check` gives NaN.
    """
    if foreign:
        refuse_keywords(solve_triangular, foreign)
    options = _transposition("solve_triangular", trans), bool(lower), bool(unit_diagonal)
    return computed(_solve_triangular, floating("solve_triangular", a, b), *options, bool(check))[0]


def _solve_triangular(a: Node, b: Node, trans: int, lower: bool, unit: bool, check: bool) -> Node:
    def solver(a: Node, b: Node) -> Node:
        return solving.substitute(conjugate(a) if trans == 1 else a, b, lower, trans != 0, unit)

    a = _read_triangle("solve_triangular", a, lower, unit, check)
    return _substituted("solve_triangular", check, solver, a, b, unit)


def cho_solve(c_and_lower: tuple[Any, bool], b: Any, /, *, check: bool = True) -> Tensor:
    """`solve(a, b)`, given a Cholesky factor of `a` and whether it is the lower one.

    A zero on the factor's diagonal raises `LinAlgError`, or without `check` gives NaN.

    >>> factor = pb.linalg.cholesky([[4.0, 2.0], [2.0, 2.0]])
    >>> pb.linalg.cho_solve((factor, True), [8.0, 6.0]).tolist()
    [1.0, 2.0]
    """
    if not isinstance(c_and_lower, tuple) or len(c_and_lower) != 2:
        raise TypeError("cho_solve: the first argument must be a pair, (factor, lower)")
    factor, lower = c_and_lower
    return computed(_cho_solve, floating("cho_solve", factor, b), bool(lower), bool(check))[0]


def _cho_solve(factor: Node, b: Node, lower: bool, check: bool) -> Node:
    def solver(c: Node, b: Node) -> Node:
        y = solving.substitute(c, b, lower, adjoined=not lower)
        return solving.substitute(c, y, lower, adjoined=lower)

    factor = _read_triangle("cho_solve", factor, lower, False, check)
    return _substituted("cho_solve", check, solver, factor, b)


def lu_solve(
    lu_and_piv: tuple[Any, Any], b: Any, /, trans: int | str = 0, *, check: bool = True
) -> Tensor:
    """`solve(a, b)`, given `lu_factor(a)`. `trans` is as in `solve_triangular`.

    A singular `a` raises `LinAlgError`, or without `check` gives NaN. A pivot that is not the
    number of a row raises `ValueError`.

    >>> pb.linalg.lu_solve(pb.linalg.lu_factor([[1.0, 3.0], [2.0, 4.0]]), [7.0, 10.0]).tolist()
    [1.0, 2.0]
    """
    if not isinstance(lu_and_piv, tuple) or len(lu_and_piv) != 2:
        raise TypeError("lu_solve: the first argument must be a pair, (lu, pivots)")
    (packed, b), pivots = floating("lu_solve", lu_and_piv[0], b), node_of(lu_and_piv[1])
    if KIND[pivots.dtype] not in "iu":
        raise TypeError(f"lu_solve: the pivots must be integers, not {pivots.dtype}")
    if pivots.shape != check_square("lu_solve", packed).shape[:-1]:
        raise ValueError(f"lu_solve: pivots of shape {pivots.shape} for factors of {packed.shape}")
    options = _transposition("lu_solve", trans), bool(check)
    return computed(_lu_solve, [packed, pivots, b], *options)[0]


def _lu_solve(packed: Node, pivots: Node, b: Node, trans: int, check: bool) -> Node:
    pivots, failure = cast(pivots, int64), Failure(ValueError, "lu_solve: a pivot is out of range")
    valid = bitwise_and(less_equal(0, pivots), less(pivots, constant(pivots.shape[-1], int64)))
    order = order_of(ensure(valid, pivots, failure))

    def solver(packed: Node, b: Node) -> Node:
        return solving.solve_by_factors(
            conjugate(packed) if trans == 1 else packed, order, b, trans != 0
        )

    return _substituted("lu_solve", check, solver, packed, b)
