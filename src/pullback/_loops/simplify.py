"""Bring a program into the form that lowering expects, and remove what it does not need.

Afterwards the only primitives that hold programs are `cond`, `repeat` and `while`, and the test
of a `while` is its first carry.
"""

from collections.abc import Callable
from typing import Any

from pullback._control.branch import COND
from pullback._control.dynamic_loop import DYNAMIC_WHILE
from pullback._control.loop import WHILE, loop_on_first_carry
from pullback._control.scan import SCAN, as_while_loop
from pullback._ir.data_sizes import find_needed
from pullback._ir.node import Node, Primitive, Step, placeholder
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.rewrite import Rewriter
from pullback._ir.sizes import serial
from pullback._loops.counted import count_loops
from pullback._loops.dead_stores import remove_dead_stores
from pullback._loops.if_conversion import convert_branches
from pullback._loops.layouts import choose_layouts
from pullback._loops.loop_rules import LOOP_RULES
from pullback._loops.pruning import prune
from pullback._loops.rules import RULES, WINDOW_SUMS, WINDOW_SUMS_IN_LOOPS
from pullback._loops.scatters import narrow_scatters
from pullback._loops.spectra import share_decompositions
from pullback._loops.symmetry import use_symmetry
from pullback._primitives.higher_order import HigherOrder, uses
from pullback._support.dtypes import bool_

_by_rules = Rewriter([*WINDOW_SUMS, *RULES])
_by_loop_rules = Rewriter([*LOOP_RULES, *WINDOW_SUMS_IN_LOOPS, *RULES])


def _rewrite_body(program: Program) -> Program:
    program = _by_loop_rules(convert_branches(choose_layouts(program)))
    lighter = remove_dead_stores(program)
    return program if lighter is program else _by_loop_rules(lighter)


@memoize_on_program
def simplify(program: Program) -> Program:
    program = prune(count_loops(narrow_scatters(expand(program))), _rewrite_body)
    program = _by_rules(convert_branches(choose_layouts(program)))
    return use_symmetry(share_decompositions(program))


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
        if step.op is SCAN:
            return emit(SCAN, operands, expand(step.params[0]), *step.params[1:])
        return _carry_test(step, operands)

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


def _carry_test(step: Step, operands: list[Node]) -> list[Node]:
    (body, test), carried = map(expand, step.params), len(step.shape)

    def rotated(inputs: list[Node]) -> list[Node]:
        carry = body.apply(*inputs[1:])
        return test.apply(*carry, *inputs[1 + carried :]) + carry

    return loop_on_first_carry(
        Program.build([((), bool_), *body.inputs], rotated), test.apply(*operands) + operands
    )[1:]


@memoize_on_program
def scans_as_while_loops(program: Program, which: Callable[[Step], bool] = bool) -> Program:
    """For what steps loops from the host. `program` has been expanded."""

    def rule(step: Step, operands: list[Node]) -> Any:
        if not isinstance(step.op, HigherOrder) or not which(step):
            return replay(step, operands)
        params = [scans_as_while_loops(x, which) if type(x) is Program else x for x in step.params]
        if step.op is SCAN:
            return as_while_loop(operands, tuple(params))
        return emit(step.op, operands, *params)

    if not uses(program, SCAN):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))
