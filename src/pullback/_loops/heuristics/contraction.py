"""Recognising a contraction, and which code suits it: GEMM, GEMV or plain loops."""

import math
from collections.abc import Sized
from typing import NamedTuple

from pullback._ir.loop_ops import LOAD, REDUCE, Combiner, Op
from pullback._ir.sizes import size_hint
from pullback._loops import tuning
from pullback._loops.ir import Nest, memoize
from pullback._support.dtypes import KIND, DType, part_count


class Axes(NamedTuple):
    """Of `C[m, n] = sum(A[m, k] * B[k, n])`."""

    m: int  # -1 if A has a single row
    n: int
    k: int
    a: int  # the ops that load A and B
    b: int
    dtype: DType  # of the arithmetic; an operand may be stored in a narrower one


def list_stack_loops(extents: Sized, axes: Axes) -> list[int]:
    """The loops over several matmuls."""
    return [axis for axis in range(len(extents)) if axis not in axes[:3]]


def _find_load(nest: Nest, at: int) -> int:
    """The operand before it is widened or conjugated."""
    return nest.ops[at].args[0] if nest.ops[at].applies("convert", "conj") else at


def find_operands(nest: Nest) -> tuple[int, int, DType] | None:
    """The ops that load A and B, and the type, if the nest is a plain contraction."""
    dots = [op for op in nest.find(REDUCE) if len(op.args) == 2]
    parallel = [axis for axis, reduced in enumerate(nest.reduced) if not reduced]
    if not dots or not parallel or dots[0].dtype.itemsize < 4:
        return None
    varies = nest.varies_along()
    loads = (_find_load(nest, arg) for arg in dots[0].args)
    a, b = sorted(loads, key=lambda arg: parallel[-1] in varies[arg])
    loaded = nest.ops[a].opcode is nest.ops[b].opcode is LOAD
    return (a, b, dots[0].dtype) if loaded and parallel[-1] not in varies[a] else None


def measure_sides(nest: Nest, a: int, b: int) -> list[int]:
    """How many rows, columns and terms one matmul has."""
    of_a, of_b = (nest.ops[at].attr.strides for at in (a, b))
    sides = [1, 1, 1]
    for axis, extent in enumerate(nest.extents):
        if nest.reduced[axis] or not (of_a[axis] and of_b[axis]):
            sides[2 if nest.reduced[axis] else bool(of_b[axis])] *= size_hint(extent)
    return sides


def as_contraction(nest: Nest) -> Nest:
    """A sum of products, as a contraction if it is a matmul. Each product is still rounded."""
    (total,) = nest.find(REDUCE)
    product = nest.ops[total.args[0]]
    if total.attr.function != "add" or not product.applies("multiply") or KIND[total.dtype] == "c":
        return nest
    if any(nest.ops[_find_load(nest, arg)].args for arg in product.args):
        return nest

    def change(op: Op) -> Op:
        return op._replace(args=product.args, attr=Combiner("add")) if op == total else op

    nest.copy_into(new := Nest(nest.extents, nest.reduced), range(len(nest.ops)), change)
    if (found := find_operands(new := new.prune())) is None:
        return nest
    sources = (new.ops[at].dtype for at in found[:2])
    widens = all(x is total.dtype or (x.itemsize < 4 and KIND[x] != "b") for x in sources)
    sides = measure_sides(new, *found[:2])
    is_matmul = min(sides) > tuning.SHORT and math.prod(sides) >= tuning.MIN_GEMM
    return new if is_matmul and widens else nest


@memoize
def find_axes(nest: Nest) -> Axes | None:
    if sum(nest.reduced) != 1 or size_hint(nest.size) < tuning.MIN_GEMM:
        return None
    if (found := find_operands(nest)) is None:
        return None
    *others, n = (axis for axis, reduced in enumerate(nest.reduced) if not reduced)
    of_b = nest.varies_along()[found[1]]
    rows = [axis for axis in others if axis not in of_b]
    return Axes(rows[-1] if rows else -1, n, nest.reduced.index(True), *found)


def is_contiguous_in_k(nest: Nest, axes: Axes) -> bool:
    """Whether both operands are contiguous along k. Overlapping windows are so along n too."""
    return all(nest.ops[at].attr.strides[axes.k] == 1 for at in (axes.a, axes.b))


@memoize
def find_gemv(nest: Nest) -> Axes | None:
    """None unless it is a few rows times a matrix, all contiguous along the depth."""
    if (axes := find_axes(nest)) is None:
        return None
    rows, k = 1 if axes.m < 0 else nest.extents[axes.m], nest.extents[axes.k]
    few = size_hint(rows) <= tuning.GEMV_ROWS[0] < size_hint(nest.extents[axes.n])
    deep = type(k) is int and tuning.SHALLOW <= k <= tuning.MAX_DOT
    return (
        axes
        if is_contiguous_in_k(nest, axes) and few and deep and KIND[axes.dtype] == "f"
        else None
    )


@memoize
def find_gemm(nest: Nest) -> Axes | None:
    """None unless it is a contraction that register tiles suit."""
    if (axes := find_axes(nest)) is None or axes.m < 0 or find_gemv(nest):
        return None
    strides, depth = nest.ops[axes.a].attr.strides, size_hint(nest.extents[axes.k])
    if size_hint(nest.extents[axes.n]) * part_count(axes.dtype) <= tuning.SHORT:
        contiguous = strides[axes.k] == 1 and depth >= tuning.SHALLOW  # dot products do better
        return None if contiguous or size_hint(nest.size) < 16 * tuning.MIN_GEMM else axes
    thin = max(depth, size_hint(nest.extents[axes.m])) <= tuning.SHORT  # nothing to reuse
    return None if thin and nest.ops[axes.b].attr.strides[axes.n] == 1 else axes
