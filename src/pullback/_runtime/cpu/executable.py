"""Running a program on the CPU."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen.status import BAD_INDEX, BAD_SIZE, FAILED_CHECK, SUSPENDED
from pullback._ir.formulas import offsets
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.sizes import Sizes
from pullback._loops.simplify import expand
from pullback._runtime import profiling
from pullback._runtime.cpu import builtin, plan_cache, vm
from pullback._runtime.cpu.adapter import compile_runtime_meanwhile, runtime, time_launches
from pullback._runtime.cpu.autotune import search
from pullback._runtime.cpu.callbacks import take_error
from pullback._runtime.cpu.execution_plan import ExecutionPlan
from pullback._runtime.cpu.host import host
from pullback._runtime.transaction import Transaction
from pullback._support import memory, platform
from pullback._support.cache import cached_property
from pullback._support.dtypes import Array, int64

# The last call's workspace. A short call that repeats would spend a tenth of its time on a new one.
_spare: deque[Array] = deque(maxlen=1)
MAX_SPARE_BYTES = 4 << 20


class Request(NamedTuple):
    """All that a plan depends on, besides the program and the host."""

    reuse: tuple[tuple[int, int], ...]
    specialize: bool
    threads: int
    tuned: bool


def plan_for(program: Program, request: Request, picks: Any = None) -> Any:
    from pullback._runtime.cpu.planning import CpuPlan  # a stored plan needs no compiler

    machine = host().machine._replace(threads=request.threads)
    return CpuPlan(program, request.reuse, request.specialize, machine, picks)


class CompiledProgram:
    """A program's plan, for all values of its sizes."""

    def __init__(self, program: Program, request: Request) -> None:
        self.make = partial(plan_for, program, request)
        self._entry = plan_cache.find_entry(expand(program), tuple(request))
        plan = self._entry.read() if self._entry else None
        self.awaits_tuning = False
        if plan is None:
            with compile_runtime_meanwhile(request.threads):
                plan = self.make().assemble()
            self.awaits_tuning = request.tuned and not plan.has_effects
            if not self.awaits_tuning:
                self.keep(plan)
        self.plan: ExecutionPlan = plan

    def keep(self, plan: ExecutionPlan) -> None:
        self.plan, self.awaits_tuning = plan, False
        if self._entry:
            self._entry.write(plan)

    @cached_property
    def timed(self) -> tuple[ExecutionPlan, Callable[[Sizes], list[tuple[str, str]]]]:
        """A plan that reports its launches, and their labels."""
        planned = self.make(self.plan.picks or None)
        return planned.assemble(timed=True), planned.list_labels


