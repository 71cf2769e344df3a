"""Letting buffers share memory where that saves a copy."""

from collections.abc import Sequence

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


def _copied(stage: Stage) -> tuple[Buffer, Buffer] | None:
    return stage.copied_buffers() if isinstance(stage, Nest) else None


def _works_in_place(stage: Stage, old: Buffer, new: Buffer) -> bool:
    """Whether each element of `old` is only read in the step that writes that one of `new`."""
    if not isinstance(stage, Nest) or stage.of_kind("sort", "attend", "routine"):
        return False
    places = {access[1:] for access in stage.accesses() if access.buffer.home in (old, new)}
    return len(places) == 1 and not places.pop()[-1]


def with_results_in_place(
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
            (pair := _copied(stage))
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
    return [s for s in (*stages, *final) if not (pair := _copied(s)) or pair[0] is not pair[1]]
