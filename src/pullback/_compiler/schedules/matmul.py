"""Planning a register-tiled matrix product: its axes, its tile, its blocks and its threads.

With `C[m, n] = sum(A[m, k] * B[k, n])`, where `n` is the axis that C is contiguous along: a block
of B is packed into panels that stay in the second-level cache, A is read where it lies, and a
tile of C stays in registers for the whole depth of the block.

A complex product is the same real one. The real and the imaginary part of a row of A each
multiply the interleaved row of B, and the epilogue puts the two together.
"""

import math
from typing import NamedTuple

from pullback._compiler.nest import Nest
from pullback._graph.dtypes import real_of
from pullback._kernel.numbers import part_count
from pullback._kernel.target import Target

NARROW = 4  # with no more columns than this, dot products along contiguous rows beat tiles
SMALLEST = 2048  # multiplications; below this, tiles do not repay their set-up
SHALLOW = 32
MOST_DEPTH = 1536  # of a block; deeper products keep partial tiles in scratch
FEWEST_COLUMNS = 128  # of a block, since all of A is read once for each
ROWS_PER_PASS = 2048  # of those partial tiles
SMALL_OPERAND_BYTES = 16 << 10  # it stays in the first-level cache
SERIAL_MULTIPLICATIONS = 1 << 19  # in float32
# Rows by vectors, for each number of vector registers.
TILE_SHAPES = {
    32: [(6, 4), (8, 3), (7, 3), (10, 2), (8, 2), (8, 1), (4, 4)],
    16: [(6, 2), (4, 3), (8, 1), (4, 2)],
}


class Axes(NamedTuple):
    m: int
    n: int
    k: int
    a: int  # the ops that load A and B
    b: int


