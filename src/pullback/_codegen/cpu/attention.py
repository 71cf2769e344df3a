"""The FlashAttention microkernel, and its gradient's: a block of queries meets a block of keys.

The lanes run along the queries. So the softmax never combines lanes, and the keys and values are
read where they lie, an element at a time; only a block of queries is ever transposed. The forward
pass rescales its sums whenever a later block of keys has a higher score, and the backward pass
computes the weights again.

A masked key may hold NaN, so a tile of weighted sums that finds one is summed again with care.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from pullback._codegen.attention import AttentionBody
from pullback._codegen.body import Point
from pullback._codegen.elementwise import mul_no_nan, multiply_add
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Operand,
    Value,
    Variable,
    any_lane,
    greater,
    lesser,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.math.exponential import decay
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import Lanes, load_columns
from pullback._ir.loop_ops import ATTEND
from pullback._loops.heuristics.attention import (
    FACTOR,
    LIMIT,
    MEAN,
    SCALE,
    SHIFT,
    TO_OUT,
    Attention,
    K,
    Q,
    V,
    is_backward,
)


class _StridedMatrix(NamedTuple):
    start: Value
    down: Operand  # elements from one row to the next
    across: Operand = 1


class _AttentionWriter(AttentionBody):
    """What both passes do. A block is stored by rows, or transposed with a query in each lane."""

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.plan: Attention = spec.schedule
        self.lanes, self.width = self.plan.lanes, self.plan.queries * self.plan.lanes
        self.columns = range(0, self.width, self.lanes)
        self.features = self.integer(self.plan.sizes[0])
        self.free = self.integer(self.plan.scratch_bytes, POINTER)
        self.rows, self.transposed = self.block()
        self.tile = self.scratch(self.plan.rows, 4 * self.lanes)
        self.scores = self.scratch(self.plan.keys, self.width)
        self.sums = self.scratch(self.features + self.plan.rows, self.width)

    def scratch(self, rows: Operand, length: Operand) -> _StridedMatrix:
        start, self.free = self.free, offset(self.free, rows * length, self.dtype)
        return _StridedMatrix(start, length)

    def block(self) -> tuple[_StridedMatrix, _StridedMatrix]:
        return self.scratch(self.width, self.features), self.scratch(self.features, self.width)

    def at(self, matrix: _StridedMatrix, row: Operand, column: Operand = 0) -> Value:
        return offset(offset(matrix.start, row * matrix.down, self.dtype), column, self.dtype)

    def vector(self, matrix: _StridedMatrix, row: Operand, column: Operand) -> Value:
        return load(self.at(matrix, row, column), 0, self.dtype, self.lanes)

    def splat(self, value: float) -> Value:
        return self.kernel.constant(value, self.dtype, self.lanes)

    def clear(self, matrix: _StridedMatrix, rows: Operand) -> None:
        for place in self.kernel.loop(0, rows * matrix.down, self.lanes):
            store(matrix.start, place, self.splat(0))

    def spans(self, stop: Value, step: int) -> Iterator[tuple[Value, Value]]:
        for start in self.kernel.loop(0, stop, step):
            yield start, lesser(stop - start, step)

    def blocks_of_queries(self, head: Point) -> Iterator[None]:
        self.head, self.scale = head, self.read(SCALE, head)
        for first, count in self.spans(self.extents[self.m], self.width):
            self.first, self.count = first, count
            self.queries = [
                head.along(self.m, self.first + column, Lanes(self.lanes, self.count - column))
                for column in self.columns
            ]
            self.take(Q, self.d, self.rows, self.transposed, self.scale)
            self.clear(self.sums, self.features)
            yield

    def along_features(self, point: Point, axis: int) -> Iterator[tuple[Value, Point]]:
        for column in self.kernel.loop(0, self.features, self.lanes):
            yield column, point.along(axis, column, Lanes(self.lanes, self.extents[axis] - column))

    def take(
        self,
        which: int,
        axis: int,
        rows: _StridedMatrix,
        transposed: _StridedMatrix,
        factor: Operand,
    ) -> None:
        """Copy and transpose the queries' rows of an input. The last row fills the rest."""
        for row in self.kernel.loop(0, self.width):
            query = self.head.at(self.m, self.first + lesser(row, self.count - 1))
            for column, point in self.along_features(query, axis):
                value = self.read(which, point).widen(self.lanes) * factor
                store(self.at(rows, row, column), 0, value)
        self.transpose(rows, transposed, self.width, self.extents[axis])

    def transpose(
        self, source: _StridedMatrix, target: _StridedMatrix, rows: Operand, columns: Operand
    ) -> None:
        for row in self.kernel.loop(0, rows, self.lanes):
            for column in self.kernel.loop(0, columns, self.lanes):
                starts = [self.at(source, row + lane, column) for lane in range(self.lanes)]
                for lane, line in enumerate(load_columns(starts, self.dtype, Lanes(self.lanes))):
                    store(self.at(target, column + lane, row), 0, line)

    def give(
        self, result: int, along: tuple[int, int], source: _StridedMatrix, factor: Operand
    ) -> None:
        """Store rows of features, one for each query of the block or for each key."""
        whose, axis = along
        first, count = (self.first, self.count) if whose == self.m else (0, self.extents[whose])
        for row in self.kernel.loop(0, count):
            for column, point in self.along_features(self.head.at(whose, first + row), axis):
                self.put(result, point, self.vector(source, row, column) * factor)

    def blocks_of_keys(self) -> Iterator[tuple[Value, Value]]:
        """Those that any query of the block sees. Each has its products in `scores`."""
        reach = Variable(self.kernel.index(0))
        for row in self.kernel.loop(0, self.count):
            reach.set(
                greater(self.read(LIMIT, self.head.at(self.m, self.first + row)), reach.get())
            )
        limits = [self.read(LIMIT, point).widen(self.lanes) for point in self.queries]
        for start, count in self.spans(lesser(reach.get(), self.extents[self.n]), self.plan.keys):
            self.seen = [(limit - start).to(self.dtype) for limit in limits]
            self.compare(K, self.d, start, count, self.transposed, self.scores)
            yield start, count

    def score(self, start: Value, key: Value, vector: int) -> Value:
        score = self.vector(self.scores, key, self.columns[vector])
        if self.has_bias:
            score = self.add_bias(score, self.queries[vector].at(self.n, start + key))
        return select(key.to(self.dtype) < self.seen[vector], score, -math.inf)

    def locate_matrix(self, which: int, start: Value, down: int, across: int) -> _StridedMatrix:
        """The keys or values from `start` on, where they lie, with these loops as its axes."""
        at = self.inputs[which]
        strides = (self.integer(self.ops[at].attr.strides[axis]) for axis in (down, across))
        return _StridedMatrix(self.locate(at, self.head.at(self.n, start)), *strides)

    def compare(
        self,
        which: int,
        axis: int,
        start: Value,
        count: Value,
        transposed: _StridedMatrix,
        target: _StridedMatrix,
    ) -> None:
        """The dot product of each key or value with each query's row."""
        source = self.locate_matrix(which, start, self.n, axis)
        self.multiply(source, transposed, target, count, self.extents[axis], self.plan.queries)

    def mix(self, which: int, axis: int, start: Value, count: Value, *keep: Value) -> None:
        """Add keys or values to `sums`, weighted by `scores`. The old sums are scaled by `keep`."""

        def added(old: Value, new: Value, vector: int) -> Value:
            kept = select(keep[vector].eq(0), 0, old) if keep else old
            return multiply_add(kept, keep[vector], new) if keep else kept + new

        source = self.locate_matrix(which, start, axis, self.n)
        self.multiply(
            source, self.scores, self.sums, self.extents[axis], count, self.plan.queries, added
        )

    def multiply(
        self,
        a: _StridedMatrix,
        b: _StridedMatrix,
        c: _StridedMatrix,
        rows: Value,
        depth: Value,
        vectors: int,
        combine: Callable[[Value, Value, int], Value] | None = None,
    ) -> None:
        """The first `vectors` of `c = a @ b`, in whole tiles: the last row of `a` repeats.

        With `combine`, which joins them to `c`, they are weighted sums, where zero absorbs NaN.
        """
        columns, tile = range(0, vectors * self.lanes, self.lanes), range(self.plan.rows)
        for first in self.kernel.loop(0, rows, len(tile)):
            starts = [self.at(a, lesser(first + row, rows - 1)) for row in tile]
            totals = [[Variable(self.splat(0)) for _ in columns] for _ in tile]
            for step in self.kernel.loop(0, depth):
                of_b = [self.vector(b, step, column) for column in columns]
                for start, line in zip(starts, totals, strict=True):
                    of_a = load(start, step * a.across, self.dtype)
                    for vector, total in zip(of_b, line, strict=True):
                        total.set(multiply_add(of_a, vector, total.get()))
            if combine:
                self._absorb_nans(a._replace(start=starts[0]), b, rows - first, depth, totals)
            corner = c._replace(start=self.at(c, first))
            for row, line in enumerate(totals):
                for number, (column, total) in enumerate(zip(columns, line, strict=True)):
                    new = total.get()
                    if combine:
                        new = combine(self.vector(corner, row, column), new, number)
                    store(self.at(corner, row, column), 0, new)

    def _absorb_nans(
        self,
        a: _StridedMatrix,
        b: _StridedMatrix,
        rows: Value,
        depth: Value,
        totals: list[list[Variable]],
    ) -> None:
        """If a tile holds a NaN, sum it again. That is rare, so the code is short, not fast."""
        probe = reduce(operator.add, (reduce(operator.add, (x.get() for x in y)) for y in totals))
        with self.kernel.when(any_lane(probe.ne(probe))):
            for row in self.kernel.loop(0, len(totals)):
                start = self.at(a, lesser(row, rows - 1))
                sums = [Variable(self.splat(0)) for _ in totals[0]]
                for step in self.kernel.loop(0, depth):
                    of_a = load(start, step * a.across, self.dtype)
                    for number, total in enumerate(sums):
                        of_b = self.vector(b, step, number * self.lanes)
                        more = multiply_add(of_a, of_b, total.get())
                        total.set(select(of_a.eq(0) | of_b.eq(0), total.get(), more))
                for number, total in enumerate(sums):
                    store(self.at(self.tile, row, number * self.lanes), 0, total.get())
            for at, line in enumerate(totals):
                for number, total in enumerate(line):
                    total.set(self.vector(self.tile, at, number * self.lanes))


