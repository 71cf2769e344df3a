"""Scatters that combine what they write with what is there, where threads may meet."""

from pullback._codegen.body import Point
from pullback._codegen.gpu.dispatch import Grid
from pullback._codegen.language import Value, load
from pullback._codegen.numbers import Number, decode, encode, parts
from pullback._codegen.workgroups import THREADS, add_atomically, exchange_if
from pullback._ir.loop_ops import STORE, Op
from pullback._loops.ir import Nest
from pullback._support.dtypes import KIND, stored_type


def find_colliding_store(nest: Nest) -> Op | None:
    """The store that combines the old value with the new, if places may repeat."""
    store, varies = nest.find(STORE)[0], nest.varies_along()
    computed = any(varies[arg] for arg in store.indices if not nest.table(arg))
    repeats = computed or (not all(store.attr.strides) and nest.size != 1)
    return store if store.attr.combiner and repeats else None


def is_atomic(store: Op, widest: int) -> bool:
    """The parts of a complex number are updated one by one, which only suits a sum."""
    whole = KIND[store.dtype] != "c" or store.attr.combiner.function == "add"
    return whole and stored_type(store.dtype).itemsize <= widest


class AtomicScatter(Grid):
    def write(self) -> None:
        number = self.group * THREADS + self.thread
        with self.kernel.when(number < self.steps(self.parallel)):
            point = self.unflatten(number, self.parallel)
            store = next(op for op in self.ops if op.opcode is STORE)
            *indices, new = (self.value(at, point) for at in store.args)
            pointer = self.address(store, point, indices)
            if store.attr.combiner.function == "add" and store.dtype.itemsize >= 4:
                for at, part in enumerate(parts(new)):
                    add_atomically(pointer, at, part)
            else:
                self._retry(store, pointer, new)

    def _retry(self, op: Op, pointer: Value, new: Number) -> None:
        with self.kernel.forever():
            old = load(pointer, 0, stored_type(op.dtype))
            result = self.combine(op.attr.combiner, op.dtype, decode(old, op.dtype), new)
            self.kernel.leave_if(exchange_if(pointer, old, encode(result, op.dtype)))


class SerialScatter(Grid):
    """One thread does it all, a stretch in each round. Its schedule gives those two."""

    def write(self) -> None:
        stretch, turn = self.spec.schedule
        first, count = self.integer(turn) * stretch, self.steps(self.parallel)
        with self.kernel.when(self.thread.eq(0)):
            for number in self.kernel.loop(first, first + stretch):
                with self.kernel.when(number < count):
                    self.run(self.spec.phases[0], self.unflatten(number, self.parallel, Point()))
