"""A large matrix times its own transpose: panels from the diagonal on, and their mirror image."""

from typing import Any

from pullback._ir.node import Node, Step
from pullback._ir.program import Program, replay
from pullback._loops import tuning
from pullback._primitives.contraction import matmul
from pullback._primitives.views import blank, narrow, permute, update


def _is_gram(program: Program, step: Step) -> bool:
    if step.op is not matmul or len(step.shape) != 2:
        return False
    sizes, first = program.types[step.inputs[0]][0], len(program.inputs)
    if not all(type(size) is int and size >= tuning.MIN_GRAM for size in sizes):
        return False
    transposes = (
        (program.steps[a - first], b) for a, b in (step.inputs, step.inputs[::-1]) if a >= first
    )
    return any(x.op is permute and x.inputs[0] == other for x, other in transposes)


def _multiply_panels(a: Node, b: Node) -> Node:
    size = a.shape[0]
    result, height = blank((size, size), a.dtype), -(-size // tuning.GRAM_PANELS)
    for top in range(0, size, height):
        rows, columns = min(height, size - top), size - top
        panel = matmul(narrow(a, 0, top, rows), narrow(b, 1, top, columns))
        result = update(result, panel, ((top, 1, rows), (top, 1, columns)))
        if rest := columns - rows:
            mirror = permute(narrow(panel, 1, rows, rest), (1, 0))
            result = update(result, mirror, ((top + rows, 1, rest), (top, 1, rows)))
    return result


def use_symmetry(program: Program) -> Program:
    def rule(step: Step, operands: list[Node]) -> Any:
        return _multiply_panels(*operands) if _is_gram(program, step) else replay(step, operands)

    if not any(_is_gram(program, step) for step in program.steps):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))
