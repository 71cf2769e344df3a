"""The calls of cuBLAS, cuSOLVER and cuFFT, against NumPy and against NVIDIA's headers."""

import inspect
import re
from importlib import metadata

import numpy as np
import pytest
import scipy.linalg

import pullback as pb

GEMM = "cublasGemmStridedBatchedEx_64"


def sample(shape, dtype="float32", seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def on_gpu(f, *arrays):
    return pb.tree.map(np.asarray, pb.realize(f(*(pb.asarray(x, device="cuda") for x in arrays))))


def assert_near(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    assert np.linalg.norm(got.astype(want.dtype) - want) <= tolerance * np.linalg.norm(want)


@pytest.fixture
def called(cuda, monkeypatch):
    from pullback._runtime.cuda import libraries

    names, find = [], libraries._function
    monkeypatch.setattr(libraries, "_function", lambda name: names.append(name) or find(name))
    return names


PRODUCTS = {
    "plain": (lambda xp, a, b: a @ b, (130, 90), (90, 110)),
    "left transposed": (lambda xp, a, b: a.T @ b, (90, 130), (90, 110)),
    "right transposed": (lambda xp, a, b: a @ b.T, (130, 90), (110, 90)),
    "result transposed": (lambda xp, a, b: (a @ b).T, (130, 90), (90, 110)),
    "with itself": (lambda xp, a, b: a @ a.T, (130, 90), ()),
    "windows": (lambda xp, a, b: a[3:, 1:91] @ b[2:, 5:], (133, 97), (92, 115)),
    "strided": (lambda xp, a, b: a[:, ::2] @ b[::-1], (130, 180), (90, 110)),
    "stacks": (lambda xp, a, b: a @ b, (3, 2, 70, 50), (3, 2, 50, 60)),
    "shared right": (lambda xp, a, b: a @ b, (5, 70, 50), (50, 80)),
    "shared left": (lambda xp, a, b: a @ b, (70, 50), (5, 50, 80)),
    "heads": (lambda xp, a, b: xp.einsum("bihd,bjhd->bhij", a, b), (2, 70, 3, 50), (2, 60, 3, 50)),
    "two depths": (lambda xp, a, b: xp.einsum("kil,ljk->ij", a, b), (9, 130, 10), (10, 110, 9)),
    "epilogue": (lambda xp, a, b: xp.tanh(a @ b / 9 + b[0]), (130, 90), (90, 110)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_any_layout(called, name):
    f, *shapes = PRODUCTS[name]
    a, b = (sample(shape, seed=seed) for seed, shape in enumerate(shapes))
    got = on_gpu(pb.jit(lambda a, b: f(pb, a, b)), a, b)
    assert_near(got, f(np, a.astype(float), b.astype(float)))
    assert GEMM in called


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (pb.float16, 4e-4),
        (pb.bfloat16, 3e-3),
        (pb.float64, 1e-14),
        (pb.complex64, 1e-5),
        (pb.complex128, 1e-14),
    ],
)
def test_products_of_each_type(called, dtype, tolerance):
    a, b = sample((130, 90), dtype), sample((90, 110), dtype, 1)
    for f in (lambda a, b: a @ b, lambda a, b: -(a[::-1] @ b)):
        called.clear()
        got = on_gpu(f, a, b)
        assert got.dtype == dtype
        assert_near(got, f(a.astype(complex), b.astype(complex)), tolerance)
        assert GEMM in called


def test_a_product_of_two_types_is_not_narrowed(called):
    a, b = sample((130, 90), "float16"), sample((90, 110))
    assert_near(on_gpu(pb.matmul, a, b), a.astype(float) @ b)
    assert GEMM in called


def test_one_plan_serves_products_of_all_sizes(called):
    f = pb.jit(lambda a, b: pb.tanh(a @ b.T))
    for m, n, k in [(130, 110, 90), (150, 100, 120), (140, 170, 101), (2, 3, 5), (99, 7, 2)]:
        a, b = sample((m, k)), sample((n, k), seed=1)
        assert_near(on_gpu(f, a, b), np.tanh(a.astype(float) @ b.T))
    assert called.count(GEMM) >= 3


def test_tf32_is_only_used_when_asked_for(cuda):
    a = sample((256, 256))
    f, x, want = (
        pb.jit(lambda a: -(-a @ a.T) @ a),
        pb.asarray(a, device=cuda),
        a.astype(float) @ a.T @ a,
    )
    for tf32 in (False, True, False):
        with pb.config(tf32=tf32):
            for _ in range(5):  # enough for a graph
                error = np.linalg.norm(np.asarray(f(x)) - want) / np.linalg.norm(want)
                assert 1e-5 < error < 2e-3 if tf32 else error < 1e-5


SHAPES = [(5, 3), (3, 5), (2, 4, 4), (2, 1, 6, 2), (1, 1), (0, 3), (3, 0), (0, 2, 2)]


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def decompositions(a):
    la = pb.linalg
    return (
        la.lu(a),
        la.qr(a),
        la.qr(a, "complete"),
        la.svd(a),
        la.svd(a, full_matrices=False),
        la.svdvals(a),
    )


def check_decompositions(a, found):
    (p, lower, upper), *qrs, full, reduced, values = found
    k, tolerance = min(a.shape[-2:]), 200 * np.finfo(a.dtype).eps
    assert_near(p @ lower @ upper, a, tolerance)
    if a.size:
        assert np.array_equal(p, scipy.linalg.lu(a)[0])
    for (q, r), mode in zip(qrs, ("reduced", "complete"), strict=True):
        assert q.shape == np.linalg.qr(a, mode).Q.shape and np.array_equal(r, np.triu(r))
        assert_near(q @ r, a, tolerance)
    for u, s, vh in (full, reduced):
        assert_near(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a, tolerance)
    for basis in (qrs[0][0], qrs[1][0], full[0], full[2], reduced[0], adjoint(reduced[2])):
        assert np.allclose(adjoint(basis) @ basis, np.eye(basis.shape[-1]), atol=tolerance)
    assert_near(values, np.linalg.svdvals(a), tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_decompositions(cuda, shape, dtype):
    check_decompositions(a := sample(shape, dtype), on_gpu(decompositions, a))


def test_decompositions_at_symbolic_sizes(cuda):
    f = pb.jit(decompositions)
    for shape in [(6, 5), (9, 7), (8, 11), (7, 7), (5, 12)]:
        check_decompositions(a := sample(shape, "float64"), on_gpu(f, a))


@pytest.mark.parametrize("shape", [(6, 6), (3, 6, 6)], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_square_matrices(cuda, shape, dtype):
    a, la = sample(shape, dtype), pb.linalg
    positive = a @ adjoint(a) + np.eye(6, dtype=dtype)
    factor, solution, determinant, (w, v), (hw, hv) = on_gpu(
        lambda a, h: (
            la.cholesky(pb.tril(h)),
            la.solve(a, h[..., :2]),
            la.det(a),
            la.eig(a),
            la.eigh(h),
        ),
        a,
        positive,
    )
    assert_near(factor, np.linalg.cholesky(positive))
    assert_near(a @ solution, positive[..., :2], 1e-4)
    assert_near(determinant, np.linalg.det(a), 1e-4)
    assert_near(a @ v, v * w[..., None, :])
    assert_near(w.prod(-1), np.linalg.det(a).astype(w.dtype), 1e-4)
    assert_near(hv * hw[..., None, :] @ adjoint(hv), positive)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("cholesky", -1.0, "positive definite"), ("inv", 0.0, "singular")]
    + [(name, np.nan, "NaN") for name in ("svd", "eigh", "eig")],
)
def test_failures_raise(cuda, name, value, message):
    with pytest.raises(np.linalg.LinAlgError, match=message):
        on_gpu(getattr(pb.linalg, name), np.array([np.eye(2), np.diag([1, value])]))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_fourier_transforms(cuda, name, norm):
    dtypes = ("float32", "float64") if name == "rfftn" else ("complex64", "complex128")
    for dtype, s, axes in zip(
        dtypes, ((7,), (3, 2, 1, 5, 6)), ((1,), (0, 1, 2, 3, 4)), strict=True
    ):
        x = sample((3, 4, 2, 5, 4), dtype)
        got, kept = on_gpu(
            lambda x, s=s, axes=axes: (getattr(pb.fft, name)(x, s, axes, norm), x), x
        )
        assert_near(got, getattr(np.fft, name)(x, s, axes, norm), 30 * np.finfo(dtype).eps)
        assert np.array_equal(kept, x)


@pytest.fixture(scope="module")
def headers():
    """They come with the libraries, which are too large for every run of the tests."""
    texts, wanted = [], r"cublas_api|cusolverDn|cusolver_common|cufft|library_types"
    for name in ("cublas", "cusolver", "cufft", "cuda-runtime"):
        try:
            files = metadata.files(f"nvidia-{name}")
        except metadata.PackageNotFoundError:
            pytest.skip(f"nvidia-{name} is not installed; `make test-cuda` installs it")
        texts += [x.read_text() for x in files if re.fullmatch(rf"({wanted})\.h", x.name)]
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(texts), flags=re.DOTALL)


def parameters(headers, name):
    listed = re.search(rf"API\s+{name}\s*\(([^)]*)\)", headers)[1].split(",")
    return [re.fullmatch(r"\s*(.*?)\s*(\w+)(\[\])?\s*", x, re.DOTALL).groups() for x in listed]


def test_prototypes_are_those_of_the_headers(headers):
    from pullback._runtime.cuda.libraries import PROTOTYPES

    def kind(type_, _, brackets):
        if "*" in type_ or brackets or type_.endswith(("Handle_t", "Params_t", "Stream_t")):
            return "p"
        known = {"int64_t": "l", "long long int": "l", "size_t": "z", "signed char": "c"}
        if type_ not in (*known, "int", "cufftHandle"):
            assert re.search(rf"typedef enum[^;]*\}}\s*{type_}\s*;", headers), type_
        return known.get(type_, "i")

    for name, kinds in PROTOTYPES.items():
        assert kinds.replace(" ", "") == "".join(kind(*x) for x in parameters(headers, name)), name


def test_numbers_are_those_of_the_headers(headers):
    from pullback._runtime.cuda.libraries import LibraryEnum

    for name, value in LibraryEnum.__members__.items():
        assert int(re.search(rf"\b{name}\s+=?\s*(-?\w+)", headers)[1], 0) == value, name


def test_the_stand_ins_take_their_arguments_in_the_order_of_the_headers(headers):
    from cuda_shim.libraries import PROTOTYPES, stand_in

    for name in (name for name in PROTOTYPES if "bufferSize" not in name):
        theirs, (function, implied) = (
            [x[1].lower() for x in parameters(headers, name)],
            stand_in(name),
        )
        if name.startswith("cusolverDnX"):
            function, implied, theirs = implied[0], [], theirs[2:-5]
        ours = [x for x in inspect.signature(function).parameters if x != "direction"]
        assert ours[len(implied) :] == [x for x in theirs if x != "direction"], name
