"""The first GPU that NVIDIA's driver shows, with one stream."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pullback._codegen.cuda import render
from pullback._codegen.gpu.dispatch import Dispatch
from pullback._ir.loop_ops import EXTERN
from pullback._ir.node import Node, Step
from pullback._ir.program import Program
from pullback._ir.sizes import round_up
from pullback._loops.ir import Nest
from pullback._loops.machine import Machine
from pullback._runtime.cuda import compiling, extern, matmul
from pullback._runtime.cuda.driver import Context, check_status, driver, first_gpu
from pullback._runtime.cuda.launching import CUDAFunction, Launcher, sweep
from pullback._runtime.cuda.libraries import Handles
from pullback._runtime.gpu.device import CommandList, Device, DeviceBuffer
from pullback._support.dtypes import Array, bfloat16, float16
from pullback._support.options import options

STAGING_BYTES = 16 << 20
# No GPU lets a kernel declare more shared memory. NVRTC divides in 32 bits where the numbers fit.
MACHINE = Machine(max_buffers=128, shared_bytes=48 << 10, atomic_bytes=8)


def open_device() -> "CUDA":
    return CUDA(first_gpu())


class CUDA(Device):
    """A block's handle is its address."""

    name, machine = "cuda", MACHINE

    def __init__(self, gpu: Any) -> None:
        names = driver.CUdevice_attribute
        major = names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        self.capability = tuple(
            check_status(driver.cuDeviceGetAttribute(x, gpu)) for x in (major, minor)
        )
        self.target = compiling.architecture(*self.capability)
        self.description = check_status(driver.cuDeviceGetName(256, gpu)).split(b"\0")[0].decode()
        self.context, self._compilers = Context(gpu), ThreadPoolExecutor(options.threads)
        with self.context:
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = check_status(driver.cuStreamCreate(flags))
            self.event = check_status(
                driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            )
            self._staging, self._staged = check_status(driver.cuMemHostAlloc(STAGING_BYTES, 0)), 0
        self.ended_loans = deque[Callable[[], Any]]()
        super().__init__()
        self.handles = Handles(self)

    def wait(self) -> None:
        with self.lock, self.context:
            check_status(driver.cuStreamSynchronize(self.stream))
            self._staged = 0
            self.settle()

    def settle(self) -> None:
        """Release memory that was shared with other libraries, once no stream is using it."""
        with self.lock:
            if count := len(self.ended_loans):
                with self.context:
                    check_status(driver.cuCtxSynchronize())
                for release in [self.ended_loans.popleft() for _ in range(count)]:
                    release()

    def release_idle(self) -> None:
        self.wait()  # which also releases what was lent
        super().release_idle()

    def create(self, size: int) -> int:
        with self.context:
            try:
                return int(check_status(driver.cuMemAlloc(min(size, 1 << 62))))
            except MemoryError:
                _, free, total = driver.cuMemGetInfo()
                raise MemoryError(
                    f"cuda: cannot allocate {size:,} bytes for a tensor; {self.description} has "
                    f"{free:,} free, of {total:,}"
                ) from None

    def destroy(self, block: DeviceBuffer) -> None:
        with self.context:
            check_status(driver.cuStreamSynchronize(self.stream))
            check_status(driver.cuMemFree(block.handle))

    def write(self, block: DeviceBuffer, array: Array) -> None:
        """A small array goes through pinned memory, so that this need not wait for the GPU."""
        source, size = array.ctypes.data, array.nbytes
        with self.context:
            if small := size <= STAGING_BYTES // 4:
                if self._staged + size > STAGING_BYTES:
                    self.wait()
                ctypes.memmove(staged := self._staging + self._staged, source, size)
                source, self._staged = staged, self._staged + round_up(size, 256)
            check_status(driver.cuMemcpyHtoDAsync(block.handle, source, size, self.stream))
            if not small:
                self.wait()

    def read(self, block: DeviceBuffer, array: Array) -> None:
        with self.context:
            target, size = array.ctypes.data, array.nbytes
            try:
                check_status(driver.cuMemcpyDtoHAsync(target, block.handle, size, self.stream))
            finally:  # even after Ctrl-C, the array must outlive the copy
                self.wait()

    def duplicate(self, target: DeviceBuffer, source: DeviceBuffer, size: int) -> None:
        with self.context:
            check_status(driver.cuMemcpyDtoDAsync(target.handle, source.handle, size, self.stream))

    def key(self, dispatch: Dispatch) -> Hashable:
        return dispatch.key, len(dispatch.dynamics), len(dispatch.constants)

    def source(self, dispatch: Dispatch) -> str:
        return render(dispatch.kernel(), len(dispatch.dynamics), len(dispatch.constants))

    def compile(self, dispatch: Dispatch) -> CUDAFunction:
        """While this thread writes the next kernel, others compile those before."""
        work = self.source(dispatch), self.target
        if threading.main_thread().is_alive():  # no thread starts during shutdown
            return CUDAFunction(self._compilers.submit(compiling.machine_code, *work))
        (done := Future[bytes]()).set_result(compiling.machine_code(*work))
        return CUDAFunction(done)

    def replacement(self, step: Step, operands: list[Node]) -> list[Node] | None:
        return extern.replacement(step, operands)

    def needs_sizes(self, program: Program) -> bool:
        return False

    def library_calls(
        self, nest: Nest, schedule: Callable[[Nest], list[Dispatch]]
    ) -> list[Any] | None:
        if nest.find(EXTERN):
            return extern.steps(nest, self)
        halves = [float16, bfloat16] if self.capability >= (8, 0) else [float16]
        return matmul.steps(nest, schedule, self.handles, halves)

    def launch(self, batch: CommandList, blocks: list[DeviceBuffer]) -> None:
        with self.context:
            sweep(self.stream)
            self.settle()
            if not (known := batch.known):
                known["launcher"] = Launcher(batch.launches, self.stream)
            known["launcher"](blocks)
