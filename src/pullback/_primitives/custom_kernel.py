"""A custom kernel: ops of the loop IR that run once for each point of a grid.

Until it is lowered, its ops know neither sizes nor buffers. A load or a store has the number of an
array, where the outputs follow the inputs, and one checked index for each axis. An INDEX has a
`Slot`, and a check has the numbers of its sizes.

ATOMIC stands before a store whose value comes from the element that it replaces, in an output where
points may meet.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.interpreter import run_checking_nans
from pullback._ir.loop_ops import (
    APPLY,
    ATOMIC,
    CHECK,
    CONST,
    IF,
    INDEX,
    LOAD,
    LOOP,
    SET,
    STORE,
    Function,
    Op,
)
from pullback._ir.node import Node, Params, Step
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.indexing import check_index
from pullback._primitives.opaque import Opaque, Use
from pullback._primitives.views import zeros
from pullback._support.dtypes import INEXACT, Array, DType
from pullback._support.options import options

AT_ONCE = 1 << 14  # points, on NumPy


class Slot(NamedTuple):
    """What an INDEX stands for: an axis of the grid, from its end, or one of the call's sizes."""

    is_size: bool
    number: int


class KernelSource(NamedTuple):
    name: str
    dtypes: tuple[DType, ...]
    ops: tuple[Op, ...]
    in_order: bool  # whether points may read what others write
    serial: bool  # whether they may do so outside an ATOMIC, so that no two can run at once
    covered: tuple[bool, ...]  # for each output: whether each point just stores its own element


class CustomKernel(Opaque):
    def expansion(self, inputs: list[Node], params: Params) -> list[Node] | None:
        use = Use(*params)
        return list(map(zeros, use.shapes, use.code.dtypes)) if 0 in use.grid else None

    def numpy(self, step: Step) -> Callable[..., Any]:
        return partial(_interpret, Use(*step.params))

    def work(self, step: Step, inputs: Sequence[Shape]) -> Dim:
        """The length of a loop is not known, so any loop is taken to be long.

        Serial points count as a loop, since NumPy is slow at them.
        """
        use = Use(*step.params)
        loops = use.code.serial or any(op.opcode is LOOP for op in use.code.ops)
        steps = math.prod(use.grid) * len(use.code.ops)
        return 64 * steps + 16 * sum(map(math.prod, inputs)) if loops else 4 * steps


def _interpret(use: Use, *inputs: Array) -> list[Array]:
    outputs = list(map(np.zeros, use.shapes, use.code.dtypes))
    count = 1 if use.code.serial else AT_ONCE
    for start in range(0, total := math.prod(use.grid), count):
        points = np.arange(start, min(start + count, total))
        _Points(use, [*inputs, *outputs], points).run(0, len(use.code.ops), points - start)
    return outputs


class _Points:
    """Many points in step. Each op has a value for each, and runs on those that are active."""

    def __init__(self, use: Use, arrays: list[Array], points: Array) -> None:
        self.use, self.ops, self.arrays = use, use.code.ops, list(map(np.asarray, arrays))
        self.point = np.unravel_index(points, use.grid) if use.grid else ()
        self.values = [np.zeros(len(points), op.dtype) for op in self.ops]

    def run(self, at: int, stop: int, active: Array) -> None:
        while at < stop and active.size:
            opcode, _, args, attr = self.ops[at]
            operands = [self.values[arg][active] for arg in args]
            if opcode is IF:
                self.run(at + 1, attr, active[operands[0]])
            elif opcode is LOOP:
                (counter, end), left = operands, active
                while (more := counter < end).any():
                    left, counter, end = left[more], counter[more], end[more]
                    self.values[at][left] = counter
                    self.run(at + 1, attr, left)
                    counter += 1
            elif opcode is ATOMIC:
                self._update(at, active)
            elif opcode is STORE:
                element = self._element(at, active)
                self.arrays[attr][element] = operands[-1] if element else operands[-1][-1]
            elif opcode is SET:
                self.values[args[0]][active] = operands[1]
            else:
                self.values[at][active] = self._value(at, operands, active)
            at = attr if opcode in (IF, LOOP) else at + 1 + (opcode is ATOMIC)

    def _value(self, at: int, operands: list[Array], active: Array) -> Any:
        opcode, dtype, _, attr = self.ops[at]
        if opcode is CHECK:
            bounds = self.use.sizes[attr.size], self.use.sizes[attr.lowest], attr.failure
            attr = Function(check_index, bounds, attr.source)
        if opcode in (APPLY, CHECK):
            step = Step(attr.primitive, (), attr.params, (), dtype, attr.source)
            function, checks = step.op.numpy(step), options.check_nans and dtype in INEXACT
            return run_checking_nans(step, function, operands) if checks else function(*operands)
        if opcode is LOAD:
            return self.arrays[attr][self._element(at, active)]
        if opcode is CONST:
            return np.frombuffer(attr, dtype)
        if opcode is INDEX:
            return self.use.sizes[attr.number] if attr.is_size else self.point[attr.number][active]
        return operands[0]

    def _element(self, at: int, active: Array) -> Any:
        opcode, _, args, array = self.ops[at]
        batch = [self.point[axis][active] for axis in self.use.batch_axes(array)]
        return (*batch, *(self.values[n][active] for n in args[: -1 if opcode is STORE else None]))

    def _update(self, at: int, active: Array) -> None:
        """Points that meet take turns."""
        shape = self.arrays[self.ops[at + 1].attr].shape
        places = np.ravel_multi_index(self._element(at + 1, active), shape) if shape else 0 * active
        order = np.argsort(places, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        queue = active[order[np.argsort(turns, kind="stable")]]
        for some in np.split(queue, np.cumsum(np.bincount(turns))[:-1]):
            for number in (*self.ops[at].attr, at + 1):
                self.run(number, number + 1, some)
