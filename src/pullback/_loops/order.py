"""The order of stages, and which of them must come before which."""

from collections.abc import Collection, Mapping, Sequence

from pullback._loops.ir import Buffer, Nest, Stage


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
        soft = [other for buffer in overwritten for other in readers[buffer]]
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
    bit = {stage: 1 << at for at, stage in enumerate(stages)}
    depth: dict[Stage, int] = {}
    behind: dict[Stage, int] = {}  # the stage and all that it depends on, as bits
    for stage in stages:
        depth[stage] = 1 + max((depth[need] for need in needs[stage]), default=0)
        behind[stage] = bit[stage]
        for need in needs[stage]:
            behind[stage] |= behind[need]
    used = {need for stage in stages for need in needs[stage]}
    stack = [
        (stage, False)
        for stage in sorted(stages, key=lambda s: (-depth[s], -bit[s]))
        if stage not in used
    ]
    done: dict[Stage, None] = {}
    waiting = 0
    while stack:
        stage, ready = stack.pop()
        if ready:
            done[stage] = None
            waiting &= ~bit[stage]
        elif (
            stage not in done and not behind[stage] & waiting
        ):  # else a soft dependency made a cycle
            waiting |= bit[stage]
            first = sorted(needs[stage], key=depth.__getitem__)
            first += sorted(stage.after, key=depth.__getitem__)
            stack += [(stage, True), *((other, False) for other in first)]
    return list(done)
