"""Recognising a matrix product, and which schedule suits it: tiles, dots or plain loops."""

from collections.abc import Sized
from typing import NamedTuple

from pullback._ir.sizes import Dim, defer, size_hint
from pullback._loops.ir import Nest, remembered
from pullback._support.dtypes import KIND, DType, part_count

NARROW = 4  # with no more columns than this, dot products along contiguous rows beat tiles
DOT_ROWS = 6  # and so they do with no more rows than this
FEW_ROWS = 16  # with no more, a large B is not worth packing
LARGE_OPERAND = 1 << 17  # elements; it does not stay in the second-level cache
LONGEST_DOT = 1 << 14  # a longer one needs its sum cut into chunks, so as not to drift
SMALLEST = 2048  # multiplications; below this, tiles do not repay their set-up
SHALLOW = 32
SMALL_OPERAND_BYTES = 28 << 10  # it stays in the first-level cache


class Axes(NamedTuple):
    m: int
    n: int
    k: int
    a: int  # the ops that load A and B
    b: int
    dtype: DType  # of the arithmetic; an operand may be stored in a narrower one


def stack_axes(extents: Sized, axes: Axes) -> list[int]:
    """The loops over several products."""
    return [axis for axis in range(len(extents)) if axis not in axes[:3]]


def _stored(nest: Nest, at: int) -> int:
    """The operand before it is widened or conjugated."""
    op = nest.ops[at]
    return op.args[0] if op.kind == "apply" and op.detail[0] in ("convert", "conj") else at


def operands(nest: Nest) -> tuple[int, int, DType] | None:
    """The ops that load A and B, and the type, if the nest is a plain product."""
    dots = [op for op in nest.of_kind("reduce") if op.detail == "dot"]
    parallel = [axis for axis, reduced in enumerate(nest.reduced) if not reduced]
    if not dots or not parallel or dots[0].dtype.itemsize < 4:
        return None
    varies = nest.varies_along()
    loads = (_stored(nest, arg) for arg in dots[0].args)
    a, b = sorted(loads, key=lambda arg: parallel[-1] in varies[arg])
    loaded = nest.ops[a].kind == nest.ops[b].kind == "load"
    return (a, b, dots[0].dtype) if loaded and parallel[-1] not in varies[a] else None


@remembered
def _axes(nest: Nest) -> Axes | None:
    """With -1 for `m` if A has a single row."""
    if (
        sum(nest.reduced) != 1
        or size_hint(nest.size) < SMALLEST
        or (found := operands(nest)) is None
    ):
        return None
    *others, n = (axis for axis, reduced in enumerate(nest.reduced) if not reduced)
    of_b = nest.varies_along()[found[1]]
    rows = [axis for axis in others if axis not in of_b]
    return Axes(rows[-1] if rows else -1, n, nest.reduced.index(True), *found)


def _suits_dots(nest: Nest, axes: Axes) -> bool:
    rows, k = 1 if axes.m < 0 else nest.extents[axes.m], nest.extents[axes.k]
    runs = all(nest.ops[at].detail.strides[axes.k] == 1 for at in (axes.a, axes.b))
    sized = size_hint(rows) <= DOT_ROWS < size_hint(nest.extents[axes.n]) and type(k) is int
    return runs and sized and SHALLOW <= k <= LONGEST_DOT and KIND[axes.dtype] == "f"


def dots_axes(nest: Nest) -> Axes | None:
    """None unless the nest is a product that the schedule in `dots` suits."""
    return axes if (axes := _axes(nest)) and _suits_dots(nest, axes) else None


def streamed_axes(nest: Nest) -> Axes | None:
    """None unless that schedule suits it at some sizes, because B is large and A has few rows."""
    if (axes := _axes(nest)) is None or _suits_dots(nest, axes) or KIND[axes.dtype] != "f":
        return None
    rows, n, k, depths = _streaming(nest, axes)
    # With a B that stays as it is, a varying number of rows is likely to be small at times.
    few = 1 if type(rows) is not int and type(n * k) is int else size_hint(rows)
    return axes if _streams(few, size_hint(n), size_hint(k), depths) else None


def is_streamed(nest: Nest, axes: Axes) -> Dim:
    """1 at those sizes, and otherwise 0."""
    return defer(_streams, *_streaming(nest, axes))


def _streaming(nest: Nest, axes: Axes) -> tuple[Dim, Dim, Dim, tuple[int, int]]:
    """Its sizes, and the least and the greatest depth that the layout of B allows."""
    of_a, of_b = (nest.ops[at].detail.strides for at in (axes.a, axes.b))
    depths = (1, LONGEST_DOT // 4) if of_b[axes.n] == 1 else (1, 0)
    depths = (SHALLOW, LONGEST_DOT) if of_a[axes.k] == of_b[axes.k] == 1 else depths
    rows = 1 if axes.m < 0 else nest.extents[axes.m]
    return rows, nest.extents[axes.n], nest.extents[axes.k], depths


def _streams(rows: int, n: int, k: int, depths: tuple[int, int]) -> int:
    large = n * k >= LARGE_OPERAND and n >= 3 * SHALLOW
    return int(large and rows <= FEW_ROWS and depths[0] <= k <= depths[1])


@remembered
def matmul_axes(nest: Nest) -> Axes | None:
    """None unless the nest is a product that tiles suit."""
    if (axes := _axes(nest)) is None or axes.m < 0 or _suits_dots(nest, axes):
        return None
    strides, depth = nest.ops[axes.a].detail.strides, size_hint(nest.extents[axes.k])
    contiguous = strides[axes.k] == 1 and depth >= SHALLOW
    few = size_hint(nest.extents[axes.n]) * part_count(axes.dtype) <= NARROW
    if few:
        return None if contiguous or size_hint(nest.size) < 16 * SMALLEST else axes
    thin = (
        max(depth, size_hint(nest.extents[axes.m])) <= NARROW
    )  # a tile would have nothing to reuse
    return None if thin and nest.ops[axes.b].detail.strides[axes.n] == 1 else axes
