"""Loop fusion: nests over the same elements become one, and pass values in registers."""

from collections.abc import Collection, Sequence

from pullback._ir.sizes import common_divisor
from pullback._loops.heuristics.contraction import matmul_axes
from pullback._loops.ir import Buffer, Nest, Op, Stage
from pullback._loops.materialize import MAX_COST
from pullback._loops.order import dependencies

LOOK_BACK = 6  # how many of the latest stages are tried, besides the one that a nest must follow
MAX_STREAMS = 24  # loads and stores in one nest; each takes a register

# For each new loop: its extent, and in each of two nests, the old loop and the steps taken there.
_Refinement = list[tuple[int, tuple[int, int], tuple[int, int]]]


def fused(stages: Sequence[Stage], kept: Collection[Buffer]) -> list[Stage]:
    """Only the buffers that are `kept` are sure to be stored."""
    needs, result = dependencies(stages), list[Stage]()
    place: dict[Stage, int] = {}
    safe = 0  # nothing from this place on may fail
    for stage in stages:
        earliest = max((place.get(other, 0) for other in (*needs[stage], *stage.after)), default=0)
        earliest = max(earliest, safe) if stage.commits else earliest
        recent = range(max(earliest, len(result) - LOOK_BACK), len(result))
        for at in sorted({earliest, *recent}) if earliest < len(result) else ():
            if both := _merged(result[at], stage):
                result[at], place[stage] = both, at
                break
        else:
            place[stage] = len(result)
            result.append(stage)
        if stage.may_fail:
            safe = max(safe, place[stage] + 1)
    return _without_dead_stores(result, kept)


def _without_dead_stores(stages: list[Stage], kept: Collection[Buffer]) -> list[Stage]:
    read = set(kept).union(*(stage.reads for stage in stages))
    trimmed = (
        _trimmed(s, read) if isinstance(s, Nest) and not s.of_kind("routine") else s for s in stages
    )
    return [stage for stage in trimmed if not isinstance(stage, Nest) or stage.ops]


def _trimmed(nest: Nest, read: set[Buffer]) -> Nest:
    """A check must run even if nothing needs its value, as for an index into a broadcast axis."""
    stores = (
        at for at, op in enumerate(nest.ops) if op.kind == "store" and op.detail.buffer in read
    )
    needed = nest.needed(stores, through_reductions=True)

    def is_wanted(store: Op) -> bool:
        value = store.args[-1]
        return store.detail.buffer in read or (
            nest.ops[value].kind == "check" and value not in needed
        )

    return nest.keeping(is_wanted).coarsened()


def _can_share(stage: Stage) -> bool:
    if (
        not isinstance(stage, Nest)
        or stage.copied_buffers()
        or stage.of_kind("running", "sort", "attend", "routine")
    ):
        return False
    return not stage.reads & stage.writes and not any(a.scales for a in stage.accesses("store"))


def _merged(first: Stage, second: Stage) -> Nest | None:
    if not (isinstance(first, Nest) and isinstance(second, Nest)):
        return None
    inside = first.size == second.size and not first.contracts and not second.contracts
    if not inside and (any(second.reduced) or first.parallel_size != second.size):
        return None
    touched = first.reads | first.writes
    if not (first.size == 1 or touched & second.reads) or touched & second.writes:
        return None
    if not (_can_share(first) and _can_share(second)) or first.cost() + second.cost() > MAX_COST:
        return None
    guarded = first.guard() or second.guard()
    aligned = _aligned(first, second, inside)
    if aligned is None or (both := _joined(*aligned, inside)) is None:
        return None
    both = both.coarsened()
    if guarded and not both.guard():
        return None
    if len(both.accesses()) > MAX_STREAMS or (first.contracts and not _suits_matmul(first, both)):
        return None
    return both


def _suits_matmul(alone: Nest, both: Nest) -> bool:
    """An epilogue must not break up the tiles, nor read across their rows."""
    if (axes := matmul_axes(alone)) is None:
        return True
    if both.extents != alone.extents:
        return False
    ops = (both.ops[number] for number in both.phases()[1])
    return all(op.detail.strides[axes.n] in (0, 1) for op in ops if op.kind in ("load", "store"))


def _refinement(first: Sequence[int], second: Sequence[int]) -> _Refinement | None:
    """Loops that step through both sets of loops in order, innermost first."""
    loops: _Refinement = []
    a, b, a_steps, b_steps = len(first) - 1, len(second) - 1, 1, 1
    while a >= 0:
        left = first[a] // a_steps, second[b] // b_steps
        if (small := common_divisor(*left)) not in left:
            return None
        loops.append((small, (a, a_steps), (b, b_steps)))
        a_steps, b_steps = a_steps * small, b_steps * small
        if a_steps == first[a]:
            a, a_steps = a - 1, 1
        if b_steps == second[b]:
            b, b_steps = b - 1, 1
    return loops[::-1]


def _aligned(first: Nest, second: Nest, inside: bool) -> tuple[Nest, Nest] | None:
    """Both nests over the same loops, with `second` inside the reduced ones or after them."""
    shared = [axis for axis, reduced in enumerate(first.reduced) if inside or not reduced]
    if (refined := _refinement([first.extents[axis] for axis in shared], second.extents)) is None:
        return None
    loops = [(extent, (shared[a], steps), b) for extent, (a, steps), b in refined]
    loops += [(n, (axis, 1), (0, 0)) for axis, n in enumerate(first.extents) if axis not in shared]
    loops.sort(key=lambda loop: loop[1][0])
    mine = [first.reduced[a] for _, (a, _), _ in loops]
    theirs = [bool(steps) and second.reduced[b] for _, _, (b, steps) in loops]
    if any(mine) and any(theirs) and mine != theirs:
        return None
    extents, reduced = [loop[0] for loop in loops], mine if any(mine) else theirs
    return (
        first.over(
            extents, reduced, lambda strides: (strides[a] * steps for _, (a, steps), _ in loops)
        ),
        second.over(
            extents,
            reduced,
            lambda strides: (steps and strides[b] * steps for _, _, (b, steps) in loops),
        ),
    )


def _joined(first: Nest, second: Nest, inside: bool) -> Nest | None:
    """`first` with the body of `second` added, if that only reads what was just written."""
    ready = {
        op.detail: op.args[-1]
        for op in first.of_kind("store")
        if not any(first.reduced) or first.is_inner(op) == inside
    }
    written, loads = first.writes, second.accesses("load")
    if any(load.buffer in written and load not in ready for load in loads):
        return None
    if first.size != 1 and not {*ready, *first.accesses("load")}.intersection(
        load for load in loads if any(load.strides)
    ):
        return None  # nothing would be gained
    second.copy_into(
        first,
        range(len(second.ops)),
        lambda op: ready.get(op.detail, op) if op.kind == "load" else op,
    )
    return first
