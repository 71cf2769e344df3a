"""Checking that a user's function is linear, which transposing it takes for granted.

Transposing would drop a constant that is added, and take a loop's derivative at zero for the loop.
So each value is classified, through loops and branches. Only those that reach a result must pass.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np

from pullback._control.custom import Checkpoint
from pullback._control.flow import ControlFlow
from pullback._control.scan import SCAN
from pullback._ir.node import CONSTANT, Node, Step, placeholder
from pullback._ir.program import Program, inner_programs, memoize_on_program
from pullback._ir.source import here
from pullback._primitives.arithmetic import add, complex_, subtract, where
from pullback._primitives.higher_order import HigherOrder, inline_calls
from pullback._primitives.indexing import scatter
from pullback._primitives.masks import Mask, find_fixed_point
from pullback._primitives.views import blank, concat, update
from pullback._support.dtypes import INEXACT


class _Degree(Enum):
    ZERO = auto()
    FIXED = auto()  # it does not depend on the arguments
    LINEAR = auto()


ZERO, FIXED, LINEAR = _Degree
Linearity: TypeAlias = _Degree | str  # a string is the error for a value that is none of those


def check_linear(program: Program, arguments: int) -> None:
    """Raise unless the outputs are linear in so many first inputs."""
    given = (LINEAR,) * arguments + (FIXED,) * (len(program.inputs) - arguments)
    if isinstance(found := _join([LINEAR, *_classify(program, given)]), str):
        raise TypeError(found)


def _join(terms: Sequence[Linearity]) -> Linearity:
    """For a value that is made of these terms, or may be any of them."""
    if error := next((x for x in terms if isinstance(x, str)), None):
        return error
    if LINEAR in terms and FIXED in terms:
        return _explain("it adds a constant")
    return LINEAR if LINEAR in terms else FIXED if FIXED in terms else ZERO


def _explain(cause: str) -> str:
    return f"linear_transpose: the function is not linear, since {cause}, at {here().quote()}"


def _find_varying(values: Sequence[Linearity]) -> Mask:
    return tuple(x not in (ZERO, FIXED) for x in values)


@memoize_on_program
def _classify(program: Program, given: tuple[Linearity, ...]) -> list[Linearity]:
    program = inline_calls(program)

    def rule(step: Step, operands: list[Linearity]) -> Any:
        if isinstance(step.op, HigherOrder):
            return _classify_call(step, tuple(operands))
        found = _classify_step(program, step, operands)
        return [found] * len(step.shape) if step.dtype is None else found

    outputs: list[Linearity] = program.interpret(given, rule)
    return outputs


def _classify_step(program: Program, step: Step, operands: list[Linearity]) -> Linearity:
    op = step.op
    if op is CONSTANT and type(step.params[0]) is bytes and step.dtype in INEXACT:
        return FIXED if np.any(op.numpy(step)()) else ZERO
    if op is blank and step.dtype in INEXACT:
        return ZERO
    if isinstance(found := _join([x for x in operands if x is not FIXED]), str):
        return found
    if op in (add, subtract, complex_, concat, update, scatter, where):
        terms = operands[op is where : 2 if op is scatter else None]  # no condition, no indices
        if (found := _join(terms)) is not LINEAR:
            return found
    degree = LINEAR if LINEAR in operands else ZERO  # a linear map of zeros is zero
    if degree not in operands:
        return FIXED
    if step.dtype is not None and step.dtype not in INEXACT:
        return _explain(f"{op.name} gives {step.dtype}") if degree is LINEAR else FIXED
    try:
        _try_transpose(program, step, tuple(x is degree for x in operands))
    except TypeError as refusal:
        return str(refusal) if degree is LINEAR else FIXED
    return degree


def _try_transpose(program: Program, step: Step, linear: Mask) -> None:
    inputs = tuple(placeholder(*program.types[at]) for at in step.inputs)
    node = Node(step.op, inputs, step.params, step.shape, step.dtype)
    many = step.dtype is None
    cotangent: Any = [placeholder(*x) for x in step.shape] if many else placeholder(*node.type)
    step.op.transpose(node, cotangent, linear)


def _classify_call(step: Step, given: tuple[Linearity, ...]) -> list[Linearity]:
    op, body = step.op, inline_calls(step.params[0])
    if not isinstance(op, ControlFlow):
        if isinstance(op, Checkpoint) or all(x.dtype is not None for x in body.steps):
            return _classify(body, given)
        # Under a custom rule, a solver or a callback shows nothing, so the rule is believed.
        found = _join([x for x in given if x is not FIXED])
        return [found if found is not ZERO and x in INEXACT else FIXED for _, x in step.shape]
    if op.is_branch:
        sides = zip(*(_classify(side, given[1:]) for side in step.params), strict=True)
        tests, results = given[:1], list(map(_join, sides))
    else:
        carried = step.params[1] if op is SCAN else len(step.shape)
        given = _classify_carries(body, given, carried)
        tests = tuple(_classify(test, given)[0] for test in inner_programs(step.params[1:]))
        results = [*given[:carried], *_classify(body, given)[carried:]]
    return [*tests] * len(results) if any(_find_varying(tests)) else results


def _classify_carries(
    body: Program, given: tuple[Linearity, ...], carried: int
) -> tuple[Linearity, ...]:
    """What holds for a loop's inputs at every step."""

    def propagate(varying: Mask) -> Mask:
        return _find_varying(_classify(body, tuple(LINEAR if x else FIXED for x in varying)))

    varying = find_fixed_point(_find_varying(given), carried, propagate)[:carried]
    following: Sequence[Linearity] = [LINEAR] * carried
    for _ in range(carried + 1):  # each round takes an error one carry further
        triples = zip(given, following, varying, strict=False)
        carries = (_join([a, b]) if varies else FIXED for a, b, varies in triples)
        given = (*carries, *given[carried:])
        following = _classify(body, given)
    return given
