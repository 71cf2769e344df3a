"""Materialisation: choosing the nodes that get memory. The rest are computed where read."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pullback._control.attention import FlashAttention
from pullback._ir.data_sizes import measure
from pullback._ir.node import CONSTANT, Node, uniform_value
from pullback._ir.shapes import row_major
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.cost import function_cost
from pullback._loops.counted import find_carried
from pullback._loops.in_place import (
    hoist_late_reads,
    hoist_small_reads,
    list_updates,
    strip_reshape,
)
from pullback._loops.machine import Machine
from pullback._loops.rules import covers_most
from pullback._primitives.arithmetic import barrier, conj, convert
from pullback._primitives.contraction import matmul
from pullback._primitives.elementwise import Elementwise
from pullback._primitives.fallback import rarely
from pullback._primitives.indexing import check_index, gather, scatter
from pullback._primitives.rolling import roll
from pullback._primitives.sorting import Sort
from pullback._primitives.views import View, blank, concat, iota, permute, reshape, update
from pullback._primitives.windows import windows
from pullback._support import memory
from pullback._support.dtypes import KIND, float32, float64, int32


class Materialization(NamedTuple):
    nodes: set[Node]
    by_pieces: set[Node]  # the concatenations and updates among them that no expression may hold


def is_inlinable(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return node.op is not check_index and node.op is not barrier
    if node.op is concat:
        return len(node.inputs) <= tuning.MAX_PIECES
    if node.op is update:
        return covers_most(node)
    return (
        isinstance(node.op, View)
        or node.op in (iota, gather, roll, blank)
        or (node.op is CONSTANT and not node.shape)
    )


def is_interleaved(node: Node) -> bool:
    """Whether a concatenation's pieces take turns within rows, so that each alone has gaps."""
    return all(size == 1 for size in node.shape[node.params[0] + 1 :])


def has_long_piece(node: Node) -> bool:
    """Whether a piece of a concatenation fills whole vectors, and so is best copied by itself."""
    lengths = (size_hint(x.shape[node.params[0]]) for x in node.inputs)
    return not is_interleaved(node) or max(lengths) >= tuning.MIN_SEGMENT


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(size_hint, node.shape))


def _size(node: Node) -> int:
    return math.prod(map(size_hint, node.shape))


def _own_cost(node: Node) -> int:
    if isinstance(node.op, Elementwise):
        return function_cost(node.op.name, node.dtype, node.params)
    if node.op in (concat, update, roll):
        return len(node.inputs)
    return tuning.ROUND_TRIP * (node.op is gather and any(index.shape for index in node.inputs[1:]))


def _wastes_work(node: Node, costs: dict[Node, int]) -> bool:
    """Whether selecting among a node's operands, which computes each at all its places, costs more
    than a trip through memory. A few that take turns along rows are unrolled, and cost nothing.
    """
    if (
        node.op is concat
        and is_interleaved(node)
        and size_hint(node.shape[node.params[0]]) <= tuning.SHORT
    ):
        return False
    parts = node.inputs[node.op is update :]  # what is updated is computed everywhere in any case
    wasted = (costs.get(x, 0) * (1 - _size(x) / max(_size(node), 1)) for x in parts)
    return sum(wasted) > tuning.ROUND_TRIP


