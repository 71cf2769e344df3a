"""Partitioning a vector loop into segments, in each of which its indices are affine.

`_loops/piecewise.py` finds the ops with breaks. Here each says how far it is to its next one.
"""

from collections.abc import Iterator, Sequence

from pullback._codegen.body import Body, Point
from pullback._codegen.language import Operand, Value, Variable, greater, lesser, select
from pullback._ir.loop_ops import CHECK
from pullback._loops.piecewise import CLAMPS, DIVISIONS

NEVER = 1 << 62


def partition(
    body: Body, breaks: Sequence[int], point: Point, axis: int, start: Operand, stop: Value
) -> Iterator[tuple[Operand, Value]]:
    """The start and the stop of each segment, for which it sets `body.segment`."""
    if not breaks:
        yield start, stop
        return
    kernel, position = body.kernel, Variable(body.kernel.index(start))
    # A check reports a bad index where it stands, since a branch may lead around it.
    hoisted = [at for at in breaks if body.ops[at].opcode is not CHECK]
    needed = body.closure([*hoisted, *(arg for at in breaks for arg in body.ops[at].args)])
    moving = (at for at in body.closure(hoisted) if body.lane_steps.get(at))
    sums = [at for at in moving if body.ops[at].applies("add", "subtract")]
    with kernel.forever():
        kernel.leave_if((first := position.get()) >= stop)
        values, length = body.run(needed, Point(point.counters).at(axis, first)), stop - first
        for at in breaks:
            length = lesser(length, _measure(body, at, values))
        for at in sums:
            length = lesser(length, _until_overflow(values[at], body.lane_steps[at]))
        body.segment = {
            at: values[at] - first * step if (step := body.lane_steps[at]) else values[at]
            for at in hoisted
        }
        yield first, (last := first + greater(length, 1))
        position.set(last)


def _until_sign_changes(x: Value, step: int) -> Value:
    """After how many steps `x < 0` stops being what it is."""
    if step >= 0:
        return select(x < 0, _divide(step - 1 - x, step), NEVER) if step else x.like(NEVER)
    return select(x < 0, NEVER, _divide(x, -step) + 1)


def _until_overflow(x: Value, step: int) -> Value:
    """After how many steps an int64 wraps round, as the user's own sums may."""
    room = (2**63 - 1) - greater(x if step > 0 else ~x, NEVER)
    return _divide(room, abs(step)) + 1


def _divide(x: Value, divisor: int) -> Value:
    return x if divisor == 1 else x // divisor


def _measure(body: Body, at: int, values: dict[int, Value]) -> Value:
    """The steps to an op's next break. Where its step does not hold, that is 1."""
    op = body.ops[at]
    x, y = values[op.args[0]], values[op.args[-1]]
    step, other = (body.lane_steps.get(arg, 0) for arg in (op.args[0], op.args[-1]))
    if op.opcode is CHECK:
        size, lowest = map(body.integer, op.attr[:2])
        to_size, to_zero, to_lowest = (
            _until_sign_changes(x - edge, step) for edge in (size, 0, lowest)
        )
        return select((x < lowest) | (x >= size), 1, lesser(lesser(to_size, to_zero), to_lowest))
    if op.applies(*DIVISIONS):
        rest = values[at] if op.applies("remainder") else x - values[at] * y
        return select(y > 0, _until_sign_changes(rest - y if step > 0 else rest, step), 1)
    below, up_to = (_until_sign_changes(x - y - more, step - other) for more in (0, 1))
    if op.applies(*CLAMPS):
        # The moving operand wins until it passes the other: from below, unless it is the greater.
        edge = up_to if op.applies("minimum") == bool(step) else below
        return select(values[at].eq(x if step else y), edge, 1)
    return (
        below if op.applies("less") else up_to if op.applies("less_equal") else lesser(below, up_to)
    )
