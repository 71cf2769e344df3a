"""A program as steps for a GPU, for all values of its sizes, and the memory that they share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback._codegen.cpu.custom_kernel import use_of
from pullback._codegen.gpu.custom_kernel import pointwise
from pullback._codegen.gpu.legalize import prepared
from pullback._codegen.gpu.scheduler import Scheduler
from pullback._codegen.spec import Check
from pullback._ir.formulas import Evaluator
from pullback._ir.node import Step
from pullback._ir.program import Program, derived
from pullback._ir.sizes import Sizes, none_empty
from pullback._loops.ir import Buffer, Control, Nest, Stage, flattened, routine_of
from pullback._loops.plan import Grouping, plan, symbolic_sizes
from pullback._primitives.masks import cut
from pullback._runtime.gpu.device import Device, DeviceBuffer, LibraryCall


class Steps:
    """Each buffer has a slot: the status, the inputs, the new outputs, constants, and the rest."""

    def __init__(self, program: Program, reuse: Sequence[tuple[int, int]], device: Device) -> None:
        self.device, self.checks = device, list[Check]()
        program = prepared(program, device.limits, device.replacement)
        with none_empty(sizes := symbolic_sizes(program)):
            self.plan = plan(program, reuse, Grouping(list, device.limits.most_loads))
            early, late = cut(self.plan.steps, self._find_commit(reuse))
            self.steps = self._scheduled(early)
            self.first_commit = len(self.steps)  # nothing fails from here on, and Ctrl-C waits
            self.steps += self._scheduled(late)
        self._sizes, inputs = Evaluator(sizes), self.plan.inputs
        results = zip(self.plan.outputs, program.results, strict=True)
        self.fresh = {buffer: type_ for buffer, type_ in results if buffer not in inputs}
        touched = {b: None for step in flattened(self.steps) for b in step.buffers()}
        self.constants = [b for b in touched if b.content is not None or b.tabulates]
        self.slots = {b: n for n, b in enumerate([*inputs, *self.fresh, *self.constants], 1)}
        self.scratch: list[Buffer] = []
        self._share_slots()

    def covers(self, sizes: Sizes) -> bool:
        """Kernels never have to think of empty tensors."""
        return min(self._sizes(sizes)[0], default=1) > 0

    def _find_commit(self, reuse: Sequence[tuple[int, int]]) -> int:
        """The first stage that overwrites an input which is not saved.

        Where nothing can fail, all stages count, so that they are queued as one batch.
        """
        stages, inputs = self.plan.steps, self.plan.inputs
        unsaved = {inputs[index] for index, _ in reuse if index not in self.plan.at_risk}
        if unsaved and not any(stage.may_fail for stage in stages):
            return 0
        return next((at for at, stage in enumerate(stages) if stage.writes & unsaved), len(stages))

    def _scheduled(self, stages: Sequence[Stage]) -> list[Any]:
        schedule, steps = Scheduler(self.device.limits, self.checks), list[Any]()
        for stage in stages:
            if isinstance(stage, Control):
                stage.blocks = list(map(self._scheduled, stage.blocks))
                steps.append(stage)
                continue
            assert isinstance(stage, Nest)
            if use_of(stage):
                steps.append(pointwise(stage, self.device.limits, self.checks))
            elif (found := self.device.library_calls(stage, schedule)) is not None:
                steps += found
            else:
                steps += [self._on_host(stage)] if stage.of_kind("routine") else schedule(stage)
        return steps

    def _on_host(self, nest: Nest) -> LibraryCall:
        step, inputs, buffers = routine_of(nest)
        if not step.op.on_host:  # type: ignore[attr-defined]
            name = step.op.name.removeprefix("lapack_")
            raise NotImplementedError(
                f"{name} does not run on {self.device.name}, at {step.source.quoted()}\nMove the "
                'tensor with x.to_device("cpu"), and the result back.'
            )
        run = partial(_run_on_host, self.device, step)
        return LibraryCall(nest, buffers, [inputs, step.shape, step.params], run, waits=True)

    def _share_slots(self) -> None:
        """A buffer takes the slot of a dead one of its size. All in a loop live through it."""
        touched = list(map(_touched, self.steps))
        last = {buffer: at for at, buffers in enumerate(touched) for buffer in buffers}
        given, spare = set(self.slots), defaultdict[Any, list[int]](list)

        def kind(buffer: Buffer) -> Any:
            return buffer.size * self.device.width(buffer.dtype)

        for at, buffers in enumerate(touched):
            for buffer in (b for b in buffers if b not in self.slots):
                if not spare[kind(buffer)]:
                    self.scratch.append(buffer)
                    spare[kind(buffer)].append(len(given) + len(self.scratch))
                self.slots[buffer] = spare[kind(buffer)].pop()
            for buffer in (b for b in buffers if last[b] == at and b not in given):
                spare[kind(buffer)].append(self.slots[buffer])


def _touched(step: Any) -> dict[Buffer, None]:
    if not isinstance(step, Control):
        return dict.fromkeys(step.buffers())
    inner = (buffer for block in step.blocks for each in block for buffer in _touched(each))
    return dict.fromkeys([step.test.home, *step.reads, *step.writes, *inner])


def _run_on_host(
    device: Device, step: Step, blocks: list[DeviceBuffer], facts: Sequence[Any]
) -> None:
    inputs, results, params = facts
    arrays = [np.empty(*type_) for type_ in inputs]
    for block, array in zip(blocks, arrays, strict=False):
        if array.size:
            device.read(block, array)
    function: Callable[..., Any] = step.op.numpy(step._replace(shape=results, params=params))
    with np.errstate(all="ignore"):
        values = function(*arrays)
    for block, value, (_, dtype) in zip(blocks[len(inputs) :], values, results, strict=True):
        if np.size(value):
            device.write(block, np.ascontiguousarray(value, dtype))


@derived
def steps_of(program: Program, reuse: tuple[tuple[int, int], ...], device: Device) -> Steps:
    return Steps(program, reuse, device)
