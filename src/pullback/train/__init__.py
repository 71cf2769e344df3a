"""A training loop with validation, early stopping, logs and checkpoints, on one or many ranks."""

from pullback.train._checkpoint import restore
from pullback.train._fit import fit
from pullback.train._steps import evaluate

__all__ = ["evaluate", "fit", "restore"]
