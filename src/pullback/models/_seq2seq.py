"""Models that read one text and write another."""

from typing import Any, ClassVar

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.models._attention import Pass
from pullback.models._config import Config
from pullback.models._encoder import remember
from pullback.models._generation import Writer, batch_axis
from pullback.models._heads import Head, classifier, last, name_labels, tanh_head
from pullback.models._layers import batch_of, mask_for, specify_tokens
from pullback.models._pretrained import also_takes
from pullback.models._tasks import SPANS, TEXTS, Task
from pullback.models._weights import Weights


class Seq2Seq(Writer):
    """A subclass has an `encoder`, the decoder's `layers`, and an `lm_head` if it can write."""

    encoder: Any
    head: Any = None
    _memory_axes: ClassVar = {2: "source"}

    def _finish(
        self, c: Config, w: Weights, task: Task, padding: int, start: int, end: int
    ) -> None:
        """Read the special tokens, which have these defaults, and the head of another task."""
        self._padding, width = c.size("pad_token_id", padding, least=0), c.size("d_model")
        self._start = c.size("decoder_start_token_id", start, least=0)
        if task.name == TEXTS:
            rate, place = c.fraction("classifier_dropout", 0.0), w.beside("classification_head")
            self.head = tanh_head(c, task, place, width, last, rate)
            self._end = c.size("eos_token_id", end, least=0)
            self.labels = name_labels(c, task, self.head.layers[-1])
        elif task.name == SPANS:
            self.head = Head(task, None, classifier(c, task, w.beside("qa_outputs"), width))
        self._task = task.name

    def _input_specs(self) -> dict[str, pb.Spec]:
        specs = specify_tokens("input_ids", "attention_mask")
        written = {"decoder_input_ids": pb.Spec(("batch", "written"), pb.int64)}
        return specs if self.head else specs | written

    @also_takes(input_ids="tokens")
    def forward(
        self,
        tokens: Any,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        *,
        token_type_ids: Any = None,
    ) -> Any:
        """The logits of the token after each of the decoder's, or those of the task."""
        source = batch_of(tokens)
        if decoder_input_ids is None:
            written = pb.concat([pb.full_like(source[:, :1], self._start), source[:, :-1]], axis=1)
        elif (written := batch_of(decoder_input_ids)).shape[0] != source.shape[0]:
            raise ValueError(f"decoder_input_ids {written.shape} do not fit {source.shape}")
        memory = self._memory(source, mask_for(source, attention_mask))
        places, mask = pb.arange(written.shape[1]), mask_for(written, decoder_attention_mask)
        x = self._hidden(written, Pass(places[None], mask, memory=memory))
        if self._task == TEXTS:  # at the last end token, or else at the last one of all
            is_end = source == self._end
            x = self.head(x, is_end | ~pb.any(is_end, axis=1, keepdims=True))
        elif self._task is not None:
            x = self._logits(x) if self.head is None else self.head(x)
        return x if pb.ndim(tokens) == 2 else pb.tree.map(lambda y: y[0], x)

    def _memory(self, tokens: Tensor, mask: Tensor | None) -> Any:
        return remember(self.layers, self.encoder._states(tokens, mask), mask)

    def _prepare(self, tokens: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """The decoder's prompt and its memory. The options about the source are taken out."""
        source, _ = batch_of(tokens), options.pop("token_type_ids", None)
        if not source.size:
            raise ValueError("generate: the prompt has no tokens")
        self.encoder.check_length(source.shape[1])
        mask = mask_for(source, options.pop("attention_mask", None))
        mask = source != self._padding if mask is None else mask
        if (prompt := options.pop("decoder_input_ids", None)) is None:
            start = self.generation_config.get("decoder_start_token_id", self._start)
            prompt = np.full((source.shape[0], 1), start)
        if (prompt := batch_of(prompt)).shape[0] != source.shape[0]:
            raise ValueError(f"decoder_input_ids {prompt.shape} do not fit {source.shape}")
        options["attention_mask"] = np.ones(prompt.shape, bool)
        axes = batch_axis(source.shape[0]) | {1: "source"}
        return prompt, self._bound(Seq2Seq._memory, (source, axes), (mask, axes))()

    @also_takes(input_ids="tokens")
    def generate(self, tokens: Any, max_new_tokens: int | None = None, **options: Any) -> Tensor:
        """What the decoder writes, from its start token on. The options are those of a decoder."""
        options["max_new_tokens"] = max_new_tokens
        written = self._generate(*self._prepare(tokens, options), options)
        return written if pb.ndim(tokens) == 2 else written[0]

    @also_takes(input_ids="tokens")
    def stream(self, tokens: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """Like `generate`, but it yields a list of each row's next token as they are chosen."""
        options["max_new_tokens"] = max_new_tokens
        return self._stream(*self._prepare(tokens, options), options)
