"""From a program to its execution plan for the CPU."""

from functools import partial
from typing import Any

from pullback._codegen.cpu.calls import KernelCall, make_call, make_routine_call
from pullback._codegen.spec import SCRATCH, STATUS, Dynamic
from pullback._ir.formulas import Evaluator
from pullback._ir.local_sizes import find_local
from pullback._ir.loop_ops import Bounds
from pullback._ir.program import Program
from pullback._ir.sizes import NO_SIZES, Size, Sizes, defer, none_empty, size_hint
from pullback._loops.cost import work
from pullback._loops.ir import Buffer, extern_of
from pullback._loops.launches import Scheduler
from pullback._loops.machine import Machine
from pullback._loops.parts import Launch
from pullback._loops.plan import find_symbolic_sizes, make_plan
from pullback._loops.routines import Routine
from pullback._loops.schedule import Choices, Directive, Opt
from pullback._loops.stages import leaves
from pullback._runtime.cpu import vm
from pullback._runtime.cpu.assembler import MemoryLayout, Table, list_kernels
from pullback._runtime.cpu.execution_plan import ExecutionPlan, Words
from pullback._runtime.cpu.extern import BoundCall, has_native
from pullback._runtime.cpu.jit import codes_for
from pullback._support.dtypes import uint8


class CpuPlan:
    """A program's launches, with the call for each part and a place for each buffer.

    `picks` are the autotuner's, by the sites of `choices`.
    """

    def __init__(
        self,
        program: Program,
        reuse: tuple[tuple[int, int], ...],
        specialize: bool,
        machine: Machine,
        picks: dict[tuple[int, int], int] | None = None,
    ) -> None:
        self._machine, self.sizes = machine, find_symbolic_sizes(program)
        self.checks, self.choices = list[Bounds](), Choices(picks)
        with none_empty(self.sizes):
            scheduler = Scheduler(machine, specialize, self.choices)
            self.plan = make_plan(program, reuse, machine, scheduler)
            self.calls = {x: self._list_calls(x, specialize) for x in leaves(self.plan.steps)}
        inputs, outputs = self.plan.inputs, self.plan.outputs
        bases = (x.base for calls in self.calls.values() for call in calls for x in call.dynamics)
        buffers = dict.fromkeys(base for base in bases if isinstance(base, Buffer))
        self.constants = [b for b in buffers if b.content is not None or b.tabulates]
        given = set(inputs)
        self.fresh = {b: t for b, t in zip(outputs, program.results, strict=True) if b not in given}
        arrays = [*inputs, *self.fresh, *self.constants]
        self.layout = MemoryLayout(self.plan.steps, self.calls, arrays, machine.threads)
        self.overwritten = {inputs[index]: index for index, _ in reuse}

    def _list_calls(self, launch: Launch, specialize: bool) -> list[KernelCall]:
        if isinstance(launch, Routine):
            return [make_routine_call(launch, specialize, self.checks, self._machine)]
        if launch.is_extern:
            return [_bind_extern(launch, self._machine)]
        return [make_call(part, specialize, self.checks, self._machine) for part in launch.parts]

    def assemble(self, timed: bool = False) -> ExecutionPlan:
        """This makes the machine code."""
        layout, formulas = self.layout, dict[Size, int]()
        table = Table(layout, self.overwritten, codes_for(list_kernels(layout)), timed)
        words = Words(table.words, formulas)
        memory = tuple(self.fresh.values()), tuple(b.tabulates for b in self.constants)
        numbers = tuple(formulas), layout.workspace_bytes, tuple(table.threads), *memory
        externs = [extern_of(x.parts[0].nest)[0] for x in self.calls if x.is_extern]
        return ExecutionPlan(
            self._machine,
            words,
            Evaluator(numbers),
            Evaluator(self.sizes),
            [buffer.content for buffer in self.constants],
            [layout.registers[buffer] - vm.ARRAYS for buffer in self.plan.outputs],
            [(check.failure, check.source) for check in self.checks],
            Evaluator(tuple(None if find_local(x.size) else x.size for x in self.checks)),
            table.first_writes,
            # The profiler calls Python after every launch, and Ctrl-C may strike there.
            tuple(table.first_writes) if timed else self.plan.at_risk,
            table.is_patched,
            bool(externs),
            not all(map(has_native, externs)),
            dict(self.choices.picks or {}),
        )

    def list_labels(self, sizes: Sizes) -> list[tuple[str, str]]:
        """What each launch does, and its line."""
        return [(describe(launch, sizes), str(_main_source(launch))) for launch in self.calls]


def _bind_extern(launch: Launch, machine: Machine) -> KernelCall:
    """Only the library's binding knows whether threads can share the call."""
    (part,), (step, inputs, buffers) = launch.parts, extern_of(launch.parts[0].nest)
    call = defer(BoundCall, step, step.params, inputs, step.shape, machine)
    launch.counts = (blocks := defer(BoundCall.count_blocks, call),)
    launch.parts = [part._replace(schedule=(Directive(Opt.SHARD, None, blocks),) * (blocks != 1))]
    launch.memory = Buffer(defer(BoundCall.count_shared, call), uint8)
    dynamics = list(map(Dynamic, (STATUS, SCRATCH, *buffers, launch.memory)))
    scratch = defer(BoundCall.count_scratch, call)
    return KernelCall(call, partial(BoundCall.write, call), dynamics, [], scratch)


def describe(launch: Launch, sizes: Sizes = NO_SIZES) -> str:
    from pullback._loops.printer import summarize  # only reports load it

    titles = [summarize(part.nest, sizes) for part in launch.parts]
    if not isinstance(launch, Routine):
        return " | ".join(titles)
    titles = list(dict.fromkeys(titles))
    return f"routine({' | '.join(titles[:4])}{' | ...' * (len(titles) > 4)})"


def _main_source(launch: Launch) -> Any:
    """The line of the part that does the most."""
    nests = sorted((part.nest for part in launch.parts), key=lambda nest: -size_hint(work(nest)))
    return next((source for nest in nests for source in nest.sources), "")
