"""Derivative programs that test their hazards, and fall back on a limit where one is present."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from pullback._control.branch import COND, cond
from pullback._control.custom import Checkpoint
from pullback._control.loop import WHILE
from pullback._control.scan import SCAN
from pullback._control.structural_zeros import with_supports
from pullback._ir.node import PICK, Node, Params, Step, Tangents, constant, placeholder, walk
from pullback._ir.program import Program, emit, inner_programs, memoize_on_program, replay
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import (
    bitwise_or,
    cast,
    divide,
    less,
    less_equal,
    maximum,
)
from pullback._primitives.higher_order import (
    Batch,
    Call,
    HigherOrder,
    Origins,
    Pullback,
    inline_calls,
    types_of,
    uses,
)
from pullback._primitives.linalg.degeneracy import limits
from pullback._primitives.linalg.factorizations import Factorization
from pullback._primitives.linalg.hazards import Hazard, mark
from pullback._primitives.linalg.spectral import Decomposition
from pullback._primitives.masks import Mask, cut, select_masked
from pullback._primitives.random import fork
from pullback._primitives.reductions import max_
from pullback._support.dtypes import bool_, float64, uint64
from pullback._tensor.degeneracy.extrapolation import LIMIT, Fallback
from pullback._tensor.degeneracy.trials import hazards
from pullback._transforms import autodiff
from pullback._transforms.batching import batch_program, force_batched


class DegeneracyGuard(HigherOrder):
    """Passes on its first inputs, the derivatives, or their limits if the next input is true.

    The inputs of the `Fallback`, which is its second parameter, follow. A derivative passes through
    it, since that derivative gets a guard of its own.
    """

    inlined = True

    def __call__(
        self, fallback: Fallback, plain: Sequence[Node], flag: Node, inputs: Sequence[Node]
    ) -> list[Node]:
        def body(nodes: list[Node]) -> list[Node]:
            plain, (flag,), inputs, _ = cut(nodes, len(types), 1, len(fallback.program.inputs))
            return cond(flag, lambda: LIMIT.of(fallback, inputs, types), lambda: plain, nodes)

        types, operands = tuple(types_of(plain)), [*plain, flag, *inputs]
        if uses(fallback.program, fork):  # shows `vmap` that the fallback draws random samples
            operands.append(fork(constant(0, uint64)))
        return emit(self, operands, Program.build(types_of(operands), body), fallback)

    def origins(self, params: Params) -> Origins:
        return (None,) * len(params[0].outputs)

    def influence(self, active: Mask, params: Params) -> Mask:
        return active[: len(params[0].outputs)]

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return 0

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        return emit(self, inputs, *params), tangents[: len(params[0].outputs)]

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        others = [None] * (len(inputs) - len(params[0].outputs))
        return emit(self, inputs, *params), lambda given: select_masked([*given, *others], active)

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        fallback: Fallback = params[1]
        counts = len(params[0].outputs), 1, len(fallback.program.inputs)
        (plain, (flag,), operands, _), masks = cut(inputs, *counts), cut(batched, *counts)
        program, marks = batch_program(fallback.program, tuple(masks[2]), batch)
        if marks != (wanted := tuple(map(max, marks, masks[0]))):
            program, _ = batch_program(fallback.program, tuple(masks[2]), batch, wanted)
        plain = force_batched(plain, tuple(masks[0]), wanted, batch)
        return self(fallback.of(program), plain, _any(flag), operands), wanted


GUARD = DegeneracyGuard("guard")


def _any(x: Node) -> Node:
    return max_(x, range(x.ndim))


def _is_present(hazard: Hazard, level: Node, order: int) -> Node:
    if hazard is not Hazard.GAP:
        return _any(level if level.dtype is bool_ else less(0, level))
    # Rounding errors are divided by a gap once for each order. In a larger matrix, one pair of
    # values carries less of the result.
    error, least, *_ = limits(level.dtype)
    gap = (float(np.finfo(level.dtype).eps) / error) ** (1 / order)
    gap_here = divide(3 * gap, maximum(constant(level.shape[-2], float64), 3))
    return _any(less_equal(level, cast(maximum(gap_here, least), level.dtype)))


def _flag(program: Program, inputs: Sequence[Node], order: int) -> list[Node]:
    """The outputs of `program`, and then whether any of its hazards is present."""
    flags: dict[Any, Node] = {}

    def rule(step: Step, operands: list[Node]) -> Any:
        if step.op is mark and (key := (step.params[0], operands[1])) not in flags:
            if step.params[0] is not Hazard.FLOOR:
                flags[key] = _is_present(*key, order)
        elif any(uses(inner, mark) for inner in inner_programs(step.params)):
            *outputs, flag = _flag_inside(step, operands, order)
            flags[flag] = _any(flag)
            return outputs
        return replay(step, operands)

    outputs = program.interpret(inputs, rule)
    return [*outputs, reduce(bitwise_or, flags.values(), constant(False, bool_))]


@memoize_on_program
def _add_hazard_flag(program: Program, order: int) -> Program:
    return Program.build(program.inputs, lambda inputs: _flag(program, inputs, order))


def _flag_inside(step: Step, operands: list[Node], order: int) -> list[Node]:
    """The results of a step that holds programs, and then its flags."""
    op, params, no = step.op, step.params, constant(False, bool_)
    if op in (COND, SCAN) or isinstance(op, Call | Checkpoint):
        return emit(
            op, operands, *(_add_hazard_flag(p, order) if type(p) is Program else p for p in params)
        )
    if op is not WHILE:  # a derivative has no other kind of step round a rule of its own
        return [*replay(step, operands), no]
    (body, test), carried = params, len(step.shape)

    def run_body(nodes: list[Node]) -> list[Node]:
        before = nodes.pop(carried)
        *carry, flag = _flag(body, nodes, order)
        return [*carry, bitwise_or(before, flag)]

    types = [*body.inputs[:carried], no.type, *body.inputs[carried:]]
    test = Program.build(types, lambda xs: params[1].apply(*xs[:carried], *xs[carried + 1 :]))
    operands = [*operands[:carried], no, *operands[carried:]]
    return emit(op, operands, Program.build(types, run_body), test)


@memoize_on_program
def _strip_guards(program: Program) -> Program:
    """`program` without guards, so that its derivative can be taken at nearby points."""

    def rule(step: Step, operands: list[Node]) -> Any:
        if step.op is not GUARD:
            params = tuple(_strip_guards(p) if type(p) is Program else p for p in step.params)
            return replay(step._replace(params=params), operands)
        inner = step.params[1].program
        plain, flag, inputs, _ = cut(operands, len(step.shape), 1, len(inner.inputs))
        if any(isinstance(x.op, Decomposition | Factorization | HigherOrder) for x in walk(flag)):
            return plain
        return inner.apply(*inputs)  # `vjp` or `linearize` ran the decompositions beforehand

    if not uses(program, GUARD):
        return program
    return Program.build(
        program.inputs, lambda inputs: inline_calls(program).interpret(inputs, rule)
    )


def _hoist_decompositions(program: Program, active: Mask) -> tuple[Program, Program]:
    """A program for the decompositions of constants, and the rest, which takes their results first.

    A function may rely on the bases of those, which a trial in double precision would change.
    """
    inputs = [placeholder(*type_) for type_ in program.inputs]
    outputs = program.apply(*inputs)
    varying, fixed = {*select_masked(inputs[: len(active)], active), *inputs[len(active) :]}, []
    for node in walk(outputs):
        if not varying.isdisjoint(node.inputs):
            varying.add(node)
        elif node.op is PICK and isinstance(node.inputs[0].op, Decomposition):
            fixed.append(node)
    if program.bound:  # each half would have to find the sizes that depend on data
        fixed = []
    return Program.of(inputs, fixed), Program.of([*fixed, *inputs], outputs)


def _derive_with_guard(
    derive: Callable[[Program, Mask, Mask], Program], program: Program, active: Mask, given: Mask
) -> Program:
    plain = derive(program, active, given)
    if not uses(plain, mark):
        return plain
    inner = (step.params[1].order for step in plain.all_steps() if step.op is GUARD)
    order, count = 1 + max(inner, default=0), len(program.outputs)
    whole = _strip_guards(derive(_strip_guards(program), active, given))
    whole = with_supports(whole, tuple(at >= len(active) for at in range(len(whole.inputs))))
    alone = Program.build(whole.inputs, lambda inputs: whole.apply(*inputs)[count:])
    if not (kinds := {step.params[0] for step in hazards(alone)}):
        return plain
    # Singular vectors and the factors of `qr` may jump, which a limit along one line would miss.
    continuous = kinds == {Hazard.SPECTRUM}
    directional = derive is autodiff.jvp_program and order == 1 and continuous
    constants, rest = _hoist_decompositions(alone, active)
    fallback = Fallback(rest, order, (False,) * len(constants.outputs) + active, directional)

    def body(inputs: list[Node]) -> list[Node]:
        *outputs, flag = _flag(plain, inputs, order)
        operands = [*constants.apply(*inputs), *inputs]
        return [*outputs[:count], *GUARD(fallback, outputs[count:], flag, operands)]

    return Program.build(plain.inputs, body)


@memoize_on_program
def jvp_program(program: Program, active: Mask, wanted: Mask) -> Program:
    """The jvp of a whole function of the user's, guarded against degeneracy."""
    return _derive_with_guard(autodiff.jvp_program, program, active, wanted)


@memoize_on_program
def vjp_program(program: Program, active: Mask, given: Mask) -> Program:
    """The vjp of a whole function of the user's, guarded against degeneracy."""
    return _derive_with_guard(autodiff.vjp_program, program, active, given)
