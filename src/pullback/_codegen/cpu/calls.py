"""From a nest and its schedule to a kernel, and that kernel's arguments."""

from collections.abc import Callable, Hashable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from pullback._codegen.cpu.loops import PlainLoops, PrefetchStream
from pullback._codegen.cpu.routine_spec import RoutineArguments
from pullback._codegen.language import Kernel
from pullback._codegen.spec import SHARD, Arguments, Dynamic
from pullback._ir.loop_ops import VARIABLE, Bounds
from pullback._ir.sizes import Dim, defer
from pullback._loops import tuning
from pullback._loops.heuristics.attention import Attention
from pullback._loops.heuristics.gemm import Gemm
from pullback._loops.heuristics.gemv import Gemv
from pullback._loops.heuristics.scatter import ShardedScatter
from pullback._loops.heuristics.sort import Quicksort
from pullback._loops.ir import Nest, OrderedNest
from pullback._loops.machine import Machine
from pullback._loops.parts import Part
from pullback._loops.routines import Routine
from pullback._loops.schedule import Opt, apply, find_microkernel
from pullback._support.dtypes import int32

# A microkernel is a named tuple of parameters, with `sizes` that become arguments and the
# `scratch_bytes` that each thread needs, and a writer that is made from its spec. A writer's module
# is only loaded when a kernel of its kind is compiled.
WRITERS: dict[type, str] = {
    Nest: "loops.LoopWriter",
    OrderedNest: "spmd.SpmdWriter",
    Routine: "routine.RoutineWriter",
    Gemm: "gemm.GemmWriter",
    Gemv: "gemv.GemvWriter",
    Attention: "attention.attention_writer",
    Quicksort: "sort.SortWriter",
    ShardedScatter: "scatter.ScatterWriter",
}


class KernelCall(NamedTuple):
    key: Hashable  # all that the kernel's code depends on
    kernel: Callable[[], Kernel]
    dynamics: list[Dynamic]
    constants: list[Dim]
    scratch_bytes: Dim  # for each thread


def _write(writer: str, spec: Any, machine: Machine) -> Kernel:
    module, name = writer.split(".")
    body = getattr(import_module(f"{__package__}.{module}"), name)(spec)
    body.kernel.vector_bytes, body.kernel.fma_bytes = machine.vector_bytes, machine.fma_bytes
    kernel: Kernel = body.write()
    return kernel


def _bind_streams(part: Part, arguments: Arguments) -> tuple[PrefetchStream, ...]:
    nest, found = part.nest, (x.arg for x in part.schedule if x.opt is Opt.PREFETCH and x.arg)
    streams = []
    for buffers, near, written in found:
        (cut,) = part.grid
        stride = nest.size // nest.extents[cut.axis or 0]
        for buffer in buffers:
            # The last block fetches itself: a page that is not mapped takes a walk for each line.
            last = None if near else defer(max, buffer.size - stride * cut.arg, 0)
            ahead = tuning.NEAR_BYTES // buffer.dtype.itemsize
            ahead = ahead if last is None else defer(min, stride * cut.arg, last)
            start = arguments.dynamic(buffer.home, ahead, (stride,), last)
            streams.append(PrefetchStream(start, buffer.dtype.itemsize, near, buffer in written))
    return tuple(streams)


def make_routine_call(
    routine: Routine, specialize: bool, checks: list[Bounds], machine: Machine
) -> KernelCall:
    arguments = RoutineArguments(checks, routine, specialize)
    key = WRITERS[Routine], arguments.specify_routine()
    write = partial(_write, *key, machine)
    return KernelCall(key, write, arguments.dynamics, arguments.constants, 0)


def make_call(part: Part, specialize: bool, checks: list[Bounds], machine: Machine) -> KernelCall:
    nest, arguments = part.nest, Arguments(checks, [x.axis for x in part.grid])
    if microkernel := find_microkernel(part.schedule):
        writer, scratch = WRITERS[type(microkernel)], microkernel.scratch_bytes
        if isinstance(microkernel, Gemm) and microkernel.tiling.dots:
            is_exact = microkernel.axes.dtype is int32
            writer = "gemm_integers.IntegerWriter" if is_exact else "gemm_pairs.PairWriter"
        schedule = arguments.bind(microkernel)
        if any(x.opt is Opt.SHARD for x in part.grid):
            schedule = schedule._replace(shard=arguments.dynamic(SHARD))
    else:
        order, varies = apply(nest, part.schedule), nest.varies_along()
        variables = (at for at, op in enumerate(nest.ops) if op.opcode is VARIABLE)
        varying = tuple(at for at in variables if order.vector in varies[at])
        schedule = PlainLoops(order, _bind_streams(part, arguments), varying)
        writer, scratch = WRITERS[type(nest)], 0
    specialize &= not isinstance(nest, OrderedNest)
    spec = arguments.specify(nest, part.fixed, specialize, schedule)
    key = writer, spec
    write = partial(_write, *key, machine)
    return KernelCall(key, write, arguments.dynamics, arguments.constants, scratch)
