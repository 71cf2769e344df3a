"""Layers that start from stored weights, which stay as narrow in memory as they came.

Activations are float32, or float64 if the weights are. A weight widens inside its product.
"""

from collections.abc import Callable
from typing import Any, Self

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._weights import Weights

Activation = Callable[[Tensor], Tensor]


def gelu_tanh(x: Tensor) -> Tensor:
    return nn.gelu(x, approximate="tanh")


def quick_gelu(x: Tensor) -> Tensor:
    return nn.silu(1.702 * x) * (1 / 1.702)


def squared_relu(x: Tensor) -> Tensor:
    return pb.square(nn.relu(x))


ACTIVATIONS: dict[str, Activation] = {
    "gelu": nn.gelu,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "quick_gelu": quick_gelu,
    "relu": nn.relu,
    "relu2": squared_relu,
    "silu": nn.silu,
    "swish": nn.silu,
    "tanh": nn.tanh,
}


def activation(config: Config, key: str, default: str) -> Activation:
    function: Activation = config.choose(key, ACTIVATIONS, default)
    return function


def working_type(weight: Tensor) -> Any:
    return pb.float64 if weight.dtype == pb.float64 else pb.float32


def batch_of(tokens: Any, what: str = "tokens") -> Tensor:
    """One sequence becomes a batch of one."""
    batch: Tensor = pb.asarray(tokens)
    if batch.ndim not in (1, 2):
        raise ValueError(f"{what} must be (batch, length) or (length,), not {batch.shape}")
    return batch if batch.ndim == 2 else batch[None]


def mask_for(tokens: Tensor, attention_mask: Any) -> Tensor | None:
    if attention_mask is None:
        return None
    mask = batch_of(attention_mask, "attention_mask")
    if mask.shape != tokens.shape:
        raise ValueError(f"attention_mask {mask.shape} does not fit the tokens {tokens.shape}")
    return mask.astype(pb.bool)


class Linear(nn.Linear):
    """With 8-bit weights, `scale` has a factor for each output."""

    def __init__(self, weight: Any, scale: Tensor | None, bias: Any = None) -> None:
        self.weight, self.scale, self.bias = weight, scale, bias
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        y = x @ self.weight.astype(x.dtype).T
        y = y if self.scale is None else y * self.scale
        return y if self.bias is None else y + self.bias


def linear(w: Weights, inputs: int, outputs: int, bias: bool = True) -> Linear:
    weight, scale = w.rows(w.read("weight", outputs, inputs))
    return Linear(weight, scale, w.parameter("bias", outputs) if bias else None)


class Convolution(nn.Module):
    """In one or two dimensions. `shape` is that of its weight."""

    def __init__(
        self, w: Weights, shape: tuple[int, ...], stride: Any, padding: int, bias: bool
    ) -> None:
        self.weight, self.scale = w.rows(w.read("weight", *shape))
        self.bias = w.parameter("bias", shape[0]) if bias else None
        self.stride, self.padding = stride, padding

    def forward(self, x: Tensor) -> Tensor:
        dtype, sides = working_type(self.weight), self.weight.ndim - 2
        convolve = nn.conv1d if sides == 1 else nn.conv2d
        y: Tensor = convolve(
            x.astype(dtype), self.weight.astype(dtype), None, self.stride, self.padding
        )
        y = y if self.scale is None else y * self.scale.reshape(-1, *[1] * sides)
        return y if self.bias is None else y + self.bias.reshape(-1, *[1] * sides)


class Embedding(nn.Embedding):
    def __init__(self, weight: Any, scale: Tensor | None = None) -> None:
        self.weight, self.scale, self.padding_idx = weight, scale, None
        self.num_embeddings, self.embedding_dim = weight.shape

    def padded_with(self, token: Any) -> Self:
        """Looking that token up gives its row no gradient, as in transformers."""
        self.padding_idx = token if token in range(self.num_embeddings) else None
        return self

    def forward(self, x: Tensor) -> Tensor:
        rows = nn.embedding(x, self.weight, self.padding_idx).astype(working_type(self.weight))
        return rows if self.scale is None else rows * self.scale[x][..., None]


class Positions(Embedding):
    """A learned vector for each position, which is never quantised."""

    def __init__(self, w: Weights, count: int, width: int) -> None:
        super().__init__(w.parameter("weight", count, width))

    def check(self, length: int, unused: int = 0) -> None:
        """A named size is left to the check of the indices."""
        if type(length) is int and length > (most := self.num_embeddings - unused):
            raise ValueError(f"the model takes {most} tokens at most, not {length}")


def embedding_and_head(
    inner: Weights, outer: Weights, shape: tuple[int, int], tied: bool, bias: bool = False
) -> tuple[Embedding, Linear]:
    """A tied weight may be stored under either name. If the two differ, they are not tied."""
    table = (outer if tied and "weight" in outer and "weight" not in inner else inner).read(
        "weight", *shape
    )
    head = table if tied and "weight" not in outer else outer.read("weight", *shape)
    tied = tied and (head is table or bool((head == table).all()))
    rows = inner.rows(table)
    offsets = outer.parameter("bias", shape[0]) if bias else None
    return Embedding(*rows), Linear(*(rows if tied else outer.rows(head)), offsets)


class LayerNorm(nn.LayerNorm):
    def __init__(self, w: Weights, width: int, eps: float) -> None:
        super().__init__(width, eps, elementwise_affine=False)
        self.weight, self.bias = w.parameter("weight", width), w.parameter("bias", width)
        self.elementwise_affine = True


class RMSNorm(nn.RMSNorm):
    def __init__(self, w: Weights, width: int, eps: float) -> None:
        super().__init__(width, eps, elementwise_affine=False)
        self.weight, self.elementwise_affine = w.parameter("weight", width), True


class GemmaNorm(RMSNorm):
    """Its weight is stored as the difference from 1."""

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + pb.astype(self.weight, x.dtype)
        return nn.rms_norm(x, self.normalized_shape, gain, self.eps)


def dropout(module: nn.Module, x: Tensor, rate: float) -> Tensor:
    return nn.dropout(x, rate) if module.training and rate else x


def specify_tokens(*names: str) -> dict[str, pb.Spec]:
    """For a model's `_input_specs`, which are what `pullback export` gives it."""
    return dict.fromkeys(names, pb.Spec(("batch", "length"), pb.int64))
