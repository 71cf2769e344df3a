"""Chains of in-place updates, and how one is made conditional at the cost of its own size."""

from collections.abc import Iterator
from typing import Any

from pullback._ir.node import PICK, Node, Step, constant
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._primitives.arithmetic import add, bitwise_invert, where
from pullback._primitives.higher_order import HigherOrder
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.reductions import identity
from pullback._primitives.views import broadcast, slice_, update
from pullback._support.dtypes import KIND

MIN_IN_PLACE = 17  # elements. A smaller tensor is selected whole, and saved whole


def walk_chain(program: Program, at: int) -> Iterator[tuple[int, Step, int | None, int]]:
    """The steps that lead to an output from its origin, last first.

    Each comes with the value that it gives, which of its results that is if it is a loop or a
    branch, and the value that it overwrites.
    """
    first, value = len(program.inputs), program.outputs[at]
    while value >= first:
        step, result = program.steps[value - first], None
        if step.op is PICK:
            step, (result,) = program.steps[step.inputs[0] - first], step.params
        assert result is None or isinstance(step.op, HigherOrder)
        base = step.inputs[0 if result is None else step.op.origins(step.params)[result]]  # type: ignore[attr-defined]
        yield value, step, result, base
        value = base


def read_place(write: Node | Step, x: Node, indices: list[Node]) -> Node:
    """The elements of `x` where an update or a scatter writes."""
    return slice_(x, *write.params) if write.op is update else gather(x, indices, write.params[0])


def write_if(test: Node, write: Node | Step, operands: list[Node]) -> Node:
    """An update or a scatter that leaves the elements alone where `test` is false."""
    x, new, *indices = operands
    test = read_place(write, broadcast(test, x.shape), indices) if test.shape else test
    if write.op is scatter and (combine := write.params[1]):
        nothing = -0.0 if combine is add and KIND[x.dtype] == "f" else identity(combine, x.dtype)
        other = constant(nothing, x.dtype)
    else:
        other = read_place(write, x, indices)
    return write.op.bind((x, where(test, new, other), *indices), write.params)


def _list_versions(x: Node) -> list[Node]:
    versions = [x]
    while versions[-1].op.overwrites:
        versions.append(versions[-1].inputs[0])
    return versions


def _select_writes(test: Node, yes: Node, no: Node) -> Node | None:
    """`where(test, yes, no)`, if those are updates of one tensor."""
    sides = _list_versions(yes), _list_versions(no)
    if (x := next((x for x in sides[0] if x in sides[1]), None)) is None:
        return None
    chains = [side[: side.index(x)] for side in sides]
    for holds, chain in zip((test, bitwise_invert(test)), chains, strict=True):
        for write in reversed(chain):
            x = write_if(holds, write, [x, *write.inputs[1:]])
    return x


@memoize_on_program
def select_in_place(program: Program) -> Program:
    """`program`, in which a `where` between versions of a tensor only touches what differs."""
    first = len(program.inputs)

    def is_update(value: int) -> bool:
        return value >= first and program.steps[value - first].op.overwrites

    def rule(step: Step, operands: list[Node]) -> Any:
        selects = step.op is where and operands[1].shape == operands[2].shape == step.shape
        return (selects and _select_writes(*operands)) or replay(step, operands)

    if not any(step.op is where and any(map(is_update, step.inputs)) for step in program.steps):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))
