"""The area under the ROC curve."""

import math
from typing import Any

import numpy as np

import pullback as pb
from pullback._support.dtypes import KIND, Array
from pullback._tensor.scope import tracing
from pullback._tensor.tensor import Tensor
from pullback.distributed import size
from pullback.distributed._world import world
from pullback.metrics._inputs import require_scale
from pullback.metrics._metric import NO_SAMPLES, Metric
from pullback.metrics._task import Task

IGNORED = -1


class AUROC(Task):
    """The chance that a member of a class scores above a non-member; a tie counts as a half.

    It is exact, so it keeps every score. Binary and multilabel scores may be on any scale.
    Multiclass ones are probabilities, or logits if `logits`, and each class is set against the
    rest. The area of a class with no members, or no others, is NaN, and so is a "macro" mean that
    includes it. See `Precision` for the other arguments.

    >>> pb.metrics.AUROC("binary")([0.1, 0.4, 0.4, 0.8], [0, 0, 1, 1]).compute().item()
    0.875
    """

    totals: list[tuple[Tensor, Tensor]]  # pieces of the scores and of the labels

    def __init__(
        self,
        task: str,
        *,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: str | None = "macro",
        logits: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(task, num_classes, num_labels, average, ignore_index, logits)
        self.totals = []

    def reset(self) -> None:
        """Forget all batches."""
        self.totals = []

    def compute(self, sync: bool = True) -> Tensor:
        """The area, as `Metric.compute` describes. With several ranks, call it outside `jit`."""
        pieces: Any = self.totals
        if sync and size() > 1:  # the ranks may have different numbers of samples
            shares = world().share("computing AUROC", pb.tree.map(np.asarray, pieces))
            pieces = [piece for share in shares for piece in share]
        if not pieces:
            raise ValueError(f"AUROC: {NO_SAMPLES}")
        shape = () if self._is_scalar() else (self._columns,)
        area: Tensor = pb.callback(self._area, pb.Spec(shape, pb.float64), *_concat_pieces(pieces))
        return area

    def _measure(self, preds: Any, target: Any) -> list[tuple[Tensor, Tensor]]:
        scores, labels, counted = self._rows(preds, target)
        if self.task == "multiclass":
            if KIND[scores.dtype] != "f":
                raise TypeError("AUROC: needs a floating score for each class, not labels")
            counted = require_scale("AUROC", scores, counted, self.logits)
        elif KIND[scores.dtype] != "f":
            scores = pb.astype(scores, pb.float64)
        return [(pb.copy(scores), pb.astype(pb.where(counted, labels, IGNORED), pb.int32))]

    def _add(self, other: Metric) -> None:
        pieces = [*self.totals, *other.totals]
        # A list that grew would be traced again at each call. Elsewhere, joining is a waste.
        self.totals = [_concat_pieces(pieces)] if tracing.scope and pieces else pieces
        if self._is_batch:
            self._is_batch = False

    def _area(self, scores: Array, labels: Array) -> Array:
        if not (labels != IGNORED).any():
            raise ValueError(f"AUROC: {NO_SAMPLES}")
        if self.task == "multiclass":
            scores, labels = scores[labels != IGNORED], labels[labels != IGNORED]
            scores = _log_probabilities(scores) if self.logits else scores
            labels = labels[:, None] == np.arange(self._columns)
        if self.task == "binary" or self.average == "micro":
            return np.asarray(_binary_area(scores.ravel(), labels.ravel()))
        areas = np.array([_binary_area(*pair) for pair in zip(scores.T, labels.T, strict=True)])
        if self.average != "weighted":
            return areas if self.average == "none" else np.asarray(areas.mean())
        members = (labels == 1).sum(axis=0)
        total = (areas * members)[members > 0].sum()
        return np.asarray(total / members.sum() if members.any() else math.nan)


def _concat_pieces(pieces: list[Any]) -> tuple[Tensor, Tensor]:
    scores, labels = (pb.concat(list(map(pb.asarray, x))) for x in zip(*pieces, strict=True))
    return scores, labels


def _log_probabilities(logits: Array) -> Array:
    """Rows that differ only in order or by a constant get the same bits, so ties stay ties."""
    x = np.nan_to_num(logits.astype(np.float64), posinf=1e300, neginf=-1e300)
    x -= x.max(axis=1, keepdims=True)
    others = np.exp(np.sort(x, axis=1)[:, :-1]).sum(axis=1, keepdims=True)
    result: Array = x - np.log1p(others)  # log1p keeps confident rows apart
    return result


def _binary_area(scores: Array, labels: Array) -> float:
    """The Mann-Whitney statistic, counted in integers."""
    members, others = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    pairs = members.size * others.size
    twice = sum(int(np.searchsorted(others, members, side).sum()) for side in ("left", "right"))
    return twice / (2 * pairs) if pairs else math.nan
