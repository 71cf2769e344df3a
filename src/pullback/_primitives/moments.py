"""Norms, variances and normalised values that neither overflow, underflow nor cancel on the way.

Each takes `x`, in float32 or wider, and the first two parameters of a reduction are `axes` and
`keepdims`. Their formulas share their sums, which the compiler then computes once.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from pullback._ir.node import Node, Params, Tangents, Type, constant
from pullback._ir.sizes import ceiling, size_hint, smaller
from pullback._primitives.arithmetic import (
    abs_,
    add,
    bitwise_and,
    bitwise_or,
    cast,
    chain,
    complex_,
    divide,
    equal,
    imag,
    is_complex,
    less,
    maximum,
    mul_no_nan,
    multiply,
    negative,
    real,
    singular,
    slope,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.composite import Composite
from pullback._primitives.elementary import power, sqrt
from pullback._primitives.elementwise import Elementwise, same
from pullback._primitives.fallback import sum_if
from pullback._primitives.reductions import keep_dims, max_, min_, sum_
from pullback._primitives.views import broadcast, narrow, reshape, without
from pullback._support.dtypes import real_of
from pullback._support.memory import UNCACHED

Axes = Sequence[int]
NEVER_TINY = 1.0  # as an `eps`, it never scales up: for results that would underflow too
SAMPLED = 8  # one row in this many makes the guess at the mean of a long column

# `a * b + c`, in one instruction where there is one. The product may or may not be rounded.
multiply_add = Elementwise(
    "multiply_add",
    lambda a, b, c: a * b + c,
    "f",
    [slope(lambda _, a, b, c: b), slope(lambda _, a, b, c: a), same],
)


def _parts(x: Node) -> list[Node]:
    """A complex product or quotient would spread a NaN from one part to the other."""
    return [real(x), imag(x)] if is_complex(x) else [x]


def _join(parts: Sequence[Node]) -> Node:
    return complex_(*parts) if len(parts) == 2 else parts[0]


def _dot(xs: Sequence[Node], ys: Sequence[Node], times: Callable[..., Node] = multiply) -> Node:
    return reduce(add, map(times, xs, ys))


def count_of(x: Node, axes: Axes) -> Node:
    return constant(math.prod(x.shape[axis] for axis in axes), real_of(x.dtype))


def _less_mean(x: Node, axes: Axes) -> Node:
    return add(x, mul_no_nan(sum_(x, axes, True), cast(divide(-1, count_of(x, axes)), x.dtype)))


def _guess_mean(x: Node, axes: Axes) -> Node:
    """It is measured from the first element, so it is exact for constant data.

    Long columns take it from their first rows, which saves most of a pass over memory. Whatever
    the data, the mean of those is within a few standard deviations of the whole mean.
    """
    if 0 in axes and size_hint(x.size) >= UNCACHED and size_hint(x.shape[0]) >= SAMPLED:
        x = narrow(x, 0, 0, ceiling(x.shape[0], SAMPLED))
    first = x
    for axis in axes:
        first = narrow(first, axis, 0, smaller(first.shape[axis], 1))
    first = sum_(first, [axis for axis in axes if first.shape[axis] != 1], True)  # of one, or none
    rest = divide(sum_(subtract(x, first), axes, True), count_of(x, axes))
    return add(first, where(less(abs_(rest), math.inf), rest, 0))


class _Spread(NamedTuple):
    parts: list[Node]  # of `x`, or of `x` less its mean, times `unit`
    squares: Node  # their sum
    unit: Node  # a power of two, which is 1 unless the squares would leave the range
    back: Node  # its reciprocal


def _spread(x: Node, axes: Axes, centred: bool, eps: Node | float = 0) -> _Spread:
    """Sums the squares plainly, and again at another scale where that overflows or underflows.

    Centring is the corrected two-pass algorithm: the pass over the squares also finds the amount
    by which the guess missed the mean. Underflow does not matter beside an ordinary `eps`.
    """
    parts, count = _parts(x), count_of(x, axes)
    up = 2.0 ** (np.finfo(count.dtype).maxexp * 5 // 8)
    guesses = [_guess_mean(part, axes) for part in parts] if centred else []
    plain = list(map(subtract, parts, guesses)) if centred else parts
    squares = sum_(_dot(plain, plain), axes, True)
    large, small = equal(squares, math.inf), less(add(squares, eps), 1 / up)
    for guess in guesses:  # scaling up could overflow, and such a row is constant
        small = bitwise_and(small, less(abs_(guess), 1))
    one = constant(1, count.dtype)
    unit, back = (where(large, 1 / by, where(small, by, one)) for by in (up, 1 / up))
    again = bitwise_or(large, small)
    if centred:
        shifts = [negative(multiply(guess, unit)) for guess in guesses]
        parts = [multiply_add(part, unit, by) for part, by in zip(parts, shifts, strict=True)]
    else:
        parts = [multiply(part, unit) for part in parts]
    squares = where(again, sum_if(again, _dot(parts, parts), axes), squares)
    if not centred:
        return _Spread(parts, squares, unit, back)
    misses = [
        divide(where(again, sum_if(again, scaled, axes), sum_(unscaled, axes, True)), count)
        for scaled, unscaled in zip(parts, plain, strict=True)
    ]
    squares = maximum(subtract(squares, multiply(_dot(misses, misses), count)), 0)
    return _Spread(list(map(subtract, parts, misses)), squares, unit, back)


def _compute_scaled_root(inputs: Sequence[Node], axes: Axes, centred: bool) -> tuple[_Spread, Node]:
    x, *rest = inputs
    spread = _spread(x, axes, centred, *rest[1:])
    square = divide(spread.squares, rest[0]) if rest else spread.squares
    if rest[1:]:
        square = add(square, multiply(multiply(rest[1], spread.unit), spread.unit))
    return spread, sqrt(square)


class Moment(Composite):
    def __call__(self, x: Node, axes: Axes, keepdims: bool, *rest: Node) -> Node:
        return self.bind((x, *rest), (tuple(sorted(axes)), keepdims))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        x, (axes, keepdims, *_) = inputs[0], params
        return (keep_dims if keepdims else without)(x.shape, axes), real_of(x.dtype)

    def _reshape_result(self, result: Node, inputs: Sequence[Node], params: Params) -> Node:
        return reshape(result, self.infer(tuple(inputs), params)[0])


def _root_tangent(inputs: Sequence[Node], y: Node, root: Node, axes: Axes, seeds: Tangents) -> Node:
    """If `x` is centred then `y` adds up to 0, so the tangent of the mean drops out."""
    tangent, of_divisor, of_eps = (*seeds, None, None)[:3]
    if of_divisor:
        raise TypeError("the correction of a variance has no derivative")
    shares = [singular(of_eps, divide(0.5, root))] if of_eps else []
    if tangent:
        along = sum_(_dot(_parts(tangent), _parts(y), chain), axes, True)
        shares.append(mul_no_nan(along, divide(1, inputs[1])) if inputs[1:] else along)
    return broadcast(reduce(add, shares), root.shape)


class Root(Moment):
    """`sqrt(sum(abs(x) ** 2) / divisor + eps)`, where the last two inputs are optional.

    If it is `centred`, the mean is first taken from `x`. Where it is 0, so is its gradient.
    """

    is_root = True

    def __init__(self, name: str, centred: bool) -> None:
        super().__init__(name)
        self.centred = centred

    def square(self, node: Node) -> Node:
        (x, *rest), axes = node.inputs, node.params[0]
        parts = _parts(centre.bind((x,), (axes,)) if self.centred else x)
        total = sum_(_dot(parts, parts), axes, True)
        for combine, operand in zip((divide, add), rest, strict=False):
            total = combine(total, operand)
        return reshape(total, node.shape)

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        spread, root = _compute_scaled_root(inputs, params[0], self.centred)
        return self._reshape_result(multiply(root, spread.back), inputs, params)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, *rest), axes = node.inputs, node.params[0]
        y = (standardize if self.centred else normalize)(x, axes, *rest)
        root = reshape(node, keep_dims(x.shape, axes))
        return reshape(_root_tangent(node.inputs, y, root, axes, tangents), node.shape)


class Normalize(Composite):
    """`x`, centred if `root` is, over that root of the same inputs. Where that is 0, it is 0."""

    def __init__(self, name: str, root: Root) -> None:
        super().__init__(name)
        self.root = root

    def __call__(self, x: Node, axes: Axes, *rest: Node) -> Node:
        return self.bind((x, *rest), (tuple(sorted(axes)),))

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        spread, root = _compute_scaled_root(inputs, params[0], self.root.centred)
        factor = where(equal(root, 0), 0, divide(1, root))
        return _join([multiply(part, factor) for part in spread.parts])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, *rest), (axes,), tangent = node.inputs, node.params, tangents[0]
        root = self.root(x, axes, True, *rest)
        via_root = cast(negative(_root_tangent(node.inputs, node, root, axes, tangents)), x.dtype)
        factor = cast(divide(1, root), x.dtype)
        times = chain if rest[1:] else singular  # an `eps` keeps the factor finite
        if tangent and self.root.centred:  # in this order, the backward pass has the least to do
            return times(add(_less_mean(tangent, axes), chain(via_root, node)), factor)
        inward = chain(times(via_root, factor), node)
        return add(inward, times(tangent, factor)) if tangent else inward


class Centre(Composite):
    """`x` less its mean."""

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        spread = _spread(inputs[0], params[0], True, NEVER_TINY)
        return _join([multiply(part, spread.back) for part in spread.parts])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        assert tangents[0]
        return _less_mean(tangents[0], node.params[0])


class Variance(Moment):
    """The square of `standard_deviation(x, axes, keepdims, divisor)`."""

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        x, divisor = inputs
        spread = _spread(x, params[0], True, NEVER_TINY)
        result = multiply(multiply(divide(spread.squares, divisor), spread.back), spread.back)
        return self._reshape_result(result, inputs, params)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        x, axes = node.inputs[0], node.params[0]
        whole = reshape(node, keep_dims(x.shape, axes))
        half = _root_tangent(node.inputs, centre.bind((x,), (axes,)), whole, axes, tangents)
        return reshape(mul_no_nan(half, 2), node.shape)


class PowerNorm(Moment):
    """`sum(x ** p) ** (1 / p)` of magnitudes `x`. The third parameter is `p`."""

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        _, norm, peak = _relative_norm(inputs[0], params[0], params[2])
        return self._reshape_result(multiply(norm, peak), inputs, params)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        axes, keepdims, p = node.params
        ratios, norm, _ = _relative_norm(node.inputs[0], axes, p)
        slopes = where(equal(norm, 0), 0, power(divide(ratios, norm), p - 1))
        return sum_(chain(tangents[0], slopes), axes, keepdims)


def _relative_norm(x: Node, axes: Axes, p: float) -> tuple[Node, Node, Node]:
    """`x` over the element that counts most, the norm of that, and that element."""
    peak = (max_ if p > 0 else min_)(stop_gradient(x), axes, True)
    peak = where(bitwise_and(less(0, peak), less(peak, math.inf)), peak, 1)
    ratios = divide(x, peak)
    return ratios, power(sum_(power(ratios, p), axes, True), 1 / p), peak


euclidean_norm = Root("euclidean_norm", centred=False)
standard_deviation = Root("standard_deviation", centred=True)
normalize = Normalize("normalize", euclidean_norm)
standardize = Normalize("standardize", standard_deviation)
centre, variance, power_norm = Centre("centre"), Variance("variance"), PowerNorm("power_norm")
