"""The loop that runs while a condition holds."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._control.branch import select
from pullback._control.flow import ControlFlow, Unsavable
from pullback._control.predication import choose_masked, predicate
from pullback._control.reversal import reverse_step
from pullback._control.tape import Tape, fits_budget
from pullback._control.updates import select_in_place
from pullback._ir.data_sizes import measure
from pullback._ir.interpreter import interpreter
from pullback._ir.node import CONSTANT, Node, Params, Step, Tangents, constant
from pullback._ir.program import Program, emit
from pullback._ir.sizes import Dim, Shape, greatest
from pullback._primitives.arithmetic import (
    add,
    bitwise_and,
    bitwise_invert,
)
from pullback._primitives.higher_order import (
    UNBOUNDED_WORK,
    Batch,
    Origins,
    enclose,
    find_active_outputs,
    find_carry_origins,
    types_of,
)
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
from pullback._support.dtypes import int64
from pullback._transforms.autodiff import Adjoint, jvp, start_totals
from pullback._transforms.batching import batch_program, force_batched

Nodes = list[Node]


class While(ControlFlow):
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

    def count_steps(self, params: Params) -> Dim | None:
        """It has a bound if it counts its steps, and makes a size with a bound of that count."""
        body, first = params[0], len(params[0].inputs)
        for at, (most,) in (
            (x.inputs[0], x.params[0].atom.most)
            for x in body.steps
            if x.op is measure and x.params[0].atom.most
        ):
            step = (
                body.steps[body.outputs[at] - first]
                if at < len(body.outputs) and body.outputs[at] >= first
                else None
            )
            if step and step.op is add and step.inputs[0] == at and step.inputs[1] >= first:
                other = body.steps[step.inputs[1] - first]
                if other.op is CONSTANT and other.params[0] == _ONE:
                    return greatest(most + 1, 0)
        return None

    def reverse(
        self, inputs: Nodes, active: Mask, restored: Mask, params: Params
    ) -> tuple[Nodes, Adjoint]:
        """It saves every step's values if they surely fit, or else those of the last chunk."""
        (body, test), carried = params, len(params[0].outputs)
        varied = settle(active, carried, lambda mask: find_active_outputs(body, mask))
        (init, fixed), most = cut(inputs, carried), self.count_steps(params)
        tape = Tape(reverse_step(body, varied, restored, carried, carried), fixed, while_)
        is_whole = not tape.step.saved or (
            most is not None and (any(restored) or fits_budget(most * tape.bytes))
        )
        if any(restored) and not is_whole:
            raise Unsavable

        def goes_on(_: Node, carry: Nodes) -> Node:
            more: Node = test.apply(*carry, *fixed)[0]
            return more

        room = most if is_whole else tape.count_chunk(init)
        trips, final, stacks = tape.record(init, room, goes_on, wraps=not is_whole)

        def pull(cotangents: Tangents, totals: Tangents) -> tuple[Tangents, dict[int, Node]]:
            state = dense(cotangents, final, varied[:carried])
            state += start_totals(totals, select_masked(fixed, varied[carried:]))
            if is_whole:
                earlier, state = tape.unwind(trips, final, stacks, state, varied[:carried])
            else:
                earlier = {}
                state = tape.unwind_in_chunks(body, init, trips, state, varied[:carried], stacks)
            return select_masked(spread(state, varied), active), earlier

        return final, make_adjoint(pull, self.origins(params), active, carried)

    def predicate(
        self, live: Node, inputs: Nodes, masked: Mask, params: Params, in_batch: bool
    ) -> Nodes:
        (body, test), (init, fixed) = params, cut(inputs, len(masked))
        test = predicate(test, (False,), in_batch)
        return while_(
            lambda carry: bitwise_and(live, test.apply(*carry, *fixed, live)[0]),
            lambda carry: body.apply(*carry, *fixed),
            init,
            [*fixed, live],
        )

    def batch_all(
        self, inputs: Nodes, batched: Mask, params: Params, batch: Batch
    ) -> tuple[Nodes, Mask]:
        (body, test), carried = params, len(params[0].outputs)
        marks = settle(batched, carried, lambda mask: batch_program(body, mask, batch)[1])
        ragged = batch_program(test, marks, batch)[1][0]
        if ragged:
            marks = (True,) * carried + marks[carried:]
        inputs = force_batched(inputs, batched, marks, batch)
        each_test = batch_program(test, marks, batch)[0]
        if not ragged:
            each_body = batch_program(body, marks, batch, marks[:carried])[0]
            return emit(self, inputs, each_body, each_test), marks[:carried]
        (init, fixed), masked = cut(inputs, carried), choose_masked(body, self.origins(params))
        each_body = batch_program(
            predicate(body, masked, True), (*marks, True), batch, marks[:carried]
        )[0]

        def step(state: Nodes) -> Nodes:
            going, *carry = state
            after = each_body.apply(*carry, *fixed, going)
            carry = select(bitwise_invert(going), carry, after, masked)
            return [bitwise_and(going, each_test.apply(*carry, *fixed)[0]), *carry]

        final = while_(
            lambda state: max_(state[0], [0]), step, each_test.apply(*inputs) + init, fixed
        )
        return final[1:], marks[:carried]


WHILE = While("while")


_ONE = constant(1, int64).params[0]


def make_adjoint(pull: Any, found: Origins, active: Mask, moving: int) -> Adjoint:
    """For a loop whose inputs from `moving` on are the same at every step."""
    places = select_masked(range(len(active)), active)
    return Adjoint(
        pull, len(found), tuple(at >= moving for at in places), tuple(at in found for at in places)
    )


def loop_on_first_carry(body: Program, operands: list[Node]) -> list[Node]:
    return emit(WHILE, operands, body, Program.build(body.inputs, lambda inputs: inputs[:1]))


def while_(
    test: Callable[[Nodes], Node],
    body: Callable[[Nodes], Nodes],
    init: Sequence[Node],
    free: Iterable[Node | None],
) -> Nodes:
    """Loop over functions that use no other nodes than the carry and `free`."""
    programs, used = enclose(types_of(init), free, body, lambda carry: [test(carry)])
    return emit(WHILE, [*init, *used], *map(select_in_place, programs))
