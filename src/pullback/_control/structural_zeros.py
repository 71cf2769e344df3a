"""Telling the zeros that `where`, an index or a mask discarded from those that were computed.

At a singular point, such as that of `sqrt` at 0, a derivative multiplies zero by infinity. If the
zero was discarded, the product is zero. If it was computed, the limit could be anything, so the
product is NaN. The *support* of a value is a mask that is false only where the value is discarded.
This pass finds it for each `strict` product of a finished derivative, through loops and branches.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pullback._control.branch import COND
from pullback._control.custom import Checkpoint
from pullback._control.loop import WHILE
from pullback._control.scan import SCAN
from pullback._ir.node import CONSTANT, PICK, Node, Step, Type, constant
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._primitives import arithmetic as ops
from pullback._primitives.arithmetic import Factor
from pullback._primitives.higher_order import CALL, HigherOrder, uses
from pullback._primitives.indexing import gather, may_repeat, scatter
from pullback._primitives.masks import Mask, either, find_fixed_point, select_masked, spread
from pullback._primitives.reductions import max_, sum_
from pullback._primitives.rolling import roll
from pullback._primitives.views import View, blank, broadcast, concat, update
from pullback._support.dtypes import bool_, int32

Support: TypeAlias = Node | bool  # a mask that broadcasts to the value's shape, or one for all

_UNARY = (ops.negative, ops.conj, ops.real, ops.imag, ops.convert, ops.barrier)
_PRODUCTS, _SUMS = (ops.multiply, ops.chain), (ops.add, ops.subtract, ops.complex_)


@memoize_on_program
def with_supports(program: Program, seeds: Mask) -> Program:
    """`program` with its masks filled in. The zeros of the inputs marked `seeds` are discarded."""
    if not uses(program, ops.strict):
        return program
    kinds = {step.params[0] for step in program.all_steps() if step.op is ops.strict}
    if kinds.isdisjoint([Factor.POLE, Factor.REAL_POLE]):  # then no mask is needed
        return _with_factors(program, Factor.TANGENT, Factor.FINITE_TANGENT)
    program = _with_factors(program, Factor.FINITE_TANGENT, Factor.TANGENT)
    wanted = (False,) * len(program.outputs)

    def body(inputs: list[Node]) -> list[Node]:
        given = [
            ops.not_equal(x, 0) if seed else True for x, seed in zip(inputs, seeds, strict=True)
        ]
        return _apply(program, inputs, given, wanted)[0]

    return Program.build(program.inputs, body)


@memoize_on_program
def _with_factors(program: Program, old: Factor, new: Factor) -> Program:
    def change(param: Any) -> Any:
        if isinstance(param, Program):
            return _with_factors(param, old, new)
        return new if param is old else param

    def rule(step: Step, operands: list[Node]) -> Any:
        return replay(step._replace(params=tuple(map(change, step.params))), operands)

    if not any(step.op is ops.strict and step.params[0] is old for step in program.all_steps()):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))


def _sources(step: Step) -> Sequence[int]:
    """The inputs whose supports decide that of a step with one result."""
    op, inputs = step.op, step.inputs
    if op is ops.where or op is ops.strict:
        return inputs[1:]
    if op in _PRODUCTS or op in _SUMS or op is concat or op is update:
        return inputs
    if op is scatter:
        return inputs[:2] if step.params[1] in (None, ops.add) else ()
    passes = (
        op in _UNARY
        or op in (ops.mul_no_nan, ops.divide, sum_, gather, roll)
        or isinstance(op, View)
    )
    return inputs[: 1 if passes else 0]


@memoize_on_program
def _demand(program: Program, wanted: Mask) -> tuple[Mask, frozenset[Any]]:
    """The inputs, and all the values, whose supports the products and the `wanted` outputs need."""
    needed: set[Any] = set(select_masked(program.outputs, wanted))
    for index, step in reversed(list(enumerate(program.steps, len(program.inputs)))):
        if step.op is PICK:
            needed.update([(step.inputs[0], step.params[0])] * (index in needed))
        elif isinstance(step.op, HigherOrder):
            asked = _find_needed_results(step, index, needed)
            needed.update(select_masked(step.inputs, _find_inner_demand(step, asked)[0]))
        elif index in needed or step.op is ops.strict:
            needed.update(_sources(step))
    return tuple(i in needed for i in range(len(program.inputs))), frozenset(needed)


def _find_needed_results(step: Step, index: int, needed: Any) -> Mask:
    return tuple((index, at) in needed for at in range(len(step.shape)))


def _count_carries(step: Step) -> int:
    return step.params[1] if step.op is SCAN else len(step.shape)


def _find_inner_demand(step: Step, asked: Mask) -> tuple[Mask, Mask]:
    """For a higher-order step: the inputs and the results whose supports are needed."""
    if step.op is COND:
        return (False, *either(*(_demand(branch, asked)[0] for branch in step.params))), asked
    if step.op in (SCAN, WHILE):
        body, carried = step.params[0], _count_carries(step)
        asked = find_fixed_point(asked, carried, lambda mask: _demand(body, mask)[0])
        return (*asked[:carried], *_demand(body, asked)[0][carried:]), asked
    if step.op is CALL or isinstance(step.op, Checkpoint):
        return _demand(step.params[0], asked)[0], asked
    return (False,) * len(step.inputs), (False,) * len(asked)


def _apply(
    program: Program, inputs: Sequence[Node], given: Sequence[Support], wanted: Mask
) -> tuple[list[Node], list[Support]]:
    """The outputs and their supports. Those that are not `wanted` may be taken as True."""
    needed = _demand(program, wanted)[1]
    indices = {id(step): index for index, step in enumerate(program.steps, len(program.inputs))}

    def rule(step: Step, operands: list[tuple[Node, Support]]) -> Any:
        nodes, masks, index = [x for x, _ in operands], [x for _, x in operands], indices[id(step)]
        if isinstance(step.op, HigherOrder):
            asked = _find_needed_results(step, index, needed)
            return list(zip(*_through(step, nodes, masks, asked), strict=True))
        if step.op is ops.strict:
            # A derivative of a lower order may have filled in the mask already.
            known = _nonzero(nodes[0]) if nodes[0].op is CONSTANT else nodes[0]
            live = _both(known, _both(masks[1], masks[2]))
            return replay(step, [_as_node(live), *nodes[1:]]), live
        node = replay(step, nodes)
        if step.dtype is None:
            return [(x, True) for x in node]
        return node, _support(step, node, nodes, masks) if index in needed else True

    pairs = program.interpret(list(zip(inputs, given, strict=True)), rule)
    return [x for x, _ in pairs], [mask for _, mask in pairs]


def _as_node(mask: Support, shape: Any = None) -> Node:
    node = constant(mask, bool_) if isinstance(mask, bool) else mask
    return node if shape is None else broadcast(node, shape)


def _both(a: Support, b: Support) -> Support:
    if a is True or b is False or a is b:
        return b
    return a if b is True or a is False else ops.bitwise_and(a, b)


def _either(a: Support, b: Support) -> Support:
    if a is False or b is True or a is b:
        return b
    return a if b is False or a is True else ops.bitwise_or(a, b)


def _nonzero(x: Node) -> Support:
    while isinstance(x.op, View) and x.inputs[0].size == 1:
        x = x.inputs[0]
    if x.op is CONSTANT and x.size == 1:
        return x.value is None or bool(np.any(x.value != 0))
    return ops.not_equal(x, 0)


def _support(step: Step, node: Node, nodes: list[Node], masks: list[Support]) -> Support:
    op = step.op
    if op is CONSTANT:
        return _nonzero(node)
    if op is blank:
        return blank(node.shape, bool_)
    if op is ops.mul_no_nan:
        return _both(masks[0], _nonzero(nodes[1]))
    if op is ops.where:
        if masks[1] is masks[2]:
            return masks[1]
        return _either(_both(nodes[0], masks[1]), _both(ops.bitwise_invert(nodes[0]), masks[2]))
    if op in _PRODUCTS or op in _SUMS:
        return (_both if op in _PRODUCTS else _either)(*masks)
    count = len(_sources(step))
    if not count or op in _UNARY or op is ops.divide:
        return masks[0] if count else True
    if all(mask is masks[0] and isinstance(mask, bool) for mask in masks[:count]):
        return masks[0]
    full = [_as_node(mask, x.shape) for mask, x in zip(masks[:count], nodes, strict=False)]
    if op is sum_:
        return max_(full[0], step.params[0])
    if op is scatter and step.params[1] is ops.add and not may_repeat(nodes[2:]):
        both = ops.bitwise_or(gather(full[0], nodes[2:], step.params[0]), full[1])
        return scatter(full[0], both, nodes[2:], step.params[0])
    if op is scatter and step.params[1] is ops.add:  # not every GPU can combine single bytes
        x, new = (ops.cast(mask, int32) for mask in full)
        return ops.cast(scatter(x, new, nodes[2:], step.params[0], ops.maximum), bool_)
    return op.bind((*full, *nodes[count:]), step.params)


def _through(
    step: Step, nodes: list[Node], masks: list[Support], asked: Mask
) -> tuple[list[Node], list[Support]]:
    """A loop or branch takes and gives a mask beside each value whose support varies."""
    needs, asked = _find_inner_demand(step, asked)
    if step.op is CALL:
        return _apply(step.params[0], nodes, masks, asked)
    given = tuple(need and mask is not True for need, mask in zip(needs, masks, strict=True))
    if isinstance(step.op, Checkpoint):
        program, made = _with_masks(step.params[0], given, asked)
        params: Sequence[Any] = [program]
    elif step.op is COND:
        made = either(*(_with_masks(branch, given[1:], asked)[1] for branch in step.params))
        params = [_with_masks(branch, given[1:], made, True)[0] for branch in step.params]
    elif step.op in (SCAN, WHILE):
        body, carried = step.params[0], _count_carries(step)
        given = find_fixed_point(given, carried, lambda mask: _with_masks(body, mask, asked)[1])
        made = (*given[:carried], *_with_masks(body, given, asked)[1][carried:])
        program = _with_masks(body, given, made, True)[0]
        if step.op is SCAN:
            ends = carried, carried + step.params[2]
            first, second = (end + sum(given[:end]) for end in ends)
            params = program, first, second - first, *step.params[3:]
        else:
            params = program, _ignore_masks(step.params[1], given)
    else:
        return replay(step, nodes), [True] * len(asked)
    full = [_as_node(m, x.shape) for m, x in select_masked(zip(masks, nodes, strict=True), given)]
    outputs, found = _split(emit(step.op, _join(nodes, full, given), *params), made)
    return outputs, [mask or True for mask in spread(found, made)]


def _join(values: Sequence[Any], masks: Sequence[Any], marks: Mask) -> list[Any]:
    """Interleave values and masks, each mask straight after its value."""
    pairs = zip(values, spread(masks, marks), strict=True)
    return [x for pair in pairs for x in pair if x is not None]


def _split(joined: Sequence[Node], marks: Mask) -> tuple[list[Node], list[Node]]:
    is_mask = _join([False] * len(marks), [True] * sum(marks), marks)
    return select_masked(joined, [not flag for flag in is_mask]), select_masked(joined, is_mask)


def _join_types(types: Sequence[Type], marks: Mask) -> list[Type]:
    return _join(types, [(shape, bool_) for shape, _ in select_masked(types, marks)], marks)


@memoize_on_program
def _with_masks(
    program: Program, given: Mask, wanted: Mask, always: bool = False
) -> tuple[Program, Mask]:
    """It takes the `given` masks, and gives those `wanted` ones that vary, or all if `always`."""
    made: list[bool] = []

    def body(joined: list[Node]) -> list[Node]:
        inputs, masks = _split(joined, given)
        outputs, found = _apply(program, inputs, [x or True for x in spread(masks, given)], wanted)
        made.extend(
            want and (always or x is not True) for want, x in zip(wanted, found, strict=True)
        )
        full = [
            _as_node(m, x.shape) for m, x in select_masked(zip(found, outputs, strict=True), made)
        ]
        return _join(outputs, full, tuple(made))

    return Program.build(_join_types(program.inputs, given), body), tuple(made)


def _ignore_masks(test: Program, given: Mask) -> Program:
    types = _join_types(test.inputs, given)
    return Program.build(types, lambda joined: test.apply(*_split(joined, given)[0]))
