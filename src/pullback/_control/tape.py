"""The stacks on which a `while` loop saves its steps, and checkpointing where they do not fit."""

from collections.abc import Callable, Iterable, Sequence

from pullback._control.reversal import Reversal, count_bytes
from pullback._ir.local_sizes import find_worst
from pullback._ir.node import Node, constant
from pullback._ir.program import Program
from pullback._ir.sizes import Dim, at_most, find_bounded, larger, names_in, size_hint, smaller
from pullback._primitives.arithmetic import (
    add,
    equal,
    floor_divide,
    less,
    less_equal,
    minimum,
    multiply,
    remainder,
    right_shift,
    subtract,
    where,
)
from pullback._primitives.higher_order import types_of
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.masks import Mask, cut, select_masked
from pullback._primitives.views import blank
from pullback._support.dtypes import int64

Nodes = list[Node]
Test = Callable[[Node, Nodes], Node]  # of the number of steps so far, and the carry
MakeLoop = Callable[
    [Callable[[Nodes], Node], Callable[[Nodes], Nodes], Sequence[Node], Iterable[Node]], Nodes
]
BUDGET_BYTES = 512 << 20  # that one loop saves at most, before it checkpoints
STACK_BYTES = 32 << 20  # for a chunk's steps, and for the checkpoints, unless the carry is large
MIN_SLOTS, MAX_SLOTS = 40, 1032  # no power of two, or the stacks of a batch would share cache sets


def fits_budget(size: Dim) -> bool:
    """A trace of `jit` with symbolic sizes only holds for those that give the same answer."""
    size = find_worst(size, 0, find_bounded(size))
    if (
        all(name.example is not None for name in names_in(size))
        and (answer := at_most(size, BUDGET_BYTES)) is not None
    ):
        return answer
    return size_hint(size) <= BUDGET_BYTES


def row(stack: Node, index: Node) -> Node:
    return gather(stack, [index], [0])


def with_row(stack: Node, index: Node, value: Node) -> Node:
    return scatter(stack, value, [index], [0])


