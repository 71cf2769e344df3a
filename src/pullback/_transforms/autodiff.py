"""Forward mode applies each primitive's rule. Reverse mode transposes what that gives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback._ir.node import (
    PICK,
    Node,
    Params,
    Primitive,
    Step,
    Tangents,
    placeholder,
    walk,
)
from pullback._ir.program import Program, emit, memoize_on_program, replay
from pullback._ir.source import attributed_to, inherited
from pullback._primitives.arithmetic import add, cast, convert
from pullback._primitives.extern import ExternCall
from pullback._primitives.higher_order import (
    HigherOrder,
    Pullback,
    find_active_outputs,
    inline_calls,
)
from pullback._primitives.masks import Mask, cut, dense, present, select_masked, spread
from pullback._primitives.reductions import sum_to
from pullback._primitives.squares import RECALLED, smooth_squares
from pullback._primitives.views import is_zero, zeros
from pullback._support.dtypes import INEXACT, accumulator_type, bool_


class _Dual(NamedTuple):
    primal: Node
    tangent: Node | None


class _KnownByAdjoint(Primitive):
    """A linear map of which only the adjoint is known. Transposing it removes it."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        return params[0], None


_KNOWN_BY_ADJOINT = _KnownByAdjoint("linear")


def _by_adjoint(step: Step, seeds: Tangents, back: Pullback) -> Tangents:
    reached = step.op.influence(present(seeds), step.params)
    assert reached is not None
    tangents = emit(_KNOWN_BY_ADJOINT, [t for t in seeds if t], step.shape, back)
    return spread(select_masked(tangents, reached), reached)


def jvp(
    program: Program, primals: Sequence[Node], tangents: Tangents, reverse: bool = False
) -> tuple[list[Node], list[Node | None]]:
    """The outputs of `program` and their tangents, which are to be transposed if `reverse`."""

    def rule(step: Step, operands: list[_Dual]) -> Any:
        inputs, seeds = [x.primal for x in operands], [x.tangent for x in operands]
        if step.op is RECALLED:
            return _Dual(inputs[0], seeds[1])
        if step.dtype is not None:
            node = replay(step, inputs)
            smooth = step.op.smooth and step.dtype in INEXACT and any(seeds)
            return _Dual(node, step.op.jvp(node, seeds) if smooth else None)
        tangents_out: Tangents
        if not (step.op.smooth and any(seeds)):
            outputs = replay(step, inputs)
            tangents_out = [None] * len(outputs)
        elif not isinstance(step.op, HigherOrder):
            assert isinstance(step.op, ExternCall)
            outputs = replay(step, inputs)
            own = reverse and step.op.pullback(inputs, outputs, present(seeds), step.params)
            tangents_out = (
                _by_adjoint(step, seeds, own)
                if own
                else step.op.jvp_all(inputs, outputs, seeds, step.params)
            )
        elif reverse:
            outputs, back = step.op.vjp_rule(inputs, present(seeds), step.params)
            tangents_out = _by_adjoint(step, seeds, back)
        else:
            outputs, tangents_out = step.op.jvp_rule(inputs, seeds, step.params)
        return [
            _Dual(y, t if y.dtype in INEXACT else None)
            for y, t in zip(outputs, tangents_out, strict=True)
        ]

    smooth = smooth_squares(inline_calls(program), present(tangents))
    duals = smooth.interpret(list(map(_Dual, primals, tangents)), rule)
    return [x.primal for x in duals], [x.tangent for x in duals]


def accumulate(total: Node | None, part: Node) -> Node:
    """Add a cotangent. Half types lose small terms, so their sum stays in float32 until cast."""
    if total is None:
        return part
    total, part = widen(total), widen(part)
    sparse = part.op.add_into(part, total, add) or total.op.add_into(total, part, add)
    return sparse or add(total, part)


def widen(x: Node) -> Node:
    """`x` in its accumulator type. A few writes to zeros stay in that sparse form."""
    if (wide := accumulator_type(x.dtype)) is x.dtype:
        return x
    if x.op is convert and x.inputs[0].dtype is wide:
        return x.inputs[0]
    if x.op.overwrites and is_zero(x.inputs[0]):
        return x.op.bind((zeros(x.shape, wide), cast(x.inputs[1], wide), *x.inputs[2:]), x.params)
    return cast(x, wide)


def zero_totals(primals: Sequence[Node]) -> list[Node]:
    """The initial accumulators for the cotangents of a loop's invariant inputs."""
    return [zeros(x.shape, accumulator_type(x.dtype)) for x in primals]


def narrow_totals(totals: Sequence[Node], primals: Sequence[Node]) -> list[Node]:
    return [cast(total, x.dtype) for total, x in zip(totals, primals, strict=True)]


def _spread_forward(marked: set[Node], order: Sequence[Node]) -> None:
    for node in order:
        if not marked.isdisjoint(node.inputs):
            marked.add(node)


