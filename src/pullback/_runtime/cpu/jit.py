"""The host processor, and machine code for it, kept in memory and on disk."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from pullback._codegen.language import NAME, Kernel
from pullback._loops.machine import Target
from pullback._support import disk_cache, forking, memory, platform
from pullback._support.cache import Cache
from pullback._support.options import options

MAX_LOADED = 2048  # kernels kept for reuse; each takes two memory mappings
LLVM_BYTES = 64 << 20  # it aborts the process if memory runs out, so this much must be free

# Tests set this to an LLVM feature level, such as x86-64-v3, to use less than the host has.
LEVEL_VARIABLE = "PULLBACK_TEST_CPU"

Builds = Mapping[Hashable, Callable[[], Kernel]]


class _Host:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.triple = llvm.get_process_triple()
        if level := os.environ.get(LEVEL_VARIABLE):
            self.cpu, self.features = level, ""
            width = {"x86-64-v4": 64, "x86-64-v3": 32}.get(level, 16)
        else:
            found = llvm.get_host_cpu_features()
            self.cpu, self.features = llvm.get_host_cpu_name(), found.flatten()
            width = 64 if found.get("avx512bw") else 32 if found.get("avx2") else 16
        x86, arm = self.triple.startswith("x86"), self.triple.startswith(("aarch64", "arm64"))
        self.pause = "x86.sse2.pause" if x86 else "aarch64.hint,i32 1" if arm else None
        self.target = Target(
            width, 32 if arm or width == 64 else 16, platform.level_two_cache_bytes()
        )
        self._idle: list[llvm.TargetMachine] = []
        # JITLink keeps code beside its constants. llvmlite lacks it on Windows, and the older
        # linker may put them over 2 GB apart, which only the large code model can span.
        self._model = "large" if "windows" in self.triple else "small"
        self.jit = llvm.create_lljit_compiler(use_jit_link=self._model == "small")
        # Code on disk is only good for the same LLVM, and for the same processor.
        parts = llvmlite.__version__, self.triple, self.cpu, self.features, self.target
        self.identity = repr(parts).encode()

    @contextlib.contextmanager
    def machine(self) -> Iterator[llvm.TargetMachine]:
        """One that no other thread is using."""
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = llvm.Target.from_triple(self.triple).create_target_machine(
                self.cpu, self.features, opt=2, reloc="pic", codemodel=self._model
            )
        yield machine
        self._idle.append(machine)


@cache
def host() -> _Host:
    return _Host()


class MachineCode:
    """A kernel in memory. LLVM frees it when this object goes."""

    def __init__(self, name: str, object_code: bytes, file: str = "") -> None:
        self.file = file  # in the cache's folder
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        self.library = builder.export_symbol(name).link(host().jit, f"pullback{next(_serial)}")
        self.address: int = self.library[name]


_serial = itertools.count()
_loaded: Cache[MachineCode] = Cache(MAX_LOADED)
_by_file: weakref.WeakValueDictionary[str, MachineCode] = weakref.WeakValueDictionary()
_compiling = threading.RLock()
calling = getattr(ffi.lib._lock, "_lock", threading.RLock())  # llvmlite's, around every call
forking.around_fork(_compiling)
forking.around_fork(calling)


def code_for(key: Hashable, build: Callable[[], Kernel]) -> MachineCode:
    """The code of the kernel that `build` makes. The repr of `key` identifies it."""
    return _loaded.get(key) or codes_for({key: build})[key]


def codes_for(builds: Builds) -> dict[Hashable, MachineCode]:
    """Like `code_for`, for several that can be compiled side by side."""
    with compiled_meanwhile(builds, options.threads * (len(builds) > 1)) as found:
        return found


@contextlib.contextmanager
def compiled_meanwhile(builds: Builds, helpers: int) -> Iterator[dict[Hashable, MachineCode]]:
    """The codes are there once the block ends. With no `helpers`, this thread makes them."""
    if not memory.has_room(LLVM_BYTES):
        raise MemoryError(f"cannot allocate the {LLVM_BYTES:,} bytes that compiling needs")
    found: dict[Hashable, MachineCode] = {}
    missing: list[tuple[Hashable, Path]] = []
    with _compiling:
        for key in builds:
            if code := _loaded.get(key) or stored_code((path := _path_of(key)).name):
                found[key] = _loaded.put(key, code)
            else:
                missing.append((key, path))
        if not missing:
            yield found
            return
        from pullback._runtime.cpu.emitting import object_codes  # which builds on this module

        with object_codes([builds[key] for key, _ in missing], helpers) as contents:
            yield found
            for (key, path), content in zip(missing, contents, strict=True):
                disk_cache.write(path, content)
                found[key] = _loaded.put(key, _linked(content, path.name))


def stored_code(file: str) -> MachineCode | None:
    with _compiling:
        if code := _by_file.get(file):
            return code
        content = disk_cache.read(Path(options.cache_dir, file))
        return None if content is None else _linked(content, file)


def _linked(content: bytes, file: str) -> MachineCode:
    _by_file[file] = code = MachineCode(NAME, content, file)
    return code


def _path_of(key: Hashable) -> Path:
    return disk_cache.path_of(host().identity + repr(key).encode())
