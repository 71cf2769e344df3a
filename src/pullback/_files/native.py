"""The safetensors format, and metadata for what it lacks."""

import json
import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from pullback._array.structured import structured
from pullback._files.disk import check_holds, mapped, replacing, size_of, tensor_from
from pullback._files.nesting import Outline
from pullback._support.dtypes import Array, DType, complex128, float64
from pullback._tensor.patterned import get_storage
from pullback._tensor.tensor import Tensor, value_of

VERSION = 1
METADATA = "pullback"

_TYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{8 * n}": np.dtype(f"{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}


def is_start(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def write(path: Path, leaves: dict[str, Any], outline: Outline | None) -> None:
    """The metadata has a note for every key, in order. That of an ordinary tensor is empty."""
    if "__metadata__" in leaves:
        raise ValueError("save: safetensors keeps the key '__metadata__' for itself")
    arrays: dict[str, Array] = {}
    notes: dict[str, dict[str, Any]] = {}
    names: dict[int, str] = {}
    for key, leaf in leaves.items():
        if not isinstance(leaf, Tensor):
            is_complex = isinstance(leaf, complex)
            notes[key] = {"complex": [leaf.real, leaf.imag]} if is_complex else {"value": leaf}
        elif (first := names.setdefault(id(leaf), key)) != key:
            notes[key] = {"same_as": first}
        else:
            arrays[key], notes[key] = _stored(leaf)
    ours = {"version": VERSION, "keys": notes} | ({"outline": outline} if outline else {})
    write_arrays(path, arrays, **{METADATA: json.dumps(ours)})


def write_arrays(path: Path, arrays: dict[str, Array], **metadata: str) -> None:
    # Readers of models look for "format", and "pt" says that the weights have PyTorch's layout.
    with replacing(path) as fresh:
        try:
            safetensors.numpy.save_file(arrays, fresh, {"format": "pt", **metadata})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _stored(x: Tensor) -> tuple[Array, dict[str, Any]]:
    array = np.asarray(value_of(get_storage(x), "save"), order="C")
    note: dict[str, Any] = {} if get_storage(x) is x else {"axis_classes": x.axis_classes}
    if x.dtype is complex128:
        return array[..., None].view(float64), note | {"dtype": "complex128"}
    return array, note


def read(file: BinaryIO) -> tuple[dict[str, Any], Outline | None]:
    places, metadata = _header(file)
    if not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
        with open(file.name, "rb") as newer:  # a save came between our opening and the library's
            return read(newer)
    notes: dict[str, Any] = {}
    outline = None
    if METADATA in metadata:
        ours = json.loads(metadata[METADATA])
        if ours["version"] > VERSION:
            raise ValueError(
                f"it has version {ours['version']} of pullback's format, and this pullback reads "
                f"up to version {VERSION}; upgrade pullback"
            )
        notes, outline = ours["keys"], ours.get("outline")
        if damaged := [key for key, note in notes.items() if not _is_note(note)]:
            raise ValueError(f"it is corrupt: its metadata for {damaged[0]!r} makes no sense")
    # Other tools may drop or add tensors and keep the metadata.
    found: dict[str, Any] = {}
    for key in notes | places:
        note = notes.get(key, {})
        if key in places:
            found[key] = _tensor(mapped(file, *places[key]), note)
        elif "value" in note:
            found[key] = note["value"]
        elif "complex" in note:
            found[key] = complex(*note["complex"])
        elif note.get("same_as") in found:
            found[key] = found[note["same_as"]]
    return found, outline


def _is_note(note: Any) -> bool:
    match note:
        case (
            {"value": None | int() | float() | str()}
            | {"complex": [int() | float(), int() | float()]}
            | {"same_as": str()}
        ):
            return len(note) == 1
        case {"dtype": "complex128", **rest} | {**rest}:
            return rest.keys() <= {"axis_classes"}
    return False


def _tensor(array: Array, note: dict[str, Any]) -> Tensor:
    if note.get("dtype") == "complex128":
        if array.dtype != float64 or array.shape[-1:] != (2,):
            raise ValueError("its metadata calls a tensor complex that is no pairs of float64")
        array = array.view(complex128)[..., 0]
    x = tensor_from(array)
    return structured(x, note["axis_classes"]) if "axis_classes" in note else x


def _header(file: BinaryIO) -> tuple[dict[str, tuple[int, list[int], DType]], dict[str, str]]:
    """Where each tensor starts, with its shape and type; and the metadata."""
    (length,) = struct.unpack("<Q", file.read(8))
    check_holds(file, start := 8 + length)
    places = {}
    try:
        with safetensors.safe_open(file.name, "numpy") as checked:
            metadata = checked.metadata() or {}
            for key in checked.offset_keys():  # the library has seen that they leave no gaps
                part = checked.get_slice(key)
                if (dtype := _TYPES.get(part.get_dtype())) is None:
                    raise ValueError(f"{key!r} has the type {part.get_dtype()}, which tensors lack")
                places[key] = start, part.get_shape(), dtype
                start += math.prod(part.get_shape()) * dtype.itemsize
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"it is truncated or corrupt, at {size_of(file):,} bytes: {error}"
        ) from None
    return places, metadata
