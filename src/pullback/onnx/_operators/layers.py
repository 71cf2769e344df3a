"""Softmax, normalisation and losses."""

from collections.abc import Callable
from typing import Any, Literal

import pullback as pb
from pullback import nn
from pullback._array.arguments import axis_of
from pullback._tensor.tensor import Tensor
from pullback.nn._normalization import standardize
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.indexing import counter
from pullback.onnx._operators.shapes import flatten
from pullback.onnx._registry import Fixed, Type, lowers

Reduction = Literal["none", "sum", "mean"]


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = counter(x.shape, axis_of("Hardmax", axis, x.shape))
    return pb.astype(pb.argmax(x, axis, keepdims=True) == places, x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """With `log1p`, since ONNX wants a result near 0 to keep its relative precision."""
    logs = nn.log_softmax(wide(x), axis)
    rest = pb.sum(pb.where(leads := logs > -0.5, 0, pb.exp(logs)), axis, keepdims=True)
    return pb.astype(pb.where(leads, pb.log1p(-rest), logs), x.dtype)


def _along_axis(f: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, *, axis: int, opset: int) -> Tensor:
        if opset >= 13 or axis_of("softmax", axis, x.shape) == x.ndim - 1:
            return f(x, axis)
        return pb.reshape(f(flatten(x, axis=axis), 1), x.shape)  # over all axes from this one on

    return lowering


lowers("Softmax")(_along_axis(nn.softmax))
lowers("LogSoftmax")(_along_axis(_log_softmax))
lowers("Hardmax")(_along_axis(_hardmax))


def _stashed(x: Tensor, dtype: Any) -> Tensor:
    """`x` at least as precise as the type that the model asks statistics to be computed in."""
    return wide(pb.astype(x, pb.result_type(x, dtype), copy=False))


def _from(axis: int, x: Tensor) -> tuple[int, ...]:
    return tuple(range(axis_of("normalization", axis, x.shape), x.ndim))


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    """Values for axis 1 of `x`, and perhaps the axes after it, ready to broadcast."""
    return pb.reshape(values, (*values.shape, *[1] * (x.ndim - 1 - values.ndim)))


@lowers("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Type,
) -> tuple[Tensor, ...]:
    y, mean, variance = standardize(_stashed(x, stash_type), _from(axis, x), epsilon)
    y = y * scale if bias is None else y * scale + bias
    statistics = mean, 1 / pb.sqrt(variance + epsilon)
    return pb.astype(y, x.dtype), *(pb.astype(s, stash_type) for s in statistics)


@lowers("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: Type
) -> Tensor:
    y = nn.rms_norm(_stashed(x, stash_type), x.shape[_from(axis, x)[0] :], eps=epsilon)
    return pb.astype(y * scale, scale.dtype)


@lowers("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: Type = pb.float32,
    opset: int,
) -> Tensor:
    if opset < 21:  # one value for each group
        scale, bias = (pb.repeat(y, x.shape[1] // num_groups) for y in (scale, bias))
    y = nn.group_norm(_stashed(x, stash_type), num_groups, scale, bias, epsilon)
    return pb.astype(y, x.dtype)


@lowers("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return pb.astype(nn.group_norm(x, x.shape[1], scale, bias, epsilon), x.dtype)


@lowers("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Fixed,
    variance: Fixed,
    *,
    epsilon: float,
    momentum: float,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    y = x if x.ndim > 1 else x[:, None]
    if not training_mode:
        y = nn.batch_norm(y, mean, variance, scale, bias, eps=epsilon)
        return (pb.astype(pb.reshape(y, x.shape), x.dtype),)
    y, *found = standardize(wide(y), (0, *range(2, y.ndim)), epsilon)
    y = pb.reshape(y * by_channel(scale, y) + by_channel(bias, y), x.shape)
    running = (
        pb.astype(old * momentum + pb.ravel(new) * (1 - momentum), old.dtype)
        for old, new in zip((mean, variance), found, strict=True)
    )
    return pb.astype(y, x.dtype), *running


@lowers("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    _, mean, variance = standardize(wide(x), tuple(axes or range(x.ndim)), 0)
    return pb.astype((x - mean) / (pb.sqrt(variance) + epsilon), x.dtype)


@lowers("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    norm = pb.linalg.vector_norm(wide(x), axis=axis, keepdims=True, ord=p)
    return pb.astype(x / pb.where(norm == 0, 1, norm), x.dtype)


@lowers("LRN")
def lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = pb.pad(pb.square(wide(x)), widths)
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return pb.astype(x / (bias + alpha / size * total) ** beta, x.dtype)


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: Tensor,
    target: Tensor,
    weight: Fixed | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction,
) -> Tensor:
    ignored = pb.iinfo(pb.int64).min if ignore_index is None else ignore_index
    target = pb.astype(target, pb.int64)
    return nn.nll_loss(x, target, weight, ignore_index=ignored, reduction=reduction)


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    x: Tensor,
    target: Tensor,
    weight: Fixed | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction,
) -> tuple[Tensor, Tensor]:
    logs = _log_softmax(wide(x), 1)
    loss = negative_log_likelihood_loss(
        logs, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    return pb.astype(loss, x.dtype), pb.astype(logs, x.dtype)
