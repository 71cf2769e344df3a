"""Whisper, which turns speech into text."""

from functools import partial
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models import _audio
from pullback.models._attention import Pass
from pullback.models._bart import norm, read_blocks
from pullback.models._config import Config
from pullback.models._encoder import remember
from pullback.models._generation import Writer, batch_axis
from pullback.models._layers import (
    Convolution,
    Positions,
    batch_of,
    dropout,
    embedding,
    specify_tokens,
    unembedding,
    working_type,
)
from pullback.models._pretrained import Pretrained, also_takes
from pullback.models._tasks import ENCODER, Task
from pullback.models._timestamps import keep_time, split_segments
from pullback.models._weights import Weights


class Encoder(Pretrained):
    def __init__(self, c: Config, w: Weights) -> None:
        width, length, e = c.size("d_model"), c.size("max_source_positions", 1500), w / "encoder"
        self.shape = bands, _ = c.size("num_mel_bins", 80), 2 * length
        self.conv1 = Convolution(e / "conv1", (width, bands, 3), 1, 1, bias=True)
        self.conv2 = Convolution(e / "conv2", (width, width, 3), 2, 1, bias=True)
        self.positions = e.buffer("embed_positions.weight", length, width)
        self.layers = nn.Sequential(*read_blocks(c, w, "encoder"))
        self.norm, self.dropout = norm(c, e / "layer_norm"), c.fraction("dropout", 0.0)
        self._untrainable = c.find_untrainable(
            "encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"
        )

    def _input_specs(self) -> dict[str, pb.Spec]:
        return {"input_features": pb.Spec(("batch", *self.shape), pb.float32)}

    def checked(self, features: Any) -> Tensor:
        x = pb.asarray(features, working_type(self.positions))
        if x.shape[1:] != self.shape:
            bands, frames = self.shape
            raise ValueError(f"the features must be (batch, {bands}, {frames}), not {x.shape}")
        return x

    @also_takes(input_features="features")
    def forward(self, features: Any) -> Any:
        self._untrainable.refuse_training(self.training)
        x = nn.gelu(self.conv2(nn.gelu(self.conv1(self.checked(features)))))
        return self.norm(self.layers(dropout(self, x.mT + self.positions, self.dropout)))


