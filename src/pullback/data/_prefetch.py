"""Loading batches ahead of their use, on a thread."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from pullback.data._seeding import snapshot_globals
from pullback.random._streams import local


class Prefetcher:
    """It stays in the caller's thread once it has seen a draw from a generator that others share.

    Drawing ahead would race with their draws, and leave that generator past a saved position.
    """

    def __init__(self) -> None:
        self._shares_generator = False

    def map(
        self, f: Callable[[Any], Any], items: Iterator[Any], depth: int, delay: bool
    ) -> Generator[Any, None, None]:
        """`map(f, items)`, which a thread computes `depth` items ahead until this is closed.

        With `delay`, the thread starts only when the second result is asked for.
        """
        for item in islice(items, bool(depth and not self._shares_generator)):
            before = _shared_generators()
            ready = [f(item)]  # the caller would only wait for it
            self._shares_generator = _shared_generators() != before
            if delay or self._shares_generator:
                yield ready.pop()
            if not self._shares_generator:
                yield from _ahead(ready, f, items, depth)
        yield from (f(item) for item in items)


def _shared_generators() -> tuple[Any, ...]:
    """What changes with a draw from Python's or NumPy's global generator, or one of pullback's."""
    return snapshot_globals(), local.own_draws


def _ahead(
    ready: list[Any], f: Callable[[Any], Any], items: Iterator[Any], depth: int
) -> Generator[Any, None, None]:
    workers: list[int] = []
    pool = ThreadPoolExecutor(1, "pullback-data", lambda: workers.append(threading.get_ident()))
    try:
        pending = deque(pool.submit(f, item) for item in islice(items, depth))
        yield from ready
        for item in items:
            pending.append(pool.submit(f, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Nothing is cancelled, or timing would decide how far a data set's own generator has got.
        # The garbage collector may run this in the worker, which cannot wait for itself.
        pool.shutdown(wait=threading.get_ident() not in workers)
