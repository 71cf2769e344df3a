"""Writing a routine: its nests one after another, and its loops and branches around them.

A long loop is *suspended* when its fuel runs out: it saves its registers and returns, so that the
host can answer Ctrl-C. The next call skips to that loop, and takes each register up on the way.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pullback._codegen.body import Accumulator, Body, Point
from pullback._codegen.cpu.loops import LoopWriter
from pullback._codegen.cpu.routine_spec import (
    Formula,
    Inlined,
    Place,
    Region,
    Register,
    RoutineSpec,
)
from pullback._codegen.formulas import apply_operation
from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Value,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.numbers import Number, NumberVariable, encode, number, parts
from pullback._codegen.spec import Argument, KernelSpec
from pullback._codegen.status import FUEL_LEFT, RESUMING, SUSPENDED
from pullback._ir.local_sizes import ADD
from pullback._ir.loop_ops import REDUCE, STORE, Op
from pullback._loops.routines import WORD
from pullback._support.dtypes import DType, int64, uint8

FUEL, SKIP = -1, -2  # two more registers: the fuel, and the number of the loop to go on with
DONE = -1  # in place of that number, for a block that ran to its end


class _Inline(Body):
    """A nest whose sizes are the routine's formulas, and whose small buffers are its registers."""

    def __init__(self, spec: KernelSpec, routine: "RoutineWriter") -> None:
        self.routine = routine
        super().__init__(spec)

    def make_kernel(self) -> Kernel:
        return self.routine.kernel

    def integer(self, source: Any, dtype: DType = int64) -> Value:
        return self.routine.evaluate(source, dtype)

    def _find_register(self, op: Op, point: Point) -> int:
        moves = (
            op.attr.strides[axis] and x.known * op.attr.strides[axis]
            for axis, x in point.counters.items()
        )
        return int(op.attr.start.number + sum(moves))

    def _load(self, op: Op, point: Point, *args: Any) -> Number:
        if type(op.attr.start) is not Register:
            return super()._load(op, point, *args)
        # A predicated load may lie outside its buffer, and then any value will do.
        at, scalars = self._find_register(op, point), self.routine.spec.scalars
        if 0 <= at < len(scalars) and scalars[at].dtype is op.dtype:
            return self.routine.get(at)
        return number(self.kernel, 0, op.dtype)

    def _store(self, op: Op, point: Point, *args: Any) -> None:
        if type(op.attr.start) is not Register:
            return super()._store(op, point, *args)
        at, value = self._find_register(op, point), args[-1]
        if combiner := op.attr.combiner:
            value = self.combine(combiner, op.dtype, self.routine.get(at), value)
        self.routine.held[at] = value
        return None

    def _check(self, op: Op, point: Point, index: Value) -> Value:
        return self.check_quickly(op, point, index)

    def fail(self) -> None:
        self.kernel.give()


class _Looped(_Inline, LoopWriter):
    pass


class _Unrolled(_Inline):
    def write(self) -> None:
        inner, outer = self.spec.phases
        folds = [at for at, op in enumerate(self.ops) if op.opcode is REDUCE]
        for point in self._list_points(False, Point()):
            totals = {at: Accumulator(self.kernel, self.ops[at], 1) for at in folds}
            for step in self._list_points(True, point):
                values = self.run(inner, step)
                for at, total in totals.items():
                    total.take([values[arg] for arg in self.ops[at].args])
            self.run(outer, point, {at: total.get() for at, total in totals.items()})

    def _list_points(self, reduced: bool, point: Point) -> Iterator[Point]:
        axes = [axis for axis, kind in enumerate(self.spec.reduced) if kind == reduced]
        for steps in itertools.product(*(range(self.spec.extents[axis]) for axis in axes)):
            yield Point(
                {**point.counters, **dict(zip(axes, map(self.kernel.index, steps), strict=True))}
            )


def _list_set(items: Iterable[Any]) -> Iterator[int]:
    """The registers that these items give values to."""
    for item in items:
        if type(item) is Region:
            yield from item.results
            continue
        spec = item.spec
        for op in (x for x in spec.ops if x.opcode is STORE and type(x.attr.start) is Register):
            pairs = zip(op.attr.strides, spec.extents, strict=True)
            steps = (range(0, stride * n, stride) for stride, n in pairs if stride)
            yield from (op.attr.start.number + sum(x) for x in itertools.product(*steps))


