"""Running compiled code with every buffer between pages that may not be touched.

A buffer is flush with the pages on one `side`, so one element beyond that end crashes the
process. Memory that a kernel has yet to write holds junk, and an input that is changed without
leave raises.
"""

import contextlib
import ctypes
import mmap
import sys
from collections import defaultdict
from unittest import mock

import numpy as np

from pullback._codegen.spec import SCRATCH
from pullback._ir.formulas import Evaluator
from pullback._ir.sizes import defer
from pullback._loops.ir import Buffer
from pullback._runtime.cpu import assembler, executable, plan_cache, planning, vm

GUARD = 1 << 20  # bytes, so that a step of a whole row does not clear it
JUNK = 0x7B  # huge in every type, where a NaN could be lost in a comparison
SIDES = ("after", "before")

_idle = defaultdict(list)  # fresh pages cost more than most kernels do


def _room(size):
    return max(1 << (size - 1).bit_length(), mmap.PAGESIZE)


def _pitch(size):
    return _room(size) + GUARD


def _mapped(room, copies):
    """A guard, and then so many times `room` bytes and another guard."""
    private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
    memory = np.frombuffer(mmap.mmap(-1, GUARD + copies * (room + GUARD), **private), np.uint8)
    for start in range(0, memory.size, room + GUARD):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(GUARD))
    return memory


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        if not ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before):
            raise ctypes.WinError()
    elif ctypes.CDLL(None, use_errno=True).mprotect(address, size, 0):
        raise OSError(ctypes.get_errno(), "mprotect failed")


@contextlib.contextmanager
def fenced(size, side, copies=1):
    """So many bytes of junk. Any further copies follow `_pitch(size)` apart."""
    idle = _idle[room := _room(size), copies]
    memory = idle.pop() if idle else _mapped(room, copies)
    starts = range(GUARD + (room - size) * (side == "after"), memory.size, room + GUARD)
    for start in starts[:copies]:
        memory[start : start + size] = JUNK
    yield memory[starts[0] :][: max(size, 1)]  # NumPy would move the address of an empty one
    idle.append(memory)


class _Apart(assembler.MemoryLayout):
    """Each intermediate, and each thread's scratch and private buffers, is passed as an array."""

    def __init__(self, steps, calls, arrays, threads):
        super().__init__(steps, calls, arrays, threads)
        self.pieces = {b: (b.nbytes, 1) for b in self.offsets if isinstance(b, Buffer)}
        for launch in self.own:
            scratch = defer(max, 0, *(call.scratch_bytes for call in calls[launch]))
            for base, size in {SCRATCH: scratch, **launch.private}.items():
                self.pieces[launch, base] = size, self.threads[launch]
        for number, owner in enumerate(self.pieces, vm.ARRAYS + len(arrays)):
            self.registers[owner] = number
        self.workspace_bytes = self.frame_bytes + 8 * len(self.pieces)

    def encode(self, launch, part, dynamic):
        words = super().encode(launch, part, dynamic)
        if (owner := (launch, dynamic.base)) not in self.pieces:
            return words
        start = dynamic.offset * (1 if dynamic.base is SCRATCH else dynamic.base.dtype.itemsize)
        return [self.registers[owner], start, defer(_pitch, self.pieces[owner][0]), *words[3:]]


class _Runtime:
    """Stands between one executable and the VM, and moves its arrays."""

    def __init__(self, real, planned, sizes):
        self._real, self._planned = real, planned
        self._pieces = Evaluator(tuple(getattr(planned.layout, "pieces", {}).values()))(sizes)[0]

    def __getattr__(self, name):
        return getattr(self._real, name)

    def run(self, words, workspace, *arrays):
        plan, registers = self._planned.plan, self._planned.layout.registers
        inputs = len(plan.inputs)
        fresh = range(inputs, len(arrays) - len(self._planned.constants))
        written = {*fresh, *(registers[b] - vm.ARRAYS for b in self._planned.overwritten)}
        with contextlib.ExitStack() as stack:

            def taken(size, copies=1):
                return stack.enter_context(fenced(size, _state["side"], copies))

            frame, moved = taken(workspace.nbytes), [taken(x.nbytes) for x in arrays]
            own = [np.reshape(x, -1).view(np.uint8) for x in arrays]
            for at, x in enumerate(own):
                if at not in fresh and x.size:
                    moved[at][:] = x
            status = self._real.run(words, frame, *moved, *(taken(*x) for x in self._pieces))
            workspace[: vm.REGISTERS] = frame.view(np.int64)[: vm.REGISTERS]
            for at, x in enumerate(own):
                if at in written:
                    x[:] = moved[at][: x.size]
                elif not np.array_equal(x, moved[at][: x.size]):
                    raise AssertionError(f"a kernel changed array {at}, which it may only read")
        return status


class _Planned(planning.CpuPlan):
    def assemble(self, timed=False):
        plan = super().assemble(timed)
        plan.words.planned = self
        return plan


class _Executable(executable.CpuExecutable):
    def __init__(self, plan, sizes, compiled=None):
        super().__init__(plan, sizes, compiled)
        if planned := getattr(plan.words, "planned", None):
            self._runtime = _Runtime(self._runtime, planned, sizes)


_state = {"side": "after"}


@contextlib.contextmanager
def guarded(side, apart=True):
    """Guard the programs that are compiled in this block, for as long as they live.

    Unless `apart`, intermediates share one guarded arena, which tests their lifetimes instead.
    """
    _state["side"] = side
    layout = _Apart if apart else assembler.MemoryLayout
    with (
        mock.patch.multiple(planning, MemoryLayout=layout, CpuPlan=_Planned),
        mock.patch.object(executable, "CpuExecutable", _Executable),
        mock.patch.object(
            plan_cache, "find_entry", lambda *_: None
        ),  # these plans are not for keeping
    ):
        yield
