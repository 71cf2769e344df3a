"""Sliding windows along an axis, and the padding that they slide over."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import Node, Params, Step, Tangents, Type
from pullback._ir.sizes import Dim, larger, size_hint, smaller
from pullback._primitives.elementwise import add
from pullback._primitives.reductions import sum_
from pullback._primitives.views import (
    View,
    along,
    flip,
    full,
    narrow,
    replace_axes,
    reshape,
    slice_,
    update,
    without,
    zeros,
)

MAX_SHIFTS = 8  # elements of a window, up to which overlapping ones are summed term by term


class Windows(View):
    """Turns an axis into two: `x[i * stride + j * dilation]`, for `i < count` and `j < size`.

    Parameters: the axis, the count, the stride, the size and the dilation. All lie inside `x`.
    """

    sized = (1, 2, 3, 4)

    def __call__(self, x: Node, axis: int, count: Dim, stride: Dim, size: Dim, gap: Dim) -> Node:
        return self.bind((x,), (axis, count, stride, size, gap))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        axis, count, _, size, _ = params
        return replace_axes(inputs[0].shape, axis, count, size), inputs[0].dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        axis, count, stride, size, dilation = step.params
        places = np.add.outer(np.arange(count) * stride, np.arange(size) * dilation)
        return lambda x: np.take(x, places, axis)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (axis, count, stride, size, dilation), (shape, dtype) = node.params, node.inputs[0].type
        if stride == size and dilation == 1:  # they tile the axis
            joined = reshape(cotangent, replace_axes(shape, axis, count * size))
            return [update(zeros(shape, dtype), joined, along(shape, axis, 0, count * size))]
        if size_hint(stride) <= size_hint(dilation):
            return [_add_overlapping(cotangent, shape[axis], *node.params)]
        # A polyphase decomposition: a window is a run of blocks, each one stride long.
        run = (size - 1) * dilation // stride + 1
        padded = zeros(replace_axes(shape, axis, count, run * stride), dtype)
        padded = update(padded, cotangent, along(padded.shape, axis + 1, 0, size, dilation))
        blocks = reshape(padded, replace_axes(shape, axis, count, run, stride))
        total = _add_overlapping(blocks, count + run - 1, axis, count, 1, run, 1)
        flat = reshape(total, replace_axes(shape, axis, (count + run - 1) * stride))
        used = along(shape, axis, 0, smaller(flat.shape[axis], shape[axis]))
        return [update(zeros(shape, dtype), slice_(flat, used), used)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        return self(inputs[0], params[0] + 1, *params[1:])


windows = Windows("windows")


def _add_overlapping(x: Node, length: Dim, *params: Any) -> Node:
    """The sum of the windows in `x`, each at its place along an axis of that `length`."""
    axis, count, stride, size, dilation = params
    shape = (*x.shape[:axis], length, *x.shape[axis + 2 :])
    if type(size) is int and 0 < size <= MAX_SHIFTS and stride == 1:  # these fuse into one pass
        parts = (
            reshape(narrow(x, axis + 1, at, 1), without(x.shape, [axis + 1])) for at in range(size)
        )
        places = (along(shape, axis, at * dilation, count) for at in range(size))
        return reduce(add, map(partial(update, zeros(shape, x.dtype)), parts, places))
    # With the windows spread out to where they start, each element sums a diagonal.
    reach = (size - 1) * dilation
    wide = replace_axes(shape, axis, length + reach, size)
    spread = update(
        zeros(wide, x.dtype), flip(x, axis + 1), along(wide, axis, reach, count, stride)
    )
    flat = reshape(spread, replace_axes(shape, axis, wide[axis] * size))
    return sum_(windows(flat, axis, length, size, size, dilation * size + 1), [axis + 1])


class Slide(NamedTuple):
    """How `count` windows of some size move along one axis."""

    count: Dim
    stride: int
    dilation: int
    before: Dim  # how far ahead of the axis the first starts

    def reach(self, size: Dim) -> Dim:
        """From the start of the first to the end of the last."""
        return (self.count - 1) * self.stride + (size - 1) * self.dilation + 1


def slide_windows(
    x: Node, axes: Iterable[int], slides: Iterable[Slide], sizes: Iterable[Dim], fill: Any = 0
) -> Node:
    """`x` with a count and a size in place of each of `axes`. Beyond its ends lies `fill`."""
    moves = sorted(zip(axes, slides, sizes, strict=True), key=lambda move: -move[0])
    shape, place = list(x.shape), list(along(x.shape, 0, 0, x.shape[0]))
    for axis, slide, size in moves:
        start = larger(slide.before, 0)
        shape[axis] = larger(start - slide.before + slide.reach(size), start + x.shape[axis])
        place[axis] = start, 1, x.shape[axis]
    x = update(full(shape, fill, x.dtype), x, place)
    for axis, slide, size in moves:
        skip = place[axis][0] - slide.before
        x = narrow(x, axis, skip, shape[axis] - skip)
        x = windows(x, axis, slide.count, slide.stride, size, slide.dilation)
    return x
