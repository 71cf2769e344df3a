"""Caches that threads share, and that survive a fork."""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from pullback._support import forking

V = TypeVar("V")


class Cache(Generic[V]):
    """Keeps the most recently used values, up to a total weight. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._weight = 0
        self._evicting = threading.Lock()
        _caches.add(self)

    def get(self, key: Hashable) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: V, weight: int = 1) -> V:
        # It never waits: comparing keys and freeing values may run any code, and take any lock.
        if self._evicting.acquire(blocking=False):
            try:
                self._weight += weight - self._entries.pop(key, (value, 0))[1]
                self._entries[key] = value, weight
                while self._weight > self.capacity and len(self._entries) > 1:
                    self._weight -= self._entries.popitem(last=False)[1][1]
            finally:
                self._evicting.release()
        return value


class Hashed:
    """A large key that is hashed only once."""

    __slots__ = ("hash", "parts")

    def __init__(self, parts: Any) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        return self.hash == other.hash and bool(self.parts == other.parts)


_caches: weakref.WeakSet[Cache[Any]] = weakref.WeakSet()


def _unlock_caches() -> None:
    for cache in _caches:
        cache._evicting = threading.Lock()


forking.after_fork(_unlock_caches)


class cached_property(functools.cached_property[V]):  # noqa: N801 (it reads as a function)
    """Without the lock that Python 3.11 takes, which a fork could leave held."""

    def __init__(self, func: Callable[[Any], V]) -> None:
        super().__init__(func)
        self.lock: Any = nullcontext()
