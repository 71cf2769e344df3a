"""Writing a plan as the table that the VM runs."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

from pullback._codegen.cpu.calls import KernelCall
from pullback._codegen.language import Kernel
from pullback._codegen.spec import EXTENT, SCRATCH, SHARD, STATUS, Dynamic
from pullback._codegen.status import FAILED_CHECK
from pullback._ir.local_sizes import (
    ADD,
    MULTIPLY,
    find_local,
    find_worst,
    fold_formula,
    make_native,
)
from pullback._ir.sizes import Dim, Name, Size, defer, round_up
from pullback._loops import cost, tuning
from pullback._loops.ir import Buffer
from pullback._loops.memory import align, assign_offsets, find_lifetimes
from pullback._loops.parts import Launch, Part
from pullback._loops.routines import Routine
from pullback._loops.schedule import MAX_GRID_RANK, Opt
from pullback._loops.stages import Control, leaves
from pullback._runtime.cpu import builtin, vm
from pullback._runtime.cpu.extern import BoundCall, find_symbol, list_phases

PAGE = 4096


def _count_threads(most: int, blocks: int, work: int) -> int:
    return min(most, blocks) if work >= tuning.SERIAL_WORK else 1


class MemoryLayout:
    """Where everything lies. `arrays` are the buffers that the host passes, in order."""

    def __init__(
        self,
        steps: Sequence[Any],
        calls: dict[Launch, list[KernelCall]],
        arrays: Sequence[Buffer],
        threads: int,
    ) -> None:
        self.steps, self.calls, self.most_threads = steps, calls, threads
        self.registers: dict[Any, int] = {x: at for at, x in enumerate(arrays, vm.ARRAYS)}
        self.threads = {
            launch: make_native(defer(_count_threads, threads, launch.blocks, launch.work()))
            if launch.blocks != 1
            else 1
            for launch in calls
        }
        self.own = {launch: self._own_memory(launch) for launch in calls}
        events = find_lifetimes(steps, lambda launch: self.own[launch][None] != 0)
        self.offsets, size = assign_offsets(events, self._count_bytes)
        self.frame_bytes = align(8 * (vm.REGISTERS + vm.ARRAYS + len(arrays)))
        self.workspace_bytes = self.frame_bytes + size

    def _count_bytes(self, owner: Buffer | Launch) -> Dim:
        is_buffer = isinstance(owner, Buffer)
        return owner.nbytes if is_buffer else self.own[owner][None] * self.threads[owner]  # type: ignore[union-attr, index]

    def _own_memory(self, launch: Launch) -> dict[Any, Dim]:
        """The offsets within one thread's share of a launch. Under None, the size of that."""
        offsets: dict[Any, Dim] = {SCRATCH: 0}
        size = make_native(
            defer(align, defer(max, 0, *(c.scratch_bytes for c in self.calls[launch])))
        )
        for buffer, nbytes in launch.private.items():
            offsets[buffer] = size
            size += defer(align, nbytes)
        # Apart by pages, or one core's prefetcher would take lines that the other is writing.
        return offsets | {None: size if self.threads[launch] == 1 else defer(round_up, size, PAGE)}

    def address(self, buffer: Buffer) -> tuple[int, Dim]:
        """A register and an offset."""
        if buffer in self.registers:
            return self.registers[buffer], 0
        return vm.WORKSPACE, self.frame_bytes + self.offsets[buffer]

    def encode(self, launch: Launch, part: Part | None, dynamic: Dynamic) -> list[Dim]:
        """The words of a dynamic argument; see `vm.py`."""
        (base, offset, strides, last), grid = dynamic, part.grid if part else ()
        moves = [stride * x.arg for stride, x in zip(strides, grid, strict=False)]
        moves += [0] * (MAX_GRID_RANK - len(moves))
        if part and base is EXTENT:
            _, axis, step = grid[offset]
            moves[offset] = -step
            return [vm.ZERO, part.nest.extents[axis or 0], 0, *moves, step]
        if base is STATUS:
            return [vm.WORKSPACE, 8 * FAILED_CHECK, 0, *moves, vm.NO_LIMIT]
        if base is SHARD:
            moves[0] = 1
        if base is None or base is SHARD:
            return [vm.ZERO, offset, 0, *moves, vm.NO_LIMIT]
        size, own = 1 if base is SCRATCH else base.dtype.itemsize, self.own[launch]
        if base in own:
            start = self.frame_bytes + self.offsets[launch] + own[base] + offset * size
            return [vm.WORKSPACE, start, own[None], *[0] * MAX_GRID_RANK, vm.NO_LIMIT]
        if part and base in part.partials:
            moves[[x.opt for x in grid].index(Opt.PRIVATIZE)] = part.nest.parallel_size
        register, start = self.address(base)
        limit = vm.NO_LIMIT if last is None else start + last * size
        return [register, start + offset * size, 0, *(x * size for x in moves), limit]


