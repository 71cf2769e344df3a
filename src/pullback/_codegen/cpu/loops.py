"""Plain loops, one of them on SIMD lanes, with any reductions and scans."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from pullback._codegen.body import Accumulator, Body, Point, all_lanes
from pullback._codegen.cpu.segments import partition
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Operand,
    Value,
    Variable,
    lesser,
    load,
    offset,
    prefetch,
    store,
)
from pullback._codegen.numbers import Number, encode, from_parts, parts
from pullback._codegen.spec import Argument, KernelSpec
from pullback._codegen.vectors import (
    Lanes,
    across_lanes,
    load_columns,
    overlapping_loop,
    store_strided,
    vector_loop,
)
from pullback._ir.loop_ops import LOAD, REDUCE, SCAN, STORE, Op
from pullback._loops import tuning
from pullback._loops.machine import CACHE_LINE
from pullback._loops.schedule import LoopOrder
from pullback._support.dtypes import uint8

Accumulators = dict[int, Accumulator]


class PrefetchStream(NamedTuple):
    """Memory that is prefetched from `start` on, one element for each that the nest visits."""

    start: Argument
    itemsize: int
    near: bool  # whether it is soon needed, and so goes to L1
    written: bool


class PlainLoops(NamedTuple):
    order: LoopOrder
    streams: tuple[PrefetchStream, ...]
    varying: tuple[int, ...]  # the variables that may differ between lanes


class LoopWriter(Body):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.loops: LoopOrder = spec.schedule.order
        self.lane_steps, self.streams = self.loops.steps, spec.schedule.streams
        self.across = self.loops.vector is not None and spec.reduced[self.loops.vector]
        self.sweeps_lanes = self.across and not self.loops.spans  # in the innermost loop
        self.folds = [at for at, op in enumerate(self.ops) if op.opcode in (REDUCE, SCAN)]
        self.fetched = [Variable(self.integer(s.start, POINTER)) for s in self.streams]

    def open_loop(self, axis: int, start: Operand, stop: Value) -> Iterator[Value]:
        if axis in self.loops.written_out:
            return map(self.kernel.index, range(self.spec.extents[axis]))
        return super().open_loop(axis, start, stop)

    def _fetch_ahead(self) -> None:
        for stream, fetched in zip(self.streams, self.fetched, strict=True):
            pointer, size = fetched.get(), self.loops.lanes * stream.itemsize
            for line in range(0, size, CACHE_LINE):
                to_write = stream.written and stream.near  # that reaches L1
                prefetch(pointer, line, uint8, to_write, level=1 if stream.near else 2)
            fetched.set(offset(pointer, size, uint8))

    def _place(self, op: Op, point: Point, computed: Sequence[Any]) -> tuple[Value, int | None]:
        """The steps of a partitioned loop are uneven, so it prefetches from where it is."""
        pointer, step = super()._place(op, point, computed)
        if self.loops.breaks and self.loops.ahead is not None and step == 1:
            prefetch(pointer, tuning.NEAR_BYTES, uint8, op.opcode is STORE)
        return pointer, step

    def _store(self, op: Op, point: Point, *args: Any) -> None:
        """Where masks are slow, a row's last vector spills into rows that are still to come."""
        if (room := self._find_room(op, point)) is None:
            return super()._store(op, point, *args)
        whole = point._replace(lanes=Lanes(point.lanes.width))
        for _, own in zip(self.kernel.either(room), (whole, point), strict=True):
            super()._store(op, own, *args)

    def _find_room(self, op: Op, point: Point) -> Value | None:
        """Whether a store fills its block in order, and a whole vector would stay inside that."""
        loops, (width, used, active) = self.loops, point.lanes
        if not loops.overlaps or used is None or active is not None or op.indices or loops.rows:
            return None
        assert loops.vector is not None
        # Unrolled rows take turns, so they are only in order if each is a single vector.
        length = None if loops.breaks else self.extents[loops.vector].known
        if op.attr.combiner or len(loops.unrolled) > (length is not None and length <= width):
            return None
        size, in_order = self.kernel.index(1), []
        for axis in reversed((*loops.outer, *loops.unrolled, loops.vector)):
            in_order.append(self.integer(op.attr.strides[axis]).eq(size))
            size = size * self.extents[axis]
        first, *others = self._terms(op.attr, point, ())
        room = reduce(operator.and_, in_order) & (sum(others, first) <= size - width)
        return None if room.known is False or len(point.counters) != len(in_order) else room

    def _check(self, op: Op, point: Point, index: Value) -> Value:
        return (self.check_quickly if point.vector is None else super()._check)(op, point, index)

    def _vectors(
        self, point: Point, start: Operand, stop: Value
    ) -> Iterator[list[tuple[Value, Lanes]]]:
        loops = self.loops
        assert loops.vector is not None
        for segment in partition(self, loops.breaks, point, loops.vector, start, stop):
            sweep = overlapping_loop if loops.overlaps else vector_loop
            yield from sweep(self.kernel, *segment, loops.lanes, loops.copies)

    def write(self) -> Kernel:
        axis = self.loops.vector
        for point in self.nested(self.loops.outer, Point()):
            if axis is None or self.across:
                self.complete([point])
                continue
            for vectors in self._vectors(point, 0, self.extents[axis]):
                for row in self.nested(self.loops.rows, point):
                    self.complete([row.along(axis, *vector) for vector in vectors])
        return self.kernel

    def _accumulators(self, count: int) -> list[Accumulators]:
        return [
            {at: Accumulator(self.kernel, self.ops[at], self.loops.lanes) for at in self.folds}
            for _ in range(count)
        ]

    def complete(self, points: list[Point]) -> None:
        """Run the reduced loops for some parallel points, and then what follows them."""
        for axis in self.loops.unrolled:
            steps = list(map(self.kernel.index, range(self.spec.extents[axis])))
            points = [point.at(axis, step) for point in points for step in steps]
        if self._innermost() is None and not self.folds:
            for _ in points:
                self._fetch_ahead()
            return self._run_together(self.spec.phases[0], points, [{}] * len(points))
        copies = self.loops.copies if self.across else 1
        totals = self._accumulators(len(points) * copies)
        middle = [axis for axis in self.loops.inner if axis != self._innermost()]
        with self.when_needed(points):
            for starts in self._span(points) if self.loops.spans else [points]:
                for reached in self.nested(middle, Point()):
                    here = [p._replace(counters={**p.counters, **reached.counters}) for p in starts]
                    self._innermost_loop(here, totals)
        given = [
            {op: self._total([t[op] for t in totals[at :: len(points)]]) for op in self.folds}
            for at in range(len(points))
        ]
        return self._run_together(self.spec.phases[1], points, given)

    def _run_together(
        self, numbers: Sequence[int], points: list[Point], given: list[dict[int, Number]]
    ) -> None:
        """Unrolled steps that fill the gaps between each other's lanes store whole vectors."""
        woven = [at for at in numbers if self._interleaves(at, len(points))]
        others = [at for at in numbers if at not in woven]
        values = [self.run(others, *pair) for pair in zip(points, given, strict=True)]
        for op in (self.ops[at] for at in woven):
            results = (all_lanes(own[op.args[-1]], points[0]) for own in values)
            words = [encode(part, op.dtype) for x in results for part in parts(x)]
            store_strided(self.address(op, points[0]), len(words), words, points[0].lanes)

    def _interleaves(self, at: int, count: int) -> bool:
        op, loops = self.ops[at], self.loops
        if op.opcode is not STORE or len(loops.unrolled) != 1 or self.across or loops.copies > 1:
            return False
        strides = op.attr.strides[loops.vector], op.attr.strides[loops.unrolled[0]]
        return strides == (count, 1) and not op.indices and not op.attr.combiner and loops.lanes > 1

    def _span(self, points: list[Point]) -> Iterator[list[Point]]:
        axis, width, copies = self.loops.vector, self.loops.lanes, self.loops.copies
        assert axis is not None
        for first in self.kernel.loop(0, stop := self.extents[axis], width * copies):
            starts = (first + copy * width for copy in range(copies))
            yield [p.along(axis, i, Lanes(width, stop - i)) for i in starts for p in points]

    def _innermost(self) -> int | None:
        loops = self.loops
        if self.sweeps_lanes:
            return loops.vector
        return next((axis for axis in (loops.tile, *loops.inner[-1:]) if axis is not None), None)

    def _innermost_loop(self, points: list[Point], totals: list[Accumulators]) -> None:
        if (axis := self._innermost()) is None:
            for point, own in zip(points, totals, strict=True):
                self._step(point, own, {})
            return
        if not self.loops.chunk:
            self._sweep(axis, 0, self.extents[axis], points, totals)
            return
        length = self.loops.chunk * (
            self.loops.lanes * self.loops.copies if self.sweeps_lanes else 1
        )
        for start in self.kernel.loop(0, self.extents[axis], length):
            subtotals = self._accumulators(len(totals))
            pairs = [(x[at], y[at], at) for x, y in zip(totals, subtotals, strict=True) for at in x]
            for total, subtotal, at in pairs:
                subtotal.carry = total.get() if self.ops[at].opcode is SCAN else None
            self._sweep(axis, start, lesser(start + length, self.extents[axis]), points, subtotals)
            for total, subtotal, _ in pairs:
                total.take([subtotal.get()])

    def _sweep(
        self,
        axis: int,
        start: Operand,
        stop: Value,
        points: list[Point],
        totals: list[Accumulators],
    ) -> None:
        if self.sweeps_lanes:
            for vectors in self._vectors(points[0], start, stop):
                for (vector, point), total in zip(
                    itertools.product(vectors, points), totals, strict=False
                ):
                    self._step(point.along(axis, *vector), total, {})
        elif self.loops.tile is not None:
            for point, given in self._tiles(axis, start, stop, points[0]):
                self._step(point, totals[0], given)
        else:
            for counter in self.open_loop(axis, start, stop):
                for point, total in zip(points, totals, strict=True):
                    self._step(point.at(axis, counter), total, {})

    def _tiles(
        self, axis: int, start: Operand, stop: Value, point: Point
    ) -> Iterator[tuple[Point, dict[int, Number]]]:
        """Steps along `axis`, with the loads that run along it transposed a square at a time."""
        width, kernel = self.loops.lanes, self.kernel
        stores = [at for at, op in enumerate(self.ops) if op.opcode is STORE]
        for corner in kernel.loop(start, stop, width):
            here = point.at(axis, corner)
            self._fetch_later(self.loops.transposed, here, width)
            squares = {
                at: self.load_square(at, self.locate(at, here), here, stop - corner)
                for at in self.loops.transposed
            }
            for step in kernel.loop(0, lesser(stop - corner, width)):
                given = {
                    at: load(square, step * width, self.ops[at].dtype, width)
                    for at, square in squares.items()
                }
                yield point.at(axis, corner + step), given
                self._fetch_later(stores, point.at(axis, corner + step), 1)

    def _fetch_later(self, accesses: Sequence[int], point: Point, lanes: int) -> None:
        """What so many lanes will touch at the next step of the loop `ahead`."""
        if (axis := self.loops.ahead) is None:
            return
        step = self.loops.lanes if axis == point.vector else 1
        later = point.at(axis, point.counters[axis] + step)
        for at in accesses:
            op = self.ops[at]
            if all(self._is_table_beside(index, (axis, point.vector)) for index in op.indices):
                first, stride = self.locate(at, later), self.integer(op.attr.strides[point.vector])
                for lane in range(lanes):
                    prefetch(first, stride * lane, op.dtype, op.opcode is STORE, level=2)

    def _is_table_beside(self, at: int, axes: Iterable[int | None]) -> bool:
        op = self.ops[at]
        return op.opcode is LOAD and not op.args and not any(op.attr.strides[a] for a in axes)

    def load_square(self, at: int, first: Value, point: Point, count: Value) -> Value:
        """Local memory with a vector for each of `count` contiguous elements from `first` on.

        Past the last lane in use, that one's row repeats.
        """
        op, (width, used, _) = self.ops[at], point.lanes
        stride = self.integer(op.attr.strides[point.vector])
        lanes = (lane if used is None else lesser(lane, used - 1) for lane in range(width))
        rows = [offset(first, stride * lane, op.dtype) for lane in lanes]
        square = self.kernel.local(width * width * op.dtype.itemsize)
        for row, column in enumerate(load_columns(rows, op.dtype, Lanes(width, count))):
            store(square, row * width, column)
        return square

    def _step(self, point: Point, totals: Accumulators, given: dict[int, Any]) -> None:
        inner = self.spec.phases[0]
        self._fetch_ahead()
        for at in (at for at in self.folds if self.ops[at].opcode is SCAN):
            given = self.run([n for n in inner if n < at], point, given)
            given[at] = totals[at].take([all_lanes(given[self.ops[at].args[0]], point)])
        values = self.run(inner, point, given)
        for at in (at for at in self.folds if self.ops[at].opcode is REDUCE):
            terms = [all_lanes(values[arg], point) for arg in self.ops[at].args]
            totals[at].take(terms, point.lanes.mask() if self.across else None)

    def _total(self, copies: list[Accumulator]) -> Number:
        combine = copies[0].combine
        total = reduce(combine, (copy.get() for copy in copies))
        if not self.across:
            return total
        return from_parts(
            across_lanes(lambda a, b: parts(combine(from_parts(a), from_parts(b))), parts(total))
        )
