"""NumPy's less common functions against NumPy. tests/operations has their derivatives."""

import math
import pickle

import numpy as np
import pytest

import pullback as pb

RNG = np.random.default_rng(0)
ARRAYS = {
    "v": RNG.normal(size=7),
    "w": RNG.normal(size=7),
    "k": RNG.normal(size=4),
    "m": RNG.normal(size=(4, 7)),
    "z": RNG.normal(size=(3, 7)) + 1j * RNG.normal(size=(3, 7)),
    "i": np.array([3, -1, 4, 1, 5, 4, 2]),
    "t": np.array([0, 0.1, 0.5, 0.6, 1.5, 2, 4]),
    "gaps": np.array([[1, np.nan, 3, 8], [np.nan, 2, np.nan, -np.inf], [5, 4, 0.5, 7]]),
    "void": np.array([[np.nan, np.nan], [1, np.nan]]),
}
CASES = """
    [xp.convolve(a, b, mode) for a in (v, k) for b in (k, v[:6]) for mode in MODES]
    [xp.correlate(a, b, mode) for a in (z[0], k) for b in (k, z[1], z[1, :6]) for mode in MODES]
    xp.convolve(i, [1, 2]), xp.convolve(i > 3, i < 0), xp.convolve(2, v), xp.convolve(v, [0.1, 0.2])
    xp.gradient(m), xp.gradient(m, 0.1), xp.gradient(m, 2, t, edge_order=2)
    xp.gradient(z, t, axis=1)
    xp.gradient(v, 0.3, edge_order=2), xp.gradient(v[:2]), xp.gradient(v[:2], t[:2])
    xp.unwrap(9 * m, axis=0), xp.unwrap(9 * v, 8), xp.unwrap(i, period=4), xp.unwrap(v[:0])
    xp.geomspace(k[0], 9 * k[0], 5), xp.geomspace(-abs(k), -3, 3, False), xp.geomspace(t[1], 2, 1)
    xp.corrcoef(m), xp.corrcoef(v, w), xp.corrcoef(m, rowvar=False), xp.corrcoef(z), xp.corrcoef(v)
    [xp.digitize(t, b, r) for b in (t[1:5], t[::-1], [0.1], [], [2, 2]) for r in (False, True)]
    xp.digitize(gaps, [1, 3]), xp.digitize(i, [1.5, 4])
    xp.histogram2d(v, w, 3), xp.histogram2d(v, w, [2, t], density=True, weights=t)
    xp.histogram2d(v, t, (2, 3), [(-1, 1), (0, 2)])
    xp.polyval([0.1, 0.2], v), xp.polyval(i, i), xp.polyval(m, v), xp.polyval(xp.tile(v, 5), k / 9)
    xp.polyder(v, 2), xp.polyder(i), xp.polyder(k, 5), xp.polyint(v), xp.polyint(k, 2, [0.1, 2])
    xp.vander(v), xp.vander(i, 3, True), xp.vander(v, 0)
    xp.polyfit(t, m.T, 2, w=t + 1, cov=True), xp.polyfit(t, v, 1, cov="unscaled")
    xp.polyfit(t, v, 3, full=True)[:2], xp.polyfit(t, z[0], 0), xp.polyfit(t, v, 2, cov=True)
    xp.fmax(gaps, 2), xp.fmin(gaps, gaps[::-1]), xp.isposinf(gaps), xp.isneginf(gaps), xp.sinc(z)
    xp.degrees(v), xp.radians(v), xp.around(v, 1), xp.select([i > 3, i > 0], [1, i], -7)
    xp.block([[m, m[:, :1]], [v, 2]]), xp.block([v, 1]), xp.block([[[k]]]), xp.block(m)
    xp.atleast_3d(v, m, v[0]), xp.dstack([v, w]), xp.hsplit(v, [2]), xp.vsplit(m, 2)
    [xp.rot90(m[None], turns, (2, 1)) for turns in range(-1, 4)]
    [xp.delete(m, at, 1) for at in (-1, [0, 0, 3], slice(1, None, 2), i > 3, [])], xp.delete(m, 9)
    xp.insert(m, 1, k, 1), xp.insert(m, [1], m[:, :2], 1), xp.insert(v, [7, -1, 0, 0], k)
    xp.insert(m, 4, 0.1, 0), xp.insert(v, 2, k), xp.insert(v, slice(0, 4), 1), xp.insert(m, 3, 1)
    xp.union1d(i, [9, 1]), xp.intersect1d(t, [0.1, 7]), xp.setdiff1d(t, [0.1]), xp.setdiff1d(i, [4])
    xp.indices((2, 3)), xp.indices((2, 3), sparse=True), m[xp.ix_([3, 0], i > 3)]
    xp.ogrid[:2, 1:9:3], xp.ogrid[1:4]
    [xp.tril_indices(n, d, c) for n, c in SHAPES for d in (-6, -1, 0, 2, 6)]
    [xp.triu_indices(n, d, c) for n, c in SHAPES for d in (-6, -1, 0, 2, 6)]
    xp.tril_indices_from(m, 1), xp.triu_indices_from(m), xp.diag_indices(2, 3), xp.tri(2, 3, 1, int)
    xp.diag_indices_from(void), xp.lexsort((v, i)), xp.lexsort((m, m > 0), 0)
    xp.ravel_multi_index((i + 1, 2), (7, 3))
    xp.ravel_multi_index((i, i), (2, 3), ("clip", "wrap"), "F")
    [f(x, a) for f in (xp.nanvar, xp.nanstd, xp.nanprod) for x in (gaps, void) for a in (None, 1)]
    xp.nanvar(z, ddof=1), xp.nanstd(void, 0, ddof=1, keepdims=True), xp.nancumsum(gaps)
    xp.nanargmin(gaps, 0), xp.nanargmax(gaps), xp.nanmedian(void, 1), xp.nanmedian(m, keepdims=True)
    [xp.nanpercentile(gaps[:, :3], [0, 40, 100], 1, method=x, keepdims=True) for x in METHODS]
    xp.add.outer(m, k), xp.less.outer(v, w), xp.power.outer(t, i[2:]), xp.fmax.outer(0.1, v)
    xp.add.reduce(m), xp.multiply.reduce(m, None), xp.maximum.reduce(m, 1, keepdims=True, initial=1)
    xp.subtract.reduce(m, 1), xp.hypot.reduce(m, (0, 1)), xp.fmin.reduce(gaps)
    xp.logaddexp.reduce(v)
    xp.bitwise_and.reduce(i[:0]), xp.minimum.reduce(v[:0], initial=2), xp.logical_xor.reduce(i)
    xp.add.reduce(i > 0), xp.logical_or.reduce([i > 4, i < 0]), xp.bitwise_or.reduce(i)
    xp.add.accumulate(i > 0), xp.divide.accumulate(m, 1), xp.logical_and.accumulate(i + 1)
    xp.maximum.accumulate(gaps, 1), xp.fmax.accumulate(gaps), xp.subtract.accumulate(v[:1])
    xp.fft.ifft2(z, (2, 8)), xp.fft.rfft2(m, norm="ortho"), xp.fft.irfft2(z, axes=(1, 0))
    xp.vectorize(lambda a, b: (a * b, a + 1))(m[:, :1], v)
    xp.vectorize(lambda a, b: a - b)(v, b=w)
    xp.vectorize(xp.convolve, excluded={2}, signature="(n),(m)->(k)")(m[:, None], m[:2], "same")
    xp.apply_along_axis(lambda x, c: c * xp.outer(x, x), 0, m, 2), xp.apply_along_axis(xp.sum, 1, m)
"""
NAMES = {"MODES": ["full", "same", "valid"], "METHODS": ["linear", "lower", "higher", "nearest"]}
NAMES["SHAPES"] = [(3, 5), (5, 2), (0, 2), (2, 0)]
TENSORS = {name: pb.asarray(x) for name, x in ARRAYS.items()}


