"""Losses for classes and probabilities, and the reduction that all losses share."""

from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice, require
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives import softmax
from pullback._primitives.indexing import gather, take_along
from pullback._support.dtypes import KIND, DType
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._activations import log_softmax, logsigmoid
from pullback.nn._operands import (
    below,
    check_fraction,
    check_paired,
    multiply_no_nan,
    precise_floats,
)
from pullback.nn._wrapper import Wrapper


def reduce_losses(
    operation: str, losses: Tensor, reduction: str, dtype: DType, mass: Any = None
) -> Tensor:
    """The losses, their sum, or their mean: over the total `mass`, if they have one."""
    check_choice(operation, "reduction", reduction, "mean", "sum", "none")
    if reduction != "none":
        total = pb.sum(losses)
        losses = (
            total if reduction == "sum" else total / (losses.size if mass is None else pb.sum(mass))
        )
    return pb.astype(losses, dtype)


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

    Args:
        input: `(batch, classes, ...)`, or `(classes,)`.
        target: Class indices, without the axis of the classes, or probabilities, with it.
        weight: A factor for each class.
        ignore_index: A target index that does not count.
        reduction: For indices, the "mean" is over the total weight of those that count.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes.

    Raises:
        IndexError: If an index is out of range, and is not `ignore_index`.

    >>> round(nn.cross_entropy(pb.zeros((3, 2)), pb.asarray([0, 1, 1])).item(), 4)
    0.6931
    """
    check_fraction("cross_entropy", "label_smoothing", label_smoothing)
    target = pb.asarray(target)
    indexed = KIND[target.dtype] in "iu"
    (x, weight, shares), dtype = precise_floats(
        "cross_entropy", input, weight, None if indexed else target
    )
    axis, weight = _class_axis("cross_entropy", x, target, weight, indexed)

    def against(shares: Any) -> Tensor:
        shares = shares if weight is None else shares * weight
        return pb.sum(multiply_no_nan(shares, -log_softmax(x, axis)), axis=axis)

    if indexed:
        labels, mass, counts = _read_labels(x, target, weight, axis, ignore_index)
        hit = _mask_labels(x, labels, axis)
        losses = pb.squeeze(wrap(softmax.cross_entropy(read(x), [axis], read(hit))), axis)
        losses = losses if weight is None else multiply_no_nan(mass, losses)
    else:
        losses, mass = against(shares), None
    if label_smoothing:
        smooth = label_smoothing * against(1) / x.shape[axis]
        losses = multiply_no_nan(1 - label_smoothing, losses) + smooth
    if indexed:
        losses = pb.where(counts, losses, 0)
    return reduce_losses("cross_entropy", losses, reduction, dtype, mass)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` with class indices, for an `input` that holds log-probabilities already.

    >>> nn.nll_loss(pb.asarray([[-0.5, -1.0]]), pb.asarray([1])).item()
    1.0
    """
    (x, weight), dtype = precise_floats("nll_loss", input, weight)
    target = pb.asarray(target)
    axis, weight = _class_axis("nll_loss", x, target, weight, True)
    labels, mass, counts = _read_labels(x, target, weight, axis, ignore_index)
    picked = pb.squeeze(wrap(take_along(read(x), read(labels), axis)), axis)
    losses = pb.where(counts, multiply_no_nan(mass, -picked), 0)
    return reduce_losses("nll_loss", losses, reduction, dtype, mass)


def _class_axis(
    operation: str, x: Tensor, target: Tensor, weight: Any, indexed: bool
) -> tuple[int, Any]:
    """The axis of the classes, and the weight along it."""
    if not x.ndim:
        raise ValueError(f"{operation}: the input has shape (), with no axis of classes")
    axis = min(x.ndim - 1, 1)
    labels, classes = (*x.shape[:axis], *x.shape[axis + 1 :]), x.shape[axis]
    if target.shape != (labels if indexed else x.shape) or indexed != (KIND[target.dtype] in "iu"):
        other = f" or floating probabilities {x.shape}" * (operation == "cross_entropy")
        raise ValueError(
            f"{operation}: an input {x.shape} takes integer class indices {labels}{other}, "
            f"not {target.dtype} {target.shape}"
        )
    if weight is not None and weight.shape != (classes,):
        raise ValueError(
            f"{operation}: an input {x.shape} takes a weight ({classes},), not {weight.shape}"
        )
    return axis, None if weight is None else _along(weight, x, axis)


def _along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return pb.reshape(vector, vector.shape + (1,) * (x.ndim - axis - 1))


