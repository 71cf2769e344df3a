"""Scan residuals: what each step saves for the backward loop."""

import math
from collections.abc import Iterable
from typing import Any

from pullback._ir.data_sizes import find_needed
from pullback._ir.node import Node, Step, Type, placeholder
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._ir.sizes import size_hint
from pullback._primitives.contraction import matmul
from pullback._primitives.higher_order import find_active_outputs, inline_calls
from pullback._primitives.masks import Mask, cut, select_masked
from pullback._primitives.squares import RECALLED
from pullback._transforms.autodiff import vjp_through

MAX_CARRIES = 8  # a step saves its matmuls if they are at most this many times its carry


@memoize_on_program
def choose_residuals(
    body: Program, active: Mask, carried: int, moving: int
) -> tuple[Program, Program, Mask]:
    """Decide which matmul results a scan saves, instead of computing them again.

    Returns the body that also outputs them, the body that takes them as its last inputs, and a mask
    of the carries and residuals that the backward step reads.
    """
    has_matmul = any(step.op is matmul for step in inline_calls(body).steps)
    if has_matmul and not inline_calls(body).bound:  # data-dependent sizes cannot be stacked
        saving, reusing = _split_at_matmuls(inline_calls(body), moving)
        residuals = reusing.inputs[len(active) :]
        read = _read_by_adjoint(reusing, (*active, *[False] * len(residuals)))
        wanted = read[len(active) :]
        if (
            0
            < _bytes(select_masked(residuals, wanted))
            <= MAX_CARRIES * _bytes(body.inputs[:carried])
        ):
            return saving, reusing, read[:carried] + wanted
    return body, body, _read_by_adjoint(body, active)[:carried]


def _bytes(types: Iterable[Type]) -> int:
    return sum(size_hint(math.prod(shape)) * dtype.itemsize for shape, dtype in types)


def _split_at_matmuls(body: Program, moving: int) -> tuple[Program, Program]:
    """Those two bodies, for the matmuls that depend on the first `moving` inputs."""
    changing, steps = set(range(moving)), []
    for index, step in enumerate(body.steps, len(body.inputs)):
        if not changing.isdisjoint(step.inputs):
            changing.add(index)
            steps += [step] * (step.op is matmul)
    places = {id(step): at for at, step in enumerate(steps)}

    def save(inputs: list[Node]) -> list[Node]:
        residuals: list[Node] = []

        def rule(step: Step, operands: list[Node]) -> Any:
            new = replay(step, operands)
            residuals.extend([new] * (id(step) in places))
            return new

        return [*body.interpret(inputs, rule), *residuals]

    def reuse(nodes: list[Node]) -> Any:
        inputs, residuals = cut(nodes, len(body.inputs))

        def rule(step: Step, operands: list[Node]) -> Any:
            new, at = replay(step, operands), places.get(id(step))
            return new if at is None else RECALLED.bind((residuals[at], new))

        return body.interpret(inputs, rule)

    types = [*body.inputs, *((step.shape, step.dtype) for step in steps)]
    return Program.build(body.inputs, save), Program.build(types, reuse)


def _read_by_adjoint(body: Program, active: Mask) -> Mask:
    """Which inputs the backward step needs the values of."""
    inputs = [placeholder(*type_) for type_ in body.inputs]
    wanted = find_active_outputs(body, active)
    seeds = [
        placeholder(*type_) if has else None
        for type_, has in zip(body.results, wanted, strict=True)
    ]
    read = set(
        find_needed(vjp_through(body, inputs, active, seeds), {*inputs, *seeds}.__contains__)
    )
    return tuple(x in read for x in inputs)
