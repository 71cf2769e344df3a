"""The loop that runs while a condition holds."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._control.branch import fill_inactive, is_delicate, select
from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Tangents, constant
from pullback._ir.program import Program, emit
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import add, less, less_equal, right_shift, subtract, where
from pullback._primitives.higher_order import (
    UNBOUNDED_WORK,
    Batch,
    HigherOrder,
    Origins,
    Pullback,
    enclose,
    find_active_outputs,
    find_carry_origins,
    types_of,
)
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.masks import (
    Mask,
    cut,
    dense,
    drain,
    present,
    select_masked,
    settle,
    spread,
)
from pullback._primitives.reductions import max_
from pullback._primitives.views import zeros
from pullback._support import dtypes
from pullback._transforms.autodiff import (
    accumulate,
    jvp,
    narrow_totals,
    vjp_through,
    zero_totals,
)
from pullback._transforms.batching import batch_program, force_batched

Nodes = list[Node]


class While(HigherOrder):
    """Parameters: the body and the test. Both take the carry and then the other inputs."""

    def numpy(self, step: Step) -> Callable[..., Any]:
        body, test = map(interpreter, step.params)

        def loop(arrays: list[Any]) -> list[Any]:
            carry, fixed = cut(drain(arrays), len(step.shape))
            while test(carry + fixed)[0]:
                carry = body(drain(carry) + fixed)
            return carry

        return loop

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        return UNBOUNDED_WORK

    def origins(self, params: Params) -> Origins:
        return find_carry_origins(params[0], len(params[0].outputs))

    def influence(self, active: Mask, params: Params) -> Mask:
        body, carried = params[0], len(params[0].outputs)
        return settle(active, carried, lambda mask: find_active_outputs(body, mask))[:carried]

    def jvp_rule(self, inputs: Nodes, tangents: Tangents, params: Params) -> tuple[Nodes, Tangents]:
        (body, test), carried = params, len(params[0].outputs)
        active = self.influence(present(tangents), params)
        init, fixed = cut(inputs, carried)

        def step(carry: Nodes) -> Nodes:
            seeds = [*spread(carry[carried:], active), *tangents[carried:]]
            outputs, tangents_out = jvp(body, carry[:carried] + fixed, seeds)
            return outputs + dense(tangents_out, outputs, active)

        start, free = init + dense(tangents[:carried], init, active), [*fixed, *tangents[carried:]]
        final = while_(lambda carry: test.apply(*carry[:carried], *fixed)[0], step, start, free)
        return final[:carried], spread(final[carried:], active)

    def vjp_rule(self, inputs: Nodes, active: Mask, params: Params) -> tuple[Nodes, Pullback]:
        (body, test), carried = params, len(params[0].outputs)
        varied = settle(active, carried, lambda mask: find_active_outputs(body, mask))
        init, fixed = cut(inputs, carried)
        trips, *final = while_(
            lambda state: test.apply(*state[1:], *fixed)[0],
            lambda state: [add(state[0], 1), *body.apply(*state[1:], *fixed)],
            [_zero(), *init],
            fixed,
        )

        def undo(carry: Nodes, state: Nodes) -> Nodes:
            dcarry, totals = cut(state, count := sum(varied[:carried]))
            cotangents_in = vjp_through(
                body, carry + fixed, varied, spread(dcarry, varied[:carried])
            )
            return cotangents_in[:count] + list(map(accumulate, totals, cotangents_in[count:]))

        def back(cotangents: Tangents) -> Tangents:
            start = dense(cotangents, final, varied[:carried])
            count, shared = len(start), select_masked(fixed, varied[carried:])
            state = _backwards(body, init, fixed, trips, undo, start + zero_totals(shared))
            return select_masked(
                spread(state[:count] + narrow_totals(state[count:], shared), varied), active
            )

        return final, back

    def batch_all(
        self, inputs: Nodes, batched: Mask, params: Params, batch: Batch
    ) -> tuple[Nodes, Mask]:
        (body, test), carried = params, len(params[0].outputs)
        marks = settle(batched, carried, lambda mask: batch_program(body, mask, batch)[1])
        ragged = batch_program(test, marks, batch)[1][0]
        if ragged:
            marks = (True,) * carried + marks[carried:]
        inputs = force_batched(inputs, batched, marks, batch)
        each_body = batch_program(body, marks, batch, marks[:carried])[0]
        each_test = batch_program(test, marks, batch)[0]
        if not ragged:
            return emit(self, inputs, each_body, each_test), marks[:carried]
        init, fixed = cut(inputs, carried)

        def step(state: Nodes) -> Nodes:
            going, *carry = state
            operands = (
                fill_inactive(carry + fixed, marks, going) if is_delicate(body) else carry + fixed
            )
            carry = select(going, each_body.apply(*operands), carry)
            return [where(going, each_test.apply(*carry, *fixed)[0], going), *carry]

        final = while_(
            lambda state: max_(state[0], [0]), step, each_test.apply(*inputs) + init, fixed
        )
        return final[1:], marks[:carried]


WHILE = While("while")


def _zero() -> Node:
    return constant(0, dtypes.int64)


def while_(
    test: Callable[[Nodes], Node],
    body: Callable[[Nodes], Nodes],
    init: Sequence[Node],
    free: Iterable[Node | None],
) -> Nodes:
    """Loop over functions that use no other nodes than the carry and `free`."""
    programs, used = enclose(types_of(init), free, body, lambda carry: [test(carry)])
    return emit(WHILE, [*init, *used], *programs)


def row(stack: Node, index: Node) -> Node:
    return gather(stack, [index], [0])


def with_row(stack: Node, index: Node, value: Node) -> Node:
    return scatter(stack, value, [index], [0])


MIN_SLOTS, MAX_SLOTS, STACK_BYTES = 40, 1024, 4 << 20


def _backwards(
    body: Program,
    init: Nodes,
    fixed: Nodes,
    trips: Node,
    undo: Callable[[Nodes, Nodes], Nodes],
    start: Nodes,
) -> Nodes:
    """Fold `undo` over the loop's carries, last first, by checkpointing in bounded memory.

    A stack holds earlier carries, each with its step number. To reach a later carry, run the loop
    on from the top one, and push every carry if they fit, or else the one half way.
    """
    size = sum(x.size * x.dtype.itemsize for x in init)
    slots = max(MIN_SLOTS, min(STACK_BYTES // max(size, 1), MAX_SLOTS) if type(size) is int else 0)
    stacks = [with_row(zeros((slots, *x.shape), x.dtype), _zero(), x) for x in (_zero(), *init)]

    def advance(state: Nodes, goal: Node) -> Nodes:
        top, *stacks = state
        saved = [row(stack, top) for stack in stacks]
        gap = subtract(goal, saved[0])
        fits = less(add(top, gap), slots)
        stop = add(saved[0], where(fits, 1, right_shift(add(gap, 1), 1)))
        saved = while_(
            lambda at: less(at[0], stop),
            lambda at: [add(at[0], 1), *body.apply(*at[1:], *fixed)],
            saved,
            [stop, *fixed],
        )
        top = add(top, 1)
        return [top, *(with_row(stack, top, x) for stack, x in zip(stacks, saved, strict=True))]

    def retreat(state: Nodes) -> Nodes:
        (goal,), memory, folded = cut(state, 1, 1 + len(stacks))
        top, *filled = while_(
            lambda s: less(row(s[1], s[0]), goal),
            lambda s: advance(s, goal),
            memory,
            [goal, *fixed],
        )
        folded = undo([row(stack, top) for stack in filled[1:]], folded)
        return [subtract(goal, 1), subtract(top, 1), *filled, *folded]

    state = [subtract(trips, 1), _zero(), *stacks, *start]
    return while_(lambda s: less_equal(0, s[0]), retreat, state, fixed)[2 + len(stacks) :]
