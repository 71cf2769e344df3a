"""A plan for one CPU as a native function, which does what the Python adapter does under `jit`."""

import math
from collections.abc import Sequence
from typing import Any

from pullback._codegen import status
from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Value,
    Variable,
    copy,
    load,
    offset,
    select,
    store,
)
from pullback._export.capture import locate
from pullback._export.native import interface
from pullback._export.native.context import FIRST, SECOND, CallContext, Support
from pullback._export.native.formulas import FormulaWriter
from pullback._export.native.interface import BAD_MEMORY, BAD_SIZE, Interface
from pullback._export.native.module import Label
from pullback._export.native.targets import Cpu
from pullback._export.rewrites import describe_condition
from pullback._ir.local_sizes import find_local
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, Size, defer, none_empty, surely_at_most
from pullback._loops.ir import Buffer
from pullback._loops.memory import align
from pullback._runtime.cpu import builtin, vm
from pullback._runtime.cpu.assembler import Table, list_kernels
from pullback._runtime.cpu.extern import Symbol
from pullback._runtime.cpu.native import Address
from pullback._runtime.cpu.planning import CpuPlan
from pullback._support.dtypes import int32, int64, real_of, uint8
from pullback._support.memory import ALIGNMENT

MAX_BYTES = {4: (1 << 31) - 1, 8: 1 << 46}  # of an array, for each width of pointers


