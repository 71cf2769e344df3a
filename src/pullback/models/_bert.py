"""BERT, and the families that differ from it in little but names."""

from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._encoder import Block, attention, hide_padding, mlp
from pullback.models._heads import Head, classifier, dense, first, name_labels, tanh_head
from pullback.models._layers import (
    Embedding,
    LayerNorm,
    Positions,
    activation,
    batch_of,
    dropout,
    embedding,
    linear,
    specify_tokens,
    unembedding,
)
from pullback.models._pretrained import TextModel
from pullback.models._relative import RelativeBias
from pullback.models._tasks import CLASSIFIERS, MASKED, SPANS, TEXTS, TOKENS, Task
from pullback.models._weights import Weights


class Names(NamedTuple):
    """Where a family's checkpoints keep each part. Several names have spaces between them."""

    layers: str = "encoder.layer"
    attention: str = "self.query self.key self.value output.dense"
    mlp: str = "intermediate.dense output.dense"
    norms: str = "attention.output.LayerNorm output.LayerNorm"
    # The layer, the norm, the output and the output's bias, in the head that fills in masks.
    masked: str = "lm_head.dense lm_head.layer_norm lm_head.decoder lm_head"


_PREDICTIONS = ".transform.dense", ".transform.LayerNorm", ".decoder", ""
NAMES = {
    "bert": Names(masked=" ".join(f"cls.predictions{x}" for x in _PREDICTIONS)),
    "mpnet": Names(
        attention="attn.q attn.k attn.v attn.o", norms="attention.LayerNorm output.LayerNorm"
    ),
    "distilbert": Names(
        "transformer.layer",
        "q_lin k_lin v_lin out_lin",
        "ffn.lin1 ffn.lin2",
        "sa_layer_norm output_layer_norm",
        "vocab_transform vocab_layer_norm vocab_projector vocab_projector",
    ),
}


def _translate_distilbert(c: Config) -> Config:
    return Config(
        c,
        hidden_size=c.size("dim"),
        intermediate_size=c.size("hidden_dim"),
        num_hidden_layers=c.size("n_layers"),
        num_attention_heads=c.heads("n_heads", c.size("dim")),
        hidden_act=c.text("activation", "gelu"),
        hidden_dropout_prob=c.fraction("dropout", 0.1),
        attention_probs_dropout_prob=c.fraction("attention_dropout", 0.1),
        layer_norm_eps=1e-12,
    )


def _block(c: Config, w: Weights, names: Names) -> Block:
    width, eps = c.size("hidden_size"), c.fraction("layer_norm_eps", 1e-12)
    heads, rate = c.heads("num_attention_heads", width), c.fraction("hidden_dropout_prob", 0.1)
    inner, f = c.size("intermediate_size"), activation(c, "hidden_act", "gelu")
    inner_rate = c.fraction("attention_probs_dropout_prob", 0.1)
    return Block(
        attention(w / "attention", names.attention, width, heads, inner_rate),
        mlp(w, names.mlp, width, inner, f),
        [LayerNorm(w / name, width, eps) for name in names.norms.split()],
        (0.0, rate) if c["model_type"] == "distilbert" else rate,
        norm_first=False,
    )


def _masked_head(c: Config, w: Weights, task: Task, table: Embedding, names: Names) -> Head:
    width, eps = c.size("hidden_size"), c.fraction("layer_norm_eps", 1e-12)
    inner, norm, output, beside = map(w.beside, names.masked.split())
    (w / "cls.seq_relationship").skip()
    is_tied = c.flag("tie_word_embeddings", True)
    homes = [x for x in ((beside, output) if is_tied else (output, beside)) if "bias" in x]
    bias = [*homes, beside][0].parameter("bias", table.num_embeddings)
    for other in homes[1:] if names.masked.startswith(("cls", "lm_head")) else ():
        other.note("bias", bias)
    f = nn.gelu if names.masked.startswith("lm_head") else activation(c, "hidden_act", "gelu")
    final = unembedding(output, table, is_tied, bias)
    return Head(task, None, linear(inner, width, width), f, LayerNorm(norm, width, eps), final)


