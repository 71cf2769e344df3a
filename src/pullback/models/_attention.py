"""Attention, and the key-value cache of a decoder."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pullback as pb
from pullback import Tensor, nn

Pair = tuple[Tensor, Tensor]


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From `(batch, length, heads * features)` to `(batch, heads, length, features)`."""
    batch, length, width = x.shape
    return pb.swapaxes(x.reshape(batch, length, heads, width // heads), 1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, features = x.shape
    return pb.reshape(pb.swapaxes(x, 1, 2), (batch, length, heads * features))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * pb.tanh(x / cap)


@dataclass
class Pass:
    """One pass through a decoder: of whole sequences, or of one more token at `slot` of a cache."""

    positions: Tensor  # (batch or 1, length)
    mask: Tensor | None = None  # (batch, keys), false for padding
    slot: Tensor | None = None
    cache: list[Pair] = field(default_factory=list)  # the keys and values of each layer
    memory: Any = ()  # what the decoder attends to besides its own tokens
    layer: int = 0  # that is running

    def run(self, layers: Iterable[Any], x: Tensor, shared: Any) -> Tensor:
        for self.layer, layer in enumerate(layers):
            x = layer(x, self, shared)
        return x

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        window: int | None = None,
        cap: float | None = None,
        dropout: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Causal attention. Each head of `k` and `v` serves a group of the heads of `q`.

        `bias` is added to the scores, and needs groups of one head.
        """
        (batch, heads, length, features), groups = q.shape, k.shape[1]
        if self.slot is None:
            self.cache.append((k, v))
            grouped = q.reshape(batch, groups, heads // groups, length, features)
        else:
            keys, values = self.cache[self.layer]
            keys[:, :, self.slot], values[:, :, self.slot] = k[:, :, 0], v[:, :, 0]  # in place
            k, v = keys, values
            # A group's heads act as its queries, so that the cache is read once.
            grouped = q.reshape(batch, groups, 1, heads // groups, features)
        k, v = k[:, :, None], v[:, :, None]
        causal = self.slot is None and cap is None  # then the kernel skips the later keys itself
        mask = self._visible(k.shape[-2], window, causal)
        if bias is not None:
            mask = bias[:, :, None] if mask is None else pb.where(mask, bias[:, :, None], -pb.inf)
        if cap is None:
            y = nn.scaled_dot_product_attention(grouped, k, v, mask, dropout, causal, scale=scale)
        else:
            scores = pb.where(mask, soft_cap(grouped @ k.mT * scale, cap), -1e30)
            y = nn.dropout(nn.softmax(scores, axis=-1), dropout) @ v
        return join_heads(y.reshape(q.shape))

    def measure(self, length: int) -> tuple[Tensor, int]:
        """The slots of the `length` queries, and the number of keys."""
        if self.slot is None:
            return pb.arange(length), length
        return self.slot[None], self.cache[0][0].shape[2]

    def _visible(self, keys: int, window: int | None, causal: bool) -> Tensor | None:
        slots = pb.arange(keys)
        back = (slots[:, None] if self.slot is None else self.slot) - slots
        mask = None if self.mask is None else self.mask[:, None, None, None]
        if not causal:
            mask = back >= 0 if mask is None else mask & (back >= 0)
        if window is not None:
            mask = back < window if mask is None else mask & (back < window)
        return mask
