"""The loop over a leading axis."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pullback._control.dependence import remove_antidependences
from pullback._control.flow import ControlFlow
from pullback._control.hoisting import hoist_products
from pullback._control.loop import loop_on_first_carry, make_adjoint
from pullback._control.predication import predicate
from pullback._control.reversal import count_bytes, reverse_step
from pullback._control.tape import fits_budget, row, with_row
from pullback._control.updates import select_in_place
from pullback._control.vectorize import vectorize
from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Tangents, constant
from pullback._ir.program import Program, emit, replay
from pullback._ir.sizes import Dim, Name, Shape
from pullback._primitives.arithmetic import add, less, less_equal
from pullback._primitives.higher_order import (
    Batch,
    Origins,
    enclose,
    find_active_outputs,
    find_carry_origins,
    types_of,
    work,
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
from pullback._primitives.views import blank, move_axis
from pullback._support.dtypes import bool_, int64
from pullback._transforms.autodiff import Adjoint, jvp, start_totals, vjp_through
from pullback._transforms.batching import batch_program, force_batched

Body = Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]]
STEP_OVERHEAD = 64  # an interpreted step takes about as long as this many elements of work


class Scan(ControlFlow):
    """Parameters: the body, how many inputs are carried, how many are scanned, the length,
    and whether it runs backwards. The other inputs are the same at every step. The body gives
    the next carry, and then values that are stacked.
    """

    sized = (3,)

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        body, carried, _, length, _ = params
        stacked = (((length, *shape), dtype) for shape, dtype in body.results[carried:])
        return (*body.results[:carried], *stacked), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        program, carried, scanned, length, reverse = step.params
        body = interpreter(program)

        def loop(arrays: list[Any]) -> list[Any]:
            carry, xs, fixed = cut(drain(arrays), carried, scanned)
            stacks = [np.empty(*type_) for type_ in step.shape[carried:]]
            for i in range(length)[:: -1 if reverse else 1]:
                carry, ys = cut(body(drain(carry) + [x[i] for x in xs] + fixed), carried)
                for stack in reversed(stacks):
                    stack[i] = ys.pop()
            return carry + stacks

        return loop

    def work(self, step: Step, inputs: Sequence[Shape]) -> int:
        body, length = step.params[0], int(step.params[3])
        return length * (work(body) + STEP_OVERHEAD * len(body.steps))

    def origins(self, params: Params) -> Origins:
        return find_carry_origins(params[0], params[1])

    def influence(self, active: Mask, params: Params) -> Mask:
        body, carried, *_ = params
        active = find_fixed_point(active, carried, lambda mask: find_active_outputs(body, mask))
        return (*active[:carried], *find_active_outputs(body, active)[carried:])

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        body, carried, scanned, length, reverse = params
        wanted = self.influence(present(tangents), params)
        active = (*wanted[:carried], *present(tangents[carried:]))
        moving = carried + scanned
        init, xs, fixed = cut(inputs, carried, scanned)
        dinit = dense(tangents[:carried], init, active[:carried])
        dxs = list(filter(None, tangents[carried:moving]))

        def step(carry: list[Node], x: list[Node]) -> tuple[list[Node], list[Node]]:
            seeds = [*spread([*carry[carried:], *x[scanned:]], active[:moving]), *tangents[moving:]]
            outputs, tangents_out = jvp(body, [*carry[:carried], *x[:scanned], *fixed], seeds)
            dcarry, dys = cut(dense(tangents_out, outputs, wanted), len(dinit))
            return outputs[:carried] + dcarry, outputs[carried:] + dys

        free = [*fixed, *tangents[moving:]]
        carry, ys = scan(step, init + dinit, xs + dxs, free, length, reverse)
        count = len(wanted) - carried
        return carry[:carried] + ys[:count], spread(carry[carried:] + ys[count:], wanted)

    def count_steps(self, params: Params) -> Dim:
        return params[3]

    def reverse(
        self, inputs: list[Node], active: Mask, restored: Mask, params: Params
    ) -> tuple[list[Node], Adjoint]:
        """What each step saves is stacked. Past the budget, it checkpoints as `while` does."""
        body, carried, scanned, length, reverse = params
        varied = find_fixed_point(active, carried, lambda mask: find_active_outputs(body, mask))
        (_, xs, fixed), moving = cut(inputs, carried, scanned), carried + scanned
        step = reverse_step(body, varied, restored, carried, moving)
        if not any(restored) and not fits_budget(length * count_bytes(step.saved)):
            return emit(self, inputs, *params), _reverse_in_chunks(inputs, active, params)
        forward = emit(self, inputs, step.forward, *params[1:])
        outputs, history = cut(forward, len(body.outputs))
        counts = sum(step.restored), sum(varied[:carried]), sum(varied[carried:moving])

        def pull(cotangents: Tangents, totals: Tangents) -> tuple[Tangents, dict[int, Node]]:
            program, given = step.backward((*varied[:carried], *present(cotangents[carried:])))

            def run_step(state: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
                finals, dcarry, sums = cut(state, *counts[:2])
                x, saved, dy = cut(rows, scanned, len(history))
                seeds = select_masked(dcarry, select_masked(given[:carried], varied[:carried]))
                results = program.apply(*x, *fixed, *finals, *saved, *seeds, *dy, *sums)
                earlier, dcarry, dx, sums = cut(results, *counts)
                return earlier + dcarry + sums, dx

            start = select_masked(outputs, step.restored)
            start += dense(cotangents[:carried], outputs[:carried], varied[:carried])
            start += start_totals(totals, select_masked(fixed, varied[moving:]))
            rows = [*xs, *history, *dense(cotangents[carried:], outputs[carried:], given[carried:])]
            state, dxs = scan(run_step, start, rows, fixed, length, not reverse)
            earlier, dinit, sums = cut(state, *counts[:2])
            results = select_masked(range(len(outputs)), step.restored)
            parts = select_masked(spread(dinit + dxs + sums, varied), active)
            return parts, dict(zip(results, earlier, strict=True))

        return outputs, make_adjoint(pull, self.origins(params), active, moving)

    def predicate(
        self, live: Node, inputs: list[Node], masked: Mask, params: Params, in_batch: bool
    ) -> list[Node]:
        return emit(self, [*inputs, live], predicate(params[0], masked, in_batch), *params[1:])

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        body, carried, scanned, *_ = params
        marks = find_fixed_point(batched, carried, lambda mask: batch_program(body, mask, batch)[1])
        wanted = (*marks[:carried], *batch_program(body, marks, batch)[1][carried:])
        inputs = force_batched(inputs, batched, marks, batch)
        inputs = _swap_time_and_batch(inputs, marks, range(carried, carried + scanned))
        outputs = emit(self, inputs, batch_program(body, marks, batch, wanted)[0], *params[1:])
        return _swap_time_and_batch(outputs, wanted, range(carried, len(outputs))), wanted


SCAN = Scan("scan")


def as_while_loop(inputs: list[Node], params: Params) -> list[Node]:
    """The results of a scan, from a loop whose test is its first carry."""
    body, carried, scanned, length, reverse = params
    init, others = cut(inputs, carried)
    stacks = [blank((length, *shape), dtype) for shape, dtype in body.results[carried:]]
    if length == 0:
        return init + stacks

    def run_step(nodes: list[Node]) -> list[Node]:
        (_, i), carry, filled, xs, fixed = cut(nodes, 2, carried, len(stacks), scanned)
        carry, ys = cut(body.apply(*carry, *(row(x, i) for x in xs), *fixed), carried)
        following = add(i, -1 if reverse else 1)
        more = less_equal(0, following) if reverse else less(following, length)
        return [more, following, *carry, *map(with_row, filled, [i] * len(ys), ys)]

    more = constant(True, bool_) if type(length) is int else less(0, constant(length, int64))
    start = [more, constant(length - 1 if reverse else 0, int64), *init, *stacks, *others]
    return loop_on_first_carry(Program.build(types_of(start), run_step), start)[2:]


def _reverse_in_chunks(inputs: list[Node], active: Mask, params: Params) -> Adjoint:
    loop = Program.build(types_of(inputs), lambda nodes: as_while_loop(nodes, params))
    nothing = (False,) * sum(active)
    return Adjoint(
        lambda given, _: (vjp_through(loop, inputs, active, given), {}),
        len(loop.outputs),
        nothing,
        nothing,
    )


def map_in_turn(step: Step, inputs: list[Node], batched: Mask, size: Dim) -> list[Node]:
    """The results of `step` for each element of a batch, one after another."""

    def run(_: list[Node], rows: list[Node]) -> tuple[list[Node], list[Node]]:
        return [], replay(
            step, [x or whole for x, whole in zip(spread(rows, batched), inputs, strict=True)]
        )

    return scan(run, [], select_masked(inputs, batched), inputs, size, False)[1]


def _swap_time_and_batch(nodes: Sequence[Node], batched: Mask, stacks: range) -> list[Node]:
    return [move_axis(x, 0, 1) if batched[i] and i in stacks else x for i, x in enumerate(nodes)]


def scan(
    body: Body,
    init: Sequence[Node],
    xs: Sequence[Node],
    free: Iterable[Node | None],
    length: Dim,
    reverse: bool,
    counter: Name | None = None,
) -> tuple[list[Node], list[Node]]:
    """Scan a function that uses no other nodes than its arguments and `free`.

    If it only counts its steps, as the `counter`, they may be vectorised.
    """

    def run_step(nodes: list[Node]) -> list[Node]:
        carry, ys = body(*cut(nodes, len(init)))
        return [*carry, *ys]

    types = [*types_of(init), *((x.shape[1:], x.dtype) for x in xs)]
    (program,), used = enclose(types, free, run_step)
    program = select_in_place(program)
    if counter:
        program, copied = remove_antidependences(program, counter, length)
        used = [*used, *(init[at] for at in copied)]
        if (final := vectorize(program, init, used, counter, length)) is not None:
            return final, []
        program, used = hoist_products(program, used, counter, length)
    outputs = emit(SCAN, [*init, *xs, *used], program, len(init), len(xs), length, reverse)
    return outputs[: len(init)], outputs[len(init) :]
