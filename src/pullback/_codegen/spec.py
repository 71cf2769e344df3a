"""A nest without its sizes, addresses and numbers: all that its machine code depends on.

A kernel takes two arrays of int64. Its places change from call to call or from block to block:
addresses, and the extent of the loop that is cut. Its facts are the sizes, strides and scalars
of one plan.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from pullback._ir.sizes import Dim
from pullback._ir.source import Source
from pullback._loops.ir import ADDRESSED, Access, Nest, Op
from pullback._primitives.indexing import Failure
from pullback._support.dtypes import KIND

SCRATCH, STATUS, EXTENT = "scratch", "status", "extent"
SHORT_STRIDE = 4  # up to here, wide loads and shuffles do better than a gather


class Argument(NamedTuple):
    array: int  # 0 for a place, 1 for a fact
    number: int


class Place(NamedTuple):
    base: Any  # a Buffer, one of the names above, or None for a plain number
    offset: Dim = 0
    stride: Dim = 0  # along the loop that is cut


class Pattern(NamedTuple):
    """An `Access`, in which any int may have become an `Argument`."""

    start: Argument
    strides: tuple[Any, ...]
    scales: tuple[Any, ...]
    fixed: bool  # whether the kernel leaves that buffer alone


class Outline(NamedTuple):
    extents: tuple[Any, ...]
    reduced: tuple[bool, ...]
    ops: tuple[Op, ...]
    phases: tuple[tuple[int, ...], tuple[int, ...]]
    schedule: Any
    guard: tuple[int, ...]  # see `Nest.guard`


class Check(NamedTuple):
    failure: Failure
    size: Dim
    source: Source


class Arguments:
    """Collects a kernel's arguments. `checks` numbers the index checks of the whole plan."""

    def __init__(self, checks: list[Check]) -> None:
        self.places: dict[Place, Argument] = {}
        self.facts: list[int] = []
        self.checks = checks

    def place(self, base: Any, offset: int = 0, stride: int = 0) -> Argument:
        return self.places.setdefault(Place(base, offset, stride), Argument(0, len(self.places)))

    def fact(self, value: int) -> Argument:
        self.facts.append(value)
        return Argument(1, len(self.facts) - 1)

    def outline(
        self, nest: Nest, cut: int | None, fixed: Collection[int], specialise: bool, schedule: Any
    ) -> Outline:
        """The loops in `fixed` keep their extents. If `specialise`, so do integer constants."""
        extents = (
            self.place(EXTENT) if axis == cut else n if axis in fixed else self.fact(n)
            for axis, n in enumerate(nest.extents)
        )
        tiny = specialise and len(fixed) == len(nest.extents)
        # A stride across a small matrix only changes with that matrix's fixed extents.
        short = max([SHORT_STRIDE, *(nest.extents[axis] for axis in fixed if nest.contracts)])
        shared: dict[tuple[int, ...], tuple[Any, ...]] = {}
        written = nest.writes

        def general(numbers: tuple[int, ...]) -> tuple[Any, ...]:
            if numbers not in shared:
                shared[numbers] = tuple(
                    n if type(n) is int and (tiny or abs(n) <= short) else self.fact(n)
                    for n in numbers
                )
            return shared[numbers]

        def pattern(access: Access) -> Pattern:
            home = access.buffer and access.buffer.home
            start = self.place(home, access.offset, 0 if cut is None else access.strides[cut])
            return Pattern(
                start, general(access.strides), general(access.scales), home not in written
            )

        def detail(op: Op) -> Any:
            if op.kind in ADDRESSED:
                return pattern(op.detail)
            if op.kind == "constant":
                return self._constant(op, specialise)
            if op.kind == "check":
                size, lowest, failure, source = op.detail
                self.checks.append(Check(failure, size, source))
                return (
                    self.fact(size),
                    self.fact(lowest),
                    self.fact(len(self.checks)),
                    self.place(STATUS),
                )
            return op.detail

        ops = tuple(op._replace(detail=detail(op)) for op in nest.ops)
        inner, outer = map(tuple, nest.phases())
        return Outline(
            tuple(extents), nest.reduced, ops, (inner, outer), schedule, tuple(nest.guard())
        )

    def _constant(self, op: Op, specialise: bool) -> bytes | Argument:
        content: bytes = op.detail
        if not any(content) or KIND[op.dtype] == "b" or (specialise and KIND[op.dtype] in "iu"):
            return content
        words = (content[at : at + 8] for at in range(0, len(content), 8))
        return [self.fact(int.from_bytes(word, "little", signed=True)) for word in words][0]  # noqa: RUF015
