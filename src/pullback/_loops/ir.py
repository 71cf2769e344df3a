"""Loop nests: what lowering makes of a program, and what fusion works on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from pullback._ir.node import Step, Type
from pullback._ir.sizes import NO_SIZES, Dim, Shape, Sizes, size_hint, substitute
from pullback._ir.source import Source
from pullback._primitives.custom_kernel import CUSTOM_KERNEL
from pullback._support.dtypes import KIND, Array, DType

R = TypeVar("R")

# Roughly, vector instructions for one application. Those not listed take one.
_COSTS = {
    **dict.fromkeys(("real", "imag", "complex", "bitcast"), 0),
    **dict.fromkeys(("mul_no_nan", "chain", "maximum", "minimum", "sign"), 2),
    **dict.fromkeys(("divide", "sqrt"), 8),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "log2", "log10", "logistic", "tanh"), 20),
    **dict.fromkeys(("exp_nonpositive", "sech_squared"), 20),
    **dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "hypot", "erf", "erfc", "nextafter"), 30),
    **dict.fromkeys(("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "erfinv"), 40),
    **dict.fromkeys(("pow", "floor_divide", "remainder", "threefry", "gammaln", "polygamma"), 70),
}


def cost_of(name: str, dtype: DType) -> int:
    return _COSTS.get(name, 1) * (3 if KIND[dtype] == "c" else 1)


class Buffer:
    """Memory for `size` elements. A pinned one belongs to the caller, or to an outer loop."""

    # For a table of the offsets of merged loops: the stride and the extent of each.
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
        return self.size * self.dtype.itemsize


class Access(NamedTuple):
    """An element number: `offset`, plus a stride for each loop, plus scaled computed indices."""

    buffer: Any  # a Buffer, or None where the number itself is the value
    offset: Dim
    strides: Shape
    scales: Shape = ()


class Invocation:
    """A routine as a program applies it."""

    def __init__(self, step: Step, inputs: Sequence[Type]) -> None:
        self.step, self.inputs = step, tuple(inputs)

    def work(self) -> Dim:
        if self.step.op is CUSTOM_KERNEL:
            return CUSTOM_KERNEL.work(self.step, [shape for shape, _ in self.inputs]) + 1
        return 64 * sum(math.prod(shape) for shape, _ in self.inputs) + (1 << 16)


class Op(NamedTuple):
    """One value in the body of a nest. `args` are earlier ops, by number.

    | kind     | detail                 | args                       |
    |----------|------------------------|----------------------------|
    | constant | its bytes              |                            |
    | index    | an Access              | computed indices           |
    | load     | an Access              | computed indices           |
    | store    | an Access              | computed indices, a value  |
    | apply    | name, parameters       | operands                   |
    | check    | its parameters, source | an index                   |
    | reduce   | how values combine     | a value; two for "dot"     |
    | running  | how values combine     | a value                    |
    | sort     |                        | a key                      |
    | attend   | which result           | a load of each input       |
    | routine  | an Invocation          | a load of each whole input |
    """

    kind: str
    dtype: DType
    args: tuple[int, ...]
    detail: Any = None


ADDRESSED, GATHERING = ("index", "load", "store"), ("reduce", "running", "sort")
ATTENTION_LOOPS = 4  # the last loops of attention, which are never merged or dropped


class Stage:
    """A step of a plan."""

    reads: set[Buffer]
    writes: set[Buffer]
    after: Sequence[Stage] = ()  # stages that had better come first, though they need not
    commits = False  # whether it writes a donated input, and so had better follow all that may fail

    @property
    def may_fail(self) -> bool:
        """Whether a run can end in it: with an error, or where Ctrl-C is answered."""
        return False


def remembered(f: Callable[[Nest], R]) -> Callable[[Nest], R]:
    """Work `f` out once, until the nest grows. The result must not be changed."""

    @wraps(f)
    def cached(nest: Nest) -> R:
        if f not in nest.known:
            nest.known[f] = f(nest)
        found: R = nest.known[f]
        return found

    return cached


class Nest(Stage):
    """Loops around a body. Reductions run over the `reduced` loops.

    A store that does not move with those loops happens after them.
    """

    def __init__(self, extents: Sequence[Dim], reduced: Sequence[bool]) -> None:
        self.extents, self.reduced = tuple(extents), tuple(reduced)
        self.ops: list[Op] = []
        self.sources: dict[Source, None] = {}
        self.known: dict[Any, Any] = {}
        self._numbers: dict[Op, int] = {}

    def add(self, kind: str, dtype: DType, args: Iterable[int], detail: Any = None) -> int:
        op = Op(kind, dtype, tuple(args), detail)
        if (number := self._numbers.get(op)) is None:
            number = self._numbers[op] = len(self.ops)
            self.ops.append(op)
            self.known.clear()
        return number

    def of_kind(self, *kinds: str) -> list[Op]:
        if (found := self.known.get(kinds)) is None:
            found = self.known[kinds] = [op for op in self.ops if op.kind in kinds]
        return found

    def accesses(self, *kinds: str) -> list[Access]:
        return [op.detail for op in self.of_kind(*kinds or ("load", "store"))]

    @property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return {access.buffer.home for access in self.accesses("load")}

    @property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return {access.buffer.home for access in self.accesses("store")}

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
        return bool(self.of_kind("check", "routine"))

    @property
    def contracts(self) -> bool:
        return any(op.detail == "dot" for op in self.of_kind("reduce"))

    def is_inner(self, store: Op) -> bool:
        """Whether a store happens inside the reduced loops, if there are any."""
        strides = zip(store.detail.strides, self.reduced, strict=True)
        return not any(self.reduced) or any(stride and reduced for stride, reduced in strides)

    def needed(self, roots: Iterable[int], through_reductions: bool = False) -> list[int]:
        """The ops that `roots` are computed from, in order."""
        found = set(roots)
        for number in range(max(found, default=-1), -1, -1):
            if number in found and (through_reductions or self.ops[number].kind != "reduce"):
                found.update(self.ops[number].args)
        return sorted(found)

    @remembered
    def phases(self) -> tuple[list[int], list[int]]:
        """The ops that run inside the reduced loops, and those that run after them."""
        stores = [i for i, op in enumerate(self.ops) if op.kind == "store"]
        inner = [i for i in stores if self.is_inner(self.ops[i])]
        terms = [arg for op in self.of_kind("reduce") for arg in op.args]
        return self.needed(inner + terms), self.needed(set(stores) - set(inner))

    @remembered
    def guard(self) -> list[int]:
        """The ops that give a condition without which the reduced loops only add zeros, if any."""
        terms = [self.ops[op.args[0]] for op in self.of_kind("reduce")]
        if not all(op.kind == "apply" and op.detail[0] == "rarely" for op in terms):
            return []
        conditions = {op.args[0] for op in terms}
        if len(conditions) != 1 or any(map(self.is_inner, self.of_kind("store"))):
            return []
        varies = any(self.reduced[axis] for axis in self.varies_along()[min(conditions)])
        return [] if varies else self.needed(conditions)

    def cost(self, numbers: Iterable[int] | None = None) -> int:
        ops = self.ops if numbers is None else [self.ops[number] for number in numbers]
        return sum(
            cost_of(op.detail[0], op.dtype) if op.kind == "apply" else op.kind != "constant"
            for op in ops
        )

    @remembered
    def work(self) -> Dim:
        """Instructions, if each took one element."""
        for op in self.of_kind("routine"):
            return op.detail.work()
        if self.of_kind("attend"):
            return math.prod(self.extents[:-2]) * (sum(self.extents[-2:]) + 32)
        inner, outer = self.phases()
        if self.contracts:
            return self.size + self.parallel_size * 4 * self.cost(outer)
        if self.guard():
            return self.parallel_size * (self.cost(self.guard()) + self.cost(outer))
        depth = size_hint(self.size).bit_length() * 64 if self.of_kind("sort") else 0
        return self.size * (self.cost(inner) + 1 + depth) + self.parallel_size * self.cost(outer)

    @remembered
    def varies_along(self) -> list[frozenset[int]]:
        """For each op, the loops that its value depends on."""
        found: list[frozenset[int]] = []
        for op in self.ops:
            axes = frozenset([axis for arg in op.args for axis in found[arg]])
            if op.kind in ADDRESSED:
                axes |= {axis for axis, stride in enumerate(op.detail.strides) if stride}
            elif op.kind == "reduce":
                axes = frozenset([axis for axis in axes if not self.reduced[axis]])
            found.append(axes)
        return found

    def copy_into(
        self, nest: Nest, numbers: Iterable[int], change: Callable[[Op], Op | int]
    ) -> dict[int, int]:
        """Add some ops to `nest`, each as `change` has it, or as an op that is already there."""
        new: dict[int, int] = {}
        for number in numbers:
            kind, dtype, args, detail = self.ops[number]
            changed = change(Op(kind, dtype, tuple([new.get(arg, -1) for arg in args]), detail))
            new[number] = changed if isinstance(changed, int) else nest.add(*changed)
        nest.sources |= self.sources
        return new

    def over(
        self,
        extents: Sequence[int],
        reduced: Sequence[bool],
        restride: Callable[[tuple[int, ...]], Iterable[int]],
    ) -> Nest:
        """The same body in other loops."""

        def change(op: Op) -> Op:
            if op.kind not in ADDRESSED:
                return op
            buffer, start, strides, scales = op.detail
            return Op(*op[:3], Access(buffer, start, tuple(restride(strides)), scales))

        nest = Nest(extents, reduced)
        self.copy_into(nest, range(len(self.ops)), change)
        return nest

    def size_hint(self, extents: Sequence[Dim] | None = None) -> Nest:
        """With numbers for its sizes, to choose a schedule by. Its ops keep their numbers."""
        nest = Nest(
            list(map(size_hint, self.extents if extents is None else extents)), self.reduced
        )
        nest.ops = [
            op._replace(detail=op.detail._replace(strides=tuple(map(size_hint, op.detail.strides))))
            if op.kind in ADDRESSED
            else op
            for op in self.ops
        ]
        return nest

    def coarsened(self) -> Nest:
        """With neighbouring loops made one wherever every access steps evenly across them."""
        patterns = {access.strides for access in self.accesses(*ADDRESSED)}
        axes: list[int] = []
        extents: list[int] = []
        loose = len(self.extents) - ATTENTION_LOOPS * bool(self.of_kind("attend"))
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
        return self.over(
            extents, [self.reduced[a] for a in axes], lambda strides: (strides[a] for a in axes)
        )

    def table(self, number: int) -> Access | None:
        """The access of an op that looks up the offset of merged loops."""
        op = self.ops[number]
        return op.detail if op.kind == "load" and op.detail.buffer.tabulates else None

    def keeping(self, wanted: Callable[[Op], bool]) -> Nest:
        """With only the stores that are `wanted`, and what they need."""
        stores = [i for i, op in enumerate(self.ops) if op.kind == "store" and wanted(op)]
        if len(needed := self.needed(stores, through_reductions=True)) == len(self.ops):
            return self
        nest = Nest(self.extents, self.reduced)
        self.copy_into(nest, needed, lambda op: op)
        return nest

    def copied_buffers(self) -> tuple[Buffer, Buffer] | None:
        """Its source and destination, if all that it does is to copy one whole buffer."""
        if [op.kind for op in self.ops] != ["load", "store"] or len(self.extents) > 1:
            return None
        source, target = self.accesses()
        whole = (0, (1,) * len(self.extents), ())
        if (
            source[1:] == target[1:] == whole
            and source.buffer.size == target.buffer.size == self.size
        ):
            return source.buffer.home, target.buffer.home
        return None

    def describe(self, sizes: Sizes = NO_SIZES) -> str:
        """The operations in it, and its loops."""
        names, extents = list(dict.fromkeys(filter(None, map(_name, self.ops)))), self.extents
        for op in self.of_kind("routine"):
            names = [op.detail.step.op.name]
            if op.detail.step.op is not CUSTOM_KERNEL:
                extents = (*op.detail.inputs, *op.detail.step.shape)[0][0]
        listed = "+".join(names[:6] or ["copy"]) + "+..." * (len(names) > 6)
        return f"{listed}[{'x'.join(map(str, substitute(extents, sizes)))}]"


def _name(op: Op) -> str | None:
    if op.kind == "apply":
        return str(op.detail[0])
    return _NAMES.get((op.kind, op.detail if op.kind in GATHERING else None))


_NAMES = {
    ("reduce", "add"): "sum",
    ("reduce", "multiply"): "prod",
    ("reduce", "maximum"): "max",
    ("reduce", "minimum"): "min",
    ("reduce", "dot"): "matmul",
    ("running", "add"): "cumsum",
    ("running", "multiply"): "cumprod",
    ("sort", None): "sort",
    ("attend", None): "attention",
    ("check", None): "check_index",
}


def routine_of(nest: Nest) -> tuple[Step, tuple[Any, ...], list[Buffer]]:
    """Its step, the types of its inputs, and the buffers of those and then of its results."""
    (op,) = nest.of_kind("routine")
    accesses = [*(nest.ops[arg].detail for arg in op.args), *nest.accesses("store")]
    return op.detail.step, op.detail.inputs, [access.buffer.home for access in accesses]


def copy(source: Buffer, target: Buffer, origin: Source) -> Nest:
    nest = Nest([source.size], [False])
    value = nest.add("load", source.dtype, (), Access(source, 0, (1,)))
    nest.add("store", source.dtype, (value,), Access(target, 0, (1,)))
    nest.sources[origin] = None
    return nest.coarsened()


class Control(Stage):
    """A loop that runs its one block while `test` is true, or a branch between its two."""

    def __init__(
        self,
        test: Buffer,
        blocks: Sequence[list[Any]],
        reads: Iterable[Buffer],
        writes: Iterable[Buffer],
    ) -> None:
        self.test, self.blocks = test, blocks
        self._reads, self._writes = [test, *reads], list(writes)

    @property
    def may_fail(self) -> bool:
        return len(self.blocks) == 1 or any(x.may_fail for block in self.blocks for x in block)

    @property
    def reads(self) -> set[Buffer]:  # type: ignore[override]
        return {buffer.home for buffer in self._reads}

    @property
    def writes(self) -> set[Buffer]:  # type: ignore[override]
        return {buffer.home for buffer in self._writes}


class Fence(Stage):
    """No later stage that writes these buffers moves ahead of it. It does nothing itself."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.reads, self.writes = set(buffers), set()


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps, with those of loops and branches in their place."""
    for step in steps:
        if isinstance(step, Control):
            for block in step.blocks:
                yield from flattened(block)
        else:
            yield step
