"""From a Fourier transform at known sizes to the table of steps that `kernel.py` runs.

Many short lines lie side by side in the lanes of vectors. A long line, or one of few, is folded
into a matrix whose columns and then rows are such lines: the four-step algorithm.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback._codegen.language import Value
from pullback._ir.loop_ops import Invocation
from pullback._ir.node import Step
from pullback._ir.sizes import ceiling, round_up
from pullback._loops import tuning
from pullback._loops.machine import Machine
from pullback._primitives import fourier
from pullback._primitives.fourier import roots
from pullback._runtime.cpu.fft import factoring
from pullback._runtime.cpu.fft.factoring import FftStage, Sweep
from pullback._runtime.cpu.fft.kernel import (
    CHUNK,
    INPUT,
    NUMBERS,
    OUTPUT,
    SHARED,
    STEP_WORDS,
    Code,
    FftOperand,
    FftStep,
    FftWriter,
    Turn,
)
from pullback._runtime.cpu.native import Address, Native
from pullback._support.cache import Cache
from pullback._support.dtypes import Array, DType, real_of

MAX_LINE_TURNS = 9  # of one long line: two for real numbers, and seven for a convolution
_tables: Cache[Any] = Cache(capacity=64 << 20)  # bytes


def count_turns(step: Step) -> int:
    return MAX_LINE_TURNS + len(step.params[0]) - 1


def _bits(x: float) -> int:
    return int(np.float64(x).view(np.int64))


def _place(home: int, start: int = 0, re: float = 1, im: float = 1) -> FftOperand:
    return FftOperand(start, home, real=_bits(re), imaginary=_bits(im))


def _count_reals(stage: FftStage) -> int:
    """That it writes."""
    return (
        2 * stage if isinstance(stage, int) else max(x.target + x.count * x.steps[1] for x in stage)
    )


def _is_foldable(n: int) -> bool:
    rows = factoring.split_length(n)
    return rows >= 8 and n // rows <= max(tuning.FFT_LINE[1] // 2, 8 * rows)


class _Planner:
    def __init__(self, dtype: DType, machine: Machine) -> None:
        self.dtype, self.lanes = dtype, machine.vector_bytes // dtype.itemsize
        self.turns: list[tuple[list[FftStep], int, int, int, int]] = []
        self.scratch = self.shared = 0  # real numbers

    def cache_tables(self, make: Callable[..., Any], *arguments: int) -> Any:
        """What `make` gives, as tables of this type that plans for other stacks share."""

        def convert(x: Any) -> Any:
            if isinstance(x, Sweep):
                weights = [np.broadcast_to(w, x.count) for w in x.weights]
                return x._replace(weights=convert(np.array(weights, self.dtype)))
            if not isinstance(x, np.ndarray):
                return list(map(convert, x)) if isinstance(x, list) else x
            table = np.ascontiguousarray(x).view(x.real.dtype).astype(self.dtype)
            sizes.append(table.nbytes)
            return table

        if (found := _tables.get(key := (make, self.dtype, *arguments))) is None:
            sizes = [1024]
            found = _tables.put(key, convert(make(*arguments)), sum(sizes))
        return found

    def _expand(
        self, stages: Sequence[FftStage], suits: Callable[[int], bool]
    ) -> Iterator[FftStage]:
        for stage in stages:
            if isinstance(stage, int) and not suits(stage):
                yield from self.cache_tables(factoring.by_convolution, stage)
            else:
                yield stage

    def _weigh(
        self, code: Code, runs: list[Sweep], x: FftOperand, y: FftOperand
    ) -> Iterator[FftStep]:
        for run in runs:
            source = x._replace(start=x.start + run.source, stride=run.steps[0])
            target = y._replace(start=y.start + run.target, stride=run.steps[1])
            numbers = run.count, len(run.weights) // 4, run.mirror - run.source, run.gap
            yield FftStep(code, source, target, numbers, (Address.of(run.weights), 0))

    def _in_scratch(
        self, stages: Sequence[FftStage], loaded: int
    ) -> tuple[list[FftStep], FftOperand]:
        """The steps between a load to the start of scratch and a store from where they end."""
        stages, steps = list(self._expand(stages, factoring.is_smooth)), list[FftStep]()
        half = round_up(max(loaded, *map(_count_reals, stages)), self.lanes)
        self.scratch = max(self.scratch, 2 * half * self.lanes)
        x, y = FftOperand(0), FftOperand(half)
        for stage in stages:
            if not isinstance(stage, int):
                steps += self._weigh(Code.WEIGH, stage, x, y)
                x, y = y, x
                continue
            for *numbers, twiddles, matrix in self.cache_tables(_list_passes, stage):
                steps.append(
                    FftStep(Code.PASS, x, y, numbers, (Address.of(twiddles), Address.of(matrix)))
                )
                x, y = y, x
        return steps, x

    def _add_turn(self, steps: list[FftStep], sets: int, lines: int, points: int) -> None:
        work = self.lanes * points * len(steps) * self.dtype.itemsize
        self.turns.append((steps, lines, groups := ceiling(lines, self.lanes), sets * groups, work))

    def add_columns(
        self, x: FftOperand, y: FftOperand, sets: int, n: int, lines: int, folded: bool = False
    ) -> None:
        """If `folded`, it is the first half of a long transform, and stores its lines as rows."""
        steps, last = self._in_scratch([n], 0)
        load = FftStep(Code.LOAD_COLUMNS, x._replace(stride=2 * lines), FftOperand(0), [n])
        if folded:
            tables = [
                Address.of(t) for t in self.cache_tables(_list_twiddles, n, lines, self.lanes)
            ]
            steps.append(FftStep(Code.TWIDDLE, last, last, [n], tables))
            steps.append(FftStep(Code.STORE_ROWS, last, y._replace(stride=2 * n), [2 * n]))
        else:
            steps.append(FftStep(Code.STORE_COLUMNS, last, y._replace(stride=2 * lines), [n]))
        self._add_turn([load, *steps], sets, lines, n)

    def add_rows(
        self, x: FftOperand, y: FftOperand, lines: int, stages: Sequence[FftStage]
    ) -> None:
        """The pitches of `x` and `y` are the lengths of their rows."""
        n, (shortest, longest) = next(s for s in stages if isinstance(s, int)), tuning.FFT_LINE
        if n > longest or (n >= shortest and 2 * lines <= self.lanes):
            return self._add_long_rows(x, y, lines, list(self._expand(stages, _is_foldable)))
        steps, last = self._in_scratch(stages, x.pitch)
        load = FftStep(Code.LOAD_ROWS, x._replace(stride=x.pitch), FftOperand(0), [x.pitch])
        store = FftStep(Code.STORE_ROWS, last, y._replace(stride=y.pitch), [y.pitch])
        return self._add_turn([load, *steps, store], 1, lines, n)

    def allocate(self, size: int) -> int:
        start, self.shared = self.shared, self.shared + round_up(size, 2 * self.lanes)
        return start

    def _add_long_rows(
        self, x: FftOperand, last: FftOperand, lines: int, stages: list[FftStage]
    ) -> None:
        pitch = max(map(_count_reals, stages))
        spare = [
            _place(SHARED, self.allocate(lines * pitch))._replace(pitch=pitch) for _ in stages[1:3]
        ]
        for at, stage in enumerate(stages, 1):
            y = last if at == len(stages) else spare[(at - 1) % 2]
            if isinstance(stage, int):
                rows = factoring.split_length(stage)
                plain = y._replace(real=_bits(1), imaginary=_bits(1))
                self.add_columns(x, plain, lines, rows, stage // rows, folded=True)
                self.add_columns(plain, y, lines, stage // rows, rows)
            else:
                steps = list(self._weigh(Code.WEIGH_LONG, stage, x, y))
                chunks = ceiling(longest := max(run.count for run in stage), CHUNK)
                self._add_turn(
                    steps, lines, chunks * self.lanes, min(longest, CHUNK) // self.lanes + 1
                )
            x = y

    def finish(self) -> Native:
        heads, words, blocks = list[int](), list[int](), []
        for steps, lines, groups, tasks, work in self.turns:
            start = len(self.turns) * len(Turn._fields) + len(words)
            for code, source, target, numbers, tables in steps:
                words += code, *source, *target, *[*numbers, *[0] * NUMBERS][:NUMBERS], *tables
            share = max(tasks // tuning.BLOCKS, ceiling(tuning.BLOCK_WORK, work))
            share = share if tasks * work >= tuning.SERIAL_WORK else tasks
            heads += Turn(start, start + STEP_WORDS * len(steps), lines, groups, tasks, share)
            blocks.append(ceiling(tasks, share))
        size, write = self.dtype.itemsize, partial(_write, self.dtype, self.lanes)
        key, memory = ("fft", self.dtype.name), self.shared * size
        return Native(key, heads + words, self.scratch * size, write, blocks, 1, memory)


def _write(
    dtype: DType, lanes: int, arrays: list[Value], words: Value, scratch: Value, *at: Value
) -> None:
    FftWriter(dtype, lanes, arrays, scratch).write(words, *at)


def _list_passes(n: int) -> list[list[Any]]:
    passes, done = [], 1
    for radix in factoring.list_factors(n):
        rest, k = n // done // radix, np.arange(radix)
        twiddles = roots(np.outer(np.arange(rest), k), rest * radix)
        passes.append([radix, rest, done, twiddles, roots(np.outer(k[: radix // 2 + 1], k), radix)])
        done *= radix
    return passes


def _list_twiddles(n: int, lines: int, lanes: int) -> list[Array]:
    k = np.arange(n)
    fine = roots(np.outer(k, np.arange(lanes)), n * lines)
    coarse = roots(np.outer(np.arange(0, lines, lanes), k), n * lines)
    return [coarse, np.stack([fine.real, fine.imag], 1)]


def make_native(invocation: Invocation, machine: Machine) -> Native:
    """The last axis goes first, unless its result is real. The others are transformed in place."""
    op: Any = invocation.step.op
    (lengths, _, kept), scale = invocation.step.params, op.find_scale(invocation.step.params)
    ((shape, given),), ((result, dtype),) = invocation.inputs, invocation.step.shape
    np.empty(result, dtype)  # an impossible size is to raise here, before its tables fill memory
    planner, n, sign = _Planner(real_of(dtype), machine), lengths[-1], -1 if op.is_inverse else 1
    pitches = [
        s[-1] * t.itemsize // planner.dtype.itemsize for s, t in ((shape, given), (result, dtype))
    ]
    lines, waves = math.prod(shape[:-1]), result if op is fourier.rfftn else shape

    def add_other_axes(source: FftOperand, target: FftOperand, factor: float = 1) -> FftOperand:
        for axis in range(len(shape) - kept - len(lengths), len(shape) - max(kept, 1)):
            pitch, inner = 2 * math.prod(waves[axis:]), math.prod(waves[axis + 1 :])
            x = source._replace(pitch=pitch, imaginary=_bits(sign))
            y = _place(target.home, target.start, factor, sign * factor)._replace(pitch=pitch)
            planner.add_columns(x, y, math.prod(waves[:axis]), waves[axis], inner)
            source, factor = target, 1
        return source

    if kept:
        add_other_axes(_place(INPUT), _place(OUTPUT), scale)
        return planner.finish()
    source, stages, mirror = _place(INPUT), [n], sign
    if op is fourier.rfftn:
        stages, scale = planner.cache_tables(factoring.from_real, n), scale / (2 - n % 2)
    elif op is fourier.irfftn:
        stages, mirror = planner.cache_tables(factoring.to_real, n), 1 if n % 2 else -1
        spare = planner.allocate(2 * math.prod(shape) * (len(lengths) > 1))
        source = add_other_axes(source, _place(SHARED, spare))
    x = source._replace(pitch=pitches[0], imaginary=_bits(sign))
    y = _place(OUTPUT, 0, scale, scale * mirror)._replace(pitch=pitches[1])
    planner.add_rows(x, y, lines, stages)
    if op is not fourier.irfftn:
        add_other_axes(_place(OUTPUT), _place(OUTPUT))
    return planner.finish()
