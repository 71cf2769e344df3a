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
from pullback._runtime.cpu.jit import LLVM_BYTES, calling, host
from pullback._support import memory


def source_of(kernel: Kernel) -> str:
    return f'target triple = "{host().triple}"\n{render(kernel, host().pause)}'


def _parsed(kernel: Kernel) -> llvm.ModuleRef:
    """Kernels are already vectorised, so LLVM runs no passes, and only picks instructions."""
    module = llvm.parse_assembly(source_of(kernel), context := llvm.create_context())
    weakref.finalize(module, id, context)  # or the cycle collector could free the context first
    module.verify()
    return module


def _emitted(module: llvm.ModuleRef) -> bytes:
    """`emit_object`, without the one lock that llvmlite holds around every call.

    LLVM needs none while each thread keeps to its own context and target machine.
    """
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with host().machine() as machine, ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(machine, module, 1, error)):
            raise RuntimeError(str(error))
    lib = ffi.lib
    code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def object_code(kernel: Kernel) -> bytes:
    return _emitted(_parsed(kernel))


@contextlib.contextmanager
def object_codes(builds: Sequence[Callable[[], Kernel]], helpers: int) -> Iterator[Iterator[bytes]]:
    """While this thread writes the next kernel, or runs the block, others compile those before."""
    shares = helpers > 0 and memory.has_room(4 * LLVM_BYTES)  # a thread has a stack and a heap
    workers = ThreadPoolExecutor(max(helpers, 1))
    try:
        jobs = [_started(workers if shares else None, build()) for build in builds]
        yield (job.result() for job in jobs)
    finally:
        with contextlib.suppress(RuntimeError):  # Ctrl-C can leave llvmlite holding its lock
            calling.release()
        workers.shutdown(cancel_futures=True)


def _started(workers: ThreadPoolExecutor | None, kernel: Kernel) -> Future[bytes]:
    profiling.count("compilations")
    if workers:
        with contextlib.suppress(RuntimeError):  # none starts during shutdown, or past a limit
            return workers.submit(_emitted, _parsed(kernel))
    job = Future[bytes]()
    job.set_result(object_code(kernel))
    return job
