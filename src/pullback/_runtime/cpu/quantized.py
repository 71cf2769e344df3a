"""The native product with a quantised matrix. Sizes are arguments, so one kernel serves them all.

Phase 0 lays the input out as tiles of rows, with a record for each block of each row. With integer
dot products, it rounds the values to twice the bits of a code. Phase 1 unpacks the codes in
registers, once for all the rows of a tile, and scales each block's sums. A result has the same bits
in whichever tile and thread it falls.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from pullback._codegen.language import (
    Value,
    Variable,
    dot_bytes,
    dot_pairs,
    greater,
    lesser,
    load,
    math_op,
    offset,
    prefetch,
    select,
    shuffle,
    store,
)
from pullback._codegen.numbers import decode
from pullback._codegen.vectors import across_lanes, lane_sums
from pullback._ir.loop_ops import Invocation
from pullback._ir.sizes import ceiling
from pullback._loops import tuning
from pullback._loops.machine import Machine
from pullback._primitives.quantized import PANEL
from pullback._runtime.cpu.native import Native
from pullback._support.dtypes import DType, float32, int8, int16, int32, int64, stored_type, uint16

TINY = 0x08000000  # the bits of 2^-111, over which the largest int16 is still finite
# A record has these words, and then the values. START cancels the bias of the codes in a sum.
UNIT, START, SUM, VALUES = range(4)


class _Product(NamedTuple):
    """All that the code depends on."""

    bits: int
    size: int  # of a block
    factors: tuple[DType, ...]  # the types of the scales, and of the offsets if there are any
    integers: str  # the machine's dot products
    lanes: int
    rows: int  # of a tile
    vectors: int  # across a tile

    @property
    def fields(self) -> int:
        """The vectors that a word of codes is unpacked into."""
        return 2 if self.integers else 32 // self.bits

    @property
    def words(self) -> int:
        """Of one row's codes in a block."""
        return self.size * self.bits // 32

    @property
    def record(self) -> int:
        """In words of 32 bits."""
        return VALUES + self.words * self.fields

    @property
    def sums_halves(self) -> bool:
        """Whether a block's sum is kept as two int16, which its 32 products cannot overflow."""
        return self.bits == 4 and self.integers == "ssse3"


