"""Quicksort on SIMD lanes, as in vqsort: partitions by a permutation, and networks at the leaves.

Partitions take turns between two arrays. Each part knows bounds on its keys, so a run of equal
keys ends at once. Past a certain depth the pivot halves those bounds, which limits the worst case.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback._codegen.cpu.sorting_network import Items, sort_vectors
from pullback._codegen.language import (
    Value,
    Variable,
    greater,
    lesser,
    load,
    offset,
    select,
    shuffle,
    store,
)
from pullback._codegen.vectors import first_lanes
from pullback._loops.heuristics.sort import Quicksort
from pullback._support.dtypes import extremes, int32, int64, uint8

SAMPLED_DEPTH = 48  # partitions. At most 64 more then use up the bits of a word
MAX_DEPTH = SAMPLED_DEPTH + 2 * 65


def partition_lanes(items: Items, mask: Value) -> tuple[Items, Value]:
    """The lanes in `mask` first and the others last, and how many those are."""
    kernel, width = mask.kernel, mask.lanes
    bits = kernel.pure("mask_bits", int64, [mask], lanes=1)
    count = kernel.pure("popcount", int64, [bits])
    if width > 8:  # too many for a table, but AVX-512 has an instruction
        (x,), backwards = items, range(width)[::-1]
        front, back = (kernel.pure("compress", x.dtype, [x, m]) for m in (mask, ~mask))
        is_front = kernel.ramp(width, int32) < count.to(int32)
        return [select(is_front, front, shuffle(back, back, backwards))], count
    orders = [sorted(range(width), key=lambda at: not m >> at & 1) for m in range(1 << width)]
    order = load(kernel.table(orders, uint8), bits * width, uint8, width, fixed=True)
    return [kernel.pure("permute", x.dtype, [x, order.to(x.dtype)]) for x in items], count


def midpoint(low: Value, high: Value) -> Value:
    """Rounded down, without overflow."""
    return (low & high) + ((low ^ high) >> 1)


def _median(a: Value, b: Value, c: Value) -> Value:
    return greater(lesser(a, b), lesser(greater(a, b), c))


class _Range(NamedTuple):
    start: Value
    stop: Value
    depth: Value
    floor: Value  # no key is less
    ceiling: Value


class Sorter:
    """`memory` has the arrays of words, `pitch` apart. The items start in the first ones."""

    def __init__(self, plan: Quicksort, memory: Value, pitch: Value) -> None:
        self.kernel, self.memory, self.pitch = memory.kernel, memory, pitch
        self.word, self.words, self.lanes = plan.word, plan.words, plan.lanes
        self.leaf = self.lanes * 8 // self.words
        self.stack = self.kernel.local(8 * len(_Range._fields) * MAX_DEPTH)
        self.height = Variable(self.kernel.index(0))

    def find_arrays(self, depth: Value | int) -> list[Value]:
        first = (depth & 1) * self.words
        return [
            offset(self.memory, self.pitch * (first + at), self.word) for at in range(self.words)
        ]

    def _push(self, part: _Range, wanted: Value) -> None:
        for at, field in enumerate(part):
            store(self.stack, self.height.get() + at, field.to(int64))
        is_needed = part.start < lesser(part.stop, wanted)
        self.height.set(self.height.get() + is_needed.to(int64) * len(part))

    def _pop(self) -> _Range:
        self.height.set(top := self.height.get() - len(_Range._fields))
        fields = [load(self.stack, top + at, int64) for at in range(len(_Range._fields))]
        return _Range(*fields[:3], *(x.to(self.word) for x in fields[3:]))

    def sort(self, count: Value, wanted: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Yields the first `wanted` items, in runs: a start, a stop, and their last words."""
        kernel, zero = self.kernel, self.kernel.index(0)
        bounds = [kernel.constant(x, self.word) for x in extremes(self.word)]
        self._push(_Range(zero, count, zero, *bounds), wanted)
        room = kernel.local(self.leaf * self.word.itemsize)
        with kernel.forever():
            kernel.leave_if(self.height.get().eq(0))
            part = self._pop()
            arrays = [offset(x, part.start, self.word) for x in self.find_arrays(part.depth)]
            size, is_mixed = part.stop - part.start, part.floor < part.ceiling
            is_large = size > self.leaf
            with kernel.when(is_large & is_mixed):
                self._split(part, arrays, size, wanted)
            if self.words == 2:
                with kernel.when(is_large & ~is_mixed):  # the indices become the keys
                    for at in kernel.loop(0, size):
                        store(arrays[0], at, load(arrays[1], at, self.word))
                    self._push(part._replace(floor=zero, ceiling=bounds[1]), wanted)
            with kernel.when(~is_large if self.words == 2 else ~(is_large & is_mixed)):
                self._sort_leaf(arrays, size, room)
                yield part.start, lesser(part.stop, wanted), select(is_large, arrays[0], room)

    def _choose_pivot(self, part: _Range, keys: Value, size: Value) -> Value:
        samples = [load(keys, (size - 1 >> 3) * at, self.word) for at in range(9)]
        ninther = _median(*(_median(*samples[at::3]) for at in range(3)))
        sampled = lesser(ninther, part.ceiling - 1)
        return select(part.depth < SAMPLED_DEPTH, sampled, midpoint(part.floor, part.ceiling))

    def _split(self, part: _Range, arrays: Sequence[Value], size: Value, wanted: Value) -> None:
        """Whole vectors are stored at both ends. The odd lanes go first, so that the gap between
        the ends is whole vectors, and neither overwrites what the other has placed.
        """
        width, pivot = self.lanes, self._choose_pivot(part, arrays[0], size)
        targets, odd = self.find_arrays(part.depth + 1), size & width - 1

        def put(items: Items, at: Value) -> None:
            for target, x in zip(targets, items, strict=True):
                store(target, at, x)

        items, valid = [load(x, 0, self.word, width) for x in arrays], first_lanes(width, odd)
        front, count = partition_lanes(items, (items[0] <= pivot) & valid)
        put(front, part.start)
        put(partition_lanes(items, (items[0] <= pivot) | ~valid)[0], part.stop - width)
        left = Variable(part.start + count)
        for at in self.kernel.loop(odd, size, width):
            items = [load(x, at, self.word, width) for x in arrays]
            parted, count = partition_lanes(items, items[0] <= pivot)
            put(parted, here := left.get())
            put(parted, here + (size - width - at))
            left.set(here + count)
        part, middle = part._replace(depth=part.depth + 1), left.get()
        self._push(part._replace(start=middle, floor=pivot + 1), wanted)
        self._push(part._replace(stop=middle, ceiling=pivot), wanted)

    def _sort_leaf(self, arrays: Sequence[Value], size: Value, room: Value) -> None:
        """By the least network that holds it, whose spare lanes get the greatest word."""
        most, shortest = extremes(self.word)[1], max(self.lanes, 4)
        for length in (shortest << bit for bit in range((self.leaf // shortest).bit_length())):
            width, fits = min(self.lanes, length // 2), size <= length
            with self.kernel.when(fits if length == shortest else fits & (size > length // 2)):
                ramp, limit = self.kernel.ramp(width, self.word), size.to(self.word)
                vectors = [
                    [select(ramp < limit - at, load(x, at, self.word, width), most) for x in arrays]
                    for at in range(0, length, width)
                ]
                for at, items in enumerate(sort_vectors(vectors)):
                    store(room, at * width, items[-1])
