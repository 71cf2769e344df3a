"""Derivatives of the factorisations, solvers, determinants, powers and norms."""

import itertools

import numpy as np
import pytest
from numerics import close
from spectra import adjoint, draw, with_values

import pullback as pb
from pullback import linalg
from pullback.testing import assert_close, check_grads

doubles = pytest.mark.parametrize("dtype", ["float64", "complex128"])
FACTORS = {
    "qr": linalg.qr,
    "qr_complete": lambda a: linalg.qr(a, mode="complete"),
    "qr_r": lambda a: linalg.qr(a, mode="r"),
    "lu": lambda a: linalg.lu(a)[1:],
}
SQUARE = {
    "cholesky": linalg.cholesky,
    "cholesky_upper": lambda a: linalg.cholesky(a, upper=True),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "expm": linalg.expm,
    "matrix_power": lambda a: linalg.matrix_power(a, -2),
    "solve": lambda a: linalg.solve(a, a[..., :2] ** 2),
    "cho_solve": lambda a: linalg.cho_solve((a, False), a**2),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a**2, "T", lower=True),
    "unit_triangular": lambda a: linalg.solve_triangular(a, a**2, "C", unit_diagonal=True),
}
ALL = FACTORS | SQUARE


def dominant(shape, dtype):
    return (draw(shape, dtype) / 4 + 1.5 * np.eye(*shape[-2:])).astype(dtype)


def energy(f):
    return lambda a: sum(pb.sum(pb.abs(y + 0.3) ** 2) for y in pb.tree.leaves(f(a)))


@pytest.fixture(autouse=True)
def _on_numpy():
    with pb.config(compile="never"):
        yield


@doubles
@pytest.mark.parametrize("shape", [(2, 3, 3), (5, 3), (2, 4)], ids=["square", "tall", "wide"])
@pytest.mark.parametrize("name", FACTORS)
def test_factorisations_at_second_order(name, shape, dtype):
    check_grads(FACTORS[name], (draw(shape, dtype),), order=2)


@doubles
@pytest.mark.parametrize("name", SQUARE)
def test_square_functions_at_second_order(name, dtype):
    check_grads(SQUARE[name], (dominant((2, 3, 3), dtype),), order=2)


@doubles
def test_a_system_that_broadcasts(dtype):
    check_grads(linalg.solve, (dominant((2, 1, 3, 3), dtype), draw((2, 3, 1), dtype)), order=2)


@doubles
@pytest.mark.parametrize("order", ["fro", "nuc", 2, -2, 1, np.inf])
def test_matrix_norms(order, dtype):
    check_grads(lambda a: linalg.matrix_norm(a, ord=order), (draw((3, 2), dtype),), order=2)


@doubles
def test_expm_with_many_squarings_and_at_zero(dtype):
    a = draw((3, 3), dtype)
    check_grads(linalg.expm, (np.stack([10 * (a - adjoint(a)), 0 * a]),))


def leibniz(a):
    """The determinant as a polynomial, whose derivatives need no special care."""
    n = a.shape[-1]
    orders = np.array(list(itertools.permutations(range(n))))
    signs = np.linalg.det(np.eye(n)[orders])
    return pb.sum(pb.prod(a[..., np.arange(n), orders], axis=-1) * signs, axis=-1)


def derivatives(f, a, count):
    """The gradient, and its derivatives along a fixed direction."""
    found, g = [], pb.grad(lambda a: pb.sum(pb.real(f(a))))
    for seed in range(count):
        found.append(g(a))
        g = lambda a, g=g, t=draw(a.shape, a.dtype, seed): pb.jvp(g, (a,), (t,))[1]  # noqa: E731,B008
    return found


def singular(dtype):
    spectra = [[3, 2, 1, 0], [3, 2, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0], [2, 1, 1e-9, 1e-12]]
    exact = [np.zeros((4, 4)), np.eye(4, k=1), np.ones((4, 4)), np.diag([1, 1e-200, 1e-200, 1])]
    return np.array([*(with_values(s, (4, 4), dtype) for s in spectra), *exact, np.eye(4)], dtype)


@doubles
def test_det_of_singular_matrices(dtype):
    stack = singular(dtype)
    for a in [stack, *stack]:
        assert_close(derivatives(linalg.det, a, 2), derivatives(leibniz, a, 2), atol=1e-12, rtol=0)
    check_grads(linalg.det, (stack,), order=2)


