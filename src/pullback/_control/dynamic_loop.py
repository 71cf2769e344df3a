"""Loops whose carry has data-dependent sizes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback._control.loop import Nodes, While, while_
from pullback._control.scan import Body
from pullback._control.tape import row, with_row
from pullback._ir.data_sizes import measure, shown_by
from pullback._ir.node import Node, Params, Tangents, Type, constant
from pullback._ir.origins import format_formula
from pullback._ir.program import Program, emit
from pullback._ir.sizes import Dim, Name, names_in, set_origin, substitute
from pullback._primitives.arithmetic import add, less, maximum, stop_gradient, subtract
from pullback._primitives.higher_order import Batch, Origins, Pullback, enclose, types_of
from pullback._primitives.masks import Mask, cut, find_fixed_point
from pullback._primitives.views import slice_, update, whole, zeros
from pullback._support.dtypes import int64
from pullback._transforms.autodiff import jvp, vjp_through
from pullback._transforms.batching import batch_program, force_batched


class DynamicWhile(While):
    """Further parameters: the names in the types of the carry, which take new values at every
    step, and the sizes that stand for their last values.
    """

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        body, _, inner, final = params
        last = {size.atom: value for size, value in zip(inner, final, strict=True)}
        return substitute(body.inputs[: len(body.outputs)], last), None

    def binds(self, params: Params) -> frozenset[Name]:
        return names_in(params[3])

    def hides(self, params: Params) -> frozenset[Name]:
        return names_in(params[2])

    def origins(self, params: Params) -> Origins:
        return (None,) * len(params[0].outputs)

    def jvp_rule(self, inputs: Nodes, tangents: Tangents, params: Params) -> tuple[Nodes, Tangents]:
        return jvp(_pad_carries(inputs, params), inputs, tangents)

    def vjp_rule(self, inputs: Nodes, active: Mask, params: Params) -> tuple[Nodes, Pullback]:
        def back(cotangents: Tangents) -> Tangents:
            return vjp_through(_pad_carries(inputs, params), inputs, active, cotangents)

        return emit(self, inputs, *params), back

    def batch_all(
        self, inputs: Nodes, batched: Mask, params: Params, batch: Batch
    ) -> tuple[Nodes, Mask]:
        (body, test, *sizes), carried = params, len(params[0].outputs)
        marks = find_fixed_point(batched, carried, lambda mask: batch_program(body, mask, batch)[1])
        test, (ragged,) = batch_program(test, marks, batch)
        if ragged:
            raise TypeError("vmap: a loop whose carry changes size must stop for all at once")
        body = batch_program(body, marks, batch, marks[:carried])[0]
        inputs = force_batched(inputs, batched, marks, batch)
        return emit(self, inputs, body, test, *sizes), marks[:carried]


DYNAMIC_WHILE = DynamicWhile("grow")


def _pad_carries(inputs: Nodes, params: Params) -> Program:
    """The same loop with its carries padded to their largest sizes, which a first run finds."""
    (body, test, inner, final), carried = params, len(params[0].outputs)
    types, caps = body.inputs[:carried], [Name("most").size for _ in inner]
    roomy = substitute(types, {size.atom: cap for size, cap in zip(inner, caps, strict=True)})

    def sizes_of(carry: Nodes) -> Nodes:
        places = (shown_by(types)[size.atom] for size in inner)
        return [constant(carry[number].shape[axis], int64) for number, axis in places]

    def pack(carry: Nodes) -> Nodes:
        pairs = zip(carry, roomy, strict=True)
        return [update(zeros(*type_), x, whole(x.shape)) for x, type_ in pairs] + sizes_of(carry)

    def unpack(state: Nodes, sizes: Sequence[Dim]) -> Nodes:
        for count, size in zip(state[carried:], sizes, strict=True):
            measure(count, size)
        shapes = substitute(types, {old.atom: new for old, new in zip(inner, sizes, strict=True)})
        return [slice_(x, whole(shape)) for x, (shape, _) in zip(state, shapes, strict=False)]

    def find_caps(init: Nodes, fixed: Nodes) -> None:
        def step(state: Nodes) -> Nodes:
            carry = body.apply(*state[:carried], *fixed)
            return [*carry, *map(maximum, state[carried:], sizes_of(carry))]

        start = sizes_of(init)
        ended = while_dynamic(
            lambda state: test.apply(*state[:carried], *fixed)[0],
            step,
            init + start,
            [*types, *types_of(start)],
            fixed,
        )
        for most, cap in zip(ended[carried:], caps, strict=True):
            measure(most, cap)

    def run(nodes: Nodes) -> Nodes:
        init, fixed = cut(nodes, carried)
        find_caps(*cut(list(map(stop_gradient, nodes)), carried))
        ended = while_(
            lambda state: test.apply(*unpack(state, inner), *fixed)[0],
            lambda state: pack(body.apply(*unpack(state, inner), *fixed)),
            pack(init),
            fixed,
        )
        return unpack(ended, final)

    return Program.build(types_of(inputs), run)


def while_dynamic(
    test: Callable[[Nodes], Node],
    body: Callable[[Nodes], Nodes],
    init: Sequence[Node],
    types: Sequence[Type],
    free: Iterable[Node | None],
) -> Nodes:
    """Like `while_`, where the carry has `types`, with names for the sizes that change."""
    programs, used = enclose(types, free, body, lambda carry: [test(carry)])
    pairs = zip(types, init, strict=True)
    changing = (n for (shape, _), x in pairs for n, m in zip(shape, x.shape, strict=True) if n != m)
    inner = tuple(dict.fromkeys(changing))
    outer = tuple(set_origin(Name(format_formula(n)).size, n.origin) for n in inner)
    return emit(DYNAMIC_WHILE, [*init, *used], *programs, inner, outer)


def scan_dynamic(
    body: Body,
    init: Sequence[Node],
    types: Sequence[Type],
    xs: Sequence[Node],
    stacked: Sequence[Type],
    free: Iterable[Node | None],
    length: Dim,
    reverse: bool,
) -> tuple[Nodes, Nodes]:
    """Like `scan`. `stacked` are the types of what one step adds to the other results."""
    start, steps = constant(0, int64), constant(length, int64)
    stacks = [zeros((length, *shape), dtype) for shape, dtype in stacked]

    def step(state: Nodes) -> Nodes:
        (count,), carry, filled = cut(state, 1, len(init))
        i = subtract(subtract(steps, 1), count) if reverse else count
        following, ys = body(carry, [row(x, i) for x in xs])
        return [add(count, 1), *following, *map(with_row, filled, [i] * len(ys), ys)]

    whole_types = [start.type, *types, *types_of(stacks)]
    state = [start, *init, *stacks]
    ended = while_dynamic(
        lambda state: less(state[0], steps), step, state, whole_types, [*free, *xs]
    )
    return ended[1 : 1 + len(init)], ended[1 + len(init) :]
