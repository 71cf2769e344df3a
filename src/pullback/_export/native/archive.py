"""A static library of one object file, with the index of symbols that linkers want."""

import struct
from collections.abc import Sequence
from itertools import accumulate

_MAGIC, _HEADER = b"!<arch>\n", 60
_BSD_NAME = 12  # bytes of a name before the content, which is then aligned to 8


def _make_member(name: str, content: bytes) -> list[bytes]:
    """It has no date and no owner, so that an export repeats."""
    head = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"
    return [head.encode(), content, b"\n" * (len(content) % 2)]


def make_archive(code: bytes, symbols: Sequence[str], is_bsd: bool) -> list[bytes]:
    """Apple's linker reads BSD's index. The others read System V's."""
    names = [f"{'_' * is_bsd}{name}\0".encode() for name in symbols]
    text, count = b"".join(names), len(names)
    if not is_bsd:
        text += b"\0" * (len(text) % 2)
        start = len(_MAGIC) + _HEADER + 4 + 4 * count + len(text)
        index = struct.pack(f">{count + 1}I", count, *[start] * count) + text
        return [_MAGIC, *_make_member("/", index), *_make_member("program.o/", code)]
    text += b"\0" * (-len(text) % 8)
    start = len(_MAGIC) + _HEADER + _BSD_NAME + 8 + 8 * count + len(text)
    places = accumulate(map(len, names[:-1]), initial=0)
    entries = b"".join(struct.pack("<2I", at, start) for at in places)
    index = struct.pack("<I", len(entries)) + entries + struct.pack("<I", len(text)) + text
    members = (
        name.ljust(_BSD_NAME, b"\0") + x
        for name, x in ((b"__.SYMDEF", index), (b"program.o", code))
    )
    return [_MAGIC, *(piece for x in members for piece in _make_member(f"#1/{_BSD_NAME}", x))]