def _count_slots(size: Dim, least: int) -> Dim:
    return larger(smaller(STACK_BYTES // larger(size, 1), MAX_SLOTS), least)


class Tape:
    """For a loop with this `step` and these `fixed` inputs. `loop` makes a `while` loop."""

    def __init__(self, step: Reversal, fixed: Nodes, loop: MakeLoop) -> None:
        self.step, self._fixed, self._loop = step, fixed, loop
        self.bytes = count_bytes(step.saved)

    def record(
        self, init: Nodes, room: Dim, test: Test, free: Iterable[Node] = (), wraps: bool = False
    ) -> tuple[Node, Nodes, Nodes]:
        """Run the loop. Gives its number of steps, the last carry and the stacks.

        If it `wraps`, it may outrun its `room`, and then the stacks hold its last chunk.
        """
        stacks = [blank((room, *shape), dtype) for shape, dtype in self.step.saved]
        return self._fill(stacks, init, test, free, wraps)

    def _fill(
        self, stacks: Nodes, init: Nodes, test: Test, free: Iterable[Node], wraps: bool = False
    ) -> tuple[Node, Nodes, Nodes]:
        carried = len(init)

        def run_step(state: Nodes) -> Nodes:
            (count,), carry, stacks = cut(state, 1, carried)
            carry, saved = cut(self.step.forward.apply(*carry, *self._fixed), carried)
            place = remainder(count, stacks[0].shape[0]) if wraps else count
            return [add(count, 1), *carry, *map(with_row, stacks, [place] * len(saved), saved)]

        start, free = [constant(0, int64), *init, *stacks], [*self._fixed, *free]
        ended = self._loop(lambda x: test(x[0], x[1 : 1 + carried]), run_step, start, free)
        (count,), final, stacks = cut(ended, 1, carried)
        return count, final, stacks

    def count_chunk(self, init: Nodes) -> Dim:
        """Its steps. It saves several carries' worth, so that checkpoints cost little beside it."""
        size = count_bytes(types_of(init))
        return larger(_count_slots(self.bytes, 1), 4 * size // larger(self.bytes, 1))

    def unwind(
        self, count: Node, final: Nodes, stacks: Nodes, state: Nodes, varied: Mask
    ) -> tuple[dict[int, Node], Nodes]:
        """The backward pass over what was recorded. `state` is the cotangents, and the totals."""
        (program, given), restored = self.step.backward(varied), self.step.restored

        def run_step(nodes: Nodes) -> Nodes:
            (left,), finals, cotangents, totals = cut(nodes, 1, sum(restored), sum(varied))
            left, seeds = subtract(left, 1), select_masked(cotangents, select_masked(given, varied))
            saved = (row(stack, left) for stack in stacks)
            return [left, *program.apply(*self._fixed, *finals, *saved, *seeds, *totals)]

        start = [count, *select_masked(final, restored), *state]
        ended = self._loop(lambda x: less(0, x[0]), run_step, start, [*self._fixed, *stacks])
        _, earlier, state = cut(ended, 1, sum(restored))
        return dict(zip(select_masked(range(len(final)), restored), earlier, strict=True)), state

    def unwind_in_chunks(
        self,
        body: Program,
        init: Nodes,
        trips: Node,
        state: Nodes,
        varied: Mask,
        saved: Nodes,
    ) -> Nodes:
        """The backward pass in bounded memory: each chunk is recorded and unwound, last first.

        A stack holds checkpoints, each with its chunk's number. To reach a later chunk, run the
        loop on from the top one, and push each chunk's carry if all fit, or else the middle one.
        `saved` has the stacks of the last chunk, which the forward pass kept.
        """
        size, fixed, loop = count_bytes(types_of(init)), self._fixed, self._loop
        length = self.count_chunk(init)
        highest = floor_divide(subtract(trips, 1), length)
        slots, zero = _count_slots(size, MIN_SLOTS), constant(0, int64)
        stacks = [blank((slots, *x.shape), x.dtype) for x in (zero, *init)]

        def advance(memory: Nodes, goal: Node) -> Nodes:
            top, *stacks = memory
            chunk, *carry = [row(stack, top) for stack in stacks]
            gap = subtract(goal, chunk)
            gap = where(less(add(top, gap), slots), 1, right_shift(add(gap, 1), 1))
            _, *carry = loop(
                lambda at: less(0, at[0]),
                lambda at: [subtract(at[0], 1), *body.apply(*at[1:], *fixed)],
                [multiply(gap, length), *carry],
                fixed,
            )
            top = add(top, 1)
            return [top, *map(with_row, stacks, [top] * len(stacks), [add(chunk, gap), *carry])]

        def retreat(nodes: Nodes) -> Nodes:
            (goal, top), filled, kept, state = cut(nodes, 2, len(stacks), len(saved))
            is_kept = equal(goal, highest)
            wanted = where(is_kept, 0, goal)
            filled = list(map(with_row, filled, [zero] * len(filled), [zero, *init]))
            top, *filled = loop(
                lambda x: less(row(x[1], x[0]), wanted),
                lambda x: advance(x, wanted),
                [top, *filled],
                [wanted, *fixed],
            )
            steps = minimum(subtract(trips, multiply(goal, length)), length)
            carry, again = [row(stack, top) for stack in filled[1:]], where(is_kept, 0, steps)
            _, final, kept = self._fill(kept, carry, lambda count, _: less(count, again), [again])
            state = self.unwind(steps, final, kept, state, varied)[1]
            return [
                subtract(goal, 1),
                where(is_kept, top, subtract(top, 1)),
                *filled,
                *kept,
                *state,
            ]

        start, free = [highest, zero, *stacks, *saved, *state], [trips, highest, *init, *fixed]
        return (
            loop(lambda x: less_equal(0, x[0]), retreat, start, free)[-len(state) :]
            if state
            else []
        )
