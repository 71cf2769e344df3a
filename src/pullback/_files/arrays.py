"""NumPy's formats: `.npy`, and the zip archive of those, `.npz`."""

import io
import math
import zipfile
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from pullback._files.disk import mapped, size_of, tensor_from
from pullback._files.limits import GIB, MIB, Budget
from pullback._files.nesting import ZIP_MEMBER
from pullback._support.dtypes import Array, DType, bfloat16
from pullback._tensor.tensor import Tensor, value_of

MAGIC = npy.MAGIC_PREFIX
_LONGEST_HEADER = 12 + 10_000  # NumPy's own limit
# The zip comments of members that stand for what NumPy lacks. Other readers ignore them.
_BFLOAT16, _SCALAR, _NONE = b"pullback: bfloat16", b"pullback: Python scalar", b"pullback: None"


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, DType, io.BytesIO]:
    """Also what was read, placed after the header. Seeking can turn off a zip's checksum."""
    start = io.BytesIO(stream.read(_LONGEST_HEADER))  # NumPy would read any length that it is told
    first = npy.read_magic(start) == (1, 0)
    parse = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = parse(start)
    except (MemoryError, RecursionError):  # as Python's parser reports it
        raise ValueError("its header is nested too deeply") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, and loading runs no code from a file")
    if dtype.shape:  # it would add axes to the shape
        raise ValueError(f"it is corrupt: its header has the type {dtype}")
    return shape, fortran, dtype, start


def read_npy(file: BinaryIO) -> Any:
    shape, fortran, dtype, start = _header(file)
    array = mapped(file, start.tell(), shape[::-1] if fortran else shape, dtype)
    if dtype.kind not in "biufc":
        raise ValueError(f"it holds {dtype}, which tensors cannot")
    file.seek(start.tell() + array.nbytes)
    if file.read(len(MAGIC)) not in (b"", MAGIC):  # a further array may follow
        raise ValueError(f"it is corrupt: it has more data than the shape {shape} takes")
    return tensor_from(array.T if fortran else array)


def read_npz(file: BinaryIO, archive: zipfile.ZipFile) -> dict[str, Any]:
    budget = Budget("its arrays", size_of(file), 4 * GIB)  # masks pack very well
    for entry in archive.infolist():
        budget.spend(entry.file_size, entry.filename)
    names = dict.fromkeys(name for name in archive.namelist() if name != ZIP_MEMBER)
    return {name.removesuffix(".npy"): _member(archive, name) for name in names}


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as stream:
        shape, fortran, dtype, start = _header(stream)
        size = archive.getinfo(name).file_size - start.tell()
        needed = math.prod(shape) * dtype.itemsize
        content = bytearray(start.read())  # it grows with what is really there
        while size == needed and (piece := stream.read(MIB)):
            content += piece
    if not len(content) == size == needed:
        raise ValueError(f"it is corrupt: {name} has {size:,} bytes for the shape {shape}")
    array = np.ndarray(shape, dtype, content, order="F" if fortran else "C")
    if (note := archive.getinfo(name).comment) in (_SCALAR, _NONE):
        return array.item() if note == _SCALAR else None
    if note == _BFLOAT16:
        array = array.astype(bfloat16)
    return array if dtype.kind in "SUMm" else tensor_from(array)


def write_npy(file: BinaryIO, leaves: dict[str, Any]) -> None:
    if list(leaves) != [""] or not isinstance(x := leaves[""], Tensor):
        raise ValueError(".npy holds one array, and not a tree or a Python value")
    if x.dtype == bfloat16:
        raise ValueError(".npy cannot hold bfloat16")
    npy.write_array(file, np.asarray(value_of(x, "save")), allow_pickle=False)


def write_npz(file: BinaryIO, leaves: dict[str, Any]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for key, leaf in leaves.items():
            if (entry := zipfile.ZipInfo(f"{key}.npy")).filename != f"{key}.npy":
                raise ValueError(f".npz cannot hold the key {key!r}")
            array, entry.comment = _encode(key, leaf)
            with archive.open(entry, "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _encode(key: str, leaf: Any) -> tuple[Array, bytes]:
    """An array that NumPy reads without pickle, and the comment that tells what it was."""
    if leaf is None:
        return np.empty(0), _NONE
    if isinstance(leaf, Tensor):
        array = np.asarray(value_of(leaf, "save"))
        return (array.astype(np.float32), _BFLOAT16) if leaf.dtype == bfloat16 else (array, b"")
    array = np.asarray(leaf)
    if array.dtype.hasobject or (isinstance(leaf, str) and leaf.endswith("\0")):
        raise ValueError(f".npz cannot hold {key!r}, which is {leaf!r:.80}")
    return array, _SCALAR