class _ForwardPass(_AttentionWriter):
    def write(self) -> Kernel:
        for head in self.nested(range(self.m), Point()):
            for _ in self.blocks_of_queries(head):
                lowest = self.splat(float(np.finfo(self.dtype).min))
                shifts = [Variable(lowest) for _ in self.columns]
                totals = [Variable(self.splat(0)) for _ in self.columns]
                for start, count in self.blocks_of_keys():
                    self.mix(V, self.e, start, count, *self._weigh(start, count, shifts, totals))
                self._finish([x.get() for x in shifts], [x.get() for x in totals])
        return self.kernel

    def _weigh(
        self, start: Value, count: Value, shifts: list[Variable], totals: list[Variable]
    ) -> list[Value]:
        """Turn the scores into weights. Gives the factors that bring older sums to their scale."""
        before = [shift.get() for shift in shifts]
        for key in self.kernel.loop(0, count):
            for vector, (column, shift) in enumerate(zip(self.columns, shifts, strict=True)):
                store(self.at(self.scores, key, column), 0, score := self.score(start, key, vector))
                shift.set(greater(score, shift.get()))
        after, added = [x.get() for x in shifts], [Variable(self.splat(0)) for _ in shifts]
        for key in self.kernel.loop(0, count):
            for column, largest, total in zip(self.columns, after, added, strict=True):
                weight = decay(self.vector(self.scores, key, column) - largest)
                store(self.at(self.scores, key, column), 0, weight)
                total.set(total.get() + weight)
        keep = [decay(old - new) for old, new in zip(before, after, strict=True)]
        for total, factor, more in zip(totals, keep, added, strict=True):
            total.set(multiply_add(total.get(), factor, more.get()))
        return keep

    def _finish(self, shifts: list[Value], totals: list[Value]) -> None:
        for point, shift, total in zip(self.queries, shifts, totals, strict=True):
            self.put(1, point, shift)
            self.put(2, point, total)
        factors = [select(total.eq(0), 0, 1 / total) for total in totals]
        for row in self.kernel.loop(0, self.extents[self.e]):
            for column, factor in zip(self.columns, factors, strict=True):
                store(
                    self.at(self.sums, row, column), 0, self.vector(self.sums, row, column) * factor
                )
        self.transpose(self.sums, self.rows, self.extents[self.e], self.width)
        self.give(0, (self.m, self.e), self.rows, 1)


