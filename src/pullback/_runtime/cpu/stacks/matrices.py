"""Small matrices side by side: each element is a vector, with a lane for each matrix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback._codegen.cpu.lanes import load_rows, store_rows
from pullback._codegen.language import Operand, Value, load, offset, select, store
from pullback._codegen.vectors import first_lanes
from pullback._support.dtypes import DType


class Stacked(NamedTuple):
    start: Value
    rows: Value
    columns: Value
    dtype: DType
    lanes: int

    def get(self, i: Operand, j: Operand) -> Value:
        return load(self.start, (i * self.columns + j) * self.lanes, self.dtype, self.lanes)

    def set(self, i: Operand, j: Operand, x: Operand) -> None:
        value = x if isinstance(x, Value) else self.start.kernel.constant(x, self.dtype)
        store(self.start, (i * self.columns + j) * self.lanes, value.widen(self.lanes))

    def list_places(self) -> Iterator[tuple[Value, Value]]:
        for i in self.start.kernel.loop(0, self.rows):
            for j in self.start.kernel.loop(0, self.columns):
                yield i, j

    def set_identity(self) -> None:
        for i, j in self.list_places():
            self.set(i, j, i.eq(j).to(self.dtype))

    def swap(self, first: Sequence[Operand], second: Sequence[Operand], where: Value) -> None:
        x, y = self.get(*first), self.get(*second)
        self.set(*first, select(where, y, x))  # type: ignore[call-arg]
        self.set(*second, select(where, x, y))  # type: ignore[call-arg]


class LaneGroup:
    """The `used` matrices of a stack from the `first` on, and scratch memory to work on them."""

    def __init__(self, scratch: Value, first: Value, used: Value, dtype: DType, lanes: int) -> None:
        self.kernel, self.dtype, self.lanes = scratch.kernel, dtype, lanes
        self._free, self._first, self._used = scratch, first, used

    def fill(self, value: float) -> Value:
        return self.kernel.constant(value, self.dtype, self.lanes)

    def allocate(self, rows: Operand, columns: Operand) -> Stacked:
        """With room for a last square that is not full."""
        m, n = map(self.kernel.index, (rows, columns))
        batch = Stacked(self._free, m, n, self.dtype, self.lanes)
        self._free = offset(self._free, (rows * columns + self.lanes) * self.lanes, self.dtype)
        return batch

    def load(self, stack: Value, rows: Value, columns: Value) -> Stacked:
        batch, size = self.allocate(rows, columns), rows * columns
        first = offset(stack, self._first * size, self.dtype)
        for at, vectors in load_rows(first, size, size, self._used, self.dtype, self.lanes):
            for place, vector in enumerate(vectors):
                batch.set(0, at + place, vector)
        return batch

    def store(self, stack: Value, batch: Stacked, dtype: DType | None = None) -> None:
        size, wanted = batch.rows * batch.columns, self.dtype if dtype is None else dtype

        def list_columns(at: Value) -> list[Value]:
            return [batch.get(0, at + place).to(wanted) for place in range(self.lanes)]

        first = offset(stack, self._first * size, wanted)
        store_rows(first, size, size, self._used, self.lanes, list_columns)

    def store_numbers(self, stack: Value, x: Value) -> None:
        store(stack, self._first, x, first_lanes(self.lanes, self._used))
