"""Putting a batch on the stream: launch by launch, or as a graph once its addresses recur."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import numpy as np

from pullback._codegen.cuda import ENTRY
from pullback._codegen.workgroups import THREADS
from pullback._runtime.cuda.driver import check_status, driver
from pullback._runtime.gpu.device import DeviceBuffer, QueuedKernel
from pullback._support.cache import Cache
from pullback._support.interrupts import FINALIZER
from pullback._support.options import options

MIN_IN_GRAPH, MAX_IN_GRAPH = 3, 1 << 14  # launches
MAX_GRAPHS, MAX_SEEN = 8, 64  # sets of addresses, for one batch
REPLAYS_PER_CAPTURE = 8  # past the first few graphs, each has to be earned

# What is no longer needed, and how to free it. The collector may run on any thread, or in the
# middle of a capture, so it only leaves a note here.
_litter: deque[tuple[Callable[[Any], Any], Any]] = deque()
MAX_LITTER = 64


class Owned:
    __del__ = FINALIZER

    def __init__(self, handle: Any, free: Callable[[Any], Any]) -> None:
        self.handle, self.on_delete = handle, partial(_litter.append, (free, handle))


def sweep(stream: Any) -> None:
    """Free the modules and graphs that have gone, once there are enough to be worth a wait."""
    if (count := len(_litter)) >= MAX_LITTER:
        check_status(driver.cuStreamSynchronize(stream))
        for _ in range(count):
            free, handle = _litter.popleft()
            check_status(free(handle))


class CUDAFunction:
    """A kernel that may still be compiling."""

    def __init__(self, code: Future[bytes]) -> None:
        self._code = code

    @cached_property
    def handle(self) -> Any:
        module = check_status(driver.cuModuleLoadData(self._code.result()))
        self._module = Owned(module, driver.cuModuleUnload)
        return check_status(driver.cuModuleGetFunction(module, ENTRY.encode()))


class Launcher:
    """The arguments of all a batch's kernels lie in one array, in which only addresses change."""

    def __init__(self, launches: list[QueuedKernel], stream: Any) -> None:
        self._launches, self._stream = launches, stream
        self._slots = sorted({0, *(slot for launch in launches for slot in launch.slots)})
        numbers = {slot: number for number, slot in enumerate(self._slots)}
        words, starts, dynamics = list[int](), [], list[tuple[int, int, int]]()
        for launch in launches:
            starts.append(len(words))
            if launch.groups is not None:
                for slot, offset in launch.dynamics:
                    dynamics += [] if slot is None else [(len(words), numbers[slot], offset)]
                    words.append(offset)
                words += launch.constants
        self._words = np.array(words, np.int64)
        self._dynamics = np.array(dynamics, np.int64).reshape(-1, 3).T
        self._pointers = self._words.ctypes.data + 8 * np.array(starts, np.int64)
        self._first = self._pointers.ctypes.data
        self._handles = [None if x.groups is None else x.code.handle for x in launches]
        self._graphs, self._seen = Cache[Owned](MAX_GRAPHS), Cache[bool](MAX_SEEN)
        worthy = MIN_IN_GRAPH <= len(launches) <= MAX_IN_GRAPH
        self._credit = worthy * MAX_GRAPHS * REPLAYS_PER_CAPTURE

    def __call__(self, blocks: list[DeviceBuffer]) -> None:
        addresses = tuple([blocks[slot].handle for slot in self._slots])
        if graph := self._graphs.get(key := (addresses, options.tf32)):
            self._credit += 1
        elif self._credit >= REPLAYS_PER_CAPTURE and self._seen.get(key):
            self._credit -= REPLAYS_PER_CAPTURE
            if graph := self._capture(addresses, blocks):
                self._graphs.put(key, graph)
            else:
                self._credit = 0
        if graph:
            check_status(driver.cuGraphLaunch(graph.handle, self._stream))
        else:
            self._queue(addresses, blocks)
            self._seen.put(key, True)

    def _queue(self, addresses: tuple[int, ...], blocks: list[DeviceBuffer]) -> None:
        where, numbers, offsets = self._dynamics
        self._words[where] = np.array(addresses, np.int64)[numbers] + offsets
        launch, stream = driver.cuLaunchKernel, self._stream
        for at, (code, groups, slots, _, constants) in enumerate(self._launches):
            if groups is None:
                code([blocks[slot] for slot in slots], constants)
            else:
                function, arguments = self._handles[at], self._first + 8 * at
                check_status(launch(function, groups, 1, 1, THREADS, 1, 1, 0, stream, arguments, 0))

    def _capture(self, addresses: tuple[int, ...], blocks: list[DeviceBuffer]) -> Owned | None:
        """Nothing runs meanwhile. So if it fails, the batch can still be launched as before."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        try:
            check_status(driver.cuStreamBeginCapture(self._stream, mode))
            self._queue(addresses, blocks)
        except (RuntimeError, MemoryError):
            return None
        finally:
            status, graph = driver.cuStreamEndCapture(self._stream)
            template = None if status else Owned(graph, driver.cuGraphDestroy)
        if template is None:
            return None
        status, ready = driver.cuGraphInstantiate(template.handle, 0)
        return None if status else Owned(ready, driver.cuGraphExecDestroy)
