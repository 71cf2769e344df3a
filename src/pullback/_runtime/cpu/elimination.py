"""Real triangular solves and LU factorisations, a strip of columns at a time.

Both are left-looking. A strip stays in the cache, and a tile of its rows takes all the rows above
it away in registers, as GEMM does. Sizes and strides are arguments, so few kernels serve all.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from pullback._codegen.language import (
    Operand,
    Value,
    Variable,
    greater,
    lesser,
    load,
    math_op,
    offset,
    select,
    store,
)
from pullback._codegen.vectors import first_lanes, vector_loop
from pullback._ir.loop_ops import Invocation
from pullback._ir.sizes import ceiling
from pullback._loops import tuning
from pullback._loops.machine import Machine
from pullback._primitives.linalg.factorizations import lu
from pullback._primitives.linalg.solving import SUBSTITUTION
from pullback._runtime.cpu.native import Native
from pullback._support.dtypes import KIND, DType, int32, int64


class _RegisterTile(NamedTuple):
    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class _Strip:
    """Some `columns` of a matrix, in scratch memory, and a triangle whose steps are `strides`."""

    def __init__(
        self, tile: _RegisterTile, memory: Value, columns: Value, triangle: Value, *strides: Operand
    ) -> None:
        self.tile, self.kernel, self.dtype = tile, memory.kernel, tile.dtype
        self._memory, self._triangle, self._strides = memory, triangle, strides
        self.starts = range(0, tile.width, tile.lanes)
        self._masks = [first_lanes(tile.lanes, greater(columns - at, 0)) for at in self.starts]

    def locate(self, row: Operand) -> Value:
        """The row before the first is spare."""
        return offset(self._memory, (row + 1) * self.tile.width, self.dtype)

    def get(self, row: Operand) -> list[Value]:
        return [load(self.locate(row), at, self.dtype, self.tile.lanes) for at in self.starts]

    def set(self, row: Operand, vectors: list[Value]) -> None:
        for at, x in zip(self.starts, vectors, strict=True):
            store(self.locate(row), at, x)

    def read(self, row: Value, source: Value) -> None:
        places = zip(self.starts, self._masks, strict=True)
        self.set(row, [load(source, at, self.dtype, self.tile.lanes, mask) for at, mask in places])

    def write(self, row: Value, target: Value) -> None:
        for at, x, mask in zip(self.starts, self.get(row), self._masks, strict=True):
            store(target, at, x, mask)

    def _weigh(self, i: Value, j: Value) -> Value:
        row = offset(self._triangle, i * self._strides[0], self.dtype)
        return load(row, j * self._strides[1], self.dtype)

    def eliminate(self, solved: Value, count: Value, divides: Value | None) -> None:
        """Solve for the first `solved` rows, and take those away from the rest of `count`."""
        kernel, first = self.kernel, Variable(self.kernel.index(0))
        with kernel.forever():
            kernel.leave_if((top := first.get()) >= count)
            stop = select(top < solved, solved, count)
            rows = [lesser(top + at, stop - 1) for at in range(self.tile.rows)]
            totals = [list(map(Variable, self.get(i))) for i in rows]
            for j in kernel.loop(0, lesser(top, solved)):
                self._subtract(totals, rows, j, self.get(j))
            with kernel.when(top < solved):
                for at, (j, own) in enumerate(zip(rows, totals, strict=True)):
                    if divides is not None:
                        with kernel.when(divides):
                            for x in own:
                                x.set(x.get() / self._weigh(j, j))
                    self._subtract(totals[at + 1 :], rows[at + 1 :], j, [x.get() for x in own])
            for at, own in enumerate(totals):
                self.set(select(top + at < stop, top + at, -1), [x.get() for x in own])
            first.set(lesser(top + self.tile.rows, stop))

    def _subtract(
        self, totals: list[list[Variable]], rows: list[Value], j: Value, known: list[Value]
    ) -> None:
        for i, own in zip(rows, totals, strict=True):
            weight = -self._weigh(i, j).widen(self.tile.lanes)
            for total, x in zip(own, known, strict=True):
                total.set(math_op("fmuladd", weight, x, total.get()))


def _list_jobs(words: Value, phase: Value, block: Value) -> Iterator[Value]:
    count, share = (load(words, at, int64) for at in range(2))
    stop = select(phase.eq(0), lesser((block + 1) * share, count), 0)
    return words.kernel.loop(block * share, stop)


def _write_substitution(tile: _RegisterTile, arrays: list[Value], *call: Value) -> None:
    """An upper triangle is a lower one from its last element, with negative strides."""
    (words, scratch, *place), (b, a, x, _), dtype = call, arrays, tile.dtype
    n, k, strips, way, down, across, unit = (load(words, at, int64) for at in range(2, 9))
    for job in _list_jobs(words, *place):
        matrix, column, last = job // strips, job % strips * tile.width, select(way < 0, n - 1, 0)
        corner, start = (matrix * n + last) * n + last, (matrix * n + last) * k + column
        strip = _Strip(tile, scratch, k - column, offset(a, corner, dtype), down, across)
        for i in words.kernel.loop(0, n):
            strip.read(i, offset(b, start + i * way * k, dtype))
        strip.eliminate(n, n, unit.eq(0))
        for i in words.kernel.loop(0, n):
            strip.write(i, offset(x, start + i * way * k, dtype))


def _swap_rows(x: Value, rows: list[Value], length: Value, dtype: DType, width: int) -> None:
    """`rows` are where the two start."""
    for ((at, lanes),) in vector_loop(x.kernel, 0, length, width, masked=True):
        both = [load(x, row + at, dtype, width, lanes.mask()) for row in rows]
        for row, other in zip(rows, reversed(both), strict=True):
            store(x, row + at, other, lanes.mask())


def _find_pivot(strip: _Strip, column: Value, first: Value, count: Value) -> Value:
    largest, row = Variable(abs(load(strip.locate(first), column, strip.dtype))), Variable(first)
    for i in strip.kernel.loop(first + 1, count):
        size = abs(load(strip.locate(i), column, strip.dtype))
        with strip.kernel.when(size > largest.get(), rarely=True):
            largest.set(size)
            row.set(i)
    return row.get()


def _clear_below(strip: _Strip, column: Value, row: Value, count: Value, pivot: Value) -> None:
    """Products are not fused with their sums, so that dependent rows cancel more often."""
    above = strip.get(row)
    kept = [first_lanes(strip.tile.lanes, greater(column - at, 0)) for at in strip.starts]
    for i in strip.kernel.loop(row + 1, count):
        factor = load(strip.locate(i), column, strip.dtype) / pivot
        triples = zip(kept, strip.get(i), above, strict=True)
        strip.set(i, [select(stays, x, x - factor * y) for stays, x, y in triples])
        store(strip.locate(i), column, factor)


def _write_lu(tile: _RegisterTile, arrays: list[Value], *call: Value) -> None:
    (words, scratch, *place), kernel, dtype = call, call[0].kernel, tile.dtype
    m, n = (load(words, at, int64) for at in (2, 3))
    for matrix in _list_jobs(words, *place):
        a, packed = (offset(x, matrix * m * n, dtype) for x in arrays[:2])
        order = offset(arrays[2], matrix * m, int64)
        swaps, info = Variable(kernel.index(0)), Variable(kernel.index(0))
        for i in kernel.loop(0, m):
            store(order, i, i)
        for first in kernel.loop(0, n, tile.width):
            strip = _Strip(tile, scratch, n - first, packed, n, 1)
            for i in kernel.loop(0, m):
                strip.read(i, offset(a, load(order, i, int64) * n + first, dtype))
            strip.eliminate(lesser(first, m), select(first > 0, m, 0), None)
            for k in kernel.loop(first, lesser(first + tile.width, lesser(m, n))):
                with kernel.when((row := _find_pivot(strip, k - first, k, m)).ne(k)):
                    swaps.set(swaps.get() + 1)
                    _swap_rows(order, [k, row], kernel.index(1), int64, 1)
                    _swap_rows(packed, [k * n, row * n], first, dtype, tile.lanes)
                    upper, lower = strip.get(k), strip.get(row)
                    strip.set(k, lower)
                    strip.set(row, upper)
                pivot = load(strip.locate(k), k - first, dtype)
                info.set(select(pivot.eq(0) & info.get().eq(0), k + 1, info.get()))
                _clear_below(strip, k - first, k, m, select(pivot.eq(0), 1, pivot))
            for i in kernel.loop(0, m):
                strip.write(i, offset(packed, i * n + first, dtype))
        store(arrays[3], matrix, swaps.get())
        store(arrays[4], matrix, info.get().to(int32))


def make_native(invocation: Invocation, machine: Machine) -> Native | None:
    """None where LAPACK does better: it shares out a large matrix among threads and caches."""
    step, ((*stack, m, n), dtype) = invocation.step, invocation.inputs[0]
    if step.op not in (lu, SUBSTITUTION) or KIND[dtype] != "f":
        return None
    lanes = machine.vector_bytes // dtype.itemsize
    is_wide = n >= 6 * lanes
    tile = _RegisterTile(
        dtype, machine.registers // 4 if is_wide else 8, 3 if is_wide else 1, lanes
    )
    side = max(m, n) * (2 if machine.vector_bytes < 64 else 1) if step.op is lu else m // 2
    if is_wide and side > tuning.ELIMINATED_SIDE:
        return None
    if step.op is lu:
        write, strips, work, sizes = _write_lu, 1, m * n * min(m, n), [m, n]
    else:
        write, strips, work = _write_substitution, ceiling(n, tile.width), m * m * tile.width
        adjoined, lower, unit = step.params
        way = 1 if lower != adjoined else -1
        sizes = [m, n, strips, way, *(way * m, way)[:: -1 if adjoined else 1], unit]
    count = math.prod(stack) * strips
    share = min(max(count // tuning.BLOCKS, ceiling(tuning.SERIAL_WORK, work)), count)
    key, scratch = (step.op.name, *map(str, tile)), (m + 1) * tile.width * dtype.itemsize
    return Native(
        key, [count, share, *sizes], scratch, partial(write, tile), [ceiling(count, share)]
    )
