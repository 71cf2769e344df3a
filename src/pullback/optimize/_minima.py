"""Iterations for minima within bounds. Each gives its last iterate, success and its step count."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._ir.program import Program
from pullback._solvers.implicit import find_jacobian
from pullback._solvers.krylov import norm, ratio, square
from pullback._solvers.pure import bind
from pullback._tensor.tensor import Tensor

MAX_TRIALS = 60  # of one line search


class Tolerances(NamedTuple):
    gradient: float
    value: float
    step: float
    limit: int  # of iterations
    memory: int = 0  # pairs that L-BFGS keeps


def find_free(x: Tensor, gradient: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The variables that no bound holds."""
    return ~(((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)) | (low == high))


def iterate_marquardt(
    program: Program, tol: Tolerances, x0: Tensor, low: Tensor, high: Tensor, *closure: Tensor
) -> Any:
    """Levenberg and Marquardt's method, by QR, with Moré's scaling and Nielsen's damping."""
    residuals, eps = bind(program, closure), pb.finfo(x0.dtype).eps
    size = norm(first := residuals(x0))
    # A power of two changes no digit, and keeps the squares in the range of the type.
    unit = pb.where((size > 0) & (size < np.inf), 2 ** pb.floor(pb.log2(size)), 1)

    def f(x: Tensor) -> Tensor:
        return residuals(x) / unit

    def step(state: Any) -> Any:
        count, x, r, scales, damping, growth, _ = state
        gradient = r @ (jacobian := find_jacobian(f, x))
        jacobian = pb.where(is_free := find_free(x, gradient, low, high), jacobian, 0)
        scales = pb.maximum(scales, sizes := pb.linalg.vector_norm(jacobian, axis=0))
        weights = pb.where(scales > 0, scales, 1)
        system = pb.concat([jacobian / weights, pb.sqrt(damping) * pb.eye(x.size, dtype=x.dtype)])
        q, upper = pb.linalg.qr(system)
        way = pb.linalg.solve_triangular(upper, r @ q[: r.size], check=False) / weights
        move = (moved := pb.clip(x - way, low, high)) - x
        new, cost, change = f(moved), square(r), jacobian @ move
        predicted, actual = -change @ (2 * r + change), (r - new) @ (r + new)
        is_taken = (predicted > 0) & (actual > 1e-4 * predicted)
        # The cosine between the residual and each column does not depend on any scale.
        is_flat = pb.all(pb.where(is_free, abs(gradient), 0) <= tol.gradient * sizes * norm(r))
        is_tiny = norm(weights * way) <= tol.step * norm(weights * x) + eps * norm(weights * x0)
        is_level = is_taken & (pb.maximum(actual, predicted) <= tol.value * cost) & (damping < 1)
        is_found = pb.isfinite(cost) & (is_flat | is_level | (is_tiny & pb.all(pb.isfinite(new))))
        easing = pb.maximum(1 / 3, 1 - (2 * ratio(actual, predicted) - 1) ** 3)
        damping = pb.maximum(damping * pb.where(is_taken, easing, growth), eps * eps)
        x, r, growth = (
            pb.where(is_taken, *pair) for pair in ((moved, x), (new, r), (2, 2 * growth))
        )
        count = pb.where(pb.all(pb.isfinite(way)), count + 1, tol.limit)
        return count, x, r, scales, damping, growth, is_found

    numbers = (pb.full((), number, x0.dtype) for number in (1e-3, 2))
    start = 0, x0, first / unit, pb.zeros_like(x0), *numbers, False
    count, x, *_, success = pb.while_loop(lambda s: (s[0] < tol.limit) & ~s[-1], step, start)
    return x, success, count


def _precondition(gradient: Tensor, moves: Tensor, changes: Tensor, is_free: Tensor) -> Tensor:
    """L-BFGS's two loops, on the free variables. The latest pair is last, and zeros are no pair."""
    moves, changes = pb.where(is_free, moves, 0), pb.where(is_free, changes, 0)
    curvatures = pb.sum(moves * changes, axis=1)
    weights = pb.where(curvatures > 0, 1 / curvatures, 0)

    def down(q: Tensor, pair: Any) -> Any:
        share = pair[2] * (pair[0] @ q)
        return q - share * pair[1], share

    def up(q: Tensor, pair: Any) -> Any:
        return q + (pair[3] - pair[2] * (pair[1] @ q)) * pair[0], None

    q, shares = pb.scan(down, gradient, (moves, changes, weights), reverse=True)
    first = pb.minimum(1, ratio(1, norm(gradient)))
    scale = pb.where(curvatures[-1] > 0, curvatures[-1] / square(changes[-1]), first)
    return pb.scan(up, scale * q, (moves, changes, weights, shares))[0]  # type: ignore[no-any-return]


