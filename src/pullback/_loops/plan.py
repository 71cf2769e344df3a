"""The whole way from a program to its launches."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._control.attention import FlashAttention
from pullback._control.branch import COND
from pullback._control.kernel_loops import CUSTOM_KERNEL
from pullback._ir.data_sizes import find_names, measure
from pullback._ir.local_sizes import find_local
from pullback._ir.node import CONSTANT, PICK, Node, Type, placeholder, walk
from pullback._ir.program import Program
from pullback._ir.sizes import Name, Size
from pullback._loops.counted import REPEAT, find_carried
from pullback._loops.donation import donate_buffers
from pullback._loops.fuse import fuse
from pullback._loops.in_place import strip_reshape
from pullback._loops.ir import Buffer, Nest, Stage, copy
from pullback._loops.lower import Lowering
from pullback._loops.machine import Machine
from pullback._loops.materialize import materialize
from pullback._loops.order import sort_stages
from pullback._loops.simplify import simplify
from pullback._loops.stages import Control, Fence, check_stages
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import origins
from pullback._primitives.opaque import Use
from pullback._support.dtypes import int64

# What a kind of device makes of a program's stages.
Schedules: TypeAlias = Callable[[list[Stage]], list[Any]]
Names: TypeAlias = Mapping[Name, Buffer]  # where the value of each local name is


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
    stages = _plan_block(program, inputs, outputs, machine, None, set(overwritten.values()))
    steps = [step for step in schedule(stages) if type(step) is not Fence]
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
    sizes = (size for shape in shapes for size in shape if type(size) is Size)
    return tuple({size: None for size in sizes if not find_local(size)})


def _buffer(type_: Type, pinned: bool = False) -> Buffer:
    return Buffer(math.prod(type_[0]), type_[1], pinned)


def _plan_block(
    program: Program,
    inputs: Sequence[Buffer],
    targets: Sequence[Buffer],
    machine: Machine,
    outer: Names | None,
    donated: Collection[Buffer] = (),
) -> list[Stage]:
    """The stages that leave the outputs of `program` in `targets`, which may be among `inputs`.

    Only the block of a loop or branch has `outer` names.
    """
    arguments = [placeholder(*type_) for type_ in program.inputs]
    outputs, nodes = program.apply_all(arguments)
    wanted = {target: node for node, target in zip(outputs, targets, strict=True) if node.size}
    buffers, replaced = dict(zip(arguments, inputs, strict=True)), None
    if outer is not None:
        pairs = zip(targets, origins(program), strict=True)
        renewed = {target for target, origin in pairs if origin is None}
        replaced = {node for node, buffer in buffers.items() if buffer in renewed}
    binders = sorted((x for x in nodes if x.op is measure), key=lambda x: x.params[0].atom.serial)
    names = {**(outer or {}), **{x.params[0].atom: Buffer(1, int64) for x in binders}}
    order = walk([*binders, *wanted.values()])
    roots, by_pieces = materialize(order, list(wanted.values()), machine, replaced)
    stages = _lower_all(order, roots, Lowering(buffers, by_pieces, names), machine)
    results = []
    for target, node in wanted.items():
        if (result := buffers[strip_reshape(node)]) is not target:
            if result in wanted:  # it is about to be overwritten
                stages.append(
                    copy(result, result := _buffer(node.type), node.source).bind_names(names)
                )
            results.append((result, target))
    if not results:
        return []
    check_stages(stages)
    stages = fuse(sort_stages(stages, dict(results), donated), dict(results), machine)
    check_stages(stages)
    stages = donate_buffers(stages, results, next(iter(wanted.values())).source)
    if donated and (safe := _first_safe(stages)):
        later = (at for at in range(safe, len(stages)) if stages[at].writes & set(donated))
        stages.insert(next(later, len(stages)), Fence(donated))
    return [x.bind_names(names) if type(x) is Nest else x for x in stages]


def _lower_all(
    order: list[Node], roots: set[Node], lowering: Lowering, machine: Machine
) -> list[Stage]:
    buffers = lowering.buffers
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
    backwards: list[Stage] = []
    for node in reversed(order):
        if isinstance(node.op, FlashAttention):
            backwards.append(lowering.attention(node, node.op, wholes[node]))
        elif node.op is CUSTOM_KERNEL:
            backwards += reversed(lowering.custom_kernel(node, wholes[node]))
        elif isinstance(node.op, ExternCall):
            backwards.append(lowering.extern(node, wholes[node]))
        elif node in wholes:
            backwards += reversed(_plan_control(node, wholes[node], lowering, machine))
        elif node.op is measure:
            home = lowering.names[node.params[0].atom]
            backwards.append(lowering.fill(node.inputs[0], home, node))
        elif node in buffers and node not in given and node.size:
            backwards += reversed(lowering.lower(node))
    return backwards[::-1]


def _plan_control(
    node: Node, results: list[Buffer], lowering: Lowering, machine: Machine
) -> list[Stage]:
    carried = {at: x for at, x in zip(find_carried(node), results, strict=False) if at is not None}
    fills = [nest for at, x in carried.items() for nest in lowering.start(node.inputs[at], x, node)]
    inputs = [
        carried.get(at) or lowering.buffers[strip_reshape(x)] for at, x in enumerate(node.inputs)
    ]
    used = sorted(find_names(node) & lowering.names.keys(), key=lambda name: name.serial)
    needs = {name: lowering.names[name] for name in used}
    stand_ins = dict(zip(results, _borrow(results), strict=True))
    given = [stand_ins.get(x) or _borrow([x])[0] for x in inputs]
    names = dict(zip(needs, _borrow(list(needs.values())), strict=True))
    borrowed = [
        *stand_ins.items(),
        *zip([*inputs, *needs.values()], [*given, *names.values()], strict=True),
    ]
    test = Buffer(1, int64) if node.op is REPEAT else inputs[0]
    if node.op is REPEAT:
        (names[node.params[2].atom],) = _borrow([test])
        borrowed.append((test, names[node.params[2].atom]))
    programs, targets = node.params[: 1 + (node.op is COND)], list(stand_ins.values())
    blocks = [_plan_block(x, given[node.op is COND :], targets, machine, names) for x in programs]
    for outer, inner in borrowed:
        inner.moved_to = outer
    control = Control(test, blocks, [*inputs, *needs.values()], results)
    control.needs = needs
    if node.op is REPEAT:
        control.count, control.is_parallel = node.params[1], node.params[3]
    return [*fills, control]


def _borrow(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Stand-ins that an inner block must leave where they are."""
    return [Buffer(buffer.size, buffer.dtype, pinned=True) for buffer in buffers]
