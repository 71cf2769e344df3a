"""Optimisers, with PyTorch's names and defaults; schedules, clipping and accumulation.

The arguments and methods that all optimisers share are under `Optimizer`.

A schedule, such as `cosine_lr(...)`, is a function from the number of steps taken to a learning
rate. Pass it as `lr`; it needs no `step()` of its own.
"""

from pullback._support import pickling as _pickling
from pullback._support.hints import names as _hints
from pullback.optim._accumulation import Accumulate
from pullback.optim._adam import Adam, AdamW
from pullback.optim._adaptive import Adagrad, RMSprop
from pullback.optim._averaging import AveragedModel
from pullback.optim._clipping import (
    clip_grad_norm,
    clip_grad_norm_,
    clip_grad_value,
    clip_grad_value_,
    get_total_norm,
)
from pullback.optim._lbfgs import LBFGS
from pullback.optim._muon import Muon
from pullback.optim._optimizer import Optimizer
from pullback.optim._schedules import (
    cosine_lr,
    exponential_lr,
    linear_lr,
    sequential_lr,
    step_lr,
    warmup_lr,
)
from pullback.optim._sgd import SGD
from pullback.optim._sparse_adam import SparseAdam

__all__ = [
    "LBFGS",
    "SGD",
    "Accumulate",
    "Adagrad",
    "Adam",
    "AdamW",
    "AveragedModel",
    "Muon",
    "Optimizer",
    "RMSprop",
    "SparseAdam",
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value",
    "clip_grad_value_",
    "cosine_lr",
    "exponential_lr",
    "get_total_norm",
    "linear_lr",
    "sequential_lr",
    "step_lr",
    "warmup_lr",
]

_pickling.register_public_names(globals())
_hints.hint_module(globals(), SGD, Adagrad, Adam, AdamW, RMSprop)