class Runner:
    """`int run(context, sizes, arrays, layout)`. With no arrays, it only fills in the layout.

    The workspace has the plan's own memory, then its table, then the `scratch` buffers, and then
    copies of the state that a failed call may have overwritten.
    """

    def __init__(self, support: Support, abi: Interface, program: Program, cpu: Cpu) -> None:
        self._support, self._module, self._abi, self._cpu = support, support.module, abi, cpu
        reuse, machine = tuple(abi.captured.updates.items()), abi.target.describe(cpu)
        self._plan = plan = CpuPlan(program, reuse, True, machine)
        kernels = list_kernels(plan.layout).items()
        self._codes = {key: self._module.add_function(write(), cpu) for key, write in kernels}
        self._words = [0, *Table(plan.layout, plan.overwritten, self._codes).words[1:]]
        self.most_dynamics = 2 + max(
            (len(x.dynamics) for xs in plan.calls.values() for x in xs), default=0
        )
        self._table_start = self._end = plan.layout.workspace_bytes
        self._reserve(8 * len(self._words))
        inputs, outputs = plan.plan.inputs, plan.plan.outputs
        self._passed = [(inputs if x.is_input else outputs)[x.index] for x in self._abi.parameters]
        own = (x for x in (*plan.fresh, *plan.constants) if x.content is None)
        self._scratch = {x: self._reserve(x.nbytes) for x in own if x not in self._passed}
        self._backups = {inputs[at]: self._reserve(inputs[at].nbytes) for at in plan.plan.at_risk}
        self.workspace_bytes = self._end + ALIGNMENT

    def _list_limits(self) -> list[Dim]:
        """As `find_limits`, but for those that follow from every name being at least 1."""
        found = [*self._abi.captured.conditions, *(x - 1 for x in self._plan.sizes)]
        with none_empty(name.size for name in self._abi.captured.sizes):
            return [x for x in dict.fromkeys(found) if not surely_at_most(0, x)]

    def _reserve(self, size: Dim) -> Dim:
        start, self._end = self._end, self._end + defer(align, size)
        return start

    def _link(self, word: Any) -> int | Label:
        """A word of the table, or of an extern call's constants."""
        if type(word) is Symbol and word.name == "code":
            return self._codes[word.call.key]
        if type(word) is Symbol:
            assert word.call.native
            return self._module.add_words(list(map(self._link, word.call.native.constants)))
        if type(word) is not Address:
            return 0 if type(word) is Size else word
        if word.target is None or type(word.target) is str:
            return Label(word.target) if word.target else 0
        return self._module.add_bytes(word.target.tobytes())

    def write(self, interpreter: Label) -> Label:
        self._kernel = kernel = Kernel(NAME, [POINTER] * 4, int32)
        given, sizes, arrays, layout = kernel.parameters
        self._context = context = CallContext(self._support, given)
        self._check_sizes(sizes)
        with kernel.when(arrays.to(int64).eq(0)):
            context.require_memory(layout.to(int64), "layout", 1)
            for at, size in enumerate((self.workspace_bytes, *self._abi.list_extents())):
                store(layout, at, self._compute(size))
            context.finish(interface.OK)
        passed = [load(arrays, at, POINTER) for at in range(len(self._passed))]
        addresses = self._find_addresses(passed)
        frame, allocated = self._find_workspace()
        addresses |= {x: self._locate(frame, start) for x, start in self._scratch.items()}
        table = self._fill_table(frame, addresses)
        for buffer, start in self._backups.items():
            copy(self._locate(frame, start), addresses[buffer], self._compute(buffer.nbytes))
        with kernel.forever():
            pool = context.get(interface.POOL).to(POINTER)
            reason = kernel.call(kernel.symbol(interpreter.name), int64, table, frame, pool)
            kernel.leave_if(reason.eq(vm.STOP))
        has_failed = load(frame, status.FAILED_CHECK, int64).ne(0)
        with kernel.when(has_failed, rarely=True):
            self._report_failure(frame)
            for buffer, start in self._backups.items():
                copy(addresses[buffer], self._locate(frame, start), self._compute(buffer.nbytes))
        for buffer, address, x in zip(self._passed, passed, self._abi.parameters, strict=True):
            if address is not addresses[buffer]:  # a result that is an input, or stands twice
                copy(address, addresses[buffer], select(has_failed, 0, self._compute(x.nbytes)))
        if self._abi.target.is_hosted:
            kernel.call(kernel.symbol("free"), None, allocated)
        kernel.give(
            select(has_failed, kernel.constant(interface.FAILED_CHECK, int32), interface.OK)
        )
        return self._module.add_function(kernel, self._cpu)

    def _locate(self, frame: Value, start: Dim) -> Value:
        return offset(frame, self._compute(start), uint8)

    def _check_sizes(self, sizes: Value) -> None:
        names = {x: load(sizes, at, int64) for at, x in enumerate(self._abi.captured.sizes)}
        self._compute = compute = FormulaWriter(self._kernel, names)
        most, fail_if = MAX_BYTES[self._abi.target.pointer_bytes], self._context.fail_if
        for name, value in names.items():
            is_bad = (value < 1) | (value > most >> 6)
            fail_if(is_bad, BAD_SIZE, f"{name.text} is {FIRST}, not from 1 to {most >> 6}", value)
        for condition in self._list_limits():
            shown = sorted(condition.names, key=lambda name: name.serial)[:2]
            found = " and ".join(
                f"{x.text} is {mark}" for x, mark in zip(shown, FIRST + SECOND, strict=False)
            )
            text = f"{found}, but the program needs {describe_condition(condition)}"
            fail_if(compute(condition) < 0, BAD_SIZE, text, *map(names.__getitem__, shown))
        totals = [
            compute(x) for x in (self.workspace_bytes, *(x.nbytes for x in self._abi.parameters))
        ]
        for word in self._words:
            compute(word if type(word) is Size else 0)
        for total in totals:
            compute.overflows |= (total < 0) | (total > most)
        fail_if(compute.overflows, BAD_SIZE, "the sizes are too large")

    def _find_addresses(self, passed: Sequence[Value]) -> dict[Buffer, Value]:
        abi, context, addresses = self._abi, self._context, dict[Buffer, Value]()
        weights, state = context.find_weights(), context.find_state()
        for index, start in abi.offsets.items():
            base, at = (state, start - abi.state_start) if abi.is_state(index) else (weights, start)
            addresses[self._plan.plan.inputs[index]] = offset(base, at, uint8)
        for buffer, address, x in zip(self._passed, passed, abi.parameters, strict=True):
            alignment = real_of(x.port.dtype).itemsize
            context.require_memory(
                address.to(int64), x.port.name, alignment, self._compute(x.nbytes)
            )
            addresses.setdefault(buffer, address)
        for buffer in self._plan.constants:
            if buffer.content is not None:
                label = self._module.add_bytes(buffer.content.tobytes())
                addresses[buffer] = self._kernel.symbol(label.name)
        return addresses

    def _find_workspace(self) -> tuple[Value, Value]:
        """Its aligned start, and what to free."""
        kernel, context, size = self._kernel, self._context, self._compute(self.workspace_bytes)
        given, room = context.get(interface.WORKSPACE), context.get(interface.WORKSPACE_BYTES)
        text = f"workspace_bytes is {FIRST}, but these sizes need {SECOND}"
        context.fail_if(given.ne(0) & (room < size), BAD_MEMORY, text, room, size)
        allocated = Variable(kernel.constant(0, POINTER))
        text = f"there is no workspace, and these sizes need {FIRST} bytes"
        if self._abi.target.is_hosted:
            text = f"cannot allocate {FIRST} bytes"
            with kernel.when(given.eq(0)):
                allocated.set(kernel.call(kernel.symbol("malloc"), POINTER, size))
        start = given | allocated.get().to(int64)
        context.fail_if(start.eq(0), BAD_MEMORY, text, size)
        return (start + ALIGNMENT - 1 & -ALIGNMENT).to(POINTER), allocated.get()

    def _fill_table(self, frame: Value, addresses: dict[Buffer, Value]) -> Value:
        kernel, table, words = self._kernel, self._locate(frame, self._table_start), self._words
        template = self._module.add_words(list(map(self._link, words)))
        copy(table, kernel.symbol(template.name), 8 * len(words))
        varying = [at for at, word in enumerate(words) if type(word) is Size]
        formulas = {x: at for at, x in enumerate(dict.fromkeys(words[at] for at in varying))}
        values = self._store_all(list(formulas))
        pairs = kernel.table([(at, formulas[words[at]]) for at in varying], int32)
        for i in kernel.loop(0, 2 * len(varying), 2):
            at, which = (load(pairs, i + field, int32).to(int64) for field in range(2))
            store(table, at, load(values, which, int64))
        for word in range(vm.REGISTERS + vm.WORKSPACE):
            store(frame, word, kernel.index(builtin.HEADER * (word == vm.POSITION)))
        store(frame, vm.REGISTERS + vm.WORKSPACE, frame.to(int64))
        for buffer, register in self._plan.layout.registers.items():
            store(frame, vm.REGISTERS + register, addresses[buffer].to(int64))
            if buffer.tabulates:
                self._tabulate(addresses[buffer], buffer.tabulates)
        return table

    def _store_all(self, sizes: Sequence[Dim]) -> Value:
        values = self._kernel.local(8 * len(sizes))
        for at, size in enumerate(sizes):
            store(values, at, self._compute(size))
        return values

    def _tabulate(self, target: Value, loops: Sequence[tuple[Dim, Dim]]) -> None:
        """The offset of each step of nested loops. Each outer step copies the inner ones'."""
        store(target, 0, self._kernel.index(0))
        for at in reversed(range(len(loops))):
            stride, extent = map(self._compute, loops[at])
            done = self._compute(math.prod(n for _, n in loops[at + 1 :]))
            for i in self._kernel.loop(done, done * extent):
                store(target, i, load(target, i - done, int64) + stride)

    def _report_failure(self, frame: Value) -> None:
        checks = self._plan.checks
        texts = (
            f"{x.failure.message.format(index=FIRST, size=SECOND)}, at {locate(x.source)}"
            for x in checks
        )
        templates = self._module.add_words(list(map(self._support.add_text, texts)))
        number = load(frame, status.FAILED_CHECK, int64) - 1
        size = load(
            self._store_all([-1 if find_local(x.size) else x.size for x in checks]), number, int64
        )
        self._context.report(
            load(self._kernel.symbol(templates.name), number, POINTER),
            load(frame, status.BAD_INDEX, int64),
            select(size < 0, load(frame, status.BAD_SIZE, int64), size),
        )
