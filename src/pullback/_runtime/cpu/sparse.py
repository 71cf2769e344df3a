"""Native products with a CSR matrix. Sizes are arguments, so one kernel serves all patterns.

Blocks share out whole rows, evenly by their entries. Their number depends on the sizes alone, so
that of the threads changes no bit. Indices were checked when the array was made. Here they are only
clamped, which keeps a program that has already noted a bad one within its arrays.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen.language import (
    Value,
    Variable,
    lesser,
    load,
    math_op,
    offset,
    prefetch,
    select,
    shuffle,
    store,
)
from pullback._codegen.vectors import lane_sums, vector_loop
from pullback._ir.loop_ops import Invocation
from pullback._ir.sizes import ceiling
from pullback._loops import tuning
from pullback._loops.machine import CACHE_LINE, Machine
from pullback._primitives.sparse import DATA, X, Y
from pullback._runtime.cpu.native import Native
from pullback._support.dtypes import DType, canonical, int64


class _Variant(NamedTuple):
    """All that the code depends on."""

    gives: int
    dtype: DType
    indices: DType
    indptr: DType
    gathered: int  # the entries in one SIMD gather
    lanes: int  # of the dense columns in one vector; 1 for a product with a vector
    vectors: int  # that hold a row of the result in registers


class _CsrWriter:
    def __init__(self, variant: _Variant, arrays: list[Value], words: Value, block: Value) -> None:
        self.variant, self.dtype, self.kernel = variant, variant.dtype, words.kernel
        self.indices, self.indptr, self.a, self.b, self.out, self.shared = arrays
        sizes = (load(words, at, int64) for at in range(5))
        self.rows, self.columns, self.count, width, share = sizes
        self.block = block
        self.width = width if variant.lanes > 1 else self.kernel.index(1)
        self.first, self.last = (self._find_row(at * share) for at in (block, block + 1))

    def _find_row(self, work: Value) -> Value:
        """The first row before which the rows and entries number at least `work`."""
        low, high = Variable(self.kernel.index(0)), Variable(self.rows)
        with self.kernel.forever():
            self.kernel.leave_if(low.get() >= high.get())
            middle = (low.get() + high.get()) >> 1
            is_before = self._start(middle) + middle < work
            low.set(select(is_before, middle + 1, low.get()))
            high.set(select(is_before, high.get(), middle))
        return low.get()

    def _start(self, row: Value) -> Value:
        return _at_most(load(self.indptr, row, self.variant.indptr).to(int64), self.count)

    def _column(self, entry: Value, lanes: int = 1, mask: Value | None = None) -> Value:
        return _at_most(
            load(self.indices, entry, self.variant.indices, lanes, mask), self.columns - 1
        )

    def _zero(self, lanes: int) -> Variable:
        return Variable(self.kernel.constant(0, self.dtype, lanes))

    def _entries(self, row: Value) -> Iterator[Value]:
        return self.kernel.loop(self._start(row), self._start(row + 1))

    def _gather(self, start: Value, stop: Value, x: Value) -> Iterator[tuple[Value, Value, Any]]:
        """Each vector of entries: its place, its elements of `x`, and its mask."""
        lanes = self.variant.gathered
        for entry in self.kernel.loop(start, stop, lanes):
            mask = self.kernel.ramp(lanes) < stop - entry if lanes > 1 else None
            yield entry, load(x, self._column(entry, lanes, mask), self.dtype, lanes, mask), mask

    def _dense_row(self, x: Value, entry: Value) -> Value:
        """Of an entry's column. It also asks for a later one's, which the hardware cannot guess."""
        if self.variant.lanes > 1:
            later = self._column(lesser(entry + tuning.ROWS_AHEAD, self.count - 1))
            ahead = offset(x, later * self.width, self.dtype)
            step = CACHE_LINE // self.dtype.itemsize
            for at in range(0, self.variant.lanes * self.variant.vectors, step):
                prefetch(ahead, at, self.dtype, self.variant.gives == X)
        return offset(x, self._column(entry) * self.width, self.dtype)

    def times_vector(self) -> None:
        """As many rows at a time as a vector has lanes, so that they share their last additions."""
        lanes = self.variant.gathered
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        whole = self.first + ((self.last - self.first) & -lanes)
        for row in self.kernel.loop(self.first, whole, lanes):
            sums, stop = [], self._start(row)
            for step in range(1, lanes + 1):
                start, stop = stop, self._start(row + step)
                sums.append(self._sum_row(start, stop))
            while len(sums) > 1:
                pairs = zip(sums[::2], sums[1::2], strict=True)
                sums = [shuffle(a, b, evens) + shuffle(a, b, odds) for a, b in pairs]
            store(self.out, row, sums[0])
        for row in self.kernel.loop(whole, self.last):
            store(
                self.out, row, *lane_sums([self._sum_row(self._start(row), self._start(row + 1))])
            )

    def _sum_row(self, start: Value, stop: Value) -> Value:
        total = self._zero(lanes := self.variant.gathered)
        for entry, x, mask in self._gather(start, stop, self.b):
            _add_product(total, load(self.a, entry, self.dtype, lanes, mask), x)
        return total.get()

    def times_matrix(self) -> None:
        """The last vector of a row overlaps the one before, and so needs no mask."""
        lanes, vectors = self.variant.lanes, self.variant.vectors
        for row in self.kernel.loop(self.first, self.last):
            for tile in self.kernel.loop(0, self.width, lanes * vectors):
                places = [lesser(tile + at * lanes, self.width - lanes) for at in range(vectors)]
                totals = [self._zero(lanes) for _ in places]
                for entry in self._entries(row):
                    value, x = load(self.a, entry, self.dtype), self._dense_row(self.b, entry)
                    for place, total in zip(places, totals, strict=True):
                        _add_product(total, value, load(x, place, self.dtype, lanes))
                for place, total in zip(places, totals, strict=True):
                    store(self.out, row * self.width + place, total.get())

    def _along_row(self) -> Iterator[tuple[Value, int, Value | None]]:
        for ((at, lanes),) in vector_loop(self.kernel, 0, self.width, self.variant.lanes):
            yield at, lanes.width, lanes.mask()

    def transposed(self) -> None:
        """A scatter. A second block has a private result, which `add_partial` then adds."""
        out, size = select(self.block.eq(0), self.out, self.shared), self.columns * self.width
        for ((at, lanes),) in vector_loop(self.kernel, 0, size, CACHE_LINE // self.dtype.itemsize):
            store(out, at, self.kernel.constant(0, self.dtype, lanes.width), lanes.mask())
        for row in self.kernel.loop(self.first, self.last):
            y = offset(self.b, row * self.width, self.dtype)
            for entry in self._entries(row):
                value, target = load(self.a, entry, self.dtype), self._dense_row(out, entry)
                for at, width, mask in self._along_row():
                    term = load(y, at, self.dtype, width, mask, fixed=True)
                    old = load(target, at, self.dtype, width, mask)
                    store(target, at, math_op("fmuladd", value, term, old), mask)

    def add_partial(self) -> None:
        size, width = self.columns * self.width, CACHE_LINE // self.dtype.itemsize
        start, stop = ((size * at) >> 1 for at in (self.block, self.block + 1))
        for ((at, lanes),) in vector_loop(self.kernel, start, stop, width):
            a, b = (load(x, at, self.dtype, width, lanes.mask()) for x in (self.out, self.shared))
            store(self.out, at, a + b, lanes.mask())

    def sample_vectors(self) -> None:
        for row in self.kernel.loop(self.first, self.last):
            y = load(self.b, row, self.dtype)
            for entry, x, mask in self._gather(self._start(row), self._start(row + 1), self.a):
                store(self.out, entry, x * y, mask)

    def sample_matrices(self) -> None:
        for row in self.kernel.loop(self.first, self.last):
            y = offset(self.b, row * self.width, self.dtype)
            for entry in self._entries(row):
                total, x = self._zero(self.variant.lanes), self._dense_row(self.a, entry)
                for at, width, mask in self._along_row():
                    _add_product(
                        total, *(load(side, at, self.dtype, width, mask) for side in (x, y))
                    )
                store(self.out, entry, *lane_sums([total.get()]))


def _at_most(index: Value, most: Value) -> Value:
    """As an int64. A negative index counts as a huge one."""
    unsigned = canonical(f"uint{8 * index.dtype.itemsize}")
    limit = lesser(most, np.iinfo(index.dtype).max) if index.dtype is not int64 else most
    least = lesser(index.bits(unsigned), limit.to(index.dtype).bits(unsigned))
    return (least.bits(index.dtype) if index.lanes > 1 else least).to(int64)  # gathers sign-extend


def _add_product(total: Variable, a: Value, b: Value) -> None:
    total.set(math_op("fmuladd", a, b, total.get()))


_METHODS = {  # for a vector, and for a matrix
    DATA: (_CsrWriter.sample_vectors, _CsrWriter.sample_matrices),
    X: (_CsrWriter.transposed, _CsrWriter.transposed),
    Y: (_CsrWriter.times_vector, _CsrWriter.times_matrix),
}


def _write(variant: _Variant, arrays: list[Value], *call: Value) -> None:
    words, _, phase, block = call
    writer = _CsrWriter(variant, arrays, words, block)
    with words.kernel.when(phase.eq(0)):
        _METHODS[variant.gives][variant.lanes > 1](writer)
    if variant.gives == X:
        with words.kernel.when(phase.eq(1)):
            writer.add_partial()


def make_native(invocation: Invocation, machine: Machine) -> Native:
    ((count,), index), ((starts,), indptr), _, ((_, width), dtype) = invocation.inputs
    (columns, gives), vector_bytes = invocation.step.params, machine.vector_bytes
    lanes = min(vector_bytes // dtype.itemsize, 1 << width.bit_length() - 1)
    vectors = ceiling(width, lanes * ceiling(width, lanes * tuning.SPARSE_VECTORS))
    # Only AVX-512 has quick masks and gathers, and a gather costs as much if it is half empty.
    gathered = 8 if vector_bytes == 64 and count >= 8 * (starts - 1) else 1
    variant = _Variant(gives, dtype, index, indptr, gathered, lanes, vectors)
    total = count + starts - 1
    blocks = min(total * ceiling(width, lanes) // tuning.SPARSE_BLOCK, tuning.BLOCKS)
    is_halved = gives == X and blocks > 1 and count >= tuning.SPARSE_PARTIAL * columns
    blocks = 1 + is_halved if gives == X else max(blocks, 1)
    constants = [starts - 1, columns, count, width, ceiling(total, blocks)]
    key, shared = ("sparse", *map(str, variant)), is_halved * columns * width * dtype.itemsize
    return Native(key, constants, 8, partial(_write, variant), [blocks, 2 * is_halved], 1, shared)
