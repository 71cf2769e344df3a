"""Moving rows into the lanes of vectors and back, so that scalar algorithms run on many at once."""

from collections.abc import Callable, Iterator, Sequence

from pullback._codegen.language import Value, lesser, offset, store
from pullback._codegen.vectors import Lanes, first_lanes, load_columns, transpose_square
from pullback._support.dtypes import DType


def _list_rows(first: Value, stride: Value, used: Value, dtype: DType, width: int) -> list[Value]:
    """Past the last one in use, that repeats."""
    return [offset(first, lesser(used - 1, lane) * stride, dtype) for lane in range(width)]


def load_rows(
    first: Value, stride: Value, length: Value, used: Value, dtype: DType, width: int
) -> Iterator[tuple[Value, list[Value]]]:
    """For each square of the `used` rows: its first column's number, and its columns."""
    rows = _list_rows(first, stride, used, dtype, width)
    for at in first.kernel.loop(0, length, width):
        corners = [offset(row, at, dtype) for row in rows]
        yield at, load_columns(corners, dtype, Lanes(width, length - at))


def store_rows(
    first: Value,
    stride: Value,
    length: Value,
    used: Value,
    width: int,
    list_columns: Callable[[Value], Sequence[Value]],
) -> None:
    """The reverse, for rows that lie end to end.

    Some CPUs are slow at masked stores. So the last square goes first, and as a rule spills over
    into the next row, whose own elements are stored later.
    """
    kernel, last = first.kernel, length - 1 & -width
    for turn in kernel.loop(0, length, width):
        at = last - turn
        lines = transpose_square(list_columns(at))
        rows = _list_rows(first, stride, used, lines[0].dtype, width)
        mask, pairs = first_lanes(width, length - at), list(zip(rows, lines, strict=True))
        arms = kernel.either(used.eq(width) & (at + width <= 2 * length))
        for _, spills in zip(arms, (True, False), strict=True):
            for row, line in pairs if spills else reversed(pairs):  # a repeated row comes first
                store(row, at, line, None if spills and row is not rows[-1] else mask)
