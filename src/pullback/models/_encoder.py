"""The transformer block of every encoder, and that of a decoder which attends to one."""

from collections.abc import Callable, Sequence
from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._attention import Pair, Pass, join_heads, split_heads
from pullback.models._layers import Activation, Linear, dropout, linear
from pullback.models._rotary import apply_rotary
from pullback.models._weights import Weights


class Attention(nn.Module):
    """`layers` project the queries, the keys, the values and the output."""

    def __init__(
        self, layers: Sequence[Linear], heads: int, rate: float, scale: float | None = None
    ) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = layers
        self.heads, self.dropout, self.scale = heads, rate, scale

    def queries(self, x: Tensor) -> Tensor:
        return split_heads(self.q_proj(x), self.heads)

    def keys_and_values(self, x: Tensor) -> Pair:
        return split_heads(self.k_proj(x), self.heads), split_heads(self.v_proj(x), self.heads)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        source: Pair | None = None,
        turn: Pair | None = None,
    ) -> Any:
        """It attends to `x` itself, or to the keys and values of a `source`."""
        q, (k, v) = self.queries(x), source or self.keys_and_values(x)
        if turn is not None:
            q, k = apply_rotary(q, *turn), apply_rotary(k, *turn)
        rate = self.dropout * self.training
        y = nn.scaled_dot_product_attention(q, k, v, mask, rate, scale=self.scale)
        return self.o_proj(join_heads(y))


def attention(
    w: Weights,
    names: str,
    width: int,
    heads: int,
    rate: float,
    biases: Sequence[bool] = (True,) * 3,
) -> Attention:
    """`names` has those of the four layers, and `biases` is for the first three."""
    pairs = zip(names.split(), (*biases, True), strict=True)
    return Attention([linear(w / name, width, width, bias) for name, bias in pairs], heads, rate)


class MLP(nn.Module):
    """With a `gate`, the activation is applied to that, and multiplies the result of `up`."""

    def __init__(
        self, up: Linear, down: Linear, f: Activation, rate: float = 0, gate: Linear | None = None
    ) -> None:
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down
        self.activation, self.dropout = f, rate

    def forward(self, x: Tensor) -> Any:
        y = self.up_proj(x)
        y = self.activation(y) if self.gate_proj is None else self.activation(self.gate_proj(x)) * y
        return self.down_proj(dropout(self, y, self.dropout))


def mlp(w: Weights, names: str, width: int, inner: int, f: Activation, rate: float = 0) -> MLP:
    up, down = names.split()
    return MLP(linear(w / up, width, inner), linear(w / down, inner, width), f, rate)


class Block(nn.Module):
    """Attention and an MLP, each with a norm before it, or after its sum with the input."""

    def __init__(
        self, attention: Any, mlp: Any, norms: Sequence[Any], rates: Any, norm_first: bool
    ) -> None:
        """`rates` is the dropout after both, or a pair."""
        self.self_attn, self.mlp, (self.norm1, self.norm2) = attention, mlp, norms
        self.rates, self.norm_first = (
            rates if isinstance(rates, tuple) else (rates,) * 2,
            norm_first,
        )

    def _add(self, x: Tensor, norm: Any, f: Callable[[Tensor], Tensor], rate: float) -> Any:
        if self.norm_first:
            return x + dropout(self, f(norm(x)), rate)
        return norm(x + dropout(self, f(x), rate))

    def forward(self, x: Tensor, mask: Any = None, turn: Pair | None = None) -> Any:
        x = self._add(x, self.norm1, lambda y: self.self_attn(y, mask, None, turn), self.rates[0])
        return self._add(x, self.norm2, self.mlp, self.rates[1])


class CrossBlock(Block):
    """A decoder's block: between its two parts, it attends to the encoder's states."""

    def __init__(self, block: Block, attention: Attention, norm: Any) -> None:
        self.norm1, self.self_attn, self.norm2 = block.norm1, block.self_attn, block.norm2
        self.mlp, self.rates, self.norm_first = block.mlp, block.rates, block.norm_first
        self.cross_norm, self.cross_attn = norm, attention

    def forward(self, x: Tensor, this: Pass, bias: Any = None) -> Any:  # type: ignore[override]
        a, (sources, mask), (rate, _) = self.self_attn, this.memory, self.rates

        def look_back(x: Tensor) -> Any:
            q, (k, v) = a.queries(x), a.keys_and_values(x)
            rate = a.dropout * a.training
            return a.o_proj(this.attend(q, k, v, a.scale, dropout=rate, bias=bias))

        def look_across(x: Tensor) -> Any:
            return self.cross_attn(x, None if mask is None else mask.mT, sources[this.layer])

        x = self._add(self._add(x, self.norm1, look_back, rate), self.cross_norm, look_across, rate)
        return self._add(x, self.norm2, self.mlp, rate)


def remember(layers: Any, states: Tensor, mask: Tensor | None = None) -> Any:
    """A `Pass.memory`. The mask has the source on axis 2, as the keys and the values do."""
    sources = [layer.cross_attn.keys_and_values(states) for layer in layers]
    return sources, None if mask is None else mask[:, None, :, None]


def hide_padding(mask: Tensor | None, bias: Tensor | None = None) -> Tensor | None:
    """The mask for attention, from one of `(batch, length)` and what is added to the scores."""
    if mask is None:
        return bias
    mask = mask[:, None, None]
    return mask if bias is None else pb.where(mask, bias, -pb.inf)
