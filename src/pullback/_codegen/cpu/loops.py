"""The general schedule: plain loops, one of them vectorised, with any reductions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

from pullback._codegen import elementwise
from pullback._codegen.body import Body, Point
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
    select,
    store,
)
from pullback._codegen.numbers import Number, each_part, from_parts, number, parts
from pullback._codegen.spec import Outline
from pullback._codegen.vectors import CACHE_LINE, Lanes, across_lanes, load_columns, vector_loop
from pullback._loops.heuristics.loops import Loops
from pullback._loops.ir import Op
from pullback._support import dtypes

CHUNK = 256  # steps of a long sum that are added up by themselves


class Accumulator:
    def __init__(self, kernel: Kernel, op: Op, lanes: int) -> None:
        self.name, self.dtype = "add" if op.detail == "dot" else op.detail, op.dtype
        arithmetic = self.name in ("add", "multiply")
        identity = (
            int(self.name == "multiply")
            if arithmetic
            else dtypes.extremes(op.dtype)[self.name == "minimum"]
        )
        self.start = number(kernel, identity, op.dtype)
        self.variables = [Variable(part.widen(lanes)) for part in parts(self.start)]

    def get(self) -> Number:
        return from_parts([variable.get() for variable in self.variables])

    def set(self, value: Number) -> None:
        for variable, part in zip(self.variables, parts(value), strict=True):
            variable.set(part)

    def combine(self, a: Number, b: Number) -> Number:
        return elementwise.apply(self.name, self.dtype, self.dtype, (), (b, a))

    def take(self, terms: Sequence[Number], mask: Value | None = None) -> Number:
        old = self.get()
        new = (
            self.combine(old, terms[0])
            if len(terms) == 1
            else elementwise.multiply_add(terms[0], terms[1], old)
        )
        self.set(new if mask is None else each_part(partial(select, mask), new, old))
        return new


class _Writer(Body):
    def __init__(self, outline: Outline) -> None:
        super().__init__(outline)
        self.loops: Loops = outline.schedule
        self.across = self.loops.vector is not None and outline.reduced[self.loops.vector]
        self.sweeps_lanes = self.across and not self.loops.spans  # in the innermost loop
        self.gathering = [at for at, op in enumerate(self.ops) if op.kind in ("reduce", "running")]
        self.fetched = [Variable(self.integer(s.start, POINTER)) for s in self.loops.streams]

    def _fetch_ahead(self) -> None:
        for stream, fetched in zip(self.loops.streams, self.fetched, strict=True):
            pointer, size = fetched.get(), self.loops.lanes * stream.itemsize
            for line in range(0, size, CACHE_LINE):
                to_write = stream.written and stream.near  # that reaches the first cache
                prefetch(pointer, line, dtypes.uint8, to_write, level=1 if stream.near else 2)
            fetched.set(offset(pointer, size, dtypes.uint8))

    def write(self) -> Kernel:
        loops = self.loops
        for point in self.nested(loops.outer, Point()):
            if loops.vector is None or self.across:
                self._complete([point])
                continue
            for vectors in vector_loop(
                self.kernel, 0, self.extents[loops.vector], loops.lanes, loops.copies
            ):
                self._complete([point.along(loops.vector, *vector) for vector in vectors])
        return self.kernel

    def _accumulators(self, count: int) -> list[dict[int, Accumulator]]:
        return [
            {at: Accumulator(self.kernel, self.ops[at], self.loops.lanes) for at in self.gathering}
            for _ in range(count)
        ]

    def _complete(self, points: list[Point]) -> None:
        """Run the reduced loops for some parallel points, and then what follows them."""
        for axis in self.loops.unrolled:
            points = [
                p.at(axis, self.kernel.index(i))
                for p in points
                for i in range(self.outline.extents[axis])
            ]
        copies = self.loops.copies if self.across else 1
        totals = self._accumulators(len(points) * copies)
        middle = [axis for axis in self.loops.inner if axis != self._innermost()]
        with self.guarded(points):
            for starts in self._spanned(points) if self.loops.spans else [points]:
                for reached in self.nested(middle, Point()):
                    here = [p._replace(counters={**p.counters, **reached.counters}) for p in starts]
                    self._innermost_loop(here, totals)
        for at, point in enumerate(points):
            given = {
                op: self._total([t[op] for t in totals[at :: len(points)]]) for op in self.gathering
            }
            self.run(self.outline.phases[1], point, given)

    def _spanned(self, points: list[Point]) -> Iterator[list[Point]]:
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

    def _innermost_loop(self, points: list[Point], totals: list[dict[int, Accumulator]]) -> None:
        if (axis := self._innermost()) is None:
            for point in points:
                self._step(point, {}, {})
        elif not self.loops.chunked:
            self._sweep(axis, 0, self.extents[axis], points, totals)
        else:
            length = CHUNK * (self.loops.lanes * self.loops.copies if self.sweeps_lanes else 1)
            for start in self.kernel.loop(0, self.extents[axis], length):
                subtotals = self._accumulators(len(totals))
                self._sweep(
                    axis, start, lesser(start + length, self.extents[axis]), points, subtotals
                )
                for (total, subtotal), op in itertools.product(
                    zip(totals, subtotals, strict=True), self.gathering
                ):
                    total[op].take([subtotal[op].get()])

    def _sweep(
        self,
        axis: int,
        start: Operand,
        stop: Value,
        points: list[Point],
        totals: list[dict[int, Accumulator]],
    ) -> None:
        loops = self.loops
        if self.sweeps_lanes:
            for vectors in vector_loop(self.kernel, start, stop, loops.lanes, loops.copies):
                for (vector, point), total in zip(
                    itertools.product(vectors, points), totals, strict=False
                ):
                    self._step(point.along(axis, *vector), total, {})
        elif loops.tile is not None:
            for point, given in self._tiles(axis, start, stop, points[0]):
                self._step(point, totals[0], given)
        else:
            for counter in self.kernel.loop(start, stop):
                for point, total in zip(points, totals, strict=True):
                    self._step(point.at(axis, counter), total, {})

    def _tiles(
        self, axis: int, start: Operand, stop: Value, point: Point
    ) -> Iterator[tuple[Point, dict[int, Number]]]:
        """Steps along `axis`, with the loads that run along it transposed a square at a time."""
        width, kernel = self.loops.lanes, self.kernel
        stores = [at for at, op in enumerate(self.ops) if op.kind == "store"]
        for corner in kernel.loop(start, stop, width):
            self._fetch_later(self.loops.turned, point.at(axis, corner), width)
            squares = {}
            for at in self.loops.turned:
                squares[at] = kernel.local(width * width * self.ops[at].dtype.itemsize)
                columns = self._columns(at, point.at(axis, corner), stop - corner)
                for row, column in enumerate(columns):
                    store(squares[at], row * width, column)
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
            if all(
                self._is_table_beside(index, (axis, point.vector)) for index in self.indices(at)
            ):
                op, first = self.ops[at], self.locate(at, later)
                stride = self.integer(op.detail.strides[point.vector])
                for lane in range(lanes):
                    prefetch(first, stride * lane, op.dtype, op.kind == "store", level=2)

    def _is_table_beside(self, at: int, axes: Iterable[int | None]) -> bool:
        op = self.ops[at]
        return op.kind == "load" and not op.args and not any(op.detail.strides[a] for a in axes)

    def _columns(self, at: int, corner: Point, count: Value) -> list[Value]:
        """Past the last lane in use, that one's row repeats."""
        op, (width, used) = self.ops[at], corner.lanes
        first, stride = self.locate(at, corner), self.integer(op.detail.strides[corner.vector])
        lanes = (lane if used is None else lesser(lane, used - 1) for lane in range(width))
        rows = [offset(first, stride * lane, op.dtype) for lane in lanes]
        return load_columns(rows, op.dtype, Lanes(width, count))

    def _step(self, point: Point, totals: dict[int, Accumulator], given: dict[int, Number]) -> None:
        inner = self.outline.phases[0]
        self._fetch_ahead()
        for at in self.gathering:
            if self.ops[at].kind == "running":
                given = self.run([n for n in inner if n < at], point, given)
                given[at] = totals[at].take([given[self.ops[at].args[0]]])
        values = self.run(inner, point, given)
        for at in self.gathering:
            if self.ops[at].kind == "reduce":
                totals[at].take(
                    [values[arg] for arg in self.ops[at].args],
                    point.lanes.mask() if self.across else None,
                )

    def _total(self, copies: list[Accumulator]) -> Number:
        combine = copies[0].combine
        total = reduce(combine, (copy.get() for copy in copies))
        if not self.across:
            return total
        return from_parts(
            across_lanes(lambda a, b: parts(combine(from_parts(a), from_parts(b))), parts(total))
        )


def loop_kernel(outline: Outline) -> Kernel:
    return _Writer(outline).write()
