"""Scheduling plain loops: every legal order, vector loop and unrolling is costed."""

import math
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any

from pullback._ir.local_sizes import find_worst
from pullback._ir.loop_ops import ADDRESSED, CHECK, CONST, IF, LOAD, REDUCE, SCAN, STORE, Op
from pullback._ir.sizes import Shape, ceiling, size_hint
from pullback._loops import piecewise, tuning
from pullback._loops.cost import body_cost, schedule_cost
from pullback._loops.ir import Nest, OrderedNest
from pullback._loops.machine import Machine
from pullback._loops.schedule import Directive, LoopOrder, Opt, Schedule, apply, find_transposable
from pullback._support import memory
from pullback._support.cache import Cache
from pullback._support.dtypes import INEXACT, bool_, part_count, working_type

_chosen: Cache[Schedule] = Cache(1024)


def count_lanes(nest: Nest, machine: Machine) -> int:
    widths = [working_type(op.dtype).itemsize for op in nest.ops if op.dtype is not bool_]
    is_plain = all(set(x.strides[-1:]) <= {0, 1} and not x.scales for x in nest.accesses())
    is_bytes = max(widths, default=1) == 1 and is_plain and not any(nest.reduced[:-1])
    return machine.vector_bytes // (1 if is_bytes else max(4, min(widths, default=1)))


def find_vector_loops(nest: Nest, in_order: bool = False) -> list[int]:
    """The loops whose steps may run side by side. A sum that is `in_order` rules out its own."""
    if isinstance(nest, OrderedNest):
        return nest.independent_loops()
    varies, sequential = nest.varies_along(), in_order or nest.find(SCAN)
    scattered = {axis for op in nest.find(STORE) for arg in op.indices for axis in varies[arg]}
    stores = nest.accesses(STORE)
    return [
        axis
        for axis, reduced in enumerate(nest.reduced)
        if (
            not sequential
            if reduced
            else axis not in scattered and all(s.strides[axis] for s in stores)
        )
    ]


def _choose_unrolled(nest: Nest, among: list[int], vector: int) -> list[int]:
    """The last short loop. A matmul's body is small, and shares its loads along a second one."""
    if nest.find(SCAN) or isinstance(nest, OrderedNest):
        return []
    # Across lanes, each step has an accumulator of its own, and a small body needs many.
    is_dot = nest.reduced[vector] and len(nest.ops) <= 2 * tuning.SHORT and sum(nest.reduced) > 1
    short = [axis for axis in among if nest.extents[axis] <= tuning.SHORT * (1 + is_dot)]
    both = math.prod(nest.extents[axis] for axis in short[-2:]) <= tuning.SHORT
    return short[-2:] if nest.is_contraction and both else short[-1:]


def _is_piecewise(nest: Nest) -> bool:
    return bool(nest.find(IF)) or any(x.scales or x.predicated for x in nest.accesses())


def _list_orders(
    nest: Nest, fixed: Collection[int], machine: Machine, in_order: bool
) -> Iterator[Schedule]:
    """Each loop as the vector loop, plainly, partitioned and with transposed loads; and none."""
    axes, free = range(len(nest.extents)), find_vector_loops(nest, in_order)
    for vector in reversed(free):
        lanes = count_lanes(nest, machine)
        if vector in fixed:
            lanes = min(lanes, 1 << (nest.extents[vector] - 1).bit_length())
        short = [a for a in free if a != vector and a in fixed and not nest.reduced[a]]
        unrolled = _choose_unrolled(nest, short, vector)
        rest = [a for a in axes if a != vector and a not in unrolled]
        outer, inner = ([a for a in rest if nest.reduced[a] == kind] for kind in (False, True))
        middle = [*inner, vector] if nest.reduced[vector] else [vector, *inner]
        order = (*outer, *middle, *unrolled)
        rounds = tuple(Directive(Opt.UNROLL, axis, nest.extents[axis]) for axis in unrolled)
        plain = (
            Directive(Opt.REORDER, None, order),
            Directive(Opt.VECTORIZE, vector, lanes),
            *rounds,
        )
        variants: list[Schedule] = [plain]
        within = unrolled if nest.reduced[vector] else inner + unrolled
        # A single vector needs no partition, since its indices are computed only once.
        is_whole = vector in fixed and nest.extents[vector] <= lanes
        if _is_piecewise(nest) and not is_whole and piecewise.analyze(nest, vector, within)[0]:
            variants.insert(0, (*plain, Directive(Opt.PARTITION, vector)))
        yield from variants
        if nest.reduced[vector] or unrolled or lanes == 1:
            continue
        if isinstance(nest, OrderedNest):
            if find_transposable(nest, vector, None):
                yield *variants[0], Directive(Opt.TRANSPOSE)
            continue
        for tile in inner[-1:] or [a for a in outer if a in free]:
            if find_transposable(nest, vector, tile):
                last = Directive(Opt.REORDER, None, (*(a for a in order if a != tile), tile))
                yield last, *plain[1:], Directive(Opt.TRANSPOSE, tile)
    yield ()


