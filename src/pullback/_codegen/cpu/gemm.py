"""The GEMM microkernel, with its epilogue. `_loops/heuristics/gemm.py` says how it goes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from pullback._codegen.body import Body, Point
from pullback._codegen.cpu.packing import Packer
from pullback._codegen.elementwise import multiply_add
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Operand,
    Value,
    Variable,
    greater,
    lesser,
    load,
    offset,
    prefetch,
    select,
    store,
)
from pullback._codegen.numbers import Complex, Number
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import Lanes, first_lanes, load_strided, vector_loop
from pullback._ir.loop_ops import LOAD, REDUCE, STORE
from pullback._loops import tuning
from pullback._loops.heuristics.contraction import Axes, list_stack_loops
from pullback._loops.heuristics.gemm import Tiling
from pullback._loops.machine import CACHE_LINE
from pullback._support.dtypes import real_of, uint8

Strip = Callable[[Value], list[Value]]  # what an operand has at each step along k
Steps = Callable[[], Iterator[Value]]  # it writes the loop along k


class Span(NamedTuple):
    start: Value
    size: Value


class Tile(NamedTuple):
    """Where a tile's sums are, and which part of C they are for."""

    memory: Value
    row: Value
    rows: Value
    column: Value
    columns: Value


class _Ahead(NamedTuple):
    """What is prefetched at the next step along k."""

    pointer: Variable
    pace: Value  # bytes
    written: bool


