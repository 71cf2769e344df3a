"""The sort microkernel. It turns a line into integer keys, sorts them, and stores the results.

An index shares a word with its key, or has a second one, so that the order is stable. Where blocks
share a line, each takes a range of the keys. Where few results are wanted, a first pass bounds
their keys, and the others are never copied.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from pullback._codegen.body import Body, Point
from pullback._codegen.cpu.quicksort import Sorter, midpoint, partition_lanes
from pullback._codegen.cpu.sorting_network import sort_vectors
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Value,
    Variable,
    any_lane,
    greater,
    lesser,
    load,
    offset,
    select,
    shuffle,
    store,
)
from pullback._codegen.sort_keys import key_of, key_type, value_of
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import Lanes, across_lanes, vector_loop
from pullback._ir.loop_ops import SORT
from pullback._loops.heuristics.sort import PADDING, Quicksort
from pullback._support.dtypes import KIND, bool_, extremes, int32, int64, working_type

SAMPLES = 1024  # of a line, from which its blocks choose their ranges
KeyTest = Callable[[Value], Value]  # of keys


def _restrict(point: Point, condition: Value) -> Value:
    return condition if (mask := point.lanes.mask()) is None else condition & mask


def _find_ranked(x: Value, rank: Value) -> Value:
    """The lane that has this rank."""
    halves = [[shuffle(x, x, range(at, x.lanes, 2))] for at in (0, 1)]
    (low,), (high,) = sort_vectors(halves)
    return shuffle(low, high, range(x.lanes)).lane(rank)


class SortWriter(Body):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.plan: Quicksort = spec.schedule
        self.axis = spec.reduced.index(True)
        self.sort = next(at for at, op in enumerate(self.ops) if op.opcode is SORT)
        (self.source,), (self.descending, self.gives_indices, _) = self.ops[self.sort][2:]
        self.dtype = working_type(self.ops[self.source].dtype)
        self.key, self.length = key_type(self.dtype), self.extents[self.axis]
        self.least, self.most = (self.kernel.constant(x, self.key) for x in extremes(self.key))
        # Of a vector of keys alone.
        self.width = max(self.plan.lanes * self.plan.word.itemsize // self.key.itemsize, 4)
        self.wanted, self.shards, self.pitch = map(self.integer, self.plan.sizes)
        self.shard = self.integer(self.plan.shard)

    def write(self) -> Kernel:
        plan, pitch = self.plan, self.pitch
        memory = Variable(self.integer(plan.memory or plan.scratch_bytes, POINTER))  # type: ignore[arg-type]
        for point in self.nested([a for a in range(len(self.extents)) if a != self.axis], Point()):
            line, (is_mine, first) = memory.get(), self._find_range(point)
            if plan.memory:
                memory.set(offset(line, 2 * plan.words * pitch, plan.word))
            sorter = Sorter(plan, offset(line, first + self.shard * PADDING, plan.word), pitch)
            count, is_lossy = self._extract(point, is_mine, sorter.find_arrays(0))
            for start, stop, words in sorter.sort(count, self.wanted - first):
                for ((at, lanes),) in vector_loop(self.kernel, 0, stop - start, plan.lanes):
                    result = self._decode(load(words, at, plan.word, plan.lanes))
                    self._store_result(point.along(self.axis, first + start + at, lanes), result)
            if is_lossy is not None:
                with self.kernel.when(is_lossy, rarely=True):
                    self._restore(point, is_mine)
        return self.kernel

    def _decode(self, word: Value) -> Value:
        if not self.gives_indices:
            return value_of(word, self.dtype, self.descending)
        return word if self.plan.words == 2 else word & 0xFFFFFFFF

    def _store_result(self, point: Point, result: Value) -> None:
        self.run(range(self.sort, len(self.ops)), point, {self.sort: result})

    def _load_key(self, point: Point) -> Value:
        return key_of(self.value(self.source, point), self.descending)

    def _sweep(self, point: Point, width: int) -> Iterator[Point]:
        for (vector,) in vector_loop(self.kernel, 0, self.length, width):
            yield point.along(self.axis, *vector)

    def _count(self, point: Point, test: KeyTest) -> Value:
        counts = Variable(self.kernel.constant(0, self.key, self.width))
        for here in self._sweep(point, self.width):
            counts.set(counts.get() + _restrict(here, test(self._load_key(here))).to(self.key))
        return across_lanes(lambda a, b: [a[0] + b[0]], [counts.get().to(int64)])[0]

    def _find_range(self, point: Point) -> tuple[KeyTest | None, Value]:
        """Which keys this block sorts, and how many come before them."""
        if not self.plan.memory:
            bound = self._bound_selection(point) if self.plan.selects else None
            return None if bound is None else lambda key: key <= bound, self.kernel.index(0)
        kernel, samples = self.kernel, self.kernel.local(SAMPLES * self.key.itemsize)
        for at in kernel.loop(0, SAMPLES):  # a step that no period of the data is likely to share
            place = at * 0x9E3779B97F4A7 % self.length
            store(samples, at, self._load_key(point.at(self.axis, place)))
        low, high = (self._find_splitter(samples, self.shard + x) for x in (0, 1))
        high, follows = select(self.shard + 1 < self.shards, high, self.most), self.shard > 0
        first = Variable(kernel.index(0))
        with kernel.when(follows):
            first.set(self._count(point, lambda key: key <= low))
        return lambda key: ((key > low) | ~follows) & (key <= high), first.get()

    def _find_splitter(self, samples: Value, shard: Value) -> Value:
        """The sample below which lie the shares of so many blocks, by bisection on its value."""
        kernel, rank = self.kernel, SAMPLES * self.wanted * shard // (self.length * self.shards)
        low, high = Variable(self.least), Variable(self.most)
        for _ in kernel.loop(0, 8 * self.key.itemsize):
            middle = midpoint(low.get(), high.get())
            counts = Variable(kernel.constant(0, self.key, self.width))
            for at in kernel.loop(0, SAMPLES, self.width):
                is_below = load(samples, at, self.key, self.width) <= middle
                counts.set(counts.get() + is_below.to(self.key))
            enough = across_lanes(lambda a, b: [a[0] + b[0]], [counts.get()])[0].to(int64) > rank
            low.set(select(enough, low.get(), middle + 1))
            high.set(select(enough, middle, high.get()))
        return high.get()

    def _bound_selection(self, point: Point) -> Value:
        """A key that no wanted one exceeds: the greatest of that many groups' minima."""
        kernel, width, bound = self.kernel, self.width, Variable(self.most)
        chunks = (self.wanted + width - 1) // width
        span = self.length // chunks & -width
        with kernel.when(span >= 4 * width):
            highest = Variable(self.least.widen(width))
            for chunk in kernel.loop(0, chunks):
                lowest = Variable(self.most.widen(width))
                for at in kernel.loop(chunk * span, (chunk + 1) * span, width):
                    key = self._load_key(point.along(self.axis, at, Lanes(width)))
                    lowest.set(lesser(lowest.get(), key))
                highest.set(greater(highest.get(), lowest.get()))
            bound.set(_find_ranked(highest.get(), lesser(self.wanted, width) - 1))
        return bound.get()

    def _extract(
        self, point: Point, is_mine: KeyTest | None, arrays: list[Value]
    ) -> tuple[Value, Value | None]:
        """Store the block's items. Gives their number, and whether a key stands for other bits."""
        kernel, width = self.kernel, self.plan.lanes
        count, lossy = Variable(kernel.index(0)), Variable(kernel.constant(0, bool_, width))
        may_lose = KIND[self.dtype] == "f" and not self.gives_indices
        for here in self._sweep(point, width):
            x, at = self.value(self.source, here), here.counters[self.axis]
            items = [key := key_of(x, self.descending)]
            if may_lose:
                lossy.set(lossy.get() | x.ne(x) | x.bits(self.key).eq(self.least))
            mine = is_mine and _restrict(here, is_mine(key))
            skips = mine is not None and not self.plan.memory
            with kernel.when(any_lane(mine)) if skips else nullcontext():  # type: ignore[arg-type]
                if self.gives_indices:
                    index = at + kernel.ramp(width)
                    items = [key, index] if self.key is not int32 else [key.to(int64) << 32 | index]
                if mine is not None:
                    items, taken = partition_lanes(items, mine)  # type: ignore[assignment]
                    count.set((at := count.get()) + taken)
                for array, item in zip(arrays, items, strict=True):
                    store(array, at, item)
        return count.get() if is_mine else self.length, any_lane(lossy.get()) if may_lose else None

    def _restore(self, point: Point, is_mine: KeyTest | None) -> None:
        """Store the zeros and the NaNs again, as they were and in their order."""
        kernel = self.kernel
        for turn in kernel.loop(0, 2):
            special = select(turn.eq(0), kernel.constant(0, self.dtype), math.nan)
            shared = key_of(special, self.descending)
            with kernel.when(is_mine(shared)) if is_mine else nullcontext():
                rank = Variable(self._count(point, lambda key: key < shared))  # noqa: B023
                for at in kernel.loop(0, self.length):
                    x = self.value(self.source, point.at(self.axis, at))
                    with kernel.when(
                        key_of(x, self.descending).eq(shared) & (rank.get() < self.wanted)
                    ):
                        self._store_result(point.at(self.axis, rank.get()), x)
                        rank.set(rank.get() + 1)
