"""Scatters whose cost should follow their writes.

A gradient that touches few rows is a scatter into zeros, and adding it to a table only needs those
rows. A scatter of many writes into few bins needs private bins, for threads to share it.
"""

from typing import Any, NamedTuple

from pullback._control.branch import cond
from pullback._ir.node import INPUT, PICK, Node, Step, constant, uniform_value
from pullback._ir.program import Program, memoize_on_program, replay
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._primitives.arithmetic import (
    add,
    barrier,
    cast,
    equal,
    maximum,
    minimum,
    stop_gradient,
    subtract,
)
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.higher_order import uses
from pullback._primitives.indexing import check_index, gather, scatter
from pullback._primitives.reductions import identity, max_, min_, sum_
from pullback._primitives.views import blank, concat, full, iota, narrow, reshape, zeros
from pullback._support.dtypes import INEXACT, KIND, int32, int64


class SparseRows(NamedTuple):
    """A tensor with these `rows` at `places`, which are equal where one repeats."""

    places: Node
    rows: Node
    elsewhere: Node  # a scalar


def _list_writes(x: Node) -> list[Node]:
    """The scatters that add whole rows to zeros, if `x` is only that."""
    writes: list[Node] = []
    while x.op is scatter and x.params == ((0,), add):
        writes.insert(0, x)
        x = x.inputs[0]
    return writes if uniform_value(x) == 0 else []


def pool_rows(x: Node) -> SparseRows | None:
    """Writes to one row are added in their order, as the scatter would."""
    if not (writes := _list_writes(x)) or KIND[x.dtype] != "f":
        return None
    indices = [write.inputs[2] for write in writes]
    count, rows = sum(index.size for index in indices), size_hint(x.shape[0])
    if size_hint(count) * tuning.SPARSITY > rows or size_hint(x.size) < tuning.BLOCK_WORK:
        return None
    index = concat([reshape(each, (each.size,)) for each in indices], 0)
    new = concat([reshape(y.inputs[1], (y.inputs[2].size, *x.shape[1:])) for y in writes], 0)
    turn = int32 if type(count) is int else int64
    board = scatter(blank(x.shape[:1], turn), cast(iota(count), turn), [index], [0])
    last = cast(gather(board, [index], [0]), int64)
    pooled = scatter(zeros(*new.type), new, [last], [0], add)
    return SparseRows(index, gather(pooled, [last], [0]), constant(0, x.dtype))


def _update_rows(op: Any, table: Node, change: SparseRows) -> Node:
    """The other rows only change if a factor, such as the learning rate, is not finite."""
    index, rows, elsewhere = change
    new = barrier(op(gather(table, [index], [0]), rows))  # before the table is overwritten

    def update_all() -> list[Node]:  # as a write, so that the branch works in place
        return [scatter(table, op(table, elsewhere), [iota(table.shape[0])], [0])]

    if uniform_value(elsewhere) != 0:
        (table,) = cond(equal(elsewhere, 0), lambda: [table], update_all, [table, elsewhere])
    return scatter(table, new, [index], [0])


def _is_histogram(node: Node) -> bool:
    """Whether it has many writes to few bins, in an order that changes no bit."""
    if node.op is not scatter or node.ndim != 1 or node.inputs[2].ndim != 1:
        return False
    combine, writes = node.params[1], size_hint(node.inputs[1].size)
    is_exact = combine in (maximum, minimum) or (combine is add and node.dtype not in INEXACT)
    least = max(tuning.BLOCK_WORK, size_hint(node.size) * tuning.BINS * tuning.ROWS_PER_PARTIAL)
    return is_exact and writes >= least and node.inputs[2].size != 1


def _privatize_bins(node: Node) -> Node:
    (x, new, index), combine = node.inputs, node.params[1]
    share, copies = new.size // tuning.BINS, tuning.BINS

    def cut(y: Node, start: Any, *shape: Any) -> Node:
        if y.op is check_index:  # so that each part is checked where it is read
            return check_index.bind((cut(y.inputs[0], start, *shape),), y.params)
        return reshape(narrow(y, 0, start, shape[0] * shape[1]), shape)

    bins = full((copies, x.size), identity(combine, x.dtype), x.dtype)
    places = [reshape(iota(copies), (copies, 1)), cut(index, 0, copies, share)]
    bins = scatter(bins, cut(new, 0, copies, share), places, [0, 1], combine)
    total = combine(x, {add: sum_, maximum: max_, minimum: min_}[combine](bins, [0]))
    rest = copies * share, 1, new.size - copies * share
    return scatter(total, cut(new, *rest), [cut(index, *rest)], [0], combine)


class _ScatterPass:
    def __init__(self) -> None:
        self._sparse: dict[Node, SparseRows | None] = {}

    def step(self, step: Step, operands: list[Node]) -> Any:
        if step.op is stop_gradient:
            return operands[0]
        inner = (narrow_scatters(x) if type(x) is Program else x for x in step.params)
        node = replay(step._replace(params=tuple(inner)), operands)
        if step.op is scatter:
            self._sparse[node] = pool_rows(node)
            return _privatize_bins(node) if _is_histogram(node) else node
        found = [self._sparse.get(x) for x in operands]
        if not isinstance(step.op, Elementwise) or not (first := next(filter(None, found), None)):
            return node
        pairs = list(zip(operands, found, strict=True))
        if all(y.places is first.places if y else not x.shape for x, y in pairs):
            parts = (tuple(y[at] if y else x for x, y in pairs) for at in (1, 2))
            self._sparse[node] = SparseRows(
                first.places, *(step.op.bind(x, step.params) for x in parts)
            )
        elif step.op in (add, subtract) and operands[0].shape == operands[1].shape:
            at = found.index(first)
            # Adding two gradients, or a penalty, is no update: its table is computed anyway.
            if (at or step.op is add) and operands[1 - at].op in (INPUT, PICK):
                return _update_rows(step.op, operands[1 - at], first)
        return node


@memoize_on_program
def narrow_scatters(program: Program) -> Program:
    if not uses(program, scatter):
        return program
    return Program.build(
        program.inputs, lambda inputs: program.interpret(inputs, _ScatterPass().step)
    )
