"""Running shaders through wgpu."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from pullback._codegen import spec
from pullback._codegen.gpu.dispatch import Dispatch
from pullback._codegen.wgsl.float64 import SOFTWARE
from pullback._codegen.wgsl.library import NATIVE
from pullback._codegen.wgsl.render import STATUS, Dialect, render
from pullback._ir.sizes import ceiling
from pullback._loops.ir import Buffer
from pullback._loops.machine import Machine
from pullback._loops.printer import summarize
from pullback._runtime.gpu.device import CommandList, Device, DeviceBuffer, QueuedKernel
from pullback._support.dtypes import KIND, Array, DType, int32, int64, stored_type, uint32

MAX_GROUPS = 65535  # along one side of a grid
ALIGNMENT = 256  # of a binding within a buffer
_ATOMIC_64 = "shader-int64-atomic-all-ops"
# (1 + e) * (1 - e) - 1 is 0 unless the product is left unrounded.
_PROBE = """
@group(0) @binding(0) var<storage, read_write> x: array<{type}>;
@compute @workgroup_size(1) fn main() {{ x[0] = fma(x[0], x[1], x[2]); }}
"""


def open_device() -> "WebGPU":
    try:
        import wgpu
    except ImportError as error:
        raise ImportError('webgpu needs its extra: pip install ".[webgpu]" in a clone') from error
    return WebGPU(wgpu)


def _adapter(wgpu: Any) -> Any:
    try:
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError as error:
        raise RuntimeError(
            "webgpu: there is no adapter. It needs a driver for Vulkan or Metal; on Debian and "
            "Ubuntu, run: apt install mesa-vulkan-drivers"
        ) from error
    if "shader-int64" not in adapter.features:
        # Direct3D 12 never has it: wgpu comes only with FXC, a compiler that lacks it.
        raise RuntimeError(
            f"webgpu: {adapter.info['device']} lacks int64 under {adapter.info['backend_type']}, "
            "and indices need it. Use a driver for Vulkan or Metal that has it"
        )
    return adapter


def _bindings(dispatch: Dispatch) -> tuple[int | None, ...]:
    numbers = {buffer: number for number, buffer in enumerate(dispatch.buffers())}
    bases = (place.base for place in dispatch.dynamics)
    return tuple(
        numbers[x] if isinstance(x, Buffer) else STATUS if x is spec.STATUS else None for x in bases
    )


class WebGPU(Device):
    name = "webgpu"

    def __init__(self, wgpu: Any) -> None:
        self.wgpu, adapter = wgpu, _adapter(wgpu)
        features = {"shader-int64", "shader-f64", _ATOMIC_64} & set(adapter.features)
        self.device = adapter.request_device_sync(
            required_features=sorted(features), required_limits=adapter.limits
        )
        limits, self.queue = self.device.limits, self.device.queue
        self.description = adapter.info["device"]
        self.cuts_loops = adapter.info["vendor"] == "llvmpipe"
        self.most_bytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        bindings = limits["max-storage-buffers-per-shader-stage"] - 2  # the arguments, the status
        room = limits["max-compute-workgroup-storage-size"]
        widest = 8 if _ATOMIC_64 in features else 4
        self.machine = Machine(
            max_buffers=bindings, shared_bytes=room, atomic_bytes=widest, index_bits=32
        )
        super().__init__()
        floats = {"f32": np.float32} | ({"f64": np.float64} if "shader-f64" in features else {})
        fuses = frozenset(name for name, type_ in floats.items() if self._fuses(name, type_))
        self.dialect = Dialect(NATIVE, fuses, "f64", self.cuts_loops)
        if "f64" not in floats:
            self.dialect = Dialect(SOFTWARE, fuses | {"f64"}, "u64", self.cuts_loops)

    def _fuses(self, name: str, type_: Any) -> bool:
        step = np.finfo(type_).eps
        x = self.upload(np.array([1 + step, 1 - step, -1], type_))
        pipeline = self._pipeline(_PROBE.format(type=name), [True])
        self._submit(
            [(pipeline[0], self._group(pipeline[1], [{"buffer": x.memory.block.handle}]), 1)]
        )
        return bool(self.download(x)[0])

    def width(self, dtype: DType) -> int:
        return max(dtype.itemsize, 4)

    def check_size(self, steps: int) -> None:
        if steps >= 1 << 32:
            raise MemoryError(f"webgpu: a kernel has under 2**32 results or terms, not {steps:,}")

    def create(self, size: int) -> Any:
        if size > self.most_bytes:
            raise MemoryError(
                f"webgpu: cannot allocate {size:,} bytes for a tensor; {self.description} allows "
                f"{self.most_bytes:,}"
            )
        try:
            return self.device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        except self.wgpu.GPUOutOfMemoryError:
            raise MemoryError(f"webgpu: cannot allocate {size:,} bytes for a tensor") from None

    def destroy(self, block: DeviceBuffer) -> None:
        block.handle.destroy()

    def _words(self, dtype: DType) -> DType:
        return dtype if dtype.itemsize >= 4 else int32 if KIND[dtype] == "i" else uint32

    def _narrow(self, array: Array) -> Array:
        return array.reshape(-1).view(
            stored_type(array.dtype) if array.itemsize < 4 else array.dtype
        )

    def write(self, block: DeviceBuffer, array: Array) -> None:
        words = self._narrow(array).astype(self._words(array.dtype), copy=False)
        self.queue.write_buffer(block.handle, 0, words.view(np.uint8))

    def read(self, block: DeviceBuffer, array: Array) -> None:
        content = self.queue.read_buffer(block.handle, 0, array.size * self.width(array.dtype))
        self._narrow(array)[...] = np.frombuffer(content, self._words(array.dtype))

    def duplicate(self, target: DeviceBuffer, source: DeviceBuffer, size: int) -> None:
        encoder = self.device.create_command_encoder()
        encoder.copy_buffer_to_buffer(source.handle, 0, target.handle, 0, size)
        self.queue.submit([encoder.finish()])

    def key(self, dispatch: Dispatch) -> Hashable:
        return dispatch.key, _bindings(dispatch)

    def source(self, dispatch: Dispatch) -> str:
        return render(dispatch.kernel(), _bindings(dispatch), self.dialect)[0]

    def compile(self, dispatch: Dispatch) -> Any:
        if (count := len(dispatch.buffers())) > (self.machine.max_buffers or 0):
            raise ValueError(
                f"webgpu: {summarize(dispatch.nest)} needs tensors of {count} types at once, and "
                f"{self.description} allows {self.machine.max_buffers}"
            )
        text, written = render(dispatch.kernel(), _bindings(dispatch), self.dialect)
        return self._pipeline(text, [False, True, *(number in written for number in range(count))])

    def _pipeline(self, text: str, written: list[bool]) -> tuple[Any, Any]:
        entries = [
            {"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for at, kind in enumerate("storage" if x else "read-only-storage" for x in written)
        ]
        layout = self.device.create_bind_group_layout(entries=entries)
        pipeline = self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.device.create_shader_module(code=text), "entry_point": "main"},
        )
        return pipeline, layout

    def _group(self, layout: Any, resources: list[dict[str, Any]]) -> Any:
        entries = [{"binding": at, "resource": x} for at, x in enumerate(resources)]
        return self.device.create_bind_group(layout=layout, entries=entries)

    def _arguments(self, launches: list[QueuedKernel]) -> list[dict[str, Any]]:
        """They hold no addresses, so they are written once."""
        words, spans = list[int](), []
        for launch in launches:
            own = [
                launch.groups or 0,
                0,
                *(offset for _, offset in launch.dynamics),
                *launch.constants,
            ]
            spans.append({"offset": 8 * len(words), "size": 8 * len(own)})
            words += own + [0] * (-len(own) % (ALIGNMENT // 8))
        buffer = self.device.create_buffer_with_data(data=np.array(words, int64), usage="STORAGE")
        return [{"buffer": buffer, **span} for span in spans]

    def launch(self, batch: CommandList, blocks: list[DeviceBuffer]) -> None:
        if not (known := batch.known):
            known["arguments"] = self._arguments(batch.launches)
        work = []
        for at, ((pipeline, layout), groups, slots, _, _) in enumerate(batch.launches):
            used = [blocks[slot] for slot in (0, *slots)]
            serials = [block.serial for block in used]
            if known.get(at, (None,))[0] != serials:
                buffers = ({"buffer": block.handle} for block in used)
                known[at] = serials, self._group(layout, [known["arguments"][at], *buffers])
            work.append((pipeline, known[at][1], groups))
        self._submit(work)

    def _submit(self, work: list[tuple[Any, Any, Any]]) -> None:
        encoder = self.device.create_command_encoder()
        computing = encoder.begin_compute_pass()
        for pipeline, group, count in work:
            computing.set_pipeline(pipeline)
            computing.set_bind_group(0, group)
            rows = ceiling(count, MAX_GROUPS)
            computing.dispatch_workgroups(ceiling(count, rows), rows)
        computing.end()
        self.queue.submit([encoder.finish()])
