"""Converting between an order of rows and LAPACK's pivots, which say for each row in turn which
row it is swapped with.
"""

from pullback._control.scan import scan
from pullback._ir.node import Node
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import equal, where
from pullback._primitives.indexing import gather
from pullback._primitives.linalg.matrices import as_column, columns
from pullback._primitives.views import broadcast, iota, move_axis


def pivots_of(order: Node, count: Dim) -> Node:
    """The `count` swaps that bring the rows into `order`."""
    last = order.ndim - 1

    def swap(carry: list[Node], xs: list[Node]) -> tuple[list[Node], list[Node]]:
        (places,), (i,) = carry, xs  # where each of the wanted rows is by now
        pivot = gather(places, [i], [last])
        return [where(equal(places, i), as_column(pivot), places)], [pivot]

    if count == 0:
        return columns(order, 0, 0)
    return move_axis(scan(swap, [order], [iota(count)], [], count, False)[1][0], 0, last)


def order_of(pivots: Node) -> Node:
    """Which row ends in each place of a square matrix, found by undoing the swaps."""
    n = pivots.shape[-1]

    def swap(carry: list[Node], xs: list[Node]) -> tuple[list[Node], list[Node]]:
        (places,), i, pivot = carry, xs[0], as_column(xs[1])
        return [where(equal(places, i), pivot, where(equal(places, pivot), i, places))], []

    start, steps = broadcast(iota(n), pivots.shape), move_axis(pivots, pivots.ndim - 1, 0)
    return scan(swap, [start], [iota(n), steps], [], n, True)[0][0]
