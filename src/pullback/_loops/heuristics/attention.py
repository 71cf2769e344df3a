"""Scheduling FlashAttention. `_codegen/cpu/attention.py` has the microkernel.

No cut changes a bit of the result, so these may follow the number of threads.
"""

import math
from typing import NamedTuple

from pullback._ir.loop_ops import APPLY, ATTEND, INDEX, Access, Function, Op
from pullback._ir.sizes import Dim, Shape, defer, round_up, size_hint
from pullback._loops import tuning
from pullback._loops.cost import work
from pullback._loops.heuristics.threads import count_blocks, cut, cut_further
from pullback._loops.ir import ATTENTION_LOOPS, Nest
from pullback._loops.machine import Machine
from pullback._loops.schedule import Schedule
from pullback._primitives.arithmetic import subtract
from pullback._support.dtypes import int64

Q, K, V, SCALE, LIMIT, TO_OUT, SHIFT, FACTOR, MEAN = range(9)  # the inputs


class Attention(NamedTuple):
    lanes: int
    rows: int  # of a tile
    queries: int  # vectors of them, in a block
    vectors: int  # of a tile whose lanes run along the features
    keys: int  # in a block
    sizes: tuple[Dim]  # the length of a row of features in scratch
    scratch_bytes: Dim


def is_backward(op: Op) -> bool:
    return len(op.args) > MEAN


def split_backward(nest: Nest, machine: Machine) -> list[Nest]:
    """With fewer heads than threads, the gradient takes two passes, as in FlashAttention-2: one
    over blocks of queries for theirs, and one over blocks of keys for the others.
    """
    m = len(nest.extents) - ATTENTION_LOOPS
    heads = size_hint(math.prod(nest.extents[:m]))
    is_heavy = size_hint(work(nest)) >= tuning.HEAVY_WORK
    if not is_backward(nest.find(ATTEND)[0]) or heads >= machine.threads or not is_heavy:
        return [nest]
    passes = []
    for own in (m, m + 1):
        part = nest.prune(lambda store, own=own: bool(nest.ops[store.args[-1]].attr) == own - m)  # type: ignore[misc]
        reduced = [axis >= m and axis != own for axis in range(len(nest.extents))]
        if part.ops:
            passes.append(part.reindex(part.extents, reduced, tuple))
    return [x if x.reduced[m + 1] else _count_keys_from_block(x, m + 1) for x in passes]


def _count_keys_from_block(nest: Nest, keys: int) -> Nest:
    """The kernel reads each query's limit at the first key of its block, and counts from there."""
    new, along = Nest(nest.extents, nest.reduced), [0] * len(nest.extents)
    along[keys] = 1

    def change(op: Op) -> Op:
        if op.opcode is not ATTEND:
            return op
        first = new.add(INDEX, int64, (), Access(None, 0, tuple(along)))
        limit = new.add(APPLY, int64, (op.args[LIMIT], first), Function(subtract))
        return op._replace(args=(*op.args[:LIMIT], limit, *op.args[LIMIT + 1 :]))

    nest.copy_into(new, range(len(nest.ops)), change)
    return new


def choose_grid(nest: Nest, machine: Machine) -> Schedule:
    """Heads first, since a block of queries or keys reads all of the other side again."""
    m, schedule = len(nest.extents) - ATTENTION_LOOPS, Schedule()
    wanted = 2 * machine.threads
    own = next((axis for axis in (m, m + 1) if not nest.reduced[axis]), None)
    for axis in sorted(range(m), key=lambda a: -size_hint(nest.extents[a]))[: 2 + (own is None)]:
        if schedule:
            schedule = cut_further(nest, schedule, axis, wanted)
        else:
            schedule = (cut(nest, axis, defer(max, nest.extents[axis] // tuning.BLOCKS, 1)),)
    if own is None or size_hint(have := count_blocks(nest, schedule)) >= wanted:
        return schedule
    step = defer(_share, nest.extents[own], have, machine.threads, 16 if own == m else 8)
    return *schedule, cut(nest, own, step)


def _share(extent: int, have: int, threads: int, least: int) -> int:
    step = tuning.QUERIES
    while step > least and have * extent < threads * step:
        step //= 2
    return min(step, extent)


def choose_kernel(nest: Nest, extents: Shape, machine: Machine) -> Attention:
    op, (queries, keys, *widths) = nest.find(ATTEND)[0], extents[-ATTENTION_LOOPS:]
    lanes, rows = machine.vector_bytes // op.dtype.itemsize, 8 if machine.registers > 16 else 6
    # Where the queries are summed over, the size of their blocks decides the order of that sum.
    narrow = size_hint(queries) <= lanes and not nest.reduced[-ATTENTION_LOOPS]
    vectors = 1
    if backward := is_backward(op):
        widest = max(map(size_hint, widths))
        choices = (2, 3, 1) if machine.registers > 16 else (2, 1)
        vectors = min(choices, key=lambda count: round_up(widest, count * lanes) * (1 + 1 / count))
    features = defer(round_up, defer(max, *widths), vectors * lanes)
    size = 2 * lanes * (5 * features + 4 * rows + 2 * tuning.KEYS)
    size += 2 * (keys + rows) * features * backward
    scratch = size * op.dtype.itemsize
    return Attention(lanes, rows, 2 - narrow, vectors, tuning.KEYS, (features,), scratch)
