"""What is known while a script is traced, and how a trace asks to be made in another way."""

import threading
from collections.abc import Callable, Iterable
from enum import IntEnum
from itertools import count
from typing import Any

from pullback._ir.sizes import Name
from pullback._ir.source import here

tick = count(1).__next__


class Way(IntEnum):
    """How a loop is traced. One that fails takes the next way."""

    NATIVE = 0
    PEELED = 1  # its first step stands before it
    UNROLLED = 2


class Site:
    """A loop in the source, and what has been learnt about it."""

    def __init__(self) -> None:
        self.way = Way.NATIVE
        self.error: BaseException | None = None  # why it is not native
        self.layouts: dict[Any, Any] = {}  # what it carries, by the types that it starts with
        self.aliases = False  # whether it binds variables to other arrays


class Untranslatable(BaseException):
    """The user's `except Exception` misses it. Unrolling the loops at `sites` may help."""

    def __init__(self, message: str, sites: Iterable[Site] = (), can_peel: bool = False) -> None:
        super().__init__(f"script: {message}, at {here().quote()}")
        self.sites, self.can_peel, self.is_final = frozenset(sites), can_peel, False
        self.unrolls: Site | None = None  # the loop that could not be unrolled, if any

    def add_remedy(self, remedy: str) -> "Untranslatable":
        self.args = (f"{self.args[0]}\n{remedy}",)
        return self


class Retrace(BaseException):
    """A loop has changed its way, so the whole script starts again."""


class TracedBlock:
    """The body of a loop or a branch that is traced once, however often it runs."""

    def __init__(self, site: Site | None) -> None:
        self.site, self.start = site, tick()
        self.places: dict[tuple[int, Any], Any] = {}  # the older items and attributes that it sets


class Attempt:
    """One trace of a script."""

    def __init__(self, sites: dict[Any, Site]) -> None:
        self.sites, self.regions = sites, list[TracedBlock]()
        self.counters: dict[Name, Site] = {}
        self.lifted: dict[int, tuple[Any, Any]] = {}  # by id: an array or tensor, and its value
        self.born: dict[int, tuple[Any, int]] = {}  # by id: an object that it made, and when
        self.storages: list[Any] = []  # those that have gone stale
        self.undo: list[Callable[[], None]] = []  # for what is known of the storages
        self.journal: list[Callable[[], Any]] = []  # undoes its changes to older objects
        self.exported: list[Any] = []  # the places in those that hold its values
        self.raised: tuple[Any, Any] = None, None  # the latest exception of a `raise`, and its line
        self.is_formatting = False  # whether a message is being written, which can do with less
        self.is_abandoned = False

    def is_new(self, x: Any, since: int) -> bool:
        return self.born.get(id(x), (None, -1))[1] > since

    def list_exported(self) -> list[Any]:
        return list({(id(place.owner), place.key): place for place in self.exported}.values())

    def undo_effects(self) -> None:
        while self.journal:
            self.journal.pop()()

    def roll_back(self, length: int = 0) -> None:
        while len(self.undo) > length:
            self.undo.pop()()


class _Current(threading.local):
    attempt: Attempt | None = None


current = _Current()


def get_attempt() -> Attempt:
    if current.attempt is None:
        raise RuntimeError(
            "this array escaped from pb.script, and has no value. Return it from the function."
        )
    return current.attempt


def note_effect(what: str, subject: Any = None) -> None:
    """Python is about to do something that a traced loop or branch would not repeat."""
    attempt = get_attempt()
    if regions := [x for x in attempt.regions if not attempt.is_new(subject, x.start)]:
        error = Untranslatable(
            f"{what} cannot happen in a loop or branch that depends on values",
            filter(None, (region.site for region in regions)),
        )
        raise error.add_remedy("Keep results in an array, or move this out of the loop or branch.")


def note_new(x: Any) -> Any:
    get_attempt().born[id(x)] = x, tick()
    return x
