"""Distances, and the losses for regression and for margins."""

import math
from typing import Any

import pullback as pb
from pullback._array.arguments import require
from pullback._ir.node import constant
from pullback._ir.shapes import broadcast_shapes
from pullback._primitives import moments
from pullback._support.dtypes import DType
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._activations import logsigmoid
from pullback.nn._losses import reduce_losses
from pullback.nn._normalization import normalize
from pullback.nn._operands import check_paired, multiply_no_nan, precise_floats
from pullback.nn._wrapper import Wrapper


def _pair_operands(operation: str, *operands: Any) -> tuple[list[Tensor], DType]:
    """Operands that belong together element by element."""
    tensors, dtype = precise_floats(operation, *operands)
    check_paired(operation, *(x.shape for x in tensors))
    return tensors, dtype


def _hinge(x: Tensor) -> Tensor:
    return pb.where(x < 0, 0, x)  # unlike `relu`, with the slope 1 at 0


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared differences. One of the two may broadcast to the shape of the other.

    Raises:
        ValueError: If both would have to broadcast, as `(n, 1)` and `(n,)` do, which compares all
            pairs.

    >>> nn.mse_loss(pb.asarray([1.0, 3.0]), pb.zeros(2)).item()
    5.0
    """
    (x, target), dtype = _pair_operands("mse_loss", input, target)
    return reduce_losses("mse_loss", pb.square(x - target), reduction, dtype)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute differences. Shapes are as in `mse_loss`.

    >>> nn.l1_loss(pb.asarray([1.0, -3.0]), pb.zeros(2)).item()
    2.0
    """
    (x, target), dtype = _pair_operands("l1_loss", input, target)
    return reduce_losses("l1_loss", pb.abs(x - target), reduction, dtype)


def _smooth(gap: Tensor, width: float) -> Tensor:
    size = pb.abs(gap)
    return pb.where(size < width, gap * gap * (0.5 / width), size - width / 2) if width else size


