"""All that is needed to run a plan, and nothing of the compiler, so that it can be stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.formulas import Evaluator
from pullback._ir.sizes import Size, Sizes
from pullback._ir.source import Source
from pullback._loops.machine import Machine
from pullback._primitives.indexing import Failure
from pullback._support.dtypes import Array


def _as_words(values: Sequence[int]) -> Array:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise MemoryError(f"cannot allocate or count as many as {max(values):,}") from None


class Words:
    """The VM's table, with gaps for what depends on sizes, and for addresses."""

    def __init__(self, words: Sequence[Any], formulas: dict[Size, int]) -> None:
        """A word is a size, or has an `address`. Symbolic sizes get their numbers in `formulas`."""
        self._fixed = _as_words([word if isinstance(word, int) else 0 for word in words])
        self._varying = np.flatnonzero([type(word) is Size for word in words])
        self._which = _as_words(
            [formulas.setdefault(words[at], len(formulas)) for at in self._varying.tolist()]
        )
        self._linked = np.flatnonzero([not isinstance(word, int | Size) for word in words])
        self._symbols = [words[at] for at in self._linked.tolist()]  # loaded while this lives

    def fill(self, values: Sequence[int]) -> Array:
        """Given the values of the formulas."""
        words = self._fixed.copy()
        words[self._varying] = _as_words(values)[self._which]
        words[self._linked] = [symbol.address for symbol in self._symbols]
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
    is_patched: bool  # whether the VM writes to its table
    has_externs: bool
    has_effects: bool  # whether it calls a user's function or another process
    picks: dict[tuple[int, int], int]  # the autotuner's

    def covers(self, sizes: Sizes) -> bool:
        """Kernels never have to think of empty tensors."""
        return min(self.never_empty(sizes)[0], default=1) > 0


class StaleError(Exception):
    """A stored plan does not fit the library that is installed now."""
