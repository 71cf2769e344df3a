"""What each elementwise primitive means on integers and booleans, in Z3's bit vectors.

This is what the proofs take on trust, so `test_integer_code.py` compares it with NumPy.
"""

import operator

import z3

from pullback._support.dtypes import KIND, bool_, extremes

INTEGERS = [dtype for dtype, kind in KIND.items() if kind in "biu"]


def width(dtype):
    return 1 if dtype is bool_ else 8 * dtype.itemsize


def literal(value, dtype):
    return z3.BitVecVal(int(value), width(dtype))


def edges(dtype):
    """The values at which integer arithmetic is most often wrong."""
    low, high = map(int, extremes(dtype))
    sizes = (0, 1, 2, 3, 7, width(dtype) - 1, width(dtype), high // 2 + 1, high - 1, high, -low)
    return sorted({x for size in sizes for x in (size, -size) if low <= x <= high})


def bit(condition):
    return z3.If(condition, z3.BitVecVal(1, 1), z3.BitVecVal(0, 1))


def resized(x, signed, size):
    if size <= x.size():
        return z3.Extract(size - 1, 0, x)
    return (z3.SignExt if signed else z3.ZeroExt)(size - x.size(), x)


def floored(quotient, rest, y):
    """From a division that truncates to one that floors."""
    over = z3.And(rest != 0, (rest < 0) != (y < 0))
    return z3.If(over, quotient - 1, quotient), z3.If(over, rest + y, rest)


def _divmod(signed, x, y):
    quotient = x / y if signed else z3.UDiv(x, y)
    pair = quotient, x - quotient * y
    return [z3.If(y == 0, 0, part) for part in (floored(*pair, y) if signed else pair)]


def _table(dtype):
    signed = KIND[dtype] == "i"
    less = operator.lt if signed else z3.ULT
    add, multiply = (
        (operator.or_, operator.and_) if dtype is bool_ else (operator.add, operator.mul)
    )
    return {
        "add": add,
        "subtract": operator.sub,
        "multiply": multiply,
        "mul_no_nan": multiply,
        "negative": operator.neg,
        "abs": lambda x: z3.If(less(x, 0), -x, x),
        "sign": lambda x: z3.If(x == 0, x, z3.If(less(x, 0), literal(-1, dtype), 1)),
        "floor_divide": lambda x, y: _divmod(signed, x, y)[0],
        "remainder": lambda x, y: _divmod(signed, x, y)[1],
        "maximum": lambda x, y: z3.If(less(x, y), y, x),
        "minimum": lambda x, y: z3.If(less(y, x), y, x),
        "equal": lambda x, y: bit(x == y),
        "not_equal": lambda x, y: bit(x != y),
        "less": lambda x, y: bit(less(x, y)),
        "less_equal": lambda x, y: ~bit(less(y, x)),
        "where": lambda test, x, y: z3.If(test == 1, x, y),
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_invert": operator.invert,
        # Z3 reads a count as unsigned, and shifts everything out if it is too large, as NumPy does.
        "bitwise_left_shift": operator.lshift,
        "bitwise_right_shift": operator.rshift if signed else z3.LShR,
    }


MEANINGS = {dtype: _table(dtype) for dtype in INTEGERS}
# Too many products for a solver. A rule may move these, but cannot be proved from what they do.
OPAQUE = ("pow", "threefry")


def applied(name, source, dtype, operands):
    """The primitive `name` on operands of type `source`, with a result of type `dtype`."""
    if name in ("convert", "bitcast"):
        return resized(operands[0], KIND[source] == "i", width(dtype))
    if name in OPAQUE:
        sorts = (x.sort() for x in operands)
        return z3.Function(f"{name} {source}", *sorts, z3.BitVecSort(width(dtype)))(*operands)
    return MEANINGS[source][name](*operands)
