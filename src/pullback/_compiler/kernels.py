"""From one part of a launch to its kernel and that kernel's arguments."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from pullback._compiler.launches import Launch, Part
from pullback._compiler.rules import SHORT
from pullback._compiler.schedules import matmul, sort
from pullback._compiler.schedules.choice import Loops, Stream, choose_loops
from pullback._compiler.schedules.loops import loop_kernel
from pullback._compiler.schedules.outline import SCRATCH, Arguments, Check, Outline, Place
from pullback._compiler.schedules.tiles import Tiles, tile_kernel
from pullback._kernel.language import Kernel
from pullback._kernel.target import Target

SPECIALISED_EXTENT = 16

_WRITERS: dict[type, Callable[[Outline], Kernel]] = {
    Loops: loop_kernel,
    Tiles: tile_kernel,
    sort.Sort: sort.sort_kernel,
}


class Call(NamedTuple):
    key: Hashable  # all that the kernel's code depends on
    kernel: Callable[[], Kernel]
    places: list[Place]
    facts: list[int]
    scratch_bytes: int  # for each thread


def _streams(launch: Launch, part: Part, arguments: Arguments) -> tuple[Stream, ...]:
    """The part with the most arithmetic prefetches, in step with its own progress."""
    nest, axis, _ = part
    if axis is None or part is not max(launch.parts, key=lambda other: other.nest.work()):
        return ()
    stride = nest.size // nest.extents[axis]
    ahead = nest.size // launch.rows * launch.step
    buffers = (buffer for buffer in launch.streams() if buffer.size == nest.size)
    return tuple(
        Stream(arguments.place(b, ahead, stride), b.dtype.itemsize, b in launch.writes)
        for b in buffers
    )


def call_of(
    launch: Launch, part: Part, target: Target, specialise: bool, checks: list[Check]
) -> Call:
    nest, cut = part.nest, part.axis if launch.blocks > 1 else None
    longest = SPECIALISED_EXTENT if specialise else SHORT
    fixed = [axis for axis, extent in enumerate(nest.extents) if extent <= longest and axis != cut]
    arguments, scratch = Arguments(checks), 0
    schedule: Any
    if axes := matmul.matmul_axes(nest):
        tiling = matmul.choose_tiling(nest, axes, target)
        blocking = matmul.choose_blocking(nest, axes, tiling, target)
        scratch = matmul.scratch_elements(tiling, blocking) * nest.ops[axes.b].dtype.itemsize
        schedule = Tiles(
            axes,
            tiling,
            tuple(map(arguments.fact, blocking)),
            arguments.place(SCRATCH),
            bool(blocking.tile_step),
        )
    elif nest.of_kind("sort"):
        scratch = sort.scratch_bytes(nest.size // nest.parallel_size)
        schedule = sort.Sort(arguments.place(SCRATCH))
    else:
        extents = [
            n // launch.rows * launch.step if axis == cut else n
            for axis, n in enumerate(nest.extents)
        ]
        schedule = choose_loops(nest.over(extents, nest.reduced, tuple), fixed, target)
        if cut is not None:
            schedule = schedule._replace(streams=_streams(launch, part, arguments))
    outline = arguments.outline(nest, cut, fixed, specialise, schedule)
    return Call(
        outline,
        partial(_WRITERS[type(schedule)], outline),
        list(arguments.places),
        arguments.facts,
        scratch,
    )
