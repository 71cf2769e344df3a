"""A bitonic sorting network on whole vectors.

Each lane is labelled with its place in the network. Before a stage, shuffles bring the places that
it compares into the same lane of two vectors, and nothing is shuffled back. The places that meet
most often start in different vectors, and need no shuffle at all.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from pullback._codegen.language import Value, greater, lesser, select, shuffle

Items: TypeAlias = Sequence[Value]  # a vector of keys, and perhaps one that settles their ties


class _Row(NamedTuple):
    places: Sequence[int]
    items: Items


def _pick(a: _Row, b: _Row, places: Sequence[int]) -> _Row:
    order = list(map([*a.places, *b.places].index, places))
    pairs = zip(a.items, b.items, strict=True)
    kept = (row for row in (a, b) if list(row.places) == list(places))
    return next(kept, None) or _Row(places, [shuffle(x, y, order) for x, y in pairs])


def _pair_rows(rows: Sequence[_Row], apart: int) -> Iterator[tuple[_Row, _Row]]:
    """Each row with the one whose places differ from its own in the bits `apart`."""
    for at, a in enumerate(rows):
        yield from ((a, b) for b in rows[at + 1 :] if a.places[0] ^ apart in b.places)


def _list_bits(rows: Sequence[_Row]) -> list[int]:
    """The bits of a place that lead to another row."""
    places = rows[0].places
    bits = (1 << bit for bit in range((len(rows) * len(places)).bit_length() - 1))
    return [bit for bit in bits if places[0] ^ bit not in places]


def _exchange(a: Items, b: Items) -> tuple[Items, Items]:
    if len(a) == 1:
        return [lesser(a[0], b[0])], [greater(a[0], b[0])]
    keeps = (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))
    pairs = list(zip(a, b, strict=True))
    return [select(keeps, x, y) for x, y in pairs], [select(keeps, y, x) for x, y in pairs]


def _compare(rows: Sequence[_Row], apart: int) -> Iterator[_Row]:
    """One stage: of two places that differ in the bits `apart`, the first gets the lesser."""
    within = rows[0].places[0] ^ apart in rows[0].places
    for a, b in _pair_rows(rows, _list_bits(rows)[-1] if within else apart):
        first = a.places
        if within:  # each row gives half of the lanes, and the fewest move
            others = (x for at, x in enumerate(b.places) if at < b.places.index(x ^ apart))
            first = [
                x if at < first.index(x ^ apart) else next(others) for at, x in enumerate(first)
            ]
        both = _pick(a, b, first), _pick(a, b, [x ^ apart for x in first])
        for choose, items in zip((min, max), _exchange(both[0].items, both[1].items), strict=True):
            yield _Row([choose(x, x ^ apart) for x in first], items)


def _gather_runs(rows: list[_Row]) -> list[_Row]:
    """With each row a run of places, by splitting pairs of rows at one high bit after another."""
    width = len(rows[0].places)
    for high in (width << bit for bit in range(len(rows).bit_length() - 1)):
        if len({x & high for x in rows[0].places}) == 1:
            continue
        rows = [
            _pick(a, b, sorted(x for x in (*a.places, *b.places) if x & high == side))
            for a, b in _pair_rows(rows, _list_bits(rows)[0])
            for side in (0, high)
        ]
    return [_pick(x, x, sorted(x.places)) for x in sorted(rows, key=lambda row: row.places[0])]


def sort_vectors(vectors: Sequence[Items]) -> list[Items]:
    """For 2, 4, 8 or more vectors."""
    count = len(vectors) * vectors[0][0].lanes
    rows = [_Row(range(at, count, len(vectors)), items) for at, items in enumerate(vectors)]
    for level in range(1, count.bit_length()):
        for apart in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            rows = list(_compare(rows, apart))
    return [row.items for row in _gather_runs(rows)]
