"""Products with logarithms, which are 0 where the first factor is. They serve every type."""

import math

from pullback._primitives.portable.arithmetic import Arithmetic, Real, formula


@formula
def xlogy(xp: Arithmetic, x: Real, y: Real) -> Real:
    return xp.where(xp.equal(x, 0) & xp.equal(y, y), 0, x * xp.log(y))


@formula
def xlog1py(xp: Arithmetic, x: Real, y: Real) -> Real:
    return xp.where(xp.equal(x, 0) & xp.equal(y, y), 0, x * xp.log1p(y))


def log_ratio(xp: Arithmetic, x: Real, y: Real) -> Real:
    """log(x / y), also where the ratio is near 1, or overflows."""
    size = xp.log1p(abs(x - y) / xp.where(x < y, x, y))
    usual = xp.where(x < y, -size, size)
    return xp.patch(~(size < math.inf), usual, lambda: xp.log(x) - xp.log(y))


@formula
def rel_entr(xp: Arithmetic, x: Real, y: Real) -> Real:
    product = xp.where(xp.equal(x, 0), 0, x * log_ratio(xp, x, y))
    result = xp.where((x < 0) | (y < 0) | (xp.equal(y, 0) & (x > 0)), math.inf, product)
    return xp.where(xp.equal(x, x) & xp.equal(y, y), result, math.nan)


@formula
def logit(xp: Arithmetic, p: Real) -> Real:
    usual = xp.log1p(abs(2 * p - 1) / xp.where(p < 0.5, abs(p), 1 - p))
    usual = xp.where(p < 0.5, -usual, usual)
    return xp.patch(~(p > 1e-30) | (p > 1), usual, lambda: xp.log(p) - xp.log1p(-p))
