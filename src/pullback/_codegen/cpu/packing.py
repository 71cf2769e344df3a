"""Copying the operands of a matmul, however they lie, into what a tile reads straight through.

An operand of a narrower type is widened on the way.
"""

from collections.abc import Callable, Iterator

from pullback._codegen.body import Body, Point
from pullback._codegen.language import Value, lesser, load, offset, prefetch, select, store
from pullback._codegen.vectors import Lanes, transpose_square, vector_loop
from pullback._loops import tuning
from pullback._loops.heuristics.contraction import Axes
from pullback._loops.heuristics.gemm import Tiling
from pullback._loops.machine import CACHE_LINE
from pullback._support.dtypes import DType, real_of

_Panels = Callable[[Value], Value]  # where the panel that starts at a column is packed


def whole_or_masked(count: Value, whole: int, stored: DType) -> Iterator[Value | None]:
    """`count`, or None where no mask is needed. Few CPUs can mask narrow elements."""
    if stored.itemsize >= 4:
        yield count
        return
    with count.kernel.when(count >= whole):
        yield None
    with count.kernel.when(count < whole):
        yield count


class Packer:
    """`corner` is where the part to copy starts, `count` its rows or columns, `depth` its steps."""

    def __init__(self, body: Body, axes: Axes, tiling: Tiling) -> None:
        self.body, self.kernel, self.axes, self.tiling = body, body.kernel, axes, tiling
        self.dtype, self.real = axes.dtype, real_of(axes.dtype)

    def block(self, corner: Point, panel: _Panels, count: Value, depth: Value) -> None:
        """Of B. Columns past `count` get zeros or repeats. Their results are never stored."""
        (_, n, k, _, b, _), width = self.axes, self.tiling.columns
        strides = self.body.ops[b].attr.strides
        if self.tiling.runs:
            return self._rows(corner, panel, count, depth)
        pack = self._columns if strides[k] == 1 and self.tiling.parts == 1 else self._elements
        for first in self.kernel.loop(0, count, width):
            here = corner.at(n, corner.counters[n] + first)
            pack(here, panel(first), lesser(count - first, width), depth)

    def _steps(self, at: int, corner: Point, depth: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each step along k, where the operand is there, and where it is a few steps on."""
        k = self.axes.k
        for step in self.kernel.loop(0, depth):
            later = lesser(step + tuning.ROWS_AHEAD, depth - 1)
            here, ahead = (corner.at(k, corner.counters[k] + x) for x in (step, later))
            yield step, self.body.locate(at, here), self.body.locate(at, ahead)

    def strips(self, corner: Point, target: Value, size: Value, count: Value, depth: Value) -> None:
        """Several strips of an A whose rows lie side by side. Rows past `count` get zeros."""
        a, (rows, *_), parts = self.axes.a, self.tiling, self.tiling.parts
        stored, width = self.body.ops[a].dtype, 1 << (rows * parts - 1).bit_length()
        for step, source, ahead in self._steps(a, corner, depth):
            for start in range(0, self.tiling.gathers * rows + 1, CACHE_LINE // stored.itemsize):
                prefetch(ahead, start, stored)
            strips = lesser((count + rows - 1) // rows, self.tiling.gathers)
            for strip in self.kernel.loop(0, strips):
                lanes = Lanes(width, (count - strip * rows) * parts)
                first = offset(source, strip * rows, stored)
                vector = self.body.load_as(a, first, 0, self.real, lanes)
                store(offset(target, strip * size + step * rows, self.dtype), 0, vector)

    def run(self, source: Value, target: Value, depth: Value) -> None:
        """One row of an A that is contiguous along k."""
        for ((step, lanes),) in vector_loop(self.kernel, 0, depth, self.tiling.lanes):
            store(target, step, self.body.load_as(self.axes.a, source, step, self.real, lanes))

    def element(self, at: int, source: Value, target: Value) -> None:
        store(target, 0, self.body.load_as(at, source, 0, self.real, Lanes(self.tiling.parts)))

    def _rows(self, corner: Point, panel: _Panels, count: Value, depth: Value) -> None:
        """A row goes to all the panels at once, since memory is quickest in long runs."""
        b, tiling = self.axes.b, self.tiling
        stored = self.body.ops[b].dtype
        for step, row, ahead in self._steps(b, corner, depth):
            for first in self.kernel.loop(0, count, tiling.columns):
                line = offset(panel(first), step * tiling.columns, self.dtype)
                for used in whole_or_masked(count - first, tiling.columns, stored):
                    for start in range(0, tiling.columns, tiling.lanes // tiling.parts):
                        across = self._across(corner, first + start, count)
                        prefetch(ahead, across, stored)
                        lanes = Lanes(
                            tiling.lanes, None if used is None else (used - start) * tiling.parts
                        )
                        source = offset(row, across, stored)
                        if tiling.runs == 1:
                            vector = self.body.load_as(b, source, 0, self.real, lanes)
                        else:
                            vector = self._splice(corner, source, first + start, count)
                        store(line, start * tiling.parts, vector)

    def _splice(self, corner: Point, source: Value, column: Value, count: Value) -> Value:
        """The vector from `source` on, which may end in the next run of columns."""
        (_, n, _, _, b, dtype), width = self.axes, self.tiling.lanes
        lanes, last = Lanes(width, count - column), lesser(column + width, count) - 1
        places = self.body.distance(b, Point().along(n, corner.counters[n] + column, lanes))
        early, used = (places - places.lane(0)).eq(self.kernel.ramp(width)), lanes.mask()
        assert used is not None
        gap = self._across(corner, last, count) - self._across(corner, column, count)
        later = load(source, gap - (last - column), dtype, width, used & ~early)
        return select(early, load(source, 0, dtype, width, used & early), later)

    def _across(self, corner: Point, column: Value, count: Value) -> Value:
        """How many elements lie between the corner of B and one of its columns."""
        b, n = self.axes.b, self.axes.n
        if self.body.ops[b].attr.strides[n] == 1:
            return column
        there, here = (
            Point().at(n, corner.counters[n] + x) for x in (lesser(column, count - 1), 0)
        )
        return self.body.distance(b, there) - self.body.distance(b, here)

    def _columns(self, corner: Point, target: Value, count: Value, depth: Value) -> None:
        (_, n, _, _, b, dtype), width, columns = self.axes, self.tiling.lanes, self.tiling.columns
        for column in self.kernel.loop(0, columns, width):
            numbers = (corner.counters[n] + lesser(column + i, count - 1) for i in range(width))
            sources = [self.body.locate(b, corner.at(n, number)) for number in numbers]
            for step in self.kernel.loop(0, depth, width):
                line = offset(target, step * columns + column, dtype)
                for used in whole_or_masked(depth - step, width, self.body.ops[b].dtype):
                    lanes = Lanes(width, used)
                    square = [self.body.load_as(b, x, step, dtype, lanes) for x in sources]
                    for row, vector in enumerate(transpose_square(square)):
                        store(line, row * columns, vector)

    def _elements(self, corner: Point, target: Value, count: Value, depth: Value) -> None:
        (_, n, k, _, b, dtype), tiling = self.axes, self.tiling
        for step in self.kernel.loop(0, depth):
            row = corner.at(k, corner.counters[k] + step)
            line = offset(target, step * tiling.columns, dtype)
            for start in range(0, tiling.vectors * tiling.lanes, tiling.lanes):
                store(line, start, self.kernel.constant(0, self.real, tiling.lanes))
            for column in self.kernel.loop(0, count):
                source = self.body.locate(b, row.at(n, corner.counters[n] + column))
                self.element(b, source, offset(line, column, dtype))
