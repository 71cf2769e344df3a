"""Writing a plan as the table that the driver runs."""

import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

from pullback._codegen.cpu.calls import Call
from pullback._codegen.language import Kernel
from pullback._codegen.spec import EXTENT, SCRATCH, STATUS, Place
from pullback._ir.sizes import Dim, Size, defer, round_up
from pullback._loops.blocks import Launch, Part
from pullback._loops.ir import Buffer, Control, flattened
from pullback._loops.launches import SERIAL_WORK
from pullback._loops.memory import Arena, aligned
from pullback._runtime.cpu import vm
from pullback._runtime.cpu.extern import Prepared, is_routine, phases
from pullback._runtime.cpu.jit import codes_for

CALL_WORK = 256  # what a call costs beside its work
HOLDS_THE_GIL = 1 << 15  # work; releasing it would cost as much as running
PAGE = 4096


def _threads(most: int, blocks: int, work: int) -> int:
    return min(most, blocks) if work >= SERIAL_WORK else 1


class Layout:
    """Where everything lies. `arrays` are the buffers that Python passes, in order."""

    def __init__(
        self,
        steps: Sequence[Any],
        calls: dict[Launch, list[Call]],
        arrays: Sequence[Buffer],
        threads: int,
    ) -> None:
        self.steps, self.calls, self.most_threads = steps, calls, threads
        self.registers = {buffer: register for register, buffer in enumerate(arrays, vm.ARRAYS)}
        self.threads = {
            launch: defer(_threads, threads, launch.blocks, launch.work())
            if launch.blocks != 1
            else 1
            for launch in calls
        }
        self.own = {launch: self._own_memory(launch) for launch in calls}
        self.arena = Arena(steps, lambda launch: self.own[launch][None] * self.threads[launch])
        self.frame_bytes = aligned(8 * (vm.REGISTERS + vm.ARRAYS + len(arrays)))
        self.workspace_bytes = self.frame_bytes + self.arena.size

    def _own_memory(self, launch: Launch) -> dict[Any, Dim]:
        """The offsets within one thread's share of a launch. Under None, the size of that."""
        offsets: dict[Any, Dim] = {SCRATCH: 0}
        size = defer(aligned, defer(max, 0, *(c.scratch_bytes for c in self.calls[launch])))
        for call in self.calls[launch]:
            for base, _, _ in call.places:
                if base in launch.private and base not in offsets:
                    offsets[base] = size
                    size += defer(aligned, base.nbytes // launch.rows * launch.step)
        # Apart by pages, or one core's prefetcher would take lines that the other is writing.
        return offsets | {None: size if self.threads[launch] == 1 else defer(round_up, size, PAGE)}

    def address(self, buffer: Buffer) -> tuple[int, Dim]:
        """A register and an offset."""
        if buffer in self.registers:
            return self.registers[buffer], 0
        return vm.WORKSPACE, self.frame_bytes + self.arena.offsets[buffer]

    def place(self, launch: Launch, part: Part, place: Place) -> tuple[Dim, ...]:
        base, offset, stride = place
        steps = (
            0 if part.axis is None else part.nest.extents[part.axis] // launch.rows * launch.step
        )
        if base is EXTENT:
            assert part.axis is not None
            return vm.ZERO, steps, 0, 0, part.nest.extents[part.axis] - steps * launch.blocks
        if base is STATUS:
            return vm.WORKSPACE, 8 * vm.FAILED_CHECK, 0, 0, 0
        if base is None:
            return vm.ZERO, offset, stride * steps, 0, 0
        size, own = 1 if base is SCRATCH else base.dtype.itemsize, self.own[launch]
        if base in own:
            start = self.frame_bytes + self.arena.offsets[launch] + own[base]
            per_thread = 0 if launch.blocks == 1 else own[None]  # a routine's phases share theirs
            return vm.WORKSPACE, start + offset * size, 0, per_thread, 0
        register, start = self.address(base)
        per_block = base.nbytes // launch.blocks if base in part.partials else stride * steps * size
        return register, start + offset * size, per_block, 0, 0


class Table:
    """A kernel's `Code` stands among the `words` for its address.

    If `timed`, each launch is followed by a tick with its number in `layout.calls`, or -1.
    """

    def __init__(self, layout: Layout, donated: dict[Buffer, int], timed: bool = False) -> None:
        self.layout, self._donated = layout, donated
        self.numbers = (
            {launch: number for number, launch in enumerate(layout.calls)} if timed else {}
        )
        self.codes = codes_for(_kernels(layout))
        self.threads: list[Dim] = []  # of each launch
        self.first_writes: dict[int, int] = {}  # for each donated input, an instruction
        loops = any(isinstance(step, Control) for step in layout.steps)
        releases = loops or timed or defer(operator.gt, _work(layout.steps), HOLDS_THE_GIL)
        self.words = [releases, vm.HEADER]
        if timed:
            self._add(vm.TICK, -1)
        self._steps(layout.steps)
        self._add(vm.STOP)

    def _add(self, code: int, *operands: Dim) -> int:
        """Gives the position of the first operand."""
        self.words += (code, len(operands) + 2, *operands)
        return len(self.words) - len(operands)

    def _steps(self, steps: Sequence[Any]) -> None:
        for step in steps:
            for home in self._donated.keys() & {buffer.home for buffer in step.writes}:
                self.first_writes.setdefault(self._donated[home], len(self.words))
            if isinstance(step, Control):
                self._control(step)
            else:
                self._launch(step)

    def _control(self, control: Control) -> None:
        start = len(self.words)
        skip = self._add(vm.UNLESS, 0, *self.layout.address(control.test.home))
        self._steps(control.blocks[0])
        jump = self._add(
            vm.JUMP, start, defer(min, _work(control.blocks[0]) + CALL_WORK, vm.FUEL + 1)
        )
        self.words[skip] = len(self.words)
        if len(control.blocks) == 2:
            self._steps(control.blocks[1])
            self.words[jump] = len(self.words)

    def _launch(self, launch: Launch) -> None:
        pairs = list(zip(launch.parts, self.layout.calls[launch], strict=True))
        if is_routine(launch.parts[0].nest):
            ((part, call),) = pairs
            address = defer(Prepared.address, call.key)
            threads = defer(Prepared.threads, call.key, self.layout.most_threads)
            for first, count in phases(part.nest):
                phase = vm.ZERO, first, 1, 0, 0
                self._run([self._call(launch, part, call, address, phase)], threads, count)
        else:
            calls = [self._call(launch, *pair, self.codes[pair[1].key]) for pair in pairs]
            threads = 1 + (self.layout.threads[launch] - 1) * launch.wanted
            self._run(calls, threads, launch.blocks * launch.wanted)
        if self.numbers:
            self._add(vm.TICK, (self.numbers[launch] + 1) * launch.wanted - 1)

    def _run(self, calls: list[list[Dim]], threads: Dim, blocks: Dim) -> None:
        if blocks == len(calls) == 1:
            self._add(vm.CALL, *calls[0])
        else:
            self.threads.append(threads)
            self._add(vm.LAUNCH, threads, blocks, *chain(*calls))

    def _call(
        self, launch: Launch, part: Part, call: Call, address: Dim, *more: tuple[Dim, ...]
    ) -> list[Dim]:
        places = [*(self.layout.place(launch, part, place) for place in call.places), *more]
        assert len(places) <= vm.MAX_PLACES
        words = [*chain(*places), *call.facts]
        return [vm.CALL_HEAD + len(words), address, len(places), *words]


def _kernels(layout: Layout) -> dict[Hashable, Callable[[], Kernel]]:
    """All that can be compiled side by side now, the slowest first."""
    kernels: dict[Hashable, Callable[[], Kernel]] = {}
    for call in sorted(chain(*layout.calls.values()), key=lambda call: not call.scratch_bytes):
        if type(call.key) is not Size:  # that is a routine, whose code its sizes will decide
            kernels[call.key.key if isinstance(call.key, Prepared) else call.key] = call.kernel
    return kernels


def _work(steps: Sequence[Any]) -> Dim:
    return sum(launch.work() + CALL_WORK for launch in flattened(steps))
