"""Comparing within a tolerance, and comparing whole tensors."""

from typing import Any

from pullback._array import arithmetic, reductions
from pullback._array.arguments import peek_type, widen_for_formula
from pullback._array.mathematics import finite
from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import smaller
from pullback._primitives import arithmetic as ops
from pullback._primitives.arithmetic import where
from pullback._primitives.views import slice_, whole
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Tensor, wrap


def isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    x, y = (widen_for_formula(node)[0] for node in promote_operands(a, b))
    broadcast_shapes("isclose", x.shape, y.shape)
    gap = ops.abs_(ops.subtract(x, where(finite(y), y, 0)))
    size = ops.abs_(where(finite(y), y, 0))
    allowed = ops.add(node_of(atol, gap.dtype), ops.multiply(node_of(rtol, gap.dtype), size))
    close = where(finite(y), ops.less_equal(gap, allowed), ops.equal(x, y))
    if equal_nan:
        close = ops.bitwise_or(close, ops.bitwise_and(ops.isnan(x), ops.isnan(y)))
    return wrap(close)


def allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a: Any, b: Any, /, equal_nan: bool = False) -> Tensor:
    """Whether the shapes and all the elements are equal."""
    if peek_type(a).shape != peek_type(b).shape:
        return _equal_after_all(node_of(a), node_of(b), equal_nan)
    same = arithmetic.equal(a, b)
    if equal_nan:
        same |= arithmetic.not_equal(a, a) & arithmetic.not_equal(b, b)
    return reductions.all(same)


def _equal_after_all(x: Node, y: Node, equal_nan: bool) -> Tensor:
    """For shapes that are spelled differently: symbolic sizes may still turn out the same."""
    pairs = list(zip(x.shape, y.shape, strict=False))
    if x.ndim != y.ndim or any(type(m - n) is int and m != n for m, n in pairs):
        return wrap(beside(node_of(False), x, y))
    window = whole(tuple(smaller(m, n) for m, n in pairs))
    same = array_equal(slice_(x, window), slice_(y, window), equal_nan)
    for m, n in pairs:
        same &= arithmetic.equal(node_of(m), n)
    return same
