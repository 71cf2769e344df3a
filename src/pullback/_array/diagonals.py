"""Moving between a tensor whose axes have repeated labels, and its diagonal."""

from collections.abc import Sequence
from typing import Any

from pullback._ir.node import Node
from pullback._primitives.arithmetic import equal, where
from pullback._primitives.indexing import gather
from pullback._primitives.views import broadcast, iota, iota_along, move_axis, reshape


def distinct(labels: Sequence[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(labels))


def extract(x: Node, labels: Sequence[int]) -> Node:
    """The elements at which the axes of one label agree, with an axis for each `distinct` one."""
    for label in distinct(labels):
        axes = [axis for axis, own in enumerate(labels) if own == label]
        if len(axes) > 1:
            x = move_axis(gather(x, [iota(x.shape[axes[0]])] * len(axes), axes), 0, axes[0])
            labels = [own for axis, own in enumerate(labels) if axis not in axes[1:]]
    return x


def embed(x: Node, labels: Sequence[int], fill: Any = 0) -> Node:
    """The reverse of `extract`, with `fill` elsewhere. It is elementwise, so that it fuses."""
    if len(labels) == x.ndim:
        return x
    sizes = dict(zip(distinct(labels), x.shape, strict=True))
    shape, firsts = tuple(sizes[label] for label in labels), list(map(labels.index, labels))
    x = reshape(x, (size if firsts[axis] == axis else 1 for axis, size in enumerate(shape)))
    for axis, first in enumerate(firsts):
        if first != axis:
            x = where(equal(iota_along(shape, first), iota_along(shape, axis)), x, fill)
    return broadcast(x, shape)