class GemmWriter(Body):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.axes: Axes
        self.tiling: Tiling
        self.axes, self.tiling, self.deep, blocking, scratch = spec.schedule
        self.most_rows, self.most_columns, self.most_depth, self.tile_step = map(
            self.integer, blocking
        )
        self.dtype, self.lanes = self.axes.dtype, self.tiling.lanes
        self.dot = next(at for at, op in enumerate(self.ops) if op.opcode is REDUCE)
        self.packer = Packer(self, self.axes, self.tiling)
        self.real = real_of(self.dtype)
        # With narrower vectors, a step is too short to spare the loads for prefetches.
        self.is_wide = self.lanes * self.real.itemsize >= CACHE_LINE
        self.packed = self.integer(scratch, POINTER)
        self.panel_depth = self._count_words(self.most_depth) + self.lanes - 1 & -self.lanes
        self.strip = self._panel(self.most_columns * int(self.tiling.packs))
        # Copying a strip by vectors writes a little past its end.
        self.strip_size = (self.panel_depth + self.lanes) * self.tiling.rows
        self.tiles = offset(self.strip, self.strip_size * self.tiling.gathers, self.dtype)

    def _count_words(self, depth: Value) -> Value:
        terms = self.tiling.terms
        return depth + (terms - 1) >> terms.bit_length() - 1 if terms > 1 else depth

    def _spans(self, start: Value | int, stop: Value, step: Value | int) -> Iterator[Span]:
        length = (stop - start).known
        even = type(step) is int and length is not None and length % step == 0
        for first in self.kernel.loop(start, stop, step):
            yield Span(first, self.kernel.index(step) if even else lesser(stop - first, step))

    def _panel(self, column: Value) -> Value:
        """Where the panel that starts at a column of the block is packed."""
        return offset(self.packed, column * self.panel_depth, self.dtype)

    def _blocks(self, axis: int, step: Value, several: bool = True) -> Iterable[Span]:
        extent = self.extents[axis]
        return self._spans(0, extent, step) if several else [Span(self.kernel.index(0), extent)]

    def write(self) -> Kernel:
        m, n, k, *_ = self.axes
        last_packed = Variable(self.kernel.constant(0, POINTER))
        narrow = (width := self.extents[n].known) is not None and width <= self.tiling.columns
        for point in self.nested(stack := list_stack_loops(self.extents, self.axes), Point()):
            self.ahead = [self._next_matrix(at, point, stack[-1]) for at in self.tiling.stacked]
            for rows in self._blocks(m, self.most_rows, self.deep):
                for columns in self._blocks(n, self.most_columns, not narrow):
                    for depth in self._blocks(k, self.most_depth, self.deep):
                        if self.tiling.packs:
                            self._pack(point.at(k, depth.start), columns, depth, last_packed)
                        self._block(point, rows, columns, depth)
        return self.kernel

    def _next_matrix(self, at: int, point: Point, axis: int) -> _Ahead:
        """It is fetched evenly over all the steps of this one: a burst would hold them up."""
        m, n, k = (self.extents[axis] for axis in self.axes[:3])
        op, tiling = self.ops[at], self.tiling
        steps = ((m - 1) // tiling.rows + 1) * ((n - 1) // tiling.columns + 1) * k
        size = self.integer(op.attr.strides[axis]) * op.dtype.itemsize
        start = offset(self.locate(at, point), size, uint8)
        return _Ahead(Variable(start), size // greater(steps, 1) + 1, not op.attr.fixed)

    def _pack(self, corner: Point, columns: Span, depth: Span, last: Variable) -> None:
        """Unless this very block is still there, as when a stack of products shares one B."""
        axes, corner = self.axes, corner.at(self.axes.n, columns.start)
        source = self.locate(axes.b, corner)
        whole = columns.size.eq(self.extents[axes.n]) & depth.size.eq(self.extents[axes.k])
        with self.kernel.when(~(whole & source.eq(last.get()))):
            self._pack_block(corner, columns, depth)
        last.set(source)

    def _pack_block(self, corner: Point, columns: Span, depth: Span) -> None:
        self.packer.block(corner, self._panel, columns.size, depth.size)

    def _rows_of_a(self, point: Point, block: Span, strip: Span, depth: Span) -> Strip:
        """Past the edge of A, the last row repeats."""
        (m, _, k, a, *_), rows = self.axes, self.tiling.rows
        stored = self.ops[a].dtype
        numbers = (strip.start + lesser(row, strip.size - 1) for row in range(rows))
        starts = [self.locate(a, point.at(m, number)) for number in numbers]

        def where_they_lie(step: Value) -> list[Value]:
            along = self.distance(a, Point().at(k, depth.start + step))
            return [offset(start, along, stored) for start in starts]

        def copied(step: Value) -> list[Value]:
            line = offset(self.strip, number * self.strip_size + step * rows, self.dtype)
            return [offset(line, row, self.dtype) for row in range(rows)]

        if not self.tiling.gathers:
            return where_they_lie
        number = self.kernel.index(0)
        if self.tiling.gathers > 1:
            number = (strip.start - block.start) // rows % self.tiling.gathers
            with self.kernel.when(number.eq(0)):
                corner = point.at(m, strip.start).at(k, depth.start)
                count = block.start + block.size - strip.start
                room = self.strip, self.strip_size
                self.packer.strips(corner, *room, count, depth.size)
            return copied
        if self.ops[a].attr.strides[k] == 1:
            lines = [offset(self.strip, row * self.panel_depth, self.dtype) for row in range(rows)]
            for row in self.kernel.loop(0, rows):
                here = point.at(m, strip.start + lesser(row, strip.size - 1)).at(k, depth.start)
                line = offset(self.strip, row * self.panel_depth, self.dtype)
                self.packer.run(self.locate(a, here), line, depth.size)
            return lambda step: [offset(line, step, self.dtype) for line in lines]
        for step in self.kernel.loop(0, depth.size):
            for source, target in zip(where_they_lie(step), copied(step), strict=True):
                self.packer.element(a, source, target)
        return copied

    def _block(self, point: Point, rows: Span, columns: Span, depth: Span) -> None:
        tile_at = Variable(self.tiles)
        waiting = [Variable(x) for x in (self.tiles, *[self.kernel.index(0)] * 4)]
        is_last = (depth.start + depth.size).eq(self.extents[self.axes.k])
        for strip in self._spans(rows.start, rows.start + rows.size, self.tiling.rows):
            of_a = self._rows_of_a(point, rows, strip, depth)
            for panel in self._spans(0, columns.size, self.tiling.columns):
                tile_at.set(offset(memory := tile_at.get(), self.tile_step, self.dtype))
                steps_back = self.tiling.whole == self.tiling.vectors
                back = self.tiling.columns - panel.size if steps_back else 0
                column = columns.start + panel.start
                tile = Tile(offset(memory, back, self.dtype), *strip, column, panel.size)
                earlier = Tile(*(variable.get() for variable in waiting))
                read = Span(column - back, panel.size)
                of_b = partial(self._row_of_b, point, read, self._panel(panel.start), depth)
                if self.deep:
                    tile = tile._replace(rows=select(is_last, tile.rows, 0))
                steps = partial(self._steps_down, point, tile, earlier, depth)
                self._sum_tile(memory, of_a, of_b, steps, depth)
                if self.tiling.overlaps:
                    for variable, value in zip(waiting, tile, strict=True):
                        variable.set(value)
                else:
                    self._finish(point, tile)
        if self.tiling.overlaps:
            self._finish(point, Tile(*(variable.get() for variable in waiting)))

    def _sum_tile(self, memory: Value, of_a: Strip, of_b: Strip, steps: Steps, depth: Span) -> None:
        self._put(memory, self._multiply(of_a, of_b, steps(), depth), depth)

    def _steps_down(self, point: Point, tile: Tile, earlier: Tile, span: Span) -> Iterator[Value]:
        """The steps along k, in as many runs as a tile has rows.

        Each run hides the fetching of one row of A and of what the epilogue touches, and if that
        is slow arithmetic, one row of the earlier tile's epilogue too.
        """
        (m, n, k, a, *_), depth = self.axes, span.size
        if self.tiling.shallow or (self.ahead and not self.tiling.overlaps):
            for step in self.kernel.loop(0, depth):
                for pointer, pace, written in self.ahead:
                    prefetch(here := pointer.get(), 0, uint8, written)
                    pointer.set(offset(here, pace, uint8))
                yield step
            return
        touched = (at for at in self.spec.phases[1] if self.ops[at].opcode in (LOAD, STORE))
        streams = {self.ops[at].attr.start: at for at in touched if self.is_direct(at, m, n)}
        share = (depth + self.tiling.rows - 1) // self.tiling.rows
        for row in self.kernel.loop(0, self.tiling.rows):
            if self.tiling.overlaps:
                with self.kernel.when(row < earlier.rows):
                    self._finish_row(point, earlier, row)
            with self.kernel.when(row < tile.rows):
                for at in streams.values():
                    op = self.ops[at]
                    start = self.locate(at, point.at(m, tile.row + row).at(n, tile.column))
                    for column in range(0, self.tiling.columns, CACHE_LINE // op.dtype.itemsize):
                        prefetch(start, column, op.dtype, not op.attr.fixed)
            later = lesser(tile.row + self.tiling.rows + row, self.extents[m] - 1)
            ahead = self.locate(a, point.at(m, later).at(k, span.start))
            for step in self.kernel.loop(row * share, lesser((row + 1) * share, depth)):
                if self.is_wide and self.ops[a].attr.strides[k] == 1:  # the next strip's row
                    prefetch(ahead, (step - row * share) * self.tiling.rows, self.ops[a].dtype)
                yield step

    def is_direct(self, at: int, m: int, n: int) -> bool:
        """Whether an access runs along the rows of a matrix, through no other index than tables."""
        pattern, indices = self.ops[at].attr, self.ops[at].indices
        tables = all(op.opcode is LOAD and not op.args for op in (self.ops[i] for i in indices))
        return bool(pattern.strides[n] == 1 and (pattern.strides[m] or indices) and tables)

    def _row_of_b(
        self, point: Point, columns: Span, panel: Value, depth: Span, step: Value
    ) -> list[Value]:
        (_, n, k, _, b, _), lanes = self.axes, self.lanes
        starts = range(0, self.tiling.vectors * lanes, lanes)
        if self.tiling.packs:
            line = offset(panel, step * self.tiling.columns, self.dtype)
            for start in starts if self.is_wide and self.tiling.fetches else ():
                prefetch(
                    offset(line, tuning.ROWS_AHEAD * self.tiling.columns, self.dtype),
                    start,
                    self.real,
                )
            return [load(line, start, self.real, lanes) for start in starts]
        line = self.locate(b, point.at(n, columns.start).at(k, depth.start + step))
        later = depth.start + self._later(b, step, depth)
        ahead = self.locate(b, point.at(n, columns.start).at(k, later))
        for start in starts if self.tiling.fetches else ():
            prefetch(ahead, start, self.real)
        count, whole = columns.size * self.tiling.parts, self.tiling.whole * lanes
        masks = (None if i < whole else first_lanes(lanes, count - i) for i in starts)
        return [
            load(line, i, self.real, lanes, mask) for i, mask in zip(starts, masks, strict=True)
        ]

    def _later(self, at: int, step: Value, depth: Span) -> Value:
        """The step to prefetch. A prefetch may pass the end, but a look into a table may not."""
        return (
            lesser(step + tuning.ROWS_AHEAD, depth.size - 1)
            if self.ops[at].indices
            else step + tuning.ROWS_AHEAD
        )

    def _multiply(
        self, of_a: Strip, of_b: Strip, steps: Iterator[Value], depth: Span
    ) -> list[Variable]:
        """The tile's accumulators, row by row."""
        tiling, zero = self.tiling, self.kernel.constant(0, self.real, self.lanes)
        totals = [Variable(zero) for _ in range(tiling.rows * tiling.parts * tiling.vectors)]
        for step in steps:
            vectors, accumulators = of_b(step), iter(totals)
            if tiling.transposed and not tiling.gathers:
                prefetch(of_a(self._later(self.axes.a, step, depth))[-1], 0, self.real)
                prefetch(of_a(step)[-1], CACHE_LINE, uint8, level=2)  # for a later strip
            for pointer, part in product(of_a(step), range(tiling.parts)):
                scalar = load(pointer, part, self.real)
                for vector, total in zip(vectors, accumulators, strict=False):
                    total.set(self._accumulate(total.get(), scalar, vector))
        return totals

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        more: Value = multiply_add(a, b, total, self.ops[self.dot].attr.fused)
        return more

    def _put(self, memory: Value, totals: list[Variable], depth: Span) -> None:
        if self.deep:
            with self.kernel.when(depth.start > 0):
                for at, total in enumerate(totals):
                    total.set(total.get() + load(memory, at * self.lanes, self.real, self.lanes))
        for at, total in enumerate(totals):
            store(memory, at * self.lanes, total.get())

    def _finish(self, point: Point, tile: Tile) -> None:
        """Run the epilogue over a tile. As a loop, it is compiled once, and knows the edges."""
        for row in self.kernel.loop(0, tile.rows):
            self._finish_row(point, tile, row)

    def _finish_row(self, point: Point, tile: Tile, row: Value) -> None:
        (m, n, *_), tiling = self.axes, self.tiling
        line = offset(tile.memory, row * tiling.parts * tiling.columns, self.dtype)
        for column, lanes in self._across(tile.columns):
            here = point.at(m, tile.row + row).along(n, tile.column + column, lanes)
            sums = self._sums(offset(line, column, self.dtype))
            self.run(self.spec.phases[1], here, {self.dot: sums})

    def _across(self, count: Value) -> Iterator[tuple[Operand, Lanes]]:
        """The vectors of a row of a tile."""
        if self.tiling.unrolled:
            for column in range(0, self.tiling.columns, self.lanes):
                yield column, Lanes(self.lanes, count - column)
            return
        for (vector,) in vector_loop(self.kernel, 0, count, self.lanes, masked=self.tiling.masked):
            yield vector

    def _sums(self, pointer: Value) -> Number:
        """The real and the imaginary part of a row of A each made a row of the tile."""
        if self.tiling.parts == 1:
            return load(pointer, 0, self.dtype, self.lanes)
        rows = (pointer, offset(pointer, self.tiling.columns, self.dtype))
        of_real, of_imag = (
            load_strided(row, 2, 2, self.real, Lanes(self.lanes), False) for row in rows
        )
        # A conjugated operand is read through another op. A sum starts from +0, so 0 - x, not -x.
        a, b = (at not in self.ops[self.dot].args for at in (self.axes.a, self.axes.b))
        real = of_real[0] - of_imag[1] if a == b else of_real[0] + of_imag[1]
        imag = 0 - of_real[1] if b else of_real[1]
        return Complex(real, imag - of_imag[0] if a else imag + of_imag[0])
