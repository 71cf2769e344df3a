"""Elementwise functions."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import pullback as pb
from pullback._array.arguments import check_kind, is_sequence
from pullback._extras.operands import promote, widen
from pullback._ir.shapes import broadcast_shapes
from pullback._support.dtypes import INEXACT
from pullback._support.hints.table import explain
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor
from pullback._tracing.ufuncs import ufunc

around, degrees, radians = pb.round, pb.rad2deg, pb.deg2rad


def _sinc_series(order: int, t: Tensor, radius: float) -> Tensor:
    """The Taylor series of a derivative of `sin(t) / t`, to rounding within `radius`."""
    least = float(pb.finfo(t.dtype).eps) / 8
    powers = itertools.count(order % 2, 2)
    total = pb.zeros_like(t)
    for j in [*itertools.takewhile(lambda j: radius**j / math.factorial(j) > least, powers)][::-1]:
        total = total * (t * t) + (-1) ** ((j + order) // 2) / (math.factorial(j) * (j + order + 1))
    return total * t if order % 2 else total


def _sinc_value(order: int, t: Tensor) -> Tensor:
    value = pb.sin(t) / t
    if not order:
        return pb.where(t == 0, 1, value)
    for n in range(1, order + 1):  # Leibniz's rule for t * value = sin(t), which cancels near 0
        value = ((-1) ** (n // 2) * (pb.cos if n % 2 else pb.sin)(t) - n * value) / t
    radius = 1 + order / 3
    return pb.where(pb.abs(t) < radius, _sinc_series(order, t, radius), value)


@cache
def _sinc_derivative(order: int) -> Callable[[Tensor], Tensor]:
    """Each derivative has its own formula. Those of one cut-off series would end in zeros."""
    f = pb.custom_jvp(lambda t: _sinc_value(order, t))
    f.defjvp(lambda t, dt: (f(t[0]), _sinc_derivative(order + 1)(t[0]) * dt[0]))
    return f


def sinc(x: Any, /) -> Tensor:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0. Every derivative is right there too.

    >>> pb.sinc(0.0).item(), round(pb.grad(pb.grad(pb.sinc))(0.0).item(), 3)
    (1.0, -3.29)
    """
    (x,), dtype = widen("sinc", x)
    return pb.astype(_sinc_derivative(0)(x * math.pi), dtype)


def _unit_sign(x: Tensor) -> Tensor:
    """1 or -1. Unlike `abs(x)`, its product with `x` keeps a slope at 0."""
    return pb.copysign(1, x.detach())


@pb.custom_jvp
def _cube_root(x: Tensor) -> Tensor:
    root = pb.copysign(pb.exp2(pb.log2(pb.abs(x)) * (1 / 3)), x)
    # The logarithm is rounded, and a Newton step takes out the error that this makes.
    error = (root - x / (root * root)) * (1 / 3)
    return root - pb.where(pb.isfinite(error), error, 0)


_cube_root.defjvp(lambda x, dx: (root := _cube_root(x[0]), dx[0] / (3 * root * root)))


def cbrt(x: Any, /) -> Tensor:
    """The real cube root. Its derivatives at 0 are not finite.

    >>> pb.cbrt(pb.asarray([-8.0, 27.0])).tolist()
    [-2.0, 3.0]
    """
    (x,), dtype = widen("cbrt", x, kinds="biuf")
    return pb.astype(_cube_root(x), dtype)


def _pair(operation: str, x1: Any, x2: Any) -> list[Tensor]:
    pair = promote(operation, x1, x2, kinds="biuf")
    broadcast_shapes(operation, pair[0].shape, pair[1].shape)
    return pair


@ufunc
def heaviside(x1: Any, x2: Any, /) -> Tensor:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is 0.

    >>> pb.heaviside(pb.asarray([-2.0, 0.0, 3.0]), 0.5).tolist()
    [0.0, 0.5, 1.0]
    """
    x, middle = _pair("heaviside", x1, x2)
    return pb.where(x == 0, middle, pb.where(pb.isnan(x), x.detach() * 1.0, x > 0))


@ufunc
def fmax(x1: Any, x2: Any, /) -> Tensor:
    """`maximum`, where a number wins over NaN."""
    a, b = _pair("fmax", x1, x2)
    return pb.where(pb.isnan(a), b, pb.where(pb.isnan(b), a, pb.maximum(a, b)))


@ufunc
def fmin(x1: Any, x2: Any, /) -> Tensor:
    """`minimum`, where a number wins over NaN."""
    a, b = _pair("fmin", x1, x2)
    return pb.where(pb.isnan(a), b, pb.where(pb.isnan(b), a, pb.minimum(a, b)))


@ufunc
def fmod(x1: Any, x2: Any, /) -> Tensor:
    """The remainder that has the sign of `x1`, as in C.

    >>> pb.fmod(pb.asarray([-5, 5]), 3).tolist()
    [-2, 2]
    """
    a, b = _pair("fmod", x1, x2)
    if check_kind("fmod", node_of(a), "iuf").dtype in INEXACT:
        return _unit_sign(a) * pb.remainder(_unit_sign(a) * a, pb.abs(b))
    rest = pb.remainder(a, b)
    return pb.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def isposinf(x: Any, /) -> Tensor:
    """Where `x` is positive infinity."""
    return pb.equal(check_kind("isposinf", node_of(x), "biuf"), math.inf)


def isneginf(x: Any, /) -> Tensor:
    """Where `x` is negative infinity."""
    return pb.equal(check_kind("isneginf", node_of(x), "biuf"), -math.inf)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """At each place, the choice of the first condition that holds there, or else `default`.

    As with `where`, a NaN in a choice that is not taken does not reach the gradient.

    >>> x = pb.arange(4)
    >>> pb.select([x < 1, x < 3], [x + 10, -x], 7).tolist()
    [10, -1, -2, 7]
    """
    if not (is_sequence(condlist) and is_sequence(choicelist)):
        raise TypeError(explain("select: needs sequences of conditions and choices", "select()"))
    conditions = list(map(node_of, condlist))
    *choices, result = promote("select", *choicelist, default)
    if not conditions or len(conditions) != len(choices):
        raise ValueError(
            f"select: needs one choice for each of at least one condition, but has "
            f"{len(choices)} for {len(conditions)}"
        )
    if wrong := [x.dtype for x in conditions if x.dtype != pb.bool]:
        raise TypeError(f"select: a condition must be bool, not {wrong[0]}")
    broadcast_shapes(
        "select", *(x.shape for x in conditions), *(x.shape for x in (*choices, result))
    )
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = pb.where(condition, choice, result)
    return result
