"""Opening a zip archive, with the checks that `zipfile` leaves out."""

import struct
import zipfile
from typing import BinaryIO

from pullback._files.disk import size_of

_END = b"PK\5\6"
_LONGEST_END = 22 + 0xFFFF  # with its comment


def open_archive(file: BinaryIO) -> zipfile.ZipFile:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is truncated: the table at the end of the zip archive is missing")
    archive = zipfile.ZipFile(file)
    entries = archive.infolist()
    file.seek(max(0, size_of(file) - _LONGEST_END))
    (count,) = struct.unpack_from("<H", tail := file.read(), tail.rindex(_END) + 10)
    if count not in (len(entries) & 0xFFFF, 0xFFFF):  # a damaged length hides the next entries
        raise ValueError(f"it is corrupt: its table lists {len(entries)} of {count} members")
    for entry in entries:
        # Of the other methods, `zipfile` unpacks any amount at once.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{entry.filename} is packed by a method other than deflate")
    return archive
