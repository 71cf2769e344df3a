"""From a nest to the dispatches that compute it on a GPU."""

import math
from collections.abc import Callable
from typing import Any

from pullback._codegen.gpu import attention, gemm, reduction, scatter, sort
from pullback._codegen.gpu.bindings import fit_bindings
from pullback._codegen.gpu.custom_kernel import dispatch_ordered
from pullback._codegen.gpu.dispatch import ROUND, Dispatch, Grid, dispatch
from pullback._codegen.spec import Arguments
from pullback._codegen.workgroups import THREADS
from pullback._ir.loop_ops import ADDRESSED, ATTEND, REDUCE, SCAN, SORT, STORE, Bounds, Op
from pullback._ir.sizes import Dim, ceiling, defer, size_hint
from pullback._loops import tuning
from pullback._loops.coalesce import arrange_loops
from pullback._loops.heuristics.contraction import Axes, find_gemm
from pullback._loops.ir import ATTENTION_LOOPS, Buffer, Nest, OrderedNest
from pullback._loops.machine import Machine
from pullback._loops.privatize import Privatized, split_reduction, split_scan
from pullback._loops.stages import check_stages
from pullback._support.dtypes import int64


def _count_pieces(terms: int, team: int, threads: int) -> int:
    """Into how many to cut a long sum that has only so many threads."""
    least, most = tuning.GPU_TERMS
    wanted = max(ceiling(tuning.GPU_THREADS * 4, threads), ceiling(terms, team * most))
    return int(min(wanted, ceiling(terms, team * least), tuning.GPU_PARTIALS))


def _count_terms(nest: Nest) -> Dim:
    return math.prod(n for n, reduced in zip(nest.extents, nest.reduced, strict=True) if reduced)


def _has_few_long_lines(nest: Nest) -> bool:
    long = (
        type(terms := _count_terms(nest)) is not int or terms >= 2 * THREADS * tuning.GPU_TERMS[0]
    )
    return long and size_hint(nest.parallel_size) < 32


def _add_piece_loop(privatized: Privatized, pieces: Dim) -> Nest:
    """With one more loop, over the pieces, along which only the partial results move."""
    nest, partials = privatized

    def change(op: Op) -> Op:
        if op.opcode not in ADDRESSED:
            return op
        step = nest.parallel_size if op.attr.buffer in partials else 0
        return op._replace(attr=op.attr._replace(strides=(step, *op.attr.strides)))

    wider = Nest([pieces, *nest.extents], [False, *nest.reduced])
    nest.copy_into(wider, range(len(nest.ops)), change)
    return wider


