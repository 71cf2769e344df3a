"""Writing token by token, with a key-value cache.

Two programs serve all lengths: one reads a prompt, and one takes a step. The cache is only as long
as the text so far, rounded up to a block, so a step's attention costs no more than that.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models._attention import Pair, Pass
from pullback.models._layers import Embedding, batch_of, mask_for
from pullback.models._sampling import Rules, Settings, choose

BLOCK = 64  # tokens


class Writer(nn.Module):
    """A model that can continue a sequence."""

    # A slot is no part of the module's tree, so a copy does not run the original's programs.
    __slots__ = ("_programs",)
    _programs: dict[Any, Callable[..., Any]]

    embed_tokens: Embedding
    generation_config: dict[str, Any]
    vocab_size: int
    max_length: int | None
    _rereads_after: tuple[int, ...] = ()  # lengths past which the cached keys are wrong

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _hidden(self, tokens: Tensor, this: Pass) -> Tensor:
        raise NotImplementedError

    def _logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _generate(self, tokens: Any, memory: Any, options: dict[str, Any]) -> Tensor:
        prompt = batch_of(tokens)
        new = list(self._stream(prompt, memory, options))
        rows = np.column_stack([np.asarray(prompt, np.int64), *new])
        return pb.asarray(rows, device=prompt.device)

    def _stream(self, tokens: Any, memory: Any, options: dict[str, Any]) -> Iterator[list[int]]:
        """It checks the arguments now, and computes when it is iterated."""
        prompt, options = batch_of(tokens), dict(options)
        given = mask_for(prompt, options.pop("attention_mask", None))
        text = np.asarray(prompt)
        mask = np.ones(text.shape, bool) if given is None else np.asarray(given)
        if not text.size:
            raise ValueError("generate: the prompt has no tokens")
        if text.dtype.kind not in "iu":
            raise TypeError(f"generate: the tokens must be integers, not {text.dtype}")
        if (outside := text[(text < 0) | (text >= self.vocab_size)]).size:
            raise IndexError(f"generate: token {outside[0]} is not among the {self.vocab_size}")
        if not mask[:, -1].all():
            raise ValueError("generate: a prompt ends in padding; pad on the left")
        settings = Settings(self.generation_config, options, self.vocab_size)
        count = settings.most_new(int(mask.sum(axis=1).max()), self.max_length)
        return _written(_Run(self, mask, memory), text.astype(np.int64), settings, count)

    def _compiled(self, f: Callable[..., Any], *arguments: tuple[Any, dict[int, Any]]) -> Any:
        """Call `f(self, *trees)`. With each tree come names for those of its axes that vary."""
        if not hasattr(self, "_programs"):
            self._programs = {}
        # A model that is cast to float64 has a cache of that type.
        key = f, self.embed_tokens.weight.dtype, *(tuple(names.items()) for _, names in arguments)
        if key not in self._programs:
            specs = [pb.tree.map(partial(_spec, names), tree) for tree, names in arguments]
            self._programs[key] = pb.compile(partial(f, self), *specs)
        with pb.no_grad():
            return self._programs[key](*(tree for tree, _ in arguments))


def _spec(names: dict[int, Any], x: Any) -> pb.Spec:
    return pb.Spec([names.get(axis, size) for axis, size in enumerate(x.shape)], x.dtype)


def _next(model: Writer, tokens: Tensor, this: Pass, seen: Tensor, rules: Rules) -> Tensor:
    seen[pb.arange(tokens.shape[0])[:, None], tokens] = True
    return choose(model._logits(model._hidden(tokens, this)[:, -1]), seen, rules)


def _read(model: Writer, tokens: Tensor, mask: Tensor, memory: Any, rules: Rules) -> Any:
    this = Pass(pb.maximum(pb.cumulative_sum(mask, axis=1) - 1, 0), mask, memory=memory)
    seen = pb.zeros((tokens.shape[0], model.vocab_size), dtype=pb.bool, device=tokens.device)
    return _next(model, tokens, this, seen, rules), this.cache, seen


def _step(
    model: Writer, new: Pair, mask: Tensor, slot: Tensor, cache: Any, state: Any, rules: Rules
) -> Tensor:
    (token, position), (seen, memory) = new, state
    return _next(
        model, token[:, None], Pass(position[:, None], mask, slot, cache, memory), seen, rules
    )


def _grown(model: Writer, pair: Pair, mask: Tensor) -> Any:
    more = mask.shape[1] - pair[0].shape[2]
    return tuple(pb.pad(x, ((0, 0), (0, 0), (0, more), (0, 0))) for x in pair)


class _Run:
    """The state of one generation."""

    def __init__(self, model: Writer, mask: Any, memory: Any) -> None:
        self.model, self.memory, self.mask = model, memory, mask
        self.device = next(model.parameters()).device
        self.length, self.counts = mask.shape[1], mask.sum(axis=1)  # with and without padding
        self.batch = {} if len(mask) == 1 else {0: "batch"}  # one row gets kernels of its own

    def _tensor(self, array: Any) -> Tensor:
        return pb.asarray(array, device=self.device)

    def read(self, text: Any, rules: Rules) -> Any:
        self.mask, rows = self.mask[:, : self.length], self.batch | {1: "length + 1"}
        token, self.cache, self.seen = self.model._compiled(
            _read,
            (self._tensor(text), rows),
            (self._tensor(self.mask), rows),
            (self.memory, self.batch),
            (rules, {}),
        )
        return token

    def advance(self) -> None:
        """Count one more token, and make room for it."""
        self.length, self.counts = self.length + 1, self.counts + 1
        if self.length > self.mask.shape[1]:
            more = -self.length % BLOCK + 1
            self.mask = np.pad(self.mask, ((0, 0), (0, more)), constant_values=True)
            mask = self._tensor(self.mask), self.batch | {1: "length + more"}
            for layer, pair in enumerate(self.cache):
                old = pair, self.batch | {2: "length"}
                self.cache[layer] = self.model._compiled(_grown, old, mask)

    def step(self, token: Any, rules: Rules) -> Any:
        return self.model._compiled(
            _step,
            ((self._tensor(token), self._tensor(self.counts - 1)), self.batch),
            (self._tensor(self.mask), self.batch | {1: "capacity"}),
            (self._tensor(np.int64(self.length - 1)), {}),
            (self.cache, self.batch | {2: "capacity"}),
            ((self.seen, self.memory), self.batch),
            (rules, {}),
        )


def _written(run: _Run, text: Any, settings: Settings, count: int) -> Iterator[list[int]]:
    ended, columns = np.zeros(len(text), bool), [text]
    for written in range(count):
        if written in (0, 1, settings.least_new):
            rules = settings.rules(written, run.device)
        if written:
            run.advance()
        if not written or run.counts.max() - 1 in run.model._rereads_after:
            chosen = run.read(np.column_stack(columns), rules)
        else:
            chosen = run.step(columns[-1], rules)
        columns.append(token := np.where(ended, settings.padding, np.asarray(chosen)))
        yield token.tolist()
        ended |= np.isin(token, settings.ends)
        if ended.all():
            return
