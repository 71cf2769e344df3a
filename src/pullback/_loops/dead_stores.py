"""Dead store elimination: an update that a later one overwrites passes its value on instead.

The adjoint of `x[w] = f(x[w])` clears the window, and then adds each term to it. With this pass,
that is one loop over the window.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from pullback._ir.node import Node, Step
from pullback._ir.program import Program, replay
from pullback._loops import tuning
from pullback._primitives.views import Window, are_apart, flip, slice_, update


class _Delayed(NamedTuple):
    """A tensor, and the values that are not yet written to it, by their forward windows."""

    node: Node
    values: dict[Window, Node]


def _is_backward(step: Any) -> bool:
    return type(step) is int and step < 0


def _forward(window: Window) -> Window:
    """The same elements, in rising order."""
    return tuple(
        (start + step * (count - 1), -step, count) if _is_backward(step) else (start, step, count)
        for start, step, count in window
    )


def _orient(x: Node, window: Window) -> Node:
    for axis in (axis for axis, (_, step, _) in enumerate(window) if _is_backward(step)):
        x = flip(x, axis)
    return x


def _find_dead(program: Program) -> set[int]:
    """The ids of updates whose window is only read whole until it is written again."""
    first, readers = len(program.inputs), defaultdict(list)
    for index, step in enumerate(program.steps, first):
        for at, x in enumerate(step.inputs):
            readers[x].append((index, step, at))

    def is_dead(version: int, window: Window) -> bool:
        for _ in range(tuning.MAX_PIECES):
            uses = readers[version]
            if version in program.outputs or any(
                at or x.op not in (slice_, update) for _, x, at in uses
            ):
                return False
            others = (x.params[0] for _, x, _ in uses if _forward(x.params[0]) != window)
            writes = [(index, x) for index, x, _ in uses if x.op is update]
            if len(writes) != 1 or not all(are_apart(x, window) for x in others):
                return False
            if _forward(writes[0][1].params[0]) == window:
                return True
            version = writes[0][0]
        return False

    updates = ((index, x) for index, x in enumerate(program.steps, first) if x.op is update)
    return {id(x) for index, x in updates if is_dead(index, _forward(x.params[0]))}


def remove_dead_stores(program: Program) -> Program:
    if not (dead := _find_dead(program)):
        return program

    def rule(step: Step, operands: list[Any]) -> Any:
        if step.op is not slice_ and step.op is not update:
            return replay(step, operands)
        x, values = operands[0] if type(operands[0]) is _Delayed else (operands[0], {})
        window = _forward(step.params[0])
        if step.op is slice_:
            return _orient(values[window], *step.params) if window in values else replay(step, [x])
        values = {other: value for other, value in values.items() if other != window}
        if id(step) in dead:
            values[window] = _orient(operands[1], *step.params)
        else:
            x = replay(step, [x, operands[1]])
        return _Delayed(x, values) if values else x

    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))
