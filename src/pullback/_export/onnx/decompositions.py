"""Real primitives that ONNX lacks, or that its runtimes lack for some types, in terms of others."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from pullback._export.onnx.operators import operator
from pullback._ir.node import Node, constant, uniform_value
from pullback._ir.rewrite import Rule
from pullback._primitives import arithmetic, elementary
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    cast,
    copysign,
    divide,
    equal,
    floor,
    isnan,
    less,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    remainder,
    subtract,
    where,
)
from pullback._primitives.elementary import atan, cos, erf, exp, expm1, log, log1p, power, sin, sqrt
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.indexing import gather, scatter, selection_shape
from pullback._primitives.rolling import roll
from pullback._primitives.views import (
    along,
    broadcast,
    concat,
    inverse,
    iota,
    move_axis,
    narrow,
    permute,
    replace_axes,
    reshape,
    slice_,
    update,
    without,
)
from pullback._primitives.windows import windows
from pullback._support.dtypes import HALF, KIND, bool_, float32, float64, int64, uint64

Formula = Callable[..., Node]


def _is_negative(x: Node) -> Node:
    """Also -0."""
    return bitwise_or(less(x, 0), less(divide(1, x), 0))


def _is_infinite(x: Node) -> Node:
    return equal(abs_(x), math.inf)


def _expm1(x: Node) -> Node:
    """Kahan's: the error of rounding `exp(x)` cancels in the quotient."""
    y = subtract(u := exp(x), 1)
    return where(equal(u, 1), x, where(less(abs_(x), 1), divide(multiply(y, x), log(u)), y))


def _log1p(x: Node) -> Node:
    y = log(u := add(x, 1))
    return where(equal(u, 1), x, where(less(x, 1), multiply(y, divide(x, subtract(u, 1))), y))


def _erfc(x: Node) -> Node:
    """In the tail, where `1 - erf` cancels, it is Laplace's continued fraction."""
    tail = reduce(lambda rest, k: add(x, divide(k / 2, rest)), range(16, 0, -1), x)
    density = multiply(exp(negative(multiply(x, x))), 1 / math.sqrt(math.pi))
    return where(less(x, 1.7), subtract(1, erf(x)), divide(density, tail))


def _hypot(x: Node, y: Node) -> Node:
    large, small = maximum(abs_(x), abs_(y)), minimum(abs_(x), abs_(y))
    ratio = where(equal(large, 0), 0, divide(small, large))
    size = multiply(large, sqrt(add(multiply(ratio, ratio), 1)))
    return where(bitwise_or(_is_infinite(x), _is_infinite(y)), math.inf, size)


def _atan2(y: Node, x: Node) -> Node:
    ratio = where(equal(y, 0), where(isnan(x), x, 0), divide(abs_(y), abs_(x)))
    angle = atan(where(bitwise_and(_is_infinite(x), _is_infinite(y)), 1, ratio))
    return copysign(where(_is_negative(x), subtract(math.pi, angle), angle), y)


def _atan_in_float64(x: Node) -> Node:
    """One Newton step from the float32 result, which triples its digits."""
    guess = cast(atan(cast(x := minimum(maximum(x, -1e30), 1e30), float32)), float64)
    c, s = cos(guess), sin(guess)
    return where(
        equal(x, 0), x, add(guess, divide(subtract(multiply(x, c), s), add(c, multiply(x, s))))
    )


def _sinh(x: Node) -> Node:
    half, small = exp(multiply(size := abs_(x), 0.5)), expm1(size)
    near = multiply(add(small, divide(small, add(small, 1))), 0.5)
    return copysign(where(less(size, 30), near, multiply(multiply(half, 0.5), half)), x)


def _cosh(x: Node) -> Node:
    half = exp(multiply(abs_(x), 0.5))
    return add(multiply(multiply(half, 0.5), half), divide(divide(0.5, half), half))


def _asinh(x: Node) -> Node:
    near = log1p(
        add(size := abs_(x), divide(multiply(x, x), add(_hypot(x, constant(1, x.dtype)), 1)))
    )
    return copysign(where(less(size, 1e9), near, add(log(size), math.log(2))), x)


def _acosh(x: Node) -> Node:
    near = log1p(add(t := subtract(x, 1), multiply(sqrt(t), sqrt(add(x, 1)))))
    return where(less(x, 1e9), near, add(log(x), math.log(2)))


def _complement(x: Node) -> Node:
    return sqrt(multiply(subtract(1, x), add(1, x)))


def _sech_squared(x: Node) -> Node:
    bottom = add(decay := exp(multiply(abs_(x), -2)), 1)
    return divide(multiply(decay, 4), multiply(bottom, bottom))


def _absorb(product: Node, is_zero: Node) -> Node:
    return where(bitwise_and(isnan(product), is_zero), 0, product)


def _truncate(x: Node, y: Node) -> tuple[Node, Node]:
    """C's remainder, and whether flooring has to mend it."""
    shape = add(x, y).shape
    if KIND[x.dtype] == "f":
        rest = operator("Mod", [x, y], shape, fmod=1)
    else:
        rest = subtract(x, multiply(operator("Div", [x, y], shape), y))
    return rest, bitwise_and(not_equal(rest, 0), bitwise_xor(less(rest, 0), less(y, 0)))


