"""The gradient of a table from which a few rows were read: a lazy scatter of rows into zeros.

Only the rows and their indices are computed and passed on, so an update can cost just those.
"""

from collections.abc import Sequence

from pullback._ir.node import Node, Type, uniform_value
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._primitives.arithmetic import add
from pullback._primitives.indexing import scatter
from pullback._primitives.views import zeros


def split_rows(x: Node) -> list[Node]:
    """Rows and their indices in turn, if `x` is only a few rows added to zeros. Or else nothing."""
    size, parts = size_hint(x.size), list[Node]()
    while x.op is scatter and x.params == ((0,), add) and x.value is None:
        parts[:0] = x.inputs[1:]
        x = x.inputs[0]
    is_few = sum(size_hint(rows.size) for rows in parts[::2]) * tuning.SPARSITY <= size
    return parts if is_few and size >= tuning.BLOCK_WORK and uniform_value(x) == 0 else []


def join_rows(type_: Type, parts: Sequence[Node]) -> Node:
    """The inverse of `split_rows`."""
    x = zeros(*type_)
    for rows, indices in zip(parts[::2], parts[1::2], strict=True):
        x = scatter(x, rows, [indices], [0], add)
    return x


def pack(nodes: Sequence[Node]) -> tuple[list[Node], list[int]]:
    """`nodes`, with each sparse one replaced by its parts, and each one's number of parts."""
    split = [split_rows(x) or [x] for x in nodes]
    return [part for parts in split for part in parts], list(map(len, split))


def unpack(parts: Sequence[Node], counts: Sequence[int], types: Sequence[Type]) -> list[Node]:
    """The inverse of `pack`, given the types of its nodes."""
    nodes, at = [], 0
    for count, type_ in zip(counts, types, strict=True):
        nodes.append(parts[at] if count == 1 else join_rows(type_, parts[at : at + count]))
        at += count
    return nodes
