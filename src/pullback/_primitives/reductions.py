"""Reductions and running reductions."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents, Type, constant
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import (
    add,
    bitwise_or,
    cast,
    chain,
    divide,
    equal,
    isnan,
    maximum,
    minimum,
    mul_no_nan,
    multiply,
    where,
)
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.views import (
    Linear,
    broadcast,
    concat,
    flip,
    full,
    iota_along,
    narrow,
    permute,
    positions,
    replace_axes,
    reshape,
    shift_axes,
    without,
)
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType


def identity(combine: Primitive, dtype: DType) -> Any:
    """The value that `combine` leaves others unchanged with."""
    if combine is add or combine is multiply:
        return int(combine is multiply)
    return dtypes.extremes(dtype)[combine is minimum]


def keep_dims(shape: Shape, axes: Sequence[int]) -> Shape:
    """The shape of a reduction that keeps its axes, with size 1."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def attains(x: Node, extreme: Node) -> Node:
    """Where `x` equals its maximum or minimum, which a NaN always does."""
    return bitwise_or(equal(x, extreme), isnan(x))


class Reduce(Primitive):
    """Combines elements along sorted axes, which it removes."""

    def __init__(self, name: str, combine: Elementwise) -> None:
        super().__init__(name)
        self.combine = combine

    def __call__(self, x: Node, axes: Iterable[int], keepdims: bool = False) -> Node:
        axes = tuple(sorted(axes))
        result = self.bind((x,), (axes,)) if axes else x
        return reshape(result, keep_dims(x.shape, axes)) if keepdims else result

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        return without(inputs[0].shape, params[0]), inputs[0].dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        ufunc: Any = self.combine.function
        (axes,), dtype = step.params, step.dtype
        wide = dtypes.accumulator_type(dtype)
        if self.combine is add and dtype in dtypes.INEXACT:
            wide = dtypes.promote(dtype, dtypes.float64)  # NumPy's float32 sums drift
        if wide is dtype:
            return lambda x: ufunc.reduce(x, axes, dtype)
        return lambda x: ufunc.reduce(x, axes, wide).astype(dtype)

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self(inputs[0], shift_axes(params[0]))


class Sum(Reduce, Linear):
    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        shape = node.inputs[0].shape
        return [broadcast(reshape(cotangent, keep_dims(shape, node.params[0])), shape)]


class Prod(Reduce):
    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (axes,), (tangent,) = node.inputs, node.params, tangents
        assert tangent is not None
        order, last = (*without(range(x.ndim), axes), *axes), node.ndim
        rows = (*node.shape, math.prod(x.shape[axis] for axis in axes))
        x, tangent = (reshape(permute(v, order), rows) for v in (x, tangent))
        # The product of the others, without dividing, so that zeros are right at every order.
        before = _shift_up(cumprod(x, last), last, 1, 1)
        after = flip(_shift_up(cumprod(flip(x, last), last), last, 1, 1), last)
        return sum_(chain(tangent, mul_no_nan(before, after)), [last])


class Extreme(Reduce):
    """Of no elements it gives the identity, which the functions that users call refuse."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        (x,) = inputs
        if KIND[x.dtype] == "c":
            raise TypeError(f"{self.name}: not defined for {x.dtype} (given shape {x.shape})")
        return super().infer(inputs, params)

    def numpy(self, step: Step) -> Callable[..., Any]:
        ufunc: Any = self.combine.function
        initial = identity(self.combine, step.dtype)
        return lambda x: ufunc.reduce(x, step.params[0], initial=initial)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (axes,) = node.inputs, node.params
        winners = attains(x, reshape(node, keep_dims(x.shape, axes)))
        count = sum_(cast(winners, dtypes.accumulator_type(x.dtype)), axes)
        return mul_no_nan(
            sum_(where(winners, tangents[0], 0), axes), cast(divide(1, count), x.dtype)
        )


class FirstExtreme(Extreme):
    """In a tie, the first element has the whole derivative."""

    def places(self, x: Node, extreme: Node, axes: Sequence[int]) -> tuple[Node, Node]:
        """Each element's place among those that it is compared with, and that of the winner."""
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        places = cast(positions(shape), dtypes.int32)
        winners = attains(x, reshape(extreme, keep_dims(x.shape, axes)))
        return places, min_(where(winners, places, np.iinfo(np.int32).max), axes, keepdims=True)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        first = equal(*self.places(node.inputs[0], node, *node.params))
        return sum_(where(first, tangents[0], 0), *node.params)


first_max = FirstExtreme("first_max", maximum)
sum_, prod = Sum("sum", add), Prod("prod", multiply)
max_, min_ = Extreme("max", maximum), Extreme("min", minimum)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo broadcasting, by adding up the copies."""
    if x.shape == shape:
        return x
    padded = (*[1] * (x.ndim - len(shape)), *shape)
    return reshape(sum_(x, (i for i, size in enumerate(padded) if size != x.shape[i])), shape)


def _shift_up(x: Node, axis: int, by: int, fill: int) -> Node:
    """`x` moved `by` places up an axis, with `fill` in the gap."""
    gap = full(replace_axes(x.shape, axis, by), fill, x.dtype)
    return narrow(concat([gap, x], axis), axis, 0, x.shape[axis])


class AlongAxis(Primitive):
    """Maps each line along one axis to another line."""

    def __call__(self, x: Node, axis: int) -> Node:
        return self.bind((x,), (axis,))

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self(inputs[0], params[0] + 1)


class Cumulative(AlongAxis):
    def __init__(self, name: str, combine: Elementwise) -> None:
        super().__init__(name)
        self.combine = combine

    def choose_accumulator(self, dtype: DType) -> DType:
        """The type of the running value. A long float32 sum would stop growing."""
        if self.combine is add and dtype in dtypes.INEXACT:
            return dtypes.promote(dtype, dtypes.float64)
        return dtypes.accumulator_type(dtype)

    def numpy(self, step: Step) -> Callable[..., Any]:
        ufunc: Any = self.combine.function
        wide = self.choose_accumulator(step.dtype)
        return lambda x: ufunc.accumulate(x, step.params[0], wide).astype(step.dtype, copy=False)


class CumSum(Cumulative, Linear):
    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (axis,) = node.params
        return [flip(cumsum(flip(cotangent, axis), axis), axis)]


class CumProd(Cumulative):
    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        # The product rule on spans that double in length. It never divides, so zeros are right.
        (x,), (axis,), (tangent,), span = node.inputs, node.params, tangents, 1
        assert tangent is not None
        while span < x.shape[axis]:
            earlier = _shift_up(x, axis, span, 1)
            tangent = add(chain(tangent, earlier), chain(_shift_up(tangent, axis, span, 0), x))
            x, span = mul_no_nan(x, earlier), 2 * span
        return tangent


cumsum, cumprod = CumSum("cumsum", add), CumProd("cumprod", multiply)


def first_true(mask: Node, axis: int) -> Node:
    """The index of the first true element along `axis`, or the last index if there is none."""
    size = mask.shape[axis]
    dtype = dtypes.int32 if type(size) is int and size <= 2**31 else dtypes.int64  # more lanes
    places = cast(iota_along(mask.shape, axis), dtype)
    return cast(min_(where(mask, places, constant(size - 1, dtype)), [axis]), dtypes.int64)
