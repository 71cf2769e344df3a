"""From a program to its script for the processor."""

from functools import partial
from typing import Any

from pullback._codegen.cpu.calls import call_of
from pullback._codegen.spec import Check
from pullback._ir.formulas import Evaluator
from pullback._ir.program import Program
from pullback._ir.sizes import NO_SIZES, Size, Sizes, none_empty, size_hint
from pullback._loops.blocks import Launch
from pullback._loops.ir import Buffer, flattened
from pullback._loops.launches import launches
from pullback._loops.machine import Machine
from pullback._loops.plan import Grouping, plan, symbolic_sizes
from pullback._runtime.cpu import vm
from pullback._runtime.cpu.assembler import Layout, Table
from pullback._runtime.cpu.execution_plan import ExecutionPlan, Words
from pullback._runtime.cpu.extern import is_routine, routine_call


class Planned:
    """A program's plan, with the call for each part of a launch and a place for each buffer."""

    def __init__(
        self,
        program: Program,
        reuse: tuple[tuple[int, int], ...],
        specialise: bool,
        machine: Machine,
    ) -> None:
        self._machine, self._sizes, self._checks = machine, symbolic_sizes(program), list[Check]()
        with none_empty(self._sizes):
            grouping = Grouping(partial(launches, machine=machine), conjugates=True)
            self.plan = plan(program, reuse, grouping)
            self.calls = {
                launch: [
                    routine_call(part.nest)
                    if is_routine(part.nest)
                    else call_of(launch, part, machine.target, specialise, self._checks)
                    for part in launch.parts
                ]
                for launch in flattened(self.plan.steps)
            }
        inputs, outputs = self.plan.inputs, self.plan.outputs
        places = (place for calls in self.calls.values() for call in calls for place in call.places)
        buffers = dict.fromkeys(place.base for place in places if isinstance(place.base, Buffer))
        self.constants = [b for b in buffers if b.content is not None or b.tabulates]
        given = set(inputs)
        self._fresh = {
            b: t for b, t in zip(outputs, program.results, strict=True) if b not in given
        }
        arrays = [*inputs, *self._fresh, *self.constants]
        self.layout = Layout(self.plan.steps, self.calls, arrays, machine.threads)
        self.overwritten = {inputs[index]: index for index, _ in reuse}

    def script(self, timed: bool = False) -> ExecutionPlan:
        """This makes the machine code."""
        table, layout, formulas = (
            Table(self.layout, self.overwritten, timed),
            self.layout,
            dict[Size, int](),
        )
        words = Words(table.words, formulas)
        memory = tuple(self._fresh.values()), tuple(b.tabulates for b in self.constants)
        routines = [self.calls[x][0].key for x in self.calls if is_routine(x.parts[0].nest)]
        numbers = tuple(formulas), layout.workspace_bytes, tuple(table.threads), *memory
        return ExecutionPlan(
            self._machine,
            words,
            Evaluator(numbers),
            Evaluator(self._sizes),
            [buffer.content for buffer in self.constants],
            [layout.registers[buffer] - vm.ARRAYS for buffer in self.plan.outputs],
            [(check.failure, check.source) for check in self._checks],
            Evaluator(tuple(check.size for check in self._checks)),
            table.first_writes,
            # The profiler calls Python after every launch, and Ctrl-C may strike there.
            tuple(table.first_writes) if timed else self.plan.at_risk,
            routines,
        )

    def labels(self, sizes: Sizes) -> list[tuple[str, str]]:
        """What each launch does, and its line."""
        return [(describe(launch, sizes), str(_main_source(launch))) for launch in self.calls]


def describe(launch: Launch, sizes: Sizes = NO_SIZES) -> str:
    return " | ".join(part.nest.describe(sizes) for part in launch.parts)


def _main_source(launch: Launch) -> Any:
    """The line of the part that does the most."""
    nest = max((part.nest for part in launch.parts), key=lambda nest: size_hint(nest.work()))
    return next(iter(nest.sources))
