"""Cutting nests into blocks of rows, which threads share out.

Nests that only need each other's results for the same rows make one launch. A thread runs all
of them on one block before it takes the next, so their intermediates stay in its cache, and
only ever hold one block. That is how softmax or a normalisation reads its input just once.

Blocks that are summed never depend on the number of threads, so results repeat.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pullback._compiler.nest import Access, Buffer, Nest, Op, Stage
from pullback._compiler.regroup import regrouped
from pullback._compiler.schedules.matmul import matmul_axes, share_out
from pullback._graph.sizes import row_major
from pullback._kernel.target import Target

SERIAL_WORK = 1 << 18  # below this, waking a thread gains nothing
BLOCK_WORK = 1 << 16  # the least for one block
BLOCK_BYTES = 64 << 10  # what a block of several nests should touch
MOST_BLOCKS = 64  # for a lone nest, which gains nothing from small blocks
FEWEST_ROWS = 8
ROWS_PER_PARTIAL = 32  # so that partial results are small beside what they sum


class Machine(NamedTuple):
    target: Target
    threads: int


class Part(NamedTuple):
    nest: Nest
    axis: int | None  # the loop that is cut into blocks
    partials: frozenset[Buffer] = frozenset()  # these hold one result for each block


class Launch(Stage):
    """Runs its parts on `rows` rows, `step` at a time. A row may be several steps of a loop."""

    def __init__(self, part: Part, rows: int = 1, step: int = 1) -> None:
        self.parts, self.rows, self.step = [part], rows, step
        self.reads, self.writes = part.nest.reads, part.nest.writes
        self.private: set[Buffer] = set()  # each thread has its own, for one block
        self.open = part.axis is not None  # whether more nests may join

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.step)

    def work(self) -> int:
        return sum(part.nest.work() for part in self.parts)

    def streams(self) -> list[Buffer]:
        """The buffers whose next block is worth fetching during the work on this one.

        The processor does that by itself for a lone nest that runs straight through memory.
        """
        nest, axis, _ = self.parts[0]
        if not self.open or (len(self.parts) == 1 and not nest.reduced[axis or 0]):
            return []
        found = (access.buffer.home for part in self.parts for access in part.nest.accesses())
        shared = (buffer for buffer in dict.fromkeys(found) if buffer not in self.private)
        return [b for b in shared if all(_stays_in_row(part, {b}) for part in self.parts)]

    def take(self, nest: Nest) -> bool:
        """Add `nest` if it can run block by block with the others."""
        if not self.open or not (axes := _separable(nest)):
            return False
        part = Part(nest, axes[0])
        rows = math.gcd(self.rows, nest.extents[axes[0]])
        shared = (self.writes & (nest.reads | nest.writes)) | (self.reads & nest.writes)
        if rows < FEWEST_ROWS or not all(_stays_in_row(p, shared) for p in (*self.parts, part)):
            return False
        self.parts.append(part)
        self.rows, self.reads, self.writes = (
            rows,
            self.reads | nest.reads,
            self.writes | nest.writes,
        )
        return True


def _separable(nest: Nest) -> list[int]:
    """The loops that can be cut, the long ones first and otherwise from the outside in."""
    sequential = nest.of_kind("running", "sort")

    def can_cut(axis: int) -> bool:
        if nest.reduced[axis]:
            return not sequential and nest.extents[axis] >= 2 * ROWS_PER_PARTIAL
        return all(
            op.detail.strides[axis] or _has_table(nest, op, axis) for op in nest.of_kind("store")
        )

    axes = filter(can_cut, range(len(nest.extents)))
    return sorted(axes, key=lambda axis: -min(nest.extents[axis], FEWEST_ROWS))


def _has_table(nest: Nest, store: Op, axis: int) -> bool:
    """Whether a store steps along a loop by a table, and so never hits one place twice."""
    loads = (nest.ops[arg].detail for arg in store.args[:-1] if nest.ops[arg].kind == "load")
    return any(load.buffer.is_table and load.strides[axis] for load in loads)


def _stays_in_row(part: Part, buffers: set[Buffer]) -> bool:
    """Whether the part's share of the rows only touches that same share of these buffers."""
    nest, axis = part.nest, part.axis
    assert axis is not None
    for buffer, offset, strides, scales in nest.accesses():
        if buffer.home in buffers:
            spans = [
                s * (n - 1)
                for a, (s, n) in enumerate(zip(strides, nest.extents, strict=True))
                if a != axis
            ]
            low, high = (
                offset + sum(min(s, 0) for s in spans),
                offset + sum(max(s, 0) for s in spans),
            )
            if (
                scales
                or strides[axis] * nest.extents[axis] != buffer.size
                or low < 0
                or high >= strides[axis]
            ):
                return False
    return True


def _alone(nest: Nest, machine: Machine) -> Launch:
    if axes := matmul_axes(nest):
        axis, step = share_out(nest, axes, machine.target, machine.threads)
        launch = Launch(Part(nest, axis), 1 if axis is None else nest.extents[axis], step)
        launch.open = False
        return launch
    if nest.work() < BLOCK_WORK or not (separable := _separable(nest)):
        return Launch(Part(nest, None))
    return Launch(Part(nest, separable[0]), nest.extents[separable[0]])


