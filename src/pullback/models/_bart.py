"""BART, whose blocks are Whisper's with the norms last."""

from collections.abc import Iterator
from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._attention import Pass
from pullback.models._config import Config
from pullback.models._encoder import Attention, Block, CrossBlock, attention, hide_padding, mlp
from pullback.models._layers import (
    Embedding,
    LayerNorm,
    Positions,
    activation,
    dropout,
    embedding,
    tied_embedding,
    unembedding,
)
from pullback.models._pretrained import TextModel
from pullback.models._seq2seq import Seq2Seq
from pullback.models._tasks import ENCODER, SPANS, TEXTS, Task
from pullback.models._weights import Weights

UNUSED_POSITIONS = 2


def norm(c: Config, w: Weights) -> LayerNorm:
    return LayerNorm(w, c.size("d_model"), 1e-5)


def read_blocks(c: Config, w: Weights, side: str) -> Iterator[Block]:
    """Those of the "encoder" or the "decoder"."""
    width, is_whisper = c.size("d_model"), c["model_type"] == "whisper"
    f, inner = activation(c, "activation_function", "gelu"), c.size(f"{side}_ffn_dim")

    def attend(w: Weights) -> Attention:
        heads, rate = c.heads(f"{side}_attention_heads", width), c.fraction("attention_dropout", 0)
        biases = True, not is_whisper, True
        return attention(w, "q_proj k_proj v_proj out_proj", width, heads, rate, biases)

    for i in range(c.size(f"{side}_layers")):
        x = w / side / "layers" / i
        block = Block(
            attend(x / "self_attn"),
            mlp(x, "fc1 fc2", width, inner, f, c.fraction("activation_dropout", 0.0)),
            [norm(c, x / "self_attn_layer_norm"), norm(c, x / "final_layer_norm")],
            c.fraction("dropout", 0.0 if is_whisper else 0.1),
            norm_first=is_whisper,
        )
        if side == "decoder":
            across = attend(x / "encoder_attn"), norm(c, x / "encoder_attn_layer_norm")
            block = CrossBlock(block, *across)
        yield block


def _read_table(c: Config, w: Weights) -> Embedding:
    places = w / "shared", w / "encoder.embed_tokens", w / "decoder.embed_tokens"
    table = embedding((c.size("vocab_size"), c.size("d_model")), *places)
    return table.padded_with(c.get("pad_token_id", 1))


class Embeddings(nn.Module):
    def __init__(self, c: Config, w: Weights, table: Embedding, side: str) -> None:
        width, count = c.size("d_model"), c.size("max_position_embeddings", 1024)
        self.tokens = tied_embedding((w := w / side) / "embed_tokens", table)
        self.positions = Positions(w / "embed_positions", count + UNUSED_POSITIONS, width)
        self.norm, self._dropout = norm(c, w / "layernorm_embedding"), c.fraction("dropout", 0.1)
        self._gain = width**0.5 if c.flag("scale_embedding") else 1.0
        self._untrainable = c.find_untrainable(f"{side}_layerdrop")

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self._untrainable.refuse_training(self.training)
        self.positions.check(tokens.shape[1], UNUSED_POSITIONS)
        x = self.tokens(tokens) * self._gain + self.positions(positions + UNUSED_POSITIONS)
        return dropout(self, self.norm(x), self._dropout)


class BartEncoder(TextModel):
    def __init__(self, c: Config, w: Weights, table: Embedding) -> None:
        self.embeddings = Embeddings(c, w, table, "encoder")
        self.layers = nn.ModuleList(read_blocks(c, w, "encoder"))
        self.max_length = c.size("max_position_embeddings", 1024)

    def check_length(self, length: int) -> None:
        self.embeddings.positions.check(length, UNUSED_POSITIONS)

    def _states(self, tokens: Tensor, mask: Tensor | None, types: Any = None) -> Tensor:
        x: Tensor = self.embeddings(tokens, pb.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, hide_padding(mask))
        return x


class Bart(Seq2Seq):
    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        self.shared = table = _read_table(c, w)
        self.encoder, self.embeddings = BartEncoder(c, w, table), Embeddings(c, w, table, "decoder")
        self.layers = nn.ModuleList(read_blocks(c, w, "decoder"))
        self.vocab_size, self.max_length = table.num_embeddings, self.encoder.max_length
        self.logit_bias = None
        if task.name not in (TEXTS, SPANS):
            is_tied = c.flag("tie_word_embeddings", True)
            self.lm_head = unembedding(w.beside("lm_head"), table, is_tied)
            if "final_logits_bias" in w:
                self.logit_bias = w.buffer("final_logits_bias", 1, self.vocab_size)
        self._finish(c, w, task, padding=1, start=2, end=2)

    def _embed(self, tokens: Tensor, this: Pass) -> Tensor:
        x: Tensor = self.embeddings(tokens, this.positions)
        return x

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(hidden)
        return logits if self.logit_bias is None else logits + self.logit_bias


def build_bart(c: Config, w: Weights, task: Task) -> Any:
    c.require(add_final_layer_norm=False, normalize_before=False)
    if task.name != ENCODER:
        return Bart(c, w, task)
    (w / "decoder").skip()
    return BartEncoder(c, w, _read_table(c, w))
