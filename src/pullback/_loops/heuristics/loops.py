"""Choosing how a nest's loops are ordered, unrolled and vectorised, by what each way costs."""

import math
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any, NamedTuple

from pullback._codegen.spec import SHORT_STRIDE, Argument
from pullback._ir.sizes import Shape, ceiling, size_hint
from pullback._loops.ir import ADDRESSED, Access, Nest, Op
from pullback._loops.machine import Target
from pullback._loops.rules import SHORT
from pullback._support.cache import Cache
from pullback._support.dtypes import INEXACT, KIND, bool_, part_count, working_type
from pullback._support.memory import UNCACHED

LONG_SUM = 1024  # terms for one accumulator; more are added up in chunks, so as not to drift
MAX_SPANNED = 6  # vectors; a loop over so few costs more than its steps do
CHAIN = range(20, 64)  # the costs of such bodies; two of a dearer one overflow the registers
RARITY = 16  # guarded loops are costed as if they ran once in so many times
SHORT_CHAIN = 40  # four of a cheaper one gain more than they lose by that
LEAD_BYTES = range(4 << 10, 256 << 10)  # how far ahead to fetch: in time, and still in the cache


class Stream(NamedTuple):
    """Memory that is prefetched from `start` on, one element for each that the nest visits."""

    start: Argument
    itemsize: int
    near: bool  # whether it is soon needed, and so goes to the first cache
    written: bool


class Loops(NamedTuple):
    """From the outside in: `outer`, `vector` if it is parallel, `inner`, `vector` if it is
    reduced, `tile`, and then the body once for each step of the `unrolled` loops.
    """

    outer: tuple[int, ...]
    inner: tuple[int, ...]  # the reduced loops
    vector: int | None
    lanes: int
    copies: int  # of the body, along `vector`
    unrolled: tuple[int, ...]
    tile: int | None  # the loop along which the `turned` loads are contiguous
    turned: tuple[int, ...]  # they load squares, and transpose those
    chunked: bool
    streams: tuple[Stream, ...] = ()
    ahead: int | None = None  # the loop whose next step the squares and the stores prefetch
    spans: bool = False  # whether a reduced `vector` is outside `inner`, with every copy masked


_chosen: Cache[Loops] = Cache(1024)


def _lanes(nest: Nest, target: Target) -> int:
    widths = [working_type(op.dtype).itemsize for op in nest.ops if op.dtype is not bool_]
    return target.vector_bytes // max(4, min(widths, default=1))


def _vector_axes(nest: Nest) -> list[int]:
    """The loops whose steps may run side by side."""
    if nest.of_kind("sort"):
        return []
    varies, sequential = nest.varies_along(), nest.of_kind("running")
    scattered = {
        axis for op in nest.of_kind("store") for arg in op.args[:-1] for axis in varies[arg]
    }
    stores = nest.accesses("store")
    return [
        axis
        for axis, reduced in enumerate(nest.reduced)
        if (
            not sequential
            if reduced
            else axis not in scattered and all(s.strides[axis] for s in stores)
        )
    ]


def _turned(nest: Nest, vector: int, tile: int) -> tuple[int, ...]:
    def outside(table: Access | None) -> bool:
        return table is not None and not table.strides[vector] and not table.strides[tile]

    return tuple(
        at
        for at, op in enumerate(nest.ops)
        if op.kind == "load" and KIND[op.dtype] in "iuf" and op.dtype.itemsize >= 4
        if op.detail.strides[tile] == 1 and abs(op.detail.strides[vector]) > SHORT_STRIDE
        if all(outside(nest.table(arg)) for arg in op.args)
    )


def _unrolled(nest: Nest, among: list[int]) -> tuple[int, ...]:
    """The last short loop. A product's body is small, and shares its loads along a second one."""
    short = [axis for axis in among if nest.extents[axis] <= SHORT and not nest.of_kind("running")]
    both = nest.contracts and math.prod(nest.extents[axis] for axis in short[-2:]) <= SHORT
    return tuple(short[-2:] if both else short[-1:])


def _candidates(nest: Nest, fixed: Collection[int], target: Target) -> Iterator[Loops]:
    axes, free = range(len(nest.extents)), _vector_axes(nest)
    for vector in (*reversed(free), None):
        lanes = 1 if vector is None else _lanes(nest, target)
        if vector is not None and vector in fixed:
            lanes = min(lanes, 1 << (nest.extents[vector] - 1).bit_length())
        short = [a for a in free if a != vector and a in fixed and not nest.reduced[a]]
        unrolled = _unrolled(nest, short) if vector is not None else ()
        rest = [a for a in axes if a != vector and a not in unrolled]
        outer, inner = (
            tuple(a for a in rest if nest.reduced[a] == reduced) for reduced in (False, True)
        )
        plain = Loops(outer, inner, vector, lanes, 1, unrolled, None, (), False)
        yield plain
        if vector is None or nest.reduced[vector] or unrolled:
            continue
        for tile in inner[-1:] or [a for a in outer if a in free]:
            if turned := _turned(nest, vector, tile):
                yield plain._replace(
                    outer=tuple(a for a in outer if a != tile),
                    inner=inner[:-1],
                    tile=tile,
                    turned=turned,
                )


def _memory_cost(op: Op, loops: Loops, gathered: bool) -> float:
    steps = 0 if loops.vector is None else abs(op.detail.strides[loops.vector])
    if gathered or steps > SHORT_STRIDE:
        return loops.lanes * (1.5 if op.kind == "load" else 3) * part_count(op.dtype)
    return max(1, 2 * steps * part_count(op.dtype) - 1) * (1 if op.kind == "load" else 1.5)


