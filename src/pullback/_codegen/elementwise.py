"""The meaning of each elementwise primitive, in the kernel language."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback._codegen.language import (
    Value,
    Variable,
    any_lane,
    fma,
    lesser,
    math_op,
    patch_lanes,
    select,
)
from pullback._codegen.math import COMPLEX, REAL
from pullback._codegen.math.exponential import exp_nonpositive
from pullback._codegen.math.hyperbolic import sech_squared
from pullback._codegen.math.portable import PORTABLE
from pullback._codegen.numbers import (
    Complex,
    Number,
    decode,
    each_part,
    encode,
    from_parts,
    parts,
    round_to,
)
from pullback._primitives.random import threefry_rounds
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType, uint32, uint64, working_type

Implementations = dict[str, Callable[..., Number]]
# Near this float, the last bits count in ones. That converts integers without AVX-512.
_MAGIC = 1.5 * 2**52
_MAGIC_BITS = int(np.float64(_MAGIC).view(np.int64))


def mul_no_nan(x: Value, y: Value) -> Value:
    return select(x.ne(0) & y.ne(0), x * y, 0)


def _complex_mul_no_nan(x: Complex, y: Complex, either: bool = True) -> Number:
    product = x * y
    spoilt = product.re.ne(product.re) | product.im.ne(product.im)
    zero = x.re.eq(0) & x.im.eq(0)
    zero = zero | (y.re.eq(0) & y.im.eq(0)) if either else zero
    return each_part(lambda part: select(spoilt & zero, 0, part), product)


def _divide(x: Value, y: Value) -> Value:
    """With AVX-512, a division takes as long as 32 products. So a loop multiplies by the reciprocal
    of a divisor that stays, and corrects that by the exact remainder.

    Unless something overflows or underflows, the result is the rounded quotient (Brisebarre, Muller
    and Raina, "Accelerating correctly rounded floating-point division", 2004).
    """
    stays = y.lanes == 1 < x.lanes and y.block.depth < x.block.depth > x.kernel.block.floor.depth
    if not (stays and x.dtype is dtypes.float64 and x.kernel.vector_bytes == 64):
        return x / y
    inverse, size = 1 / y, abs(x)
    rough = x * inverse
    quotient = math_op("copysign", fma(fma(-rough, y, x), inverse, rough), rough)
    top = select((abs(y) > 2.0**-200) & (abs(y) < 2.0**200), y.like(2.0**700), 0)
    is_usual = (size < top) & ((size > 2.0**-700) | x.eq(0))
    return patch_lanes(~is_usual, quotient, lambda: x / y)


def _truncated_remainder(x: Value, y: Value) -> Value:
    """`%` calls the C library for each lane. Where the quotient is a small number, it is at most
    one too large, and a fused multiply-add leaves the exact rest.
    """
    if max(x.lanes, y.lanes) == 1:
        return x % y
    top, bottom = abs(x), abs(y)
    rest = fma(-math_op("trunc", quotient := top / bottom), bottom, top)
    usual = math_op("copysign", select(rest < 0, rest + bottom, rest), x)
    is_usual = (quotient < 2.0 ** np.finfo(x.dtype).nmant) & (bottom < np.inf)
    return patch_lanes(~is_usual, usual, lambda: x % y)


def _float_divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """As Python and NumPy do it, from the exact remainder."""
    exact = _truncated_remainder(x, y)
    wrong_sign = exact.ne(0) & ((y < 0) ^ (exact < 0))
    rest = select(exact.eq(0), math_op("copysign", 0, y), select(wrong_sign, exact + y, exact))
    quotient = (x - exact) / y
    quotient = select(wrong_sign, quotient - 1, quotient)
    whole = math_op("floor", quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    whole = select(quotient.eq(0), math_op("copysign", 0, x / y), whole)
    return select(y.eq(0), x / y, whole), rest


def _integer_divmod(x: Value, y: Value, which: int) -> Value:
    """No CPU divides vectors of integers. Floats do it exactly, while they hold the operands."""
    if max(x.lanes, y.lanes) == 1 or x.kernel.vector_bytes < 32:
        return _divide_integers(x, y)[which]
    top, bottom = (v.to(dtypes.int64) for v in (x, y))
    a, b = ((v + _MAGIC_BITS).bits(dtypes.float64) - _MAGIC for v in (top, bottom))
    quotient = math_op("floor", a / b)
    result = ((a - quotient * b if which else quotient) + _MAGIC).bits(dtypes.int64) - _MAGIC_BITS
    half = 2**50 * (KIND[x.dtype] == "i")
    rare = y.eq(0) | (((top + half) | (bottom + half)).bits(uint64) >= 2**50 + half)
    return patch_lanes(rare, result.to(x.dtype), lambda: _divide_integers(x, y)[which])


def _divide_integers(x: Value, y: Value) -> tuple[Value, Value]:
    """Flooring, and never trapping: not on zero, nor on the lowest integer over -1."""
    signed = KIND[x.dtype] == "i"
    divisor = select(y.eq(0) | y.eq(-1) if signed else y.eq(0), 1, y)
    quotient = x // divisor
    rest = x - quotient * divisor
    if signed:
        wrong_sign = rest.ne(0) & ((rest ^ divisor) < 0)
        quotient = select(y.eq(-1), -x, select(wrong_sign, quotient - 1, quotient))
        rest = select(wrong_sign, rest + divisor, rest)
    return select(y.eq(0), 0, quotient), rest


def _integer_power(x: Value, y: Value) -> Value:
    lanes, unsigned = max(x.lanes, y.lanes), dtypes.unsigned_of(x.dtype)
    exponent = select(y < 0, y & 1, y).bits(unsigned)
    result, base, rest = (Variable(v.widen(lanes)) for v in (x.like(1), x, exponent))
    with x.kernel.forever():
        bits, factor = rest.get(), base.get()
        x.kernel.leave_if(~any_lane(bits.ne(0)))
        result.set(result.get() * select((bits & 1).ne(0), factor, 1))
        base.set(factor * factor)
        rest.set(bits >> 1)
    return select((y < 0) & abs(x).ne(1), 0, result.get())


def _shift(shift: Callable[[Value, Any], Value], x: Value, y: Value) -> Value:
    """A count that is negative, or the width or more, shifts everything out."""
    width = 8 * x.dtype.itemsize
    within = y.bits(dtypes.unsigned_of(y.dtype)) < width
    return select(within, shift(x, y & (width - 1)), shift(shift(x, width - 1), 1))


def _threefry(key: Value, counter: Value) -> Value:
    low, high = threefry_rounds(
        *((x >> shift).to(uint32) for x in (key, counter) for shift in (0, 32))
    )
    result: Value = high.to(uint64) << 32 | low.to(uint64)
    return result


def _next_after(dtype: DType, x: Value, y: Value) -> Value:
    unsigned = dtypes.unsigned_of(dtype)
    bits, toward = (encode(v, dtype).bits(unsigned) for v in (x, y))
    tiniest = toward & 1 << 8 * dtype.itemsize - 1 | 1
    moved = select(x.eq(0), tiniest, select((x < y) ^ (x < 0), bits + 1, bits - 1))
    result = decode(moved, dtype) if dtype in dtypes.HALF else moved.bits(dtype)
    return select(x.ne(x) | y.ne(y), x + y, select(x.eq(y), y, result))


def _saturate(x: Value, dtype: DType) -> Value:
    low, high = dtypes.extremes(dtype)
    inside = select(x > low, x.to(dtype), select(x.eq(x), x.kernel.constant(low, dtype), 0))
    return select(x >= high + 1, high, inside)


def _round_to_odd(x: Value) -> Value:
    """A float64 cut to float32's digits. The last one is set if any that were dropped are."""
    bits, dropped = x.bits(uint64), (1 << 29) - 1
    return ((bits | (bits & dropped) + dropped) >> 29 << 29).bits(x.dtype)


