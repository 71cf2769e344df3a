"""Higher-order primitives, which hold programs, and the tools that their rules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._ir.data_sizes import find_names, find_needed, register
from pullback._ir.interpreter import interpreter
from pullback._ir.node import (
    ABSTRACT,
    PICK,
    Node,
    Params,
    Primitive,
    Step,
    Tangents,
    Type,
    placeholder,
)
from pullback._ir.program import Program, emit, inner_programs, memoize_on_program, replay
from pullback._ir.sizes import Dim, Name, Shape, serial
from pullback._primitives.masks import Mask
from pullback._primitives.views import reshape, slice_
from pullback._support.dtypes import INEXACT

Origins: TypeAlias = tuple[int | None, ...]
Pullback: TypeAlias = Callable[[Tangents], Tangents]


class Batch(NamedTuple):
    size: Dim
    fresh_samples: bool
    # What runs a loop or branch for one element after another, where their sizes differ.
    in_turn: Callable[[Step, list[Node], Mask, Dim], list[Node]] | None = None


class HigherOrder(Primitive):
    """A primitive with several results, whose first parameter is a program."""

    inlined = False  # True if it is replaced by that program once transformations are done
    is_branch = False  # True if it runs one of its programs, on all but its first input
    takes_over = fallible = True

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return params[0].results, None

    def bind(self, inputs: tuple[Node, ...], params: Params = ()) -> Node:
        node = super().bind(inputs, params)
        if not node.flags & ABSTRACT and any(x.free for x in inner_programs(params)):
            node.flags |= ABSTRACT * bool(find_names(node))
        return register(node)

    def binds(self, params: Params) -> frozenset[Name]:
        return params[0].bound if self.inlined else frozenset()

    def may_fail(self, params: Params) -> bool:
        return any(map(may_fail, inner_programs(params)))

    def numpy(self, step: Step) -> Callable[..., Any]:
        return interpreter(step.params[0])

    def origins(self, params: Params) -> Origins:
        """For each result, the input that it aliases, apart from small in-place updates."""
        return origins(params[0])

    def influence(self, active: Mask, params: Params) -> Mask:
        return find_active_outputs(params[0], active)

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return max(map(work, inner_programs(step.params)))

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        """The results and their tangents."""
        raise NotImplementedError(self.name)

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        """The results, and a function from their cotangents to those of the active inputs.

        A loop cannot be split into a primal and a linear half without choosing what to store,
        so these primitives make that choice themselves.
        """
        raise NotImplementedError(self.name)

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        """The results, and which of them have a leading batch axis."""
        raise NotImplementedError(self.name)


class Call(HigherOrder):
    """A program as one node. Its second parameter says whether it must be compiled."""

    inlined = True

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return UNBOUNDED_WORK if step.params[1] else super().work(step, inputs)


CALL = Call("call")
UNBOUNDED_WORK = 1 << 62


def call(program: Program, inputs: Sequence[Node], jitted: bool = False) -> list[Node]:
    return emit(CALL, inputs, program, jitted)


@memoize_on_program
def work(program: Program) -> int:
    """The work of its largest step, or of copying out its largest view."""
    shapes, first = [shape for shape, _ in program.types], len(program.inputs)
    steps = [s.op.work(s, [shapes[i] for i in s.inputs]) for s in program.steps]
    made = (program.steps[at - first] for at in program.outputs if at >= first)
    views = (math.prod(s.shape) for s in made if s.op.view and s.op not in (PICK, reshape))
    pairs = (
        (s, program.steps[at - first]) for s in program.steps for at in s.inputs if at >= first
    )
    copies = (math.prod(s.shape) for s, source in pairs if reshape_copies(s.op, source.op))
    return max([*steps, *views, *copies], default=0)


def reshape_copies(op: Primitive, source: Primitive) -> bool:
    """Whether it is a reshape of scattered elements, which NumPy copies one at a time."""
    return op is reshape and source.view and source not in (PICK, reshape, slice_)


@memoize_on_program
def total_work(program: Program) -> int:
    """The work of all its steps together."""
    shapes = [shape for shape, _ in program.types]
    return sum(s.op.work(s, [shapes[i] for i in s.inputs]) for s in program.steps)


@memoize_on_program
def may_fail(program: Program) -> bool:
    return any(step.op.may_fail(step.params) for step in program.steps)


@memoize_on_program
def has_jitted_call(program: Program) -> bool:
    return any(step.op is CALL and step.params[1] for step in program.all_steps())


@memoize_on_program
def uses(program: Program, *ops: Primitive) -> bool:
    return any(step.op in ops for step in program.all_steps())


@memoize_on_program
def inline_calls(program: Program) -> Program:
    """`program` with its calls replaced by their steps, so that calls need no rules."""

    def rule(step: Step, operands: list[Node]) -> Any:
        return (
            inline_calls(step.params[0]).apply(*operands)
            if step.op is CALL
            else replay(step, operands)
        )

    if not any(step.op is CALL for step in program.steps):
        return program
    return Program.build(program.inputs, lambda inputs: program.interpret(inputs, rule))


@memoize_on_program
def find_active_outputs(program: Program, active: Mask) -> Mask:
    """Which outputs may have a tangent when the `active` inputs do."""
    marks: list[Any] = list(active)
    for step in program.steps:
        given = tuple([marks[index] for index in step.inputs])
        if step.op is PICK:
            marks.append(step.dtype in INEXACT and given[0][step.params[0]])
        elif step.dtype is None:
            reached = step.op.influence(given, step.params) if any(given) else None
            marks.append(reached or (step.op.smooth and any(given),) * len(step.shape))
        else:
            marks.append(step.op.smooth and step.dtype in INEXACT and any(given))
    return tuple(marks[index] for index in program.outputs)


@memoize_on_program
def find_active_inputs(program: Program) -> Mask:
    """Which inputs may have a cotangent when the outputs do."""
    program = inline_calls(program)
    reached = set(program.outputs)
    for index, step in reversed(list(enumerate(program.steps, len(program.inputs)))):
        if index in reached and step.op.smooth:
            reached.update(step.inputs)
    return tuple(index in reached for index in range(len(program.inputs)))


@memoize_on_program
def origins(program: Program) -> Origins:
    """For each output, the input that it aliases, apart from small in-place updates."""
    found: list[Any] = list(range(len(program.inputs)))
    for step in program.steps:
        given = [found[index] for index in step.inputs]
        if isinstance(step.op, HigherOrder):
            found.append([None if at is None else given[at] for at in step.op.origins(step.params)])
        elif step.op is PICK:
            found.append(given[0] and given[0][step.params[0]])
        else:
            found.append(given[0] if step.op.overwrites else None)
    return tuple(found[index] for index in program.outputs)


def find_carry_origins(body: Program, carried: int) -> Origins:
    """`origins` for a loop: a result aliases an input only if it is that same carry."""
    return tuple(
        at if at == origin and at < carried else None for at, origin in enumerate(origins(body))
    )


def enclose(
    types: Sequence[Type],
    free: Iterable[Node | None],
    *bodies: Callable[[list[Node]], Sequence[Node]],
) -> tuple[list[Program], list[Node]]:
    """Closure conversion: programs for `bodies`, and the `free` nodes that they capture.

    The captured nodes are each program's last inputs.
    """
    since, inputs = serial(), [placeholder(*type_) for type_ in types]
    outputs = [body(list(inputs)) for body in bodies]
    outside = set(filter(None, free))
    stops = outside.union(inputs).__contains__
    orders = [find_needed(nodes, stops, since) for nodes in outputs]
    used = list(dict.fromkeys(node for order in orders for node in order if node in outside))
    pairs = zip(outputs, orders, strict=True)
    return [Program.of([*inputs, *used], nodes, order) for nodes, order in pairs], used


def types_of(nodes: Iterable[Node]) -> list[Type]:
    return [node.type for node in nodes]