def smooth_l1_loss(
    input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`d² / (2 beta)` for differences `d` within ±`beta`, and otherwise `|d| - beta / 2`.

    >>> nn.smooth_l1_loss(pb.asarray([0.5, 3.0]), pb.zeros(2), reduction="none").tolist()
    [0.125, 2.5]
    """
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: beta cannot be negative: {beta}")
    (x, target), dtype = _pair_operands("smooth_l1_loss", input, target)
    return reduce_losses("smooth_l1_loss", _smooth(x - target, beta), reduction, dtype)


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """`delta` times the `smooth_l1_loss` with `beta=delta`.

    >>> nn.huber_loss(pb.asarray([1.0, 5.0]), pb.zeros(2), "none", delta=2.0).tolist()
    [0.5, 8.0]
    """
    if delta <= 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    (x, target), dtype = _pair_operands("huber_loss", input, target)
    return reduce_losses("huber_loss", _smooth(x - target, delta) * delta, reduction, dtype)


def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-density of `target` for a normal of mean `input` and variance `var`.

    Args:
        var: A number, or in the input's shape, perhaps without its last axis or with one size 1. It
            counts as at least `eps`.
        full: Add the constant term, `log(2π) / 2`.

    Raises:
        ValueError: If a variance is negative.

    >>> nn.gaussian_nll_loss(pb.zeros(1), pb.asarray([2.0]), 1.0).item()
    2.0
    """
    name = "gaussian_nll_loss"
    (x, target, var), dtype = precise_floats(name, input, target, var)
    if var.ndim and var.shape == x.shape[:-1]:
        var = var[..., None]
    if var.ndim not in (0, x.ndim) or broadcast_shapes(name, x.shape, var.shape) != x.shape:
        raise ValueError(f"{name}: the variance {var.shape} does not fit the input {x.shape}")
    (x, target), _ = _pair_operands(name, x, target)
    var = require(~(var < 0), var, f"{name}: a variance is negative")
    var = pb.where(var < eps, var - var.detach() + eps, var)  # the derivative passes the limit
    losses = 0.5 * (pb.log(var) + pb.square(x - target) / var + full * math.log(2 * math.pi))
    return reduce_losses(name, losses, reduction, dtype)


def poisson_nll_loss(
    input: Any,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-probability of the counts `target` under a Poisson distribution.

    Args:
        log_input: The rate is `exp(input)`. Otherwise it is `input`, with `eps` added inside its
            logarithm.
        full: Add Stirling's approximation of the term `log(target!)`.

    >>> nn.poisson_nll_loss(pb.zeros(1), pb.asarray([3.0])).item()
    1.0
    """
    (x, k), dtype = _pair_operands("poisson_nll_loss", input, target)
    rate, log_rate = (pb.exp(x), x) if log_input else (x, pb.log(x + eps))
    losses = rate - pb.where(
        x == math.inf, 0, multiply_no_nan(k, log_rate)
    )  # the rate outgrows its log
    if full:
        large = pb.where(k > 1, k, 1)
        stirling = large * pb.log(large) - large + 0.5 * pb.log(2 * math.pi * large)
        losses = losses + pb.where(k > 1, stirling, 0)
    return reduce_losses("poisson_nll_loss", losses, reduction, dtype)


def cosine_similarity(
    x1: Any, x2: Any, axis: int = 1, eps: float = 1e-8, **foreign: Unexpected
) -> Tensor:
    """The cosine of the angle between vectors along an axis. A norm counts as at least `eps`.

    >>> nn.cosine_similarity(pb.asarray([[2.0, 0.0]]), pb.eye(2)).tolist()
    [1.0, 0.0]
    """
    if foreign:
        refuse_keywords(cosine_similarity, foreign)
    pair, dtype = precise_floats("cosine_similarity", x1, x2)
    shape = broadcast_shapes("cosine_similarity", *(x.shape for x in pair))
    a, b = (normalize(pb.broadcast_to(x, shape), 2, axis, eps) for x in pair)
    return pb.astype(pb.sum(a * b, axis=axis), dtype)


def pairwise_distance(
    x1: Any,
    x2: Any,
    p: float = 2.0,
    eps: float = 1e-6,
    keepdims: bool = False,
    **foreign: Unexpected,
) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last axis.

    >>> nn.pairwise_distance(pb.asarray([[3.0, 4.0]]), pb.zeros((1, 2)), eps=0).tolist()
    [5.0]
    """
    if foreign:
        refuse_keywords(pairwise_distance, foreign)
    (a, b), dtype = precise_floats("pairwise_distance", x1, x2)
    return pb.astype(pb.linalg.vector_norm(a - b + eps, axis=-1, keepdims=keepdims, ord=p), dtype)


def cosine_embedding_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cos` of two vectors where `target` is 1, and `max(0, cos - margin)` where it is -1.

    The inputs are `([batch,] features)`, and `target` is `([batch])`.

    >>> nn.cosine_embedding_loss(pb.eye(2), pb.eye(2), [1, -1], reduction="none").round(3).tolist()
    [0.0, 1.0]
    """
    name = "cosine_embedding_loss"
    (a, b), dtype = precise_floats(name, input1, input2)
    if (target := pb.asarray(target)).ndim > 1 or not a.ndim == b.ndim == target.ndim + 1:
        raise ValueError(
            f"{name}: inputs {a.shape} and {b.shape} do not fit a target {target.shape}"
        )
    one, eps = (constant(value, a.dtype) for value in (1, 1e-12))
    a, b = (wrap(moments.normalize(read(x), [x.ndim - 1], one, eps)) for x in (a, b))
    cos = pb.sum(a * b, axis=-1)
    losses = pb.where(target == 1, 1 - cos, pb.where(target == -1, _hinge(cos - margin), 0))
    return reduce_losses(name, losses, reduction, dtype)


def margin_ranking_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 or -1.

    >>> nn.margin_ranking_loss(pb.asarray([1.0]), pb.asarray([3.0]), pb.ones(1)).item()
    2.0
    """
    (a, b, target), dtype = _pair_operands("margin_ranking_loss", input1, input2, target)
    return reduce_losses("margin_ranking_loss", _hinge(margin - target * (a - b)), reduction, dtype)


def hinge_embedding_loss(
    input: Any, target: Any, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """`input` where `target` is 1, and `max(0, margin - input)` where it is -1.

    >>> nn.hinge_embedding_loss(pb.full(2, 0.25), pb.asarray([1, -1]), reduction="none").tolist()
    [0.25, 0.75]
    """
    (x, target), dtype = _pair_operands("hinge_embedding_loss", input, target)
    losses = pb.where(target != -1, x, 0) + pb.where(target != 1, _hinge(margin - x), 0)
    return reduce_losses("hinge_embedding_loss", losses, reduction, dtype)


def soft_margin_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 or -1.

    >>> round(nn.soft_margin_loss(pb.zeros(1), pb.ones(1)).item(), 4)
    0.6931
    """
    (x, target), dtype = _pair_operands("soft_margin_loss", input, target)
    return reduce_losses("soft_margin_loss", -logsigmoid(target * x), reduction, dtype)


def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, by `pairwise_distance`.

    With `swap`, the negative's distance is that from the nearer of the other two.

    >>> nn.triplet_margin_loss([[0.0]], [[2.0]], [[1.0]], eps=0).item()
    2.0
    """
    (a, yes, no), dtype = _pair_operands("triplet_margin_loss", anchor, positive, negative)
    near, far = (pairwise_distance(a, other, p, eps) for other in (yes, no))
    if swap:
        far = pb.minimum(far, pairwise_distance(yes, no, p, eps))
    return reduce_losses("triplet_margin_loss", _hinge(margin + near - far), reduction, dtype)


# fmt: off
class CosineEmbeddingLoss(Wrapper, of=cosine_embedding_loss, inputs=3): ...
class CosineSimilarity(Wrapper, of=cosine_similarity, inputs=2): ...
class GaussianNLLLoss(Wrapper, of=gaussian_nll_loss, inputs=3): ...
class HingeEmbeddingLoss(Wrapper, of=hinge_embedding_loss, inputs=2): ...
class HuberLoss(Wrapper, of=huber_loss, inputs=2): ...
class L1Loss(Wrapper, of=l1_loss, inputs=2): ...
class MarginRankingLoss(Wrapper, of=margin_ranking_loss, inputs=3): ...
class MSELoss(Wrapper, of=mse_loss, inputs=2): ...
class PairwiseDistance(Wrapper, of=pairwise_distance, inputs=2): ...
class PoissonNLLLoss(Wrapper, of=poisson_nll_loss, inputs=2): ...
class SmoothL1Loss(Wrapper, of=smooth_l1_loss, inputs=2): ...
class SoftMarginLoss(Wrapper, of=soft_margin_loss, inputs=2): ...
class TripletMarginLoss(Wrapper, of=triplet_margin_loss, inputs=3): ...
