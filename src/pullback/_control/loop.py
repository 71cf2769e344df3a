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
    find_fixed_point,
    present,
    select_masked,
    spread,
)
from pullback._primitives.reductions import max_
from pullback._support.dtypes import KIND, int64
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
        return find_fixed_point(active, carried, lambda mask: find_active_outputs(body, mask))[
            :carried
        ]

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
        varied = find_fixed_point(active, carried, lambda mask: find_active_outputs(body, mask))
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
        marks = find_fixed_point(batched, carried, lambda mask: batch_program(body, mask, batch)[1])
        if batch_program(test, marks, batch)[1][0]:
            return _batch_ragged(inputs, batched, params, batch), (True,) * carried
        inputs = force_batched(inputs, batched, marks, batch)
        each_body = batch_program(body, marks, batch, marks[:carried])[0]
        return emit(self, inputs, each_body, batch_program(test, marks, batch)[0]), marks[:carried]


def _batch_ragged(inputs: Nodes, batched: Mask, params: Params, batch: Batch) -> Nodes:
    """A batch of loops that stop at different steps. It goes on until all have.

    A counter is the same for all that are still going, so the body gets one copy of it. What that
    indexes is then a slice, and not a gather.
    """
    (body, test), carried = params, len(params[0].outputs)
    masked = choose_masked(body, WHILE.origins(params))
    body, whole = predicate(body, masked, True), (True,) * carried + batched[carried:]
    counts = [not shape and KIND[dtype] in "iu" for shape, dtype in body.results]
    marks = (*(x or not y for x, y in zip(batched, counts, strict=False)), *batched[carried:], True)
    marks = find_fixed_point(marks, carried, lambda mask: batch_program(body, mask, batch)[1])
    shared = tuple(not x for x in marks[:carried])
    each_body = batch_program(body, marks, batch, marks[:carried])[0]
    each_test = batch_program(test, whole, batch)[0]
    init, fixed = cut(force_batched(inputs, batched, whole, batch), carried)

    def step(state: Nodes) -> Nodes:
        (going,), carry, counters = cut(state, 1, carried)
        given = [x or own for x, own in zip(spread(counters, shared), carry, strict=True)]
        after = each_body.apply(*given, *fixed, going)
        carry = select(bitwise_invert(going), carry, after, masked)
        going = bitwise_and(going, each_test.apply(*carry, *fixed)[0])
        return [going, *carry, *select_masked(after, shared)]

    start = [*each_test.apply(*init, *fixed), *init, *select_masked(inputs[:carried], shared)]
    return while_(lambda state: max_(state[0], [0]), step, start, fixed)[1 : 1 + carried]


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
