"""Exponentials, from exp(x) = 2^n exp(r), where r = x - n log(2) is small."""

import math

from pullback._codegen.language import Value, fma, greater, lesser, select
from pullback._codegen.math.arithmetic import FORMATS, bits_of, by_type, polynomial
from pullback._codegen.math.registry import implements
from pullback._primitives.coefficients import EXP, EXPM1, LOG_2


def steps(x: Value, per_unit: float, shift: int) -> tuple[Value, Value]:
    """The integer n nearest to `x * per_unit`, and a code that `two_to` makes 2^(n + shift) of."""
    form = FORMATS[x.dtype]
    magic = form.magic + form.bias + shift
    code = fma(x, per_unit, magic)
    return code - magic, code


def two_to(code: Value) -> Value:
    return (bits_of(code) << FORMATS[code.dtype].fraction).bits(code.dtype)


def headroom(x: Value) -> int:
    """2^(n + headroom) is normal where exp(x) is subnormal, and has the bits of 0 just below.

    So one product rounds a subnormal result, and a result of 0 comes with no underflow, which
    some CPUs are very slow at.
    """
    return FORMATS[x.dtype].fraction + 1


def lowest(x: Value) -> float:
    """The argument at which that power of two becomes 0."""
    return -(FORMATS[x.dtype].bias + headroom(x)) * math.log(2)


def clamp(x: Value, highest: float | None = None) -> Value:
    """Within the range where the exponential changes. NaN stays."""
    return lesser(highest or by_type(x, 90, 711), greater(lowest(x), x))


def reduce_argument(x: Value, shift: int) -> tuple[Value, Value]:
    """r, and the code of 2^(n + shift)."""
    n, code = steps(x, 1 / math.log(2), shift)
    high, low = LOG_2[x.dtype]
    return fma(n, -low, fma(n, -high, x)), code


def scale_by_power(x: Value, code: Value) -> Value:
    """`x * two_to(code)` for a small normal x, even if that power of two is too large to hold."""
    form = FORMATS[x.dtype]
    held = lesser(form.magic + 2 * form.bias, code)
    excess = bits_of(code) - bits_of(held) << form.fraction
    return (bits_of(x) + excess).bits(x.dtype) * two_to(held)


def _factors(x: Value, factor: float = 1) -> tuple[Value, Value]:
    """`factor * exp(x)`, as the operands of `scale_by_power`."""
    r, code = reduce_argument(x, headroom(x))
    return polynomial(r, [c * factor / 2 ** headroom(x) for c in (1, *EXP[x.dtype])]), code


@implements("exp")
def exp(x: Value) -> Value:
    return scale_by_power(*_factors(clamp(x)))


@implements("exp2")
def exp2(x: Value) -> Value:
    x = lesser(by_type(x, 130, 1026), greater(-FORMATS[x.dtype].bias - headroom(x), x))
    n, code = steps(x, 1, headroom(x))
    weights = [c / 2 ** headroom(x) for c in (1, *EXP[x.dtype])]
    return scale_by_power(polynomial((x - n) * math.log(2), weights), code)


def exp_nonpositive(x: Value) -> Value:
    """The same bits as `exp` for x <= 0, without the steps that guard against overflow."""
    fraction, code = _factors(greater(lowest(x), x))
    return fraction * two_to(code)


def decay(x: Value) -> Value:
    """exp(x) for x <= 0, in fewer steps: it gives 0 in place of most subnormals."""
    r, code = reduce_argument(greater(-FORMATS[x.dtype].bias * math.log(2), x), 0)
    return polynomial(r, (1, *EXP[x.dtype])) * two_to(code)


def half_exp(x: Value) -> Value:
    """exp(x) / 2, which overflows later than exp(x)."""
    return scale_by_power(*_factors(clamp(x), 0.5))


def small_expm1(r: Value) -> Value:
    """For |r| up to log(2) / 2."""
    return fma(r * polynomial(r, EXPM1[r.dtype]), r, r)


@implements("expm1")
def expm1(x: Value) -> Value:
    r, code = reduce_argument(lesser(by_type(x, 89, 710), greater(-40, x)), -1)
    half = two_to(code)  # 2^n itself can overflow where the result does not
    result = fma(half, small_expm1(r), half - 0.5) * 2
    return select(abs(x) < FORMATS[x.dtype].epsilon / 4, x, result)


@implements("logistic")
def logistic(x: Value) -> Value:
    fraction, code = _factors(clamp(x, 40))
    growth = fraction * two_to(code)
    return growth / (growth + 1)
