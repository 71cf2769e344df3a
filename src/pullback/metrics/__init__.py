"""Metrics that add up exactly over batches and ranks, with the names of torchmetrics."""

from pullback._support import pickling as _pickling
from pullback.metrics._classification import Accuracy, F1Score, FBetaScore, Precision, Recall
from pullback.metrics._metric import Metric
from pullback.metrics._ranking import AUROC
from pullback.metrics._text import Perplexity, WordErrorRate

__all__ = [
    "AUROC",
    "Accuracy",
    "F1Score",
    "FBetaScore",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "WordErrorRate",
]

_pickling.register_public_names(globals())
