"""Linear systems and inverses."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._ir.node import Node
from pullback._ir.sizes import broadcast_shapes
from pullback._primitives.arithmetic import conjugate, equal, not_equal, stop_gradient
from pullback._primitives.linalg import factorizations, solving
from pullback._primitives.linalg.matrices import as_column, diagonal, identity_like
from pullback._primitives.reductions import min_
from pullback._primitives.views import broadcast, reshape
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.tensor import Tensor
from pullback.linalg._operands import check_square, floating, require, square_matrices
from pullback.linalg._shortcuts import computed


def _solved(operation: str, a: Node, b: Node) -> Node:
    """`inv(a) @ b` for stacks of one shape."""
    packed, order, _, info = factorizations.lu(stop_gradient(a))
    x = solving.solve(a, packed, order, b)
    return require(equal(info, 0), x, f"{operation}: the matrix is singular")


def _system(operation: str, a: Node, given: Node, solver: Callable[[Node, Node], Node]) -> Node:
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


def _checked_pivots(operation: str, a: Node, x: Node) -> Node:
    regular = min_(not_equal(diagonal(a), 0), [a.ndim - 2])
    return require(regular, x, f"{operation}: the matrix is singular")


def solve(x1: Any, x2: Any, /) -> Tensor:
    """The `x` with `x1 @ x == x2`. It raises `LinAlgError` if `x1` is singular.

    `x2` is a vector if it has one axis, and otherwise a stack of matrices.

    >>> pb.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0]).tolist()
    [1.0, 2.0]
    """
    return computed(_solve, floating("solve", x1, x2), quick=np.linalg.solve)[0]


def _solve(a: Node, b: Node) -> Node:
    return _system("solve", a, b, lambda a, b: _solved("solve", a, b))


def inv(x: Any, /) -> Tensor:
    """The inverse. It raises `LinAlgError` if `x` is singular."""
    return computed(inverted, [square_matrices("inv", x)], quick=np.linalg.inv)[0]


def inverted(a: Node, operation: str = "inv") -> Node:
    return _solved(operation, a, identity_like(a))


def solve_triangular(
    a: Any,
    b: Any,
    /,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    **foreign: Unexpected,
) -> Tensor:
    """`solve(a, b)` for the upper triangle of `a`, or the `lower` one. The rest is not read.

    A `trans` of 1 or "T" solves with the transpose, and 2 or "C" with the adjoint.
    `unit_diagonal` takes the diagonal for ones.
    """
    if foreign:
        refuse_keywords(solve_triangular, foreign)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"solve_triangular: trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    operands = floating("solve_triangular", a, b)
    return computed(_solve_triangular, operands, trans, bool(lower), bool(unit_diagonal))[0]


def _solve_triangular(a: Node, b: Node, trans: int | str, lower: bool, unit: bool) -> Node:
    def solver(a: Node, b: Node) -> Node:
        flipped = conjugate(a) if trans in (1, "T") else a
        x = solving.substitute(flipped, b, lower, trans not in (0, "N"), unit)
        return x if unit else _checked_pivots("solve_triangular", a, x)

    return _system("solve_triangular", a, b, solver)


def cho_solve(c_and_lower: tuple[Any, bool], b: Any, /) -> Tensor:
    """`solve(a, b)`, given a Cholesky factor of `a` and whether it is the lower one.

    >>> factor = pb.linalg.cholesky([[4.0, 2.0], [2.0, 2.0]])
    >>> pb.linalg.cho_solve((factor, True), [8.0, 6.0]).tolist()
    [1.0, 2.0]
    """
    if not isinstance(c_and_lower, tuple) or len(c_and_lower) != 2:
        raise TypeError("cho_solve: the first argument must be a pair, (factor, lower)")
    factor, lower = c_and_lower
    return computed(_cho_solve, floating("cho_solve", factor, b), bool(lower))[0]


def _cho_solve(factor: Node, b: Node, lower: bool) -> Node:
    def solver(c: Node, b: Node) -> Node:
        y = solving.substitute(c, b, lower, adjoined=not lower)
        return _checked_pivots("cho_solve", c, solving.substitute(c, y, lower, adjoined=lower))

    return _system("cho_solve", factor, b, solver)
