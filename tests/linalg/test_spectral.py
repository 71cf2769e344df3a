"""The values of the spectral decompositions, against NumPy and their defining equations."""

import numpy as np
import pytest
import scipy.linalg
import threadpoolctl
from numerics import close, same
from spectra import TYPES, adjoint, draw, with_values

import pullback as pb
from pullback import linalg
from pullback._runtime.cpu import callbacks
from pullback._runtime.cpu.lapack.calling import Job

SHAPES = [(4, 4), (2, 5, 3), (2, 1, 3, 6), (1, 1), (70, 40)]
EMPTY = [(0, 3, 2), (3, 0), (2, 0, 3), (0, 0)]
SQUARE = [(4, 4), (2, 3, 5, 5), (1, 1), (40, 40), (0, 3, 3), (2, 0, 0)]
types = pytest.mark.parametrize("dtype", TYPES)


def near(got, want, dtype):
    tolerance = 2000 * np.finfo(dtype).eps
    close(got, want, tolerance, tolerance)


def arrays(results):
    return list(map(np.asarray, pb.realize(tuple(results))))


def assert_orthonormal(q):
    gram = adjoint(q) @ q
    near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape), q.dtype)


def sampled(tier, shapes):
    """Each shape costs kernels, so the compiled tier gets a stack and an empty one."""
    return shapes if tier == "never" else [shapes[1], shapes[-1]]


@types
def test_svd(tier, dtype):
    for shape in sampled(tier, SHAPES + EMPTY):
        a, k = draw(shape, dtype), min(shape[-2:])
        for full in True, False:
            (u, s, vh), want = arrays(linalg.svd(a, full_matrices=full)), np.linalg.svd(a, full)
            assert [(x.shape, x.dtype) for x in (u, s, vh)] == [(x.shape, x.dtype) for x in want]
            near(s, want.S, dtype)
            near(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a, dtype)
            assert_orthonormal(u)
            assert_orthonormal(adjoint(vh))
        near(linalg.svdvals(a), want.S, dtype)
        near(linalg.svd(a, compute_uv=False), want.S, dtype)


@types
def test_eigh_reads_one_triangle(tier, dtype):
    for shape in sampled(tier, SQUARE):
        a = draw(shape, dtype)
        hermitian = a + adjoint(a)
        for name, mask in ("L", np.tril), ("U", np.triu):
            given = np.where(mask(np.ones(shape, bool)), hermitian, np.nan)
            w, v = arrays(linalg.eigh(given, UPLO=name))
            assert (w.dtype, v.dtype) == (a.real.dtype, dtype)
            near(w, np.linalg.eigvalsh(hermitian), dtype)
            near(v * w[..., None, :] @ adjoint(v), hermitian, dtype)
            assert_orthonormal(v)
            near(linalg.eigvalsh(given, UPLO=name), w, dtype)


@types
def test_eig(tier, dtype):
    for shape in sampled(tier, SQUARE):
        a = draw(shape, dtype)
        w, v = arrays(linalg.eig(a))
        assert w.dtype == v.dtype == np.result_type(dtype, np.complex64)
        near(a @ v, v * w[..., None, :], dtype)
        near(np.linalg.norm(v, axis=-2), np.ones(w.shape), dtype)
        for part in np.real, np.imag:
            near(np.sort(part(w)), np.sort(part(np.linalg.eigvals(a))), dtype)
        same(linalg.eigvals(a), w)


@types
def test_pinv_and_rank(tier, dtype):
    for shape in sampled(tier, SHAPES + EMPTY):
        a = draw(shape, dtype)
        near(linalg.pinv(a), np.linalg.pinv(a), dtype)
        same(linalg.matrix_rank(a), np.full(shape[:-2], min(shape[-2:])))
    a = with_values([3, 1, 0], (2, 5, 3), dtype)
    near(linalg.pinv(a), np.linalg.pinv(a, 1e-4), dtype)
    assert linalg.matrix_rank(a).tolist() == [2, 2]


def test_tolerances():
    a, rtol = with_values([8, 2, 0.5], (3, 3, 4)), np.array([0.01, 0.1, 0.5], np.float32)
    assert linalg.matrix_rank(a, rtol=rtol).tolist() == [3, 2, 1]
    assert linalg.matrix_rank(a, tol=[0.1, 9, 1]).tolist() == [3, 0, 2]
    close(linalg.pinv(a, rtol=rtol), np.linalg.pinv(a, rtol=rtol))
    close(linalg.pinv(a, 0.1), np.linalg.pinv(a, 0.1))
    assert [linalg.matrix_rank(x).item() for x in ([0, 0], [0, 2], 3.0, [[0.0]])] == [0, 1, 1, 0]
    same(linalg.pinv(np.zeros((2, 3))), np.zeros((3, 2)))
    lower = np.tril(draw((4, 4), "complex128"), -1) + np.eye(4)
    close(linalg.pinv(lower, hermitian=True), np.linalg.pinv(lower, hermitian=True))


