"""The stages of a plan that are not single nests."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pullback._ir.sizes import Dim
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._support import debug


class Composed(Stage):
    """A stage that is made of others, and says for itself what they read and write."""

    def __init__(self, reads: Iterable[Buffer], writes: Iterable[Buffer]) -> None:
        self._reads, self._writes = list(reads), list(writes)

    @property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return {buffer.home for buffer in self._reads}

    @property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return {buffer.home for buffer in self._writes}


class Pieces(Composed):
    """The many nests that fill one buffer, piece by piece. Passes over stages see them as one."""

    def __init__(self, nests: Sequence[Nest]) -> None:
        super().__init__({buffer for nest in nests for buffer in nest.reads}, nests[0].writes)
        self.nests = nests


class Control(Composed):
    """A branch between two blocks, or a loop that runs its one block while `test` is true.

    A loop with a `count` runs so many times, and `test` is its counter.
    """

    count: Dim = None
    is_parallel = False  # whether its steps may run at once

    def __init__(
        self,
        test: Buffer,
        blocks: Sequence[list[Any]],
        reads: Iterable[Buffer],
        writes: Iterable[Buffer],
    ) -> None:
        super().__init__(reads, writes)
        self.test, self.blocks = test, blocks

    @property
    def is_loop(self) -> bool:
        return len(self.blocks) == 1

    @property
    def children(self) -> list[Any]:
        """The stages of all its blocks."""
        return [x for block in self.blocks for x in block]

    @property
    def may_fail(self) -> bool:
        return self.is_loop or any(x.may_fail for x in self.children)


class Fence(Stage):
    """No later stage that writes these buffers moves ahead of it. It does nothing itself."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.reads, self.writes = set(buffers), set()


def leaves(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps, with those of loops and branches in their place."""
    for step in steps:
        if isinstance(step, Control):
            yield from leaves(step.children)
        else:
            yield step


def check_stages(stages: Iterable[Any]) -> None:
    if debug.VERIFY:
        from pullback._loops.verifier import verify_stages  # only the tests load it

        verify_stages(stages)
