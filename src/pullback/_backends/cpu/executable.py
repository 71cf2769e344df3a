"""A program compiled for the processor."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from pullback._backends import profiling
from pullback._backends.cpu import driver
from pullback._backends.cpu.machine import host
from pullback._backends.cpu.routines import PYTHON_RAISED, routine_call, take_error
from pullback._backends.cpu.runtime import runtime, ticks
from pullback._backends.cpu.table import Layout, Table
from pullback._compiler.blocks import Launch
from pullback._compiler.kernels import call_of
from pullback._compiler.launches import Machine
from pullback._compiler.nest import Buffer, flattened
from pullback._compiler.plan import plan
from pullback._compiler.schedules.outline import Check
from pullback._graph import memory
from pullback._graph.dtypes import Array, int64
from pullback._graph.program import Program, derived


class Executable:
    """Planned at once, and turned into machine code when it first runs."""

    def __init__(
        self, program: Program, reuse: tuple[tuple[int, int], ...], specialise: bool, threads: int
    ) -> None:
        target = host().target
        self.plan = plan(program, reuse, Machine(target, threads))
        self.checks: list[Check] = []
        self.calls = {
            launch: [
                routine_call(part.nest)
                if part.nest.of_kind("routine")
                else call_of(launch, part, target, specialise, self.checks)
                for part in launch.parts
            ]
            for launch in flattened(self.plan.steps)
        }
        inputs, outputs = self.plan.inputs, self.plan.outputs
        bases = (
            place.base for calls in self.calls.values() for call in calls for place in call.places
        )
        constants = list(
            dict.fromkeys(b for b in bases if isinstance(b, Buffer) and b.content is not None)
        )
        given = set(inputs)
        fresh = {
            b: type_ for b, type_ in zip(outputs, program.results, strict=True) if b not in given
        }
        arrays = [*inputs, *fresh, *constants]
        self.layout = Layout(self.plan.steps, self.calls, arrays, threads)
        self._overwritten = {inputs[index] for index, _ in reuse}
        self._constants = [buffer.content for buffer in constants]
        self._fresh = [
            (np.empty if b.nbytes < memory.SMALL else memory.allocate, *type_)
            for b, type_ in fresh.items()
        ]
        self._outputs = [self.layout.registers[buffer] - driver.ARRAYS for buffer in outputs]
        self._threads = max(map(self.layout.threads, self.calls), default=1)
        self._workspace = (self.layout.workspace_bytes // 8,)
        self._keeps_workspace = self.layout.workspace_bytes <= memory.SMALL
        self._spare: list[Array] = []
        self._runtime = runtime()

    @cached_property
    def _table(self) -> Table:
        return Table(self.layout, self._overwritten)

    @cached_property
    def _timed_table(self) -> Table:
        return Table(self.layout, self._overwritten, timed=True)

    def run(self, arrays: list[Any]) -> list[Array]:
        """An exception gets the attribute `inputs_overwritten` if it left that work half done."""
        table = self._table
        if timed := profiling.active:
            table, ticks.seen = self._timed_table, []
        if self._threads > self._runtime.threads:
            self._runtime.start(self._threads)
        for allocate, shape, dtype in self._fresh:
            arrays.append(allocate(shape, dtype))
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = memory.allocate(self._workspace, int64)
            workspace[driver.STOPPED_AT] = 0
        try:
            if failed := self._runtime.run(table.words, workspace, *arrays, *self._constants):
                if failed == PYTHON_RAISED:
                    raise take_error()
                failure, size, source = self.checks[failed - 1]
                raise failure.error(int(workspace[driver.BAD_INDEX]), size, source)
        except BaseException as error:
            at = workspace[driver.STOPPED_AT]
            unfinished = workspace[driver.FAILED_CHECK] or table.words[at] != driver.STOP
            error.inputs_overwritten = bool(at > table.harmless_until and unfinished)  # type: ignore[attr-defined]
            raise
        if self._keeps_workspace:
            self._spare.append(workspace)
        if timed:
            self._report(ticks.seen)
        return [arrays[index] for index in self._outputs]

    def _report(self, seen: list[tuple[int, int]]) -> None:
        labels = [(describe(launch), str(main_source(launch))) for launch in self.calls]
        for (_, start), (number, end) in pairwise(seen):
            profiling.record(*labels[number], end - start)


def describe(launch: Launch) -> str:
    return " | ".join(part.nest.describe() for part in launch.parts)


def main_source(launch: Launch) -> Any:
    """The line of the part that does the most."""
    return next(
        iter(max((part.nest for part in launch.parts), key=lambda nest: nest.work()).sources)
    )


@derived
def compiled(
    program: Program, reuse: tuple[tuple[int, int], ...], specialise: bool, threads: int
) -> Executable:
    return Executable(program, reuse, specialise, threads)
