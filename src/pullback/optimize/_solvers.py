"""SciPy's interface to the iterations, and the equations that give solutions their derivatives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback._array.arguments import check_choice, require
from pullback._ir.program import Program
from pullback._ir.sizes import size_hint
from pullback._primitives.higher_order import types_of
from pullback._solvers.implicit import DenseInverse, Inverse, attach, find_jacobian, settle
from pullback._solvers.krylov import Krylov, iterate_gmres
from pullback._solvers.pure import bind, convert, run, to_program
from pullback._solvers.settings import check_count, check_tolerance, floating
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, peek
from pullback.optimize import _minima, _roots

MAX_DENSE = 512  # unknowns. With more, a solver that forms no Jacobian takes GMRES for derivatives
LOSSES: dict[str, Callable[[Tensor], Tensor]] = {  # each squared residual's factor, from its square
    "soft_l1": lambda z: 2 / (pb.sqrt(1 + z) + 1),
    "huber": lambda z: pb.where(z <= 1, 1, (2 * pb.sqrt(z) - 1) / z),
    "cauchy": lambda z: pb.where(z < 1e-4, 1 - z / 2 + z * z / 3 - z**3 / 4, pb.log1p(z) / z),
}


class OptimizeResult(NamedTuple):
    """What `root`, `least_squares` and `minimize` return: a named tuple of tensors.

    Attributes:
        x: The solution, in the shape of `x0`.
        fun: The function's value there.
        success: It is only false with `check=False`, and `x` is then NaN.
        nit: The number of iterations.
        jac: The gradient from `minimize`, or the Jacobian from `least_squares`.
        cost: From `least_squares`, half the sum of the squared residuals, or of their `loss`.
    """

    x: Tensor
    fun: Tensor
    success: Tensor
    nit: Tensor
    jac: Tensor | None = None
    cost: Tensor | None = None


class _Problem:
    """A user's function as a program of a vector."""

    def __init__(self, name: str, f: Callable[..., Any], x0: Any, args: Any, check: bool) -> None:
        self.name, self.check, x0 = name, bool(check), floating(name, x0)
        self.shape, args = x0.shape, args if isinstance(args, tuple) else (args,)

        def flat(x: Tensor) -> Tensor:
            y = floating(name, f(x.reshape(self.shape), *args))
            self.result_shape = y.shape
            return pb.ravel(pb.astype(y, pb.result_type(x, y)))

        self.program, self.closure = convert(name, flat, start := pb.ravel(x0))
        if (dtype := self.program.results[0][1]).kind == "c":
            raise TypeError(f"{name}: takes real numbers; solve for the real and imaginary parts")
        if dtype is not start.dtype:
            self.program, self.closure = convert(name, flat, start := pb.astype(start, dtype))
        self.start, self.eps = start.detach(), float(pb.finfo(dtype).eps)

    def tolerance(self, what: str, given: Any, default: float) -> float:
        """No iteration could reach one below a few roundings."""
        return max(
            check_tolerance(self.name, what, default if given is None else given), 8 * self.eps
        )

    def need_results(self, count: Any, wanted: str) -> None:
        if self.program.results[0][0] != (count,):
            shapes = f"maps the shape {self.shape} to {self.result_shape}"
            raise ValueError(f"{self.name}: the function {shapes}, but must give {wanted}")

    def derive(self, f: Callable[..., Any], *settings: Any, more: Sequence[Tensor] = ()) -> Program:
        """The program of `f(*settings, program, x, *more, *closure)`."""
        types = types_of(map(read, (self.start, *more, *self.closure)))
        return to_program(f, (*settings, self.program), types)

    def choose_inverse(self, is_dense: bool) -> Inverse:
        if is_dense or size_hint(peek(self.start).size) <= MAX_DENSE:
            return DenseInverse(self.name, self.check)
        name = f"{self.name}: the derivative's linear system"
        return Krylov(name, iterate_gmres, self.eps**0.66, restart=100, check=self.check)

    def finish(
        self, found: Any, equation: Program, inverse: Inverse, *more: Tensor
    ) -> tuple[Tensor, OptimizeResult]:
        """The solution, as a vector with its derivatives, and the result so far."""
        x, success, count = found
        problem = (
            f"{self.name}: did not converge. Try another start, more iterations or a wider "
            "tolerance, or pass check=False to get NaN"
        )
        x = settle(success, x, self.check, problem)
        x = attach(self.name, equation, inverse, x, [*more, *self.closure])
        value = bind(self.program, self.closure)(x).reshape(self.result_shape)
        return x, OptimizeResult(x.reshape(self.shape), value, success, count)

    def read_bounds(self, low: Any, high: Any) -> list[Tensor]:
        ends = [pb.asarray(end, self.start.dtype) for end in (low, high)]
        if any(end.size not in (1, self.start.size) for end in ends):
            raise ValueError(f"{self.name}: the bounds do not fit x0, of shape {self.shape}")
        low, high = (pb.broadcast_to(pb.ravel(end), self.start.shape) for end in ends)
        return [
            require(low <= high, low, f"{self.name}: a lower bound is above its upper one"),
            high,
        ]


