"""Scheduling for the CPU: from groups of nests to launches, in which each nest has its schedule."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pullback._ir.loop_ops import ATTEND, EXTERN, SCAN, SORT
from pullback._ir.sizes import Shape, defer, size_hint
from pullback._loops import tuning
from pullback._loops.coalesce import arrange_loops
from pullback._loops.cost import work
from pullback._loops.groups import Group, group_nests
from pullback._loops.heuristics import attention, gemm, gemm_threads, gemv, scatter, sort, threads
from pullback._loops.heuristics.contraction import find_gemm, find_gemv
from pullback._loops.heuristics.loops import LoopScheduler
from pullback._loops.ir import Buffer, Nest, OrderedNest, Stage
from pullback._loops.machine import Machine
from pullback._loops.parts import Launch, Part
from pullback._loops.privatize import split_reduction, split_scan
from pullback._loops.routines import Routine, find_runs, is_unrolled
from pullback._loops.schedule import (
    GRID,
    Choices,
    Directive,
    Opt,
    Schedule,
    Streaming,
    find_microkernel,
)
from pullback._loops.stages import Composed, Control, check_stages
from pullback._support.dtypes import INEXACT


def block_extents(nest: Nest, grid: Schedule) -> Shape:
    steps = {x.axis: x.arg for x in grid}
    return tuple(steps.get(axis, extent) for axis, extent in enumerate(nest.extents))


def _is_chunked_scan(nest: Nest) -> bool:
    """A product of floats is not: one block's could overflow where the running one does not."""
    scans, length = nest.find(SCAN), nest.size // nest.parallel_size
    if not scans or sum(nest.reduced) != 1 or (type(length) is int and length <= tuning.SCAN_CHUNK):
        return False
    return scans[0].attr.function == "add" or scans[0].dtype not in INEXACT


