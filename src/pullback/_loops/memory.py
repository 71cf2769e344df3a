"""Memory planning: buffers whose lifetimes do not overlap share memory.

A CPU's are offsets in one arena. A GPU binds whole allocations, so there equal sizes share one.
"""

import bisect
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from pullback._ir.sizes import Dim, defer, round_up, size_hint
from pullback._loops.ir import Buffer
from pullback._loops.stages import Control
from pullback._support.memory import ALIGNMENT

Events = list[Any]  # each owner twice: when it is born, and when it dies


def align(size: Dim) -> Dim:
    return round_up(size, ALIGNMENT)


def find_lifetimes(
    steps: Sequence[Any], has_scratch: Callable[[Any], bool], ignored: Iterable[Buffer] = ()
) -> Events:
    """Of the intermediate buffers, and of the steps that have scratch memory while they run."""
    return list(_list_events(steps, has_scratch, set(ignored)))


def _list_events(
    steps: Sequence[Any], has_scratch: Callable[[Any], bool], outer: set[Buffer]
) -> Iterator[Any]:
    touched = [[b for b in _list_shared(x) if not b.pinned and b not in outer] for x in steps]
    last = {buffer: at for at, buffers in enumerate(touched) for buffer in buffers}
    born = set(outer)
    for at, step in enumerate(steps):
        yield from (buffer for buffer in touched[at] if buffer not in born)
        born.update(touched[at])
        if isinstance(step, Control):
            for block in step.blocks:
                yield from _list_events(block, has_scratch, born)
        elif has_scratch(step):
            yield from (step, step)
        yield from (buffer for buffer in touched[at] if last[buffer] == at)


def _list_shared(step: Any) -> list[Buffer]:
    if isinstance(step, Control):
        return sorted(
            step.reads | step.writes | {step.test.home},
            key=lambda buffer: -size_hint(buffer.nbytes),
        )
    return [buffer for buffer in step.buffers() if buffer not in getattr(step, "private", ())]


def assign_offsets(events: Events, size_of: Callable[[Any], Dim]) -> tuple[dict[Any, Dim], Dim]:
    """The offset in bytes of each owner, and the size of the arena."""
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(events))}
    placed = defer(first_fit, tuple(map(numbers.get, events)), tuple(map(size_of, numbers)))
    offsets = {owner: defer(operator.getitem, placed, number) for owner, number in numbers.items()}
    return offsets, defer(operator.getitem, placed, -1)


def first_fit(events: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The offset of each owner, and then the size of the whole."""
    offsets, taken, total = [-1] * len(sizes), list[tuple[int, int]](), 0
    for owner in events:
        if offsets[owner] >= 0:
            del taken[bisect.bisect(taken, (offsets[owner], 0))]
            continue
        size, start = align(sizes[owner] or 1), 0
        for begin, end in taken:
            if begin - start >= size:
                break
            start = end
        bisect.insort(taken, (start, start + size))
        offsets[owner], total = start, max(total, start + size)
    return [*offsets, total]


def assign_allocations(events: Events, size_of: Callable[[Any], Hashable]) -> dict[Buffer, Buffer]:
    """For each buffer, the first that has its allocation."""
    firsts: dict[Buffer, Buffer] = {}
    spare = defaultdict[Hashable, list[Buffer]](list)
    for buffer in events:
        same = spare[size_of(buffer)]
        if buffer in firsts:
            same.append(firsts[buffer])
        else:
            firsts[buffer] = same.pop() if same else buffer
    return firsts
