"""Launches: nests that run together, a block of rows at a time, on several threads.

A thread runs all the nests of a launch on one block before it takes the next, so their
intermediates stay in its cache, and only ever hold one block. That is how softmax or a
normalisation reads its input just once.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from pullback._ir.sizes import Dim, ceiling, common_divisor, defer, row_major, size_hint
from pullback._loops.affine import stays_below
from pullback._loops.heuristics.contraction import SMALL_OPERAND_BYTES, matmul_axes
from pullback._loops.ir import Access, Buffer, Nest, Op, Stage, remembered

MIN_ROWS = 8
BLOCK_WORK = 1 << 16  # the least for one block
ROWS_PER_PARTIAL = 32  # so that partial results are small beside what they sum


class Part(NamedTuple):
    nest: Nest
    axis: int | None  # the loop that is cut into blocks
    partials: frozenset[Buffer] = frozenset()  # these hold one result for each block

    def stays_in_row(self, buffers: Collection[Buffer]) -> bool:
        """Whether its share of the rows only touches that same share of these buffers."""
        accesses = self.nest.of_kind("load", "store")
        return all(self._keeps_to_row(op) for op in accesses if op.detail.buffer.home in buffers)

    def _keeps_to_row(self, op: Op) -> bool:
        assert self.axis is not None
        nest, access, row = self.nest, op.detail, op.detail.strides[self.axis]
        if row * nest.extents[self.axis] != access.buffer.size:
            return False
        loops = list(zip(access.strides, nest.extents, strict=True))
        del loops[self.axis]
        for table in map(nest.table, op.args[: len(access.scales)]):
            if table is None or table.strides[self.axis]:
                return False
            loops += table.buffer.tabulates
        return stays_below(access.offset, loops, row)


class Launch(Stage):
    """Runs its parts on `rows` rows, `step` at a time. A row may be several steps of a loop."""

    def __init__(self, part: Part, step: Dim | None = None) -> None:
        self.parts, self.step = [part], step or 1
        self.rows = 1 if part.axis is None else part.nest.extents[part.axis]
        self.reads, self.writes = part.nest.reads, part.nest.writes
        self.private: set[Buffer] = set()  # each thread has its own, for one block
        self.streams = False  # whether it is a product of few rows, with the schedule for those
        self.wanted: Dim = 1  # 0 at the sizes where another launch does its work
        self.open = part.axis is not None and step is None  # whether more nests may join

    @property
    def blocks(self) -> Dim:
        return defer(ceiling, self.rows, self.step)

    @property
    def revisits(self) -> bool:
        """Whether it goes over a block several times: once for each part, or strip of columns."""
        nest, axis, _ = self.parts[0]
        in_strips = axis is not None and nest.reduced[axis] and nest.parallel_size != 1
        return self.passes > 1 or in_strips

    @property
    def passes(self) -> int:
        """How many of its parts go over the block, as a rule."""
        return sum(not part.nest.guard() for part in self.parts)

    @property
    def may_fail(self) -> bool:
        return any(part.nest.may_fail for part in self.parts)

    def work(self) -> Dim:
        return sum(part.nest.work() for part in self.parts)

    def buffers(self) -> list[Buffer]:
        found = (access.buffer.home for part in self.parts for access in part.nest.accesses())
        return list(dict.fromkeys(found))

    def moving(self) -> list[Buffer]:
        """The buffers of which each block has its own share."""
        return [b for b in self.buffers() if all(part.stays_in_row([b]) for part in self.parts)]

    def take(self, nest: Nest) -> bool:
        """Add `nest` if it can run block by block with the others."""
        if not self.open or (axis := row_axis(nest)) is None:
            return False
        parts, rows = [*self.parts, Part(nest, axis)], common_divisor(self.rows, nest.extents[axis])
        reads, writes = nest.reads, nest.writes
        # What follows a sum over the rows runs once all the blocks are done.
        early = _read_before_epilogue(nest) if nest.reduced[axis] else reads
        shared = self.writes & (early | writes) | self.reads & writes
        if size_hint(rows) < MIN_ROWS or not all(part.stays_in_row(shared) for part in parts):
            return False
        if nest.contracts and rows != self.rows and size_hint(nest.work()) < BLOCK_WORK:
            return False  # a few rows of each would leave its kernel nothing to vectorise
        self.parts, self.rows = parts, rows
        self.reads, self.writes = self.reads | reads, self.writes | writes
        return True


def _read_before_epilogue(nest: Nest) -> set[Buffer]:
    inner = (nest.ops[at] for at in nest.phases()[0])
    return {op.detail.buffer.home for op in inner if op.kind == "load"}


@remembered
def row_axis(nest: Nest) -> int | None:
    """The outermost long loop that can be cut into blocks at no great cost."""
    if nest.of_kind("attend"):
        return None
    product = matmul_axes(nest)

    def can_cut(axis: int) -> bool:
        if product:  # each block packs its own B
            b = nest.ops[product.b]
            size = nest.extents[product.n] * nest.extents[product.k] * b.dtype.itemsize
            return axis == 0 and (
                axis in nest.varies_along()[product.b] or size_hint(size) <= SMALL_OPERAND_BYTES
            )
        if nest.reduced[axis]:
            long = size_hint(nest.extents[axis]) >= 2 * ROWS_PER_PARTIAL
            return long and not nest.of_kind("running", "sort")
        return all(_steps_along(nest, store, axis) for store in nest.of_kind("store"))

    axes = filter(can_cut, range(len(nest.extents)))
    return max(axes, key=lambda axis: min(size_hint(nest.extents[axis]), MIN_ROWS), default=None)


def _steps_along(nest: Nest, store: Op, axis: int) -> bool:
    """Whether a store surely goes to another place at each step of a loop."""
    accesses = [store.detail, *filter(None, map(nest.table, store.args[:-1]))]
    return any(access.strides[axis] for access in accesses)


def in_two_steps(nest: Nest, axis: int, blocks: Dim) -> tuple[Part, Nest]:
    """A nest that reduces each block by itself, and one that reduces the blocks' results."""
    parallel = [a for a, reduced in enumerate(nest.reduced) if not reduced]
    extents = tuple(nest.extents[a] for a in parallel)
    steps = dict(zip(parallel, row_major(extents), strict=True))
    first = nest.keeping(nest.is_inner)  # a new nest, if there are reductions to add
    second = Nest([blocks, *extents], [True] + [False] * len(extents))
    epilogue = nest.phases()[1]
    reductions = [at for at in epilogue if nest.ops[at].kind == "reduce"]
    partials = [Buffer(blocks * nest.parallel_size, nest.ops[at].dtype) for at in reductions]
    for at, partial in zip(reductions, partials, strict=True):
        new = nest.copy_into(first, nest.needed([at], through_reductions=True), lambda op: op)
        strides = tuple(steps.get(a, 0) for a in range(len(nest.extents)))
        first.add("store", partial.dtype, [new[at]], Access(partial, 0, strides))
    waiting = iter(partials)

    def change(op: Op) -> Op:
        if op.kind == "reduce":
            access = Access(next(waiting), 0, (nest.parallel_size, *steps.values()))
            term = second.add("load", op.dtype, (), access)
            return Op("reduce", op.dtype, (term,), "add" if op.detail == "dot" else op.detail)
        if isinstance(op.detail, Access):
            strides = (0, *(op.detail.strides[a] for a in parallel))
            return op._replace(detail=op.detail._replace(strides=strides))
        return op

    nest.copy_into(second, epilogue, change)
    return Part(first, axis, frozenset(partials)), second.coarsened()