def _float_remainder(x: Node, y: Node) -> Node:
    rest, is_off = _truncate(x, y)
    return where(equal(rest, 0), copysign(0, y), where(is_off, add(rest, y), rest))


def _float_quotient(x: Node, y: Node) -> Node:
    rest, is_off = _truncate(x, y)
    quotient, exact = subtract(divide(subtract(x, rest), y), cast(is_off, x.dtype)), divide(x, y)
    whole = where(equal(quotient, 0), copysign(0, exact), floor(add(quotient, 0.5)))
    return where(
        bitwise_or(equal(y, 0), bitwise_or(_is_infinite(x), _is_infinite(y))), exact, whole
    )


def _divide_integers(x: Node, y: Node) -> tuple[Node, Node]:
    """A runtime may trap on a divisor of 0 or -1."""
    is_minus = equal(y, -1) if KIND[x.dtype] == "i" else constant(False, bool_)
    safe = where(bitwise_or(equal(y, 0), is_minus), 1, y)
    rest, is_off = _truncate(x, safe)
    quotient = subtract(operator("Div", [x, safe], rest.shape), cast(is_off, x.dtype))
    quotient = where(equal(y, 0), 0, where(is_minus, negative(x), quotient))
    return quotient, where(is_off, add(rest, safe), rest)


def _integer_power(x: Node, y: Node) -> Node:
    """By squaring, since Pow goes through floats."""
    known, result, base = uniform_value(y), constant(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize - (KIND[x.dtype] == "i")):
        if known is None or known < 0 or int(known) >> bit:
            result = where(equal(bitwise_and(y, 1 << bit), 0), result, multiply(result, base))
            base = multiply(base, base)
    return where(bitwise_and(less(y, 0), not_equal(abs_(x), 1)), 0, result)


def _times_log(x: Node, y: Node, logarithm: Node) -> Node:
    return where(bitwise_and(equal(x, 0), bitwise_invert(isnan(y))), 0, multiply(x, logarithm))


_OF_FLOATS: dict[str, Formula] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "exp2": lambda x: power(2, x),
    "log2": lambda x: multiply(log(x), 1 / math.log(2)),
    "log10": lambda x: multiply(log(x), 1 / math.log(10)),
    "trunc": lambda x: where(less(x, 0), arithmetic.ceil(x), floor(x)),
    "copysign": lambda x, y: multiply(abs_(x), where(_is_negative(y), constant(-1, x.dtype), 1)),
    "erfc": _erfc,
    "ndtr": lambda x: multiply(elementary.erfc(multiply(x, -math.sqrt(0.5))), 0.5),
    "hypot": _hypot,
    "atan2": _atan2,
    "sech_squared": _sech_squared,
    "logit": lambda x: subtract(log(x), log1p(negative(x))),
    "xlogy": lambda x, y: _times_log(x, y, log(y)),
    "xlog1py": lambda x, y: _times_log(x, y, log1p(y)),
    "mul_no_nan": lambda x, y: _absorb(multiply(x, y), bitwise_or(equal(x, 0), equal(y, 0))),
    "chain": lambda x, y: _absorb(multiply(x, y), equal(x, 0)),
    "multiply_add": lambda a, b, c: add(multiply(a, b), c),
    "exp_nonpositive": exp,
    "nonpositive": lambda x: where(less(x, 0), x, 0),
    "rarely": lambda condition, x: where(condition, x, 0),
    "remainder": _float_remainder,
    "floor_divide": _float_quotient,
    "barrier": lambda x: x,
}
_OF_DOUBLES: dict[str, Formula] = {
    "tan": lambda x: divide(sin(x), cos(x)),
    "sinh": _sinh,
    "cosh": _cosh,
    "atan": _atan_in_float64,
    "asin": lambda x: _atan2(x, _complement(x)),
    "acos": lambda x: _atan2(_complement(x), x),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: copysign(
        multiply(log1p(divide(add(abs_(x), abs_(x)), subtract(1, abs_(x)))), 0.5), x
    ),
}
_OF_INTEGERS: dict[str, Formula] = {
    "floor_divide": lambda x, y: _divide_integers(x, y)[0],
    "remainder": lambda x, y: _divide_integers(x, y)[1],
    "pow": _integer_power,
    "mul_no_nan": multiply,
    "sign": lambda x: subtract(cast(less(0, x), x.dtype), cast(less(x, 0), x.dtype)),
    "abs": lambda x: where(less(x, 0), negative(x), x),
    "negative": lambda x: subtract(0, x),
    "maximum": lambda x, y: where(less(x, y), y, x),
    "minimum": lambda x, y: where(less(x, y), x, y),
    "barrier": lambda x: x,
}
_OF_BOOLEANS: dict[str, Formula] = {
    **dict.fromkeys(("add", "maximum"), bitwise_or),
    **dict.fromkeys(("multiply", "mul_no_nan", "minimum"), bitwise_and),
    "less": lambda x, y: bitwise_and(bitwise_invert(x), y),
    "less_equal": lambda x, y: bitwise_or(bitwise_invert(x), y),
    "where": lambda p, x, y: bitwise_or(bitwise_and(p, x), bitwise_and(bitwise_invert(p), y)),
    "barrier": lambda x: x,
}


