"""The primitives behind the special functions, and their slopes.

A family whose slopes would cancel as formulas has the order of its derivative as a parameter.
All but those of `portable.logarithms` are only given float64.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pullback._ir.node import Node, constant
from pullback._ir.program import Program
from pullback._primitives.arithmetic import (
    add,
    bitwise_and,
    bitwise_or,
    divide,
    equal,
    less,
    less_equal,
    minimum,
    mul_no_nan,
    multiply,
    negative,
    singular,
    subtract,
    where,
)
from pullback._primitives.elementary import exp, gammaln, log, log1p, polygamma, power
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.portable import (
    bessel,
    densities,
    gamma,
    incomplete,
    logarithms,
    normal,
    sensitivities,
)
from pullback._primitives.views import full
from pullback._transforms.autodiff import jvp
from pullback.special._numpy_tier import evaluate

Slope = Callable[..., Node]  # from the result and the operands
ROOT_HALF, ROOT_TWO_PI = math.sqrt(0.5), math.sqrt(2 * math.pi)


def _define(formula: Callable[..., Any], *slopes: Slope) -> Elementwise:
    rules = [lambda t, *nodes, slope=slope: singular(t, slope(*nodes)) for slope in slopes]
    return Elementwise(formula.__name__, partial(evaluate, formula, len(slopes)), "f", rules)


def _next_order(result: Node, *operands: Node, place: int = -1) -> Node:
    params = list(result.params)
    params[place] += 1
    node: Node = result.op.bind(operands, tuple(params))
    return node


def _only(valid: Node, slope: Node) -> Node:
    """NaN elsewhere. As a product, so that its own derivatives are NaN there too."""
    return multiply(slope, where(valid, constant(1, slope.dtype), math.nan))


def _quotient(x: Node, y: Node) -> Node:
    """The slope of x log(y) in y, which is 0 where x is."""
    slope = where(equal(x, 0), mul_no_nan(x, divide(1, y)), divide(x, y))
    return _only(less_equal(0, y), slope)


def _logit_slope(_: Node, p: Node) -> Node:
    variance = multiply(p, subtract(1, p))
    return _only(less_equal(0, variance), divide(1, variance))


XLOGY = _define(logarithms.xlogy, lambda _, x, y: log(y), lambda _, x, y: _quotient(x, y))
XLOG1PY = _define(
    logarithms.xlog1py, lambda _, x, y: log1p(y), lambda _, x, y: _quotient(x, add(y, 1))
)
REL_ENTR = _define(
    logarithms.rel_entr,
    lambda _, x, y: add(subtract(log(x), log(y)), 1),
    lambda _, x, y: _only(less_equal(0, x), negative(_quotient(x, y))),
)
LOGIT = _define(logarithms.logit, _logit_slope)


def _normal_density(x: Node) -> Node:
    return multiply(exp(multiply(multiply(x, -0.5), x)), 1 / ROOT_TWO_PI)


def _log_ndtr_slope(_: Node, x: Node) -> Node:
    left = divide(2 / ROOT_TWO_PI, ERFCX.bind((multiply(x, -ROOT_HALF),), (0,)))
    far = negative(add(x, divide(1, x)))  # where the derivatives of erfcx would underflow
    return where(less(x, 0), where(less(x, -1e9), far, left), divide(_normal_density(x), NDTR(x)))


ERFCX: Elementwise = _define(normal.erfcx, _next_order)
NDTR: Elementwise = _define(normal.ndtr, lambda _, x: _normal_density(x))
LOG_NDTR = _define(normal.log_ndtr, _log_ndtr_slope)
ERFCINV = _define(
    normal.erfcinv, lambda x, _: multiply(exp(multiply(x, x)), -math.sqrt(math.pi) / 2)
)

BESSEL_I0 = _define(bessel.bessel_i0, _next_order)
BESSEL_J0 = _define(bessel.bessel_j0, _next_order)
SCALED_BESSEL_I = _define(bessel.scaled_bessel_i, _next_order)

GAMMA = _define(gamma.gamma, lambda y, x: multiply(y, polygamma(0, x)))
POLYGAMMA_GAP = _define(
    gamma.polygamma_gap, _next_order, lambda y, x, step: polygamma(y.params[0] + 1, add(x, step))
)


def _digamma_gap(x: Node, step: Node) -> Node:
    return POLYGAMMA_GAP.bind((x, step), (0,))


BETALN = _define(
    gamma.betaln,
    lambda _, a, b: negative(_digamma_gap(a, b)),
    lambda _, a, b: negative(_digamma_gap(b, a)),
)


def _score(a: Node, difference: Node) -> Node:
    """The slope of a log density in a parameter. It cancels as the parameter grows."""
    return _only(less(a, sensitivities.LARGEST), difference)


def _gamma_decay(_: Node, a: Node, x: Node) -> Node:
    gap = where(less(x, 1), subtract(subtract(a, 1), x), subtract(subtract(a, x), 1))
    return divide(gap, x)


GAMMA_LOG_DENSITY = _define(
    densities.gamma_log_density,
    lambda _, a, x: _score(a, subtract(log(x), polygamma(0, a))),
    _gamma_decay,
)
BETA_LOG_DENSITY = _define(
    densities.beta_log_density,
    lambda _, a, b, x: _score(add(a, b), add(log(x), _digamma_gap(a, b))),
    lambda _, a, b, x: _score(add(a, b), add(log1p(negative(x)), _digamma_gap(b, a))),
    lambda _, a, b, x: subtract(divide(subtract(a, 1), x), divide(subtract(b, 1), subtract(1, x))),
)


def _gamma_density(a: Node, x: Node) -> Node:
    """At 0 it is written as a power, whose derivatives are right there."""
    at_0 = multiply(power(x, subtract(a, 1)), exp(negative(add(x, gammaln(a)))))
    inside = where(bitwise_and(equal(x, math.inf), less(a, x)), 0, exp(GAMMA_LOG_DENSITY(a, x)))
    return where(equal(x, 0), at_0, inside)


def _beta_density(a: Node, b: Node, x: Node) -> Node:
    powers = multiply(power(x, subtract(a, 1)), power(subtract(1, x), subtract(b, 1)))
    at_end = multiply(powers, exp(minimum(negative(BETALN(a, b)), 700)))  # or 0 times infinity
    inside = exp(BETA_LOG_DENSITY(a, b, x))
    return where(bitwise_or(equal(x, 0), equal(x, 1)), at_end, inside)


def _derivative_of(f: Callable[..., Node], operands: tuple[Node, ...], orders: Any) -> Node:
    """A partial derivative of an elementwise function, of the given order in each operand."""
    if not any(orders):
        return f(*operands)
    place = next(i for i, order in enumerate(orders) if order)
    lower = [order - (i == place) for i, order in enumerate(orders)]
    program = Program.build(
        [(x.shape, x.dtype) for x in operands], lambda xs: [_derivative_of(f, tuple(xs), lower)]
    )
    seeds = [full(x.shape, 1, x.dtype) if i == place else None for i, x in enumerate(operands)]
    (slope,) = jvp(program, list(operands), seeds)[1]
    assert slope is not None
    return slope


def _slope_in_x(density: Callable[..., Node], result: Node, *operands: Node) -> Node:
    return _derivative_of(density, operands, result.params)


GAMMAINC_SLOPE = _define(
    sensitivities.gammainc_slope, _next_order, partial(_slope_in_x, _gamma_density)
)
BETAINC_SLOPE = _define(
    sensitivities.betainc_slope,
    partial(_next_order, place=0),
    partial(_next_order, place=1),
    partial(_slope_in_x, _beta_density),
)


def _signed(result: Node, slope: Node) -> Node:
    return negative(slope) if result.params[0] else slope


GAMMAINC = _define(
    incomplete.gammainc,
    lambda y, a, x: _signed(y, GAMMAINC_SLOPE.bind((a, x), (1,))),
    lambda y, a, x: _signed(y, _gamma_density(a, x)),
)
BETAINC = _define(
    incomplete.betainc,
    lambda _, *operands: BETAINC_SLOPE.bind(operands, (1, 0)),
    lambda _, *operands: BETAINC_SLOPE.bind(operands, (0, 1)),
    lambda _, *operands: _beta_density(*operands),
)
