"""Cutting plain loops into blocks for threads.

A cut can decide the order of a sum, so these never depend on the number of threads. A large nest
gets `tuning.BLOCKS` blocks or more, from several loops if one is too short.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pullback._ir.loop_ops import ATTEND, LOAD, SCAN, SORT, STORE, Access
from pullback._ir.sizes import Dim, ceiling, defer, round_up, size_hint
from pullback._loops import tuning
from pullback._loops.cost import work
from pullback._loops.heuristics.contraction import find_gemm
from pullback._loops.ir import Nest, OrderedNest, memoize
from pullback._loops.machine import CACHE_LINE, Machine
from pullback._loops.schedule import MAX_GRID_RANK, Directive, Opt, Schedule


def is_small(nest: Nest) -> bool:
    return type(total := work(nest)) is int and total < tuning.BLOCK_WORK


def scatters(nest: Nest) -> bool:
    """Whether where it stores depends on data."""
    return any(not nest.table(index) for store in nest.find(STORE) for index in store.indices)


def _count_grain(nest: Nest, axis: int) -> int:
    """The fewest steps of a loop in one block. If an outer loop comes back to it, narrower strips
    would waste the cache lines that they touch, and share those that they write.
    """
    if not any(size_hint(extent) > tuning.SHORT for extent in nest.extents[:axis]):
        return max((_count_transposed(nest, x, axis) for x in nest.accesses(LOAD)), default=1)
    gaps = (abs(size_hint(x.strides[axis])) * x.buffer.dtype.itemsize for x in nest.accesses(STORE))
    return int(ceiling(tuning.STRIP_BYTES, min(filter(None, gaps), default=tuning.STRIP_BYTES)))


def _count_transposed(nest: Nest, load: Access, axis: int) -> int:
    """The steps that share a cache line, if the inner loops go over many others meanwhile."""
    size = load.buffer.dtype.itemsize
    gaps = [abs(size_hint(stride)) * size for stride in load.strides]
    inner = zip(nest.extents[axis + 1 :], gaps[axis + 1 :], strict=True)
    lines = math.prod(size_hint(extent) for extent, gap in inner if gap >= CACHE_LINE)
    return ceiling(CACHE_LINE, gaps[axis]) if gaps[axis] and lines > tuning.FIXED_EXTENT else 1


def _can_privatize(nest: Nest, axis: int) -> bool:
    long = size_hint(nest.extents[axis]) >= 2 * tuning.ROWS_PER_PARTIAL
    return nest.reduced[axis] and long and not nest.find(SCAN, SORT)


@memoize
def find_row_loop(nest: Nest) -> int | None:
    """The outermost long loop that can be cut into blocks at no great cost, for a group."""
    if nest.find(ATTEND) or isinstance(nest, OrderedNest) or scatters(nest):
        return None
    if (axes := find_gemm(nest)) is None:
        return _find_best_loop(nest)
    size = nest.extents[axes.n] * nest.extents[axes.k] * nest.ops[axes.b].dtype.itemsize
    packs_little = size_hint(size) <= tuning.L1_OPERAND_BYTES  # each block packs its own B
    return 0 if packs_little or 0 in nest.varies_along()[axes.b] else None


def _find_best_loop(nest: Nest) -> int | None:
    def count_blocks(axis: int) -> int:
        return int(min(size_hint(nest.extents[axis]) // _count_grain(nest, axis), tuning.MIN_ROWS))

    free = nest.independent_loops()
    axes = (a for a in range(len(nest.extents)) if a in free or _can_privatize(nest, a))
    return max(filter(count_blocks, axes), key=count_blocks, default=None)


def _list_needs(members: Sequence[Any]) -> tuple[tuple[int, int, Dim], ...]:
    """For nests with the loop that is cut: the steps that a block should have, and must have, and
    the extent of that loop.
    """
    needs: dict[tuple[int, int, Dim], None] = {}
    for nest, axis in members:
        extent, grain = nest.extents[axis], _count_grain(nest, axis)
        if nest.reduced[axis]:
            needs[tuning.ROWS_PER_PARTIAL, tuning.ROWS_PER_PARTIAL // 4, extent] = None
        elif (axes := find_gemm(nest)) and axes.m == axis:
            needs[tuning.ROWS_PER_GEMM, tuning.ROWS_PER_GEMM // 4, extent] = None
        elif grain > 1:
            needs[grain, grain, extent] = None
    return tuple(needs)


def count_pieces(rows: Dim, members: Sequence[Any]) -> int:
    """The most blocks that these nests can share."""
    shares = (size_hint(extent) // least for _, least, extent in _list_needs(members))
    return min((size_hint(rows), *shares))


def choose_step(rows: Dim, members: Sequence[Any], cached_bytes: Dim, squeeze: bool) -> Dim:
    """The rows in one block, which should stay in the cache if all pass through `cached_bytes`.

    With `squeeze`, a heavy launch gives up some efficiency to have enough blocks.
    """
    total = sum(work(nest) for nest, _ in members)
    return defer(_step, rows, total, cached_bytes, _list_needs(members), squeeze)


def _step(
    rows: int, total: int, size: int, needs: Sequence[tuple[int, int, int]], squeeze: bool
) -> int:
    share = rows // tuning.BLOCKS
    is_large = 2 * total >= tuning.BLOCKS * tuning.BLOCK_WORK
    step = share if is_large else rows * tuning.BLOCK_WORK // total
    if size:
        step = min(step, rows * tuning.BLOCK_BYTES // (size + 1))
    step = max(step, 1, *(ceiling(wanted * rows, extent) for wanted, _, extent in needs))
    if squeeze and total >= tuning.HEAVY_WORK:
        step = max(min(step, share), 1, *(ceiling(least * rows, n) for _, least, n in needs))
    # Whole vectors, in case the rows are what a kernel runs its lanes along.
    grain = 64 if step > 128 else 16 if step > 16 else 1
    return min(step // grain * grain if step <= share else round_up(step, grain), rows)


def cut(nest: Nest, axis: int, step: Dim) -> Directive:
    return Directive(Opt.PRIVATIZE if nest.reduced[axis] else Opt.PARALLELIZE, axis, step)


def count_blocks(nest: Nest, schedule: Sequence[Directive]) -> Dim:
    return math.prod(count_along(nest, directive) for directive in schedule)


def count_along(nest: Nest, directive: Directive) -> Dim:
    if directive.axis is None:
        return directive.arg
    return defer(ceiling, nest.extents[directive.axis], directive.arg)


def choose_share(extent: int, pieces: int, grain: int = 1) -> int:
    """The longest step that gives so many pieces, or as many as steps of `grain` give."""
    return min(max(extent // pieces // grain, 1) * grain, extent)


def cut_further(nest: Nest, schedule: Schedule, axis: int, wanted: int, grain: int = 1) -> Schedule:
    """With one more loop cut, as far as it takes to have the `wanted` number of blocks."""
    pieces = defer(ceiling, wanted, count_blocks(nest, schedule))
    if len(schedule) == MAX_GRID_RANK or size_hint(count_blocks(nest, schedule)) >= wanted:
        return schedule
    step = defer(choose_share, nest.extents[axis], pieces, grain)
    return schedule if step == nest.extents[axis] else (*schedule, cut(nest, axis, step))


def choose_grid(nest: Nest, first: int | None, step: Dim | None) -> Schedule:
    """For a nest by itself. It may already have its `first` loop and that one's step."""
    if is_small(nest) or (first := _find_best_loop(nest) if first is None else first) is None:
        return ()
    if step is None:
        step = choose_step(nest.extents[first], [(nest, first)], 0, squeeze=False)
    schedule: Schedule = (cut(nest, first, step),)
    if size_hint(work(nest)) < tuning.BLOCKS * tuning.BLOCK_WORK:
        return schedule
    for axis in _list_further_loops(nest):
        has_partials = any(x.opt is Opt.PRIVATIZE for x in schedule)
        if axis != first and not (nest.reduced[axis] and has_partials):
            grain = tuning.SUM_CHUNK if nest.reduced[axis] else _count_grain(nest, axis)
            schedule = cut_further(nest, schedule, axis, tuning.BLOCKS, grain)
    return schedule


