"""Functions of complex numbers, with the branch cuts and the special values of C99."""

import math

from pullback._codegen.language import Value, Variable, any_lane, fma, greater, lesser, select
from pullback._codegen.math import arithmetic, exponential, hyperbolic, logarithm
from pullback._codegen.math.arithmetic import (
    FORMATS,
    copysign,
    exact_product,
    exact_sum,
    hypot,
    in_float64,
    is_infinite,
    rint,
)
from pullback._codegen.math.registry import COMPLEX, implements
from pullback._codegen.math.trigonometric import atan2, sin_cos
from pullback._codegen.numbers import Complex, NumberVariable
from pullback._support.dtypes import int64

STEEP = 700  # the exponential of more than this may overflow


def _choose(condition: Value, yes: Complex, no: Complex) -> Complex:
    return Complex(select(condition, yes.re, no.re), select(condition, yes.im, no.im))


def _real(z: Complex, number: float) -> Complex:
    return Complex(z.re.like(number), z.re.like(0))


def _times(z: Complex, factor: Value | float) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _over_i(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


def _size(z: Complex) -> Value:
    return greater(abs(z.re), abs(z.im))


def _choose_scale(largest: Value, smallest: Value) -> Value:
    """A power of 4 that moves numbers away from the ends of the range; nearly always 1."""
    form = FORMATS[largest.dtype]
    up = select((smallest < form.tiny * 4) & (largest < 1), largest.like(4.0**32), 1)
    return select(largest > 1 / form.tiny, 0.25, up)


def _rescale(z: Complex) -> tuple[Complex, Value]:
    scale = _choose_scale(_size(z), _size(z))
    return _times(z, scale), scale


@implements("abs", COMPLEX)
def magnitude(z: Complex) -> Value:
    return hypot(*z)


@implements("divide", COMPLEX)
def divide(z: Complex, w: Complex) -> Complex:
    """Most divisors are a real norm, which only needs its reciprocal, and that just once."""
    inverse = 1 / w.re
    moderate = (abs(inverse) < 2.0**100) & (abs(inverse) > 2.0**-100)
    zero = w.im * inverse  # it makes the NaNs and the signs that Smith's method would
    result = [Variable(x * inverse) for x in (z.re + z.im * zero, z.im - z.re * zero)]
    with z.re.kernel.when(any_lane(others := ~(w.im.eq(0) & moderate))):
        for variable, part in zip(result, _smith(z, w), strict=True):
            variable.set(select(others, part, variable.get()))
    return Complex(*(variable.get() for variable in result))


def _smith(z: Complex, w: Complex) -> Complex:
    """Smith's method, which NumPy uses too."""
    scale = _choose_scale(greater(_size(z), _size(w)), lesser(_size(z), _size(w)))
    z, w = _times(z, scale), _times(w, scale)
    flat = abs(w.re) >= abs(w.im)
    (large, small), z = _choose(flat, w, _over_i(w)), _choose(flat, z, _over_i(z))
    zero, ratio = flat & large.eq(0), small / large
    below = select(zero, 0, fma(small, ratio, large))
    above = _choose(zero, z, Complex(fma(z.im, ratio, z.re), fma(-z.re, ratio, z.im)))
    return Complex(above.re / below, above.im / below)


@implements("sign", COMPLEX)
def sign(z: Complex) -> Complex:
    z = _rescale(z)[0]
    size = hypot(*z)
    re, im = (
        select(is_infinite(size), select(is_infinite(part), copysign(1, part), 0), part / size)
        for part in z
    )
    both = is_infinite(z.re) & is_infinite(z.im)
    return _choose(
        size.eq(0), _real(z, 0), _times(Complex(re, im), select(both, size.like(math.nan), 1))
    )


@implements("sqrt", COMPLEX)
def sqrt(z: Complex) -> Complex:
    w, scale = _rescale(z)
    large = arithmetic.sqrt((abs(w.re) + hypot(*w)) * 0.5) / arithmetic.sqrt(scale)
    large = select(is_infinite(z.im), math.inf, large)
    small = select(is_infinite(z.im) | large.eq(0), large, abs(z.im) / (large + large))
    return Complex(select(z.re < 0, small, large), copysign(select(z.re < 0, large, small), z.im))


def _product(growth: Value, wave: Value, more: Value) -> Value:
    """The product of all three, but 0 if one of the first two is, even beside inf or NaN."""
    zero = copysign(0, growth) * select(wave.eq(0), wave, 0)
    return select(growth.eq(0) & wave.ne(wave) | wave.eq(0), zero, growth * wave * more)


def _polar(
    z: Complex, sizes: tuple[Value, Value], more: Value, waves: tuple[Value, Value]
) -> Complex:
    """The first size times cos(z.im) and the second times sin(z.im), both times `more`."""
    sine, cosine = waves
    lost = is_infinite(z.re) & is_infinite(sizes[0]) & sine.ne(sine)
    re = select(lost, sizes[0], _product(sizes[0], cosine, more))
    return Complex(re, _product(sizes[1], sine, more))


def _exp(z: Complex, waves: tuple[Value, Value]) -> Complex:
    growth = exponential.exp(select(z.re > STEEP, z.re * 0.5, z.re))
    # A growth that has only underflowed is not an exact zero, and must not hide a NaN.
    growth = select(waves[0].eq(waves[0]) | is_infinite(z.re), growth, math.nan)
    return _polar(z, (growth, growth), select(z.re > STEEP, growth, 1), waves)


@implements("exp", COMPLEX)
@in_float64
def exp(z: Complex) -> Complex:
    return _exp(z, sin_cos(z.im))


@implements("expm1", COMPLEX)
@in_float64
def expm1(z: Complex) -> Complex:
    sine, cosine = waves = sin_cos(z.im)
    re, im = _exp(z, waves)
    fall = select(cosine > 0, sine * sine / (cosine + 1), 1 - cosine)
    return Complex(select(abs(z.re) < 1, fma(exponential.expm1(z.re), cosine, -fall), re - 1), im)


def _sinh_cosh(x: Value) -> tuple[Value, Value, Value]:
    """Both, and a factor that they leave out so as not to overflow."""
    steep = abs(x) > STEEP
    x = select(steep, x * 0.5, x)
    even = hyperbolic.cosh(x)
    return hyperbolic.sinh(x), even, select(steep, even + even, 1)


@implements("sinh", COMPLEX)
@in_float64
def sinh(z: Complex) -> Complex:
    odd, even, more = _sinh_cosh(z.re)
    return _polar(z, (odd, even), more, sin_cos(z.im))


@implements("cosh", COMPLEX)
@in_float64
def cosh(z: Complex) -> Complex:
    odd, even, more = _sinh_cosh(z.re)
    return _polar(z, (even, odd), more, sin_cos(z.im))


@implements("tanh", COMPLEX)
@in_float64
def tanh(z: Complex) -> Complex:
    odd, (sine, cosine) = hyperbolic.sinh(z.re), sin_cos(z.im)
    flat, below = abs(z.re) > 20, fma(odd, odd, cosine * cosine)
    re = select(z.re.eq(0), z.re, odd * arithmetic.sqrt(fma(odd, odd, 1)) / below)
    re = select(flat & (sine.eq(sine) | is_infinite(z.re)), copysign(1, z.re), re)
    im = select(flat, sine * cosine / odd / odd, sine * cosine / below)
    im = select(is_infinite(z.re) & sine.ne(sine) | z.im.eq(0), copysign(0, z.im), im)
    return Complex(re, im)


@implements("sin", COMPLEX)
def sin(z: Complex) -> Complex:
    return _over_i(sinh(_times_i(z)))


@implements("cos", COMPLEX)
def cos(z: Complex) -> Complex:
    result: Complex = cosh(_times_i(z))
    return result


@implements("tan", COMPLEX)
def tan(z: Complex) -> Complex:
    return _over_i(tanh(_times_i(z)))


def _log(w: Complex, z: Complex, excess: Value) -> Complex:
    """log(w), where |w|^2 - 1 is exactly `excess` + |z|^2. Near the unit circle that cancels."""
    rest, small_terms = excess.like(0), []
    for part in z:
        square, square_low = exact_product(part, part)
        excess, lost = exact_sum(excess, square)
        small_terms += [lost, square_low]
    for term in small_terms:
        excess, lost = exact_sum(excess, term)
        rest += lost
    moved, scale = _rescale(w)
    size = hypot(*moved)
    near = (size > 0.5) & (size < 2)
    far = logarithm.log(size) - logarithm.log(scale)
    return Complex(select(near, logarithm.log1p(excess + rest) * 0.5, far), atan2(w.im, w.re))


@implements("log", COMPLEX)
@in_float64
def log(z: Complex) -> Complex:
    return _log(z, z, z.re.like(-1))


@implements("log1p", COMPLEX)
@in_float64
def log1p(z: Complex) -> Complex:
    return _log(Complex(z.re + 1, z.im), z, z.re + z.re)


@implements("log2", COMPLEX)
@in_float64
def log2(z: Complex) -> Complex:
    return _times(log(z), math.log2(math.e))


@implements("log10", COMPLEX)
@in_float64
def log10(z: Complex) -> Complex:
    return _times(log(z), math.log10(math.e))


def _arc(z: Complex) -> tuple[Value, Value]:
    """With asin(z) = a + i b: the `run` for which a = atan2(z.re, run), and b (Kahan's method)."""
    left, right = sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(1 + z.re, z.im))
    half = hypot(*_times(z, 0.5))
    large = half > 2.0**60
    run = select(large, abs(z.im), fma(left.re, right.re, -left.im * right.im))
    height = hyperbolic.asinh(select(large, half, fma(left.re, right.im, -left.im * right.re)))
    height += select(large, half.like(math.log(2)), 0)
    return select(z.re.eq(0), 1, run), copysign(height, z.im)


