"""A routine's spec: its nests, loops and branches, with formulas for the sizes that change."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pullback._codegen.cpu.loops import PlainLoops
from pullback._codegen.spec import SHARD, STATUS, Argument, Arguments, KernelSpec
from pullback._ir.local_sizes import MULTIPLY, fold_formula
from pullback._ir.loop_ops import Bounds
from pullback._ir.sizes import Dim, Name, Shape
from pullback._loops import tuning
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._loops.routines import Routine, can_suspend, charge_step, is_unrolled
from pullback._loops.schedule import apply
from pullback._loops.stages import Control
from pullback._support.dtypes import DType


class Formula(NamedTuple):
    operation: int  # one of those in `_ir/local_sizes.py`
    left: Any
    right: Any


class Register(NamedTuple):
    """One element of a buffer that is kept in registers."""

    number: int


class Place(NamedTuple):
    """An address: `bytes` and then `elements` past a base."""

    base: Any
    bytes: Any
    elements: Any
    dtype: DType | None


class Scalar(NamedTuple):
    """The type of a register, and where it lies outside the routine, if it does."""

    dtype: DType
    home: Place | None
    is_written: bool


class Inlined(NamedTuple):
    spec: KernelSpec  # it has no schedule if it is unrolled


class Region(NamedTuple):
    """A loop, which has one block, or a branch. `test` is the counter, if there is a `count`."""

    test: Register
    count: Any
    blocks: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]  # the registers that it sets for what follows
    stops: range  # the numbers of the loops in it that can be suspended. Its own is the first
    fuel: Any  # that each step uses, if it is such a loop


class RoutineSpec(NamedTuple):
    body: tuple[Any, ...]
    scalars: tuple[Scalar, ...]
    status: Argument
    memory: Place  # of this block
    share: tuple[Any, Any] | None  # which block this is, and of how many


class RoutineArguments(Arguments):
    """Only buffers are dynamic arguments. If `specialize`, all known sizes are compiled in."""

    def __init__(self, checks: list[Bounds], routine: Routine, specialize: bool) -> None:
        super().__init__(checks)
        self._routine, self._specialize, self._stops = routine, specialize, 1
        self._needs: Mapping[Name, Buffer] = {}
        self._sizes: dict[Dim, Argument] = {}
        self._firsts: dict[Buffer, int] = {}
        self._scalars: list[Scalar] = []
        self._written = set[Buffer]().union(*(part.nest.writes for part in routine.parts))
        block = super().dynamic(SHARD) if routine.is_parallel else 0
        start = Formula(MULTIPLY, self.size(routine.pitch), block)
        self._memory = Place(super().dynamic(routine.memory), start, 0, None)
        self._share = (block, self.size(routine.blocks)) if routine.is_parallel else None
        for buffer in routine.registers:
            self._firsts[buffer], is_shared = len(self._scalars), buffer in routine.shared
            homes = (is_shared and self._locate(buffer, at) for at in range(buffer.size))
            is_written = buffer in routine.writes
            self._scalars += (Scalar(buffer.dtype, home or None, is_written) for home in homes)

    def _leaf(self, size: Any) -> Any:
        if type(size) is Name:
            return Register(self._firsts[self._needs[size].home])
        if type(size) is int and (self._specialize or abs(size) <= tuning.FIXED_EXTENT):
            return size
        if size not in self._sizes:
            self._sizes[size] = self.constant(size)
        return self._sizes[size]

    def size(self, value: Dim) -> Any:
        return fold_formula(value, self._leaf, Formula)

    def _locate(self, buffer: Buffer, offset: Dim) -> Place:
        if (start := self._routine.offsets.get(buffer)) is None:
            return Place(super().dynamic(buffer), 0, self.size(offset), buffer.dtype)
        return Place(self._memory, self.size(start), self.size(offset), buffer.dtype)

    def dynamic(
        self, base: Any, offset: Dim = 0, strides: Shape = (), last: Dim | None = None
    ) -> Any:
        if base in self._firsts:
            return Register(self._firsts[base] + offset)
        if isinstance(base, Buffer):
            return self._locate(base, offset)
        return self.size(offset) if base is None else super().dynamic(base)

    def find_written(self, nest: Nest) -> set[Buffer]:
        return self._written

    def specify_routine(self) -> RoutineSpec:
        body = self._specify_block(self._routine.stages)
        status = self.dynamic(STATUS)
        return RoutineSpec(body, tuple(self._scalars), status, self._memory, self._share)

    def _specify_block(self, stages: Sequence[Stage]) -> tuple[Any, ...]:
        return tuple(
            self._specify_region(x) if isinstance(x, Control) else self._specify_nest(x)  # type: ignore[arg-type]
            for x in stages
        )

    def _specify_nest(self, nest: Nest) -> Inlined:
        nest, schedule, fixed, _ = self._routine.part_of[nest]
        self._needs = nest.needs
        if is_unrolled(nest):
            return Inlined(self.specify(nest, range(len(nest.extents)), True, None))
        loops = PlainLoops(apply(nest, schedule), (), ())
        return Inlined(self.specify(nest, fixed, self._specialize, loops))

    def _specify_region(self, control: Control) -> Region:
        first, suspends = self._stops, control.is_loop and can_suspend(control)
        self._stops += suspends
        blocks = tuple(map(self._specify_block, control.blocks))
        self._needs = control.needs
        return Region(
            Register(self._firsts[control.test.home]),
            None if control.count is None else self.size(control.count),
            blocks,
            self._list_registers(control.writes),
            range(first, self._stops),
            self.size(charge_step(control)) if suspends else None,
        )

    def _list_registers(self, buffers: Iterable[Buffer]) -> tuple[int, ...]:
        firsts = ((self._firsts[b], b.size) for b in buffers if b in self._firsts)
        return tuple(sorted(first + at for first, size in firsts for at in range(size)))
