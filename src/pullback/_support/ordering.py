"""Topological sorting with soft dependencies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def sort_depth_first(
    items: Sequence[T], needs: Mapping[T, Sequence[T]], after: Callable[[T], Iterable[T]]
) -> list[T]:
    """`items`, which are in a valid order, so that each comes just before its first use.

    An item also comes `after` some others, unless that would make a cycle.
    """
    bit = {item: 1 << at for at, item in enumerate(items)}
    depth: dict[T, int] = {}
    behind: dict[T, int] = {}  # the item and all that it depends on, as bits
    for item in items:
        depth[item] = 1 + max((depth[need] for need in needs[item]), default=0)
        behind[item] = bit[item]
        for need in needs[item]:
            behind[item] |= behind[need]
    used = {need for item in items for need in needs[item]}
    ranked = sorted(items, key=lambda item: (-depth[item], -bit[item]))
    stack = [(item, False) for item in ranked if item not in used]
    done: dict[T, None] = {}
    waiting = 0
    while stack:
        item, ready = stack.pop()
        if ready:
            done[item] = None
            waiting &= ~bit[item]
        elif item not in done and not behind[item] & waiting:
            waiting |= bit[item]
            first = sorted(needs[item], key=depth.__getitem__)
            first += sorted(after(item), key=depth.__getitem__)
            stack += [(item, True), *((other, False) for other in first)]
    return list(done)
