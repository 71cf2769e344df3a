"""Writing the body of a nest at one point of its loops. Every schedule goes through this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen import elementwise
from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Operand,
    Value,
    any_lane,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.numbers import Number, decode, encode, from_parts, number, parts
from pullback._codegen.spec import Argument, Outline, Pattern
from pullback._codegen.vectors import Lanes, load_strided, store_strided
from pullback._loops.ir import Op
from pullback._support.dtypes import DType, int64, part_count, stored_type


class Point(NamedTuple):
    """The counter of each loop that is open. The lanes run along the loop `vector`."""

    counters: Mapping[int, Value] = {}
    vector: int | None = None
    lanes: Lanes = Lanes(1)

    def at(self, axis: int, counter: Value) -> Point:
        return self._replace(counters={**self.counters, axis: counter})

    def along(self, axis: int, counter: Value, lanes: Lanes) -> Point:
        return Point({**self.counters, axis: counter}, axis, lanes)


class Body:
    def __init__(self, outline: Outline) -> None:
        self.outline, self.ops = outline, outline.ops
        self.kernel = Kernel(NAME, [POINTER, POINTER])
        self.extents = [self.integer(extent) for extent in outline.extents]

    def integer(self, source: int | Argument, dtype: DType = int64) -> Value:
        if isinstance(source, Argument):
            return load(self.kernel.parameters[source.array], source.number, dtype, fixed=True)
        return self.kernel.index(source)

    def nested(self, axes: Sequence[int], point: Point) -> Iterator[Point]:
        """Open plain loops."""
        if not axes:
            yield point
            return
        for counter in self.kernel.loop(0, self.extents[axes[0]]):
            yield from self.nested(axes[1:], point.at(axes[0], counter))

    def run(
        self, numbers: Iterable[int], point: Point, given: Mapping[int, Number] = {}
    ) -> dict[int, Number]:
        """Compute these ops, except for those `given`. Stores go last, as they may be in place."""
        values, stores = dict(given), []
        for at in numbers:
            if (op := self.ops[at]).kind == "store":
                stores.append(op)
            elif at not in values:
                values[at] = getattr(self, f"_{op.kind}")(
                    op, point, *(values[arg] for arg in op.args)
                )
        for op in stores:
            self._store(op, point, *(values[arg] for arg in op.args))
        return values

    def guarded(self, points: Iterable[Point]) -> AbstractContextManager[Any]:
        """A block for the reduced loops, which is skipped if none of the points needs them."""
        if not (guard := self.outline.guard):
            return nullcontext()

        def is_needed(point: Point) -> Value:
            condition, mask = self.run(guard, point)[guard[-1]], point.lanes.mask()
            assert isinstance(condition, Value)
            return any_lane(condition if mask is None else condition & mask)

        block: AbstractContextManager[Any] = self.kernel.when(reduce(or_, map(is_needed, points)))
        return block

    def _constant(self, op: Op, point: Point) -> Number:
        if isinstance(op.detail, bytes):
            return number(self.kernel, np.frombuffer(op.detail, op.dtype)[0].item(), op.dtype)
        word = offset(self.kernel.parameters[op.detail.array], op.detail.number, int64)
        return self._scalar(word, op.dtype, fixed=True)

    def _apply(self, op: Op, point: Point, *operands: Number) -> Number:
        name, params = op.detail
        return elementwise.apply(name, self.ops[op.args[-1]].dtype, op.dtype, params, operands)

    def _terms(self, pattern: Pattern, point: Point, computed: Iterable[Value]) -> list[Value]:
        """The offsets that add up to an element's number, those that change least first."""
        terms = [
            counter * self.integer(pattern.strides[axis])
            for axis, counter in point.counters.items()
        ]
        terms += [
            index * self.integer(scale)
            for index, scale in zip(computed, pattern.scales, strict=True)
        ]
        return sorted(
            terms, key=lambda term: (term.lanes, term.known is not None, term.block.depth)
        )

    def _steps(self, pattern: Pattern, point: Point) -> Any:
        return (
            0 if point.vector is None or point.lanes.width == 1 else pattern.strides[point.vector]
        )

    def _index(self, op: Op, point: Point, *computed: Value) -> Value:
        value = sum(self._terms(op.detail, point, computed), self.integer(op.detail.start))
        if steps := self._steps(op.detail, point):
            value = value + self.kernel.ramp(point.lanes.width) * self.integer(steps)
        return value

    def address(self, op: Op, point: Point, computed: Iterable[Value] = ()) -> Value:
        """Of the first lane, or of every lane if the computed indices differ between them."""
        pointer = self.integer(op.detail.start, POINTER)
        for term in self._terms(op.detail, point, computed):
            pointer = offset(pointer, term, op.dtype)
        return pointer

    def indices(self, at: int) -> tuple[int, ...]:
        """The ops that give the computed indices of an access."""
        return self.ops[at].args[: len(self.ops[at].detail.scales)]

    def _looked_up(self, at: int, point: Point) -> list[Value]:
        """For an access whose computed indices come from tables, each of which starts with 0."""
        tables = (self.ops[index] for index in self.indices(at))
        return [
            self._load(table, point)
            if any(table.detail.strides[axis] for axis in point.counters)
            else self.kernel.index(0)
            for table in tables
        ]

    def locate(self, at: int, point: Point) -> Value:
        """The address of such an access, with the loops that `point` leaves out at their start."""
        return self.address(self.ops[at], point, self._looked_up(at, point))

    def distance(self, at: int, point: Point) -> Value:
        """How many elements the loops of `point` move it on."""
        terms = self._terms(self.ops[at].detail, point, self._looked_up(at, point))
        return sum(terms, self.kernel.index(0))

    def widened(self, at: int, pointer: Value, index: Operand, real: DType, lanes: Lanes) -> Value:
        """Contiguous real numbers of that load's type, as the type `real`."""
        dtype = self.ops[at].dtype
        stored = load(pointer, index, stored_type(dtype), lanes.width, lanes.mask())
        return decode(stored, dtype).to(real)

    def _located(self, op: Op, point: Point, computed: Iterable[Value]) -> tuple[Value, int | None]:
        """An address and the known steps between lanes, or else one address for each lane."""
        pointer, steps = self.address(op, point, computed), self._steps(op.detail, point)
        width = point.lanes.width
        # Stores a whole vector apart take one lane each, and LLVM has mixed those lanes up.
        most = min(8, width - (op.kind == "store" and width > 2))
        if pointer.lanes == 1 and type(steps) is int and abs(steps) * part_count(op.dtype) <= most:
            return pointer, steps
        return offset(
            pointer, self.kernel.ramp(point.lanes.width) * self.integer(steps), op.dtype
        ), None

    @staticmethod
    def _scalar(pointer: Value, dtype: DType, fixed: bool, mask: Value | None = None) -> Number:
        stored = (
            load(pointer, part, stored_type(dtype), 1, mask, fixed)
            for part in range(part_count(dtype))
        )
        return from_parts([decode(part, dtype) for part in stored])

    def _load(self, op: Op, point: Point, *computed: Value) -> Number:
        (pointer, steps), count = self._located(op, point, computed), part_count(op.dtype)
        if not steps:
            return self._scalar(
                pointer, op.dtype, op.detail.fixed, point.lanes.mask() if steps is None else None
            )
        stored = load_strided(
            pointer, steps * count, count, stored_type(op.dtype), point.lanes, op.detail.fixed
        )
        return from_parts([decode(part, op.dtype) for part in stored])

    def _store(self, op: Op, point: Point, *args: Number) -> None:
        pointer, steps = self._located(op, point, args[:-1])
        stored = [encode(part, op.dtype) for part in parts(args[-1])]
        if steps:
            store_strided(pointer, steps * len(stored), stored, point.lanes)
        else:
            for at, part in enumerate(stored):
                store(pointer, at, part, point.lanes.mask() if steps is None else None)

    def _check(self, op: Op, point: Point, index: Value) -> Value:
        """A bad index is noted for the caller to raise, and is 0 from here on."""
        size, lowest, identity = map(self.integer, op.detail[:3])
        status, mask = self.integer(op.detail[3], POINTER), point.lanes.mask()
        bad = (index < lowest) | (index >= size)
        seen = bad & mask if mask is not None and index.lanes > 1 else bad
        with self.kernel.when(any_lane(seen)):
            for lane in self.kernel.loop(0, index.lanes):
                with self.kernel.when(seen.lane(lane)):
                    store(status, 0, identity)
                    store(status, 1, index.lane(lane))
        return select(bad, 0, select(index < 0, index + size, index))
