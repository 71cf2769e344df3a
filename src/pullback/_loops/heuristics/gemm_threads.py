"""Sharing a GEMM among threads.

Only a cut of the depth changes a bit of the result, so only that ignores the number of threads.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from pullback._ir.sizes import Dim, Shape, ceiling, defer, round_up, size_hint
from pullback._loops import tuning
from pullback._loops.cost import gemm_block_cost
from pullback._loops.heuristics.contraction import Axes, find_gemm
from pullback._loops.heuristics.gemm import (
    PAIR_STEP,
    Tiling,
    choose_blocking,
    choose_tiling,
    is_serial,
)
from pullback._loops.heuristics.threads import count_blocks, cut
from pullback._loops.ir import Nest
from pullback._loops.machine import Machine
from pullback._loops.schedule import MAX_GRID_RANK, Schedule


def cuts_depth(nest: Nest) -> bool:
    """A small result of long sums is best shared out along those (split-K)."""
    if (axes := find_gemm(nest)) is None or is_serial(nest):
        return False
    k, results = size_hint(nest.extents[axes.k]), size_hint(nest.parallel_size)
    return k >= 16 * math.isqrt(results) + 128 and results <= tuning.BLOCKS**2


def _choose_depth(k: int, step: int) -> Dim:
    share = k // tuning.BLOCKS // step * step
    return max(share, round_up(min(ceiling(k, 4), tuning.SUM_CHUNK), step))


def choose_grid(nest: Nest, machine: Machine) -> Schedule:
    axes, schedule, whole = find_gemm(nest), Schedule(), list(nest.extents)
    assert axes
    if cuts_depth(nest):
        step = PAIR_STEP if choose_tiling(nest, axes, nest.extents, machine).dots else 16
        whole[axes.k] = defer(_choose_depth, nest.extents[axes.k], step)
        schedule = (cut(nest, axes.k, whole[axes.k]),)
    threads = ceiling(machine.threads, size_hint(count_blocks(nest, schedule)))
    if threads == 1 or is_serial(nest):
        return schedule
    tiling = choose_tiling(nest, axes, tuple(whole), machine)
    widest = choose_blocking(nest, axes, tuple(whole), tiling, machine).columns
    # One loop has enough for a few threads, and is quicker to choose.
    others, rank = [a for a in range(len(whole)) if a != axes.k], MAX_GRID_RANK - len(schedule)
    sets = list(itertools.combinations(others, 1 if threads < 4 else min(rank, len(others))))
    is_heavy = size_hint(nest.size) >= tuning.HEAVY_WORK
    rest = axes, tiling, threads, is_heavy
    loops, steps = find_best_cuts(tuple(map(size_hint, whole)), sets, size_hint(widest), *rest)
    if any(type(whole[axis]) is not int for axis in loops):  # else the tile can fit the step
        best = defer(
            operator.getitem, defer(find_best_cuts, tuple(whole), (loops,), widest, *rest), 1
        )
        steps = tuple(defer(operator.getitem, best, at) for at in range(len(loops)))
    return *schedule, *(cut(nest, *pair) for pair in zip(loops, steps, strict=True))


def _list_factors(count: int, rank: int) -> Iterator[tuple[int, ...]]:
    """Ways to have at least `count` blocks from so many loops."""
    if rank == 1:
        yield (count,)
        return
    for power in range((count - 1).bit_length() + 1):
        for rest in _list_factors(ceiling(count, 1 << power), rank - 1):
            yield 1 << power, *rest


def _list_cuts(
    whole: Shape, loops: Sequence[int], units: dict[int, int], threads: int
) -> Iterator[tuple[int, ...]]:
    for rounds in (1, 2, 3, 4, 6, 8, 12, 16) if len(loops) == 1 else (1, 2, 4):
        for counts in _list_factors(threads * rounds, len(loops)):
            shares = (ceiling(whole[axis], n) for axis, n in zip(loops, counts, strict=True))
            pairs = zip(loops, shares, strict=True)
            yield tuple(min(round_up(n, units.get(axis, 1)), whole[axis]) for axis, n in pairs)


def find_best_cuts(
    whole: Shape,
    sets: Sequence[tuple[int, ...]],
    widest: int,
    axes: Axes,
    tiling: Tiling,
    threads: int,
    is_heavy: bool,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The loops to cut, which are one of `sets`, and their steps."""

    def time(steps: dict[int, int]) -> float:
        extents = [steps.get(axis, extent) for axis, extent in enumerate(whole)]
        m, n = round_up(extents[axes.m], tiling.rows), round_up(extents[axes.n], tiling.columns)
        repeats = math.prod(e for a, e in enumerate(extents) if a not in (axes.m, axes.n))
        reads = 6 if tiling.gathers else 3 if tiling.transposed else 1
        return gemm_block_cost(repeats, m, n, tiling.packs, reads * ceiling(n, widest))

    def finish(candidate: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[bool, float]:
        """The last thread's time. Small blocks also let one thread make up for a slow one."""
        (axis, *others), steps = candidate[0], dict(zip(*candidate, strict=True))
        copies = math.prod(ceiling(whole[other], steps[other]) for other in others)
        blocks, rest = divmod(whole[axis], steps[axis])
        (rounds, spare), each = divmod(blocks * copies, threads), time(steps)
        last = max(each * (spare > 0), time(steps | {axis: rest}) * (rest > 0))
        idles = is_heavy and (blocks + (rest > 0)) * copies < threads
        return idles, (rounds + 0.1) * each + last

    grains = [{axes.m: tiling.rows, axes.n: tiling.columns}]
    grains += [{axes.m: 4, axes.n: tiling.columns // tiling.vectors}] * (
        threads >= 4 and not tiling.dots
    )
    cuts = {(x, y) for x in sets for units in grains for y in _list_cuts(whole, x, units, threads)}
    return min(sorted(cuts), key=finish)
