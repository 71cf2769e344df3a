"""Routines: a run of light nests, with the loops and branches among them, as one kernel.

A launch takes as long as a hundred scalar operations, and passes values through memory. In a
routine, small tensors stay in registers, and a step of a loop costs only its own work.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from pullback._ir.local_sizes import find_local, find_worst, substitute_hints
from pullback._ir.loop_ops import APPLY, ATTEND, EXTERN, SCAN, SORT
from pullback._ir.sizes import Dim, defer, names_in, size_hint
from pullback._loops import tuning
from pullback._loops.cost import SCALAR, body_cost, op_cost, work
from pullback._loops.heuristics.contraction import find_gemm, find_gemv
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._loops.memory import align, assign_offsets, find_lifetimes
from pullback._loops.parts import Launch, Part
from pullback._loops.stages import Control, leaves
from pullback._support.dtypes import uint8

WORD = 16  # bytes, for any one number


def is_unrolled(nest: Nest) -> bool:
    """Whether it is best as scalar code without loops, whose operands can be registers."""
    if type(size := nest.size) is not int or size == 1:
        return bool(size == 1)
    if nest.parallel_size > tuning.MAX_REGISTERS or nest.find(SCAN):
        return False
    dearest = max((op_cost(nest, op) for op in nest.find(APPLY)), default=0)
    return size * body_cost(nest) <= tuning.MAX_UNROLLED and (
        size == 2 or dearest <= tuning.SHORT * 2
    )


def count_work(stage: Stage, settle: Callable[[Dim], Dim] = substitute_hints) -> Dim:
    """A loop of unknown length counts as long."""
    if isinstance(stage, Nest):
        return settle(work(stage) * (SCALAR if is_unrolled(stage) else 1))
    assert isinstance(stage, Control)
    steps = (
        1 if not stage.is_loop else tuning.BLOCKS if stage.count is None else settle(stage.count)
    )
    return steps * (SCALAR + sum(count_work(x, settle) for x in stage.children))


def _count_code(stage: Stage) -> int:
    if isinstance(stage, Control):
        return sum(_count_code(x) for x in stage.children)
    assert isinstance(stage, Nest)
    return int(body_cost(stage) * (stage.size if is_unrolled(stage) else tuning.SHORT))


def _can_inline(stage: Stage) -> bool:
    if isinstance(stage, Control):
        return all(_can_inline(x) for x in stage.children)
    if type(stage) is not Nest or stage.find(SORT, ATTEND, EXTERN):
        return False
    return size_hint(stage.size) < tuning.MAX_INLINED_GEMM or not (
        find_gemm(stage) or find_gemv(stage)
    )


def is_shared_out(stage: Stage) -> bool:
    """Whether it is a loop whose steps threads share. Each must write only its own elements."""
    if not isinstance(stage, Control) or not stage.is_parallel or not _can_inline(stage):
        return False
    if (
        size_hint(stage.count) < tuning.MIN_ROWS
        or size_hint(count_work(stage)) < tuning.SERIAL_WORK
    ):
        return False
    copies = (x.copied_buffers() for x in leaves(stage.blocks[0]))
    return not any(pair and pair[1] in stage.writes for pair in copies)


def _is_light(stage: Stage, depth: int) -> bool:
    """Whether it has no use for threads. `depth` loops are around it."""
    if not _can_inline(stage):
        return False
    if isinstance(stage, Control):
        fits = _count_code(stage) <= tuning.MAX_ROUTINE and not is_shared_out(stage)
        return fits and all(_is_light(x, depth + stage.is_loop) for x in stage.children)
    assert isinstance(stage, Nest)
    # A symbolic size may be large at another call. Only in an inner loop would a launch hurt.
    may_grow = depth < 2 and names_in(stage.extents) and not find_local(stage.extents)
    most = tuning.SERIAL_STEP if depth and not stage.is_contraction else tuning.SERIAL_WORK
    return not may_grow and size_hint(work(stage)) < most


def find_runs(stages: Sequence[Stage], depth: int) -> Iterator[Stage | list[Stage]]:
    """The stages, with a list in place of each run that is to be a routine."""
    if not depth and not any(isinstance(stage, Control) for stage in stages):
        yield from stages
        return
    for is_light, group in groupby(stages, lambda stage: _is_light(stage, depth)):
        run = list(group)
        if is_light and (depth or any(isinstance(stage, Control) for stage in run)):
            yield from _limit_code(run)
        else:
            fits = (is_shared_out(x) and _count_code(x) <= tuning.MAX_ROUTINE for x in run)
            yield from ([x] if alone else x for x, alone in zip(run, fits, strict=True))


def _limit_code(run: list[Stage]) -> Iterator[list[Stage]]:
    piece, total = list[Stage](), 0
    for stage in run:
        if piece and total + _count_code(stage) > tuning.MAX_ROUTINE:
            yield piece
            piece, total = [], 0
        piece.append(stage)
        total += _count_code(stage)
    yield piece


def can_suspend(stage: Stage) -> bool:
    """Whether it holds a loop that may run for so long that it has to answer Ctrl-C."""
    if not isinstance(stage, Control):
        return False
    inner = stage.children
    if any(map(can_suspend, inner)) or not stage.is_loop or stage.count is None:
        return stage.is_loop or any(map(can_suspend, inner))
    if type(total := count_work(stage, find_worst)) is int:
        return total > tuning.FUEL
    # A symbolic length is taken to be that of a tensor, and so one plain loop over it is short.
    return any(x.is_loop for x in _list_controls(inner)) or not (
        find_local(stage.count) or all(map(is_unrolled, leaves(inner)))
    )


def charge_step(loop: Control) -> Dim:
    """The fuel that one step uses, beside what its inner loops charge for themselves.

    A size that is loaded may be far above its hint, so the bound counts too, within reason.
    """
    own = [x for x in _skip_branches(loop.blocks[0]) if not can_suspend(x)]
    usual, worst = (
        SCALAR + sum(count_work(x, f) for x in own) for f in (substitute_hints, find_worst)
    )
    return defer(max, usual, defer(min, worst, tuning.FUEL >> 12))


def _skip_branches(stages: Sequence[Stage]) -> Iterator[Stage]:
    for stage in stages:
        if isinstance(stage, Control) and not stage.is_loop:
            yield from _skip_branches(stage.children)
        else:
            yield stage


def _list_controls(stages: Sequence[Stage]) -> Iterator[Control]:
    for stage in stages:
        if isinstance(stage, Control):
            yield stage
            yield from _list_controls(stage.children)


class Routine(Launch):
    """`schedule` gives each nest its part. Stages outside the routine use the `shared` buffers.

    Each block has a `pitch` of bytes in `memory`: where it was suspended, the registers from that
    moment, and then the buffers that have `offsets`.
    """

    def __init__(
        self,
        site: int,
        stages: Sequence[Stage],
        schedule: Callable[[Nest], Part],
        is_shared: Callable[[Buffer], bool],
    ) -> None:
        self.stages, self.is_parallel = stages, is_shared_out(stages[0])
        self.part_of = {nest: schedule(nest) for nest in leaves(stages)}
        count = find_worst(stages[0].count) if self.is_parallel else 1  # type: ignore[attr-defined]
        super().__init__(site, list(self.part_of.values()), (defer(min, count, tuning.BLOCKS),))
        self.reads = set[Buffer]().union(*(stage.reads for stage in stages))
        self.writes = set[Buffer]().union(*(stage.writes for stage in stages))
        self.needs = {}  # it reads its local sizes itself
        self.suspends, self.registers = any(map(can_suspend, stages)), self._find_registers()
        used = dict.fromkeys([*self.registers, *(b for x in self.parts for b in x.buffers())])
        self.shared = [
            b for b in used if b.pinned or (b in self.reads | self.writes and is_shared(b))
        ]
        events = find_lifetimes(stages, lambda _: False, {*self.shared, *self.registers})
        offsets, size = assign_offsets(events, lambda buffer: buffer.nbytes)
        start = align(WORD * (1 + sum(b.size for b in self.registers)))
        self.offsets = {buffer: start + offset for buffer, offset in offsets.items()}
        self.pitch = start + size
        self.memory: Buffer = Buffer(self.pitch * self.blocks, uint8)

    def _find_registers(self) -> list[Buffer]:
        """The small buffers of which every access is to an element that is known."""
        found = {x.test.home: True for x in _list_controls(self.stages)}
        found |= {b.home: True for x in _list_controls(self.stages) for b in x.needs.values()}
        for nest in (part.nest for part in self.parts):
            found |= {buffer.home: found.get(buffer.home, True) for buffer in nest.needs.values()}
            for access in nest.accesses():
                home = access.buffer.home
                is_small = type(home.size) is int and home.size <= tuning.MAX_REGISTERS
                moves = any(access.strides) and not is_unrolled(nest)
                is_known = not (access.scales or moves or names_in((access.offset, access.strides)))
                found[home] = found.get(home, True) and is_small and is_known
        return [buffer for buffer, suits in found.items() if suits]

    @property
    def may_fail(self) -> bool:
        return self.suspends or super().may_fail

    def work(self) -> Dim:
        return sum(map(count_work, self.stages))

    def buffers(self) -> list[Buffer]:
        return [*self.shared, self.memory]