def _read_options(name: str, given: Mapping[str, Any] | None, *known: str) -> list[Any]:
    if unknown := sorted((given or {}).keys() - {*known, "disp"}):
        raise ValueError(f"{name}: there is no option {unknown[0]!r}; there are {', '.join(known)}")
    return [(given or {}).get(key) for key in known]


def _without_jacobian(f: Callable[..., Any], jac: Any) -> Callable[..., Any]:
    return (lambda *arguments: f(*arguments)[0]) if jac is True else f


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str = "hybr",
    jac: Any = None,
    tol: float | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    check: bool = True,
) -> OptimizeResult:
    """Find an `x` at which `fun(x, *args)` is zero.

    Args:
        fun: Returns as many numbers as `x` has.
        x0: The start, which also gives the shape of `x`.
        method: "hybr" and "lm" take Newton's steps in a trust region, with the dense Jacobian.
            "krylov" never forms that.
        jac: Derivatives are found automatically, so this only says, if it is True, that `fun` also
            returns one.
        tol: It ends when a step is below `tol` times `x`. By default, the square root of the type's
            precision.
        options: "maxiter" or "maxfev" limits the steps (500), and "xtol" replaces `tol`.

    Returns:
        An `OptimizeResult`.

    Raises:
        RuntimeError: If it does not converge. With `check=False` it gives NaN instead.

    >>> square_root = lambda a: pb.optimize.root(lambda x: x * x - a, 1.0).x
    >>> pb.grad(square_root)(1.0).item()
    0.5
    """
    check_choice("root", "method", method := method.lower(), "hybr", "lm", "krylov")
    maxiter, maxfev, xtol = _read_options("root", options, "maxiter", "maxfev", "xtol")
    p = _Problem("root", _without_jacobian(fun, jac), x0, args, check)
    p.need_results(peek(p.start).size, "as many numbers; for more, use least_squares")
    tol = p.tolerance("tol", tol if xtol is None else xtol, p.eps**0.5)
    limit = check_count("root", "maxiter", maxiter or maxfev or None) or 500
    iterate = _roots.iterate_newton_krylov if method == "krylov" else _roots.iterate_dogleg
    found = run(iterate, (p.program, tol, limit), p.start, *p.closure)
    return p.finish(found, p.program, p.choose_inverse(method != "krylov"))[1]


def _find_change(program: Program, x: Tensor, *closure: Tensor) -> Tensor:
    return bind(program, closure)(x) - x


