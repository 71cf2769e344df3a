"""The functions that follow SciPy and NumPy beyond the Array API standard."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg
from pullback.linalg._products import _plan_chain
from pullback.testing import check_grads

both = pytest.mark.parametrize("dtype", [np.float64, np.complex128])


@pytest.fixture(autouse=True)
def on_numpy():
    with pb.config(compile="never"):
        yield


def normal(*shape, dtype=np.float64, seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def definite(*shape, **options):
    a = normal(*shape, shape[-1], **options)
    return a @ a.conj().mT + np.eye(shape[-1])


def with_values(values, dtype=np.float64, rows=None):
    n = len(values)
    u, v = (
        np.linalg.qr(normal(m, n, dtype=dtype, seed=m + k)).Q for k, m in enumerate([rows or n, n])
    )
    return u * np.array(values) @ v.conj().T


def close(got, want, tolerance=1e-11):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, tolerance, tolerance)


def each(f, *stacks):
    return np.stack([f(*xs) for xs in zip(*stacks, strict=True)])


@pytest.fixture
def no_limits(monkeypatch):
    monkeypatch.setattr("pullback._tensor.degeneracy.extrapolation._Extrapolator.run", None)


@both
@pytest.mark.parametrize("p", [None, 2, -2, 1, -1, np.inf, -np.inf, "fro", "nuc"])
def test_cond(p, dtype):
    a = np.stack([normal(3, 3, dtype=dtype), np.diag([1, 1, 0]), np.zeros((3, 3))])
    singular = [0 if p == -2 else np.inf, np.inf]
    close(linalg.cond(a, p), [np.linalg.cond(a[0], p).real, *singular])
    if p in (None, 1, "nuc") and dtype is np.float64:
        check_grads(lambda x: linalg.cond(x, p), (a[0],))


def test_multi_dot():
    sides = [30, 35, 15, 5, 10, 20, 25]
    chain = [normal(m, n, seed=m) for m, n in pairwise(sides)]
    for first in chain[0], chain[0][0]:
        for last in chain[-1], chain[-1][:, 0]:
            arrays = [first, *chain[1:-1], last]
            close(linalg.multi_dot(arrays), np.linalg.multi_dot(arrays), 1e-9)
    cuts = _plan_chain(sides)  # the textbook's best order is (A (B C)) ((D E) F)
    assert (cuts[0, 6], cuts[0, 3], cuts[3, 6]) == (3, 1, 5)
    v, a = normal(3), normal(2, 3, 3)
    close(linalg.multi_dot([v, a, a, v]), v @ (a @ a) @ v)


@both
@pytest.mark.parametrize("lower", [False, True])
def test_cho_factor(lower, dtype):
    a, b = definite(2, 4, dtype=dtype), normal(2, 4, 2)
    factor, flag = linalg.cho_factor(a, lower)
    assert flag is lower
    close(factor, each(lambda x: scipy.linalg.cholesky(x, lower), a))
    close(
        pb.vmap(lambda x, y: linalg.cho_solve(linalg.cho_factor(x, lower), y))(a, b),
        np.linalg.solve(a, b),
    )


@both
@pytest.mark.parametrize("shape", [(7, 7), (7, 3), (3, 7), (1, 1)])
def test_lu_factor_has_scipys_pivots(shape, dtype):
    a = normal(5, *shape, dtype=dtype)
    for got in linalg.lu_factor(a), pb.vmap(linalg.lu_factor)(a):
        assert got[1].dtype == np.int32
        for at in 0, 1:
            close(got[at], each(lambda x, at=at: scipy.linalg.lu_factor(x)[at], a))


@both
@pytest.mark.parametrize("trans", [0, 1, 2])
def test_lu_solve(trans, dtype):
    a, b = normal(5, 5, dtype=dtype), normal(3, 5, 2, dtype=dtype, seed=1)
    factors = scipy.linalg.lu_factor(a)
    close(
        linalg.lu_solve(factors, b, trans),
        each(lambda y: scipy.linalg.lu_solve(factors, y, trans), b),
    )
    check_grads(lambda x, y: linalg.lu_solve(linalg.lu_factor(x), y, trans), (a, b[0, :, 0]))


def test_block_diag_and_toeplitz():
    for blocks in [[[1, 2]], 3.5, np.ones((0, 2)), [4, 5], np.ones((2, 0))], [[True]], []:
        close(linalg.block_diag(*blocks), scipy.linalg.block_diag(*blocks))
    a, b = normal(3, 2, 2), normal(1, 3)
    close(linalg.block_diag(a, b), each(lambda x: scipy.linalg.block_diag(x, b), a))
    c, r = normal(2, 4, dtype=complex), normal(3)
    close(linalg.toeplitz(c), each(scipy.linalg.toeplitz, c))
    close(linalg.toeplitz(c, r), each(lambda x: scipy.linalg.toeplitz(x, r), c))
    assert linalg.toeplitz(r, np.ones(0)).shape == (3, 0)
    assert linalg.toeplitz(np.ones(0), r).shape == (0, 3)
    assert linalg.toeplitz(2).tolist() == [[2]]


def test_empty_matrices():
    a = np.zeros((2, 0, 0))
    results = linalg.sqrtm(a), *linalg.polar(a), linalg.lu_solve(linalg.lu_factor(a), a)
    assert {x.shape for x in (*results, linalg.eigh(a, a)[1], linalg.inv(a, check=False))} == {
        a.shape
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("n", [1, 2, 7, 101])
def test_sqrtm(n, dtype):
    a = normal(2, n, n, dtype=dtype) + np.eye(n, dtype=dtype) * 2 * n**0.5
    root = linalg.sqrtm(a)
    assert root.dtype == dtype
    close(root, each(scipy.linalg.sqrtm, a.astype(complex)), 2e3 * np.finfo(dtype).eps)


def test_sqrtm_of_awkward_matrices():
    close(linalg.sqrtm(np.diag([4, 0, 0, 1e-40])), np.diag([2, 0, 0, 1e-20]), 1e-30)
    close(linalg.sqrtm(np.zeros((3, 3))), np.zeros((3, 3)))
    turn = np.array([[0.0, -1], [1, 0]])
    close(linalg.sqrtm(turn), (np.eye(2) + turn) / 2**0.5)
    q = with_values([1] * 4, complex)
    close(linalg.sqrtm(q * [-1, -1, -1, 4] @ q.conj().T), q * [1j, 1j, 1j, 2] @ q.conj().T)
    for n in range(2, 30):
        close(linalg.sqrtm(np.ones((n, n))), np.ones((n, n)) / n**0.5, 1e-6)
        x, y = normal(2, n, n // 2, seed=n)
        root = np.asarray(linalg.sqrtm(a := x @ x.T @ y @ y.T))  # as in the Fréchet distance
        close(root @ root / abs(a).max(), a / abs(a).max(), 1e-7)


@both
@pytest.mark.usefixtures("no_limits")
def test_sqrtm_derivatives_at_repeated_eigenvalues(dtype):
    a = np.stack([np.eye(3), 2 * np.eye(3) + np.eye(3, k=1), normal(3, 3) + 3 * np.eye(3)])
    check_grads(linalg.sqrtm, (a.astype(dtype),), order=2)
    check_grads(linalg.sqrtm, (normal(60, 60, dtype=dtype) + 15 * np.eye(60),))


@both
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5)])
def test_polar(shape, side, dtype):
    a = normal(2, *shape, dtype=dtype)
    for at, got in enumerate(linalg.polar(a, side)):
        close(got, each(lambda x, at=at: scipy.linalg.polar(x, side)[at], a))


@pytest.mark.usefixtures("no_limits")
@pytest.mark.parametrize("a", [with_values([1, 1, 1]), with_values([2, 2, 1], complex, 4).T])
def test_polar_derivatives_at_repeated_values(a):
    check_grads(linalg.polar, (a,), order=2)


@both
def test_generalised_eigh(dtype):
    a, b = normal(2, 4, 4, dtype=dtype), definite(4, dtype=dtype, seed=1)
    for lower in True, False:
        want = each(lambda x, lower=lower: scipy.linalg.eigvalsh(x, b, lower=lower), a)
        close(linalg.eigvalsh(a, b, lower=lower), want)
        close(linalg.eigvalsh(a, "L" if lower else "U", b=b), want)
    a = a + a.conj().mT
    w, v = map(np.asarray, linalg.eigh(a, b))
    close(a @ v, b @ v * w[:, None])
    close(v.conj().mT @ b @ v, [np.eye(4)] * 2)


def test_generalised_eigh_derivatives():
    def smooth(a, b):
        w, v = linalg.eigh(a, b)
        return v * pb.exp(w) @ v.mT

    b = definite(3)
    check_grads(smooth, (normal(3, 3, seed=1), b), order=2, modes=["rev"])
    check_grads(smooth, (b, b))


def approximations(m, **options):
    u, s, vh = linalg.truncated_svd(m, **options)
    return u * s[..., None, :] @ vh, pb.matmul(*linalg.low_rank(m, **options)), u @ u.conj().mT


def test_a_truncation_keeps_groups_whole():
    a = np.stack([with_values([4, 2, 2 - 1e-5, 2 - 2e-5, 1]), with_values([4, 3, 3, 2, 1])])
    for tolerance, ranks in (1e-5, [1, 3]), (1e-6, [3, 3]), (0, [3, 3]):
        for got in pb.vmap(lambda m, t=tolerance: approximations(m, max_rank=3, degeneracy_tol=t))(
            a
        ):
            assert np.linalg.matrix_rank(np.asarray(got)).tolist() == ranks
    close(linalg.truncated_svd(a[0], rtol=0.499999, degeneracy_tol=1e-4).S, [4])
    close(linalg.truncated_svd(a[1], max_rank=2, degeneracy_tol=0).S, [4, 0])
    close(linalg.truncated_svd(a[1], degeneracy_tol=0.1).S, [4, 3, 3, 2, 1])
    assert not np.any(approximations(np.zeros((3, 3)), max_rank=2, degeneracy_tol=0)[1].tolist())
    assert pb.isnan(linalg.low_rank(np.eye(3), max_rank=2, degeneracy_tol=0, check=False)[0]).all()


@pytest.mark.usefixtures("no_limits")
def test_a_dropped_group_takes_no_limit():
    a, options = with_values([4, 2, 2, 1]), {"max_rank": 2, "degeneracy_tol": 1e-3}
    check_grads(lambda m: approximations(m, **options), (a,))
    check_grads(lambda m: pb.matmul(*linalg.low_rank(m, **options)), (a,), order=2)


def test_the_rank_of_low_rank_may_still_rise():
    def product(m):
        return pb.matmul(*linalg.low_rank(m, degeneracy_tol=1e-6))

    close(pb.grad(lambda m: pb.sum(product(m)))(np.diag([1.0, 0, 0])), np.ones((3, 3)), 1e-6)


@both
@pytest.mark.parametrize("least", [0.5, 3e-3, 1e-7, 0])
def test_large_lstsq_at_any_condition(least, dtype):
    values = np.geomspace(1, least, 32) if least else [1] * 30 + [0, 0]
    a, x = with_values(values, dtype, 50), normal(2, 32, 2, dtype=dtype)
    for rcond in None, 0.7:
        got, _, rank, s = linalg.lstsq(a, a @ x, rcond)
        want = [np.linalg.lstsq(a, b, rcond) for b in a @ x]
        close(got, [parts[0] for parts in want], 1e-14 / (least or 0.1))
        close(s, want[0][3])
        assert rank.item() == want[0][2]


def test_large_lstsq_derivatives():
    a, b = normal(40, 32, dtype=complex), normal(40)
    check_grads(lambda a, b: linalg.lstsq(a, b)[0], (a, b), order=2, modes=["rev"])
    both = np.stack([a.real, a.real * (np.arange(32) > 0)])
    gradient = pb.grad(lambda y: pb.sum(pb.vmap(lambda m: linalg.lstsq(m, y)[0])(both)))(b)
    close(gradient, np.linalg.pinv(both).sum((0, 1)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_expm_across_its_degrees(dtype):
    for norm in 1e-3, 0.28, 0.3, 1.4, 1.5, 40:
        for a in normal(4, 4, dtype=dtype), -np.eye(4, dtype=dtype):
            a = a * (norm / np.linalg.norm(a, 1))
            want = scipy.linalg.expm(a.astype(complex))
            size, error = abs(want).max(), 8 * np.finfo(dtype).eps * max(norm, 1)
            close(linalg.expm(a) / size, want / size, error)


def everything(a, b):
    gram = a @ a.conj().mT + pb.eye(3, dtype=a.dtype)
    return [
        linalg.cho_solve(linalg.cho_factor(gram, check=False), b, check=False),
        linalg.lu_solve(linalg.lu_factor(a), b),
        linalg.block_diag(a, b),
        linalg.toeplitz(a[0], b[:, 0]),
        linalg.sqrtm(gram + a / 9),
        linalg.polar(b)[0],
        linalg.eigvalsh(a, gram),
    ]


def test_compiled_and_mapped():
    def loss(a, b):
        return sum(pb.sum(pb.real(x * x)) for x in everything(a, b))

    a, b = normal(9, 3, 3), normal(9, 3, 2, seed=1)
    want = each(lambda x, y: np.asarray(pb.grad(loss)(x, y)), a, b)
    with pb.config(compile="always"):
        close(pb.jit(pb.vmap(pb.grad(loss)))(a, b), want, 1e-8)


ONE, PIVOTS = np.eye(2), np.arange(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.cond(ONE, 3), ValueError, "cond: p must be"),
        (lambda: linalg.cond(ONE[:1], 1), linalg.LinAlgError, "cond: needs square"),
        (lambda: linalg.cond(ONE[:0]), linalg.LinAlgError, "cond: .* empty"),
        (lambda: linalg.cond(ONE * np.nan), linalg.LinAlgError, "cond: .* NaN"),
        (lambda: linalg.multi_dot([ONE]), ValueError, "multi_dot: needs at least 2"),
        (lambda: linalg.multi_dot([ONE, ONE[:1]]), ValueError, "multi_dot: the sizes differ"),
        (lambda: linalg.multi_dot([ONE, ONE[0], ONE]), ValueError, "multi_dot: "),
        (lambda: linalg.cho_factor(-ONE)[0], linalg.LinAlgError, "cho_factor: .* not positive"),
        (lambda: linalg.lu_solve(ONE, ONE), TypeError, "lu_solve: .* a pair"),
        (lambda: linalg.lu_solve((ONE, ONE[0]), ONE), TypeError, "must be integers"),
        (lambda: linalg.lu_solve((ONE, PIVOTS[:1]), ONE), ValueError, "pivots of shape"),
        (lambda: linalg.lu_solve((ONE, PIVOTS + 1), ONE), ValueError, "pivot is out of range"),
        (lambda: linalg.lu_solve((ONE, PIVOTS), ONE, 3), ValueError, "trans must be"),
        (
            lambda: linalg.block_diag(np.ones((2, 1, 1)), np.ones((3, 1, 1))),
            ValueError,
            "block_diag",
        ),
        (lambda: linalg.sqrtm(-ONE), linalg.LinAlgError, "sqrtm: a negative eigenvalue"),
        (lambda: linalg.sqrtm(np.eye(2, k=1)), linalg.LinAlgError, "sqrtm: .* defective"),
        (lambda: linalg.sqrtm(ONE * np.nan), linalg.LinAlgError, "sqrtm: .* NaN"),
        (lambda: linalg.polar(ONE, "up"), ValueError, "polar: side must be"),
        (lambda: linalg.eigvalsh(ONE, -ONE), linalg.LinAlgError, "eigvalsh: b is not positive"),
        (lambda: linalg.eigh(ONE, np.eye(3)), ValueError, "eigh: the sizes differ"),
        (lambda: linalg.eigh(ONE, ONE, b=ONE), TypeError, "eigh: b is given twice"),
        (lambda: linalg.low_rank(ONE, degeneracy_tol=-1), ValueError, "degeneracy_tol must be"),
        (
            lambda: linalg.low_rank(ONE, max_rank=1, degeneracy_tol=0)[0],
            linalg.LinAlgError,
            "first group",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call().tolist()
