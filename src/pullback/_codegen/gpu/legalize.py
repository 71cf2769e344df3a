"""What a program needs before a GPU can run it, where threads write in no set order."""

from collections.abc import Callable
from typing import Any

from pullback._codegen.gpu.attention import fits
from pullback._control.attention import FlashAttention
from pullback._ir.node import Node, Step
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._loops.machine import Machine
from pullback._loops.simplify import expand, scans_as_while_loops
from pullback._primitives.extern import DecomposableCall
from pullback._primitives.indexing import gather, last_turns, may_repeat, scatter
from pullback._primitives.views import reshape, without


@memoize_on_program
def legalize(program: Program, machine: Machine, replace: Callable[..., Any]) -> Program:
    """`replace` may give other nodes for a step and its operands."""

    def rule(step: Step, operands: list[Node]) -> Any:
        if (replacement := replace(step, operands)) is not None:
            return replacement
        if isinstance(step.op, DecomposableCall):
            return step.op.decompose(operands, step.params)
        if isinstance(step.op, FlashAttention):
            queries, _, values = operands[:3]
            if not fits(queries.shape[-1], values.shape[-1], values.dtype, machine.shared_bytes):
                return step.op.definition(operands, *step.params)
        if step.op is scatter and step.params[1] is None and operands[1].size:
            operands[1] = _find_winners(*operands, axes=step.params[0])
        params = (legalize(x, machine, replace) if type(x) is Program else x for x in step.params)
        return replay(step._replace(params=tuple(params)), operands)

    whole = scans_as_while_loops(expand(program))
    return Program.build(whole.inputs, lambda inputs: whole.interpret(inputs, rule))


def _find_winners(x: Node, new: Node, *indices: Node, axes: tuple[int, ...]) -> Node:
    """Each write takes the value of the last one to its place, so their order does not matter."""
    if not may_repeat(indices):
        return new
    last = last_turns(x, indices, axes)
    return gather(reshape(new, (last.size, *without(x.shape, axes))), [last], [0])
