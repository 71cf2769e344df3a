"""Giving users' code streams of its own from pullback's, NumPy's and Python's generators."""

import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pullback.random._generator import Generator, default
from pullback.random._streams import Stream, derive, local, using

MAX_RESEEDED = 64  # for each batch; more would slow it, and are seeded once in each worker
KINDS = np.random.BitGenerator, np.random.RandomState, random.Random, Generator


def seed_globals(key: int) -> None:
    """Both are Mersenne Twisters, which would give the same numbers from the same seed."""
    random.seed(derive(key, "python"))
    np.random.seed(divmod(derive(key, "numpy"), 1 << 32))


def _get_globals() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def _set_globals(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


def snapshot_globals() -> tuple[Any, bytes]:
    """What changes with a draw from Python's or NumPy's global generator."""
    return _frozen(_get_globals())


def _frozen(states: tuple[Any, Any]) -> tuple[Any, bytes]:
    return states[0], pickle.dumps(states[1])


class PrivateStream(Stream):
    """Stands in for all three global generators while an iterator of the user's takes a step."""

    def __init__(self, key: int) -> None:
        super().__init__(key)
        self._key, self._thread = key, threading.get_ident()
        self._states: tuple[Any, Any] | None = None
        self.drew_globals = False

    @contextmanager
    def active(self) -> Iterator[None]:
        with using(self):
            if threading.get_ident() == self._thread:
                with self._swapped():
                    yield
            else:  # the prefetching thread, which runs only where the globals are not drawn from
                yield

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        outer = _get_globals()
        try:
            if self._states is None:
                seed_globals(self._key)
                self._states = _get_globals()
            else:
                _set_globals(self._states)
            yield
            before, self._states = self._states, _get_globals()
            self.drew_globals = self.drew_globals or _frozen(before) != _frozen(self._states)
            local.own_draws += self.drew_globals
        finally:
            _set_globals(outer)


class CopiedGenerators:
    """The `generators` of which each worker has a copy in the same state.

    Left alone, the copies would repeat each other's draws, in every epoch.
    """

    def __init__(self, generators: list[Any]) -> None:
        numpy: Any = np.random
        shared = default, vars(random)["_inst"], numpy.mtrand._rand, numpy.get_bit_generator()
        found = [x for x in generators if all(x is not y for y in shared)]
        self._origins: list[tuple[Any, int]] = []
        for x in found:
            with suppress(Exception):  # one that is left over from a trace has no state to read
                self._origins.append((x, derive(repr(_state(x)))))
        self._too_many = len(found) > MAX_RESEEDED

    def reseed(self, key: int) -> None:
        for x, origin in self._origins:
            if isinstance(x, np.random.RandomState):  # its bit generator is seeded by itself
                x.set_state(x.get_state(legacy=False) | {"has_gauss": 0, "gauss": 0.0})
            elif isinstance(x, np.random.BitGenerator):
                x.state = type(x)(derive(key, origin)).state
            else:
                x.seed(derive(key, origin))
        if self._too_many:
            self._origins = []

    def snapshot(self) -> list[Any]:
        """It differs after a draw. Too many to watch are taken to have drawn."""
        return [object()] if self._too_many else [_state(x) for x, _ in self._origins]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    if isinstance(generator, Generator):
        return generator.key.item(), generator.count.item()
    return generator.getstate() if isinstance(generator, random.Random) else None
