"""The metadata of a GGUF file, and where its tensors lie.

The gguf package's reader takes seconds for a vocabulary, and trusts the counts of a corrupt file.
"""

import math
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pullback._files.disk import check_holds, mapped, size_of
from pullback.models._folders import extra

STRING, ARRAY = 8, 9
NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?"}
NUMBERS |= {10: "u8", 11: "i8", 12: "f8"}
MAX_ITEMS = 10_000_000  # in an array of the metadata; a large vocabulary has 260,000


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Any  # a `gguf.GGMLQuantizationType`
    start: int
    row_bytes: int

    def read(self, path: Path) -> Any:
        """The bytes of each row."""
        with path.open("rb") as file:
            return mapped(file, self.start, (*self.shape[:-1], self.row_bytes), np.dtype(np.uint8))


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._left = file, size_of(file)

    def take(self, count: int) -> bytes:
        if count > self._left:
            raise ValueError("it ends inside its header")
        self._left -= count
        return self._file.read(count)

    def whole(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int = 8, most: int = MAX_ITEMS) -> int:
        if (found := self.whole(size)) > most:
            raise ValueError(f"a count of {found:,} is above the limit of {most:,}")
        return found

    def text(self) -> str:
        return self.take(self.count(most=10 * MAX_ITEMS)).decode()

    def value(self) -> Any:
        is_array = (kind := self.whole(4)) == ARRAY
        kind, count = (self.whole(4), self.count()) if is_array else (kind, 1)
        if kind == STRING:
            items = [self.text() for _ in range(count)]
        elif kind in NUMBERS:
            dtype = np.dtype(f"<{NUMBERS[kind]}")
            items = np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        else:
            raise ValueError(f"a value has the unknown type {kind}")
        return items if is_array else items[0]

    def entry(self, gguf: Any) -> Entry:
        name, sizes = self.text(), [self.whole(8) for _ in range(self.count(4, most=4))]
        kind = gguf.GGMLQuantizationType(self.whole(4))
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if not sizes or sizes[0] % block:
            raise ValueError(f"the rows of {name!r:.200} are not whole blocks")
        return Entry(name, tuple(sizes[::-1]), kind, self.whole(8), sizes[0] // block * block_bytes)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """It raises `ValueError` with the cause."""
    gguf = extra("gguf")
    with path.open("rb") as file:
        cursor = _Cursor(file)
        if cursor.take(4) != b"GGUF" or cursor.whole(4) not in (2, 3):
            raise ValueError("it does not start as one of version 2 or 3, in little-endian order")
        tensors, pairs = cursor.count(), cursor.count()
        fields = {cursor.text(): cursor.value() for _ in range(pairs)}
        entries = [cursor.entry(gguf) for _ in range(tensors)]
        if type(alignment := fields.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError("general.alignment is no positive number")
        base = file.tell() + -file.tell() % alignment
        for x in entries:
            check_holds(file, base + x.start + math.prod(x.shape[:-1]) * x.row_bytes)
    return fields, {x.name: x._replace(start=base + x.start) for x in entries}
