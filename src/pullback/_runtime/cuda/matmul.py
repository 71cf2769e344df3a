"""Large contractions through cuBLAS. What was fused after one runs as a kernel of its own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from pullback._ir.loop_ops import APPLY, DOT, LOAD, REDUCE, STORE, Access, Op
from pullback._ir.shapes import row_major
from pullback._ir.sizes import Dim, size_hint, surely_at_most
from pullback._loops import tuning
from pullback._loops.coalesce import arrange_loops
from pullback._loops.heuristics.contraction import find_gemm, find_operands
from pullback._loops.ir import Buffer, Nest
from pullback._runtime.cuda.libraries import Handles, LibraryEnum, call, scalar, type_code
from pullback._runtime.gpu.device import DeviceBuffer, LibraryCall
from pullback._support.dtypes import KIND, DType, float32, real_of
from pullback._support.options import options

Groups = Sequence[Sequence[int]]  # the loops over a stack, its rows and its columns


class _Matrices(NamedTuple):
    buffer: Buffer
    offset: Dim
    by_rows: bool
    leading: Dim  # from one row to the next if `by_rows`, or else from one column
    stride: Dim  # from one matrix to the next


def _matrices(nest: Nest, access: Access, groups: Groups) -> _Matrices | None:
    """None unless cuBLAS can take them where they lie."""
    strides, extents = access.strides, nest.extents
    pairs = (pair for group in groups for pair in pairwise(group))
    if access.scales or any(strides[i] != strides[j] * extents[j] for i, j in pairs):
        return None
    stride, down, across = (strides[group[-1]] if group else 0 for group in groups)
    _, rows, columns = (math.prod(extents[axis] for axis in group) for group in groups)
    for by_rows, step, count, leading in (
        (True, across, columns, down),
        (False, down, rows, across),
    ):
        if step == 1 and surely_at_most(count, leading) and surely_at_most(0, stride):
            return _Matrices(access.buffer.home, access.offset, by_rows, leading, stride)
    return None


def _scratch(nest: Nest, groups: Groups, dtype: DType) -> Access:
    axes = [axis for group in groups for axis in group]
    shape = tuple(nest.extents[axis] for axis in axes)
    steps = dict(zip(axes, row_major(shape), strict=True))
    strides = tuple(steps.get(axis, 0) for axis in range(len(nest.extents)))
    return Access(Buffer(math.prod(shape), dtype), 0, strides)


def _over(nest: Nest, groups: Groups) -> Nest:
    """A nest that reduces nothing, in just these loops."""
    axes = [axis for group in groups for axis in group]
    extents = [nest.extents[axis] for axis in axes]
    return nest.reindex(extents, [False] * len(axes), lambda xs: (xs[a] for a in axes)).coalesce()


def _packing(nest: Nest, at: int, groups: Groups, target: Access) -> Nest:
    new = Nest(nest.extents, nest.reduced)
    value = nest.copy_into(new, nest.closure([at]))[at]
    new.add(STORE, nest.ops[at].dtype, [value], target)
    return _over(new, groups)


def _epilogue(nest: Nest, groups: Groups, totals: Access) -> Nest:
    def change(op: Op) -> Op:
        return Op(LOAD, op.dtype, (), totals) if op.opcode is REDUCE else op

    nest.copy_into(new := Nest(nest.extents, nest.reduced), nest.phases()[1], change)
    return _over(new, [sorted(axis for group in groups for axis in group)])


def _direct(nest: Nest, groups: Groups, stored: DType) -> _Matrices | None:
    """Where the product goes, if nothing is done to it but to round it to the operands' type."""
    _, *between, store = (nest.ops[at] for at in nest.phases()[1])
    rounds = [(op.opcode, op.dtype) for op in between] == [(APPLY, stored)]
    if between and not (rounds and between[0].applies("convert")):
        return None
    return _matrices(nest, store.attr, groups)


def _summary(nest: Nest, a: Buffer, b: Buffer, result: Buffer) -> Nest:
    """What cuBLAS reads and writes, for reports. It is never run."""
    new, still = Nest(nest.extents, nest.reduced), (0,) * len(nest.extents)
    loads = [new.add(LOAD, x.dtype, (), Access(x, 0, still)) for x in (a, b)]
    total = new.add(REDUCE, result.dtype, loads, DOT)
    new.add(STORE, result.dtype, [total], Access(result, 0, still))
    new.sources |= nest.sources
    return new


