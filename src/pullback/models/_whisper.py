"""Whisper, which turns speech into text."""

from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models import _audio
from pullback.models._attention import Pair, Pass
from pullback.models._config import Config
from pullback.models._encoder import MLP, Attention, Block
from pullback.models._folders import Source
from pullback.models._generation import Writer, batch_axis
from pullback.models._layers import (
    Convolution,
    LayerNorm,
    Positions,
    activation,
    batch_of,
    dropout,
    embedding_and_head,
    specify_tokens,
    working_type,
)
from pullback.models._weights import Weights

TRAINING_OPTIONS = ("encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment")


def norm(c: Config, w: Weights) -> LayerNorm:
    return LayerNorm(w, c.size("d_model"), 1e-5)


def attention(c: Config, w: Weights, side: str) -> Attention:
    places = [w / name for name in ("q_proj", "k_proj", "v_proj", "out_proj")]
    heads = c.heads(f"{side}_attention_heads", width := c.size("d_model"))
    rate = c.fraction("attention_dropout", 0.0)
    return Attention(places, width, heads, rate, (True, False, True))


def block(c: Config, w: Weights, side: str) -> Block:
    sizes = c.size("d_model"), c.size(f"{side}_ffn_dim")
    f = activation(c, "activation_function", "gelu")
    return Block(
        attention(c, w / "self_attn", side),
        MLP((w / "fc1", w / "fc2"), *sizes, f, c.fraction("activation_dropout", 0.0)),
        [norm(c, w / "self_attn_layer_norm"), norm(c, w / "final_layer_norm")],
        c.fraction("dropout", 0.0),
        norm_first=True,
    )


class Encoder(nn.Module):
    def __init__(self, c: Config, w: Weights) -> None:
        width, length = c.size("d_model"), c.size("max_source_positions", 1500)
        self.shape = bands, _ = c.size("num_mel_bins", 80), 2 * length
        self.conv1 = Convolution(w / "conv1", (width, bands, 3), 1, 1, bias=True)
        self.conv2 = Convolution(w / "conv2", (width, width, 3), 2, 1, bias=True)
        self.positions = w.parameter("embed_positions.weight", length, width).detach()  # fixed
        self.layers = nn.Sequential(
            *(block(c, w / "layers" / i, "encoder") for i in range(c.size("encoder_layers")))
        )
        self.norm, self.dropout = norm(c, w / "layer_norm"), c.fraction("dropout", 0.0)

    def checked(self, features: Any) -> Tensor:
        x = pb.asarray(features, working_type(self.positions))
        if x.shape[1:] != self.shape:
            bands, frames = self.shape
            raise ValueError(f"the features must be (batch, {bands}, {frames}), not {x.shape}")
        return x

    def forward(self, features: Any) -> Any:
        x = nn.gelu(self.conv2(nn.gelu(self.conv1(self.checked(features)))))
        return self.norm(self.layers(dropout(self, x.mT + self.positions, self.dropout)))


class DecoderBlock(nn.Module):
    def __init__(self, c: Config, w: Weights, layer: int) -> None:
        b = block(c, w, "decoder")
        self.norm1, self.self_attn, self.norm2, self.mlp = b.norm1, b.self_attn, b.norm2, b.mlp
        self.cross_norm = norm(c, w / "encoder_attn_layer_norm")
        self.cross_attn = attention(c, w / "encoder_attn", "decoder")
        self.layer, self.dropout = layer, b.dropout

    def forward(self, x: Tensor, this: Pass) -> Any:
        a, normal = self.self_attn, self.norm1(x)
        k, v = a.keys_and_values(normal)
        y = this.attend(self.layer, a.queries(normal), k, v, dropout=a.dropout * self.training)
        x = x + dropout(self, a.o_proj(y), self.dropout)
        heard = self.cross_attn(self.cross_norm(x), source=this.memory[self.layer])
        x = x + dropout(self, heard, self.dropout)
        return x + dropout(self, self.mlp(self.norm2(x)), self.dropout)


