"""GEMM on bfloat16 instructions, which multiply pairs of neighbours along k and sum in float32.

Both operands are packed as such pairs, one in each 32-bit word, and padded with zeros to a whole
number of steps. AMX then takes a 32 x 32 tile as four matrix registers. AVX-512 takes it eight
rows at a time. Either reads a subnormal number as zero.
"""

from collections.abc import Iterator

from pullback._codegen.body import Point
from pullback._codegen.cpu.gemm import GemmWriter, Span, Tile
from pullback._codegen.language import (
    Kernel,
    Value,
    Variable,
    dot_pairs,
    lesser,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.vectors import first_lanes, transpose_square
from pullback._loops.heuristics.gemm import PAIR_STEP, PAIR_TILE
from pullback._support.dtypes import float32, uint8, uint16, uint32

LANES = 16  # words in a vector, and in a row of a matrix register
DOT_ROWS = 8  # with two vectors each, enough accumulators to hide the latency
# For LDTILECFG: palette 1, and eight registers of 16 rows of 64 bytes.
TILE_CONFIG = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]


class PairWriter(GemmWriter):
    """A is packed as [step][row][pair of that step], and a panel of B as [pair][column]."""

    def write(self) -> Kernel:
        self.has_tiles = self.tiling.dots == "amx"
        if self.has_tiles:
            self._tile("ldtilecfg", self.kernel.table(TILE_CONFIG, uint8))
        super().write()
        if self.has_tiles:
            self._tile("tilerelease")  # or the system would save 8 KB at each switch of threads
        return self.kernel

    def _tile(self, name: str, *operands: Value | int) -> None:
        """An AMX instruction. An int is the number of a matrix register."""
        args = (x if isinstance(x, Value) else self.kernel.constant(x, uint8) for x in operands)
        self.kernel.effect("x86", None, list(args), name)

    def _square(self, at: int, axis: int, corner: Point, count: Value, depth: Value) -> list[Value]:
        """16 x 16 pairs of an operand, from `corner` on, as vectors along its contiguous axis.

        It has `count` more elements along `axis`, and `depth` along k. Lines past `count` repeat.
        """
        k, first, start = self.axes.k, corner.counters[axis], corner.counters[self.axes.k]
        if self._runs_along_k(at):
            mask = first_lanes(PAIR_STEP, depth)
            lines = (corner.at(axis, first + lesser(i, count - 1)) for i in range(LANES))
            halves = (load(self.locate(at, x), 0, uint16, PAIR_STEP, mask) for x in lines)
            return [x.view(uint32) for x in halves]
        corner = corner.at(axis, first + select(count > 0, count.like(0), -LANES))

        def read(step: int) -> Value:
            source = self.locate(at, corner.at(k, start + lesser(step, depth - 1)))
            mask = first_lanes(LANES, select(depth > step, count, 0))
            return load(source, 0, uint16, LANES, mask).to(uint32)

        return [read(2 * pair) | read(2 * pair + 1) << 16 for pair in range(LANES)]

    def _runs_along_k(self, at: int) -> bool:
        return bool(self.tiling.along_k[at == self.axes.b])

    def _squares(
        self, at: int, axis: int, corner: Point, count: Value, depth: Span
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Each step and each 16 lines of an operand, as vectors along k for A, or along n for B."""
        along_k, lines = self._runs_along_k(at), (count + PAIR_TILE - 1) & -PAIR_TILE
        loops = [(depth.size, PAIR_STEP), (lines, LANES)][:: -1 if along_k else 1]
        for outer in self.kernel.loop(0, *loops[0]):  # the inner loop follows memory
            for inner in self.kernel.loop(0, *loops[1]):
                line, step = (outer, inner) if along_k else (inner, outer)
                here = corner.at(axis, corner.counters[axis] + line).at(
                    self.axes.k, depth.start + step
                )
                square = self._square(at, axis, here, count - line, depth.size - step)
                is_turned = along_k != (at == self.axes.a)
                yield step, line, transpose_square(square) if is_turned else square

    def _pack_block(self, corner: Point, columns: Span, depth: Span) -> None:
        for step, line, square in self._squares(
            self.axes.b, self.axes.n, corner, columns.size, depth
        ):
            first = offset(self._panel(line & -PAIR_TILE), step * LANES + (line & LANES), uint32)
            for pair, vector in enumerate(square):
                store(first, pair * PAIR_TILE, vector)

    def _block(self, point: Point, rows: Span, columns: Span, depth: Span) -> None:
        tile_at, (m, _, k, a, *_) = Variable(self.tiles), self.axes
        is_last = (depth.start + depth.size).eq(self.extents[k])
        for strip in self._spans(rows.start, rows.start + rows.size, PAIR_TILE):
            for step, line, square in self._squares(
                a, m, point.at(m, strip.start), strip.size, depth
            ):
                for row, vector in enumerate(square):
                    store(offset(self.strip, (step + line) * LANES, uint32), row * LANES, vector)
            for panel in self._spans(0, columns.size, PAIR_TILE):
                tile_at.set(offset(memory := tile_at.get(), self.tile_step, float32))
                multiply = self._multiply_tiles if self.has_tiles else self._multiply_vectors
                multiply(memory, self._panel(panel.start), strip.size, depth)
                done = select(is_last, strip.size, 0) if self.deep else strip.size
                self._finish(
                    point, Tile(memory, strip.start, done, columns.start + panel.start, panel.size)
                )

    def _multiply_tiles(self, memory: Value, panel: Value, rows: Value, depth: Span) -> None:
        """Registers 0 to 3 are the sums, 4 and 5 the rows of A, and 6 and 7 the columns of B."""
        narrow, wide = self.kernel.index(4 * LANES), self.kernel.index(4 * PAIR_TILE)
        sums = [offset(memory, (at // 2 * PAIR_TILE + at % 2) * LANES, float32) for at in range(4)]
        for at in range(4):
            self._tile("tilezero", at)
        if self.deep:
            with self.kernel.when(depth.start > 0):
                for at, place in enumerate(sums):
                    self._tile("tileloadd64", at, place, wide)
        for step in self.kernel.loop(0, depth.size, PAIR_STEP):
            of_a, of_b = (offset(x, step * LANES, uint32) for x in (self.strip, panel))
            for row in range(2):
                self._tile("tileloadd64", 4 + row, offset(of_a, row * LANES**2, uint32), narrow)
                for column in range(2):
                    if not row:
                        self._tile(
                            "tileloadd64", 6 + column, offset(of_b, column * LANES, uint32), wide
                        )
                    self._tile("tdpbf16ps", 2 * row + column, 4 + row, 6 + column)
        for at, place in enumerate(sums):
            self._tile("tilestored64", at, place, wide)

    def _multiply_vectors(self, memory: Value, panel: Value, rows: Value, depth: Span) -> None:
        kernel, zero = self.kernel, self.kernel.constant(0, float32, LANES)
        for first in kernel.loop(0, rows, DOT_ROWS):
            totals = [Variable(zero) for _ in range(2 * DOT_ROWS)]
            for step in kernel.loop(0, depth.size, PAIR_STEP):
                for pair in kernel.loop(0, lesser((depth.size - step + 1) >> 1, LANES)):
                    of_a = offset(self.strip, (step + first) * LANES + pair, uint32)
                    of_b = offset(panel, step * LANES + pair * PAIR_TILE, uint32)
                    vectors = [load(of_b, at * LANES, uint32, LANES) for at in range(2)]
                    for row in range(DOT_ROWS):
                        pairs = load(of_a, row * LANES, uint32)
                        for vector, total in zip(vectors, totals[2 * row :], strict=False):
                            total.set(dot_pairs(total.get(), vector, pairs))
            self._put(offset(memory, first * PAIR_TILE, float32), totals, depth)
