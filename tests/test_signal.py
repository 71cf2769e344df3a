"""`pb.signal`, the cosine transforms and `pb.ndimage` against SciPy."""

import itertools

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal

import pullback as pb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 41))
Z = X + 1j * X[::-1]
MODES = "full", "same", "valid"


def close(got, want, tolerance=1e-12):
    np.testing.assert_allclose(np.asarray(got), want, tolerance, tolerance, strict=True)


def agree(name, *args, **options):
    ours, theirs = getattr(pb.signal, name), getattr(scipy.signal, name)
    close(ours(*args, **options), theirs(*args, **options))


@pytest.mark.parametrize("name", pb.signal.windows.__all__)
def test_windows(name):
    parameters = {"gaussian": [1.5], "general_cosine": [[0.3, 0.5]], "kaiser": [14, 650]}
    parameters["tukey"] = [0, 0.4, 2]
    for window in [(name, p) for p in parameters.get(name, [])] or [name]:
        for n, periodic in itertools.product((1, 6, 7), (False, True)):
            got = pb.signal.get_window(window, n, periodic, dtype=pb.float64)
            close(got, scipy.signal.get_window(window, n, periodic))


@pytest.mark.parametrize("mode", MODES)
def test_convolution(mode):
    pairs = [(X[0, :9], X[1, :4]), (Z[0, :4], Z[1, :7]), (X[:, :5], Z[:1, :2])]
    for (a, b), method in itertools.product(pairs, ("direct", "fft")):
        agree("convolve", a, b, mode, method)
        agree("correlate", a, b, mode, method)
    for a, b in [(X[:, :6], X[:, :3]), (X[:1, :6], X[:, :3]), (X[:, :3], X[:1, :6])]:
        agree("fftconvolve", a, b, mode, -1)
    image = Z[0, :20].reshape(4, 5)
    for boundary, kernel in itertools.product(
        ("fill", "wrap", "symm"), (Z[:, :3], Z[:, :15].reshape(5, 6))
    ):
        agree("convolve2d", image, kernel, mode, boundary, 0.5)
        if kernel.size < image.size or mode != "valid":  # there SciPy conjugates the wrong one
            agree("correlate2d", image, kernel, mode, boundary)


def test_integers_stay_exact_by_fft():
    for high in (100, 2**29):
        a, b = RNG.integers(-high, high, (2, 9))
        assert pb.signal.convolve(a, b, method="fft").tolist() == np.convolve(a, b).tolist()


def test_only_long_filters_take_the_fft():
    def by_fft(n, m):
        x = pb.concat([pb.asarray([np.nan]), pb.ones(n - 1)])
        return bool(pb.isnan(pb.signal.convolve(x, pb.ones(m))[-1]))

    assert by_fft(2000, 2000) and not by_fft(2000, 5)


@pytest.mark.filterwarnings("ignore:Input data is complex")
@pytest.mark.parametrize(
    "x, options",
    [
        (X, {}),
        (X, {"nperseg": 7, "fs": 3.0, "scaling": "psd", "boundary": "odd"}),
        (X.T, {"axis": 0, "noverlap": 5, "nfft": 11, "boundary": "constant", "detrend": "linear"}),
        (Z, {"window": ("tukey", 0.3), "boundary": "even", "padded": False}),
        (X, {"window": np.arange(1.0, 9), "boundary": None, "detrend": "constant"}),
        (X[0], {"nperseg": 3, "noverlap": -6, "return_onesided": False}),
    ],
)
def test_stft_and_its_inverse(x, options):
    options = {"nperseg": 8} | options
    want = scipy.signal.stft(x, **options)
    for pair in zip(pb.signal.stft(x, **options), want, strict=True):
        close(*pair)
    if options.get("noverlap", 0) >= 0:
        shared = {"fs", "window", "nperseg", "noverlap", "nfft", "scaling"} & options.keys()
        inverse = {name: options[name] for name in shared} | {"input_onesided": x is not Z}
        inverse |= {"freq_axis": 0} if "axis" in options else {}
        times, signal = pb.signal.istft(want[2], **inverse)
        close(signal, scipy.signal.istft(want[2], **inverse)[1])
        close(times, np.arange(max(signal.shape)) / options.get("fs", 1))


