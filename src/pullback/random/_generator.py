"""Generators, and the bits that all samples are made from."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from pullback._ir.node import Node, describe
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import add, cast
from pullback._primitives.random import fork, threefry
from pullback._primitives.views import positions
from pullback._support import dtypes, forking
from pullback._support.dtypes import KIND
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import assign, read, tracing
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Shared, Tally, Tensor, blank, wrap
from pullback.random._streams import Seed, ThreadCount, ThreadKey, current, local, restart


class Generator(Stateful):
    """A stream of samples, fixed by a seed from 0 to `2**64 - 1`. None takes one from the system.

    Its state is two tensors: the `key`, and the `count` of samples so far.

    >>> a, b = pb.random.Generator(7), pb.random.Generator(7)
    >>> pb.random.normal(3, rng=a).tolist() == pb.random.normal(3, rng=b).tolist()
    True
    """

    def __init__(self, seed: int | Tensor | None = None) -> None:
        self.key = wrap(_key(0), Shared)
        assign(self.key, _key(seed))
        self.count = wrap(node_of(np.uint64(0)), Tally)

    def seed(self, seed: int | Tensor | None = None) -> None:
        """Start again from a seed. Jitted functions that use this generator follow."""
        assign(self.key, _key(seed))
        assign(self.count, node_of(np.uint64(0)))


def _key(seed: Any) -> Node:
    return _word("seed", int.from_bytes(os.urandom(8)) if seed is None else seed)


def _word(name: str, value: Any) -> Node:
    if isinstance(value, Tensor) and not value.shape and KIND[value.dtype] in "iu":
        return node_of(value, dtypes.uint64)
    if isinstance(value, Tensor) or not hasattr(value, "__index__"):
        found = describe(value.shape, value.dtype) if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name}: expected one integer, not {found}")
    if not 0 <= value < 1 << 64:
        raise ValueError(f"{name}: {value} is not from 0 to 2**64 - 1")
    return node_of(np.uint64(value))


default = Generator(0)
default.key, default.count = blank(ThreadKey), blank(ThreadCount)
# Threads may share any other generator. Its count is read and written under this lock.
_drawing = threading.RLock()
forking.around_fork(_drawing)


def seed(seed: int | Tensor | None = None) -> None:
    """Reset the default generator. Until then, it starts differently in each process.

    The streams of other threads and of forked children follow from the main thread's seed, and so
    does the order of a shuffled `DataLoader`. Any other thread resets only its own stream.

    Args:
        seed: From 0 to `2**64 - 1`. None takes one from the system.

    >>> pb.random.seed(0)
    >>> first = pb.random.uniform(3).tolist()
    >>> pb.random.seed(0)
    >>> pb.random.uniform(3).tolist() == first
    True
    """
    default.seed(seed)
    if not tracing.scope:
        key = default.key.item()
        restart(key, 0, Seed(key))


def get_state() -> dict[str, Tensor]:
    """A snapshot of the default generator in this thread, for `set_state` or `pb.save`.

    >>> state = pb.random.get_state()
    >>> first = pb.random.normal(3).tolist()
    >>> pb.random.set_state(state)
    >>> pb.random.normal(3).tolist() == first
    True
    """
    return {"key": wrap(read(default.key)), "count": wrap(read(default.count))}


def set_state(state: Mapping[str, Any]) -> None:
    """Make the default generator go on from what `get_state` gave. Jitted functions follow.

    Raises:
        ValueError: Unless `state` holds just a "key" and a "count", each from 0 to `2**64 - 1`.

    >>> pb.random.set_state({"key": 7, "count": 2})
    >>> pb.random.get_state()["count"].item()
    2
    """
    if not isinstance(state, Mapping) or state.keys() != {"key", "count"}:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"set_state: needs the key and count from get_state, not {found:.200}")
    key, count = (_word(f"set_state: {name}", state[name]) for name in ("key", "count"))
    assign(default.key, key)
    assign(default.count, count)
    if not tracing.scope:
        restart(default.key.item(), default.count.item(), current().family.seed)


def advance(rng: Generator) -> Node:
    """Count one draw, and give its number."""
    count = read(rng.count)
    assign(rng.count, add(count, 1))
    return count


def fresh_bits(shape: Shape, rng: Generator | None) -> Tensor:
    """64 fresh bits for each element."""
    places = cast(positions(shape), dtypes.uint64)
    if rng is None:
        rng, count = default, advance(default)
    elif isinstance(rng, Generator):
        local.own_draws += 1
        with _drawing:
            count = advance(rng)
    else:
        kind = f"{type(rng).__module__}.{type(rng).__name__}"
        raise TypeError(f"rng must be a pb.random.Generator, not {kind}")
    return wrap(threefry(fork(threefry(read(rng.key), count)), places))
