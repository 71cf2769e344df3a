"""Adaptive steps, dense output, and derivatives whose error is controlled too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._array.arguments import check_choice, require
from pullback._control.custom import SURROGATE, CustomRule
from pullback._ir.program import Program, emit
from pullback._primitives.higher_order import call, types_of
from pullback._solvers.implicit import settle
from pullback._solvers.lanczos import scramble
from pullback._solvers.pure import bind, convert, to_program
from pullback._solvers.settings import check_count, check_tolerance, floating
from pullback._support.dtypes import INEXACT
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.integrate._steps import System, step_dormand_prince, step_radau

METHODS = {"RK45": (step_dormand_prince, 4), "Radau": (step_radau, 3)}  # with the interpolant's degree
PROBE_SLACK = 10  # times the tolerances, for the probe


class OdeResult(NamedTuple):
    """The solution `y`, with the times `t` along its last axis, and the number of steps tried.

    `success` is only false with `check=False`, and `y` is then NaN.
    """

    t: Tensor
    y: Tensor
    success: Tensor
    nsteps: Tensor


class Integration(NamedTuple):
    program: Program  # from the time, the state and the closure to the slope
    method: str
    rtol: float
    first_step: float | None
    max_step: float
    max_steps: int
    check: bool


def _rms(x: Tensor) -> Tensor:
    return pb.sqrt(pb.sum(abs(x) ** 2 if x.dtype.kind == "c" else x * x) / x.size)


def _make_system(how: Integration, atol: Tensor, closure: Sequence[Tensor]) -> System:
    """A probe is the derivative of the solution along one mixed change of its start and closure."""
    fixed = [x.detach() for x in closure]
    moving = [at for at, x in enumerate(fixed) if x.dtype in INEXACT]
    changes = tuple(_perturb(fixed[at], at + 1) for at in moving)

    def vary(t: Tensor, y: Tensor, *moved: Tensor) -> Tensor:
        return bind(how.program, list((dict(enumerate(fixed)) | dict(zip(moving, moved, strict=True))).values()))(t, y)

    def slope(t: Tensor, state: list[Tensor]) -> list[Tensor]:
        slopes, primals = [bind(how.program, closure)(t, state[0])], (state[0], *(fixed[at] for at in moving))
        for probe in state[1:]:
            change = pb.jvp(lambda *xs: vary(t, *xs), primals, (probe, *changes))[1]
            slopes.append(pb.where(pb.isfinite(change), change, 0).detach())
        return slopes

    def measure(errors: list[Tensor], old: list[Tensor], new: list[Tensor]) -> Tensor:
        sizes = [pb.maximum(abs(a), abs(b)) for a, b in zip(old, new, strict=True)]
        error = _rms(errors[0] / pb.maximum(atol + how.rtol * sizes[0], pb.finfo(atol.dtype).tiny))
        for probe, size in zip(errors[1:], sizes[1:], strict=True):
            allowed = atol + how.rtol * pb.maximum(size + sizes[0], _rms(size))
            error = pb.maximum(error, _rms(probe / allowed) / PROBE_SLACK)
        return error.detach()

    return System(slope, measure, how.program, closure)


def _perturb(x: Tensor, seed: int) -> Tensor:
    """A change of about the size of each element, or of 1 for a tensor of zeros."""
    noise = scramble(x.size, seed, x.real.dtype).reshape(x.shape)
    sizes = pb.where(pb.any(x != 0), pb.where(pb.isfinite(x), abs(x), 0), 1)
    return pb.astype(sizes * (noise + pb.sign(noise)) / 2, x.dtype)


def _choose_first_step(system: System, t: Tensor, span: Tensor, state: Any, slopes: Any, order: int) -> Tensor:
    """Hairer, Nørsett and Wanner's estimate, from the sizes of two derivatives."""
    size, speed = (system.measure(x, state, state) for x in (state, slopes))
    h = pb.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed)
    h = pb.astype(pb.minimum(h, abs(span)) * pb.sign(span), size.dtype)
    later = system.slope(t + h, [y + h * k for y, k in zip(state, slopes, strict=True)])
    bend = system.measure([a - b for a, b in zip(later, slopes, strict=True)], state, state) / abs(h)
    wanted = (0.01 / pb.maximum(speed, bend)) ** (1 / order)
    return pb.where(wanted < 100 * abs(h), wanted, 100 * abs(h))


