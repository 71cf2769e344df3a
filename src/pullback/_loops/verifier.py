"""Checking the loop IR and its schedules. The tests do so after every pass."""

from collections.abc import Iterable, Iterator
from typing import Any

from pullback._ir.loop_ops import (
    ADDRESSED,
    APPLY,
    ATOMIC,
    ATTEND,
    CHECK,
    CONST,
    EXTERN,
    GET,
    IF,
    INDEX,
    LOOP,
    REDUCE,
    SCAN,
    SET,
    SORT,
    STORE,
    VARIABLE,
    Access,
    Bounds,
    Combiner,
    Function,
    Invocation,
    Op,
    Ranking,
)
from pullback._loops.heuristics.loops import can_repeat_steps, find_vector_loops
from pullback._loops.ir import Nest, OrderedNest
from pullback._loops.printer import Printer
from pullback._loops.schedule import GRID, MAX_GRID_RANK, Opt, Schedule
from pullback._support.dtypes import bool_, int64

# The type of each opcode's attribute, and the numbers of operands that it may have.
_SIGNATURES: dict[Any, tuple[type, Any]] = {
    **dict.fromkeys(ADDRESSED, (Access, None)),
    CONST: (bytes, [0]),
    APPLY: (Function, [1, 2, 3]),
    CHECK: (Bounds, [1]),
    REDUCE: (Combiner, [1, 2]),
    SCAN: (Combiner, [1]),
    SORT: (Ranking, [1]),
    ATTEND: (int, [5, 6, 9, 10]),
    EXTERN: (Invocation, None),
    LOOP: (int, [2]),
    IF: (int, [1]),
    VARIABLE: (type(None), [1]),
    GET: (type(None), [1]),
    SET: (type(None), [2]),
    ATOMIC: (tuple, [0]),
}
_ORDERED, _FOLDS = (LOOP, IF, VARIABLE, GET, SET, ATOMIC), (REDUCE, SCAN, SORT)


class InvalidIRError(Exception):
    """A fault in the compiler."""


def verify_stages(stages: Iterable[Any]) -> None:
    for stage in stages:
        for part in getattr(stage, "parts", ()):
            verify(part.nest, part.schedule)
        for nest in [stage] if isinstance(stage, Nest) else getattr(stage, "nests", ()):
            verify(nest)


def verify(nest: Nest, schedule: Schedule = ()) -> None:
    for at, op in enumerate(nest.ops):
        for fault in _check_op(nest, at, op):
            raise InvalidIRError(f"%{at} {fault}, in:\n" + "\n".join(map(repr, nest.ops)))
    for fault in _check_schedule(nest, schedule):
        lines = *Printer().format_nest(nest), Printer().format_schedule(schedule)
        raise InvalidIRError(f"the schedule {fault}, in:\n" + "\n".join(lines))


def _check_op(nest: Nest, at: int, op: Op) -> Iterator[str]:
    kind, counts = _SIGNATURES[op.opcode]
    if type(op.attr) is not kind or (counts and len(op.args) not in counts):
        yield f"does not have the signature of {op.opcode}"
    if not all(0 <= arg < at for arg in op.args):
        yield "uses a value before it is defined"
    if isinstance(nest, OrderedNest):
        yield from _check_regions(nest, at, op)
    elif op.opcode in _ORDERED:
        yield "needs an ordered nest"
    if op.opcode is SORT and sum(nest.reduced) != 1:
        yield "has no loop to sort along"
    if not nest.find(EXTERN):  # that stands for all its results
        yield from _check_types(op, [nest.ops[arg].dtype for arg in op.args])
    if op.opcode in ADDRESSED:
        yield from _check_access(nest, op)


