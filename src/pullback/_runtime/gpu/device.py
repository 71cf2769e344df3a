"""What a GPU's back end has to provide, and the memory pool that they all use."""

from __future__ import annotations

import gc
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen.gpu.dispatch import Dispatch
from pullback._codegen.workgroups import STATUS_WORDS
from pullback._ir.node import Node, Step
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, names_in
from pullback._loops.ir import Buffer, Nest
from pullback._loops.machine import Machine
from pullback._primitives.fourier import Fourier
from pullback._primitives.fourier_matmuls import replace_transform
from pullback._runtime import profiling
from pullback._support import forking, memory
from pullback._support.cache import Cache
from pullback._support.devices import Resident
from pullback._support.dtypes import Array, DType, canonical, int64
from pullback._support.interrupts import FINALIZER

MAX_KERNELS = 2048  # kept for reuse, besides those that programs hold


class DeviceBuffer(NamedTuple):
    serial: int  # it is never used again, as an address may be
    handle: Any  # the back end's own
    size: int


class Memory:
    """A block, which goes back to its pool with the last reference. Work that is still queued may
    use it, since the next owner's work is queued behind that.

    Another library's memory has no pool, and is never written to.
    """

    __slots__ = ("block", "is_own", "keeper", "on_delete")
    __del__ = FINALIZER

    def __init__(
        self, block: DeviceBuffer, idle: list[DeviceBuffer] | None, keeper: Any = None
    ) -> None:
        self.block, self.is_own, self.keeper = block, idle is not None, keeper
        self.on_delete = partial(heappush, [] if idle is None else idle, block)


class LibraryCall(NamedTuple):
    """A step that is a library's. `run` gets a block for each buffer, and the constants' values.

    If it `waits` for the GPU, it runs between batches; otherwise it only queues work.
    """

    nest: Nest
    touched: list[Buffer]
    constants: list[Any]  # sizes, or nested tuples of them
    run: Callable[[list[DeviceBuffer], Sequence[Any]], None]
    waits: bool = False

    def buffers(self) -> list[Buffer]:
        return self.touched


class QueuedKernel(NamedTuple):
    """A dispatch at known sizes, or a library call, with its `run` for `code` and no groups.

    Each dynamic argument is a number, or an offset from one of the `slots` in the host's bytes.
    """

    code: Any
    groups: int | None
    slots: list[int]  # which of a run's blocks it uses; the first of a run is the status
    dynamics: list[tuple[int | None, int]]
    constants: Sequence[Any]


class CommandList:
    """Launches that need no answer in between. A back end may remember things in `known`."""

    def __init__(self, launches: list[QueuedKernel]) -> None:
        self.launches, self.known = launches, dict[Any, Any]()


