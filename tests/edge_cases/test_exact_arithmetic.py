"""Optimisation keeps special values, rounding, integer rules and accuracy."""

import numpy as np
import pytest
from edges import FLOATS, INF, INTEGERS, NAN, each, put, tiled, wide
from numerics import close, same

import pullback as pb


def test_rewrites_keep_nan_and_inf(run, n):
    """Neither algebraic shortcuts nor vectorised maxima may lose a NaN or an infinity."""
    x = tiled([2.0, INF, 0.0, -INF, -3.0], n, "float32")
    x[n // 2] = NAN

    def f(xp, x):
        return x * 0, x - x, x / x, x == x, xp.maximum(x, -x), xp.max(x), xp.min(x)

    with np.errstate(all="ignore"):
        wanted = f(np, x)
    for got, want in zip(run(lambda x: f(pb, x))(put(x)), wanted, strict=True):
        same(got, want)


def test_no_identity_is_assumed_that_a_nan_an_infinity_or_a_signed_zero_breaks(run, n):
    def f(xp, x):
        y = x[::-1]
        return xp.stack([
            *(x + 0, 0 + x, x - 0, 0 - x, x * 1, x * -1, x * 0, 0 / x, x / x, x - x, -x + x),
            *(-(x - y), (x + y) - y, (x * y) / y, x / 1, 1 / (1 / x), x**0, x**1, abs(-x)),
            *(xp.sqrt(x * x), xp.sqrt(x) ** 2, xp.where(x < y, x, y), xp.where(x == 0, 0, x)),
            *(xp.where(~(x < y), x, y), xp.where(x <= x, x, 7), xp.minimum(x, INF)),
        ])  # fmt: skip

    cases = [tiled([0.0, -0.0, INF, -INF, NAN, 4.0, -1.0], n, t) for t in ("float16", "float64")]
    for got, x in zip(each(run, lambda x: f(pb, x), *cases), cases, strict=True):
        with np.errstate(all="ignore"):
            want = f(np, x)
        same(got, want)
        same(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_nan_anywhere_reaches_every_reduction(run, dtype):
    x = np.where(np.eye(67) == 1, NAN, 1.0).astype(dtype)
    reductions = pb.max, pb.min, pb.sum, pb.prod, pb.logsumexp

    def f(x):
        values = [reduce(x, axis=axis) for reduce in reductions for axis in (0, 1)]
        return pb.stack([*values, pb.sort(x)[:, -1]]), pb.argmax(x, axis=1), pb.argmin(x, axis=0)

    values, *places = run(f)(x)
    assert np.isnan(wide(values)).all()
    same(pb.stack(places), np.tile(np.arange(67), (2, 1)))


def test_a_multiply_and_an_add_round_twice(run, n):
    cases = [tiled([1 + 2.0**-bits], n, t) for t, bits in (("f2", 6), ("f4", 13), ("f8", 28))]
    for got, x in zip(each(run, lambda x: x * x - 1, *cases), cases, strict=True):
        same(got, x * x - 1)


def test_integer_division_floors(run, n):
    """Integer // rounds down and % takes the divisor's sign, for constants too."""
    a = tiled([-9, 9, -1, 0, -8, 2**31 - 1, -(2**31)], n, "int32")
    b = tiled([4, -4, 7, -3, 2], n, "int32")

    def f(a, b):
        return a // b, a % b, a // 4, a % 4, a // -3, a % -3

    for got, want in zip(run(f)(put(a), put(b)), f(a, b), strict=True):
        same(got, want)


def test_integer_division_never_traps(run, n):
    """The lowest integer over -1 wraps, and division by zero gives 0."""
    for dtype in ("int32", "int64"):
        low = np.iinfo(dtype).min
        a, b = tiled([low, 17, -5, 0, 9], n, dtype), tiled([-1, 0, 0, 0, 2], n, dtype)
        quotient, rest = run(lambda a, b: (a // b, a % b))(put(a), put(b))
        same(quotient, tiled([low, 0, 0, 0, 4], n, dtype))
        same(rest, tiled([0, 0, 0, 0, 1], n, dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_division_of_every_integer_type_by_tensors_and_constants(run, dtype):
    info = np.iinfo(dtype)
    values = [v for v in (info.min, -9, -8, -1, 0, 1, 2, 7, 8, info.max) if v >= info.min]
    a = np.array(values, dtype)

    def f(xp, a):
        quotients = xp.concat([a[:, None] // a, xp.stack([a // v for v in values])])
        return quotients, xp.concat([a[:, None] % a, xp.stack([a % v for v in values])])

    with np.errstate(all="ignore"):
        wanted = f(np, a)
    for got, want in zip(run(lambda a: f(pb, a))(a), wanted, strict=True):
        same(got, want)


def test_integers_wrap_before_they_are_widened_or_compared(run):
    def f(xp, x):
        parts = (x + 1) // 2, x * 2 // 2, -x, abs(x), x + 1 > x, (x << 1) >> 1, x * x
        return xp.stack([part.astype("float64") for part in parts])

    cases = [np.array([np.iinfo(t).max, np.iinfo(t).min, 3], t) for t in INTEGERS]
    for got, x in zip(each(run, lambda x: f(pb, x), *cases), cases, strict=True):
        same(got, f(np, x))


def test_trig_of_large_arguments(run, n):
    """Sine and cosine stay accurate far from zero."""
    for dtype, top, tol in (("float32", 2e37, 1e-6), ("float64", 3e290, 1e-14)):
        x = tiled([0.7, 123456.0, -4e7, 6e9, -5e15, 8e21, top], n, dtype)
        sin, cos = run(lambda x: (pb.sin(x), pb.cos(x)))(put(x))
        close(sin, np.sin(x.astype("float64")), rtol=0, atol=tol)
        close(cos, np.cos(x.astype("float64")), rtol=0, atol=tol)


def test_other_functions_of_large_arguments(run, n):
    def f(xp, x):
        turn = xp.exp(1j * x)
        parts = xp.tan(x), turn.real, turn.imag, xp.tanh(x), xp.atan(x), xp.asinh(x)
        return xp.stack([*parts, xp.hypot(x, x), abs(x + 1j * x), x % 7, xp.logaddexp(x, x)])

    for dtype, top, tolerance in (("float32", 2e37, 2e-6), ("float64", 3e290, 1e-14)):
        x = tiled([0.7, 123456.0, -4e7, 6e9, -5e15, 8e21, top], n, dtype)
        close(run(lambda x: f(pb, x))(x), f(np, wide(x)), rtol=tolerance, atol=0)


def test_long_float32_sums_do_not_drift(run):
    """Millions of float32 terms add up to within 0.1% along any axis."""
    rows = 2_000_001
    x = put(np.full((rows, 2), 0.3), "float32")
    close(run(pb.sum)(x), 0.6 * rows, rtol=1e-3)
    close(run(lambda x: pb.mean(x, axis=0))(x), [0.3, 0.3], rtol=1e-3)
    close(run(lambda x: pb.sum(x.T * x.T, axis=1))(x), [0.09 * rows] * 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "count", "tolerance"),
    [(pb.float16, 20_001, 2e-3), (pb.bfloat16, 20_001, 1e-2), (pb.complex64, 2_000_001, 1e-3)],
    ids=str,
)
def test_no_long_sum_drifts(run, dtype, count, tolerance):
    def totals(x):
        gradient = pb.grad(lambda s: pb.real(pb.sum(s * x)))(x[0])
        return pb.stack(
            [pb.sum(x), pb.mean(x) * count, pb.cumsum(x)[-1], x @ (x * 0 + 1), gradient]
        )

    x = np.full(count, 0.3, dtype)
    close(wide(run(totals)(x)), [wide(x[0]) * count] * 5, rtol=tolerance)


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16])
def test_float64_beside_a_tie_becomes_the_half_that_numpy_gives(tier, dtype):
    with np.errstate(all="ignore"):
        halves = np.arange(2**15, dtype=np.uint16).view(dtype).astype(float)
        ties = np.append((halves[:-1] + halves[1:]) / 2, [65520, 1e300, 5e-324, 0])
        x = ties * np.array([1, -1, 1 + 2**-30, 1 - 2**-30, -1 - 2**-52])[:, None]
        same(np.asarray(pb.asarray(x).astype(dtype), float), x.astype(dtype).astype(float))
