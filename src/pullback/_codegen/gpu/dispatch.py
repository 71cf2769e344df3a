"""One launch of a kernel on a GPU, and what all the schedules there are written with."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pullback._codegen.body import Body, Point
from pullback._codegen.language import Kernel, Operand, Value, load, store
from pullback._codegen.numbers import Number, from_parts, parts
from pullback._codegen.spec import Arguments, Check, Outline, Place
from pullback._codegen.workgroups import barrier, group, shared, thread
from pullback._ir.sizes import Dim, size_hint
from pullback._loops.ir import Buffer, Nest
from pullback._support.dtypes import DType, int64, part_count, working_type

ROUND = "round"  # the place that says which of a dispatch's rounds this is
FIXED_EXTENT = 4


class Limits(NamedTuple):
    """What a schedule has to know of a GPU."""

    counter: DType  # of the divisions that find a thread's place; 32 bits are far quicker
    shared_bytes: int  # for one group
    atomic_bytes: int  # the widest element that can be updated atomically
    most_loads: int | None  # different buffers in one expression


class Dispatch(NamedTuple):
    nest: Nest
    key: Hashable  # all that the kernel's code depends on
    kernel: Callable[[], Kernel]
    places: list[Place]
    facts: list[Dim]
    groups: Dim
    rounds: Dim = 1  # it is launched so many times, one after another

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(p.base for p in self.places if isinstance(p.base, Buffer)))


def dispatch(
    nest: Nest,
    writer: type["Grid"],
    schedule: Callable[[Arguments], Any],
    groups: Dim,
    limits: Limits,
    checks: list[Check],
) -> Dispatch:
    arguments = Arguments(checks)
    fixed = [axis for axis, extent in enumerate(nest.extents) if size_hint(extent) <= FIXED_EXTENT]
    outline = arguments.outline(nest, None, fixed, False, schedule(arguments))
    write = partial(_written, writer, outline, limits.counter)
    key = writer.__name__, outline, limits.counter
    return Dispatch(nest, key, write, list(arguments.places), arguments.facts, groups)


def _written(writer: type["Grid"], outline: Outline, counter: DType) -> Kernel:
    grid = writer(outline, counter)
    grid.write()
    return grid.kernel


class Cells:
    """An array of numbers of any type, complex ones too, in shared or private memory."""

    def __init__(self, kernel: Kernel, count: int, dtype: DType, where: Any = shared) -> None:
        self.real = working_type(dtype)
        self.starts = [where(kernel, count, self.real) for _ in range(part_count(dtype))]

    def __getitem__(self, at: Operand) -> Number:
        return from_parts([load(start, at, self.real) for start in self.starts])

    def __setitem__(self, at: Operand, x: Number) -> None:
        for start, part in zip(self.starts, parts(x), strict=True):
            store(start, at, part)


class Grid(Body):
    def __init__(self, outline: Outline, counter: DType) -> None:
        super().__init__(outline)
        self.counter, self.thread, self.group = counter, thread(self.kernel), group(self.kernel)
        self.parallel = [axis for axis, reduced in enumerate(outline.reduced) if not reduced]
        self.reduced = [axis for axis, reduced in enumerate(outline.reduced) if reduced]

    def write(self) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        barrier(self.kernel)

    def steps(self, axes: Sequence[int]) -> Value:
        total = self.kernel.index(1)
        for axis in axes:
            total *= self.extents[axis]
        return total

    def divided(self, top: Value, bottom: Operand) -> tuple[Value, Value]:
        """The quotient and the rest, of numbers that are not negative."""
        bottom = self.kernel.index(bottom)
        if bottom.known and not bottom.known & bottom.known - 1:
            return top >> bottom.known.bit_length() - 1, top & bottom.known - 1
        whole = (top.to(self.counter) // bottom.to(self.counter)).to(int64)
        return whole, top - whole * bottom

    def unflattened(self, number: Value, axes: Sequence[int], point: Point = Point()) -> Point:  # noqa: B008
        """`point`, at a row-major position in more loops."""
        for axis in reversed(axes[1:]):
            number, rest = self.divided(number, self.extents[axis])
            point = point.at(axis, rest)
        return point.at(axes[0], number) if axes else point

    def value(self, at: int, point: Point) -> Number:
        """One op, with all that it needs."""
        needed = {at}
        for number in range(at, -1, -1):
            needed.update(self.ops[number].args if number in needed else ())
        return self.run(sorted(needed), point)[at]
