"""From one part of a launch to its kernel and that kernel's arguments."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from pullback._codegen.cpu import attention, gemv, sort
from pullback._codegen.cpu.custom_kernel import body_of, stretch_kernel, use_of
from pullback._codegen.cpu.gemm import Tiles, tile_kernel
from pullback._codegen.cpu.loops import loop_kernel
from pullback._codegen.language import Kernel
from pullback._codegen.spec import SCRATCH, Arguments, Check, Outline, Place
from pullback._ir.sizes import Dim, size_hint
from pullback._loops.blocks import Launch, Part
from pullback._loops.heuristics import contraction
from pullback._loops.heuristics.gemm import choose_blocking, choose_tiling
from pullback._loops.heuristics.loops import Loops, Stream, choose_loops
from pullback._loops.ir import Buffer, Nest
from pullback._loops.machine import Target
from pullback._loops.rules import SHORT

SPECIALISED_EXTENT = 16
NEAR_BYTES, LONG_RUN = 2048, 256
MAX_FETCHED = 16  # buffers; a long chain of nests may have hundreds

_WRITERS: dict[type, Callable[[Outline], Kernel]] = {
    Loops: loop_kernel,
    Tiles: tile_kernel,
    gemv.Dots: gemv.dots_kernel,
    sort.Sort: sort.sort_kernel,
    attention.Attention: attention.attention_kernel,
}


class Call(NamedTuple):
    key: Hashable  # all that the kernel's code depends on
    kernel: Callable[[], Kernel]
    places: list[Place]
    facts: list[Dim]
    scratch_bytes: Dim  # for each thread


def _runs_straight(nest: Nest, buffers: list[Buffer]) -> bool:
    steps = {access.strides[-1] for access in nest.accesses() if access.buffer.home in buffers}
    return steps == {1} and size_hint(nest.extents[-1]) >= LONG_RUN


def _streams(launch: Launch, part: Part, arguments: Arguments) -> tuple[Stream, ...]:
    """The part with the most arithmetic fetches the next block, in step with its own progress.

    A lone nest that runs straight through memory only needs to be a little ahead of itself.
    """
    nest, axis, _ = part
    if axis is None or part is not max(
        launch.parts, key=lambda other: size_hint(other.nest.work())
    ):
        return ()
    block, stride = nest.size // launch.rows * launch.step, nest.size // nest.extents[axis]
    fetched = [b for b in launch.moving() if b.size == nest.size and b not in launch.private]
    near = launch.passes == 1 and not nest.reduced[axis]
    if near and not _runs_straight(nest, fetched):
        return ()
    return tuple(
        Stream(
            arguments.place(b, NEAR_BYTES // b.dtype.itemsize if near else block, stride),
            b.dtype.itemsize,
            near,
            b in launch.writes,
        )
        for b in fetched[:MAX_FETCHED]
    )


def _schedule(
    launch: Launch, part: Part, fixed: list[int], target: Target, arguments: Arguments
) -> tuple[Any, Dim]:
    """The schedule for one block, and the bytes of scratch that it needs."""
    nest = part.nest
    if nest.of_kind("sort"):
        length = nest.size // nest.parallel_size
        return sort.Sort(arguments.place(SCRATCH)), sort.scratch_bytes(length)
    if nest.of_kind("attend"):
        return attention.schedule(nest, target, arguments)
    extents = tuple(
        n // launch.rows * launch.step if axis == part.axis else n
        for axis, n in enumerate(nest.extents)
    )
    if launch.streams and (axes := contraction.streamed_axes(nest)):
        return gemv.schedule(nest, axes, target, arguments)
    if axes := contraction.matmul_axes(nest):
        tiling = choose_tiling(nest, axes, extents, target, fixed)
        *blocking, scratch = choose_blocking(nest, axes, extents, tiling, target)
        # A transposed A is summed over a batch, as a rule, so this kernel will meet other depths.
        facts, deep = (
            tuple(map(arguments.fact, blocking)),
            bool(blocking[-1] or tiling.gathers or tiling.turned),
        )
        schedule = Tiles(axes, tiling, facts, arguments.place(SCRATCH), deep)
        return schedule, scratch * axes.dtype.itemsize
    if (axes := contraction.dots_axes(nest)) and (part.axis != axes.m or launch.blocks == 1):
        return gemv.schedule(nest, axes, target, arguments)
    streams = _streams(launch, part, arguments) if launch.blocks != 1 else ()
    return choose_loops(nest, extents, fixed, target, part.axis)._replace(streams=streams), 0


def _pointwise(launch: Launch, part: Part, arguments: Arguments) -> Call:
    stretch = arguments.place(None, 0, 1), arguments.fact(launch.step)
    outline = arguments.outline(body_of(part.nest), None, (), False, stretch)
    write = partial(stretch_kernel, outline)
    return Call(("pointwise", outline), write, list(arguments.places), arguments.facts, 0)


def call_of(
    launch: Launch, part: Part, target: Target, specialise: bool, checks: list[Check]
) -> Call:
    if use_of(part.nest):
        return _pointwise(launch, part, Arguments(checks))
    nest, cut = part.nest, part.axis if launch.blocks != 1 else None
    longest = SPECIALISED_EXTENT if specialise else SHORT
    fixed = [
        axis
        for axis, extent in enumerate(nest.extents)
        if size_hint(extent) <= longest and axis != cut
    ]
    arguments = Arguments(checks)
    schedule, scratch = _schedule(launch, part, fixed, target, arguments)
    outline = arguments.outline(nest, cut, fixed, specialise, schedule)
    write = partial(_WRITERS[type(schedule)], outline)
    return Call(outline, write, list(arguments.places), arguments.facts, scratch)
