"""Roots and minima against known ones and SciPy's, and their derivatives against mathematics."""

import numpy as np
import pytest
import scipy.optimize

import pullback as pb
from pullback.optimize import fixed_point, least_squares, minimize, root
from pullback.testing import assert_close

SQUARE_ROOTS = {
    "hybr": lambda a, x0, **kw: root(lambda x: x * x - a, x0, **kw).x,
    "krylov": lambda a, x0, **kw: root(lambda x, a: x * x - a, x0, (a,), "krylov", **kw).x,
    "del2": lambda a, x0, **kw: fixed_point(lambda x: (x + a / x) / 2, x0, **kw),
    "iteration": lambda a, x0, **kw: fixed_point(
        lambda x: (x + a / x) / 2, x0, method="iteration", **kw
    ),
    "least_squares": lambda a, x0, **kw: least_squares(lambda x: x * x - a, x0, **kw).x,
    "minimize": lambda a, x0, **kw: minimize(lambda x: x**3 / 3 - a * x, x0, tol=1e-10, **kw).x,
}


@pytest.mark.parametrize("name", SQUARE_ROOTS)
@pytest.mark.parametrize("start", [2.0, 3.0])
def test_every_order_is_implicit_even_from_the_solution(name, start, on_numpy):
    def f(a):
        return SQUARE_ROOTS[name](a, start)

    found = f(4.0), pb.grad(f)(4.0), pb.jacfwd(f)(4.0), pb.grad(pb.grad(f))(4.0)
    found += pb.jacfwd(pb.grad(pb.jacfwd(f)))(4.0), pb.grad(SQUARE_ROOTS[name], 1)(4.0, start)
    assert_close(found, (2.0, 1 / 4, 1 / 4, -1 / 32, 3 / 256, 0.0))


@pytest.mark.parametrize("name", ["hybr", "krylov", "del2", "iteration", "minimize"])
def test_failure_raises_or_stays_in_its_lane(name, on_numpy):
    options = {"options": {"maxiter": 30}} if name in ("hybr", "krylov", "minimize") else {}
    with pytest.raises(RuntimeError, match="did not converge"):
        SQUARE_ROOTS[name](-1.0, 0.7, **options).item()
    lanes = pb.value_and_grad(lambda a: SQUARE_ROOTS[name](a, 0.7, check=False, **options))
    found = pb.vmap(lanes)(np.array([4.0, -1.0]))
    np.testing.assert_allclose(found, [[2, np.nan], [0.25, np.nan]], 1e-7)


@pytest.mark.parametrize("name", ["hybr", "del2", "least_squares", "minimize"])
def test_compiled_in_float32_over_a_batch(name):
    a = np.linspace(0.5, 9, 12, dtype=np.float32)
    found = pb.jit(pb.vmap(pb.value_and_grad(lambda a: SQUARE_ROOTS[name](a, np.float32(1.5)))))(a)
    assert_close(found, (a**0.5, 0.5 / a**0.5), rtol=1e-5, atol=0)


def rosenbrock(x):
    return pb.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


HARD_SYSTEMS = [  # Moré, Garbow and Hillstrom's, with their starts
    (lambda x: pb.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]), [-1.2, 1]),
    (lambda x: pb.stack([1e4 * x[0] * x[1] - 1, pb.sum(pb.exp(-x)) - 1.0001]), [0.0, 1]),
    (
        lambda x: (3 - 2 * x) * x - pb.pad(x[:-1], (1, 0)) - 2 * pb.pad(x[1:], (0, 1)) + 1,
        [-1.0] * 9,
    ),
    (pb.atan, [10.0]),
    (lambda x: x * x, [1.0]),
    (lambda x: pb.log(x) + 20, [5.0]),
]


@pytest.mark.parametrize(("f", "start"), HARD_SYSTEMS)
def test_hard_systems(f, start, on_numpy):
    assert_close(root(f, start).fun, np.zeros(len(start)))
    assert least_squares(f, start).cost < 1e-14


@pytest.mark.parametrize("bounds", [None, [(None, 0.5), (0.1, None), (-1, 1), (0.3, 0.3)]])
def test_rosenbrock(bounds, on_numpy):
    start, options = np.array([0.1, 0.9, -0.2, 0.3]), {"gtol": 1e-9}
    ours = minimize(rosenbrock, start, method="L-BFGS-B", bounds=bounds, options=options)
    theirs = scipy.optimize.minimize(
        scipy.optimize.rosen,
        start,
        (),
        "L-BFGS-B",
        scipy.optimize.rosen_der,
        bounds=bounds,
        tol=1e-15,
    )
    assert_close(
        (ours.x, ours.fun, ours.jac), (theirs.x, theirs.fun, theirs.jac), rtol=1e-5, atol=1e-5
    )
    assert ours.success and ours.nit < 2 * theirs.nit


