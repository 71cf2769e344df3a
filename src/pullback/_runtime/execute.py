"""Choosing a tier for a program, by the program alone, so that results repeat."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from pullback._ir import interpreter
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.sizes import NO_SIZES, Name, Sizes
from pullback._primitives.higher_order import has_jitted_call, origins, work
from pullback._runtime.stages import is_staged, stages
from pullback._runtime.transaction import Protection, Reuse
from pullback._support import memory
from pullback._support.devices import CPU, GPUS
from pullback._support.dtypes import Array
from pullback._support.options import options

if TYPE_CHECKING:
    from pullback._runtime.gpu.device import Device

# Takes over a list of input arrays, and gives the outputs. Only a `Transaction`'s are overwritten.
Executable: TypeAlias = Callable[[list[Array]], list[Array]]

LARGE = 1 << 16  # elements; below this, NumPy is done before a kernel could be looked up
REPEATED_WORK = 1 << 13  # elements in all, from which a part of a training step is compiled
ONE_OFF_WORK = 1 << 25  # elements in all; NumPy is done with fewer before a plan could be made


@cache
def gpu(name: str) -> "Device":
    """The back end of a GPU. It raises if the GPU, its driver or its extra is missing."""
    opened: Device = importlib.import_module(f"pullback._runtime.{name}.device").open_device()
    return opened


def present() -> tuple[str, ...]:
    """The devices that work on this machine."""
    found = [CPU]
    for name in GPUS:
        with suppress(ImportError, RuntimeError):
            found += [name] * bool(gpu(name))
    return tuple(found)


def is_compiled(program: Program, jitted: bool = False, device: str = CPU) -> bool:
    if options.compile == "never" or options.check_nans:
        return False
    return jitted or device is not CPU or options.compile == "always" or work(program) >= LARGE


def get_settings() -> tuple[str, bool, int, bool]:
    """The options that bear on how a program runs."""
    return options.compile, options.check_nans, options.threads, options.autotune


def is_native(device: str) -> bool:
    """Whether loops may follow changing sizes in compiled code."""
    return device is CPU and options.compile != "never" and not options.check_nans


def executable(
    program: Program,
    reuse: Reuse = (),
    jitted: bool = False,
    sizes: Sizes = NO_SIZES,
    device: str = CPU,
) -> Executable:
    """`sizes` are the values of the program's names."""
    if program.free or is_staged(program, is_native(device)):
        return _with_names(program, reuse, jitted, sizes, device)
    if is_compiled(program, jitted or is_staged(program, False), device):
        return _compile(program, reuse, jitted, device, options.threads, options.autotune)
    run = interpreted(program := _drop_repeated_prints(program) if has_prints(program) else program)
    if device is not CPU:
        return _giving_residents(device, run, np.asarray)
    updated = {index: at for index, at in reuse if origins(program)[at] == index}
    return partial(_interpret_in_place, program, updated) if updated else run


@memoize_on_program
def _drop_repeated_prints(program: Program) -> Program:
    """What a backward pass computes again may hold prints that nothing waits for."""
    from pullback._loops.pruning import prune
    from pullback._loops.simplify import expand, scans_as_while_loops

    return prune(scans_as_while_loops(expand(program)))


@memoize_on_program
def has_prints(program: Program) -> bool:
    return any(hasattr(step.op, "gate") for step in program.all_steps())


def protection(
    program: Program, reuse: Reuse, jitted: bool, sizes: Sizes, device: str
) -> Protection:
    """What the transactions of `executable`, with these arguments, have in common."""
    return Protection(
        program, reuse, partial(executable, jitted=jitted, sizes=sizes, device=device)
    )


def interpreted(program: Program) -> Executable:
    """What runs it on NumPy."""
    return partial(_interpret, program)


def _interpret(program: Program, arrays: list[Array]) -> list[Array]:
    """The interpreter empties its list, and overwrites what that alone holds."""
    return interpreter.run(program, arrays if type(arrays) is list else list(arrays))


