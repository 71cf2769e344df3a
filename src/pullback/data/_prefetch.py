"""Loading batches ahead of their use, on a thread."""

import pickle
import random
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pullback.random._streams import local


class Prefetcher:
    """It stays in the caller's thread once it has seen a draw from a generator that others share.

    Drawing ahead would race with their draws, and leave that generator past a saved position.
    """

    def __init__(self) -> None:
        self._shares_generator = False

    def map(self, f: Callable[[int], Any], items: range, depth: int) -> Generator[Any, None, None]:
        """`map(f, items)`, which a thread computes `depth` items ahead until this is closed."""
        if depth and items and not self._shares_generator:
            before = _shared_generators()
            first, items = f(items[0]), items[1:]  # the caller would only wait for it
            self._shares_generator = _shared_generators() != before
            if not self._shares_generator:
                yield from _ahead(first, f, items, depth)
                return
            yield first
        yield from (f(item) for item in items)


def _shared_generators() -> tuple[Any, ...]:
    """What changes with a draw from Python's or NumPy's global generator, or one of pullback's."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), local.own_draws


def _ahead(
    first: Any, f: Callable[[int], Any], items: range, depth: int
) -> Generator[Any, None, None]:
    workers: list[int] = []
    pool = ThreadPoolExecutor(1, "pullback-data", lambda: workers.append(threading.get_ident()))
    try:
        pending = deque(pool.submit(f, item) for item in items[:depth])
        yield first
        for item in items[depth:]:
            pending.append(pool.submit(f, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Nothing is cancelled, or timing would decide how far a data set's own generator has got.
        # The garbage collector may run this in the worker, which cannot wait for itself.
        pool.shutdown(wait=threading.get_ident() not in workers)
