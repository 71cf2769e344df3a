"""The schedule for a few rows times a matrix, where each result is a dot product of two runs.

Such a product waits for memory, so nothing is packed. Several columns are read at once, far apart,
since memory delivers more to several streams than to one.
"""

from typing import NamedTuple

from pullback._compiler.schedules.body import Body, Point
from pullback._compiler.schedules.matmul import Axes
from pullback._compiler.schedules.outline import Outline
from pullback._kernel.elementwise import multiply_add
from pullback._kernel.language import Kernel, Value, Variable, lesser, load, prefetch, store
from pullback._kernel.target import Target
from pullback._kernel.vectors import lane_sums, vector_loop

COLUMNS = 256  # whose sums are kept for the epilogue, which can then run on whole vectors
AHEAD = 1024  # bytes


class Dots(NamedTuple):
    axes: Axes  # `m` is -1 for a single row
    rows: int
    streams: int
    lanes: int


def schedule(axes: Axes, rows: int, target: Target) -> Dots:
    streams = 4 if 4 * rows + 6 <= target.registers else 2
    return Dots(axes, rows, streams, target.vector_bytes // axes.dtype.itemsize)


class _Writer(Body):
    def __init__(self, outline: Outline) -> None:
        super().__init__(outline)
        self.plan: Dots = outline.schedule
        self.dtype = self.plan.axes.dtype
        self.dot = next(at for at, op in enumerate(self.ops) if op.kind == "reduce")
        self.sums = self.kernel.local(self.plan.rows * COLUMNS * self.dtype.itemsize)

    def write(self) -> Kernel:
        (m, n, k, *_), streams = self.plan.axes, self.plan.streams
        others = [axis for axis in range(len(self.extents)) if axis not in (m, n, k)]
        for point in self.nested(others, Point()):
            for first in self.kernel.loop(0, self.extents[n], COLUMNS):
                count = lesser(self.extents[n] - first, COLUMNS)
                share = (count + streams - 1) // streams
                for at in self.kernel.loop(0, share):  # past the last column, that one repeats
                    columns = [lesser(at + s * share, count - 1) for s in range(streams)]
                    self._multiply(point, first, columns)
                self._finish(point, first, count)
        return self.kernel

    def _row(self, point: Point, row: Value) -> Point:
        return point.at(self.plan.axes.m, row) if self.plan.axes.m >= 0 else point

    def _multiply(self, point: Point, first: Value, columns: list[Value]) -> None:
        (_, n, k, a, b, dtype), lanes = self.plan.axes, self.plan.lanes
        rows = [self._row(point, self.kernel.index(row)) for row in range(self.plan.rows)]
        starts = [self.locate(b, point.at(n, first + column)) for column in columns]
        zero, stored = self.kernel.constant(0, dtype, lanes), self.ops[b].dtype
        totals = [[Variable(zero) for _ in columns] for _ in rows]
        for ((step, used),) in vector_loop(self.kernel, 0, self.extents[k], lanes):
            of_b = [self.widened(b, start, step, dtype, used) for start in starts]
            for start in starts:
                prefetch(start, step + AHEAD // stored.itemsize, stored)
            for row, line in zip(rows, totals, strict=True):
                of_a = self.widened(a, self.locate(a, row), step, dtype, used)
                for vector, total in zip(of_b, line, strict=True):
                    total.set(multiply_add(of_a, vector, total.get()))
        for number, line in enumerate(totals):
            found = lane_sums([total.get() for total in line])
            for column, total_ in zip(columns, found, strict=True):
                store(self.sums, number * COLUMNS + column, total_)

    def _finish(self, point: Point, first: Value, count: Value) -> None:
        for row in self.kernel.loop(0, self.plan.rows):
            for ((column, lanes),) in vector_loop(self.kernel, 0, count, self.plan.lanes):
                here = self._row(point, row).along(self.plan.axes.n, first + column, lanes)
                sums = load(self.sums, row * COLUMNS + column, self.dtype, lanes.width)
                self.run(self.outline.phases[1], here, {self.dot: sums})


def dots_kernel(outline: Outline) -> Kernel:
    return _Writer(outline).write()