def fixed_point(
    func: Callable[..., Any],
    x0: Any,
    args: Any = (),
    xtol: float = 1e-8,
    maxiter: int = 500,
    method: str = "del2",
    *,
    check: bool = True,
) -> Tensor:
    """Find the `x` with `func(x, *args) == x`, from `x0`.

    Args:
        xtol: It ends when a step is below `xtol` times `x`.
        method: "iteration" applies `func` again and again, and "del2" speeds that up, by Anderson's
            method.

    Returns:
        That tensor alone, as in SciPy.

    Raises:
        RuntimeError: If `maxiter` steps do not get there. With `check=False` it gives NaN instead.

    >>> round(pb.optimize.fixed_point(pb.cos, 1.0).item(), 4)
    0.7391
    """
    check_choice("fixed_point", "method", method, "del2", "iteration")
    p = _Problem("fixed_point", func, x0, args, check)
    p.need_results(peek(p.start).size, "the same shape")
    change, limit = p.derive(_find_change), check_count("fixed_point", "maxiter", maxiter) or 500
    settings = change, p.tolerance("xtol", xtol, 0), limit, method == "del2"
    found = run(_roots.iterate_fixed_point, settings, p.start, *p.closure)
    return p.finish(found, change, p.choose_inverse(False))[1].x


def _find_stationary(
    program: Program, x: Tensor, low: Tensor, high: Tensor, *rest: Tensor
) -> Tensor:
    """Zero at a minimum: the gradient, or for a variable that a bound holds, its distance."""
    gradient = pb.grad(bind(program, rest))(x)
    is_free = _minima.find_free(x, gradient, low, high)
    return pb.where(is_free, gradient, x - pb.where(x <= low, low, high))


def _soften(loss: str, scale: float, program: Program, x: Tensor, *closure: Tensor) -> Tensor:
    """Residuals whose squares are the robust loss."""
    r = bind(program, closure)(x)
    return r * pb.sqrt(LOSSES[loss]((r / scale) ** 2)) if loss in LOSSES else r


def _halve_squares(program: Program, x: Tensor, *closure: Tensor) -> Tensor:
    return pb.sum(bind(program, closure)(x) ** 2) / 2


def _as_scalar(program: Program, x: Tensor, *closure: Tensor) -> Tensor:
    return bind(program, closure)(x).reshape(())


