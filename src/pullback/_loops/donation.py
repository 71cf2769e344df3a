"""Donation: letting a result take over the memory of a dead buffer, where that saves a copy."""

from collections.abc import Sequence

from pullback._ir.loop_ops import ATTEND, EXTERN, SORT
from pullback._ir.source import Source
from pullback._loops.ir import Buffer, Nest, Stage, copy


class _Lives:
    """The first and last stage that touch each buffer."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        for at, stage in enumerate(stages):
            for buffer in stage.reads | stage.writes:
                self.first.setdefault(buffer, at)
                self.last[buffer] = at

    def move(self, buffer: Buffer, home: Buffer) -> None:
        buffer.moved_to = home
        self.first[home] = min(self.first[buffer], self.first.get(home, self.first[buffer]))
        self.last[home] = max(self.last[buffer], self.last.get(home, 0))


def _find_copy(stage: Stage) -> tuple[Buffer, Buffer] | None:
    return stage.copied_buffers() if isinstance(stage, Nest) else None


def _works_in_place(stage: Stage, old: Buffer, new: Buffer) -> bool:
    """Whether each element of `old` is only read in the step that writes that one of `new`."""
    if type(stage) is not Nest or stage.find(SORT, ATTEND, EXTERN):
        return False
    accesses = [access for access in stage.accesses() if access.buffer.home in (old, new)]
    return len({access[1:4] for access in accesses}) == 1 and not accesses[0].scales


def donate_buffers(
    stages: Sequence[Stage], results: Sequence[tuple[Buffer, Buffer]], origin: Source
) -> list[Stage]:
    """The stages, with each result ending up in its target, and without needless copies.

    A target may be one of the inputs. No result may itself be another's target.
    """
    lives = _Lives(stages)
    for result, _ in results:
        lives.last[result] = len(stages)
    for at, stage in enumerate(stages):
        if (
            (pair := _find_copy(stage))
            and not pair[0].pinned
            and lives.last[pair[0]] == at == lives.first[pair[1]]
        ):
            lives.move(pair[1], pair[0])
    final: list[Stage] = []
    for result, target in results:
        result = result.home
        if not result.pinned:
            born, free = lives.first[result], lives.last.get(target, -1)
            if free < born or (free == born and _works_in_place(stages[born], target, result)):
                lives.move(result, target)
        final.append(copy(result, target, origin))
    return [s for s in (*stages, *final) if not (pair := _find_copy(s)) or pair[0] is not pair[1]]
