"""A step from `.grad`, outside `jit`: traced once, and from then on run in place as one program."""

from typing import Any

import pullback as pb
from pullback._runtime.execute import LARGE
from pullback._tensor.scope import read
from pullback._tensor.sparse_rows import join_rows, split_rows
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback._tracing.jit import Replayed
from pullback.optim._groups import allocate_masters
from pullback.optim._updates import commit

STEPS_PER_ELEMENT = 16  # operations in a typical update, to weigh its work against `LARGE`


def _step(optimizer: Any, parts: list[Any], rates: list[Tensor]) -> None:
    with pb.no_grad():
        grads = {}
        for slot, own in enumerate(parts):
            if isinstance(own, list):
                own = wrap(
                    join_rows(
                        (peek(optimizer.params[slot]).shape, own[0].dtype), list(map(read, own))
                    )
                )
            if own is not None:
                grads[slot] = own
        commit(optimizer._writes(grads, rates))


_replayed = Replayed(_step, compiles=False), Replayed(_step, compiles=True)


def replay_step(optimizer: Any, grads: dict[int, Tensor], rates: list[Tensor]) -> None:
    """Update with these gradients, by their parameters' numbers, and one rate for each group."""
    for group in optimizer.param_groups:
        allocate_masters(group)
    parts: list[Any] = [None] * len(optimizer.params)
    size = 0
    for slot, gradient in grads.items():
        node = gradient._node
        rows = split_rows(node) if node.value is None else []
        parts[slot] = list(map(wrap, rows)) if rows else gradient
        size += node.size
    _replayed[size * STEPS_PER_ELEMENT >= LARGE](optimizer, parts, rates)