def test_a_bound_that_holds_a_variable_has_its_derivative(on_numpy):
    def f(centre, high):
        cost = lambda x: (x[0] - centre) ** 2 + (x[1] - 2 * x[0]) ** 2  # noqa: E731
        return minimize(cost, [0.0, 0.0], bounds=[(None, high), (None, None)]).x[1]

    assert_close(pb.grad(f, (0, 1))(3.0, 1.0), (0.0, 2.0))
    assert_close(pb.grad(f, (0, 1))(3.0, 4.0), (2.0, 0.0))


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy"])
@pytest.mark.parametrize("high", [np.inf, 1.8])
def test_a_fit_with_residuals_left(loss, high, on_numpy):
    t, tight = np.linspace(0, 3, 20), {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    y = 2 * np.exp(-0.7 * t) + 0.1 * np.sin(40 * t) + (t == 0)

    def fit(solver, xp, y):
        settings = {"bounds": (0, [high, np.inf]), "loss": loss, "f_scale": 0.2, **tight}
        return solver(lambda p: p[0] * xp.exp(-p[1] * t) - y, [1.0, 1.0], **settings)

    ours, theirs = fit(least_squares, pb, y), fit(scipy.optimize.least_squares, np, y)
    assert_close(
        (ours.x, ours.cost, ours.fun), (theirs.x, theirs.cost, theirs.fun), atol=1e-6, rtol=0
    )
    up, down = (fit(scipy.optimize.least_squares, np, y + h * t).x for h in (1e-3, -1e-3))
    slope = pb.jvp(lambda y: fit(least_squares, pb, y).x, (y,), (t,))[1]
    assert_close(slope, (up - down) / 2e-3, atol=1e-3, rtol=0)


def test_a_large_fixed_point_forms_no_matrix(on_numpy):
    b = np.random.default_rng(0).normal(size=(30, 40))

    def step(b, z):
        return pb.tanh(0.6 * pb.roll(z, 1, 1) + b)

    def unrolled(b):
        return pb.fori_loop(0, 80, lambda _, z: step(b, z), 0 * b)

    wanted = pb.grad(lambda b: pb.sum(unrolled(b) ** 2))(b)
    found = pb.grad(lambda b: pb.sum(fixed_point(lambda z: step(b, z), 0 * b, xtol=1e-12) ** 2))(b)
    assert_close(found, wanted)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: root(pb.sum, [1.0, 2.0]), ValueError, "as many numbers"),
        (lambda: minimize(pb.sin, [1.0, 2.0]), ValueError, "one number"),
        (lambda: minimize(pb.sin, 1.0, method="Powell"), ValueError, "method"),
        (lambda: minimize(pb.sin, 1.0, options={"xtol": 1}), ValueError, "no option 'xtol'"),
        (lambda: minimize(pb.sin, 1.0, bounds=[(1, 0)]).x.item(), ValueError, "lower bound"),
        (lambda: root(pb.sin, 1j), TypeError, "real numbers"),
        (lambda: root(lambda x: x * np.nan, 1.0).x.item(), RuntimeError, "did not converge"),
        (lambda: minimize(lambda x: x * np.nan, 1.0).x.item(), RuntimeError, "did not converge"),
        (
            lambda: least_squares(lambda x: x * np.nan, 1.0).x.item(),
            RuntimeError,
            "did not converge",
        ),
        (
            lambda: minimize(lambda x: -x, 1.0, options={"maxiter": 20}).x.item(),
            RuntimeError,
            "did not",
        ),
        (lambda: pb.grad(SQUARE_ROOTS["hybr"])(0.0, 0.0).item(), np.linalg.LinAlgError, "singular"),
    ],
)
def test_bad_input(call, error, message, on_numpy):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", [pb.custom_jvp, pb.custom_vjp])
def test_a_rule_leaves_its_closure_to_the_body(kind, tier):
    def outer(a, x):
        f = kind(lambda x: pb.sin(a * x))
        if kind is pb.custom_jvp:
            f.defjvp(lambda xs, ts: (f(*xs), a * pb.cos(a * xs[0]) * ts[0]))
        else:
            f.defvjp(lambda x: (f(x), x), lambda x, g: (a * pb.cos(a * x) * g,))
        return f(x) ** 2

    def derivatives(f):
        mixed = pb.grad(lambda a, x: pb.sum(pb.vmap(pb.grad(f, 1), (None, 0))(a, x)))
        return pb.hessian(f, (0, 1))(0.7, 0.4), pb.jacfwd(f)(0.7, 0.4), mixed(0.7, np.ones(2))

    assert_close(derivatives(outer), derivatives(lambda a, x: pb.sin(a * x) ** 2))


def test_no_limit_on_the_steps_means_the_default(on_numpy):
    x = pb.optimize.fixed_point(lambda x: x / 2 + 1, 0.0, maxiter=None)
    y = pb.integrate.solve_ivp(lambda t, y: -y, (0, 1), [1.0], max_steps=None).y[0, -1]
    np.testing.assert_allclose([x.item(), y.item()], [2, np.exp(-1)], rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_least_squares_takes_residuals_of_any_scale(scale, on_numpy):
    fit = pb.optimize.least_squares(lambda x: (x * x - 2) * scale, np.ones(2, np.float32))
    np.testing.assert_allclose(fit.x, 2**0.5, rtol=1e-5)
