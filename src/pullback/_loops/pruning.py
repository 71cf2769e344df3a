"""Dead code elimination through loops and branches, each of whose bodies is then rewritten."""

from collections.abc import Callable
from typing import Any

from pullback._control.branch import COND
from pullback._control.loop import WHILE, loop_on_first_carry
from pullback._ir.data_sizes import find_names
from pullback._ir.node import PICK, Node, Step
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.sizes import Name
from pullback._loops.counted import REPEAT, finish_loop
from pullback._primitives.higher_order import HigherOrder
from pullback._primitives.masks import Mask, either, find_fixed_point, select_masked, spread
from pullback._primitives.views import zeros

Rewrite = Callable[[Program], Program]


@memoize_on_program
def _needs(program: Program, wanted: Mask) -> tuple[Mask, dict[int, Mask]]:
    """Which inputs the wanted outputs need, and which results of each loop and branch."""
    count, names = len(program.inputs), set[Name]()
    steps = list(enumerate(program.steps, count))
    live, results = set(select_masked(program.outputs, wanted)), dict[int, Mask]()
    picked: set[tuple[int, int]] = set()
    while True:
        for index, step in reversed(steps):
            if index not in live:
                continue
            names |= find_names(step) if program.bound else set()
            if step.op is PICK:
                picked.add((step.inputs[0], step.params[0]))
            if isinstance(step.op, HigherOrder):
                asked = tuple((index, i) in picked for i in range(len(step.shape)))
                results[index], inputs = _kept_by(step, asked)
                live.update(select_masked(step.inputs, inputs))
            else:
                live.update(step.inputs)
        binders = {index for index, x in steps if names and names & x.op.binds(x.params)}
        if binders <= live:
            return tuple(index in live for index in range(count)), results
        live |= binders


def _kept_by(step: Step, asked: Mask) -> tuple[Mask, Mask]:
    """The results and inputs that a loop or branch keeps, if only some results are asked for."""
    if step.op is COND:
        return asked, (True, *either(*(_needs(branch, asked)[0] for branch in step.params)))
    if step.op not in (WHILE, REPEAT):
        return (True,) * len(asked), (True,) * len(step.inputs)
    body, asked = step.params[0], (asked[0] or step.op is WHILE, *asked[1:])
    carry = find_fixed_point(asked, len(asked), lambda mask: _needs(body, mask)[0])
    return carry, (*carry, *_needs(body, carry)[0][len(carry) :])


def _restrict(program: Program, inputs: Mask, outputs: Mask, rewrite: Rewrite) -> Program:
    def body(nodes: list[Node]) -> list[Node]:
        given = zip(spread(nodes, inputs), program.inputs, strict=True)
        return select_masked(program.apply(*(x or zeros(*type_) for x, type_ in given)), outputs)

    return rewrite(prune(Program.build(select_masked(program.inputs, inputs), body), rewrite))


def prune(program: Program, rewrite: Rewrite = lambda program: program) -> Program:
    """Without the results of loops and branches that nothing reads. It holds no scans."""
    if not any(isinstance(step.op, HigherOrder) for step in program.steps):
        return program
    kept = _needs(program, (True,) * len(program.outputs))[1]
    masks = {id(program.steps[index - len(program.inputs)]): mask for index, mask in kept.items()}

    def rule(step: Step, operands: list[Node]) -> Any:
        if id(step) not in masks or step.op not in (COND, WHILE, REPEAT):
            return replay(step, operands)
        outputs, inputs = _kept_by(step, masks[id(step)])
        operands = select_masked(operands, inputs)
        if step.op is COND:
            branches = (_restrict(branch, inputs[1:], outputs, rewrite) for branch in step.params)
            nodes = emit(COND, operands, *branches)
        elif step.op is WHILE:
            nodes = loop_on_first_carry(
                _restrict(step.params[0], inputs, outputs, rewrite), operands
            )
        else:
            body = _restrict(step.params[0], inputs, outputs, rewrite)
            nodes = finish_loop(body, operands, *step.params[1:3])
        pairs = zip(spread(nodes, outputs), step.shape, strict=True)
        return [x or zeros(*type_) for x, type_ in pairs]

    return Program.build(program.inputs, lambda xs: program.interpret(xs, rule))
