"""Schedules as data: a list of directives that say how a nest's loops run.

The heuristics write such lists, the autotuner picks among others, and code generation follows
whichever it is given. A schedule never changes what a nest computes, but for the order of a sum.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple, TypeAlias

from pullback._ir.loop_ops import LOAD, LOOP, STORE, Op
from pullback._ir.sizes import size_hint
from pullback._loops import piecewise, tuning
from pullback._loops.ir import Buffer, Nest, OrderedNest
from pullback._support.dtypes import KIND


class Opt(StrEnum):
    """Each with the meaning of its `arg`."""

    # Between threads. Several of these make a grid of blocks.
    PARALLELIZE = auto()  # the steps of the loop in one block
    PRIVATIZE = auto()  # the same for a reduced loop: each block has a partial result
    SHARD = auto()  # the number of blocks among which a microkernel divides its output
    COMPUTE_AT = auto()  # the buffers that only ever hold one block
    # Within a block.
    REORDER = auto()  # the loops, from the outermost
    VECTORIZE = auto()  # the SIMD lanes
    UNROLL = auto()  # the copies of the body
    SPLIT = auto()  # the steps of a sum that are added up by themselves
    OVERLAP = auto()  # none: the last vector moves back, or spills into the next row, unmasked
    PARTITION = auto()  # none: the loop is cut at the breaks of its indices and predicates
    TRANSPOSE = auto()  # none: what is contiguous along this loop goes through transposed squares
    PREFETCH = auto()  # none, for the next step of the loop; with no loop, a `Streaming`
    MICROKERNEL = auto()  # the parameters of one that takes over all the loops of the block


class Directive(NamedTuple):
    opt: Opt
    axis: int | None = None
    arg: Any = None


class Streaming(NamedTuple):
    """Buffers that the blocks go through one after another, and so can be prefetched."""

    buffers: tuple[Buffer, ...]
    near: bool  # whether a little ahead, or else a whole block
    written: tuple[Buffer, ...]


Schedule: TypeAlias = tuple[Directive, ...]
GRID = Opt.PARALLELIZE, Opt.PRIVATIZE, Opt.SHARD
MAX_GRID_RANK = 3  # the VM has so many block coordinates


def find_microkernel(schedule: Schedule) -> Any:
    return next((x.arg for x in schedule if x.opt is Opt.MICROKERNEL), None)


class Choices:
    """Where the heuristics have a choice, the autotuner can see the candidates and pick another.

    A site is the number of a group of launches, and of a decision within it. `picks` has, for some
    sites, the number of a candidate.
    """

    def __init__(self, picks: Mapping[tuple[int, int], int] | None = None) -> None:
        self.picks, self.offers = picks, dict[tuple[int, int], list[Any]]()

    def choose(
        self, site: tuple[int, int], default: Any, others: Callable[[], Iterable[Any]]
    ) -> Any:
        if self.picks is None:
            return default
        offers = self.offers[site] = [x for x in dict.fromkeys(others()) if x != default]
        return (
            offers[pick] if (pick := self.picks.get(site, len(offers))) < len(offers) else default
        )


class LoopOrder(NamedTuple):
    """A schedule of plain loops, as their code needs it.

    From the outside in: `outer`, `vector` if it is parallel, `rows`, `inner`, `vector` if it is
    reduced, `tile`, and then the body once for each step of the `unrolled` loops.
    """

    outer: tuple[int, ...]
    rows: tuple[int, ...]  # the parallel loops inside `vector`
    inner: tuple[int, ...]  # the reduced loops
    vector: int | None
    lanes: int
    copies: int  # of the body, along `vector`
    unrolled: tuple[int, ...]
    written_out: tuple[int, ...]  # the `inner` loops that are unrolled
    tile: int | None  # the loop along which the `transposed` accesses are contiguous
    transposed: tuple[int, ...]
    chunk: int  # the steps of a sum that are added up by themselves, or 0
    ahead: int | None  # the loop whose next step the squares and the stores prefetch
    spans: bool  # whether a reduced `vector` is outside `inner`, with every copy masked
    overlaps: bool  # whether the last vector may repeat steps of the one before
    breaks: tuple[int, ...]  # the ops at whose breaks `vector` is partitioned
    lane_steps: tuple[tuple[int, int], ...]  # of the ops that are affine between those

    @property
    def steps(self) -> dict[int, int]:
        return dict(self.lane_steps)


def find_transposable(nest: Nest, vector: int, tile: int | None) -> tuple[int, ...]:
    """The accesses that are far apart along `vector`, and contiguous along the loop `tile`.

    In an ordered nest, that loop is the sequential one around each access.
    """

    def is_contiguous(at: int, op: Op) -> bool:
        if isinstance(nest, OrderedNest):
            return _follows_its_loop(nest, at, vector)
        tables = list(map(nest.table, op.args))
        outside = all(x and not x.strides[vector] and not x.strides[tile or 0] for x in tables)
        return op.opcode is LOAD and op.attr.strides[tile] == 1 and outside

    return tuple(
        at
        for at, op in enumerate(nest.ops)
        if op.opcode in (LOAD, STORE) and KIND[op.dtype] in "iuf" and op.dtype.itemsize >= 4
        if abs(size_hint(op.attr.strides[vector])) > tuning.SHORT and is_contiguous(at, op)
    )


def _follows_its_loop(nest: OrderedNest, at: int, vector: int) -> bool:
    """Whether all lanes make an access at every step of a loop, and no other touches its buffer
    in a way that could tell when.
    """
    op, heads, varies = nest.ops[at], nest.regions()[at], nest.varies_along()
    if (
        not heads
        or nest.ops[heads[-1]].opcode is not LOOP
        or any(vector in varies[x] for x in heads)
    ):
        return False
    scales = dict(zip(op.indices, op.attr.scales, strict=True))
    if scales.pop(heads[-1], 0) != 1 or any(x > heads[-1] or vector in varies[x] for x in scales):
        return False
    home = op.attr.buffer.home
    return home not in nest.writes or sum(x.buffer.home is home for x in nest.accesses()) == 1


def apply(nest: Nest, schedule: Schedule) -> LoopOrder:
    """Follow the directives for the loops within a block."""
    last = {x.opt: x for x in schedule}
    order = last[Opt.REORDER].arg if Opt.REORDER in last else range(len(nest.extents))
    _, vector, lanes = last.get(Opt.VECTORIZE, (None, None, 1))
    factors = {x.axis: x.arg for x in schedule if x.opt is Opt.UNROLL}
    copies = factors.pop(vector, 1)
    unrolled, terms = (
        tuple(a for a in order if a in factors and nest.reduced[a] == kind)
        for kind in (False, True)
    )
    tile = last[Opt.TRANSPOSE].axis if Opt.TRANSPOSE in last else None
    plain = [axis for axis in order if axis not in (vector, tile, *unrolled)]
    outer, inner = (tuple(a for a in plain if nest.reduced[a] == kind) for kind in (False, True))
    across = vector is not None and nest.reduced[vector]
    inside = () if across or vector is None else order[order.index(vector) :]
    outer, rows = (tuple(a for a in outer if (a in inside) == kind) for kind in (False, True))
    steps: dict[int, int] = {}
    breaks: list[int] = []
    if Opt.PARTITION in last and vector is not None:
        steps, breaks = piecewise.analyze(nest, vector, (*rows, *inner * (not across), *unrolled))
    transposes = Opt.TRANSPOSE in last and vector is not None
    return LoopOrder(
        outer,
        rows,
        inner,
        vector,
        lanes,
        copies,
        unrolled,
        terms,
        tile,
        find_transposable(nest, vector or 0, tile) if transposes else (),
        chunk=last[Opt.SPLIT].arg if Opt.SPLIT in last else 0,
        ahead=next(
            (x.axis for x in schedule if x.opt is Opt.PREFETCH and x.axis is not None), None
        ),
        spans=across and bool(inner) and order.index(vector or 0) < order.index(inner[-1]),
        overlaps=Opt.OVERLAP in last,
        breaks=tuple(breaks),
        lane_steps=tuple(steps.items()),
    )
