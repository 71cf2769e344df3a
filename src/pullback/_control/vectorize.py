"""Loop vectorisation: a counted loop whose steps are independent becomes operations on tensors.

Those get SIMD, threads, GEMM and cheap derivatives as any others do. A carry may be updated in
windows that move with the counter, or be a reduction, whose terms are then added in another order.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._control.branch import COND, merge_branches
from pullback._control.dependence import find_outer, list_touches, never_meet
from pullback._ir.data_sizes import find_names, measure
from pullback._ir.local_sizes import bound_hint
from pullback._ir.node import CONSTANT, Node, Step, constant, results
from pullback._ir.program import Program, inner_programs, replay
from pullback._ir.sizes import Dim, Name, at_most, divide_sizes, names_in
from pullback._primitives.arithmetic import (
    add,
    cast,
    maximum,
    minimum,
    multiply,
    negative,
    subtract,
    where,
)
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.higher_order import inline_calls, may_fail, origins
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.reductions import Reduce, identity, max_, min_, prod, sum_
from pullback._primitives.views import (
    Window,
    broadcast,
    iota,
    move_axis,
    narrow,
    reshape,
    slice_,
    update,
    with_batch,
)
from pullback._primitives.windows import windows
from pullback._support.dtypes import KIND

MAX_ELEMENTS = 1 << 20  # of an intermediate for all steps, unless an input is as large
_REDUCTIONS = {add: sum_, subtract: sum_, multiply: prod, maximum: max_, minimum: min_}


class _Sequential(Exception):  # noqa: N818 (it is an answer, not an error)
    """The loop has to run step by step."""


class _PerStep(NamedTuple):
    """A value at every step. If it `varies`, the steps are its first axis."""

    node: Node
    varies: bool


class _Running(NamedTuple):
    """The value of an accumulator: what it was, combined with this step's `term`, if any."""

    cell: Any
    reduce: Reduce | None = None
    term: _PerStep | None = None


class _Version(NamedTuple):
    """A carry after some updates. `cells` are its accumulators, by their windows."""

    carry: int
    node: Node
    cells: dict[Window, _Running]


def vectorize(
    body: Program, init: Sequence[Node], fixed: Sequence[Node], counter: Name, count: Dim
) -> list[Node] | None:
    """The loop's results, if that is possible. `body` takes the carry, the counter and `fixed`."""
    try:
        return _Vectorizer(_flatten(body), init, fixed, counter, count).run()
    except _Sequential:
        return None


def _flatten(program: Program) -> Program:
    """Without calls and branches."""

    def rule(step: Step, operands: list[Node]) -> Any:
        if step.op is not COND:
            return replay(step, operands)
        yes, no = map(_flatten, step.params)
        if yes.bound or no.bound or any(x.dtype is None for x in (*yes.steps, *no.steps)):
            raise _Sequential
        return merge_branches(operands[0], operands[1:], yes, no)

    program = inline_calls(program)
    if any(inner_programs(step.params) and step.op is not COND for step in program.steps):
        raise _Sequential
    if not any(step.op is COND for step in program.steps):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))


