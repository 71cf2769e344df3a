"""The logarithm of the gamma function, and its derivatives. They compute in float64."""

import decimal
import math
from functools import partial

from pullback._codegen.language import Value, Variable, any_lane, fma, patch_lanes, select
from pullback._codegen.math.arithmetic import (
    exact_product,
    exact_sum,
    in_float64,
    is_infinite,
    polynomial,
    rint,
)
from pullback._codegen.math.logarithm import log, long_exp, long_log
from pullback._codegen.math.registry import implements
from pullback._primitives.coefficients import COT, DIGAMMA, DIGAMMA_ROOT, GAMMALN, SINC
from pullback._primitives.portable.arithmetic import bernoulli
from pullback._primitives.portable.gamma import EVENS, FAR, STIRLING
from pullback._support.dtypes import float64


def _stirling(x: Value, log_x: Value) -> Value:
    series = polynomial(1 / (x * x), STIRLING)
    return fma(x - 0.5, log_x - 1, series / x + (math.log(2 * math.pi) - 1) / 2)


@implements("gammaln")
@in_float64
def gammaln(x: Value) -> Value:
    """Near the origin, gamma(x + 1) = x gamma(x) leads to the interval from 1/2 to 5/2."""
    reflected = x < -0.5
    start = select(reflected, -x, x)
    place, product = Variable(start), Variable(x.like(1).widen(x.lanes))
    for _ in x.kernel.loop(2, FAR):
        at = place.get()
        place.set(select(at > 2.5, at - 1, at))
        product.set(product.get() * select(at > 2.5, at - 1, 1))
    low, far, at = start < 0.5, start >= FAR, place.get()
    logarithm = log(select(low | far, abs(x), product.get()))
    past_one = select(low, at, at - 1)
    ratio = polynomial(past_one - 0.5, GAMMALN[float64])
    near = fma(past_one * (past_one - 1), ratio, select(low, -logarithm, logarithm))
    result = select(far, _stirling(start, logarithm), near)

    def reflection() -> Value:
        t = x - rint(x)
        sinc = fma(-t, t, 1) * polynomial(t * t, (1, *SINC[float64]))
        return select(t.eq(0), math.inf, -log(abs(x * t * sinc)) - result)

    return select(is_infinite(x), x, patch_lanes(reflected, result, reflection))


@in_float64
def _digamma(x: Value) -> Value:
    """Near the origin, digamma(x + 1) = digamma(x) + 1 / x leads to the interval from 1 to 2."""
    start = select(x < 0, 1 - x, x)
    place, total = Variable(start), Variable(select(start < 1, -1 / start, 0))
    for _ in x.kernel.loop(2, FAR):
        at = place.get()
        place.set(select(at > 2, at - 1, at))
        total.set(total.get() + select(at > 2, 1 / (at - 1), 0))
    past_one = select(start < 1, start, place.get() - 1)
    past_root = past_one - (DIGAMMA_ROOT[0] - 1) - DIGAMMA_ROOT[1]
    near = fma(past_root, polynomial(past_one - 0.5, DIGAMMA[float64]), total.get())
    inverse = 1 / start
    series = polynomial(inverse * inverse, [float(bernoulli(k) / k) for k in EVENS])
    result = select(start < FAR, near, fma(-inverse, fma(inverse, series, 0.5), log(start)))

    def reflection() -> Value:
        t = x - rint(x)
        return select(t.eq(0), math.nan, fma(t, polynomial(t * t, COT[float64]), -1 / t) + result)

    return patch_lanes(x < 0, result, reflection)


def _factorial_over_power(order: int, x: Value, x_low: Value) -> Value:
    """(order - 1)! / (x + x_low)^order, through logarithms, since either may overflow alone."""
    if order == 1:
        return 1 / x
    with decimal.localcontext(decimal.Context(prec=40)):
        top = decimal.Decimal(math.factorial(order - 1)).ln()
        top_low = float(top - decimal.Decimal(float(top)))
    high, low = long_log(x)
    product, product_low = exact_product(high, -order)
    total, total_low = exact_sum(product, x.like(float(top)))
    rest = fma(low + x_low / x, -order, product_low + total_low + top_low)
    return long_exp(select(is_infinite(high), product, total), rest)


def _zeta(order: int, x: Value, shift: Value) -> Value:
    """The sum of order! / (x + shift + k)^(order + 1) over k from 0, by Euler and Maclaurin."""
    series = [float(bernoulli(k) * math.comb(k + order - 1, k)) for k in EVENS]
    total = Variable(x.like(0).widen(x.lanes))
    for i in x.kernel.loop(0, FAR + 1):  # the smallest term first, and the remainder last
        at, at_low = exact_sum(x, shift + select(i < FAR, FAR - 1 - i, i).to(float64))
        inverse = 1 / at
        remainder = fma(inverse, fma(inverse, polynomial(inverse * inverse, series), order / 2), 1)
        weight = select(i < FAR, order / at, remainder)
        total.set(fma(_factorial_over_power(order, at, at_low), weight, total.get()))
    return total.get()


def _polygamma(order: int, x: Value) -> Value:
    """At a negative x, the terms on each side of 0 make a series, and those left of x come off."""
    negative, sign = x < 0, (-1) ** (order + 1)
    t = x - rint(x)
    across = select(t < 0, x.like(1), 0)
    total = Variable(x.like(0).widen(x.lanes))
    for i in x.kernel.loop(0, select(any_lane(negative), x.kernel.index(3), 1)):
        first, second = i.eq(0), i.eq(1)
        start = select(first, select(negative, t, x), select(second, -t, -x))
        shift = select(first, select(negative, across, 0), select(second, 1 - across, 1))
        factor = select(first, sign, select(second, x.like(1), -1))
        term = factor * _zeta(order, start, shift)
        total.set(select(first, term, select(negative, total.get() + term, total.get())))
    result = total.get()
    pole = rint(x).eq(x) | result.ne(result)  # where both sides overflow, the nearer one wins
    return select(negative & pole, select(t < 0, x.like(math.inf), sign * math.inf), result)


@implements("polygamma")
def polygamma(order: int, x: Value) -> Value:
    result: Value = in_float64(partial(_polygamma, order))(x) if order else _digamma(x)
    return result
