"""BERT and RoBERTa."""

from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._encoder import MLP, Attention, Block
from pullback.models._layers import (
    Embedding,
    LayerNorm,
    Positions,
    activation,
    batch_of,
    dropout,
    mask_for,
    specify_tokens,
)
from pullback.models._weights import Weights


def block(c: Config, w: Weights) -> Block:
    width, eps = c.size("hidden_size"), c.fraction("layer_norm_eps", 1e-12)
    places = [w / "attention" / x for x in ("self.query", "self.key", "self.value", "output.dense")]
    heads = c.heads("num_attention_heads", width)
    rate = c.fraction("attention_probs_dropout_prob", 0.1)
    inner, f = c.size("intermediate_size"), activation(c, "hidden_act", "gelu")
    return Block(
        Attention(places, width, heads, rate),
        MLP((w / "intermediate.dense", w / "output.dense"), width, inner, f),
        [LayerNorm(w / x / "LayerNorm", width, eps) for x in ("attention.output", "output")],
        c.fraction("hidden_dropout_prob", 0.1),
        norm_first=False,
    )


class Bert(nn.Module):
    def __init__(self, c: Config, w: Weights) -> None:
        c.require(position_embedding_type="absolute", is_decoder=False)
        width, e = c.size("hidden_size"), w / "embeddings"
        # RoBERTa numbers only the tokens that are not padding, from the padding token's id on.
        self._skips_padding = c["model_type"] != "bert"
        self.embed_tokens = Embedding(
            *e.rows(e.read("word_embeddings.weight", c.size("vocab_size"), width))
        ).padded_with(c.get("pad_token_id", int(self._skips_padding)))
        if self._skips_padding and self.embed_tokens.padding_idx is None:
            c.refuse("pad_token_id")
        self.embed_positions = Positions(
            e / "position_embeddings", c.size("max_position_embeddings", 512), width
        )
        self.embed_types = Embedding(
            e.parameter("token_type_embeddings.weight", c.size("type_vocab_size", 2), width)
        )
        self.norm = LayerNorm(e / "LayerNorm", width, c.fraction("layer_norm_eps", 1e-12))
        self.layers = nn.ModuleList(
            block(c, w / "encoder.layer" / i) for i in range(c.size("num_hidden_layers"))
        )
        self._dropout = c.fraction("hidden_dropout_prob", 0.1)

    def _input_specs(self) -> dict[str, pb.Spec]:
        return specify_tokens("input_ids", "attention_mask", "token_type_ids")

    def forward(self, tokens: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
        """The last hidden state: `(batch, length, width)`."""
        batch = batch_of(tokens)
        mask = mask_for(batch, attention_mask)
        types: Any = 0 if token_type_ids is None else batch_of(token_type_ids, "token_type_ids")
        x = self.embed_tokens(batch) + self.embed_types(types)
        x = dropout(
            self, self.norm(x + self.embed_positions(self._positions(batch))), self._dropout
        )
        for layer in self.layers:
            x = layer(x, None if mask is None else mask[:, None, None])
        return x if pb.ndim(tokens) == 2 else x[0]

    def _positions(self, tokens: Tensor) -> Tensor:
        if (padding := self.embed_tokens.padding_idx) is None or not self._skips_padding:
            self.embed_positions.check(tokens.shape[1])
            return pb.arange(tokens.shape[1])
        self.embed_positions.check(tokens.shape[1], unused=padding + 1)
        return (
            pb.where(tokens == padding, 0, pb.cumulative_sum(tokens != padding, axis=1)) + padding
        )
