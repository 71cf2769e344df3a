"""A user's kernel: scalar code that runs once for each point of a grid."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.interpreter import run_checking_nans
from pullback._ir.node import Node, Params, Step
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.opaque import Opaque, Use
from pullback._primitives.views import zeros
from pullback._support.dtypes import INEXACT, Array, DType
from pullback._support.options import options

AT_ONCE = 1 << 14  # points, on NumPy


class Line(NamedTuple):
    """One step of a kernel. `args` are earlier lines. The outputs are numbered after the inputs.

    | kind     | detail                                | args                |
    |----------|---------------------------------------|---------------------|
    | point    | an axis of the grid, from its end     |                     |
    | constant | its bytes                             |                     |
    | size     | which of the sizes                    |                     |
    | apply    | an elementwise `Step`                 | operands            |
    | check    | a `Step`, with the numbers of 2 sizes | an index            |
    | load     | an array                              | checked indices     |
    | store    | an array                              | those, and a value  |
    | update   | the lines from a load to the value    |                     |
    | variable |                                       | its first value     |
    | get, set |                                       | a variable; a value |
    | loop     | the line after its body               | start, stop         |
    | when     | the line after its body               | a condition         |

    An update stands before a store whose value comes from the element that it replaces, in an
    output where points may meet. The load, those lines and the store then count as one step.
    """

    kind: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None


class KernelSource(NamedTuple):
    name: str
    dtypes: tuple[DType, ...]
    lines: tuple[Line, ...]
    in_order: bool  # whether points may read what others write
    serial: bool  # whether they may do so outside an update, so that no two can run at once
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
        loops = use.code.serial or any(line.kind == "loop" for line in use.code.lines)
        steps = math.prod(use.grid) * len(use.code.lines)
        return 64 * steps + 16 * sum(map(math.prod, inputs)) if loops else 4 * steps


CUSTOM_KERNEL = CustomKernel("kernel")


def _interpret(use: Use, *inputs: Array) -> list[Array]:
    outputs = list(map(np.zeros, use.shapes, use.code.dtypes))
    count = 1 if use.code.serial else AT_ONCE
    for start in range(0, total := math.prod(use.grid), count):
        points = np.arange(start, min(start + count, total))
        _Points(use, [*inputs, *outputs], points).run(0, len(use.code.lines), points - start)
    return outputs


class _Points:
    """Many points in step. Each line has a value for each, and runs on those that are active."""

    def __init__(self, use: Use, arrays: list[Array], points: Array) -> None:
        self.use, self.lines, self.arrays = use, use.code.lines, list(map(np.asarray, arrays))
        self.point = np.unravel_index(points, use.grid) if use.grid else ()
        self.values = [np.zeros(len(points), line.dtype) for line in self.lines]

    def run(self, at: int, stop: int, active: Array) -> None:
        while at < stop and active.size:
            kind, _, args, detail = self.lines[at]
            operands = [self.values[arg][active] for arg in args]
            if kind == "when":
                self.run(at + 1, detail, active[operands[0]])
            elif kind == "loop":
                (counter, end), left = operands, active
                while (more := counter < end).any():
                    left, counter, end = left[more], counter[more], end[more]
                    self.values[at][left] = counter
                    self.run(at + 1, detail, left)
                    counter += 1
            elif kind == "update":
                self._update(at, active)
            elif kind == "store":
                element = self._element(at, active)
                self.arrays[detail][element] = operands[-1] if element else operands[-1][-1]
            elif kind == "set":
                self.values[args[0]][active] = operands[1]
            else:
                self.values[at][active] = self._value(at, operands, active)
            at = detail if kind in ("when", "loop") else at + 1 + (kind == "update")

    def _value(self, at: int, operands: list[Array], active: Array) -> Any:
        kind, dtype, _, detail = self.lines[at]
        if kind == "check":
            size, lowest, failure = detail.params
            detail = detail._replace(params=(self.use.sizes[size], self.use.sizes[lowest], failure))
        if kind in ("apply", "check"):
            function, watched = detail.op.numpy(detail), options.check_nans and dtype in INEXACT
            return run_checking_nans(detail, function, operands) if watched else function(*operands)
        if kind == "load":
            return self.arrays[detail][self._element(at, active)]
        if kind == "constant":
            return np.frombuffer(detail, dtype)
        if kind == "point":
            return self.point[detail][active]
        return self.use.sizes[detail] if kind == "size" else operands[0]

    def _element(self, at: int, active: Array) -> Any:
        kind, _, args, array = self.lines[at]
        batch = [self.point[axis][active] for axis in self.use.batch_axes(array)]
        return (*batch, *(self.values[n][active] for n in args[: -1 if kind == "store" else None]))

    def _update(self, at: int, active: Array) -> None:
        """Points that meet take turns."""
        shape = self.arrays[self.lines[at + 1].detail].shape
        places = np.ravel_multi_index(self._element(at + 1, active), shape) if shape else 0 * active
        order = np.argsort(places, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        queue = active[order[np.argsort(turns, kind="stable")]]
        for some in np.split(queue, np.cumsum(np.bincount(turns))[:-1]):
            for number in (*self.lines[at].detail, at + 1):
                self.run(number, number + 1, some)
