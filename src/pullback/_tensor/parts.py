"""Writes to slices, reshapes and other parts of a tensor. A part is a snapshot, and no view.

A write to a part that has no name, as in `x[i][j] = v`, lands in the whole. A write to a named part
stays there, and is *stray* until the part is read: to read the whole before that raises.
"""

from __future__ import annotations

import dis
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count, islice
from types import CodeType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from pullback._ir.node import Node
from pullback._ir.source import Source, here
from pullback._tensor.provenance import is_library_file

MAX_DEPTH = 16  # parts of parts; a loop that says `x = x[1:]` must not keep a link for each turn
_STORES = "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"

# Writes to a tensor. If the flag is set, what it writes passes no derivative on.
Write: TypeAlias = Callable[[Any, bool], None]
Span: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # from a line and column, to another
Window: TypeAlias = list[range]  # the positions along each axis


class Lens(NamedTuple):
    """How one kind of part relates to its whole. The functions take the link's `key` first."""

    lift: Callable[[Any, Write, Any, bool], None]  # makes a write to the part in the whole
    # Where the part lies in a whole of some shape, or None if that depends on data.
    window: Callable[[Any, Any], Window | None] = lambda key, shape: list(map(range, shape))
    is_view: bool = True  # False where NumPy copies, so that no one expects a named write to land


# From a part to its whole: the lens, its key, the whole, the whole's own link, the expression that
# made the part, and the number of links. It is a plain tuple, since every slice makes one.
Link: TypeAlias = "tuple[Lens, Any, weakref.ref[Linkable], Link | None, Source, int]"


class Linkable:
    """The base of `Tensor` that tracks which tensor it is a part of, and writes to its parts."""

    __slots__ = ("__weakref__", "_link", "_node", "_strays")
    _node: Node
    _link: Link | None  # to the tensor that it is a part of
    _strays: Strays | None  # the writes to it, or to its parts, that nothing has read

    def _holder(self) -> Linkable:
        """The handle that holds its elements."""
        return self


Part = TypeVar("Part", bound=Linkable)


def link(part: Part, whole: Linkable, lens: Lens, key: Any = None) -> Part:
    outer, source = whole._link, here(3)
    if outer is None or outer[5] == MAX_DEPTH:
        part._link = lens, key, weakref.ref(whole), None, source, 1
    else:
        part._link = lens, key, weakref.ref(whole), outer, source, outer[5] + 1
    return part


def write_through(x: Linkable, write: Write) -> None:
    """Write to `x`, and to each whole that the write is to land in."""
    write(x, False)
    pass_on(x, write)


def pass_on(x: Linkable, write: Write) -> None:
    """Repeat a write to the part `x` in each whole that it lands in, or note it as stray."""
    target: Linkable | None = x
    way, source = x._link, here()
    while way and (
        _is_inside(way[4], source) or (way[0].is_view and _expects_view(way[4], source))
    ):
        lens, key, whole, way, *_ = way
        write, target = partial(lens.lift, key, write), whole()
        if target is not None:
            write(target, False)
    if way:
        note_stray_write(target, way)


def _expects_view(taken: Source, written: Source) -> bool:
    """A library such as SciPy writes to parts as to NumPy's views, and no user can change that."""
    return is_library_file(written.code.co_filename) and is_library_file(taken.code.co_filename)


_serials = count()
_reported: dict[Source, int] = {}  # for each line that has raised, a serial from that moment


class StrayWrite:
    """A write to a named part that has not been read since."""

    def __init__(self, part: Linkable | None) -> None:
        self.part = None if part is None else weakref.ref(part)
        self.source, self.serial = here(), next(_serials)
        self.wholes: list[weakref.ref[Linkable]] = []

    def is_lost(self) -> bool:
        """Whether the part is gone, so that nothing can read it any more."""
        return self.part is None or self.part() is None

    def is_news(self) -> bool:
        """Whether to report it. One error covers all that its line has written so far."""
        return self.serial > _reported.get(self.source, -1)

    def report(self) -> RuntimeError:
        _reported[self.source] = next(_serials)
        return RuntimeError(
            f"a part of this tensor was written to at {self.source.quote()}\nA slice, a row, a "
            "reshape or a value of state_dict() is a tensor of its own, so that write did not "
            "change this one. To change it, index it in the assignment, as in x[i] += v, or write "
            "to the module's own tensors. To change only the part, make it with .copy()."
        )