def _read_labels(
    x: Tensor, target: Tensor, weight: Any, axis: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each label: its index along `axis`, its weight, and whether it counts."""
    labels, classes = pb.astype(target, pb.int64), x.shape[axis]
    counts = labels != ignore_index
    labels = below(classes, pb.where(counts, labels, 0))
    mass = pb.astype(counts, x.dtype)
    if weight is not None:
        mass = mass * wrap(gather(read(pb.ravel(weight)), [read(labels)], [0]))
    return pb.expand_dims(labels, axis), mass, counts


def _mask_labels(x: Tensor, labels: Tensor, axis: int) -> Tensor:
    """Picking with a mask fuses with a softmax, and its gradient needs no scatter."""
    classes = x.shape[axis]
    index = pb.int32 if type(classes) is int and classes < 2**31 else pb.int64  # fills a vector
    return _along(pb.arange(classes, dtype=index), x, axis) == pb.astype(labels, index)


def _binary(operation: str, *operands: Any) -> tuple[list[Any], DType]:
    (x, target, *weights), dtype = precise_floats(operation, *operands)
    if x.shape != target.shape:
        raise ValueError(f"{operation}: the input is {x.shape}, but the target is {target.shape}")
    for weight in weights:
        if weight is not None and broadcast_shapes(operation, x.shape, weight.shape) != x.shape:
            raise ValueError(f"{operation}: a weight {weight.shape} does not fit {x.shape}")
    return [x, target, *weights], dtype


def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    """`-target * log(input) - (1 - target) * log(1 - input)`, with logarithms of at least -100.

    Args:
        input, target: Probabilities, of one shape.
        weight: Multiplies the losses, and broadcasts against them.

    Raises:
        ValueError: If a value is outside the range from 0 to 1.

    >>> round(nn.binary_cross_entropy(pb.asarray([0.5]), pb.ones(1)).item(), 4)
    0.6931
    """
    name = "binary_cross_entropy"
    (x, target, weight), dtype = _binary(name, input, target, weight)
    inside = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    x = require(inside, x, f"{name}: an input or a target is not from 0 to 1")
    yes, no = pb.maximum(pb.log(x), -100), pb.maximum(pb.log1p(-x), -100)
    losses = (target - 1) * no - target * yes
    return reduce_losses(
        name, losses if weight is None else multiply_no_nan(weight, losses), reduction, dtype
    )


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, which is exact for large logits too.

    Args:
        pos_weight: Multiplies the term of the positive targets, and broadcasts against them.

    >>> nn.binary_cross_entropy_with_logits(pb.asarray([-500.0]), pb.ones(1)).item()
    500.0
    """
    name = "binary_cross_entropy_with_logits"
    (x, target, weight, pos_weight), dtype = _binary(name, input, target, weight, pos_weight)
    positive = target if pos_weight is None else target * pos_weight
    losses = multiply_no_nan(target - 1, logsigmoid(-x)) - multiply_no_nan(positive, logsigmoid(x))
    return reduce_losses(
        name, losses if weight is None else multiply_no_nan(weight, losses), reduction, dtype
    )


def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`, for log-probabilities `input`. It is 0 where `target` is.

    Args:
        reduction: Also "batchmean": the sum, divided by the size of axis 0. That is the
            Kullback-Leibler divergence of a batch.
        log_target: `target` holds log-probabilities too.

    >>> input, target = pb.log(pb.asarray([[0.5, 0.5]])), pb.asarray([[1.0, 0.0]])
    >>> round(nn.kl_div(input, target, reduction="batchmean").item(), 4)
    0.6931
    """
    check_choice("kl_div", "reduction", reduction, "mean", "batchmean", "sum", "none")
    (x, target), dtype = precise_floats("kl_div", input, target)
    check_paired("kl_div", x.shape, target.shape)
    shares, logs = (pb.exp(target), target) if log_target else (target, pb.log(target))
    losses = pb.where(shares == 0, 0, shares * (logs - x))
    if reduction == "batchmean":
        return pb.astype(pb.sum(losses) / (x.shape[0] if x.ndim else 1), dtype)
    return reduce_losses("kl_div", losses, reduction, dtype)


# fmt: off
class BCELoss(Wrapper, of=binary_cross_entropy, inputs=2): ...
class BCEWithLogitsLoss(Wrapper, of=binary_cross_entropy_with_logits, inputs=2): ...
class CrossEntropyLoss(Wrapper, of=cross_entropy, inputs=2): ...
class KLDivLoss(Wrapper, of=kl_div, inputs=2): ...
class NLLLoss(Wrapper, of=nll_loss, inputs=2): ...
