"""Convolution, in any number of dimensions. Both of its adjoints are convolutions too."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from pullback._ir.interpreter import through_graph
from pullback._ir.node import Node, Params, Primitive, Step, Tangents, Type
from pullback._ir.sizes import Dim, Shape, ceiling
from pullback._primitives.arithmetic import add, barrier, conjugate
from pullback._primitives.contraction import matmul
from pullback._primitives.views import (
    all_batched,
    flip,
    inverse,
    move_axis,
    permute,
    replace_axes,
    reshape,
    slice_,
    update,
    whole,
    zeros,
)
from pullback._primitives.windows import Slide, slide_windows


def slides_of(params: Params) -> list[Slide]:
    return list(map(Slide, *params))


def _swap_batch_and_channels(x: Node, dimensions: int) -> Node:
    """With the two axes before the spatial ones swapped."""
    return move_axis(x, x.ndim - dimensions - 1, x.ndim - dimensions - 2)


class Convolution(Primitive):
    """`(..., batch, in, *lengths)` with `(..., out, in, *sizes)` to `(..., batch, out, *counts)`.

    The leading axes are the same on both sides. As in deep learning, the kernel is not flipped.
    Each parameter is one field of `Slide`, for all the spatial axes.
    """

    sized = (0, 3)

    def __call__(self, x: Node, kernel: Node, slides: Sequence[Slide]) -> Node:
        return self.bind((x, kernel), tuple(zip(*slides, strict=True)))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        (x, kernel), batch = inputs, inputs[0].ndim - len(params[0]) - 2
        return (*x.shape[: batch + 1], kernel.shape[batch], *params[0]), x.dtype

    def numpy(self, step: Step) -> Callable[..., Any]:
        def definition(inputs: list[Node]) -> list[Node]:
            x, kernel = inputs
            return [permute(*as_matmul(x, range(x.ndim), kernel, slides_of(step.params), permute))]

        return lambda *arrays: through_graph(definition, arrays)[0]

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, kernel), (dx, dkernel) = node.inputs, tangents
        left = dx and self.bind((dx, kernel), node.params)
        right = dkernel and self.bind((x, dkernel), node.params)
        return add(left, right) if left and right else left or right

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        (x, kernel), slides, d = node.inputs, slides_of(node.params), len(node.params[0])
        if all(linear):
            return super().transpose(node, cotangent, linear)
        if linear[0]:
            return [convolve_transpose(cotangent, conjugate(kernel), slides, x.shape[-d:]), None]
        # The cotangent slides over the input, and the batch is summed as channels are.
        pairs = zip(kernel.shape[-d:], slides, strict=True)
        swapped = [Slide(size, s.dilation, s.stride, s.before) for size, s in pairs]
        image, window = (_swap_batch_and_channels(y, d) for y in (conjugate(x), cotangent))
        return [None, _swap_batch_and_channels(self(image, window, swapped), d)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        if batched[1]:
            return self.bind(tuple(all_batched(inputs, batched)), params)
        axis = inputs[1].ndim - len(params[0]) - 2  # the two batches become one
        x = move_axis(inputs[0], 0, axis)
        both = x.shape[axis : axis + 2]
        y = self.bind(
            (reshape(x, replace_axes(x.shape, axis, math.prod(both), count=2)), inputs[1]), params
        )
        return move_axis(reshape(y, replace_axes(y.shape, axis, *both)), axis, 0)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        terms = math.prod(inputs[1][-len(step.params[0]) - 1 :])
        return max(math.prod(step.shape) * (1 + terms // 16), *map(math.prod, inputs))


convolve = Convolution("convolve")


def unfold(
    x: Node, order: Sequence[int], sizes: Shape, slides: Sequence[Slide]
) -> tuple[Node, list[int]]:
    """The windows over an input whose axes lie in `order`, and what each of their axes is.

    That is an axis of the input, which stands for the count if it is spatial; `~axis` is a size.
    """
    first = x.ndim - len(slides)
    labels = [*chain(*([axis, ~axis] if axis >= first else [axis] for axis in order))]
    return slide_windows(x, inverse(order)[first:], slides, sizes), labels


def as_matmul(
    x: Node,
    order: Sequence[int],
    kernel: Node,
    slides: Sequence[Slide],
    arrange: Callable[[Node, Sequence[int]], Node] | None = None,
) -> tuple[Node, Sequence[int]]:
    """A convolution as one matmul (im2col) over a view of `x`, whose axes lie in `order`.

    The rows and the contracted axis both follow that order. Returns the result, and the permutation
    back to the usual order. `arrange` permutes the kernel. Without it, the kernel is read as it is,
    and the windows are copied into its order.
    """
    channel = x.ndim - len(slides) - 1
    view, labels = unfold(x, order, kernel.shape[channel + 1 :], slides)
    stack = list(range(channel - 1))
    depth = [label for label in labels if label < 0 or label == channel]
    rows = [label for label in labels if label not in (*stack, *depth)]
    depth = depth if arrange else sorted(depth, key=lambda label: max(label, ~label))
    a = permute(view, map(labels.index, (*stack, *rows, *depth)))
    a, arrange = (a, arrange) if arrange else (barrier(a), permute)
    b = arrange(kernel, (*stack, *(max(label, ~label) for label in depth), channel - 1))
    shared, kept = a.shape[: len(stack)], a.shape[len(stack) : -len(depth)]
    k, out = math.prod(a.shape[-len(depth) :]), b.shape[-1]
    product = matmul(reshape(a, (*shared, math.prod(kept), k)), reshape(b, (*shared, k, out)))
    return reshape(product, (*shared, *kept, out)), inverse((*stack, *rows, channel))


def convolve_transpose(y: Node, kernel: Node, slides: Sequence[Slide], lengths: Shape) -> Node:
    """The transpose of `convolve` as a map of an input with these `lengths`.

    The outputs within one stride use different parts of the kernel, so they become channels.
    """
    d, first = len(slides), y.ndim - len(slides)
    moves, phases = [], []
    for axis, (slide, length) in enumerate(zip(slides, lengths, strict=True), first):
        if slide.stride > 1 and slide.dilation > 1:  # too rare to save the work on these zeros
            y = _place_among_zeros(y, axis, slide.count * slide.stride, slide.stride)
            slide = slide._replace(stride=1)
        size, stride = kernel.shape[axis], slide.stride
        taps, skipped, offset = ceiling(size, stride), slide.before // stride, slide.before % stride
        phases.append((min(size, stride) if type(size) is int else stride, stride, offset))
        kernel = _place_among_zeros(kernel, axis, taps * phases[-1][0], 1)
        count = ceiling(offset + length, stride)
        moves.append(Slide(count, 1, slide.dilation, (taps - 1) * slide.dilation - skipped))
    used, stack = [phase[0] for phase in phases], range(first - 2)
    split = chain(*((n // p, p) for n, p in zip(kernel.shape[first:], used, strict=True)))
    kernel = reshape(kernel, (*kernel.shape[:first], *split))
    taps_at, phases_at = range(first, first + 2 * d, 2), range(first + 1, first + 2 * d, 2)
    for axis in taps_at:
        kernel = flip(kernel, axis)
    channels = kernel.shape[first - 1]
    kernel = permute(kernel, (*stack, *phases_at, first - 1, first - 2, *taps_at))
    merged = replace_axes(kernel.shape, first - 2, math.prod(used) * channels, count=d + 1)
    x = convolve(y, reshape(kernel, merged), moves)
    x = reshape(x, replace_axes(x.shape, first - 1, *used, channels))
    paired = chain(*((first + d + at, first - 1 + at) for at in range(d)))
    x = permute(x, (*stack, first - 2, first - 1 + d, *paired))
    for axis, (_, stride, _) in zip(phases_at, phases, strict=True):
        x = _place_among_zeros(x, axis, stride, 1)
    x = reshape(x, (*x.shape[:first], *(x.shape[at] * x.shape[at + 1] for at in taps_at)))
    cuts = ((offset, 1, length) for (*_, offset), length in zip(phases, lengths, strict=True))
    return slice_(x, (*whole(x.shape[:first]), *cuts))


def _place_among_zeros(x: Node, axis: int, length: Dim, step: int) -> Node:
    """Dilate `x`: place its elements `step` apart among zeros, on an axis of this length."""
    window = replace_axes(whole(x.shape), axis, (0, step, x.shape[axis]))
    return update(zeros(replace_axes(x.shape, axis, length), x.dtype), x, window)