def _add_accumulators(nest: Nest, schedule: Schedule, machine: Machine) -> Schedule:
    """Several hide the latency of each, but every copy has to be compiled."""
    loops = apply(nest, schedule)
    if (vector := loops.vector) is None or loops.tile is not None or loops.unrolled or nest.guard():
        return schedule
    across, extent = nest.reduced[vector], nest.extents[vector]
    inner, epilogue = (body_cost(nest, phase) for phase in nest.phases())
    cost = inner if across else inner + epilogue // 4
    cheap = cost <= 8 * part_count(nest.find(REDUCE)[0].dtype)
    needed = ceiling(extent, loops.lanes)
    spans = across and loops.inner and needed <= tuning.MAX_SPANNED and not loops.lane_steps
    if cheap and spans and machine.vector_bytes == 64:  # masks cost little at this width
        order = Directive(Opt.REORDER, None, (*loops.outer, vector, *loops.inner))
        return order, *schedule[1:], Directive(Opt.UNROLL, vector, needed)
    copies = 4 if cheap else 2 if cost <= 16 else 1
    wanted = copies > 1 and extent >= 4 * loops.lanes
    return (*schedule, Directive(Opt.UNROLL, vector, copies)) if wanted else schedule


def _split_long_sums(nest: Nest, schedule: Schedule, unbounded: bool) -> Schedule:
    loops, terms = apply(nest, schedule), nest.size // nest.parallel_size
    across = loops.vector is not None and nest.reduced[loops.vector]
    terms //= loops.lanes * loops.copies if across else 1
    sums = any(op.attr.function == "add" and op.dtype in INEXACT for op in nest.find(REDUCE))
    if not sums or not (unbounded or terms > 4 * tuning.SUM_CHUNK):
        return schedule
    innermost = loops.tile if loops.tile is not None else (None, *loops.inner)[-1]
    axis = loops.vector if across and not loops.spans else innermost
    return *schedule, Directive(Opt.SPLIT, axis, tuning.SUM_CHUNK)


def _write_out_terms(nest: Nest, loops: LoopOrder, fixed: Collection[int]) -> Schedule:
    """Of a short sum, as over a window. What its results share then moves out of their loops."""
    if loops.vector is None or nest.reduced[loops.vector] or loops.tile is not None or loops.chunk:
        return ()
    size = body_cost(nest, nest.phases()[0]) * loops.copies
    size *= math.prod(nest.extents[axis] for axis in (*loops.inner, *loops.unrolled))
    fits = size <= tuning.MAX_UNROLLED and {*loops.inner} <= {*fixed} and not nest.guard()
    return tuple(Directive(Opt.UNROLL, axis, nest.extents[axis]) for axis in loops.inner if fits)


def can_repeat_steps(nest: Nest, axis: int) -> bool:
    """Whether running some steps of a loop twice changes nothing."""
    is_plain = not (isinstance(nest, OrderedNest) or nest.reduced[axis] or nest.find(SCAN))
    return is_plain and not nest.reads & nest.writes


def _overlap_short_rows(nest: Nest, schedule: Schedule, machine: Machine) -> Schedule:
    """Below AVX-512, a masked vector costs several whole ones. A row's sums run side by side."""
    loops = apply(nest, schedule)
    if (axis := loops.vector) is None or not can_repeat_steps(nest, axis) or loops.transposed:
        return schedule
    needed = ceiling(nest.extents[axis], loops.lanes)
    if machine.vector_bytes == 64 or needed > tuning.SHORT_ROW:
        return schedule
    if needed > 1 and loops.inner and not loops.unrolled and body_cost(nest, nest.phases()[0]) <= 8:
        copies = ceiling(needed, ceiling(needed, 4))
        schedule = (*(x for x in schedule if x[:2] != (Opt.UNROLL, axis)),)
        schedule += (Directive(Opt.UNROLL, axis, copies),) * (not nest.guard())
    return *schedule, Directive(Opt.OVERLAP, axis)


def _with_lanes(schedule: Schedule, lanes: int) -> Schedule:
    return tuple(x._replace(arg=lanes) if x.opt is Opt.VECTORIZE else x for x in schedule)


def _count_overlapped(nest: Nest, loops: LoopOrder, machine: Machine) -> int:
    """How many vectors to work on side by side, where the body is a chain that waits on itself."""
    plain = not (loops.transposed or loops.unrolled or loops.breaks) and loops.copies == 1
    if loops.vector is None or not plain or machine.vector_bytes < 32:
        return 1
    cost, bound = body_cost(nest, nest.phases()[0]), tuning.LATENCY_BOUND
    if nest.extents[loops.vector] < 16 * loops.lanes or cost not in bound:
        return 1
    short = cost < 2 * bound.start
    return 4 if machine.vector_bytes == 32 and short and not any(nest.reduced) else 2


