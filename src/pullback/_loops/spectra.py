"""Eigenvalues and singular values come from the whole decomposition, where that is needed too."""

from typing import Any

from pullback._ir.node import Node, Step
from pullback._ir.program import Program, replay
from pullback._primitives.linalg.decompositions import EIGH, SVD

# The parameters for values alone, those for vectors too, and which result then has the values.
_MODES: dict[Any, Any] = {SVD: (("values",), ("reduced",), 1), EIGH: ((False,), (True,), 0)}


def share_decompositions(program: Program) -> Program:
    """As for a function of the values and its gradient. `program` has had CSE."""
    calls = {(x.op, x.params, x.inputs) for x in program.steps if x.op in _MODES}
    shared = {
        (op, x) for op, _, x in calls if all((op, mode, x) in calls for mode in _MODES[op][:2])
    }
    made: dict[Any, list[Node]] = {}

    def rule(step: Step, operands: list[Node]) -> Any:
        if (key := (step.op, step.inputs)) not in shared or step.params not in _MODES[step.op][:2]:
            return replay(step, operands)
        _, whole, place = _MODES[step.op]
        results = made.get(key) or made.setdefault(
            key, replay(step._replace(params=whole), operands)
        )
        return results if step.params == whole else [results[place], results[-1]]

    return (
        Program.build(program.inputs, lambda xs: program.interpret(xs, rule)) if shared else program
    )
