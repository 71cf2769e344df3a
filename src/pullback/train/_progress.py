"""The plain numbers of a run: how far it has come, and what it has measured."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, float]

# The words that tell which way a figure improves. The first mode that matches holds.
_WORDS = {
    "min": "loss error err mse rmse mae mape nll perplexity ppl bpc wer cer",
    "max": "accuracy acc auc auroc auprc f1 fbeta fscore precision recall iou miou dice bleu rouge "
    "psnr ssim r2",
}


def infer_mode(monitor: str) -> str:
    words = set(re.split(r"[^a-z0-9]+", monitor.lower()))
    for mode, known in _WORDS.items():
        if words.intersection(known.split()) and not words & {"neg", "negative", "minus"}:
            return mode
    raise ValueError(
        f"fit: cannot tell from its name whether {monitor!r} should fall or rise. "
        'Pass mode="min" or mode="max".'
    )


@dataclass
class Means:
    """Means over samples, from those of batches."""

    samples: int = 0
    sums: Row = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # a batch may lack some figures

    def __post_init__(self) -> None:
        self.counts = dict.fromkeys(self.sums, self.samples) | self.counts  # version 1 has none

    def add(self, figures: Row, samples: int) -> None:
        self.samples += samples
        for name, value in figures.items():
            self.sums[name] = self.sums.get(name, 0.0) + value * samples
            self.counts[name] = self.counts.get(name, 0) + samples

    def row(self) -> Row:
        return {name: total / self.counts[name] for name, total in self.sums.items()}


@dataclass
class Progress:
    step: int = 0
    history: list[Row] = field(default_factory=list)  # a row for each finished epoch
    means: Means = field(default_factory=Means)  # of the epoch that is under way
    seconds: float = 0.0  # likewise
    best: int = 0  # the epoch, from 1, whose weights are kept; 0 if there is none
    traced: list[list[int]] = field(default_factory=list)  # see `Run._replay`
    # An `Experiment` for each value that `epochs` has had, in rising order. Version 1 has none.
    stages: list[dict[str, Any]] = field(default_factory=list)

    def has_stalled(self, patience: int | None) -> bool:
        return patience is not None and len(self.history) - self.best >= patience

    def improved(self, monitor: str, mode: str) -> bool:
        """Whether an epoch since the best one is better than it."""
        if monitor not in (last := self.history[-1]):
            raise ValueError(f"fit: cannot monitor {monitor!r}; the figures are {list(last)}")
        sign, best = 1 if mode == "min" else -1, self.history[self.best - 1]
        bar = sign * best[monitor] if self.best and monitor in best else math.inf
        later = self.history[self.best :]
        return any(sign * row[monitor] < bar for row in later if monitor in row)
