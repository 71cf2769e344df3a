"""A step from `.grad`, outside `jit`: traced once, and from then on run in place as one program."""

from typing import Any

import pullback as pb
from pullback._ir.node import Node
from pullback._runtime.execute import LARGE
from pullback._support.options import options
from pullback._tensor.scope import read
from pullback._tensor.sparse_rows import join_rows, split_rows
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback._tensor.trees import FlatTree, is_array
from pullback._tracing.entry import Entry
from pullback._tracing.jit import Replayed
from pullback.optim._groups import allocate_masters
from pullback.optim._updates import commit

STEPS_PER_ELEMENT = 16  # operations in a typical update, to weigh its work against `LARGE`


def _step(optimizer: Any, parts: list[list[Tensor]], rates: list[Tensor]) -> None:
    """Each parameter's gradient comes whole, or as rows and indices, or not at all."""
    with pb.no_grad():
        grads = {slot: own[0] for slot, own in enumerate(parts) if own}
        for slot, own in enumerate(parts):
            if len(own) > 1:
                type_ = peek(optimizer.params[slot]).shape, own[0].dtype
                grads[slot] = wrap(join_rows(type_, list(map(read, own))))
        commit(optimizer._writes(grads, rates))


class StepCache:
    """One optimiser's traced steps. It holds the optimiser's tensors, but not the optimiser."""

    def __init__(self, size: int) -> None:
        self._traces = Replayed(_step, compiles=size * STEPS_PER_ELEMENT >= LARGE)
        # While the `_key` is the same, so are the optimiser's tensors and the trace.
        self._key: Any = None
        self._state: list[Tensor] = []
        self._entry: Entry | None = None

    def step(self, optimizer: Any, grads: dict[int, Node], rates: list[Tensor]) -> None:
        """Update with these gradients, by their parameters' numbers, and a rate for each group."""
        split = {at: (x.value is None and split_rows(x)) or [x] for at, x in grads.items()}
        nodes = [x for parts in split.values() for x in parts] + list(map(read, rates))
        key = options.epoch, list(split), [(x.shape, x.dtype) for x in nodes]
        if key == self._key and self._entry:
            self._entry([*map(read, self._state), *nodes], [*self._state, *[None] * len(nodes)], [])
            return
        for group in optimizer.param_groups:
            allocate_masters(group)
        parts = [list(map(wrap, split.get(at, ()))) for at in range(len(optimizer.params))]
        self._traces(optimizer, parts, rates)
        self._state, entry = FlatTree(optimizer, is_array).leaves, self._traces.latest_entry
        is_plain = all(isinstance(x, Tensor) for x in self._state) and list(split) == sorted(split)
        self._key, self._entry = (
            key,
            entry if is_plain and entry and not entry.trace.settings else None,
        )
