"""Losses."""

from typing import Any

import pullback as pb
from pullback._graph.dtypes import KIND
from pullback._primitives.indexing import check_index
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._activations import below_maximum
from pullback.nn._operands import floats


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy between the softmax of the logits `input`, and `target`.

    The classes lie along axis 1, or along the only axis. `target` holds either class indices,
    without that axis, or probabilities, with it. An index out of range raises `IndexError`,
    unless it is `ignore_index`. `weight` has one factor for each class. `reduction` is "mean",
    "sum" or "none"; for indices, the mean is over the total weight of those that count.

    >>> round(nn.cross_entropy(pb.zeros((3, 2)), pb.asarray([0, 1, 1])).item(), 4)
    0.6931
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f"cross_entropy: reduction must be 'mean', 'sum' or 'none', not {reduction!r}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing={label_smoothing} is not from 0 to 1")
    target = pb.asarray(target)
    indexed = KIND[target.dtype] in "iu"
    (x, weight, shares), dtype = floats("cross_entropy", input, weight, None if indexed else target)
    axis = min(x.ndim - 1, 1)
    _check_shapes(x, target, weight, axis, indexed)
    classes, trailing = x.shape[axis], (1,) * (x.ndim - axis - 1)
    if weight is not None:
        weight = pb.reshape(weight, (classes, *trailing))
    x = below_maximum("cross_entropy", x, axis)
    log_total = pb.log(pb.sum(pb.exp(x), axis=axis, keepdims=True))

    def against(shares: Any) -> Tensor:
        return pb.sum((log_total - x) * (shares if weight is None else shares * weight), axis=axis)

    if indexed:
        labels = pb.astype(target, pb.int64)
        counts = labels != ignore_index
        labels = wrap(check_index(read(pb.where(counts, labels, 0)), classes, False))
        # Picking with a mask fuses with the softmax, and its gradient needs no scatter.
        hit = pb.reshape(pb.arange(classes), (classes, *trailing)) == pb.expand_dims(labels, axis)
        losses = pb.squeeze(log_total, axis) - pb.sum(pb.where(hit, x, 0), axis=axis)
        mass = pb.astype(counts, x.dtype)
        if weight is not None:
            mass = mass * pb.sum(pb.where(hit, weight, 0), axis=axis)
            losses = losses * mass
    else:
        losses = against(shares)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * against(1) / classes
    if indexed:
        losses = pb.where(counts, losses, 0)
    if reduction != "none":
        total = pb.sum(losses)
        losses = total if reduction == "sum" else total / (pb.sum(mass) if indexed else losses.size)
    return pb.astype(losses, dtype)


def _check_shapes(x: Tensor, target: Tensor, weight: Any, axis: int, indexed: bool) -> None:
    if not x.ndim:
        raise ValueError("cross_entropy: the logits have shape (), with no axis of classes")
    labels = (*x.shape[:axis], *x.shape[axis + 1 :])
    if target.shape != (labels if indexed else x.shape):
        raise ValueError(
            f"cross_entropy: logits {x.shape} take integer class indices {labels} or floating "
            f"probabilities {x.shape}, not {target.dtype} {target.shape}"
        )
    if weight is not None and weight.shape != (x.shape[axis],):
        raise ValueError(
            f"cross_entropy: logits {x.shape} take a weight ({x.shape[axis]},), not {weight.shape}"
        )
