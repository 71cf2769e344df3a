"""The state of the default generator: a stream for each thread, forked child and loaded batch.

Compiled code reads and updates a generator with no lock, so threads cannot share one. Instead the
default generator's tensors stand for the state of whichever thread uses them.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pullback._ir.node import Node
from pullback._support import forking
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Shared, Tally


def derive(*parts: int | str) -> int:
    """A key of 64 bits that is unrelated to the key of any other `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class Seed(NamedTuple):
    """One call of `pb.random.seed`. Two calls with the same number are different objects."""

    number: int


class StreamFamily:
    """The streams that descend from one state, numbered in the order in which they start."""

    def __init__(self, key: int, count: int, seed: Seed) -> None:
        self.seed, self._origin = seed, (key, count)
        self._numbers = {"thread": itertools.count(), "fork": itertools.count()}

    def next_key(self, kind: str) -> int:
        return derive(*self._origin, kind, next(self._numbers[kind]))


class Stream:
    """The nodes of a key and a count. They are made at the first use, which sets `used`."""

    def __init__(self, key: int, family: StreamFamily | None = None) -> None:
        self._start, self._nodes = key, list[Node]()
        self.root = family  # the process's when this started; None if that is no matter
        self.family = family or StreamFamily(key, 0, Seed(0))

    @property
    def used(self) -> bool:
        return bool(self._nodes)

    def nodes(self) -> list[Node]:
        if not self._nodes:
            self._nodes = [node_of(np.uint64(self._start)), node_of(np.uint64(0))]
        return self._nodes


class _Local(threading.local):
    stream: Stream | None = None
    child = 0, Seed(0)  # what the child of a fork that is under way starts from
    own_draws = 0  # from generators other than the default one


local = _Local()
_root = StreamFamily(int.from_bytes(os.urandom(8)), 0, Seed(0))


def current() -> Stream:
    """This thread's stream. It starts again when the main thread has set its own."""
    stream, root = local.stream, _root
    if stream is None or (stream.root is not root and stream.root is not None):
        stream = local.stream = Stream(root.next_key("thread"), root)
    return stream


def restart(key: int, count: int, seed: Seed) -> None:
    """Let the streams that descend from this thread's follow from its new state."""
    global _root
    stream = current()
    stream.family = StreamFamily(key, count, seed)
    if stream.root is not None and threading.current_thread() is threading.main_thread():
        stream.root = _root = stream.family


@contextmanager
def using(stream: Stream) -> Iterator[None]:
    """Within the block, this thread draws from `stream`."""
    before, local.stream = local.stream, stream
    try:
        yield
    finally:
        local.stream = before


def _before_fork() -> None:
    family = current().family
    local.child = family.next_key("fork"), family.seed


def _after_fork() -> None:
    global _root
    key, seed = local.child
    _root = StreamFamily(key, 0, seed)
    local.stream = Stream(key, _root)


forking.before_fork(_before_fork)
forking.after_fork(_after_fork)


class ThreadKey(Shared):
    __slots__ = ()

    @property
    def _node(self) -> Node:
        return current().nodes()[0]

    @_node.setter
    def _node(self, node: Node) -> None:
        current().nodes()[0] = node


class ThreadCount(Tally):
    __slots__ = ()

    @property
    def _node(self) -> Node:
        return current().nodes()[1]

    @_node.setter
    def _node(self, node: Node) -> None:
        current().nodes()[1] = node
