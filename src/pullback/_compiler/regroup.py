"""Rearranging a nest's loops, once fusion is done, into the few that its kernel wants.

A tensor of many short axes gives as many loops, and a permutation stops them from merging. They
are merged all the same: an access that does not step evenly looks its offsets up in a table.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from pullback._compiler.nest import ADDRESSED, Access, Buffer, Nest, Op
from pullback._compiler.schedules.matmul import SMALLEST, operands
from pullback._graph.dtypes import int64

LONG = 64  # a loop of this many steps needs no company
MOST_ROWS = 2048  # in one table, so that it stays in the cache
MOST_LOOPS = 4


def regrouped(nest: Nest) -> Nest:
    if nest.contracts:
        groups = _for_tiles(nest) if nest.size >= SMALLEST else None
    else:
        nest, groups = _in_memory_order(nest), None
    groups = groups or _with_outer_loops_merged(nest)
    return (
        nest
        if groups == [[axis] for axis in range(len(nest.extents))]
        else _tabulated(nest, groups)
    )


def _in_memory_order(nest: Nest) -> Nest:
    """With the loops that take small steps in any buffer innermost, which helps a transpose."""
    accesses = [access for access in nest.accesses() if all(access.strides)]
    if any(nest.reduced) or not accesses or any(a.scales for a in nest.accesses("store")):
        return nest
    axes = sorted(range(len(nest.extents)), key=lambda x: -min(abs(a.strides[x]) for a in accesses))
    return _tabulated(nest, [[axis] for axis in axes])


def _leading(nest: Nest, axes: Sequence[int], enough: int, most: int) -> list[int]:
    """The first of `axes`, until they have `enough` steps, and short of `most`."""
    taken: list[int] = []
    for axis in axes:
        size = math.prod(nest.extents[a] for a in taken)
        if size >= enough or (taken and size * nest.extents[axis] > most):
            break
        taken.append(axis)
    return taken


def _with_outer_loops_merged(nest: Nest) -> list[list[int]]:
    """So that there is a long loop for threads to share, and a simpler kernel."""
    axes = range(len(nest.extents))
    stores = nest.accesses("store")
    outer = [
        a for a in axes[:-MOST_LOOPS] if not nest.reduced[a] and all(s.strides[a] for s in stores)
    ]
    merged = _leading(nest, outer, MOST_ROWS, MOST_ROWS)
    if len(merged) < 2 or any(store.scales for store in stores):
        merged = []
    return [merged] * bool(merged) + [[axis] for axis in axes if axis not in merged]


def _for_tiles(nest: Nest) -> list[list[int]] | None:
    """Loops over a stack, over the rows, the columns and the depth of a product."""
    if (found := operands(nest)) is None:
        return None
    of_a, of_b = (nest.ops[at].detail.strides for at in found)
    parallel = [axis for axis, reduced in enumerate(nest.reduced) if not reduced]
    last = len(parallel) - next((i for i, a in enumerate(parallel[::-1]) if of_a[a]), len(parallel))
    columns = _leading(nest, parallel[last:][::-1], LONG, MOST_ROWS)[::-1]
    rows = sorted(
        (a for a in parallel if a not in columns and not of_b[a]), key=lambda a: abs(of_a[a])
    )
    if not rows:
        return None
    longest = max(rows, key=nest.extents.__getitem__)
    rows = (
        [longest]
        if nest.extents[longest] >= 8 * LONG
        else _leading(nest, rows, MOST_ROWS, 8 * MOST_ROWS)[::-1]
    )
    stack = sorted(
        (a for a in parallel if a not in columns and a not in rows), key=lambda a: -abs(of_a[a])
    )
    merged = _leading(nest, stack, MOST_ROWS, 8 * MOST_ROWS) if len(stack) > 2 else []
    depth = [axis for axis, reduced in enumerate(nest.reduced) if reduced]
    return [
        *[merged] * bool(merged),
        *([axis] for axis in stack[len(merged) :]),
        rows,
        columns,
        depth,
    ]


def _tabulated(nest: Nest, groups: Sequence[Sequence[int]]) -> Nest:
    """`nest` with one loop for each group of its loops."""
    extents = [math.prod(nest.extents[axis] for axis in group) for group in groups]
    new = Nest(extents, [nest.reduced[group[0]] for group in groups])
    tables: dict[tuple[int, ...], int] = {}

    def lookup(loop: int, strides: list[int]) -> int:
        if (key := (loop, *strides)) not in tables:
            steps = (
                np.arange(nest.extents[a], dtype=int64) * s
                for a, s in zip(groups[loop], strides, strict=True)
            )
            table = Buffer(
                extents[loop], int64, pinned=True, content=reduce(np.add.outer, steps).ravel()
            )
            table.is_table = True
            tables[key] = new.add(
                "load",
                int64,
                (),
                Access(table, 0, tuple(int(i == loop) for i in range(len(groups)))),
            )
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