@implements("asin", COMPLEX)
@in_float64
def asin(z: Complex) -> Complex:
    run, height = _arc(z)
    return Complex(atan2(z.re, run), height)


@implements("acos", COMPLEX)
@in_float64
def acos(z: Complex) -> Complex:
    run, height = _arc(z)
    return Complex(atan2(run, z.re), -height)


@implements("asinh", COMPLEX)
def asinh(z: Complex) -> Complex:
    return _over_i(asin(_times_i(z)))


@implements("acosh", COMPLEX)
def acosh(z: Complex) -> Complex:
    angle, height = acos(z)
    return Complex(abs(height), copysign(angle, z.im))


@implements("atanh", COMPLEX)
@in_float64
def atanh(z: Complex) -> Complex:
    x, y = abs(z.re), z.im
    gap = hypot(1 - x, y)
    usual = logarithm.log1p(x / gap * 4 / gap) * 0.25
    re = select(gap < 2.0**-60, (math.log(2) - logarithm.log(gap)) * 0.5, usual)
    angle = atan2(y, fma(-y, y, fma(-x, x, 1)) * 0.5)
    return Complex(
        copysign(select(is_infinite(gap) | x.eq(0), 0, re), z.re),
        select(is_infinite(y), copysign(math.pi, y), angle) * 0.5,
    )


