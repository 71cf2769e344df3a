"""Rearranging a nest's loops, once fusion is done, into the few that its kernel wants.

A tensor of many short axes gives as many loops, and a permutation stops them from merging. They
are merged all the same: an access that does not step evenly looks its offsets up in a table.
"""

import math
from collections.abc import Sequence
from itertools import takewhile

from pullback._ir.local_sizes import find_local
from pullback._ir.loop_ops import ADDRESSED, LOAD, STORE, Access, Op
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.heuristics.contraction import find_operands, measure_sides
from pullback._loops.ir import Buffer, Nest, OrderedNest
from pullback._support.dtypes import int64


def arrange_loops(nest: Nest, as_gemm: bool = True) -> Nest:
    if isinstance(nest, OrderedNest):
        return nest
    if any(store.scales for store in nest.accesses(STORE)):
        nest = _follow_scatter(nest)
    elif not nest.is_contraction:
        nest = _sort_by_stride(nest)
    elif (
        as_gemm
        and size_hint(nest.size) >= tuning.MIN_GEMM
        and not _is_thin(nest)
        and (groups := _group_for_gemm(nest))
    ):
        return tabulate(nest, groups)
    return tabulate(nest, _group_outer_loops(nest))


def _is_thin(nest: Nest) -> bool:
    """Whether two of a matmul's three sides are short, as for a gate on a state, or its gradient.

    Plain loops along the long side suit that, unless a permutation cuts that side into pieces.
    """
    if len(nest.extents) > tuning.MAX_LOOPS or (found := find_operands(nest)) is None:
        return False
    return sorted(measure_sides(nest, *found[:2]))[1] <= tuning.SHORT


def _sort_by_stride(nest: Nest) -> Nest:
    """With the loops that take small steps in any buffer innermost, which helps a transpose."""
    accesses = [access for access in nest.accesses() if all(access.strides)]
    if any(nest.reduced) or not accesses:
        return nest
    axes = sorted(
        range(len(nest.extents)), key=lambda x: -min(abs(size_hint(a.strides[x])) for a in accesses)
    )
    return tabulate(nest, [[axis] for axis in axes])


def _follow_scatter(nest: Nest) -> Nest:
    """With the axes before the indexed ones outermost, so that writes stay within one slice."""
    (store,), axes = nest.accesses(STORE), range(len(nest.extents))
    widest = max(map(size_hint, store.scales))
    order = sorted(axes, key=lambda axis: size_hint(store.strides[axis]) <= widest)
    return tabulate(nest, [[axis] for axis in order])


def _count_steps(nest: Nest, axes: Sequence[int]) -> int:
    return math.prod(size_hint(nest.extents[axis]) for axis in axes)


def _take_leading(nest: Nest, axes: Sequence[int], enough: int) -> list[int]:
    """The first of `axes`, until they have `enough` steps."""
    taken: list[int] = []
    for axis in axes:
        if _count_steps(nest, taken) >= enough or (
            taken and _count_steps(nest, [*taken, axis]) > tuning.TABLE_STEPS[2]
        ):
            break
        taken.append(axis)
    return taken


def _group_outer_loops(nest: Nest) -> list[list[int]]:
    """So that there is a long loop for threads to share, and a simpler kernel."""
    axes, (few, many, _) = range(len(nest.extents)), tuning.TABLE_STEPS
    stores = nest.accesses(STORE)
    outer = [
        a
        for a in axes[: -tuning.MAX_LOOPS]
        if not nest.reduced[a] and all(s.strides[a] for s in stores)
    ]
    merged = [] if any(x.predicated for x in nest.accesses()) else _take_leading(nest, outer, many)
    if (
        len(merged) < 2
        or _count_steps(nest, merged) <= few
        or any(store.scales for store in stores)
    ):
        merged = []
    return [merged] * bool(merged) + [[axis] for axis in axes if axis not in merged]


def _group_for_gemm(nest: Nest) -> list[list[int]] | None:
    """Loops over a stack, over the rows, the columns and the depth of a matmul."""
    if (found := find_operands(nest)) is None:
        return None
    of_a, of_b = (nest.ops[at].attr.strides for at in found[:2])
    few, many, _ = tuning.TABLE_STEPS
    depth = [axis for axis, reduced in enumerate(nest.reduced) if reduced]
    parallel = [axis for axis in reversed(range(len(of_a))) if axis not in depth]
    columns = _take_leading(
        nest, list(takewhile(lambda a: not of_a[a], parallel)), tuning.TABLE_STEPS[2]
    )
    # A is read in the order of its memory, whatever the order of the result.
    others = sorted(
        (a for a in parallel if a not in columns), key=lambda a: abs(size_hint(of_a[a]))
    )
    small = _count_steps(nest, columns + depth) * found[2].itemsize <= tuning.L1_OPERAND_BYTES
    if not (
        rows := _take_leading(nest, [a for a in others if not of_b[a]], few if small else many)
    ):
        return None
    stack = [axis for axis in reversed(others) if axis not in rows]
    merged = _take_leading(nest, stack, many) if len(stack) > 2 else []
    outer = [merged] * bool(merged) + [[axis] for axis in stack[len(merged) :]]
    return [*outer, rows[::-1], columns[::-1], depth]


def tabulate(nest: Nest, groups: Sequence[Sequence[int]]) -> Nest:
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
            tables[key] = new.add(LOAD, int64, (), Access(table, 0, along))
        return tables[key]

    def change(op: Op) -> Op:
        if op.opcode not in ADDRESSED:
            return op
        strides, looked_up = [], []
        for loop, group in enumerate(groups):
            own = [op.attr.strides[axis] for axis in group]
            even = all(own[i - 1] == own[i] * nest.extents[group[i]] for i in range(1, len(group)))
            strides.append(own[-1] * even)
            looked_up += [] if even else [lookup(loop, own)]
        access = op.attr._replace(
            strides=tuple(strides), scales=(*[1] * len(looked_up), *op.attr.scales)
        )
        return op._replace(args=(*looked_up, *op.args), attr=access)

    nest.copy_into(new, range(len(nest.ops)), change)
    # A table is made before the program runs.
    return nest if nest.needs and any(find_local(b.tabulates) for b in new.buffers()) else new
