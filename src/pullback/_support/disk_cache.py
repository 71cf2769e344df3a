"""The files in which compiled work is kept between processes.

The cache only saves time, so nothing that is wrong with it is an error. Its files are machine code
and pickles, so only those that no other user could have written are read.
"""

import hashlib
import itertools
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from stat import S_ISREG, S_ISVTX

from pullback._support import platform
from pullback._support.options import options

MAX_CACHE_BYTES = 256 << 20
WRITES_BETWEEN_SWEEPS = 256
SUFFIX, DRAFT = ".pbk", "draft"
DRAFT_SECONDS = 3600  # a temporary file older than this was left by a killed process
DIGEST_BYTES = 32
PRIVATE = 0o700
COMPILER_LAYERS = (
    "_support",
    "_ir",
    "_primitives",
    "_transforms",
    "_control",
    "_loops",
    "_codegen",
    "_runtime",
)

_writes = itertools.count()


@cache
def _version() -> bytes:
    """A hash of the compiler's source and of the Python version, whose objects the VM reads."""
    found = hashlib.sha256(repr((sys.implementation.cache_tag, object.__basicsize__)).encode())
    sources = sorted(
        os.path.join(folder, name)
        for layer in COMPILER_LAYERS
        for folder, _, names in os.walk(Path(__file__).parents[1] / layer)
        for name in names
        if name.endswith(".py")
    )
    for source in sources:
        with open(source, "rb", buffering=0) as file:
            found.update(file.read())
    # With no sources to hash, match no earlier process.
    return found.digest() if sources else os.urandom(DIGEST_BYTES)


def path_of(identity: bytes) -> Path:
    """`identity` is all that the content depends on, besides pullback and Python."""
    return Path(options.cache_dir, hashlib.sha256(_version() + identity).hexdigest()[:40] + SUFFIX)


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def secure(folder: Path) -> bool:
    """Whether `folder` is safe to use. A cache of ours that others could write to is made so.

    A folder that has other uses too, such as /tmp, keeps its permissions.
    """
    if platform.is_trusted(status := folder.stat()):
        return True
    is_default = folder == Path(platform.default_cache_dir())
    is_cache = is_default or all(name.endswith(SUFFIX) for name in os.listdir(folder))
    if not is_cache or not platform.is_own(status) or status.st_mode & S_ISVTX:
        return False
    folder.chmod(PRIVATE)
    if not platform.is_trusted(folder.stat()):  # some file systems keep no permissions
        return False
    for *_, name in files(folder):
        _remove(folder / name)
    return True


def read(path: Path) -> bytes | None:
    """A damaged file counts as missing: running it would crash the process."""
    try:
        if not secure(path.parent):
            return None
        with open(path, "rb", buffering=0, opener=platform.open_private) as file:
            status = os.fstat(file.fileno())
            is_sound = S_ISREG(status.st_mode) and status.st_size <= MAX_CACHE_BYTES
            if not is_sound or not platform.is_trusted(status):
                return None
            stored = file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # recently used, for `_sweep`
    seal, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return content if seal == _seal(path, content) else None


def write(path: Path, content: bytes) -> None:
    """A reader sees the whole file or none of it."""
    draft = path.with_name(DRAFT + os.urandom(8).hex() + SUFFIX)
    try:
        path.parent.mkdir(PRIVATE, parents=True, exist_ok=True)
        if not secure(path.parent):
            return
        with open(draft, "xb", opener=platform.open_private) as file:
            file.write(_seal(path, content) + content)
        draft.replace(path)
    except OSError:
        _remove(draft)
    if next(_writes) % WRITES_BETWEEN_SWEEPS == 0:
        _sweep(path.parent)


def _remove(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)


def files(folder: str | Path) -> list[tuple[float, int, str]]:
    """The time, size and name of each file, latest used first. Others may be deleting them.

    A full cache has about 100,000, so nothing more of them is kept.
    """
    found = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in (x for x in entries if x.name.endswith(SUFFIX)):
            with suppress(OSError):
                status = entry.stat()
                found.append((status.st_mtime, status.st_size, entry.name))
    return sorted(found, reverse=True)


def _sweep(folder: Path) -> None:
    """Delete abandoned drafts, and the files that were used longest ago, down to the limit."""
    total, stale = 0, time.time() - DRAFT_SECONDS
    for used, size, name in files(folder):
        total += size
        if total > MAX_CACHE_BYTES or (name.startswith(DRAFT) and used < stale):
            _remove(folder / name)
