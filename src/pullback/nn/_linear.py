"""The affine and bilinear layers."""

from typing import Any

import pullback as pb
from pullback._array.products import multiply_rows
from pullback._primitives.arithmetic import add, cast
from pullback._primitives.views import broadcast, permute
from pullback._support.dtypes import HALF, accumulator_type
from pullback._tensor.autocast import lower_type
from pullback._tensor.conversion import promote_operands
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn import init
from pullback.nn._module import Module
from pullback.nn._operands import floats, parameter


def linear(x: Any, /, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape `(out_features, in_features)`.

    >>> nn.linear(pb.asarray([1.0, 2.0]), pb.asarray([[3.0, 4.0]]), pb.ones(1)).tolist()
    [12.0]
    """
    a, b, *added = promote_operands(*((x, weight) if bias is None else (x, weight, bias)))
    if b.ndim not in (1, 2) or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"linear: the input {a.shape} does not fit the weight {b.shape}, "
            "which is (out_features, in_features)"
        )
    if added and added[0].shape not in ((), b.shape[:-1]):
        raise ValueError(f"linear: the bias {added[0].shape} does not fit the weight {b.shape}")
    dtype = lower_type(a.dtype)
    wide = accumulator_type(dtype) if added and dtype in HALF else dtype  # round after the bias
    if a.dtype is not dtype or wide is not dtype:
        a, b = (cast(cast(operand, dtype), wide) for operand in (a, b))
    y = multiply_rows(a, permute(b, (1, 0)) if b.ndim == 2 else b)
    return wrap(cast(add(y, broadcast(cast(added[0], wide), y.shape)), dtype) if added else y)


def start_uniform(fan_in: int, *parameters: Tensor | None) -> None:
    """Fill parameters from ±1/√fan_in, as most of PyTorch's layers do. None is skipped."""
    bound = fan_in**-0.5 if fan_in else 0.0
    for x in parameters:
        if x is not None:
            init.uniform_(x, -bound, bound)


class Linear(Module):
    """An affine map of the last axis. `weight` and `bias` start uniform in ±1/√in_features.

    >>> layer = nn.Linear(3, 2)
    >>> layer.weight.shape, layer(pb.ones((5, 3))).shape
    ((2, 3), (5, 2))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.weight = parameter(self, (out_features, in_features), device, dtype)
        self.bias = parameter(self, out_features, device, dtype) if bias else None
        self.out_features, self.in_features = self.weight.shape
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters afresh."""
        start_uniform(self.in_features, self.weight, self.bias)

    def forward(self, x: Any, /) -> Tensor:
        return self._multiply(x, self.weight)

    def _multiply(self, x: Any, weight: Tensor) -> Tensor:
        return linear(x, weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


def bilinear(x1: Any, x2: Any, /, weight: Any, bias: Any = None) -> Tensor:
    """`x1 @ weight[k] @ x2 + bias[k]` for each output k, over the last axes of `x1` and `x2`.

    `weight` is `(out_features, in1_features, in2_features)`.

    >>> nn.bilinear(pb.asarray([1.0, 2.0]), pb.asarray([3.0, 4.0]), pb.eye(2)[None]).tolist()
    [11.0]
    """
    (x1, x2, weight, bias), dtype = floats("bilinear", x1, x2, weight, bias)
    features = x1.shape[-1:] + x2.shape[-1:]
    if weight.ndim != 3 or features != weight.shape[1:] or x1.shape[:-1] != x2.shape[:-1]:
        raise ValueError(
            f"bilinear: the inputs {x1.shape} and {x2.shape} do not fit the weight {weight.shape}, "
            "which is (out_features, in1_features, in2_features)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bilinear: the bias {bias.shape} does not fit the weight {weight.shape}")
    y = pb.sum(pb.tensordot(x2, weight, axes=((-1,), (2,))) * x1[..., None, :], axis=-1)
    return pb.astype(y if bias is None else y + bias, dtype)


class Bilinear(Module):
    """`bilinear` with a `weight` and a `bias` that start uniform in ±1/√in1_features.

    >>> nn.Bilinear(3, 4, 2)(pb.ones((5, 3)), pb.ones((5, 4))).shape
    (5, 2)
    """

    _shown_settings = ("in1_features", "in2_features", "out_features")

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.weight = parameter(self, (out_features, in1_features, in2_features), device, dtype)
        self.bias = parameter(self, out_features, device, dtype) if bias else None
        self.out_features, self.in1_features, self.in2_features = self.weight.shape
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters afresh."""
        start_uniform(self.in1_features, self.weight, self.bias)

    def forward(self, x1: Any, x2: Any, /) -> Tensor:
        return bilinear(x1, x2, self.weight, self.bias)
