"""Choosing how images lie in memory.

A convolution is a matmul, whose result has its channels last. What is computed from that result
stays in the same order for as long as it can, so a network permutes only at its two ends.
"""

import math
from collections.abc import Sequence
from typing import Any

from pullback._ir.node import Node, Params, Primitive, Step
from pullback._ir.program import Program, replay
from pullback._ir.sizes import Shape, size_hint
from pullback._loops import tuning
from pullback._primitives.arithmetic import barrier, cast, multiply
from pullback._primitives.convolution import as_matmul, convolve, slides_of, unfold
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.reductions import Reduce, sum_
from pullback._primitives.views import (
    broadcast,
    concat,
    inverse,
    permute,
    replace_axes,
    reshape,
    slice_,
    update,
    without,
)
from pullback._primitives.windows import Slide, windows
from pullback._support.dtypes import accumulator_type

Order = Sequence[int]  # the axes of a tensor, from the outermost in memory to the innermost


def choose_layouts(program: Program) -> Program:
    """`program` with matmuls for its convolutions."""
    if not any(step.op is convolve for step in program.steps):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, _Layouts().step))


def _arrange(x: Node, order: Order) -> Node:
    """`x` with its axes in `order`, and axes of size 1 in front if it has too few."""
    if not x.ndim:
        return x
    x = reshape(x, (*[1] * (len(order) - x.ndim), *x.shape))
    while x.op is permute:
        x, order = x.inputs[0], [x.params[0][axis] for axis in order]
    return permute(x, order)


def _make_contiguous(x: Node, order: Order) -> Node:
    """The same, but copied if that reorders it, for an operand that is read many times."""
    x = _arrange(x, order)
    long = [axis for axis in x.params[0] if x.inputs[0].shape[axis] != 1] if x.op is permute else []
    return x if long == sorted(long) else barrier(x)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The runs of axes that a reshape turns into each other, without those of size 1."""
    sides = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups = []
    while all(sides):
        runs = [sides[0].pop(0)], [sides[1].pop(0)]
        sizes = [old[runs[0][0]], new[runs[1][0]]]
        while sizes[0] != sizes[1]:
            if not sides[side := size_hint(sizes[0]) > size_hint(sizes[1])]:
                return None
            runs[side].append(axis := sides[side].pop(0))
            sizes[side] *= (old, new)[side][axis]
        groups.append(runs)
    return None if any(sides) else groups


class _Layouts:
    def __init__(self) -> None:
        self._orders: dict[Node, Order] = {}  # each is a permutation of what lies in that order

    def _hold(self, x: Node, order: Order) -> Node:
        self._orders[y := permute(x, inverse(order))] = order
        return y

    def step(self, step: Step, operands: list[Node]) -> Any:
        if step.op is convolve:
            return self._convolution(*operands, slides=slides_of(step.params))
        held = [x for x in operands if x in self._orders and x.size]
        if held and step.dtype is not None:
            lead = max(held, key=self._count_stored)
            if new := self._in_order(step.op, operands, step.params, lead):
                return new
        return replay(step, operands)

    def _count_stored(self, x: Node) -> int:
        """A broadcast lies as well in one order as in another."""
        return size_hint(_unbroadcast(_arrange(x, self._orders[x])).size)

    def _in_order(
        self, op: Primitive, operands: list[Node], params: Params, lead: Node
    ) -> Node | None:
        order, x = self._orders[lead], _arrange(lead, self._orders[lead])
        place = inverse(order)
        if isinstance(op, Elementwise) and all(y.ndim <= x.ndim for y in operands):
            shape = op.bind(tuple(operands), params).shape
            half = size_hint(math.prod(shape)) / 2
            ways = (_make_contiguous if size_hint(y.size) < half else _arrange for y in operands)
            inputs = (way(_unbroadcast(y), order) for way, y in zip(ways, operands, strict=True))
            result = op.bind(tuple(inputs), params)
            return self._hold(broadcast(result, (shape[axis] for axis in order)), order)
        if isinstance(op, Reduce):
            kept = without(range(x.ndim), params[0])
            left = [kept.index(axis) for axis in order if axis in kept]
            return self._hold(op(x, (place[axis] for axis in params[0])), left)
        if op is permute:
            return self._hold(x, [params[0].index(axis) for axis in order])
        if op is reshape:
            return self._reshape(x, order, lead.shape, params[0])
        if op is windows:
            axis, later = params[0], [a + (a > params[0]) for a in order]
            wider = replace_axes(tuple(later), place[axis], axis, axis + 1)
            return self._hold(windows(x, place[axis], *params[1:]), wider)
        if op is concat:
            return self._hold(
                concat([_arrange(y, order) for y in operands], place[params[0]]), order
            )
        if op in (slice_, update, broadcast) and len(params[0]) == x.ndim:
            inputs = (_arrange(y, order) for y in operands)
            return self._hold(op.bind(tuple(inputs), (tuple(params[0][a] for a in order),)), order)
        return None

    def _reshape(self, x: Node, order: Order, old: Shape, new: Shape) -> Node | None:
        """None if it joins axes that lie apart."""
        if (groups := _groups(old, new)) is None:
            return None
        long = [axis for axis in order if old[axis] != 1]
        groups.sort(key=lambda group: long.index(group[0][0]))
        if [axis for run, _ in groups for axis in run] != long:
            return None
        axes = [axis for _, run in groups for axis in run]
        for axis in (axis for axis, size in enumerate(new) if size == 1):
            axes.insert(axes.index(axis - 1) + 1 if axis else 0, axis)  # in case it is broadcast
        return self._hold(reshape(x, (new[axis] for axis in axes)), axes)

    def _convolution(self, x: Node, kernel: Node, *, slides: list[Slide]) -> Node:
        order, channel = self._orders.get(x, range(x.ndim)), x.ndim - len(slides) - 1
        if x.op is permute:
            order = inverse(x.params[0])
        outputs, inputs = kernel.shape[channel - 1 : channel + 1]
        spreads = inputs == 1 and type(outputs) is int and outputs <= tuning.SHORT
        if not (outputs == 1 or spreads) or channel == 1:
            # With few places to slide over, the windows are less to copy than the kernel.
            places = math.prod([x.shape[channel - 1], *(slide.count for slide in slides)])
            few = type(places) is int and 2 * places <= size_hint(outputs)
            arrange = None if few and kernel.op is not permute else _make_contiguous
            y, axes = as_matmul(_arrange(x, order), order, kernel, slides, arrange)
            return self._hold(y, inverse(axes))
        # With one input or output for each group there is no matmul to tile; groups fill vectors.
        kernel = reshape(
            kernel, replace_axes(kernel.shape, channel - 1, 1, outputs * inputs, count=2)
        )
        view, labels = unfold(_arrange(x, order), order, kernel.shape[channel + 1 :], slides)
        sizes = {axis if axis <= channel else ~axis: n for axis, n in enumerate(kernel.shape)}
        weights = reshape(
            _make_contiguous(kernel, order), (sizes.get(label, 1) for label in labels)
        )
        terms = multiply(*(cast(y, accumulator_type(x.dtype)) for y in (view, weights)))
        summed = (at for at, n in enumerate(labels) if n < 0 or (n == channel and not spreads))
        y = sum_(terms, summed, True)
        shape = (n for n, label in zip(y.shape, labels, strict=True) if label >= 0)
        return self._hold(cast(reshape(y, shape), x.dtype), order)


def _unbroadcast(x: Node) -> Node:
    return x.inputs[0] if x.op is broadcast else x
