"""Machine code for the host, kept in memory and on disk."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path

import llvmlite.binding as llvm

from pullback._codegen.language import NAME, Kernel
from pullback._runtime.cpu.host import LLVM_BYTES, host
from pullback._support import disk_cache, forking, memory
from pullback._support.cache import Cache
from pullback._support.options import options

MAX_LOADED = 2048  # kernels kept for reuse; each takes two memory mappings

Builds = Mapping[Hashable, Callable[[], Kernel]]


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
forking.around_fork(_compiling)


def code_for(key: Hashable, build: Callable[[], Kernel]) -> MachineCode:
    """The code of the kernel that `build` makes. The repr of `key` identifies it."""
    return _loaded.get(key) or codes_for({key: build})[key]


def codes_for(builds: Builds) -> dict[Hashable, MachineCode]:
    """Like `code_for`, for several that can be compiled side by side."""
    with compile_meanwhile(builds, options.threads * (len(builds) > 1)) as found:
        return found


@contextlib.contextmanager
def compile_meanwhile(builds: Builds, helpers: int) -> Iterator[dict[Hashable, MachineCode]]:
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
        from pullback._runtime.cpu.emitting import object_codes  # a full cache needs none of it

        with object_codes([builds[key] for key, _ in missing], helpers) as contents:
            yield found
            for (key, path), content in zip(missing, contents, strict=True):
                disk_cache.write(path, content)
                found[key] = _loaded.put(key, _link(content, path.name))


def stored_code(file: str) -> MachineCode | None:
    with _compiling:
        if code := _by_file.get(file):
            return code
        content = disk_cache.read(Path(options.cache_dir, file))
        return None if content is None else _link(content, file)


def _link(content: bytes, file: str) -> MachineCode:
    _by_file[file] = code = MachineCode(NAME, content, file)
    return code


def _path_of(key: Hashable) -> Path:
    return disk_cache.path_of(host().identity + repr(key).encode())
