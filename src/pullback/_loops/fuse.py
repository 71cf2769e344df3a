"""Loop fusion: nests over the same elements become one, and pass values in registers."""

from collections.abc import Collection, Sequence

from pullback._ir.loop_ops import ATTEND, CHECK, EXTERN, LOAD, SCAN, SORT, STORE, Op
from pullback._ir.sizes import common_divisor
from pullback._loops import tuning
from pullback._loops.cost import body_cost
from pullback._loops.heuristics.contraction import find_gemm
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._loops.machine import Machine
from pullback._loops.order import find_dependencies

# For each new loop: its extent, and in each of two nests, the old loop and the steps taken there.
_Refinement = list[tuple[int, tuple[int, int], tuple[int, int]]]


def fuse(stages: Sequence[Stage], kept: Collection[Buffer], machine: Machine) -> list[Stage]:
    """Only the buffers that are `kept` are sure to be stored."""
    needs, result = find_dependencies(stages), list[Stage]()
    place: dict[Stage, int] = {}
    safe = 0  # nothing from this place on may fail
    for stage in stages:
        earliest = max((place.get(other, 0) for other in (*needs[stage], *stage.after)), default=0)
        earliest = max(earliest, safe) if stage.commits else earliest
        recent = range(max(earliest, len(result) - tuning.LOOK_BACK), len(result))
        for at in sorted({earliest, *recent}) if earliest < len(result) else ():
            if (both := _merge(result[at], stage)) and _fits(both, machine):
                result[at], place[stage] = both, at
                break
        else:
            place[stage] = len(result)
            result.append(stage)
        if stage.may_fail:
            safe = max(safe, place[stage] + 1)
    return _drop_dead_stores(result, kept)


def _fits(nest: Nest, machine: Machine) -> bool:
    return machine.max_buffers is None or len(nest.buffers()) <= machine.max_buffers


def _drop_dead_stores(stages: list[Stage], kept: Collection[Buffer]) -> list[Stage]:
    read = set(kept).union(*(stage.reads for stage in stages))
    trimmed = (_trim(s, read) if type(s) is Nest and not s.find(EXTERN) else s for s in stages)
    return [stage for stage in trimmed if not isinstance(stage, Nest) or stage.ops]


def _trim(nest: Nest, read: set[Buffer]) -> Nest:
    """A check must run even if nothing needs its value, as for an index into a broadcast axis."""
    stores = (at for at, op in enumerate(nest.ops) if op.opcode is STORE and op.attr.buffer in read)
    needed = nest.closure(stores, through_reductions=True)

    def is_wanted(store: Op) -> bool:
        value = store.args[-1]
        return store.attr.buffer in read or (
            nest.ops[value].opcode is CHECK and value not in needed
        )

    return nest.prune(is_wanted).coalesce()


def _can_share(stage: Stage) -> bool:
    if type(stage) is not Nest or stage.copied_buffers() or stage.find(SCAN, SORT, ATTEND, EXTERN):
        return False
    return not stage.reads & stage.writes and not any(a.scales for a in stage.accesses(STORE))


def _merge(first: Stage, second: Stage) -> Nest | None:
    if not (isinstance(first, Nest) and isinstance(second, Nest)):
        return None
    inside = first.size == second.size and not first.is_contraction and not second.is_contraction
    if not inside and (any(second.reduced) or first.parallel_size != second.size):
        return None
    touched = first.reads | first.writes
    if not (first.size == 1 or touched & second.reads) or touched & second.writes:
        return None
    if not first.writes.isdisjoint(second.needs.values()):
        return None
    if (
        not (_can_share(first) and _can_share(second))
        or body_cost(first) + body_cost(second) > tuning.MAX_COST
    ):
        return None
    guarded = first.guard() or second.guard()
    aligned = _align(first, second, inside)
    if aligned is None or (both := _join(*aligned, inside)) is None:
        return None
    both = both.coalesce()
    if guarded and not both.guard():
        return None
    if len(both.accesses()) > tuning.MAX_STREAMS or (
        first.is_contraction and not _suits_matmul(first, both)
    ):
        return None
    return both


def _suits_matmul(alone: Nest, both: Nest) -> bool:
    """An epilogue must not break up the tiles, nor read across their rows."""
    if (axes := find_gemm(alone)) is None:
        return True
    if both.extents != alone.extents:
        return False
    ops = (both.ops[number] for number in both.phases()[1])
    accesses = (op.attr for op in ops if op.opcode in (LOAD, STORE))
    return all(access.strides[axes.n] in (0, 1) and not access.predicated for access in accesses)


def _refine(first: Sequence[int], second: Sequence[int]) -> _Refinement | None:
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


def _align(first: Nest, second: Nest, inside: bool) -> tuple[Nest, Nest] | None:
    """Both nests over the same loops, with `second` inside the reduced ones or after them."""
    shared = [axis for axis, reduced in enumerate(first.reduced) if inside or not reduced]
    if (refined := _refine([first.extents[axis] for axis in shared], second.extents)) is None:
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
        first.reindex(
            extents, reduced, lambda strides: (strides[a] * steps for _, (a, steps), _ in loops)
        ),
        second.reindex(
            extents,
            reduced,
            lambda strides: (steps and strides[b] * steps for _, _, (b, steps) in loops),
        ),
    )


def _join(first: Nest, second: Nest, inside: bool) -> Nest | None:
    """`first` with the body of `second` added, if that only reads what was just written."""
    ready = {
        op.attr: op.args[-1]
        for op in first.find(STORE)
        if not any(first.reduced) or first.is_inner(op) == inside
    }
    written, loads = first.writes, second.accesses(LOAD)
    if any(load.buffer in written and load not in ready for load in loads):
        return None
    if first.size != 1 and not {*ready, *first.accesses(LOAD)}.intersection(
        load for load in loads if any(load.strides)
    ):
        return None  # nothing would be gained
    second.copy_into(
        first,
        range(len(second.ops)),
        lambda op: ready.get(op.attr, op) if op.opcode is LOAD else op,
    )
    return first
