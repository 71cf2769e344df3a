"""Sizes that change while compiled code runs: those that follow a loop's counter, or its data.

Their names are *local*. Native code does the arithmetic on them. Memory, and whatever a heuristic
decides, is planned for their greatest values.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

from pullback._ir.sizes import (
    Dim,
    Name,
    Size,
    ceiling,
    defer,
    find_bounded,
    greatest,
    least,
    map_sizes,
    names_in,
    size_hint,
    substitute,
    upper_bound,
)

T = TypeVar("T")
ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM = range(5)  # DIVIDE floors, by a divisor of at least 1
_NATIVE: dict[Any, int] = {min: MINIMUM, least: MINIMUM, max: MAXIMUM, greatest: MAXIMUM}
_NATIVE |= {operator.floordiv: DIVIDE, ceiling: DIVIDE}


def make_bounded(text: str, most: Dim, is_local: bool = False) -> Name:
    """A name for a value from 0 to `most`, which heuristics take to be half of that."""
    hint: Any = bound_hint(most) // 2
    name = Name(text)
    name.most, name.hint, name.is_local = (most,), max(hint, 1), is_local
    return name


def find_local(value: Any) -> frozenset[Name]:
    """The local names in a size, or in nested tuples that hold sizes."""
    names = names_in(value)
    return names and frozenset([name for name in names if name.is_local])


def find_worst(size: Dim, floor: int = 0, names: frozenset[Name] | None = None) -> Dim:
    """The most that it can be, whatever values the `names` have. By default they are the local."""
    if names is None:
        names = find_local(size := make_native(size))
        names = frozenset([name for name in find_bounded(size) if name.is_local]) | names
    if names.isdisjoint(names_in(size)):
        return size
    bound = upper_bound(size, names)
    return math.inf if bound is None else greatest(bound, floor)


def substitute_hints(size: Dim) -> Dim:
    """Its value where each local name has its size hint."""
    return substitute(size := make_native(size), {name: name.hint for name in find_local(size)})


def make_native(size: Dim) -> Dim:
    """`size`, with each function that native code lacks taken at its arguments' greatest values."""

    def value_of(atom: Any) -> Dim:
        if type(atom) is Name or not any(name.is_local for name in atom.names):
            return atom.size
        if atom.function in _NATIVE:
            return defer(atom.function, *map(make_native, atom.args))
        return defer(atom.function, *map_sizes(atom.args, lambda x: find_worst(x, 1)))

    return size.evaluate(value_of) if find_local(size) else size


def fold_formula(size: Dim, leaf: Callable[[Any], T], apply: Callable[[int, T, T], T]) -> T:
    """Compute a size with the five native operations. A `leaf` is a local name, or has none."""

    def fold_atom(atom: Any) -> T:
        if type(atom) is Name:
            return leaf(atom)
        args = list(atom.args)
        if (operation := _NATIVE[atom.function]) == DIVIDE:
            args[0] += (args[1] - 1) * (atom.function is ceiling)
            args[1] = greatest(args[1], 1)
        return reduce(lambda a, b: apply(operation, a, b), map(fold, args))

    def fold(size: Dim) -> T:
        if not find_local(size):
            return leaf(size)
        factors, rest = split_terms(size)
        terms = [leaf(rest)] if rest != 0 else []
        for atoms, factor in factors.items():
            parts = [*([leaf(factor)] if factor != 1 else []), *map(fold_atom, atoms)]
            terms.append(reduce(lambda a, b: apply(MULTIPLY, a, b), parts))
        return reduce(lambda a, b: apply(ADD, a, b), terms)

    return fold(make_native(size))


def split_terms(size: Size) -> tuple[dict[tuple[Any, ...], Dim], Dim]:
    """The factor of each product of local atoms, from the oldest, and the rest of the size."""
    factors: dict[tuple[Any, ...], Dim] = {}
    for term, factor in size.terms.items():
        local = tuple(atom for atom in term if any(name.is_local for name in atom.names))
        others = math.prod((atom.size for atom in term if atom not in local), start=factor)
        factors[local] = factors.get(local, 0) + others
    rest = factors.pop((), 0)
    return dict(sorted(factors.items(), key=lambda item: item[0][-1].serial)), rest


def bound_hint(size: Dim | None) -> float:
    """Roughly the most that a size may be at any step of its loops. None has no bound."""
    return math.inf if size is None else size_hint(find_worst(size, 0, find_bounded(size)))