def _finish_minimum(
    p: _Problem, found: Any, cost: Program, is_dense: bool, *bounds: Tensor
) -> tuple[Tensor, OptimizeResult]:
    types = types_of(map(read, (p.start, *bounds, *p.closure)))
    equation = to_program(_find_stationary, (cost,), types)
    return p.finish(found, equation, p.choose_inverse(is_dense), *bounds)


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    jac: Any = None,
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    ftol: float | None = 1e-8,
    xtol: float | None = 1e-8,
    gtol: float | None = 1e-8,
    *,
    loss: str = "linear",
    f_scale: float = 1.0,
    max_nfev: int | None = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    check: bool = True,
) -> OptimizeResult:
    """Find the `x` that minimises the sum of `fun(x, *args, **kwargs) ** 2`, from `x0`.

    Args:
        jac: Ignored: the dense Jacobian is found automatically.
        bounds: A pair `(low, high)`, each a number or one for each variable.
        method: "trf", "dogbox" and "lm" all mean Levenberg-Marquardt.
        ftol, xtol, gtol: It ends when the relative change of the cost is below `ftol`, or that of
            `x` below `xtol`, or the residual's cosine with each column is below `gtol`.
        loss, f_scale: "linear", or a robust loss for the residuals above `f_scale`: "soft_l1",
            "huber" or "cauchy".
        max_nfev: The most steps. By default, 1,000.

    Returns:
        An `OptimizeResult`, with `jac` and `cost`.

    Raises:
        RuntimeError: If it does not converge. With `check=False` it gives NaN instead.

    >>> t = pb.arange(5.0)
    >>> fit = pb.optimize.least_squares(lambda k: pb.exp(-k * t) - pb.exp(-0.5 * t), 2.0)
    >>> pb.testing.assert_close(fit.x, 0.5)
    """
    name = "least_squares"
    check_choice(name, "method", method, "trf", "dogbox", "lm")
    check_choice(name, "loss", loss, "linear", *LOSSES)
    if not check_tolerance(name, "f_scale", f_scale):
        raise ValueError(f"{name}: f_scale must be above 0")
    p = _Problem(name, lambda *given: fun(*given, **(kwargs or {})), x0, args, check)
    ends = p.read_bounds(*((bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds))
    given = {"gtol": gtol, "ftol": ftol, "xtol": xtol}
    # The cost is flat at a minimum, so its changes show only half the digits of `x`.
    gtol, _, xtol = (p.tolerance(what, value, 0) for what, value in given.items())
    limit = check_count(name, "max_nfev", max_nfev) or 1000
    tolerances = _minima.Tolerances(gtol, float(ftol or 0), xtol, limit)
    residuals = p.derive(_soften, loss, float(f_scale))
    start = pb.clip(p.start, *ends)
    found = run(_minima.iterate_marquardt, (residuals, tolerances), start, *ends, *p.closure)
    cost = to_program(_halve_squares, (residuals,), residuals.inputs)
    x, result = _finish_minimum(p, found, cost, True, *ends)
    jacobian = find_jacobian(bind(p.program, p.closure), x)
    return result._replace(jac=jacobian, cost=bind(cost, p.closure)(x))


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    jac: Any = None,
    *,
    bounds: Any = None,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
    check: bool = True,
) -> OptimizeResult:
    """A local minimum of the smooth scalar `fun(x, *args)`, from `x0`, by L-BFGS.

    It ends when a tolerance is met, or when rounding allows no more.

    Args:
        method: "BFGS", the default, or "L-BFGS-B". They differ only in the default of "maxcor".
        jac: As in `root`.
        bounds: A pair `(low, high)` for each variable, in which None is no bound.
        tol: It ends when no slope is above this. By default, 1e-5.
        options: "gtol" replaces `tol`. "ftol" is the relative decrease below which it ends (0),
            "maxiter" limits the steps (15,000), and "maxcor" is how many it remembers (20, or 10
            for "L-BFGS-B").

    Returns:
        An `OptimizeResult`, with the gradient as `jac`.

    Raises:
        RuntimeError: If it does not converge. With `check=False` it gives NaN instead.

    >>> bounds = [(0, 1), (0, None)]
    >>> found = pb.optimize.minimize(lambda x: pb.sum((x - 3) ** 2), [0.0, 0.0], bounds=bounds)
    >>> pb.testing.assert_close(found.x, [1.0, 3.0])
    """
    name, method = "minimize", (method or "BFGS").upper()
    check_choice(name, "method", method, "BFGS", "L-BFGS-B")
    maxiter, gtol, ftol, maxcor = _read_options(name, options, "maxiter", "gtol", "ftol", "maxcor")
    p = _Problem(name, _without_jacobian(fun, jac), x0, args, check)
    p.need_results(1, "one number")
    if bounds is None or hasattr(bounds, "lb"):
        ends = p.read_bounds(getattr(bounds, "lb", -np.inf), getattr(bounds, "ub", np.inf))
    else:
        lows, highs = zip(*bounds, strict=True)
        lows = tuple(-np.inf if end is None else end for end in lows)
        ends = p.read_bounds(lows, [np.inf if end is None else end for end in highs])
    tolerances = _minima.Tolerances(
        check_tolerance(name, "gtol", next(x for x in (gtol, tol, 1e-5) if x is not None)),
        check_tolerance(name, "ftol", ftol or 0),
        0,
        check_count(name, "maxiter", maxiter) or 15_000,
        check_count(name, "maxcor", maxcor) or (20 if method == "BFGS" else 10),
    )
    cost, start = p.derive(_as_scalar), pb.clip(p.start, *ends)
    found = run(_minima.iterate_lbfgs, (cost, tolerances), start, *ends, *p.closure)
    x, result = _finish_minimum(p, found, cost, False, *ends)
    value, gradient = pb.value_and_grad(bind(cost, p.closure))(x)
    return result._replace(fun=value, jac=gradient.reshape(p.shape))
