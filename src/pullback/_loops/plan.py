"""The whole way from a program to its launches."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from pullback._control.attention import FlashAttention
from pullback._control.loop import WHILE
from pullback._ir.node import CONSTANT, PICK, Node, Type, placeholder, walk
from pullback._ir.program import Program
from pullback._ir.sizes import Size
from pullback._loops.donation import with_results_in_place
from pullback._loops.fuse import fused
from pullback._loops.ir import Buffer, Control, Fence, Stage, copy
from pullback._loops.lower import Lowering
from pullback._loops.materialize import choose_roots, unshaped
from pullback._loops.order import ordered
from pullback._loops.simplify import simplify
from pullback._primitives.custom_kernel import CUSTOM_KERNEL
from pullback._primitives.extern import ExternCall
from pullback._primitives.opaque import Use


class Grouping(NamedTuple):
    """What a kind of device has to say in a plan."""

    launches: Callable[[list[Stage]], list[Any]]  # for the stages of one block
    most_loads: int | None = None  # different buffers, in one expression
    conjugates: bool = False  # whether a product can conjugate its operands as it reads them


class Plan(NamedTuple):
    program: Program  # as simplified
    inputs: list[Buffer]
    outputs: list[Buffer]  # one may be an input, or stand here twice
    steps: list[Any]  # launches and control
    at_risk: tuple[int, ...]  # the inputs that are overwritten before a step that may fail is over


def plan(program: Program, reuse: Sequence[tuple[int, int]], grouping: Grouping) -> Plan:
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
    steps = _block(program, inputs, outputs, grouping, set(overwritten.values()))
    early = {buffer.home for step in steps[: _first_safe(steps)] for buffer in step.writes}
    return Plan(program, inputs, outputs, steps, tuple(i for i, _ in reuse if inputs[i] in early))


def _first_safe(stages: Sequence[Stage]) -> int:
    """The position after the last stage that may fail."""
    return max((at + 1 for at, stage in enumerate(stages) if stage.may_fail), default=0)


def symbolic_sizes(program: Program) -> tuple[Size, ...]:
    """A plan holds for the values of the names at which none of these is 0."""
    program = simplify(program)
    steps = (step.shape for step in program.all_steps() if step.dtype is not None)
    uses = (Use(*step.params) for step in program.all_steps() if step.op is CUSTOM_KERNEL)
    own = (shape for use in uses for shape in (use.grid, *use.shapes))
    shapes = (*(shape for shape, _ in program.inputs), *steps, *own)
    return tuple({size: None for shape in shapes for size in shape if type(size) is Size})


def _buffer(type_: Type, pinned: bool = False) -> Buffer:
    return Buffer(math.prod(type_[0]), type_[1], pinned)


def _block(
    program: Program,
    inputs: Sequence[Buffer],
    targets: Sequence[Buffer],
    grouping: Grouping,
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
    stages = _stages(list(wanted.values()), buffers, grouping)
    results = []
    for target, node in wanted.items():
        if (result := buffers[unshaped(node)]) is not target:
            if result in wanted:  # it is about to be overwritten
                stages.append(copy(result, result := _buffer(node.type), node.source))
            results.append((result, target))
    if not results:
        return []
    stages = fused(ordered(stages, dict(results), donated), dict(results))
    stages = with_results_in_place(stages, results, next(iter(wanted.values())).source)
    if donated and (safe := _first_safe(stages)):
        later = (at for at in range(safe, len(stages)) if stages[at].writes & set(donated))
        stages.insert(next(later, len(stages)), Fence(donated))
    return [step for step in grouping.launches(stages) if type(step) is not Fence]


def _stages(outputs: list[Node], buffers: dict[Node, Buffer], grouping: Grouping) -> list[Stage]:
    order = walk(outputs)
    roots = choose_roots(order, outputs, grouping.most_loads, grouping.conjugates)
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
    lowering, backwards = Lowering(buffers), list[Stage]()
    for node in reversed(order):
        if isinstance(node.op, FlashAttention):
            backwards.append(lowering.attention(node, node.op, wholes[node]))
        elif isinstance(node.op, ExternCall):
            backwards.append(lowering.routine(node, wholes[node]))
            backwards += lowering.cleared(node, wholes[node]) if node.op is CUSTOM_KERNEL else []
        elif node in wholes:
            backwards += reversed(_control(node, wholes[node], lowering, grouping))
        elif node in buffers and node not in given and node.size:
            backwards += reversed(lowering.nests(node))
    return backwards[::-1]


def _control(
    node: Node, results: list[Buffer], lowering: Lowering, grouping: Grouping
) -> list[Stage]:
    carried = len(results) if node.op is WHILE else 0
    pairs = zip(node.inputs[:carried], results, strict=False)
    fills = [lowering.fill(x, carry, node) for x, carry in pairs if x.size]
    others = [lowering.buffers[unshaped(x)] for x in node.inputs[carried:]]
    inner_results, inner_others = _borrowed(results), _borrowed(others)
    if node.op is WHILE:
        blocks = [_block(node.params[0], inner_results + inner_others, inner_results, grouping)]
    else:
        blocks = [
            _block(branch, inner_others[1:], inner_results, grouping) for branch in node.params
        ]
    for inner, outer in zip(inner_results + inner_others, results + others, strict=True):
        inner.moved_to = outer
    test = results[0] if node.op is WHILE else others[0]
    return [*fills, Control(test, blocks, others + results[:carried], results)]


def _borrowed(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Stand-ins that an inner block must leave where they are."""
    return [Buffer(buffer.size, buffer.dtype, pinned=True) for buffer in buffers]
