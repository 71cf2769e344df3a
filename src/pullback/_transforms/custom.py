"""Primitives that change how a program is differentiated: checkpoints and custom rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

from pullback._graph.dtypes import INEXACT
from pullback._graph.node import Node, Params, Tangents, placeholder
from pullback._graph.program import Program, derived, emit
from pullback._graph.sizes import Dim
from pullback._primitives.arithmetic import barrier
from pullback._primitives.reductions import sum_
from pullback._primitives.views import or_zeros, zeros
from pullback._transforms.batching import batch_program, batch_through, batched_types, forced
from pullback._transforms.compound import (
    Batch,
    Compound,
    Mask,
    Pullback,
    chosen,
    cut,
    dense,
    flat,
    present,
    spread,
)
from pullback._transforms.derivatives import (
    pull_through,
    push_through,
    split,
    transpose,
    vjp_program,
)


class Checkpoint(Compound):
    """Keeps only its inputs for the backward pass, which computes the program again."""

    inlined = True

    def push(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        return push_through(
            params[0], inputs, tangents, lambda joint, nodes: emit(self, nodes, joint)
        )

    def pull(self, inputs: list[Node], active: Mask, params: Params) -> tuple[list[Node], Pullback]:
        def back(cotangents: Tangents) -> Tangents:
            again = _behind_barrier(vjp_program(params[0], active, present(cotangents)), active)
            return emit(self, [*inputs, *filter(None, cotangents)], again)[len(cotangents) :]

        return emit(self, inputs, *params), back

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        program, marks = batch_program(params[0], batched, batch)
        return emit(self, inputs, program), marks


@derived
def _behind_barrier(program: Program, active: Mask) -> Program:
    def body(inputs: list[Node]) -> list[Node]:
        hidden = [barrier(x) if x.shape else x for x in inputs[: len(active)]]
        return program.apply(*hidden, *inputs[len(active) :])

    return Program.build(program.inputs, body)


class Rule:
    """A user's derivative rule, traced when it is first needed, since it may use itself.

    Its program takes the function's inputs and then seeds, and gives the function's outputs
    and then derivatives. Rules with equal keys are taken to be the same.
    """

    def __init__(self, key: Hashable, trace: Callable[[], Program]) -> None:
        self.key, self.trace = key, trace

    @cached_property
    def program(self) -> Program:
        return flat(self.trace())

    def with_sizes(self, sizes: Mapping[str, Dim]) -> Rule:
        return Rule((self, *sizes.items()), lambda: self.program.with_sizes(sizes))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self.key == other.key


class Custom(Compound):
    """Parameters: the function, its `Rule`, how many inputs are arguments, and its name."""

    inlined = True
    seeded_by_outputs: bool

    def _refuse_closure(self, active: Mask, params: Params) -> None:
        if any(active[params[2] :]):
            raise TypeError(
                f"{self.name}: {params[3]} closes over a tensor that is being differentiated, "
                "which its rule does not cover; pass that tensor as an argument"
            )

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        program, rule, count, name = params
        outputs, arguments = (True,) * len(program.outputs), batched[:count]
        marks = (*batched, *(outputs if self.seeded_by_outputs else arguments))

        def body(nodes: list[Node]) -> list[Node]:
            values, have = batch_through(rule.program, nodes, marks, batch)
            values, derivatives = cut(
                forced(values, have, (True,) * len(have), batch), len(outputs)
            )
            if self.seeded_by_outputs:  # an argument that the batch shares gets the sum
                derivatives = [
                    d if has else sum_(d, [0])
                    for d, has in zip(derivatives, arguments, strict=True)
                ]
            return values + derivatives

        def trace() -> Program:
            return Program.build(batched_types(rule.program.inputs, marks, batch), body)

        program = batch_program(program, batched, batch, outputs)[0]
        return emit(
            self, inputs, program, Rule((rule, batched, batch), trace), count, name
        ), outputs


class CustomJvp(Custom):
    seeded_by_outputs = False

    def push(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        program, rule, count, _ = params
        self._refuse_closure(present(tangents), params)
        seeds = map(or_zeros, tangents[:count], inputs)
        outputs, pushed = cut(rule.program.apply(*inputs, *seeds), len(program.outputs))
        return outputs, pushed

    def pull(self, inputs: list[Node], active: Mask, params: Params) -> tuple[list[Node], Pullback]:
        program, rule, count, _ = params
        self._refuse_closure(active, params)

        def back(cotangents: Tangents) -> Tangents:
            adjoint = _transposed(rule.program, active, present(cotangents))
            return adjoint.apply(*inputs, *filter(None, cotangents))

        still = rule.program.apply(*inputs, *(zeros(*x.type) for x in inputs[:count]))
        return still[: len(program.outputs)], back


@derived
def _transposed(rule: Program, active: Mask, given: Mask) -> Program:
    """(inputs, cotangents of the given outputs) -> cotangents of the active inputs."""
    types = rule.inputs[: len(active)]

    def body(nodes: list[Node]) -> list[Node]:
        inputs, cotangents = cut(nodes, len(active))
        seeds = [placeholder(*type_) for type_ in chosen(types, active)]
        tangents = map(or_zeros, spread(seeds, active)[: len(rule.inputs) - len(active)], inputs)
        pushed = rule.apply(*inputs, *tangents)[len(given) :]
        return dense(transpose(seeds, pushed, spread(cotangents, given)), seeds, present(seeds))

    return Program.build([*types, *chosen(rule.results[: len(given)], given)], body)


class CustomVjp(Custom):
    seeded_by_outputs = True

    def pull(self, inputs: list[Node], active: Mask, params: Params) -> tuple[list[Node], Pullback]:
        program, rule, count, _ = params
        self._refuse_closure(active, params)
        forward, backward = split(rule.program, len(inputs), len(program.outputs))
        outputs, residuals = cut(forward.apply(*inputs), len(program.outputs))

        def back(cotangents: Tangents) -> Tangents:
            return chosen(
                backward.apply(*residuals, *map(or_zeros, cotangents, outputs)), active[:count]
            )

        return outputs, back

    def push(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        # The rule applies the adjoint, so the adjoint of the rule is the forward derivative.
        program, rule, count, _ = params
        self._refuse_closure(present(tangents), params)
        forward, backward = split(rule.program, len(inputs), len(program.outputs))
        outputs, residuals = cut(forward.apply(*inputs), len(program.outputs))
        smooth = tuple(y.dtype in INEXACT for y in outputs)
        origin = [*residuals, *(zeros(*y.type) for y in outputs)]
        pushed = pull_through(
            backward, origin, (False,) * len(residuals) + smooth, tangents[:count]
        )
        return outputs, spread(pushed, smooth)


CHECKPOINT, CUSTOM_JVP, CUSTOM_VJP = (
    Checkpoint("checkpoint"),
    CustomJvp("custom_jvp"),
    CustomVjp("custom_vjp"),
)
