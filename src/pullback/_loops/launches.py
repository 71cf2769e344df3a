"""Grouping nests into launches, and choosing their blocks.

Blocks that are summed never depend on the number of threads, so results repeat.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from pullback._codegen.cpu import attention, gemv
from pullback._codegen.cpu.custom_kernel import points_in_order, use_of
from pullback._ir.sizes import Dim, defer, size_hint
from pullback._loops.blocks import (
    BLOCK_WORK,
    ROWS_PER_PARTIAL,
    Launch,
    Part,
    in_two_steps,
    row_axis,
)
from pullback._loops.coalesce import regrouped
from pullback._loops.heuristics.contraction import Axes, is_streamed, matmul_axes, streamed_axes
from pullback._loops.heuristics.gemm import depth_step, share_out
from pullback._loops.ir import Buffer, Nest, Stage
from pullback._loops.machine import Machine

SERIAL_WORK = 1 << 18  # below this, waking a thread gains nothing
MAX_BLOCKS = 64  # for a nest that runs straight through, and so gains nothing from small blocks
TILE_ROWS = 64  # the least of a product's rows in one block


def launches(
    stages: Sequence[Stage], machine: Machine, read_later: Iterable[Buffer] = ()
) -> list[Any]:
    """The launches for `stages`, with loops and branches left as they are."""
    steps: list[Any] = []
    for stage in stages:
        if isinstance(stage, Nest):
            _place(regrouped(stage), steps, machine)
        else:
            steps.append(stage)
    users = Counter(buffer for step in steps for buffer in step.reads | step.writes)
    users.update(read_later)
    finished = (_finished(s, users, machine) if isinstance(s, Launch) else [s] for s in steps)
    return [step for some in finished for step in some]


def _place(nest: Nest, steps: list[Any], machine: Machine) -> None:
    """Into the launch that it must follow, or the last one if they read the same, or its own."""
    reads, writes = nest.reads, nest.writes
    touched = reads | writes

    def conflicts(step: Stage) -> bool:
        return not (step.writes.isdisjoint(touched) and step.reads.isdisjoint(writes))

    latest = next(filter(conflicts, reversed(steps)), None)
    if isinstance(latest, Launch) and latest.take(nest):
        return
    last: Any = steps[-1] if steps and steps[-1] is not latest else None
    is_open = isinstance(last, Launch) and last.open
    shares = is_open and any(size_hint(b.nbytes) >= machine.block_bytes for b in last.reads & reads)
    if shares and last.take(nest):
        return
    launch = _alone(nest, machine)
    # A small nest steps back, so as not to come between two that could share a launch.
    yields = is_open and launch.rows == 1 and not any(buffer.pinned for buffer in writes)
    steps.insert(len(steps) - yields, launch)


def _alone(nest: Nest, machine: Machine) -> Launch:
    if (use := use_of(nest)) and nest.extents:
        step = defer(_points, nest.size, nest.work(), points_in_order(use))
        return Launch(Part(nest, 0), step)
    if (axes := streamed_axes(nest)) and type(is_streamed(nest, axes)) is int:
        return _streamed(nest, axes, machine)
    axes, axis = matmul_axes(nest), row_axis(nest)
    if axes and (step := depth_step(nest, axes)):
        return Launch(Part(nest, axes.k), step)
    if type(work := nest.work()) is int and work < BLOCK_WORK:
        return Launch(Part(nest, None))
    if nest.of_kind("attend"):
        axis, step = attention.share_out(nest, machine.threads)
        return Launch(Part(nest, axis), step)
    return _shared_out(nest, machine) if axes and axis is None else Launch(Part(nest, axis))


def _shared_out(nest: Nest, machine: Machine) -> Launch:
    axis, step = share_out(nest, machine.target, machine.threads)
    return Launch(Part(nest, axis), step)


def _streamed(nest: Nest, axes: Axes, machine: Machine) -> Launch:
    most = gemv.most_columns(nest, axes)
    step = defer(gemv.share_out, nest.extents[axes.n], most, machine.threads)
    launch = Launch(Part(nest, axes.n), step)
    launch.streams = True
    return launch


def _either(tiled: Launch, axes: Axes, machine: Machine) -> list[Launch]:
    """Where sizes vary, they decide which of two launches runs."""
    nest = tiled.parts[0].nest
    streamed = _streamed(nest, axes, machine)
    streamed.wanted = is_streamed(nest, axes)
    tiled.wanted = 1 - streamed.wanted
    return [tiled, streamed]


def _rows_per_block(launch: Launch, room: int) -> Dim:
    size = sum(buffer.nbytes for buffer in launch.moving()) if launch.revisits else 0
    needs = set()
    for nest, axis, _ in launch.parts:
        assert axis is not None
        product = matmul_axes(nest)
        tiled = product is not None and product.m == axis
        if least := ROWS_PER_PARTIAL * nest.reduced[axis] or TILE_ROWS * tiled:
            needs.add((least, nest.extents[axis]))
    return defer(_step, launch.rows, launch.work(), size, room, tuple(needs))


def _step(rows: int, work: int, size: int, room: int, needs: Sequence[tuple[int, int]]) -> int:
    """The rows pass through `size` bytes, and a block should through `room`. Each of `needs` is a
    least share of an extent.
    """
    step = max(rows // MAX_BLOCKS, rows * BLOCK_WORK // work)
    if size:
        step = min(step, rows * room // (size + 1))
    step = max(step, 1, *(-(-least * rows // extent) for least, extent in needs))
    # Whole vectors, in case the rows are what a kernel runs its lanes along.
    grain = 64 if step > 128 else 16 if step > 16 else 1
    return min(-(-step // grain) * grain, rows)


def _points(points: int, work: int, together: int) -> int:
    """For one block of a user's kernel."""
    return -(-_step(points, work, 0, 0, ()) // together) * together


def _finished(launch: Launch, users: Counter[Buffer], machine: Machine) -> list[Any]:
    """The launch with its blocks chosen, and then those that add up its partial results."""
    (nest, axis, _), *others = launch.parts
    if not (others or launch.streams) and (axes := matmul_axes(nest)) and axis != axes.k:
        tiled = _shared_out(nest, machine) if launch.open else launch
        return _either(tiled, axes, machine) if streamed_axes(nest) else [tiled]
    if launch.open:
        launch.step = _rows_per_block(launch, machine.block_bytes)
        own = (b for b in launch.moving() if b in launch.writes and users[b] == 1)
        launch.private.update(buffer for buffer in own if not buffer.pinned)
    rest = []
    for at, (nest, axis, _) in enumerate(launch.parts):
        if axis is not None and nest.reduced[axis] and launch.blocks != 1:
            launch.parts[at], total = in_two_steps(nest, axis, launch.blocks)
            launch.writes |= launch.parts[at].partials
            rest.append(total)
    return [launch, *launches(rest, machine, launch.writes)]
