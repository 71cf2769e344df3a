"""Scheduling sorts. `_codegen/cpu/sort.py` has the microkernel.

A stable sort has one result, so its blocks may follow the number of threads.
"""

from typing import Any, NamedTuple

from pullback._ir.loop_ops import SORT
from pullback._ir.sizes import Dim, defer, size_hint
from pullback._loops import tuning
from pullback._loops.ir import Buffer, Nest
from pullback._loops.machine import Machine
from pullback._support.dtypes import DType, int32, int64, uint8

PADDING = 256  # elements after a block's own, which whole vectors may touch
MAX_LENGTH = 1 << 32  # an index shares a word with a 32-bit key


class Quicksort(NamedTuple):
    word: DType
    words: int  # 2 for a 64-bit key and its index
    lanes: int
    selects: bool  # whether only the first results are wanted
    # How many results; the blocks that share a line; the words in one array of keys or indices.
    sizes: tuple[Dim, int, Dim]
    scratch_bytes: Dim
    memory: Buffer | None = None  # that the blocks of a line share, in place of scratch
    shard: Any = 0  # the argument that says which block this is


def count_shards(nest: Nest, machine: Machine) -> int:
    """How many blocks share each line. Each reads all of it, which a short selection only does."""
    lines, count = size_hint(nest.parallel_size), size_hint(nest.find(SORT)[0].attr.count)
    if lines >= machine.threads or count < tuning.SHARED_SORT:
        return 1
    return min(machine.threads, tuning.MAX_SORT_SHARDS)


def _pad(length: int, shards: int) -> int:
    if length > MAX_LENGTH:
        raise MemoryError(f"sort: cannot allocate for an axis of {length}, only up to {MAX_LENGTH}")
    return (length // PADDING + 1 + shards) * PADDING


def choose_kernel(nest: Nest, shards: int, machine: Machine) -> Quicksort:
    (op,), length = nest.find(SORT), nest.extents[nest.reduced.index(True)]
    is_wide, (_, gives_indices, count) = nest.ops[op.args[0]].dtype.itemsize == 8, op.attr
    word, words = int64 if is_wide or gives_indices else int32, 1 + (is_wide and gives_indices)
    pitch, lanes = defer(_pad, length, shards), machine.vector_bytes // word.itemsize
    size = 2 * words * pitch * word.itemsize
    memory = (size,) if shards == 1 else (0, Buffer(size * nest.parallel_size, uint8))
    return Quicksort(word, words, lanes, count != length, (count, shards, pitch), *memory)