def _find_formula(n: Node) -> Formula | None:
    dtype = n.inputs[-1].dtype
    found = {"f": _OF_FLOATS, "b": _OF_BOOLEANS}.get(KIND[dtype], _OF_INTEGERS).get(n.op.name)
    return found or (_OF_DOUBLES.get(n.op.name) if dtype is float64 else None)


def _apply_formula(n: Node) -> Node:
    """A half is rounded once."""
    inputs = (cast(x, float32) if x.dtype in HALF else x for x in n.inputs)
    formula = _find_formula(n)
    assert formula
    return broadcast(cast(formula(*inputs), n.dtype), n.shape)


def _flatten_indices(x: Node, indices: Sequence[Node], axes: Sequence[int]) -> tuple[Node, Node]:
    """`x` as a matrix with a row for each place along the `axes`, and the rows to take."""
    sizes, others = [x.shape[axis] for axis in axes], without(range(x.ndim), axes)
    rows = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        rows = add(multiply(rows, constant(size, int64)), index)
    shape = math.prod(sizes), math.prod(x.shape[axis] for axis in others)
    return reshape(permute(x, (*axes, *others)), shape), rows


def _gather(n: Node, x: Node) -> Node:
    (axes,), indices = n.params, n.inputs[1:]
    if len(axes) > 1:
        matrix, rows = _flatten_indices(x, indices, axes)
        return reshape(gather(matrix, [rows], [0]), n.shape)
    (axis,), (index,) = axes, indices
    y = _take(x, index, axis)
    moved = range(axis, axis + index.ndim)
    return permute(y, (*moved, *without(range(y.ndim), moved)))


def _scatter(n: Node, x: Node, new: Node) -> Node:
    """ScatterElements goes in order, where ScatterND may share repeated indices among threads."""
    (axes, combine), indices = n.params, n.inputs[2:]
    if KIND[n.dtype] == "b":
        wide = {add: maximum, multiply: minimum}.get(combine, combine)
        return cast(scatter(cast(x, int64), cast(new, int64), indices, axes, wide), n.dtype)
    if n.dtype is uint64 and combine in (maximum, minimum):
        x, new = (bitwise_xor(cast(y, int64), -(2**63)) for y in (x, new))
        return cast(bitwise_xor(scatter(x, new, indices, axes, combine), -(2**63)), uint64)
    matrix, rows = _flatten_indices(x, indices, axes)
    shape = (count := math.prod(selection_shape((), indices, ()))), matrix.shape[1]
    how = {None: "none", add: "add", multiply: "mul", maximum: "max", minimum: "min"}[combine]
    inputs = matrix, broadcast(reshape(rows, (count, 1)), shape), reshape(new, shape)
    y = operator("ScatterElements", inputs, reduction=how)
    order = *axes, *without(range(x.ndim), axes)
    y = permute(reshape(y, (x.shape[axis] for axis in order)), inverse(order))
    if KIND[n.dtype] != "f" or combine not in (maximum, minimum):
        return y
    return where(scatter(isnan(x), isnan(new), indices, axes, add), math.nan, y)


def is_padding(n: Node) -> bool:
    return uniform_value(n.inputs[0]) is not None and all(step == 1 for _, step, _ in n.params[0])


def _update(n: Node, x: Node, new: Node) -> Node:
    """One axis at a time."""
    (window,) = n.params
    axis = next(at for at, size in enumerate(x.shape) if window[at] != (0, 1, size))
    start, step, count = window[axis]
    part = slice_(x, along(x.shape, axis, start, count, step))
    new = update(part, new, replace_axes(window, axis, (0, 1, count)))
    if step != 1:
        return scatter(x, move_axis(new, axis, 0), [iota(count, start, step)], [axis])
    after = narrow(x, axis, start + count, x.shape[axis] - start - count)
    return concat([narrow(x, axis, 0, start), new, after], axis)


def _take(x: Node, index: Node, axis: int) -> Node:
    return operator("Gather", [x, index], replace_axes(x.shape, axis, *index.shape), axis=axis)


def _slide(n: Node, x: Node) -> Node:
    axis, count, stride, size, gap = n.params
    return _take(x, add(reshape(iota(count, 0, stride), (count, 1)), iota(size, 0, gap)), axis)


def _roll(n: Node, x: Node, shift: Node) -> Node:
    size: Any = x.shape[n.params[0]]
    return _take(x, remainder(subtract(iota(size), shift), constant(size, int64)), n.params[0])


FORMULAS = [Rule("formula", (Elementwise,), _apply_formula, _find_formula)]
MOVEMENTS = [
    Rule("gather", (gather, "x"), _gather),
    Rule("scatter", (scatter, "x", "new"), _scatter),
    Rule("update", (update, "x", "new"), _update, lambda n, *_: not is_padding(n)),
    Rule("windows", (windows, "x"), _slide),
    Rule("roll", (roll, "x", "shift"), _roll),
]
