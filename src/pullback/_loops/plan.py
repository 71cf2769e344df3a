"""The whole way from a program to its launches."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._control.attention import FlashAttention
from pullback._control.loop import WHILE
from pullback._ir.node import CONSTANT, PICK, Node, Type, placeholder, walk
from pullback._ir.program import Program
from pullback._ir.sizes import Size
from pullback._loops.donation import donate_buffers
from pullback._loops.fuse import fuse
from pullback._loops.ir import Buffer, Stage, copy
from pullback._loops.lower import Lowering
from pullback._loops.machine import Machine
from pullback._loops.materialize import materialize, strip_reshape
from pullback._loops.order import sort_stages
from pullback._loops.simplify import simplify
from pullback._loops.stages import Control, Fence, check_stages
from pullback._primitives.custom_kernel import CUSTOM_KERNEL
from pullback._primitives.extern import ExternCall
from pullback._primitives.opaque import Use

# What a kind of device makes of the stages of one block.
Schedules: TypeAlias = Callable[[list[Stage]], list[Any]]


class _PlanContext(NamedTuple):
    machine: Machine
    schedule: Schedules


class Plan(NamedTuple):
    program: Program  # as simplified
    inputs: list[Buffer]
    outputs: list[Buffer]  # one may be an input, or stand here twice
    steps: list[Any]  # launches and control
    at_risk: tuple[int, ...]  # the inputs that are overwritten before a step that may fail is over


def make_plan(
    program: Program, reuse: Sequence[tuple[int, int]], machine: Machine, schedule: Schedules
) -> Plan:
    """`reuse` pairs inputs with the outputs that are written over them."""
    program = simplify(program)
    inputs = [_buffer(type_, pinned=True) for type_ in program.inputs]
    overwritten = {output: inputs[index] for index, output in reuse}
    made = {
        index: buffer for index, buffer in enumerate(inputs) if buffer not in overwritten.values()
    }
    outputs = [
        overwritten.get(at) or made.setdefault(index, _buffer(program.results[at], pinned=True))
        for at, index in enumerate(program.outputs)
    ]
    context = _PlanContext(machine, schedule)
    steps = _plan_block(program, inputs, outputs, context, set(overwritten.values()))
    early = {buffer.home for step in steps[: _first_safe(steps)] for buffer in step.writes}
    return Plan(program, inputs, outputs, steps, tuple(i for i, _ in reuse if inputs[i] in early))


def _first_safe(stages: Sequence[Stage]) -> int:
    """The position after the last stage that may fail."""
    return max((at + 1 for at, stage in enumerate(stages) if stage.may_fail), default=0)


def find_symbolic_sizes(program: Program) -> tuple[Size, ...]:
    """A plan holds for the values of the names at which none of these is 0."""
    program = simplify(program)
    steps = (step.shape for step in program.all_steps() if step.dtype is not None)
    uses = (Use(*step.params) for step in program.all_steps() if step.op is CUSTOM_KERNEL)
    own = (shape for use in uses for shape in (use.grid, *use.shapes))
    shapes = (*(shape for shape, _ in program.inputs), *steps, *own)
    return tuple({size: None for shape in shapes for size in shape if type(size) is Size})


def _buffer(type_: Type, pinned: bool = False) -> Buffer:
    return Buffer(math.prod(type_[0]), type_[1], pinned)


def _plan_block(
    program: Program,
    inputs: Sequence[Buffer],
    targets: Sequence[Buffer],
    context: _PlanContext,
    donated: Collection[Buffer] = (),
) -> list[Any]:
    """The steps that leave the outputs of `program` in `targets`, which may be among `inputs`."""
    arguments = [placeholder(*type_) for type_ in program.inputs]
    wanted = {
        target: node
        for node, target in zip(program.apply(*arguments), targets, strict=True)
        if node.size
    }
    buffers = dict(zip(arguments, inputs, strict=True))
    stages = _lower_all(list(wanted.values()), buffers, context)
    results = []
    for target, node in wanted.items():
        if (result := buffers[strip_reshape(node)]) is not target:
            if result in wanted:  # it is about to be overwritten
                stages.append(copy(result, result := _buffer(node.type), node.source))
            results.append((result, target))
    if not results:
        return []
    check_stages(stages)
    stages = fuse(sort_stages(stages, dict(results), donated), dict(results), context.machine)
    check_stages(stages)
    stages = donate_buffers(stages, results, next(iter(wanted.values())).source)
    if donated and (safe := _first_safe(stages)):
        later = (at for at in range(safe, len(stages)) if stages[at].writes & set(donated))
        stages.insert(next(later, len(stages)), Fence(donated))
    return [step for step in context.schedule(stages) if type(step) is not Fence]


def _lower_all(
    outputs: list[Node], buffers: dict[Node, Buffer], context: _PlanContext
) -> list[Stage]:
    order = walk(outputs)
    roots, by_pieces = materialize(order, outputs, context.machine)
    wholes = {
        node: [_buffer(type_) for type_ in node.shape] for node in order if node.dtype is None
    }
    given = set(buffers)
    for node in order:
        if node.op is PICK:
            buffers[node] = wholes[node.inputs[0]][node.params[0]]
        elif node.op is CONSTANT and node.shape:
            buffers[node] = Buffer(node.size, node.dtype, pinned=True, content=node.value)
        else:
            if node in roots and node not in given and node.dtype is not None:
                buffers[node] = _buffer(node.type)
            continue
        given.add(node)
    # Readers go first, since lowering one may show that an earlier node needs memory after all.
    lowering, backwards = Lowering(buffers, by_pieces), list[Stage]()
    for node in reversed(order):
        if isinstance(node.op, FlashAttention):
            backwards.append(lowering.attention(node, node.op, wholes[node]))
        elif node.op is CUSTOM_KERNEL:
            backwards += reversed(lowering.custom_kernel(node, wholes[node]))
        elif isinstance(node.op, ExternCall):
            backwards.append(lowering.extern(node, wholes[node]))
        elif node in wholes:
            backwards += reversed(_plan_control(node, wholes[node], lowering, context))
        elif node in buffers and node not in given and node.size:
            backwards += reversed(lowering.lower(node))
    return backwards[::-1]


def _plan_control(
    node: Node, results: list[Buffer], lowering: Lowering, context: _PlanContext
) -> list[Stage]:
    carried = len(results) if node.op is WHILE else 0
    pairs = zip(node.inputs[:carried], results, strict=False)
    fills = [lowering.fill(x, carry, node) for x, carry in pairs if x.size]
    others = [lowering.buffers[strip_reshape(x)] for x in node.inputs[carried:]]
    inner_results, inner_others = _borrow(results), _borrow(others)
    if node.op is WHILE:
        blocks = [_plan_block(node.params[0], inner_results + inner_others, inner_results, context)]
    else:
        blocks = [
            _plan_block(branch, inner_others[1:], inner_results, context) for branch in node.params
        ]
    for inner, outer in zip(inner_results + inner_others, results + others, strict=True):
        inner.moved_to = outer
    test = results[0] if node.op is WHILE else others[0]
    return [*fills, Control(test, blocks, others + results[:carried], results)]


def _borrow(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Stand-ins that an inner block must leave where they are."""
    return [Buffer(buffer.size, buffer.dtype, pinned=True) for buffer in buffers]
