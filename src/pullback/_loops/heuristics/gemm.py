"""Planning a register-tiled matrix product: its tile, its blocks and its threads.

With `C[m, n] = sum(A[m, k] * B[k, n])`, where `n` is the axis that C is contiguous along: a block
of B is packed into panels that stay in the second-level cache, A is read where it lies, and a
tile of C stays in registers for the whole depth of the block.

A complex product is the same real one. The real and the imaginary part of a row of A each
multiply the interleaved row of B, and the epilogue puts the two together.
"""

import math
import operator
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pullback._ir.sizes import Dim, Shape, ceiling, defer, exact_ratio, round_up, size_hint
from pullback._loops.heuristics.contraction import (
    SHALLOW,
    SMALL_OPERAND_BYTES,
    Axes,
    matmul_axes,
    stack_axes,
)
from pullback._loops.ir import Nest
from pullback._loops.machine import Target
from pullback._support.dtypes import KIND, part_count, real_of

DEEP = 4 * SHALLOW
MAX_DEPTH = 1536  # of a block; deeper products keep partial tiles in scratch
MIN_COLUMNS = 128  # of a block, since all of A is read once for each
ROWS_PER_PASS = 2048  # of those partial tiles
STRIPS = 8  # of a transposed A are copied together, so that its cache lines are read once
CACHE_WAY = 4096  # bytes; lines a multiple of this apart evict each other from the first cache
SERIAL_MULTIPLICATIONS = 1 << 19  # in float32
SHORT_EPILOGUE = 8  # instructions
MAX_STACKED = 4  # each takes a register
# Rows by vectors, for each number of vector registers.
TILE_SHAPES = {
    32: [(6, 4), (8, 3), (7, 3), (10, 2), (8, 2), (7, 2), (8, 1), (4, 4), (4, 5)],
    16: [(6, 2), (4, 3), (8, 1), (4, 2)],
}


