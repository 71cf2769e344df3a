"""A custom kernel on a GPU: a thread for each point, unless points depend on each other."""

from collections.abc import Sequence

from pullback._codegen.body import Point
from pullback._codegen.gpu.dispatch import Dispatch, Grid, dispatch
from pullback._codegen.language import Value, Variable, load
from pullback._codegen.numbers import Number, decode, encode, parts
from pullback._codegen.ordered import OrderedBody
from pullback._codegen.workgroups import THREADS, add_atomically, exchange_if
from pullback._ir.loop_ops import ATOMIC, Bounds, Op
from pullback._ir.sizes import ceiling
from pullback._loops.ir import OrderedNest
from pullback._loops.machine import Machine
from pullback._support.dtypes import KIND, stored_type


def dispatch_ordered(nest: OrderedNest, machine: Machine, checks: list[Bounds]) -> Dispatch:
    if not nest.is_atomic:
        return dispatch(nest, OneThread, lambda _: None, 1, machine, checks)
    for at, op in (pair for pair in enumerate(nest.ops) if pair[1].opcode is ATOMIC):
        whole = KIND[op.dtype] != "c" or _find_addend(nest.ops, op.attr, at + 1) is not None
        if not whole or stored_type(op.dtype).itemsize > machine.atomic_bytes:
            raise NotImplementedError(
                f"kernel: this GPU cannot make such an update of {op.dtype} atomically, at "
                f'{next(iter(nest.sources)).quote()}\nMove the tensors with x.to_device("cpu").'
            )
    return dispatch(nest, Threads, lambda _: None, ceiling(nest.size, THREADS), machine, checks)


def _find_addend(ops: Sequence[Op], chain: Sequence[int], store: int) -> int | None:
    """What an update adds, if that is all that it does, and nothing else asks what it found."""
    if any(arg in chain for op in ops[store + 1 :] for arg in op.args):
        return None
    last = ops[chain[-1]]
    others = [arg for arg in last.args if arg != chain[0]]
    adds = len(chain) == 2 and last.applies("add") and len(others) == 1
    return others[0] if adds else None


class OneThread(Grid, OrderedBody):
    def write(self) -> None:
        with self.kernel.when(self.thread < 1):
            for number in self.kernel.loop(0, self.steps(self.parallel)):
                self.run_in_order(0, len(self.ops), self.unflatten(number, self.parallel))


class Threads(Grid, OrderedBody):
    def write(self) -> None:
        number = self.group * THREADS + self.thread
        with self.kernel.when(number < self.steps(self.parallel)):
            self.run_in_order(0, len(self.ops), self.unflatten(number, self.parallel))

    def update(self, chain: Sequence[int], store: int, point: Point) -> None:
        op, addend = self.ops[store], _find_addend(self.ops, chain, store)
        pointer = self.address(op, point, [self.values[arg] for arg in op.args[:-1]])
        if addend is not None and op.dtype.itemsize >= 4:
            for at, part in enumerate(parts(self.values[addend])):
                add_atomically(pointer, at, part)
            return
        found = Variable(self.kernel.constant(0, stored_type(op.dtype)))
        with self.kernel.forever():
            found.set(old := load(pointer, 0, found.dtype))
            new = encode(self._from(old, chain, point), op.dtype)
            self.kernel.leave_if(exchange_if(pointer, old, new))
        self._from(found.get(), chain, point)  # later ops see what was really replaced

    def _from(self, old: Value, chain: Sequence[int], point: Point) -> Number:
        self.values[chain[0]] = decode(old, self.ops[chain[0]].dtype)
        for at in chain[1:]:
            self.run_in_order(at, at + 1, point)
        return self.values[chain[-1]]
