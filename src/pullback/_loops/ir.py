"""The loop IR: nests of loops around ops, and the buffers that they read and write."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Self, TypeVar

from pullback._ir.local_sizes import find_local, find_worst
from pullback._ir.loop_ops import (
    ADDRESSED,
    ATTEND,
    CHECK,
    EXTERN,
    IF,
    LOAD,
    LOOP,
    REDUCE,
    SET,
    STORE,
    Access,
    Op,
    Opcode,
)
from pullback._ir.node import Step
from pullback._ir.sizes import Dim, Name, size_hint
from pullback._ir.source import Source
from pullback._support.dtypes import Array, DType

R = TypeVar("R")

ATTENTION_LOOPS = 4  # queries, keys and two sets of features. They are never merged or dropped


class Buffer:
    """Memory for `size` elements. A pinned one belongs to the caller, or to an outer loop."""

    # For a table of the offsets of coalesced loops: the stride and the extent of each.
    tabulates: tuple[tuple[Dim, Dim], ...] = ()

    def __init__(
        self, size: Dim, dtype: DType, pinned: bool = False, content: Array | None = None
    ) -> None:
        self.size, self.dtype, self.pinned, self.content = size, dtype, pinned, content
        self.moved_to: Buffer | None = None

    @property
    def home(self) -> Buffer:
        """The buffer whose memory it has come to share."""
        home = self
        while home.moved_to:
            home = home.moved_to
        if home is not self:
            self.moved_to = home
        return home

    @property
    def nbytes(self) -> Dim:
        """The most that it needs."""
        return find_worst(self.size) * self.dtype.itemsize


class Stage:
    """A step of a plan."""

    needs: Mapping[Name, Buffer] = {}  # the local names in its sizes, and where their values are
    reads: set[Buffer]
    writes: set[Buffer]
    after: Sequence[Stage] = ()  # soft dependencies: stages that had better come first
    commits = False  # whether it writes a donated input, and so had better follow all that may fail

    @property
    def may_fail(self) -> bool:
        """Whether a run can end in it: with an error, or where Ctrl-C is answered."""
        return False


def memoize(f: Callable[[Any], R]) -> Callable[[Any], R]:
    """Cache an analysis of a nest, until the nest grows. The result must not be changed."""

    @wraps(f)
    def cached(nest: Nest) -> R:
        if f not in nest.known:
            nest.known[f] = f(nest)
        found: R = nest.known[f]
        return found

    return cached


class Nest(Stage):
    """Perfectly nested loops around a dataflow graph, whose stores follow all its loads.

    Reductions and scans run over the `reduced` loops. A store that does not move with those loops
    happens after them.
    """

    def __init__(self, extents: Sequence[Dim], reduced: Sequence[bool]) -> None:
        self.extents, self.reduced = tuple(extents), tuple(reduced)
        self.ops: list[Op] = []
        self.sources: dict[Source, None] = {}
        self.known: dict[Any, Any] = {}
        self._numbers: dict[Op, int] = {}

    def blank(self, extents: Sequence[Dim], reduced: Sequence[bool]) -> Self:
        """A nest of the same kind, with no ops."""
        return type(self)(extents, reduced)

    def add(self, opcode: Opcode, dtype: DType, args: Iterable[int], attr: Any = None) -> int:
        """The number of this op. Equal ops are one (CSE)."""
        op = Op(opcode, dtype, tuple(args), attr)
        if (number := self._numbers.get(op)) is None:
            number = self._numbers[op] = len(self.ops)
            self.ops.append(op)
            self.known.clear()
        return number

    def find(self, *opcodes: Opcode) -> list[Op]:
        if (found := self.known.get(opcodes)) is None:
            found = self.known[opcodes] = [op for op in self.ops if op.opcode in opcodes]
        return found

    def accesses(self, *opcodes: Opcode) -> list[Access]:
        return [op.attr for op in self.find(*opcodes or (LOAD, STORE))]

    @property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        accesses = self.find(LOAD, STORE)
        loaded = {op.attr.buffer.home for op in accesses if op.opcode is LOAD or op.attr.combiner}
        return loaded | {buffer.home for buffer in self.needs.values()} if self.needs else loaded

    @property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return {access.buffer.home for access in self.accesses(STORE)}

    def buffers(self) -> list[Buffer]:
        used = *(access.buffer for access in self.accesses()), *self.needs.values()
        return list(dict.fromkeys(buffer.home for buffer in used))

    def bind_names(self, homes: Mapping[Name, Buffer]) -> Self:
        """Note where the values of its local names are."""
        if homes:
            sizes = (
                op.attr[1:4] if op.opcode in ADDRESSED else op.attr[:2]
                for op in self.find(*ADDRESSED, CHECK)
            )
            names = find_local((self.extents, *sizes))
            self.needs = {name: homes[name] for name in sorted(names, key=lambda name: name.serial)}
        return self

    @property
    def is_ragged(self) -> bool:
        """Whether its loops change while it runs, and not only where they start."""
        strides = (access.strides for access in self.accesses(*ADDRESSED))
        return bool(self.needs and find_local((self.extents, *strides)))

    @property
    def size(self) -> Dim:
        return math.prod(self.extents)

    @property
    def parallel_size(self) -> Dim:
        return math.prod(
            n for n, reduced in zip(self.extents, self.reduced, strict=True) if not reduced
        )

    @property
    def may_fail(self) -> bool:
        return bool(self.find(CHECK)) or any(x.attr.step.op.may_stop for x in self.find(EXTERN))

    @property
    def is_contraction(self) -> bool:
        return any(len(op.args) == 2 for op in self.find(REDUCE))

    def is_inner(self, store: Op) -> bool:
        """Whether a store happens inside the reduced loops, if there are any."""
        strides = zip(store.attr.strides, self.reduced, strict=True)
        return not any(self.reduced) or any(stride and reduced for stride, reduced in strides)

    def closure(self, roots: Iterable[int], through_reductions: bool = False) -> list[int]:
        """The ops that `roots` are computed from, in order."""
        found = set(roots)
        for number in range(max(found, default=-1), -1, -1):
            if number in found and (through_reductions or self.ops[number].opcode is not REDUCE):
                found.update(self.ops[number].args)
        return sorted(found)

    @memoize
    def phases(self) -> tuple[list[int], list[int]]:
        """The ops that run inside the reduced loops, and the epilogue, which runs after them."""
        stores = [i for i, op in enumerate(self.ops) if op.opcode is STORE]
        inner = [i for i in stores if self.is_inner(self.ops[i])]
        terms = [arg for op in self.find(REDUCE) for arg in op.args]
        return self.closure(inner + terms), self.closure(set(stores) - set(inner))

    @memoize
    def guard(self) -> list[int]:
        """The ops that give a condition without which the reduced loops only add zeros, if any."""
        terms = [self.ops[op.args[0]] for op in self.find(REDUCE)]
        if not all(op.applies("rarely") for op in terms):
            return []
        conditions = {op.args[0] for op in terms}
        if len(conditions) != 1 or any(map(self.is_inner, self.find(STORE))):
            return []
        varies = any(self.reduced[axis] for axis in self.varies_along()[min(conditions)])
        return [] if varies else self.closure(conditions)

    @memoize
    def varies_along(self) -> list[frozenset[int]]:
        """For each op, the loops that its value depends on."""
        found: list[frozenset[int]] = []
        for op in self.ops:
            axes = frozenset([axis for arg in op.args for axis in found[arg]])
            if op.opcode in ADDRESSED:
                axes |= {axis for axis, stride in enumerate(op.attr.strides) if stride}
            elif op.opcode is REDUCE:
                axes = frozenset([axis for axis in axes if not self.reduced[axis]])
            found.append(axes)
        return found

    @memoize
    def independent_loops(self) -> list[int]:
        """The loops whose steps surely store to different elements, and so may run in any order."""
        stores = self.find(STORE)

        def moves(store: Op, axis: int) -> bool:
            tables = filter(None, map(self.table, store.indices))
            return any(access.strides[axis] for access in (store.attr, *tables))

        return [
            axis
            for axis, reduced in enumerate(self.reduced)
            if not reduced and all(moves(store, axis) for store in stores)
        ]

    def table(self, number: int) -> Access | None:
        """The access of an op that looks up the offset of coalesced loops."""
        op = self.ops[number]
        return op.attr if op.opcode is LOAD and op.attr.buffer.tabulates else None

    def copy_into(
        self, nest: Nest, numbers: Iterable[int], change: Callable[[Op], Op | int] | None = None
    ) -> dict[int, int]:
        """Add some ops to `nest`, each as `change` has it, or as an op that is already there."""
        new: dict[int, int] = {}
        for number in numbers:
            opcode, dtype, args, attr = self.ops[number]
            op = Op(opcode, dtype, tuple([new.get(arg, -1) for arg in args]), attr)
            changed = change(op) if change else op
            new[number] = changed if isinstance(changed, int) else nest.add(*changed)
        nest.inherit(self)
        return new

    def inherit(self, other: Nest) -> None:
        self.sources |= other.sources
        self.needs = {**self.needs, **other.needs}

    def reindex(
        self,
        extents: Sequence[Dim],
        reduced: Sequence[bool],
        restride: Callable[[tuple[Dim, ...]], Iterable[Dim]],
    ) -> Self:
        """The same body in other loops."""
        patterns = {access.strides for access in self.accesses(*ADDRESSED)}
        new, nest = {x: tuple(restride(x)) for x in patterns}, self.blank(extents, reduced)
        if list(new) == list(new.values()):
            nest.ops, nest._numbers = self.ops.copy(), self._numbers.copy()
            nest.inherit(self)
            return nest

        def change(op: Op) -> Op:
            if op.opcode not in ADDRESSED:
                return op
            buffer, start, strides, *rest = op.attr
            return Op(*op[:3], Access(buffer, start, new[strides], *rest))

        self.copy_into(nest, range(len(self.ops)), change)
        return nest

    def with_hints(self, extents: Sequence[Dim]) -> Self:
        """With size hints for these extents and for its strides. Its ops keep their numbers."""
        nest = self.blank(list(map(size_hint, extents)), self.reduced)
        nest.ops = [
            op._replace(attr=op.attr._replace(strides=tuple(map(size_hint, op.attr.strides))))
            if op.opcode in ADDRESSED
            else op
            for op in self.ops
        ]
        return nest

    def coalesce(self) -> Self:
        """With neighbouring loops made one wherever every access steps evenly across them."""
        patterns = {access.strides for access in self.accesses(*ADDRESSED)}
        axes: list[int] = []
        extents: list[int] = []
        loose = len(self.extents) - ATTENTION_LOOPS * bool(self.find(ATTEND))
        for axis, extent in enumerate(self.extents):
            if extent == 1 and axis < loose:
                continue
            if (
                axes
                and axis < loose
                and self.reduced[axes[-1]] == self.reduced[axis]
                and all(s[axes[-1]] == s[axis] * extent for s in patterns)
            ):
                axes[-1], extents[-1] = axis, extents[-1] * extent
            else:
                axes.append(axis)
                extents.append(extent)
        if len(axes) == len(self.extents):
            return self
        return self.reindex(
            extents, [self.reduced[a] for a in axes], lambda strides: (strides[a] for a in axes)
        )

    def prune(self, wanted: Callable[[Op], bool] = bool) -> Self:
        """With only the stores that are `wanted`, and what they need."""
        stores = [i for i, op in enumerate(self.ops) if op.opcode is STORE and wanted(op)]
        if len(needed := self.closure(stores, through_reductions=True)) == len(self.ops):
            return self
        self.copy_into(nest := self.blank(self.extents, self.reduced), needed)
        return nest

    def copied_buffers(self) -> tuple[Buffer, Buffer] | None:
        """Its source and destination, if all that it does is to copy one whole buffer."""
        if [op.opcode for op in self.ops] != [LOAD, STORE] or len(self.extents) > 1:
            return None
        source, target = self.accesses()
        whole = Access(None, 0, (1,) * len(self.extents))[1:]
        if (
            source[1:] == target[1:] == whole
            and source.buffer.size == target.buffer.size == self.size
        ):
            return source.buffer.home, target.buffer.home
        return None


class OrderedNest(Nest):
    """A nest whose ops run in their order, and may hold sequential loops, branches and variables.

    Its points may read what others store, unless they differ in one of the first `free` loops.
    If they only do so in ATOMIC steps, it `is_atomic`, and a GPU may still run them at once.
    """

    free, is_atomic = 0, False

    def blank(self, extents: Sequence[Dim], reduced: Sequence[bool]) -> Self:
        nest = super().blank(extents, reduced)
        nest.free, nest.is_atomic = self.free, self.is_atomic
        return nest

    def add(self, opcode: Opcode, dtype: DType, args: Iterable[int], attr: Any = None) -> int:
        self.ops.append(Op(opcode, dtype, tuple(args), attr))
        self.known.clear()
        return len(self.ops) - 1

    @property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        """With its outputs, whose elements it may leave as they were."""
        return set(self.buffers())

    def phases(self) -> tuple[list[int], list[int]]:
        return list(range(len(self.ops))), []

    def independent_loops(self) -> list[int]:
        return list(range(min(self.free, len(self.extents))))

    def coalesce(self) -> Self:
        return super().coalesce() if self.free >= len(self.extents) else self

    def prune(self, wanted: Callable[[Op], bool] = bool) -> Self:
        return self

    def copied_buffers(self) -> None:
        return None

    @memoize
    def regions(self) -> list[tuple[int, ...]]:
        """For each op, the loops and branches around it, from the outermost."""
        found: list[tuple[int, ...]] = []
        around: tuple[int, ...] = ()
        for at, op in enumerate(self.ops):
            around = tuple(head for head in around if at < self.ops[head].attr)
            found.append(around)
            around += (at,) * (op.opcode in (LOOP, IF))
        return found

    @memoize
    def varies_along(self) -> list[frozenset[int]]:
        """A variable depends on all that is assigned to it, and on what decides that it is."""
        found, regions = [frozenset[int]()] * len(self.ops), self.regions()
        every, written, before = frozenset(range(len(self.extents))), self.writes, None
        while found != before:
            before = list(found)
            for at, op in enumerate(self.ops):
                axes = found[at].union(*(found[arg] for arg in op.args))
                if op.opcode in ADDRESSED:
                    axes |= {axis for axis, stride in enumerate(op.attr.strides) if stride}
                found[at] = every if op.opcode is LOAD and op.attr.buffer.home in written else axes
                if op.opcode is SET:
                    inner = regions[at][len(regions[op.args[0]]) :]
                    found[op.args[0]] = axes.union(*(found[head] for head in inner))
        return found


def extern_of(nest: Nest) -> tuple[Step, tuple[Any, ...], list[Buffer]]:
    """Its step, the types of its inputs, and the buffers of those and then of its results."""
    (op,) = nest.find(EXTERN)
    accesses = [*(nest.ops[arg].attr for arg in op.args), *nest.accesses(STORE)]
    return op.attr.step, op.attr.inputs, [access.buffer.home for access in accesses]


def copy(source: Buffer, target: Buffer, origin: Source) -> Nest:
    nest = Nest([source.size], [False])
    value = nest.add(LOAD, source.dtype, (), Access(source, 0, (1,)))
    nest.add(STORE, source.dtype, (value,), Access(target, 0, (1,)))
    nest.sources[origin] = None
    return nest.coalesce()
