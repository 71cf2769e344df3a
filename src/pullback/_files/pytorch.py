"""The two formats of `torch.save`: a zip archive, and the older run of pickles and storages."""

import io
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, BinaryIO

import numpy as np

from pullback._array.arithmetic import negative
from pullback._array.mathematics import conj
from pullback._files import objects
from pullback._files.disk import check_holds, mapped, size_of, tensor_from
from pullback._files.limits import GIB, MIB, Budget
from pullback._files.pickles import Instance, Opaque, Unpickler
from pullback._primitives.views import MAX_AXES
from pullback._support.dtypes import KIND, Array, DType, uint8
from pullback._tensor.tensor import Tensor

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
OTHERS = "__other_tensors__"


def _checked(dtype: Any) -> DType:
    if not isinstance(dtype, np.dtype):
        name = dtype if isinstance(dtype, str) else "unknown"
        raise ValueError(f"it holds data of the type {name:.200}, which tensors lack")
    return dtype


class _Storage(Opaque):
    def __init__(self, key: str, dtype: DType, count: int) -> None:
        self.key, self.dtype, self.count, self.nbytes = key, dtype, count, count * dtype.itemsize
        self.views: list[_View] = []


class _View(Opaque):
    """A tensor, before its storage is read."""

    def __init__(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, dtype: DType, flags: Any
    ) -> None:
        if max(len(shape), len(strides)) > MAX_AXES:
            raise ValueError(f"a tensor in it has more than {MAX_AXES} axes")
        numbers = offset, storage.nbytes, *shape, *strides
        if any(type(n) is not int or not 0 <= n < 2**63 for n in numbers):
            raise ValueError("a tensor in it has a size or stride that is no whole number")
        self.storage, self.offset, self.dtype = storage, offset, _checked(dtype)
        self.shape, self.strides = tuple(shape), tuple(strides)
        self.conj, self.neg = (bool((flags or {}).get(name)) for name in ("conj", "neg"))
        storage.views.append(self)

    def tensor(self, content: Array) -> Tensor:
        size = self.dtype.itemsize
        last = self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if 0 in self.shape:
            return tensor_from(np.empty(self.shape, self.dtype))
        if content.size != self.storage.nbytes or (last + 1) * size > content.size:
            raise ValueError(f"a tensor of shape {self.shape} does not fit its storage")
        strides = [stride * size for stride in self.strides]
        x = tensor_from(np.ndarray(self.shape, self.dtype, content, self.offset * size, strides))
        x = conj(x) if self.conj else x
        return negative(x) if self.neg else x


