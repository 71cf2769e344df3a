"""Boolean masks over a program's inputs or outputs, and splitting lists by them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from pullback._ir.node import Node, Tangents
from pullback._primitives.views import or_zeros

T = TypeVar("T")
Mask: TypeAlias = tuple[bool, ...]


def present(items: Iterable[object]) -> Mask:
    return tuple(item is not None for item in items)


def either(first: Iterable[bool], second: Iterable[bool]) -> Mask:
    return tuple(a or b for a, b in zip(first, second, strict=True))


def select_masked(items: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return [item for item, keep in zip(items, mask, strict=True) if keep]


def spread(items: Iterable[T], mask: Iterable[bool]) -> list[T | None]:
    """The reverse of `select_masked`, with None in the gaps."""
    rest = iter(items)
    return [next(rest) if keep else None for keep in mask]


def dense(tangents: Tangents, primals: Sequence[Node], mask: Iterable[bool]) -> list[Node]:
    """The tangents that `mask` chooses, with real zeros for those that are missing."""
    return [or_zeros(*pair) for pair in select_masked(zip(tangents, primals, strict=True), mask)]


def cut(items: Sequence[T], *counts: int) -> list[list[T]]:
    """`items` in pieces of the given lengths, and then the rest."""
    pieces, start = [], 0
    for count in counts:
        pieces.append(list(items[start : start + count]))
        start += count
    return [*pieces, list(items[start:])]


def drain(*lists: list[T]) -> list[T]:
    """Move the items of `lists` to a new list, which then holds the only references."""
    items = [item for given in lists for item in given]
    for given in lists:
        given.clear()
    return items


def find_fixed_point(mask: Mask, carried: int, step: Callable[[Mask], Mask]) -> Mask:
    """The fixed point of a mask in a loop whose first `carried` outputs feed its first inputs."""
    while True:
        grown = (*either(mask[:carried], step(mask)[:carried]), *mask[carried:])
        if grown == mask:
            return mask
        mask = grown
