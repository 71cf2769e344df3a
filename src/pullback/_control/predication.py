"""Predication: running a program whether or not it is wanted, and harmlessly where it is not.

That is how a batch takes a branch, or goes on with a loop that some of its elements have left.
"""

import math
from typing import Any

from pullback._control.custom import Checkpoint
from pullback._control.flow import ControlFlow
from pullback._control.updates import MIN_IN_PLACE, walk_chain, write_if
from pullback._ir.node import CONSTANT, Node, Step
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.sizes import size_hint
from pullback._primitives.arithmetic import bitwise_and, where
from pullback._primitives.contraction import matmul
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import HigherOrder, Origins, inline_calls
from pullback._primitives.indexing import check_index, gather, scatter, stand_in
from pullback._primitives.masks import Mask
from pullback._primitives.views import iota
from pullback._support.dtypes import bool_


@memoize_on_program
def is_delicate(program: Program) -> bool:
    """Whether running it where it is not wanted could raise, hang or spoil a gradient."""
    return any(
        s.op in (check_index, gather, scatter, matmul) or isinstance(s.op, HigherOrder | ExternCall)
        for s in program.all_steps()
    )


def choose_masked(program: Program, origins: Origins) -> Mask:
    """The outputs that had better be updated conditionally than selected afterwards."""
    sizes = (size_hint(math.prod(shape)) for shape, _ in program.results)
    return tuple(
        origin is not None and origins.index(origin) == at and size >= MIN_IN_PLACE
        for at, (origin, size) in enumerate(zip(origins, sizes, strict=True))
    )


@memoize_on_program
def predicate(program: Program, masked: Mask, in_batch: bool) -> Program:
    """`program` with a last input, `live`. Where that is false, the `masked` outputs are their
    origins, and the others are anything.

    If it is to run `in_batch`, some element must be live, and lends the others its operands.
    """
    program, chains = inline_calls(program), set[tuple[int, int | None]]()
    for at in (at for at, wanted in enumerate(masked) if wanted):
        chains.update((id(step), result) for _, step, result, _ in walk_chain(program, at))

    def body(inputs: list[Node]) -> Any:
        live = inputs.pop()

        def make_valid(index: Node) -> Node:
            if index.op in (check_index, CONSTANT, iota):
                return index
            return stand_in(live, index) if in_batch else where(live, index, 0)

        def rule(step: Step, operands: list[Node]) -> Any:
            op = step.op
            if step.dtype is None:
                own = tuple((id(step), at) in chains for at in range(len(step.shape)))
                return _predicate_call(step, operands, live, own, in_batch)
            if op is check_index:
                operands = [stand_in(live, *operands) if in_batch else where(live, *operands, 0)]
            elif op in (gather, scatter):
                count = len(step.params[0])
                operands[-count:] = map(make_valid, operands[-count:])
            elif op is matmul and in_batch:
                operands = [stand_in(live, x) for x in operands]
            return (
                write_if(live, step, operands)
                if (id(step), None) in chains
                else replay(step, operands)
            )

        return program.interpret(inputs, rule)

    return Program.build([*program.inputs, ((), bool_)], body)


def _predicate_call(
    step: Step, operands: list[Node], live: Node, masked: Mask, in_batch: bool
) -> list[Node]:
    if isinstance(step.op, ControlFlow) and not step.op.binds(step.params):
        return step.op.predicate(live, operands, masked, step.params, in_batch)
    if isinstance(step.op, Checkpoint) and not step.op.binds(step.params):
        return emit(step.op, [*operands, live], predicate(step.params[0], masked, in_batch))
    given = [stand_in(live, x) for x in operands]
    if (gate := getattr(step.op, "gate", None)) is not None:
        given = [bitwise_and(live, x) if at == gate else x for at, x in enumerate(operands)]
    results: list[Node] = replay(step, given)
    for at in (at for at, wanted in enumerate(masked) if wanted):
        results[at] = where(live, results[at], operands[step.op.origins(step.params)[at]])  # type: ignore[attr-defined]
    return results
