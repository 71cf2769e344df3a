"""A step from `.grad`, outside `jit`: traced once, and from then on run in place as one program."""

from typing import Any

import numpy as np

import pullback as pb
from pullback._ir.node import Node, Type, data
from pullback._primitives.views import zeros
from pullback._runtime.execute import REPEATED_WORK
from pullback._support.dtypes import accumulator_type
from pullback._support.options import options
from pullback._tensor.scope import read
from pullback._tensor.sparse_rows import join_rows, split_rows
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback._tensor.trees import FlatTree, is_array
from pullback._tracing.entry import Entry
from pullback._tracing.jit import Replayed
from pullback.optim._groups import allocate_masters
from pullback.optim._updates import Writes, commit

STEPS_PER_ELEMENT = 16  # operations in a typical update, to weigh its work against `REPEATED_WORK`
MAX_PATTERNS = 2  # of parameters in use, that each get a program of their own


def _step(optimizer: Any, parts: list[list[Tensor]], rates: list[Tensor], *used: Tensor) -> None:
    """Each parameter's gradient comes whole, or as rows and indices, or not at all.

    If it is `used`, a mask says which of the parameters with a gradient really have one.
    """
    with pb.no_grad():
        grads = {slot: own[0] for slot, own in enumerate(parts) if own}
        for slot, own in enumerate(parts):
            if len(own) > 1:
                type_ = peek(optimizer.params[slot]).shape, own[0].dtype
                grads[slot] = wrap(join_rows(type_, list(map(read, own))))
        writes = optimizer._writes(grads, rates)
        commit(_mask_writes(optimizer, writes, *used) if used else writes)


def _mask_writes(optimizer: Any, writes: Writes, used: Tensor) -> Writes:
    masks, start = dict[int, Tensor](), 0
    for group in optimizer.param_groups:
        masks[id(group._steps)] = own = used[start : (start := start + len(group._params))]
        for at, x in enumerate(group._params):
            state = (each[at] for each in group._state.values())
            masks |= dict.fromkeys(map(id, (x, group._masters.get(at), *state)), own[at])
    return [(x, pb.where(masks[id(x)], new, x) if id(x) in masks else new) for x, new in writes]


class StepCache:
    """One optimiser's traced steps. It holds the optimiser's tensors, but not the optimiser."""

    def __init__(self, size: int) -> None:
        self._traces = Replayed(_step, compiles=size * STEPS_PER_ELEMENT >= REPEATED_WORK)
        # While the `_key` is the same, so are the optimiser's tensors and the trace.
        self._key: Any = None
        self._state: list[Tensor] = []
        self._entry: Entry | None = None
        self._patterns: set[tuple[int, ...]] = set()  # of the parameters that had gradients
        self._zeros: dict[Type, Node] = {}

    def _pad(self, params: list[Tensor], grads: dict[int, Node]) -> list[Node]:
        """Where the parameters in use keep changing, give the others zeros, and make a mask.

        One program then serves all patterns, as a mixture of experts needs.
        """
        if len(self._patterns) <= MAX_PATTERNS:
            self._patterns.add(tuple(grads))
            return []
        used = np.array([at in grads for at in range(len(params))])
        for at, x in enumerate(params):
            if at not in grads and not x._frozen:
                if (type_ := (x.shape, accumulator_type(x.dtype))) not in self._zeros:
                    self._zeros[type_] = zeros(*type_)
                grads[at] = self._zeros[type_]
        return [data(used)]

    def step(self, optimizer: Any, grads: dict[int, Node], rates: list[Tensor]) -> None:
        """Update with these gradients, by their parameters' numbers, and a rate for each group."""
        used = self._pad(optimizer.params, grads)
        split = {at: (x.value is None and split_rows(x)) or [x] for at, x in sorted(grads.items())}
        nodes = [x for parts in split.values() for x in parts] + list(map(read, rates)) + used
        key = options.epoch, list(split), [(x.shape, x.dtype) for x in nodes]
        if key == self._key and self._entry:
            self._entry([*map(read, self._state), *nodes], [*self._state, *[None] * len(nodes)], [])
            return
        for group in optimizer.param_groups:
            allocate_masters(group)
        parts = [list(map(wrap, split.get(at, ()))) for at in range(len(optimizer.params))]
        self._traces(optimizer, parts, rates, *map(wrap, used))
        self._state, entry = FlatTree(optimizer, is_array).leaves, self._traces.latest_entry
        is_plain = all(isinstance(x, Tensor) for x in self._state)
        self._key, self._entry = (
            key,
            entry if is_plain and entry and not entry.trace.settings else None,
        )
