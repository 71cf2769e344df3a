"""Running a program on the processor."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.formulas import offsets
from pullback._ir.program import Program, derived
from pullback._ir.sizes import Sizes
from pullback._loops.machine import Machine
from pullback._loops.simplify import expand
from pullback._runtime import profiling
from pullback._runtime.cpu import plan_cache, vm
from pullback._runtime.cpu.adapter import runtime, runtime_compiled_meanwhile, ticks
from pullback._runtime.cpu.autotune import fastest
from pullback._runtime.cpu.execution_plan import ExecutionPlan
from pullback._runtime.cpu.jit import host
from pullback._runtime.transaction import Transaction
from pullback._support import memory, platform
from pullback._support.cache import cached_property
from pullback._support.dtypes import Array, int64

# The last call's workspace. A short call that repeats would spend a tenth of its time on a new one.
_spare: deque[Array] = deque(maxlen=1)
MAX_SPARE_BYTES = 4 << 20


class Request(NamedTuple):
    """All that a script depends on, besides the program and the host."""

    reuse: tuple[tuple[int, int], ...]
    specialise: bool
    threads: int
    tuned: bool


def _planned(program: Program, request: Request, machine: Machine) -> Any:
    from pullback._runtime.cpu.planning import Planned  # a stored script needs no compiler

    return Planned(program, request.reuse, request.specialise, machine)


class Compiled:
    """A program's script, for all values of its sizes."""

    def __init__(self, program: Program, request: Request) -> None:
        self.planned = partial(_planned, program, request)
        self._place = plan_cache.place_of(expand(program), tuple(request))
        script = self._place.read() if self._place else None
        self.awaits_tuning = False
        if script is None:
            with runtime_compiled_meanwhile(request.threads):
                script = self.planned(Machine(host().target, request.threads)).script()
            self.awaits_tuning = request.tuned and not script.routines
            if not self.awaits_tuning:
                self.keep(script)
        self.script: ExecutionPlan = script

    def keep(self, script: ExecutionPlan) -> None:
        self.script, self.awaits_tuning = script, False
        if self._place and not script.routines:
            self._place.write(script)

    @cached_property
    def timed(self) -> tuple[ExecutionPlan, Callable[[Sizes], list[tuple[str, str]]]]:
        """A script that reports its launches, and their labels."""
        planned = self.planned(self.script.machine)
        return planned.script(timed=True), planned.labels


