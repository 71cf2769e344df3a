"""The user's line that made a node."""

from __future__ import annotations

import linecache
import os
import sys
import threading
import warnings
from itertools import islice
from types import CodeType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MAX_REMEMBERED = 100_000


class Source:
    """A place in the user's code. The line number is only worked out when it is shown."""

    __slots__ = ("code", "literal", "offset")

    def __init__(self, code: CodeType, offset: int) -> None:
        self.code, self.offset = code, offset
        self.literal: tuple[Any, Any] = None, None  # the last number used here, and its node

    @property
    def line(self) -> int:
        spans = self.code.co_lines()
        return next((n for start, end, n in spans if start <= self.offset < end and n), 0)

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()

    @property
    def expression(self) -> str:
        """The part of the line that is running, or nothing if it is unknown or spans lines."""
        first, last, start, end = next(islice(self.code.co_positions(), self.offset // 2, None))
        if first is None or first != last or start is None:
            return ""
        line = linecache.getline(self.code.co_filename, first)
        return line.encode()[start:end].decode(errors="replace").strip()

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"

    def quote(self) -> str:
        return f"{self}: {self.text}" if self.text else str(self)


class _Inherited(threading.local):
    source: Source | None = None


# While a transformation rewrites a node, the new nodes take the line of the old one.
inherited = _Inherited()
_sources: dict[tuple[int, int], Source] = {}
_own_files: set[str] = set()  # those of this package that `here` has met


def here(depth: int = 2) -> Source:
    """The innermost line that is running outside this package, from `depth` frames up."""
    if (source := inherited.source) is not None:
        return source
    frame: Any = sys._getframe(depth)
    while (code := frame.f_code).co_filename in _own_files and (outer := frame.f_back):
        frame = outer
    key = id(code), frame.f_lasti
    if (source := _sources.get(key)) is None:
        if code.co_filename.startswith(_PACKAGE) and frame.f_back:
            _own_files.add(code.co_filename)
            return here(depth + 1)
        if len(_sources) > _MAX_REMEMBERED:
            _sources.clear()
        source = _sources[key] = Source(code, key[1])
    return source


def called_by_user(depth: int) -> bool:
    """Whether the frame this far above the caller's is outside the package."""
    return not sys._getframe(depth + 1).f_code.co_filename.startswith(_PACKAGE)


def is_in_package(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_users_code(code: CodeType) -> bool:
    """Whether it is outside both this package and Python's own library."""
    file = code.co_filename
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "site-packages" not in file
    return not (is_standard or file.startswith(_PACKAGE))


class attributed_to:  # noqa: N801 (it reads as a function)
    """Nodes made inside the block belong to `source`, or to the running line if it is None."""

    def __init__(self, source: Source | None) -> None:
        self.source = source

    def __enter__(self) -> None:
        self.outer, inherited.source = inherited.source, self.source

    def __exit__(self, *error: object) -> None:
        inherited.source = self.outer


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line."""
    frame: Any = sys._getframe(0)
    level = 1
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
