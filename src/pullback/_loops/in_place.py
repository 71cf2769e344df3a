"""Keeping a loop's updates in place, where a copy would cost each step the whole tensor.

An update overwrites its base only if nothing reads that afterwards. A read that is inlined into a
later nest would, so it gets memory of its own, before the update.
"""

from collections.abc import Collection, Sequence

from pullback._ir.node import PICK, Node
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.counted import find_carried
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.views import reshape, slice_, update
from pullback._support.ordering import sort_depth_first


def strip_reshape(node: Node) -> Node:
    """A reshaped buffer is the same buffer."""
    return node.inputs[0] if node.op is reshape else node


def list_updates(order: Sequence[Node]) -> set[Node]:
    """The updates of tensors that already have memory."""
    found: set[Node] = set()
    for node in order:
        if node.op is update:
            base = strip_reshape(node.inputs[0])
            if base in found or base.op in (PICK, scatter) or not base.inputs:
                found.add(node)
    return found


def hoist_small_reads(order: Sequence[Node], roots: set[Node], replaced: Collection[Node]) -> None:
    """Give memory to scalars, which is a register, and to small parts of the `replaced` carries.

    A nest then computes no scalar at each of its steps, and may overwrite such a carry as it goes.
    """
    for node in order:
        if node.dtype is None:
            continue
        if node.size != 1:
            scalars = (strip_reshape(x) for x in node.inputs if x.dtype is not None and x.size == 1)
            roots.update(x for x in scalars if x.inputs)
        is_part = node.op in (slice_, gather) and node.inputs[0] in replaced
        if is_part and tuning.SHORT * size_hint(node.size) <= size_hint(node.inputs[0].size):
            roots.add(node)


def _list_overwritten(node: Node, by_pieces: Collection[Node]) -> list[Node]:
    if node.dtype is None:
        bases = [node.inputs[at] for at in find_carried(node) if at is not None]
    else:
        bases = list(
            node.inputs[: node.op.overwrites and (node.op is not update or node in by_pieces)]
        )
    return [strip_reshape(x) for x in bases if size_hint(x.size) > tuning.MAX_REGISTERS]


def hoist_late_reads(order: Sequence[Node], roots: set[Node], by_pieces: Collection[Node]) -> None:
    writers = {node: _list_overwritten(node, by_pieces) for node in order if node in roots}
    if not any(writers.values()):
        return
    sources: dict[Node, frozenset[Node]] = {}  # the stored nodes that its expression reads
    readers: dict[Node, list[Node]] = {}
    for node in order:
        each = (frozenset([x]) if x in roots else sources[x] for x in node.inputs)
        sources[node] = frozenset().union(*each)
        for x in sources[node] if node in roots else ():
            readers.setdefault(x, []).append(node)
    rank = {node: at for at, node in enumerate(order)}
    needs = {node: sorted(sources[node], key=rank.__getitem__) for node in writers}
    stored = sort_depth_first(
        list(writers),
        needs,
        lambda node: (x for base in writers[node] for x in readers.get(base, ())),
    )
    position = {node: at for at, node in enumerate(stored)}
    ends = {base: position[node] for node in stored for base in writers[node]}

    def hoist(node: Node, now: int, seen: set[Node]) -> None:
        for x in (x for x in node.inputs if x not in roots and x not in seen):
            seen.add(x)
            if (end := min((ends.get(base, now) for base in sources[x]), default=now)) < now:
                if _can_store(x) and all(position[base] < end for base in sources[x]):
                    roots.add(x)
                else:
                    hoist(x, now, seen)

    def _can_store(x: Node) -> bool:
        """One that broadcasts what it reads would be larger than that."""
        parts = [y for y in x.inputs if y in ends or (y not in roots and ends.keys() & sources[y])]
        return x.op is not reshape and size_hint(x.size) <= sum(size_hint(y.size) for y in parts)

    for node in stored:
        hoist(node, position[node], set())
