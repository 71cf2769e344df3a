"""Powers. Those with a known, small exponent are products, which carry what they lose."""

import math
from typing import Any, TypeAlias

from pullback._codegen.language import Value, fma, select
from pullback._codegen.math import logarithm
from pullback._codegen.math.arithmetic import exact_product, sqrt
from pullback._codegen.math.registry import implements

_Pair: TypeAlias = tuple[Value, Value | None]  # a number, and its error unless it is exact


def _multiply(a: _Pair, b: _Pair) -> _Pair:
    product, lost = exact_product(a[0], b[0])
    for (value, _), (_, error) in ((a, b), (b, a)):
        lost = lost if error is None else fma(value, error, lost)
    return product, lost


def _invert(x: Value) -> _Pair:
    inverse = 1 / x
    return inverse, fma(-inverse, x, 1) * inverse


def _take_root(x: Value, error: Value | None) -> _Pair:
    root = sqrt(x)
    rest = fma(-root, root, x)
    return root, (rest if error is None else rest + error) / (root + root)


def _fixed_power(x: Value, halves: int) -> Value:
    """Each product is nearer to 1 than the result, so none overflows unless that does."""
    if halves == 0:
        return x.like(1)
    if halves % 2:  # unlike a root, a power has a value at minus infinity, and no sign at -0
        x = select(x.eq(-math.inf) | x.eq(0), abs(x), x)
    if abs(halves) == 1:
        return sqrt(x) if halves > 0 else 1 / sqrt(x)
    result = base = (x, None) if halves > 0 else _invert(x)
    for bit in bin(abs(halves) // 2)[3:]:
        result = _multiply(result, result)
        result = _multiply(result, base) if bit == "1" else result
    value, error = _multiply(result, _take_root(*base)) if halves % 2 else result
    if error is None:
        return value
    return select((abs(error) > 0) & (abs(error) < math.inf), value + error, value)


@implements("pow")
def power(*operands: Any) -> Value:
    """Before the base and the exponent may stand the latter's number of halves."""
    *halves, x, y = operands
    return _fixed_power(x, *halves) if halves else logarithm.power(x, y)
