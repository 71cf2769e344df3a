"""Each array function against NumPy or SciPy: values, types, derivatives and batching."""

import types
import warnings

import numpy as np
import pytest
import scipy.special

import pullback as pb


def _topk(x, k, axis=-1, largest=True):
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


SPECIAL = ("erf", "erfc", "erfinv", "gammaln", "digamma", "logsumexp")
reference = types.SimpleNamespace(
    **vars(np), **{name: getattr(scipy.special, name) for name in SPECIAL}, topk=_topk
)

UNARY = """abs acos angle asin asinh atan atanh ceil conj copy cos cosh deg2rad digamma erf erfc
    erfinv exp exp2 expm1 flip floor gammaln imag isfinite isinf isnan logical_not matrix_transpose
    nan_to_num negative ones_like positive rad2deg ravel real reciprocal round sign signbit sin sinh
    sort square tan tanh transpose tril triu trunc zeros_like argsort cumsum cumprod diff diagonal
    trace trapezoid atleast_2d"""
BINARY = """add subtract multiply divide floor_divide remainder divmod maximum minimum atan2 hypot
    copysign logaddexp equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_xor isclose kron outer inner vecdot append broadcast_arrays"""
REDUCTIONS = """sum prod max min mean var std any all count_nonzero logsumexp median ptp average
    nansum nanmean nanmax nanmin"""