def choose_plain_grid(nest: Nest, machine: Machine) -> Schedule:
    """Where each point is sequential, lanes can only run along the loop that is cut. Blocks then
    get whole vectors if that leaves every thread some, which changes no bit.
    """
    schedule = choose_grid(nest, None, None)
    if not (isinstance(nest, OrderedNest) or nest.find(SCAN)) or not schedule:
        return schedule
    *others, (opt, axis, step) = schedule
    if axis != nest.independent_loops()[-1]:
        return schedule
    pieces = defer(ceiling, machine.threads, count_blocks(nest, others))
    step = defer(_fill_lanes, step, nest.extents[axis], machine.vector_bytes // 4, pieces)
    return *others, Directive(opt, axis, step)


def _fill_lanes(step: int, extent: int, lanes: int, pieces: int) -> int:
    return max(step, lanes) if extent >= lanes * pieces else step


def _list_further_loops(nest: Nest) -> Iterator[int]:
    """A sum costs partial results to cut, and a short loop can no longer be unrolled."""
    free = nest.independent_loops()
    yield from (axis for axis in free if size_hint(nest.extents[axis]) > tuning.SHORT)
    yield from (axis for axis in range(len(nest.extents)) if _can_privatize(nest, axis))
    yield from (axis for axis in free if size_hint(nest.extents[axis]) <= tuning.SHORT)


def list_rescaled(nest: Nest, schedule: Schedule) -> Iterator[Schedule]:
    """For the autotuner: smaller and larger blocks, and one."""
    yield ()
    for first in schedule[:1]:
        if first.axis is not None:
            for factor in (1, 2, 8, 16):
                step = defer(rescale, first.arg, factor, nest.extents[first.axis])
                yield first._replace(arg=step), *schedule[1:]


def rescale(step: int, quarters: int, extent: int) -> int:
    return min(max(step * quarters // 4, 1), extent)