class _Vectorizer:
    def __init__(
        self, body: Program, init: Sequence[Node], fixed: Sequence[Node], counter: Name, count: Dim
    ) -> None:
        self._body, self._init, self._fixed = body, init, fixed
        self._counter, self._count = counter, count
        self._has_steps = bool(at_most(1, count))
        if body.bound - {counter} or (may_fail(body) and not self._has_steps):
            raise _Sequential
        self._check_memory()

    def _check_memory(self) -> None:
        """A short chain into a reduction needs none. Anything else may."""
        body, first = self._body, len(self._body.inputs)
        readers = Counter(x for step in body.steps for x in set(step.inputs))
        depth = dict.fromkeys(body.outputs, 0)  # before a reduction, through elementwise steps
        limit = max(MAX_ELEMENTS, *(2 * bound_hint(math.prod(shape)) for shape, _ in body.inputs))
        for index, step in reversed(list(enumerate(body.steps, first))):
            is_fused = readers[index] <= 1 and depth.get(index, math.inf) <= 4
            if isinstance(step.op, Reduce) or (
                step.op is update and self._counter not in find_names(step)
            ):
                depth.update(dict.fromkeys(step.inputs, 0))
            elif is_fused and (isinstance(step.op, Elementwise) or step.op.view):
                depth.update(dict.fromkeys(step.inputs, depth[index] + (not step.op.view)))
                continue
            is_new = step.dtype is not None and not step.op.view and not step.op.overwrites
            if is_new and step.shape and bound_hint(self._count * math.prod(step.shape)) > limit:
                raise _Sequential

    def run(self) -> list[Node]:
        body = self._body
        carry = [self._start(at) for at in range(len(self._init))]
        inputs = [
            *carry,
            _PerStep(iota(self._count), True),
            *(_PerStep(x, False) for x in self._fixed),
        ]
        return [self._finish(at, x) for at, x in enumerate(body.interpret(inputs, self._rule))]

    def _start(self, at: int) -> Any:
        body, node = self._body, self._init[at]
        if body.outputs[at] == at:
            return _PerStep(node, False)
        if origins(body)[at] != at:
            return _Running(at)
        touches, outer = list(list_touches(body, at)), find_outer(body, self._counter)
        cells: dict[Window, _Running] = {}
        for written in {x.window: x for x in touches if x.writes}.values():
            if written.step is None:
                raise _Sequential
            others = {x.window for x in touches}
            if self._counter not in names_in(written.window):
                cells[written.window] = _Running((at, written.window))
                others.remove(written.window)
            if not all(
                never_meet(written.window, x, self._counter, outer, written.window in cells)
                for x in others
            ):
                raise _Sequential
        if any(x.step is None and x.window in cells for x in touches):
            raise _Sequential
        return _Version(at, node, cells)

    def _finish(self, at: int, value: Any) -> Node:
        if type(value) is _Version and value.carry == at:
            node = value.node
            for window, running in value.cells.items():
                node = update(node, self._fold(slice_(node, window), running), window)
            return node
        if type(value) is _Running and value.cell == at:
            return self._fold(self._init[at], value)
        if type(value) is not _PerStep or not (self._has_steps or self._body.outputs[at] == at):
            raise _Sequential
        last = narrow(value.node, 0, self._count - 1, 1) if value.varies else value.node
        return reshape(last, self._init[at].shape)

    def _fold(self, before: Node, running: _Running) -> Node:
        if running.reduce is None or running.term is None:
            return before
        terms = reshape(with_batch(*running.term, self._count), (self._count, *before.shape))
        total: Node = running.reduce.combine(before, running.reduce(terms, [0]))
        return total

    def _rule(self, step: Step, operands: list[Any]) -> Any:
        if step.op is measure:
            return None
        shapes = [step.shape] if step.dtype is not None else [shape for shape, _ in step.shape]
        if self._counter in names_in(tuple(shapes)) or getattr(step.op, "on_host", False):
            raise _Sequential
        if operands and type(version := operands[0]) is _Version:
            if step.op is update:
                return self._write(version, operands[1], step.params[0])
            if step.op is slice_ and step.params[0] in version.cells:
                return version.cells[step.params[0]]
            operands[0] = _PerStep(version.node, False)
        if any(type(x) is _Running for x in operands):
            return self._accumulate(step, operands)
        if any(type(x) is not _PerStep for x in operands):
            raise _Sequential
        if self._counter in names_in(step.params):
            return _PerStep(self._follow_counter(step, operands), True)
        return self._apply(step.op, operands, step.params)

    def _apply(self, op: Any, operands: Sequence[_PerStep], params: Any = ()) -> Any:
        nodes, marks = [x.node for x in operands], [x.varies for x in operands]
        node = op.batch(nodes, marks, params) if any(marks) else op.bind(tuple(nodes), params)
        if node.dtype is None:
            return [_PerStep(x, any(marks)) for x in results(node)]
        return _PerStep(node, any(marks))

    def _split(self, size: Dim) -> tuple[Dim, Dim]:
        """A size as its value at the first step, and what each step adds."""
        step, first = divide_sizes(size, self._counter.size)
        if self._counter in names_in((step, first)):
            raise _Sequential
        return first, step

    def _follow_counter(self, step: Step, operands: list[_PerStep]) -> Node:
        if step.op is CONSTANT:
            return cast(iota(self._count, *self._split(step.params[0])), step.dtype)
        if step.op is iota:
            count, start, stride = step.params
            return self._list_places([(start, stride, count)])[0]
        if step.op is not slice_ or operands[0].varies:
            raise _Sequential
        x, window = operands[0].node, step.params[0]
        if (found := self._find_moving_axis(window)) is not None:
            axis, first, stride = found
            (_, gap, size), count = window[axis], self._count
            if size == 1:
                part = slice_(x, (*window[:axis], (first, stride, count), *window[axis + 1 :]))
                return reshape(move_axis(part, axis, 0), (count, *step.shape))
            if stride > 0 and gap > 0 and self._has_steps:
                rest = first, 1, x.shape[axis] - first
                part = slice_(x, (*window[:axis], rest, *window[axis + 1 :]))
                return move_axis(windows(part, axis, count, stride, size, gap), axis, 0)
        shape = (self._count, *step.shape)
        return broadcast(gather(x, self._list_places(window), range(x.ndim)), shape)

    def _find_moving_axis(self, window: Window) -> tuple[int, Dim, int] | None:
        moving = [at for at, (start, _, _) in enumerate(window) if self._counter in names_in(start)]
        first, stride = self._split(window[moving[0]][0])
        return (moving[0], first, stride) if len(moving) == 1 and type(stride) is int else None

    def _list_places(self, window: Sequence[tuple[Dim, Dim, Dim]]) -> list[Node]:
        """For each axis, the indices of a window at each step."""
        places = []
        for axis, (start, gap, size) in enumerate(window):
            (first, stride), units = self._split(start), [1] * len(window)
            own = reshape(iota(size, first, gap), (1, *units[:axis], size, *units[axis + 1 :]))
            if stride != 0:
                steps = reshape(
                    iota(self._count, first * (size == 1), stride), (self._count, *units)
                )
                own = steps if size == 1 else add(steps, own)
            places.append(own)
        return places

    def _write(self, version: _Version, new: Any, window: Window) -> _Version:
        if window in version.cells:
            if type(new) is not _Running or new.cell != (version.carry, window):
                raise _Sequential
            return version._replace(cells=version.cells | {window: new})
        if type(new) is not _PerStep:
            raise _Sequential
        x, values = version.node, with_batch(*new, self._count)
        found = self._find_moving_axis(window)
        if found is None or window[found[0]][2] != 1:
            return version._replace(
                node=scatter(x, values, self._list_places(window), range(x.ndim))
            )
        axis, first, stride = found
        window = (*window[:axis], (first, stride, self._count), *window[axis + 1 :])
        values = reshape(values, (*values.shape[: axis + 1], *values.shape[axis + 2 :]))
        return version._replace(node=update(x, move_axis(values, 0, axis), window))

    def _accumulate(self, step: Step, operands: list[Any]) -> _Running:
        op, running = step.op, [x for x in operands if type(x) is _Running]
        first, kinds = running[0], [type(x) for x in operands]
        if op is reshape:
            return first._replace(term=first.term and self._apply(op, [first.term], step.params))
        if (
            op is where
            and kinds == [_PerStep, _Running, _Running]
            and running[1].cell == first.cell
        ):
            (reduce, *others) = {x.reduce for x in running} - {None} or {None}
            if reduce is None or others:
                raise _Sequential
            nothing = _PerStep(constant(identity(reduce.combine, step.dtype), step.dtype), False)
            term = self._apply(where, [operands[0], *(x.term or nothing for x in running)])
        else:
            reduce = _REDUCTIONS.get(op)  # type: ignore[call-overload]
            is_plain = _PerStep in kinds and (op is not subtract or kinds[0] is _Running)
            if (
                reduce is None
                or first.reduce not in (None, reduce)
                or not is_plain
                or KIND[step.dtype] == "b"
            ):
                raise _Sequential
            term = operands[kinds.index(_PerStep)]
            if first.term or op is subtract:
                term = (
                    self._apply(op, [first.term, term])
                    if first.term
                    else self._apply(negative, [term])
                )
        size = (
            self._init[first.cell].size
            if type(first.cell) is int
            else math.prod(n for _, _, n in first.cell[1])
        )
        if math.prod(step.shape) != size:  # the accumulator itself was broadcast
            raise _Sequential
        return _Running(first.cell, reduce, self._apply(broadcast, [term], (step.shape,)))
