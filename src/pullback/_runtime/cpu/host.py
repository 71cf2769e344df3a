"""The CPU that this process runs on, as LLVM and the compiler see it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cache

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from pullback._loops.machine import Machine
from pullback._support import forking, platform

LLVM_BYTES = 64 << 20  # it aborts the process if memory runs out, so this much must be free
# Tests set this to an LLVM feature level, such as x86-64-v3, to use less than the host has.
# x86-64-v4+bf16 has the bfloat16 instructions of AVX-512, but not AMX.
LEVEL_VARIABLE = "PULLBACK_TEST_CPU"

# llvmlite holds this lock around every call. It is private, so it may be gone.
llvm_lock = getattr(getattr(ffi.lib, "_lock", None), "_lock", None) or threading.RLock()
forking.around_fork(llvm_lock)


class _Host:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.triple = llvm.get_process_triple()
        if level := os.environ.get(LEVEL_VARIABLE):
            self.cpu, self.features = level.removesuffix("+bf16"), "+avx512bf16" * ("+" in level)
            pairs = "avx512" if self.features else ""
            width = {"x86-64-v4": 64, "x86-64-v3": 32}.get(self.cpu, 16)
            dots = "ssse3" * self.cpu.startswith("x86-64-v")
        else:
            found = llvm.get_host_cpu_features()
            self.cpu, self.features = llvm.get_host_cpu_name(), found.flatten()
            width = 64 if found.get("avx512bw") else 32 if found.get("avx2") else 16
            pairs = "avx512" if found.get("avx512bf16") and width == 64 else ""
            pairs = "amx" if pairs and found.get("amx-bf16") and platform.enable_amx() else pairs
            has_vnni = found.get("avx512vnni" if width == 64 else "avxvnni")
            dots = "vnni" if has_vnni else "ssse3" if found.get("ssse3") else ""
        arm = self.triple.startswith(("aarch64", "arm64"))
        registers, cache_bytes = 32 if arm or width == 64 else 16, platform.level_two_cache_bytes()
        self.machine = Machine(1, width, registers, cache_bytes, pairs, integer_dots=dots)
        self._idle: list[llvm.TargetMachine] = []
        # JITLink keeps code beside its constants. llvmlite lacks it on Windows, and the older
        # linker may put them over 2 GB apart, which only the large code model can span.
        self._model = "large" if "windows" in self.triple else "small"
        self.jit = llvm.create_lljit_compiler(use_jit_link=self._model == "small")
        # Code on disk is only good for the same LLVM, and for the same CPU.
        parts = llvmlite.__version__, self.triple, self.cpu, self.features, self.machine
        self.identity = repr(parts).encode()

    @contextlib.contextmanager
    def borrow_target(self) -> Iterator[llvm.TargetMachine]:
        """One that no other thread is using."""
        try:
            machine = self._idle.pop()
        except IndexError:
            # On Zen, level 2 adds post-RA scheduling: 8% more compile time, and no faster code.
            machine = llvm.Target.from_triple(self.triple).create_target_machine(
                self.cpu, self.features, opt=1, reloc="pic", codemodel=self._model
            )
        yield machine
        self._idle.append(machine)


@cache
def host() -> _Host:
    return _Host()
