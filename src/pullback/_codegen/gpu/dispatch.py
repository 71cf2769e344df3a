"""One launch of a kernel on a GPU, and what all the schedules there are written with."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pullback._codegen.body import Body, Point
from pullback._codegen.language import Kernel, Operand, Value, load, store
from pullback._codegen.numbers import Number, NumberVariable, from_parts, number, parts
from pullback._codegen.spec import Arguments, Dynamic, KernelSpec
from pullback._codegen.workgroups import barrier, group, shared, thread
from pullback._ir.loop_ops import Bounds, Op
from pullback._ir.sizes import Dim, size_hint
from pullback._loops import tuning
from pullback._loops.ir import Buffer, Nest
from pullback._loops.machine import Machine
from pullback._loops.schedule import Directive, Opt, Schedule
from pullback._support.dtypes import DType, int64, part_count, uint32, uint64, working_type

ROUND = "round"  # the argument that says which of a dispatch's rounds this is


class Dispatch(NamedTuple):
    nest: Nest
    key: Hashable  # all that the kernel's code depends on
    kernel: Callable[[], Kernel]
    dynamics: list[Dynamic]
    constants: list[Dim]
    groups: Dim
    rounds: Dim = 1  # it is launched so many times, one after another
    microkernel: tuple[str, Any] = "library", None  # its name and its parameters

    @property
    def schedule(self) -> Schedule:
        """On a GPU, every nest is a microkernel's, on a grid of workgroups."""
        kernel = Directive(Opt.MICROKERNEL, None, self.microkernel)
        return Directive(Opt.SHARD, None, self.groups), kernel

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(p.base for p in self.dynamics if isinstance(p.base, Buffer)))


def dispatch(
    nest: Nest,
    writer: type["Grid"],
    schedule: Callable[[Arguments], Any],
    groups: Dim,
    machine: Machine,
    checks: list[Bounds],
) -> Dispatch:
    arguments, counter = Arguments(checks), uint32 if machine.index_bits == 32 else uint64
    fixed = [axis for axis, extent in enumerate(nest.extents) if size_hint(extent) <= tuning.SHORT]
    spec = arguments.specify(nest, fixed, False, schedule(arguments))
    write, key = partial(_write, writer, spec, counter), (writer.__name__, spec, counter)
    given = arguments.dynamics, arguments.constants
    return Dispatch(nest, key, write, *given, groups, 1, (writer.__name__, spec.schedule))


def _write(writer: type["Grid"], spec: KernelSpec, counter: DType) -> Kernel:
    grid = writer(spec, counter)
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
    def __init__(self, spec: KernelSpec, counter: DType) -> None:
        super().__init__(spec)
        self.counter, self.thread, self.group = counter, thread(self.kernel), group(self.kernel)
        self.parallel = [axis for axis, reduced in enumerate(spec.reduced) if not reduced]
        self.reduced = [axis for axis, reduced in enumerate(spec.reduced) if reduced]

    def write(self) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        barrier(self.kernel)

    def steps(self, axes: Sequence[int]) -> Value:
        total = self.kernel.index(1)
        for axis in axes:
            total *= self.extents[axis]
        return total

    def divide(self, top: Value, bottom: Operand) -> tuple[Value, Value]:
        """The quotient and the rest, of numbers that are not negative."""
        bottom = self.kernel.index(bottom)
        if bottom.known and not bottom.known & bottom.known - 1:
            return top >> bottom.known.bit_length() - 1, top & bottom.known - 1
        whole = (top.to(self.counter) // bottom.to(self.counter)).to(int64)
        return whole, top - whole * bottom

    def unflatten(self, number: Value, axes: Sequence[int], point: Point = Point()) -> Point:  # noqa: B008
        """`point`, at a row-major position in more loops."""
        for axis in reversed(axes[1:]):
            number, rest = self.divide(number, self.extents[axis])
            point = point.at(axis, rest)
        return point.at(axes[0], number) if axes else point

    def _load_if(self, op: Op, point: Point, computed: Sequence[Any], predicate: Value) -> Number:
        """WGSL cannot select between pointers, so it branches."""
        found = NumberVariable(number(self.kernel, 0, op.dtype))
        with self.kernel.when(predicate):
            found.set(self._read(op, point, self.address(op, point, computed), 0))
        return found.get()
