"""Scatters that combine what they write with what is there, where threads may meet."""

from pullback._codegen import elementwise
from pullback._codegen.body import Point
from pullback._codegen.gpu.dispatch import Grid
from pullback._codegen.language import Value, load
from pullback._codegen.numbers import Number, decode, encode, parts
from pullback._codegen.workgroups import THREADS, add_atomically, exchange_if
from pullback._loops.ir import Nest, Op
from pullback._support.dtypes import KIND, stored_type


def combiner(nest: Nest) -> Op | None:
    """The op that combines the old value with the new, if places may repeat."""
    (store, *others), varies = nest.of_kind("store"), nest.varies_along()
    if others or (last := nest.ops[store.args[-1]]).kind != "apply":
        return None
    old = nest.ops[last.args[0]]
    if (old.kind, old.args, old.detail) != ("load", store.args[:-1], store.detail):
        return None
    computed = any(varies[arg] for arg in store.args[:-1] if not nest.table(arg))
    return last if computed or (not all(store.detail.strides) and nest.size != 1) else None


def is_atomic(op: Op, widest: int) -> bool:
    """The parts of a complex number are updated one by one, which only suits a sum."""
    whole = KIND[op.dtype] != "c" or op.detail[0] == "add"
    return whole and stored_type(op.dtype).itemsize <= widest


class Atomic(Grid):
    def write(self) -> None:
        number = self.group * THREADS + self.thread
        with self.kernel.when(number < self.steps(self.parallel)):
            point = self.unflattened(number, self.parallel)
            store = next(op for op in self.ops if op.kind == "store")
            indices = [self.value(at, point) for at in store.args[:-1]]
            op, pointer = self.ops[store.args[-1]], self.address(store, point, indices)
            new = self.value(op.args[1], point)
            if op.detail[0] == "add" and op.dtype.itemsize >= 4:
                for at, part in enumerate(parts(new)):
                    add_atomically(pointer, at, part)
            else:
                self._retry(op, pointer, new)

    def _retry(self, op: Op, pointer: Value, new: Number) -> None:
        with self.kernel.forever():
            old = load(pointer, 0, stored_type(op.dtype))
            both = decode(old, op.dtype), new
            result = elementwise.apply(op.detail[0], op.dtype, op.dtype, (), both)
            self.kernel.leave_if(exchange_if(pointer, old, encode(result, op.dtype)))


class InTurn(Grid):
    """One thread does it all, a stretch in each round. Its schedule gives those two."""

    def write(self) -> None:
        stretch, turn = self.outline.schedule
        first, count = self.integer(turn) * stretch, self.steps(self.parallel)
        with self.kernel.when(self.thread.eq(0)):
            for number in self.kernel.loop(first, first + stretch):
                with self.kernel.when(number < count):
                    self.run(
                        self.outline.phases[0], self.unflattened(number, self.parallel, Point())
                    )
