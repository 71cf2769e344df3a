"""Choosing a tier for a program, by the program alone, so that results repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from pullback._backends.stages import is_staged, stages
from pullback._graph import reference
from pullback._graph.dtypes import Array
from pullback._graph.options import options
from pullback._graph.program import Program, derived
from pullback._graph.sizes import NO_SIZES, Sizes
from pullback._transforms.compound import has_jitted_call, work

# Takes over a list of input arrays, and gives the outputs.
Executable: TypeAlias = Callable[[list[Array]], list[Array]]
# Pairs of an input and an output that is to be written over it. The caller must own the input.
Reuse: TypeAlias = tuple[tuple[int, int], ...]

LARGE = 1 << 16  # elements; below this, NumPy is done before a kernel could be looked up


def is_compiled(program: Program, jitted: bool = False) -> bool:
    if options.compile == "never" or options.check_nans:
        return False
    return jitted or options.compile == "always" or work(program) >= LARGE


def executable(
    program: Program, reuse: Reuse = (), jitted: bool = False, sizes: Sizes = NO_SIZES
) -> Executable:
    """`sizes` are the values of the program's names."""
    if program.free or is_staged(program):
        return _with_names(program, reuse, jitted, sizes)
    if not is_compiled(program, jitted):
        return partial(reference.run, program)
    return _compiled(program, reuse, jitted, options.threads)


@derived
def _compiled(program: Program, reuse: Reuse, jitted: bool, threads: int) -> Executable:
    # LLVM is slow to import, and so are the compiler's many modules.
    from pullback._backends.cpu.executable import for_sizes
    from pullback._compiler.simplify import expanded
    from pullback._compiler.templates import generalised

    template = generalised(expanded(program))
    found = template and for_sizes(*template, reuse, jitted, threads)
    found = found or for_sizes(program, {}, reuse, jitted, threads)
    assert found
    return found


@dataclass(frozen=True)
class _Pieces:
    """How the pieces of a staged program run, with all the options that bear on it."""

    jitted: bool
    compile: str
    check_nans: bool
    threads: int

    def __call__(self, piece: Program, sizes: Sizes, /) -> Executable:
        return executable(piece, (), self.jitted, sizes)


def _with_names(program: Program, reuse: Reuse, jitted: bool, sizes: Sizes) -> Executable:
    from pullback._compiler.simplify import expanded

    if is_staged(program) or not program.free <= sizes.keys():
        pieces = _Pieces(
            jitted or has_jitted_call(program), options.compile, options.check_nans, options.threads
        )
        return partial(stages(expanded(program), pieces).run, sizes=sizes)
    if (jitted or options.compile == "always") and is_compiled(program, jitted):
        from pullback._backends.cpu.executable import for_sizes

        if found := for_sizes(program, sizes, reuse, jitted, options.threads):
            return found
        jitted = False  # something is empty, which is seldom worth machine code of its own
    return executable(program.with_sizes(sizes), reuse, jitted)


def prepare(program: Program, reuse: Reuse) -> None:
    """Make the machine code of a jitted program now, as far as that can be done without data."""
    if is_compiled(program, True) and not is_staged(program):
        from pullback._backends.cpu.executable import for_sizes

        sizes = {name: name.typical for name in program.free}
        for_sizes(program, sizes, reuse, True, options.threads)