def steps(
    nest: Nest, schedule: Callable[[Nest], list[Any]], handles: Handles, halves: Sequence[DType]
) -> list[Any] | None:
    """`halves` are the types that the GPU's tensor cores take."""
    if not nest.is_contraction or size_hint(nest.size) < tuning.MIN_CUBLAS:
        return None
    (dot, *others), found = nest.find(REDUCE), find_operands(nest)
    if (
        others
        or not found
        or not dot.attr.fused
        or KIND[dot.dtype] not in "fc"
        or not find_gemm(arrange_loops(nest))
    ):
        return None
    if any(map(nest.is_inner, nest.find(STORE))):
        return None
    loads, (of_a, of_b) = found[:2], (nest.varies_along()[at] for at in found[:2])
    stack, m, n, k = groups = [list[int]() for _ in range(4)]
    for axis, reduced in enumerate(nest.reduced):
        own = stack if (axis in of_a) == (axis in of_b) else m if axis in of_a else n
        (k if reduced else own).append(axis)
    if not m or not n:
        return None
    stored = nest.ops[loads[0]].dtype
    if not (stored is nest.ops[loads[1]].dtype and stored in halves and dot.dtype is float32):
        stored = dot.dtype
    before, after, sides = list[Nest](), list[Nest](), []
    for at, own_groups in zip(loads, ([stack, m, k], [stack, k, n]), strict=True):
        load = nest.ops[at]
        if load.dtype is not stored or not (side := _matrices(nest, load.attr, own_groups)):
            packed = _scratch(nest, own_groups, stored)
            if not surely_at_most(packed.buffer.size, load.attr.buffer.size):
                return None  # a convolution's windows would take many times their memory
            cast = (arg for arg in dot.args if nest.ops[arg].args == (at,))
            before.append(
                _packing(nest, at if load.dtype is stored else next(cast), own_groups, packed)
            )
            side = _matrices(nest, packed, own_groups)
        sides.append(side)
    if not (result := _direct(nest, groups[:3], stored)):
        totals = _scratch(nest, groups[:3], dot.dtype)
        result = _matrices(nest, totals, groups[:3])
        after.append(_epilogue(nest, groups[:3], totals))
    matrices = [x for x in (*sides, result) if x]
    sizes = tuple(math.prod(nest.extents[axis] for axis in group) for group in groups)
    types = stored, matrices[2].buffer.dtype, dot.dtype
    gemm = LibraryCall(
        _summary(nest, *(x.buffer for x in matrices)),
        [x.buffer for x in matrices],
        [sizes, *(tuple(x[1:]) for x in matrices)],
        partial(_gemm, handles, *types),
    )
    return [
        *(step for each in before for step in schedule(each)),
        gemm,
        *(step for each in after for step in schedule(each)),
    ]


def _gemm(
    handles: Handles,
    stored: DType,
    result: DType,
    wide: DType,
    blocks: list[DeviceBuffer],
    constants: Any,
) -> None:
    """cuBLAS goes by columns. For a result that goes by rows, it finds the transposed product."""
    (count, m, n, k), *layouts = constants
    transposed = layouts[2][1]
    flips = [layout[1] != transposed for layout in layouts[:2]]
    matrices = zip(blocks, (stored, stored, result), layouts, strict=True)
    a, b, c = (
        (block.handle + offset * dtype.itemsize, type_code(dtype), leading, stride)
        for block, dtype, (offset, _, leading, stride) in matrices
    )
    if transposed:
        a, b, m, n, flips = b, a, n, m, flips[::-1]
    compute = (
        LibraryEnum.CUBLAS_COMPUTE_32F
        if real_of(wide) is float32
        else LibraryEnum.CUBLAS_COMPUTE_64F
    )
    if options.tf32 and real_of(stored) is float32:
        compute = LibraryEnum.CUBLAS_COMPUTE_32F_FAST_TF32
    operations = (LibraryEnum.CUBLAS_OP_T if flip else LibraryEnum.CUBLAS_OP_N for flip in flips)
    terms = scalar(1, wide), *a, *b, scalar(0, wide), *c
    how = count, compute, LibraryEnum.CUBLAS_GEMM_DEFAULT
    call("cublasGemmStridedBatchedEx_64", handles.blas, *operations, m, n, k, *terms, *how)