# x has the shape (2, 3, 4), m has (3, 4) and v has (4,). Their elements lie between -1 and 1.
EXPRESSIONS = [
    *(f"xp.{name}(x)" for name in UNARY.split()),
    *(f"xp.{name}(x * x + 1.1)" for name in ("sqrt", "log", "log1p", "log2", "log10", "acosh")),
    *(f"xp.{name}(x, v)" for name in BINARY.split()),
    *(
        f"xp.{name}(x{arguments})"
        for name in REDUCTIONS.split()
        for arguments in ("", ", 1", ", axis=(2, 0), keepdims=True")
    ),
    *(f"x ** {n}" for n in (-3, -2, -1, 0, 1, 2, 2.0, 3, 4, 5)),
    *(
        f"xp.pad(m, ((1, 7), (9, 0)), mode={mode!r})"
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    ),
    *(
        f"xp.quantile(x, [0, 0.3, 0.75, 1], (0, 2), method={method!r}, keepdims=True)"
        for method in ("linear", "lower", "higher", "nearest", "midpoint")
    ),
    *(
        f"xp.linalg.vector_norm(x, axis=(0, 2), ord={order})"
        for order in (0, 1, 2, 3, -1, 0.5, "xp.inf", "-xp.inf")
    ),
    *"""
    abs(x) ** v, 2 ** x, 1 - x, 3 / x, 0.7 % x, 5 // x, -x, +x
    xp.clip(x, -0.5, v), xp.clip(x, None, 0.2), x.clip(min=0), xp.where(x > 0, x, v)
    xp.round(x, 2), xp.round(x * 1000, -1)
    xp.var(x, 1, ddof=1), xp.std(x, axis=0, correction=0.5), xp.average(x, 2, v * v)
    xp.average(x, (2, 1), abs(m.T), keepdims=True), xp.percentile(x, 40, 1)
    xp.argmax(x), xp.argmin(x, 1), xp.argmax(x, keepdims=True), x.argmin(-1, keepdims=True)
    xp.cumulative_sum(x, axis=1, include_initial=True), xp.cumulative_prod(v), x.cumsum(0)
    xp.sort(x, 0), xp.sort(x, None), *xp.topk(x, 2), *xp.topk(x, 1, 1, largest=False)
    xp.searchsorted(xp.sort(v), x), xp.searchsorted(v, v, "right", xp.argsort(v)), xp.isin(x, x[0])
    x.reshape(-1, 2), x.reshape((4, 6)), x.T, x.mT, x.transpose(1, 2, 0), x.transpose((0, 2, 1))
    x.swapaxes(0, -1), xp.moveaxis(x, (0, 1), (2, 0)), xp.permute_dims(x, (-1, 0, 1)), x.flatten()
    xp.expand_dims(x, (0, -1)), x[:1, None].squeeze(), xp.squeeze(x[:1], 0), xp.flip(x, (0, 2))
    xp.concat([x, x[:, :1]], axis=1), xp.concatenate([x, v], axis=None), xp.stack([m, m * 2], -1)
    xp.vstack([m, v]), xp.hstack([m, m]), xp.hstack([v, v[0]]), xp.column_stack([m.T, v])
    *xp.split(x, 2, 2), *xp.split(v, [1, -1, 9]), *xp.array_split(x, 3, -1), *xp.unstack(x, axis=1)
    xp.tile(m, (2, 1, 3)), xp.tile(x, 2), xp.repeat(x, 2, 1), m.repeat([2, 0, 3], 0), m.repeat(2)
    xp.roll(x, 5), xp.roll(x, (1, -2), (0, 2)), xp.roll(x, 1, (1, 1)), xp.roll(v, xp.argmax(v))
    xp.pad(m, 1), xp.pad(m, (1, 2), constant_values=((1, 2), (3, 4))), xp.pad(v[:1], 3, "reflect")
    x @ m.T, m @ x.mT, x @ v, v @ x.mT, v @ v, x[:, None] @ x.mT, (x > 0) @ (m.T > 0)
    xp.dot(x, x.mT), m.dot(v), xp.dot(v[0], m), xp.vdot(m, m.T), xp.cross(x, m[None], axis=1)
    xp.tensordot(x, m), xp.tensordot(x, m, 0), xp.tensordot(x, m.T, ((2, 1), (0, 1)))
    xp.diag(v), xp.diag(v, -2), xp.diag(v, 1), xp.diag(m, 1), x.diagonal(-1, 2, 0), m.trace(9)
    xp.tril(x, -1), xp.triu(x, 2), *xp.meshgrid(v, m[:, 0], v), *xp.meshgrid(v, m, indexing="ij")
    xp.take(x, [[2, -1]], 1), x.take(7), xp.take_along_axis(x, xp.argsort(m, 0)[None], 1)
    xp.diff(x, 2, 1, prepend=0), xp.diff(x, append=x[..., :1]), xp.diff(x > 0), xp.diff(v, 9)
    xp.trapezoid(x, v), xp.trapezoid(x, dx=0.5, axis=0), xp.trapezoid(x, m, axis=-2)
    xp.interp(x, xp.sort(v), m[0]), xp.interp(x, xp.sort(v), m[0], 5, -5), xp.interp(x, [0], [1])
    xp.linspace(v, m, 5), xp.linspace(v, 2, 3, False, axis=1), xp.logspace(v[0], v[1], 4)
    xp.full((2, 4), v), xp.full_like(m, 3), xp.broadcast_to(v, (2, 4)), xp.asarray([v, v * v])
    *xp.unravel_index(xp.argmax(x), x.shape), xp.nan_to_num(xp.where(x > 0, x, xp.inf), posinf=2)
    """.strip().split("\n    "),
]
DATA_DEPENDENT = [
    "x[x > 0], x[:, m > 0], *xp.nonzero(x > 0), *xp.where(m > 0), xp.argwhere(x > 0)",
    "xp.flatnonzero(x > 0), xp.repeat(v, xp.argsort(v)), xp.repeat(m, xp.argmax(v), 1)",
    "*xp.unique(xp.concat([v, v[::2]]), True, True, True), xp.unique(xp.round(x))",
    "xp.bincount(xp.argmax(x, 1).ravel()), xp.bincount(xp.argsort(v) // 2, v, 5)",
]
SHAPES = (2, 3, 4), (3, 4), (4,)


def samples(seed, *batch):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-0.95, 0.95, (*batch, *shape)) for shape in SHAPES]


def evaluate(expression, xp, x, m, v):
    results = eval(f"[{expression}]", {"xp": xp, "x": x, "m": m, "v": v})
    return [part for r in results for part in (r if isinstance(r, tuple) else [r])]


def assert_same(got, want, rtol=1e-11):
    for mine, theirs in zip(got, want, strict=True):
        assert isinstance(mine, pb.Tensor)
        np.testing.assert_allclose(np.asarray(mine), theirs, rtol, 1e-14, strict=True)


