"""If-conversion: a short branch on scalars runs both ways, and selects."""

from typing import Any

from pullback._control.branch import COND, merge_branches
from pullback._control.predication import choose_masked
from pullback._ir.node import CONSTANT, PICK, Node, Step
from pullback._ir.program import Program, replay
from pullback._loops import tuning
from pullback._loops.cost import function_cost
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.views import update


def _count_cost(branch: Program, step: Step) -> float:
    if step.op is update:
        return 3 if set(branch.types[step.inputs[1]][0]) == {1} else float("inf")
    if step.op is CONSTANT or (step.op.view and step.op is not PICK):
        return 0
    is_scalar = isinstance(step.op, Elementwise) and not step.shape
    return function_cost(step.op.name, step.dtype, step.params) if is_scalar else float("inf")


def _is_cheap(step: Step) -> bool:
    """Whether running both sides costs less than a branch that is mispredicted."""
    if step.op is not COND:
        return False
    masked = choose_masked(step.params[0], COND.origins(step.params))
    if any(shape and not in_place for (shape, _), in_place in zip(step.shape, masked, strict=True)):
        return False
    costs = (_count_cost(branch, x) for branch in step.params for x in branch.steps)
    return sum(costs) <= tuning.MISPREDICTION


def convert_branches(program: Program) -> Program:
    def rule(step: Step, operands: list[Node]) -> Any:
        if _is_cheap(step):
            return merge_branches(operands[0], operands[1:], *step.params)
        return replay(step, operands)

    if not any(map(_is_cheap, program.steps)):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))
