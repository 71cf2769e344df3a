"""The derivatives of a custom kernel, which are those of the same ops as ordinary loops."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pullback._control.branch import cond
from pullback._control.loop import while_
from pullback._control.scan import scan
from pullback._ir.data_sizes import measure
from pullback._ir.local_sizes import make_bounded
from pullback._ir.loop_ops import APPLY, ATOMIC, CHECK, CONST, IF, INDEX, LOAD, LOOP, SET, STORE
from pullback._ir.node import CONSTANT, Node, Params, Tangents, constant
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, find_bounded, greatest, surely_at_most
from pullback._primitives import arithmetic as ops
from pullback._primitives.custom_kernel import CustomKernel
from pullback._primitives.higher_order import Pullback, types_of
from pullback._primitives.indexing import check_index, gather, scatter, size_in
from pullback._primitives.masks import Mask
from pullback._primitives.opaque import Use
from pullback._primitives.views import Window, iota, reshape, slice_, update, zeros
from pullback._support.dtypes import INEXACT, int64
from pullback._transforms.autodiff import jvp, vjp_through

Values = dict[Any, Node]  # by an op's number, or by ("array" or "axis", its number)
_ON_SIZES: dict[Any, Any] = {ops.add: operator.add, ops.subtract: operator.sub}


class DifferentiableKernel(CustomKernel):
    def influence(self, active: Mask, params: Params) -> Mask:
        return tuple(dtype in INEXACT for dtype in params[0].dtypes)

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        return jvp(as_loops(inputs, params), inputs, tangents)[1]

    def pullback(
        self, inputs: list[Node], outputs: list[Node], active: Mask, params: Params
    ) -> Pullback:
        return partial(vjp_through, as_loops(inputs, params), inputs, active)


CUSTOM_KERNEL = DifferentiableKernel("kernel")


def as_loops(inputs: Sequence[Node], params: Params) -> Program:
    return Program.build(types_of(inputs), _LoopMaker(Use(*params), len(inputs)).write)


def _find_window(indices: Sequence[Node]) -> Window | None:
    """Indices that are sizes show which steps are independent."""
    starts = list(map(size_in, indices))
    return None if None in starts else tuple((start, 1, 1) for start in starts)


class _LoopMaker:
    def __init__(self, use: Use, inputs: int) -> None:
        self._use, self._ops = use, use.code.ops
        self._outputs = [("array", inputs + at) for at in range(len(use.shapes))]

    def write(self, inputs: list[Node]) -> list[Node]:
        arrays = [*inputs, *map(zeros, self._use.shapes, self._use.code.dtypes)]
        values: Values = {("array", at): x for at, x in enumerate(arrays)}
        self._run_grid(0, values)
        return [values[key] for key in self._outputs]

    def _run_grid(self, axis: int, values: Values) -> None:
        if axis == len(self._use.grid):
            return self._run(0, len(self._ops), values)
        body = partial(self._run_grid, axis + 1)
        return _count(body, values, self._outputs, ("axis", axis), 0, self._use.grid[axis])

    def _run(self, at: int, stop: int, values: Values) -> None:
        while at < stop:
            opcode, _, args, attr = self._ops[at]
            operands = [values[arg] for arg in args]
            if opcode in (IF, LOOP):
                self._run_block(at, operands, values)
            elif opcode is STORE:
                self._store(attr, operands[:-1], operands[-1], values)
            elif opcode is SET:
                values[args[0]] = operands[1]
            elif opcode is not ATOMIC:
                values[at] = self._compute(at, operands, values)
            at = attr if opcode in (IF, LOOP) else at + 1

    def _run_block(self, at: int, operands: list[Node], values: Values) -> None:
        inner = self._ops[at + 1 : self._ops[at].attr]
        changed: dict[Any, None] = {("array", x.attr): None for x in inner if x.opcode is STORE}
        changed |= {x.args[0]: None for x in inner if x.opcode is SET and x.args[0] < at}
        body, keys = partial(self._run, at + 1, self._ops[at].attr), list(changed)
        before, bounds = [values[key] for key in keys], tuple(map(size_in, operands))
        run = partial(_run_once, body, values, keys)
        if self._ops[at].opcode is IF:
            after = cond(operands[0], lambda: run(before, {}), lambda: before, values.values())
        elif None not in bounds and not find_bounded(bounds):
            return _count(body, values, keys, at, *bounds)
        else:
            _, *after = while_(
                lambda state: ops.less(state[0], operands[1]),
                lambda state: [ops.add(state[0], 1), *run(state[1:], {at: state[0]})],
                [operands[0], *before],
                values.values(),
            )
        return values.update(zip(keys, after, strict=True))

    def _list_indices(self, array: int, own: list[Node], values: Values) -> list[Node]:
        return [*(values["axis", axis] for axis in self._use.batch_axes(array)), *own]

    def _store(self, array: int, own: list[Node], new: Node, values: Values) -> None:
        x, indices = values["array", array], self._list_indices(array, own, values)
        if (window := _find_window(indices)) is None:
            values["array", array] = scatter(x, new, indices, range(x.ndim))
        else:
            values["array", array] = update(x, reshape(new, [1] * x.ndim), window)

    def _compute(self, at: int, operands: list[Node], values: Values) -> Node:
        (opcode, dtype, _, attr), use = self._ops[at], self._use
        sizes = list(map(size_in, operands))
        if opcode is APPLY:
            if attr.primitive in _ON_SIZES and dtype is int64 and None not in sizes:
                return constant(_ON_SIZES[attr.primitive](*sizes), int64)
            return attr.primitive.bind(tuple(operands), attr.params)  # type: ignore[no-any-return]
        if opcode is CHECK:
            (index,), size = sizes, use.sizes[attr.size]
            if index is not None and surely_at_most(0, index) and surely_at_most(index + 1, size):
                return constant(index, int64)
            return check_index.bind(tuple(operands), (size, use.sizes[attr.lowest], attr.failure))
        if opcode is LOAD:
            x, indices = values["array", attr], self._list_indices(attr, operands, values)
            window = _find_window(indices)
            return (
                gather(x, indices, range(x.ndim))
                if window is None
                else reshape(slice_(x, window), ())
            )
        if opcode is CONST:
            return CONSTANT.bind((), (attr, dtype, ()))
        if opcode is INDEX and attr.is_size:
            return constant(use.sizes[attr.number], int64)
        return values["axis", len(use.grid) + attr.number] if opcode is INDEX else operands[0]


def _run_once(
    body: Callable[[Values], None], values: Values, keys: list[Any], carry: list[Node], own: Values
) -> list[Node]:
    body(inner := values | dict(zip(keys, carry, strict=True)) | own)
    return [inner[key] for key in keys]


def _count(
    body: Callable[[Values], None], values: Values, keys: list[Any], key: Any, first: Dim, stop: Dim
) -> None:
    """A loop that changes the values at `keys`, with its index at `key`."""
    if (count := greatest(stop - first, 0)) == 0:
        return
    counter = make_bounded("step", stop - first - 1)

    def run_step(carry: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        measure(rows[0], counter.size)
        return _run_once(
            body, values, keys, carry, {key: constant(first + counter.size, int64)}
        ), []

    before = [values[x] for x in keys]
    after, _ = scan(run_step, before, [iota(count)], values.values(), count, False, counter)
    values.update(zip(keys, after, strict=True))