@pytest.mark.parametrize("expression", EXPRESSIONS + DATA_DEPENDENT)
def test_values(expression):
    arrays = samples(0)
    got = evaluate(expression, pb, *map(pb.asarray, arrays))
    assert_same(got, evaluate(expression, reference, *arrays))


@pytest.mark.parametrize("expression", EXPRESSIONS + DATA_DEPENDENT)
def test_gradients(expression):
    def loss(xp, *arguments):
        results = [r for r in evaluate(expression, xp, *arguments) if r.dtype == np.float64]
        weighted = (r * np.cos(np.arange(r.size)).reshape(r.shape) for r in results)
        return sum((r.sum() for r in weighted), start=arguments[2].sum())

    arrays, directions, h = samples(1), samples(2), 1e-7
    gradients = pb.grad(lambda *xs: loss(pb, *xs), (0, 1, 2))(*map(pb.asarray, arrays))
    ahead, behind = (
        loss(reference, *(a + step * d for a, d in zip(arrays, directions, strict=True)))
        for step in (h, -h)
    )
    slope = sum(np.vdot(np.asarray(g), d) for g, d in zip(gradients, directions, strict=True))
    assert slope == pytest.approx((ahead - behind) / (2 * h), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_batching(expression):
    arrays = samples(3, 2)
    got = pb.vmap(lambda *xs: evaluate(expression, pb, *xs))(*map(pb.asarray, arrays))
    each = [evaluate(expression, reference, *row) for row in zip(*arrays, strict=True)]
    assert_same(got, [np.stack(parts) for parts in zip(*each, strict=True)])


@pytest.mark.parametrize("expression", DATA_DEPENDENT)
def test_sizes_that_depend_on_data_are_refused_under_vmap(expression):
    with pytest.raises(TypeError, match="vmap: a size depends on data"):
        pb.vmap(lambda *xs: evaluate(expression, pb, *xs))(*map(pb.asarray, samples(0, 2)))


@pytest.mark.parametrize("name", [*REDUCTIONS.split(), "argmax", "argmin", "sort", "cumsum"])
def test_infinities_and_nan(name):
    inf, nan = np.inf, np.nan
    x = np.array([[1, nan, 3], [-inf, -inf, -inf], [inf, 2, 1], [nan, nan, nan], [-inf, 0, inf]])
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        want = getattr(reference, name)(x, axis=1)
    assert_same([getattr(pb, name)(x, axis=1)], [want])


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16])
@pytest.mark.parametrize("name", ["mean", "var", "std", "logsumexp", "median", "nanmean"])
def test_half_types_round_once(name, dtype):
    x = np.random.default_rng(0).uniform(100, 300, 3000).astype(dtype)
    got = getattr(pb, name)(x)
    assert got.dtype == dtype
    want = getattr(reference, name)(x.astype(np.float64))
    assert got.item() == pytest.approx(want, rel=pb.finfo(dtype).eps)


def test_large_integers_are_not_rounded_to_the_default_float_first():
    times = np.array([0, 1, 3, 8]) + 1_700_000_000
    assert pb.var(times).dtype == pb.float32
    assert pb.var(times).item() == pytest.approx(np.var(times))
    assert pb.interp(times[1] + 1, times, [0, 1, 2, 3]).item() == 1.5
    assert pb.quantile(times, 0.5, method="lower").item() == times[1]
    assert pb.diff(np.array([5, 3], np.uint8), prepend=0).tolist() == [5, -2]
    assert pb.searchsorted(times, 1_700_000_002.5).item() == 2
    assert not pb.isclose(times[0], times[1], rtol=0)
    assert pb.isin(np.array([-1, 2**62 + 1]), np.array([2**64 - 1, 2**62], "u8")).sum() == 0