class Whisper(Writer):
    _source: Source  # of the tokenizer

    def __init__(self, c: Config, w: Weights) -> None:
        c.require(scale_embedding=False)
        self.encoder, d, width = Encoder(c, w / "encoder"), w / "decoder", c.size("d_model")
        self.vocab_size = c.size("vocab_size")
        self.max_length = length = c.size("max_target_positions", 448)
        tied = c.flag("tie_word_embeddings", True)
        table, self.lm_head = embedding_and_head(
            d / "embed_tokens", w / "proj_out", (self.vocab_size, width), tied
        )
        self.embed_tokens = table.padded_with(c.get("pad_token_id"))
        self.embed_positions = Positions(d / "embed_positions", length, width)
        self.layers = nn.ModuleList(
            DecoderBlock(c, d / "layers" / i, i) for i in range(c.size("decoder_layers"))
        )
        self.norm, self._dropout = norm(c, d / "layer_norm"), c.fraction("dropout", 0.0)
        self._start = c.size("decoder_start_token_id", 50257, least=0)
        self._untrainable = {key: c[key] for key in TRAINING_OPTIONS if c.get(key)}

    def _input_specs(self) -> dict[str, pb.Spec]:
        features = pb.Spec(("batch", *self.encoder.shape), pb.float32)
        return {"input_features": features, **specify_tokens("decoder_input_ids")}

    def forward(self, features: Any, tokens: Any) -> Tensor:
        """The logits of the token after each one: `(batch, length, vocabulary)`."""
        features, tokens = self.encoder.checked(features), batch_of(tokens)
        if tokens.shape[0] != features.shape[0]:
            raise ValueError(f"the tokens {tokens.shape} do not fit the features {features.shape}")
        self.embed_positions.check(tokens.shape[1])
        this = Pass(pb.arange(tokens.shape[1])[None], memory=self._memory(features))
        return self._logits(self._hidden(tokens, this))

    def _memory(self, features: Tensor) -> list[Pair]:
        if self.training:
            Config(self._untrainable).require(**dict.fromkeys(self._untrainable))
        heard = self.encoder(features)
        return [layer.cross_attn.keys_and_values(heard) for layer in self.layers]

    def _hidden(self, tokens: Tensor, this: Pass) -> Tensor:
        x: Tensor = self.embed_tokens(tokens) + self.embed_positions(this.positions)
        x = dropout(self, x, self._dropout)
        for layer in self.layers:
            x = layer(x, this)
        return x

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.norm(hidden))
        return logits

    def features(self, waveform: Any, sampling_rate: int = _audio.RATE) -> Tensor:
        """The log-mel features of up to 30 seconds, padded with silence, as a batch of one."""
        x, (bands, frames) = _audio.mono(waveform, sampling_rate), self.encoder.shape
        if (missing := frames * _audio.HOP - len(x)) < 0:
            most = frames * _audio.HOP / _audio.RATE
            raise ValueError(f"features: the model hears {most:g} s at most; transcribe takes more")
        padded = pb.asarray(np.pad(x, (0, missing)), device="cpu")  # a GPU may lack the FFT
        return _audio.log_mel(padded, bands)[None].to_device(self.encoder.positions.device)

    def generate(
        self,
        features: Any,
        tokens: Any = None,
        *,
        language: str | None = None,
        task: str | None = None,
        **options: Any,
    ) -> Tensor:
        """The decoder's prompt with its continuation. The options are those of a decoder.

        Without `tokens`, the prompt names the `language`, which by default is detected, and the
        `task`, "transcribe" or "translate".
        """
        x = self.encoder.checked(features)
        if tokens is not None and (language or task):
            raise ValueError("generate: pass tokens, or language and task, but not both")
        if tokens is not None and (shape := batch_of(tokens).shape)[0] != x.shape[0]:
            raise ValueError(f"the tokens {shape} do not fit the features {x.shape}")
        memory = self._bound(Whisper._memory, (x, batch_axis(x.shape[0])))()
        prompt = self._prompt(memory, language, task) if tokens is None else tokens
        return self._generate(prompt, memory, options)

    def transcribe(self, waveform: Any, sampling_rate: int = _audio.RATE, **options: Any) -> str:
        """The text of a recording of any length. The options are those of `generate`."""
        tokenizer, x = self._source.tokenizer, _audio.mono(waveform, sampling_rate)
        if not any(self.generation_config.get(key) for key in ("max_length", "max_new_tokens")):
            options.setdefault("max_length", self.max_length)  # the default would cut the text off
        pieces = _audio.pieces(x, self.encoder.shape[1] * _audio.HOP)
        written = (self.generate(self.features(piece), **options) for piece in pieces)
        return "".join(tokenizer.decode(tokens.tolist()[0]) for tokens in written).strip()

    def _prompt(self, memory: list[Pair], language: str | None, task: str | None) -> Any:
        """The start, the language and the task if the model has several, and "no timestamps"."""
        stored = self.generation_config
        start = np.full(
            (memory[0][0].shape[0], 1), stored.get("decoder_start_token_id", self._start)
        )
        slots = dict(stored.get("forced_decoder_ids") or ())  # what the checkpoint asks for
        if languages := stored.get("lang_to_id"):
            if language := language or stored.get("language"):
                slots[1] = _token("language", language, languages)
            if slots.get(1) is None:
                others = np.setdiff1d(np.arange(self.vocab_size), list(languages.values()))
                only = {"suppress_tokens": others, "max_new_tokens": 1, "do_sample": False}
                slots[1] = next(self._stream(start, memory, only))
            if (task := task or stored.get("task")) or 2 not in slots:
                slots[2] = _token("task", task or "transcribe", stored.get("task_to_id", {}))
        elif language or task:
            raise ValueError("generate: this model's generation_config.json names no languages")
        if (last := stored.get("no_timestamps_token_id")) not in (None, *slots.values()):
            slots[len(slots) + 1] = last
        return np.column_stack([start, *(np.resize(slots[i], len(start)) for i in sorted(slots))])


def _token(what: str, name: str, known: dict[str, int]) -> int:
    tokens = {key.strip("<|>"): token for key, token in known.items()}
    if name.strip("<|>") not in tokens:
        raise ValueError(f"generate: there is no {what} {name!r}; there are {', '.join(tokens)}")
    return tokens[name.strip("<|>")]