def launches(
    stages: Sequence[Stage], machine: Machine, read_later: Iterable[Buffer] = ()
) -> list[Any]:
    """The launches for `stages`, with loops and branches left as they are."""
    steps: list[Any] = []
    for stage in stages:
        stage = regrouped(stage) if isinstance(stage, Nest) else stage
        reads, writes = stage.reads, stage.writes
        touched = reads | writes
        conflicts = (
            at
            for at in reversed(range(len(steps)))
            if not steps[at].writes.isdisjoint(touched) or not steps[at].reads.isdisjoint(writes)
        )
        latest = next(conflicts, -1)
        if not isinstance(stage, Nest):
            steps.append(stage)
        elif matmul_axes(stage) or not _joins(stage, steps[max(latest, 0) :], latest >= 0):
            launch = _alone(stage, machine)
            # A small nest steps back, so as not to come between two that could share a launch.
            between = (
                steps
                and latest < len(steps) - 1
                and isinstance(steps[-1], Launch)
                and steps[-1].open
            )
            steps.insert(
                len(steps)
                - bool(
                    between and launch.parts[0].axis is None and not any(b.pinned for b in writes)
                ),
                launch,
            )
    users = Counter(buffer for step in steps for buffer in step.reads | step.writes)
    users.update(read_later)
    return [
        done
        for step in steps
        for done in (_finished(step, users, machine) if isinstance(step, Launch) else [step])
    ]


def _joins(nest: Nest, later: list[Any], first_conflicts: bool) -> bool:
    """Try the launch that `nest` must follow, and then the last one if they read the same."""
    if first_conflicts and isinstance(later[0], Launch) and later[0].take(nest):
        return True
    last = later[-1] if len(later) > first_conflicts else None
    if not isinstance(last, Launch):
        return False
    return any(buffer.nbytes >= BLOCK_BYTES for buffer in last.reads & nest.reads) and last.take(
        nest
    )


def _rows_per_block(launch: Launch) -> int:
    rows, buffers = launch.rows, launch.reads | launch.writes
    step = max(rows // MOST_BLOCKS, rows * BLOCK_WORK // launch.work(), 1)
    if len(launch.parts) > 1:
        moving = [b for b in buffers if all(_stays_in_row(part, {b}) for part in launch.parts)]
        step = max(min(step, rows * BLOCK_BYTES // (1 + sum(b.nbytes for b in moving))), 1)
    for nest, axis, _ in launch.parts:
        assert axis is not None
        if nest.reduced[axis]:
            step = max(step, -(-ROWS_PER_PARTIAL * rows // nest.extents[axis]))
    # Whole vectors, in case the rows are what a kernel runs its lanes along.
    grain = (
        64
        if step > 128
        else 16
        if step > 16 or rows >= 16 * MOST_BLOCKS // 4 > launch.work() // BLOCK_WORK
        else 1
    )
    return min(-(-step // grain) * grain, rows)


def _finished(launch: Launch, users: Counter[Buffer], machine: Machine) -> list[Any]:
    """The launch with its blocks chosen, and then those that add up its partial results."""
    if not launch.open:
        return [launch]
    launch.step, rest = _rows_per_block(launch), []
    for buffer in launch.writes:
        if (
            users[buffer] == 1
            and not buffer.pinned
            and all(_stays_in_row(p, {buffer}) for p in launch.parts)
        ):
            launch.private.add(buffer)
    for at, (nest, axis, _) in enumerate(launch.parts):
        if axis is not None and nest.reduced[axis] and launch.blocks > 1:
            launch.parts[at], total = _in_two_steps(nest, axis, launch.blocks)
            launch.writes |= launch.parts[at].partials
            rest.append(total)
    return [launch, *launches(rest, machine, launch.writes)]


def _in_two_steps(nest: Nest, axis: int, blocks: int) -> tuple[Part, Nest]:
    """A nest that reduces each block by itself, and one that reduces the blocks' results."""
    parallel = [a for a, reduced in enumerate(nest.reduced) if not reduced]
    extents = [nest.extents[a] for a in parallel]
    steps = dict(zip(parallel, row_major(tuple(extents)), strict=True))
    first, second = (
        nest.keeping(nest.is_inner),
        Nest([blocks, *extents], [True] + [False] * len(extents)),
    )
    partials: dict[int, Buffer] = {}
    for number, op in enumerate(nest.ops):
        if op.kind == "reduce":
            partials[number] = Buffer(blocks * nest.parallel_size, op.dtype)
            new = nest.copy_into(
                first, nest.needed([number], through_reductions=True), lambda op: op
            )
            strides = tuple(steps.get(a, 0) for a in range(len(nest.extents)))
            first.add("store", op.dtype, [new[number]], Access(partials[number], 0, strides))
    waiting = iter(partials[number] for number in nest.phases()[1] if number in partials)

    def change(op: Op) -> Op:
        if op.kind == "reduce":
            term = second.add(
                "load",
                op.dtype,
                (),
                Access(next(waiting), 0, (nest.parallel_size, *steps.values())),
            )
            return Op("reduce", op.dtype, (term,), "add" if op.detail == "dot" else op.detail)
        if isinstance(op.detail, Access):
            return op._replace(
                detail=op.detail._replace(strides=(0, *(op.detail.strides[a] for a in parallel)))
            )
        return op

    nest.copy_into(second, nest.phases()[1], change)
    return Part(first, axis, frozenset(partials.values())), second.coarsened()
