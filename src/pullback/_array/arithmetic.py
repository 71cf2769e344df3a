"""The functions behind the arithmetic, comparison and bit operators, and their relatives."""

import math
from collections.abc import Callable
from typing import Any

from pullback._array.arguments import check_kind
from pullback._ir.node import Node, constant
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives import arithmetic as ops
from pullback._primitives import elementary
from pullback._primitives.arithmetic import cast
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.views import full
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT, KIND
from pullback._tensor.conversion import SCALAR_KIND, convert_sequence, node_of, promote_operands
from pullback._tensor.patterned import Patterned, ask_operands
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Binary, Tensor, wrap

Unary = Callable[[Any], Tensor]


def publish(function: Any, name: str, doc: str) -> None:
    """Make a generated function show and pickle as `pullback.<name>`."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "pullback", doc


def binary(op: Elementwise, doc: str, inexact: bool = False) -> Binary:
    def function(x1: Any, x2: Any, /) -> Tensor:
        mixed = isinstance(x1, Patterned) or isinstance(x2, Patterned)
        if mixed and (result := ask_operands("_combine", x1, x2, op, function)) is not None:
            return result  # type: ignore[no-any-return]
        return wrap(op.bind(tuple(promote_operands(x1, x2, inexact=inexact))))

    publish(function, op.name, doc)
    return function


add = binary(ops.add, "`x1 + x2`.")
subtract = binary(ops.subtract, "`x1 - x2`.")
multiply = binary(ops.multiply, "`x1 * x2`.")
divide = binary(ops.divide, "`x1 / x2`. Integers give the default float.", inexact=True)
remainder = binary(ops.remainder, "`x1 % x2`, which has the sign of `x2`.")
maximum = binary(ops.maximum, "The larger of each pair. NaN wins, and ties share the gradient.")
minimum = binary(ops.minimum, "The smaller of each pair. NaN wins, and ties share the gradient.")
bitwise_and = binary(ops.bitwise_and, "`x1 & x2`.")
bitwise_or = binary(ops.bitwise_or, "`x1 | x2`.")
bitwise_xor = binary(ops.bitwise_xor, "`x1 ^ x2`.")
bitwise_left_shift = binary(ops.left_shift, "`x1 << x2`.")
bitwise_right_shift = binary(ops.right_shift, "`x1 >> x2`.")


def bitwise_invert(x: Any, /) -> Tensor:
    """`~x`."""
    return wrap(ops.bitwise_invert.bind((node_of(x),)))


def negative(x: Any, /) -> Tensor:
    """`-x`."""
    if isinstance(x, Patterned):
        return x._map_payload(negative)
    return wrap(ops.negative.bind((node_of(x),)))


def positive(x: Any, /) -> Tensor:
    """`+x`."""
    if isinstance(x, Patterned):
        return x._map_payload(positive)
    return wrap(check_kind("positive", node_of(x), ops.NUMBERS))


def abs(x: Any, /) -> Tensor:
    """The magnitude of `x`. Its slope at 0 is 0."""
    node = node_of(x)
    return wrap(node if KIND[node.dtype] in "bu" else ops.abs_.bind((node,)))


def square(x: Any, /) -> Tensor:
    """`x * x`."""
    node = node_of(x)
    return wrap(ops.multiply.bind((node, node)))


def reciprocal(x: Any, /) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


def floor_divide(x1: Any, x2: Any, /) -> Tensor:
    """`x1 // x2`. An integer divided by zero gives 0. An infinite operand gives `x1 / x2`."""
    x, y = promote_operands(x1, x2)
    quotient = ops.floor_divide.bind((x, y))
    if x.dtype not in INEXACT:
        return wrap(quotient)
    # Here the standard parts from Python and NumPy, for which inf // 2 is NaN.
    infinite = ops.equal(ops.maximum(ops.abs_(x), ops.abs_(y)), math.inf)
    return wrap(ops.where(infinite, ops.floor(ops.divide(x, y)), quotient))


def divmod(x1: Any, x2: Any, /) -> tuple[Tensor, Tensor]:
    """`x1 // x2` and `x1 % x2`."""
    return floor_divide(x1, x2), remainder(x1, x2)


def pow(x1: Any, x2: Any, /) -> Tensor:
    """`x1 ** x2`."""
    base, exponent = promote_operands(x1, x2)
    if type(x2) in (int, float):
        if base.dtype not in INEXACT and x2 < 0:
            raise ValueError(f"pow: an integer tensor cannot be raised to the power {x2}")
        # Beyond these, real products would be more than two roundings off. NumPy too multiplies
        # out the whole powers of a complex number.
        whole = range(-8, 17) if KIND[base.dtype] == "c" else range(-2, 5)
        if base.dtype not in INEXACT or x2 in whole:
            return wrap(_whole_power(base, int(x2)))
        return wrap(elementary.power(base, x2))
    return wrap(elementary.power(base, exponent))


def _whole_power(x: Node, n: int) -> Node:
    if n == 0:
        return beside(full(x.shape, 1, x.dtype), x)
    factor = x if -1 <= n <= 2 else cast(x, dtypes.accumulator_type(x.dtype))
    if n < 0:
        factor, n = ops.divide(1, factor), -n
    result = factor
    for bit in bin(n)[3:]:
        result = ops.multiply.bind((result, result))
        if bit == "1":
            result = ops.multiply.bind((result, factor))
    return cast(result, x.dtype)


def _compare(name: str, op: Elementwise, x1: Any, x2: Any, swap: bool = False) -> Tensor:
    """`op` in the common type, but exact where that type cannot hold an integer operand."""
    given = convert_sequence(x1, x2), convert_sequence(x2, x1)
    pair: list[Any] = [x if type(x) in SCALAR_KIND else node_of(x) for x in given]
    broadcast_shapes(name, *(x.shape for x in pair if isinstance(x, Node)))
    if swap:
        pair.reverse()
    for side, (x, other) in enumerate((pair, pair[::-1])):
        if not isinstance(x, Node) or KIND[x.dtype] not in "iu":
            continue
        low, high = dtypes.extremes(x.dtype)
        if type(other) is float:
            pair[side] = cast(x, dtypes.float64)
        elif type(other) is int and not low <= other <= high:
            pair[side], pair[1 - side] = 0, 1 if other > 0 else -1
            return wrap(beside(full(x.shape, bool(op.function(*pair)), dtypes.bool_), x))
        elif low and isinstance(other, Node) and other.dtype is dtypes.uint64:
            below = constant(bool(op.function(side, 1 - side)), dtypes.bool_)
            pair[side] = cast(x, dtypes.uint64)
            return wrap(ops.where(ops.less(x, 0), below, op(*pair)))
    a, b = promote_operands(*pair)
    return wrap(op.bind((check_kind(name, a, op.kinds), b)))


def equal(x1: Any, x2: Any, /) -> Tensor:
    """`x1 == x2`."""
    return _compare("equal", ops.equal, x1, x2)


def not_equal(x1: Any, x2: Any, /) -> Tensor:
    """`x1 != x2`."""
    return _compare("not_equal", ops.not_equal, x1, x2)


def less(x1: Any, x2: Any, /) -> Tensor:
    """`x1 < x2`."""
    return _compare("less", ops.less, x1, x2)


def less_equal(x1: Any, x2: Any, /) -> Tensor:
    """`x1 <= x2`."""
    return _compare("less_equal", ops.less_equal, x1, x2)


def greater(x1: Any, x2: Any, /) -> Tensor:
    """`x1 > x2`."""
    return _compare("greater", ops.less, x1, x2, swap=True)


def greater_equal(x1: Any, x2: Any, /) -> Tensor:
    """`x1 >= x2`."""
    return _compare("greater_equal", ops.less_equal, x1, x2, swap=True)


def _logical(name: str, op: Elementwise, x1: Any, x2: Any) -> Tensor:
    a, b = node_of(x1, dtypes.bool_), node_of(x2, dtypes.bool_)
    broadcast_shapes(name, a.shape, b.shape)
    return wrap(op.bind((a, b)))


def logical_and(x1: Any, x2: Any, /) -> Tensor:
    """Where both are nonzero."""
    return _logical("logical_and", ops.bitwise_and, x1, x2)


def logical_or(x1: Any, x2: Any, /) -> Tensor:
    """Where either is nonzero."""
    return _logical("logical_or", ops.bitwise_or, x1, x2)


def logical_xor(x1: Any, x2: Any, /) -> Tensor:
    """Where exactly one is nonzero."""
    return _logical("logical_xor", ops.bitwise_xor, x1, x2)


def logical_not(x: Any, /) -> Tensor:
    """Where `x` is zero."""
    return wrap(ops.bitwise_invert(node_of(x, dtypes.bool_)))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` held between `min` and `max`, either of which may be None.

    >>> pb.clip(pb.asarray([-2, 0, 5]), -1, 3).tolist()
    [-1, 0, 3]
    """
    node = node_of(x)
    if KIND[node.dtype] in "iu":  # a bound beyond the type's range holds nothing back
        low, high = dtypes.extremes(node.dtype)
        min = None if type(min) is int and min <= low else min
        max = None if type(max) is int and max >= high else max
    for op, bound in ((ops.maximum, min), (ops.minimum, max)):
        if bound is not None:
            node, limit = promote_operands(node, bound)
            broadcast_shapes("clip", node.shape, limit.shape)
            node = op.bind((check_kind("clip", node, "biuf"), limit))
    return wrap(node)
