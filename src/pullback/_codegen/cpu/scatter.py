"""The scatter microkernel: a block lists the writes that fall in its range, and then makes them.

The list has no branch to mispredict, and shows which rows to prefetch.
"""

from contextlib import nullcontext

from pullback._codegen.body import Body, Point
from pullback._codegen.language import (
    Kernel,
    Value,
    Variable,
    lesser,
    load,
    prefetch,
    store,
)
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import vector_loop
from pullback._ir.loop_ops import LOAD, STORE
from pullback._loops import tuning
from pullback._loops.heuristics.scatter import ShardedScatter
from pullback._loops.machine import CACHE_LINE
from pullback._support.dtypes import int64, uint8, uint64


class ScatterWriter(Body):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.plan: ShardedScatter = spec.schedule
        self.owned, self.shard = map(self.integer, (*self.plan.sizes, self.plan.shard))
        self.later = range(self.plan.axis + 1, len(self.extents))
        self.store = next(op for op in self.ops if op.opcode is STORE)

    def write(self) -> Kernel:
        axis, chunk = self.plan.axis, self.plan.chunk
        picks = self.kernel.local(8 * (chunk + 1))
        for point in self.nested(range(axis), Point()):
            for start in self.kernel.loop(0, self.extents[axis], chunk):
                count = self._filter(point, start, lesser(start + chunk, self.extents[axis]), picks)
                for at in self.kernel.loop(0, count):
                    ahead = lesser(at + tuning.ROWS_AHEAD * (1 if self.later else 4), count - 1)
                    self._prefetch(point.at(axis, load(picks, ahead, int64)))
                    self._write_row(point.at(axis, load(picks, at, int64)))
        return self.kernel

    def _filter(self, point: Point, start: Value, stop: Value, picks: Value) -> Value:
        """List the steps whose elements this block owns, and give their number."""
        count, width = Variable(self.kernel.index(0)), self.plan.index_lanes
        for ((step, lanes),) in vector_loop(self.kernel, start, stop, width):
            here, place = point.along(self.plan.axis, step, lanes), -self.shard * self.owned
            values = self.run(self.closure(self.store.indices), here)
            for index, scale in zip(self.store.indices, self.store.attr.scales, strict=True):
                place += values[index] * self.integer(scale)
            mine = lanes.restrict(place.bits(uint64) < self.owned.bits(uint64))
            with self.kernel.when(mine.any()) if width > 1 else nullcontext():
                for lane in range(width):
                    store(picks, count.get(), step + lane)
                    count.set(count.get() + mine.mask().lane(lane).to(int64))  # type: ignore[union-attr]
        return count.get()

    def _prefetch(self, point: Point) -> None:
        """The start of each row that a step reads or writes."""
        for op in self.ops:
            if op.opcode not in (LOAD, STORE) or op.attr.predicated:
                continue
            is_row = bool(self.later) and op.attr.strides[-1] == 1
            if op.opcode is STORE or (is_row and (op.indices or op.attr.strides[self.plan.axis])):
                first = point
                for axis in self.later:
                    first = first.at(axis, self.kernel.index(0))
                values = self.run(self.closure(op.indices), first)
                start = self.address(op, first, [values[index] for index in op.indices])
                size = lesser(self.extents[-1] * op.dtype.itemsize, 8 * CACHE_LINE) if is_row else 1
                for line in self.kernel.loop(0, size, CACHE_LINE):
                    prefetch(start, line, uint8, op.opcode is STORE)

    def _write_row(self, point: Point) -> None:
        if not self.later:
            self.run(self.spec.phases[0], point)
            return
        for here in self.nested(self.later[:-1], point):
            for (vector,) in vector_loop(self.kernel, 0, self.extents[-1], self.plan.lanes):
                self.run(self.spec.phases[0], here.along(self.later[-1], *vector))
