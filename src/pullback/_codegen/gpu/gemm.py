"""A matmul in tiles: a workgroup keeps a slice of each operand in shared memory, and each of
its threads a few rows by a few columns of the result in registers.
"""

from itertools import product
from typing import NamedTuple

from pullback._codegen.body import Accumulator, Point
from pullback._codegen.gpu.dispatch import Cells, Grid
from pullback._codegen.language import Value, lesser, select
from pullback._codegen.numbers import each_part
from pullback._codegen.spec import Argument
from pullback._codegen.workgroups import THREADS, private
from pullback._ir.loop_ops import REDUCE
from pullback._ir.sizes import Dim, ceiling, size_hint
from pullback._loops import tuning
from pullback._loops.heuristics.contraction import Axes
from pullback._loops.ir import Nest

SIDE = tuning.GPU_TILE


class SharedTiles(NamedTuple):
    axes: Axes
    rows: int  # for each thread
    columns: int
    share: Argument | None = None  # of the depth, for each step of the first loop, if it is cut


def choose_tiles(nest: Nest, axes: Axes) -> SharedTiles:
    most = 4 if axes.dtype.itemsize == 4 else 2
    sides = (size_hint(nest.extents[axis]) for axis in (axes.m, axes.n))
    rows, columns = (min(most, 1 << (ceiling(n, SIDE) - 1).bit_length()) for n in sides)
    return SharedTiles(axes, rows, columns)


def count_tiles(nest: Nest, plan: SharedTiles) -> Dim:
    sides = {plan.axes.m: SIDE * plan.rows, plan.axes.n: SIDE * plan.columns}
    count = 1
    for axis, extent in enumerate(nest.extents):
        count *= 1 if nest.reduced[axis] else ceiling(extent, sides.get(axis, 1))
    return count


class TiledMatmul(Grid):
    def write(self) -> None:
        plan: SharedTiles = self.spec.schedule
        (m, n, k, *loads, dtype), sides = plan.axes, (plan.rows * SIDE, plan.columns * SIDE)
        rest, column = self.divide(self.group, ceiling(self.extents[n], sides[1]))
        rest, row = self.divide(rest, ceiling(self.extents[m], sides[0]))
        point = self.unflatten(rest, [axis for axis in self.parallel if axis not in (m, n)])
        corner, (y, x) = (row * sides[0], column * sides[1]), self.divide(self.thread, SIDE)
        dot = next(at for at, op in enumerate(self.ops) if op.opcode is REDUCE)
        terms = sorted(self.ops[dot].args, key=lambda at: loads[1] in (at, *self.ops[at].args))
        # One more than a side keeps threads that step along the depth on different banks.
        slices = [Cells(self.kernel, SIDE * (side + 1), dtype) for side in sides]
        places = list(product(range(plan.rows), range(plan.columns)))
        totals = [Accumulator(self.kernel, self.ops[dot], 1) for _ in places]
        first, last = self.kernel.index(0), self.extents[k]
        if plan.share:
            first = point.counters[0] * (share := self.integer(plan.share))
            last = lesser(first + share, last)
        for start in self.kernel.loop(first, last, SIDE):
            for i, axis in enumerate((m, n)):
                here = point.at(k, start).at(axis, corner[i])
                self._fetch(slices[i], terms[i], axis, sides[i], here, last)
            self.barrier()
            for step in self.kernel.loop(0, SIDE):
                of_a, of_b = (
                    [cells[step * (side + 1) + i + own] for i in range(0, side, SIDE)]
                    for cells, side, own in zip(slices, sides, (y, x), strict=True)
                )
                for (i, j), total in zip(places, totals, strict=True):
                    total.take([of_a[i], of_b[j]])
            self.barrier()
        sums = Cells(self.kernel, len(places), dtype, private)
        for at, total in enumerate(totals):
            sums[at] = total.get()
        for number in self.kernel.loop(0, len(places)):  # as a loop, it is compiled once
            down, across = self.divide(number, plan.columns)
            row, column = corner[0] + down * SIDE + y, corner[1] + across * SIDE + x
            with self.kernel.when((row < self.extents[m]) & (column < self.extents[n])):
                self.run(self.spec.phases[1], point.at(m, row).at(n, column), {dot: sums[number]})

    def _fetch(
        self, cells: Cells, term: int, axis: int, side: int, point: Point, last: Value
    ) -> None:
        """A slice of one operand. Past its edge it repeats, and past the depth it is zero."""
        axes, first = self.spec.schedule.axes, point.counters[axis]
        k, load = axes.k, axes.a if axis == axes.m else axes.b
        for start in range(0, side * SIDE, THREADS):
            if self.ops[load].attr.strides[axis] == 1:
                step, place = self.divide(self.thread + start, side)
            else:
                place, step = self.divide(self.thread + start, SIDE)
            depth = point.counters[k] + step
            here = point.at(axis, lesser(first + place, self.extents[axis] - 1))
            found = self.value(term, here.at(k, lesser(depth, last - 1)))
            inside = depth < last
            cells[step * (side + 1) + place] = each_part(lambda x, c=inside: select(c, x, 0), found)
