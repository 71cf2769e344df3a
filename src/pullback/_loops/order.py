"""The order of stages, and which of them must come before which."""

from collections.abc import Collection, Mapping, Sequence

from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._support.ordering import sort_depth_first


def find_dependencies(stages: Sequence[Stage]) -> dict[Stage, list[Stage]]:
    """Before buffers share memory, each is written in full before it is read."""
    writer: dict[Buffer, Stage] = {}
    found: dict[Stage, list[Stage]] = {}
    position = {stage: at for at, stage in enumerate(stages)}
    for stage in stages:
        earlier = {writer[buffer] for buffer in stage.reads | stage.writes if buffer in writer}
        found[stage] = sorted(earlier, key=position.__getitem__)
        writer.update(dict.fromkeys(stage.writes, stage))
    return found


def _add_soft_dependencies(
    stages: Sequence[Stage], targets: Mapping[Buffer, Buffer], donated: Collection[Buffer]
) -> None:
    """A stage that could overwrite a buffer, and so save a copy, waits for its other readers.

    One that overwrites the caller's state also waits for every stage that may fail.
    """
    readers: dict[Buffer, list[Stage]] = {}
    for stage in stages:
        for buffer in stage.reads:
            readers.setdefault(buffer, []).append(stage)
    fallible = [stage for stage in stages if stage.may_fail]
    for stage in stages:
        overwritten = [targets[buffer] for buffer in stage.writes if targets.get(buffer) in readers]
        if isinstance(stage, Nest) and (copied := stage.copied_buffers()):
            overwritten.append(copied[0])
        # Waiting could make a cycle, and cost a large copy to save a small one.
        large = (b for b in overwritten if b in donated or size_hint(b.size) > tuning.MAX_REGISTERS)
        soft = [other for buffer in large for other in readers[buffer]]
        written = [*overwritten, *map(targets.get, stage.writes)]
        stage.commits = any(buffer in donated for buffer in written)
        waits = (*fallible, *soft) if stage.commits else soft
        stage.after = [other for other in waits if other is not stage]


def sort_stages(
    stages: Sequence[Stage], targets: Mapping[Buffer, Buffer], donated: Collection[Buffer]
) -> list[Stage]:
    """Depth first from the results, so that a value is made just before it is used.

    `targets` maps a buffer to the one that it is to end up in, which may be a `donated` input.
    """
    needs = find_dependencies(stages)
    _add_soft_dependencies(stages, targets, donated)
    return _delay_matmuls(sort_depth_first(stages, needs, lambda stage: stage.after), needs)


def _delay_matmuls(stages: list[Stage], needs: Mapping[Stage, list[Stage]]) -> list[Stage]:
    """What an epilogue broadcasts, such as a scale, must precede the matmul for the two to fuse."""
    for at in range(1, len(stages)):
        first, second = stages[at - 1 : at + 1]
        if isinstance(first, Nest) and isinstance(second, Nest) and first.is_contraction:
            ratio = size_hint(first.parallel_size) / max(size_hint(second.parallel_size), 1)
            if ratio > tuning.SHORT and first not in (*needs[second], *second.after):
                stages[at - 1 : at + 1] = second, first
    return stages