class _LightRun(Composed):
    """The stages of a routine, which grouping passes over."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        reads, writes = zip(*((stage.reads, stage.writes) for stage in stages), strict=True)
        super().__init__(itertools.chain(*reads), itertools.chain(*writes))
        self.stages = stages


class Scheduler:
    """`specialize` lets kernels compile in the extents of more loops."""

    def __init__(self, machine: Machine, specialize: bool, choices: Choices) -> None:
        self.machine, self.choices = machine, choices
        self._longest = tuning.FIXED_EXTENT if specialize else tuning.SHORT
        self._sites, self._site, self._decisions = itertools.count(), 0, itertools.count()

    def __call__(
        self, stages: Sequence[Stage], outer: Control | None = None, depth: int = 0
    ) -> list[Any]:
        """The launches for `stages`, which may be a block of `outer`, inside `depth` loops."""
        runs = [_LightRun(x) if isinstance(x, list) else x for x in find_runs(stages, depth)]
        steps, launches = group_nests(runs), list[Any]()
        users = Counter(buffer for step in steps for buffer in step.reads | step.writes)
        users.update(outer.reads | outer.writes | {outer.test.home} if outer else ())
        for step in steps:
            self._site, self._decisions = next(self._sites), itertools.count()
            if isinstance(step, _LightRun):
                launches.append(
                    Routine(self._site, step.stages, self._inline, lambda b: users[b] > 1)
                )
                continue
            if isinstance(step, Control):
                step.blocks = [self(block, step, depth + step.is_loop) for block in step.blocks]
            launches += self._schedule_group(step, users) if isinstance(step, Group) else [step]
        check_stages(launches)
        return launches

    def _inline(self, nest: Nest) -> Part:
        if is_unrolled(nest):
            return Part(nest, ())
        return self._schedule_part(arrange_loops(nest, as_gemm=False), (), plainly=True)

    def _choose(self, default: Any, others: Any) -> Any:
        return self.choices.choose((self._site, next(self._decisions)), default, others)

    def _schedule_group(self, group: Group, users: Counter[Buffer]) -> list[Launch]:
        (nest, axis), *others = group.members
        if not others and (axis is None or find_gemm(nest) or nest.find(SORT, SCAN)):
            launches = self._schedule_alone(nest)
            return self._allow_empty(nest, launches) if nest.is_ragged else launches
        rows, moving = group.rows, group.find_moving()
        # A sum over the rows goes over a block once for each strip of its columns.
        revisits = group.passes > 1 or (nest.reduced[axis or 0] and nest.parallel_size != 1)
        cached = sum(buffer.nbytes for buffer in moving) if revisits else 0
        step = threads.choose_step(rows, group.members, cached, squeeze=bool(others))
        if not others:
            grid = threads.choose_grid(nest, axis, step)
            grid = self._choose(grid, lambda: threads.list_rescaled(nest, grid))
            return self._launch([(nest, grid)], moving if len(grid) == 1 else [])
        step = self._choose(step, lambda: (defer(threads.rescale, step, x, rows) for x in (1, 16)))
        private = [b for b in moving if b in group.writes and users[b] == 1 and not b.pinned]
        nests: list[tuple[Nest, Schedule]] = []
        for nest, axis in group.members:
            assert axis is not None
            own = tuple(buffer for buffer in private if buffer in nest.writes)
            at = (Directive(Opt.COMPUTE_AT, axis, own),) * bool(own)
            nests.append((nest, (threads.cut(nest, axis, nest.extents[axis] // rows * step), *at)))
        launches = self._launch(nests, [b for b in moving if b not in private])
        launches[0].private = {buffer: buffer.nbytes // rows * step for buffer in private}
        return launches

    def _allow_empty(self, nest: Nest, launches: list[Launch]) -> list[Launch]:
        """A microkernel never has to think of empty loops: plain ones then run in its place."""
        if not any(find_microkernel(part.schedule) for x in launches for part in x.parts):
            return launches
        some = defer(min, nest.size, 1)
        for launch in launches:
            launch.wanted *= some
        plain = Launch(self._site, [self._schedule_part(nest, (), plainly=True)])
        plain.wanted = 1 - some
        return [*launches, plain]

    def _schedule_alone(self, nest: Nest) -> list[Launch]:
        machine = self.machine
        if nest.find(EXTERN):
            return [Launch(self._site, [Part(nest, ())])]
        if nest.find(ATTEND):
            passes = attention.split_backward(nest, machine)
            return [x for each in passes for x in self._launch_one(each, attention.choose_grid)]
        if nest.find(SORT) and (shards := sort.count_shards(nest, machine)) > 1:
            kernel = Directive(Opt.MICROKERNEL, None, sort.choose_kernel(nest, shards, machine))
            return [Launch(self._site, [Part(nest, (Directive(Opt.SHARD, None, shards), kernel))])]
        if axes := gemv.find_streamed(nest):
            kernel = Directive(Opt.MICROKERNEL, None, gemv.choose_kernel(nest, axes, machine))
            (streamed,) = self._launch([(nest, (*gemv.choose_grid(nest, axes, machine), kernel))])
            if gemv.always_streams(nest):
                return [streamed]
            # The sizes decide which one runs.
            if find_gemm(nest) and not gemm_threads.cuts_depth(nest):
                (tiled,) = self._launch_one(nest, gemm_threads.choose_grid)
                streamed.wanted = gemv.is_streamed(nest, axes)
                tiled.wanted = 1 - streamed.wanted
                return [tiled, streamed]
        if find_gemm(nest):
            return self._launch_one(nest, gemm_threads.choose_grid)
        if threads.scatters(nest) and not isinstance(nest, OrderedNest):
            return self._launch_one(nest, scatter.choose_grid)
        if _is_chunked_scan(nest) and not nest.is_ragged:
            return self._schedule_scan(nest)
        return self._launch_one(nest, threads.choose_plain_grid)

    def _launch_one(self, nest: Nest, choose_grid: Any) -> list[Launch]:
        if threads.is_small(nest):
            return self._launch([(nest, ())])
        grid = choose_grid(nest, self.machine)
        return self._launch([(nest, self._choose(grid, lambda: threads.list_rescaled(nest, grid)))])

    def _schedule_scan(self, nest: Nest) -> list[Launch]:
        """Three launches share out its chunks, or one runs them in turn, with the same bits."""
        grid, axis = threads.choose_plain_grid(nest, self.machine), nest.reduced.index(True)
        is_heavy = size_hint(work(nest)) >= tuning.BLOCKS * tuning.BLOCK_WORK
        have = size_hint(threads.count_blocks(nest, grid))
        if not is_heavy or have >= self.machine.threads or self.machine.threads <= 2:
            return self._launch([(nest, grid)])
        grid = (
            *grid[:2],
            threads.cut(nest, axis, defer(min, nest.extents[axis], tuning.SCAN_CHUNK)),
        )
        totals, carries, scans = split_scan(nest, threads.count_along(nest, grid[-1]))
        in_order = nest.find(SCAN)[0].dtype in INEXACT
        parts = (
            self._schedule_part(totals.nest, grid, totals.partials, in_order),
            self._schedule_part(carries, (), in_order=True),
            self._schedule_part(scans.nest, grid, scans.partials, in_order=True),
        )
        return [Launch(self._site, [part]) for part in parts]

    def _launch(
        self, nests: Sequence[tuple[Nest, Schedule]], streams: Sequence[Buffer] = ()
    ) -> list[Launch]:
        """A launch of nests with their grids, and then those that add up its partial results."""
        counts = tuple(threads.count_along(nests[0][0], x) for x in nests[0][1] if x.opt in GRID)
        parts, rest = list[Part](), list[Nest]()
        for nest, schedule in nests:
            # A side of one block is no cut, and its loop may be compiled in.
            sides = iter(counts)
            schedule = tuple(
                x for x in schedule if x.opt not in GRID or next(sides) != 1 or x.opt is Opt.SHARD
            )
            partials = frozenset[Buffer]()
            for x in (x for x in schedule if x.opt is Opt.PRIVATIZE):
                (nest, partials), total = split_reduction(nest, threads.count_along(nest, x))
                rest.append(total)
            parts.append(self._schedule_part(nest, schedule, partials))
        launch = Launch(self._site, self._add_prefetches(parts, streams))
        totals = (self._schedule_group(x, Counter()) for x in group_nests(rest))
        return [launch, *itertools.chain(*totals)]

    def _add_prefetches(self, parts: list[Part], moving: Sequence[Buffer]) -> list[Part]:
        """The part with the most arithmetic fetches the next block, in step with its own progress.

        A lone nest that runs straight through memory only needs to be a little ahead of itself.
        """
        part = max(parts, key=lambda part: size_hint(work(part.nest)))
        nest, opts = part.nest, {x.opt for x in part.schedule}
        buffers = tuple(b for b in moving if b.size == nest.size)[: tuning.MAX_PREFETCHED]
        if not buffers or not part.grid or opts & {Opt.MICROKERNEL, Opt.PARTITION}:
            return parts
        near = sum(not x.nest.guard() for x in parts) == 1 and Opt.PRIVATIZE not in opts
        steps = {access.strides[-1] for access in nest.accesses() if access.buffer.home in buffers}
        straight = steps == {1} and size_hint(nest.extents[-1]) >= tuning.LONG_RUN
        if (near and not straight) or not self._choose(True, lambda: [False]):
            return parts
        written = tuple(b for b in buffers if any(b in x.nest.writes for x in parts))
        fetch = Directive(Opt.PREFETCH, None, Streaming(buffers, near, written))
        return [x._replace(schedule=(*x.schedule, fetch)) if x is part else x for x in parts]

    def _schedule_part(
        self,
        nest: Nest,
        schedule: Schedule,
        partials: frozenset[Buffer] = frozenset(),
        in_order: bool = False,
        plainly: bool = False,
    ) -> Part:
        """With the directives for the loops within a block."""
        grid = tuple(x for x in schedule if x.opt in GRID)
        extents, cuts = block_extents(nest, grid), [x.axis for x in grid if x.axis is not None]
        longest = self._longest
        if isinstance(nest, OrderedNest):  # a custom kernel promises one code for all sizes
            longest = 0
            extents = tuple(n if size_hint(n) <= tuning.SHORT else 1 << 10 for n in nest.extents)
        short = (axis for axis, n in enumerate(nest.extents) if size_hint(n) <= longest)
        fixed = tuple(axis for axis in short if axis not in cuts)
        if find_microkernel(schedule):
            return Part(nest, schedule, fixed)
        if not plainly and (kernels := self._list_microkernels(nest, grid, fixed)):
            chosen = self._choose(next(kernels), lambda: kernels)
            return Part(
                nest, (*schedule, Directive(Opt.MICROKERNEL, None, chosen)), fixed, partials
            )
        loops = LoopScheduler(nest, extents, fixed, self.machine, cuts, in_order)
        schedule += self._choose(loops.choose(), loops.list_alternatives)
        if not in_order and _is_chunked_scan(nest) and nest.find(SCAN)[0].dtype in INEXACT:
            axis = nest.reduced.index(True)  # if its length is compiled in, it may be unrolled
            schedule += (Directive(Opt.SPLIT, axis, tuning.SCAN_CHUNK),) * (axis not in fixed)
        return Part(nest, schedule, fixed, partials)

    def _list_microkernels(
        self, nest: Nest, grid: Schedule, fixed: tuple[int, ...]
    ) -> Iterator[Any] | None:
        """The default first. None if the nest runs as plain loops."""
        machine, extents = self.machine, block_extents(nest, grid)
        if nest.find(SORT):
            return iter([sort.choose_kernel(nest, 1, machine)])
        if nest.find(ATTEND):
            return iter([attention.choose_kernel(nest, extents, machine)])
        if grid and grid[0].opt is Opt.SHARD:
            return iter([scatter.choose_kernel(nest, grid[0].arg, machine)])
        if axes := find_gemm(nest):
            return gemm.list_kernels(nest, axes, extents, machine, fixed)
        if (axes := find_gemv(nest)) and all(x.axis != axes.m for x in grid):
            return iter([gemv.choose_kernel(nest, axes, machine)])
        if (axes := gemv.find_streamed(nest)) and axes.m < 0 and gemv.always_streams(nest):
            return iter([gemv.choose_kernel(nest, axes, machine)])
        return None
