"""One decoder for Llama, Mistral, Qwen, Gemma, Phi and GPT-2. Its parts have Llama's names."""

from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._attention import Pair, Pass, soft_cap, split_heads
from pullback.models._config import Config
from pullback.models._encoder import MLP
from pullback.models._families import FAMILIES, Design
from pullback.models._generation import Writer
from pullback.models._heads import Head, classifier, last, name_labels
from pullback.models._layers import (
    Linear,
    Positions,
    dropout,
    embedding,
    linears,
    unembedding,
)
from pullback.models._pretrained import TextModel, also_takes
from pullback.models._rotary import apply_rotary
from pullback.models._tasks import GENERATION, Task
from pullback.models._weights import Weights


def projections(w: Weights, d: Design, inputs: int, bias: bool, **outputs: int) -> list[Linear]:
    """A layer for each name. Some checkpoints store them all as one matrix."""
    if len(names := set(map(d.name, outputs))) > 1:
        return [projections(w, d, inputs, bias, **{name: n})[0] for name, n in outputs.items()]
    return linears(w / names.pop(), inputs, list(outputs.values()), bias, d.transposed)


def norm(w: Weights, d: Design, name: str, width: int | None = None) -> Any:
    return d.norm(w / d.name(name), width or d.width, d.eps)


class Attention(nn.Module):
    def __init__(self, w: Weights, d: Design, layer: int) -> None:
        wide, narrow = d.heads * d.head_size, d.key_heads * d.head_size
        self.q_proj, self.k_proj, self.v_proj = projections(
            w, d, d.width, d.qkv_bias, q_proj=wide, k_proj=narrow, v_proj=narrow
        )
        (self.o_proj,) = projections(w, d, wide, d.output_bias, o_proj=d.width)
        self.q_norm = norm(w, d, "q_norm", d.head_size) if d.head_norms else None
        self.k_norm = norm(w, d, "k_norm", d.head_size) if d.head_norms else None
        self.heads, self.key_heads = d.heads, d.key_heads
        self.scale, self.window, self.cap = d.scales[layer], d.windows[layer], d.score_cap
        self.dropout = d.attention_dropout

    def forward(self, x: Tensor, turn: Pair | None, this: Pass) -> Any:
        q = split_heads(self.q_proj(x), self.heads)
        k = split_heads(self.k_proj(x), self.key_heads)
        v = split_heads(self.v_proj(x), self.key_heads)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if turn is not None:
            q, k = apply_rotary(q, *turn), apply_rotary(k, *turn)
        rate = self.dropout * self.training
        return self.o_proj(this.attend(q, k, v, self.scale, self.window, self.cap, rate))


def mlp(w: Weights, d: Design) -> MLP:
    names = ("gate_proj", "up_proj") if d.gated else ("up_proj",)
    *gate, up = projections(w, d, d.width, d.mlp_bias, **dict.fromkeys(names, d.inner_width))
    (down,) = projections(w, d, d.inner_width, d.mlp_bias, down_proj=d.width)
    return MLP(up, down, d.activation, 0, *gate)


class Block(nn.Module):
    def __init__(self, w: Weights, d: Design, layer: int) -> None:
        self.input_layernorm = norm(w, d, "input_layernorm")
        self.self_attn = Attention(w / d.name("self_attn"), d, layer)
        if not d.parallel:
            self.post_attention_layernorm = norm(w, d, "post_attention_layernorm")
        if d.sandwich:
            self.pre_feedforward_layernorm = norm(w, d, "pre_feedforward_layernorm")
            self.post_feedforward_layernorm = norm(w, d, "post_feedforward_layernorm")
        self.mlp = mlp(w / "mlp", d)
        self.parallel, self.sandwich, self.dropout = d.parallel, d.sandwich, d.residual_dropout

    def forward(self, x: Tensor, this: Pass, turns: list[Pair | None]) -> Any:
        """`turns` are the rotations for a layer that sees all tokens, and for one with a window."""
        normal = self.input_layernorm(x)
        attended = self.self_attn(normal, turns[bool(self.self_attn.window)], this)
        if self.sandwich:
            x = x + self.post_attention_layernorm(attended)
            return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        x = x + dropout(self, attended, self.dropout)
        mixed = self.mlp(normal if self.parallel else self.post_attention_layernorm(x))
        return x + dropout(self, mixed, self.dropout)


