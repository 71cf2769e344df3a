"""From a nest to the dispatches that compute it on a GPU."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

from pullback._codegen.gpu import attention, gemm, reduction, scatter, sort
from pullback._codegen.gpu.dispatch import ROUND, Dispatch, Grid, Limits, dispatch
from pullback._codegen.spec import Arguments, Check
from pullback._codegen.workgroups import THREADS
from pullback._ir.sizes import Dim, ceiling, defer, row_major, size_hint
from pullback._loops.blocks import in_two_steps
from pullback._loops.coalesce import regrouped
from pullback._loops.heuristics.contraction import Axes, matmul_axes
from pullback._loops.ir import ADDRESSED, ATTENTION_LOOPS, Access, Buffer, Nest, Op
from pullback._support.dtypes import int64

MAX_PIECES = 1024
MIN_TERMS, MAX_TERMS = 32, 4096  # for one thread; longer sums drift, and keep the GPU waiting
STRETCH = 4096  # steps of one thread, in one launch


def _pieces(terms: int, team: int, threads: int) -> int:
    """Into how many to cut a long sum that has only so many threads."""
    wanted = max(ceiling(reduction.BUSY * 4, threads), ceiling(terms, team * MAX_TERMS))
    return int(min(wanted, ceiling(terms, team * MIN_TERMS), MAX_PIECES))


def _terms(nest: Nest) -> Dim:
    return math.prod(n for n, reduced in zip(nest.extents, nest.reduced, strict=True) if reduced)


def _has_few_long_lines(nest: Nest) -> bool:
    long = type(terms := _terms(nest)) is not int or terms >= 2 * THREADS * MIN_TERMS
    return long and size_hint(nest.parallel_size) < 32


def _in_pieces(
    nest: Nest, pieces: Dim, ops: Iterable[int], partials: Collection[Buffer] = ()
) -> Nest:
    """These ops, in one more loop, along which only the `partials` move."""

    def change(op: Op) -> Op:
        if op.kind not in ADDRESSED:
            return op
        step = nest.parallel_size if op.detail.buffer in partials else 0
        return op._replace(detail=op.detail._replace(strides=(step, *op.detail.strides)))

    nest.copy_into(wider := Nest([pieces, *nest.extents], [False, *nest.reduced]), ops, change)
    return wider


class Scheduler:
    """`checks` collects the index checks of the whole plan."""

    def __init__(self, limits: Limits, checks: list[Check]) -> None:
        self.limits, self.checks = limits, checks

    def __call__(self, nest: Nest) -> list[Dispatch]:
        if nest.of_kind("attend"):
            return self._attention(nest)
        if nest.of_kind("sort"):
            return [self._sort(nest)]
        if op := scatter.combiner(nest):
            return [self._scatter(nest, scatter.is_atomic(op, self.limits.atomic_bytes))]
        if nest.contracts and (axes := matmul_axes(merged := regrouped(nest))):
            return self._product(merged, axes)
        return self._general(nest)

    def _one(
        self, nest: Nest, writer: type[Grid], schedule: Callable[[Arguments], Any], groups: Dim
    ) -> Dispatch:
        return dispatch(nest, writer, schedule, groups, self.limits, self.checks)

    def _general(self, nest: Nest, may_cut: bool = True) -> list[Dispatch]:
        plan = reduction.choose_teams(nest)
        if may_cut and nest.of_kind("running") and _has_few_long_lines(nest):
            return self._running(nest)

        def one(nest: Nest, schedule: Callable[[Arguments], Any]) -> Dispatch:
            writer = reduction.Running if nest.of_kind("running") else reduction.Reduction
            return self._one(
                nest, writer, schedule, ceiling(nest.parallel_size * plan.size, THREADS)
            )

        if may_cut and (cut := self._cut(nest, plan.size, nest.parallel_size * plan.size)):
            first, share, rest = cut
            return [one(first, lambda xs: plan._replace(share=xs.fact(share))), *rest]
        return [one(nest, lambda _: plan)]

    def _running(self, nest: Nest) -> list[Dispatch]:
        """The total of each piece of a line, the running sum of those, and then the pieces."""
        (op,) = nest.of_kind("running")
        lines, threads = nest.parallel_size, nest.parallel_size * THREADS
        pieces = defer(_pieces, terms := _terms(nest), THREADS, threads)
        totals, sums = (Buffer(pieces * lines, op.dtype) for _ in range(2))
        sides = [1 if reduced else n for n, reduced in zip(nest.extents, nest.reduced, strict=True)]
        steps = zip(row_major(tuple(sides)), nest.reduced, strict=True)
        strides = (lines, *(0 if reduced else step for step, reduced in steps))
        first = _in_pieces(nest, pieces, nest.needed(op.args))
        total = first.add("reduce", op.dtype, [len(first.ops) - 1], op.detail)
        first.add("store", op.dtype, [total], Access(totals, 0, strides))
        second = Nest([pieces, lines], [True, False])
        term = second.add("load", op.dtype, (), Access(totals, 0, (lines, 1)))
        running = second.add("running", op.dtype, [term], op.detail)
        second.add("store", op.dtype, [running], Access(sums, 0, (lines, 1)))
        second.sources |= nest.sources
        third = _in_pieces(nest, pieces, range(len(nest.ops)))
        earlier = third.add("load", op.dtype, (), Access(sums, -lines, strides))

        def schedule(arguments: Arguments) -> reduction.Teams:
            share = arguments.fact(defer(ceiling, terms, pieces))
            return reduction.Teams(THREADS, True, share, earlier)

        return [
            self._one(first, reduction.Reduction, schedule, pieces * lines),
            *self._general(second, may_cut=False),
            self._one(third, reduction.Running, schedule, pieces * lines),
        ]

    def _product(self, nest: Nest, axes: Axes) -> list[Dispatch]:
        plan = gemm.choose_tiles(nest, axes)
        count = gemm.count_tiles(nest, plan)
        if cut := self._cut(nest, 4, count * THREADS):
            first, share, rest = cut
            moved = matmul_axes(first)
            assert moved

            def schedule(arguments: Arguments) -> gemm.Tiles:
                return plan._replace(axes=moved, share=arguments.fact(share))

            return [self._one(first, gemm.Product, schedule, count * first.extents[0]), *rest]
        return [self._one(nest, gemm.Product, lambda _: plan, count)]

    def _cut(self, nest: Nest, team: int, threads: Dim) -> tuple[Nest, Dim, list[Dispatch]] | None:
        """A nest whose first loop runs over pieces of the reduced ones, the length of a piece, and
        what puts the pieces together. None if there are threads enough without that.
        """
        terms = _terms(nest)
        if not nest.of_kind("reduce"):
            return None
        if type(terms) is int:
            if _pieces(terms, team, size_hint(threads)) < (4 if terms < team * MAX_TERMS else 2):
                return None
        elif size_hint(threads) >= reduction.BUSY:
            return None
        pieces = defer(_pieces, terms, team, threads)
        (first, _, partials), second = in_two_steps(nest, 0, pieces)
        wider = _in_pieces(first, pieces, range(len(first.ops)), partials)
        return wider, defer(ceiling, terms, pieces), self._general(second, may_cut=False)

    def _scatter(self, nest: Nest, atomic: bool) -> Dispatch:
        if atomic:
            return self._one(nest, scatter.Atomic, lambda _: None, ceiling(nest.size, THREADS))
        one = self._one(nest, scatter.InTurn, lambda xs: (STRETCH, xs.place(ROUND)), 1)
        return one._replace(rounds=ceiling(nest.size, STRETCH))

    def _sort(self, nest: Nest) -> Dispatch:
        def schedule(arguments: Arguments) -> sort.Merges:
            return sort.Merges(
                arguments.place(Buffer(4 * nest.size, int64)), arguments.place(ROUND)
            )

        one = self._one(nest, sort.Sort, schedule, ceiling(nest.size, THREADS))
        return one._replace(rounds=defer(sort.rounds, nest.extents[nest.reduced.index(True)]))

    def _attention(self, nest: Nest) -> list[Dispatch]:
        *stack, m, n, d, e = nest.extents

        def one(writer: type[Grid], owns_keys: bool) -> Dispatch:
            groups = math.prod(stack) * ceiling(n if owns_keys else m, attention.SIDE)
            return self._one(nest, writer, lambda _: attention.Squares(owns_keys, (d, e)), groups)

        if not nest.reduced[-ATTENTION_LOOPS]:
            return [one(attention.Forward, False)]
        wanted = {nest.ops[op.args[-1]].detail > 0 for op in nest.of_kind("store")}
        return [one(attention.Backward, owns_keys) for owns_keys in sorted(wanted)]
