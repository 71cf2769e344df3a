"""The native Fourier transforms, beside NumPy's in a higher precision."""

import numpy as np
import pytest

import pullback as pb

# Every radix, primes on both sides of the switch to Bluestein's, and folded lengths of each kind.
LENGTHS = [*range(1, 19), 30, 43, 47, 49, 64, 94, 105, 128, 131, 256, 262, 1000, 1009, 2018, 4096]
LONG = [8 * 1031, 16_384, 10_007, 20_014, 3**9, 2 * 47 * 211]
NORMS = ["backward", "ortho", "forward"]


def make(shape, dtype):
    x = np.random.default_rng(shape).standard_normal((*shape, 2)) @ [1, 1j]
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


def find_error(got, wanted):
    """In units of the type's precision, as a root mean square."""
    got = np.asarray(got)
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted) / np.finfo(got.dtype).eps


def widen(x):
    return x.astype(np.clongdouble if x.dtype.kind == "c" else np.longdouble)


def transform_all(xp, z, n, norm):
    fft = xp.fft
    forth, back = fft.fft(z, norm=norm), fft.ifft(z, norm=norm)
    return forth, back, fft.rfft(z.real, norm=norm), fft.irfft(z[..., : n // 2 + 1], n, norm=norm)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(("lines", "lengths"), [(1, LENGTHS + LONG), (3, LONG), (35, LENGTHS)])
def test_any_length_is_right_to_a_few_roundings(dtype, lines, lengths):
    with pb.config(compile="always", threads=3):
        for n in lengths:
            z, norm = make((lines, n), dtype), NORMS[n % 3]
            found = pb.realize(transform_all(pb, pb.asarray(z), n, norm))
            for got, wanted in zip(found, transform_all(np, widen(z), n, norm), strict=True):
                assert find_error(got, wanted) < 4, n


@pytest.mark.parametrize("shape", [(5, 7), (2, 47, 20), (3, 1, 6, 33), (64, 300), (3, 9000)])
@pytest.mark.parametrize("axes", [None, (0,), (-2, -1), (-1, 0)])
def test_several_axes(shape, axes):
    def transform(xp, z):
        sides = None if axes is None else [z.shape[axis] for axis in axes]
        forth, back = xp.fft.fftn(z, axes=axes), xp.fft.ifftn(z, axes=axes)
        return forth, back, xp.fft.rfftn(z.real, axes=axes), xp.fft.irfftn(z, sides, axes)

    z = make(shape, "complex64")
    for got, wanted in zip(
        pb.jit(lambda z: transform(pb, z))(z), transform(np, widen(z)), strict=True
    ):
        assert find_error(got, wanted) < 4


@pytest.mark.parametrize("n", [6, 7, 47, 94, 1024, 1031])
def test_the_ends_of_a_real_spectrum_are_real_and_their_imaginary_parts_are_not_read(n):
    x = make((2, n), "float32")
    spectrum = np.array(pb.jit(pb.fft.rfft)(x))
    ends = [0] if n % 2 else [0, -1]
    assert not spectrum.imag[:, ends].any()
    spectrum.imag[:, ends] = np.nan
    assert find_error(pb.jit(lambda z: pb.fft.irfft(z, n))(spectrum), x) < 6


def test_a_nan_stays_in_its_line():
    z = make((19, 12), "complex64")
    z[17, 3] = np.nan
    spoilt = np.isnan(pb.jit(pb.fft.fft)(z))
    assert spoilt[17].all() and spoilt.sum() == 12


def test_one_code_serves_every_length_inside_a_loop():
    def diffuse(xp, u):
        return xp.fft.irfft(xp.fft.rfft(u) / (1 + xp.arange(len(u) // 2 + 1)), len(u))

    def step(_, u):
        spectrum = pb.fft.rfft(u)
        return pb.fft.irfft(spectrum / (1 + pb.arange(spectrum.shape[0])), u.shape[0])

    f = pb.compile(lambda u: pb.fori_loop(0, 2, step, u), pb.Spec(("n",), pb.float64))
    f(make((64,), "float64"))
    for n in (5, 200, 1009, 9000):
        u = make((n,), "float64")
        with pb.profile() as profile:
            got = f(u)
        assert find_error(got, diffuse(np, diffuse(np, u))) < 8
        assert n == 5 or profile.compilations == 0
