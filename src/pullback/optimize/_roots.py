"""Iterations for nonlinear equations. Each gives its last iterate, success and its step count."""

from typing import Any

import numpy as np

import pullback as pb
from pullback._ir.program import Program
from pullback._solvers.implicit import find_jacobian
from pullback._solvers.krylov import iterate_gmres, norm, ratio, square
from pullback._solvers.pure import bind
from pullback._tensor.tensor import Tensor

MEMORY = 6  # earlier steps that Anderson's acceleration mixes
KRYLOV_WIDTH, KRYLOV_CYCLES = 40, 200


def _is_tiny(step: Tensor, x: Tensor, tol: Any, scale: Tensor) -> Tensor:
    """Beside `x`, or for a solution of zero, beside the `scale` of the start."""
    return norm(step) <= pb.maximum(tol * norm(x), pb.finfo(x.dtype).eps * scale)


def _bend(jacobian: Tensor, r: Tensor, newton: Tensor, radius: Tensor) -> Tensor:
    """Powell's dogleg: down the gradient, and then towards Newton's step as far as the radius."""
    slope = r @ jacobian
    down = -ratio(slope, norm(slope))
    length = ratio(ratio(norm(slope), bend := norm(jacobian @ down)), bend)
    cauchy = pb.minimum(length, radius) * down
    way = (newton - cauchy) / norm(newton - cauchy)
    along = cauchy @ way
    reach = pb.sqrt(pb.maximum(along * along + radius * radius - square(cauchy), 0)) - along
    bent = pb.where(pb.all(pb.isfinite(way)), cauchy + reach * way, cauchy)
    return pb.where(norm(newton) <= radius, newton, bent)


def iterate_dogleg(program: Program, tol: float, limit: int, x0: Tensor, *closure: Tensor) -> Any:
    """Newton's method in a trust region. It only succeeds where Newton's own step is tiny."""
    f, eps = bind(program, closure), pb.finfo(x0.dtype).eps

    def step(state: Any) -> Any:
        count, x, r, radius, _, _ = state
        jacobian, size = find_jacobian(f, x), norm(r)
        newton = pb.where(size == 0, 0, -pb.linalg.solve(jacobian, r, check=False))
        move = _bend(jacobian, r, newton, radius)
        new = f(x + move)
        gain = (size - norm(new)) / (size - norm(r + jacobian @ move))
        is_taken, is_short = gain > 1e-4, ~(norm(move) > eps * norm(x))
        # Rounding in `f` may hide the last digits of an ill-conditioned root.
        is_noise = is_short & _is_tiny(newton, x, eps**0.4, norm(x0))
        is_found = _is_tiny(newton, x, tol, norm(x0))
        radius = pb.where(gain > 0.25, pb.maximum(radius, 2 * norm(move)), norm(move) / 4)
        x = pb.where(is_found, x + newton, pb.where(is_taken, x + move, x))
        return count + 1, x, pb.where(is_taken, new, r), radius, is_found | is_noise, is_short

    start = 0, x0, f(x0), 100 * pb.maximum(norm(x0), 1), False, False
    count, x, *_, success, _ = pb.while_loop(lambda s: (s[0] < limit) & ~s[4] & ~s[5], step, start)
    return x, success, count


def iterate_newton_krylov(
    program: Program, tol: float, limit: int, x0: Tensor, *closure: Tensor
) -> Any:
    """Newton's method with GMRES and backtracking, which never forms the Jacobian."""
    f, eps = bind(program, closure), pb.finfo(x0.dtype).eps

    def step(state: Any) -> Any:
        count, x, r, _, _ = state
        size, zeros = norm(r), pb.zeros_like(x)

        def slope(v: Tensor) -> Any:
            return pb.jvp(f, (x,), (v,))[1]

        b, goal = -ratio(r, size), pb.full_like(size, 1e-3)
        way = iterate_gmres(slope, lambda v: v, b, zeros, goal, KRYLOV_CYCLES, KRYLOV_WIDTH)
        is_solved, newton = norm(slope(way) - b) < 0.5, size * way

        def is_too_far(t: Tensor) -> Tensor:
            return ~(norm(f(x + t * newton)) <= (1 - 1e-4 * t) * size) & (t > 1e-4)

        t = pb.while_loop(is_too_far, lambda t: t / 2, pb.ones_like(size))
        is_stuck = t <= 1e-4
        is_found = is_solved & _is_tiny(newton, x, pb.where(is_stuck, eps**0.4, tol), norm(x0))
        x = x + pb.where(is_stuck, 0, t) * newton
        return count + 1, x, f(x), is_found, is_stuck

    start = 0, x0, f(x0), False, False
    count, x, _, success, _ = pb.while_loop(lambda s: (s[0] < limit) & ~s[3] & ~s[4], step, start)
    return x, success, count


def iterate_fixed_point(
    program: Program, tol: float, limit: int, accelerates: bool, x0: Tensor, *closure: Tensor
) -> Any:
    """`program` gives the change of one plain step. Anderson's method mixes the latest steps."""
    f, eps = bind(program, closure), pb.finfo(x0.dtype).eps
    depth = int(x0.size) if x0.size < MEMORY else MEMORY

    def step(state: Any) -> Any:
        count, x, r, moves, changes, _ = state
        move = r
        if accelerates:
            gram = changes @ changes.T + eps**0.6 * pb.eye(depth, dtype=x.dtype)
            mixed = r - pb.linalg.solve(gram, changes @ r, check=False) @ (moves + changes)
            move = pb.where(pb.all(pb.isfinite(mixed)), mixed, r)
        new = f(x + move)
        if accelerates:  # a leap that does harm gives way to a plain step
            is_wild = ~(norm(new) <= 2 * norm(r))
            move, new = pb.cond(is_wild, lambda: (r, f(x + r)), lambda: (move, new))
            weight, row = ratio(1, norm(new - r)), count % depth
            moves, changes = (
                moves.at[row].set(weight * move),
                changes.at[row].set(weight * (new - r)),
            )
        is_found = _is_tiny(new, x + move, tol, norm(x0))
        count = pb.where(pb.all(pb.isfinite(new)), count + 1, limit)
        return count, x + move, new, moves, changes, is_found & (norm(new) < np.inf)

    history = pb.zeros((depth * accelerates, x0.size), x0.dtype)
    start = 0, x0, f(x0), history, history, False
    count, x, r, *_, success = pb.while_loop(lambda s: (s[0] < limit) & ~s[-1], step, start)
    return x + r, success, count
