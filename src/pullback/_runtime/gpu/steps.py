"""A program as steps for a GPU, for all values of its sizes, and the memory that they share."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from pullback._codegen.gpu.legalize import legalize
from pullback._codegen.gpu.scheduler import GpuScheduler
from pullback._ir.formulas import Evaluator
from pullback._ir.loop_ops import EXTERN, Bounds
from pullback._ir.node import Step
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.sizes import Sizes, none_empty
from pullback._loops.ir import Nest, Stage, extern_of
from pullback._loops.memory import assign_allocations, find_lifetimes
from pullback._loops.plan import find_symbolic_sizes, make_plan
from pullback._loops.stages import Control, Pieces, leaves
from pullback._primitives.masks import cut
from pullback._runtime.gpu.device import Device, DeviceBuffer, LibraryCall


class Steps:
    """Each buffer has a slot: the status, the inputs, the new outputs, constants, and the rest."""

    def __init__(self, program: Program, reuse: Sequence[tuple[int, int]], device: Device) -> None:
        self.device, self.checks = device, list[Bounds]()
        program = legalize(program, device.machine, device.replacement)
        with none_empty(sizes := find_symbolic_sizes(program)):
            self.plan = make_plan(program, reuse, device.machine, list)
            early, late = cut(self.plan.steps, self._find_commit(reuse))
            self.steps = self._schedule(early)
            self.first_commit = len(self.steps)  # nothing fails from here on, and Ctrl-C waits
            self.steps += self._schedule(late)
        self._sizes, inputs = Evaluator(sizes), self.plan.inputs
        results = zip(self.plan.outputs, program.results, strict=True)
        self.fresh = {buffer: type_ for buffer, type_ in results if buffer not in inputs}
        touched = {b: None for step in leaves(self.steps) for b in step.buffers()}
        self.constants = [b for b in touched if b.content is not None or b.tabulates]
        self.slots = {b: n for n, b in enumerate([*inputs, *self.fresh, *self.constants], 1)}
        events = find_lifetimes(self.steps, lambda _: False)
        firsts = assign_allocations(events, lambda x: x.size * device.width(x.dtype))
        self.scratch = list(dict.fromkeys(firsts.values()))
        self.slots |= {buffer: n for n, buffer in enumerate(self.scratch, 1 + len(self.slots))}
        self.slots |= {buffer: self.slots[first] for buffer, first in firsts.items()}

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

    def _schedule(self, stages: Sequence[Stage]) -> list[Any]:
        schedule, steps = GpuScheduler(self.device.machine, self.checks), list[Any]()
        for stage in chain(*(x.nests if isinstance(x, Pieces) else [x] for x in stages)):
            if isinstance(stage, Control):
                stage.blocks = list(map(self._schedule, stage.blocks))
                steps.append(stage)
                continue
            assert isinstance(stage, Nest)
            if (found := self.device.library_calls(stage, schedule)) is not None:
                steps += found
            else:
                steps += [self._on_host(stage)] if stage.find(EXTERN) else schedule(stage)
        return steps

    def _on_host(self, nest: Nest) -> LibraryCall:
        step, inputs, buffers = extern_of(nest)
        if not step.op.on_host:  # type: ignore[attr-defined]
            name = step.op.name.removeprefix("lapack_")
            raise NotImplementedError(
                f"{name} does not run on {self.device.name}, at {step.source.quote()}\nMove the "
                'tensor with x.to_device("cpu"), and the result back.'
            )
        run = partial(_run_on_host, self.device, step)
        return LibraryCall(nest, buffers, [inputs, step.shape, step.params], run, waits=True)


def _run_on_host(
    device: Device, step: Step, blocks: list[DeviceBuffer], constants: Sequence[Any]
) -> None:
    inputs, results, params = constants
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


@memoize_on_program
def steps_of(program: Program, reuse: tuple[tuple[int, int], ...], device: Device) -> Steps:
    return Steps(program, reuse, device)
