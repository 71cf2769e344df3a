"""The branch primitive, and running a program for only some elements of a batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._ir.interpreter import interpreter
from pullback._ir.node import Node, Params, Step, Tangents
from pullback._ir.program import Program, emit, memoize_on_program
from pullback._primitives.arithmetic import bitwise_invert, where
from pullback._primitives.contraction import matmul
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import (
    Batch,
    HigherOrder,
    Origins,
    Pullback,
    enclose,
    find_active_outputs,
    origins,
)
from pullback._primitives.indexing import check_index, gather
from pullback._primitives.masks import Mask, cut, either, present, spread
from pullback._primitives.reductions import first_true, max_
from pullback._primitives.views import iota, raise_rank, zeros
from pullback._transforms.autodiff import jvp_program, vjp_through
from pullback._transforms.batching import batch_program


class Cond(HigherOrder):
    """Runs the first program on the other inputs if the first input is true, else the second."""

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

    def vjp_rule(
        self, inputs: list[Node], active: Mask, params: Params
    ) -> tuple[list[Node], Pullback]:
        (test, *operands), (yes, no) = inputs, params

        def back(cotangents: Tangents) -> Tangents:
            return cond(
                test,
                lambda: vjp_through(yes, operands, active[1:], cotangents),
                lambda: vjp_through(no, operands, active[1:], cotangents),
                [*operands, *cotangents],
            )

        return emit(self, inputs, *params), back

    def batch_all(
        self, inputs: list[Node], batched: Mask, params: Params, batch: Batch
    ) -> tuple[list[Node], Mask]:
        (test, *operands), marks = inputs, batched[1:]
        if not batched[0]:
            wanted = either(*(batch_program(branch, marks, batch)[1] for branch in params))
            branches = (batch_program(branch, marks, batch, wanted)[0] for branch in params)
            return emit(self, inputs, *branches), wanted
        wanted = (True,) * len(params[0].outputs)

        def take(branch: Program, takes: Node) -> list[Node]:
            program = batch_program(branch, marks, batch, wanted)[0]
            if not is_delicate(branch):
                return program.apply(*operands)
            return cond(
                max_(takes, [0]),
                lambda: program.apply(*fill_inactive(operands, marks, takes)),
                lambda: [zeros(*type_) for type_ in program.results],
                [*operands, takes],
            )

        return select(test, take(params[0], test), take(params[1], bitwise_invert(test))), wanted


COND = Cond("cond")


def cond(
    test: Node,
    yes: Callable[[], Sequence[Node]],
    no: Callable[[], Sequence[Node]],
    free: Iterable[Node | None],
) -> list[Node]:
    """Branch between two functions that use no other nodes than `free`."""
    branches, used = enclose((), free, lambda _: yes(), lambda _: no())
    return emit(COND, [test, *used], *branches)


@memoize_on_program
def is_delicate(program: Program) -> bool:
    """Whether running it on an inactive element could raise, hang or spoil a gradient."""
    return any(
        s.op in (check_index, matmul) or isinstance(s.op, HigherOrder | ExternCall)
        for s in program.all_steps()
    )


def fill_inactive(inputs: Sequence[Node], batched: Mask, takes: Node) -> list[Node]:
    """`inputs`, with each inactive element of the batch replaced by an active one."""
    if takes.shape[0] == 0:
        return list(inputs)
    element = where(takes, iota(takes.shape[0]), first_true(takes, 0))
    return [gather(x, [element], [0]) if has else x for x, has in zip(inputs, batched, strict=True)]


def select(test: Node, yes: Sequence[Node], no: Sequence[Node]) -> list[Node]:
    return [where(raise_rank(test, a.ndim), a, b) for a, b in zip(yes, no, strict=True)]
