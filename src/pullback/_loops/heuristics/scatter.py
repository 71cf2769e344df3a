"""Scheduling scatters by the owner-computes rule. `_codegen/cpu/scatter.py` has the microkernel.

Each block owns a range of the output, looks through all the indices, and makes the writes that
fall in its range. Every element gets its writes in their order, however many blocks there are.
"""

import math
from typing import Any, NamedTuple

from pullback._ir.local_sizes import find_worst
from pullback._ir.loop_ops import STORE
from pullback._ir.sizes import Dim, ceiling, defer, size_hint
from pullback._loops import tuning
from pullback._loops.cost import work
from pullback._loops.heuristics import threads
from pullback._loops.heuristics.loops import count_lanes, find_vector_loops
from pullback._loops.ir import Nest
from pullback._loops.machine import Machine
from pullback._loops.schedule import Directive, Opt, Schedule


class ShardedScatter(NamedTuple):
    axis: int  # the innermost loop along which the indices change
    lanes: int  # along the last loop, if that is a later one
    index_lanes: int
    chunk: int
    sizes: tuple[Dim]  # the elements that one block owns
    scratch_bytes: int = 0
    shard: Any = 0  # the argument that says which block this is


def _find_index_loop(nest: Nest) -> int | None:
    (store,), varies = nest.find(STORE), nest.varies_along()
    axis = max((axis for index in store.indices for axis in varies[index]), default=None)
    later = range(0 if axis is None else axis + 1, len(nest.extents))
    return axis if store.attr.span and set(later) <= set(find_vector_loops(nest)) else None


def choose_grid(nest: Nest, machine: Machine) -> Schedule:
    """Looking through the indices costs each block as much as writing single elements that are in
    the cache, so it takes wide rows, an output beyond the cache, or many threads.
    """
    plain, total = threads.choose_grid(nest, None, None), size_hint(work(nest))
    if (axis := _find_index_loop(nest)) is None or total < tuning.SERIAL_WORK:
        return plain
    outer = tuple(x for x in plain if x.axis is not None and x.axis < axis)
    if size_hint(threads.count_blocks(nest, outer)) >= max(machine.threads, 2):
        return outer
    (store,), width = nest.accesses(STORE), size_hint(math.prod(nest.extents[axis + 1 :]))
    misses = size_hint(store.buffer.nbytes) > 4 * machine.cache_bytes
    if not misses and (machine.threads == 1 or width * machine.threads < tuning.SHARDED_WIDTH):
        return outer
    return (Directive(Opt.SHARD, None, machine.threads),)


def choose_kernel(nest: Nest, shards: int, machine: Machine) -> ShardedScatter:
    axis, (store,), lanes = _find_index_loop(nest), nest.accesses(STORE), count_lanes(nest, machine)
    assert axis is not None
    lanes = min(lanes, 1 << (size_hint(nest.extents[-1]) - 1).bit_length())
    # With few blocks, nearly every vector of indices has some of a block's own.
    index_lanes = machine.vector_bytes // 8 if shards >= tuning.SHARDED_WIDTH else 1
    owned = defer(ceiling, find_worst(store.span), shards)
    return ShardedScatter(axis, lanes, index_lanes, tuning.SCATTER_CHUNK, (owned,))