def materialize(
    order: Sequence[Node],
    outputs: Sequence[Node],
    machine: Machine,
    replaced: Collection[Node] | None = None,
) -> Materialization:
    """In a loop or branch, `replaced` are the carries that get wholly new values."""
    readers = Counter(x for node in order for x in set(node.inputs))
    kept = set(map(strip_reshape, outputs))
    roots = {node for node in order if not is_inlinable(node)}
    roots |= set() if replaced is None else list_updates(order)
    by_pieces = {node for node in roots if node.op is concat or node.op is update}
    roots |= kept
    for node in order:
        if node.op is matmul:
            roots.update(_find_stored_operand(x, not machine.is_gpu) for x in node.inputs)
        elif isinstance(node.op, FlashAttention):
            roots.update(map(_strip_views, node.inputs))
        elif node.dtype is None:
            carried = find_carried(node)
            roots.update(strip_reshape(x) for at, x in enumerate(node.inputs) if at not in carried)
        elif node.op is scatter and _size(node) * tuning.SHORT <= _size(node.inputs[1]):
            # It reads every index, and its target is cheap to save in case a check fails.
            roots -= {x for x in node.inputs[2:] if x.op is check_index and readers[x] == 1} - kept
        elif isinstance(node.op, Sort):
            roots.add(strip_reshape(node.inputs[0]))
        elif node.op is measure:
            roots.add(node.inputs[0])
    for node in order:
        # A matmul that is only read through a permutation is written in that order.
        *views, product = find_views_of_matmul(node) or [node]
        alone = views and all(readers[x] == 1 and x not in kept for x in (*views[1:], product))
        suits = alone and (len(views) == 1 or node in kept) and _keeps_rows_whole(node, product)
        if (suits and not _reads_windows(product)) or (alone and _moves_short_side(node, product)):
            roots.remove(product)
            roots.add(node)
    if replaced is not None and not machine.is_gpu:
        hoist_small_reads(order, roots, replaced)
    costs = _find_recomputation_costs(order, readers, roots, by_pieces)
    _keep_what_is_read_again(order, costs, roots, by_pieces)
    if not machine.is_gpu and machine.vector_bytes < 64:
        by_pieces.update(filter(_pads_short_rows, roots))
    if replaced is not None:
        hoist_late_reads(order, roots, by_pieces)
    if machine.max_buffers:
        _limit_loads(order, roots, by_pieces, machine.max_buffers - 1)
    return Materialization(roots, by_pieces)


def _pads_short_rows(node: Node) -> bool:
    """Where masks are slow, such rows are best filled first, and then copied into."""
    if node.op is not update or uniform_value(node.inputs[0]) is None:
        return False
    length, inside = _shape(node)[-1], _shape(node.inputs[1])[-1]
    return inside < length <= 8 * tuning.MIN_SEGMENT and _size(node) >= tuning.BLOCK_WORK


def _limit_loads(order: Sequence[Node], roots: set[Node], by_pieces: set[Node], most: int) -> None:
    loads: dict[Node, frozenset[Node]] = {}
    for node in order:
        while True:
            each = {x: frozenset([x]) if x in roots else loads[x] for x in node.inputs}
            loads[node] = frozenset().union(*each.values())
            widest = max(each, key=lambda x: len(each[x]), default=None)
            if len(loads[node]) <= most or widest is None or node in by_pieces:
                break
            if len(each[widest]) < 2:
                roots.add(node)
                by_pieces.update([node] * (node.op is concat))
                break
            roots.add(widest)


def _strip_views(node: Node) -> Node:
    while isinstance(node.op, View):
        node = node.inputs[0]
    return node


def _find_stored_operand(node: Node, conjugates: bool) -> Node:
    """A matmul widens narrow numbers as it reads them, so weights can stay small in memory."""
    node = _strip_views(node)
    if conjugates and node.op is conj:
        return _strip_views(node.inputs[0])
    if node.op is convert and node.dtype in (float32, float64, int32):
        (x,) = node.inputs
        kinds = "iu" if node.dtype is int32 else "iuf"
        return _strip_views(x) if KIND[x.dtype] in kinds and x.dtype.itemsize < 4 else node
    return node


def find_views_of_matmul(node: Node) -> list[Node]:
    """A matmul, or a permutation of one, as the nodes from here down to it. Otherwise empty."""
    chain = [node]
    for op in (permute, reshape):
        if chain[-1].op is op and node.op is permute:
            chain.append(chain[-1].inputs[0])
    return chain if chain[-1].op is matmul else []


def _reads_windows(product: Node) -> bool:
    """Whether it is a convolution whose channels fill vectors. Written with those first, it would
    pack each element of its input once for each window; transposing the result costs less.
    """
    x = product.inputs[0]
    while isinstance(x.op, View) and not (x.op is windows and size_hint(x.params[3]) > 1):
        x = x.inputs[0]
    return x.op is windows and _shape(product)[-1] > tuning.SHORT


def _moves_short_side(node: Node, product: Node) -> bool:
    """Whether a permutation only moves the few columns of a shallow matmul in among its rows."""
    (*others, last), shape = sorted(node.params[0]), _shape(node.inputs[0])
    sides = _shape(product.inputs[0])[-1], _shape(product)[-1]
    in_order = [axis for axis in node.params[0] if axis != last] == others
    return in_order and shape[last] == sides[1] and max(sides) <= tuning.SHORT


