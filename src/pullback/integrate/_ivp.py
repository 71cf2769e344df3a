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
from pullback._solvers.krylov import square
from pullback._solvers.lanczos import scramble
from pullback._solvers.pure import bind, convert, to_program
from pullback._solvers.settings import check_count, check_tolerance, floating
from pullback._support.dtypes import INEXACT
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.integrate._steps import System, Trial, step_dormand_prince, step_radau

# Each method's step, and the degree of its interpolant.
METHODS = {"RK45": (step_dormand_prince, 4), "Radau": (step_radau, 3)}
EPS = float(np.finfo(np.float64).eps)  # times are float64, whatever the solution is
PROBE_SLACK = 10  # times the tolerances, for the probe


class OdeResult(NamedTuple):
    """What `solve_ivp` returns: a named tuple of tensors.

    Attributes:
        t: The times.
        y: The solution, with the times along its last axis.
        success: It is only false with `check=False`, and `y` is then NaN.
        nsteps: The number of steps tried.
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
    return pb.sqrt(square(x) / x.size)


def _make_system(how: Integration, atol: Tensor, closure: Sequence[Tensor]) -> System:
    """A probe is the derivative of the solution along one mixed change of its start and closure."""
    fixed = [x.detach() for x in closure]
    moving = [at for at, x in enumerate(fixed) if x.dtype in INEXACT]
    changes = tuple(_perturb(fixed[at], at + 1) for at in moving)

    def vary(t: Tensor, y: Tensor, *moved: Tensor) -> Tensor:
        varied = dict(zip(moving, moved, strict=True))
        return bind(how.program, [varied.get(at, x) for at, x in enumerate(fixed)])(t, y)

    def slope(t: Tensor, state: list[Tensor]) -> list[Tensor]:
        slopes = [bind(how.program, closure)(t, state[0])]
        primals = state[0], *(fixed[at] for at in moving)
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


def _choose_first_step(
    system: System, t: Tensor, span: Tensor, state: Any, slopes: Any, order: int
) -> Tensor:
    """Hairer, Nørsett and Wanner's estimate, from the sizes of two derivatives."""
    size, speed = (system.measure(x, state, state) for x in (state, slopes))
    h = pb.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed)
    h = pb.astype(pb.minimum(h, abs(span)) * pb.sign(span), size.dtype)
    later = system.slope(t + h, [y + h * k for y, k in zip(state, slopes, strict=True)])
    changes = [a - b for a, b in zip(later, slopes, strict=True)]
    bend = system.measure(changes, state, state) / abs(h)
    wanted = (0.01 / pb.maximum(speed, bend)) ** (1 / order)
    return pb.where(wanted < 100 * abs(h), wanted, 100 * abs(h))


def _evaluate(powers: Sequence[Tensor], share: Any) -> Tensor:
    total = powers[-1]
    for power in powers[-2::-1]:
        total = power + share * total
    return share * total  # type: ignore[no-any-return]


class _Carry(NamedTuple):
    """The latest step tried, from `t` and `state`. The next one takes it or refuses it, so a
    backward pass finds that choice among the saved carries, and needs no errors and no probe.
    """

    count: Any  # of steps tried
    t: Tensor
    state: list[Tensor]
    slopes: list[Tensor]
    h: Tensor
    trial: Trial
    size: Tensor  # for the next step