class GpuScheduler:
    """`checks` collects the index checks of the whole plan."""

    def __init__(self, machine: Machine, checks: list[Bounds]) -> None:
        self.machine, self.checks = machine, checks

    def __call__(self, nest: Nest) -> list[Dispatch]:
        dispatches, most = self._choose(nest), self.machine.max_buffers
        check_stages(one.nest for one in dispatches)
        assert most
        return [x for one in dispatches for x in fit_bindings(one, most, self._general)]

    def _choose(self, nest: Nest) -> list[Dispatch]:
        if isinstance(nest, OrderedNest):
            return [dispatch_ordered(nest, self.machine, self.checks)]
        if nest.find(ATTEND):
            return self._attention(nest)
        if nest.find(SORT):
            return [self._sort(nest)]
        if op := scatter.find_colliding_store(nest):
            return [self._scatter(nest, scatter.is_atomic(op, self.machine.atomic_bytes))]
        if nest.is_contraction and (axes := find_gemm(merged := arrange_loops(nest))):
            return self._matmul(merged, axes)
        return self._general(nest)

    def _one(
        self, nest: Nest, writer: type[Grid], schedule: Callable[[Arguments], Any], groups: Dim
    ) -> Dispatch:
        return dispatch(nest, writer, schedule, groups, self.machine, self.checks)

    def _general(self, nest: Nest, may_cut: bool = True) -> list[Dispatch]:
        plan = reduction.choose_cooperation(nest)
        if may_cut and nest.find(SCAN) and _has_few_long_lines(nest):
            return self._scan(nest)

        def one(nest: Nest, schedule: Callable[[Arguments], Any]) -> Dispatch:
            writer = reduction.WorkgroupScan if nest.find(SCAN) else reduction.WorkgroupReduction
            return self._one(
                nest, writer, schedule, ceiling(nest.parallel_size * plan.size, THREADS)
            )

        if may_cut and (cut := self._cut(nest, plan.size, nest.parallel_size * plan.size)):
            first, share, rest = cut
            return [one(first, lambda xs: plan._replace(share=xs.constant(share))), *rest]
        return [one(nest, lambda _: plan)]

    def _scan(self, nest: Nest) -> list[Dispatch]:
        """The total of each piece of a line, the running sum of those, and then the pieces."""
        lines = nest.parallel_size
        pieces = defer(_count_pieces, terms := _count_terms(nest), THREADS, lines * THREADS)
        totals, carries, scans = split_scan(nest, pieces)

        def schedule(arguments: Arguments) -> reduction.Cooperation:
            return reduction.Cooperation(
                THREADS, True, arguments.constant(defer(ceiling, terms, pieces))
            )

        return [
            self._one(
                _add_piece_loop(totals, pieces),
                reduction.WorkgroupReduction,
                schedule,
                pieces * lines,
            ),
            *self._general(carries, may_cut=False),
            self._one(
                _add_piece_loop(scans, pieces), reduction.WorkgroupScan, schedule, pieces * lines
            ),
        ]

    def _matmul(self, nest: Nest, axes: Axes) -> list[Dispatch]:
        plan = gemm.choose_tiles(nest, axes)
        count = gemm.count_tiles(nest, plan)
        if cut := self._cut(nest, 4, count * THREADS):
            first, share, rest = cut
            moved = find_gemm(first)
            assert moved

            def schedule(arguments: Arguments) -> gemm.SharedTiles:
                return plan._replace(axes=moved, share=arguments.constant(share))

            return [self._one(first, gemm.TiledMatmul, schedule, count * first.extents[0]), *rest]
        return [self._one(nest, gemm.TiledMatmul, lambda _: plan, count)]

    def _cut(self, nest: Nest, team: int, threads: Dim) -> tuple[Nest, Dim, list[Dispatch]] | None:
        """A nest whose first loop runs over pieces of the reduced ones, the length of a piece, and
        what puts the pieces together. None if there are threads enough without that.
        """
        terms = _count_terms(nest)
        if not nest.find(REDUCE):
            return None
        if type(terms) is int:
            if _count_pieces(terms, team, size_hint(threads)) < (
                4 if terms < team * tuning.GPU_TERMS[1] else 2
            ):
                return None
        elif size_hint(threads) >= tuning.GPU_THREADS:
            return None
        pieces = defer(_count_pieces, terms, team, threads)
        first, second = split_reduction(nest, pieces)
        wider = _add_piece_loop(first, pieces)
        return wider, defer(ceiling, terms, pieces), self._general(second, may_cut=False)

    def _scatter(self, nest: Nest, atomic: bool) -> Dispatch:
        if atomic:
            return self._one(
                nest, scatter.AtomicScatter, lambda _: None, ceiling(nest.size, THREADS)
            )
        one = self._one(
            nest, scatter.SerialScatter, lambda xs: (tuning.GPU_TERMS[1], xs.dynamic(ROUND)), 1
        )
        return one._replace(rounds=ceiling(nest.size, tuning.GPU_TERMS[1]))

    def _sort(self, nest: Nest) -> Dispatch:
        def schedule(arguments: Arguments) -> sort.Merges:
            return sort.Merges(
                arguments.dynamic(Buffer(4 * nest.size, int64)),
                arguments.dynamic(ROUND),
                arguments.constant(nest.find(SORT)[0].attr.count),
            )

        one = self._one(nest, sort.RankSort, schedule, ceiling(nest.size, THREADS))
        return one._replace(rounds=defer(sort.count_rounds, nest.extents[nest.reduced.index(True)]))

    def _attention(self, nest: Nest) -> list[Dispatch]:
        *stack, m, n, d, e = nest.extents

        def one(writer: type[Grid], owns_keys: bool) -> Dispatch:
            groups = math.prod(stack) * ceiling(n if owns_keys else m, attention.SIDE)
            return self._one(nest, writer, lambda _: attention.Squares(owns_keys, (d, e)), groups)

        if not nest.reduced[-ATTENTION_LOOPS]:
            return [one(attention.Forward, False)]
        wanted = {nest.ops[op.args[-1]].attr > 0 for op in nest.find(STORE)}
        return [one(attention.Backward, owns_keys) for owns_keys in sorted(wanted)]
