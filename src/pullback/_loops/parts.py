"""A launch: nests with their schedules, which run on each block of a grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback._ir.loop_ops import EXTERN
from pullback._ir.sizes import Dim, Shape
from pullback._loops.cost import work
from pullback._loops.heuristics import threads
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._loops.schedule import GRID, Schedule, find_microkernel


class Part(NamedTuple):
    """A nest as a launch runs it."""

    nest: Nest
    schedule: Schedule
    fixed: tuple[int, ...] = ()  # the loops whose extents are compiled in
    partials: frozenset[Buffer] = frozenset()  # these hold results for each privatised block

    @property
    def grid(self) -> Schedule:
        return tuple(x for x in self.schedule if x.opt in GRID)

    def buffers(self) -> list[Buffer]:
        memory = getattr(find_microkernel(self.schedule), "memory", None)
        return [*self.nest.buffers(), *filter(None, [memory])]


class Launch(Stage):
    """Runs its parts on each block of a grid, which has `counts` blocks along each side."""

    memory: Buffer | None = None  # its own, which all its blocks share

    def __init__(self, site: int, parts: Sequence[Part], counts: Shape | None = None) -> None:
        self.site, self.parts = site, parts
        own = (threads.count_along(part.nest, x) for part in parts[:1] for x in part.grid)
        self.counts = tuple(own) if counts is None else counts
        self.reads = set[Buffer]().union(*(part.nest.reads for part in parts))
        self.writes = set[Buffer]().union(*(part.nest.writes for part in parts))
        self.needs = {name: x for part in parts for name, x in part.nest.needs.items()}
        self.private: dict[Buffer, Dim] = {}  # each thread has its own, of these bytes
        self.wanted: Dim = 1  # 0 at the sizes where another launch does its work

    @property
    def blocks(self) -> Dim:
        return math.prod(self.counts)

    @property
    def is_extern(self) -> bool:
        return any(part.nest.find(EXTERN) for part in self.parts[:1])

    @property
    def may_fail(self) -> bool:
        return any(part.nest.may_fail for part in self.parts)

    def work(self) -> Dim:
        return sum(work(part.nest) for part in self.parts)

    def buffers(self) -> list[Buffer]:
        used = (buffer for part in self.parts for buffer in part.buffers())
        return [*dict.fromkeys(used), *filter(None, [self.memory])]
