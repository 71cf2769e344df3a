"""The plain numbers of a run: how far it has come, and what it has measured."""

import math
from dataclasses import dataclass, field
from typing import TypeAlias

Row: TypeAlias = dict[str, float]


@dataclass
class Means:
    """Means over samples, from those of batches."""

    samples: int = 0
    sums: Row = field(default_factory=dict)

    def add(self, figures: Row, samples: int) -> None:
        self.samples += samples
        for name, value in figures.items():
            self.sums[name] = self.sums.get(name, 0.0) + value * samples

    def row(self) -> Row:
        return {name: total / self.samples for name, total in self.sums.items()}


@dataclass
class Progress:
    step: int = 0
    history: list[Row] = field(default_factory=list)  # a row for each finished epoch
    means: Means = field(default_factory=Means)  # of the epoch that is under way
    seconds: float = 0.0  # likewise
    best: int = 0  # the epoch, from 1, whose weights are kept; 0 if there is none
    traced: list[list[int]] = field(default_factory=list)  # see `Run.resume`

    def improved(self, monitor: str, mode: str) -> bool:
        """Whether the last epoch is better than the best one so far."""
        if monitor not in (last := self.history[-1]):
            raise ValueError(f"fit: cannot monitor {monitor!r}; the figures are {list(last)}")
        sign, best = 1 if mode == "min" else -1, self.history[self.best - 1]
        bar = sign * best[monitor] if self.best and monitor in best else math.inf
        return sign * last[monitor] < bar