class Whisper(Writer):
    def __init__(self, c: Config, w: Weights) -> None:
        self.encoder, d, width = Encoder(c, w), w / "decoder", c.size("d_model")
        self.vocab_size = c.size("vocab_size")
        self.max_length = length = c.size("max_target_positions", 448)
        tied, outer = c.flag("tie_word_embeddings", True), w.beside("proj_out")
        table = embedding((self.vocab_size, width), d / "embed_tokens", *[outer] * tied)
        self.lm_head = unembedding(outer, table, tied)
        self.embed_tokens = table.padded_with(c.get("pad_token_id"))
        self.embed_positions = Positions(d / "embed_positions", length, width)
        self.layers = nn.ModuleList(read_blocks(c, w, "decoder"))
        self.norm, self._dropout = norm(c, d / "layer_norm"), c.fraction("dropout", 0.0)
        self._start = c.size("decoder_start_token_id", 50257, least=0)

    def _input_specs(self) -> dict[str, pb.Spec]:
        return self.encoder._input_specs() | specify_tokens("decoder_input_ids")

    @also_takes(input_features="features", decoder_input_ids="tokens")
    def forward(self, features: Any, tokens: Any) -> Tensor:
        """The logits of the token after each one: `(batch, length, vocabulary)`."""
        features, tokens = self.encoder.checked(features), batch_of(tokens)
        if tokens.shape[0] != features.shape[0]:
            raise ValueError(f"the tokens {tokens.shape} do not fit the features {features.shape}")
        self.embed_positions.check(tokens.shape[1])
        this = Pass(pb.arange(tokens.shape[1])[None], memory=self._memory(features))
        return self._logits(self._hidden(tokens, this))

    def _memory(self, features: Tensor) -> Any:
        return remember(self.layers, self.encoder(features))

    def _embed(self, tokens: Tensor, this: Pass) -> Tensor:
        x: Tensor = self.embed_tokens(tokens) + self.embed_positions(this.positions)
        return dropout(self, x, self._dropout)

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

    @also_takes(input_features="features", decoder_input_ids="tokens")
    def generate(
        self,
        features: Any,
        tokens: Any = None,
        *,
        language: str | None = None,
        task: str | None = None,
        return_timestamps: bool | None = None,
        **options: Any,
    ) -> Tensor:
        """The decoder's prompt with its continuation. The options are those of a decoder.

        Without `tokens`, the prompt names the `language`, which by default is detected, and the
        `task`, "transcribe" or "translate". With `return_timestamps`, tokens for the times stand
        around each segment.
        """
        x = self.encoder.checked(features)
        if tokens is not None and (language or task):
            raise ValueError("generate: pass tokens, or language and task, but not both")
        if tokens is not None and (shape := batch_of(tokens).shape)[0] != x.shape[0]:
            raise ValueError(f"the tokens {shape} do not fit the features {x.shape}")
        memory = self._bound(Whisper._memory, (x, batch_axis(x.shape[0])))()
        if return_timestamps is None:
            return_timestamps = bool(self.generation_config.get("return_timestamps"))
        if tokens is None:
            tokens = self._prompt(memory, language, task, return_timestamps)
        constraints = []
        if return_timestamps:
            latest = self.generation_config.get("max_initial_timestamp_index")
            constraints.append(partial(keep_time, *self._find_timestamps(), latest))
        return self._generate(tokens, memory, options | {"return_timestamps": None}, constraints)

    def _find_timestamps(self) -> tuple[int, int]:
        """The token for the time 0, and the one that ends the text."""
        stored = Config(self.generation_config)
        end = np.ravel(stored["eos_token_id"]).tolist()[0]
        return stored.size("no_timestamps_token_id") + 1, end

    def transcribe(
        self,
        waveform: Any,
        sampling_rate: int = _audio.RATE,
        *,
        return_timestamps: bool = False,
        **options: Any,
    ) -> Any:
        """The text of a recording of any length. The options are those of `generate`.

        With `return_timestamps`, it is a list of segments: `(start, end, text)`, in seconds.
        """
        decode, x = self._checkpoint.source.tokenizer.decode, _audio.mono(waveform, sampling_rate)
        if not any(self.generation_config.get(key) for key in ("max_length", "max_new_tokens")):
            options.setdefault("max_length", self.max_length)  # the default would cut the text off
        options["return_timestamps"], text, segments, past = return_timestamps, "", [], 0.0
        for piece in _audio.pieces(x, self.encoder.shape[1] * _audio.HOP):
            tokens, duration = (
                self.generate(self.features(piece), **options).tolist()[0],
                len(piece) / _audio.RATE,
            )
            if not return_timestamps:
                text += decode(tokens)
                continue
            for start, end, words in split_segments(tokens, *self._find_timestamps(), duration):
                segments.append(
                    (round(past + start, 2), round(past + end, 2), decode(words).strip())
                )
            past += duration
        return segments if return_timestamps else text.strip()

    def _prompt(self, memory: Any, language: str | None, task: str | None, timed: bool) -> Any:
        """The start, the language and the task if the model has several, and "no timestamps"."""
        stored = self.generation_config
        start = np.full(
            (memory[0][0][0].shape[0], 1), stored.get("decoder_start_token_id", self._start)
        )
        slots = dict(stored.get("forced_decoder_ids") or ())  # what the checkpoint asks for
        if languages := stored.get("lang_to_id"):
            if language := language or stored.get("language"):
                slots[1] = _token("language", language, languages)
            if slots.get(1) is None:
                others = np.setdiff1d(np.arange(self.vocab_size), list(languages.values()))
                only = {"suppress_tokens": others, "max_new_tokens": 1, "do_sample": False}
                only |= {"num_beams": None, "return_timestamps": None}
                slots[1] = next(self._stream(start, memory, only))
            if (task := task or stored.get("task")) or 2 not in slots:
                slots[2] = _token("task", task or "transcribe", stored.get("task_to_id", {}))
        elif language or task:
            raise ValueError("generate: this model's generation_config.json names no languages")
        if (last := stored.get("no_timestamps_token_id")) not in (None, *slots.values()):
            slots[len(slots) + 1] = last
        if timed:
            slots = {at: token for at, token in slots.items() if np.ndim(token) or token != last}
        return np.column_stack([start, *(np.resize(slots[i], len(start)) for i in sorted(slots))])


def _token(what: str, name: str, known: dict[str, int]) -> int:
    tokens = {key.strip("<|>"): token for key, token in known.items()}
    if name.strip("<|>") not in tokens:
        raise ValueError(f"generate: there is no {what} {name!r}; there are {', '.join(tokens)}")
    return tokens[name.strip("<|>")]


def build_whisper(c: Config, w: Weights, task: Task) -> Any:
    c.require(scale_embedding=False)
    return Encoder(c, w) if task.name == ENCODER else Whisper(c, w)
