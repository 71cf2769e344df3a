"""The branch primitive."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._control.flow import ControlFlow
from pullback._control.predication import choose_masked, is_delicate, predicate
from pullback._control.reversal import reverse_program
from pullback._control.updates import MIN_IN_PLACE, select_in_place
from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Tangents
from pullback._ir.program import Program, emit
from pullback._ir.sizes import size_hint
from pullback._primitives.arithmetic import bitwise_invert, where
from pullback._primitives.higher_order import (
    Batch,
    Origins,
    enclose,
    find_active_outputs,
    origins,
)
from pullback._primitives.indexing import stand_in
from pullback._primitives.masks import Mask, cut, dense, either, present, select_masked, spread
from pullback._primitives.reductions import max_
from pullback._primitives.views import blank, raise_rank, with_batch, zeros
from pullback._transforms.autodiff import Adjoint, jvp_program, start_totals
from pullback._transforms.batching import batch_program


class Cond(ControlFlow):
    """Runs the first program on the other inputs if the first input is true, else the second."""

    is_branch = True

    def count_steps(self, params: Params) -> int:
        return 1

    def numpy(self, step: Step) -> Callable[..., Any]:
        yes, no = map(interpreter, step.params)
        return lambda arrays: (yes if arrays.pop(0) else no)(arrays)

    def origins(self, params: Params) -> Origins:
        pairs = zip(*map(origins, params), strict=True)
        return tuple(a + 1 if a is not None and a == b else None for a, b in pairs)

    def influence(self, active: Mask, params: Params) -> Mask:
        return either(*(find_active_outputs(branch, active[1:]) for branch in params))

    def jvp_rule(
        self, inputs: list[Node], tangents: Tangents, params: Params
    ) -> tuple[list[Node], Tangents]:
        active = present(tangents[1:])
        wanted = self.influence(present(tangents), params)
        branches = (jvp_program(branch, active, wanted) for branch in params)
        joint = emit(self, [*inputs, *filter(None, tangents)], *branches)
        outputs, tangents_out = cut(joint, len(wanted))
        return outputs, spread(tangents_out, wanted)

    def reverse(
        self, inputs: list[Node], active: Mask, restored: Mask, params: Params
    ) -> tuple[list[Node], Adjoint]:
        """The backward pass takes the same side again."""
        (test, *operands), count, active = inputs, len(restored), active[1:]
        updated = tuple(at in self.origins(params) for at in range(1, len(inputs)))
        # A small total is as soon added to afterwards.
        large = (size_hint(x.size) >= MIN_IN_PLACE for x in operands)
        held = tuple(
            a and big and not own for a, big, own in zip(active, large, updated, strict=True)
        )
        sides = [reverse_program(branch, active, held, restored) for branch in params]

        def run_forward(side: int) -> list[Node]:
            outputs, saved = cut(sides[side].forward.apply(*operands), count)
            unused = [blank(*type_) for type_ in sides[1 - side].saved]
            return outputs + (unused + saved if side else saved + unused)

        forward = cond(test, lambda: run_forward(0), lambda: run_forward(1), operands)
        outputs, *saved = cut(forward, count, len(sides[0].saved))
        finals = select_masked(outputs, restored)

        def pull(cotangents: Tangents, totals: Tangents) -> tuple[Tangents, dict[int, Node]]:
            start = start_totals(totals, select_masked(operands, held))

            def run_backward(side: int) -> list[Node]:
                program, given = sides[side].backward(present(cotangents))
                seeds = dense(cotangents, outputs, given)
                return program.apply(*operands, *finals, *saved[side], *seeds, *start)

            free = [*operands, *forward, *cotangents, *start]
            backward = cond(test, lambda: run_backward(0), lambda: run_backward(1), free)
            earlier, parts = cut(backward, len(finals))
            return parts, dict(zip(select_masked(range(count), restored), earlier, strict=True))

        masks = (tuple(select_masked(mask, active)) for mask in (held, updated))
        return outputs, Adjoint(pull, count, *masks)

    def predicate(
        self, live: Node, inputs: list[Node], masked: Mask, params: Params, in_batch: bool
    ) -> list[Node]:
        test = stand_in(live, inputs[0]) if in_batch else inputs[0]
        return emit(
            self, [test, *inputs[1:], live], *(predicate(x, masked, in_batch) for x in params)
        )

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        (test, *operands), marks = inputs, batched[1:]
        if not batched[0]:
            wanted = either(*(batch_program(branch, marks, batch)[1] for branch in params))
            branches = (batch_program(branch, marks, batch, wanted)[0] for branch in params)
            return emit(self, inputs, *branches), wanted
        wanted = (True,) * len(params[0].outputs)

        def take(branch: Program, masked: Mask, given: list[Node], live: Node) -> list[Node]:
            own = tuple(has or x is not y for has, x, y in zip(marks, given, operands, strict=True))
            program = batch_program(predicate(branch, masked, True), (*own, True), batch, wanted)[0]
            if not is_delicate(branch):
                return program.apply(*given, live)

            def skip() -> list[Node]:
                triples = zip(origins(branch), masked, program.results, strict=True)
                return [
                    with_batch(given[at], own[at], batch.size) if keeps else zeros(*type_)  # type: ignore[index]
                    for at, keeps, type_ in triples
                ]

            return cond(max_(live, [0]), lambda: program.apply(*given, live), skip, [*given, live])

        return merge_branches(test, operands, params[0], params[1], take), wanted


COND = Cond("cond")


def cond(
    test: Node,
    yes: Callable[[], Sequence[Node]],
    no: Callable[[], Sequence[Node]],
    free: Iterable[Node | None],
) -> list[Node]:
    """Branch between two functions that use no other nodes than `free`."""
    branches, used = enclose((), free, lambda _: yes(), lambda _: no())
    return emit(COND, [test, *used], *map(select_in_place, branches))


def merge_branches(
    test: Node,
    operands: Sequence[Node],
    yes: Program,
    no: Program,
    run: Callable[[Program, Mask, list[Node], Node], list[Node]] | None = None,
) -> list[Node]:
    """Run both sides and select (if-conversion). `run` applies one where its last operand holds."""
    found = COND.origins((yes, no))
    masked, given = choose_masked(yes, tuple(x and x - 1 for x in found)), list(operands)

    def apply(branch: Program, masked: Mask, operands: list[Node], live: Node) -> list[Node]:
        return predicate(branch, masked, False).apply(*operands, live)

    first = (run or apply)(yes, masked, given, test)
    for origin, x in select_masked(zip(found, first, strict=True), masked):
        given[origin - 1] = x  # type: ignore[operator]
    second = (run or apply)(no, masked, given, bitwise_invert(test))
    return select(test, first, second, masked)


def select(test: Node, yes: Sequence[Node], no: Sequence[Node], settled: Mask) -> list[Node]:
    """Those that are `settled` are already right in `no`."""
    triples = zip(yes, no, settled, strict=True)
    return [
        b if done else where(raise_rank(test, a.ndim) if test.shape else test, a, b)
        for a, b, done in triples
    ]
