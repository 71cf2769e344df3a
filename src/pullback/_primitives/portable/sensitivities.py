"""Derivatives of the incomplete gamma and beta functions in their parameters, of any order.

Each is the integral of the density's derivative over the tail on the side of x, by the trapezoid
rule after a double exponential substitution. A lower tail first gives up one term of its series,
which raises its parameter by 1: else it would decay too slowly where that is small.
"""

import math
from functools import cache
from itertools import product

from pullback._primitives.portable.arithmetic import Arithmetic, Mask, Real, Table, formula
from pullback._primitives.portable.densities import below_mean, beta_logs, gamma_logs
from pullback._primitives.portable.gamma import positive_polygamma_gap
from pullback._primitives.portable.incomplete import is_upper_beta

# Beyond these parameters, cancellation would leave less than half the digits, so the result is NaN.
SMALLEST, LARGEST = 1e-8, 1e14
STEP = 0.125

Orders = tuple[int, int]


@cache
def _rule() -> Table:
    """Nodes and weights for integrals from 0 to infinity that decay on a scale of about 1."""
    places = [STEP * k for k in range(-29, 39)]
    nodes = [math.exp(t - math.exp(-t)) for t in places]
    return nodes, [STEP * u * (1 + math.exp(-t)) for t, u in zip(places, nodes, strict=True)]


def _lower_orders(orders: Orders) -> list[Orders]:
    return [(i, j) for i in range(orders[0] + 1) for j in range(orders[1] + 1) if i or j]


def _relative_derivative(orders: Orders, of_log: dict[Orders, Real]) -> Real:
    """A derivative of f, over f, from those of log(f): Leibniz's rule on f' = f log(f)'."""
    found: dict[Orders, Real] = {(0, 0): 1.0}
    for i, j in _lower_orders(orders):
        di, dj = (1, 0) if i else (0, 1)
        found[i, j] = sum(
            of_log[k + di, n + dj]
            * found[i - di - k, j - dj - n]
            * (math.comb(i - di, k) * math.comb(j - dj, n))
            for k, n in product(range(i - di + 1), range(j - dj + 1))
        )
    return found[orders]


def _finish(xp: Arithmetic, power: Real, total: Real, at_end: Mask, trusted: Mask) -> Real:
    root = xp.exp(0.5 * power)
    result = xp.where(at_end | xp.equal(root, 0), 0, root * total * root)
    return xp.where(trusted, result, math.nan)


@formula
def gammainc_slope(xp: Arithmetic, order: int, a: Real, x: Real) -> Real:
    upper = x - a > 1
    shape = xp.where(upper, a, a + 1)
    of_log = {(k + 1, 0): -xp.polygamma(k, shape) for k in range(order)}
    score = xp.log(x) + of_log[1, 0]
    scale = xp.where(
        upper, x / (x - a + 1 + xp.sqrt(abs(a - 1))), 1 / (a - x + 1 + xp.sqrt(x))
    )  # fmt: skip

    def factor(shift: Real) -> Real:
        return _relative_derivative((order, 0), of_log | {(1, 0): score + shift})

    def term(node: Real, weight: Real) -> Real:
        u = scale * node  # the variable is x + u in the upper tail, and x exp(-u) in the lower
        shift = xp.where(upper, xp.log1p(u / x), -u)
        exponent = xp.where(upper, (a - 1) * shift - u, shape * shift - x * xp.expm1(-u))
        return weight * xp.exp(exponent) * factor(shift)

    area = scale * xp.total(term, _rule(), x)
    total = xp.where(upper, -area / x, (factor(0.0) + x * area) / a)
    trusted = (a > (SMALLEST if order > 1 else 0)) & (a < LARGEST) & (x >= 0)
    at_end = xp.equal(x, 0) | xp.equal(x, math.inf)
    return _finish(xp, gamma_logs(xp, a, x)[1], total, at_end, trusted)


def _of_log_power(
    xp: Arithmetic, orders: Orders, a: Real, b: Real, x: Real, raised: tuple[Real, Real, float]
) -> dict[Orders, Real]:
    """The derivatives of log(x^a (1 - x)^b gamma(a + b) / (gamma(a) gamma(b))).

    `raised` is added to the arguments a, b and a + b of the gamma functions.
    """
    to_a, to_b, to_sum = raised
    found = {}
    for i, j in _lower_orders(orders):
        if i and j:
            found[i, j] = xp.polygamma(i + j - 1, a + b + to_sum)
        else:
            own, other, added = (a, b, to_a) if i else (b, a, to_b)
            gap = positive_polygamma_gap(
                xp, i + j - 1, own + added, other + (to_sum - added), a + b + to_sum
            )
            found[i, j] = gap + (xp.log(x) if i else xp.log1p(-x)) if i + j == 1 else gap
    return found


@formula
def betainc_slope(xp: Arithmetic, in_a: int, in_b: int, a: Real, b: Real, x: Real) -> Real:
    orders, upper = (in_a, in_b), is_upper_beta(xp, a, b, x)
    # The upper tail is the lower one of the mirrored distribution.
    p, q = xp.where(upper, b, a), xp.where(upper, a, b)
    t, rest = xp.where(upper, 1 - x, x), xp.where(upper, x, 1 - x)
    odds, gap = t / rest, xp.where(upper, -below_mean(xp, a, b, x), below_mean(xp, a, b, x))
    scale = rest / (gap + 1 + xp.sqrt(abs(q - 1) * t))
    to_b = xp.where(upper, xp.full(x, 1), 0)
    first, of_log = (_of_log_power(xp, orders, a, b, x, (1 - to_b, to_b, n)) for n in (0, 1))

    def term(node: Real, weight: Real) -> Real:
        u = scale * node  # the variable is t exp(-u)
        rise = xp.log1p(-odds * xp.expm1(-u))
        shifts = {(1, 0): xp.where(upper, rise, -u), (0, 1): xp.where(upper, -u, rise)}
        moved = {key: of_log[key] + shift for key, shift in shifts.items() if key in of_log}
        density = xp.exp((q - 1) * rise - (p + 1) * u)
        return weight * density * _relative_derivative(orders, of_log | moved)

    area = (a + b) * odds * scale * xp.total(term, _rule(), x)
    total = (_relative_derivative(orders, first) + area) / xp.where(upper, -p, p)
    trusted = (a > SMALLEST) & (b > SMALLEST) & (a + b < LARGEST) & (x >= 0) & (x <= 1)
    return _finish(xp, beta_logs(xp, a, b, x)[1], total, xp.equal(x, 0) | xp.equal(x, 1), trusted)