@types
def test_lstsq(dtype):
    for shape, values in ((6, 3), [3, 2, 1]), ((3, 5), [3, 2, 1]), ((5, 3), [2, 1, 0]):
        for sides in (), (2,):
            a, b = with_values(values, shape, dtype), draw((shape[0], *sides), dtype, 1)
            got, want = arrays(linalg.lstsq(a, b)), list(np.linalg.lstsq(a, b, 1e-4))
            if shape[0] > shape[1]:
                want[1] = np.atleast_1d(np.sum(abs(a @ want[0] - b) ** 2, 0))
            for ours, theirs in zip(got, want, strict=True):
                near(ours, theirs, dtype)


def test_lstsq_broadcasts_and_takes_empty_systems():
    a, b = draw((2, 1, 5, 3)), draw((4, 5, 2), seed=1)
    close(linalg.lstsq(a, b)[0], np.linalg.pinv(a) @ b)
    for m, n in (0, 2), (2, 0):
        system = np.ones((m, n)), np.ones(m)
        for ours, theirs in zip(linalg.lstsq(*system), np.linalg.lstsq(*system), strict=True):
            close(ours, theirs)


@types
@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({}, 4),
        ({"max_rank": 2}, 2),
        ({"max_rank": np.int8(9)}, 4),
        ({"max_rank": 0}, 0),
        ({"rtol": 0.1}, 3),
        ({"rtol": 0.1, "max_rank": 1}, 1),
        ({"rtol": 1}, 0),
    ],
)
def test_truncation(dtype, options, rank):
    for shape in (4, 4), (2, 6, 4), (4, 5):
        m = with_values([4, 2, 1, 0.1], shape, dtype)
        best = with_values(np.multiply([4, 2, 1, 0.1], np.arange(4) < rank), shape, dtype)
        u, s, vh = arrays(linalg.truncated_svd(m, **options))
        a, b = arrays(linalg.low_rank(m, **options))
        assert (s.shape[-1], a.dtype, b.dtype) == (rank, dtype, dtype)
        near(u * s[..., None, :] @ vh, best, dtype)
        near(a @ b, best, dtype)
        for gram in adjoint(a) @ a, b @ adjoint(b):
            near(gram, s[..., None] * np.eye(rank), dtype)


def test_a_stack_is_padded_to_its_largest_rank(tier):
    m = np.stack([np.diag([4.0, 0.1, 0.01]), np.diag([4.0, 1.0, 0.01])])
    close(linalg.truncated_svd(m, rtol=0.1).S, [[4, 0], [4, 1]])
    close(pb.matmul(*linalg.low_rank(m, rtol=0.1)), m * (m > 0.5))


def test_truncating_nothing():
    for shape in [*EMPTY, (2, 2)]:
        m = np.zeros(shape)
        assert linalg.truncated_svd(m, rtol=0.1).S.shape == (*shape[:-2], 0)
        same(pb.matmul(*linalg.low_rank(m, max_rank=1)), m)