class _ProductWriter:
    def __init__(self, product: _Product, arrays: list[Value], constants: Value) -> None:
        self.product, self.kernel = product, constants.kernel
        self.x, self.codes, *factors, self.out, self.records = arrays
        self.factors = list(zip(factors, product.factors, strict=True))
        sizes = [load(constants, at, int64) for at in range(7)]
        self.rows, self.blocks, self.width, self.prepared, self.tiles, self.share, self.across = (
            sizes
        )

    def _locate_record(self, tile: Value, block: Value | int, row: Value | int) -> Value:
        number = (tile * self.blocks + block) * self.product.rows + row
        return offset(self.records, number * self.product.record, int32)

    def _list_tiles(self, number: Value, count: Value) -> Iterator[Value]:
        """The `number`th run of `count` tiles."""
        end = (self.rows - 1) // self.product.rows + 1
        return self.kernel.loop(number * count, lesser((number + 1) * count, end))

    def _count_rows(self, tile: Value) -> tuple[Value, Value]:
        """And whether those are better taken as a whole tile than one by one."""
        count = lesser(self.rows - tile * self.product.rows, self.product.rows)
        return count, count > 3

    def prepare(self, number: Value) -> None:
        """In a whole tile past the last row, that row repeats."""
        size, height = self.product.size, self.product.rows
        for tile in self._list_tiles(number, self.prepared):
            count, is_whole = self._count_rows(tile)
            for row in self.kernel.loop(0, select(is_whole, count.like(height), count)):
                first = (tile * height + lesser(row, count - 1)) * self.blocks
                for block in self.kernel.loop(0, self.blocks):
                    values = load(self.x, (first + block) * size, float32, size)
                    self._write_record(self._locate_record(tile, block, row), values)

    def _write_record(self, record: Value, values: Value) -> None:
        if len(self.product.factors) > 1:
            store(record, SUM, *lane_sums([values]))
        values = self._round(record, values) if self.product.integers else values
        store(offset(record, VALUES, int32), 0, values)

    def _round(self, record: Value, values: Value) -> Value:
        bits, count = self.product.bits, 32 // self.product.bits
        # As integers, NaN is the greatest. It and infinity make the block's sums not finite.
        magnitudes, most = values.bits(int32) & 0x7FFFFFFF, 2 ** (2 * bits - 1) - 1
        (top,) = across_lanes(lambda a, b: [greater(*a, *b)], [magnitudes])
        top = greater(top, TINY).bits(float32)
        store(record, UNIT, top / most)
        whole = math_op("rint", values * (most / top)).to(int32)
        start = lane_sums([whole])[0] * -(2 ** (bits - 1))
        store(record, START, (start >> 1 & 0xFFFF) * 0x10001 if self.product.sums_halves else start)
        # A word unpacks into its even codes and its odd ones.
        words, narrow = range(0, self.product.size, count), whole.to(int8 if bits == 4 else int16)
        order = [word + at for word in words for odd in (0, 1) for at in range(odd, count, 2)]
        return shuffle(narrow, narrow, order)

    def multiply(self, number: Value) -> None:
        columns, start = (
            self.product.vectors * self.product.lanes,
            number % self.across * self.share,
        )
        for column in self.kernel.loop(start, lesser(start + self.share, self.width), columns):
            # Past the last panel, a vector repeats.
            steps = range(0, columns, self.product.lanes)
            places = [lesser(column + at, self.width - self.product.lanes) for at in steps]
            for tile in self._list_tiles(number // self.across, self.tiles):
                count, is_whole = self._count_rows(tile)
                with self.kernel.when(is_whole):
                    self._multiply_tile(tile, count, places)
                for row in self.kernel.loop(0, select(is_whole, 0, count)):
                    self._multiply_row(tile, row, places)

    def _multiply_tile(self, tile: Value, count: Value, places: list[Value]) -> None:
        """The registers are taken by a block's sums, so the totals are in memory."""
        rows, lanes = self.product.rows, self.product.lanes
        totals, slots = self.kernel.local(4 * rows * len(places) * lanes), rows * len(places)
        for at in range(slots):
            store(totals, at * lanes, self.kernel.constant(0, float32, lanes))
        for block in self.kernel.loop(0, self.blocks):
            records = [self._locate_record(tile, block, 0)]
            records += [
                offset(records[0], at * self.product.record, int32) for at in range(1, rows)
            ]
            for at, sums in enumerate(self._sum_block(block, records, places)):
                old, (row, vector) = (
                    load(totals, at * lanes, float32, lanes),
                    divmod(at, len(places)),
                )
                store(totals, at * lanes, self._add(old, sums, records[row], block, places[vector]))
        for kept in self.kernel.loop(0, count):
            line = offset(self.out, (tile * rows + kept) * self.width, float32)
            for at, place in enumerate(places):
                store(line, place, load(totals, (kept * len(places) + at) * lanes, float32, lanes))

    def _multiply_row(self, tile: Value, row: Value, places: list[Value]) -> None:
        totals = [Variable(self.kernel.constant(0, float32, self.product.lanes)) for _ in places]
        for block in self.kernel.loop(0, self.blocks):
            record = self._locate_record(tile, block, row)
            found = self._sum_block(block, [record], places)
            for total, sums, place in zip(totals, found, places, strict=True):
                total.set(self._add(total.get(), sums, record, block, place))
        for total, place in zip(totals, places, strict=True):
            store(self.out, (tile * self.product.rows + row) * self.width + place, total.get())

    def _locate(
        self, array: Value, place: Value, block: Value, dtype: DType, words: int = 1
    ) -> Value:
        """Of a column of the result, in an array that has so many `words` for each block."""
        first = offset(array, (place & -PANEL) * self.blocks * words + (place & PANEL - 1), dtype)
        return offset(first, block * (words * PANEL), dtype)

    def _look_ahead(
        self, array: Value, place: Value, block: Value, dtype: DType, words: int = 1
    ) -> Value:
        """A later block. It stops at the last, since prefetching an unmapped page is slow."""
        ahead = tuning.NEAR_BYTES // (4 * PANEL * self.product.words)
        number = lesser(
            place // PANEL * self.blocks + block + ahead, self.width // PANEL * self.blocks - 1
        )
        return offset(array, number * (words * PANEL), dtype)

    def _load_factor(self, array: Value, dtype: DType, place: Value, block: Value) -> Value:
        start = self._locate(array, place, block, dtype)
        return decode(load(start, 0, stored_type(dtype), self.product.lanes), dtype)

    def _add(self, total: Value, sums: Value, record: Value, block: Value, place: Value) -> Value:
        scale, *shift = (self._load_factor(*x, place, block) for x in self.factors)
        if self.product.sums_halves:
            sums = dot_pairs(sums.like(0), sums, sums.like(0x10001))
        sums = sums.to(float32) * load(record, UNIT, float32) if self.product.integers else sums
        total = math_op("fmuladd", sums, scale, total)
        return math_op("fmuladd", *shift, load(record, SUM, float32), total) if shift else total

    def _sum_block(self, block: Value, records: list[Value], places: list[Value]) -> list[Value]:
        """The unscaled dot products of one block, row by row."""
        p = self.product
        zero = self.kernel.constant(0, dtype := int32 if p.integers else float32, p.lanes)
        firsts = [zero + load(x, START, int32) if p.integers else zero for x in records]
        sums = [Variable(first) for first in firsts for _ in places]
        starts = [self._locate(self.codes, place, block, int32, p.words) for place in places]
        lines = places[:: PANEL // p.lanes]
        later = [self._look_ahead(self.codes, place, block, int32, p.words) for place in lines]
        for (x, stored), place in itertools.product(self.factors, lines):
            prefetch(self._look_ahead(x, place, block, stored), 0, stored)
        for word in range(p.words) if len(records) == 1 else self.kernel.loop(0, p.words):
            for start in later:
                prefetch(start, word * PANEL, int32)
            for field in range(p.fields):
                codes = [self._unpack(load(x, word * PANEL, int32, p.lanes), field) for x in starts]
                totals = iter(sums)
                for record in records:
                    value = load(record, word * p.fields + field + VALUES, dtype)
                    for vector, total in zip(codes, totals, strict=False):
                        total.set(self._add_products(total.get(), vector, value))
        return [total.get() for total in sums]

    def _unpack(self, words: Value, field: int) -> Value:
        """A code of each word as a float, or every other one in an integer of twice its width."""
        bits = self.product.bits
        if self.product.integers and bits == 8 and field:
            return (words.view(uint16) >> 8).view(int32)
        if self.product.integers:
            return words >> bits * field & (0x0F0F0F0F if bits == 4 else 0x00FF00FF)
        code: Value = (words >> bits * field & (1 << bits) - 1) - (1 << bits - 1)
        return code.to(float32)

    def _add_products(self, total: Value, codes: Value, values: Value) -> Value:
        if self.product.integers and self.product.bits == 4:
            return dot_bytes(total, codes, values, self.product.sums_halves)
        if self.product.integers:
            return dot_pairs(total, codes, values)
        more: Value = math_op("fmuladd", codes, values, total)
        return more


def _write(product: _Product, arrays: list[Value], *call: Value) -> None:
    constants, _, phase, block = call
    writer = _ProductWriter(product, arrays, constants)
    for _, method in zip(
        constants.kernel.either(phase.eq(0)), (writer.prepare, writer.multiply), strict=True
    ):
        method(block)


def make_native(invocation: Invocation, machine: Machine) -> Native:
    ((rows, depth), _), ((panels, blocks, *_), _), *factors = invocation.inputs
    (bits,), (height, vectors) = (
        invocation.step.params,
        tuning.QUANTIZED_TILES[machine.registers > 16],
    )
    lanes, types = machine.vector_bytes // 4, tuple(dtype for _, dtype in factors)
    product = _Product(bits, depth // blocks, types, machine.integer_dots, lanes, height, vectors)
    width, columns, tiles = panels * PANEL, max(lanes * vectors, PANEL), ceiling(rows, height)
    tile_bytes = 4 * blocks * height * product.record
    down = ceiling(tiles, max(tuning.QUANTIZED_ROW_BYTES // tile_bytes, 1))
    wanted = min(max(rows * width * depth // tuning.QUANTIZED_BLOCK, 1), tuning.BLOCKS)
    share = columns * ceiling(width, columns * ceiling(min(wanted, 8 * machine.threads), down))
    across, each = ceiling(width, share), ceiling(tiles, down)
    prepared = ceiling(tuning.QUANTIZED_BLOCK // 2, height * depth)
    constants = [rows, blocks, width, prepared, each, share, across]
    counts = [ceiling(tiles, prepared), across * ceiling(tiles, each)]
    key = "quantized", *product
    return Native(key, constants, 8, partial(_write, product), counts, 1, tiles * tile_bytes)
