"""What the families share: polynomials, the layout of floats, and arithmetic without rounding."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple

from pullback._codegen.language import Operand, Value, fma, greater, lesser, math_op, select
from pullback._codegen.math.registry import implements
from pullback._codegen.numbers import Number, from_parts, parts
from pullback._support.dtypes import DType, float32, float64, uint32, uint64


class Format(NamedTuple):
    unsigned: DType
    fraction: int  # the number of bits after the point
    bias: int

    @property
    def magic(self) -> float:
        """Adding this rounds a number to an integer, and leaves that in the lowest bits."""
        return 1.5 * 2.0**self.fraction

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction


FORMATS = {float32: Format(uint32, 23, 127), float64: Format(uint64, 52, 1023)}


def bits_of(x: Value) -> Value:
    return x.bits(FORMATS[x.dtype].unsigned)


def by_type(x: Value, single: float, double: float) -> float:
    return single if x.dtype is float32 else double


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The lowest power comes first."""
    total, fuses = x.like(coefficients[-1]), x.dtype.itemsize <= x.kernel.fma_bytes
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient) if fuses else total * x + coefficient
    return total


def copysign(size: Operand, sign: Value) -> Value:
    return math_op("copysign", size, sign)


def sign_bit(x: Value) -> Value:
    """Like `x < 0`, but true of -0 too."""
    return bits_of(x) >= 1 << 8 * x.dtype.itemsize - 1


def sqrt(x: Value) -> Value:
    return math_op("sqrt", x)


def rint(x: Value) -> Value:
    return math_op("rint", x)


def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


@implements("hypot")
def hypot(x: Value, y: Value) -> Value:
    form = FORMATS[x.dtype]
    size = lesser(greater(greater(abs(x), abs(y)), form.tiny), 1 / form.tiny)
    exponent = bits_of(size) & (2 * form.bias + 1 << form.fraction)
    unit = exponent.bits(x.dtype)
    inverse = ((2 * form.bias << form.fraction) - exponent).bits(x.dtype)
    a, b = x * inverse, y * inverse
    return select(is_infinite(x) | is_infinite(y), math.inf, sqrt(fma(a, a, b * b)) * unit)


def in_float64(function: Callable[..., Number]) -> Callable[..., Number]:
    """Make a function of float64 or complex128 serve the narrower type too."""

    @wraps(function)
    def widened(*operands: Number) -> Number:
        result = function(*(from_parts([part.to(float64) for part in parts(x)]) for x in operands))
        return from_parts([part.to(parts(operands[0])[0].dtype) for part in parts(result)])

    return widened