def _advance(how: Integration, system: System, end: Tensor, sign: Tensor, last: _Carry) -> _Carry:
    (attempt, degree), is_good, trial = METHODS[how.method], last.trial.error <= 1, last.trial
    pairs = (last.t + last.h, trial.state, trial.slopes), (last.t, last.state, last.slopes)
    t, state, slopes = pb.tree.map(lambda new, old: pb.where(is_good, new, old), *pairs)
    h = sign * pb.minimum(pb.minimum(last.size, how.max_step), sign * (end - t)).detach()
    stretch = pb.astype(h / last.h, state[0].real.dtype)

    def guess(share: float) -> Tensor:
        change = _evaluate(trial.powers, 1 + share * stretch) - _evaluate(trial.powers, 1.0)
        return pb.where(is_good, change, 0)

    new = attempt(system, t, h, state, slopes, guess)
    most = pb.where(is_good | (last.count == 0), 10, 1)
    factor = pb.clip(0.9 * new.error ** (-1 / (degree + 1)), 0.2, most)
    size = abs(h) * pb.astype(pb.where(factor > 0, factor, 0.2), h.dtype)
    is_stuck = ~(new.error <= 1) & (size <= 10 * EPS * abs(t) + 1e-300)
    return _Carry(pb.where(is_stuck, how.max_steps, last.count + 1), t, state, slopes, h, new, size)


def _integrate(how: Integration, is_probed: bool, *tensors: Tensor) -> Any:
    """The solution at the `times`, success and the count of steps. Step sizes have no derivative.

    Each turn of its loop writes one time's row, and then tries a step if the next time needs one.
    """
    span, times, y0, atol, *closure = tensors
    degree, system = METHODS[how.method][1], _make_system(how, atol, closure)
    first, end = span[0], span[1].detach()
    sign = pb.where(end < first, -1.0, pb.ones_like(end))
    slopes = system.slope(first, state := [y0, _perturb(y0.detach(), 0)][: 1 + is_probed])

    def covers(c: _Carry, time: Tensor) -> Tensor:
        beyond = sign * (time - (c.t + c.h)) - 2 * EPS * (abs(c.t) + abs(c.h))
        return (c.trial.error <= 1) & (beyond <= 0)

    def turn(loop: Any) -> Any:
        at, c, ys = loop
        is_there = covers(c, time := times[at])
        share = pb.astype(pb.where(is_there & (c.h != 0), (time - c.t) / c.h, 0), y0.real.dtype)
        ys, at = ys.at[at].set(c.state[0] + _evaluate(c.trial.powers, share)), at + is_there
        is_enough = covers(c, times[pb.minimum(at, len(times) - 1)])
        return at, pb.cond(is_enough, lambda: c, lambda: _advance(how, system, end, sign, c)), ys

    size = how.first_step or _choose_first_step(
        system, first, end - first, state, slopes, degree + 1
    )
    size = pb.asarray(size, end.dtype).detach()
    nothing = Trial(state, slopes, pb.full((), 2, y0.real.dtype), [pb.zeros_like(y0)] * degree)
    start = _Carry(0, first, state, slopes, sign, nothing, pb.where(size > 0, size, 1e-6))
    at, (count, *_), ys = pb.while_loop(
        lambda loop: (loop[0] < len(times)) & (loop[1].count < how.max_steps),
        turn,
        (0, start, pb.zeros((len(times), y0.size), y0.dtype)),
    )
    success = at == len(times)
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
    """Solve `dy/dt = fun(t, y, *args)` from `y0`, with adaptive steps.

    It has derivatives with respect to `y0`, the times, `args` and whatever `fun` closes over.

    Args:
        t_span: The first and last times. It may run backwards.
        method: "RK45" is explicit. "Radau" is for stiff real systems.
        t_eval: The times at which to give `y`, sorted and within `t_span`. By default, its two
            ends.
        rtol, atol: Each step keeps its error below `atol + rtol * abs(y)`.
        first_step, max_step: The size of the first step, which is otherwise estimated, and of the
            longest.
        jac: Ignored: "Radau" forms the dense Jacobian by itself.

    Returns:
        An `OdeResult`.

    Raises:
        RuntimeError: If the steps become too small, or there are `max_steps` of them. With
            `check=False` it gives NaN instead.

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
            raise ValueError(
                f"{name}: the function gives the shape {found.shape}, but y has {shape}"
            )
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
        check_count(name, "max_steps", max_steps) or 1_000_000,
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
    return OdeResult(
        pb.astype(times, y.real.dtype), y.reshape((*shape, len(times))), success, count
    )
