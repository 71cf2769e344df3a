"""Stable sorting of real numbers, in which NaN counts as the largest."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Step, Tangents, Type
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.indexing import take_along
from pullback._primitives.reductions import AlongAxis
from pullback._primitives.views import move_axis, replace_axes
from pullback._support import dtypes
from pullback._support.dtypes import KIND, Array


def _take_first(x: Array, axis: int, count: int) -> Array:
    return x[(*[slice(None)] * axis, slice(count))]


def _find_order(x: Array, axis: int, descending: bool, count: int) -> Array:
    keys = x.astype(np.float32) if x.dtype in dtypes.HALF else x
    if descending:  # reversing twice keeps equal elements in their order
        order = x.shape[axis] - 1 - np.flip(np.flip(keys, axis).argsort(axis, kind="stable"), axis)
    else:
        order = keys.argsort(axis, kind="stable")
    return _take_first(order, axis, count).astype(np.int64, copy=False)


def _sort_values(x: Array, axis: int, descending: bool, count: int) -> Array:
    """NumPy's quick sort will do, unless equal elements may differ in their bits."""
    if x.dtype in dtypes.HALF or (KIND[x.dtype] == "f" and not np.abs(x).min(initial=1) > 0):
        return np.take_along_axis(x, _find_order(x, axis, descending, count), axis)
    rising = np.sort(x, axis)
    return _take_first(np.flip(rising, axis) if descending else rising, axis, count)


class Sort(AlongAxis):
    """The first elements of each sorted line. Parameters: the axis, `descending`, and how many."""

    sized = (2,)

    def __call__(self, x: Node, axis: int, descending: bool = False, count: Dim = None) -> Node:
        return self.bind((x,), (axis, bool(descending), x.shape[axis] if count is None else count))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        (x,), (axis, _, count) = inputs, params
        if KIND[x.dtype] == "c":
            raise TypeError(f"sort: not defined for {x.dtype} (given shape {x.shape})")
        return replace_axes(x.shape, axis, count), x.dtype if self is sort else dtypes.int64

    def numpy(self, step: Step) -> Callable[..., Any]:
        f = _find_order if self is argsort else _sort_values
        return lambda x: f(x, *step.params)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return 8 * math.prod(inputs[0])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        order = argsort.bind(node.inputs, node.params)
        return tangents[0] and take_along(tangents[0], order, node.params[0])

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self(inputs[0], params[0] + 1, *params[1:])

    def expansion(self, inputs: list[Node], params: Params) -> Node | None:
        """A kernel reads each line more than once, so it wants them contiguous."""
        (x,), (axis, *rest), last = inputs, params, inputs[0].ndim - 1
        if axis == last:
            return None
        return move_axis(self(move_axis(x, axis, last), last, *rest), last, axis)


sort, argsort = Sort("sort"), Sort("argsort")