class Decoder(TextModel, Writer):
    def __init__(self, config: Config, w: Weights, task: Task) -> None:
        d, outer = FAMILIES[config["model_type"]](config), w.beside("lm_head")
        places = w / d.name("embed_tokens"), *[outer] * d.tied
        self.embed_tokens = embedding((d.vocabulary, d.width), *places)
        if not d.learned_positions:
            self.embed_tokens.padded_with(config.get("pad_token_id"))
        self.embed_positions = None
        if d.learned_positions:
            place = w / d.name("embed_positions")
            self.embed_positions = Positions(place, d.learned_positions, d.width)
        self.layers = nn.ModuleList(
            Block(w / d.name("layers") / i, d, i) for i in range(len(d.windows))
        )
        self.norm = norm(w, d, "norm")
        if task.name == GENERATION:
            bias = outer.parameter("bias", d.vocabulary) if d.head_bias else None
            self.lm_head = unembedding(outer, self.embed_tokens, d.tied, bias)
        elif task.has_head:
            self.head = Head(
                task, last, classifier(config, task, w.beside("score"), d.width, False)
            )
            self.labels = name_labels(config, task, self.head.layers[-1])
            self._padding = config.get("pad_token_id")
        self._rotaries = d.rotary, d.window_rotary or d.rotary
        self._gain, self._cap, self._dropout = d.embedding_gain, d.logit_cap, d.embedding_dropout
        self.vocab_size, self.max_length = d.vocabulary, d.learned_positions
        self._rereads_after = tuple(r.short for r in self._rotaries if r and r.short)

    def _states(self, tokens: Tensor, mask: Tensor | None, types: Any = None) -> Tensor:
        if types is not None and self.embed_positions is not None:  # GPT-2 would add them
            raise ValueError("token_type_ids are not implemented for this decoder")
        if self.embed_positions is not None:
            self.embed_positions.check(tokens.shape[1])
        return self._hidden(tokens, Pass(pb.arange(tokens.shape[1])[None], mask))

    def _answer(self, states: Tensor, tokens: Tensor, mask: Tensor | None) -> Any:
        """By default, the logits of the token after each one."""
        if self.lm_head is not None:
            return self._logits(states)
        if isinstance(self.head, Head) and self._padding is not None:
            mask = tokens != self._padding
        return super()._answer(states, tokens, mask)

    def _embed(self, tokens: Tensor, this: Pass) -> Tensor:
        x: Tensor = self.embed_tokens(tokens) * self._gain
        if self.embed_positions is not None:
            x = x + self.embed_positions(this.positions)
        return dropout(self, x, self._dropout)

    def _share(self, x: Tensor, this: Pass) -> Any:
        return [r and r.at(this.positions, x.dtype) for r in self._rotaries]

    def _normalize(self, x: Tensor) -> Tensor:
        states: Tensor = self.norm(x)
        return states

    def _logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.lm_head(hidden), self._cap)

    @also_takes(input_ids="tokens")
    def generate(
        self,
        tokens: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        **options: Any,
    ) -> Tensor:
        """The prompts with their continuations, which are greedy at temperature 0.

        `generation_config` decides what is left out. The manual lists the further options.
        """
        options.update(
            max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p
        )
        written = self._generate(tokens, (), options)
        return written if pb.ndim(tokens) == 2 else written[0]

    @also_takes(input_ids="tokens")
    def stream(self, tokens: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """Like `generate`, but it yields a list of each prompt's next token as they are chosen."""
        return self._stream(tokens, (), {"max_new_tokens": max_new_tokens, **options})
