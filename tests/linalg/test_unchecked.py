"""With `check=False`, a matrix that fails gives NaN, and harms no other."""

import numpy as np
import pytest

import pullback as pb
from pullback import linalg

RHS = np.array([1.0, -2.0, 0.5])
SINGULAR, INFINITE = np.zeros((3, 3)), np.full((3, 3), np.inf)


def good(seed, dtype=float):
    parts = np.random.default_rng(seed).uniform(-0.2, 0.2, (2, 3, 3))
    a = parts[0] + 1j * parts[1] if dtype is complex else parts[0]
    return a + a.conj().T + np.diag([1.0, 2, 3])


def rebuilt(u, s, vh):
    return u * s[..., None, :] @ vh


def likelihood(a, **check):
    factor = linalg.cholesky(a, **check)
    return linalg.cho_solve((factor, True), a[..., :1] + 1, **check)


CASES = {
    "cholesky": (linalg.cholesky, -np.eye(3)),
    "cho_factor": (lambda a, **k: linalg.cho_factor(a, **k)[0], SINGULAR),
    "cho_solve": (likelihood, -np.eye(3)),
    "inv": (linalg.inv, SINGULAR),
    "solve": (lambda a, **k: linalg.solve(a, RHS, **k), np.ones((3, 3))),
    "solve_triangular": (lambda a, **k: linalg.solve_triangular(a, RHS, **k), SINGULAR),
    "lu_solve": (lambda a, **k: linalg.lu_solve(linalg.lu_factor(a), RHS, **k), np.diag([1, 1, 0])),
    "matrix_power": (lambda a, **k: linalg.matrix_power(a, -3, **k), SINGULAR),
    "sqrtm": (linalg.sqrtm, np.eye(3, k=1)),
    "polar": (lambda a, **k: linalg.polar(a, **k)[1], INFINITE),
    "svd": (lambda a, **k: rebuilt(*linalg.svd(a, **k)), INFINITE),
    "eigh": (lambda a, **k: linalg.eigh(a, **k).eigenvalues, INFINITE),
    "generalised": (lambda b, **k: abs(linalg.eigh(good(5), b, **k)[1]), -np.eye(3)),
    "eigvals": (lambda a, **k: pb.sum(linalg.eigvals(a, **k) ** 3, axis=-1), INFINITE),
    "truncated_svd": (lambda a, **k: linalg.truncated_svd(a, max_rank=2, **k).S, INFINITE),
    "low_rank": (lambda a, **k: abs(linalg.low_rank(a, max_rank=1, **k)[0]), INFINITE),
    "pinv": (linalg.pinv, INFINITE),
    "lstsq": (lambda a, **k: linalg.lstsq(a[..., :2], a[..., 2:], **k)[0], INFINITE),
    "residuals": (lambda a, **k: linalg.lstsq(a[..., :2], RHS, **k)[1], INFINITE),
    "norm": (lambda a, **k: linalg.norm(a, "nuc", (-2, -1), **k), INFINITE),
    "cond": (linalg.cond, INFINITE),
}
# The matmul of the test hides which results are discarded.
HIDDEN = {"svd"}


def stack_with(bad, dtype=float):
    return np.stack([good(0, dtype), bad, good(1, dtype)])


@pytest.mark.parametrize("name", CASES)
def test_only_the_failed_matrix_is_nan(name):
    f, bad = CASES[name]
    with pb.config(compile="never"):
        for a in stack_with(bad), stack_with(bad, complex):
            with pytest.raises(linalg.LinAlgError):
                np.asarray(f(pb.asarray(a)))
            want = np.asarray(f(pb.asarray(a[::2])))
            for g in lambda x: f(x, check=False), pb.vmap(lambda x: f(x, check=False)):
                got = np.asarray(g(pb.asarray(a)))
                assert np.isnan(got[1]).all()
                np.testing.assert_allclose(got[::2], want, atol=1e-13)