def _cost(nest: Nest, loops: Loops) -> float:
    """Instructions in all, given that what does not change in a loop moves out of it."""
    vector, across = loops.vector, loops.vector is not None and nest.reduced[loops.vector]
    middle = (*loops.inner, vector) if across else (vector, *loops.inner)
    order = [axis for axis in (*loops.outer, *middle, loops.tile) if axis is not None]
    trips = [-(-nest.extents[a] // loops.lanes) if a == vector else nest.extents[a] for a in order]
    if nest.guard():
        pairs = zip(order, trips, strict=True)
        trips = [-(-n // RARITY) if nest.reduced[axis] else n for axis, n in pairs]
    varies = nest.varies_along()

    def times(axes: Collection[int]) -> int:
        depth = max((at + 1 for at, axis in enumerate(order) if axis in axes), default=0)
        return math.prod(trips[:depth]) * math.prod(
            nest.extents[a] for a in loops.unrolled if a in axes
        )

    total: float = math.prod(trips) + 4 * math.prod(trips[:-1])  # loops cost something too
    for at, op in enumerate(nest.ops):
        if at in loops.turned:
            total += (
                times(varies[at])
                * (4 + math.log2(loops.lanes))
                * max(1, loops.lanes / nest.extents[order[-1]])
            )
        elif op.kind in ("load", "store"):
            gathered = any(vector in varies[arg] for arg in op.args[: len(op.detail.scales)])
            total += times(varies[at]) * _memory_cost(op, loops, gathered)
        elif op.kind == "reduce":
            total += times(range(len(nest.extents))) + times(varies[at]) * across * 3 * math.log2(
                loops.lanes
            )
        else:
            total += times(varies[at]) * nest.cost([at])
    return total


def choose_loops(
    nest: Nest, extents: Shape, fixed: Collection[int], target: Target, cut: int | None
) -> Loops:
    """For a block with these extents. The kernel may rely on those of the `fixed` loops."""
    unbounded = any(type(n) is not int for n in compress(extents, nest.reduced))
    unbounded |= cut is not None and nest.reduced[cut]  # the same code, once that size varies
    large = size_hint(nest.parallel_size) >= UNCACHED
    long = size_hint(nest.size) >= UNCACHED
    nest = nest.size_hint(extents)
    ops = tuple([(*op[:3], _essence(op)) for op in nest.ops])
    key = nest.extents, nest.reduced, ops, tuple(fixed), target, unbounded
    loops = _chosen.get(key) or _chosen.put(key, _best(nest, fixed, target, unbounded))
    if long:
        loops = loops._replace(lanes=_overlapped(nest, loops, target) * loops.lanes)
    return loops._replace(ahead=_ahead(nest, loops)) if large else loops


def _essence(op: Op) -> Any:
    """What a choice may depend on, so that the layers of a network share theirs."""
    if op.kind in ADDRESSED:
        access = op.detail
        return access.strides, len(access.scales), bool(access.buffer and access.buffer.tabulates)
    return None if op.kind in ("constant", "check") else op.detail


def _overlapped(nest: Nest, loops: Loops, target: Target) -> int:
    """How many vectors to work on side by side, where the body is a chain that waits on itself."""
    plain = loops.tile is None and not loops.unrolled and loops.copies == 1
    if loops.vector is None or not plain or target.vector_bytes < 32:
        return 1
    cost = nest.cost(nest.phases()[0])
    if nest.extents[loops.vector] < 16 * loops.lanes or cost not in CHAIN:
        return 1
    return 4 if target.vector_bytes == 32 and cost < SHORT_CHAIN and not any(nest.reduced) else 2


def _ahead(nest: Nest, loops: Loops) -> int | None:
    """The processor foresees neither side of a transposition, since both jump about."""
    if loops.tile is None or loops.vector is None or any(nest.reduced):
        return None
    size = nest.ops[loops.turned[0]].dtype.itemsize * loops.lanes * nest.extents[loops.tile]
    for axis in (loops.vector, *reversed(loops.outer)):
        if size in LEAD_BYTES:
            return axis
        size *= -(-nest.extents[axis] // (loops.lanes if axis == loops.vector else 1))
    return None


def _best(nest: Nest, fixed: Collection[int], target: Target, unbounded: bool) -> Loops:
    loops = min(_candidates(nest, fixed, target), key=lambda candidate: _cost(nest, candidate))
    reductions = nest.of_kind("reduce")
    if not reductions:
        return loops
    terms = nest.size // nest.parallel_size
    if loops.tile is None and not loops.unrolled and not nest.guard():
        loops = _with_copies(nest, loops, target)
    if loops.vector is not None and nest.reduced[loops.vector]:
        terms //= loops.lanes * loops.copies
    sums = any(op.detail in ("add", "dot") and op.dtype in INEXACT for op in reductions)
    return loops._replace(chunked=sums and (unbounded or terms > LONG_SUM))


def _with_copies(nest: Nest, loops: Loops, target: Target) -> Loops:
    """Several accumulators hide the latency of each, but every copy has to be compiled."""
    if loops.vector is None:
        return loops
    across, extent = nest.reduced[loops.vector], nest.extents[loops.vector]
    inner, epilogue = map(nest.cost, nest.phases())
    cost = inner if across else inner + epilogue // 4
    cheap = cost <= 8 * part_count(nest.of_kind("reduce")[0].dtype)
    needed = ceiling(extent, loops.lanes)
    if cheap and across and loops.inner and needed <= MAX_SPANNED and target.vector_bytes == 64:
        return loops._replace(copies=needed, spans=True)  # masks cost little at this width
    copies = 4 if cheap else 2 if cost <= 16 else 1
    return loops._replace(copies=copies if extent >= 4 * loops.lanes else 1)