@implements("atan", COMPLEX)
def atan(z: Complex) -> Complex:
    return _over_i(atanh(_times_i(z)))


def _whole_power(z: Complex, n: Value, lanes: int) -> Complex:
    """By squaring, for |n| below 128."""
    count = abs(n).to(int64)
    result, base = NumberVariable(_real(z, 1), lanes), NumberVariable(z, lanes)
    for i in n.kernel.loop(0, 7):
        before, factor, bit = result.get(), base.get(), 1 << i
        after = _choose((count & bit - 1).eq(0), factor, before * factor)  # 1 * inf has a NaN
        result.set(_choose((count & bit).eq(0), before, after))
        base.set(factor * factor)
    return _choose(n < 0, divide(_real(z, 1), result.get()), result.get())


@implements("pow", COMPLEX)
@in_float64
def power(z: Complex, w: Complex) -> Complex:
    """As in NumPy, small whole powers are products, so that `1j ** 2` is exactly -1."""
    whole = w.im.eq(0) & rint(w.re).eq(w.re) & (abs(w.re) < 100)
    lanes = max(part.lanes for part in (*z, *w))
    result = NumberVariable(_whole_power(z, w.re, lanes), lanes)
    with whole.kernel.when(any_lane(~whole)):
        result.set(_choose(whole, result.get(), exp(w * log(z))))
    of_zero = _times(_real(z, 0), select(w.re > 0, w.re.like(1), math.nan))
    zero = z.re.eq(0) & z.im.eq(0) & ~(whole & w.re.eq(0))
    return _choose(zero, of_zero, result.get())
