"""The kernel of a register-tiled matrix product, with its epilogue. See `matmul` for the plan."""

from collections.abc import Iterator
from typing import NamedTuple

from pullback._compiler.schedules.body import Body, Point
from pullback._compiler.schedules.matmul import Axes, Tiling
from pullback._compiler.schedules.outline import Argument, Outline
from pullback._kernel.elementwise import multiply_add
from pullback._kernel.language import (
    POINTER,
    Kernel,
    Value,
    Variable,
    greater,
    lesser,
    load,
    offset,
    prefetch,
    store,
)
from pullback._kernel.vectors import Lanes, first_lanes, load_columns, vector_loop

CACHE_LINE = 64


class Tiles(NamedTuple):
    axes: Axes
    tiling: Tiling
    blocking: tuple[Argument, ...]
    scratch: Argument
    deep: bool  # whether the depth takes several blocks


class _Span(NamedTuple):
    start: Value
    count: Value


class _Writer(Body):
    def __init__(self, outline: Outline) -> None:
        super().__init__(outline)
        self.axes: Axes
        self.tiling: Tiling
        self.axes, self.tiling, blocking, scratch, self.deep = outline.schedule
        self.most_rows, self.most_columns, self.most_depth, self.tile_step = map(
            self.integer, blocking
        )
        self.a, self.b = self.ops[self.axes.a], self.ops[self.axes.b]
        self.dtype, self.lanes = self.a.dtype, self.tiling.lanes
        self.packed = self.integer(scratch, POINTER)
        self.panel_size = (self.most_depth + self.lanes - 1 & -self.lanes) * self.tiling.columns
        panels = self.most_columns // self.tiling.columns
        self.tiles = offset(
            self.packed, self.panel_size * panels * int(self.tiling.packs), self.dtype
        )

    def _spans(self, start: Value | int, stop: Value, step: Value | int) -> Iterator[_Span]:
        for first in self.kernel.loop(start, stop, step):
            yield _Span(first, lesser(stop - first, step))

    def write(self) -> Kernel:
        m, n, k = (self.extents[axis] for axis in self.axes[:3])
        others = [axis for axis in range(len(self.extents)) if axis not in self.axes[:3]]
        whole = _Span(self.kernel.index(0), m), _Span(self.kernel.index(0), k)
        for point in self.nested(others, Point()):
            for rows in self._spans(0, m, self.most_rows) if self.deep else whole[:1]:
                for columns in self._spans(0, n, self.most_columns):
                    for depth in self._spans(0, k, self.most_depth) if self.deep else whole[1:]:
                        corner = point.at(self.axes.n, columns.start).at(self.axes.k, depth.start)
                        if self.tiling.packs:
                            self._pack(corner, columns, depth.count)
                        self._block(corner, rows, columns, depth)
        return self.kernel

    def _panel(self, column: Value) -> Value:
        """Where a column of the block is packed."""
        panel = column // self.tiling.columns
        return offset(
            self.packed,
            panel * self.panel_size + (column - panel * self.tiling.columns),
            self.dtype,
        )

    def _pack(self, corner: Point, columns: _Span, depth: Value) -> None:
        """Columns past the edge of B hold zeros or repeats. Their results are never stored."""
        (_, n, k, _, b), width, lanes = self.axes, self.tiling.columns, self.lanes
        strides, first = self.b.detail.strides, self.address(self.b, corner)
        for panel in self._spans(0, columns.count, width):
            target = self._panel(panel.start)
            if strides[k] == 1 and strides[n] != 1:
                for column in self.kernel.loop(0, width, lanes):
                    start = lesser(column, panel.count - 1)
                    source = offset(
                        first, (panel.start + start) * self.integer(strides[n]), self.dtype
                    )
                    for step in self.kernel.loop(0, depth, lanes):
                        square = load_columns(
                            offset(source, step, self.dtype),
                            self.integer(strides[n]),
                            panel.count - start,
                            self.dtype,
                            Lanes(lanes, depth - step),
                        )
                        for row, vector in enumerate(square):
                            store(
                                offset(target, step * width + column, self.dtype),
                                row * width,
                                vector,
                            )
                continue
            for step in self.kernel.loop(0, depth):
                for column in range(0, width, lanes):
                    at = corner.at(k, corner.counters[k] + step)
                    at = at.along(
                        n,
                        columns.start + panel.start + column,
                        Lanes(lanes, greater(panel.count - column, 0)),
                    )
                    store(offset(target, step * width, self.dtype), column, self.run([b], at)[b])

    def _block(self, corner: Point, rows: _Span, columns: _Span, depth: _Span) -> None:
        m, n, k = self.axes[:3]
        tile_at = Variable(self.tiles)
        for strip in self._spans(rows.start, rows.start + rows.count, self.tiling.rows):
            # Past the edge of A, the last row repeats.
            starts = [
                self.address(self.a, corner.at(m, strip.start + lesser(row, strip.count - 1)))
                for row in range(self.tiling.rows)
            ]
            for panel in self._spans(0, columns.count, self.tiling.columns):
                tile, here = tile_at.get(), corner.at(n, columns.start + panel.start)
                tile_at.set(offset(tile, self.tile_step, self.dtype))
                self._prefetch_results(here, strip)
                totals = self._multiply(starts, here, panel, depth.count)
                if not self.deep:
                    self._put(tile, totals)
                    self._finish(tile, here, strip, panel.count)
                    continue
                with self.kernel.when(depth.start > 0):
                    for at, total in enumerate(totals):
                        total.set(total.get() + load(tile, at * self.lanes, self.dtype, self.lanes))
                self._put(tile, totals)
                with self.kernel.when((depth.start + depth.count).eq(self.extents[k])):
                    self._finish(tile, here, strip, panel.count)

    def _prefetch_results(self, corner: Point, strip: _Span) -> None:
        """What the epilogue touches arrives while the tile is being multiplied."""
        m, n, _ = self.axes[:3]
        ops = (self.ops[at] for at in self.outline.phases[1])
        streams = {
            op.detail.start: op
            for op in ops
            if op.kind in ("load", "store")
            and op.detail.strides[m]
            and op.detail.strides[n] == 1
            and not op.detail.scales
        }
        for row in self.kernel.loop(0, strip.count):
            for op in streams.values():
                for column in range(0, self.tiling.columns, CACHE_LINE // op.dtype.itemsize):
                    prefetch(self.address(op, corner.at(m, strip.start + row)), column, op.dtype)

    def _multiply(
        self, rows: list[Value], corner: Point, panel: _Span, depth: Value
    ) -> list[Variable]:
        """The tile's accumulators, row by row."""
        tiling, dtype, lanes = self.tiling, self.dtype, self.lanes
        zero = self.kernel.constant(0, dtype, lanes)
        totals = [Variable(zero) for _ in range(tiling.rows * tiling.vectors)]
        columns = range(0, tiling.columns, lanes)
        if tiling.packs:
            source, stride, masks = (
                self._panel(panel.start),
                self.integer(tiling.columns),
                [None] * tiling.vectors,
            )
        else:
            source, stride = (
                self.address(self.b, corner),
                self.integer(self.b.detail.strides[self.axes.k]),
            )
            masks = [first_lanes(lanes, panel.count - column) for column in columns]
        for step in self.kernel.loop(0, depth):
            line = offset(source, step * stride, dtype)
            vectors = [
                load(line, column, dtype, lanes, mask)
                for column, mask in zip(columns, masks, strict=True)
            ]
            along = step * self.integer(self.a.detail.strides[self.axes.k])
            accumulators = iter(totals)
            for row in rows:
                scalar = load(row, along, dtype).widen(lanes)
                for vector, total in zip(vectors, accumulators, strict=False):
                    total.set(multiply_add(scalar, vector, total.get()))
        return totals

    def _put(self, tile: Value, totals: list[Variable]) -> None:
        for at, total in enumerate(totals):
            store(tile, at * self.lanes, total.get())

    def _finish(self, tile: Value, corner: Point, strip: _Span, columns: Value) -> None:
        """Run the epilogue over the tile. As a loop, it is compiled once, and knows the edges."""
        m, n, _ = self.axes[:3]
        dot = next(at for at, op in enumerate(self.ops) if op.kind == "reduce")
        for row in self.kernel.loop(0, strip.count):
            line = offset(tile, row * self.tiling.columns, self.dtype)
            for ((column, lanes),) in vector_loop(self.kernel, 0, columns, self.lanes):
                point = corner.at(m, strip.start + row).along(n, corner.counters[n] + column, lanes)
                self.run(
                    self.outline.phases[1], point, {dot: load(line, column, self.dtype, self.lanes)}
                )


def tile_kernel(outline: Outline) -> Kernel:
    return _Writer(outline).write()
