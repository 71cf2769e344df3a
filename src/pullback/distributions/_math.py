"""Small formulas that several distributions and transforms share."""

import math
from typing import Any

import pullback as pb
from pullback._tensor.tensor import Tensor

EULER = 0.5772156649015329
LOG_ROOT_TAU = math.log(math.tau) / 2


def weigh(weight: Any, log: Tensor) -> Tensor:
    """`weight * log`, where an impossible outcome that has no weight adds nothing."""
    return pb.multiply(weight, pb.where((weight == 0) & ~pb.isfinite(log), 0, log))


def sum_last(x: Tensor, count: int) -> Tensor:
    return pb.sum(x, axis=tuple(range(-count, 0))) if count else x


def log_multivariate_beta(alpha: Tensor) -> Tensor:
    return pb.subtract(pb.sum(pb.gammaln(alpha), axis=-1), pb.gammaln(pb.sum(alpha, axis=-1)))


def inside(x: Tensor, *, unit: bool = False) -> Tensor:
    """`x` moved off 0, and off 1 if `unit`, where rounding put it and a density may be infinite."""
    limits = pb.finfo(x.dtype)
    return pb.clip(x, float(limits.smallest_normal), 1 - float(limits.eps) / 2 if unit else None)
