"""A kernel's spec: its nest and schedule without sizes, addresses and numbers. That is all that its
machine code depends on.

A kernel takes two arrays of int64. Its dynamic arguments change from call to call or from block to
block: addresses, and the extents of the loops that are cut. Its constant arguments are the sizes,
strides and scalars of one plan.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pullback._ir.local_sizes import find_local
from pullback._ir.loop_ops import (
    ADDRESSED,
    APPLY,
    CHECK,
    CONST,
    INDEX,
    LOAD,
    SORT,
    Access,
    Bounds,
    Combiner,
    Function,
    Op,
)
from pullback._ir.sizes import Dim, Shape
from pullback._loops import tuning
from pullback._loops.ir import Buffer, Nest, OrderedNest
from pullback._support.dtypes import KIND

# What a dynamic argument may start from, besides a buffer or nothing.
SCRATCH, STATUS, EXTENT, SHARD = "scratch", "status", "extent", "shard"


class Argument(NamedTuple):
    array: int  # 0 if it is dynamic, and 1 if it is constant
    number: int


class Dynamic(NamedTuple):
    base: Any
    offset: Dim = 0  # for an EXTENT, the side of the grid
    strides: Shape = ()  # along the loop that each side of the grid cuts
    last: Dim | None = None  # the offset at which it stops moving


class AccessSpec(NamedTuple):
    """An `Access`, in which any int may have become an `Argument`."""

    start: Any
    strides: tuple[Any, ...]
    scales: tuple[Any, ...]
    predicated: bool
    combiner: Combiner | None
    fixed: bool  # whether the kernel leaves that buffer alone


class KernelSpec(NamedTuple):
    extents: tuple[Any, ...]
    reduced: tuple[bool, ...]
    ops: tuple[Op, ...]
    phases: tuple[tuple[int, ...], tuple[int, ...]]
    schedule: Any
    guard: tuple[int, ...]  # see `Nest.guard`


class Arguments:
    """Collects a kernel's arguments. `checks` numbers the index checks of the whole plan, and
    `cuts` has the loop that each side of the grid cuts, if it cuts one.
    """

    def __init__(self, checks: list[Bounds], cuts: Sequence[int | None] = ()) -> None:
        self.dynamics: list[Dynamic] = []
        self.constants: list[Dim] = []
        self._checks, self._cuts, self._known = checks, cuts, dict[Dynamic, Argument]()

    def dynamic(
        self, base: Any, offset: Dim = 0, strides: Shape = (), last: Dim | None = None
    ) -> Argument:
        """Equal addresses are one argument. Numbers may be equal by chance, at one size."""
        key = Dynamic(base, offset, strides if any(strides) else (), last)
        if base is None or key not in self._known:
            self._known[key] = Argument(0, len(self.dynamics))
            self.dynamics.append(key)
        return self._known[key]

    def constant(self, value: Dim) -> Argument:
        self.constants.append(value)
        return Argument(1, len(self.constants) - 1)

    def size(self, value: Dim) -> Any:
        """A constant argument that is an extent, a stride or a bound."""
        return self.constant(value)

    def bind(self, kernel: Any) -> Any:
        """The parameters of a microkernel, with arguments for its sizes and its memory."""
        memory: Buffer | None = getattr(kernel, "memory", None)
        own = {"memory": self.dynamic(memory)} if memory else {}
        scratch = self.dynamic(SCRATCH) if kernel.scratch_bytes else None
        return kernel._replace(
            sizes=tuple(map(self.constant, kernel.sizes)), scratch_bytes=scratch, **own
        )

    def find_written(self, nest: Nest) -> Collection[Buffer]:
        """The buffers that change while the kernel runs."""
        return nest.writes

    def specify(
        self, nest: Nest, fixed: Collection[int], specialize: bool, schedule: Any
    ) -> KernelSpec:
        """The loops in `fixed` keep their extents. If `specialize`, so do integer constants."""
        extents = (
            self.dynamic(EXTENT, self._cuts.index(axis))
            if axis in self._cuts
            else n
            if axis in fixed
            else self.dynamic(None, n)
            if isinstance(nest, OrderedNest)  # its code is the same, whether or not it is cut
            else self.size(n)
            for axis, n in enumerate(nest.extents)
        )
        tiny = specialize and len(fixed) == len(nest.extents)
        # A stride across a small matrix only changes with that matrix's fixed extents.
        short = max([tuning.SHORT, *(nest.extents[axis] for axis in fixed if nest.is_contraction)])
        woven = _find_woven_strides(nest)
        shared: dict[Shape, tuple[Any, ...]] = {}
        written = self.find_written(nest)

        def generalize(numbers: Shape) -> tuple[Any, ...]:
            if numbers not in shared:
                shared[numbers] = tuple(
                    n
                    if type(n) is int and (tiny or abs(n) <= short or n in woven)
                    else self.size(n)
                    for n in numbers
                )
            return shared[numbers]

        def specify_access(op: Op) -> AccessSpec:
            access: Access = op.attr
            home = access.buffer and access.buffer.home
            if op.opcode is INDEX and _folds_when_unrolled(access, fixed):
                start = access.offset
            else:
                strides = tuple(0 if cut is None else access.strides[cut] for cut in self._cuts)
                start = self.dynamic(home, access.offset, strides)
            steps = generalize(access.strides), generalize(access.scales)
            return AccessSpec(
                start, *steps, access.predicated, access.combiner, home not in written
            )

        ops = tuple(
            op._replace(
                attr=specify_access(op) if op.opcode in ADDRESSED else self._specify(op, specialize)
            )
            for op in nest.ops
        )
        inner, outer = map(tuple, nest.phases())
        return KernelSpec(
            tuple(extents), nest.reduced, ops, (inner, outer), schedule, tuple(nest.guard())
        )

    def _specify(self, op: Op, specialize: bool) -> Any:
        if op.opcode is APPLY:
            return Function(op.attr.primitive, tuple(p for p in op.attr.params if type(p) is int))
        if op.opcode is SORT:
            return op.attr._replace(count=None)
        if op.opcode is CHECK:
            self._checks.append(op.attr)
            numbers = op.attr.size, op.attr.lowest, len(self._checks)
            return *map(self.size, numbers), self.dynamic(STATUS), bool(find_local(op.attr.size))
        if op.opcode is not CONST or not any(op.attr) or KIND[op.dtype] == "b":
            return op.attr
        if specialize and KIND[op.dtype] in "iu":
            return op.attr
        words = (op.attr[at : at + 8] for at in range(0, len(op.attr), 8))
        return [self.constant(int.from_bytes(word, "little", signed=True)) for word in words][0]  # noqa: RUF015


def _find_woven_strides(nest: Nest) -> set[int]:
    """The sizes of short records, such as small matrices, of which the nest reads most fields."""
    counts = Counter((x.buffer, n) for x in nest.accesses(LOAD) for n in set(x.strides))
    short = (n for (_, n), count in counts.items() if type(n) is int and n <= 2 * count)
    return {n for n in short if 0 < n <= tuning.FIXED_EXTENT}


def _folds_when_unrolled(index: Access, fixed: Collection[int]) -> bool:
    moves = [axis for axis, stride in enumerate(index.strides) if stride]
    small = type(index.offset) is int and abs(index.offset) <= tuning.SHORT
    return small and bool(moves) and all(axis in fixed for axis in moves)
