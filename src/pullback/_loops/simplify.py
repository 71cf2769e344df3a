"""Bring a program into the form that lowering expects, and remove what it does not need.

Afterwards the only primitives that hold programs are `cond` and `while`, and the test of a
`while` is its first carry.
"""

from typing import Any

from pullback._control.branch import COND
from pullback._control.dynamic_loop import DYNAMIC_WHILE
from pullback._control.loop import WHILE, row, with_row
from pullback._control.scan import SCAN
from pullback._ir.data_sizes import find_needed
from pullback._ir.node import PICK, Node, Primitive, Step, constant, placeholder
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.rewrite import Rewriter
from pullback._ir.sizes import serial
from pullback._loops.layouts import choose_layouts
from pullback._loops.rules import RULES
from pullback._primitives.arithmetic import add, less, less_equal
from pullback._primitives.higher_order import HigherOrder
from pullback._primitives.masks import Mask, cut, either, select_masked, settle, spread
from pullback._primitives.views import zeros
from pullback._support.dtypes import bool_, int64

_by_rules = Rewriter(RULES)


def _rewrite(program: Program) -> Program:
    return _by_rules(choose_layouts(program))


@memoize_on_program
def simplify(program: Program) -> Program:
    return _rewrite(_prune(expand(program)))


@memoize_on_program
def expand(program: Program) -> Program:
    def rule(step: Step, operands: list[Node]) -> Any:
        if not isinstance(step.op, HigherOrder):
            if (expansion := _expansion(step, operands)) is None:
                return replay(step, operands)
            nodes = expansion.apply(*operands)
            return nodes if step.dtype is None else nodes[0]
        if step.op.inlined:
            return expand(step.params[0]).apply(*operands)
        if step.op in (COND, DYNAMIC_WHILE) or (
            step.op is WHILE and _tests_first_carry(step.params[1])
        ):
            return emit(step.op, operands, *map(expand, step.params[:2]), *step.params[2:])
        return (_scan_as_loop if step.op is SCAN else _carry_test)(step, operands)

    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))


def _expansion(step: Step, operands: list[Node]) -> Program | None:
    if type(step.op).expansion is Primitive.expansion:
        return None
    inputs, start = [placeholder(*x.type) for x in operands], serial()
    if (nodes := step.op.expansion(list(inputs), step.params)) is None:
        return None
    outputs = nodes if isinstance(nodes, list) else [nodes]
    return expand(
        Program.of(inputs, outputs, find_needed(outputs, set(inputs).__contains__, start))
    )


def _tests_first_carry(test: Program) -> bool:
    return test.outputs == (0,)


def _loop(body: Program, operands: list[Node]) -> list[Node]:
    return emit(WHILE, operands, body, Program.build(body.inputs, lambda inputs: inputs[:1]))


def _carry_test(step: Step, operands: list[Node]) -> list[Node]:
    (body, test), carried = map(expand, step.params), len(step.shape)

    def rotated(inputs: list[Node]) -> list[Node]:
        carry = body.apply(*inputs[1:])
        return test.apply(*carry, *inputs[1 + carried :]) + carry

    return _loop(
        Program.build([((), bool_), *body.inputs], rotated), test.apply(*operands) + operands
    )[1:]


def _scan_as_loop(step: Step, operands: list[Node]) -> list[Node]:
    body, carried, scanned, length, reverse = step.params
    init, others = cut(operands, carried)
    stacks = [zeros(*type_) for type_ in step.shape[carried:]]
    if length == 0:
        return init + stacks

    def counted(inputs: list[Node]) -> list[Node]:
        (_, i), carry, filled, xs, fixed = cut(inputs, 2, carried, len(stacks), scanned)
        carry, ys = cut(expand(body).apply(*carry, *(row(x, i) for x in xs), *fixed), carried)
        following = add(i, -1 if reverse else 1)
        more = less_equal(0, following) if reverse else less(following, length)
        return [
            more,
            following,
            *carry,
            *(with_row(s, i, y) for s, y in zip(filled, ys, strict=True)),
        ]

    start = [
        constant(True, bool_) if type(length) is int else less(0, constant(length, int64)),
        constant(length - 1 if reverse else 0, int64),
        *init,
        *stacks,
        *others,
    ]
    return _loop(Program.build([x.type for x in start], counted), start)[2:]


@memoize_on_program
def _needs(program: Program, wanted: Mask) -> tuple[Mask, dict[int, Mask]]:
    """Which inputs the wanted outputs need, and which results of each loop and branch."""
    count = len(program.inputs)
    live, results = set(select_masked(program.outputs, wanted)), dict[int, Mask]()
    picked: set[tuple[int, int]] = set()
    for index, step in reversed(list(enumerate(program.steps, count))):
        if index not in live:
            continue
        if step.op is PICK:
            picked.add((step.inputs[0], step.params[0]))
        if isinstance(step.op, HigherOrder):
            asked = tuple((index, i) in picked for i in range(len(step.shape)))
            results[index], inputs = _kept_by(step, asked)
            live.update(select_masked(step.inputs, inputs))
        else:
            live.update(step.inputs)
    return tuple(index in live for index in range(count)), results


def _kept_by(step: Step, asked: Mask) -> tuple[Mask, Mask]:
    """The results and inputs that a loop or branch keeps, if only some results are asked for."""
    if step.op is COND:
        return asked, (True, *either(*(_needs(branch, asked)[0] for branch in step.params)))
    body = step.params[0]
    carry = settle((True, *asked[1:]), len(asked), lambda mask: _needs(body, mask)[0])
    return carry, (*carry, *_needs(body, carry)[0][len(carry) :])


def _restrict(program: Program, inputs: Mask, outputs: Mask) -> Program:
    def body(nodes: list[Node]) -> list[Node]:
        given = zip(spread(nodes, inputs), program.inputs, strict=True)
        return select_masked(program.apply(*(x or zeros(*type_) for x, type_ in given)), outputs)

    return _rewrite(_prune(Program.build(select_masked(program.inputs, inputs), body)))


def _prune(program: Program) -> Program:
    """Without the results of loops and branches that nothing reads, and with those simplified."""
    if not any(isinstance(step.op, HigherOrder) for step in program.steps):
        return program
    kept = _needs(program, (True,) * len(program.outputs))[1]
    masks = {id(program.steps[index - len(program.inputs)]): mask for index, mask in kept.items()}

    def rule(step: Step, operands: list[Node]) -> Any:
        if id(step) not in masks:
            return replay(step, operands)
        outputs, inputs = _kept_by(step, masks[id(step)])
        if step.op is COND:
            branches = (_restrict(branch, inputs[1:], outputs) for branch in step.params)
            nodes = emit(COND, select_masked(operands, inputs), *branches)
        else:
            nodes = _loop(
                _restrict(step.params[0], inputs, outputs), select_masked(operands, inputs)
            )
        return [
            x or zeros(*type_) for x, type_ in zip(spread(nodes, outputs), step.shape, strict=True)
        ]

    return Program.build(program.inputs, lambda xs: program.interpret(xs, rule))
