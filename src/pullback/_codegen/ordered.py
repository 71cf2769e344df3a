"""Writing ops that run in their order, with sequential loops, branches and variables.

On SIMD lanes this is SPMD, as in ISPC: where the lanes disagree on a branch or on the length of a
loop, all go through it under a mask.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pullback._codegen.body import Body, Point, all_lanes
from pullback._codegen.language import Value, Variable, select
from pullback._codegen.numbers import Number, NumberVariable, parts
from pullback._codegen.spec import KernelSpec
from pullback._ir.loop_ops import ATOMIC, IF, LOOP, VARIABLE, Op


class OrderedBody(Body):
    varying: Collection[int] = ()  # the variables that may differ between lanes

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.values: dict[int, Any] = {}

    def run_in_order(self, at: int, stop: int, point: Point) -> None:
        while at < stop:
            op = self.ops[at]
            operands = [self.values[arg] for arg in op.args]
            if op.opcode in (LOOP, IF):
                whole = (all_lanes(x, point) for x in operands)
                for inner in (self.loop if op.opcode is LOOP else self._branch)(at, point, *whole):
                    self.run_in_order(at + 1, op.attr, inner)
            elif op.opcode is ATOMIC:
                self.update(op.attr, at := at + 1, point)
            elif op.opcode is VARIABLE:
                lanes = point.lanes.width if at in self.varying else 1
                self.values[at] = NumberVariable(all_lanes(operands[0], point), lanes)
            else:
                self.values[at] = self.compute(at, point, operands)
            at = op.attr if op.opcode in (LOOP, IF) else at + 1

    def _branch(self, at: int, point: Point, *operands: Value) -> Iterator[Point]:
        (condition,) = operands
        if condition.lanes > 1:
            point = point._replace(lanes=point.lanes.restrict(condition))
            condition = point.lanes.any()
        with self.kernel.when(condition):
            yield point

    def loop(self, at: int, point: Point, *operands: Value) -> Iterator[Point]:
        start, stop = operands
        if start.lanes == stop.lanes == 1:
            for self.values[at] in self.kernel.loop(start, stop):  # noqa: B020
                yield point
            return
        counter = Variable(start)
        with self.kernel.forever():
            self.values[at] = counter.get()
            lanes = point.lanes.restrict(self.values[at] < stop)
            self.kernel.leave_if(~lanes.any())
            yield point._replace(lanes=lanes)
            counter.set(self.values[at] + 1)

    def update(self, chain: Sequence[int], store: int, point: Point) -> None:
        """No other thread touches that output."""
        self.run_in_order(store, store + 1, point)

    def _check(self, op: Op, point: Point, index: Value) -> Value:
        return self.check_quickly(op, point, index, rarely=False)

    def _get(self, op: Op, point: Point, held: NumberVariable) -> Number:
        return held.get()

    def _set(self, op: Op, point: Point, held: NumberVariable, value: Number) -> None:
        for variable, part in zip(held.parts, parts(value), strict=True):
            masked = variable.lanes > 1 and point.lanes.active is not None
            variable.set(select(point.lanes.active, part, variable.get()) if masked else part)  # type: ignore[arg-type]
