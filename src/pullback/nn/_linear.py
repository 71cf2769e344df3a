"""The affine layer."""

from typing import Any

import pullback as pb
from pullback import random
from pullback._graph.dtypes import HALF
from pullback._tensor.functions.arguments import shape_of
from pullback._tensor.tensor import Parameter, Tensor
from pullback.nn._module import Module


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape `(out_features, in_features)`."""
    x, weight = pb.asarray(x), pb.asarray(weight)
    if weight.ndim not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: the input {x.shape} does not fit the weight {weight.shape}, "
            "which is (out_features, in_features)"
        )
    if bias is None:
        return pb.matmul(x, weight.T)
    bias = pb.asarray(bias)
    if bias.shape not in ((), weight.shape[:-1]):
        raise ValueError(f"linear: the bias {bias.shape} does not fit the weight {weight.shape}")
    if (dtype := pb.result_type(x, weight, bias)) in HALF:  # round once, after adding the bias
        return pb.astype(pb.astype(x, pb.float32) @ weight.T + bias, dtype)
    return pb.add(x @ weight.T, bias)


class Linear(Module):
    """An affine map of the last axis. `weight` and `bias` start uniform in ±1/√in_features.

    >>> layer = nn.Linear(3, 2)
    >>> layer.weight.shape, layer(pb.ones((5, 3))).shape
    ((2, 3), (5, 2))
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = None
    ) -> None:
        sizes = shape_of("Linear", (out_features, in_features))
        self.out_features, self.in_features = sizes
        if min(sizes) < 0:
            raise ValueError(f"Linear: sizes cannot be negative: {in_features}, {out_features}")
        bound = self.in_features**-0.5 if in_features else 0.0

        def drawn(*shape: int) -> Parameter:
            return Parameter(random.uniform(shape, low=-bound, high=bound, dtype=dtype))

        self.weight = drawn(*sizes)
        self.bias = drawn(out_features) if bias else None

    def forward(self, x: Any) -> Tensor:
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"
