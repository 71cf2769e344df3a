"""GEMM on x86's dot products of narrow integers, which are summed exactly in int32.

Both operands are packed as 32-bit words of neighbours along k: two int16, or with VNNI, four bytes
that are unsigned in one operand and signed in the other. Zeros fill A's last word. The tiles then
run as in any GEMM, at a word a step.

Without VNNI, the product of bytes sums each two in int16, which only small signed ones fit.
Quantisers often keep them small. So the kernel has both forms, and each block of B picks one.
"""

import operator
from collections.abc import Iterator
from functools import reduce

from pullback._codegen.body import Point
from pullback._codegen.cpu.gemm import GemmWriter, Span, Steps, Strip, Tile
from pullback._codegen.cpu.packing import whole_or_masked
from pullback._codegen.language import (
    Value,
    Variable,
    dot_bytes,
    dot_pairs,
    greater,
    lesser,
    offset,
    prefetch,
    store,
)
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import (
    Lanes,
    across_lanes,
    overlapping_loop,
    transpose_square,
    vector_loop,
)
from pullback._loops import tuning
from pullback._support.dtypes import bool_, int16, int32, uint8

SMALL = 64  # two such bytes, each times 255, have a sum within int16


class IntegerWriter(GemmWriter):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.is_small = Variable(self.kernel.constant(False, bool_))  # the packed block of B

    def _forms(self) -> Iterator[None]:
        """A branch for each form that the packed block may have, with `tiling` set to it."""
        if (either := self.tiling).dots != "either":
            yield
            return
        is_small = self.is_small.get()
        for dots, holds in ("small", is_small), ("int16", ~is_small):
            self.tiling = either._replace(dots=dots)
            with self.kernel.when(holds):
                yield
        self.tiling = either

    def _holds_small_bytes(self, corner: Point, columns: Span, depth: Span) -> Value:
        (_, n, k, _, b, _), width = self.axes, 4 * self.lanes
        axis, lines, run = (n, columns, depth) if self.tiling.along_k[1] else (k, depth, columns)
        most = Variable(self.kernel.constant(0, uint8, width))
        for line in self.kernel.loop(0, lines.size):
            source = self.locate(b, corner.at(axis, corner.counters[axis] + line))
            for ((step, lanes),) in overlapping_loop(self.kernel, 0, run.size, width):
                most.set(greater(most.get(), self.load_as(b, source, step, uint8, lanes) + SMALL))
        return across_lanes(lambda x, y: [greater(*x, *y)], [most.get()])[0] <= 2 * SMALL

    def _read_words(self, at: int, source: Value, step: Value, lanes: Lanes) -> Value:
        """Of an operand that is contiguous along k."""
        narrow = int16 if self.tiling.terms == 2 else self.ops[at].dtype
        return self.load_as(at, source, step, narrow, lanes).view(int32)

    def _join_rows(self, rows: list[Value], column: Value, lanes: Lanes) -> Value:
        bits = 32 // len(rows)
        parts = (self.load_as(self.axes.b, x, column, int32, lanes) & 2**bits - 1 for x in rows)
        word: Value = reduce(operator.or_, (x << bits * at for at, x in enumerate(parts)))
        return word

    def _pack_block(self, corner: Point, columns: Span, depth: Span) -> None:
        pack = self._pack_columns if self.tiling.along_k[1] else self._pack_rows
        if self.tiling.dots == "either":
            self.is_small.set(self._holds_small_bytes(corner, columns, depth))
        for _ in self._forms():
            pack(corner, columns.size, depth.size)

    def _pack_rows(self, corner: Point, count: Value, depth: Value) -> None:
        (_, _, k, _, b, _), width, terms = self.axes, self.tiling.columns, self.tiling.terms
        stored = self.ops[b].dtype
        for word in self.kernel.loop(0, self._count_words(depth)):
            rows, later = (
                [
                    self.locate(b, corner.at(k, corner.counters[k] + lesser(step, depth - 1)))
                    for step in (word * terms + ahead + at for at in range(terms))
                ]
                for ahead in (0, tuning.ROWS_AHEAD)
            )
            for first in self.kernel.loop(0, count, width):
                line = offset(self._panel(first), word * width, int32)
                for row in later:
                    prefetch(row, first, stored)
                for used in whole_or_masked(count - first, width, stored):
                    for start in range(0, width, self.lanes):
                        lanes = Lanes(self.lanes, None if used is None else used - start)
                        store(line, start, self._join_rows(rows, first + start, lanes))

    def _pack_columns(self, corner: Point, count: Value, depth: Value) -> None:
        (_, n, _, _, b, _), width, side = self.axes, self.tiling.columns, self.lanes
        length = self.tiling.terms * side
        for first in self.kernel.loop(0, count, width):
            for column in self.kernel.loop(0, width, side):
                numbers = (lesser(first + column + at, count - 1) for at in range(side))
                sources = [self.locate(b, corner.at(n, corner.counters[n] + x)) for x in numbers]
                for step in self.kernel.loop(0, depth, length):
                    start = self._count_words(step) * width + column
                    line = offset(self._panel(first), start, int32)
                    for used in whole_or_masked(depth - step, length, self.ops[b].dtype):
                        lanes = Lanes(length, used)
                        square = [self._read_words(b, x, step, lanes) for x in sources]
                        for row, vector in enumerate(transpose_square(square)):
                            store(line, row * width, vector)

    def _rows_of_a(self, point: Point, block: Span, strip: Span, depth: Span) -> Strip:
        (m, _, k, a, *_), rows = self.axes, self.tiling.rows
        for _ in self._forms():
            length = self.tiling.terms * self.lanes
            for row in self.kernel.loop(0, rows):
                here = point.at(m, strip.start + lesser(row, strip.size - 1)).at(k, depth.start)
                line = offset(self.strip, row * self.panel_depth, int32)
                for ((step, lanes),) in vector_loop(self.kernel, 0, depth.size, length):
                    words = self._read_words(a, self.locate(a, here), step, lanes)
                    store(line, self._count_words(step), words)
        lines = [offset(self.strip, row * self.panel_depth, int32) for row in range(rows)]
        return lambda step: [offset(line, step, int32) for line in lines]

    def _sum_tile(self, memory: Value, of_a: Strip, of_b: Strip, steps: Steps, depth: Span) -> None:
        for _ in self._forms():
            super()._sum_tile(memory, of_a, of_b, steps, depth)

    def _steps_down(self, point: Point, tile: Tile, earlier: Tile, span: Span) -> Iterator[Value]:
        words = span._replace(size=self._count_words(span.size))
        return super()._steps_down(point, tile, earlier, words)

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        if self.tiling.terms == 2:
            return dot_pairs(total, b, a)
        if self.tiling.dots == "small":
            halves = dot_bytes(total.like(0), a, b, in_halves=True)
            return dot_pairs(total, halves, total.like(0x10001))
        unsigned, signed = (a, b) if self.ops[self.axes.a].dtype is uint8 else (b, a)
        return dot_bytes(total, unsigned, signed, in_halves=False)