class _BackwardPass(_AttentionWriter):
    def write(self) -> Kernel:
        self.has_keys = bool(self.stores.keys() - {0})  # whether it gives their cotangents
        self.out_rows, self.out_transposed = self.block()
        self.weights = self.scratch(self.plan.keys, self.width)
        keys = self.extents[self.n] + self.plan.rows
        self.to_keys, self.to_values = (self.scratch(keys, self.features) for _ in range(2))
        for head in self.nested(range(self.m), Point()):
            self.clear(self.to_keys, 2 * keys * int(self.has_keys))
            for _ in self.blocks_of_queries(head):
                self.take(TO_OUT, self.e, self.out_rows, self.out_transposed, 1)
                for start, count in self.blocks_of_keys():
                    self._step(start, count)
                if 0 in self.stores:
                    self.transpose(self.sums, self.rows, self.extents[self.d], self.width)
                    self.give(0, (self.m, self.d), self.rows, self.scale)
            self.give(1, (self.n, self.d), self.to_keys, 1)
            self.give(2, (self.n, self.e), self.to_values, 1)
        return self.kernel

    def _step(self, start: Value, count: Value) -> None:
        """`scores` becomes their cotangents, and `weights` first holds the weights' cotangents."""
        self.compare(V, self.e, start, count, self.out_transposed, self.weights)
        known = [[self.read(x, point) for x in (SHIFT, FACTOR, MEAN)] for point in self.queries]
        for key in self.kernel.loop(0, count):
            for vector, (shift, factor, mean) in enumerate(known):
                column = self.columns[vector]
                weight = mul_no_nan(decay(self.score(start, key, vector) - shift), factor)
                to_score = mul_no_nan(weight, self.vector(self.weights, key, column) - mean)
                store(self.at(self.scores, key, column), 0, to_score)
                store(self.at(self.weights, key, column), 0, weight)
        if 0 in self.stores:
            self.mix(K, self.d, start, count)
        for which in self.kernel.loop(0, 2 * self.has_keys):  # as a loop, it is compiled once
            a, b, c = (
                first._replace(start=select(which.eq(0), first.start, second.start))
                for first, second in (
                    (self.scores, self.weights),
                    (self.rows, self.out_rows),
                    (self.to_keys, self.to_values),
                )
            )
            self._spread(a, b, c._replace(start=self.at(c, start)), count)

    def _spread(
        self, weights: _StridedMatrix, rows: _StridedMatrix, sums: _StridedMatrix, count: Value
    ) -> None:
        """Add the queries' `rows` to each key's `sums`."""
        vectors = self.plan.vectors
        # Tiles reach past the block, to keys that later queries may see: those must get zeros.
        whole = lesser(count + self.plan.rows - 1, self.plan.keys)
        self.clear(weights._replace(start=self.at(weights, count)), whole - count)
        for column in self.kernel.loop(0, self.features, vectors * self.lanes):
            b, c = (x._replace(start=self.at(x, 0, column)) for x in (rows, sums))
            tiles = whole // self.plan.rows * self.plan.rows
            self.multiply(weights, b, c, tiles, self.count, vectors, lambda old, new, _: old + new)


def attention_writer(spec: KernelSpec) -> _ForwardPass | _BackwardPass:
    attends = (op for op in spec.ops if op.opcode is ATTEND)
    return (_BackwardPass if is_backward(next(attends)) else _ForwardPass)(spec)
