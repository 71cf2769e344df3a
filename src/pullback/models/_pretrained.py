"""What all pretrained models can do, and what those of text add."""

import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import pullback as pb
from pullback import Tensor, nn
from pullback._files.disk import expand_path
from pullback.models._config import MAX_SIZE
from pullback.models._layers import batch_of, mask_for, specify_tokens
from pullback.models._saving import Checkpoint, save
from pullback.models._sentences import Pooling, embed

F = TypeVar("F", bound=Callable[..., Any])


def also_takes(**names: str) -> Callable[[F], F]:
    """Let the keywords of a tokenizer or a processor stand for these parameters."""

    def decorate(method: Any) -> Any:
        @wraps(method)
        def call(*args: Any, **given: Any) -> Any:
            renamed = {names[key]: given.pop(key) for key in names.keys() & given.keys()}
            return method(*args, **renamed, **given)

        return call

    return decorate


class Pretrained(nn.Module):
    _checkpoint: Checkpoint

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights, the config and the tokenizer's files, as transformers loads them.

        Quantised and adapted weights are written as the floats that they stand for.

        Args:
            folder: It is made if it is missing, and may be the one that the model came from.

        Raises:
            ValueError: If the model has gained or lost a weight since it was loaded.
        """
        with pb.no_grad():
            save(self, self._checkpoint, expand_path(folder))


class TextModel(Pretrained):
    """A model that gives a state for each token, and then whatever its `head` makes of them."""

    head: Any = None
    max_length: int | None = None

    def _input_specs(self) -> dict[str, pb.Spec]:
        return specify_tokens("input_ids", "attention_mask")

    def _states(self, tokens: Tensor, mask: Tensor | None, types: Any = None) -> Tensor:
        raise NotImplementedError

    @also_takes(input_ids="tokens")
    def forward(self, tokens: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
        """The head's logits, or the last hidden state: `(batch, length, width)`."""
        batch = batch_of(tokens)
        mask = mask_for(batch, attention_mask)
        result = self._answer(self._states(batch, mask, token_type_ids), batch, mask)
        return result if pb.ndim(tokens) == 2 else pb.tree.map(lambda x: x[0], result)

    def _answer(self, states: Tensor, tokens: Tensor, mask: Tensor | None) -> Any:
        return states if self.head is None else self.head(states, mask)

    def embed(self, texts: str | Sequence[str], batch_size: int = 32) -> Tensor:
        """A vector for each text, pooled and normalised as the checkpoint says.

        Args:
            texts: One text, for one vector; or several, for a row each. A long one is cut.
            batch_size: How many run at once.

        Raises:
            ValueError: If there is no text, or the checkpoint has no modules.json that says how to
                pool, or has a step that is not implemented.
        """
        batch = [texts] if isinstance(texts, str) else list(texts)
        if not batch or not all(isinstance(text, str) for text in batch) or batch_size < 1:
            raise ValueError("embed: expected one text or more, and a batch_size of 1 or more")
        source, device = self._checkpoint.source, next(self.parameters()).device
        pool = self.head if isinstance(self.head, Pooling) else Pooling(source).to(device)

        def run(tokens: Any, mask: Any) -> Any:
            tokens, mask = pb.asarray(tokens, device=device), pb.asarray(mask, device=device)
            return pool(self._states(tokens, mask), mask)

        with pb.no_grad():
            vectors = embed(run, source, batch, batch_size, self.max_length or MAX_SIZE)
        return vectors[0] if isinstance(texts, str) else vectors