def assert_same(got, want):
    if isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_allclose(np.asarray(got), want, 1e-11, 1e-12, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("text", [line.strip() for line in CASES.strip().splitlines()])
def test_values_and_types(text):
    assert_same(eval(text, NAMES | TENSORS | {"xp": pb}), eval(text, NAMES | ARRAYS | {"xp": np}))


@pytest.mark.parametrize(
    "text, problem",
    [
        ("convolve(m, v)", "convolve: needs 0 to 1 axis"),
        ("correlate(v, v[:0])", "correlate: an operand is empty"),
        ("gradient(v[:2], edge_order=2)", "needs 3 samples"),
        ("gradient(v, k)", "spacing of shape"),
        ("geomspace(-1, 1)", "same sign"),
        ("digitize(v, w)", "rise or fall"),
        ("polyfit(v, k, 1)", "polyfit: x must be a vector"),
        ("select([i], [v])", "must be bool"),
        ("block([[v], v])", "different depths"),
        ("block([m, v])", "block: "),
        ("delete(v, 7)", "out of"),
        ("insert(v, 8, 0)", "insert: an index is out of bounds"),
        ("ravel_multi_index([i], (9,))", "out of bounds"),
        ("nanargmax(void, 1)", "nothing but NaN"),
        ("nanquantile(v, 1.5)", "from 0 to 1"),
        ("subtract.reduce(m, None)", "the order matters"),
        ("maximum.reduce(v[:0])", "maximum.reduce: .* no elements"),
        ("less.reduce(v)", "not defined"),
        ("vectorize(pb.dot, signature='(n),(n)->()')(v, k)", r"does not fit \(n\)"),
        ("vectorize(lambda x: x * k)(v)", "does not fit|no signature"),
        ("fft.fft2(v)", "fft2: axis -2"),
    ],
)
def test_bad_input(text, problem):
    with pytest.raises((ValueError, TypeError, IndexError), match=problem):
        pb.realize(eval(f"pb.{text}", TENSORS | {"pb": pb}))


def test_derivatives_of_sinc_at_and_near_0():
    x, f = np.array([0, 1e-9, 0.01, 0.4, 0.7, 1, 2.5]), pb.sinc
    s, weights = np.polynomial.legendre.leggauss(30)
    for order in range(1, 8):  # sinc(x) is the mean of cos(pi * x * s) for s from -1 to 1
        f = lambda x, f=f: pb.jvp(f, (x,), (pb.ones_like(x),))[1]  # noqa: E731
        terms = s**order * np.cos(np.pi * np.outer(x, s) + order * np.pi / 2)
        np.testing.assert_allclose(f(pb.asarray(x)) / np.pi**order, terms @ weights / 2, 0, 1e-14)


def test_derivatives_at_special_points():
    assert pb.grad(pb.cbrt)(0.0).item() == math.inf
    for f in (lambda x: pb.cbrt(x**3), lambda x: pb.cbrt(x) ** 3, pb.grad(pb.cbrt)):
        assert not pb.isfinite(pb.grad(f)(0.0)) and not pb.isfinite(pb.jvp(f, (0.0,), (1.0,))[1])
    assert pb.grad(lambda x: pb.where(x > 0, pb.cbrt(x), 0))(0.0).item() == 0
    assert pb.grad(pb.cbrt)(-8.0).item() == pytest.approx(1 / 12)
    assert pb.grad(lambda x: pb.fmod(x, 2.0))(0.0).item() == 1
    slopes = pb.grad(lambda x: pb.nanstd(x, 1)[1] + pb.nanmedian(x, 1)[1])(TENSORS["void"])
    assert slopes.tolist() == [[0, 0], [1, 0]]


def test_cube_roots_of_cubes_are_exact():
    for dtype in (pb.float32, pb.float64):
        x = pb.arange(-250, 251, dtype=dtype)
        assert pb.array_equal(pb.cbrt(x * x * x), x)


def test_a_write_to_a_turned_part_lands():
    x = pb.zeros((2, 2))
    pb.rot90(x)[0, 0] = 1
    pb.hsplit(x, 2)[0][1] = 2
    pb.atleast_3d(x)[0, 0] = 3
    assert x.tolist() == [[3, 1], [2, 0]]


def in_numpy(x):
    smooth = np.convolve(np.sinc(x), np.array([0.25, 0.5, 0.25]), "same")
    steps = np.apply_along_axis(lambda line: line - np.mean(line), 0, np.gradient(smooth)[:, None])
    return np.maximum.accumulate(steps) + np.nanstd(np.add.outer(x, x))


def with_branch(x):
    return np.vectorize(lambda a: a if a > 0 else a * a)(x)


def test_numpy_reaches_them():
    v = ARRAYS["v"]
    with pb.config(compile="never"):
        for f in (in_numpy, with_branch):
            assert_same(pb.jit(pb.script(f))(v), f(v))

        def g(x):
            return np.polyval(np.cbrt(x), np.subtract.reduce(np.fft.fft2(np.vander(x)).real))

        assert_same(pb.jit(g)(v / 9), g(v / 9))


def test_they_pickle_by_their_public_names():
    assert b"_extras" not in pickle.dumps(pb.sinc) and pickle.loads(pickle.dumps(pb.add)) is pb.add


@pytest.mark.parametrize("f", [pb.quantile, pb.nanquantile])
def test_a_traced_quantile_out_of_range_names_q(f):
    with pytest.raises(ValueError, match="q must be from 0 to 1"):
        pb.jit(f)(pb.arange(3.0), pb.asarray(2.0)).item()
