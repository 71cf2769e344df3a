"""Dividing a program's batch among the ranks: SPMD partitioning along one axis.

Every rank has the program's whole inputs, and gets its whole outputs. In between, a value may be
sharded, so that each rank computes only its own samples. A sum over the batch becomes an
all-reduce, and a step that mixes samples in any other way gets its operands gathered. So the
choice of what to shard decides the speed, and never the result.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from pullback._control.custom import CHECKPOINT
from pullback._control.scan import SCAN
from pullback._ir.node import Node, Step
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.sizes import Dim, Shape, exact_ratio
from pullback._primitives.arithmetic import add, cast, conjugate, divide, multiply, subtract
from pullback._primitives.elementary import sqrt
from pullback._primitives.higher_order import inline_calls, uses
from pullback._primitives.masks import Mask, cut
from pullback._primitives.moments import count_of, standardize, variance
from pullback._primitives.reductions import sum_
from pullback._primitives.ruled import RULED
from pullback._primitives.views import (
    Broadcast,
    Slice,
    Update,
    along,
    iota,
    narrow,
    replace_axes,
    reshape,
    update,
    zeros,
)
from pullback._support.dtypes import INEXACT, accumulator_type, bool_, int64, uint8
from pullback.distributed._axes import AxisLabels, label_axes, label_leading_axes
from pullback.distributed._collectives import COLLECTIVE, Exchange


class Sharding(NamedTuple):
    """A sharded axis. After a reshape it may be several axes in one: (outer, samples, inner)."""

    axis: int
    outer: Dim = 1

    def shift(self, by: int) -> "Sharding":
        return Sharding(self.axis + by, self.outer)


Shardings = tuple[Sharding | None, ...]


class Share(NamedTuple):
    """A rank has `size` of the batch's `samples`, from `start` on. No rank may have none."""

    samples: int
    start: int
    size: int

    def shape(self, whole: Shape, split: Sharding | None) -> Shape:
        if split is None:
            return whole
        return replace_axes(whole, split.axis, whole[split.axis] // self.samples * self.size)

    def _unfold_shape(self, whole: Shape, split: Sharding, samples: int) -> Shape:
        inner = exact_ratio(whole[split.axis], split.outer * self.samples)
        return replace_axes(whole, split.axis, split.outer, samples, inner)

    def take(self, x: Node, split: Sharding) -> Node:
        unfolded = reshape(x, self._unfold_shape(x.shape, split, self.samples))
        own = narrow(unfolded, split.axis + 1, self.start, self.size)
        return reshape(own, self.shape(x.shape, split))

    def gather(self, part: Node, split: Sharding, whole: Shape) -> Node:
        """As a sum of shards among zeros, since the shards may differ in size."""
        shape = self._unfold_shape(whole, split, self.samples)
        own = reshape(part, self._unfold_shape(whole, split, self.size))
        window = along(shape, split.axis + 1, self.start, self.size)
        return reshape(_all_reduce(update(zeros(shape, part.dtype), own, window)), whole)


def _all_reduce(x: Node) -> Node:
    """Its token is a dummy: `call_in_order` threads the real one."""
    sent = cast(x, uint8) if x.dtype is bool_ else x
    return cast(COLLECTIVE(zeros((), int64), sent, params=(Exchange("all_reduce"),))[1], x.dtype)


class GlobalValue:
    """A value of the whole batch's program, in each layout that has been asked for."""

    def __init__(
        self, share: Share, shape: Shape, node: Node, split: Sharding | None = None
    ) -> None:
        self.share, self.shape, self.split, self._layouts = share, shape, split, {split: node}

    def lay_out(self, split: Sharding | None) -> Node:
        """This rank's shard, or the whole for None."""
        if split not in self._layouts:
            if split is not None:
                node = self.share.take(self.lay_out(None), split)
            else:
                assert self.split
                node = self.share.gather(self._layouts[self.split], self.split, self.shape)
            self._layouts[split] = node
        return self._layouts[split]


@memoize_on_program
def partition(program: Program, batch: Mask, share: Share) -> Program:
    """`program` for one rank. The inputs marked `batch` are sharded, if an axis has its length."""

    def body(nodes: list[Node]) -> list[Node]:
        values = [GlobalValue(share, x.shape, x) for x in nodes]
        for value, marked in zip(values, batch, strict=True):
            if marked and share.samples in value.shape:
                value.split = Sharding(value.shape.index(share.samples))
        return [value.lay_out(None) for value in _interpret(program, values, share)]

    return Program.build(program.inputs, body)


@memoize_on_program
def _partition_body(
    program: Program, splits: Shardings, share: Share, wanted: Shardings = ()
) -> tuple[Program, Shardings]:
    """`program` from shards to shards, and how those lie. The first lie as `wanted`."""
    found: Shardings = ()

    def body(nodes: list[Node]) -> list[Node]:
        nonlocal found
        inputs = zip(program.inputs, nodes, splits, strict=True)
        values = [GlobalValue(share, shape, node, split) for (shape, _), node, split in inputs]
        outputs = _interpret(program, values, share)
        found = (*wanted, *(value.split for value in outputs[len(wanted) :]))
        return _lay_out(outputs, found)

    pairs = zip(program.inputs, splits, strict=True)
    types = [(share.shape(shape, split), dtype) for (shape, dtype), split in pairs]
    return Program.build(types, body), found


def _lay_out(values: Sequence[GlobalValue], splits: Shardings) -> list[Node]:
    return [value.lay_out(split) for value, split in zip(values, splits, strict=True)]


def _interpret(program: Program, inputs: list[GlobalValue], share: Share) -> list[GlobalValue]:
    program = inline_calls(program)

    def rule(step: Step, operands: list[GlobalValue]) -> Any:
        split = step.op in (standardize, variance) and operands[0].split
        if split and split.axis in step.params[0]:
            types = [program.types[at] for at in step.inputs]
            return _interpret(Program.build(types, partial(_by_sums, step)), operands, share)[0]
        shapes = [shape for shape, _ in step.shape] if step.dtype is None else [step.shape]
        sharded = any(x.split for x in operands) and _run_on_shards(program, step, operands, share)
        if sharded:
            values = [GlobalValue(share, *each) for each in zip(shapes, *sharded, strict=True)]
        else:
            values = [GlobalValue(share, x.shape, x) for x in _replay(step, _whole(operands))]
            _shard_again(values, operands)
        return values if step.dtype is None else values[0]

    outputs: list[GlobalValue] = program.interpret(inputs, rule)
    return outputs


def _by_sums(step: Step, inputs: list[Node]) -> list[Node]:
    """Batch statistics as plain sums, so that the ranks exchange those and not the samples."""
    (x, divisor, *eps), axes = inputs, step.params[0]
    for _ in range(2):  # the second pass takes out the rounding error of the first
        x = subtract(x, divide(sum_(x, axes, True), cast(count_of(x, axes), x.dtype)))
    spread = divide(sum_(cast(multiply(x, conjugate(x)), divisor.dtype), axes, True), divisor)
    if step.op is variance:
        return [reshape(spread, step.shape)]
    return [divide(x, cast(sqrt(add(spread, *eps) if eps else spread), x.dtype))]


def _whole(operands: list[GlobalValue]) -> list[Node]:
    return [x.lay_out(None) for x in operands]


def _replay(step: Step, operands: list[Node]) -> list[Node]:
    nodes = replay(step, operands)
    return nodes if step.dtype is None else [nodes]


def _shard_again(values: list[GlobalValue], operands: list[GlobalValue]) -> None:
    """After a step that all ranks computed whole, so that they divide the work that follows."""
    for old in filter(lambda x: x.split, operands[::-1]):
        assert old.split
        axis = old.split.axis
        for new in values:
            if len(new.shape) >= len(old.shape) and exact_ratio(new.shape[axis], new.share.samples):
                new.split = old.split if new.shape[axis] == old.shape[axis] else Sharding(axis)


Sharded = tuple[list[Node], Shardings]


def _run_on_shards(
    program: Program, step: Step, operands: list[GlobalValue], share: Share
) -> Sharded | None:
    """The results of a step that has sharded operands, or None if it needs them whole."""
    if step.op is reshape:
        return _reshape(step, operands[0], share)
    if step.op is SCAN:
        return _scan(step, operands, share)
    if step.op is CHECKPOINT:
        splits = tuple(x.split for x in operands)
        body, found = _partition_body(step.params[0], splits, share)
        return emit(CHECKPOINT, _lay_out(operands, splits), body), found
    rule = _label_ruled(step, operands, share) if step.op is RULED else label_axes(program, step)
    if rule:
        for x, labels in zip(operands, rule.operands, strict=True):
            if x.split and (label := labels[x.split.axis]) is not None:
                return _along(step, operands, share, rule, label, x.split.outer)
    return None


def _along(
    step: Step, operands: list[GlobalValue], share: Share, rule: AxisLabels, label: Any, outer: Dim
) -> Sharded:
    """The results of a step whose axes with this label are sharded."""
    splits, found = (
        tuple(Sharding(labels.index(label), outer) if label in labels else None for labels in side)
        for side in (rule.operands, rule.results)
    )
    nodes = _lay_out(operands, splits)
    for at in rule.positions:
        if splits[at]:
            nodes[at] = reshape(iota(nodes[at].size), nodes[at].shape)
    if (split := found[0]) is None:  # half types round once, after the whole sum
        own = replay(step, [cast(x, accumulator_type(x.dtype)) for x in nodes])
        return [cast(_all_reduce(own), step.dtype)], found
    if isinstance(step.op, Broadcast):
        step = step._replace(params=(share.shape(step.shape, split),))
    elif isinstance(step.op, Slice | Update):
        window = replace_axes(step.params[0], split.axis, (0, 1, nodes[0].shape[split.axis]))
        step = step._replace(params=(window,))
    return _replay(step, nodes), found


def _reshape(step: Step, x: GlobalValue, share: Share) -> Sharded | None:
    """The samples stay sharded if they lie within one axis of the new shape."""
    assert x.split
    before = math.prod(x.shape[: x.split.axis]) * x.split.outer
    for axis, size in enumerate(() if 0 in step.shape else step.shape):
        outer = exact_ratio(before, math.prod(step.shape[:axis]))
        if outer and exact_ratio(size, outer * share.samples):
            split = Sharding(axis, outer)
            return [reshape(x.lay_out(x.split), share.shape(step.shape, split))], (split,)
    return None


def _scan(step: Step, operands: list[GlobalValue], share: Share) -> Sharded:
    body, carried, scanned, *_ = step.params
    carry, xs, fixed = cut([x.split for x in operands], carried, scanned)
    xs = [split if split and split.axis else None for split in xs]  # each step needs all ranks
    others = *(split and split.shift(-1) for split in xs), *fixed
    while True:  # a carry that starts whole, such as zeros, takes the layout that the body gives
        given = _partition_body(body, (*carry, *others), share)[1]
        if (grown := [a or b for a, b in zip(carry, given, strict=False)]) == carry:
            break
        carry = grown
    body, given = _partition_body(body, (*carry, *others), share, tuple(carry))
    nodes = emit(SCAN, _lay_out(operands, (*carry, *xs, *fixed)), body, *step.params[1:])
    return nodes, (*carry, *(split and split.shift(1) for split in given[carried:]))


def _label_ruled(step: Step, operands: list[GlobalValue], share: Share) -> AxisLabels | None:
    """A derivative rule may run on shards if it neither mixes the samples nor counts them."""
    split = next(x.split for x in operands if x.split)
    if len({x.shape[: split.axis + 1] for x in operands}) > 1:
        return None
    rule, count = step.params
    types = [(x.shape, x.lay_out(x.split).dtype) for x in operands]

    def tangents(nodes: list[Node]) -> list[Node]:
        results, others, seeds = cut(nodes, count, len(types) - count)
        smooth = [x if x.dtype in INEXACT else None for x in seeds]
        return [x for x in rule(results, others, smooth) if x]

    try:
        derivative = Program.build(types * 2, tangents)
    except (TypeError, ValueError):  # it will say so itself, if this derivative is ever taken
        return None
    local, found = _partition_body(derivative, (split,) * len(derivative.inputs), share)
    counts = (each.params[0] for each in derivative.all_steps() if each.op is iota)
    length = operands[0].shape[split.axis]
    if (
        uses(local, COLLECTIVE)
        or set(found) - {split}
        or any(exact_ratio(n, length) for n in counts)
    ):
        return None
    return label_leading_axes(step, [x.shape for x in operands], split.axis + 1)
