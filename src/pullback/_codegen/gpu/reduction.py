"""Workgroup reductions and scans: a team of threads serves each result, and shares its terms.

Neighbouring threads read neighbouring elements: the members of a team where those lie along the
reduced loops, and otherwise the teams. Without reductions, a team is one thread.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pullback._codegen.body import Accumulator, Point
from pullback._codegen.gpu.dispatch import Cells, Grid
from pullback._codegen.language import Value, lesser, select
from pullback._codegen.numbers import Number, each_part
from pullback._codegen.spec import Argument
from pullback._codegen.workgroups import THREADS
from pullback._ir.loop_ops import LOAD, REDUCE, SCAN, Opcode
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.ir import Nest


class Cooperation(NamedTuple):
    size: int
    adjacent: bool  # whether its members are neighbours
    share: Argument | None = None  # the reduced steps for each step of the first loop, if it is cut


def choose_cooperation(nest: Nest) -> Cooperation:
    results = size_hint(nest.parallel_size)
    terms = size_hint(nest.size) // results if any(nest.reduced) else 1
    if terms < 32:
        return Cooperation(1, True)
    last = max(axis for axis, reduced in enumerate(nest.reduced) if reduced)
    strides = [abs(size_hint(access.strides[last])) for access in nest.accesses(LOAD)]
    if (
        results < 32
        or all(stride <= 1 for stride in strides)
        or (last == len(nest.extents) - 1 and 1 in strides)
    ):
        return Cooperation(THREADS if terms >= 1024 else 32, True)
    return Cooperation(1 if results >= tuning.GPU_THREADS and terms <= 1024 else 8, False)


class _Cooperative(Grid):
    def assemble(self) -> Point:
        """Past the last result, a team repeats that one's place, and is not `active`."""
        self.plan: Cooperation = self.spec.schedule
        size, teams = self.plan.size, THREADS // self.plan.size
        if self.plan.adjacent:
            team, self.member = self.divide(self.thread, size)
        else:
            self.member, team = self.divide(self.thread, teams)
        self.member = self.member if size > 1 else self.kernel.index(0)
        self.apart = 1 if self.plan.adjacent else teams
        number, count = self.group * teams + team, self.steps(self.parallel)
        self.active = number < count
        return self.unflatten(lesser(number, count - 1), self.parallel)

    def span(self, point: Point) -> tuple[Value, Value]:
        """The reduced steps that this team takes."""
        if not self.plan.share:
            return self.kernel.index(0), self.steps(self.reduced)
        first = point.counters[0] * (share := self.integer(self.plan.share))
        return first, lesser(first + share, self.steps(self.reduced))

    def totals(self, opcode: Opcode) -> dict[int, Accumulator]:
        ops = enumerate(self.ops)
        return {at: Accumulator(self.kernel, op, 1) for at, op in ops if op.opcode is opcode}


class WorkgroupReduction(_Cooperative):
    def write(self) -> None:
        point, totals = self.assemble(), self.totals(REDUCE)
        for here in self._points(point):
            values = self.run(self.spec.phases[0], here)
            for at, total in totals.items():
                total.take([values[arg] for arg in self.ops[at].args])
        given = (
            self._pool(totals) if self.plan.size > 1 else {at: x.get() for at, x in totals.items()}
        )
        if self.spec.phases[1]:
            with self.kernel.when(self.active & self.member.eq(0)):
                self.run(self.spec.phases[1], point, given)

    def _points(self, point: Point) -> Iterator[Point]:
        first, last = self.span(point)
        with self.kernel.when(self.active), self.when_needed([point]):
            for step in self.kernel.loop(first + self.member, last, self.plan.size):
                yield self.unflatten(step, self.reduced, point)

    def _pool(self, totals: dict[int, Accumulator]) -> dict[int, Number]:
        """The first member's results are those of the whole team. One array serves each type."""
        arrays = {x.dtype: None for x in totals.values()}
        cells, pooled = {dtype: Cells(self.kernel, THREADS, dtype) for dtype in arrays}, {}
        for at, total in totals.items():
            own = cells[total.dtype]
            own[self.thread] = total.get()
            for power in reversed(range(self.plan.size.bit_length() - 1)):
                self.barrier()
                with self.kernel.when(self.member < 1 << power):
                    other = own[self.thread + (self.apart << power)]
                    own[self.thread] = total.combine(own[self.thread], other)
            pooled[at] = own[self.thread]
            self.barrier()
        return pooled


class WorkgroupScan(_Cooperative):
    """A team takes a line in stretches, each in a logarithmic number of steps."""

    def write(self) -> None:
        point, inner = self.assemble(), self.spec.phases[0]
        ((at, carry),), (first, length) = self.totals(SCAN).items(), self.span(point)
        cells = Cells(self.kernel, THREADS, carry.dtype) if self.plan.size > 1 else None
        for start in self.kernel.loop(first, length, self.plan.size):
            here = self.unflatten(lesser(start + self.member, length - 1), self.reduced, point)
            term = self.value(self.ops[at].args[0], here)
            total = self._across(cells, carry, term) if cells else carry.take([term])
            with self.kernel.when(self.active & (start + self.member < length)):
                self.run([n for n in inner if n != at], here, {at: total})

    def _across(self, cells: Cells, carry: Accumulator, term: Number) -> Number:
        first = self.thread - self.member * self.apart
        for power in range(self.plan.size.bit_length() - 1):
            cells[self.thread] = term
            self.barrier()
            reaches: Value = self.member >= 1 << power
            earlier = cells[select(reaches, self.thread - (self.apart << power), first)]
            term = each_part(
                lambda a, b, c=reaches: select(c, a, b), carry.combine(earlier, term), term
            )
            self.barrier()
        cells[self.thread] = total = carry.combine(carry.get(), term)
        self.barrier()
        carry.set(cells[first + (self.plan.size - 1) * self.apart])
        self.barrier()
        return total
