"""Lowering a custom kernel: its ops get buffers, and loops over its grid.

Index arithmetic on the point and on loop counters becomes strides, and a check goes if their
ranges prove it. So a kernel that walks its arrays evenly vectorises as any nest does.
"""

from collections.abc import Sequence

import numpy as np

from pullback._ir.loop_ops import (
    ATOMIC,
    CHECK,
    CONST,
    IF,
    INDEX,
    LOAD,
    LOOP,
    STORE,
    Access,
    Op,
)
from pullback._ir.node import Node
from pullback._ir.sizes import Dim
from pullback._loops.affine import Form, address, combine_forms, find_range, flatten, is_within
from pullback._loops.ir import Buffer, OrderedNest
from pullback._primitives.opaque import Use
from pullback._support.dtypes import int64

LARGEST_COEFFICIENT = 1 << 31  # so that no product of two leaves an int64


def lower_custom_kernel(node: Node, buffers: Sequence[Buffer]) -> OrderedNest:
    """`buffers` are those of its inputs, and then of its results."""
    binder = _Binder(node, buffers)
    binder.bind(0, len(binder.use.code.ops))
    return binder.nest.coalesce()


class _Binder:
    def __init__(self, node: Node, buffers: Sequence[Buffer]) -> None:
        self.use, self.buffers = (use := Use(*node.params)), buffers
        self.shapes = [*(x.shape for x in node.inputs), *use.shapes]
        self.nest = OrderedNest(use.grid, [False] * len(use.grid))
        self.nest.free = len(use.stacked if use.code.in_order else use.grid)
        self.nest.is_atomic, self.nest.sources[node.source] = not use.code.serial, None
        self.numbers: dict[int, int] = {}
        self.forms: dict[int, Form] = {}  # of the ops that are affine, and are made where needed
        self.ranges: dict[int, tuple[Dim, Dim]] = {a: (0, n - 1) for a, n in enumerate(use.grid)}

    def bind(self, at: int, stop: int) -> None:
        ops: Sequence[Op] = self.use.code.ops
        while at < stop:
            op = ops[at]
            if op.opcode in (LOOP, IF):
                self._bind_region(at, op)
            elif op.opcode in (LOAD, STORE):
                self._bind_access(at, op, ops[at - 1] if at else op)
            elif (form := self._find_form(op)) is not None:
                self.forms[at] = form
            elif op.opcode is not ATOMIC:
                attr = self._bind_bounds(op) if op.opcode is CHECK else op.attr
                self.numbers[at] = self.nest.add(op.opcode, op.dtype, self._values(op.args), attr)
            at = op.attr if op.opcode in (LOOP, IF) else at + 1

    def _values(self, args: Sequence[int]) -> list[int]:
        return [self._value(arg) for arg in args]

    def _value(self, at: int) -> int:
        if at in self.numbers:
            return self.numbers[at]
        if (op := self.use.code.ops[at]).opcode is CONST:
            return self.nest.add(*op)
        place = address(self.forms[at], len(self.use.grid), Access(None, 0, ()))
        return self.nest.add(INDEX, int64, *place)

    def _bind_bounds(self, op: Op) -> object:
        return op.attr._replace(
            size=self.use.sizes[op.attr.size], lowest=self.use.sizes[op.attr.lowest]
        )

    def _bind_region(self, at: int, op: Op) -> None:
        self.numbers[at] = head = self.nest.add(op.opcode, op.dtype, self._values(op.args))
        if op.opcode is LOOP:
            self.forms[at] = Form(0, ((~head, 1),))
            start, stop = (self._find_ends(arg) for arg in op.args)
            if start and stop:
                self.ranges[~head] = start[0], stop[1] - 1
        self.bind(at + 1, op.attr)
        self.nest.ops[head] = self.nest.ops[head]._replace(attr=len(self.nest.ops))

    def _find_ends(self, at: int) -> tuple[Dim, Dim] | None:
        return find_range(self.forms[at], self.ranges.get) if at in self.forms else None

    def _find_form(self, op: Op) -> Form | None:
        form = self._combine(op) if op.dtype is int64 else None
        numbers = () if form is None else (form.constant, *(factor for _, factor in form.terms))
        huge = any(type(n) is int and abs(n) >= LARGEST_COEFFICIENT for n in numbers)
        return None if huge else form

    def _combine(self, op: Op) -> Form | None:
        if op.opcode is CONST:
            return Form(int(np.frombuffer(op.attr, int64)[0]))
        if op.opcode is INDEX and op.attr.is_size:
            return Form(self.use.sizes[op.attr.number])
        if op.opcode is INDEX:
            return Form(0, ((len(self.use.grid) + op.attr.number, 1),))
        if not op.args or not all(arg in self.forms for arg in op.args):
            return None
        a, b = self.forms[op.args[0]], self.forms[op.args[-1]]
        if op.opcode is CHECK:
            return (
                a if is_within(self._find_ends(op.args[0]), self.use.sizes[op.attr.size]) else None
            )
        if op.applies("add", "subtract"):
            return combine_forms([(a, 1), (b, 1 if op.applies("add") else -1)])
        if op.applies("multiply") and not (a.terms and b.terms):
            return combine_forms([(a, b.constant) if a.terms else (b, a.constant)])
        return combine_forms([(a, -1)]) if op.applies("negative") else None

    def _bind_access(self, at: int, op: Op, before: Op) -> None:
        shape, stores = self.shapes[op.attr], op.opcode is STORE
        if 0 in shape:  # any index into it has failed its check
            self.numbers[at] = self.nest.add(CONST, op.dtype, (), bytes(op.dtype.itemsize))
            return
        batch = (Form(0, ((axis, 1),)) for axis in self.use.batch_axes(op.attr))
        own = (
            self.forms[x] if x in self.forms else Form(0, ((~self.numbers[x], 1),))
            for x in op.args[: len(op.args) - stores]
        )
        value, access = self._values(op.args[-1:] * stores), Access(self.buffers[op.attr], 0, ())
        place = address(flatten((*batch, *own), shape), len(self.use.grid), access, value)
        if stores and before.opcode is ATOMIC:
            self.nest.add(ATOMIC, op.dtype, (), tuple(self._values(before.attr)))
        self.numbers[at] = self.nest.add(op.opcode, op.dtype, *place)