class _Forked:
    """Stands for a device's lock in a child process, which the driver's threads did not follow."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        raise RuntimeError(
            f"{self.name} cannot be used after a fork, since the parent process had opened it. "
            'Start processes with multiprocessing.get_context("spawn").'
        )

    def __exit__(self, *error: object) -> None:
        pass


class Device:
    """All work goes to one queue. Hold `lock` to put any there."""

    name: str
    description: str
    machine: Machine
    cuts_loops = False  # whether long loops may stop silently, which kernels then report

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        forking.after_fork(lambda: setattr(self, "lock", _Forked(self.name)))
        self._idle: defaultdict[int, list[DeviceBuffer]] = defaultdict(list)
        # Or the collector would finalise a handle along with a tensor in a cycle.
        self._blocks: set[DeviceBuffer] = set()
        self._bytes = self._peak = 0  # in all the blocks, and the most that were in use
        self._kernels: Cache[Any] = Cache(MAX_KERNELS)
        self.serial = itertools.count().__next__
        self.status = self.upload(np.zeros(STATUS_WORDS, int64))

    def create(self, size: int) -> Any:
        """The handle of new memory. It raises MemoryError if there is none."""
        raise NotImplementedError

    def destroy(self, block: DeviceBuffer) -> None:
        raise NotImplementedError

    def write(self, block: DeviceBuffer, array: Array) -> None:
        """`array` is contiguous and not empty, and may change as soon as this returns."""
        raise NotImplementedError

    def read(self, block: DeviceBuffer, array: Array) -> None:
        """Wait for the queue, and fill `array`."""
        raise NotImplementedError

    def duplicate(self, target: DeviceBuffer, source: DeviceBuffer, size: int) -> None:
        raise NotImplementedError

    def source(self, dispatch: Dispatch) -> str:
        raise NotImplementedError

    def compile(self, dispatch: Dispatch) -> Any:
        raise NotImplementedError

    def launch(self, batch: CommandList, blocks: list[DeviceBuffer]) -> None:
        raise NotImplementedError

    def replacement(self, step: Step, operands: list[Node]) -> list[Node] | None:
        """An extern call's results in terms of what the device offers, if it can be had."""
        return replace_transform(step, operands[0]) if isinstance(step.op, Fourier) else None

    def needs_sizes(self, program: Program) -> bool:
        """Whether such a replacement depends on sizes that are still symbolic."""
        return any(isinstance(x.op, Fourier) and names_in(x.params) for x in program.all_steps())

    def library_calls(
        self, nest: Nest, schedule: Callable[[Nest], list[Dispatch]]
    ) -> list[Any] | None:
        """The steps of an extern call or a large matmul, if the device has a library for it."""
        return None

    def width(self, dtype: DType) -> int:
        """The bytes that an element takes here."""
        return dtype.itemsize

    def check_size(self, steps: Dim) -> None:
        """Raise if a kernel cannot count so many results or terms."""

    def key(self, dispatch: Dispatch) -> Hashable:
        return dispatch.key

    def code(self, dispatch: Dispatch) -> Any:
        if (found := self._kernels.get(key := self.key(dispatch))) is None:
            profiling.count("compilations")
            with self.lock:
                found = self._kernels.put(key, self.compile(dispatch))
        return found

    def allocate(self, count: int, dtype: DType) -> Memory:
        idle = self._idle[size := memory.size_class(max(count * self.width(dtype), 256))]
        with self.lock:
            if not idle:
                self._bound_idle()
                try:
                    handle = self.create(size)
                except MemoryError:
                    gc.collect()  # tensors in cycles may hold much
                    self.release_idle()
                    handle = self.create(size)
                self._blocks.add(block := DeviceBuffer(self.serial(), handle, size))
                self._bytes += size
                return Memory(block, idle)
            return Memory(heappop(idle), idle)  # the oldest, so that each step gets the same

    def _bound_idle(self) -> None:
        """Changing shapes leave blocks of many sizes, and shared memory never says it is full."""
        idle = sum(size * len(blocks) for size, blocks in list(self._idle.items()))
        self._peak = max(self._peak, self._bytes - idle)
        if idle > max(2 * self._peak, memory.MAX_IDLE_BYTES):
            self.release_idle()

    def release_idle(self) -> None:
        with self.lock:
            for idle in list(self._idle.values()):
                while idle:
                    self._blocks.remove(block := idle.pop())
                    self._bytes -= block.size
                    self.destroy(block)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Resident:
        return Resident(self, self.allocate(math.prod(shape), dtype), shape, dtype)

    def upload(self, array: Any) -> Resident:
        if type(array) is Resident:
            return array
        result = self.empty(array.shape, canonical(array.dtype))
        if array.size:
            with self.lock:
                self.write(result.memory.block, np.ascontiguousarray(array))
        return result

    def wait(self) -> None:
        """Until all that is queued is done."""
        self.download(self.status)

    def download(self, resident: Resident) -> Array:
        array = memory.allocate(resident.shape, resident.dtype)
        if array.size:
            with self.lock:
                self.read(resident.memory.block, array)
        return array

    def copy(self, resident: Resident) -> Resident:
        result = self.empty(resident.shape, resident.dtype)
        if size := resident.size * self.width(resident.dtype):
            with self.lock:
                self.duplicate(result.memory.block, resident.memory.block, size)
        return result
