"""Copying the operands of a product, however they lie, into what a tile reads straight through."""

from pullback._compiler.schedules.body import Body, Point
from pullback._compiler.schedules.matmul import Axes, Tiling
from pullback._graph.dtypes import real_of
from pullback._kernel.language import Value, lesser, load, offset, prefetch, store
from pullback._kernel.vectors import CACHE_LINE, Lanes, first_lanes, load_columns

ROWS_AHEAD = 8  # the processor does not foresee reads that are a long row apart


def pack_panel(
    body: Body, axes: Axes, tiling: Tiling, corner: Point, target: Value, count: Value, depth: Value
) -> None:
    """Columns past `count` get zeros or repeats. Their results are never stored."""
    strides = body.ops[axes.b].detail.strides
    if strides[axes.n] == 1:
        pack = _rows
    else:
        pack = _columns if strides[axes.k] == 1 and tiling.parts == 1 else _elements
    pack(body, axes, tiling, corner, target, count, depth)


def pack_strips(
    body: Body,
    axes: Axes,
    tiling: Tiling,
    corner: Point,
    target: Value,
    strip_size: Value,
    count: Value,
    depth: Value,
) -> None:
    """Several strips of an A whose rows lie side by side. Rows past `count` get zeros."""
    dtype, first = body.ops[axes.a].dtype, corner.counters[axes.k]
    width, rows = 1 << (tiling.rows * tiling.parts - 1).bit_length(), tiling.rows
    for step in body.kernel.loop(0, depth):
        source = body.locate(axes.a, corner.at(axes.k, first + step))
        ahead = body.locate(axes.a, corner.at(axes.k, first + lesser(step + ROWS_AHEAD, depth - 1)))
        for start in range(0, tiling.gathers * rows + 1, CACHE_LINE // dtype.itemsize):
            prefetch(ahead, start, dtype)
        for strip in body.kernel.loop(0, lesser((count + rows - 1) // rows, tiling.gathers)):
            mask = first_lanes(width, (count - strip * rows) * tiling.parts)
            vector = load(offset(source, strip * rows, dtype), 0, real_of(dtype), width, mask)
            store(offset(target, strip * strip_size + step * rows, dtype), 0, vector)


def _rows(
    body: Body, axes: Axes, tiling: Tiling, corner: Point, target: Value, count: Value, depth: Value
) -> None:
    dtype, lanes, first = body.ops[axes.b].dtype, tiling.lanes, corner.counters[axes.k]
    for step in body.kernel.loop(0, depth):
        source = body.locate(axes.b, corner.at(axes.k, first + step))
        ahead = body.locate(axes.b, corner.at(axes.k, first + lesser(step + ROWS_AHEAD, depth - 1)))
        for start in range(0, tiling.vectors * lanes, lanes):
            prefetch(ahead, start, real_of(dtype))
            mask = first_lanes(lanes, count * tiling.parts - start)
            vector = load(source, start, real_of(dtype), lanes, mask)
            store(offset(target, step * tiling.columns, dtype), start, vector)


def _columns(
    body: Body, axes: Axes, tiling: Tiling, corner: Point, target: Value, count: Value, depth: Value
) -> None:
    dtype, lanes, first = body.ops[axes.b].dtype, tiling.lanes, corner.counters[axes.n]
    for column in body.kernel.loop(0, tiling.columns, lanes):
        numbers = (first + lesser(column + lane, count - 1) for lane in range(lanes))
        sources = [body.locate(axes.b, corner.at(axes.n, number)) for number in numbers]
        for step in body.kernel.loop(0, depth, lanes):
            square = load_columns(
                [offset(source, step, dtype) for source in sources],
                dtype,
                Lanes(lanes, depth - step),
            )
            for row, vector in enumerate(square):
                store(
                    offset(target, step * tiling.columns + column, dtype),
                    row * tiling.columns,
                    vector,
                )


def _elements(
    body: Body, axes: Axes, tiling: Tiling, corner: Point, target: Value, count: Value, depth: Value
) -> None:
    dtype = body.ops[axes.b].dtype
    for step in body.kernel.loop(0, depth):
        row, line = (
            corner.at(axes.k, corner.counters[axes.k] + step),
            offset(target, step * tiling.columns, dtype),
        )
        for start in range(0, tiling.vectors * tiling.lanes, tiling.lanes):
            store(line, start, body.kernel.constant(0, real_of(dtype), tiling.lanes))
        for column in body.kernel.loop(0, count):
            source = body.locate(axes.b, row.at(axes.n, corner.counters[axes.n] + column))
            store(offset(line, column, dtype), 0, load(source, 0, real_of(dtype), tiling.parts))
