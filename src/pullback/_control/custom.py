"""Primitives that change how a program is differentiated: checkpoints and custom rules."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from pullback._ir.node import Node, Params, Tangents, constant, placeholder
from pullback._ir.program import Program, emit, memoize_on_program
from pullback._ir.sizes import Sizes
from pullback._primitives.arithmetic import add, barrier, stop_gradient
from pullback._primitives.higher_order import Batch, HigherOrder, Pullback, inline_calls, uses
from pullback._primitives.masks import Mask, cut, dense, present, select_masked, spread
from pullback._primitives.random import fork
from pullback._primitives.reductions import sum_
from pullback._primitives.views import or_zeros, zeros
from pullback._support.cache import cached_property
from pullback._support.dtypes import INEXACT, uint64
from pullback._transforms.autodiff import (
    jvp_through,
    split,
    transpose,
    vjp_program,
    vjp_through,
)
from pullback._transforms.batching import (
    add_batch_to_types,
    batch_program,
    batch_through,
    force_batched,
)


class Checkpoint(HigherOrder):
    """Keeps only its inputs for the backward pass, which computes the program again."""

    inlined = True

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        return jvp_through(
            params[0], inputs, tangents, lambda joint, nodes: emit(self, nodes, joint)
        )

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        def back(cotangents: Tangents) -> Tangents:
            again = _behind_barrier(vjp_program(params[0], active, present(cotangents)), active)
            return emit(self, [*inputs, *filter(None, cotangents)], again)[len(cotangents) :]

        return emit(self, inputs, *params), back

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        program, marks = batch_program(params[0], batched, batch)
        return emit(self, inputs, program), marks


class Replay(Checkpoint):
    """A derivative, applied later, that repeats the random samples of its forward pass.

    Its first input is a sample from that pass. A `vmap` that does not batch this input began after
    the samples were drawn, and so must not change them.
    """

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        batch = batch._replace(fresh_samples=batch.fresh_samples and batched[0])
        return super().batch_all(inputs, batched, params, batch)


@memoize_on_program
def guard_replay(program: Program, inputs: int, outputs: int) -> tuple[Program, Program]:
    """The two halves from `split`, made safe for batching the second one alone."""
    first, second = split(program, inputs, outputs)
    if not uses(second, fork):
        return first, second
    types = [((), uint64), *second.inputs]
    inner = Program.build(types, lambda xs: second.apply(*xs[1:]))

    def with_sample(nodes: list[Node]) -> list[Node]:
        values, residuals = cut(first.apply(*nodes), outputs)
        return [*values, fork(constant(0, uint64)), *residuals]

    replayed = Program.build(types, lambda xs: emit(REPLAY, xs, inner))
    return Program.build(first.inputs, with_sample), replayed


@memoize_on_program
def _behind_barrier(program: Program, active: Mask) -> Program:
    def body(inputs: list[Node]) -> list[Node]:
        hidden = [barrier(x) if x.shape else x for x in inputs[: len(active)]]
        return program.apply(*hidden, *inputs[len(active) :])

    return Program.build(program.inputs, body)


class CustomRule:
    """A user's derivative rule, traced when it is first needed, since it may use itself.

    Its program takes the function's inputs and then seeds, and gives the function's outputs
    and then derivatives. Rules with equal keys are taken to be the same.
    """

    def __init__(
        self,
        key: Hashable,
        trace: Callable[[], Program],
        code: Hashable = None,
        function: CustomRule | None = None,
    ) -> None:
        self.key, self.trace = key, trace
        self.code = code  # of the function, the same for all its calls
        self.function = function  # its body, if the call only passes on what that has given

    @cached_property
    def program(self) -> Program:
        return inline_calls(self.trace())

    def with_sizes(self, sizes: Sizes) -> CustomRule:
        key, function = (self, *sizes.items()), self.function and self.function.with_sizes(sizes)
        return CustomRule(key, lambda: self.program.with_sizes(sizes), self.code, function)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomRule) and self.key == other.key


class Custom(HigherOrder):
    """Parameters: the function, its `CustomRule`, how many inputs are arguments, and its name.

    The rule covers the arguments. The derivative with respect to the other inputs, which the
    function closes over, is that of its body.
    """

    inlined = True
    seeded_by_outputs: bool

    def influence(self, active: Mask, params: Params) -> Mask:
        return tuple(any(active) and dtype in INEXACT for _, dtype in params[0].results)

    def _reattach_rule(self, outputs: list[Node], inputs: list[Node], params: Params) -> list[Node]:
        """Make the rule the derivative of the `outputs` that it computed, for higher orders."""
        program, rule, count, name = params
        function = rule.function or CustomRule(program, lambda: params[0])
        program, wider = _pass_outputs_on(rule.program, len(inputs), len(outputs), function)
        return emit(self, [*inputs, *map(stop_gradient, outputs)], program, wider, count, name)

    def _find_closure(self, active: Mask, params: Params) -> tuple[Program, Mask] | None:
        """The function's body and which of its inputs are `active`, if its closure has any."""
        program, rule, count, _ = params
        if not any(active[count:]):
            return None
        body = rule.function.program if rule.function else inline_calls(program)
        return body, (False,) * count + active[count : len(body.inputs)]

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        outputs, found = self._jvp_arguments(inputs, tangents[: params[2]], params)
        if closure := self._find_closure(present(tangents), params):
            body, active = closure
            given = [
                t if is_active else None for t, is_active in zip(tangents, active, strict=False)
            ]
            more = jvp_through(body, inputs[: len(active)], given, lambda p, xs: p.apply(*xs))[1]
            found = [add(a, b) if a and b else a or b for a, b in zip(found, more, strict=True)]
        return outputs, found

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        own = active[: params[2]] + (False,) * (len(active) - params[2])
        outputs, back = self._vjp_arguments(inputs, own, params)
        if not (closure := self._find_closure(active, params)):
            return outputs, back
        body, mask = closure
        return outputs, lambda given: [
            *back(given),
            *vjp_through(body, inputs[: len(mask)], mask, given),
        ]

    def _jvp_arguments(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        raise NotImplementedError(self.name)

    def _vjp_arguments(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        raise NotImplementedError(self.name)

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        program, rule, count, name = params
        outputs, arguments = (True,) * len(program.outputs), batched[:count]
        marks = (*batched, *(outputs if self.seeded_by_outputs else arguments))

        def body(nodes: list[Node]) -> list[Node]:
            values, have = batch_through(rule.program, nodes, marks, batch)
            values, derivatives = cut(
                force_batched(values, have, (True,) * len(have), batch), len(outputs)
            )
            if self.seeded_by_outputs:  # an argument that the batch shares gets the sum
                derivatives = [
                    d if has else sum_(d, [0])
                    for d, has in zip(derivatives, arguments, strict=True)
                ]
            return values + derivatives

        def trace() -> Program:
            return Program.build(add_batch_to_types(rule.program.inputs, marks, batch), body)

        program = batch_program(program, batched, batch, outputs)[0]
        function = rule.function and _batch_lazily(rule.function, batched, batch)
        each_rule = CustomRule((rule, batched, batch), trace, rule.code, function)
        return emit(self, inputs, program, each_rule, count, name), outputs


def _batch_lazily(lazy: CustomRule, batched: Mask, batch: Batch) -> CustomRule:
    def trace() -> Program:
        program = lazy.program
        outputs = (True,) * len(program.outputs)
        return batch_program(program, batched[: len(program.inputs)], batch, outputs)[0]

    return CustomRule((lazy, batched, batch), trace)


@memoize_on_program
def _pass_outputs_on(
    rule: Program, inputs: int, outputs: int, function: CustomRule
) -> tuple[Program, CustomRule]:
    """A function that takes its outputs as extra inputs, and `rule` adapted to that."""
    types = [*rule.inputs[:inputs], *rule.results[:outputs]]

    def wider() -> Program:
        return Program.build(
            [*types, *rule.inputs[inputs:]], lambda xs: rule.apply(*xs[:inputs], *xs[len(types) :])
        )

    adapted = CustomRule((rule, inputs, function), wider, None, function)
    return Program.build(types, lambda xs: xs[inputs:]), adapted


class _Transposing(threading.local):
    codes: tuple[Hashable, ...] = ()  # of the functions whose rules are being transposed


_transposing = _Transposing()


class CustomJvp(Custom):
    seeded_by_outputs = False

    def _jvp_arguments(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        program, rule, *_ = params
        seeds = map(or_zeros, tangents, inputs)
        outputs, tangents_out = cut(rule.program.apply(*inputs, *seeds), len(program.outputs))
        return self._reattach_rule(outputs, inputs, params), tangents_out

    def _vjp_arguments(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        program, rule, count, _ = params

        def back(cotangents: Tangents) -> Tangents:
            if rule.code and rule.code in _transposing.codes:  # it is linear, and its own rule
                return vjp_through(program, inputs, active, cotangents)
            _transposing.codes = (*(outer := _transposing.codes), rule.code)
            try:
                adjoint = _transpose_rule(rule.program, active, present(cotangents))
            finally:
                _transposing.codes = outer
            return adjoint.apply(*inputs, *filter(None, cotangents))

        still = rule.program.apply(*inputs, *(zeros(*x.type) for x in inputs[:count]))
        return self._reattach_rule(still[: len(program.outputs)], inputs, params), back


@memoize_on_program
def _transpose_rule(rule: Program, active: Mask, given: Mask) -> Program:
    """(inputs, cotangents of the given outputs) -> cotangents of the active inputs."""
    types = rule.inputs[: len(active)]

    def body(nodes: list[Node]) -> list[Node]:
        inputs, cotangents = cut(nodes, len(active))
        seeds = [placeholder(*type_) for type_ in select_masked(types, active)]
        tangents = map(or_zeros, spread(seeds, active)[: len(rule.inputs) - len(active)], inputs)
        tangents_out = rule.apply(*inputs, *tangents)[len(given) :]
        return dense(
            transpose(seeds, tangents_out, spread(cotangents, given)), seeds, present(seeds)
        )

    return Program.build([*types, *select_masked(rule.results[: len(given)], given)], body)


class CustomVjp(Custom):
    seeded_by_outputs = True

    def _vjp_arguments(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        program, rule, count, _ = params
        forward, backward = split(rule.program, len(inputs), len(program.outputs))
        outputs, residuals = cut(forward.apply(*inputs), len(program.outputs))

        def back(cotangents: Tangents) -> Tangents:
            cotangents_in = backward.apply(*residuals, *map(or_zeros, cotangents, outputs))
            return select_masked(cotangents_in, active[:count])

        return self._reattach_rule(outputs, inputs, params), back

    def _jvp_arguments(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        # The rule applies the adjoint, so the adjoint of the rule is the forward derivative.
        program, rule, *_ = params
        forward, backward = split(rule.program, len(inputs), len(program.outputs))
        outputs, residuals = cut(forward.apply(*inputs), len(program.outputs))
        smooth = tuple(y.dtype in INEXACT for y in outputs)
        origin = [*residuals, *(zeros(*y.type) for y in outputs)]
        tangents_out = vjp_through(backward, origin, (False,) * len(residuals) + smooth, tangents)
        return self._reattach_rule(outputs, inputs, params), spread(tangents_out, smooth)


class Surrogate(HigherOrder):
    """A program whose derivatives, with the values that come with them, are those of another.

    That one is its second parameter, a `CustomRule`, which computes the same with more care.
    """

    inlined = True

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        return jvp_through(params[1].program, inputs, tangents, lambda joint, xs: joint.apply(*xs))

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        program = params[1].program
        smooth = tuple(dtype in INEXACT for _, dtype in program.results)
        forward, backward = split(vjp_program(program, active, smooth), len(inputs), len(smooth))
        outputs, residuals = cut(forward.apply(*inputs), len(smooth))

        def back(cotangents: Tangents) -> Tangents:
            seeds = select_masked(list(map(or_zeros, cotangents, outputs)), smooth)
            return backward.apply(*residuals, *seeds)

        return outputs, back

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        outputs = (True,) * len(params[0].outputs)
        program = batch_program(params[0], batched, batch, outputs)[0]
        return emit(self, inputs, program, _batch_lazily(params[1], batched, batch)), outputs


SURROGATE = Surrogate("surrogate")
CHECKPOINT, REPLAY = Checkpoint("checkpoint"), Replay("replay")
CUSTOM_JVP, CUSTOM_VJP = CustomJvp("custom_jvp"), CustomVjp("custom_vjp")