def _search_line(
    evaluate: Callable[[Tensor], Any], point: Any, way: Tensor, *bounds: Tensor
) -> Any:
    """Bisect for Wolfe's weak conditions, along a path that bends at the bounds.

    It gives the furthest point that went down, or else the old one. Where rounding hides the change
    in the value, the slope alone decides, as in Hager and Zhang's search.
    """
    x, value, gradient = point
    noise = 4 * pb.finfo(x.dtype).eps * abs(value)

    def trial(state: Any) -> Any:
        count, t, short, long, best, _ = state
        moved = pb.clip(straight := x + t * way, *bounds)
        new, slopes = evaluate(moved)
        before, after = gradient @ (moved - x), slopes @ (moved - x)
        is_level = (abs(new - value) <= noise) & (after <= -0.8 * before)
        is_down = (
            (before < 0) & ((new < value + 1e-4 * before) | is_level) & pb.isfinite(new + after)
        )
        best = tuple(
            pb.where(is_down, *pair) for pair in zip((moved, new, slopes), best, strict=True)
        )
        is_done = is_down & ((after >= 0.9 * before) | pb.any(moved != straight))
        short, long = pb.where(is_down, t, short), pb.where(is_down, long, t)
        t = pb.where(long == np.inf, 4 * t, pb.where(short > 0, (short + long) / 2, long / 3))
        return count + 1, t, short, long, best, is_done | ((long < np.inf) & pb.all(moved == x))

    start = 0, *(pb.full((), number, x.dtype) for number in (1, 0, np.inf)), point, False
    return pb.while_loop(lambda s: (s[0] < MAX_TRIALS) & ~s[-1], trial, start)[4]


def iterate_lbfgs(
    program: Program, tol: Tolerances, x0: Tensor, low: Tensor, high: Tensor, *closure: Tensor
) -> Any:
    """Projected L-BFGS. It ends where the gradient is small, or where no step goes down."""
    evaluate, eps = pb.value_and_grad(bind(program, closure)), pb.finfo(x0.dtype).eps

    def is_flat(x: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        slopes = pb.where(find_free(x, gradient, low, high), abs(gradient), 0)
        return pb.all(slopes <= tol.gradient) & pb.isfinite(value)

    def step(state: Any) -> Any:
        count, (x, value, gradient), moves, changes, _ = state
        is_free = find_free(x, gradient, low, high)
        way = -_precondition(pb.where(is_free, gradient, 0), moves, changes, is_free)
        moved, new, slopes = point = _search_line(evaluate, (x, value, gradient), way, low, high)
        move, change = moved - x, slopes - gradient
        is_stuck, has_memory = pb.all(move == 0), pb.any(moves != 0)
        is_noise = (abs(gradient @ way) <= 100 * eps * abs(value)) | (
            norm(way) <= 100 * eps * norm(x)
        )
        is_level = (
            ~is_stuck & (tol.value > 0) & (value - new <= tol.value * pb.maximum(abs(new), 1))
        )
        is_found = (
            is_flat(*point)
            | is_level
            | (
                has_memory
                & (is_stuck | (new >= value))
                & is_noise
                & (norm(move) <= 100 * eps * norm(x))
            )
        )
        is_curved = move @ change > eps * norm(move) * norm(change)
        moves, changes = (
            pb.where(is_stuck, 0, pb.where(is_curved, pb.concat([old[1:], row[None]]), old))
            for old, row in ((moves, move), (changes, change))
        )
        count = pb.where(is_stuck & ~has_memory, tol.limit, count + 1)
        return count, point, moves, changes, is_found

    point, history = (x0, *evaluate(x0)), pb.zeros((tol.memory, x0.size), x0.dtype)
    start = 0, point, history, history, is_flat(*point)
    count, (x, *_), _, _, success = pb.while_loop(
        lambda s: (s[0] < tol.limit) & ~s[-1], step, start
    )
    return x, success, count
