"""Optimisers, with PyTorch's names and defaults."""

from pullback.optim._adam import Adam, AdamW
from pullback.optim._optimizer import Optimizer
from pullback.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
