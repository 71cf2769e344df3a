"""Extern calls. A plan holds only their descriptions, and binds them to libraries when it loads."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen.language import NAME, POINTER, Kernel, load, store
from pullback._ir.loop_ops import EXTERN, Invocation
from pullback._ir.node import Params, Step
from pullback._ir.sizes import Shape, Size, defer
from pullback._loops.ir import Nest
from pullback._loops.machine import Machine
from pullback._primitives.extern import DecomposableCall
from pullback._primitives.fourier import Fourier
from pullback._primitives.quantized import QUANTIZED_CALL
from pullback._primitives.sparse import SPARSE_CALL
from pullback._runtime.cpu import callbacks, lapack, vm
from pullback._runtime.cpu.execution_plan import StaleError
from pullback._runtime.cpu.jit import MachineCode, code_for
from pullback._runtime.cpu.native import FIRST, LAST, Native
from pullback._support.dtypes import int64


def _load_fft() -> Any:
    from pullback._runtime.cpu.fft import planning  # few programs need it

    return planning


def has_native(step: Step) -> bool:
    return step.op in lapack.RECIPES or isinstance(step.op, Fourier | DecomposableCall)


def make_native(invocation: Invocation, machine: Machine) -> Native | None:
    if isinstance(invocation.step.op, Fourier):
        return _load_fft().make_native(invocation, machine)  # type: ignore[no-any-return]
    if invocation.step.op is SPARSE_CALL:
        from pullback._runtime.cpu import sparse

        return sparse.make_native(invocation, machine)
    if invocation.step.op is QUANTIZED_CALL:
        from pullback._runtime.cpu import quantized

        return quantized.make_native(invocation, machine)
    if invocation.step.op not in lapack.RECIPES:
        return None
    from pullback._runtime.cpu import elimination, stacks

    return (
        stacks.make_native(invocation, machine)
        or elimination.make_native(invocation, machine)
        or lapack.make_native(invocation, machine)
    )


def list_phases(nest: Nest) -> list[tuple[int, int | None]]:
    """For each turn of a call, its first phase and how many run side by side. That is None for
    a turn that has blocks.
    """
    step = nest.find(EXTERN)[0].attr.step
    if isinstance(step.op, Fourier):
        return [(phase, None) for phase in range(_load_fft().count_turns(step))]
    if step.op in (SPARSE_CALL, QUANTIZED_CALL):
        return [(0, None), (1, None)]
    if step.op not in lapack.RECIPES:
        return [(0, 1)]
    pairs = [(1 + 2 * at, 2) for at in range(lapack.count_phase_pairs(step))]
    return [(FIRST, 1), (0, None), *pairs, *[(1 + 2 * len(pairs), 1)] * bool(pairs), (LAST, 1)]


class BoundCall:
    """An extern call at known sizes, which also decide whether it is native. It must stay alive."""

    def __init__(
        self, step: Step, params: Params, inputs: Shape, results: Shape, machine: Machine
    ) -> None:
        self._description, self._machine = (step, params, inputs, results, machine), machine
        self._invocation = Invocation(step._replace(params=params, shape=results), inputs)
        empty = any(0 in shape for shape, _ in (*inputs, *results))
        self.native = None if empty else make_native(self._invocation, machine)
        self._arrays = len(inputs) + len(results)
        self.key: Hashable = self.native.key if self.native else ("python", self._arrays)
        self._code: MachineCode | None = None
        words = self.native.constants if self.native else callbacks.register(self._invocation)
        self._constants = np.array(words, int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind_again, (self._description, self.count_scratch())

    def count_scratch(self) -> int:
        return self.native.scratch_bytes if self.native else 8

    def count_shared(self) -> int:
        return max(self.native.shared_bytes if self.native else 0, 8)

    def count_blocks(self, phase: int | None = None) -> int:
        """By default, the most of any phase."""
        blocks = self.native.blocks if self.native else [1]
        return max(blocks) if phase is None else sum(blocks[phase : phase + 1])

    def count_threads(self, most: int) -> int:
        return min(most, self.native.threads) if self.native else 1

    def find(self, name: str) -> int:
        """The address of its "code", or of its "constants"."""
        if name == "constants":
            return self._constants.ctypes.data
        self._code = self._code or code_for(self.key, self.write)
        return self._code.address

    def write(self) -> Kernel:
        kernel = Kernel(NAME, [POINTER, POINTER])
        kernel.vector_bytes, kernel.fma_bytes = self._machine.vector_bytes, self._machine.fma_bytes
        dynamics, constants = kernel.parameters[0], load(kernel.parameters[1], 0, POINTER)
        phase, block = (load(dynamics, at + self._arrays, int64) for at in (3, 4))
        if self.native:
            scratch, *arrays = (load(dynamics, 1 + i, POINTER) for i in range(2 + self._arrays))
            self.native.write(arrays, constants, scratch, phase, block)
        else:
            with kernel.when(phase.eq(0)):
                status = load(dynamics, 0, POINTER)
                store(status, 0, kernel.index(vm.HOST_FAILED))  # until Python says otherwise
                kernel.call(load(constants, 0, int64), None, load(constants, 1, int64), dynamics)
        return kernel


def _bind_again(description: tuple[Any, ...], scratch_bytes: int) -> BoundCall:
    if (call := BoundCall(*description)).count_scratch() != scratch_bytes:
        raise StaleError
    return call


class Symbol(NamedTuple):
    """An address that differs from process to process."""

    call: BoundCall
    name: str

    @property
    def address(self) -> int:
        return self.call.find(self.name)


def find_symbol(call: Any, name: str) -> Any:
    """`call` is a `BoundCall`, or a size that stands for one."""
    return defer(BoundCall.find, call, name) if type(call) is Size else Symbol(call, name)