def test_det_of_singular_matrices_in_machine_code():
    a = singular("float64")
    with pb.config(compile="auto"):
        got = pb.realize(pb.jit(pb.vmap(lambda a: derivatives(linalg.det, a, 2)[0]))(a))
    assert_close(got, derivatives(leibniz, a, 1)[0], atol=1e-12, rtol=0)


def test_det_at_third_order():
    for a in np.eye(3, dtype=complex), with_values([2, 1, 0], (3, 3)):
        assert_close(derivatives(linalg.det, a, 3)[2], derivatives(leibniz, a, 3)[2])
    for a in np.diag([1.0, 0, 0]), with_values([1, 1, 0, 0], (4, 4), "complex128"):
        want = derivatives(leibniz, a, 3)[2]
        assert_close(derivatives(linalg.det, a, 3)[2], want, atol=1e-6, rtol=1e-6)


def test_det_of_a_badly_scaled_matrix():
    a = draw((3, 3)) * [[1e30], [1], [1e-30]]
    close(pb.grad(linalg.det)(a), np.asarray(pb.grad(leibniz)(a)), atol=0)


def test_det_of_a_nan_has_a_nan_gradient():
    got = np.asarray(pb.grad(lambda a: linalg.det(a).sum())(np.eye(2) * [[[1]], [[np.nan]]]))
    close(got[0], np.eye(2))
    assert np.isnan(got[1]).all()


@pytest.mark.parametrize("name", FACTORS)
def test_dependent_columns_have_no_derivative(name):
    f = FACTORS[name]
    for a in np.ones((3, 2)), np.zeros((3, 3)), np.array([[1.0, 2, 1], [2, 4, 0], [3, 6, 5]]):
        pb.realize(f(a))
        for derivative in pb.grad(energy(f)), lambda a: pb.jvp(f, (a,), (draw(a.shape),))[1]:
            assert any(np.isnan(x).any() for x in pb.tree.leaves(derivative(a)))


@pytest.mark.parametrize("name", ["qr", "lu"])
def test_a_last_column_may_be_dependent(name):
    check_grads(FACTORS[name], (with_values([2, 1, 0], (3, 3)),), order=2)


@pytest.mark.parametrize("name", ALL)
def test_single_precision_vmap_and_the_tape(name):
    loss, a = energy(ALL[name]), dominant((2, 3, 3), "complex64")
    want = np.asarray(pb.grad(loss)(a.astype(complex))).astype(a.dtype)
    taped = pb.asarray(a).requires_grad_()
    loss(taped).backward()
    for got in pb.vmap(pb.grad(loss))(a), taped.grad:
        assert_close(got, want, rtol=1e-4, atol=1e-4 * abs(want).max())


@pytest.mark.parametrize("name", ALL)
def test_empty_and_single_elements(name):
    shapes = [(0, 3, 3), (0, 0), *([(3, 0), (0, 3)] if name in FACTORS else [])]
    for shape in shapes:
        assert pb.realize(pb.grad(energy(ALL[name]))(np.ones(shape))).shape == shape
    check_grads(ALL[name], (np.array([[1.5]]),))


@pytest.mark.parametrize("name", ALL)
def test_named_sizes(name):
    gradient = pb.grad(energy(ALL[name] if name != "solve" else lambda a: linalg.solve(a, a**2)))
    general = pb.compile(gradient, pb.Spec(("s", "n", "n"), pb.float64))
    for s, n in (2, 3), (1, 4):
        a = dominant((s, n, n), "float64")
        assert_close(general(a), gradient(a))


@pytest.mark.parametrize("name", ["qr", "cholesky", "slogdet", "expm"])
def test_compiled_gradients(name):
    gradient, a = pb.grad(energy(ALL[name])), dominant((4, 4), "float64")
    with pb.config(compile="auto"):
        got = pb.realize(pb.jit(gradient)(a))
    assert_close(got, gradient(a))


def test_det_of_a_singular_matrix_makes_no_nan_on_the_way():
    with pb.config(check_nans=True):
        a = np.ones((3, 3))
        assert_close(derivatives(linalg.det, a, 2), derivatives(leibniz, a, 2))
