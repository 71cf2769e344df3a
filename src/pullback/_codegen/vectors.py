"""Moving vectors between memory and registers in every pattern that schedules need."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pullback._codegen.language import (
    Kernel,
    Operand,
    Value,
    any_lane,
    lesser,
    load,
    select,
    shuffle,
    store,
)
from pullback._support.dtypes import DType, int32


class Lanes(NamedTuple):
    """A vector's width. At the end of a loop only the first `used` lanes count, and under a branch
    only those that are `active`.
    """

    width: int
    used: Value | None = None
    active: Value | None = None

    def mask(self) -> Value | None:
        if self.active is not None or self.used is None:
            return self.active
        return first_lanes(self.width, self.used)

    def restrict(self, condition: Value) -> "Lanes":
        mask = self.mask()
        return self._replace(
            active=condition.widen(self.width) if mask is None else mask & condition
        )

    def any(self) -> Value:
        assert self.active is not None
        return any_lane(self.active)


def first_lanes(width: int, count: Value) -> Value:
    """Both sides are doubled, so that the bound is odd and never 0. On AVX2, LLVM replaces a
    constant mask `lanes < 0` by `lanes`, and then loads those that are not 0.
    """
    doubled = count.kernel.constant(tuple(range(0, 2 * width, 2)) if width > 1 else 0, int32)
    if count.known is not None:
        return doubled < 2 * min(count.known, width) - 1
    return doubled < lesser(count, width).to(int32) * 2 - 1


def vector_loop(
    kernel: Kernel, start: Operand, stop: Value, width: int, copies: int = 1, masked: bool = False
) -> Iterator[list[tuple[Value, Lanes]]]:
    """The first index and the lanes of each vector in a step: `copies` whole ones at a time
    while they last, and then masked ones. Masking every step would be much slower, but where the
    loop is a small part of the work, it can be `masked` throughout, and is compiled once.
    """
    if width * copies == 1:
        yield from ([(i, Lanes(1))] for i in kernel.loop(start, stop))
        return
    step, length = width * copies, stop - start
    whole = start + (
        kernel.index(length.known & -step) if length.known is not None else length & -step
    )
    whole = kernel.index(start) if masked and length.known is None else whole
    for i in kernel.loop(start, whole, step) if whole is not kernel.index(start) else ():
        yield [(i + copy * width, Lanes(width)) for copy in range(copies)]
    for i in kernel.loop(whole, stop, width):
        yield [(i, Lanes(width, stop - i if width > 1 else None))]


def overlapping_loop(
    kernel: Kernel, start: Operand, stop: Value, width: int, copies: int = 1
) -> Iterator[list[tuple[Value, Lanes]]]:
    """The same, where steps may be repeated. Only a loop shorter than one vector is masked."""
    end = select((length := stop - start) < width, kernel.index(start), stop)
    for first in kernel.loop(start, end, width * copies):
        yield [(lesser(first + copy * width, stop - width), Lanes(width)) for copy in range(copies)]
    if length.known is None:
        with kernel.when((length < width) & (length > 0)):
            yield [(kernel.index(start), Lanes(width, length))]
    elif 0 < length.known < width:
        yield [(kernel.index(start), Lanes(width, length))]


def _chunks(
    lanes: Lanes, stride: int, parts: int
) -> Iterator[tuple[int, list[tuple[int, int] | None], Value | None]]:
    """Cover strided elements with contiguous vectors that stay between the first and the last.

    Gives each vector's offset, the (part, lane) that each of its places holds, and its mask.
    """
    width, reach = lanes.width, (lanes.width - 1) * stride
    low, high = min(reach, 0), max(reach, 0) + parts
    owners = {lane * stride + part: (part, lane) for lane in range(width) for part in range(parts)}
    for begin in range(low, high, width):
        begin = min(begin, high - width)
        mask = lanes.active  # only contiguous elements come with one
        if lanes.used is not None and mask is None:
            last = (lesser(lanes.used, width) - 1) * stride - begin
            mask = first_lanes(width, last + parts) if stride > 0 else ~first_lanes(width, last)
        yield begin, [owners.pop(begin + place, None) for place in range(width)], mask


def load_strided(
    pointer: Value, stride: int, parts: int, dtype: DType, lanes: Lanes, fixed: bool
) -> list[Value]:
    """One vector for each of `parts` neighbours, repeated every `stride` elements."""
    width, found = lanes.width, list[Value]()
    for begin, owners, mask in _chunks(lanes, stride, parts):
        chunk = load(pointer, begin, dtype, width, mask, fixed)
        if stride == 1:
            return [chunk]
        places = {owner: width + place for place, owner in enumerate(owners)}
        orders = (
            [places.get((part, lane), lane) for lane in range(width)] for part in range(parts)
        )
        found = [
            shuffle(found[part] if found else chunk, chunk, order)
            for part, order in enumerate(orders)
        ]
    return found


def store_strided(pointer: Value, stride: int, values: Sequence[Value], lanes: Lanes) -> None:
    """The reverse of `load_strided`. It leaves the elements in between alone."""
    width = lanes.width
    vectors = [value.widen(width) for value in values]
    for begin, owners, mask in _chunks(lanes, stride, len(values)):
        if None in owners:
            used = pointer.kernel.constant(
                tuple(int(owner is not None) for owner in owners), int32
            ).ne(0)
            mask = used if mask is None else mask & used
        store(pointer, begin, vectors[0] if stride == 1 else _weave(vectors, owners), mask)


def _weave(vectors: Sequence[Value], owners: Sequence[tuple[int, int] | None]) -> Value:
    """A vector that has, at each place, the lane of the vector that owns it."""
    width, places = len(owners), [owner or (0, 0) for owner in owners]
    order = [lane + width * (part == 1) for part, lane in places]
    woven = shuffle(vectors[0], vectors[len(vectors) > 1], order)
    for number in range(2, len(vectors)):
        order = [width + lane if part == number else at for at, (part, lane) in enumerate(places)]
        woven = shuffle(woven, vectors[number], order)
    return woven


def transpose_square(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors, by swapping ever smaller blocks."""
    rows, width = list(rows), len(rows)
    span = width // 2
    while span:
        upper = [lane + width - span if lane & span else lane for lane in range(width)]
        lower = [lane + width if lane & span else lane + span for lane in range(width)]
        for i in range(width):
            if not i & span:
                a, b = rows[i], rows[i + span]
                rows[i], rows[i + span] = shuffle(a, b, upper), shuffle(a, b, lower)
        span //= 2
    return rows


def load_columns(rows: Sequence[Value], dtype: DType, lanes: Lanes) -> list[Value]:
    """The columns of a square, from pointers to its contiguous rows."""
    return transpose_square([load(row, 0, dtype, lanes.width, lanes.mask()) for row in rows])


def lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """The sum of each vector's lanes, for a power of two of them. They share their additions."""
    count, width = len(vectors), vectors[0].lanes
    evens, odds = range(0, 2 * width, 2), range(1, 2 * width, 2)
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [shuffle(a, b, evens) + shuffle(a, b, odds) for a, b in pairs]
    return [vectors[at // width].lane(at % width) for at in range(count)]


def across_lanes(
    combine: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]], parts: Sequence[Value]
) -> Sequence[Value]:
    """Reduce the lanes of a number's parts to one, pairwise."""
    while (width := parts[0].lanes) > 2:
        low, high = (
            [shuffle(x, x, range(start, start + width // 2)) for x in parts]
            for start in (0, width // 2)
        )
        parts = combine(low, high)
    return parts if width == 1 else combine([x.lane(0) for x in parts], [x.lane(1) for x in parts])
