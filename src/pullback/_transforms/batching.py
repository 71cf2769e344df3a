"""Batching: every batched value gains a leading axis."""

from collections.abc import Sequence
from typing import Any

from pullback._ir.data_sizes import RaggedError
from pullback._ir.node import Node, Step, Type, results
from pullback._ir.program import Program, inner_programs, memoize_on_program
from pullback._primitives.arithmetic import cast
from pullback._primitives.higher_order import Batch, HigherOrder, inline_calls, uses
from pullback._primitives.indexing import stand_in
from pullback._primitives.masks import Mask
from pullback._primitives.random import fork, threefry
from pullback._primitives.views import iota_along, with_batch
from pullback._support import dtypes


def batch_through(
    program: Program, inputs: Sequence[Node], batched: Mask, batch: Batch
) -> tuple[list[Node], Mask]:
    """The outputs of `program` on a batch, and which of them are batched."""

    def rule(step: Step, operands: list[tuple[Node, bool]]) -> Any:
        nodes, marks = [x for x, _ in operands], tuple(has for _, has in operands)
        if batch.fresh_samples and step.op is fork:
            element = iota_along((batch.size, *step.shape), 0)
            return fork(threefry(nodes[0], cast(element, dtypes.uint64))), True
        if isinstance(step.op, HigherOrder):
            samples = batch.fresh_samples and any(
                uses(p, fork) for p in inner_programs(step.params)
            )
            if samples or any(marks):
                return _batch_call(
                    step, nodes, marks, batch._replace(in_turn=None) if samples else batch
                )
        if step.op is stand_in:
            return stand_in.lend(*nodes) if all(marks) else nodes[1], marks[1]
        node = (
            step.op.batch(nodes, marks, step.params)
            if any(marks)
            else step.op.bind(tuple(nodes), step.params)
        )
        return (
            [(x, any(marks)) for x in results(node)] if node.dtype is None else (node, any(marks))
        )

    outputs = inline_calls(program).interpret(list(zip(inputs, batched, strict=True)), rule)
    return [node for node, _ in outputs], tuple(has for _, has in outputs)


def _batch_call(step: Step, nodes: list[Node], marks: Mask, batch: Batch) -> Any:
    op: Any = step.op
    try:
        inner = batch if op.inlined else batch._replace(in_turn=None)  # only the outermost loop
        return list(zip(*op.batch_all(nodes, marks, step.params, inner), strict=True))
    except RaggedError:
        if batch.in_turn is None or op.binds(step.params):
            raise
    return [(x, True) for x in batch.in_turn(step, nodes, marks, batch.size)]


def add_batch_to_types(types: Sequence[Type], batched: Mask, batch: Batch) -> list[Type]:
    pairs = zip(types, batched, strict=True)
    return [((batch.size, *shape) if has else shape, dtype) for (shape, dtype), has in pairs]


def force_batched(nodes: Sequence[Node], batched: Mask, wanted: Mask, batch: Batch) -> list[Node]:
    """`nodes`, with a batch axis given to each `wanted` one that lacks it."""
    triples = zip(nodes, batched, wanted, strict=True)
    return [with_batch(node, has or not want, batch.size) for node, has, want in triples]


@memoize_on_program
def batch_program(
    program: Program, batched: Mask, batch: Batch, wanted: Mask | None = None
) -> tuple[Program, Mask]:
    """`program` on a batch, and which outputs are batched: those that must be, or `wanted`."""
    marks: Mask = ()

    def body(inputs: list[Node]) -> list[Node]:
        nonlocal marks
        outputs, marks = batch_through(program, inputs, batched, batch)
        return force_batched(outputs, marks, wanted or marks, batch)

    return Program.build(add_batch_to_types(program.inputs, batched, batch), body), wanted or marks