def _task_head(c: Config, w: Weights, task: Task) -> Head:
    width, family = c.size("hidden_size"), c["model_type"]
    rate = c.fraction("classifier_dropout", c.fraction("hidden_dropout_prob", 0.1))
    if task.name == TEXTS and family not in ("bert", "distilbert"):
        return tanh_head(c, task, w.beside("classifier"), width, first, rate)
    final = classifier(
        c, task, w.beside("qa_outputs" if task.name == SPANS else "classifier"), width
    )
    if task.name == SPANS:
        rate = c.fraction("qa_dropout", 0.1) if family == "distilbert" else 0.0
    if task.name in (SPANS, TOKENS):
        return Head(task, None, nn.Dropout(rate), final)
    if family == "bert":
        inner = dense(c, task, w / "pooler.dense", width, width)
        return Head(task, first, inner, nn.tanh, nn.Dropout(rate), final)
    inner = dense(c, task, w.beside("pre_classifier"), width, width)
    rate = c.fraction("seq_classif_dropout", 0.2)
    return Head(task, first, inner, nn.relu, nn.Dropout(rate), final)


class Bert(TextModel):
    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        c.require(position_embedding_type="absolute", is_decoder=False)
        family, e = c["model_type"], w / "embeddings"
        c = _translate_distilbert(c) if family == "distilbert" else c
        names, width = NAMES.get(family, Names()), c.size("hidden_size")
        # RoBERTa numbers only the tokens that are not padding, from the padding token's id on.
        self._skips_padding = family not in ("bert", "distilbert")
        padding = 1 if family == "mpnet" else c.get("pad_token_id", int(self._skips_padding))
        self.embed_tokens = embedding((c.size("vocab_size"), width), e / "word_embeddings")
        if self.embed_tokens.padded_with(padding).padding_idx is None and self._skips_padding:
            c.refuse("pad_token_id")
        count = c.size("max_position_embeddings", 512)
        self.embed_positions = Positions(e / "position_embeddings", count, width)
        self.max_length = count - (padding + 1 if self._skips_padding else 0)
        self.embed_types = self.relative_bias = None
        if family not in ("distilbert", "mpnet"):
            kinds = c.size("type_vocab_size", 2)
            self.embed_types = Positions(e / "token_type_embeddings", kinds, width)
        self.norm = LayerNorm(e / "LayerNorm", width, c.fraction("layer_norm_eps", 1e-12))
        self.layers = nn.ModuleList(
            _block(c, w / names.layers / i, names) for i in range(c.size("num_hidden_layers"))
        )
        if family == "mpnet":
            c.require(relative_attention_num_buckets=32)
            place, heads = w / "encoder.relative_attention_bias", c.size("num_attention_heads")
            self.relative_bias = RelativeBias(place, 32, heads, 128, causal=False)
        self._dropout = c.fraction("hidden_dropout_prob", 0.1)
        if task.name == MASKED:
            self.head = _masked_head(c, w, task, self.embed_tokens, names)
        elif task.has_head:
            self.head = _task_head(c, w, task)
        if task.name in CLASSIFIERS:
            self.labels = name_labels(c, task, self.head.layers[-1])

    def _input_specs(self) -> dict[str, pb.Spec]:
        types = () if self.embed_types is None else ("token_type_ids",)
        return specify_tokens("input_ids", "attention_mask", *types)

    def _states(self, tokens: Tensor, mask: Tensor | None, types: Any = None) -> Tensor:
        x: Tensor = self.embed_tokens(tokens)
        if self.embed_types is not None:
            kinds: Any = 0 if types is None else batch_of(types, "token_type_ids")
            x = x + self.embed_types(kinds)
        x = self.norm(x + self.embed_positions(self._positions(tokens)))
        x, length, bias = dropout(self, x, self._dropout), tokens.shape[1], None
        if self.relative_bias is not None:
            bias = self.relative_bias.between(pb.arange(length), length)
        visible = hide_padding(mask, bias)
        for layer in self.layers:
            x = layer(x, visible)
        return x

    def _positions(self, tokens: Tensor) -> Tensor:
        if (padding := self.embed_tokens.padding_idx) is None or not self._skips_padding:
            self.embed_positions.check(tokens.shape[1])
            return pb.arange(tokens.shape[1])
        self.embed_positions.check(tokens.shape[1], unused=padding + 1)
        return (
            pb.where(tokens == padding, 0, pb.cumulative_sum(tokens != padding, axis=1)) + padding
        )