def transpose(inputs: Sequence[Node], outputs: Tangents, cotangents: Tangents) -> list[Node | None]:
    """Apply the adjoint of the linear graph from `inputs` to `outputs`."""
    linear = set(inputs)
    order = walk(filter(None, outputs))
    _spread_forward(linear, order)
    totals: dict[Node, Any] = {}

    def credit(nodes: Tangents, parts: Tangents) -> None:
        for node, part in zip(nodes, parts, strict=False):
            if part is not None and node in linear:
                totals[node] = accumulate(totals.get(node), sum_to(part, node.shape))

    credit(outputs, cotangents)
    with attributed_to(None):
        for node in reversed(order):
            if node.inputs and (total := totals.pop(node, None)) is not None:
                inherited.source = node.source
                total = total if node.dtype is None else cast(total, node.dtype)
                if node.op is PICK:
                    (whole,) = node.inputs
                    totals.setdefault(whole, [None] * len(whole.shape))[node.params[0]] = total
                else:
                    varies = tuple(x in linear for x in node.inputs)
                    credit(node.inputs, _adjoint(node, total, varies))
    return [cast(totals[node], node.dtype) if node in totals else None for node in inputs]


def _adjoint(node: Node, cotangent: Any, linear: Mask) -> Tangents:
    if node.op is _KNOWN_BY_ADJOINT:
        back: Pullback = node.params[1]
        return back(cotangent)
    if isinstance(node.op, HigherOrder):  # a linear map has the same adjoint everywhere, so at 0
        origin = [
            zeros(*x.type) if varies else x for x, varies in zip(node.inputs, linear, strict=True)
        ]
        return spread(node.op.vjp_rule(origin, linear, node.params)[1](cotangent), linear)
    return node.op.transpose(node, cotangent, linear)


@memoize_on_program
def jvp_program(program: Program, active: Mask, wanted: Mask) -> Program:
    """(inputs, tangents of the active ones) -> (outputs, tangents of the wanted ones)."""

    def body(nodes: list[Node]) -> list[Node]:
        primals, tangents = cut(nodes, len(active))
        outputs, tangents_out = jvp(program, primals, spread(tangents, active))
        return [*outputs, *dense(tangents_out, outputs, wanted)]

    return Program.build([*program.inputs, *select_masked(program.inputs, active)], body)


@memoize_on_program
def vjp_program(program: Program, active: Mask, given: Mask) -> Program:
    """(inputs, cotangents of the given outputs) -> (outputs, cotangents of the active inputs)."""

    def body(nodes: list[Node]) -> list[Node]:
        primals, cotangents = cut(nodes, len(active))
        seeds = [placeholder(*type_) for type_ in select_masked(program.inputs, active)]
        outputs, tangents_out = jvp(program, primals, spread(seeds, active), reverse=True)
        cotangents_in = transpose(seeds, tangents_out, spread(cotangents, given))
        return [*outputs, *dense(cotangents_in, seeds, present(seeds))]

    return Program.build([*program.inputs, *select_masked(program.results, given)], body)


def vjp_through(
    program: Program, inputs: Sequence[Node], active: Mask, cotangents: Tangents
) -> list[Node]:
    """The cotangents of the active inputs, computing `program` again on the way."""
    vjp = vjp_program(program, active, present(cotangents))
    return inline_calls(vjp).apply(*inputs, *filter(None, cotangents))[len(program.outputs) :]


def jvp_through(
    program: Program,
    inputs: Sequence[Node],
    tangents: Tangents,
    wrap: Callable[[Program, list[Node]], list[Node]],
) -> tuple[list[Node], Tangents]:
    """The outputs of `program` and their tangents, from one node that `wrap` makes."""
    wanted = find_active_outputs(program, present(tangents))
    joint = jvp_program(program, present(tangents), wanted)
    outputs, tangents_out = cut(wrap(joint, [*inputs, *filter(None, tangents)]), len(wanted))
    return outputs, spread(tangents_out, wanted)


@memoize_on_program
def split(program: Program, inputs: int, outputs: int) -> tuple[Program, Program]:
    """Partial evaluation: cut `program` into what its first inputs determine, and the rest.

    The first half gives the first outputs and then the residuals. The second half takes the
    residuals and then the other inputs.
    """
    nodes = [placeholder(*type_) for type_ in program.inputs]
    early, late = cut(inline_calls(program).apply(*nodes), outputs)
    order = walk([*early, *late])
    later = set(nodes[inputs:])
    _spread_forward(later, order)
    if not later.isdisjoint(early):  # a loop that carries primals and tangents together
        still = [zeros(*x.type) for x in nodes[inputs:]]
        early = inline_calls(program).apply(*nodes[:inputs], *still)[:outputs]
    # Views and constants cost nothing to make again, and would cost memory to keep.
    later.update(n for n in order if not n.flags or (n.op.view and n.op is not PICK))
    residuals = [n for n in walk(late, lambda n: n not in later) if n not in later]
    # Each data-dependent size passes to the second half in the shape of an empty tensor.
    found = sorted(inline_calls(program).bound, key=lambda name: name.serial)
    residuals += (zeros((name.size, 0), bool_) for name in found)
    first = Program.of(nodes[:inputs], [*early, *residuals])
    second = [*residuals, *nodes[inputs:]]
    return first, Program.of(second, late, walk(late, set(second).__contains__))
