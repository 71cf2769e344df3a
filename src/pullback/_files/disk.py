"""Reading a file by mapping it, and replacing one in a single step."""

import glob
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pullback._ir.node import data
from pullback._support import memory, platform
from pullback._support.dtypes import Array, DType, canonical
from pullback._tensor.tensor import Tensor, wrap

UNFINISHED = ".partial"


def expand_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, `~` is the home folder. A name that is no user's, as in `~draft`, stays."""
    return Path(os.path.expanduser(path))


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def check_holds(file: BinaryIO, end: int) -> None:
    if end > (size := size_of(file)):
        raise ValueError(f"it is truncated: it has {size:,} bytes, and needs at least {end:,}")


def mapped(file: BinaryIO, start: int, shape: Sequence[int], dtype: DType) -> Array:
    """A part of `file`. Only this part is mapped, and only while the array lives."""
    count = math.prod(shape) * dtype.itemsize
    check_holds(file, start + count)
    if not count:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r", start, count))


def tensor_from(array: Array) -> Tensor:
    """The one copy. A tensor that stayed on a file's pages would change when the file does."""
    if array.dtype.name.startswith("float8"):
        own = memory.copy(array, canonical("bfloat16"))  # which holds them exactly
    elif array.dtype == np.bool_:  # kernels count on each being 0 or 1
        own = memory.copy(array.view(np.uint8), array.dtype)
    else:
        own = memory.copy(array, canonical(array.dtype))
    return wrap(data(own)).to_device(None)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write to. If all goes well, that file then takes the place of `path`."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not an ordinary file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    # A rename ignores the old file's permissions. So does root, which is why the bits are tested.
    if target.exists() and not (platform.may_write(target) and target.stat().st_mode & 0o222):
        raise PermissionError(
            f"cannot write {path}: it is read-only; make it writable, or choose another name"
        )
    if not platform.may_write(target.parent):
        raise PermissionError(f"cannot write {path}: the folder {target.parent} is read-only")
    with tempfile.TemporaryDirectory(UNFINISHED, _prefix(target), target.parent) as folder:
        fresh, ordinary = Path(folder, "new"), Path(folder, "mode")
        yield fresh
        with fresh.open("r+b") as file:
            os.fsync(file.fileno())
        ordinary.touch()
        platform.copy_access(target if target.exists() else ordinary, fresh)
        os.replace(fresh, target)
    platform.sync_folder(target.parent)


def remove_unfinished(path: Path) -> None:
    """Clear up after killed writers of `path`. No other may be at work."""
    target = Path(os.path.realpath(path))
    for folder in target.parent.glob(f"{glob.escape(_prefix(target))}{'?' * 8}{UNFINISHED}"):
        shutil.rmtree(folder, ignore_errors=True)


def _prefix(target: Path) -> str:
    return f".{target.name[:50]}."
