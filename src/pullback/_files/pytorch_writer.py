"""Writing the zip format of `torch.save`, which `torch.load` opens with `weights_only=True`.

The pickle is assembled by hand, since `pickle` only names functions that it can import.
"""

import pickle
import pickletools
import struct
import zipfile
from typing import Any, BinaryIO

import numpy as np

from pullback._files.pytorch import STORAGES
from pullback._ir.shapes import row_major
from pullback._support.dtypes import Array
from pullback._tensor.tensor import Tensor, value_of

FOLDER = "archive"  # which holds every member
ALIGNMENT = 64  # of the members, for `torch.load(mmap=True)`
_HEADER_BYTES = 30 + 20 + 4  # a member's local header, its zip64 field, and the padding's header
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGES.items()}


def write(file: BinaryIO, leaves: dict[str, Any]) -> None:
    """A dict, or one tensor if that is the whole tree. Tied tensors share a storage."""
    storages: dict[int, tuple[str, Array]] = {}

    def encode(leaf: Any) -> bytes:
        if not isinstance(leaf, Tensor):
            return _plain(leaf)
        if id(leaf) not in storages:
            storages[id(leaf)] = str(len(storages)), np.asarray(value_of(leaf, "save"))
        return _tensor(*storages[id(leaf)])

    if list(leaves) == [""] and isinstance(leaves[""], Tensor):
        tree = encode(leaves[""])
    else:
        items = (_plain(key) + encode(leaf) + pickle.SETITEM for key, leaf in leaves.items())
        tree = pickle.EMPTY_DICT + b"".join(items)

    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: bytes | memoryview) -> None:
            entry = zipfile.ZipInfo(f"{FOLDER}/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(entry.filename)) % ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.write(content)

        add("data.pkl", pickle.PROTO + b"\2" + tree + pickle.STOP)
        add("byteorder", b"little")
        add("version", b"3\n")
        for key, array in storages.values():
            add(f"data/{key}", array.ravel().view(np.uint8).data)


def _plain(value: Any) -> bytes:
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _tensor(key: str, array: Array) -> bytes:
    if name := _STORAGE_NAMES.get(array.dtype.name):
        kind, count, version, dtype = _global("torch", f"{name}Storage"), array.size, 2, b""
    else:  # the newer types have no class of storage
        kind, count, version = _global("torch.storage", "UntypedStorage"), array.nbytes, 3
        dtype = _global("torch", array.dtype.name)
    storage = _tuple(_plain("storage"), kind, *map(_plain, (key, "cpu", count))) + pickle.BINPERSID
    view = map(_plain, (0, array.shape, tuple(row_major(array.shape)), False))
    hooks = _global("collections", "OrderedDict") + _tuple() + pickle.REDUCE
    rebuild = _global("torch._utils", f"_rebuild_tensor_v{version}")
    return rebuild + _tuple(storage, *view, hooks, dtype) + pickle.REDUCE
