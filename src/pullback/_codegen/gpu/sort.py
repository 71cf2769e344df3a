"""A stable merge sort, in which each element finds its own place by a search of the other run.

The first round writes the keys and their indices, each later one doubles the sorted runs, and the
last gives the results out. The rounds take turns in the two halves of the scratch memory.
"""

from typing import NamedTuple

from pullback._codegen.gpu.dispatch import Grid
from pullback._codegen.language import POINTER, Value, Variable, lesser, load, offset, select, store
from pullback._codegen.sort_keys import key_of
from pullback._codegen.spec import Argument
from pullback._codegen.workgroups import THREADS
from pullback._ir.loop_ops import SORT
from pullback._support.dtypes import int64


class Merges(NamedTuple):
    scratch: Argument
    round: Argument
    wanted: Argument


def count_rounds(length: int) -> int:
    return (length - 1).bit_length() + 2


class RankSort(Grid):
    def write(self) -> None:
        (axis,), plan, kernel = self.reduced, self.spec.schedule, self.kernel
        at = next(number for number, op in enumerate(self.ops) if op.opcode is SORT)
        (key,), (descending, gives_indices, _) = self.ops[at][2:]
        length, turn = self.extents[axis], self.integer(plan.round)
        number, count = self.group * THREADS + self.thread, self.steps(self.parallel) * length
        with kernel.when(number < count):
            line, i = self.divide(number, length)
            point = self.unflatten(line, self.parallel).at(axis, i)
            target, source = (
                offset(self.integer(plan.scratch, POINTER), 2 * (half * count + number - i), int64)
                for half in (turn & 1, turn + 1 & 1)
            )
            with kernel.when(turn.eq(0)):
                store(target, 2 * i, key_of(self.value(key, point), descending).to(int64))
                store(target, 2 * i + 1, i)
            with kernel.when(turn > 0):
                run, index = kernel.index(1) << turn - 1, load(source, 2 * i + 1, int64)
                with kernel.when(run < length):
                    place = self._rank(source, i, run, length)
                    store(target, 2 * place, load(source, 2 * i, int64))
                    store(target, 2 * place + 1, index)
                with kernel.when((run >= length) & (i < self.integer(plan.wanted))):
                    result = index if gives_indices else self.value(key, point.at(axis, index))
                    self.run(range(at, len(self.ops)), point, {at: result})

    def _rank(self, source: Value, i: Value, run: Value, length: Value) -> Value:
        """Equal keys of the first run go first."""
        key, is_second = load(source, 2 * i, int64), (i & run).ne(0)
        other = lesser(i & -run ^ run, length)
        low, high = Variable(other), Variable(lesser(other + run, length))
        with self.kernel.forever():
            self.kernel.leave_if((first := low.get()) >= (last := high.get()))
            theirs = load(source, 2 * (middle := first + last >> 1), int64)
            before = (theirs < key) | (is_second & theirs.eq(key))
            low.set(select(before, middle + 1, first))
            high.set(select(before, last, middle))
        return (i & -2 * run) + (i & run - 1) + low.get() - other
