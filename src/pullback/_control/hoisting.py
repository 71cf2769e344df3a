"""Loop-invariant code motion for matmuls: a product of slices is a slice of one product.

A loop such as `c[i, i:] = x[i] @ y[:, i:]` reads all of `y` at each step. One GEMM before the loop
does a few times the arithmetic, and is much faster.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback._control.vectorize import MAX_ELEMENTS
from pullback._ir.local_sizes import bound_hint
from pullback._ir.node import Node, Step
from pullback._ir.program import Program, replay
from pullback._ir.sizes import Dim, Name, names_in, size_hint, substitute
from pullback._primitives.contraction import matmul
from pullback._primitives.higher_order import inline_calls, types_of
from pullback._primitives.masks import cut
from pullback._primitives.views import permute, reshape, slice_, whole

MAX_WASTE = 4  # times the multiplications that the loop itself would do
MIN_STEPS = 32


class _Rows(NamedTuple):
    """An operand, as the `span` of rows that it takes from a matrix whose columns are the depth."""

    matrix: Node
    span: tuple[Dim, int, Dim]


def hoist_products(
    body: Program, fixed: Sequence[Node], counter: Name, count: Dim
) -> tuple[Program, list[Node]]:
    """A body with the products as more inputs, and all that are fixed. `fixed` are its last now."""
    flat, products = inline_calls(body), dict[int, tuple[Node, Any]]()
    if size_hint(count) < MIN_STEPS:
        return body, list(fixed)
    given = dict(enumerate(fixed, len(body.inputs) - len(fixed)))
    for step in (x for x in flat.steps if x.op is matmul and len(x.shape) == 2):
        a, b = (_find_side(flat, given, x, 1 - at) for at, x in enumerate(step.inputs))
        if a and b and _pays(a, b, counter, count):
            products[id(step)] = matmul(a.matrix, permute(b.matrix, (1, 0))), (a.span, b.span)
    if not products:
        return body, list(fixed)

    def run(inputs: list[Node]) -> Any:
        own, added = cut(inputs, len(body.inputs))
        made = dict(zip(products, added, strict=True))

        def rule(step: Step, operands: list[Node]) -> Any:
            if id(step) not in made:
                return replay(step, operands)
            return slice_(made[id(step)], products[id(step)][1])

        return flat.interpret(own, rule)

    nodes = [node for node, _ in products.values()]
    return Program.build([*body.inputs, *types_of(nodes)], run), [*fixed, *nodes]


def _find_side(body: Program, given: dict[int, Node], at: int, depth: int) -> _Rows | None:
    """For the value `at`, whose axis `depth` is summed over."""
    first, size = len(body.inputs), body.types[at][0][depth]
    while at >= first and (step := body.steps[at - first]).op in (permute, reshape):
        old = body.types[step.inputs[0]][0]
        if step.op is permute:
            depth = step.params[0][depth]
        elif size != 1 and [n for n in old if n != 1] == [size]:
            depth = old.index(size)
        else:
            return None
        at = step.inputs[0]
    is_cut = at >= first and (step := body.steps[at - first]).op is slice_
    if (x := given.get(step.inputs[0] if is_cut else at)) is None or x.ndim != 2:
        return None
    window = step.params[0] if is_cut else whole(x.shape)
    if names_in(window[depth]) & body.bound:
        return None
    rows = permute(x, (1 - depth, depth))
    return _Rows(slice_(rows, ((0, 1, rows.shape[0]), window[depth])), window[1 - depth])


def _pays(a: _Rows, b: _Rows, counter: Name, count: Dim) -> bool:
    each = substitute(a.span[2] * b.span[2], {counter: size_hint(count) // 2})
    size = bound_hint(a.matrix.shape[0] * b.matrix.shape[0])
    room = max(MAX_ELEMENTS, *(2 * bound_hint(math.prod(x.matrix.shape)) for x in (a, b)))
    return size <= min(room, MAX_WASTE * size_hint(count) * size_hint(each))
