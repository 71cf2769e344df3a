"""Scheduling GEMM as BLIS does: its register tile, its cache blocks and its threads.

With `C[m, n] = sum(A[m, k] * B[k, n])`, where `n` is the axis that C is contiguous along: a block
of B is packed into panels that stay in L2, A is read where it lies, and a
tile of C stays in registers for the whole depth of the block.

A complex matmul is the same real one. The real and the imaginary part of a row of A each
multiply the interleaved row of B, and the epilogue puts the two together.
"""

import math
import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pullback._ir.loop_ops import LOAD, STORE
from pullback._ir.sizes import Dim, Shape, ceiling, defer, exact_ratio, round_up, size_hint
from pullback._loops import tuning
from pullback._loops.cost import body_cost
from pullback._loops.heuristics.contraction import Axes, find_gemm, list_stack_loops
from pullback._loops.ir import Nest
from pullback._loops.machine import Machine
from pullback._loops.tuning import SHALLOW
from pullback._support.dtypes import (
    KIND,
    bfloat16,
    float32,
    int8,
    int16,
    int32,
    part_count,
    real_of,
    uint8,
)

CACHE_WAY = 4096  # bytes; lines a multiple of this apart evict each other from L1
PAIR_TILE = PAIR_STEP = 32  # with bfloat16 instructions: a tile's side, and a step along k


