"""Telling formats apart by their contents, and finding the files of a checkpoint."""

import json
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from pullback._files import archives, arrays, native, pytorch
from pullback._files.limits import MOST_QUOTED, check_size

# What a folder is searched for, in this order.
_PATTERNS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")
# What the parsers raise for bytes that make no sense.
_DAMAGE = (
    ArithmeticError, AttributeError, EOFError, LookupError, OSError, RuntimeError, SyntaxError,
    TypeError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read(path: Path) -> Any:
    if path.is_dir():
        path = _chosen(path)
    return _sharded(path) if path.suffix == ".json" else _single(path)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        try:
            yield file
        except ValueError as error:
            raise ValueError(f"load: cannot read {path}: {str(error)[:MOST_QUOTED]}") from None
        except _DAMAGE as error:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise ValueError(f"load: cannot read {path}: it is corrupt ({cause})") from None


def _single(path: Path) -> Any:
    with _opened(path) as file:
        start = file.read(32)
        file.seek(0)
        if start[4:9] == b"\0\0\0\0{":
            return native.read(file)
        if start.startswith(arrays.MAGIC):
            return arrays.read_npy(file)
        if start.startswith(b"PK"):
            return _archive(file)
        if start.startswith(b"\x80"):
            return pytorch.read_legacy(file)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is only a Git LFS pointer; fetch the file with `git lfs pull`")
        if len(start) < 9:
            raise ValueError(f"it is empty or truncated: it has {len(start)} bytes")
        raise ValueError(
            f"it is no safetensors, NumPy or PyTorch file: it starts with {start[:16]!r}"
        )


def _archive(file: BinaryIO) -> Any:
    with archives.opened(file) as archive:
        names = archive.namelist()
        for name in names:
            if name.split("/")[1:] == ["data.pkl"]:
                return pytorch.read_archive(file, archive, name.removesuffix("data.pkl"))
        if not all(name.endswith(".npy") for name in names):
            raise ValueError("it is a zip archive, but not one from numpy.savez or torch.save")
        return arrays.read_npz(file, archive)


def _chosen(folder: Path) -> Path:
    for pattern in _PATTERNS:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            names = ", ".join(path.name for path in found[:4])
            raise ValueError(
                f"load: {folder} holds several files to choose from ({names}); name one"
            )
        if found:
            return found[0]
    raise FileNotFoundError(f"load: {folder} holds no file like {' or '.join(_PATTERNS)}")


def read_index(index: Path) -> dict[str, str]:
    """For each key of a checkpoint, the name of the shard that holds it."""
    with _opened(index) as file:
        check_size(index)
        table = json.load(file)
        if not isinstance(table, dict) or not isinstance(homes := table.get("weight_map"), dict):
            raise ValueError('it has no "weight_map", so it is not the index of a checkpoint')
        for name in dict.fromkeys(homes.values()):
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"it names the shard {name!r}, which is outside its folder")
    return homes


def _sharded(index: Path) -> dict[str, Any]:
    names = dict.fromkeys((homes := read_index(index)).values())
    if absent := [name for name in names if not os.path.isfile(index.parent / name)]:
        raise FileNotFoundError(
            f"load: {index} names the shard {absent[0]!r:.200}, which is missing"
        )
    once = cache(_single)  # a shard can be named in many ways
    shards = {name: once(index.parent / name) for name in names}
    for key, name in homes.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise ValueError(
                f"load: {index} says that {key!r:.200} is in {name:.200}, but it is not"
            )
    return {key: shards[name][key] for key, name in homes.items()}
