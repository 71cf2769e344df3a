"""wav2vec 2.0, which gives a state or a letter for every 20 ms of a waveform."""

from itertools import groupby
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models import _audio
from pullback.models._config import Config
from pullback.models._encoder import Block, attention, hide_padding, mlp
from pullback.models._folders import read_json
from pullback.models._heads import Head, classifier, dense, mean, name_labels
from pullback.models._layers import (
    Convolution,
    LayerNorm,
    activation,
    batch_of,
    dropout,
    linear,
    mask_for,
)
from pullback.models._pretrained import Pretrained, also_takes
from pullback.models._tasks import CTC, SOUNDS, Task
from pullback.models._weights import Weights

LONGEST = 30 * _audio.RATE  # samples that are transcribed at once


class Filter(nn.Module):
    """A strided convolution, and perhaps a norm: over the channels, or of each over time."""

    def __init__(self, c: Config, w: Weights, shape: Any, stride: int, axis: int | None) -> None:
        self.conv = Convolution(w / "conv", shape, stride, 0, c.flag("conv_bias"))
        self.norm = None if axis is None else LayerNorm(w / "layer_norm", shape[0], 1e-5)
        self._axis, self._activation = axis, activation(c, "feat_extract_activation", "gelu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        if self.norm is not None and self._axis == 1:
            x = self.norm(x.mT).mT
        elif self.norm is not None:
            gain, shift = (pb.astype(y, x.dtype) for y in (self.norm.weight, self.norm.bias))
            x = nn.group_norm(x, x.shape[1], gain, shift)
        return self._activation(x)


class PositionFilter(nn.Module):
    """A wide convolution, whose weight is kept as a direction and a length for each tap."""

    def __init__(self, c: Config, w: Weights) -> None:
        width, taps = c.size("hidden_size"), c.size("num_conv_pos_embeddings", 128)
        self._groups = Config({"num_conv_pos_embedding_groups": 16} | c).heads(
            "num_conv_pos_embedding_groups", width
        )
        self.lengths = w.parameter("weight_g", 1, 1, taps)
        self.directions = w.parameter("weight_v", width, width // self._groups, taps)
        self.bias = w.parameter("bias", width)
        self._activation = activation(c, "feat_extract_activation", "gelu")

    def forward(self, x: Tensor) -> Tensor:
        v, bias = self.directions.astype(x.dtype), self.bias.astype(x.dtype)
        weight = v * (self.lengths / pb.linalg.vector_norm(v, axis=(0, 1), keepdims=True))
        y = nn.conv1d(x.mT, weight, bias, padding=v.shape[2] // 2, groups=self._groups)
        return self._activation(y[..., : x.shape[1]]).mT


def _block(c: Config, w: Weights) -> Block:
    width, eps = c.size("hidden_size"), c.fraction("layer_norm_eps", 1e-5)
    heads, rate = c.heads("num_attention_heads", width), c.fraction("attention_dropout", 0.1)
    inner = c.size("intermediate_size"), activation(c, "hidden_act", "gelu")
    names = "intermediate_dense output_dense"
    return Block(
        attention(w / "attention", "q_proj k_proj v_proj out_proj", width, heads, rate),
        mlp(w / "feed_forward", names, width, *inner, c.fraction("activation_dropout", 0.1)),
        [LayerNorm(w / name, width, eps) for name in ("layer_norm", "final_layer_norm")],
        c.fraction("hidden_dropout", 0.1),
        norm_first=c.flag("do_stable_layer_norm"),
    )


def _head(c: Config, w: Weights, task: Task) -> Head:
    width = c.size("hidden_size")
    if task.name == CTC:
        final = dense(c, task, w.beside("lm_head"), width, c.size("vocab_size"))
        return Head(task, None, nn.Dropout(c.fraction("final_dropout", 0.1)), final)
    c.require(use_weighted_layer_sum=False)
    inner = dense(
        c, task, w.beside("projector"), width, size := c.size("classifier_proj_size", 256)
    )
    return Head(task, mean, inner, classifier(c, task, w.beside("classifier"), size))


class Wav2Vec2(Pretrained):
    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        c.require(add_adapter=False, adapter_attn_dim=None)
        lists = [c.each(key, Config.size) for key in ("conv_dim", "conv_kernel", "conv_stride")]
        if not lists[0] or len(set(map(len, lists))) > 1:
            raise ValueError("the config's conv_dim, conv_kernel and conv_stride differ in length")
        axes = c.choose("feat_extract_norm", {"group": (2, None), "layer": (1, 1)}, "group")
        self.filters, channels = nn.Sequential(), 1
        for i, (outputs, taps, stride) in enumerate(zip(*lists, strict=True)):
            place, shape = w / "feature_extractor.conv_layers" / i, (outputs, channels, taps)
            self.filters.append(Filter(c, place, shape, stride, axes[i > 0]))
            channels = outputs
        width, eps, e = c.size("hidden_size"), c.fraction("layer_norm_eps", 1e-5), w / "encoder"
        self.projection = nn.Sequential(
            LayerNorm(w / "feature_projection.layer_norm", channels, eps),
            linear(w / "feature_projection.projection", channels, width),
            nn.Dropout(c.fraction("feat_proj_dropout", 0.0)),
        )
        self.positions = PositionFilter(c, e / "pos_conv_embed.conv")
        self.layers = nn.ModuleList(
            _block(c, e / "layers" / i) for i in range(c.size("num_hidden_layers"))
        )
        self.norm, self._dropout = LayerNorm(e / "layer_norm", width, eps), self.layers[0].rates[0]
        self.head = _head(c, w, task) if task.has_head else None
        if task.name == SOUNDS:
            self.labels = name_labels(c, task, self.head.layers[-1])  # type: ignore[union-attr]
        self._windows, self._task = tuple(zip(*lists[1:], strict=True)), task.name
        self._blank = c.size("pad_token_id", 0, least=0)
        masks = ("mask_time_prob", "mask_feature_prob") * c.flag("apply_spec_augment", True)
        self._untrainable = c.find_untrainable("layerdrop", *masks)

    def _input_specs(self) -> dict[str, pb.Spec]:
        return {"input_values": pb.Spec(("batch", "samples"), pb.float32)}

    def _count_frames(self, samples: Any) -> Any:
        for taps, stride in self._windows:
            samples = (samples - taps) // stride + 1
        return samples

    @also_takes(input_values="waveforms")
    def forward(self, waveforms: Any, attention_mask: Any = None) -> Any:
        """For `(batch, samples)` at 16 kHz: the head's logits, or a state for each frame."""
        self._untrainable.refuse_training(self.training)
        batch = batch_of(waveforms, "the waveforms")
        if type(samples := batch.shape[1]) is int and self._count_frames(samples) < 1:
            raise ValueError(f"the waveforms must be a frame long or more, not {samples} samples")
        x = self.projection(self.filters(batch[:, None]).mT)
        if (mask := mask_for(batch, attention_mask)) is not None:
            mask = pb.arange(x.shape[1]) < self._count_frames(pb.sum(mask, axis=1, keepdims=True))
            x = pb.where(mask[..., None], x, 0)
        x, is_norm_last = x + self.positions(x), self.layers[0].norm_first
        x = dropout(self, x if is_norm_last else self.norm(x), self._dropout)
        for layer in self.layers:
            x = layer(x, hide_padding(mask))
        x = self.norm(x) if is_norm_last else x
        x = x if self.head is None else self.head(x, mask)
        return x if pb.ndim(waveforms) == 2 else x[0]

    def transcribe(self, waveform: Any, sampling_rate: int = _audio.RATE) -> str:
        """The text of a recording of any length, from the likeliest letter of each frame."""
        if self._task != CTC:
            raise ValueError("transcribe: this checkpoint was not trained to write text")
        files = "vocab.json", "preprocessor_config.json", "tokenizer_config.json"
        folder = self._checkpoint.source.fetch(*files)
        audio, text = (Config(read_json(folder / name, optional=True)) for name in files[1:])
        audio.require(sampling_rate=_audio.RATE)
        vocabulary = Config(read_json(folder / files[0]))
        letters = {vocabulary.size(key, least=0): key for key in vocabulary}
        spelt, gap = [], text.get("word_delimiter_token") or "|"
        for x in _audio.pieces(_audio.mono(waveform, sampling_rate), LONGEST):
            if self._count_frames(len(x)) > 0:
                is_scaled = audio.flag("do_normalize", True)
                scaled = (x - x.mean()) / np.sqrt(x.var() + 1e-7) if is_scaled else x
                best = pb.argmax(self(scaled), axis=-1).tolist()
                spelt += [letters.get(i, "") for i, _ in groupby(best) if i != self._blank] + [gap]
        words = " ".join("".join(" " if x == gap else x for x in spelt).split())
        return words.lower() if text.flag("do_lower_case") else words
