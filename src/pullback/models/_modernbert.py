"""ModernBERT: an encoder with rotary positions, gated MLPs, and windows in most layers."""

from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._encoder import MLP, Attention, Block, hide_padding
from pullback.models._families import list_windows
from pullback.models._heads import Head, classifier, dense, first, mean, name_labels
from pullback.models._layers import (
    Embedding,
    LayerNorm,
    activation,
    dropout,
    embedding,
    linear,
    linears,
    unembedding,
)
from pullback.models._pretrained import TextModel
from pullback.models._rotary import Rotary, rope_options, rotary
from pullback.models._tasks import CLASSIFIERS, MASKED, TEXTS, Task
from pullback.models._weights import Weights


def _norm(c: Config, w: Weights) -> LayerNorm:
    return LayerNorm(w, c.size("hidden_size"), c.fraction("norm_eps", 1e-5), c.flag("norm_bias"))


def _block(c: Config, w: Weights, is_first: bool) -> Block:
    width, inner = c.size("hidden_size"), c.size("intermediate_size")
    bias, rate = c.flag("attention_bias"), c.fraction("attention_dropout", 0.0)
    layers = linears(w / "attn.Wqkv", width, [width] * 3, bias)
    layers.append(linear(w / "attn.Wo", width, width, bias))
    gate, up = linears(w / "mlp.Wi", width, [inner] * 2, c.flag("mlp_bias"))
    down = linear(w / "mlp.Wo", inner, width, c.flag("mlp_bias"))
    f = activation(c, "hidden_activation", "gelu")
    return Block(
        Attention(layers, c.heads("num_attention_heads", width), rate),
        MLP(up, down, f, c.fraction("mlp_dropout", 0.0), gate),
        [nn.Identity() if is_first else _norm(c, w / "attn_norm"), _norm(c, w / "mlp_norm")],
        (rate, 0.0),
        norm_first=True,
    )


def _rotary(c: Config, kind: str, key: str, theta: float) -> Rotary:
    given = c.table("rope_parameters").table(kind) | c.table("rope_scaling")
    (options := rope_options(c, given, c.number(key, theta))).require(partial_rotary_factor=1)
    return rotary(options, c.size("hidden_size") // c.size("num_attention_heads"))


def _head(c: Config, w: Weights, task: Task, table: Embedding) -> Head:
    width, head = c.size("hidden_size"), w.beside("head")
    inner = dense(c, task, head / "dense", width, width, c.flag("classifier_bias"))
    if task.is_new and "norm.weight" not in head:
        head.start("norm.weight", np.ones(width, np.float32))
        head.start("norm.bias", np.zeros(width, np.float32))
        (head / "norm").skip()
    layers = inner, activation(c, "classifier_activation", "gelu"), _norm(c, head / "norm")
    if task.name == MASKED:
        output, has_bias = w.beside("decoder"), c.flag("decoder_bias", True)
        bias = output.parameter("bias", table.num_embeddings) if has_bias else None
        final = unembedding(output, table, c.flag("tie_word_embeddings", True), bias)
        return Head(task, None, *layers, final)
    pool = c.choose("classifier_pooling", {"cls": first, "mean": mean}, "cls")
    rate, place = c.fraction("classifier_dropout", 0.0), w.beside("classifier")
    last = nn.Dropout(rate), classifier(c, task, place, width)
    return Head(task, pool if task.name == TEXTS else None, *layers, *last)


class ModernBert(TextModel):
    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        shape = c.size("vocab_size"), c.size("hidden_size")
        self.embed_tokens = embedding(shape, w / "embeddings.tok_embeddings", w.beside("decoder"))
        self.embed_tokens.padded_with(c.get("pad_token_id"))
        self.embed_norm = _norm(c, w / "embeddings.norm")
        period = c.size("global_attn_every_n_layers", 3)
        reach = Config(c, sliding_window=c.size("local_attention", 128, least=2) // 2)
        self._reaches = list_windows(reach, lambda i: i % period > 0)
        self.layers = nn.ModuleList(
            _block(c, w / "layers" / i, i == 0) for i in range(len(self._reaches))
        )
        self.norm = _norm(c, w / "final_norm")
        self._rotaries = (
            _rotary(c, "full_attention", "global_rope_theta", 1.6e5),
            _rotary(c, "sliding_attention", "local_rope_theta", 1e4),
        )
        self._dropout = c.fraction("embedding_dropout", 0.0)
        self.max_length = c.size("max_position_embeddings", 8192)
        if task.has_head:
            self.head = _head(c, w, task, self.embed_tokens)
        if task.name in CLASSIFIERS:
            self.labels = name_labels(c, task, self.head.layers[-1])

    def _states(self, tokens: Tensor, mask: Tensor | None, types: Any = None) -> Tensor:
        x = dropout(self, self.embed_norm(self.embed_tokens(tokens)), self._dropout)
        places, visible = pb.arange(tokens.shape[1]), hide_padding(mask)
        far, near = (r.at(places[None], x.dtype) for r in self._rotaries)
        for layer, reach in zip(self.layers, self._reaches, strict=True):
            if reach is None:
                x = layer(x, visible, far)
            else:
                is_near = pb.abs(places - places[:, None]) <= reach
                x = layer(x, is_near if visible is None else is_near & visible, near)
        states: Tensor = self.norm(x)
        return states
