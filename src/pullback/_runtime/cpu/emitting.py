"""Turning kernels into object code, on several threads."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from pullback._codegen.language import Kernel
from pullback._codegen.llvm.render import render
from pullback._runtime import profiling
from pullback._runtime.cpu.host import LLVM_BYTES, host, llvm_lock
from pullback._support import memory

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
    return f'target triple = "{host().triple}"\n{render(kernel, host().pause)}'


def _parse(kernel: Kernel) -> llvm.ModuleRef:
    """Kernels are already vectorised, so LLVM runs no passes, and only picks instructions."""
    module = llvm.parse_assembly(source_of(kernel), context := llvm.create_context())
    weakref.finalize(module, id, context)  # or the cycle collector could free the context first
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
    return _emit(_parse(kernel))


@contextlib.contextmanager
def object_codes(builds: Sequence[Callable[[], Kernel]], helpers: int) -> Iterator[Iterator[bytes]]:
    """While this thread writes the next kernel, or runs the block, others compile those before."""
    shares = helpers > 0 and memory.has_room(4 * LLVM_BYTES)  # a thread has a stack and a heap
    workers = ThreadPoolExecutor(max(helpers, 1))
    try:
        jobs = [_start(workers if shares else None, build()) for build in builds]
        yield (job.result() for job in jobs)
    finally:
        with contextlib.suppress(RuntimeError):  # Ctrl-C can leave llvmlite holding its lock
            llvm_lock.release()
        workers.shutdown(cancel_futures=True)


def _start(workers: ThreadPoolExecutor | None, kernel: Kernel) -> Future[bytes]:
    profiling.count("compilations")
    if workers:
        with contextlib.suppress(RuntimeError):  # none starts during shutdown, or past a limit
            return workers.submit(_emit, _parse(kernel))
    job = Future[bytes]()
    job.set_result(object_code(kernel))
    return job
