"""Checks of scores and labels. Those on values are part of the program, so they hold under jit."""

from typing import Any

import pullback as pb
from pullback._array.arguments import require
from pullback._support.dtypes import KIND, accumulator_type
from pullback._tensor.tensor import Tensor

SUM_TOLERANCE = 0.02  # how far from 1 probabilities may sum, since they may have been bfloat16


def operands(name: str, preds: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Both without gradients, and half types as float32."""
    preds, target = (pb.stop_gradient(pb.asarray(x)) for x in (preds, target))
    if "c" in (KIND[preds.dtype], KIND[target.dtype]):
        raise TypeError(f"{name}: not defined for complex numbers")
    return pb.astype(preds, accumulator_type(preds.dtype)), target


def class_labels(
    name: str, what: str, x: Tensor, classes: Any, counted: Tensor | bool = True
) -> Tensor:
    """`x` as int64, and 0 where it is not `counted`."""
    x = pb.where(counted, x, pb.zeros_like(x))
    labels = pb.astype(x, pb.int64)
    valid = (labels >= 0) & (labels < classes)
    if KIND[x.dtype] == "f":
        valid = valid & (pb.floor(x) == x) & pb.isfinite(x)
    last = classes - 1 if type(classes) is int else "the last class"
    problem = f"{name}: {what} has a label that is not a whole number from 0 to {last}"
    labels = pb.where(valid, labels, 0)  # or an index check may be the one that reports it
    return require(valid, labels, problem + ", nor ignore_index" * (what == "target"))


def counted_targets(target: Tensor, ignore_index: int | None) -> Tensor:
    if ignore_index is None:
        return pb.ones_like(target, dtype=pb.bool)
    wide = pb.astype(target, pb.float64 if KIND[target.dtype] == "f" else pb.int64)
    return wide != ignore_index


def require_numbers(name: str, scores: Tensor, counted: Tensor) -> Tensor:
    return require(~pb.isnan(scores) | ~counted, scores, f"{name}: preds has a NaN")


def require_scale(name: str, rows: Tensor, counted: Tensor, logits: bool) -> Tensor:
    """`counted`, checked: the rows, whose classes lie along the last axis, are as `logits` says."""
    sums_to_one = pb.abs(pb.sum(rows, axis=-1) - 1) <= SUM_TOLERANCE
    are_probabilities = pb.all((sums_to_one & pb.all(rows >= 0, axis=-1)) | ~counted)
    if logits:
        problem = "each row of preds sums to 1, like probabilities; for those, pass logits=False"
        return require(~are_probabilities | ~pb.any(counted), counted, f"{name}: {problem}")
    problem = "preds are not probabilities that sum to 1; for logits, pass logits=True"
    return require(are_probabilities, counted, f"{name}: {problem}")
