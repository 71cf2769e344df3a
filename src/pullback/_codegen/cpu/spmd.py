"""An ordered nest on SIMD lanes, each of which is one point of its loops."""

from collections.abc import Iterator, Sequence
from typing import Any

from pullback._codegen.body import Point, all_lanes
from pullback._codegen.cpu.loops import LoopWriter
from pullback._codegen.language import Value, lesser, load, offset, prefetch, store
from pullback._codegen.ordered import OrderedBody
from pullback._codegen.spec import KernelSpec
from pullback._codegen.vectors import Lanes, first_lanes, load_columns
from pullback._ir.loop_ops import LOAD, STORE


class SpmdWriter(LoopWriter, OrderedBody):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.varying = spec.schedule.varying
        self._rows: dict[int, Value] = {}  # of the squares: where a transposed access is now

    def complete(self, points: list[Point]) -> None:
        for point in points:
            self.run_in_order(0, len(self.ops), point)

    def loop(self, at: int, point: Point, *operands: Value) -> Iterator[Point]:
        """If each lane walks along a row of its own, the rows go through transposed squares."""
        own = [x for x in self.loops.transposed if max(self.ops[x].indices) == at]
        if not own:
            yield from super().loop(at, point, *operands)
            return
        (start, stop), width = operands, self.loops.lanes
        for corner in self.kernel.loop(start, stop, width):
            self.values[at], count = corner, stop - corner
            firsts = {x: self._find_corner(x, point) for x in own}
            squares = {
                x: self.load_square(x, firsts[x], point, count)
                if self.ops[x].opcode is LOAD
                else self.kernel.local(width * width * self.ops[x].dtype.itemsize)
                for x in own
            }
            for step in self.kernel.loop(0, lesser(count, width)):
                for x in own if self.loops.ahead is not None else ():  # a row of the next lanes
                    op, row = self.ops[x], step + width
                    later = row * self.integer(op.attr.strides[point.vector])
                    prefetch(firsts[x], later, op.dtype, op.opcode is STORE, level=2)
                self.values[at] = corner + step
                self._rows |= {x: offset(squares[x], step * width, self.ops[x].dtype) for x in own}
                yield point
            for x in (x for x in own if self.ops[x].opcode is STORE):
                self._store_square(x, squares[x], firsts[x], point, count)

    def _find_corner(self, at: int, point: Point) -> Value:
        op = self.ops[at]
        return self.address(op, point, [self.values[index] for index in op.indices])

    def compute(self, at: int, point: Point, operands: Sequence[Any]) -> Any:
        if at not in self.loops.transposed:
            return super().compute(at, point, operands)
        if (op := self.ops[at]).opcode is LOAD:
            return load(self._rows[at], 0, op.dtype, self.loops.lanes)
        return store(self._rows[at], 0, all_lanes(operands[-1], point).widen(self.loops.lanes))

    def _store_square(
        self, at: int, square: Value, first: Value, point: Point, count: Value
    ) -> None:
        op, (width, used, _) = self.ops[at], point.lanes
        rows = [offset(square, row * width, op.dtype) for row in range(width)]
        for row, column in zip(rows, load_columns(rows, op.dtype, Lanes(width)), strict=True):
            store(row, 0, column)
        stride = self.integer(op.attr.strides[point.vector])
        for lane in self.kernel.loop(0, width if used is None else lesser(used, width)):
            line = load(square, lane * width, op.dtype, width)
            with self.kernel.when(count >= width):  # some CPUs are slow at masked stores
                store(first, stride * lane, line)
            with self.kernel.when(count < width):
                store(first, stride * lane, line, first_lanes(width, count))