def _view(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _View:
    return _View(storage, offset, shape, strides, storage.dtype, rest[2] if rest[2:] else None)


def _typed_view(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> _View:
    return _View(storage, offset, shape, strides, rest[2], rest[3] if rest[3:] else None)


def _retyped(maker: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """A tensor with attributes, or of a subclass."""
    if maker in _VIEWS:
        return _VIEWS[maker](*arguments)
    found = Instance(kind, arguments)  # such as a wrapper, whose attributes hold its data
    found.state = state
    return found


STORAGES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
    "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
    "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
_QUANTIZED = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32"}
_VIEWS: dict[str, Callable[..., _View]] = {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _typed_view,
}
_NAMES: dict[str, Any] = {
    **objects.NAMES,
    **_VIEWS,
    **{
        f"{module}.{name}Storage": np.dtype(dtype)
        for module in ("torch", "torch.cuda")
        for name, dtype in (STORAGES | _QUANTIZED).items()
    },
    **{
        f"torch.{dtype}": np.dtype(dtype)
        for dtype in (*map(str, KIND), "float8_e4m3fn", "float8_e5m2")
    },
    "torch.Size": tuple,
    "torch.device": lambda kind, index=None: kind if index is None else f"{kind:s}:{index:d}",
    "torch.storage.UntypedStorage": uint8,
    "torch.torch_version.TorchVersion": lambda text: text,
    "torch._tensor._rebuild_from_type": _retyped,
    "torch._tensor._rebuild_from_type_v2": _retyped,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda view, *_: view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
}


def _note_storage(storages: list[_Storage], identifier: Any) -> Any:
    if identifier[0] == "module":  # the older format keeps a class with its source
        return identifier[1]
    _, dtype, key, _, count, *window = identifier
    if any(window) or type(key) is not str or type(count) is not int:
        raise ValueError("a storage in it is damaged, or is from before PyTorch 0.4")
    storages.append(found := _Storage(key, _checked(dtype), count))
    return found


class _Reader(objects.Converter):
    """Puts tensors in place of views. Views that are alike become one tensor, as ties are."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(Budget("its pickle", size_of(file), MIB))
        self.storages: list[_Storage] = []  # one for each tensor in the pickle
        # A bound method would make a cycle, which would keep the tensors alive.
        self.unpickler = Unpickler(_NAMES, partial(_note_storage, self.storages), self.budget)
        self._tensor_budget = Budget("its tensors", size_of(file), GIB)  # views may repeat elements
        self._tensors: dict[Any, Tensor] = {}

    def read(self, tree: Any, content: Callable[[str], Array]) -> Any:
        """Tensors that the plain data has no place for, such as attributes of others, are added."""
        self._content = content
        found = self.convert(tree)
        given = len(self._tensors)
        for storage in self.storages:
            for view in tuple(storage.views) or [storage]:
                self.leaf(view)
        if others := list(self._tensors.values())[given:]:
            if type(found) is not dict or OTHERS in found:
                return {"__value__": found, OTHERS: others}
            found[OTHERS] = others
        return found

    def leaf(self, x: Opaque) -> Tensor:
        if isinstance(x, _Storage):
            x = _View(x, 0, (x.count,), (1,), x.dtype, None)
        assert isinstance(x, _View)
        storage = x.storage
        key = storage.key, storage.nbytes, x.offset, x.shape, x.strides, x.dtype, x.conj, x.neg
        if key not in self._tensors:
            size = math.prod(x.shape) * x.dtype.itemsize
            self._tensor_budget.spend(size, f"one of shape {x.shape}")
            self._tensors[key] = x.tensor(self._content(storage.key))
        return self._tensors[key]


def read_archive(file: BinaryIO, archive: zipfile.ZipFile, folder: str) -> Any:
    checked: set[str] = set()
    members, reader = Budget("its members", size_of(file), GIB), _Reader(file)
    reader.budget.spend(archive.getinfo(folder + "data.pkl").file_size, "unpacking")
    for entry in archive.infolist():
        members.spend(entry.file_size, entry.filename)

    @cache
    def unpacked(entry: zipfile.ZipInfo) -> Array:
        with archive.open(entry) as stream:  # with no size, it would unpack all that is there
            return np.frombuffer(stream.read(entry.file_size + 1), uint8)

    def member(name: str) -> Array:
        entry = archive.getinfo(folder + name)
        if entry.compress_type != zipfile.ZIP_STORED:  # another tool has packed it again
            return unpacked(entry)
        lengths = mapped(file, entry.header_offset + 26, (2,), np.dtype("<u2")).tolist()
        content = mapped(file, entry.header_offset + 30 + sum(lengths), (entry.file_size,), uint8)
        # PyTorch can be told to leave the checksum at 0.
        if name not in checked and entry.CRC and zlib.crc32(content.data) != entry.CRC:
            raise ValueError(f"it is corrupt: the checksum of {entry.filename} is wrong")
        checked.add(name)
        return content

    names = set(archive.namelist())
    if folder + "constants.pkl" in names:
        raise ValueError("it is a TorchScript program; save the module's state_dict() instead")
    _check_order(folder + "byteorder" not in names or member("byteorder").tobytes() == b"little")
    tree = reader.unpickler.read(io.BytesIO(member("data.pkl").data))
    return reader.read(tree, lambda key: member(f"data/{key}"))


def read_legacy(file: BinaryIO) -> Any:
    unpickler = (reader := _Reader(file)).unpickler
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        if unpickler.read(stream) != LEGACY_MAGIC:
            raise ValueError(
                "it is a pickle, but not one that torch.save wrote, and loading runs no code"
            )
        _, system, tree, order = (unpickler.read(stream) for _ in range(4))
        at = stream.tell()
    _check_order(system["little_endian"])
    starts, storages = {}, {storage.key: storage for storage in reversed(reader.storages)}
    for key in order:
        if type(key) is not str:
            raise ValueError("it is corrupt: the name of a storage is no string")
        (count,) = struct.unpack("<Q", mapped(file, at, (8,), uint8).data)
        if count * storages[key].dtype.itemsize != storages[key].nbytes:
            raise ValueError("it is corrupt: it gives two sizes for one storage")
        starts[key] = at + 8
        at += 8 + storages[key].nbytes
    check_holds(file, at)
    return reader.read(tree, lambda key: mapped(file, starts[key], (storages[key].nbytes,), uint8))


def _check_order(little_endian: bool) -> None:
    if not little_endian:
        raise ValueError("it was written on a big-endian machine, which is not supported")
