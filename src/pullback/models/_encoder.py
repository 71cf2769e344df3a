"""The transformer block that BERT, ViT and Whisper are made of."""

from collections.abc import Sequence
from typing import Any

from pullback import Tensor, nn
from pullback.models._attention import Pair, join_heads, split_heads
from pullback.models._layers import Activation, dropout, linear
from pullback.models._weights import Weights


class Attention(nn.Module):
    """`places` has the weights of the queries, the keys, the values and the output."""

    def __init__(
        self,
        places: Sequence[Weights],
        width: int,
        heads: int,
        rate: float,
        biases: tuple[bool, ...] = (True, True, True),
    ) -> None:
        self.q_proj, self.k_proj, self.v_proj = (
            linear(w, width, width, bias) for w, bias in zip(places[:3], biases, strict=True)
        )
        self.o_proj, self.heads, self.dropout = linear(places[3], width, width), heads, rate

    def queries(self, x: Tensor) -> Tensor:
        return split_heads(self.q_proj(x), self.heads)

    def keys_and_values(self, x: Tensor) -> Pair:
        return split_heads(self.k_proj(x), self.heads), split_heads(self.v_proj(x), self.heads)

    def forward(self, x: Tensor, mask: Tensor | None = None, source: Pair | None = None) -> Any:
        """It attends to `x` itself, or to the keys and values of a `source`."""
        k, v = source or self.keys_and_values(x)
        rate = self.dropout * self.training
        y = nn.scaled_dot_product_attention(self.queries(x), k, v, mask, rate)
        return self.o_proj(join_heads(y))


class MLP(nn.Module):
    def __init__(
        self, places: Sequence[Weights], width: int, inner: int, f: Activation, rate: float = 0.0
    ) -> None:
        self.up_proj = linear(places[0], width, inner)
        self.down_proj = linear(places[1], inner, width)
        self.activation, self.dropout = f, rate

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(dropout(self, self.activation(self.up_proj(x)), self.dropout))


class Block(nn.Module):
    """Attention and an MLP, each with a norm before it, or after its sum with the input."""

    def __init__(
        self, attention: Attention, mlp: MLP, norms: Sequence[Any], rate: float, norm_first: bool
    ) -> None:
        self.self_attn, self.mlp, (self.norm1, self.norm2) = attention, mlp, norms
        self.dropout, self.norm_first = rate, norm_first

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        if self.norm_first:
            x = x + dropout(self, self.self_attn(self.norm1(x), mask), self.dropout)
            return x + dropout(self, self.mlp(self.norm2(x)), self.dropout)
        x = self.norm1(x + dropout(self, self.self_attn(x, mask), self.dropout))
        return self.norm2(x + dropout(self, self.mlp(x), self.dropout))