def _interpret_in_place(program: Program, updated: dict[int, int], arrays: Any) -> list[Array]:
    """Ctrl-C can stop the interpreter at any step, so all that it may overwrite is at risk."""
    arrays.begin(updated, can_resume=False)
    results = interpreter.run(
        program, [memory.lend(x) if index in updated else x for index, x in enumerate(arrays)]
    )
    for index, at in updated.items():
        if memory.is_lent(results[at]):
            results[at] = arrays[index]
    return results


def _giving_residents(device: str, run: Executable, take: Callable[[Any], Any]) -> Executable:
    return lambda arrays: [cast(Any, gpu(device).upload(x)) for x in run(list(map(take, arrays)))]


def _for_sizes(
    program: Program, sizes: Sizes, reuse: Reuse, specialize: bool, device: str
) -> Executable | None:
    """None if a symbolic size is 0. `specialize` lets kernels fix the sizes of short axes."""
    # LLVM is slow to import, and so are the compiler's many modules.
    with memory.collector_paused():
        if device is CPU:
            from pullback._runtime.cpu import executable as on_cpu

            request = on_cpu.Request(reuse, specialize, options.threads, options.autotune)
            return on_cpu.for_sizes(program, sizes, request)
        from pullback._runtime.gpu import executable as on_gpu

        return on_gpu.for_sizes(program, sizes, reuse, gpu(device))


@memoize_on_program
def _compile(
    program: Program, reuse: Reuse, jitted: bool, device: str, threads: int, autotune: bool
) -> Executable:
    """`threads` and `autotune` are the current options. They are passed for the cache's key."""
    from pullback._loops.simplify import expand
    from pullback._runtime.templates import generalize

    with memory.collector_paused():
        template = None if is_staged(program, False) else generalize(expand(program))
        found = template and _for_sizes(*template, reuse, jitted, device)
        found = found or _for_sizes(program, {}, reuse, jitted, device)
    assert found
    return found


@dataclass(frozen=True)
class _StageRunner:
    """How the pieces of a staged program run, with all the options that bear on it."""

    jitted: bool
    device: str
    compile: str
    check_nans: bool
    threads: int
    autotune: bool

    @property
    def is_native(self) -> bool:
        return is_native(self.device)

    def __call__(self, piece: Program, sizes: Sizes, /) -> Executable:
        return executable(piece, (), self.jitted, sizes, self.device)


def _with_names(
    program: Program, reuse: Reuse, jitted: bool, sizes: Sizes, device: str
) -> Executable:
    from pullback._loops.simplify import expand

    if is_staged(program, is_native(device)) or not program.free <= sizes.keys():
        jitted = jitted or has_jitted_call(program)
        pieces = _StageRunner(jitted, device, *get_settings())
        program = _drop_repeated_prints(program) if has_prints(program) else program
        run = partial(stages(expand(program), pieces).run, sizes=sizes)
        return run if device is CPU else _giving_residents(device, run, gpu(device).upload)
    jitted = jitted or is_staged(program, False)
    eager = not jitted and options.compile != "always" and device is CPU
    if not eager and is_compiled(program, jitted, device):
        if found := _for_sizes(program, sizes, reuse, jitted, device):
            return found
        # An expert that gets no tokens may never get any, while the loads of the others change.
        empty = frozenset(name for name in program.free if sizes[name] == 0)
        if empty and (rest := _without(program, empty)).free:
            return executable(rest, reuse, jitted, sizes, device)
        jitted = False  # something is empty, which is seldom worth machine code of its own
    return executable(program.with_sizes(sizes), reuse, jitted, device=device)


@memoize_on_program
def _without(program: Program, empty: frozenset[Name]) -> Program:
    return program.with_sizes(dict.fromkeys(empty, 0))


def prepare(program: Program, reuse: Reuse, device: str) -> None:
    """Make the machine code of a jitted program now, as far as that can be done without data."""
    if is_compiled(program, True) and not is_staged(program, is_native(device)):
        _for_sizes(program, {name: name.hint for name in program.free}, reuse, True, device)
