"""Choosing a format, by a file's name to write it and by its contents to read it."""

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

from pullback._files import archives, arrays, native, pytorch, pytorch_writer
from pullback._files.disk import replacing
from pullback._files.limits import MAX_QUOTED, MAX_TEXT_BYTES, check_size
from pullback._files.nesting import ZIP_MEMBER, Outline, nest
from pullback._tensor.patterned import Patterned

# What a folder is searched for, in this order.
_PATTERNS = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model.bin")
# What the parsers raise for bytes that make no sense.
_DAMAGE = (
    ArithmeticError, AttributeError, EOFError, LookupError, OSError, RuntimeError, SyntaxError,
    TypeError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
_WRITERS = {
    ".npy": arrays.write_npy,
    ".npz": arrays.write_npz,
    ".pt": pytorch_writer.write,
    ".pth": pytorch_writer.write,
}
# Suffixes by which other programs would expect a format that we do not write.
_FOREIGN = {
    ".7z", ".arrow", ".bz2", ".csv", ".dill", ".feather", ".gguf", ".gz", ".h5", ".hdf", ".hdf5",
    ".jpeg", ".jpg", ".joblib", ".json", ".jsonl", ".keras", ".mat", ".msgpack", ".nc", ".onnx",
    ".parquet", ".pickle", ".pkl", ".png", ".pt2", ".tflite", ".tgz", ".tif", ".tiff", ".toml",
    ".tsv", ".txt", ".wav", ".xlsx", ".xml", ".xz", ".yaml", ".yml", ".zarr", ".zip", ".zst",
}  # fmt: skip


def write(path: Path, leaves: dict[str, Any], outline: Outline | None) -> None:
    suffix = ".pt" if path.name == "pytorch_model.bin" else path.suffix.lower()
    if suffix in _FOREIGN:
        raise ValueError(
            f"save: cannot write {path}: pullback writes no {suffix} files; end the name in "
            f".safetensors, {', '.join(_WRITERS)}"
        )
    if suffix not in _WRITERS:
        return native.write(path, leaves, outline)
    with replacing(path) as fresh:
        try:
            if keys := [key for key, leaf in leaves.items() if isinstance(leaf, Patterned)]:
                raise ValueError(f"{keys[0]!r} is a structured tensor, which {suffix} cannot hold")
            with fresh.open("wb") as file:
                _WRITERS[suffix](file, leaves)
            if outline and suffix != ".npy":
                with zipfile.ZipFile(fresh, "a") as archive:
                    folder = "" if suffix == ".npz" else f"{pytorch_writer.FOLDER}/"
                    archive.writestr(zipfile.ZipInfo(folder + ZIP_MEMBER), json.dumps(outline))
        except ValueError as error:
            remedy = "end the name in .safetensors"
            raise ValueError(f"save: cannot write {path}: {error}; {remedy}") from None
        except OSError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def read(path: Path) -> tuple[Any, Any]:
    """What a file holds, and the same as a nested tree if the file has an outline of one."""
    if path.is_dir():
        path = _choose_file(path)
    return (_read_shards(path), None) if _is_index(path) else _read_file(path)


def _is_index(path: Path) -> bool:
    if path.suffix != ".json":
        return False
    with path.open("rb") as file:  # the first release wrote safetensors under any name
        return not native.is_start(file.read(32))


@contextmanager
def _open_for_reading(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        try:
            yield file
        except ValueError as error:
            raise ValueError(f"load: cannot read {path}: {str(error)[:MAX_QUOTED]}") from None
        except _DAMAGE as error:
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise ValueError(f"load: cannot read {path}: it is corrupt ({cause})") from None


def _read_file(path: Path) -> tuple[Any, Any]:
    with _open_for_reading(path) as file:
        found, outline = _contents(file)
        return found, nest(outline, found) if outline else None


def _contents(file: BinaryIO) -> tuple[Any, Outline | None]:
    start = file.read(32)
    file.seek(0)
    if native.is_start(start):
        return native.read(file)
    if start.startswith(arrays.MAGIC):
        return arrays.read_npy(file), None
    if start.startswith(b"PK"):
        return _archive(file)
    if start.startswith(b"\x80"):
        return pytorch.read_legacy(file), None
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer; fetch the file with `git lfs pull`")
    if len(start) < 9:
        raise ValueError(f"it is empty or truncated: it has {len(start)} bytes")
    raise ValueError(f"it is no safetensors, NumPy or PyTorch file: it starts with {start[:16]!r}")


def _archive(file: BinaryIO) -> tuple[Any, Outline | None]:
    with archives.open_archive(file) as archive:
        names = archive.namelist()
        for name in names:
            if name.split("/")[1:] == ["data.pkl"]:
                folder = name.removesuffix("data.pkl")
                return pytorch.read_archive(file, archive, folder), _outline(archive, folder)
        if not all(name.endswith(".npy") or name == ZIP_MEMBER for name in names):
            raise ValueError("it is a zip archive, but not one from numpy.savez or torch.save")
        return arrays.read_npz(file, archive), _outline(archive, "")


def _outline(archive: zipfile.ZipFile, folder: str) -> Any:
    if (name := folder + ZIP_MEMBER) not in archive.namelist():
        return None
    if (size := archive.getinfo(name).file_size) > MAX_TEXT_BYTES:
        raise ValueError(f"its {ZIP_MEMBER} is over the limit of {MAX_TEXT_BYTES:,} bytes")
    with archive.open(name) as stream:
        return json.loads(stream.read(size))


def _choose_file(folder: Path) -> Path:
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
    with _open_for_reading(index) as file:
        check_size(index)
        table = json.load(file)
        if not isinstance(table, dict) or not isinstance(homes := table.get("weight_map"), dict):
            raise ValueError('it has no "weight_map", so it is not the index of a checkpoint')
        for name in dict.fromkeys(homes.values()):
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"it names the shard {name!r}, which is outside its folder")
    return homes


def _read_shards(index: Path) -> dict[str, Any]:
    names = dict.fromkeys((homes := read_index(index)).values())
    if absent := [name for name in names if not os.path.isfile(index.parent / name)]:
        raise FileNotFoundError(
            f"load: {index} names the shard {absent[0]!r:.200}, which is missing"
        )
    once = cache(_read_file)  # a shard can be named in many ways
    shards = {name: once(index.parent / name)[0] for name in names}
    for key, name in homes.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise ValueError(
                f"load: {index} says that {key!r:.200} is in {name:.200}, but it is not"
            )
    found = {key: shards[name][key] for key, name in homes.items()}
    for shard in {id(shard): shard for shard in shards.values()}.values():
        found |= {key: x for key, x in shard.items() if key not in found}  # the index may lack some
    return found