def total(f, a, **check):
    def lane(t, x):
        return pb.sum(pb.real(f(x * (1 + t * t) + t * np.diag([1.0, 2, 0]) * (x != 0), **check)))

    def loss(t):
        each = pb.vmap(lane, (None, 0))(t, a)
        return pb.sum(pb.where(pb.isnan(each), 0, each))

    return loss


@pytest.mark.parametrize("name", [name for name in CASES if name not in HIDDEN])
def test_a_discarded_lane_leaves_a_shared_gradient_right(name):
    f, bad = CASES[name]
    a, t = stack_with(bad), np.float64(0.25)
    if name == "solve":
        a[1] = SINGULAR
    with pb.config(compile="never"):
        loss, clean = total(f, a, check=False), total(f, a[::2])
        step = 1e-4
        below, at, above = (clean(t + k * step).item() for k in (-1, 0, 1))
        slope, curvature = pb.jvp(pb.grad(loss), (t,), (np.float64(1),))
        np.testing.assert_allclose(slope, (above - below) / (2 * step), 1e-5, 1e-7)
        np.testing.assert_allclose(curvature, (above - 2 * at + below) / step**2, 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["cholesky", "inv", "sqrtm", "eigh"])
def test_a_failed_result_that_is_used_has_no_finite_derivative(name):
    f, bad = CASES[name]
    a = stack_with(bad)
    with pb.config(compile="never"):
        gradient = pb.grad(lambda x: pb.sum(f(x, check=False)))
        first, second = map(np.asarray, pb.jvp(gradient, (a,), (np.ones_like(a),)))
        tangent = np.asarray(pb.jvp(lambda x: f(x, check=False), (a,), (np.ones_like(a),))[1])
        for x in first, second, tangent:
            assert np.isnan(x[1][-1]).all()
            assert np.isfinite(x[::2]).all()
        np.testing.assert_allclose(first[::2], pb.grad(lambda x: pb.sum(f(x)))(a[::2]), atol=1e-13)


def test_one_bad_proposal_among_compiled_chains():
    a, t = np.stack([-np.eye(3), *map(good, range(15))]), np.float64(0.25)
    with pb.config(compile="never"):
        want = pb.value_and_grad(total(likelihood, a[1:]))(t)
    with pb.config(compile="always"):
        got = pb.jit(pb.value_and_grad(total(likelihood, a, check=False)))(t)
        np.testing.assert_allclose([x.item() for x in got], [x.item() for x in want], 1e-12)


def test_a_bad_right_hand_side_fails_alone():
    a, b = good(0), np.stack([RHS, RHS * np.nan])

    def loss(a):
        return pb.sum(pb.vmap(lambda y: linalg.solve(a, y, check=False))(b)[0])

    x = np.linalg.solve(a, RHS)
    np.testing.assert_allclose(pb.grad(loss)(a), -np.outer(np.linalg.solve(a.T, np.ones(3)), x))
    gradient = pb.grad(lambda y: pb.sum(linalg.solve(a, y, check=False)))(b[..., None])
    np.testing.assert_allclose(gradient[..., 0], [np.linalg.solve(a.T, np.ones(3)), b[1]])


def test_what_is_not_read_is_no_failure():
    a = good(0) + np.triu(np.full((3, 3), np.nan), 1)
    for f in linalg.cholesky, linalg.eigvalsh, lambda x, **k: linalg.cho_solve((x, True), RHS, **k):
        np.testing.assert_allclose(f(a, check=False), f(good(0)))


def test_ranks_of_failed_matrices():
    a = np.stack([np.diag([1.0, 0, 0]), INFINITE])
    assert linalg.matrix_rank(a, check=False).tolist() == [1, -1]
    assert linalg.lstsq(a, RHS, check=False)[2].tolist() == [1, -1]
    np.testing.assert_equal(
        linalg.truncated_svd(a, rtol=0.1, check=False).S.tolist(), [[1], [np.nan]]
    )
