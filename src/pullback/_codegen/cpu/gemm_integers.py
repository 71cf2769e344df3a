"""GEMM on x86's dot product of pairs of int16, for narrow integers that are summed in int32.

Both operands are packed as pairs of neighbours along k, one in each 32-bit word, with a zero after
an odd depth. The tiles then run as in any GEMM, at two terms a step. The sums are exact.
"""

from collections.abc import Iterator

from pullback._codegen.body import Point
from pullback._codegen.cpu.gemm import GemmWriter, Span, Strip, Tile
from pullback._codegen.cpu.packing import whole_or_masked
from pullback._codegen.language import Value, dot_pairs, lesser, offset, prefetch, store
from pullback._codegen.vectors import Lanes, transpose_square, vector_loop
from pullback._loops import tuning
from pullback._support.dtypes import int16, int32


class IntegerWriter(GemmWriter):
    def _read_pairs(self, at: int, source: Value, step: Value, lanes: Lanes) -> Value:
        """Of an operand that is contiguous along k."""
        return self.load_as(at, source, step, int16, lanes).view(int32)

    def _pack_block(self, corner: Point, columns: Span, depth: Span) -> None:
        pack = self._pack_columns if self.tiling.along_k[1] else self._pack_rows
        pack(corner, columns.size, depth.size)

    def _pack_rows(self, corner: Point, count: Value, depth: Value) -> None:
        (_, _, k, _, b, _), width = self.axes, self.tiling.columns
        stored = self.ops[b].dtype
        for step in self.kernel.loop(0, depth, 2):
            steps = (
                lesser(step + at, depth - 1)
                for at in (0, 1, tuning.ROWS_AHEAD, tuning.ROWS_AHEAD + 1)
            )
            even, odd, *later = (
                self.locate(b, corner.at(k, corner.counters[k] + x)) for x in steps
            )
            for first in self.kernel.loop(0, count, width):
                line = offset(self._panel(first), (step >> 1) * width, int32)
                for row in later:
                    prefetch(row, first, stored)
                for used in whole_or_masked(count - first, width, stored):
                    for start in range(0, width, self.lanes):
                        lanes = Lanes(self.lanes, None if used is None else used - start)
                        low, high = (
                            self.load_as(b, x, first + start, int32, lanes) for x in (even, odd)
                        )
                        store(line, start, low & 0xFFFF | high << 16)  # A has the zero

    def _pack_columns(self, corner: Point, count: Value, depth: Value) -> None:
        (_, n, _, _, b, _), width, side = self.axes, self.tiling.columns, self.lanes
        for first in self.kernel.loop(0, count, width):
            for column in self.kernel.loop(0, width, side):
                numbers = (lesser(first + column + at, count - 1) for at in range(side))
                sources = [self.locate(b, corner.at(n, corner.counters[n] + x)) for x in numbers]
                for step in self.kernel.loop(0, depth, 2 * side):
                    line = offset(self._panel(first), (step >> 1) * width + column, int32)
                    for used in whole_or_masked(depth - step, 2 * side, self.ops[b].dtype):
                        square = [
                            self._read_pairs(b, x, step, Lanes(2 * side, used)) for x in sources
                        ]
                        for row, vector in enumerate(transpose_square(square)):
                            store(line, row * width, vector)

    def _rows_of_a(self, point: Point, block: Span, strip: Span, depth: Span) -> Strip:
        (m, _, k, a, *_), rows = self.axes, self.tiling.rows
        for row in self.kernel.loop(0, rows):
            here = point.at(m, strip.start + lesser(row, strip.size - 1)).at(k, depth.start)
            line = offset(self.strip, row * self.panel_depth, int32)
            for ((step, lanes),) in vector_loop(self.kernel, 0, depth.size, 2 * self.lanes):
                store(line, step >> 1, self._read_pairs(a, self.locate(a, here), step, lanes))
        lines = [offset(self.strip, row * self.panel_depth, int32) for row in range(rows)]
        return lambda step: [offset(line, step, int32) for line in lines]

    def _steps_down(self, point: Point, tile: Tile, earlier: Tile, span: Span) -> Iterator[Value]:
        return super()._steps_down(point, tile, earlier, span._replace(size=span.size + 1 >> 1))

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        return dot_pairs(total, b, a)
