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
    select,
    store,
)
from pullback._kernel.vectors import CACHE_LINE, Lanes, first_lanes, load_columns, vector_loop


class Tiles(NamedTuple):
    axes: Axes
    tiling: Tiling
    blocking: tuple[Argument, ...]
    scratch: Argument
    deep: bool  # whether the depth takes several blocks


class _Span(NamedTuple):
    start: Value
    count: Value


class _Tile(NamedTuple):
    """Where a tile's sums are, and which part of C they are for."""

    memory: Value
    row: Value
    rows: Value
    column: Value
    columns: Value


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
        strides = self.b.detail.strides
        turns = strides[self.axes.k] == 1 and strides[self.axes.n] != 1
        for panel in self._spans(0, columns.count, self.tiling.columns):
            here = corner.at(self.axes.n, columns.start + panel.start)
            (self._pack_columns if turns else self._pack_rows)(
                here, self._panel(panel.start), panel.count, depth
            )

    def _pack_rows(self, corner: Point, target: Value, count: Value, depth: Value) -> None:
        (_, n, k, _, b), width = self.axes, self.tiling.columns
        for step in self.kernel.loop(0, depth):
            row = corner.at(k, corner.counters[k] + step)
            for column in range(0, width, self.lanes):
                lanes = Lanes(self.lanes, greater(count - column, 0))
                vector = self.run([b], row.along(n, corner.counters[n] + column, lanes))[b]
                store(offset(target, step * width, self.dtype), column, vector)

    def _pack_columns(self, corner: Point, target: Value, count: Value, depth: Value) -> None:
        width, lanes, dtype = self.tiling.columns, self.lanes, self.dtype
        first, stride = (
            self.address(self.b, corner),
            self.integer(self.b.detail.strides[self.axes.n]),
        )
        for column in self.kernel.loop(0, width, lanes):
            start = lesser(column, count - 1)
            for step in self.kernel.loop(0, depth, lanes):
                source = offset(offset(first, start * stride, dtype), step, dtype)
                square = load_columns(
                    source, stride, count - start, dtype, Lanes(lanes, depth - step)
                )
                for row, vector in enumerate(square):
                    store(offset(target, step * width + column, dtype), row * width, vector)

    def _block(self, corner: Point, rows: _Span, columns: _Span, depth: _Span) -> None:
        kernel, (m, n, k) = self.kernel, self.axes[:3]
        tile_at = Variable(self.tiles)
        waiting = [Variable(x) for x in (self.tiles, *[kernel.index(0)] * 4)]
        for strip in self._spans(rows.start, rows.start + rows.count, self.tiling.rows):
            # Past the edge of A, the last row repeats.
            numbers = (
                strip.start + lesser(row, strip.count - 1) for row in range(self.tiling.rows)
            )
            starts = [self.address(self.a, corner.at(m, number)) for number in numbers]
            for panel in self._spans(0, columns.count, self.tiling.columns):
                tile = _Tile(tile_at.get(), *strip, columns.start + panel.start, panel.count)
                tile_at.set(offset(tile.memory, self.tile_step, self.dtype))
                earlier = _Tile(*(variable.get() for variable in waiting))
                steps = self._steps_down(corner, tile, earlier, depth.count)
                self._put(
                    tile.memory,
                    self._multiply(starts, corner.at(n, tile.column), panel, steps),
                    depth,
                )
                if self.deep:
                    tile = tile._replace(
                        rows=select((depth.start + depth.count).eq(self.extents[k]), tile.rows, 0)
                    )
                if self.tiling.overlaps:
                    for variable, value in zip(waiting, tile, strict=True):
                        variable.set(value)
                else:
                    self._finish(corner, tile)
        if self.tiling.overlaps:
            self._finish(corner, _Tile(*(variable.get() for variable in waiting)))

    def _steps_down(
        self, corner: Point, tile: _Tile, earlier: _Tile, depth: Value
    ) -> Iterator[Value]:
        """The steps along k, in as many runs as a tile has rows.

        Each run hides the fetching of one row of what the epilogue touches, and if that is slow
        arithmetic, one row of the earlier tile's epilogue too.
        """
        m, n, _ = self.axes[:3]
        ops = (self.ops[at] for at in self.outline.phases[1])
        direct = (op for op in ops if op.kind in ("load", "store") and not op.detail.scales)
        streams = {
            op.detail.start: op
            for op in direct
            if op.detail.strides[m] and op.detail.strides[n] == 1
        }
        share = (depth + self.tiling.rows - 1) // self.tiling.rows
        for row in self.kernel.loop(0, self.tiling.rows):
            if self.tiling.overlaps:
                with self.kernel.when(row < earlier.rows):
                    self._finish_row(corner, earlier, row)
            for op in streams.values():
                start = self.address(op, corner.at(m, tile.row + row).at(n, tile.column))
                for column in range(0, self.tiling.columns, CACHE_LINE // op.dtype.itemsize):
                    prefetch(start, column, op.dtype, not op.detail.fixed)
            yield from self.kernel.loop(row * share, lesser((row + 1) * share, depth))

    def _multiply(
        self, rows: list[Value], corner: Point, panel: _Span, steps: Iterator[Value]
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
        for step in steps:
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

    def _put(self, memory: Value, totals: list[Variable], depth: _Span) -> None:
        if self.deep:
            with self.kernel.when(depth.start > 0):
                for at, total in enumerate(totals):
                    total.set(total.get() + load(memory, at * self.lanes, self.dtype, self.lanes))
        for at, total in enumerate(totals):
            store(memory, at * self.lanes, total.get())

    def _finish(self, corner: Point, tile: _Tile) -> None:
        """Run the epilogue over a tile. As a loop, it is compiled once, and knows the edges."""
        for row in self.kernel.loop(0, tile.rows):
            self._finish_row(corner, tile, row)

    def _finish_row(self, corner: Point, tile: _Tile, row: Value) -> None:
        dot = next(at for at, op in enumerate(self.ops) if op.kind == "reduce")
        line = offset(tile.memory, row * self.tiling.columns, self.dtype)
        for ((column, lanes),) in vector_loop(self.kernel, 0, tile.columns, self.lanes):
            point = corner.at(self.axes.m, tile.row + row).along(
                self.axes.n, tile.column + column, lanes
            )
            self.run(
                self.outline.phases[1], point, {dot: load(line, column, self.dtype, self.lanes)}
            )


def tile_kernel(outline: Outline) -> Kernel:
    return _Writer(outline).write()
