"""Batch and instance normalisation, whose running statistics are tensors that they assign to."""

import math
from typing import Any, ClassVar

import pullback as pb
from pullback._ir.sizes import at_most
from pullback._support.dtypes import HALF, accumulator_type, canonical
from pullback._support.options import options
from pullback._tensor.scope import assign, read
from pullback._tensor.tensor import Tensor
from pullback.nn import init
from pullback.nn._normalization import Norm, apply_affine, reshape_operands, standardize
from pullback.nn._operands import floats


def _by_channel(
    name: str,
    over_batch: bool,
    operands: tuple[Any, Any, Any],
    running: tuple[Any, Any],
    measures: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    (x, weight, bias), dtype = floats(name, *operands)
    if x.ndim < 2:
        raise ValueError(f"{name}: the input {x.shape} is not (batch, channels, ...)")
    tracks = running[0] is not None
    if tracks != (running[1] is not None) or not (tracks or measures):
        raise ValueError(f"{name}: needs both running_mean and running_var, or to use neither")
    if tracks and measures and not all(isinstance(old, Tensor) for old in running):
        raise TypeError(f"{name}: the running statistics must be tensors, to be updated")
    mean, variance = (pb.astype(old, x.dtype).detach() if tracks else None for old in running)
    named = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    weight, bias, mean, variance = reshape_operands(name, x.shape[1:2], x.ndim - 2, **named)
    if not measures:
        return apply_affine((x - mean) * (1 / pb.sqrt(variance + eps)), weight, bias, dtype)
    axes = (*[0] * over_batch, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if at_most(1, x.size, likely=True) is False:  # nothing to learn from
        return apply_affine(x, weight, bias, dtype)
    if at_most(2, count, likely=True) is False:
        raise ValueError(
            f"{name}: needs several values in each channel, but the input is {x.shape}"
        )
    y, new_mean, new_variance = standardize(x, axes, eps)
    if tracks:
        step = pb.asarray(momentum, x.dtype)
        unbiased = new_variance * count / (count - 1)
        for kept, old, new in zip(running, (mean, variance), (new_mean, unbiased), strict=True):
            if kept.dtype in HALF:  # which would round small updates away
                assign(kept, read(pb.astype(kept, pb.float32)))
            kept[...] = pb.ravel((1 - step) * old + step * pb.mean(new, axis=0)).detach()
    return apply_affine(y, weight, bias, dtype)


def batch_norm(
    x: Any,
    /,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`x`, of shape `(batch, channels, ...)`, with mean 0 and variance 1 in each channel.

    Args:
        running_mean, running_var: Tensors of shape `(channels,)`. In `training`, both may be None.
        weight, bias: A scale and a shift for each channel.
        training: Use the batch's statistics, and update the running ones in place; those of a half
            type become float32. Otherwise it uses the running ones.
        momentum: The share of the batch in that update.
        eps: Added to the variance.

    Raises:
        ValueError: In `training`, if a channel has only one value.

    >>> nn.batch_norm(pb.asarray([[2.0], [6.0]]), None, None, training=True, eps=0).tolist()
    [[-1.0], [1.0]]
    """
    running = running_mean, running_var
    return _by_channel("batch_norm", True, (x, weight, bias), running, training, momentum, eps)


def instance_norm(
    x: Any,
    /,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` with the statistics of each example. The running ones follow their mean.

    `use_input_stats` takes the place of `training`.

    >>> nn.instance_norm(pb.asarray([[[2.0, 6.0]]]), eps=0).tolist()
    [[[-1.0, 1.0]]]
    """
    operands, running = (x, weight, bias), (running_mean, running_var)
    return _by_channel("instance_norm", False, operands, running, use_input_stats, momentum, eps)


class _Running(Norm):
    _shown_settings = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _has_wide_buffers = True
    _ndims: ClassVar[tuple[int, ...]]
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, bias, device, dtype)
        self.num_features, self.momentum = num_features, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.running_mean = self.running_var = self.num_batches_tracked = None
        if track_running_stats:
            device = device or options.device
            dtype = None if dtype is None else accumulator_type(canonical(dtype))
            self.running_mean = pb.zeros(num_features, dtype=dtype, device=device)
            self.running_var = pb.ones(num_features, dtype=dtype, device=device)
            self.num_batches_tracked = pb.zeros((), dtype=pb.int64, device=device)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.running_mean is not None:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0, and forget the batches seen so far."""
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input(self, x: Any) -> Tensor:
        if (given := pb.asarray(x)).ndim not in self._ndims:
            counts = " or ".join(map(str, self._ndims))
            raise ValueError(f"{type(self).__name__}: needs {counts} axes, not {given.shape}")
        return given


class _BatchNorm(_Running):
    def forward(self, x: Any, /) -> Tensor:
        measures = self.training or self.running_mean is None
        tracks = self.training and self.track_running_stats and self.running_mean is not None
        uses = tracks or not measures
        running = self.running_mean if uses else None, self.running_var if uses else None
        momentum: Any = self.momentum
        if tracks and momentum is None:  # the plain average of all batches
            momentum = 1 / pb.astype(
                self.num_batches_tracked + 1, floats("batch_norm", x)[0][0].dtype
            )
        y = batch_norm(
            self._check_input(x), *running, self.weight, self.bias, measures, momentum, self.eps
        )
        if tracks:
            self.num_batches_tracked[...] += 1
        return y


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of `(batch, channels)` or `(batch, channels, length)`.

    It uses the batch's statistics in training mode, and the running ones after `eval()`.

    Args:
        num_features: The number of channels.
        momentum: With None, the running statistics are the plain average over all batches.
        affine: Have a trained `weight` and `bias`.
        track_running_stats: Keep `running_mean` and `running_var`. Without them, it always uses the
            batch's statistics.

    >>> norm = nn.BatchNorm1d(1, momentum=0.5)
    >>> y = pb.jit(norm)(pb.asarray([[2.0], [6.0]]))
    >>> norm.running_mean.tolist(), norm.num_batches_tracked.item()
    ([2.0], 1)
    """

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Like `BatchNorm1d`, for `(batch, channels, height, width)`."""

    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """Like `BatchNorm1d`, for `(batch, channels, depth, height, width)`."""

    _ndims = (5,)


class _InstanceNorm(_Running):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device, dtype, bias=bias)

    def forward(self, x: Any, /) -> Tensor:
        x = self._check_input(x)
        alone = x.ndim == self._ndims[0]
        state = self.running_mean, self.running_var, self.weight, self.bias
        measures = self.training or not self.track_running_stats
        y = instance_norm(x[None] if alone else x, *state, measures, self.momentum or 0, self.eps)
        return pb.squeeze(y, 0) if alone else y


class InstanceNorm1d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, length)`, or of one example.

    The arguments are those of `BatchNorm1d`, but `momentum=None` leaves the running statistics as
    they are.

    >>> nn.InstanceNorm1d(1, eps=0)(pb.asarray([[2.0, 6.0]])).tolist()
    [[-1.0, 1.0]]
    """

    _ndims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, height, width)`, or of one example."""

    _ndims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """`instance_norm` of `(batch, channels, depth, height, width)`, or of one example."""

    _ndims = (4, 5)
