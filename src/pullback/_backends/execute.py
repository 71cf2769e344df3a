"""Choosing a tier for a program, by the program alone, so that results repeat."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from pullback._graph import reference
from pullback._graph.dtypes import Array
from pullback._graph.options import options
from pullback._graph.program import Program
from pullback._transforms.compound import work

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
    program: Program, reuse: Reuse = (), jitted: bool = False, specialise: bool = False
) -> Executable:
    """`specialise` lets the kernels fix the sizes of short axes, which others cannot reuse."""
    if not is_compiled(program, jitted):
        return partial(reference.run, program)
    from pullback._backends.cpu.executable import compiled  # LLVM is slow to import

    return compiled(program, reuse, specialise, options.threads).run
