"""The GEMV microkernel, for a few rows times a large matrix.

Such a matmul waits for memory, so nothing is packed: the matrix is read once, along its runs,
while the arithmetic goes on. Several runs are read side by side, since memory delivers more to
several streams than to one.
"""

from collections.abc import Iterator

from pullback._codegen.body import Body, Point
from pullback._codegen.elementwise import multiply_add
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Value,
    Variable,
    lesser,
    load,
    offset,
    prefetch,
    select,
    store,
)
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import Lanes, lane_sums, vector_loop
from pullback._ir.loop_ops import REDUCE
from pullback._loops import tuning
from pullback._loops.heuristics.contraction import list_stack_loops
from pullback._loops.heuristics.gemv import Gemv

AHEAD = tuning.NEAR_BYTES // 2  # for each of several streams


class GemvWriter(Body):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.plan: Gemv = spec.schedule
        self.m, self.n, self.k, self.a, self.b, self.dtype = self.plan.axes
        self.rows = self.kernel.index(1) if self.m < 0 else self.extents[self.m]
        self.dot = next(at for at, op in enumerate(self.ops) if op.opcode is REDUCE)
        self.fused = self.ops[self.dot].attr.fused
        self.zero = self.kernel.constant(0, self.dtype, self.plan.lanes)
        self.sums, self.width = self.integer(self.plan.scratch_bytes, POINTER), self.plan.columns

    def write(self) -> Kernel:
        for point in self.nested(list_stack_loops(self.extents, self.plan.axes), Point()):
            for first in self.kernel.loop(0, self.extents[self.n], self.width):
                count = lesser(self.extents[self.n] - first, self.width)
                (self._by_columns if self.plan.dots else self._by_rows)(point, first, count)
                self._finish(point, first, count)
        return self.kernel

    def _row(self, point: Point, row: Value) -> Point:
        return point.at(self.m, row) if self.m >= 0 else point

    def _by_columns(self, point: Point, first: Value, count: Value) -> None:
        """Where the number of rows varies, it is often 1, which then gets code of its own."""
        shapes = [(self.plan.streams, self.plan.together)]
        if self.rows.known is not None or self.plan.together == 1:
            return self._dot_all(point, first, count, *shapes[0])
        for _, shape in zip(self.kernel.either(self.rows > 1), [*shapes, (4, 1)], strict=True):
            self._dot_all(point, first, count, *shape)
        return None

    def _dot_all(
        self, point: Point, first: Value, count: Value, streams: int, together: int
    ) -> None:
        """Each result is the dot product of two runs. Past the last row or column, that repeats."""
        for at in self.kernel.loop(0, share := (count + streams - 1) // streams):
            columns = [lesser(at + stream * share, count - 1) for stream in range(streams)]
            starts = [self.locate(self.b, point.at(self.n, first + column)) for column in columns]
            for top in self.kernel.loop(0, self.rows, together):
                rows = [lesser(top + row, self.rows - 1) for row in range(together)]
                for row, sums in zip(rows, self._dots(point, rows, starts), strict=True):
                    for column, total in zip(columns, sums, strict=True):
                        store(self.sums, row * self.width + column, total)

    def _dots(self, point: Point, rows: list[Value], starts: list[Value]) -> list[list[Value]]:
        stored = self.ops[self.b].dtype
        lines = [self.locate(self.a, self._row(point, x)) for x in rows]
        totals = [[Variable(self.zero) for _ in starts] for _ in rows]
        for ((step, used),) in vector_loop(self.kernel, 0, self.extents[self.k], self.plan.lanes):
            of_b = [self.load_as(self.b, start, step, self.dtype, used) for start in starts]
            for start in starts:
                prefetch(start, step + AHEAD // stored.itemsize, stored)
            for line, own in zip(lines, totals, strict=True):
                of_a = self.load_as(self.a, line, step, self.dtype, used)
                for vector, total in zip(of_b, own, strict=True):
                    total.set(multiply_add(of_a, vector, total.get(), self.fused))
        return [lane_sums([total.get() for total in own]) for own in totals]

    def _by_rows(self, point: Point, first: Value, count: Value) -> None:
        """A few rows of B at a time are added to all the sums."""
        depth, streams, corner = self.extents[self.k], self.plan.streams, point.at(self.n, first)
        for row in self.kernel.loop(0, self.rows):
            for at in self.kernel.loop(0, count, self.plan.lanes):
                store(self.sums, row * self.width + at, self.zero)
        for step in self.kernel.loop(0, whole := depth & -streams, streams):
            self._add(
                corner, [step + stream for stream in range(streams)], count, self.plan.together
            )
        for step in self.kernel.loop(whole, depth):
            self._add(corner, [step], count, 1)

    def _vectors(self, count: Value, together: int) -> Iterator[list[tuple[Value, Lanes]]]:
        width = self.plan.lanes
        for column in self.kernel.loop(
            0, whole := count - count % (together * width), together * width
        ):
            yield [(column + number * width, Lanes(width)) for number in range(together)]
        for column in self.kernel.loop(whole, count, width):
            yield [(column, Lanes(width, count - column))]

    def _add(self, corner: Point, steps: list[Value], count: Value, together: int) -> None:
        starts = [self.locate(self.b, corner.at(self.k, step)) for step in steps]
        for vectors in self._vectors(count, together):
            of_b = [
                [self.load_as(self.b, x, at, self.dtype, y) for at, y in vectors] for x in starts
            ]
            later = self._later(corner, steps, vectors[0][0], count)
            for stream in self.kernel.loop(self.rows, len(steps)):
                self._fetch(later, stream, len(vectors))
            for row in self.kernel.loop(0, self.rows):
                self._fetch(later, lesser(row, len(steps) - 1), len(vectors))
                places = [row * self.width + at for at, _ in vectors]
                totals = [load(self.sums, at, self.dtype, self.plan.lanes) for at in places]
                for step, line in zip(steps, of_b, strict=True):
                    source = self.locate(self.a, self._row(corner, row).at(self.k, step))
                    of_a = self.load_as(self.a, source, 0, self.dtype, Lanes(1))
                    totals = [
                        multiply_add(of_a, x, y, self.fused)
                        for x, y in zip(line, totals, strict=True)
                    ]
                for at, total in zip(places, totals, strict=True):
                    store(self.sums, at, total)

    def _later(self, corner: Point, steps: list[Value], column: Value, count: Value) -> Value:
        """Where the first stream will be a little later: in this row, or in its next one."""
        stored = self.ops[self.b].dtype
        column += select(count * stored.itemsize < 2 * AHEAD, count, AHEAD // stored.itemsize)
        following = lesser(steps[-1] + 1, self.extents[self.k] - 1)
        this, other = (self.locate(self.b, corner.at(self.k, x)) for x in (steps[0], following))
        return offset(select(column < count, this, offset(other, -count, stored)), column, stored)

    def _fetch(self, later: Value, stream: Value, vectors: int) -> None:
        """One stream for each row of A: a burst of prefetches would hold up the arithmetic."""
        op = self.ops[self.b]
        start = offset(later, stream * self.integer(op.attr.strides[self.k]), op.dtype)
        for number in range(vectors):
            prefetch(start, number * self.plan.lanes, op.dtype)

    def _finish(self, point: Point, first: Value, count: Value) -> None:
        for row in self.kernel.loop(0, self.rows):
            for ((column, lanes),) in vector_loop(self.kernel, 0, count, self.plan.lanes):
                here = self._row(point, row).along(self.n, first + column, lanes)
                sums = load(self.sums, row * self.width + column, self.dtype, lanes.width)
                self.run(self.spec.phases[1], here, {self.dot: sums})
