"""Choices that depend on all that was written so far, and so are made outside the compiled step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pullback._support.dtypes import Array

# It changes the scores of the next token in place, given the rows so far and how many are new.
Constraint = Callable[[Array, Array, int], None]


def ban_repeats(size: int, scores: Array, text: Array, written: int) -> None:
    """No run of `size` tokens may stand twice in a row."""
    if text.shape[1] >= size:
        runs = np.lib.stride_tricks.sliding_window_view(text, size, axis=1)
        tail = text[:, None, text.shape[1] - size + 1 :]
        rows, places = np.nonzero((runs[..., :-1] == tail).all(axis=2))
        scores[rows, runs[rows, places, -1]] = -math.inf


def force(tokens: list[int], turn: int, scores: Array, text: Array, written: int) -> None:
    if written == turn:
        scores[:] = -math.inf
        scores[:, tokens] = 0


class Beams(NamedTuple):
    """The options of a beam search."""

    width: int
    length_penalty: float
    early_stopping: Any
    ends: list[int]
    most: int  # new tokens


class Search:
    """The beam search for one prompt. A hypothesis scores its mean log-probability, roughly."""

    def __init__(self, beams: Beams) -> None:
        self._beams, self.is_over = beams, False
        self._totals = np.array([0] + [-1e9] * (beams.width - 1), np.float32)  # all start alike
        self._finished: list[tuple[float, list[int]]] = []

    @property
    def best(self) -> list[int]:
        return self._finished[0][1]

    def advance(self, scores: Array, new: Array) -> tuple[Array, Array]:
        """Which beams go on, and with which tokens. `new` has what each has written so far."""
        (width, penalty, early, ends, most), length = self._beams, new.shape[1] + 1
        totals = (scores + self._totals[:, None]).ravel()
        count = min(max(2, 1 + len(ends)) * width, len(totals))  # so that enough do not end
        best = np.argpartition(-totals, count - 1)[:count]
        best = best[np.lexsort((best, -totals[best]))]
        parents, tokens = np.divmod(best, scores.shape[1])
        has_ended = np.isin(tokens, ends) | (length == most)
        if not self.is_over:
            self._finished += [
                (totals[best[at]] / length**penalty, [*new[parents[at]], tokens[at]])
                for at in np.flatnonzero(has_ended[:width])
            ]
            self._finished = sorted(self._finished, key=lambda x: -x[0])[:width]
        going = np.argsort(has_ended, kind="stable")[:width]
        self._totals = totals[best[going]]
        if len(self._finished) == width:
            horizon = most if early == "never" and penalty > 0 else length
            may_improve = self._totals[0] / horizon**penalty > self._finished[-1][0]
            self.is_over |= early is True or not may_improve
        return parents[going], tokens[going]
