"""Placing a plan's intermediate buffers in one piece of memory."""

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback._ir.sizes import Dim, defer, round_up, size_hint
from pullback._loops.blocks import Launch
from pullback._loops.ir import Buffer, Control
from pullback._support.memory import ALIGNMENT


def aligned(size: Dim) -> Dim:
    return round_up(size, ALIGNMENT)


class Arena:
    """Offsets in bytes for each buffer, and for each launch's scratch, by their lifetimes."""

    def __init__(self, steps: Sequence[Any], scratch_bytes: Callable[[Launch], Dim]) -> None:
        self._scratch_bytes = scratch_bytes
        self._numbers: dict[Buffer | Launch, int] = {}
        self._sizes: list[Dim] = []
        self._events: list[int] = []  # each owner's number, when it is born and when it dies
        self._place(steps)
        placed = defer(_first_fit, tuple(self._events), tuple(self._sizes))
        self.offsets = {o: defer(operator.getitem, placed, n) for o, n in self._numbers.items()}
        self.size = defer(operator.getitem, placed, -1)

    def _place(self, steps: Sequence[Any]) -> None:
        touched = [self._shared(step) for step in steps]
        last = {buffer: at for at, buffers in enumerate(touched) for buffer in buffers}
        mine = {buffer for buffer in last if buffer not in self._numbers and not buffer.pinned}
        for at, step in enumerate(steps):
            for buffer in touched[at]:
                if buffer in mine and buffer not in self._numbers:
                    self._take(buffer, buffer.nbytes)
            if isinstance(step, Control):
                for block in step.blocks:
                    self._place(block)
            else:
                self._take(step, self._scratch_bytes(step))
                self._events.append(self._numbers[step])
            self._events += (self._numbers[b] for b in touched[at] if b in mine and last[b] == at)

    @staticmethod
    def _shared(step: Any) -> list[Buffer]:
        if isinstance(step, Control):
            return sorted(step.reads | step.writes, key=lambda buffer: -size_hint(buffer.nbytes))
        return [buffer for buffer in step.buffers() if buffer not in step.private]

    def _take(self, owner: Buffer | Launch, size: Dim) -> None:
        self._events.append(self._numbers.setdefault(owner, len(self._sizes)))
        self._sizes.append(size)


def _first_fit(events: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The offset of each owner, and then the size of the whole."""
    offsets, taken, total = [-1] * len(sizes), list[tuple[int, int]](), 0
    for owner in events:
        if offsets[owner] >= 0:
            del taken[bisect.bisect(taken, (offsets[owner], 0))]
            continue
        size, start = aligned(sizes[owner] or 1), 0
        for begin, end in taken:
            if begin - start >= size:
                break
            start = end
        bisect.insort(taken, (start, start + size))
        offsets[owner], total = start, max(total, start + size)
    return [*offsets, total]
