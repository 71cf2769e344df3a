"""The program that `backward` runs for a stretch of tape, and its machine code."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pullback._control.structural_zeros import with_supports
from pullback._ir.node import Node, Step
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._ir.sizes import NO_SIZES
from pullback._ir.source import attributed_to
from pullback._primitives.arithmetic import add, stop_gradient
from pullback._primitives.higher_order import has_jitted_call, total_work
from pullback._primitives.indexing import gather
from pullback._primitives.masks import Mask, cut
from pullback._primitives.views import full, zeros
from pullback._runtime.execute import (
    ONE_OFF_WORK,
    REPEATED_WORK,
    Executable,
    executable,
    interpreted,
    is_compiled,
)
from pullback._support import memory
from pullback._support.options import options
from pullback._tensor.degeneracy.guard import vjp_program
from pullback._tensor.sparse_rows import pack


class PassRequest(NamedTuple):
    """What one backward pass is to do with a program, whose first output is the root."""

    active: Mask  # the inputs that get gradients
    is_seeded: bool  # whether the root's cotangent is an input; otherwise it is 1
    probes: tuple[int, ...] = ()  # the inner values that get gradients
    cuts: tuple[int, ...] = ()  # the inner values whose cotangents are replaced by inputs


class PackedAdjoint(NamedTuple):
    """It takes the inputs and the seeds, and gives the outputs and then the packed gradients."""

    program: Program
    counts: list[int]  # of each gradient's parts; see `sparse_rows.py`


def _instrument(program: Program, request: PassRequest) -> Program:
    """Add an input to each probe, and make each cut an output that no derivative passes."""

    def body(nodes: list[Node]) -> list[Node]:
        inputs, offsets = cut(nodes, len(program.inputs))
        added, values = dict(zip(request.probes, offsets, strict=True)), list[Any](inputs)
        roots: dict[int, Node] = {}
        for at, step in enumerate(program.steps, len(inputs)):
            x = _replay(step, values)
            if at in request.cuts:
                roots[at], x = x, stop_gradient(x)
            values.append(add(x, added[at]) if at in added else x)
        return [*(values[at] for at in program.outputs), *(roots[at] for at in request.cuts)]

    return Program.build([*program.inputs, *(program.types[at] for at in request.probes)], body)


def _replay(step: Step, values: list[Any]) -> Any:
    operands = [values[index] for index in step.inputs]
    if operands and type(operands[0]) is list:
        return operands[0][step.params[0]]
    with attributed_to(step.source):
        return replay(step, operands)


@memoize_on_program
def derive_adjoint(program: Program, request: PassRequest) -> PackedAdjoint:
    probes, cuts, count = len(request.probes), len(request.cuts), len(program.outputs)
    whole = _instrument(program, request) if probes or cuts else program
    given = (True, *[False] * (count - 1), *[True] * cuts)
    joint = vjp_program(whole, (*request.active, *[True] * probes), given)
    joint = with_supports(joint, (*[False] * len(whole.inputs), request.is_seeded, *[True] * cuts))
    counts: list[int] = []

    def body(nodes: list[Node]) -> list[Node]:
        inputs, seeds = cut(nodes, len(program.inputs))
        offsets = [zeros(*type_) for type_ in whole.inputs[len(inputs) :]]
        one = [] if request.is_seeded else [full(program.results[0][0], 1, program.results[0][1])]
        outputs = joint.apply(*inputs, *offsets, *one, *seeds)
        parts, counts[:] = pack(outputs[count + cuts :])
        return [*outputs[:count], *parts]

    seeds = joint.inputs[len(whole.inputs) + (not request.is_seeded) :]
    return PackedAdjoint(Program.build([*program.inputs, *seeds], body), counts)


@memoize_on_program
def compile_adjoint(program: Program, request: PassRequest, _: Any) -> tuple[Executable, list[int]]:
    """What runs the adjoint on the CPU, and its `counts`. The last argument is the options.

    A backward pass is one step of a loop, so it repays compiling if all its work together is large.
    A program that differs from earlier ones only in sizes shares their derivative and their plan.
    """
    is_heavy = has_jitted_call(program) or 3 * total_work(program) >= REPEATED_WORK
    with memory.collector_paused():
        if options.compile == "auto" and _is_irregular(program):
            adjoint, counts = derive_adjoint(program, request)
            return interpreted(adjoint), counts
        if is_compiled(program, is_heavy) and (found := _compile_template(program, request)):
            return found
        adjoint, counts = derive_adjoint(program, request)
        return executable(adjoint, (), is_heavy, NO_SIZES), counts


def _is_irregular(program: Program) -> bool:
    """Whether it routes rows to several places, and one of those gets a single row.

    That size changes which operations there are. As with the loads of a mixture of experts, the
    pattern seldom comes again, so it only repays compiling if the work is heavy.
    """
    indices = (program.types[x.inputs[1]][0] for x in program.steps if x.op is gather)
    counts = [shape[0] for shape in indices if len(shape) == 1]
    is_routed = len(counts) > 2 and min(counts) == 1 < max(counts)
    return is_routed and total_work(program) < ONE_OFF_WORK and not has_jitted_call(program)


def _compile_template(
    program: Program, request: PassRequest
) -> tuple[Callable[..., Any], list[int]] | None:
    from pullback._runtime.templates import generalize  # the compiler is slow to import

    with suppress(Exception):  # at its own sizes, the program works or raises what it should
        if template := generalize(program):
            adjoint, counts = derive_adjoint(template[0], request)
            return executable(adjoint, (), True, template[1]), counts
    return None
