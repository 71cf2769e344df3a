"""Attention and its gradient, a square of scores at a time, so that none is ever stored.

A group owns some rows, and the rows of the other side stream past them. It owns queries for the
result and for their own cotangent, and keys for those of the keys and values, so no two groups
ever write to one place. A thread finds one score, and keeps a few features of its own row's sums.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pullback._codegen.attention import AttentionBody
from pullback._codegen.body import Point
from pullback._codegen.elementwise import mul_no_nan, multiply_add
from pullback._codegen.gpu.dispatch import Cells, Grid
from pullback._codegen.language import Operand, Value, Variable, greater, lesser, select
from pullback._codegen.math.exponential import decay
from pullback._ir.sizes import Dim, ceiling
from pullback._loops import tuning
from pullback._loops.heuristics.attention import FACTOR, LIMIT, MEAN, SCALE, SHIFT, TO_OUT, K, Q, V
from pullback._support.dtypes import DType

SIDE = tuning.GPU_TILE


class Squares(NamedTuple):
    owns_keys: bool
    features: tuple[int, int]  # of keys and of values


def fits(d: Dim, e: Dim, dtype: DType, shared_bytes: int) -> bool:
    known = type(d) is int and type(e) is int and max(d, e) <= tuning.GPU_FEATURES
    return known and 2 * SIDE * (d + e + 2 + SIDE) * dtype.itemsize <= shared_bytes


class _AttentionGrid(Grid, AttentionBody):
    def start(self) -> None:
        plan: Squares = self.spec.schedule
        self.widths = dict(zip((self.d, self.e), plan.features, strict=True))
        self.own, self.other = (self.n, self.m) if plan.owns_keys else (self.m, self.n)
        head, block = self.divide(self.group, ceiling(self.extents[self.own], SIDE))
        self.head, self.first = self.unflatten(head, range(self.m)), block * SIDE
        self.row, self.column = self.divide(self.thread, SIDE)
        self.scale = self.read(SCALE, self.head)

    def at(self, axis: int, number: Value, point: Point | None = None) -> Point:
        """Past the last row, that one repeats."""
        return (point or self.head).at(axis, lesser(number, self.extents[axis] - 1))

    def features(self, axis: int) -> Iterator[Value]:
        """This thread's share of a row. Past the last feature, that one repeats."""
        width = self.widths[axis]
        return (lesser(self.column + start, width - 1) for start in range(0, width, SIDE))

    def block(self, axis: int) -> Cells:
        return Cells(self.kernel, SIDE * (self.widths[axis] + 1), self.dtype)

    def fetch(self, cells: Cells, which: int, whose: int, first: Value, axis: int) -> None:
        """Rows past the end are zeros. Queries are scaled."""
        point = self.at(whose, first + self.row)
        for feature in self.features(axis):
            x = self.read(which, point.at(axis, feature))
            x = select(
                first + self.row < self.extents[whose], x * self.scale if which == Q else x, 0
            )
            cells[self.row * (self.widths[axis] + 1) + feature] = x

    def dot(self, mine: Cells, theirs: Cells, axis: int) -> Value:
        total, stride = Variable(self.kernel.constant(0, self.dtype)), self.widths[axis] + 1
        for feature in self.kernel.loop(0, self.widths[axis]):
            pair = mine[self.row * stride + feature], theirs[self.column * stride + feature]
            total.set(multiply_add(*pair, total.get()))
        return total.get()

    def stream(self) -> Iterator[tuple[Value, Point, Value]]:
        """The first of the other side's rows, this thread's pair, and whether that is seen."""
        stop = self.extents[self.other]
        if self.own == self.m:
            reach = Variable(self.kernel.index(0))
            for row in self.kernel.loop(self.first, self.first + SIDE):
                reach.set(greater(self.read(LIMIT, self.at(self.m, row)), reach.get()))
            stop = lesser(stop, reach.get())
        for start in self.kernel.loop(0, stop, SIDE):
            number = start + self.column
            pair = self.at(self.other, number, self.at(self.own, self.first + self.row))
            seen = pair.counters[self.n] < self.read(LIMIT, pair)
            yield start, pair, seen & (number < self.extents[self.other])
            self.barrier()

    def score(self, product: Value, pair: Point, seen: Value) -> Value:
        if self.has_bias:
            product = self.add_bias(product, pair)
        return select(seen, product, -math.inf)

    def sums(self, axis: int) -> list[Variable]:
        return [Variable(self.kernel.constant(0, self.dtype)) for _ in self.features(axis)]

    def line(self, square: Cells) -> Iterator[tuple[Value, Value]]:
        """Each column of this thread's row, and what it holds."""
        for column in self.kernel.loop(0, SIDE):
            yield column, square[self.row * SIDE + column]

    def mix(self, sums: list[Variable], weights: Cells, rows: Cells, axis: int) -> None:
        for number, weight in self.line(weights):
            with self.kernel.when(weight.ne(0)):  # a masked row may hold NaN
                for total, feature in zip(sums, self.features(axis), strict=True):
                    theirs = rows[number * (self.widths[axis] + 1) + feature]
                    total.set(multiply_add(weight, theirs, total.get()))

    def put(self, result: int, point: Point, value: Value) -> None:
        if result in self.stores:
            with self.kernel.when(self.first + self.row < self.extents[self.own]):
                super().put(result, point.at(self.own, self.first + self.row), value)

    def give(self, result: int, sums: list[Variable], axis: int, factor: Operand = 1) -> None:
        for total, feature in zip(sums, self.features(axis), strict=True):
            self.put(result, self.head.at(axis, feature), total.get() * factor)