def _share_segments(nest: Nest, schedule: Schedule) -> Schedule:
    """Finding the breaks of a short row costs more than the row, so a tile of rows shares them."""
    loops = apply(nest, schedule)
    if not loops.breaks or not loops.outer or any(nest.reduced) or isinstance(nest, OrderedNest):
        return schedule
    *outer, rows = loops.outer
    order = Directive(Opt.REORDER, None, (*outer, loops.vector, rows, *loops.unrolled))
    swapped = (order, *schedule[1:])
    fits = nest.extents[rows] * nest.extents[loops.vector or 0] <= tuning.STRIP_TILE
    return swapped if fits and apply(nest, swapped).breaks == loops.breaks else schedule


def _prefetch_squares(nest: Nest, loops: LoopOrder) -> Schedule:
    """The hardware foresees neither side of a transposition, since both jump about."""
    if loops.tile is None or loops.vector is None or any(nest.reduced):
        return ()
    size = nest.ops[loops.transposed[0]].dtype.itemsize * loops.lanes * nest.extents[loops.tile]
    for axis in (loops.vector, *reversed(loops.outer)):
        if size in tuning.LEAD_BYTES:
            return (Directive(Opt.PREFETCH, axis),)
        size *= ceiling(nest.extents[axis], loops.lanes if axis == loops.vector else 1)
    return ()


def _essence(op: Op, written: Collection[Any]) -> Any:
    """What a choice may depend on, so that the layers of a network share theirs."""
    if op.opcode not in ADDRESSED:
        return None if op.opcode in (CONST, CHECK) else op.attr
    buffer = op.attr.buffer and op.attr.buffer.home
    kind = op.opcode is LOAD and (bool(buffer.tabulates), buffer in written)
    return op.attr.strides, op.attr.scales, op.attr.predicated, kind


class LoopScheduler:
    """For a block with these `extents`. The kernel may rely on those of the `fixed` loops."""

    def __init__(
        self,
        nest: Nest,
        extents: Shape,
        fixed: Collection[int],
        machine: Machine,
        cuts: Collection[int],
        in_order: bool,
    ) -> None:
        self.fixed, self.machine, self.in_order = tuple(fixed), machine, in_order
        self.unbounded = any(
            type(find_worst(n)) is not int for n in compress(extents, nest.reduced)
        )
        self.unbounded |= any(nest.reduced[a] for a in cuts)  # the same code, once that size varies
        self.is_large = size_hint(nest.parallel_size) >= memory.UNCACHED
        self.is_long = isinstance(nest, OrderedNest) or size_hint(nest.size) >= memory.UNCACHED
        self.is_heavy = size_hint(nest.size) >= tuning.SERIAL_WORK
        self.nest = nest.with_hints(extents)

    def _rank(self) -> list[Schedule]:
        orders = _list_orders(self.nest, self.fixed, self.machine, self.in_order)
        return sorted(
            orders, key=lambda x: schedule_cost(self.nest, apply(self.nest, x), self.fixed)
        )

    def _finish(self, schedule: Schedule, accumulators: bool = True) -> Schedule:
        if not self.nest.find(REDUCE) or self.in_order:
            return schedule
        if accumulators:
            schedule = _add_accumulators(self.nest, schedule, self.machine)
        return _split_long_sums(self.nest, schedule, self.unbounded)

    def choose(self) -> Schedule:
        nest, written = self.nest, self.nest.writes
        if isinstance(nest, OrderedNest):
            schedule = self._rank()[0]
        else:
            ops = tuple([(*op[:3], _essence(op, written)) for op in nest.ops])
            options = self.fixed, self.machine, self.unbounded, self.in_order, tuning.SUM_CHUNK
            if (found := _chosen.get(key := (nest.extents, nest.reduced, ops, options))) is None:
                found = _chosen.put(key, self._finish(self._rank()[0]))
            schedule = found
        if self.is_heavy:
            schedule = _overlap_short_rows(nest, schedule, self.machine)
            schedule += _write_out_terms(nest, apply(nest, schedule), self.fixed)
        if not self.is_long:  # strips would keep a long nest from streaming
            return _share_segments(nest, schedule)
        loops = apply(nest, schedule)
        schedule = _with_lanes(schedule, loops.lanes * _count_overlapped(nest, loops, self.machine))
        if loops.breaks or (loops.transposed and isinstance(nest, OrderedNest)):
            return *schedule, Directive(Opt.PREFETCH, loops.vector)
        return schedule + (_prefetch_squares(nest, loops) if self.is_large else ())

    def list_alternatives(self) -> Iterator[Schedule]:
        """The best few orders, and the best with other widths and other numbers of copies."""
        best, *others = self._rank()[:3]
        yield from map(self._finish, (best, *others))
        loops = apply(self.nest, best)
        if loops.vector is None or loops.transposed:
            return
        for lanes in (loops.lanes // 2, loops.lanes * 2):
            yield self._finish(_with_lanes(best, max(lanes, 1)))
        if not loops.unrolled and not self.nest.guard() and not isinstance(self.nest, OrderedNest):
            for copies in (1, 2, 4):
                yield self._finish((*best, Directive(Opt.UNROLL, loops.vector, copies)), False)
