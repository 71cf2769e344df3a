"""T5: no biases, norms without a mean, and relative positions."""

from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._attention import Pass
from pullback.models._config import Config
from pullback.models._encoder import MLP, Attention, Block, CrossBlock, hide_padding
from pullback.models._layers import (
    ACTIVATIONS,
    Embedding,
    RMSNorm,
    dropout,
    embedding,
    gelu_tanh,
    linear,
    tied_embedding,
    unembedding,
)
from pullback.models._pretrained import TextModel
from pullback.models._relative import RelativeBias
from pullback.models._seq2seq import Seq2Seq
from pullback.models._tasks import ENCODER, TEXTS, Task
from pullback.models._weights import Weights

GATED = {f"gated-{name}": f for name, f in ACTIVATIONS.items()} | {"gated-gelu": gelu_tanh}


def _norm(c: Config, w: Weights) -> RMSNorm:
    return RMSNorm(w, c.size("d_model"), c.fraction("layer_norm_epsilon", 1e-6))


def _attention(c: Config, w: Weights) -> Attention:
    width, heads = c.size("d_model"), c.size("num_heads")
    inner = heads * c.size("d_kv")
    layers = [linear(w / name, width, inner, bias=False) for name in "qkv"]
    layers.append(linear(w / "o", inner, width, bias=False))
    return Attention(layers, heads, c.fraction("dropout_rate", 0.1), scale=1.0)


def _block(c: Config, first: Weights, last: Weights) -> Block:
    width, inner, rate = c.size("d_model"), c.size("d_ff"), c.fraction("dropout_rate", 0.1)
    f, w = c.choose("feed_forward_proj", ACTIVATIONS | GATED, "relu"), last / "DenseReluDense"
    names = ("wi_1", "wi_0") if c.get("feed_forward_proj") in GATED else ("wi",)
    up, *gate = (linear(w / name, width, inner, bias=False) for name in names)
    return Block(
        _attention(c, first / "SelfAttention"),
        MLP(up, linear(w / "wo", inner, width, bias=False), f, rate, *gate),
        [_norm(c, first / "layer_norm"), _norm(c, last / "layer_norm")],
        rate,
        norm_first=True,
    )


def _bias(c: Config, w: Weights, causal: bool) -> RelativeBias:
    w = w / "block.0.layer.0.SelfAttention.relative_attention_bias"
    buckets = c.size("relative_attention_num_buckets", 32)
    farthest = c.size("relative_attention_max_distance", 128)
    return RelativeBias(w, buckets, c.size("num_heads"), farthest, causal)


def _read_table(c: Config, w: Weights) -> Embedding:
    shape = c.size("vocab_size"), c.size("d_model")
    return embedding(shape, w / "shared", w / "encoder.embed_tokens", w / "decoder.embed_tokens")


class T5Encoder(TextModel):
    def __init__(self, c: Config, w: Weights, table: Embedding) -> None:
        self.embed_tokens = tied_embedding((w := w / "encoder") / "embed_tokens", table)
        self.relative_bias = _bias(c, w, causal=False)
        blocks = (w / "block" / i / "layer" for i in range(c.size("num_layers")))
        self.layers = nn.ModuleList(_block(c, x / 0, x / 1) for x in blocks)
        self.norm, self._dropout = _norm(c, w / "final_layer_norm"), c.fraction("dropout_rate", 0.1)

    def check_length(self, length: int) -> None:
        """Relative positions reach to any."""

    def _states(self, tokens: Tensor, mask: Tensor | None, types: Any = None) -> Tensor:
        x, length = dropout(self, self.embed_tokens(tokens), self._dropout), tokens.shape[1]
        visible = hide_padding(mask, self.relative_bias.between(pb.arange(length), length))
        for layer in self.layers:
            x = layer(x, visible)
        return dropout(self, self.norm(x), self._dropout)


class T5(Seq2Seq):
    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        self.shared = table = _read_table(c, w)
        self.encoder, d = T5Encoder(c, w, table), w / "decoder"
        self.embed_tokens = tied_embedding(d / "embed_tokens", table)
        self.relative_bias, self.layers = _bias(c, d, causal=True), nn.ModuleList()
        (d / "block.0.layer.1.EncDecAttention.relative_attention_bias").skip()
        for i in range(c.size("num_decoder_layers", c.size("num_layers"))):
            x = d / "block" / i / "layer"
            across = _attention(c, x / "1.EncDecAttention"), _norm(c, x / "1.layer_norm")
            self.layers.append(CrossBlock(_block(c, x / 0, x / 2), *across))
        self.norm, self._dropout = _norm(c, d / "final_layer_norm"), c.fraction("dropout_rate", 0.1)
        # A config that does not tie the head used to mean that, and now only turns this gain off.
        is_scaled = c.flag("scale_decoder_outputs", c.flag("tie_word_embeddings", True))
        self._gain = c.size("d_model") ** -0.5 if is_scaled else 1.0
        if task.name != TEXTS:
            self.lm_head = unembedding(w.beside("lm_head"), table, is_tied=True)
        self.vocab_size, self.max_length = table.num_embeddings, None
        self._finish(c, w, task, padding=0, start=0, end=1)

    def _embed(self, tokens: Tensor, this: Pass) -> Tensor:
        return dropout(self, self.embed_tokens(tokens), self._dropout)

    def _share(self, x: Tensor, this: Pass) -> Tensor:
        return self.relative_bias.between(*this.measure(x.shape[1]))

    def _normalize(self, x: Tensor) -> Tensor:
        return dropout(self, self.norm(x), self._dropout)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(hidden * self._gain)
        return logits


def build_t5(c: Config, w: Weights, task: Task) -> Any:
    if task.name != ENCODER:
        return T5(c, w, task)
    (w / "decoder").skip()
    return T5Encoder(c, w, _read_table(c, w))