def _keeps_rows_whole(node: Node, product: Node) -> bool:
    """Whether a permutation ends in enough of a matmul's rows, or columns, to fill vectors."""
    (*_, m, n), shape = _shape(product), _shape(node.inputs[0])
    strides = row_major(shape)
    if not all(edge in (*strides, _size(product)) for edge in (n, m * n)):
        return False
    sides = [
        (strides[axis] >= n) + (strides[axis] >= m * n)
        for axis in node.params[0]
        if shape[axis] > 1
    ]
    sizes = [size for size in _shape(node) if size > 1]
    run = math.prod(size for at, size in enumerate(sizes) if len(set(sides[at:])) == 1)
    return sides[-1] < 2 and run >= min(16, (n, m)[sides[-1]])


def _find_recomputation_costs(
    order: Sequence[Node], readers: Counter[Node], roots: set[Node], by_pieces: set[Node]
) -> dict[Node, int]:
    """What computing each node once more would cost. Overgrown expressions become roots."""
    members: dict[Node, frozenset[Node]] = {}
    private: dict[Node, frozenset[Node]] = {}  # stopping at what will probably be a root
    costs: dict[Node, int] = {}
    own: dict[Node, int] = {}
    size = {node: _size(node) for node in order if node.dtype is not None}
    for node in order:
        alone = frozenset([node])
        if node.op in (concat, update) and node not in by_pieces and _wastes_work(node, costs):
            roots.add(node)
            by_pieces.add(node)
        if node not in roots:
            members[node] = alone.union(*(members.get(x, ()) for x in node.inputs))
            own[node] = _own_cost(node)
            if (
                len(members[node]) > tuning.MAX_NODES
                or sum(map(own.__getitem__, members[node])) > tuning.MAX_COST
            ):
                del members[node]
                roots.add(node)
        if node in roots:
            continue
        inside = alone.union(
            *(
                private.get(x, ())
                for x in node.inputs
                if size[x] * tuning.SHORT >= size[node] or x.op.view
            )
        )
        loads = {
            x
            for member in inside
            for x in member.inputs
            if x not in inside and size[x] >= size[node]
        }
        costs[node] = sum(map(own.__getitem__, inside)) + tuning.EXTRA_LOAD * max(len(loads) - 1, 0)
        if readers[node] == 1 or costs[node] <= tuning.ROUND_TRIP:
            private[node] = inside
    return costs


def _keep_what_is_read_again(
    order: Sequence[Node], costs: dict[Node, int], roots: set[Node], by_pieces: set[Node]
) -> None:
    """Make a root of each costly node that would be computed more than once.

    A reading is a root and the views that lead from it, and counts each element so many times.
    """
    readings: dict[Node, dict[Any, float]] = {node: {} for node in order}
    for node in reversed(order):
        mine = readings.pop(node)
        if node not in roots and node.inputs and _is_worth_keeping(node, mine, costs[node]):
            roots.add(node)
        if node in roots:
            mine = {node: 1.0}
        elementwise = isinstance(node.op, Elementwise)
        inlines = is_inlinable(node) and node not in by_pieces and node.dtype is not None
        way = (
            node.shape
            if elementwise
            else (node.op, node.params, node.inputs[1:] if inlines else ())
        )
        for at, x in enumerate(node.inputs):
            way = (at,) if node in by_pieces else way  # each piece is a nest of its own
            same = elementwise and x.shape == node.shape
            growth = _size(node) / max(_size(x), 1) if inlines and x.dtype is not None else 1.0
            growth *= node.op is not rarely  # what it reads is seldom computed
            for reading, times in mine.items():
                readings[x][reading if same else (reading, way)] = times * growth


def _find_reader(reading: Any) -> Node:
    return _find_reader(reading[0]) if type(reading) is tuple else reading


def _is_worth_keeping(node: Node, readings: dict[Any, float], cost: int) -> bool:
    readings = {reading: times for reading, times in readings.items() if times}
    if node.op.view or cost == 0 or not readings:
        return False
    if len(readings) > tuning.MAX_READERS:
        return True
    if node.op is update and max(readings.values()) > 2:  # padding, under overlapping windows
        return True
    if max(readings.values()) > tuning.SHORT:  # it is broadcast; a scalar moves out of all loops
        return node.size != 1 or (len(readings) > 1 and cost > 2)
    is_stencil = len(readings) == 2 and len(set(map(_find_reader, readings))) == 1
    trip = tuning.FAR_TRIP if is_stencil and _size(node) >= memory.UNCACHED else tuning.ROUND_TRIP
    return cost > trip and sum(min(times, 1.0) for times in readings.values()) > 1.001