class Table:
    """Among its `words`, the kernels' `codes` and extern calls' symbols stand for addresses.

    If `timed`, each launch is followed by a tick with its number in `layout.calls`, or -1.
    """

    def __init__(
        self,
        layout: MemoryLayout,
        donated: dict[Buffer, int],
        codes: Mapping[Hashable, Any],
        timed: bool = False,
    ) -> None:
        self.layout, self._donated, self.codes = layout, donated, codes
        self.numbers = (
            {launch: number for number, launch in enumerate(layout.calls)} if timed else {}
        )
        self.threads: list[Dim] = []  # of each launch
        self.first_writes: dict[int, int] = {}  # for each donated input, an instruction
        self.is_patched = False
        loops = any(isinstance(x, Control) or getattr(x, "suspends", False) for x in layout.steps)
        # Releasing the GIL would cost a small plan as much as running it.
        is_long = loops or defer(operator.gt, _sum_work(layout.steps), tuning.BLOCK_WORK // 2)
        self.words: list[Any] = [timed or is_long, builtin.HEADER, 0]
        if timed:
            self._add(vm.TICK, -1)
        self._steps(layout.steps)
        self._add(vm.STOP)

    def _add(self, code: int, *operands: Any, needs: Mapping[Name, Buffer] = {}) -> int:
        """Gives the position of the first operand. Local names among those are in `needs`."""
        words, patches = list(operands), {}
        for at, word in enumerate(operands if needs else ()):
            words[at] = make_native(word)
            if find_local(words[at]):
                formula = fold_formula(word, lambda leaf: leaf, lambda *parts: parts)
                words[at], patches[at] = 0, self._compute(formula, needs)
        return self._append(code, words, patches)

    def _append(self, code: int, words: Sequence[Any], patches: Mapping[int, int]) -> int:
        """`patches` has, for some words, the instruction that fills each in."""
        first = len(self.words) + 2
        self.words += (code, len(words) + 2, *words)
        for at, patch in patches.items():
            self.words[patch], self.is_patched = first + at, True
        return first

    def _compute(self, formula: Any, needs: Mapping[Name, Buffer]) -> int:
        """Add the instructions for a formula. Gives the word that says where its value goes."""
        factor, addend, name = 1, 0, formula
        if type(name) is tuple and name[0] == ADD and type(name[1]) not in (tuple, Name):
            _, addend, name = name
        if type(name) is tuple and name[0] == MULTIPLY and type(name[1]) not in (tuple, Name):
            _, factor, name = name
        if type(name) is Name:
            return self._add(vm.FETCH, 0, *self.layout.address(needs[name].home), factor, addend)
        inner = {at: x for at, x in enumerate(formula, 1) if type(x) in (tuple, Name)}
        patches = {at: self._compute(x, needs) for at, x in inner.items()}
        words = [0 if at in inner else x for at, x in enumerate((0, *formula))]
        return self._append(vm.COMPUTE, words, patches)

    def _steps(self, steps: Sequence[Any]) -> None:
        for step in steps:
            for home in self._donated.keys() & {buffer.home for buffer in step.writes}:
                self.first_writes.setdefault(self._donated[home], len(self.words))
            if isinstance(step, Control):
                self._control(step)
                continue
            (self._extern if step.is_extern else self._launch)(step)
            if self.numbers:
                self._add(vm.TICK, (self.numbers[step] + 1) * step.wanted - 1, needs=step.needs)

    def _control(self, control: Control) -> None:
        test = self.layout.address(control.test.home)
        if control.count is None:
            start, exits = len(self.words), [self._add(vm.UNLESS, 0, *test)]
        else:
            exits = [self._add(vm.NEXT, 0, *test, control.count, 0, needs=control.needs)]
            start = len(self.words)
        self._steps(control.blocks[0])
        if control.count is not None:
            exits.append(self._add(vm.NEXT, 0, *test, control.count, 1, needs=control.needs))
        fuel = defer(min, find_worst(_sum_work(control.blocks[0])) + cost.CALL, tuning.FUEL + 1)
        jump = self._add(vm.JUMP, start, fuel)
        for at in exits:
            self.words[at] = len(self.words)
        if not control.is_loop:
            self._steps(control.blocks[1])
            self.words[jump] = len(self.words)

    def _launch(self, launch: Launch) -> None:
        parts = [None] if isinstance(launch, Routine) else launch.parts
        calls = [
            (
                self.codes[call.key],
                [self.layout.encode(launch, part, x) for x in call.dynamics],
                call.constants,
            )
            for part, call in zip(parts, self.layout.calls[launch], strict=True)
        ]
        threads = 1 + (self.layout.threads[launch] - 1) * launch.wanted
        self._run(calls, threads, launch.blocks * launch.wanted, launch.counts[1:], launch.needs)

    def _extern(self, launch: Launch) -> None:
        """Its last two arguments are its phase, and its block."""
        (part,), (call,) = launch.parts, self.layout.calls[launch]
        arguments = [self.layout.encode(launch, part, x) for x in call.dynamics]
        address, constants = (find_symbol(call.key, name) for name in ("code", "constants"))
        for phase, count in list_phases(part.nest):
            if has_blocks := count is None:
                count = defer(BoundCall.count_blocks, call.key, phase)
                threads = defer(min, self.layout.threads[launch], count)
            else:
                threads = count > 1 and defer(
                    BoundCall.count_threads, call.key, self.layout.most_threads
                )
                arguments[1] = [*arguments[1][:2], 0, *arguments[1][3:]]  # one matrix, one scratch
            steps = (phase, not has_blocks), (0, has_blocks)
            more = ([vm.ZERO, start, 0, int(step), 0, 0, vm.NO_LIMIT] for start, step in steps)
            if count != 0:
                self._run([(address, [*arguments, *more], [constants])], threads or 1, count, ())
            arguments[1] = self.layout.encode(launch, part, call.dynamics[1])

    def _run(
        self,
        calls: list[Any],
        threads: Dim,
        blocks: Dim,
        sides: Sequence[Dim],
        needs: Mapping[Name, Buffer] = {},
    ) -> None:
        alone, words = blocks == len(calls) == 1, list[Any]()
        for address, dynamics, constants in calls:
            assert len(dynamics) <= vm.MAX_DYNAMICS
            own = [*chain(*(x[:2] if alone else x for x in dynamics)), *constants]
            words += vm.CALL_HEAD + len(own), address, len(dynamics), *own
        if alone:
            self._add(vm.CALL, *words, needs=needs)
        else:
            self.threads.append(find_worst(threads))
            self._add(vm.LAUNCH, threads, blocks, *(*sides, 1, 1)[:2], *words, needs=needs)


def list_kernels(layout: MemoryLayout) -> dict[Hashable, Callable[[], Kernel]]:
    """All that can be compiled side by side now, the slowest first."""
    kernels: dict[Hashable, Callable[[], Kernel]] = {}
    for call in sorted(chain(*layout.calls.values()), key=lambda call: not call.scratch_bytes):
        if type(call.key) is not Size:  # that is an extern call, whose code its sizes will decide
            kernels[call.key.key if isinstance(call.key, BoundCall) else call.key] = call.kernel
    return kernels


def _sum_work(steps: Sequence[Any]) -> Dim:
    return sum(launch.work() + cost.CALL for launch in leaves(steps))
