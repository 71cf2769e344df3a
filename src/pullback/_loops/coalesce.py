"""Rearranging a nest's loops, once fusion is done, into the few that its kernel wants.

A tensor of many short axes gives as many loops, and a permutation stops them from merging. They
are merged all the same: an access that does not step evenly looks its offsets up in a table.
"""

import math
from collections.abc import Sequence
from itertools import takewhile

from pullback._ir.sizes import size_hint
from pullback._loops.heuristics.contraction import NARROW, SMALL_OPERAND_BYTES, SMALLEST, operands
from pullback._loops.ir import ADDRESSED, Access, Buffer, Nest, Op
from pullback._support.dtypes import int64

FEW, MANY, MAX_STEPS = 16, 1024, 1 << 16  # steps of a merged loop
MAX_LOOPS = 4


def regrouped(nest: Nest) -> Nest:
    if not nest.contracts:
        nest = _in_memory_order(nest)
    elif size_hint(nest.size) >= SMALLEST and not _is_thin(nest) and (groups := _for_tiles(nest)):
        return _tabulated(nest, groups)
    return _tabulated(nest, _with_outer_loops_merged(nest))


def _is_thin(nest: Nest) -> bool:
    """Whether two of a product's three sides are short, as for a gate on a state, or its gradient.

    Plain loops along the long side suit that, unless a permutation cuts that side into pieces.
    """
    if len(nest.extents) > MAX_LOOPS or (found := operands(nest)) is None:
        return False
    a, b = (nest.ops[at].detail.strides for at in found[:2])
    sides = [1, 1, 1]
    for axis, extent in enumerate(nest.extents):
        if nest.reduced[axis] or not (a[axis] and b[axis]):
            sides[2 if nest.reduced[axis] else bool(b[axis])] *= size_hint(extent)
    return sorted(sides)[1] <= NARROW


def _in_memory_order(nest: Nest) -> Nest:
    """With the loops that take small steps in any buffer innermost, which helps a transpose."""
    accesses = [access for access in nest.accesses() if all(access.strides)]
    if any(nest.reduced) or not accesses or any(a.scales for a in nest.accesses("store")):
        return nest
    axes = sorted(
        range(len(nest.extents)), key=lambda x: -min(abs(size_hint(a.strides[x])) for a in accesses)
    )
    return _tabulated(nest, [[axis] for axis in axes])


def _steps(nest: Nest, axes: Sequence[int]) -> int:
    return math.prod(size_hint(nest.extents[axis]) for axis in axes)


def _leading(nest: Nest, axes: Sequence[int], enough: int) -> list[int]:
    """The first of `axes`, until they have `enough` steps."""
    taken: list[int] = []
    for axis in axes:
        if _steps(nest, taken) >= enough or (taken and _steps(nest, [*taken, axis]) > MAX_STEPS):
            break
        taken.append(axis)
    return taken


def _with_outer_loops_merged(nest: Nest) -> list[list[int]]:
    """So that there is a long loop for threads to share, and a simpler kernel."""
    axes = range(len(nest.extents))
    stores = nest.accesses("store")
    outer = [
        a for a in axes[:-MAX_LOOPS] if not nest.reduced[a] and all(s.strides[a] for s in stores)
    ]
    merged = _leading(nest, outer, MANY)
    if len(merged) < 2 or _steps(nest, merged) <= FEW or any(store.scales for store in stores):
        merged = []
    return [merged] * bool(merged) + [[axis] for axis in axes if axis not in merged]


def _for_tiles(nest: Nest) -> list[list[int]] | None:
    """Loops over a stack, over the rows, the columns and the depth of a product."""
    if (found := operands(nest)) is None:
        return None
    of_a, of_b = (nest.ops[at].detail.strides for at in found[:2])
    depth = [axis for axis, reduced in enumerate(nest.reduced) if reduced]
    parallel = [axis for axis in reversed(range(len(of_a))) if axis not in depth]
    columns = _leading(nest, list(takewhile(lambda a: not of_a[a], parallel)), MAX_STEPS)
    # A is read in the order of its memory, whatever the order of the result.
    others = sorted(
        (a for a in parallel if a not in columns), key=lambda a: abs(size_hint(of_a[a]))
    )
    small = _steps(nest, columns + depth) * found[2].itemsize <= SMALL_OPERAND_BYTES
    if not (rows := _leading(nest, [a for a in others if not of_b[a]], FEW if small else MANY)):
        return None
    stack = [axis for axis in reversed(others) if axis not in rows]
    merged = _leading(nest, stack, MANY) if len(stack) > 2 else []
    outer = [merged] * bool(merged) + [[axis] for axis in stack[len(merged) :]]
    return [*outer, rows[::-1], columns[::-1], depth]


def _tabulated(nest: Nest, groups: Sequence[Sequence[int]]) -> Nest:
    """`nest` with one loop for each group of its loops."""
    if groups == [[axis] for axis in range(len(nest.extents))]:
        return nest
    extents = [math.prod(nest.extents[axis] for axis in group) for group in groups]
    new = Nest(extents, [nest.reduced[group[0]] for group in groups])
    tables: dict[tuple[int, ...], int] = {}

    def lookup(loop: int, strides: list[int]) -> int:
        if (key := (loop, *strides)) not in tables:
            table = Buffer(extents[loop], int64, pinned=True)
            table.tabulates = tuple(
                zip(strides, (nest.extents[a] for a in groups[loop]), strict=True)
            )
            along = tuple(int(i == loop) for i in range(len(groups)))
            tables[key] = new.add("load", int64, (), Access(table, 0, along))
        return tables[key]

    def change(op: Op) -> Op:
        if op.kind not in ADDRESSED:
            return op
        strides, looked_up = [], []
        for loop, group in enumerate(groups):
            own = [op.detail.strides[axis] for axis in group]
            even = all(own[i - 1] == own[i] * nest.extents[group[i]] for i in range(1, len(group)))
            strides.append(own[-1] * even)
            looked_up += [] if even else [lookup(loop, own)]
        access = op.detail._replace(
            strides=tuple(strides), scales=(*[1] * len(looked_up), *op.detail.scales)
        )
        return op._replace(args=(*looked_up, *op.args), detail=access)

    nest.copy_into(new, range(len(nest.ops)), change)
    return new