class CpuExecutable:
    """A plan with its sizes filled in. With `compiled`, it can be profiled."""

    def __init__(
        self, plan: ExecutionPlan, sizes: Sizes, compiled: CompiledProgram | None = None
    ) -> None:
        self._plan, self._sizes, self._compiled = plan, sizes, compiled
        # The table points into the extern calls that were bound for these sizes, so they are kept.
        (values, workspace_bytes, threads, fresh, tables), self._alive = plan.numbers(sizes)
        self._words, self._threads = plan.words.fill(values), max(threads, default=1)
        self._constants = [
            offsets(loops) if loops else content
            for content, loops in zip(plan.constants, tables, strict=True)
        ]
        self._fresh = [
            (
                np.empty if math.prod(shape) * dtype.itemsize < memory.SMALL else memory.allocate,
                shape,
                dtype,
            )
            for shape, dtype in fresh
        ]
        self._outputs, self._workspace = plan.outputs, (workspace_bytes // 8,)
        self._runtime = runtime()
        if sizes:  # so that no later size needs the workers' machine code
            self._runtime.start(plan.machine.threads)

    def run(self, arrays: list[Any]) -> list[Array]:
        if profiling.active and self._compiled:
            return self._profile(arrays)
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
            workspace[FAILED_CHECK] = workspace[SUSPENDED] = workspace[vm.POSITION] = 0
            arrays.progress = _VMProgress(self, workspace, arrays)
            if self._plan.at_risk:
                arrays.begin(self._plan.at_risk, can_resume=True)
            results = arrays.results = self.interpret(self._words, workspace, arrays)
            arrays.progress = None
        else:
            results = self.interpret(self._words, workspace, arrays)
        if workspace.nbytes <= MAX_SPARE_BYTES:
            _spare.append(workspace)
        return results

    def interpret(self, words: Array, workspace: Array, arrays: list[Any]) -> list[Array]:
        words = words.copy() if self._plan.is_patched else words
        if failed := self._runtime.run(words, workspace, *arrays, *self._constants):
            raise self._error(failed, int(workspace[BAD_INDEX]), int(workspace[BAD_SIZE]))
        return [arrays[index] for index in self._outputs]

    def entry(self) -> Callable[[list[Array]], list[Array]]:
        """`run`, or a quicker way for a plan so small that the call is most of its cost.

        Such a plan keeps the GIL and cannot fail, so all threads can share one workspace.
        """
        plan, fresh, general = self._plan, self._fresh, self.run
        simple = not (plan.checks or plan.has_externs or self._constants or self._threads > 1)
        small = (
            8 * self._workspace[0] <= memory.SMALL
            and not self._words[builtin.RELEASES_GIL]
            and platform.has_gil()
        )
        if not (simple and small and len(fresh) == len(plan.outputs) == 1):
            return general
        (allocate, shape, dtype), active = fresh[0], profiling.active
        native, words = self._runtime.run, self._words
        workspace = memory.allocate(self._workspace, int64)

        def run(arrays: list[Array]) -> list[Array]:
            if active:
                return general(arrays)
            native(words, workspace, *arrays, result := allocate(shape, dtype))
            return [result]

        return run

    def _error(self, status: int, index: int, local_size: int) -> BaseException:
        if status == vm.HOST_FAILED:
            return take_error()
        failure, source = self._plan.checks[status - 1]
        size = self._plan.checked_sizes(self._sizes)[0][status - 1]
        return failure.error(index, local_size if size is None else size, source)

    @cached_property
    def _timed(self) -> tuple["CpuExecutable", list[tuple[str, str]]]:
        assert self._compiled
        plan, labels = self._compiled.timed
        return type(self)(plan, self._sizes), labels(self._sizes)

    def _profile(self, arrays: list[Any]) -> list[Array]:
        timed, labels = self._timed
        results, times = time_launches(partial(timed.run, arrays))
        for number, nanoseconds in times:
            profiling.record(*labels[number], nanoseconds)
        return results


@dataclass(slots=True)
class _VMProgress:
    """A run that stopped leaves its position and all its intermediates in the workspace."""

    executable: CpuExecutable
    workspace: Array
    arrays: list[Any]

    def has_written(self, index: int) -> bool:
        first = self.executable._plan.first_writes.get(index, math.inf)
        return bool(self.workspace[vm.POSITION] >= first)

    def can_resume(self, error: BaseException) -> bool:
        return not self.workspace[FAILED_CHECK] or not isinstance(error, Exception)

    def resume(self) -> list[Array]:
        words = self.executable._words.copy()
        words[builtin.START] = self.workspace[vm.POSITION]
        words[builtin.RESUMES] = self.workspace[SUSPENDED]
        return self.executable.interpret(words, self.workspace, self.arrays)


class _Untuned:
    """Candidates are timed on the arrays of the first call, since indices and loops need data."""

    def __init__(self, compiled: CompiledProgram, sizes: Sizes) -> None:
        self._compiled, self._sizes = compiled, sizes
        self._tuned: CpuExecutable | None = None

    def run(self, arrays: list[Any]) -> list[Array]:
        if self._tuned is None:
            compiled = self._compiled
            if compiled.awaits_tuning:
                compiled.keep(search(compiled.plan, compiled.make, self._runner, arrays))
            self._tuned = CpuExecutable(compiled.plan, self._sizes, compiled)
        return self._tuned.run(arrays)

    def _runner(self, plan: ExecutionPlan) -> Callable[[list[Array]], list[Array]]:
        return CpuExecutable(plan, self._sizes).run


@memoize_on_program
def compile_program(program: Program, request: Request) -> CompiledProgram:
    return CompiledProgram(program, request)


def for_sizes(
    program: Program, sizes: Sizes, request: Request
) -> Callable[[list[Array]], list[Array]] | None:
    if not (found := compile_program(program, request)).plan.covers(sizes):
        return None
    if found.awaits_tuning:
        return _Untuned(found, sizes).run
    return CpuExecutable(found.plan, sizes, found).entry()
