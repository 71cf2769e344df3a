"""Layers that start from stored weights, which stay as narrow in memory as they came.

Activations are float32, or float64 if the weights are. A weight widens inside its product.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._weights import Matrix, Weights, split
from pullback.nn._blocks import Blocks
from pullback.nn._parametrizations import get_steps, replace_original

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


class Weighted(nn.Module):
    """A layer with a `weight`. If that has 8 bits, `scale` has a factor for each of its rows."""

    _widens_weights = True
    weight: Any
    scale: Tensor | None

    def _hold(self, weight: Any, scale: Tensor | None) -> None:
        self.weight, self.scale = weight, scale
        if isinstance(weight, Blocks):
            replace_original(self, "weight", weight)

    def get_matrix(self) -> Matrix:
        """As it was given, so that another layer can share it."""
        steps = get_steps(self, "weight")
        return self.weight if steps is None else steps.original, self.scale

    def dequantize(self) -> Tensor:
        weight: Tensor = self.weight
        if self.scale is None:
            return weight
        return weight * self.scale.reshape(-1, *[1] * (weight.ndim - 1))


class Linear(Weighted, nn.Linear):
    def __init__(self, weight: Any, scale: Tensor | None, bias: Any = None) -> None:
        self._hold(weight, scale)
        self.bias, (self.out_features, self.in_features) = bias, weight.shape

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        y = x @ weight.astype(x.dtype).T
        y = y if self.scale is None else y * self.scale
        return y if self.bias is None else y + self.bias


def linear(w: Weights, inputs: int, outputs: int, bias: bool = True) -> Linear:
    weight, scale = w.matrix(outputs, inputs)
    return Linear(weight, scale, w.parameter("bias", weight.shape[0]) if bias else None)


def linears(
    w: Weights, inputs: int, outputs: Sequence[int], bias: bool, is_transposed: bool = False
) -> list[Linear]:
    """Several layers that are stored as one."""
    matrices, biases = w.matrices(inputs, outputs, is_transposed), list[Any]([None] * len(outputs))
    if bias:
        biases = [w.add("bias", x) for x in split(w.read("bias", sum(outputs)), outputs)]
    return [Linear(*matrix, offsets) for matrix, offsets in zip(matrices, biases, strict=True)]


class Convolution(Weighted):
    """In one or two dimensions. `shape` is that of its weight."""

    def __init__(
        self,
        w: Weights,
        shape: Sequence[int],
        stride: Any,
        padding: int,
        bias: bool,
        groups: int = 1,
    ) -> None:
        self._hold(*w.matrix(*shape))
        self.bias = w.parameter("bias", shape[0]) if bias else None
        self.stride, self.padding, self.groups = stride, padding, groups

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        dtype, sides = working_type(weight), weight.ndim - 2
        convolve = nn.conv1d if sides == 1 else nn.conv2d
        y: Tensor = convolve(
            x.astype(dtype), weight.astype(dtype), None, self.stride, self.padding, 1, self.groups
        )
        y = y if self.scale is None else y * self.scale.reshape(-1, *[1] * sides)
        return y if self.bias is None else y + self.bias.reshape(-1, *[1] * sides)


class Embedding(Weighted, nn.Embedding):
    def __init__(self, weight: Any, scale: Tensor | None = None) -> None:
        self._hold(weight, scale)
        self.padding_idx, (self.num_embeddings, self.embedding_dim) = None, weight.shape

    def padded_with(self, token: Any) -> Self:
        """Looking that token up gives its row no gradient, as in transformers."""
        self.padding_idx = token if token in range(self.num_embeddings) else None
        return self

    def forward(self, x: Tensor) -> Tensor:
        rows = nn.embedding(x, weight := self.weight, self.padding_idx).astype(working_type(weight))
        return rows if self.scale is None else rows * self.scale[x][..., None]


class Positions(Embedding):
    """A learned vector for each position, which is never quantised."""

    _is_quantizable = False

    def __init__(self, w: Weights, count: int, width: int) -> None:
        super().__init__(w.parameter("weight", count, width))

    def check(self, length: int, unused: int = 0) -> None:
        """A named size is left to the check of the indices."""
        if type(length) is int and length > (most := self.num_embeddings - unused):
            raise ValueError(f"the model takes {most} tokens at most, not {length}")


def embedding(shape: tuple[int, int], *places: Weights) -> Embedding:
    """A tied table may be stored in any of these places."""
    found = next((w for w in places if "weight" in w), None)
    return Embedding(*places[0].matrix(*shape, stored_at=found))


def tied_embedding(w: Weights, table: Embedding) -> Embedding:
    shape = table.num_embeddings, table.embedding_dim
    return Embedding(*w.tied(table.get_matrix(), shape)).padded_with(table.padding_idx)


def unembedding(w: Weights, table: Embedding, is_tied: bool, bias: Any = None) -> Linear:
    """The layer that scores each token. If it is stored and differs, it is not tied after all."""
    shape = table.num_embeddings, table.embedding_dim
    return Linear(*(w.tied(table.get_matrix(), shape) if is_tied else w.matrix(*shape)), bias)


class LayerNorm(nn.LayerNorm):
    def __init__(self, w: Weights, width: int, eps: float, bias: bool = True) -> None:
        super().__init__(width, eps, elementwise_affine=False)
        self.weight, self.elementwise_affine = w.parameter("weight", width), True
        self.bias = w.parameter("bias", width) if bias else None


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
