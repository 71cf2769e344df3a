"""Elementary and special functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._ir.node import CONSTANT, Node, Params, constant
from pullback._primitives import special
from pullback._primitives.arithmetic import (
    add,
    bitwise_and,
    chain,
    divide,
    equal,
    is_complex,
    less,
    mul_no_nan,
    multiply,
    negative,
    real,
    singular,
    slope,
    subtract,
    where,
)
from pullback._primitives.elementwise import Elementwise, Rule
from pullback._support.dtypes import INEXACT, KIND


def _unary(
    name: str, function: Callable[..., Any], derivative: Rule, kinds: str = "fc"
) -> Elementwise:
    return Elementwise(name, function, kinds, [slope(derivative)])


def _singular(
    name: str, function: Callable[..., Any], derivative: Rule, kinds: str = "fc", at_0: bool = False
) -> Elementwise:
    """`_unary`, where the derivative is infinite at some finite point: `at_0`, or elsewhere."""
    rule: Rule = lambda t, y, x: singular(t, derivative(y, x), x if at_0 else None)  # noqa: E731
    return Elementwise(name, function, kinds, [rule])


def _square(x: Node) -> Node:
    return multiply(x, x)


def _one_minus_square(x: Node) -> Node:
    return multiply(subtract(1, x), add(1, x))  # factored, so that it is accurate near 1


sqrt: Elementwise = _singular("sqrt", np.sqrt, lambda y, x: divide(0.5, y), at_0=True)
exp: Elementwise = _unary("exp", np.exp, lambda y, x: y)
exp2: Elementwise = _unary("exp2", np.exp2, lambda y, x: multiply(y, math.log(2)), "f")
expm1: Elementwise = _unary("expm1", np.expm1, lambda y, x: exp(x))
log: Elementwise = _singular("log", np.log, lambda y, x: divide(1, x), at_0=True)
log1p: Elementwise = _singular("log1p", special.log1p, lambda y, x: divide(1, add(x, 1)))
log2: Elementwise = _singular("log2", np.log2, lambda y, x: divide(1 / math.log(2), x), at_0=True)
log10: Elementwise = _singular(
    "log10", np.log10, lambda y, x: divide(1 / math.log(10), x), at_0=True
)

sin: Elementwise = _unary("sin", np.sin, lambda y, x: cos(x))
cos: Elementwise = _unary("cos", np.cos, lambda y, x: negative(sin(x)))
tan: Elementwise = _unary("tan", np.tan, lambda y, x: add(1, _square(y)))
sinh: Elementwise = _unary("sinh", np.sinh, lambda y, x: cosh(x))
cosh: Elementwise = _unary("cosh", np.cosh, lambda y, x: sinh(x))
tanh: Elementwise = _unary("tanh", np.tanh, lambda y, x: sech_squared(x))


class _SechSquared(Elementwise):
    """The slope of `tanh`. As `1 - tanh(x) ** 2`, it would lose all its digits in the tails."""

    def expansion(self, inputs: list[Node], params: Params) -> Node | None:
        if not is_complex(z := inputs[0]):
            return None
        small = exp(multiply(where(less(real(z), 0), z, negative(z)), 2))
        return divide(multiply(small, 4), _square(add(small, 1)))


sech_squared: Elementwise = _SechSquared(
    "sech_squared",
    special.sech_squared,
    "fc",
    [slope(lambda y, x: multiply(multiply(y, -2), tanh(x)))],
)

asin: Elementwise = _singular("asin", np.arcsin, lambda y, x: divide(1, sqrt(_one_minus_square(x))))
acos: Elementwise = _singular(
    "acos", np.arccos, lambda y, x: divide(-1, sqrt(_one_minus_square(x)))
)
atan: Elementwise = _unary("atan", np.arctan, lambda y, x: divide(1, add(1, _square(x))))
asinh: Elementwise = _unary(
    "asinh", np.arcsinh, lambda y, x: divide(1, cosh(y) if is_complex(x) else hypot(x, 1))
)
acosh: Elementwise = _singular(
    "acosh", np.arccosh, lambda y, x: divide(1, multiply(sqrt(subtract(x, 1)), sqrt(add(x, 1))))
)
atanh: Elementwise = _singular("atanh", np.arctanh, lambda y, x: divide(1, _one_minus_square(x)))


def _over(x: Node, radius: Node) -> Node:
    return mul_no_nan(x, divide(1, radius))


hypot: Elementwise = Elementwise(
    "hypot", np.hypot, "f", [slope(lambda r, x, y: _over(x, r)), slope(lambda r, x, y: _over(y, r))]
)


def _over_squared_radius(top: Node, y: Node, x: Node) -> Node:
    radius = hypot(y, x)
    return _over(_over(top, radius), radius)


atan2: Elementwise = Elementwise(
    "atan2",
    np.arctan2,
    "f",
    [
        slope(lambda _, y, x: _over_squared_radius(x, y, x)),
        slope(lambda _, y, x: _over_squared_radius(negative(y), y, x)),
    ],
)


def _power(*operands: Any) -> Any:
    x, y = operands[-2:]
    if x.dtype in INEXACT:
        # NumPy takes a square root for a lone exponent of 0.5, which differs at -0 and -inf.
        half = x.dtype.kind == "f" and (y == 0.5).any()
        return np.power(
            np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x) if half else x, y
        )
    # A negative exponent gives the whole part of the exact result.
    return np.where((y < 0) & (abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _log_of_base(x: Node, result: Node) -> Node:
    return log(where(bitwise_and(equal(x, 0), equal(result, 1)), 1, x))  # 0 ** 0 has slope 0


def _power_jvp(tangent: Node, result: Node, x: Node, y: Node) -> Node:
    lower = power(x, result.params[0] / 2 - 1 if result.params else subtract(y, 1))
    if y.op is CONSTANT and y.value is not None and (y.value.real >= 1).all():
        return chain(tangent, multiply(y, lower))
    return singular(tangent, mul_no_nan(lower, y), x)


class Power(Elementwise):
    """An exponent such as 6 or -1.5 is also a parameter, as a number of halves. A kernel then takes
    products and a root, which is several times quicker than going through the logarithm.
    """

    MAX_HALVES = 64

    def __call__(self, *operands: Any) -> Node:
        x, y = operands
        if type(y) in (int, float) and KIND[x.dtype] == "f" and 2 * abs(y) <= self.MAX_HALVES:
            return self.bind((x, constant(y, x.dtype)), () if y % 0.5 else (int(2 * y),))
        return super().__call__(x, y)


power: Elementwise = Power(
    "pow",
    _power,
    "iufc",
    [
        _power_jvp,
        slope(lambda z, x, y: mul_no_nan(z, _log_of_base(x, z))),
    ],
)


def _gaussian(x: Node, factor: float) -> Node:
    return multiply(exp(negative(_square(x))), factor * 2 / math.sqrt(math.pi))


erf: Elementwise = _unary("erf", special.erf, lambda y, x: _gaussian(x, 1), "f")
erfc: Elementwise = _unary("erfc", special.erfc, lambda y, x: _gaussian(x, -1), "f")
erfinv: Elementwise = _singular(
    "erfinv", special.erfinv, lambda y, x: divide(1, _gaussian(y, 1)), "f"
)
gammaln: Elementwise = _singular("gammaln", special.gammaln, lambda y, x: polygamma(0, x), "f")


def polygamma(order: int, x: Node) -> Node:
    """The derivative of the digamma function, `order` times over."""
    return POLYGAMMA.bind((x,), (order,))


POLYGAMMA = _singular(
    "polygamma", special.polygamma, lambda y, x: polygamma(y.params[0] + 1, x), "f"
)


# 1 / (1 + exp(-x)). As one primitive, its derivatives are finite where the exponential is not.
logistic: Elementwise = _unary(
    "logistic", special.logistic, lambda y, x: multiply(sech_squared(multiply(x, 0.5)), 0.25), "f"
)