def _convert(x: Number, source: DType, dtype: DType) -> Number:
    if KIND[source] == "f" and KIND[dtype] in "iu":
        return _saturate(x, dtype)
    if source is dtypes.float64 and dtype is dtypes.float16:
        x = _round_to_odd(x)  # or rounding to float32 on the way could make a tie
    converted = [part.to(working_type(dtype)) for part in parts(x)]
    return (
        from_parts([*converted, converted[0].like(0)][:2]) if KIND[dtype] == "c" else converted[0]
    )


def _bitcast(x: Value, source: DType, dtype: DType) -> Value:
    bits = encode(x, source).bits(dtypes.unsigned_of(source))
    return decode(bits, dtype) if dtype in dtypes.HALF else bits.bits(dtype)


_SHARED: Implementations = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "mul_no_nan": operator.mul,
    "negative": operator.neg,
    "abs": abs,
    "equal": Value.eq,
    "not_equal": Value.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda test, x, y: each_part(partial(select, test), x, y),
}
_INTEGER: Implementations = {
    **_SHARED,
    "maximum": lambda x, y: select(x > y, x, y),
    "minimum": lambda x, y: select(x < y, x, y),
    "sign": lambda x: select(x > 0, 1, select(x < 0, x.like(0) - 1, 0)),
    "floor_divide": partial(_integer_divmod, which=0),
    "remainder": partial(_integer_divmod, which=1),
    "pow": _integer_power,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": partial(_shift, operator.lshift),
    "bitwise_right_shift": partial(_shift, operator.rshift),
    "threefry": _threefry,
}
_BOOL: Implementations = {
    **_INTEGER,
    **dict.fromkeys(("add", "maximum"), operator.or_),
    **dict.fromkeys(("multiply", "mul_no_nan", "minimum"), operator.and_),
}
_FLOAT: Implementations = {
    **_SHARED,
    **REAL,
    **PORTABLE,
    **{name: partial(math_op, name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "round": partial(math_op, "rint"),
    "chain": lambda tangent, slope: select(tangent.ne(0), tangent * slope, 0),
    "mul_no_nan": mul_no_nan,
    "multiply_add": partial(math_op, "fmuladd"),
    "rarely": lambda condition, x: select(condition, x, 0),
    "nonpositive": lambda x: lesser(x, 0),
    "exp_nonpositive": exp_nonpositive,
    "sech_squared": sech_squared,
    "divide": _divide,
    "maximum": lambda x, y: select(x.ne(x), x, select(x > y, x, y)),
    "minimum": lambda x, y: select(x.ne(x), x, select(x < y, x, y)),
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, abs(x))),
    "floor_divide": lambda x, y: _float_divmod(x, y)[0],
    "remainder": lambda x, y: _float_divmod(x, y)[1],
    "complex": Complex,
}
_COMPLEX: Implementations = {
    **_SHARED,
    **COMPLEX,
    "mul_no_nan": _complex_mul_no_nan,
    "chain": partial(_complex_mul_no_nan, either=False),
    "equal": lambda x, y: x.re.eq(y.re) & x.im.eq(y.im),
    "not_equal": lambda x, y: x.re.ne(y.re) | x.im.ne(y.im),
    "conj": lambda z: Complex(z.re, -z.im),
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
}
TABLES = {"b": _BOOL, "i": _INTEGER, "u": _INTEGER, "f": _FLOAT, "c": _COMPLEX}
# Their results need no rounding to a half type.
_EXACT = frozenset(("where", "negative", "abs", "maximum", "minimum", "sign", "copysign"))


def apply(
    name: str, source: DType, dtype: DType, params: Sequence[Any], operands: Sequence[Number]
) -> Number:
    """The primitive `name` on operands of type `source`, with a result of type `dtype`."""
    if name == "bitcast":
        return _bitcast(operands[0], source, dtype)
    if name == "nextafter":
        return _next_after(dtype, *operands)
    if name == "convert":
        return round_to(_convert(operands[0], source, dtype), dtype)
    result = TABLES[KIND[source]][name](*params, *operands)
    return result if name in _EXACT else round_to(result, dtype)


def multiply_add(x: Number, y: Number, total: Number, fused: bool = True) -> Number:
    """The step of a contraction. A matmul's is the one place where a product is not rounded."""
    if isinstance(x, Complex):
        re = multiply_add(-x.im, y.im, multiply_add(x.re, y.re, total.re))
        return Complex(re, multiply_add(x.im, y.re, multiply_add(x.re, y.im, total.im)))
    if KIND[x.dtype] == "f" and fused:
        return math_op("fmuladd", x, y, total)
    return total | x & y if x.dtype is dtypes.bool_ else total + x * y
