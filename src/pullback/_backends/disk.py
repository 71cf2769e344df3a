"""The files in which compiled kernels are kept between processes."""

import contextlib
import hashlib
import itertools
import os
import tempfile
from pathlib import Path

from pullback._graph.options import options

MOST_CACHE_BYTES = 256 << 20
WRITES_BETWEEN_SWEEPS = 256
SUFFIX = ".pbk"
DIGEST_BYTES = 32

_writes = itertools.count()


def path_of(identity: bytes) -> Path:
    """`identity` is all that the code depends on."""
    return Path(options.cache_dir, hashlib.sha256(identity).hexdigest()[:40] + SUFFIX)


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read(path: Path) -> bytes | None:
    """A damaged file counts as missing: running it would crash the process."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # recently used, for `_sweep`
    seal, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return content if seal == _seal(path, content) else None


def write(path: Path, content: bytes) -> None:
    """The cache only saves time, so a full or read-only disk is no error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(SUFFIX, "draft", path.parent)
        with open(handle, "wb") as file:
            file.write(_seal(path, content) + content)
        os.chmod(draft, 0o644)
        os.replace(draft, path)
    if next(_writes) % WRITES_BETWEEN_SWEEPS == 0:
        with contextlib.suppress(OSError):
            _sweep(path.parent)


def _sweep(folder: Path) -> None:
    """Delete the files that were used longest ago, down to the limit."""
    files = [
        (entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(SUFFIX)
    ]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > MOST_CACHE_BYTES:
            os.unlink(path)
