"""Fourier transforms against NumPy's, and their derivatives against the matrices that they are."""

import itertools

import numpy as np
import pytest
from numerics import close, normal

import pullback as pb

ONE = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
SEVERAL = ["fftn", "ifftn", "rfftn", "irfftn"]
NORMS = ["backward", "ortho", "forward"]


@pytest.fixture(autouse=True)
def _on_numpy():
    with pb.config(compile="never"):
        yield


def sample(name, *shape, seed=0):
    x = normal(seed, *shape)
    return x if name in ("rfft", "ihfft", "rfftn") else x + 1j * normal(seed + 1, *shape)


def matrix_of(f, x):
    """The real matrix of a linear function, whose arrays are seen as real numbers."""
    basis = np.eye(x.view(float).size).view(x.dtype).reshape(-1, *x.shape)
    return np.stack([reals(f(e)) for e in basis], axis=1)


def reals(x):
    return np.ascontiguousarray(x).view(float).ravel()


def check(name, x, run=lambda f: f, **options):
    def ours(x):
        return getattr(pb.fft, name)(x, **options)

    def theirs(x):
        return getattr(np.fft, name)(x, **options)

    want = theirs(x)
    tangent = sample(name, *x.shape, seed=2)
    cotangent = sample("fft" if np.iscomplexobj(want) else "rfft", *want.shape, seed=4)
    (value, pushed), (pulled,) = run(
        lambda x, t, c: (pb.jvp(ours, (x,), (t,)), pb.vjp(ours, x)[1](c))
    )(x, tangent, cotangent)
    assert (value.dtype, pulled.dtype, pulled.shape) == (want.dtype, x.dtype, x.shape)
    close(value, want)
    close(pushed, theirs(tangent))
    close(reals(pulled), matrix_of(theirs, x).T @ reals(cotangent))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ONE)
def test_one_axis(name, norm):
    for n, axis in itertools.product([None, 1, 2, 3, 4, 9, 12], [0, -1]):
        check(name, sample(name, 4, 5), n=n, axis=axis, norm=norm)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", SEVERAL)
def test_several_axes(name, norm):
    for s, axes in [
        (None, None),
        (None, (2, 0)),
        ((5, 2), (0, 1)),
        ((2, 7), (-1, 1)),
        ((-1, 3, -1), (1, 2, 0)),
    ]:
        check(name, sample(name, 2, 3, 4), s=s, axes=axes, norm=norm)


def test_lengths_without_axes_are_for_the_last_axes():
    x = sample("fftn", 2, 3, 4)
    close(pb.fft.fftn(x, s=(2, 5)), np.fft.fftn(x, s=(2, 5), axes=(1, 2)))
    close(pb.fft.fftn(x, axes=()), x)


@pytest.mark.parametrize("name", ONE + SEVERAL)
def test_compiled(name):
    options = {"n": 7, "axis": 0} if name in ONE else {"s": (2, 7), "axes": (1, 0)}
    with pb.config(compile="always"):
        check(name, sample(name, 5, 3), pb.jit, **options)


@pytest.mark.parametrize("name", ONE + SEVERAL)
def test_vmap_and_higher_orders(name):
    f, x = getattr(pb.fft, name), sample(name, 3, 2, 5)
    close(pb.vmap(f, 1, 1)(x), np.stack([getattr(np.fft, name)(x[:, i]) for i in range(2)], 1))
    pb.testing.check_grads(lambda x: pb.abs(pb.vmap(f)(x * x / 4)) ** 2, (x,), order=2)


def test_third_order():
    def f(x):
        return pb.fft.irfft(pb.fft.rfft(x) ** 3, n=5)

    pb.testing.check_grads(f, (normal(0, 5) / 2,), order=3)


@pytest.mark.parametrize("name", ONE + SEVERAL)
def test_types(name):
    f, x = getattr(pb.fft, name), np.arange(6)
    real = name in ("irfft", "hfft", "irfftn")
    for dtype in (pb.int32, pb.float16, pb.bfloat16, pb.float32):
        y = f(x.astype(dtype))
        assert y.dtype == np.asarray(y).dtype == (pb.float32 if real else pb.complex64)
        close(y, getattr(np.fft, name)(x), 1e-5, 1e-5)
    assert pb.grad(lambda x: pb.sum(pb.abs(f(x))))(x.astype(np.float32)).dtype == pb.float32


def test_empty_batches_and_inputs(tier):
    assert np.asarray(pb.fft.rfft(pb.zeros((0, 6)))).shape == (0, 4)
    close(pb.fft.fft(pb.zeros(0), n=3), np.zeros(3))


@pytest.mark.parametrize("n", [1, 2, 5, 8])
def test_frequencies_and_shifts(n):
    for name in ("fftfreq", "rfftfreq"):
        assert getattr(pb.fft, name)(n).dtype == pb.float32
        close(getattr(pb.fft, name)(n, d=0.3, dtype=pb.float64), getattr(np.fft, name)(n, 0.3))
    x = normal(0, n, 3)
    for name, axes in itertools.product(["fftshift", "ifftshift"], [None, 0, (-1,), (1, 0)]):
        close(getattr(pb.fft, name)(x, axes=axes), getattr(np.fft, name)(x, axes))


def test_errors():
    x = pb.ones((2, 1))
    for kind, message, call in [
        (ValueError, "fft: .* at least 1 point, not 0", lambda: pb.fft.fft(x, n=0)),
        (ValueError, r"irfft: .* not 0 \(given shape \(2, 1\)", lambda: pb.fft.irfft(x)),
        (ValueError, "hfft: norm must be", lambda: pb.fft.hfft(x, norm="unit")),
        (TypeError, "ifft: n must be an integer", lambda: pb.fft.ifft(x, n=2.0)),
        (TypeError, "rfft: not defined for complex64", lambda: pb.fft.rfft(x * 1j)),
        (IndexError, "fft: axis -1 is out of bounds", lambda: pb.fft.fft(1.0)),
        (ValueError, "fftn: .* differ in length", lambda: pb.fft.fftn(x, s=(2,), axes=(0, 1))),
        (ValueError, "fftn: .* repeats an axis", lambda: pb.fft.fftn(x, axes=(0, 0))),
        (ValueError, "rfftn: needs an axis", lambda: pb.fft.rfftn(x, axes=())),
        (ValueError, "fftfreq: needs at least 1", lambda: pb.fft.fftfreq(0)),
        (TypeError, "rfftfreq: dtype must", lambda: pb.fft.rfftfreq(2, dtype=pb.int32)),
    ]:
        with pytest.raises(kind, match=message):
            call()
