"""Normalisation of each example on its own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import axes_of, shape_of
from pullback._ir.sizes import Shape
from pullback._primitives import moments
from pullback._support.dtypes import DType
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn import init
from pullback.nn._module import Module
from pullback.nn._operands import floats, parameter


def standardize(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over some axes, and the mean and variance that it had."""
    y = _over_root(moments.standardize, x, axes, eps)
    return y, pb.mean(x, axis=axes, keepdims=True), pb.var(x, axis=axes, keepdims=True)


def _over_root(op: moments.Normalize, x: Tensor, axes: Sequence[int], eps: Any) -> Tensor:
    node, axes = read(x), [axis % x.ndim for axis in axes]
    return wrap(op(node, axes, moments.count_of(node, axes), node_of(eps, node.dtype)))


def reshape_operands(operation: str, shape: Shape, trailing: int = 0, **named: Any) -> list[Any]:
    """The `named` tensors, which must have `shape`, with `trailing` more axes. None stays."""
    for name, x in named.items():
        if x is not None and x.shape != shape:
            raise ValueError(f"{operation}: the {name} has shape {x.shape}, not {shape}")
    return [None if x is None else pb.reshape(x, shape + (1,) * trailing) for x in named.values()]


def apply_affine(x: Tensor, weight: Any, bias: Any, dtype: DType) -> Tensor:
    x = x if weight is None else x * weight
    return pb.astype(x if bias is None else x + bias, dtype)


def _last_axes(operation: str, x: Tensor, given: Any) -> tuple[Shape, tuple[int, ...]]:
    shape = shape_of(operation, given)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{operation}: the input {x.shape} does not end in the shape {shape}")
    return shape, tuple(range(-len(shape), 0))


def layer_norm(
    x: Any,
    /,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """`x` with mean 0 and variance 1 over its last axes, then times `weight` and plus `bias`.

    Args:
        normalized_shape: The sizes of those axes, which is also the shape of `weight` and `bias`.
        eps: Added to the variance.

    >>> nn.layer_norm(pb.asarray([[1.0, 5.0]]), 2, eps=0).tolist()
    [[-1.0, 1.0]]
    """
    (x, weight, bias), dtype = floats("layer_norm", x, weight, bias)
    shape, axes = _last_axes("layer_norm", x, normalized_shape)
    weight, bias = reshape_operands("layer_norm", shape, weight=weight, bias=bias)
    return apply_affine(_over_root(moments.standardize, x, axes, eps), weight, bias, dtype)


def rms_norm(
    x: Any, /, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    """`x` over its root mean square along its last axes, times `weight`.

    Args:
        normalized_shape: The sizes of those axes, which is also the shape of `weight`.
        eps: Added to the mean square. By default it is the precision of the type, or of float32 for
            the half types.

    >>> nn.rms_norm(pb.asarray([2.0, -2.0]), 2, eps=0).tolist()
    [1.0, -1.0]
    """
    (x, weight), dtype = floats("rms_norm", x, weight)
    shape, axes = _last_axes("rms_norm", x, normalized_shape)
    (weight,) = reshape_operands("rms_norm", shape, weight=weight)
    eps = float(pb.finfo(x.dtype).eps) if eps is None else eps
    return apply_affine(_over_root(moments.normalize, x, axes, eps), weight, None, dtype)


def group_norm(
    x: Any, /, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """`x`, of shape `(batch, channels, ...)`, with mean 0 and variance 1 in each group of channels.

    `num_groups` must divide the channels. `weight` and `bias` have one value for each channel.

    >>> nn.group_norm(pb.asarray([[1.0, 5.0, 0.0, 2.0]]), 2, eps=0).tolist()
    [[-1.0, 1.0, -1.0, 1.0]]
    """
    (x, weight, bias), dtype = floats("group_norm", x, weight, bias)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm: axis 1 of {x.shape} does not form {num_groups} groups")
    batch, channels, *rest = x.shape
    weight, bias = reshape_operands("group_norm", (channels,), len(rest), weight=weight, bias=bias)
    groups = pb.reshape(x, (batch, num_groups, channels // num_groups, *rest))
    y = _over_root(moments.standardize, groups, range(2, groups.ndim), eps)
    return apply_affine(pb.reshape(y, x.shape), weight, bias, dtype)


def normalize(
    x: Any, /, p: float = 2.0, axis: Any = 1, eps: float = 1e-12, **foreign: Unexpected
) -> Tensor:
    """`x` over its `p`-norm along an axis, or over `eps` if that is larger.

    >>> pb.testing.assert_close(nn.normalize(pb.asarray([[3.0, 4.0]])), [[0.6, 0.8]])
    """
    if foreign:
        refuse_keywords(normalize, foreign)
    (x,), dtype = floats("normalize", x)
    if p == 2:
        unit = wrap(moments.normalize(read(x), axes_of("normalize", axis, x.shape)))
        is_short = pb.linalg.vector_norm(x, axis=axis, keepdims=True) < eps
        return pb.astype(pb.where(is_short, x * (1 / pb.asarray(eps, x.dtype)), unit), dtype)
    if 0 < p < math.inf:  # the norm of huge elements may overflow, though the result does not
        huge = 2.0 ** (np.finfo(x.dtype).maxexp // 2)
        peak = pb.linalg.vector_norm(x.detach(), axis=axis, keepdims=True, ord=math.inf)
        x = x * pb.where(peak > huge, pb.asarray(1 / huge, x.dtype), 1)
    norm = pb.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return pb.astype(x / pb.where(norm < eps, eps, norm), dtype)


class Norm(Module):
    """A layer with a `weight` that starts at 1 and a `bias` that starts at 0, or without them."""

    def __init__(
        self, shape: Any, eps: Any, weight: bool, bias: bool, device: Any, dtype: Any
    ) -> None:
        self.eps = eps
        self.weight = parameter(self, shape, device, dtype, 1.0) if weight else None
        self.bias = parameter(self, shape, device, dtype) if weight and bias else None

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0."""
        for x, value in ((self.weight, 1), (self.bias, 0)):
            if x is not None:
                init.constant_(x, value)


class LayerNorm(Norm):
    """`layer_norm`, with a trained `weight` and `bias` if `elementwise_affine`.

    >>> nn.LayerNorm(2, eps=0)(pb.asarray([[1.0, 5.0]])).tolist()
    [[-1.0, 1.0]]
    """

    _shown_settings = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.normalized_shape = shape_of("LayerNorm", normalized_shape)
        self.elementwise_affine = elementwise_affine

    def forward(self, x: Any, /) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Norm):
    """`rms_norm`, with a trained `weight` if `elementwise_affine`.

    >>> nn.RMSNorm(2, eps=0)(pb.asarray([2.0, -2.0])).tolist()
    [1.0, -1.0]
    """

    _shown_settings = LayerNorm._shown_settings

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)
        self.normalized_shape = shape_of("RMSNorm", normalized_shape)
        self.elementwise_affine = elementwise_affine

    def forward(self, x: Any, /) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Norm):
    """`group_norm`, with a trained `weight` and `bias` if `affine`.

    >>> nn.GroupNorm(num_groups=2, num_channels=6)(pb.ones((4, 6, 8, 8))).shape
    (4, 6, 8, 8)
    """

    _shown_settings = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not form {num_groups} groups")
        super().__init__(num_channels, eps, affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine

    def forward(self, x: Any, /) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