class Tiling(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    parts: int  # 2 for complex numbers, whose rows and columns each take two of real ones
    packs: bool
    gathers: bool  # whether the rows of A are copied too, being scattered and read many times
    shallow: bool  # whether the depth is too small to hide anything behind
    overlaps: bool  # whether an epilogue runs during the next tile, on the idle divider

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes // self.parts


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int
    tile_step: int  # elements from one tile to the next in scratch; 0 if one tile will do


def operands(nest: Nest) -> tuple[int, int] | None:
    """The ops that load A and B, if the nest is a product that tiles could compute."""
    dots = [op for op in nest.of_kind("reduce") if op.detail == "dot"]
    parallel = [axis for axis, reduced in enumerate(nest.reduced) if not reduced]
    if not dots or not parallel or dots[0].dtype.itemsize < 4:
        return None
    varies = nest.varies_along()
    a, b = sorted(dots[0].args, key=lambda arg: parallel[-1] in varies[arg])
    loaded = nest.ops[a].kind == nest.ops[b].kind == "load"
    return (a, b) if loaded and parallel[-1] not in varies[a] else None


def matmul_axes(nest: Nest) -> Axes | None:
    """None unless the nest is a product that tiles suit."""
    if sum(nest.reduced) != 1 or nest.size < SMALLEST or (found := operands(nest)) is None:
        return None
    *others, n = (axis for axis, reduced in enumerate(nest.reduced) if not reduced)
    of_b = nest.varies_along()[found[1]]
    rows = [axis for axis in others if axis not in of_b]
    k, a = nest.reduced.index(True), nest.ops[found[0]]
    contiguous = a.detail.strides[k] == 1 and nest.extents[k] >= SHALLOW
    narrow = nest.extents[n] * part_count(a.dtype) <= NARROW and (
        contiguous or nest.size < 16 * SMALLEST
    )
    return Axes(rows[-1], n, k, *found) if rows and not narrow else None


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _multiplications(nest: Nest, axes: Axes) -> int:
    """As many float32 ones as would take the same time."""
    dtype = nest.ops[axes.b].dtype
    return nest.size * dtype.itemsize * part_count(dtype) // 4


def _tile_shape(rows: int, vectors: int, parts: int, target: Target) -> tuple[int, int]:
    """The one that wastes least, on its edges and on loads that its arithmetic does not hide."""

    def cost(shape: tuple[int, int]) -> float:
        loads = 0.4 / shape[0] + 0.4 / shape[1]
        return _padded(rows, shape[0]) * _padded(vectors, shape[1]) * (1 + loads)

    return min(
        (shape for shape in TILE_SHAPES[target.registers] if shape[0] % parts == 0), key=cost
    )


def choose_tiling(nest: Nest, axes: Axes, target: Target) -> Tiling:
    m, n, k = (nest.extents[axis] for axis in axes[:3])
    a, b = nest.ops[axes.a], nest.ops[axes.b]
    lanes, parts = target.vector_bytes // real_of(b.dtype).itemsize, part_count(b.dtype)
    rows, vectors = _tile_shape(m * parts, -(-n * parts // lanes), parts, target)
    reused = m * parts > 3 * rows and k * n * b.dtype.itemsize > SMALL_OPERAND_BYTES
    # Reading B in place takes masked loads, which 16-byte instruction sets lack.
    packs = reused or b.detail.strides[axes.n] != 1 or target.vector_bytes < 32
    gathers = (
        a.detail.strides[axes.k] != 1 and k > 4 * SHALLOW - 1 and n * parts > 2 * vectors * lanes
    )
    epilogue = (nest.ops[at] for at in nest.phases()[1])
    slow = any(op.kind == "apply" and op.detail[0] in ("divide", "sqrt") for op in epilogue)
    overlaps = slow and k >= SHALLOW and target.registers > 16
    return Tiling(rows // parts, vectors, lanes, parts, packs, gathers, k < SHALLOW, overlaps)


def choose_blocking(nest: Nest, axes: Axes, tiling: Tiling, target: Target, width: int) -> Blocking:
    """`nest` may be one thread's share of a product that is `width` columns wide."""
    m, n, k = (nest.extents[axis] for axis in axes[:3])
    room = target.cache_bytes // 2 // nest.ops[axes.b].dtype.itemsize
    deepest = min(room // min(width, FEWEST_COLUMNS), MOST_DEPTH)
    depth = k if k <= 1.5 * deepest else -(-k // -(-k // deepest))
    columns = min(
        max(room // depth // tiling.columns, 1) * tiling.columns, _padded(n, tiling.columns)
    )
    if depth == k:
        return Blocking(m, columns, depth, 0)
    rows = _padded(-(-m // -(-m // ROWS_PER_PASS)), tiling.rows)
    return Blocking(rows, columns, depth, tiling.rows * tiling.parts * tiling.columns)


def scratch_elements(tiling: Tiling, blocking: Blocking) -> int:
    """The block of B, the strip of A, and the tiles, which an epilogue may read a little past."""
    copied = blocking.columns * tiling.packs + tiling.rows * tiling.gathers
    tiles = blocking.rows * blocking.columns if blocking.tile_step else tiling.rows * tiling.columns
    return _padded(blocking.depth, tiling.lanes) * copied + tiles * tiling.parts + tiling.lanes


def depth_step(nest: Nest, axes: Axes) -> int | None:
    """A small result of long sums is best shared out along those, in fixed blocks."""
    k = nest.extents[axes.k]
    if (
        k < 16 * math.isqrt(nest.parallel_size) + 128
        or _multiplications(nest, axes) < SERIAL_MULTIPLICATIONS
    ):
        return None
    return (
        None
        if nest.parallel_size > 64 * 64
        else _padded(max(-(-k // 64), min(-(-k // 4), 256)), 16)
    )


def share_out(nest: Nest, target: Target, threads: int) -> tuple[int | None, int]:
    """The loop to cut between threads, and the step. No way of cutting changes the result."""
    axes = matmul_axes(nest)
    if axes is None or threads == 1 or _multiplications(nest, axes) < SERIAL_MULTIPLICATIONS:
        return None, 1
    tiling = choose_tiling(nest, axes, target)
    widest = choose_blocking(nest, axes, tiling, target, nest.extents[axes.n]).columns

    def time(axis: int, step: int) -> float:
        """Of one block, in multiplications. Packing B and fetching A both cost some."""
        extents = [step if a == axis else extent for a, extent in enumerate(nest.extents)]
        m, n = _padded(extents[axes.m], tiling.rows), _padded(extents[axes.n], tiling.columns)
        repeats = math.prod(e for a, e in enumerate(extents) if a not in (axes.m, axes.n))
        return repeats * (m * n + 12 * n * tiling.packs + 4 * m * -(-n // widest)) + 4000

    def finish(cut: tuple[int, int]) -> float:
        """The last thread's time. Small blocks also let one thread make up for a slow one."""
        axis, step = cut
        whole, rest = divmod(nest.extents[axis], step)
        rounds, spare = divmod(whole, threads)
        last = max(time(axis, step) * (spare > 0), time(axis, rest) * (rest > 0))
        return (rounds + 0.1) * time(axis, step) + last

    units = {axes.m: tiling.rows, axes.n: tiling.columns}
    cuts = {
        (axis, min(_padded(-(-extent // (threads * rounds)), units.get(axis, 1)), extent))
        for axis, extent in enumerate(nest.extents)
        for rounds in (1, 2, 3, 4, 6, 8, 12, 16)
        if axis != axes.k
    }
    return min(sorted(cuts), key=finish)
