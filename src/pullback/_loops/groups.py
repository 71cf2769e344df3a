"""Grouping nests so that they run together, a block of rows at a time (Halide's `compute_at`).

A thread runs all the nests of a group on one block before it takes the next, so their
intermediates stay in its cache, and only ever hold one block. That is how softmax or a
normalisation reads its input just once. No group depends on the number of threads.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pullback._ir.loop_ops import EXTERN, LOAD, STORE, Op
from pullback._ir.sizes import Dim, common_divisor, size_hint
from pullback._loops import tuning
from pullback._loops.affine import stays_below
from pullback._loops.coalesce import arrange_loops
from pullback._loops.cost import work
from pullback._loops.heuristics import gemm, gemm_threads, gemv
from pullback._loops.heuristics.contraction import find_axes, find_gemm
from pullback._loops.heuristics.threads import count_pieces, find_row_loop, is_small
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._loops.stages import Pieces


class Member(NamedTuple):
    nest: Nest
    axis: int | None  # the loop that runs over the group's rows

    def stays_in_row(self, buffers: Collection[Buffer]) -> bool:
        """Whether its share of the rows only touches that same share of these buffers."""
        accesses = self.nest.find(LOAD, STORE)
        return all(self._keeps_to_row(op) for op in accesses if op.attr.buffer.home in buffers)

    def _keeps_to_row(self, op: Op) -> bool:
        assert self.axis is not None
        nest, access, row = self.nest, op.attr, op.attr.strides[self.axis]
        if row * nest.extents[self.axis] != access.buffer.size:
            return False
        loops = list(zip(access.strides, nest.extents, strict=True))
        del loops[self.axis]
        for table in map(nest.table, op.indices):
            if table is None or table.strides[self.axis]:
                return False
            loops += table.buffer.tabulates
        return stays_below(access.offset, loops, row)


class Group(Stage):
    """Nests over the same `rows`. A row may be several steps of a loop."""

    def __init__(self, nest: Nest, alone: bool = False) -> None:
        own = (
            alone
            or nest.is_ragged
            or is_small(nest)
            or gemv.always_streams(nest)
            or gemm_threads.cuts_depth(nest)
        )
        axis = None if own else find_row_loop(nest)
        self.members, self.is_open = [Member(nest, axis)], axis is not None
        self.rows: Dim = 1 if axis is None else nest.extents[axis]
        self.reads, self.writes = nest.reads, nest.writes

    @property
    def passes(self) -> int:
        """How many of its nests go over the block, as a rule."""
        return sum(not nest.guard() for nest, _ in self.members)

    def find_moving(self) -> list[Buffer]:
        """The buffers of which each block has its own share."""
        buffers = dict.fromkeys(buffer for nest, _ in self.members for buffer in nest.buffers())
        return [b for b in buffers if all(member.stays_in_row([b]) for member in self.members)]

    def take(self, nest: Nest) -> bool:
        """Add `nest` if it can run block by block with the others."""
        if not self.is_open or nest.is_ragged or (axis := find_row_loop(nest)) is None:
            return False
        if gemv.always_streams(nest) and not find_gemm(nest):  # plain loops would read it in strips
            return False
        return self._add(nest, axis)

    def share_matrix(self, nest: Nest) -> bool:
        """Add a product of a vector with the large matrix that its one nest multiplies too."""
        (first, _), *others = self.members
        ours, theirs = _find_matrix_rows(first), _find_matrix_rows(nest)
        if others or not ours or not theirs or ours[0] != theirs[0]:
            return False
        trial = Group(first)
        trial.members, trial.rows = [Member(first, ours[1])], first.extents[ours[1]]
        if fits := trial._add(nest, theirs[1]):
            vars(self).update(vars(trial), is_open=False)
        return fits

    def _add(self, nest: Nest, axis: int) -> bool:
        members = [*self.members, Member(nest, axis)]
        rows, reads, writes = common_divisor(self.rows, nest.extents[axis]), nest.reads, nest.writes
        # What follows a sum over the rows runs once all the blocks are done.
        early = _read_before_epilogue(nest) if nest.reduced[axis] else reads
        shared = self.writes & (early | writes) | self.reads & writes
        if size_hint(rows) < tuning.MIN_ROWS or not all(x.stays_in_row(shared) for x in members):
            return False
        if nest.is_contraction and rows != self.rows and size_hint(work(nest)) < tuning.BLOCK_WORK:
            return False  # a few rows of each would leave its kernel nothing to vectorise
        if count_pieces(rows, members) < tuning.BLOCKS and _is_heavy(members):
            return False
        self.members, self.rows = members, rows
        self.reads, self.writes = self.reads | reads, self.writes | writes
        return True


def _find_matrix_rows(nest: Nest) -> tuple[Any, int] | None:
    """For a vector times a matrix beyond the caches: which that is, and the loop over its rows."""
    if nest.is_ragged or len(nest.extents) != 2 or not (axes := find_axes(nest)) or axes.m >= 0:
        return None
    buffer, start, strides, scales, *_ = nest.ops[axes.b].attr
    size = size_hint(nest.size) * buffer.dtype.itemsize
    if scales or strides.count(1) != 1 or size < tuning.SHARED_MATRIX_BYTES:
        return None
    rows = 1 - strides.index(1)
    return (buffer.home, start, strides[rows], nest.extents[rows]), rows


def _is_heavy(members: Sequence[Member]) -> bool:
    return sum(size_hint(work(nest)) for nest, _ in members) >= tuning.HEAVY_WORK


def _read_before_epilogue(nest: Nest) -> set[Buffer]:
    inner = (nest.ops[at] for at in nest.phases()[0])
    return {op.attr.buffer.home for op in inner if op.opcode is LOAD}


def group_nests(stages: Sequence[Stage]) -> list[Any]:
    """The groups for `stages`, with loops and branches left as they are."""
    steps: list[Any] = []
    for stage in stages:
        if isinstance(stage, Nest):
            _place(arrange_loops(stage), steps)
        elif isinstance(stage, Pieces):
            steps += (Group(arrange_loops(nest), alone=True) for nest in stage.nests)
        else:
            steps.append(stage)
    return steps


def _place(nest: Nest, steps: list[Any]) -> None:
    """Into the group that it must follow, or the last one if they read the same, or its own."""
    reads, writes = nest.reads, nest.writes
    touched = reads | writes

    def conflicts(step: Stage) -> bool:
        return not (step.writes.isdisjoint(touched) and step.reads.isdisjoint(writes))

    latest = next(filter(conflicts, reversed(steps[-tuning.MAX_STAGES :])), None)
    if isinstance(latest, Group) and latest.take(nest):
        return
    for step in steps[: -tuning.LOOK_BACK - 1 : -1]:
        if isinstance(step, Group) and step.share_matrix(nest):
            return
        if step is latest:
            break
    last: Any = steps[-1] if steps and steps[-1] is not latest else None
    is_open = isinstance(last, Group) and last.is_open
    shares = is_open and any(size_hint(b.nbytes) >= tuning.BLOCK_BYTES for b in last.reads & reads)
    if shares and last.take(nest):
        return
    # A small nest steps back, so as not to come between two that could share a group.
    group, is_brief = Group(nest), nest.find(EXTERN) or is_small(nest) or gemm.is_serial(nest)
    yields = is_open and is_brief and not group.is_open and not any(b.pinned for b in writes)
    steps.insert(len(steps) - bool(yields), group)