class Strays:
    """The stray writes that bear on one tensor."""

    def __init__(self) -> None:
        self.own: StrayWrite | None = None
        self.in_parts: dict[StrayWrite, Window | None] = {}
        self.hull: Window | None = None  # the bounding box of the windows, for quick rejection

    def add(self, write: StrayWrite, window: Window | None) -> None:
        self.in_parts[write] = window
        if window is not None and all(window):
            bounds = [(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in window]
            pairs = zip(bounds, self.hull or [range(*pair) for pair in bounds], strict=True)
            self.hull = [range(min(a, r.start), max(b, r.stop)) for (a, b), r in pairs]


def note_stray_write(part: Linkable | None, way: Link | None) -> None:
    """`way` is the link of `part`, which has just been written to."""
    if part is not None:
        _forget_own(part._holder())
    write = StrayWrite(None if part is None else part._holder())
    while way and way[0].is_view:
        lens, key, reference, way, *_ = way
        if (whole := reference()) is not None:
            _strays_of(whole._holder()).add(write, _window_in(whole, lens, key))
            write.wholes.append(weakref.ref(whole._holder()))
    if part is not None and write.wholes:
        _strays_of(part._holder()).own = write


def _window_in(whole: Linkable, lens: Lens, key: Any) -> Window | None:
    shape = whole._holder()._node.shape
    is_plain = whole._holder() is whole and all(type(size) is int for size in shape)
    return lens.window(key, shape) if is_plain else None


def _strays_of(x: Linkable) -> Strays:
    if x._strays is None:
        x._strays = Strays()
    return x._strays


def _forget_own(part: Linkable) -> None:
    if (strays := part._strays) and (write := strays.own):
        strays.own = None
        for reference in write.wholes:
            if (whole := reference()) is not None and whole._strays:
                whole._strays.in_parts.pop(write, None)
                _drop_if_empty(whole)
        _drop_if_empty(part)


def _drop_if_empty(x: Linkable) -> None:
    if x._strays and not (x._strays.own or x._strays.in_parts):
        x._strays = None


def note_read(x: Linkable) -> None:
    """All of `x` is read. That raises, once, if it lacks a write that was made to a part."""
    _forget_own(x)
    strays, x._strays = x._strays, None
    for write in filter(StrayWrite.is_news, strays.in_parts if strays else ()):
        raise write.report()


def note_partial_read(x: Linkable, window: Window | None) -> None:
    """A `window` of `x` is read; None is one that depends on data."""
    _forget_own(x)
    if not (strays := x._strays) or not strays.in_parts:
        return
    is_near = window is None or strays.hull is None or _overlap(window, strays.hull)
    latest = [next(reversed(strays.in_parts.items()))]
    for write, place in strays.in_parts.items() if is_near else latest:
        is_seen = place is not None and (window is None or _overlap(window, place))
        if (is_seen or write.is_lost()) and write.is_news():
            x._strays = None
            raise write.report()


def _overlap(a: Window, b: Window) -> bool:
    return all(
        any(map(longer.__contains__, shorter))
        for shorter, longer in (sorted(pair, key=len) for pair in zip(a, b, strict=True))
    )


@lru_cache(maxsize=1024)
def _is_inside(inner: Source, outer: Source) -> bool:
    """Whether one expression is a part of another, and so gave its value no name."""
    if inner.code is not outer.code or inner is outer:
        return False
    (start, end), (first, last) = _span(_position(inner)), _span(_position(outer))
    return first <= start and end <= last


@lru_cache(maxsize=1024)
def is_in_assignment(source: Source) -> bool:
    """Whether an expression is a part of the target of an assignment."""
    start, end = _span(_position(source))
    return any(first <= start and end < last for first, last in _targets(source.code))


@lru_cache(maxsize=1024)
def is_stored_back(source: Source) -> bool:
    """Whether an expression is the target of an augmented assignment, as in `x[i] += v`."""
    return _span(_position(source)) in _targets(source.code)


@lru_cache(maxsize=64)
def _targets(code: CodeType) -> frozenset[Span]:
    stores = (x for x in dis.get_instructions(code) if x.opname in _STORES)
    return frozenset(_span(x.positions) for x in stores)


def _position(source: Source) -> Any:
    return next(islice(source.code.co_positions(), source.offset // 2, None))


def _span(position: Any) -> Span:
    line, end_line, column, end_column = (n or 0 for n in position)
    return (line, column), (end_line, end_column)
