"""Counted loops, as the CPU runs scans. The counter is a local size, so indices are affine."""

from collections.abc import Sequence
from typing import Any

from pullback._control.branch import COND
from pullback._control.dependence import are_independent
from pullback._control.scan import SCAN
from pullback._ir.data_sizes import measure
from pullback._ir.local_sizes import find_local, make_bounded
from pullback._ir.node import Node, Params, Step, constant
from pullback._ir.program import Program, emit, fill_sizes, replay
from pullback._ir.sizes import Dim, Name, greatest, least, names_in, substitute
from pullback._primitives.higher_order import (
    HigherOrder,
    Origins,
    enclose,
    find_carry_origins,
    types_of,
)
from pullback._primitives.indexing import size_in
from pullback._primitives.masks import cut
from pullback._primitives.views import (
    Window,
    along,
    are_apart,
    blank,
    iota,
    reshape,
    slice_,
    update,
)
from pullback._support.dtypes import int64


class Repeat(HigherOrder):
    """Parameters: the body, the number of steps, the counter, and whether steps may run at once.

    The body takes the carry and then the other inputs.
    """

    def hides(self, params: Params) -> frozenset[Name]:
        return names_in(params[2])

    def origins(self, params: Params) -> Origins:
        return find_carry_origins(params[0], len(params[0].outputs))


REPEAT = Repeat("repeat")


def find_carried(node: Node) -> list[int | None]:
    """For each result of a loop or branch, the input whose memory it starts from, if any."""
    if node.op is not COND:
        return list(range(len(node.shape))) if isinstance(node.op, HigherOrder) else []
    found = COND.origins(node.params)
    return [x if found.index(x) == at else None for at, x in enumerate(found)]


def count_loops(program: Program) -> Program:
    """`program` with each scan as a counted loop, and the sizes found inside as local ones."""
    if not any(isinstance(x.op, HigherOrder) or x.op is measure for x in program.steps):
        return program
    return Program.build(program.inputs, lambda inputs: _copy(program, inputs, {}))


def _copy(program: Program, inputs: Sequence[Node], outer: dict[Name, Dim]) -> list[Node]:
    sizes, first = dict(outer), len(program.inputs)
    counts = {x.params[0].atom: x.inputs[0] for x in program.steps if x.op is measure}
    for name in sorted(counts, key=lambda name: name.serial):
        known = size_in(inputs[counts[name]]) if counts[name] < first else None
        most = substitute(name.most[0], sizes)
        sizes[name] = make_bounded(name.text, most, True).size if known is None else known
        if known is not None:
            del counts[name]

    def rule(step: Step, operands: list[Node]) -> Any:
        if step.op is measure and step.params[0].atom not in counts:
            return None
        if step.op is SCAN:
            return _count(step, operands, sizes)
        if isinstance(step.op, HigherOrder):
            return emit(step.op, operands, *(_copy_inner(x, sizes) for x in step.params))
        return replay(fill_sizes(step, sizes) if sizes else step, operands)

    outputs: list[Node] = program.interpret(inputs, rule)
    return outputs


def _copy_inner(program: Program, sizes: dict[Name, Dim]) -> Program:
    return Program.build(substitute(program.inputs, sizes), lambda xs: _copy(program, xs, sizes))


def _count(step: Step, operands: list[Node], sizes: dict[Name, Dim]) -> list[Node]:
    (body, carried, scanned, length, reverse), types = step.params, substitute(step.shape, sizes)
    (init, xs, fixed), length = cut(operands, carried, scanned), substitute(length, sizes)
    stacks = [blank(*type_) for type_ in types[carried:]]
    if length == 0:
        return init + stacks
    counter = make_bounded("step", length - 1, True).size
    index = length - 1 - counter if reverse else counter

    def take_row(x: Node) -> Node:
        if x.op is iota:
            return constant(x.params[1] + x.params[2] * index, int64)
        return reshape(slice_(x, along(x.shape, 0, index, 1)), x.shape[1:])

    def run_step(nodes: list[Node]) -> list[Node]:
        carry, ys = cut(_copy(body, [*nodes[:carried], *map(take_row, xs), *fixed], sizes), carried)
        rows = zip(nodes[carried:], ys, strict=True)
        return carry + [
            update(x, reshape(y, (1, *y.shape)), along(x.shape, 0, index, 1)) for x, y in rows
        ]

    (program,), used = enclose(types, [*xs, *fixed], run_step)
    return emit(REPEAT, [*init, *stacks, *used], program, length, counter, False)


def finish_loop(body: Program, operands: list[Node], count: Dim, counter: Dim) -> list[Node]:
    """The counted loop of a body that is simplified."""
    carried = len(body.outputs)
    if are_independent(body, counter.atom):
        return emit(REPEAT, operands, body, count, counter, True)
    init, fixed = cut(operands, carried)
    passed = _find_passed_on(body, counter.atom)
    if not passed:
        return emit(REPEAT, operands, body, count, counter, False)
    first = [_read_first(init[at], body, read, counter.atom) for read, (at, _) in passed.items()]

    def run_step(nodes: list[Node]) -> list[Node]:
        carry, held, others = cut(nodes, carried, len(passed))
        values, given = [*carry, *others], dict(zip(passed, held, strict=True))

        def rule(step: Step, operands: list[Node]) -> Any:
            return given.get(id(step)) or replay(step, operands)

        return body.interpret(values, rule, [*body.outputs, *(new for _, new in passed.values())])  # type: ignore[no-any-return]

    program = Program.build(types_of([*init, *first, *fixed]), run_step)
    return emit(REPEAT, [*init, *first, *fixed], program, count, counter, False)[:carried]


def _find_passed_on(body: Program, counter: Name) -> dict[int, tuple[int, int]]:
    """Scalar replacement: the reads of an element that the step before wrote, by their steps' ids.

    Each has the number of the carry, and of the value that was written. Passing that on in a
    register spares a recurrence the wait for memory.
    """
    first, found = len(body.inputs), {}
    for at, value in enumerate(body.outputs):
        versions, writes = [value], list[Step]()
        while versions[0] >= first and (step := body.steps[versions[0] - first]).op is update:
            versions.insert(0, step.inputs[0])
            writes.insert(0, step)
        if versions[0] != at or not writes or find_local(body.inputs[at][0]):
            continue
        for read in body.steps:
            if read.op is slice_ and read.inputs[0] in versions and set(read.shape) == {1}:
                earlier = writes[: versions.index(read.inputs[0])]
                if not names_in(read.params) & body.bound and not _find_last(
                    earlier, read.params[0]
                ):
                    following = substitute(read.params[0], {counter: counter.size + 1})
                    if (write := _find_last(writes, following)) and write.params[0] == following:
                        found[id(read)] = at, write.inputs[1]
    return found


def _find_last(writes: Sequence[Step], window: Window) -> Step | None:
    """The last write that may touch the window."""
    return next((x for x in reversed(writes) if not are_apart(x.params[0], window)), None)


def _read_first(x: Node, body: Program, read: int, counter: Name) -> Node:
    """What the first step reads. If there is no step, that may lie outside, and so is clamped."""
    window = substitute(next(s for s in body.steps if id(s) == read).params[0], {counter: 0})
    pairs = zip(window, x.shape, strict=True)
    return slice_(x, [(least(greatest(start, 0), size - 1), 1, 1) for (start, _, _), size in pairs])