class RoutineWriter:
    """`held` has the value of each register at this point of the code."""

    def __init__(self, spec: RoutineSpec) -> None:
        self.spec, self.kernel = spec, Kernel(NAME, [POINTER, POINTER])
        self.held: dict[int, Number] = {}
        self._suspends = any(type(item) is Region and item.stops for item in spec.body)

    def evaluate(self, source: Any, dtype: DType = int64) -> Value:
        if type(source) is Argument:
            return load(self.kernel.parameters[source.array], source.number, dtype, fixed=True)
        if type(source) is Register:
            return self.get(source.number)  # type: ignore[no-any-return]
        if type(source) is Formula:
            return apply_operation(source.operation, *map(self.evaluate, source[1:]))
        if type(source) is not Place:
            return self.kernel.index(source)
        pointer = offset(self.evaluate(source.base, POINTER), self.evaluate(source.bytes), uint8)
        # What changes least is added first, and so moves out of loops. A constant is free.
        terms = map(self.evaluate, _list_terms(source.elements))
        for term in sorted(terms, key=lambda term: (term.known is not None, term.block.depth)):
            pointer = offset(pointer, term, source.dtype or uint8)
        return pointer

    def get(self, at: int) -> Number:
        return self.held[at] if at in self.held else number(self.kernel, 0, self._type(at))

    def _type(self, at: int) -> DType:
        return int64 if at < 0 else self.spec.scalars[at].dtype

    def _put(self, pointer: Value, at: int) -> None:
        for index, part in enumerate(parts(self.get(at))):
            store(pointer, index, encode(part, self._type(at)))

    def _slot(self, at: int) -> Value:
        return offset(self.evaluate(self.spec.memory), WORD * (1 + at), uint8)

    def _restore(self, registers: Iterable[int]) -> None:
        for at in registers:
            self.held[at] = Body.read_scalar(self._slot(at), self._type(at), False)

    def write(self) -> Kernel:
        kernel, status = self.kernel, self.evaluate(self.spec.status, POINTER)
        shared = {at: x for at, x in enumerate(self.spec.scalars) if x.home}
        for at, scalar in shared.items():
            self.held[at] = Body.read_scalar(self.evaluate(scalar.home), scalar.dtype, False)
        if self._suspends:
            stop = load(self._slot(-1), 0, int64)
            self.held[SKIP] = select(load(status, RESUMING, int64).ne(0), stop, 0)
            self.held[FUEL] = self._fuel = load(status, FUEL_LEFT, int64)
            with kernel.when(self.held[SKIP].eq(DONE)):
                kernel.give()
            self._unless_skipped(list(shared), lambda: None)
        self._write_block(self.spec.body)
        for at, scalar in shared.items():
            if scalar.is_written:
                self._put(self.evaluate(scalar.home), at)
        if self._suspends:
            self._leave(DONE)
        return kernel

    def _leave(self, stop: int) -> None:
        status = self.evaluate(self.spec.status, POINTER)
        store(self._slot(-1), 0, self.kernel.index(stop))
        used = self._fuel - self.held[FUEL]
        store(status, FUEL_LEFT, load(status, FUEL_LEFT, int64) - used)

    def _write_block(self, items: Sequence[Any]) -> None:
        start = 0
        for at, item in enumerate(items):
            if type(item) is Region and item.stops:
                if earlier := items[start:at]:
                    self._unless_skipped(_list_set(earlier), lambda x=earlier: self._write_items(x))  # type: ignore[misc]
                self._write_items([item])
                start = at + 1
        self._write_items(items[start:])

    def _write_items(self, items: Sequence[Any]) -> None:
        for item in items:
            if type(item) is Inlined:
                (_Looped if item.spec.schedule else _Unrolled)(item.spec, self).write()
            else:
                (self._write_loop if len(item.blocks) == 1 else self._write_branch)(item)

    def _unless_skipped(self, registers: Iterable[int], write: Callable[[], None]) -> None:
        changed = list(dict.fromkeys(registers))
        self._choose(self.held[SKIP].eq(0), changed, write, lambda: self._restore(changed))

    @contextmanager
    def _as_variables(self, registers: Sequence[int]) -> Iterator[tuple[Callable[[], None], ...]]:
        """For code under a loop or branch: functions that take up these registers and save them."""
        variables = {at: NumberVariable(self.get(at)) for at in registers}
        before = self.held

        def take() -> None:
            self.held = before | {at: variable.get() for at, variable in variables.items()}

        def save() -> None:
            for at, variable in variables.items():
                variable.set(self.get(at))

        yield take, save
        take()

    def _choose(self, test: Value, registers: Sequence[int], *arms: Callable[[], None]) -> None:
        before = self.held
        with self._as_variables(registers) as (_, save):
            for arm, _ in zip(arms, self.kernel.either(test), strict=True):
                self.held = dict(before)
                arm()
                save()

    def _list_results(self, region: Region) -> list[int]:
        return [*region.results, *[FUEL, SKIP] * bool(region.stops)]

    def _is_on_way(self, stops: range) -> Value:
        skip: Value = self.held[SKIP]
        return (skip >= stops.start) & (skip < stops.stop)

    def _write_branch(self, region: Region) -> None:
        def arm(block: Sequence[Any]) -> Callable[[], None]:
            return lambda: self._write_block(block)

        def run() -> None:
            test = self.get(region.test.number)
            if region.stops:
                own = [x.stops for x in region.blocks[0] if type(x) is Region]
                first = range(region.stops.start, max((x.stop for x in own), default=0))
                test = select(self.held[SKIP].eq(0), test, self._is_on_way(first))
            self._choose(test, self._list_results(region), *map(arm, region.blocks))

        if not region.stops:
            return run()
        enters = self.held[SKIP].eq(0) | self._is_on_way(region.stops)
        return self._choose(
            enters, self._list_results(region), run, lambda: self._restore(region.results)
        )

    def _write_loop(self, region: Region) -> None:
        at, registers, stop = region.test.number, self._list_results(region), None
        if region.count is not None:
            start, stop = self._find_range(region)
            self.held[at] = start
        enters = self.get(at) if stop is None else start < stop
        own = list(dict.fromkeys([*region.results, at]))
        if region.stops:
            self._unless_skipped(own, lambda: None)
            enters = select(self.held[SKIP].eq(0), enters, self._is_on_way(region.stops))
            self.held[SKIP] = select(self.held[SKIP].eq(region.stops.start), 0, self.held[SKIP])
        with (
            self._as_variables([*dict.fromkeys([*registers, at])]) as (take, save),
            self.kernel.when(enters),
            self.kernel.forever(),
        ):
            take()
            self._write_block(region.blocks[0])
            if stop is not None:
                self.held[at] += 1
            if region.stops:
                self.held[FUEL] -= self.evaluate(region.fuel)
                self.held[SKIP] = self.kernel.index(0)
            save()
            self.kernel.leave_if(~self.get(at) if stop is None else self.held[at] >= stop)
            if region.stops:
                self._suspend_if_due(region.stops.start)

    def _find_range(self, region: Region) -> tuple[Value, Value]:
        count = self.evaluate(region.count)
        if self.spec.share is None or region is not self.spec.body[0]:
            return self.kernel.index(0), count
        block, blocks = map(self.evaluate, self.spec.share)
        return count * block // blocks, count * (block + 1) // blocks

    def _suspend_if_due(self, stop: int) -> None:
        with self.kernel.when(self.held[FUEL] < 0, rarely=True):
            for at in (at for at in self.held if at >= 0):
                self._put(self._slot(at), at)
            self._leave(stop)
            store(self.evaluate(self.spec.status, POINTER), SUSPENDED, self.kernel.index(1))
            self.kernel.give()


def _list_terms(source: Any) -> list[Any]:
    if type(source) is Formula and source.operation == ADD:
        return [*_list_terms(source.left), *_list_terms(source.right)]
    return [source]
