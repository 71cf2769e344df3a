"""Metrics that follow from counts of right and wrong predictions for each class."""

import math
from typing import Any

import pullback as pb
from pullback._array.arguments import require, whole_number
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.metrics._inputs import class_labels
from pullback.metrics._task import Task


class _Counts(Task):
    """`totals` has four rows: true positives, predicted positives, true members, and samples."""

    top_k = 1

    def __init__(
        self,
        task: str,
        *,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: str | None = "micro",
        threshold: float = 0.5,
        logits: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(task, num_classes, num_labels, average, ignore_index, logits)
        if not 0 < threshold < 1:
            raise ValueError(
                f"{type(self).__name__}: threshold is a probability above 0 and below 1, even "
                f"with logits=True, not {threshold}"
            )
        self.threshold = float(threshold)
        self.totals = pb.zeros((4, self._columns), dtype=pb.int64)

    def _measure(self, preds: Any, target: Any) -> Tensor:
        preds, target, counted = self._rows(preds, target)
        if KIND[preds.dtype] == "f":
            choose = self._choose if self.task == "multiclass" else self._decide
            preds = choose(preds, target, counted)
        elif self.top_k > 1:
            raise TypeError(f"{type(self).__name__}: top_k needs floating scores, not labels")
        else:
            classes = self._columns if self.task == "multiclass" else 2
            preds = class_labels(type(self).__name__, "preds", preds, classes, counted)
        if self.task != "multiclass":
            masks = preds * target, preds, target, counted
            return pb.stack([pb.sum(pb.astype(x, pb.int64), axis=0) for x in masks])
        pairs = (target, counted & (preds == target)), (preds, counted), (target, counted)
        rows = [pb.bincount(x, pb.astype(on, pb.int64), length=self._columns) for x, on in pairs]
        return pb.stack([*rows, pb.broadcast_to(pb.sum(rows[2]), (self._columns,))])

    def _decide(self, scores: Tensor, target: Tensor, counted: Tensor) -> Tensor:
        """1 for each score above the threshold. Logits are never guessed from their range."""
        threshold = self.threshold
        if self.logits:
            threshold = math.log(threshold / (1 - threshold))
        else:
            problem = "preds has a value outside [0, 1]; for logits, pass logits=True"
            inside = ~((scores < 0) | (scores > 1)) | ~counted
            scores = require(inside, scores, f"{type(self).__name__}: {problem}")
        return pb.astype((scores > threshold) & counted, pb.int64)

    def _choose(self, scores: Tensor, target: Tensor, counted: Tensor) -> Tensor:
        """The true class if it is among the `top_k`, else the best. The first of equals wins."""
        best = pb.argmax(scores, axis=1)
        if self.top_k == 1:
            return best
        own = pb.take_along_axis(scores, target[:, None], axis=1)
        ahead = (scores > own) | ((scores == own) & (pb.arange(self._columns) < target[:, None]))
        return pb.where(pb.sum(ahead, axis=1) < self.top_k, target, best)

    def _value(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        hits, predicted, members, samples = pb.unstack(pb.astype(totals, pb.float64))
        above, below = self._fraction(hits, predicted, members, samples)
        if self.task == "binary" or self.average == "micro":
            value = _ratio(pb.sum(above), pb.sum(below))
        elif self.average == "none":
            value = _ratio(above, below)
        else:
            occurs = predicted + members if self.task == "multiclass" else samples
            weights = members if self.average == "weighted" else pb.astype(occurs > 0, pb.float64)
            value = _ratio(pb.sum(weights * _ratio(above, below)), pb.sum(weights))
        return pb.sum(samples), value

    def _fraction(
        self, hits: Tensor, predicted: Tensor, members: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The numerator and the denominator for each class."""
        raise NotImplementedError


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """0 / 0 is 0, as in scikit-learn."""
    return above / pb.where(below == 0, 1, below)


class Accuracy(_Counts):
    """The share of predictions that are right. See `Precision` for the arguments.

    With `top_k`, a multiclass sample is right if its class is among the `top_k` best scores; of
    equal scores the first class is the better, as in `argmax`. The accuracy of one class is its
    recall. In a multilabel task, each label of each sample counts by itself.

    >>> top2 = pb.metrics.Accuracy("multiclass", num_classes=3, top_k=2)
    >>> top2.update([[0.0, 2.0, 1.0], [3.0, 2.0, 1.0]], [2, 2])
    >>> top2.compute().item()
    0.5
    """

    def __init__(
        self,
        task: str,
        *,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: str | None = "micro",
        threshold: float = 0.5,
        logits: bool = False,
        ignore_index: int | None = None,
        top_k: int = 1,
    ) -> None:
        super().__init__(
            task,
            num_classes=num_classes,
            num_labels=num_labels,
            average=average,
            threshold=threshold,
            logits=logits,
            ignore_index=ignore_index,
        )
        self.top_k = whole_number("Accuracy", "top_k", top_k, 1)
        if top_k > (self._columns if task == "multiclass" else 1):
            raise ValueError(f"Accuracy: top_k={top_k} needs a multiclass task of as many classes")

    def _fraction(
        self, hits: Tensor, predicted: Tensor, members: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.task == "multiclass":
            return hits, members
        return samples - predicted - members + 2 * hits, samples


class Precision(_Counts):
    """The share of the predictions of a class that are right, or 0 if there are none.

    `update(preds, target)` takes integer labels like `target`, or floating scores. Classes and
    labels lie along axis 1.

    Args:
        task: "binary", "multiclass" with `num_classes`, or "multilabel" with `num_labels`.
        average: "micro" pools the classes, "macro" is their mean, "weighted" is a mean by their
            numbers of members, and None gives a value for each.
        threshold: A binary or multilabel score is positive if its probability is above this.
        logits: Such scores are logits, and not probabilities.
        ignore_index: Targets that equal it are left out.

    Raises:
        ValueError: In `update`, for a wrong shape, a label out of range, a NaN, or a probability
            outside [0, 1].

    >>> precision = pb.metrics.Precision("multiclass", num_classes=3, average=None)
    >>> precision.update([0, 0, 1, 2], [0, 1, 1, 0])
    >>> precision.compute().tolist()
    [0.5, 1.0, 0.0]
    """

    def _fraction(
        self, hits: Tensor, predicted: Tensor, members: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        return hits, predicted


class Recall(_Counts):
    """The share of the members of a class that are found. See `Precision` for the arguments.

    >>> pb.metrics.Recall("binary", logits=True)([2.0, -1.0, 0.3], [1, 1, 0]).compute().item()
    0.5
    """

    def _fraction(
        self, hits: Tensor, predicted: Tensor, members: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        return hits, members


class F1Score(_Counts):
    """The harmonic mean of precision and recall. See `Precision` for the arguments.

    >>> pb.metrics.F1Score("binary")([1, 1, 1], [1, 0, 0]).compute().item()
    0.5
    """

    beta = 1.0

    def _fraction(
        self, hits: Tensor, predicted: Tensor, members: Tensor, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (1 + self.beta**2) * hits, self.beta**2 * members + predicted


class FBetaScore(F1Score):
    """The F-score in which recall weighs `beta` times as much as precision.

    The other `settings` are those of `Precision`.

    >>> pb.metrics.FBetaScore("binary", beta=2)([1, 1, 1, 1], [1, 0, 0, 0]).compute().item()
    0.625
    """

    def __init__(self, task: str, *, beta: float = 1.0, **settings: Any) -> None:
        super().__init__(task, **settings)
        if not 0 <= beta < math.inf:
            raise ValueError(f"FBetaScore: beta must be finite and 0 or more, not {beta}")
        self.beta = float(beta)
