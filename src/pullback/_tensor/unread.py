"""Evaluating unread lazy results whose graphs hold far more memory than their values would.

A loop that appends `argmax(model(batch))` to a list would otherwise hold every batch. As in a
generational collector, a sweep looks only at what has survived since the sweep before it.
"""

import itertools
import weakref
from contextlib import suppress

from pullback._ir.node import Node, allocated, walk
from pullback._tensor.evaluation import evaluate, find_held, has_value

# A sweep follows this many lazy results that are still alive, or this many bytes of new arrays.
# Ordinary chains are shorter than the first, since `MAX_PENDING_COST` ends them.
SWEEP_RESULTS, SWEEP_BYTES = 8192, 32 << 20
MIN_CAPACITY = 256
NODE_BYTES = 256
CHAIN_PERIOD = 251  # detached values between looks for a chain; a prime, so that each chain is seen


class _Generations:
    def __init__(self) -> None:
        self.young: list[weakref.ref[Node]] = []
        self.old: list[weakref.ref[Node]] = []
        self.capacity = MIN_CAPACITY  # of `young`, before those that are done are dropped

    def note(self, node: Node) -> None:
        self.young.append(weakref.ref(node))
        if len(self.young) > self.capacity or allocated.bytes > SWEEP_BYTES:
            self.young = [ref for ref in self.young if (x := ref()) and x.value is None]
            if len(self.young) > SWEEP_RESULTS or allocated.bytes > SWEEP_BYTES:
                self._sweep()
            self.capacity = max(MIN_CAPACITY, 2 * len(self.young))

    def _sweep(self) -> None:
        survivors, self.old, self.young, allocated.bytes = self.old, self.young, [], 0
        # The latest go first, so that what only they use is fused, and never stored.
        for reference in reversed(_find_wasteful(survivors)):
            with suppress(Exception):  # it is raised again if the result is ever read
                evaluate(filter(None, [reference()]))


note_unread = _Generations().note


_detached = itertools.count()


def note_detached(node: Node) -> None:
    """A lazy value that has left the tape. Its pending cost hides any chain of such values."""
    note_unread(node)
    if next(_detached) % CHAIN_PERIOD == 0:
        pending = (x for x in walk([node], has_value) if x.value is None and x.op is node.op)
        if sum(1 for _ in pending) > CHAIN_PERIOD:
            with suppress(Exception):  # as in a sweep
                evaluate([node])


def _find_wasteful(references: list[weakref.ref[Node]]) -> list[weakref.ref[Node]]:
    """The results with a path behind them that alone holds more than twice their size."""
    order = walk((x for ref in references if (x := ref()) and x.value is None), has_value)
    held, gains = find_held(order), dict[Node, int]()
    wasteful = set()
    for node in order:
        if node.value is not None:
            gains[node] = 0 if node in held else node.value.nbytes
            continue
        gain = NODE_BYTES + max(map(gains.__getitem__, node.inputs), default=0)
        cost = 0 if node.dtype is None else 2 * node.size * node.dtype.itemsize
        if node.inputs and gain > cost:
            wasteful.add(node)
        if node in held:  # it gets stored too, and one on the tape still keeps its inputs
            gain = 0 if node.flags else gain - cost
        gains[node] = gain
    return [reference for reference in references if reference() in wasteful]
