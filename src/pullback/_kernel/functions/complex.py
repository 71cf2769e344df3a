"""Functions of complex numbers."""

from pullback._kernel.functions.arithmetic import hypot
from pullback._kernel.language import Value, fma, select
from pullback._kernel.numbers import Complex


def magnitude(z: Complex) -> Value:
    return hypot(*z)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method."""
    flat = abs(w.re) >= abs(w.im)
    large, small = select(flat, w.re, w.im), select(flat, w.im, w.re)
    zero = flat & large.eq(0)
    ratio = small / large
    below = select(zero, 0, fma(small, ratio, large))
    re = select(flat, fma(z.im, ratio, z.re), fma(z.re, ratio, z.im))
    im = select(flat, fma(-z.re, ratio, z.im), fma(z.im, ratio, -z.re))
    return Complex(select(zero, z.re, re) / below, select(zero, z.im, im) / below)
