"""The sort microkernel: a stable merge sort, on keys that compare as integers.

A block sorts one run of each line. If a line has several, later rounds merge them in pairs, and
each block finds where its share of a merge starts by a search along the merge path.
"""

from pullback._codegen.body import Body, Point
from pullback._codegen.language import (
    POINTER,
    Kernel,
    Value,
    Variable,
    greater,
    lesser,
    load,
    offset,
    select,
    store,
)
from pullback._codegen.spec import KernelSpec
from pullback._ir.loop_ops import SORT
from pullback._loops.heuristics.sort import MergeSort
from pullback._support import dtypes
from pullback._support.dtypes import KIND, int64


def key_of(x: Value) -> Value:
    if KIND[x.dtype] != "f":
        return x.to(int64) ^ -(1 << 63) if x.dtype is dtypes.uint64 else x.to(int64)
    bits = (x + 0.0).bits(dtypes.signed_of(x.dtype))  # -0 sorts as 0
    highest = dtypes.extremes(bits.dtype)[1]
    return select(x.ne(x), highest, select(bits < 0, bits ^ highest, bits)).to(int64)


Span = tuple[Value, Value]  # a start and a stop, in pairs of a key and its index


def _merge(source: Value, target: Value, first: Span, second: Span, places: Span) -> None:
    left, right = Variable(first[0]), Variable(second[0])
    for place in source.kernel.loop(*places):
        i, j = left.get(), right.get()
        # Without a branch, which would be mispredicted half the time.
        takes_right = (j < second[1]) & (
            (i >= first[1]) | (load(source, 2 * j, int64) < load(source, 2 * i, int64))
        )
        store(target, 2 * place, load(source, 2 * select(takes_right, j, i), int64, 2))
        left.set(i + (~takes_right).to(int64))
        right.set(j + takes_right.to(int64))


def _count_from_first(source: Value, low: Value, middle: Value, high: Value, taken: Value) -> Value:
    """How many of the first `taken` elements of a merge come from its first run."""
    least, most = Variable(greater(taken - high + middle, 0)), Variable(lesser(taken, middle - low))
    with source.kernel.forever():
        source.kernel.leave_if((a := least.get()) >= (b := most.get()))
        i = a + b >> 1
        fits = load(source, 2 * (low + i), int64) <= load(
            source, 2 * (middle + taken - i - 1), int64
        )
        least.set(select(fits, i + 1, a))
        most.set(select(fits, b, i))
    return least.get()


class SortWriter(Body):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        plan: MergeSort = spec.schedule
        self.axis = spec.reduced.index(True)
        self.sort = next(at for at, op in enumerate(self.ops) if op.opcode is SORT)
        self.run_length, self.turn, self.last, self.pitch = map(self.integer, plan.sizes)
        self.memory = self.integer(plan.memory or plan.scratch_bytes, POINTER)  # type: ignore[arg-type]
        self.length, self.first = (
            self.extents[self.axis],
            self.integer(plan.shard) * self.run_length,
        )
        self.stop = lesser(self.first + self.run_length, self.length)

    def _half(self, line: Value, which: Value) -> Value:
        """The rounds take turns in the two halves of a line's memory."""
        return offset(line, (which & 1) * 2 * (self.length + 1), int64)

    def write(self) -> Kernel:
        kernel, memory = self.kernel, Variable(self.memory)
        for point in self.nested([a for a in range(len(self.extents)) if a != self.axis], Point()):
            memory.set(offset(line := memory.get(), self.pitch, int64))
            with kernel.when(self.turn.eq(0)):
                self._sort_run(point, line)
            with kernel.when((self.turn > 0) & (self.first < self.stop)):
                self._merge_share(line)
            for i in kernel.loop(self.first, select(self.turn.eq(self.last), self.stop, 0)):
                index = load(self._half(line, self.turn), 2 * i + 1, int64)
                self.run(
                    range(self.sort, len(self.ops)), point.at(self.axis, i), {self.sort: index}
                )
        return kernel

    def _sort_run(self, point: Point, line: Value) -> None:
        """It starts in the half from which its passes end in the first."""
        kernel, passes = self.kernel, Variable(self.kernel.index(0))
        with kernel.forever():
            kernel.leave_if(1 << passes.get() >= self.run_length)
            passes.set(passes.get() + 1)
        count = passes.get()
        for i in kernel.loop(self.first, self.stop):
            key = key_of(self.value(self.ops[self.sort].args[0], point.at(self.axis, i)))
            store(self._half(line, count), 2 * i, key)
            store(self._half(line, count), 2 * i + 1, i)
        for done in kernel.loop(0, count):
            source, target = (self._half(line, count + done + step) for step in (0, 1))
            for low in kernel.loop(self.first, self.stop, 2 << done):
                middle, high = (lesser(low + (n << done), self.stop) for n in (1, 2))
                _merge(source, target, (low, middle), (middle, high), (low, high))

    def _merge_share(self, line: Value) -> None:
        source, target = self._half(line, self.turn + 1), self._half(line, self.turn)
        width = self.run_length << self.turn - 1
        low = self.first - (taken := self.first % (2 * width))
        middle, high = (lesser(low + n * width, self.length) for n in (1, 2))
        i = _count_from_first(source, low, middle, high, taken)
        _merge(
            source, target, (low + i, middle), (middle + taken - i, high), (self.first, self.stop)
        )
