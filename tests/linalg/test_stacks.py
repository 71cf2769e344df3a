"""Stacks of small matrices, which are factorised side by side, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg

each_type = pytest.mark.parametrize("dtype", ["float32", "float64"])
SIDES = [1, 2, 3, 4, 5, 8, 16, 17, 32]


def stack(m, n, dtype, count=37):
    return np.random.default_rng([m, n]).standard_normal((count, m, n)).astype(dtype)


def definite(n, dtype):
    a = stack(n, n, "float64")
    return (a @ a.mT / n + np.eye(n)).astype(dtype)


def run(f, *arrays):
    with pb.config(compile="always", threads=3):
        return pb.tree.map(np.asarray, f(*map(pb.asarray, arrays)))


def assert_near(got, wanted, roundings=200):
    """Beside the largest element of each matrix."""
    size = np.abs(wanted).reshape(len(wanted), -1).max(1).reshape(-1, *[1] * (wanted.ndim - 1))
    assert (np.abs(got - wanted) <= roundings * np.finfo(got.dtype).eps * size).all()


@each_type
def test_solving_and_inverting(dtype):
    for n in SIDES:
        a, b = definite(n, dtype)[:, ::-1].copy(), stack(n, 3, dtype)  # the rows need swapping
        wide = a.astype("float64")
        assert_near(run(linalg.solve, a, b), np.linalg.solve(wide, b))
        assert_near(run(linalg.inv, a), np.linalg.inv(wide))
        assert_near(run(linalg.det, a), np.linalg.det(wide))
        assert_near(run(linalg.cholesky, definite(n, dtype)), np.linalg.cholesky(wide[:, ::-1]))


@pytest.mark.parametrize("trans", [0, 1])
@pytest.mark.parametrize("lower", [False, True])
def test_triangular_systems_read_one_triangle(trans, lower):
    a, b, unit = definite(5, "float64"), stack(5, 7, "float64"), bool(trans) == lower
    wanted = scipy.linalg.solve_triangular(a, b, trans, lower, unit)
    a[:, *(np.triu_indices(5, 1) if lower else np.tril_indices(5, -1))] = np.nan
    assert_near(run(lambda a, b: linalg.solve_triangular(a, b, trans, lower, unit), a, b), wanted)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (5, 2), (2, 6), (17, 17)])
def test_pivots_and_reflections_are_lapacks(shape):
    a = stack(*shape, "float64")
    a[0], a[1], a[2, :, 0], a[3], a[4] = 0, np.eye(*shape), 0, a[3] * 1e200, a[4] * 1e-200
    for got, wanted in zip(run(linalg.lu, a), scipy.linalg.lu(a), strict=True):
        assert_near(got, wanted, 1000)
    for mode in "reduced", "complete":
        found = run(lambda a, mode=mode: linalg.qr(a, mode), a)
        for got, wanted in zip(found, np.linalg.qr(a, mode), strict=True):
            assert_near(got, wanted, 1000)


@each_type
def test_eigenvectors_have_the_signs_that_one_matrix_gets(dtype):
    for n in SIDES[:-1]:
        a = stack(n, n, dtype)
        a, limits = a + a.mT, np.finfo(dtype)
        a[0], a[1], a[2], a[3] = 0, np.eye(n), 1, np.diag(np.arange(n, 0, -1))
        a[4], a[5] = a[4] * (limits.max / 64), a[5] * (limits.tiny * 1024)
        values, vectors = run(linalg.eigh, a)
        assert_near(values, np.linalg.eigvalsh(a.astype("float64")), 30)
        assert_near(run(linalg.eigvalsh, a), values, 30)
        assert_near(vectors.mT @ vectors, np.broadcast_to(np.eye(n), a.shape), 50)
        assert_near((vectors * values[:, None]) @ vectors.mT, a, 100)
        for alone in (np.asarray(linalg.eigh(a[-1])[1]), run(linalg.eigh, a[-1])[1]):
            assert np.allclose(vectors[-1], alone, atol=1e-3)


@pytest.mark.parametrize(
    ("f", "bad", "message"),
    [
        (linalg.inv, np.ones((3, 3)), "singular"),
        (linalg.cholesky, np.diag([1.0, -1.0, 1.0]), "not positive definite"),
        (linalg.eigh, np.diag([1.0, np.nan, 1.0]), "eigh"),
        (linalg.eigvalsh, np.diag([1.0, np.inf, 1.0]), "eigvalsh"),
    ],
)
def test_one_bad_matrix_raises_as_it_does_alone(f, bad, message):
    a = definite(3, "float64")
    a[-1] = bad
    for x in a, bad:
        with pytest.raises(np.linalg.LinAlgError, match=message):
            run(f, x)


def test_a_nan_stays_in_its_matrix():
    a = definite(3, "float32")
    a[20, 1, 0] = np.nan
    for f in linalg.det, linalg.inv, linalg.cholesky, lambda a: linalg.qr(a).R:
        assert np.flatnonzero(np.isnan(run(f, a)).reshape(37, -1).any(1)).tolist() == [20]


@pytest.mark.parametrize(
    "diagonal", [(1e200, 1e200, 1e-300), (1e-200, 1e-200, 1e300), (1e200, 1e200, 0), (0, 2, 3)]
)
def test_a_small_determinant_stays_in_range_on_its_way(diagonal):
    wanted = diagonal[0] * (diagonal[1] * diagonal[2])
    assert run(linalg.det, np.diag(diagonal).astype(float)) == pytest.approx(wanted, rel=1e-15)


def test_an_empty_stack():
    assert run(linalg.det, np.zeros((0, 3, 3))).shape == (0,)
    assert run(linalg.inv, np.zeros((9, 0, 0))).shape == (9, 0, 0)
