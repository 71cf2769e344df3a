"""What a native loop can run over: ranges and arrays, also zipped, enumerated or reversed."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from pullback._ir.sizes import ceiling, greatest, least
from pullback._support.dtypes import KIND, int64
from pullback._tracing.script.branches import choose
from pullback._tracing.script.state import Untranslatable, note_effect, note_new
from pullback._tracing.script.values import (
    Rank,
    Traced,
    as_node,
    find_rank,
    find_size,
    from_node,
    from_size,
    lift,
)


class Indexed:
    """`item(k)` for each `k` below `count`, which may be traced.

    Like Python's `zip`, one that is made by a call can be used up by iterating over it.
    """

    def __init__(self, count: Any, item: Callable[[Any], Any], is_iterator: bool = False) -> None:
        self.count, self.item, self.is_iterator = count, item, is_iterator
        self.rest: Iterator[Any] | None = None
        note_new(self)

    def consume(self, is_whole: bool = False) -> None:
        """Its items are taken by index. Unless that `is_whole`, what is left of it is unknown."""
        if self.is_iterator:
            note_effect("advancing an older iterator", self)
            self.rest = iter(()) if is_whole else iter(_refuse_rest, None)

    def __iter__(self) -> Iterator[Any]:
        if self.rest is None or not self.is_iterator:
            self.rest = map(self.item, range(self.count))
        return self.rest

    def __next__(self) -> Any:
        return next(iter(self))

    def __len__(self) -> int:
        return int(self.count)


def _refuse_rest() -> None:
    error = Untranslatable("this iterator is used again, and how far it has advanced is not known")
    error.is_final = True
    raise error.add_remedy("Make a new one, or loop over indices.")


def to_int(x: Any) -> Any:
    """As `operator.index`, but it need not have a value."""
    if not isinstance(x := lift(x), Traced):
        return x.__index__() if hasattr(x, "__index__") else range(x)
    if x.dims or KIND[x.dtype] not in "biu":
        raise TypeError(f"{x!r} cannot be interpreted as an integer")
    if (value := x.find_value()) is not None:
        return int(value)
    return (
        x
        if x.rank is Rank.NUMBER and x.dtype is int64
        else from_node(as_node(x, int64), Rank.NUMBER)
    )


def find_extreme(is_max: bool, a: Any, b: Any) -> Any:
    """Python's `max` or `min`, which keeps the first of two that tie or are not ordered."""
    if None not in (sizes := (find_size(a), find_size(b))) and bool not in (type(a), type(b)):
        return from_size((greatest if is_max else least)(*sizes))
    if not isinstance(a, Traced) and not isinstance(b, Traced):
        return max(a, b) if is_max else min(a, b)
    if all(
        find_rank(x) in (Rank.NUMBER, Rank.SCALAR) and KIND[as_node(x).dtype] == "i" for x in (a, b)
    ):
        result = (np.maximum if is_max else np.minimum)(a, b)
        rank = max(find_rank(a) or Rank.NUMBER, find_rank(b) or Rank.NUMBER)
        return from_node(
            result.read(), rank, getattr(a, "sites", frozenset()) | getattr(b, "sites", frozenset())
        )
    return choose(b > a if is_max else b < a, lambda: b, lambda: a)


def make_range(*args: Any) -> Any:
    bounds = list(map(to_int, args))
    if not any(isinstance(x, Traced) for x in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if type(step) is not int:
        count = (stop - start + step - choose(step > 0, lambda: 1, lambda: -1)) // step
    elif not step:
        raise ValueError("range() arg 3 must not be zero")
    else:
        length = stop - start if step > 0 else start - stop
        size = find_size(length)
        count = (
            (length + (abs(step) - 1)) // abs(step)
            if size is None
            else from_size(ceiling(size, abs(step)))
        )
        count = length if abs(step) == 1 else count
    return Indexed(find_extreme(True, count, 0), lambda k: _move(start, step, k))


def _move(start: Any, step: Any, k: Any) -> Any:
    if type(step) is int and abs(step) == 1:
        return start + k if step == 1 else start - k
    return start + k * step


def as_indexed(items: Any) -> Indexed | None:
    if type(items := lift(items)) is range:
        return Indexed(len(items), lambda k: _move(items.start, items.step, k))
    if find_rank(items) is Rank.ARRAY and items.dims:
        return Indexed(items.shape[0], items.__getitem__)
    return items if type(items) is Indexed and not (items.is_iterator and items.rest) else None


def make_enumerate(iterable: Any, start: Any = 0) -> Any:
    if (inner := as_indexed(iterable)) is None:
        return enumerate(iterable, start)
    inner.consume()
    return Indexed(inner.count, lambda k: (start + k, inner.item(k)), True)


def make_zip(*iterables: Any, strict: bool = False) -> Any:
    inner = [x for x in map(as_indexed, iterables) if x is not None]
    counts = {find_size(x.count) for x in inner}
    iterators = [x for x in inner if x.is_iterator]
    if (
        len(inner) < max(len(iterables), 1)
        or len(set(iterators)) < len(iterators)
        or (strict and (len(counts) > 1 or None in counts))
    ):
        return zip(*iterables, strict=strict)
    for x in iterators:
        x.consume()
    count = reduce(lambda a, b: find_extreme(False, a, b), (x.count for x in inner))
    return Indexed(count, lambda k: tuple(x.item(k) for x in inner), True)


def make_reversed(sequence: Any) -> Any:
    if (inner := as_indexed(sequence)) is None or inner.is_iterator:
        return reversed(sequence)
    return Indexed(inner.count, lambda k: inner.item(inner.count - 1 - k), True)


def make_product(*iterables: Any, repeat: int = 1) -> Any:
    inner = [x for x in map(as_indexed, iterables) if x is not None and not x.is_iterator] * repeat
    if len(inner) < max(len(iterables) * repeat, 1):
        return note_new(itertools.product(*iterables, repeat=repeat))

    def find_item(k: Any) -> tuple[Any, ...]:
        items = []
        for each in inner[:0:-1]:
            k, place = divmod(k, each.count)
            items.append(each.item(place))
        return inner[0].item(k), *reversed(items)

    return Indexed(math.prod(x.count for x in inner), find_item, True)


def make_ndindex(*shape: Any) -> Any:
    return make_product(*map(make_range, shape[0] if shape and type(shape[0]) is tuple else shape))
