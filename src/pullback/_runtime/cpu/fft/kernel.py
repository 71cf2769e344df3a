"""The kernel, which interprets a table of steps. Its code depends only on the type.

The table starts with a `Turn` for each launch. A task of a turn loads a vector's worth of lines
into scratch memory, transforms them there, and stores them. Places count real numbers.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from pullback._codegen.cpu.lanes import load_rows, store_rows
from pullback._codegen.language import (
    POINTER,
    Value,
    Variable,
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
from pullback._codegen.vectors import Lanes, load_strided, store_strided
from pullback._loops import tuning
from pullback._runtime.cpu.fft.butterflies import Signal, SplitComplex, run_odd_pass, run_pass
from pullback._runtime.cpu.fft.factoring import RADICES
from pullback._support.dtypes import DType, float64, int64

INPUT, OUTPUT, SHARED = range(3)  # the homes of what lies in memory
CHUNK = 2048  # the points of a long line that one task weighs

Code = IntEnum(
    "Code", "LOAD_ROWS STORE_ROWS LOAD_COLUMNS STORE_COLUMNS PASS TWIDDLE WEIGH WEIGH_LONG"
)


class Turn(NamedTuple):
    start: Any  # of its steps, in the table
    stop: Any
    lines: Any  # that lie side by side
    groups: Any  # of those lines, each of which is a task
    tasks: Any  # in all, since there may be several sets of lines
    share: Any  # the tasks of one block


class FftOperand(NamedTuple):
    """In scratch memory, only `start` counts."""

    start: Any = 0
    home: Any = 0
    pitch: Any = 0  # from one set of lines to the next
    stride: Any = 2  # between rows, between the points of a column, or between weighed numbers
    real: Any = 0  # the bits of the factors of the real and of the imaginary parts
    imaginary: Any = 0


class FftStep(NamedTuple):
    code: Any
    source: FftOperand
    target: FftOperand
    numbers: Any  # how many; for a pass, its radix, `rest` and `done`; to weigh, see `_weigh`
    tables: Any = 0, 0


NUMBERS = 4
STEP_WORDS = 1 + 2 * len(FftOperand._fields) + NUMBERS + 2


class FftWriter:
    def __init__(self, dtype: DType, lanes: int, homes: list[Value], scratch: Value) -> None:
        self.kernel, self.dtype, self.lanes = scratch.kernel, dtype, lanes
        self.homes, self.scratch = homes, scratch

    def write(self, words: Value, phase: Value, block: Value) -> None:
        kernel, size = self.kernel, len(Turn._fields)
        turn = Turn(*(load(words, phase * size + at, int64) for at in range(size)))
        for task in kernel.loop(block * turn.share, lesser((block + 1) * turn.share, turn.tasks)):
            self.set_, self.group = task // turn.groups, task % turn.groups
            self.used = lesser(turn.lines - self.group * self.lanes, self.lanes)
            for at in kernel.loop(turn.start, turn.stop, STEP_WORDS):
                for code in Code:
                    with kernel.when(load(words, at, int64).eq(code)):
                        getattr(self, f"_{code.name.lower()}")(_read_step(words, at))

    def _in_scratch(self, x: FftOperand) -> Signal:
        return Signal(
            offset(self.scratch, x.start * self.lanes, self.dtype), self.dtype, self.lanes
        )

    def _in_memory(self, x: FftOperand, further: Value | int = 0) -> Value:
        first, second, third = self.homes
        home = select(x.home.eq(INPUT), first, select(x.home.eq(OUTPUT), second, third))
        return offset(home, x.start + self.set_ * x.pitch + further, self.dtype)

    def _scale(self, x: SplitComplex, by: FftOperand) -> SplitComplex:
        return SplitComplex(
            *(a * b.bits(float64).to(self.dtype) for a, b in zip(x, by[4:], strict=True))
        )

    def _load_rows(self, step: FftStep) -> None:
        x, y = step.source, self._in_scratch(step.target)
        first = self._in_memory(x, self.group * self.lanes * x.stride)
        for at, columns in load_rows(
            first, x.stride, step.numbers[0], self.used, self.dtype, self.lanes
        ):
            for point in range(self.lanes // 2):
                y.move(at >> 1).set(point, self._scale(SplitComplex(*columns[2 * point :][:2]), x))

    def _store_rows(self, step: FftStep) -> None:
        x, y = self._in_scratch(step.source), step.target

        def list_columns(at: Value) -> list[Value]:
            points = (self._scale(x.move(at >> 1).get(k), y) for k in range(self.lanes // 2))
            return [part for point in points for part in point]

        first = self._in_memory(y, self.group * self.lanes * y.stride)
        store_rows(first, y.stride, step.numbers[0], self.used, self.lanes, list_columns)

    def _walk_columns(self, x: FftOperand, count: Value, writes: bool) -> Iterator[Any]:
        """Each point, its address, and the lanes in use. Some CPUs are slow at masked stores."""
        first = self._in_memory(x, 2 * self.group * self.lanes)
        kinds = Lanes(self.lanes), Lanes(self.lanes, self.used)
        for _, lanes in zip(self.kernel.either(self.used.eq(self.lanes)), kinds, strict=True):
            for at in self.kernel.loop(0, count):
                row = offset(first, at * x.stride, self.dtype)
                for part in (0, self.lanes):
                    prefetch(row, 2 * tuning.ROWS_AHEAD * x.stride + part, self.dtype, writes)
                yield at, row, lanes

    def _load_columns(self, step: FftStep) -> None:
        for at, row, lanes in self._walk_columns(step.source, step.numbers[0], False):
            x = SplitComplex(*load_strided(row, 2, 2, self.dtype, lanes, False))
            self._in_scratch(step.target).set(at, self._scale(x, step.source))

    def _store_columns(self, step: FftStep) -> None:
        for at, row, lanes in self._walk_columns(step.target, step.numbers[0], True):
            store_strided(
                row, 2, self._scale(self._in_scratch(step.source).get(at), step.target), lanes
            )

    def _pass(self, step: FftStep) -> None:
        (radix, rest, done, _), (x, y) = step.numbers, map(self._in_scratch, step[1:3])
        for own in RADICES:
            with self.kernel.when(radix.eq(own)):
                run_pass(x, y, own, rest, done, step.tables[0])
        with self.kernel.when((radix > 5) & (radix & 1).ne(0)):
            run_odd_pass(x, y, radix, rest, done, *step.tables)

    def _twiddle(self, step: FftStep) -> None:
        """Between the halves of a long transform: a factor for the task, and one for each lane."""
        x, count, (coarse, fine) = self._in_scratch(step.source), step.numbers[0], step.tables
        for at in self.kernel.loop(0, count):
            factor = (
                x._replace(start=fine).get(at).times(*x.look_up(coarse, self.group * count + at))
            )
            x.set(at, x.get(at).times(*factor))

    def _sum_terms(self, step: FftStep, at: Value, width: int, fetch: Any) -> SplitComplex:
        """`fetch(place, direction)` gives numbers of `x`, and there are `width` of each weight."""
        (count, terms, mirror, _), stride = step.numbers, step.source.stride
        totals = [Variable(self.kernel.constant(0, self.dtype, self.lanes)) for _ in range(2)]
        for term, place in enumerate((at * stride, mirror - at * stride)):
            with self.kernel.when(terms > term):
                x = fetch(place, 1 - 2 * term)
                for entry in range(4):
                    weight = load(
                        step.tables[0], (4 * term + entry) * count + at, self.dtype, width
                    )
                    total = totals[entry // 2]
                    total.set(math_op("fmuladd", weight, x[entry % 2], total.get()))
        return SplitComplex(*(total.get() for total in totals))

    def _weigh(self, step: FftStep) -> None:
        """A `Sweep`. The numbers are its count, terms, mirror less source, and gap."""
        x, y = (self._in_scratch(operand).start for operand in step[1:3])
        (count, _, _, gap), width = step.numbers, self.lanes

        def fetch(place: Value, _: int) -> SplitComplex:
            return SplitComplex(
                *(load(x, i * width, self.dtype, width) for i in (place, place + gap))
            )

        for at in self.kernel.loop(0, count):
            total, place = self._sum_terms(step, at, 1, fetch), at * step.target.stride
            store(y, (place + step.target.stride - 1) * width, total.im)
            store(y, place * width, total.re)

    def _weigh_long(self, step: FftStep) -> None:
        """The same in memory, with the lanes along the line where it is complex on both sides."""
        (x, y), (count, _, _, gap) = map(self._in_memory, step[1:3]), step.numbers
        width, stride, lanes = self.lanes, step.target.stride, Lanes(self.lanes)
        start, stop = self.group * CHUNK, lesser((self.group + 1) * CHUNK, count)
        middle = start + (greater(stop - start, 0) & -width) * gap * (stride - 1)

        def fetch_many(place: Value, direction: int) -> SplitComplex:
            first = offset(x, place + min(2 * direction * (width - 1), 0), self.dtype)
            parts = load_strided(first, 2, 2, self.dtype, lanes, False)
            turned = (shuffle(part, part, range(width)[::direction]) for part in parts)
            return self._scale(SplitComplex(*turned), step.source)

        def fetch_one(place: Value, _: int) -> SplitComplex:
            parts = (load(x, i, self.dtype) for i in (place, place + gap))
            return self._scale(SplitComplex(*parts), step.source)

        for at in self.kernel.loop(start, middle, width):
            total = self._scale(self._sum_terms(step, at, width, fetch_many), step.target)
            store_strided(offset(y, 2 * at, self.dtype), 2, total, lanes)
        for at in self.kernel.loop(middle, stop):
            total = self._scale(self._sum_terms(step, at, 1, fetch_one), step.target)
            store(y, at * stride + stride - 1, total.im.lane(0))
            store(y, at * stride, total.re.lane(0))


def _read_step(words: Value, start: Value) -> FftStep:
    code, *rest = (load(words, start + at, int64) for at in range(STEP_WORDS))
    size = len(FftOperand._fields)
    operands = FftOperand(*rest[:size]), FftOperand(*rest[size : 2 * size])
    return FftStep(code, *operands, rest[2 * size : -2], [x.to(POINTER) for x in rest[-2:]])
