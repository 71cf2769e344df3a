"""Cutting a reduction or a scan into blocks, each with a partial result of its own."""

from typing import NamedTuple

import numpy as np

from pullback._ir.loop_ops import (
    APPLY,
    CONST,
    INDEX,
    LOAD,
    REDUCE,
    SCAN,
    STORE,
    Access,
    Combiner,
    Function,
    Op,
)
from pullback._ir.shapes import row_major
from pullback._ir.sizes import Dim, Shape
from pullback._loops.ir import Buffer, Nest
from pullback._primitives.arithmetic import add, less, maximum, minimum, multiply, where
from pullback._primitives.reductions import identity
from pullback._support.dtypes import bool_, int64

_COMBINERS = {op.name: op for op in (add, multiply, maximum, minimum)}


class Privatized(NamedTuple):
    """A nest that runs on each block. Its `partials` move on by one set of results for each."""

    nest: Nest
    partials: frozenset[Buffer]


def _result_strides(nest: Nest) -> Shape:
    sides = [1 if reduced else n for n, reduced in zip(nest.extents, nest.reduced, strict=True)]
    pairs = zip(row_major(tuple(sides)), nest.reduced, strict=True)
    return tuple(0 if reduced else step for step, reduced in pairs)


def split_reduction(nest: Nest, blocks: Dim) -> tuple[Privatized, Nest]:
    """A nest that reduces each block by itself, and one that reduces the blocks' results."""
    parallel = [a for a, reduced in enumerate(nest.reduced) if not reduced]
    strides, first = _result_strides(nest), nest.prune(nest.is_inner)  # a new nest, as it reduces
    second = Nest([blocks, *(nest.extents[a] for a in parallel)], [True] + [False] * len(parallel))
    epilogue = nest.phases()[1]
    reductions = [at for at in epilogue if nest.ops[at].opcode is REDUCE]
    partials = [Buffer(blocks * nest.parallel_size, nest.ops[at].dtype) for at in reductions]
    for at, partial in zip(reductions, partials, strict=True):
        new = nest.copy_into(first, nest.closure([at], through_reductions=True))
        first.add(STORE, partial.dtype, [new[at]], Access(partial, 0, strides))
    waiting = iter(partials)

    def change(op: Op) -> Op:
        if op.opcode is REDUCE:
            access = Access(next(waiting), 0, (nest.parallel_size, *(strides[a] for a in parallel)))
            term = second.add(LOAD, op.dtype, (), access)
            return Op(REDUCE, op.dtype, (term,), Combiner(op.attr.function))
        if isinstance(op.attr, Access):
            kept = (0, *(op.attr.strides[a] for a in parallel))
            return op._replace(attr=op.attr._replace(strides=kept))
        return op

    nest.copy_into(second, epilogue, change)
    return Privatized(first, frozenset(partials)), second.coalesce()


def split_scan(nest: Nest, blocks: Dim) -> tuple[Privatized, Nest, Privatized]:
    """Nests for the total of each block, for what comes before each, and for the blocks' scans."""
    (scan,), strides, lines = nest.find(SCAN), _result_strides(nest), nest.parallel_size
    totals, carries = (Buffer(blocks * lines, scan.dtype) for _ in range(2))
    first, third = (Nest(nest.extents, nest.reduced) for _ in range(2))
    term = nest.copy_into(first, nest.closure(scan.args))[scan.args[0]]
    total = first.add(REDUCE, scan.dtype, [term], scan.attr)
    first.add(STORE, scan.dtype, [total], Access(totals, 0, strides))

    def change(op: Op) -> Op:
        if op.opcode is not SCAN:
            return op
        carry = third.add(LOAD, op.dtype, (), Access(carries, 0, strides))
        combine = _COMBINERS[op.attr.function]
        return Op(APPLY, op.dtype, (carry, third.add(*op)), Function(combine))

    nest.copy_into(third, range(len(nest.ops)), change)
    second = _scan_exclusively(totals, carries, scan, (blocks, lines))
    second.inherit(nest)
    return Privatized(first, frozenset([totals])), second, Privatized(third, frozenset([carries]))


def _scan_exclusively(source: Buffer, target: Buffer, scan: Op, extents: Shape) -> Nest:
    nest, dtype, strides = Nest(extents, [True, False]), scan.dtype, (extents[1], 1)
    zero = nest.add(CONST, int64, (), bytes(8))
    number = nest.add(INDEX, int64, (), Access(None, 0, (1, 0)))
    follows = nest.add(APPLY, bool_, (zero, number), Function(less))
    before = nest.add(LOAD, dtype, [follows], Access(source, -extents[1], strides, predicated=True))
    neutral = np.array(identity(_COMBINERS[scan.attr.function], dtype), dtype)
    first = nest.add(CONST, dtype, (), neutral.tobytes())
    term = nest.add(APPLY, dtype, (follows, before, first), Function(where))
    nest.add(STORE, dtype, [nest.add(SCAN, dtype, [term], scan.attr)], Access(target, 0, strides))
    return nest.coalesce()
