"""All that is needed to run a plan, and nothing of the compiler, so that it can be stored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback._ir.formulas import Evaluator
from pullback._ir.sizes import Dim, Size, Sizes
from pullback._ir.source import Source
from pullback._loops.machine import Machine
from pullback._primitives.indexing import Failure
from pullback._runtime.cpu.jit import MachineCode
from pullback._support.dtypes import Array


def _as_words(values: Sequence[int]) -> Array:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise MemoryError(f"cannot allocate or count as many as {max(values):,}") from None


class Words:
    """The driver's table, with gaps for what depends on sizes, and for kernels' addresses."""

    def __init__(self, words: Sequence[Dim], formulas: dict[Size, int]) -> None:
        """A word is a size or a `MachineCode`. The symbolic sizes get their numbers in `formulas`."""
        self._fixed = _as_words(
            [0 if type(word) in (Size, MachineCode) else word for word in words]
        )
        self._varying = np.flatnonzero([type(word) is Size for word in words])
        self._which = _as_words(
            [formulas.setdefault(words[at], len(formulas)) for at in self._varying.tolist()]
        )
        self._calls = np.flatnonzero([type(word) is MachineCode for word in words])
        self._codes = [
            words[at] for at in self._calls.tolist()
        ]  # they stay loaded while this lives

    def filled(self, values: Sequence[int]) -> Array:
        """Given the values of the formulas."""
        words = self._fixed.copy()
        words[self._varying] = _as_words(values)[self._which]
        words[self._calls] = [code.address for code in self._codes]
        return words


class ExecutionPlan(NamedTuple):
    machine: Machine  # that it was planned for
    words: Words
    # The words' formulas, the workspace's bytes, the threads of each launch, the types of the
    # new arrays, and the loops that each constant tabulates.
    numbers: Evaluator
    never_empty: Evaluator  # it only holds where none of these sizes is 0
    constants: list[Array | None]
    outputs: list[int]  # among the inputs and the new arrays
    checks: list[tuple[Failure, Source]]
    checked_sizes: Evaluator
    first_writes: dict[int, int]  # for each donated input, the instruction that starts to write it
    at_risk: tuple[int, ...]  # those that are written before a step that may fail
    routines: list[object]  # alive for the words that point into them; they may have effects

    def covers(self, sizes: Sizes) -> bool:
        """Kernels never have to think of empty tensors."""
        return min(self.never_empty(sizes)[0], default=1) > 0