@pytest.mark.parametrize(
    "expression",
    [
        "xp.sum(x, 1), xp.mean(x), xp.var(x, 0), xp.std(x), xp.logsumexp(x, 2), xp.prod(v)",
        "xp.vecdot(x, v), xp.vdot(m, m), x @ v, xp.linalg.vector_norm(x), xp.trace(m)",
        "xp.round(x, 1), xp.angle(x), xp.expm1(x), xp.expm1(3 * x), x**3, abs(x), x.real, x.imag",
        "xp.sort(xp.round(x.real) + 1j * x.imag), xp.unique(xp.round(x)), xp.isin(x, x[1])",
        "xp.interp(x.real, xp.sort(v.real), v), xp.linspace(v[0], v[1], 4), xp.isclose(x, x[0])",
    ],
)
def test_complex_values(expression):
    arrays = [a + 1j * b for a, b in zip(samples(0), samples(1), strict=True)]
    got = evaluate(expression, pb, *map(pb.asarray, arrays))
    assert_same(got, evaluate(expression, reference, *arrays))


def test_logaddexp_at_ties_and_infinities():
    def f(p):
        return pb.logaddexp(p[0], p[1])

    tie = pb.asarray([800.0, 800.0], pb.float64)
    assert_same([pb.grad(f)(tie)], [np.array([0.5, 0.5])])
    assert_same([pb.hessian(f)(tie)], [np.array([[0.25, -0.25], [-0.25, 0.25]])])
    assert pb.grad(f)(pb.asarray([-np.inf, 1.0])).tolist() == [0, 1]
    assert pb.grad(f)(pb.asarray([np.inf, 1.0])).tolist() == [1, 0]
    special = np.array([-np.inf, 0, np.inf, np.nan])
    with np.errstate(all="ignore"):
        want = np.logaddexp(special[:, None], special)
    assert_same([pb.logaddexp(special[:, None], special)], [want])


@pytest.mark.parametrize("order", [0.5, 1, 2, 3, np.inf])
def test_norms_have_no_slope_at_the_origin(order):
    assert pb.grad(lambda x: pb.linalg.vector_norm(x, ord=order))(pb.zeros(2)).tolist() == [0, 0]


def test_descending_sort_is_stable():
    x = pb.asarray([1, 3, 1, np.nan, 3])
    assert pb.argsort(x, descending=True).tolist() == [3, 1, 4, 0, 2]
    assert pb.argsort(pb.asarray([0, 255, 0], pb.uint8), descending=True).tolist() == [1, 0, 2]


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_at_every_length(side):
    line = np.array([-np.inf, 0, 0, 0, 1, 2, 2, 5, np.inf, np.nan, np.nan])
    values = np.array([*line, -1, 1.5])
    for n in range(len(line) + 1):
        got = pb.searchsorted(line[:n], values, side)
        assert_same([got], [np.searchsorted(line[:n], values, side)])


def test_unique_keeps_nans_apart_only_in_the_standard_forms():
    x = np.array([[2, np.nan, 1], [2, np.nan, 2]])
    assert_same(pb.unique_all(x), np.unique_all(x))
    assert_same(pb.unique(x, return_counts=True), np.unique(x, return_counts=True))
    assert_same(pb.unique_all(x[:0]), np.unique_all(x[:0]))


def test_interp_is_exact_at_its_knots():
    knots, values = np.array([0.0, 1, 1, 3, 4]), np.array([0.1, 0.7, 1e30, np.inf, 0.3])
    at = np.array([-np.inf, 0, 1, 2, 3, 4, np.inf, np.nan])
    assert_same([pb.interp(at, knots, values)], [np.interp(at, knots, values)], rtol=0)


def test_bincount_with_a_fixed_length_needs_no_values():
    counts = pb.vmap(lambda x: pb.bincount(x, length=3))
    assert counts(pb.asarray([[0, 0], [2, 1]])).tolist() == [[2, 0, 0], [0, 1, 1]]
    for bad in (-1, 3):
        with pytest.raises(IndexError):
            counts(pb.asarray([[0, bad]])).tolist()


def test_whole_tensor_comparisons():
    x = np.array([1.0, np.inf, np.nan])
    assert not pb.allclose(x, x) and pb.allclose(x + 1e-9, x, equal_nan=True)
    assert not pb.allclose(x[:2], [1.0, -np.inf]) and not pb.allclose(1, 1.1)
    assert not pb.array_equal(x, x) and pb.array_equal(x, x, equal_nan=True)
    assert not pb.array_equal([1, 1], [1])