def _evaluate(powers: Sequence[Tensor], share: Any) -> Tensor:
    total = powers[-1]
    for power in powers[-2::-1]:
        total = power + share * total
    return share * total  # type: ignore[no-any-return]


def _integrate(how: Integration, is_probed: bool, *tensors: Tensor) -> Any:
    """The solution at the `times`, success and the count of steps. Step sizes have no derivative."""
    span, times, y0, atol, *closure = tensors
    (attempt, degree), system = METHODS[how.method], _make_system(how, atol, closure)
    first, end, real = span[0], span[1].detach(), y0.real.dtype
    sign = pb.where(end < first, -1.0, pb.ones_like(end))
    state = [y0, _perturb(y0.detach(), 0)][: 1 + is_probed]
    slopes = system.slope(first, state)
    size = how.first_step or _choose_first_step(system, first, end - first, state, slopes, degree + 1)

    def step(carry: Any) -> Any:
        count, t, size, state, slopes, taken, powers, was_refused = carry
        left = sign * (end - t.detach())
        is_last = (size := pb.minimum(size, how.max_step)) >= left
        h = sign * pb.where(is_last, left, size)
        stretch = pb.astype(pb.where(taken == 0, 0, h / taken), real)

        def guess(share: float) -> Tensor:
            return _evaluate(powers, 1 + share * stretch) - _evaluate(powers, 1.0)

        trial = attempt(system, t, h, state, slopes, guess)
        is_good = trial.error <= 1
        factor = pb.clip(0.9 * trial.error ** (-1 / (degree + 1)), 0.2, pb.where(was_refused, 1, 10))
        size = abs(h) * pb.astype(pb.where(factor > 0, factor, 0.2), h.dtype)
        is_stuck = ~is_good & (size <= 10 * pb.finfo(t.dtype).eps * abs(t.detach()) + 1e-300)
        # The last step ends on `end` itself, whatever the rounding, and still moves with the start.
        new = pb.where(is_last, end + (t - t.detach()), t + h), trial.state, trial.slopes, h, trial.powers
        old = t, state, slopes, taken, powers
        t, *rest = pb.tree.map(lambda a, b: pb.where(is_good, a, b), new, old)
        return pb.where(is_stuck, how.max_steps, count + 1), t, size, *rest, ~is_good

    def reach(carry: Any, time: Tensor) -> Any:
        def is_short(carry: Any) -> Tensor:
            has_none = (carry[5] == 0) & (first != end)
            return ((sign * (time - carry[1]) > 0) | has_none) & (carry[0] < how.max_steps)  # type: ignore[no-any-return]

        _, t, _, (y, *_), _, taken, powers, _ = carry = pb.while_loop(is_short, step, carry)
        share = pb.astype(1 + (time - t) / pb.where(taken == 0, 1, taken), real)
        return carry, y + (_evaluate(powers, share) - _evaluate(powers, 1.0))

    size, zero = pb.asarray(size, end.dtype).detach(), pb.zeros_like(end)
    size = pb.where(size > 0, size, 1e-6)
    start = 0, first, size, state, slopes, zero, [pb.zeros_like(y0)] * degree, False
    (count, t, *_), ys = pb.scan(reach, start, times)
    success = pb.all(sign * (times - t) <= 0) & (count < how.max_steps)
    problem = (
        "solve_ivp: did not reach the end, since the steps became too small or too many. The "
        "solution may blow up, or be stiff: try method='Radau', raise max_steps, or pass "
        "check=False to get NaN"
    )
    return settle(success, ys.T, how.check, problem), success, count


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: str = "RK45",
    t_eval: Any = None,
    *,
    args: Sequence[Any] | None = None,
    rtol: float = 1e-3,
    atol: Any = 1e-6,
    first_step: float | None = None,
    max_step: float = np.inf,
    max_steps: int = 1_000_000,
    jac: Any = None,
    check: bool = True,
) -> OdeResult:
    """Solve `dy/dt = fun(t, y, *args)` from `y0`, over `t_span`, a pair that may run backwards.

    "RK45" is explicit. "Radau" is for stiff real systems, and forms their dense Jacobian by itself,
    whatever `jac` is. The result has `y` at the sorted times `t_eval`, or else at the two ends. Each
    step keeps its error below `atol + rtol * abs(y)`. If the steps become too small, or there are
    `max_steps` of them, it raises `RuntimeError`, or gives NaN if not `check`. It has derivatives
    with respect to `y0`, the times, `args` and whatever `fun` closes over.

    >>> def left(k):
    ...     return pb.integrate.solve_ivp(lambda t, y: -k * y, (0, 2), [1.0], rtol=1e-6).y[0, -1]
    >>> round(pb.grad(left)(0.5).item(), 4)
    -0.7358
    """
    name, y0 = "solve_ivp", floating("solve_ivp", y0)
    check_choice(name, "method", method, *METHODS)
    shape, span = y0.shape, pb.asarray(t_span, pb.float64)
    times = span if t_eval is None else pb.asarray(t_eval, pb.float64)
    if span.shape != (2,) or times.ndim != 1:
        raise ValueError(f"{name}: t_span must be two times, and t_eval a vector of them")

    def slope(t: Tensor, y: Tensor) -> Tensor:
        found = floating(name, fun(pb.astype(t, y.real.dtype), y.reshape(shape), *(args or ())))
        if found.size != y.size:
            raise ValueError(f"{name}: the function gives the shape {found.shape}, but y has {shape}")
        return pb.ravel(pb.astype(found, pb.result_type(y, found)))

    program, closure = convert(name, slope, span[0], y0 := pb.ravel(y0))
    if (dtype := program.results[0][1]) is not y0.dtype:
        program, closure = convert(name, slope, span[0], y0 := pb.astype(y0, dtype))
    if method == "Radau" and dtype.kind == "c":
        raise TypeError(f"{name}: Radau takes real numbers; solve for the real and imaginary parts")
    atol = pb.asarray(atol, y0.real.dtype)
    atol = require(atol >= 0, atol, f"{name}: atol must be 0 or more")
    # Clipped or rounded ends, as from a linspace in float32, may lie a hair outside the span.
    inside = pb.clip(times.detach(), pb.min(span), pb.max(span)).detach()
    way = pb.where(span[1] < span[0], -1.0, 1.0) * pb.diff(times)
    is_valid = pb.all(way >= 0) & pb.all(abs(inside - times) <= 1e-6 * abs(times))
    problem = f"{name}: t_span must be finite, and t_eval sorted and within it"
    is_valid = is_valid & pb.all(pb.isfinite(span))
    wanted = require(is_valid, inside + (times - times.detach()), problem)
    if not check_tolerance(name, "max_step", max_step):
        raise ValueError(f"{name}: max_step must be above 0")
    how = Integration(
        program,
        method,
        max(check_tolerance(name, "rtol", rtol), 10 * float(pb.finfo(dtype).eps)),
        None if first_step is None else check_tolerance(name, "first_step", first_step),
        float(max_step),
        check_count(name, "max_steps", max_steps) or 0,
        bool(check),
    )
    atol = pb.ravel(pb.broadcast_to(atol, shape)).detach() if atol.ndim else atol.detach()
    nodes = list(map(read, (span, wanted, y0, atol, *closure)))

    def compile_(is_probed: bool) -> Program:
        whole = to_program(_integrate, (how, is_probed), types)
        return Program.build(types, lambda inputs: call(whole, inputs, jitted=True))

    types = types_of(nodes)
    probed = CustomRule((how, *types), lambda: compile_(True))
    y, success, count = map(wrap, emit(SURROGATE, nodes, compile_(False), probed))
    return OdeResult(pb.astype(times, y.real.dtype), y.reshape((*shape, len(times))), success, count)