@pytest.mark.parametrize("kind", [1, 2, 3, 4])
def test_cosine_transforms(kind):
    for name, (n, norm) in itertools.product(
        ("dct", "idct"), [(2, None), (5, "ortho"), (8, "forward"), (1 + (kind == 1), "ortho")]
    ):
        close(*(getattr(m, name)(X[:, :6], kind, n, norm=norm) for m in (pb.fft, scipy.fft)))
    close(*(m.dctn(X, kind, (3, -1), orthogonalize=True) for m in (pb.fft, scipy.fft)))
    close(*(m.dct(Z, kind) for m in (pb.fft, scipy.fft)))
    close(*(m.idctn(X.astype("f"), kind, axes=0) for m in (pb.fft, scipy.fft)), 1e-6)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize(
    "mode", ["constant", "grid-constant", "nearest", "mirror", "reflect", "wrap", "grid-wrap"]
)
def test_map_coordinates(order, mode):
    def check(x, points, **options):
        options |= {"order": order, "mode": mode, "cval": 2.0}
        close(*(m.map_coordinates(x, points, **options) for m in (pb.ndimage, scipy.ndimage)))

    line = np.arange(-45, 65, 0.25)[None]
    check(X[0, :20], line)
    check(X[:1, :20], np.vstack([line / 9, line]), prefilter=False)
    if order == 1:
        check(RNG.integers(0, 256, 20, "uint8"), line)


def test_linear_interpolation_has_its_slope_at_the_last_sample():
    def f(at):
        return pb.ndimage.map_coordinates(pb.asarray([0.0, 1.0, 4.0]), at, order=1).sum()

    assert pb.grad(f)(pb.asarray([[0.0, 2.0, 2.5]])).tolist() == [[1, 3, 0]]


@pytest.mark.parametrize(
    "text, problem",
    [
        ("signal.convolve(X, X[0])", "number of axes"),
        ("signal.convolve(X, X.T, 'valid')", "at least as large"),
        ("signal.fftconvolve(X, X.T, axes=1)", "do not broadcast"),
        ("signal.correlate(X, X, method='fast')", "method must be"),
        ("signal.convolve2d(X, X, fillvalue=1j)", "fillvalue must be"),
        ("signal.correlate2d(X, X, fillvalue=[1, 2])", "fillvalue must be"),
        ("signal.get_window('hanning', 4)", "no window 'hanning'"),
        ("signal.get_window('kaiser', 4)", "missing .* 'beta'"),
        ("signal.windows.hann(-1)", "negative"),
        ("signal.stft(X)", "nperseg=256 is more than the 41"),
        ("signal.stft(X, nperseg=8, noverlap=8)", "noverlap=8 must be less"),
        ("signal.stft(X, nperseg=8, nfft=4)", "nfft=4"),
        ("signal.stft(X, window=X[0, :4], nperseg=8)", "window has 4 samples"),
        ("signal.istft(Z.T, noverlap=0)", "NOLA"),
        ("fft.dct(X, 5)", "type must be"),
        ("fft.dct(X, 1, 1)", "2 or more points"),
        ("ndimage.map_coordinates(X, X[:1])", "a position for each axis"),
        ("ndimage.map_coordinates(X, X, order=2)", "order must be"),
        ("ndimage.map_coordinates(X, X, cval=1j)", "cval must be"),
        ("ndimage.map_coordinates(X, X, cval=X[0])", "cval must be"),
    ],
)
def test_bad_input(text, problem):
    with pytest.raises(ValueError, match=problem):
        pb.realize(eval(f"pb.{text}"))


def test_an_empty_tuple_is_a_window_without_samples():
    with pytest.raises(ValueError, match="stft: nperseg must be positive, not 0"):
        pb.signal.stft(pb.ones(300), window=())
