"""A bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    """Keeps the most recently used values, up to a total weight. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._weight = 0
        self._evicting = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: V, weight: int = 1) -> V:
        # Never waiting for the lock means that a fork cannot leave a child stuck on it.
        if self._evicting.acquire(blocking=False):
            try:
                self._weight += weight - self._entries.pop(key, (value, 0))[1]
                self._entries[key] = value, weight
                while self._weight > self.capacity and len(self._entries) > 1:
                    self._weight -= self._entries.popitem(last=False)[1][1]
            finally:
                self._evicting.release()
        return value
