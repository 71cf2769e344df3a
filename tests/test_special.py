"""`pb.special` on the NumPy tier, against mpmath and SciPy. tests/peers has them compiled."""

import math

import numpy as np
import pytest
import scipy.special as sp
from special_cases import CASES, check_edges, check_values

import pullback as pb
from pullback import special


@pytest.fixture(autouse=True)
def numpy_tier():
    with pb.config(compile="never"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_values_over_wide_ranges(name):
    check_values(name, 16, "never")


@pytest.mark.parametrize("name", CASES)
def test_infinities_nan_and_arguments_outside_the_domain(name):
    check_edges(name)


def test_loops_branches_and_tables_compile():
    a, x = np.array([[0.1, 3, 3, 1e3, 1e3], [0.5, 1, 9, 1010, 1200]])
    with pb.config(compile="always"):
        np.testing.assert_allclose(special.gammaincc(a, x), sp.gammaincc(a, x), 1e-12)


def last_derivatives(f, *point):
    slope = pb.grad(lambda x: f(*point[:-1], x))
    return [g(np.float64(point[-1])).item() for g in (slope, pb.grad(slope))]


@pytest.mark.parametrize(
    ("name", "point", "want"),
    [
        ("i0", [0], [0, 0.5]),
        ("i1", [0], [0.5, 0]),
        ("j0", [0], [0, -0.5]),
        ("j1", [0], [0.5, 0]),
        ("i0e", [1e12], np.array([-0.5e-18, 0.75e-30]) / math.sqrt(2 * math.pi)),
        ("erfcx", [1e100], np.array([-1e-200, 2e-300]) / math.sqrt(math.pi)),
        ("log_ndtr", [0], [math.sqrt(2 / math.pi), -2 / math.pi]),
        ("log_ndtr", [-1e200], [1e200, -1]),
        ("log_expit", [0], [0.5, -0.25]),
        ("logit", [0.5], [4, 0]),
        ("logit", [2], [np.nan, np.nan]),
        ("xlogy", [0, 2], [0, 0]),
        ("betaln", [1, 1e20], [-1e-20, 1e-40]),
        ("gammainc", [1, 0], [1, -1]),
        ("gammainc", [2, 0], [0, 1]),
        ("gammaincc", [1, 1e-200], [-1, 1]),
        ("betainc", [1, 3, 0], [3, -6]),
        ("betainc", [3, 2, 1], [0, -12]),
        ("betainc", [1000, 1000, 0], [0, 0]),
    ],
)
def test_derivatives_at_awkward_points(name, point, want):
    np.testing.assert_allclose(last_derivatives(getattr(special, name), *point), want, 1e-11)


def test_a_derivative_that_would_be_wrong_is_not_finite():
    assert not np.isfinite(last_derivatives(special.beta, -0.5, -0.5)).any()
    assert np.isnan(last_derivatives(special.i0e, 0)[1])
    assert np.isnan(last_derivatives(lambda a: special.gammainc(a, 1e20), 1e20)).all()
    assert np.isnan(last_derivatives(lambda b: special.betainc(1e-20, b, 0.5), 2)).all()


def test_a_small_tail_beside_a_tiny_parameter_keeps_its_digits():
    tiny = np.float64(1e-20)
    np.testing.assert_allclose(special.gammaincc(tiny, 0.5), tiny * sp.exp1(0.5), 1e-14)
    np.testing.assert_allclose(special.betainc(1, tiny, 0.9), tiny * math.log(10), 1e-14)


@pytest.mark.skipif(not hasattr(sp, "sph_harm_y"), reason="the reference is new in SciPy 1.15")
def test_harmonics_of_many_degrees_at_once():
    n, m, theta = np.arange(-1, 80, 9)[:, None, None], np.arange(-4, 5)[:, None], np.arange(-1.0, 5)
    want = sp.sph_harm_y(n, m, theta, 0.7)
    for degrees in (n, pb.asarray(n)):
        np.testing.assert_allclose(special.sph_harm_y(degrees, m, theta, 0.7), want, 0, 1e-12)


def test_a_harmonic_has_its_slope_at_the_poles():
    slope = pb.grad(lambda theta: special.sph_harm_y(1, 1, theta, 0.0).real)
    size = math.sqrt(3 / (8 * math.pi))
    np.testing.assert_allclose([slope(0.0).item(), slope(math.pi).item()], [-size, size], 1e-6)


def test_polygamma_of_several_orders():
    n, x = np.array([[0], [3], [1]]), np.array([0.5, 2.5])
    np.testing.assert_allclose(special.polygamma(n, x), sp.polygamma(n, x), 1e-14)


def test_types():
    assert special.gammainc(2, pb.ones(3, pb.float16)).dtype == pb.float16
    assert special.j0(pb.arange(3)).dtype == pb.float32
    assert special.sph_harm_y(1, 0, 0.5, 0.5).dtype == pb.complex64


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: special.gamma(1j), TypeError, "gamma: not defined for complex"),
        (lambda: special.betainc(pb.ones(2), 1, pb.ones(3)), ValueError, "betainc"),
        (lambda: special.polygamma(-1, 1.0), ValueError, "n must be 0 or more"),
        (lambda: special.polygamma(0.5, 1.0), TypeError, "n must be an integer"),
        (lambda: special.multigammaln(1.0, 3).item(), ValueError, "a must be above"),
        (lambda: special.sph_harm_y(1.5, 0, 1.0, 1.0), TypeError, "sph_harm_y"),
        (lambda: special.sph_harm_y(1001, 0, 1.0, 1.0), ValueError, "at most 1000"),
        (lambda: special.sph_harm_y(pb.asarray(1001), 0, 1, 1).item(), ValueError, "at most 1000"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
