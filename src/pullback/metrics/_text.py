"""Metrics of language models and of transcripts."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

import pullback as pb
from pullback import nn
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.metrics._inputs import class_labels, counted_targets, operands, require_scale
from pullback.metrics._metric import Metric


class Perplexity(Metric):
    """The exponential of the mean cross entropy of all tokens, except those of `ignore_index`.

    `update(preds, target)` takes `(..., vocabulary)` and `(...)`. It does not shift them.

    Args:
        logits: `preds` holds logits or log-probabilities. If false, it holds probabilities.

    Raises:
        ValueError: In `update`, for the wrong one of those, a wrong shape, or a token out of range.

    >>> perplexity = pb.metrics.Perplexity(ignore_index=-100)
    >>> perplexity.update(pb.zeros((1, 3, 8)), [[5, 2, -100]])
    >>> round(perplexity.compute().item(), 4)
    8.0
    """

    _shown_settings = ("ignore_index", "logits")

    def __init__(self, *, ignore_index: int | None = None, logits: bool = True) -> None:
        self.ignore_index = None if ignore_index is None else operator.index(ignore_index)
        self.logits = bool(logits)
        self.totals = pb.zeros(2, dtype=pb.float64)  # the cross entropy, and the tokens

    def _measure(self, preds: Any, target: Any) -> Tensor:
        preds, target = operands("Perplexity", preds, target)
        if KIND[preds.dtype] != "f" or not preds.ndim or preds.shape[:-1] != target.shape:
            raise ValueError(
                "Perplexity: takes floating preds (..., vocabulary) and a target (...), but preds "
                f"is {preds.dtype} {preds.shape} and target is {target.shape}"
            )
        rows, target = pb.reshape(preds, (target.size, preds.shape[-1])), pb.ravel(target)
        counted = counted_targets(target, self.ignore_index)
        tokens = class_labels("Perplexity", "target", target, rows.shape[1], counted)
        counted = require_scale("Perplexity", rows, counted, self.logits)
        losses = nn.cross_entropy(rows if self.logits else pb.log(rows), tokens, reduction="none")
        sums = pb.where(counted, losses, 0), counted
        return pb.stack([pb.sum(pb.astype(x, pb.float64)) for x in sums])

    def _value(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        entropy, tokens = pb.unstack(pb.astype(totals, pb.float64))
        return tokens, pb.exp(entropy / tokens)


class WordErrorRate(Metric):
    """The words substituted, inserted and deleted in all transcripts, over the words of `target`.

    `preds` and `target` are each a string, or equally many strings. Words are split at white
    space, and compared as they are, with their case and punctuation.

    >>> rate = pb.metrics.WordErrorRate()
    >>> rate.update(["the cat sat", "down"], ["the cat sits", "down"])
    >>> rate.compute().item()
    0.25
    """

    def __init__(self) -> None:
        self.totals = pb.zeros(2, dtype=pb.int64)  # the edits, and the words

    def _measure(self, preds: Any, target: Any) -> Tensor:
        heard, said = _sentences("preds", preds), _sentences("target", target)
        if len(heard) != len(said):
            raise ValueError(
                f"WordErrorRate: preds has {len(heard)} transcripts, but target has {len(said)}"
            )
        edits = sum(map(_edit_distance, heard, said))
        return pb.asarray([edits, sum(map(len, said))], dtype=pb.int64)

    def _value(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        edits, words = pb.unstack(pb.astype(totals, pb.float64))
        return words, edits / words


def _sentences(what: str, texts: Any) -> list[list[str]]:
    texts = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"WordErrorRate: {what} must be strings, not {type(text).__name__}")
    return [text.split() for text in texts]


def _edit_distance(first: list[str], second: list[str]) -> int:
    """Levenshtein's distance, by one row of its table at a time."""
    numbers = {word: at for at, word in enumerate(second)}
    words = np.array([numbers[word] for word in second], np.int64)
    row = places = np.arange(len(second) + 1)
    for done, word in enumerate(first, 1):
        differs = words != numbers.get(word, -1)
        row = np.concatenate([[done], np.minimum(row[:-1] + differs, row[1:] + 1)])
        row = np.minimum.accumulate(row - places) + places  # insertions, each from the left
    return int(row[-1])