class CpuExecutable:
    """A script with its sizes filled in. With `compiled`, it can be profiled."""

    def __init__(
        self, script: ExecutionPlan, sizes: Sizes, compiled: Compiled | None = None
    ) -> None:
        self._script, self._sizes, self._compiled = script, sizes, compiled
        (values, workspace_bytes, threads, fresh, tables), self._alive = script.numbers(sizes)
        self._words, self._threads = script.words.filled(values), max(threads, default=1)
        self._constants = [
            offsets(loops) if loops else content
            for content, loops in zip(script.constants, tables, strict=True)
        ]
        self._fresh = [
            (
                np.empty if math.prod(shape) * dtype.itemsize < memory.SMALL else memory.allocate,
                shape,
                dtype,
            )
            for shape, dtype in fresh
        ]
        self._outputs, self._workspace = script.outputs, (workspace_bytes // 8,)
        self._runtime = runtime()
        if sizes:  # so that no later size needs the workers' machine code
            self._runtime.start(script.machine.threads)

    def run(self, arrays: list[Any]) -> list[Array]:
        if profiling.active and self._compiled:
            return self._profiled(arrays)
        if self._threads > self._runtime.threads:
            self._runtime.start(self._threads)
        for allocate, shape, dtype in self._fresh:
            arrays.append(allocate(shape, dtype))
        try:
            workspace = _spare.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace.shape != self._workspace:
            workspace = memory.allocate(self._workspace, int64)
        if type(arrays) is Transaction:
            workspace[vm.FAILED_CHECK] = workspace[vm.STOPPED_AT] = 0
            arrays.progress = _Progress(self, workspace, arrays)
            if self._script.at_risk:
                arrays.begin(self._script.at_risk, can_resume=True)
            results = arrays.results = self.drive(self._words, workspace, arrays)
            arrays.progress = None
        else:
            results = self.drive(self._words, workspace, arrays)
        if workspace.nbytes <= MAX_SPARE_BYTES:
            _spare.append(workspace)
        return results

    def drive(self, words: Array, workspace: Array, arrays: list[Any]) -> list[Array]:
        if failed := self._runtime.run(words, workspace, *arrays, *self._constants):
            raise self._error(failed, int(workspace[vm.BAD_INDEX]))
        return [arrays[index] for index in self._outputs]

    def entry(self) -> Callable[[list[Array]], list[Array]]:
        """`run`, or a quicker way for a plan so small that the call is most of its cost.

        Such a plan keeps the GIL and cannot fail, so all threads can share one workspace.
        """
        script, fresh, general = self._script, self._fresh, self.run
        simple = not (script.checks or script.routines or self._constants or self._threads > 1)
        small = (
            8 * self._workspace[0] <= memory.SMALL
            and not self._words[vm.RELEASES_GIL]
            and platform.has_gil()
        )
        if not (simple and small and len(fresh) == len(script.outputs) == 1):
            return general
        (allocate, shape, dtype), active = fresh[0], profiling.active
        native, words, workspace = (
            self._runtime.run,
            self._words,
            memory.allocate(self._workspace, int64),
        )

        def run(arrays: list[Array]) -> list[Array]:
            if active:
                return general(arrays)
            native(words, workspace, *arrays, result := allocate(shape, dtype))
            return [result]

        return run

    def _error(self, status: int, index: int) -> BaseException:
        if status == vm.PYTHON_RAISED:
            from pullback._runtime.cpu.extern import take_error

            return take_error()
        failure, source = self._script.checks[status - 1]
        return failure.error(index, self._script.checked_sizes(self._sizes)[0][status - 1], source)

    @cached_property
    def _timed(self) -> tuple["CpuExecutable", list[tuple[str, str]]]:
        assert self._compiled
        script, labels = self._compiled.timed
        return type(self)(script, self._sizes), labels(self._sizes)

    def _profiled(self, arrays: list[Any]) -> list[Array]:
        (timed, labels), ticks.seen = self._timed, []
        results = timed.run(arrays)
        for (_, start), (number, end) in pairwise(ticks.seen):
            if number >= 0:
                profiling.record(*labels[number], end - start)
        return results


@dataclass(slots=True)
class _Progress:
    """A run that stopped leaves its position and all its intermediates in the workspace."""

    executable: CpuExecutable
    workspace: Array
    arrays: list[Any]

    def has_written(self, index: int) -> bool:
        first = self.executable._script.first_writes.get(index, math.inf)
        return bool(self.workspace[vm.STOPPED_AT] >= first)

    def can_resume(self, error: BaseException) -> bool:
        return not self.workspace[vm.FAILED_CHECK] or not isinstance(error, Exception)

    def resume(self) -> list[Array]:
        words = self.executable._words.copy()
        words[vm.START] = self.workspace[vm.STOPPED_AT]
        return self.executable.drive(words, self.workspace, self.arrays)


class _Untuned:
    """Candidates are timed on the arrays of the first call, since indices and loops need data."""

    def __init__(self, compiled: Compiled, sizes: Sizes) -> None:
        self._compiled, self._sizes = compiled, sizes
        self._tuned: CpuExecutable | None = None

    def run(self, arrays: list[Any]) -> list[Array]:
        if self._tuned is None:
            compiled = self._compiled
            if compiled.awaits_tuning:
                compiled.keep(fastest(compiled.script, self._script, self._runner, arrays))
            self._tuned = CpuExecutable(compiled.script, self._sizes, compiled)
        return self._tuned.run(arrays)

    def _script(self, machine: Machine) -> ExecutionPlan:
        script: ExecutionPlan = self._compiled.planned(machine).script()
        return script

    def _runner(self, script: ExecutionPlan) -> Callable[[list[Array]], list[Array]]:
        return CpuExecutable(script, self._sizes).run


@derived
def compiled(program: Program, request: Request) -> Compiled:
    return Compiled(program, request)


def for_sizes(
    program: Program, sizes: Sizes, request: Request
) -> Callable[[list[Array]], list[Array]] | None:
    if not (found := compiled(program, request)).script.covers(sizes):
        return None
    if found.awaits_tuning:
        return _Untuned(found, sizes).run
    return CpuExecutable(found.script, sizes, found).entry()
