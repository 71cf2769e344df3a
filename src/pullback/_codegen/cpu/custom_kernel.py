"""A user's kernel in the kernel language, for the processor and for GPUs.

In a plan it is a routine with one loop, over its points. Its lines become the ops of a second nest,
so that its outline holds all that its code depends on, and none of its sizes, as for any other.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback._codegen.body import Body, Point
from pullback._codegen.language import Kernel, Value, Variable, greater, lesser
from pullback._codegen.numbers import Number, from_parts, parts
from pullback._codegen.spec import Outline
from pullback._ir.sizes import Dim, ceiling, row_major
from pullback._loops.ir import Access, Buffer, Invocation, Nest, Op
from pullback._primitives.custom_kernel import CUSTOM_KERNEL, Line
from pullback._primitives.opaque import Use
from pullback._support.dtypes import int64, uint64


def use_of(nest: Nest) -> Use | None:
    """None unless it is a user's kernel."""
    steps = [op.detail.step for op in nest.of_kind("routine")]
    return Use(*steps[0].params) if steps and steps[0].op is CUSTOM_KERNEL else None


def points_in_order(use: Use) -> Dim:
    """How many points one thread of the processor has to take together, for results to repeat."""
    return math.prod(use.grid[len(use.stacked) :]) if use.code.in_order else 1


def _number(use: Use, at: int) -> Dim | None:
    kind, _, _, detail = use.code.lines[at]
    if kind == "constant":
        return int(np.frombuffer(detail, int64)[0])
    return use.sizes[detail] if kind == "size" else None


def _counts_to(use: Use, at: int) -> Dim | None:
    """What an index stays below, if it is a counter that starts from no less than 0."""
    kind, _, args, detail = use.code.lines[at]
    if kind == "loop" and type(start := _number(use, args[0])) is int and start >= 0:
        return _number(use, args[1])
    return use.grid[detail] if kind == "point" else None


def body_of(nest: Nest) -> Nest:
    """The lines of the kernel that `nest` calls, in loops over its grid."""
    (call,) = nest.of_kind("routine")
    invocation: Invocation = call.detail
    use = Use(*invocation.step.params)
    given = (nest.ops[arg].detail for arg in call.args[: len(invocation.inputs)])
    buffers: list[Buffer] = [access.buffer for access in (*given, *nest.accesses("store"))]
    shapes, axes = [*(shape for shape, _ in invocation.inputs), *use.shapes], range(len(use.grid))

    def access(array: int) -> Access:
        batch, strides = use.batch_axes(array), row_major(shapes[array])
        steps = dict(zip(batch, strides, strict=False))
        return Access(
            buffers[array], 0, tuple(steps.get(a, 0) for a in axes), strides[len(batch) :]
        )

    def is_void(line: Line) -> bool:
        """Any index into an empty array has failed its check."""
        return line.kind in ("load", "store") and 0 in shapes[line.detail]

    def op(at: int, line: Line) -> Op:
        kind, dtype, args, detail = line
        if is_void(use.code.lines[at + (kind == "update")]):
            return Op("constant", dtype, (), np.zeros((), dtype).tobytes())
        if kind == "point":
            return Op(
                "index", dtype, (), Access(None, 0, tuple(int(a == axes[detail]) for a in axes))
            )
        if kind == "size":
            return Op("index", dtype, (), Access(None, use.sizes[detail], (0,) * len(axes)))
        if kind == "apply":
            detail = detail.op.name, tuple(p for p in detail.params if type(p) is int)
        elif kind == "check":
            size, lowest, failure = detail.params
            if _counts_to(use, args[0]) == use.sizes[size]:
                return Op("same", dtype, args)
            detail = use.sizes[size], use.sizes[lowest], failure, detail.source
        return Op(kind, dtype, args, access(detail) if kind in ("load", "store") else detail)

    body = Nest(use.grid, [False] * len(axes))
    body.ops = [op(*pair) for pair in enumerate(use.code.lines)]
    return body


class Lines(Body):
    """Writes the ops of one point, in their order."""

    def __init__(self, outline: Outline) -> None:
        super().__init__(outline)
        self.values: dict[int, Any] = {}

    def lines(self, at: int, stop: int, point: Point) -> None:
        while at < stop:
            op = self.ops[at]
            operands = [self.values[arg] for arg in op.args]
            if op.kind == "when":
                with self.kernel.when(*operands):
                    self.lines(at + 1, op.detail, point)
            elif op.kind == "loop":
                for counter in self.kernel.loop(*operands):
                    self.values[at] = counter
                    self.lines(at + 1, op.detail, point)
            elif op.kind == "update":
                self.update(op.detail, at := at + 1, point)
            else:
                self.values[at] = getattr(self, f"_{op.kind}")(op, point, *operands)
            at = op.detail if op.kind in ("when", "loop") else at + 1

    def update(self, chain: Sequence[int], store: int, point: Point) -> None:
        """No other thread touches that output."""
        self.lines(store, store + 1, point)

    def _check(self, op: Op, point: Point, index: Value) -> Value:
        """One comparison passes the usual index, which is neither negative nor too large."""
        checked = Variable(index)
        with self.kernel.when(index.bits(uint64) >= self.integer(op.detail[0]).bits(uint64)):
            checked.set(super()._check(op, point, index))
        return checked.get()

    def _same(self, op: Op, point: Point, index: Value) -> Value:
        return index

    def _variable(self, op: Op, point: Point, first: Number) -> list[Variable]:
        return list(map(Variable, parts(first)))

    def _get(self, op: Op, point: Point, variables: list[Variable]) -> Number:
        return from_parts([variable.get() for variable in variables])

    def _set(self, op: Op, point: Point, variables: list[Variable], value: Number) -> None:
        for variable, part in zip(variables, parts(value), strict=True):
            variable.set(part)


def stretch_kernel(outline: Outline) -> Kernel:
    """For the processor. Its schedule gives the first point, and the most that it takes."""
    writer = Lines(outline)
    kernel = writer.kernel
    first, count = map(writer.integer, outline.schedule)
    *outer, width = writer.extents or [kernel.index(1)]
    end = lesser(first + count, math.prod(outer, start=width))
    for row in kernel.loop(first // width, ceiling(end, width)):
        point, rest, start = Point(), row, row * width
        for axis in reversed(range(len(outer))):
            point, rest = point.at(axis, rest % outer[axis]), rest // outer[axis]
        for column in kernel.loop(greater(first - start, 0), lesser(end - start, width)):
            here = point.at(len(outer), column) if writer.extents else point
            writer.lines(0, len(outline.ops), here)
    return kernel
