"""Further traces, for the sizes that the first does not hold for.

A trace assumes the outcome of each comparison of sizes. Where that fails, `jit` traces again. An
export has to do so beforehand, and so tries some small and some large values of each name.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pullback._export.capture import Captured, capture
from pullback._export.rewrites import find_capacity
from pullback._ir.sizes import MIN_HINT, Dim, find_bounded, substitute

TRIED = 1, 2, 3, 256, 4096, 1 << 20, 4, 8, 16, 32
MAX_VARIANTS, MAX_FAILURES = 7, 8
MAX_PINNED = 3  # a size up to this may get a program of its own, in which something is empty

Limits = Callable[[Captured], list[Dim]]  # a format only runs it where none of these is negative


class Variants(NamedTuple):
    """The first program that holds is the one to run. `needs` are limits that stay."""

    programs: list[Captured]
    needs: list[Dim]


def _list_examples(count: int) -> Iterator[tuple[int, ...]]:
    for value in TRIED:
        for at in range(count):
            yield tuple(value if other == at else MIN_HINT for other in range(count))
        yield (value,) * count


def _find_broken(limits: Sequence[Dim], captured: Captured, values: Sequence[int]) -> list[Dim]:
    def holds(limit: Dim) -> bool:
        with suppress(ZeroDivisionError):
            return bool(substitute(limit, dict(zip(captured.sizes, values, strict=True))) >= 0)
        return False

    return [limit for limit in limits if not holds(limit)]


def _pin(captured: Captured, values: Sequence[int]) -> Captured:
    pinned = {x: n for x, n in zip(captured.sizes, values, strict=True) if n <= MAX_PINNED}
    program = captured.program.with_sizes(pinned)
    arguments, results = (
        [port._replace(shape=shape) for port, (shape, _) in zip(ports, types, strict=False)]
        for ports, types in (
            (captured.arguments, program.inputs),
            (captured.results, program.results),
        )
    )
    return captured._replace(program=program, arguments=arguments, results=results, pinned=pinned)


def _has_same_interface(first: Captured, other: Captured) -> bool:
    sizes = {x: other.pinned.get(y, y.size) for x, y in zip(first.sizes, other.sizes, strict=True)}

    def describe(captured: Captured) -> Any:
        shapes = (x.shape for x in captured.results)
        rooms = tuple((bool(find_bounded(x)), *map(find_capacity, x)) for x in shapes)
        types = [x.dtype for x in captured.results], [(x.shape, x.dtype) for x in captured.closure]
        return substitute(rooms, sizes), types, captured.updates, captured.structure

    pairs = zip(first.closure, other.closure, strict=False)
    return describe(first) == describe(other) and all(x.tobytes() == y.tobytes() for x, y in pairs)


def find_variants(f: Callable[..., Any], specs: tuple[Any, ...], find_limits: Limits) -> Variants:
    first = capture(f, specs)
    found, needs, failures = [(first, find_limits(first))], dict[Dim, None](), 0

    def make(values: tuple[int, ...]) -> tuple[Captured, list[Dim]] | None:
        with suppress(Exception):  # the function may well refuse such sizes
            new = first
            if _find_broken(first.conditions, first, values):
                new = capture(f, specs, dict(zip(first.sizes.values(), values, strict=True)))
            if _find_broken(find_limits(new), new, values):
                new = _pin(new, values)
            limits = find_limits(new)
            if _has_same_interface(first, new) and not _find_broken(limits, new, values):
                return new, limits
        return None

    for values in _list_examples(len(first.sizes)):
        if all(_find_broken(limits, x, values) for x, limits in found):
            if new := len(found) < MAX_VARIANTS and failures < MAX_FAILURES and make(values):
                found.append(new)
            else:
                failures += 1
                needs |= dict.fromkeys(_find_broken(found[0][1], first, values)[:1])
    return Variants([x for x, _ in found], list(needs))
