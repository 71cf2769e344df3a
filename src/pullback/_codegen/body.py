"""Writing the ops of a nest at one point of its loops. Every kernel goes through this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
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
    Variable,
    any_lane,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.numbers import (
    Number,
    NumberVariable,
    decode,
    each_part,
    encode,
    from_parts,
    number,
    parts,
)
from pullback._codegen.spec import AccessSpec, Argument, KernelSpec
from pullback._codegen.status import BAD_INDEX, BAD_SIZE, FAILED_CHECK
from pullback._codegen.vectors import Lanes, load_strided, store_strided
from pullback._ir.loop_ops import ADDRESSED, STORE, Combiner, Op
from pullback._support.dtypes import DType, extremes, int64, part_count, stored_type, uint8, uint64

MAX_STRIDE = 16  # in words of a vector's type. Up to here, wide accesses and shuffles beat a gather


class Point(NamedTuple):
    """The counter of each loop that is open. The lanes run along the loop `vector`."""

    counters: Mapping[int, Value] = {}
    vector: int | None = None
    lanes: Lanes = Lanes(1)

    def at(self, axis: int, counter: Value) -> Point:
        return self._replace(counters={**self.counters, axis: counter})

    def along(self, axis: int, counter: Value, lanes: Lanes) -> Point:
        return Point({**self.counters, axis: counter}, axis, lanes)


class Ramp(NamedTuple):
    """An index that goes up by `step` from lane to lane."""

    first: Value
    step: int


def first_lane(x: Any) -> Any:
    return x.first if type(x) is Ramp else x


def all_lanes(x: Any, point: Point) -> Any:
    return x.first + x.first.kernel.ramp(point.lanes.width) * x.step if type(x) is Ramp else x


class Body:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.ops = spec, spec.ops
        self.kernel = self.make_kernel()
        self.extents = [self.integer(extent) for extent in spec.extents]
        # Where the vector loop is partitioned: the step of each op that is affine in a segment,
        # and for those with breaks, the value that the present segment extrapolates to lane 0.
        self.lane_steps: dict[int, int] = {}
        self.segment: dict[int, Value] = {}

    def make_kernel(self) -> Kernel:
        return Kernel(NAME, [POINTER, POINTER])

    def integer(self, source: int | Argument, dtype: DType = int64) -> Value:
        if isinstance(source, Argument):
            return load(self.kernel.parameters[source.array], source.number, dtype, fixed=True)
        return self.kernel.index(source)

    def open_loop(self, axis: int, start: Operand, stop: Value) -> Iterator[Value]:
        return self.kernel.loop(start, stop)

    def nested(self, axes: Sequence[int], point: Point) -> Iterator[Point]:
        """Open plain loops."""
        if not axes:
            yield point
            return
        for counter in self.open_loop(axes[0], 0, self.extents[axes[0]]):
            yield from self.nested(axes[1:], point.at(axes[0], counter))

    def closure(self, roots: Iterable[int]) -> list[int]:
        """The ops that `roots` are computed from, in order."""
        found = set(roots)
        for at in range(max(found, default=-1), -1, -1):
            found.update(self.ops[at].args if at in found else ())
        return sorted(found)

    def value(self, at: int, point: Point) -> Number:
        """One op, with all that it needs."""
        return all_lanes(self.run(self.closure([at]), point)[at], point)

    def run(
        self, numbers: Iterable[int], point: Point, given: Mapping[int, Number] = {}
    ) -> dict[int, Any]:
        """Compute these ops, except for those `given`. Stores go last, as they may be in place."""
        values, stores = dict(given), []
        for at in numbers:
            if (op := self.ops[at]).opcode is STORE:
                stores.append(at)
            elif at not in values:
                values[at] = self.compute(at, point, [values[arg] for arg in op.args])
        for at in stores:
            self.compute(at, point, [values[arg] for arg in self.ops[at].args])
        return values

    def compute(self, at: int, point: Point, operands: Sequence[Any]) -> Any:
        op = self.ops[at]
        write = getattr(self, f"_{op.opcode}")
        if point.vector is None or (step := self.lane_steps.get(at)) is None:
            whole = operands if op.opcode in ADDRESSED else (all_lanes(x, point) for x in operands)
            return write(op, point, *whole)
        if (first := self.segment.get(at)) is None:
            first = write(op, Point(point.counters), *map(first_lane, operands))
        elif step:
            first += point.counters[point.vector] * step
        return Ramp(first, step) if step else first

    def when_needed(self, points: Iterable[Point]) -> AbstractContextManager[Any]:
        """A block for the reduced loops, which is skipped if none of the points needs them."""
        if not (guard := self.spec.guard):
            return nullcontext()

        def is_needed(point: Point) -> Value:
            condition, mask = self.run(guard, point)[guard[-1]], point.lanes.mask()
            return any_lane(condition if mask is None else condition & mask)

        block: AbstractContextManager[Any] = self.kernel.when(reduce(or_, map(is_needed, points)))
        return block

    def _const(self, op: Op, point: Point) -> Number:
        if isinstance(op.attr, bytes):
            return number(self.kernel, np.frombuffer(op.attr, op.dtype)[0].item(), op.dtype)
        word = offset(self.kernel.parameters[op.attr.array], op.attr.number, int64)
        return self.read_scalar(word, op.dtype, fixed=True)

    def _apply(self, op: Op, point: Point, *operands: Number) -> Number:
        source = self.ops[op.args[-1]].dtype
        return elementwise.apply(op.attr.name, source, op.dtype, op.attr.params, operands)

    def _terms(self, pattern: AccessSpec, point: Point, computed: Iterable[Any]) -> list[Value]:
        """The offsets that add up to an element's number, those that change least first."""
        terms = [
            counter * self.integer(pattern.strides[axis])
            for axis, counter in point.counters.items()
        ]
        terms += [
            first_lane(index) * self.integer(scale)
            for index, scale in zip(computed, pattern.scales, strict=True)
        ]
        return sorted(
            terms, key=lambda term: (term.lanes, term.known is not None, term.block.depth)
        )

    def _lane_step(self, pattern: AccessSpec, point: Point, computed: Iterable[Any]) -> Value:
        """How many elements lie between the lanes, apart from indices that are vectors."""
        if point.vector is None or point.lanes.width == 1:
            return self.kernel.index(0)
        pairs = zip(computed, pattern.scales, strict=True)
        ramps = (self.integer(scale) * x.step for x, scale in pairs if type(x) is Ramp)
        return sum(ramps, self.integer(pattern.strides[point.vector]))

    def _index(self, op: Op, point: Point, *computed: Any) -> Value:
        value = sum(self._terms(op.attr, point, computed), self.integer(op.attr.start))
        if (step := self._lane_step(op.attr, point, computed)).known != 0:
            value = value + self.kernel.ramp(point.lanes.width) * step
        return value

    def address(self, op: Op, point: Point, computed: Iterable[Any] = ()) -> Value:
        """Of the first lane, or of every lane if the computed indices differ between them."""
        pointer = self.integer(op.attr.start, POINTER)
        for term in self._terms(op.attr, point, computed):
            pointer = offset(pointer, term, op.dtype)
        return pointer

    def _look_up(self, at: int, point: Point) -> list[Value]:
        """For an access whose computed indices come from tables, each of which starts with 0."""
        tables = (self.ops[index] for index in self.ops[at].indices)
        return [
            self._load(table, point)
            if any(table.attr.strides[axis] for axis in point.counters)
            else self.kernel.index(0)
            for table in tables
        ]

    def locate(self, at: int, point: Point) -> Value:
        """The address of such an access, with the loops that `point` leaves out at their start."""
        return self.address(self.ops[at], point, self._look_up(at, point))

    def distance(self, at: int, point: Point) -> Value:
        """How many elements the loops of `point` move it on."""
        terms = self._terms(self.ops[at].attr, point, self._look_up(at, point))
        return sum(terms, self.kernel.index(0))

    def load_as(self, at: int, pointer: Value, index: Operand, real: DType, lanes: Lanes) -> Value:
        """Contiguous real numbers of that load's type, as the type `real`."""
        dtype = self.ops[at].dtype
        stored = load(pointer, index, stored_type(dtype), lanes.width, lanes.mask())
        return decode(stored, dtype).to(real)

    def _place(self, op: Op, point: Point, computed: Sequence[Any]) -> tuple[Value, int | None]:
        """An address and the known steps between lanes, or else one address for each lane."""
        pointer, step = self.address(op, point, computed), self._lane_step(op.attr, point, computed)
        (width, _, active), known, stores = point.lanes, step.known, op.opcode is STORE
        if pointer.lanes == 1 and known is not None:
            words = known * part_count(op.dtype)
            # Stores a whole vector apart take one lane each, and LLVM has mixed those lanes up.
            fits = abs(words) <= min(MAX_STRIDE, width - (stores and width > 2))
            if fits and (active is None or words in (0, 1)) and (words or not stores or width == 1):
                return pointer, known
        return offset(pointer, self.kernel.ramp(width) * step, op.dtype), None

    @staticmethod
    def read_scalar(pointer: Value, dtype: DType, fixed: bool, mask: Value | None = None) -> Number:
        stored = (
            load(pointer, part, stored_type(dtype), 1, mask, fixed)
            for part in range(part_count(dtype))
        )
        return from_parts([decode(part, dtype) for part in stored])

    def _load(self, op: Op, point: Point, *args: Any) -> Number:
        if op.attr.predicated:
            return self._load_if(op, point, args[:-1], args[-1])
        return self._read(op, point, *self._place(op, point, args))

    def _read(self, op: Op, point: Point, pointer: Value, step: int | None) -> Number:
        if not step:
            mask = point.lanes.mask() if step is None else None
            return self.read_scalar(pointer, op.dtype, op.attr.fixed, mask)
        count, dtype = part_count(op.dtype), stored_type(op.dtype)
        stored = load_strided(pointer, step * count, count, dtype, point.lanes, op.attr.fixed)
        return from_parts([decode(part, op.dtype) for part in stored])

    def _load_if(self, op: Op, point: Point, computed: Sequence[Any], predicate: Value) -> Number:
        """Where the predicate is false in all lanes, it reads zeros instead, and needs no mask."""
        if predicate.known is False:
            return number(self.kernel, 0, op.dtype)
        pointer, step = self._place(op, point, computed)
        if predicate.known is None and (predicate.lanes > 1 or step is None):
            point = point._replace(lanes=point.lanes.restrict(predicate))
            if (place := self._place(op, point, computed))[1] != 0:
                return self._read(op, point, *place)
            predicate = point.lanes.any()
        reach = MAX_STRIDE * point.lanes.width * op.dtype.itemsize  # either way, with any stride
        zeros = offset(self.kernel.table([0] * 2 * reach, uint8), reach, uint8)
        return self._read(op, point, select(predicate, pointer, zeros), step)

    def _store(self, op: Op, point: Point, *args: Any) -> None:
        (pointer, step), value = self._place(op, point, args[:-1]), all_lanes(args[-1], point)
        if combiner := op.attr.combiner:
            value = self.combine(combiner, op.dtype, self._read(op, point, pointer, step), value)
        stored = [encode(part, op.dtype) for part in parts(value)]
        if step:
            store_strided(pointer, step * len(stored), stored, point.lanes)
        else:
            for at, part in enumerate(stored):
                store(pointer, at, part, point.lanes.mask() if step is None else None)

    @staticmethod
    def combine(combiner: Combiner, dtype: DType, old: Number, new: Number) -> Number:
        return elementwise.apply(combiner.function, dtype, dtype, (), (old, new))

    def fail(self) -> None:
        """What a kernel does once it has noted a bad index. Most go on."""

    def check_quickly(self, op: Op, point: Point, index: Value, rarely: bool = True) -> Value:
        """One comparison passes the usual index, which is neither negative nor too large."""
        checked, size = Variable(index), self.integer(op.attr[0])
        # A branch that was made a select has the index 0 where it is not taken.
        is_masked = index.op == "select" and index.args[2].known == 0 and size.known
        tested = index.args[1] if is_masked else index
        with self.kernel.when(any_lane(tested.bits(uint64) >= size.bits(uint64)), rarely):
            checked.set(Body._check(self, op, point, index))
        return checked.get()

    def _check(self, op: Op, point: Point, index: Value) -> Value:
        """A bad index is noted for the caller to raise, and is 0 from here on."""
        size, lowest, identity = map(self.integer, op.attr[:3])
        status, mask = self.integer(op.attr[3], POINTER), point.lanes.mask()
        bad = (index < lowest) | (index >= size)
        seen = bad & mask if mask is not None and index.lanes > 1 else bad
        with self.kernel.when(any_lane(seen)):
            for lane in self.kernel.loop(0, index.lanes):
                with self.kernel.when(seen.lane(lane)):
                    store(status, FAILED_CHECK, identity)
                    store(status, BAD_INDEX, index.lane(lane))
                    if op.attr[4]:  # the host does not know a local size
                        store(status, BAD_SIZE, size)
            self.fail()
        return select(bad, 0, select(index < 0, index + size, index))


class Accumulator(NumberVariable):
    """The running value of a reduction or a scan."""

    def __init__(self, kernel: Kernel, op: Op, lanes: int) -> None:
        (self.name, self.fused), self.dtype = op.attr, op.dtype
        if self.name in ("add", "multiply"):
            identity = int(self.name == "multiply")
        else:
            identity = extremes(op.dtype)[self.name == "minimum"]
        super().__init__(number(kernel, identity, op.dtype), lanes)
        self.carry: Number = None  # of a scan in chunks: the total of the earlier ones

    def combine(self, a: Number, b: Number) -> Number:
        return elementwise.apply(self.name, self.dtype, self.dtype, (), (b, a))

    def take(self, terms: Sequence[Number], mask: Value | None = None) -> Number:
        """Fold in a term, or the product of two factors. It gives the value of a scan."""
        old = self.get()
        if len(terms) == 1:
            new = self.combine(old, terms[0])
        else:
            new = elementwise.multiply_add(terms[0], terms[1], old, self.fused)
        self.set(new if mask is None else each_part(partial(select, mask), new, old))
        return new if self.carry is None else self.combine(self.carry, new)