class Tiling(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    parts: int  # 2 for complex numbers, whose rows and columns each take two of real ones
    packs: bool
    runs: int  # how many contiguous runs a vector of a row of B may span: 1, 2, or 0 for more
    gathers: int  # how many strips of A are copied at a time, being scattered and read many times
    turned: bool  # whether A is contiguous along m, and deep
    shallow: bool  # whether the depth is too small to hide anything behind
    overlaps: bool  # whether an epilogue runs during the next tile, on the idle divider
    masked: bool  # whether every vector of the epilogue is, which halves its code
    unrolled: bool  # whether the epilogue is so short that a loop along a row would cost more
    # Of a B that is read in place: how many of a tile's vectors need no mask. If all do not, the
    # last tile steps back, to end where B does.
    whole: int
    fetches: bool  # whether B is prefetched
    stacked: tuple[int, ...]  # the accesses whose next matrix is

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes // self.parts


class Blocking(NamedTuple):
    rows: Dim
    columns: Dim
    depth: Dim
    tile_step: Dim  # elements from one tile to the next in scratch; 0 if one tile will do
    scratch: Dim  # elements


def _evened(size: int, most: int) -> int:
    """The length of the fewest equal pieces that are at most that long."""
    return -(-size // -(-size // most))


def _is_serial(nest: Nest, axes: Axes) -> bool:
    multiplications = nest.size * (
        axes.dtype.itemsize * part_count(axes.dtype) // 4
    )  # as if in float32
    return type(multiplications) is int and multiplications < SERIAL_MULTIPLICATIONS


def _covered(size: Dim, unit: int) -> Dim:
    """What whole tiles cover. A size that varies favours none."""
    return round_up(size, unit) if type(size) is int else 1


def _tile_shape(
    rows: Dim, columns: Dim, lanes: int, parts: int, turned: bool, far: bool, target: Target
) -> tuple[int, int]:
    """The one that wastes least, on its edges and on loads that its arithmetic does not hide."""

    def cost(shape: tuple[int, int]) -> float:
        loads = 0.7 / shape[0] + 0.4 / shape[1]  # B comes from further away than A
        if turned and target.registers > 16 and shape[0] % 4:  # strips would straddle cache lines
            loads += 0.02
        if far and target.vector_bytes == 64 and shape[0] < 6:  # it would wait for B
            loads += 0.2
        if shape[1] % parts and target.vector_bytes == 32:  # each row would end in a masked store
            loads += 0.1
        return float(_covered(rows, shape[0]) * _covered(columns, shape[1] * lanes) * (1 + loads))

    return min((s for s in TILE_SHAPES[target.registers] if s[0] % parts == 0), key=cost)


def _runs(nest: Nest, axes: Axes, extents: Shape, width: int) -> int:
    """B's columns may be merged loops, of which only the last is contiguous."""
    b = nest.ops[axes.b]
    if b.detail.strides[axes.n] == 1:
        return 1
    tables = (table for table in map(nest.table, b.args) if table and table.strides[axes.n])
    last = [table.buffer.tabulates[-1] for table in tables]
    if [stride for stride, _ in last] != [1]:
        return 0
    if exact_ratio(run := last[0][1], width) and exact_ratio(extents[axes.n], width):
        return 1
    return 2 * (
        type(run) is int and run >= width and KIND[b.dtype] == "f" and b.dtype is axes.dtype
    )


def _gathers(nest: Nest, axes: Axes, deep: bool, turned: bool, panels: int, target: Target) -> int:
    """How many strips of A to copy at a time, where each is read by so many panels of B."""
    a = nest.ops[axes.a]
    down = a.detail.strides[axes.k]
    if turned and not a.args and type(down) is int and down * a.dtype.itemsize % CACHE_WAY:
        return 0
    if turned and target.vector_bytes >= 32:
        return STRIPS * (panels > 1)
    return int(down != 1 and deep and panels > 2)


def _stacked(nest: Nest, axes: Axes, extents: Shape, target: Target) -> tuple[int, ...]:
    """The accesses to small matrices that lie end to end, in a stack that outgrows the cache.

    The processor does not foresee them, since a product jumps about in each.
    """
    stack = stack_axes(nest.extents, axes)
    cut = any(extents[axis] != nest.extents[axis] for axis in axes[:3])
    if cut or not stack or target.vector_bytes < 64:  # narrower steps have no loads to spare
        return ()
    sizes = {}
    for at, op in enumerate(nest.ops):
        if op.kind in ("load", "store") and not op.detail.scales:
            size = math.prod(extents[axis] for axis in axes[:3] if op.detail.strides[axis])
            if op.detail.strides[stack[-1]] == size:
                sizes[at] = size_hint(size) * op.dtype.itemsize
    each, count = sum(sizes.values()), size_hint(math.prod(nest.extents[axis] for axis in stack))
    gains = each <= target.cache_bytes // 8 and each * count > target.cache_bytes // 2
    return tuple(sorted(sizes, key=lambda at: -sizes[at])[:MAX_STACKED]) if gains else ()


def choose_tiling(
    nest: Nest, axes: Axes, extents: Shape, target: Target, fixed: Collection[int] = ()
) -> Tiling:
    """For a block of the nest that has these extents. The kernel knows those that are `fixed`."""
    a, b = nest.ops[axes.a], nest.ops[axes.b]
    lanes, parts = target.vector_bytes // real_of(axes.dtype).itemsize, part_count(axes.dtype)
    m, n, k = (size_hint(extents[axis]) for axis in axes[:3])
    if target.vector_bytes == 64 and axes.n in fixed and 2 * n * parts <= lanes:
        lanes //= 2  # or most loads would straddle two cache lines
    turned = a.detail.strides[axes.k] != 1 and a.detail.strides[axes.m] == 1 and k >= DEEP
    of_b, across = k * n * b.dtype.itemsize, ceiling(n * parts, lanes)
    sizes, far = (extents[axes.m] * parts, extents[axes.n] * parts), of_b > SMALL_OPERAND_BYTES
    rows, vectors = _tile_shape(*sizes, lanes, parts, turned, far, target)
    compact = {*axes[:3]} <= {*fixed} and a.detail.strides[axes.m] in (1, k)
    if compact and (m * parts + 1) * across < target.registers:
        rows, vectors = m * parts, across  # one tile, whose rows need no pointers of their own
    # Reading B in place takes masked loads, which 16-byte instruction sets lack.
    in_place = b.detail.strides[axes.n] == 1 and b.dtype is axes.dtype and target.vector_bytes > 16
    packs = not in_place or (far and m * parts > 3 * rows)
    uncut = type(extents[axes.n]) is int and extents[axes.n] == nest.extents[axes.n]
    gathers = _gathers(nest, axes, k >= DEEP, turned, ceiling(across, vectors), target)
    epilogue = (nest.ops[at] for at in nest.phases()[1])
    slow = any(op.kind == "apply" and op.detail[0] in ("divide", "sqrt") for op in epilogue)
    return Tiling(
        rows // parts,
        vectors,
        lanes,
        parts,
        packs,
        runs=_runs(nest, axes, extents, lanes // parts),
        gathers=gathers or int(a.dtype is not axes.dtype),
        turned=turned,
        shallow=k < SHALLOW,
        overlaps=slow and k >= SHALLOW and target.registers > 16,
        masked=target.vector_bytes == 64 and (k >= DEEP or slow),
        unrolled=target.vector_bytes == 64 and nest.cost(nest.phases()[1]) <= SHORT_EPILOGUE,
        whole=min(vectors, n * parts // lanes) if uncut and not packs else 0,
        fetches=of_b > 2 * SMALL_OPERAND_BYTES,
        stacked=_stacked(nest, axes, extents, target),
    )


def choose_blocking(
    nest: Nest, axes: Axes, extents: Shape, tiling: Tiling, target: Target
) -> Blocking:
    """For a block with these extents. How the depth is cut decides the bits, so the share that
    one thread has of the columns does not change that.
    """
    room = target.cache_bytes // 2 // axes.dtype.itemsize
    m, n, k = (extents[axis] for axis in axes[:3])
    whole = defer(_blocking, m, n, k, nest.extents[axes.n], tiling, room)
    blocking = Blocking(*(defer(operator.getitem, whole, field) for field in range(5)))
    if type(k) is int and _depth(k, MIN_COLUMNS, tiling, room) == k:  # whatever the other sizes are
        return blocking._replace(tile_step=0)
    return blocking


def _depth(k: int, width: int, tiling: Tiling, room: int) -> int:
    """Fetching a transposed A is slow, so its blocks are shallow, and wide enough to do it once."""
    deepest = min(room // min(width, MIN_COLUMNS), MAX_DEPTH)
    deepest = math.isqrt(room) // 2 if tiling.turned else deepest
    return k if k <= 1.5 * deepest else _evened(k, deepest)


def _blocking(m: int, n: int, k: int, width: int, tiling: Tiling, room: int) -> Blocking:
    depth, all_panels = _depth(k, width, tiling, room), -(-n // tiling.columns)
    widest = room // depth if depth == k or not tiling.turned else math.isqrt(room) * 3 // 2
    panels = _evened(all_panels, max(widest // tiling.columns, 1))
    columns, tile = panels * tiling.columns, tiling.rows * tiling.parts * tiling.columns
    highest = room // columns // tiling.parts + 1 if tiling.turned else ROWS_PER_PASS
    rows = m if depth == k else round_up(_evened(m, highest), tiling.rows)
    # The block of B, the strip of A, and the tiles, which an epilogue may read a row past.
    copied = round_up(depth, tiling.lanes) * columns * tiling.packs
    copied += (round_up(depth, tiling.lanes) + tiling.lanes) * tiling.rows * tiling.gathers
    tiles = tile if depth == k else rows * columns * tiling.parts
    past = tiling.columns + tiling.lanes
    return Blocking(rows, columns, depth, tile * (depth != k), copied + tiles + past)


def depth_step(nest: Nest, axes: Axes) -> Dim | None:
    """A small result of long sums is best shared out along those, in fixed blocks."""
    k, results = size_hint(nest.extents[axes.k]), size_hint(nest.parallel_size)
    if k < 16 * math.isqrt(results) + 128 or results > 64 * 64 or _is_serial(nest, axes):
        return None
    return defer(_depth_step, nest.extents[axes.k])


def _depth_step(k: int) -> Dim:
    return round_up(max(-(-k // 64), min(-(-k // 4), 256)), 16)


def share_out(nest: Nest, target: Target, threads: int) -> tuple[int | None, Dim]:
    """The loop to cut between threads, and the step. No way of cutting changes the result."""
    axes = matmul_axes(nest)
    if axes is None or threads == 1 or _is_serial(nest, axes):
        return None, 1
    tiling = choose_tiling(nest, axes, nest.extents, target)
    widest = choose_blocking(nest, axes, nest.extents, tiling, target).columns
    others = [axis for axis in range(len(nest.extents)) if axis != axes.k]
    usual = tuple(map(size_hint, nest.extents))
    axis, step = _best_cut(usual, others, axes, tiling, size_hint(widest), threads)
    if type(nest.extents[axis]) is int:  # then the step stays too, and the tile can fit it
        return axis, step
    cut = defer(_best_cut, nest.extents, (axis,), axes, tiling, widest, threads)
    return axis, defer(operator.getitem, cut, 1)


def _best_cut(
    whole: Shape, among: Iterable[int], axes: Axes, tiling: Tiling, widest: int, threads: int
) -> tuple[int, int]:
    def time(axis: int, step: int) -> float:
        """Of one block, in multiplications. Packing B and fetching A both cost some."""
        extents = [step if a == axis else extent for a, extent in enumerate(whole)]
        m, n = round_up(extents[axes.m], tiling.rows), round_up(extents[axes.n], tiling.columns)
        repeats: int = math.prod(e for a, e in enumerate(extents) if a not in (axes.m, axes.n))
        of_a = (24 if tiling.gathers else 12 if tiling.turned else 4) * m * -(-n // widest)
        return float(repeats * (m * n + 12 * n * tiling.packs + of_a) + 4000)

    def finish(cut: tuple[int, int]) -> float:
        """The last thread's time. Small blocks also let one thread make up for a slow one."""
        axis, step = cut
        blocks, rest = divmod(whole[axis], step)
        rounds, spare = divmod(blocks, threads)
        each = time(axis, step)
        return float((rounds + 0.1) * each + max(each * (spare > 0), time(axis, rest) * (rest > 0)))

    units = {axes.m: tiling.rows, axes.n: tiling.columns}
    cuts = {
        (
            axis,
            min(round_up(-(-whole[axis] // (threads * rounds)), units.get(axis, 1)), whole[axis]),
        )
        for axis in among
        for rounds in (1, 2, 3, 4, 6, 8, 12, 16)
    }
    return min(sorted(cuts), key=finish)
