"""Turning kernels into object code, on several threads."""

import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from pullback._codegen.language import Kernel
from pullback._codegen.llvm.render import render
from pullback._runtime import profiling
from pullback._runtime.cpu.host import LLVM_BYTES, host, llvm_lock
from pullback._support import debug, memory

SWITCH_SECONDS = 2e-4
_PRIVATE = [
    f"LLVMPY_{name}"
    for name in (
        "TargetMachineEmitToMemory",
        "GetBufferStart",
        "GetBufferSize",
        "DisposeMemoryBuffer",
    )
]


def source_of(kernel: Kernel) -> str:
    return f'target triple = "{host().triple}"\n{render(kernel, host().triple)}'


def _parse(source: str) -> llvm.ModuleRef:
    """Kernels are already vectorised, so LLVM runs no passes, and only picks instructions."""
    module = llvm.parse_assembly(source, context := llvm.create_context())
    weakref.finalize(module, id, context)  # or the cycle collector could free the context first
    if debug.VERIFY:
        module.verify()
    return module


def _emit(module: llvm.ModuleRef) -> bytes:
    """`emit_object`, without the one lock that llvmlite holds around every call.

    LLVM needs none while each thread keeps to its own context and target machine. That takes
    llvmlite's private functions; without them, kernels are compiled one at a time.
    """
    emit = getattr(getattr(ffi.lib, _PRIVATE[0], None), "_cfn", None)
    with host().borrow_target() as target:
        if emit is None or not all(hasattr(ffi.lib, name) for name in _PRIVATE):
            code: bytes = target.emit_object(module)
            return code
        start_of, size_of, dispose = (getattr(ffi.lib, name) for name in _PRIVATE[1:])
        with ffi.OutputString() as error:
            if not (buffer := emit(target, module, 1, error)):
                raise RuntimeError(str(error))
    code = ctypes.string_at(start_of(buffer), size_of(buffer))
    dispose(buffer)
    return code


def object_code(kernel: Kernel) -> bytes:
    return _emit(_parse(source_of(kernel)))


class _Compilation:
    def __init__(self, source: str) -> None:
        self._source, self._done = source, threading.Event()
        self._outcome: bytes | BaseException = RuntimeError("the compilation was given up")

    def run(self) -> None:
        try:
            self._outcome = _emit(_parse(self._source))
        except Exception as error:
            self._outcome = error
        finally:
            self._done.set()

    def result(self) -> bytes:
        self._done.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome


def _start_helpers(count: int, queue: "SimpleQueue[_Compilation | None]") -> list[threading.Thread]:
    def work() -> None:
        while job := queue.get():
            job.run()

    threads = []
    # A thread has a stack and a heap, and none starts during shutdown, or past a limit.
    with contextlib.suppress(RuntimeError):
        for _ in range(count * memory.has_room(4 * LLVM_BYTES)):
            (thread := threading.Thread(target=work)).start()
            threads.append(thread)
    return threads


@contextlib.contextmanager
def object_codes(builds: Sequence[Callable[[], Kernel]], helpers: int) -> Iterator[Iterator[bytes]]:
    """While this thread writes the next kernel, or runs the block, others compile those before."""
    queue = SimpleQueue[_Compilation | None]()
    jobs, threads = list[_Compilation](), list[threading.Thread]()
    interval = sys.getswitchinterval()
    try:
        # A helper needs the GIL between LLVM's steps, and would wait milliseconds for it each time.
        sys.setswitchinterval(min(interval, SWITCH_SECONDS))
        threads += _start_helpers(min(helpers, len(builds)), queue)
        for build in builds:
            profiling.count("compilations")
            jobs.append(_Compilation(source_of(build())))
            queue.put(jobs[-1])
        yield (_finish(job, helped=bool(threads)) for job in jobs)
    finally:
        with contextlib.suppress(RuntimeError):  # Ctrl-C can leave llvmlite holding its lock
            llvm_lock.release()
        with contextlib.suppress(Empty):
            while queue.get_nowait():
                pass
        for _ in range(helpers):
            queue.put(None)
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join()


def _finish(job: _Compilation, helped: bool) -> bytes:
    if not helped:
        job.run()
    return job.result()
