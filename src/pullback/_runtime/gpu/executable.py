"""Running a program's steps on a GPU. Python runs the loops and branches, and queues the rest."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen.gpu.dispatch import ROUND, Dispatch
from pullback._codegen.spec import STATUS
from pullback._codegen.workgroups import BAD_INDEX, CUT_SHORT, FAILED_CHECK, STATUS_WORDS
from pullback._ir.formulas import offsets
from pullback._ir.loop_ops import ATTEND
from pullback._ir.program import Program
from pullback._ir.sizes import Sizes, substitute
from pullback._loops.ir import Buffer, Nest
from pullback._loops.printer import summarize
from pullback._loops.stages import Control
from pullback._runtime import profiling
from pullback._runtime.gpu.device import (
    CommandList,
    Device,
    DeviceBuffer,
    LibraryCall,
    QueuedKernel,
)
from pullback._runtime.gpu.steps import Steps, steps_of
from pullback._runtime.transaction import Transaction
from pullback._support import interrupts
from pullback._support.devices import Resident
from pullback._support.dtypes import bool_, int64


class _Stretch(NamedTuple):
    """Steps that are queued together."""

    batch: CommandList
    nests: list[Nest]  # of each launch
    waits: bool  # whether it is a library call, which waits for the GPU


class _HostControl(NamedTuple):
    test: int
    blocks: list[list[Any]]  # one for a loop


class _Commit(NamedTuple):
    """A run that has started to overwrite its inputs. Only a fault of the GPU stops it now."""

    arrays: list[Any]

    def has_written(self, index: int) -> bool:
        return type(self.arrays[index]) is Resident  # any other was copied to the GPU

    def can_resume(self, error: BaseException) -> bool:
        return False

    def resume(self) -> list[Any]:
        raise NotImplementedError


class GpuExecutable:
    """Steps with their sizes filled in."""

    def __init__(self, steps: Steps, sizes: Sizes) -> None:
        self._steps, self._sizes, self._device = steps, sizes, steps.device
        self._fresh = [substitute(type_, sizes) for type_ in steps.fresh.values()]
        self._scratch = [(substitute(b.size, sizes), b.dtype) for b in steps.scratch]
        self._constants = [
            self._device.upload(
                offsets(substitute(b.tabulates, sizes)) if b.tabulates else b.content
            )
            for b in steps.constants
        ]
        self._outputs = [steps.slots[buffer] - 1 for buffer in steps.plan.outputs]
        self._parts = self._group(steps.steps[: steps.first_commit])
        self._commit = self._group(steps.steps[steps.first_commit :])

    def _group(self, steps: Sequence[Any]) -> list[Any]:
        parts: list[Any] = []
        for step in steps:
            if isinstance(step, Control):
                test = self._steps.slots[step.test.home]
                parts.append(_HostControl(test, list(map(self._group, step.blocks))))
                continue
            waits = isinstance(step, LibraryCall) and step.waits
            last = parts[-1] if parts and type(parts[-1]) is _Stretch else None
            if last is None or waits or last.waits:
                parts.append(last := _Stretch(CommandList([]), [], waits))
            launches = self._launches(step)
            last.batch.launches += launches
            last.nests.extend([step.nest] * len(launches))
        return parts

    def _launches(self, step: Dispatch | LibraryCall) -> list[QueuedKernel]:
        constants = substitute(tuple(step.constants), self._sizes)
        slots = [self._steps.slots[buffer] for buffer in step.buffers()]
        if isinstance(step, LibraryCall):
            return [QueuedKernel(step.run, None, slots, [], constants)]
        nest, code = step.nest, self._device.code(step)
        results, size = substitute((nest.parallel_size, nest.size), self._sizes)
        groups, rounds = substitute((step.groups, step.rounds), self._sizes)
        if not nest.find(ATTEND):
            self._device.check_size(max(results, size // results))

        def locate(base: Any, offset: Any, turn: int) -> tuple[int | None, int]:
            if isinstance(base, Buffer):
                start = substitute(offset, self._sizes) * base.dtype.itemsize
                return self._steps.slots[base], start
            if base is STATUS:
                return 0, 0
            return None, turn if base is ROUND else substitute(offset, self._sizes)

        return [
            QueuedKernel(
                code, groups, slots, [locate(*p[:2], turn) for p in step.dynamics], constants
            )
            for turn in range(rounds)
        ]

    def run(self, arrays: list[Any]) -> list[Any]:
        device = self._device
        if type(arrays) is Transaction:
            at_risk = [i for i in self._steps.plan.at_risk if type(arrays[i]) is Resident]
            arrays.begin(at_risk, can_resume=False)
        residents = [*map(device.upload, arrays), *(device.empty(*type_) for type_ in self._fresh)]
        scratch = [device.allocate(*pair) for pair in self._scratch]
        memories = (x.memory for x in (device.status, *residents, *self._constants))
        blocks = [memory.block for memory in (*memories, *scratch)]
        results: list[Any] = [residents[index] for index in self._outputs]
        with device.lock:
            try:
                self._run_checked(self._parts, blocks)
                if self._commit and type(arrays) is Transaction:
                    with interrupts.defer_signals():
                        arrays.progress = _Commit(arrays)
                        self._run_checked(self._commit, blocks)
                        arrays.results, arrays.progress = results, None
            except BaseException:
                device.write(blocks[0], np.zeros(STATUS_WORDS, int64))
                raise
        return results

    def _run_checked(self, parts: list[Any], blocks: list[DeviceBuffer]) -> None:
        if parts:
            self._run(parts, blocks)
            self._check()

    def _run(self, parts: list[Any], blocks: list[DeviceBuffer]) -> None:
        for part in parts:
            if type(part) is _HostControl:
                if len(part.blocks) == 2:
                    self._run(part.blocks[not self._holds(blocks[part.test])], blocks)
                while len(part.blocks) == 1 and self._holds(blocks[part.test]):
                    self._run(part.blocks[0], blocks)
            elif part.waits:
                self._check()
                ((run, _, slots, _, constants),) = part.batch.launches
                run([blocks[slot] for slot in slots], constants)
            elif profiling.active:
                self._time(part, blocks)
            else:
                self._device.launch(part.batch, blocks)

    def _holds(self, test: DeviceBuffer) -> bool:
        self._check()
        self._device.read(test, flag := np.empty(1, bool_))
        return bool(flag[0])

    def _check(self) -> None:
        """It waits for the GPU, so only where something may have failed."""
        if not (self._steps.checks or self._device.cuts_loops):
            return
        status = self._device.download(self._device.status)
        if status[CUT_SHORT]:
            raise RuntimeError(
                f"{self._device.description} stops a thread's loops after 65,535 steps, and this "
                'computation needs more. Move its tensors with x.to_device("cpu").'
            )
        if failed := int(status[FAILED_CHECK]):
            size, _, failure, source = self._steps.checks[failed - 1]
            raise failure.error(int(status[BAD_INDEX]), substitute(size, self._sizes), source)

    def _time(self, part: _Stretch, blocks: list[DeviceBuffer]) -> None:
        device = self._device
        device.wait()
        for launch, nest in zip(part.batch.launches, part.nests, strict=True):
            start = time.perf_counter_ns()
            device.launch(CommandList([launch]), blocks)
            device.wait()
            source = str(next(iter(nest.sources)))
            profiling.record(summarize(nest, self._sizes), source, time.perf_counter_ns() - start)


def for_sizes(
    program: Program, sizes: Sizes, reuse: tuple[tuple[int, int], ...], device: Device
) -> Callable[[list[Any]], list[Any]] | None:
    if device.needs_sizes(program):
        return None
    steps = steps_of(program, reuse, device)
    return GpuExecutable(steps, sizes).run if steps.covers(sizes) else None
