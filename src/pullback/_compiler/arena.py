"""Placing a plan's intermediate buffers in one piece of memory."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from pullback._compiler.blocks import Launch
from pullback._compiler.nest import Buffer, Control
from pullback._graph.memory import ALIGNMENT


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Arena:
    """Offsets in bytes for each buffer, and for each launch's scratch, by their lifetimes."""

    def __init__(self, steps: Sequence[Any], scratch_bytes: Callable[[Launch], int]) -> None:
        self.offsets: dict[Buffer | Launch, int] = {}
        self.size = 0
        self._scratch_bytes = scratch_bytes
        self._taken: list[tuple[int, int]] = []
        self._place(steps)

    def _place(self, steps: Sequence[Any]) -> None:
        touched = [self._shared(step) for step in steps]
        last = {buffer: at for at, buffers in enumerate(touched) for buffer in buffers}
        mine = {buffer for buffer in last if buffer not in self.offsets and not buffer.pinned}
        for at, step in enumerate(steps):
            for buffer in touched[at]:
                if buffer in mine and buffer not in self.offsets:
                    self._take(buffer, buffer.nbytes)
            if isinstance(step, Control):
                for block in step.blocks:
                    self._place(block)
            elif size := self._scratch_bytes(step):
                self._take(step, size)
                self._release(step)
            for buffer in touched[at]:
                if buffer in mine and last[buffer] == at:
                    self._release(buffer)

    @staticmethod
    def _shared(step: Any) -> list[Buffer]:
        if isinstance(step, Control):
            return sorted(step.reads | step.writes, key=lambda buffer: -buffer.nbytes)
        return [buffer for buffer in step.buffers() if buffer not in step.private]

    def _take(self, owner: Buffer | Launch, size: int) -> None:
        size, start = aligned(max(size, 1)), 0
        for begin, end in self._taken:
            if begin - start >= size:
                break
            start = end
        bisect.insort(self._taken, (start, start + size))
        self.offsets[owner], self.size = start, max(self.size, start + size)

    def _release(self, owner: Buffer | Launch) -> None:
        del self._taken[bisect.bisect(self._taken, (self.offsets[owner], 0))]
