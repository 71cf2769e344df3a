"""The Python adapter: it loads the VM, and gives the thread pool CPython's threads and locks."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, MutableSequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from pullback._runtime.cpu import builtin, pool, vm
from pullback._runtime.cpu.host import LLVM_BYTES
from pullback._runtime.cpu.jit import code_for, compile_meanwhile
from pullback._support import forking, memory, platform
from pullback._support.options import MAX_THREADS

T = TypeVar("T")
METH_FASTCALL = 0x80
_ADDRESS = ctypes.c_void_p


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", _ADDRESS),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """A C function of the interpreter, under a prototype that no one else shares."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _address(function: Any) -> int:
    return ctypes.cast(function, _ADDRESS).value or 0


class _Ticks(threading.local):
    """While a profile is on, the VM reports each launch here as it ends."""

    def __init__(self) -> None:
        self.seen: MutableSequence[tuple[int, int]] = deque(maxlen=0)  # drops what nobody times


_ticks = _Ticks()
_KERNELS = {"vm": vm.interpreter, "builtin": builtin.builtin}


def time_launches(run: Callable[[], T]) -> tuple[T, list[tuple[int, int]]]:
    """What a run of a timed plan gives, and the number and nanoseconds of each of its launches."""
    outer = _ticks.seen  # a callback may run another timed plan in the middle of this one
    try:
        _ticks.seen = []
        result, ticks = run(), pairwise(_ticks.seen)
    finally:
        _ticks.seen = outer
    return result, [(number, end - start) for (_, start), (number, end) in ticks if number >= 0]


class Runtime:
    def __init__(self) -> None:
        self._codes = {name: code_for(name, write) for name, write in _KERNELS.items()}
        self._tick = lambda what: _ticks.seen.append((what, time.perf_counter_ns()))
        words = np.zeros(pool.SLOTS + (MAX_THREADS + 1) * pool.LINE, np.int64)
        self._state = words[-words.ctypes.data // 8 % pool.LINE :]
        locking = (_address(_python(f"PyThread_{name}_lock", None)) for name in pool.FUNCTIONS[:2])
        self._state[: len(pool.FUNCTIONS)] = *locking, platform.yield_function()
        own = self._codes["vm"].address, self._state.ctypes.data, id(self._tick)
        symbols = np.array([*(_address(_python(name, None)) for name in builtin.PYTHON), *own])
        address = self._codes["builtin"].address
        self._definition = _MethodDefinition(b"run_plan", address, METH_FASTCALL, None)
        define = _python(
            "PyCFunction_NewEx", ctypes.py_object, _ADDRESS, ctypes.py_object, _ADDRESS
        )
        self.run: Callable[..., int] = define(ctypes.addressof(self._definition), symbols, None)
        self.threads = 1
        forking.after_fork(self._forget_threads)
        # Workers outlive the interpreter's shutdown, so their code and state must never be freed.
        _python("Py_IncRef", None, ctypes.py_object)(self)

    def _forget_threads(self) -> None:
        self._state[pool.LINE :], self.threads = 0, 1

    def start(self, threads: int) -> None:
        """Have this many threads. If the system refuses one, the others take its blocks."""
        with _starting:
            self._worker = getattr(self, "_worker", None) or code_for("worker", vm.worker)
            for number in range(self.threads, threads):
                self.threads = number + 1  # first, so that Ctrl-C cannot give one slot two threads
                if memory.has_room(2 * LLVM_BYTES):  # stacks must not take the last of it
                    self._start_worker(number)

    def _start_worker(self, number: int) -> None:
        slot = self._state[pool.SLOTS + number * pool.LINE :]
        lock = _python("PyThread_allocate_lock", _ADDRESS)()
        _python("PyThread_acquire_lock", ctypes.c_int, _ADDRESS, ctypes.c_int)(lock, 1)
        slot[[pool.LOCK, pool.STATE, pool.NUMBER]] = lock, self._state.ctypes.data, number
        _python("PyThread_start_new_thread", ctypes.c_ulong, _ADDRESS, _ADDRESS)(
            self._worker.address, slot.ctypes.data
        )


_runtime: Runtime | None = None
_starting = threading.RLock()
forking.around_fork(_starting)


def compile_runtime_meanwhile(threads: int) -> AbstractContextManager[Any]:
    """Another core can make the runtime's own code while the first program is planned."""
    if _runtime or threads == 1:
        return nullcontext()
    return compile_meanwhile(_KERNELS | {"worker": vm.worker}, helpers=1)


def runtime() -> Runtime:
    """The one of this process, however many threads ask for it at once."""
    global _runtime
    if _runtime is None:
        with _starting:
            _runtime = _runtime or Runtime()
    return _runtime