class Forward(_AttentionGrid):
    def write(self) -> None:
        self.start()
        queries, keys, values = self.block(self.d), self.block(self.d), self.block(self.e)
        scores, weights = (Cells(self.kernel, SIDE * SIDE, self.dtype) for _ in range(2))
        lowest = float(np.finfo(self.dtype).min)
        shift, total = (Variable(self.kernel.constant(x, self.dtype)) for x in (lowest, 0))
        sums = self.sums(self.e)
        self.fetch(queries, Q, self.m, self.first, self.d)
        for start, pair, seen in self.stream():
            self.fetch(keys, K, self.n, start, self.d)
            self.fetch(values, V, self.n, start, self.e)
            self.barrier()
            scores[self.thread] = score = self.score(self.dot(queries, keys, self.d), pair, seen)
            self.barrier()
            before = shift.get()
            for _, other in self.line(scores):
                shift.set(greater(other, shift.get()))
            largest = shift.get()
            weights[self.thread], keep = decay(score - largest), decay(before - largest)
            self.barrier()
            for variable in (total, *sums):
                variable.set(mul_no_nan(variable.get(), keep))
            for _, weight in self.line(weights):
                total.set(total.get() + weight)
            self.mix(sums, weights, values, self.e)
        self.give(0, sums, self.e, select((whole := total.get()).eq(0), 0, 1 / whole))
        self.put(1, self.head, shift.get())
        self.put(2, self.head, whole)


class Backward(_AttentionGrid):
    def write(self) -> None:
        self.start()
        inputs = {self.m: (Q, TO_OUT), self.n: (K, V)}
        mine, theirs = ([self.block(self.d), self.block(self.e)] for _ in range(2))
        to_scores, weights = (Cells(self.kernel, SIDE * SIDE, self.dtype) for _ in range(2))
        narrow, wide = self.sums(self.d), self.sums(self.e)

        def fetch(blocks: list[Cells], whose: int, first: Value) -> None:
            for cells, which, axis in zip(blocks, inputs[whose], self.widths, strict=True):
                self.fetch(cells, which, whose, first, axis)

        fetch(mine, self.own, self.first)
        for start, pair, seen in self.stream():
            fetch(theirs, self.other, start)
            self.barrier()
            score = self.score(self.dot(mine[0], theirs[0], self.d), pair, seen)
            shift, factor, mean = (self.read(which, pair) for which in (SHIFT, FACTOR, MEAN))
            weights[self.thread] = weight = mul_no_nan(decay(score - shift), factor)
            to_scores[self.thread] = mul_no_nan(weight, self.dot(mine[1], theirs[1], self.e) - mean)
            self.barrier()
            self.mix(narrow, to_scores, theirs[0], self.d)
            if self.own == self.n:
                self.mix(wide, weights, theirs[1], self.e)
        if self.own == self.m:
            return self.give(0, narrow, self.d, self.scale)
        self.give(1, narrow, self.d)
        self.give(2, wide, self.e)