class Tiling(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    parts: int  # 2 for complex numbers, whose rows and columns each take two of real ones
    packs: bool
    runs: int  # how many contiguous runs a vector of a row of B may span: 1, 2, or 0 for more
    gathers: int  # how many strips of A are copied at a time, being scattered and read many times
    transposed: bool  # whether A is contiguous along m, and deep
    shallow: bool  # whether the depth is too small to hide anything behind
    overlaps: bool  # whether an epilogue runs during the next tile, on the idle divider
    masked: bool  # whether every vector of the epilogue is, which halves its code
    unrolled: bool  # whether the epilogue is so short that a loop along a row would cost more
    # Of a B that is read in place: how many of a tile's vectors need no mask. If all do not, the
    # last tile steps back, to end where B does.
    whole: int
    fetches: bool  # whether B is prefetched
    stacked: tuple[int, ...]  # the accesses whose next matrix is
    # Its dot products: the machine's for bfloat16, or those of "int16", "bytes" or "small" bytes.
    # With "either", each block of B takes "small" if it can, and "int16" otherwise.
    dots: str = ""
    along_k: tuple[bool, ...] = ()  # with those, whether A and B are read along k, or else across

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes // self.parts

    @property
    def terms(self) -> int:
        """Of the sum, in one packed word."""
        return 4 if self.dots in ("bytes", "small") else 2 if self.dots else 1


class Blocking(NamedTuple):
    rows: Dim
    columns: Dim
    depth: Dim
    tile_step: Dim  # elements from one tile to the next in scratch; 0 if one tile will do
    scratch: Dim  # elements


class Gemm(NamedTuple):
    axes: Axes
    tiling: Tiling
    deep: bool  # whether the depth may take several cache blocks
    sizes: Shape  # the first four of `Blocking`
    scratch_bytes: Dim


def _even_share(size: int, most: int) -> int:
    """The length of the fewest equal pieces that are at most that long."""
    return -(-size // -(-size // most))


def is_serial(nest: Nest) -> bool:
    """Whether it is a GEMM too small for threads. Its instructions are cheaper than most."""
    if (axes := find_gemm(nest)) is None:
        return False
    multiplications = nest.size * (axes.dtype.itemsize * part_count(axes.dtype) // 4)
    return type(multiplications) is int and multiplications < 2 * tuning.SERIAL_WORK


def _cover(size: Dim, unit: int) -> Dim:
    """What whole tiles cover. A size that varies favours none."""
    return round_up(size, unit) if type(size) is int else 1


def _rank_tiles(
    rows: Dim, columns: Dim, lanes: int, parts: int, transposed: bool, far: bool, machine: Machine
) -> list[tuple[int, int]]:
    """First those that waste least on edges, and on loads that their arithmetic does not hide."""

    def cost(shape: tuple[int, int]) -> float:
        loads = 0.7 / shape[0] + 0.4 / shape[1]  # B comes from further away than A
        if (
            transposed and machine.registers > 16 and shape[0] % 4
        ):  # strips would straddle cache lines
            loads += 0.02
        if far and machine.vector_bytes == 64 and shape[0] < 6:  # it would wait for B
            loads += 0.2
        if shape[1] % parts and machine.vector_bytes == 32:  # each row would end in a masked store
            loads += 0.1
        return float(_cover(rows, shape[0]) * _cover(columns, shape[1] * lanes) * (1 + loads))

    return sorted((s for s in tuning.TILE_SHAPES[machine.registers] if s[0] % parts == 0), key=cost)


def _count_runs(nest: Nest, axes: Axes, extents: Shape, width: int) -> int:
    """B's columns may be merged loops, of which only the last is contiguous."""
    b = nest.ops[axes.b]
    if b.attr.strides[axes.n] == 1:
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


def _count_strips(
    nest: Nest, axes: Axes, deep: bool, transposed: bool, panels: int, machine: Machine
) -> int:
    """How many strips of A to copy at a time, where each is read by so many panels of B."""
    a = nest.ops[axes.a]
    down = a.attr.strides[axes.k]
    if transposed and not a.args and type(down) is int and down * a.dtype.itemsize % CACHE_WAY:
        return 0
    if transposed and machine.vector_bytes >= 32:
        return tuning.STRIPS * (panels > 1)
    return int(down != 1 and deep and panels > 2)


def _find_stacked(nest: Nest, axes: Axes, extents: Shape, machine: Machine) -> tuple[int, ...]:
    """The accesses to small matrices that lie end to end, in a stack that outgrows the cache.

    The hardware does not foresee them, since a matmul jumps about in each.
    """
    stack = list_stack_loops(nest.extents, axes)
    cut = any(extents[axis] != nest.extents[axis] for axis in axes[:3])
    if cut or not stack or machine.vector_bytes < 64:  # narrower steps have no loads to spare
        return ()
    sizes = {}
    for at, op in enumerate(nest.ops):
        if op.opcode in (LOAD, STORE) and not op.attr.scales:
            size = math.prod(extents[axis] for axis in axes[:3] if op.attr.strides[axis])
            if op.attr.strides[stack[-1]] == size:
                sizes[at] = size_hint(size) * op.dtype.itemsize
    each, count = sum(sizes.values()), size_hint(math.prod(nest.extents[axis] for axis in stack))
    gains = each <= machine.cache_bytes // 8 and each * count > machine.cache_bytes // 2
    return (
        tuple(sorted(sizes, key=lambda at: -sizes[at])[: tuning.MAX_PREFETCHED // 4])
        if gains
        else ()
    )


def _is_contiguous(nest: Nest, at: int, axis: int, width: int) -> bool:
    """Whether a load reads runs of this `width` along a loop, which may be several merged ones."""
    if (op := nest.ops[at]).attr.strides[axis] == 1:
        return True
    tables = (table for table in map(nest.table, op.args) if table and table.strides[axis])
    last = [table.buffer.tabulates[-1] for table in tables]
    return [stride for stride, _ in last] == [1] and bool(exact_ratio(last[0][1], width))


def _tile_pairs(nest: Nest, axes: Axes, machine: Machine) -> Tiling | None:
    """For two bfloat16 operands that each have a contiguous side, unless the matmul is thin."""
    if not machine.pairs or any(nest.ops[at].dtype is not bfloat16 for at in (axes.a, axes.b)):
        return None
    along_k = tuple(_is_contiguous(nest, at, axes.k, PAIR_STEP) for at in (axes.a, axes.b))
    across = (
        _is_contiguous(nest, at, axis, 16) for at, axis in ((axes.a, axes.m), (axes.b, axes.n))
    )
    is_thin = min(size_hint(nest.extents[axis]) for axis in axes[:3]) <= tuning.SHORT
    if is_thin or axes.dtype is not float32 or not all(map(operator.or_, along_k, across)):
        return None
    plain = dict.fromkeys(("transposed", "shallow", "overlaps", "fetches"), False)
    short = body_cost(nest, nest.phases()[1]) <= 32
    return Tiling(
        PAIR_TILE, 2, 16, 1, True, runs=1, gathers=1, masked=True, unrolled=short, whole=0,
        stacked=(), dots=machine.pairs, along_k=along_k, **plain,
    )  # fmt: skip


def _choose_integer_dots(nest: Nest, axes: Axes, machine: Machine) -> str:
    """If both operands fit in int16, and lie so that words of them are quick to pack."""
    a, b = nest.ops[axes.a], nest.ops[axes.b]
    fits = axes.dtype is int32 and (types := {a.dtype, b.dtype}) <= {int8, uint8, int16}
    is_dense = a.attr.strides[axes.k] == 1 and 1 in (b.attr.strides[axes.n], b.attr.strides[axes.k])
    if not (machine.integer_dots and fits and is_dense):
        return ""
    if machine.integer_dots == "vnni" and types == {int8, uint8}:
        return "bytes"
    return "either" if (a.dtype, b.dtype) == (uint8, int8) else "int16"


def choose_tiling(
    nest: Nest,
    axes: Axes,
    extents: Shape,
    machine: Machine,
    fixed: Collection[int] = (),
    rank: int = 0,
) -> Tiling:
    """For a block of the nest that has these extents. The kernel knows those that are `fixed`.

    The autotuner asks for the tiles of a lower `rank` too.
    """
    if tiling := _tile_pairs(nest, axes, machine):
        return tiling
    a, b = nest.ops[axes.a], nest.ops[axes.b]
    lanes, parts = machine.vector_bytes // real_of(axes.dtype).itemsize, part_count(axes.dtype)
    m, n, k = (size_hint(extents[axis]) for axis in axes[:3])
    if machine.vector_bytes == 64 and axes.n in fixed and 2 * n * parts <= lanes:
        lanes //= 2  # or most loads would straddle two cache lines
    transposed = (
        a.attr.strides[axes.k] != 1 and a.attr.strides[axes.m] == 1 and k >= 4 * tuning.SHALLOW
    )
    of_b, across = k * n * b.dtype.itemsize, ceiling(n * parts, lanes)
    sizes, far = (extents[axes.m] * parts, extents[axes.n] * parts), of_b > tuning.L1_OPERAND_BYTES
    tiles = _rank_tiles(*sizes, lanes, parts, transposed, far, machine)
    if dots := _choose_integer_dots(nest, axes, machine):
        spare = 3 if dots == "either" else 2  # for A, a product, and the ones that widen it
        tiles.sort(key=lambda tile: (tile[0] + 1) * tile[1] + spare > machine.registers)
    rows, vectors = tiles[rank]
    compact = {*axes[:3]} <= {*fixed} and a.attr.strides[axes.m] in (1, k)
    if compact and (m * parts + 1) * across < machine.registers:
        rows, vectors = m * parts, across  # one tile, whose rows need no pointers of their own
    # Reading B in place takes masked loads, which 16-byte instruction sets lack.
    in_place = b.attr.strides[axes.n] == 1 and b.dtype is axes.dtype and machine.vector_bytes > 16
    packs = not in_place or (far and m * parts > 3 * rows)
    uncut = type(extents[axes.n]) is int and extents[axes.n] == nest.extents[axes.n]
    gathers = _count_strips(
        nest, axes, k >= 4 * tuning.SHALLOW, transposed, ceiling(across, vectors), machine
    )
    epilogue = (nest.ops[at] for at in nest.phases()[1])
    slow = any(op.applies("divide", "sqrt") for op in epilogue)
    tiling = Tiling(
        rows // parts,
        vectors,
        lanes,
        parts,
        packs,
        runs=_count_runs(nest, axes, extents, lanes // parts),
        gathers=gathers or int(a.dtype is not axes.dtype),
        transposed=transposed,
        shallow=k < SHALLOW,
        overlaps=slow and k >= tuning.SHALLOW and machine.registers > 16,
        masked=machine.vector_bytes == 64 and (k >= 4 * tuning.SHALLOW or slow),
        unrolled=machine.vector_bytes == 64 and body_cost(nest, nest.phases()[1]) <= 8,
        whole=min(vectors, n * parts // lanes) if uncut and not packs else 0,
        fetches=of_b > 2 * tuning.L1_OPERAND_BYTES,
        stacked=_find_stacked(nest, axes, extents, machine),
    )
    along_k = True, b.attr.strides[axes.n] != 1
    return tiling._replace(dots=dots, along_k=along_k, gathers=1) if dots else tiling


def choose_blocking(
    nest: Nest, axes: Axes, extents: Shape, tiling: Tiling, machine: Machine
) -> Blocking:
    """For a block with these extents. How the depth is cut decides the bits, so the share that
    one thread has of the columns does not change that.
    """
    room = machine.cache_bytes // 2 // axes.dtype.itemsize
    m, n, k = (extents[axis] for axis in axes[:3])
    whole = defer(_blocking, m, n, k, nest.extents[axes.n], tiling, room)
    blocking = Blocking(*(defer(operator.getitem, whole, field) for field in range(5)))
    if (
        type(k) is int and _depth(k, tuning.MIN_COLUMNS, tiling, room) == k
    ):  # whatever the other sizes are
        return blocking._replace(tile_step=0)
    return blocking


def _depth(k: int, width: int, tiling: Tiling, room: int) -> Dim:
    """Fetching a transposed A is slow, so its blocks are shallow, and wide enough to do it once."""
    deepest = min(room // min(width, tuning.MIN_COLUMNS), tuning.MAX_DEPTH)
    deepest = math.isqrt(room) // 2 if tiling.transposed else deepest
    step = PAIR_STEP if tiling.dots else 1
    return k if 2 * k <= 3 * deepest else round_up(_even_share(k, deepest), step)


def _blocking(m: int, n: int, k: int, width: int, tiling: Tiling, room: int) -> Blocking:
    depth, all_panels = _depth(k, width, tiling, room), -(-n // tiling.columns)
    widest = room // depth if depth == k or not tiling.transposed else math.isqrt(room) * 3 // 2
    panels = _even_share(all_panels, max(widest // tiling.columns, 1))
    columns, tile = panels * tiling.columns, tiling.rows * tiling.parts * tiling.columns
    highest = room // columns // tiling.parts + 1 if tiling.transposed else tuning.ROWS_PER_PASS
    rows = m if depth == k else round_up(_even_share(m, highest), tiling.rows)
    # The block of B, the strip of A, and the tiles, which an epilogue may read a row past.
    copied = round_up(depth, tiling.lanes) * columns * tiling.packs
    copied += (round_up(depth, tiling.lanes) + tiling.lanes) * tiling.rows * tiling.gathers
    tiles = tile if depth == k else rows * columns * tiling.parts
    past = tiling.columns + tiling.lanes
    return Blocking(rows, columns, depth, tile * (depth != k), copied + tiles + past)


def list_kernels(
    nest: Nest, axes: Axes, extents: Shape, machine: Machine, fixed: Collection[int]
) -> Iterator[Gemm]:
    """The default, and for the autotuner, other register tiles and other cache blocks."""
    for rank, quarters in ((0, 4), (1, 4), (2, 4), (0, 1), (0, 2), (0, 6)):
        tiling = choose_tiling(nest, axes, extents, machine, fixed, rank)
        sized = machine._replace(cache_bytes=machine.cache_bytes * quarters // 4)
        *sizes, scratch = choose_blocking(nest, axes, extents, tiling, sized)
        # A transposed A is summed over a batch, as a rule, so this kernel will meet other depths.
        deep = bool(sizes[-1] or tiling.gathers or tiling.transposed)
        yield Gemm(axes, tiling, deep, tuple(sizes), scratch * axes.dtype.itemsize)