def _check_regions(nest: OrderedNest, at: int, op: Op) -> Iterator[str]:
    regions = nest.regions()
    if op.opcode in _FOLDS:
        yield "cannot stand in an ordered nest"
    if any(regions[arg] != regions[at][: len(regions[arg])] for arg in op.args):
        yield "uses a value outside its loop or branch"
    ends = (nest.ops[head].attr for head in regions[at])
    if op.opcode in (LOOP, IF) and not at < op.attr <= min(ends, default=len(nest.ops)):
        yield "does not end within what holds it"
    if op.opcode in (GET, SET) and nest.ops[op.args[0]].opcode is not VARIABLE:
        yield "needs a variable"


def _check_types(op: Op, types: list[Any]) -> Iterator[str]:
    wanted = types
    if op.opcode in ADDRESSED:
        wanted = [int64] * len(op.attr.scales) + [bool_] * op.attr.predicated
        wanted += [op.dtype] * (op.opcode is STORE)
    elif op.applies("where", "rarely"):
        wanted = [bool_, *[op.dtype] * (len(types) - 1)]
    elif op.opcode is APPLY:
        wanted = types[:1] * len(types)
    elif op.opcode in (REDUCE, SCAN, VARIABLE, GET, SET):
        wanted = [op.dtype] * len(types)
    elif op.opcode in (CHECK, LOOP, IF):
        wanted = [bool_ if op.opcode is IF else int64] * len(types)
    if types != wanted or (op.opcode is CONST and len(op.attr) != op.dtype.itemsize):
        yield f"has operands of {', '.join(map(str, types))}"


def _check_access(nest: Nest, op: Op) -> Iterator[str]:
    access = op.attr
    if len(access.strides) != len(nest.extents):
        yield "needs one stride for each loop"
    if op.opcode is INDEX:
        return
    if access.buffer.dtype is not op.dtype:
        yield f"is of {op.dtype}, and its buffer of {access.buffer.dtype}"
    numbers = access.offset, access.buffer.size, *access.strides, *nest.extents
    if access.scales or access.predicated or any(type(n) is not int for n in numbers):
        return
    extents = nest.extents
    for sort in nest.find(SORT) if op.opcode is STORE else ():
        extents = tuple(
            sort.attr.count if x else n for n, x in zip(extents, nest.reduced, strict=True)
        )
    reaches = [s * (n - 1) for s, n in zip(access.strides, extents, strict=True)]
    low, high = (access.offset + sum(f(x, 0) for x in reaches) for f in (min, max))
    if (low < 0 or high >= access.buffer.size) and not nest.find(EXTERN):
        yield f"reaches from {low} to {high} in a buffer of {access.buffer.size}"


def _check_schedule(nest: Nest, schedule: Schedule) -> Iterator[str]:
    axes, grid = range(len(nest.extents)), [x for x in schedule if x.opt in GRID]
    cuts = [x.axis for x in grid if x.axis is not None]
    vector = next((x.axis for x in schedule if x.opt is Opt.VECTORIZE), None)
    if len(grid) > MAX_GRID_RANK or len(set(cuts)) < len(cuts):
        yield "has too many cuts"
    for opt, axis, arg in schedule:
        if axis is not None and axis not in axes:
            yield f"names a loop that is not there, in {opt}"
        elif (
            opt is Opt.PARALLELIZE
            and not nest.find(ATTEND)
            and axis not in nest.independent_loops()
        ):
            yield "shares out a loop whose steps may meet"
        elif opt in (Opt.PRIVATIZE, Opt.SPLIT) and not nest.reduced[axis or 0]:
            yield f"needs a reduced loop for {opt}"
        elif opt is Opt.VECTORIZE and axis not in find_vector_loops(nest):
            yield "vectorises a loop whose steps depend on each other"
        elif opt is Opt.OVERLAP and not can_repeat_steps(nest, axis or 0):
            yield "repeats steps that read what they write"
        elif opt is Opt.REORDER and sorted(arg) != list(axes):
            yield "does not order all the loops"
        elif (
            opt is Opt.UNROLL
            and axis != vector
            and (axis in cuts or arg != nest.extents[axis or 0])
        ):
            yield "unrolls a loop by other than its extent"
