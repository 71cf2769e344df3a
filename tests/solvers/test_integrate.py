"""`solve_ivp` against exact solutions and SciPy's."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import pullback as pb
from pullback.integrate import solve_ivp
from pullback.testing import assert_close

methods = pytest.mark.parametrize("method", ["RK45", "Radau"])
TIGHT = {"rtol": 1e-7, "atol": 1e-9}


@methods
@pytest.mark.parametrize("span", [(0.0, 3.0), (3.0, -1.0), (1.0, 1.0)])
def test_values_between_the_steps(method, span, on_numpy):
    times = np.linspace(*span, 9)
    found = solve_ivp(
        lambda t, y, k: k * pb.cos(t) * y, span, [1.0, 2.0], method, times, args=(2,), **TIGHT
    )
    wanted = np.outer([1, 2], np.exp(2 * (np.sin(times) - np.sin(span[0]))))
    assert_close((found.t, found.y), (times, wanted), rtol=2e-6, atol=0)
    assert found.success and found.nsteps < 200


@methods
@pytest.mark.parametrize("start", [1.0, 0.0], ids=["moving", "at rest"])
@pytest.mark.slow
def test_derivatives_with_respect_to_everything(method, start, on_numpy):
    """At rest, the solution itself gives no reason to take short steps."""

    def solved(p):
        k, y0, force, first, time = p
        span, times = pb.stack([first, 0 * first + 6]), time[None]
        found = solve_ivp(lambda t, y: force - k * y, span, y0, method, times, rtol=1e-6, atol=1e-8)
        return found.y[0]

    def exact(p):
        k, y0, force, first, time = p
        return force / k + (y0 - force / k) * pb.exp(-k * (time - first))

    p = np.array([0.8, start, 0.0, 0.5, 3.0])
    for derivative in (pb.grad, pb.jacfwd, pb.hessian):
        assert_close(derivative(solved)(p), derivative(exact)(p), rtol=1e-3, atol=2e-4)


def robertson(t, y, k, xp=pb):
    rates = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
    return xp.stack([rates[2] - rates[0], rates[0] - rates[1] - rates[2], rates[1]])


@pytest.mark.slow
def test_a_stiff_ensemble_with_its_gradient_compiled():
    times, rates = np.logspace(-3, 4, 8), np.outer(np.linspace(0.5, 2, 9), [0.04, 3e7, 1e4])
    settings = {"method": "Radau", "t_eval": times, "rtol": 1e-6, "atol": 1e-10}

    def loss(k):
        found = solve_ivp(robertson, (0, 1e4), [1.0, 0, 0], args=(k,), **settings)
        return pb.sum(found.y[0]), (found.y, found.nsteps)

    def reference(k):
        precise = settings | {"rtol": 1e-9, "atol": 1e-13, "method": "LSODA"}
        return scipy.integrate.solve_ivp(robertson, (0, 1e4), [1, 0, 0], args=(k, np), **precise).y

    slopes, (ys, counts) = pb.jit(pb.vmap(pb.grad(loss, has_aux=True)))(rates)
    assert_close(ys[3], reference(rates[3]), rtol=1e-4, atol=1e-9)
    up, down = (reference(rates[3] * [1 + h, 1, 1 - h])[0].sum() for h in (1e-3, -1e-3))
    assert_close(slopes[3] @ (rates[3] * [1, 0, -1]), (up - down) / 2e-3, rtol=1e-4, atol=0)
    assert counts.max() < 300


def test_a_complex_matrix_in_float32_compiled():
    energy = np.array([[1, 0.5j], [-0.5j, -1]], np.complex64)
    found = solve_ivp(lambda t, u: -1j * energy @ u, (0, 2), np.eye(2, dtype="f"), rtol=1e-6)
    assert_close(found.y[..., -1], scipy.linalg.expm(-2j * energy), rtol=0, atol=1e-5)


@methods
@pytest.mark.slow
def test_a_solution_that_blows_up(method, on_numpy):
    def last(y0, check):
        return solve_ivp(lambda t, y: y * y, (0, 2), y0, method, check=check, max_steps=150).y[-1]

    with pytest.raises(RuntimeError, match="did not reach the end"):
        last(1.0, True).item()
    found = pb.vmap(pb.value_and_grad(lambda y0: last(y0, False)))(np.array([0.25, 1.0]))
    np.testing.assert_allclose(found, [[0.5, np.nan], [4, np.nan]], 1e-2)


def test_a_refused_step_that_left_the_domain_spoils_no_derivative(on_numpy):
    def last(k):
        found = solve_ivp(lambda t, y: -k * pb.sqrt(y), (0, 1.9), 1.0, first_step=1.9, **TIGHT)
        return found.y[-1]

    assert_close(pb.grad(last)(1.0), -1.9 * 0.05, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"t_eval": [0.5, 0.2]}, "sorted"),
        ({"t_eval": [2.0]}, "within"),
        ({"t_span": (0, np.inf)}, "finite"),
        ({"t_span": (0, 1, 2)}, "two times"),
        ({"method": "BDF"}, "method"),
        ({"atol": -1}, "atol"),
        ({"fun": lambda t, y: y[:1]}, "gives the shape"),
    ],
)
def test_bad_input(settings, message, on_numpy):
    with pytest.raises(ValueError, match=message):
        pb.realize(
            solve_ivp(**{"fun": lambda t, y: y, "t_span": (0, 1), "y0": [1.0, 2]} | settings).y
        )