@pytest.mark.parametrize(
    "expression",
    [
        "xp.arange(5), xp.arange(7, -3, -4), xp.arange(3, 1), xp.arange(0, 1, 0.3)",
        "xp.arange(2**64 - 3, 2**64 - 1, dtype=xp.uint64), xp.arange(3, dtype=xp.complex64)",
        "xp.linspace(0, 1, 7), xp.linspace(2, 3, 1), xp.linspace(2, 3, 0)",
        "xp.linspace(-3, 4, 5, dtype=xp.int32), xp.logspace(0, 3, 4, base=2)",
        "xp.eye(2, 4, 1), xp.eye(3, k=-1, dtype=xp.bool), xp.identity(2), xp.eye(0)",
        "xp.zeros(3), xp.ones((2, 0), xp.int8), xp.full([2], True), xp.full((), 2), xp.full(1, 1j)",
        "xp.asarray(range(3)), xp.asarray([]), xp.asarray([[1, 2.5]]), xp.array(0.1)",
    ],
)
def test_creation(expression):
    with pb.config(default_float="float64"):
        got = evaluate(expression, pb, None, None, None)
    assert_same(got, evaluate(expression, np, None, None, None))


def test_inspection():
    info = pb.__array_namespace_info__()
    assert info.default_dtypes()["real floating"] == pb.ones(1).dtype == pb.float32
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert pb.isdtype(pb.bfloat16, ("bool", "real floating")) and not pb.isdtype(pb.bool, "numeric")
    assert pb.finfo(pb.bfloat16).eps == 2**-7 and pb.finfo(pb.complex64).bits == 32
    assert pb.iinfo(pb.ones(1, pb.uint8)).max == 255
    for a in info.dtypes().values():
        for b in info.dtypes().values():
            assert pb.result_type(a, b) == (pb.ones(1, a) * pb.ones(1, b)).dtype
            assert pb.can_cast(a, b) == (np.promote_types(a, b) == b)


def test_complex_exp_with_an_imaginary_part_that_is_not_finite(tier):
    z = np.array([complex(a, b) for a in (-np.inf, -1e10, 0, 1e10) for b in (np.inf, np.nan)])
    got = np.asarray(pb.exp(z))
    assert (got[:2] == 0).all() and np.isnan(got[2:].real).all() and np.isnan(got[2:].imag).all()


@pytest.mark.parametrize("value", [2 + 1j, np.complex64(2 + 1j)])
@pytest.mark.parametrize(
    "fill",
    [
        lambda xp, x, value: xp.pad(x, 1, constant_values=value),
        lambda xp, x, value: xp.full_like(x, value),
        lambda xp, x, value: xp.full(2, value, x.dtype),
        lambda xp, x, value: xp.insert(x, 0, value),
        lambda xp, x, value: xp.nan_to_num(x * np.nan, nan=value),
        lambda xp, x, value: xp.nan_to_num(x * np.inf, posinf=value),
        lambda xp, x, value: xp.interp(x, [2.0, 3.0], x, left=value),
    ],
)
def test_a_fill_value_does_not_lose_its_imaginary_part(fill, value):
    x = np.ones(2)
    np.testing.assert_array_equal(fill(pb, x, value.real), fill(np, x, value.real))
    with pytest.raises(TypeError, match="cannot put complex values in a tensor of type float64"):
        fill(pb, x, value)


def test_huge_uint64_weights_and_indices_stay_positive(tier):
    huge = np.uint64([2**63 + 5, 2**64 - 1, 3])
    assert pb.bincount([0, 1, 0], huge).tolist() == [2**63 + 8, 2**64 - 1]
    assert pb.ravel_multi_index((huge,), (7,), "wrap").tolist() == (huge % 7).tolist()
    assert pb.ravel_multi_index((huge,), (7,), "clip").tolist() == [6, 6, 3]


def test_a_histogram_needs_bins_that_have_a_width(tier):
    x = np.float32([1e9, 1e9 + 128])
    np.testing.assert_array_equal(pb.histogram(x, 2)[0], np.histogram(x, 2)[0])
    for values, bins, problem in (x, 5, "narrow"), (x[:1], 2, "narrow"), (x, [], "one edge"):
        with pytest.raises(ValueError, match=f"histogram: .*{problem}"):
            pb.histogram(values, bins)[0].tolist()
