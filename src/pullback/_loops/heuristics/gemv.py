"""Scheduling a few rows times a large matrix. `_codegen/cpu/gemv.py` has the microkernel."""

from typing import NamedTuple

from pullback._ir.sizes import Dim, ceiling, defer, round_up, size_hint
from pullback._loops import tuning
from pullback._loops.heuristics.contraction import Axes, find_axes, find_gemv, is_contiguous_in_k
from pullback._loops.ir import Nest, memoize
from pullback._loops.machine import Machine
from pullback._loops.schedule import Directive, Opt, Schedule
from pullback._support.dtypes import KIND


class Gemv(NamedTuple):
    axes: Axes
    dots: bool  # whether each result is the dot product of two runs; else rows of B are added up
    lanes: int
    streams: int  # runs of B that are read side by side
    together: int  # rows of A; or vectors of a row of B, if that is what is contiguous
    columns: int  # whose sums are kept for the epilogue
    sizes: tuple[()]
    scratch_bytes: int


@memoize
def find_streamed(nest: Nest) -> Axes | None:
    """None unless GEMV suits it at some sizes, because B is large and A has few rows."""
    if (axes := find_axes(nest)) is None or find_gemv(nest) or KIND[axes.dtype] != "f":
        return None
    rows, n, k, depths = _measure(nest, axes)
    # With a B that stays as it is, a varying number of rows is likely to be small at times.
    few = 1 if type(rows) is not int and type(n * k) is int else size_hint(rows)
    return axes if _streams(few, size_hint(n), size_hint(k), depths) else None


def is_streamed(nest: Nest, axes: Axes) -> Dim:
    """1 at those sizes, and otherwise 0."""
    return defer(_streams, *_measure(nest, axes))


def always_streams(nest: Nest) -> bool:
    return bool(axes := find_streamed(nest)) and type(is_streamed(nest, axes)) is int  # type: ignore[arg-type]


def _measure(nest: Nest, axes: Axes) -> tuple[Dim, Dim, Dim, tuple[int, int]]:
    """Its sizes, and the least and the greatest depth that the layout of B allows."""
    most = tuning.MAX_DOT << 8 if axes.dtype.itemsize == 8 else tuning.MAX_DOT // 4  # or sums drift
    depths = (1, most) if nest.ops[axes.b].attr.strides[axes.n] == 1 else (1, 0)
    depths = (tuning.SHALLOW, tuning.MAX_DOT) if is_contiguous_in_k(nest, axes) else depths
    rows = 1 if axes.m < 0 else nest.extents[axes.m]
    return rows, nest.extents[axes.n], nest.extents[axes.k], depths


def _streams(rows: int, n: int, k: int, depths: tuple[int, int]) -> int:
    large = n * k >= tuning.L2_OPERAND and n >= 3 * tuning.SHALLOW
    return 1 if large and rows <= tuning.GEMV_ROWS[1] and depths[0] <= k <= depths[1] else 0


def _count_columns(nest: Nest, axes: Axes) -> int:
    return tuning.GEMV_COLUMNS[not is_contiguous_in_k(nest, axes)]


def choose_kernel(nest: Nest, axes: Axes, machine: Machine) -> Gemv:
    lanes, roomy = machine.vector_bytes // axes.dtype.itemsize, machine.registers > 16
    streams, together = (8, 3) if roomy else (4, 2)
    if dots := is_contiguous_in_k(nest, axes):
        rows = 1 if axes.m < 0 else size_hint(nest.extents[axes.m])
        together = rows if rows <= tuning.GEMV_ROWS[0] else 4
        streams = 4 if 4 * together + 6 <= machine.registers else 2
    columns = _count_columns(nest, axes)
    scratch = tuning.GEMV_ROWS[1] * columns * axes.dtype.itemsize
    return Gemv(axes, dots, lanes, streams, together, columns, (), scratch)


def choose_grid(nest: Nest, axes: Axes, machine: Machine) -> Schedule:
    step = defer(_share, nest.extents[axes.n], _count_columns(nest, axes), machine.threads)
    return (Directive(Opt.PARALLELIZE, axes.n, step),)


def _share(columns: int, most: int, threads: int) -> Dim:
    """The columns for one block. Long runs matter more than an even load."""
    blocks = ceiling(columns, threads * most) * threads
    step = round_up(ceiling(columns, blocks), 48)
    if ceiling(columns, step) < threads:
        step = max(columns // threads // 16, 1) * 16
    return min(step, columns)
