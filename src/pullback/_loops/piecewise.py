"""Indices and predicates that are piecewise affine along a loop.

A comparison, a remainder or a clamp of an affine index has a few breaks, and is affine between
them. If the loop is partitioned there, such an index gives contiguous loads, and such a predicate
is the same in all lanes. That is how `roll`, `pad` and `concat` cost no more than a slice.
"""

import sys
from collections.abc import Collection

from pullback._ir.loop_ops import APPLY, CHECK, CONST, IF, INDEX, LOAD, STORE, Op
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.ir import Nest, OrderedNest
from pullback._support.dtypes import int64

COMPARISONS = "less", "less_equal", "equal", "not_equal"
CLAMPS, DIVISIONS = ("minimum", "maximum"), ("remainder", "floor_divide")


def _find_addressing(nest: Nest) -> list[int]:
    """The ops that decide where, or whether, memory is touched."""
    uses = [op.args[: -1 if op.opcode is STORE else None] for op in nest.find(LOAD, STORE, IF)]
    return nest.closure(arg for args in uses for arg in args)


def _find_hoistable(nest: Nest, inner: Collection[int]) -> set[int]:
    """The ops that can be computed ahead of a segment, before the `inner` loops start."""
    found, written, varies = set[int](), nest.writes, nest.varies_along()
    for at, op in enumerate(nest.ops):
        pure = op.opcode in (CONST, INDEX, APPLY)
        if op.opcode is LOAD and op.attr.buffer.home not in written:
            pure = not isinstance(nest, OrderedNest) or not op.args
        if pure and found.issuperset(op.args) and varies[at].isdisjoint(inner):
            found.add(at)
    return found


def _affine_step(op: Op, steps: list[int], axis: int) -> int | None:
    """The step of an op that has no breaks of its own, from those of its operands."""
    if op.opcode in (INDEX, LOAD):
        own, pairs = op.attr.strides[axis], list(zip(steps, op.attr.scales, strict=False))
        if op.opcode is LOAD:
            return None if own or any(steps) else 0
        factors = [own, *(scale for step, scale in pairs if step)]
        # Longer strides are arguments of a kernel, which its code cannot rely on.
        if all(type(factor) is int and abs(factor) <= tuning.SHORT for factor in factors):
            return int(own + sum(step * scale for step, scale in pairs if step))
        return None
    if op.opcode in (APPLY, CHECK) and not any(steps):
        return 0
    if op.dtype is int64 and op.applies("add", "subtract"):
        return steps[0] + (steps[1] if op.applies("add") else -steps[1])
    if op.applies("where") and steps[1] == steps[2]:
        return steps[1]
    return None


def _breaks_often(nest: Nest, divisor: Op, axis: int) -> bool:
    if divisor.opcode is CONST:
        size = int.from_bytes(divisor.attr, sys.byteorder, signed=True)
    else:
        size = size_hint(divisor.attr.offset) if divisor.opcode is INDEX else tuning.LONG_RUN
    return size < min(size_hint(nest.extents[axis]), tuning.MIN_SEGMENT)


def _step_between_breaks(op: Op, steps: list[int]) -> int | None:
    if op.opcode is CHECK:
        return steps[0]
    if op.applies(*COMPARISONS):
        return 0
    if op.applies(*DIVISIONS) and not steps[1]:
        return steps[0] if op.applies("remainder") else 0
    # Where the bound wins, this step is wrong, so the segments there are one element long.
    return sum(steps) if op.applies(*CLAMPS) and not all(steps) else None


def analyze(nest: Nest, axis: int, inner: Collection[int]) -> tuple[dict[int, int], list[int]]:
    """For the ops that vary along `axis` and serve addresses: how far each of those that are
    piecewise affine steps from lane to lane, and which of them have breaks.
    """
    steps, breaks, varies = dict[int, int](), list[int](), nest.varies_along()
    hoistable = _find_hoistable(nest, inner)
    for at in _find_addressing(nest):
        op = nest.ops[at]
        if axis not in varies[at] or any(axis in varies[x] and x not in steps for x in op.args):
            continue
        if op.opcode is LOAD and op.attr.buffer.home in nest.writes:
            continue
        given = [steps.get(arg, 0) for arg in op.args]
        if (step := _affine_step(op, given, axis)) is not None:
            steps[at] = step
        elif (
            hoistable.issuperset(op.args)
            and not (op.applies(*DIVISIONS) and _breaks_often(nest, nest.ops[op.args[1]], axis))
            and (step := _step_between_breaks(op, given)) is not None
        ):
            steps[at] = step
            breaks.append(at)
    return steps, breaks
