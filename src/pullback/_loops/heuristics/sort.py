"""Scheduling merge sorts. `_codegen/cpu/sort.py` has the microkernel.

A stable sort has one result, so its blocks may follow the number of threads.
"""

from typing import Any, NamedTuple

from pullback._ir.sizes import Dim, ceiling, defer, size_hint
from pullback._loops import tuning
from pullback._loops.cost import work
from pullback._loops.ir import Buffer, Nest
from pullback._loops.machine import Machine
from pullback._support.dtypes import int64


class MergeSort(NamedTuple):
    # The length of a block's run; which round this is, of 0 to sort runs and then those that merge
    # them; the last round; and the words from one line to the next in `memory`.
    sizes: tuple[Dim, int, int, Dim]
    scratch_bytes: Dim
    memory: Buffer | None = None  # that the rounds share, in place of scratch
    shard: Any = 0  # the argument that says which block this is


def count_shards(nest: Nest, machine: Machine) -> int:
    """Into how many runs to cut each line: a power of two, or 1 if there are lines enough."""
    lines = size_hint(nest.parallel_size)
    if lines >= machine.threads or size_hint(work(nest)) < tuning.BLOCKS * tuning.BLOCK_WORK:
        return 1
    return 1 << (machine.threads - 1).bit_length()


def list_rounds(nest: Nest, shards: int) -> list[MergeSort]:
    length = nest.extents[nest.reduced.index(True)]
    words = 4 * (length + 1)  # two copies of each key and its index. A merge looks one past its end
    if shards == 1:
        return [MergeSort((length, 0, 0, 0), 8 * words)]
    memory, last = Buffer(words * nest.parallel_size, int64), shards.bit_length() - 1
    run = defer(ceiling, length, shards)
    return [MergeSort((run, turn, last, words), 0, memory) for turn in range(last + 1)]
