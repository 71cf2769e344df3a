"""The loop over a leading axis."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pullback._control.residuals import choose_residuals
from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Tangents
from pullback._ir.program import emit
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.higher_order import (
    Batch,
    HigherOrder,
    Origins,
    Pullback,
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
    present,
    select_masked,
    settle,
    spread,
)
from pullback._primitives.views import move_axis, zeros
from pullback._transforms.autodiff import (
    accumulate,
    jvp,
    narrow_totals,
    vjp_through,
    zero_totals,
)
from pullback._transforms.batching import batch_program, force_batched

Body = Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]]
STEP_OVERHEAD = 64  # an interpreted step takes about as long as this many elements of work


class Scan(HigherOrder):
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
        active = settle(active, carried, lambda mask: find_active_outputs(body, mask))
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

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        """Saves each step's carry and residuals. The backward loop recomputes the rest."""
        body, carried, scanned, length, reverse = params
        varied = settle(active, carried, lambda mask: find_active_outputs(body, mask))
        init, xs, fixed = cut(inputs, carried, scanned)
        saving, reusing, saved = choose_residuals(body, varied, carried, carried + scanned)
        kept = [*body.inputs[:carried], *saving.results[len(body.outputs) :]]

        def forward(carry: list[Node], x: list[Node]) -> tuple[list[Node], list[Node]]:
            outputs, residuals = cut(saving.apply(*carry, *x, *fixed), len(body.outputs))
            return outputs[:carried], outputs[carried:] + select_masked(carry + residuals, saved)

        final, stacked = scan(forward, init, xs, fixed, length, reverse)
        ys, history = cut(stacked, len(body.outputs) - carried)
        counts = sum(varied[:carried]), sum(varied[carried : carried + scanned])

        def back(cotangents: Tangents) -> Tangents:
            given = present(cotangents[carried:])

            def backward(state: list[Node], sliced: list[Node]) -> tuple[list[Node], list[Node]]:
                dcarry, totals = cut(state, counts[0])
                past, x, dy = cut(sliced, len(history), scanned)
                known = [y or zeros(*t) for y, t in zip(spread(past, saved), kept, strict=True)]
                carry, residuals = cut(known, carried)
                seeds = spread(dcarry + dy, (*varied[:carried], *given))
                mask = (*varied, *[False] * len(residuals))
                cotangents_in = vjp_through(reusing, carry + x + fixed + residuals, mask, seeds)
                dcarry, dx, parts = cut(cotangents_in, *counts)
                return dcarry + list(map(accumulate, totals, parts)), dx

            start = dense(cotangents[:carried], final, varied[:carried])
            start += zero_totals(shared := select_masked(fixed, varied[carried + scanned :]))
            sliced = [*history, *xs, *filter(None, cotangents[carried:])]
            state, dxs = scan(backward, start, sliced, fixed, length, not reverse)
            totals = narrow_totals(state[counts[0] :], shared)
            return select_masked(spread(state[: counts[0]] + dxs + totals, varied), active)

        return final + ys, back

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        body, carried, scanned, *_ = params
        marks = settle(batched, carried, lambda mask: batch_program(body, mask, batch)[1])
        wanted = (*marks[:carried], *batch_program(body, marks, batch)[1][carried:])
        inputs = force_batched(inputs, batched, marks, batch)
        inputs = _time_and_batch_swapped(inputs, marks, range(carried, carried + scanned))
        outputs = emit(self, inputs, batch_program(body, marks, batch, wanted)[0], *params[1:])
        return _time_and_batch_swapped(outputs, wanted, range(carried, len(outputs))), wanted


SCAN = Scan("scan")


def _time_and_batch_swapped(nodes: Sequence[Node], batched: Mask, stacks: range) -> list[Node]:
    return [move_axis(x, 0, 1) if batched[i] and i in stacks else x for i, x in enumerate(nodes)]


def scan(
    body: Body,
    init: Sequence[Node],
    xs: Sequence[Node],
    free: Iterable[Node | None],
    length: Dim,
    reverse: bool,
) -> tuple[list[Node], list[Node]]:
    """Scan a function that uses no other nodes than its arguments and `free`."""

    def run_step(nodes: list[Node]) -> list[Node]:
        carry, ys = body(*cut(nodes, len(init)))
        return [*carry, *ys]

    types = [*types_of(init), *((x.shape[1:], x.dtype) for x in xs)]
    (program,), used = enclose(types, free, run_step)
    outputs = emit(SCAN, [*init, *xs, *used], program, len(init), len(xs), length, reverse)
    return outputs[: len(init)], outputs[len(init) :]