FUNCTIONS = {
    name: getattr(linalg, name)
    for name in ("svd", "svdvals", "eigh", "eigvalsh", "eig", "eigvals", "pinv", "matrix_rank")
} | {
    "lstsq": lambda a: linalg.lstsq(a, np.ones(3)),
    "truncated_svd": lambda a: linalg.truncated_svd(a, max_rank=2),
    "low_rank": lambda a: linalg.low_rank(a, max_rank=2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_matrix_that_is_not_finite_raises(tier, name):
    for bad in np.inf, np.nan, complex(0, -np.inf):
        a = draw((2, 3, 3), type(bad))
        a[1, 2, 0] = bad
        results = [x for x in pb.tree.leaves(FUNCTIONS[name](a)) if x.size]
        for result in results if type(bad) is float else results[:1]:
            with pytest.raises(linalg.LinAlgError, match=f"{name}: .* infinity .*test_spectral"):
                np.asarray(result)


def test_the_derivative_at_a_nan_raises(tier):
    with pytest.raises(linalg.LinAlgError, match="svdvals: the matrix holds"):
        pb.realize(pb.grad(lambda a: pb.sum(linalg.svdvals(a)))(np.full((2, 2), np.nan)))


def test_compiled_programs_stay_out_of_python(monkeypatch):
    def everything(a):
        return [f(a) for f in FUNCTIONS.values()]

    a = draw((2, 3, 3))
    with pb.config(compile="never"):
        want = pb.realize(everything(a))
    monkeypatch.setattr(callbacks, "_array_at", None)  # the way back into Python
    pb.testing.assert_close(pb.jit(pb.vmap(everything))(a), want)


def test_extreme_scales(tier):
    a = draw((2, 5, 3))
    for scale in 1e300, 1e-300:
        close(np.asarray(linalg.svdvals(a * scale)) / scale, np.linalg.svdvals(a))
        close(np.asarray(linalg.pinv(a * scale)) * scale, np.linalg.pinv(a))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.svd([1.0]), linalg.LinAlgError, "svd: needs at least 2 axes"),
        (lambda: linalg.eig(np.ones((2, 3))), linalg.LinAlgError, r"eig: needs square .*\(2, 3\)"),
        (lambda: linalg.eigh([[1.0]], UPLO="X"), ValueError, "eigh: UPLO must be"),
        (lambda: linalg.svd(np.ones((1, 1), "float16")), TypeError, "svd: not defined for"),
        (lambda: linalg.pinv([[1.0]], 0.1, rtol=0.1), ValueError, "not both"),
        (lambda: linalg.pinv([[1.0]], rtol=[0.1, 0.2]), ValueError, "pinv: tolerances of shape"),
        (lambda: linalg.matrix_rank([[1.0]], 0.1, rtol=0.1), ValueError, "not both"),
        (lambda: linalg.lstsq([[1.0]], [1.0, 2.0]), linalg.LinAlgError, "lstsq: the sizes differ"),
        (lambda: linalg.low_rank([[1.0]], max_rank=-1), ValueError, "must not be negative"),
        (lambda: linalg.low_rank([[1.0]], max_rank=1.0), TypeError, "max_rank must be an integer"),
        (lambda: linalg.truncated_svd([[1.0]], rtol=np.nan), ValueError, "rtol must be finite"),
        (lambda: linalg.truncated_svd([[1.0]], rtol="0"), TypeError, "rtol must be a real"),
        (
            lambda: pb.vmap(lambda m: linalg.truncated_svd(m, rtol=0.1))(np.ones((2, 2, 2))),
            TypeError,
            "vmap: a size depends on data",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_svd_has_the_vectors_of_lapack_and_the_same_signs_in_both_tiers(dtype):
    f = pb.jit(lambda a: linalg.svd(a, full_matrices=False))
    tiny, tolerance = np.finfo(dtype).tiny * 1e6, np.finfo(dtype).eps * 2000
    gesdd = np.vectorize(  # SciPy 1.14 takes no batches
        lambda a: scipy.linalg.svd(a, full_matrices=False), signature="(m,n)->(m,k),(k),(k,n)"
    )
    unchanged = (90, 33), (8, 8), (25, 25)
    for shape in (40, 40), (50, 33), (33, 50), (2, 36, 40), *unchanged:
        for scale in 1, tiny, 1 / tiny:
            a = (draw(shape, dtype) * scale).astype(dtype)
            with pb.config(compile="auto"):
                u, s, vh = map(np.asarray, f(a))
            left, values, right = gesdd(a)
            close(s / scale, values / scale, tolerance, tolerance)
            signs = 1 if shape in unchanged else np.sign(np.sum(vh * right.conj(), -1).real)
            signs = np.broadcast_to(signs, s.shape)[..., None]
            close(u, left * signs.mT, 0, 10 * tolerance)
            close(vh, right * signs, 0, 10 * tolerance)
            for tier, full in ("never", False), ("never", True), ("always", True):
                with pb.config(compile=tier):
                    left, _, right = map(np.asarray, linalg.svd(a, full_matrices=full))
                close(u, left[..., : s.shape[-1]], 0, 10 * tolerance)
                close(vh, right[..., : s.shape[-1], :], 0, 10 * tolerance)
    with pb.config(compile="auto"), pytest.raises(np.linalg.LinAlgError, match="infinity"):
        pb.realize(f(np.full((40, 40), np.inf, dtype)))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_middling_svd_converges_without_lapack(dtype, monkeypatch):
    call, rng = Job.call, np.random.default_rng(0)
    monkeypatch.setattr(
        Job, "call", lambda j, name, *a, **k: name == "gemm" and call(j, name, *a, **k)
    )
    f, eps = pb.jit(lambda a: linalg.svd(a[::-1], full_matrices=False)), np.finfo(dtype).eps
    q = np.linalg.qr(draw((111, 111), dtype))[0]
    shift = np.eye(111, k=1)[::-1] * rng.uniform(1, 2, 111)
    for a in q, q * np.logspace(0, -20, 111) @ q, q * (np.arange(111) // 3) @ q, shift, shift + eps:
        with pb.config(compile="auto"):
            u, s, vh = map(np.asarray, f(a := a.astype(dtype)))
        close(s, scipy.linalg.svdvals(a.astype("D")), 0, 50 * eps * s[0])
        close(u * s @ vh, a[::-1], 0, 50 * eps * s[0])


def test_the_svd_of_a_small_graded_matrix_keeps_the_digits_of_its_tiny_values(tier):
    a = draw((25, 25), "float64")
    s = np.asarray(linalg.svd(a * (grades := np.logspace(0, -30, 25)), full_matrices=False).S)
    close(np.log(s).sum(), np.linalg.slogdet(a)[1] + np.log(grades).sum(), 0, 1e-9)


def test_compiled_lapack_leaves_the_thread_count_of_blas_alone():
    linalg.svd(np.eye(2)).S.tolist()  # loads SciPy's library
    with threadpoolctl.threadpool_limits(2), pb.config(compile="auto"):
        before = threadpoolctl.threadpool_info()
        pb.realize(pb.jit(lambda a: linalg.svd(a, full_matrices=False))(draw((40, 40))))
        assert threadpoolctl.threadpool_info() == before
