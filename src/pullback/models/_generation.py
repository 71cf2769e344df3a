"""Writing token by token, with a key-value cache.

Two programs serve all lengths: one reads a prompt, and one takes a step. The cache is only as long
as the text so far, rounded up to a block, so a step's attention costs no more than that.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models._attention import Pair, Pass
from pullback.models._layers import batch_of, mask_for
from pullback.models._sampling import Rules, Settings, choose

BLOCK = 64  # tokens
FEW_ROWS = 8  # a batch of up to this many gets kernels for its very size

Argument = tuple[Any, dict[int, str]]  # a tree of tensors, and names for their axes that vary


class Writer(nn.Module):
    """A model that can continue a sequence."""

    # A slot is no part of the module's tree, so a copy does not run the original's programs.
    __slots__ = ("_programs",)
    _programs: dict[Any, Callable[..., Any]]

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
        if not text.size:
            raise ValueError("generate: the prompt has no tokens")
        if text.dtype.kind not in "iu":
            raise TypeError(f"generate: the tokens must be integers, not {text.dtype}")
        if (outside := text[(text < 0) | (text >= self.vocab_size)]).size:
            raise IndexError(f"generate: token {outside[0]} is not among the {self.vocab_size}")
        settings = Settings(self.generation_config, options, self.vocab_size)
        mask = settings.infer_mask(text) if given is None else np.asarray(given)
        if not mask[:, -1].all():
            raise ValueError("generate: a prompt ends in padding; pad on the left")
        count = settings.most_new(int(mask.sum(axis=1).max()), self.max_length)
        return _written(_Run(self, mask, memory), text.astype(np.int64), settings, count)

    def _bound(self, f: Callable[..., Any], *arguments: Argument) -> Callable[..., Any]:
        """`f(self, *trees)`, compiled. A call may replace the first few tensors of the trees.

        The program takes bare tensors, which spares a step the walk through the trees.
        """
        if not hasattr(self, "_programs"):
            self._programs = {}
        leaves, structure = pb.tree.flatten([tree for tree, _ in arguments])
        specs = [_spec(names, x) for tree, names in arguments for x in pb.tree.leaves(tree)]
        if (program := self._programs.get(key := (f, *specs))) is None:
            program = self._programs[key] = pb.compile(
                lambda *given: f(self, *pb.tree.unflatten(structure, given)), *specs
            )

        def call(*first: Tensor) -> Any:
            with pb.no_grad():
                return program(*first, *leaves[len(first) :])

        return call


def _spec(names: dict[int, Any], x: Any) -> pb.Spec:
    return pb.Spec([names.get(axis, size) for axis, size in enumerate(x.shape)], x.dtype)


def _next(model: Writer, tokens: Tensor, this: Pass, seen: Tensor, rules: Rules) -> Tensor:
    seen[pb.arange(tokens.shape[0])[:, None], tokens] = True
    return choose(model._logits(model._hidden(tokens, this)[:, -1]), seen, rules)


def _read(model: Writer, tokens: Tensor, mask: Tensor, memory: Any, rules: Rules) -> Any:
    this = Pass(pb.maximum(pb.cumulative_sum(mask, axis=1) - 1, 0), mask, memory=memory)
    seen = pb.zeros((tokens.shape[0], model.vocab_size), dtype=pb.bool, device=tokens.device)
    return _next(model, tokens, this, seen, rules), this.cache, seen


def _step(model: Writer, slot: Tensor, rows: Any, mask: Tensor, cache: Any, rules: Rules) -> Tensor:
    token, position, seen, memory = rows
    this = Pass(position[:, None], mask, slot, cache, memory)
    return _next(model, token[:, None], this, seen, rules)


def _grown(model: Writer, pair: Pair, mask: Tensor) -> Any:
    more = mask.shape[1] - pair[0].shape[2]
    return tuple(pb.pad(x, ((0, 0), (0, 0), (0, more), (0, 0))) for x in pair)


def batch_axis(size: int) -> dict[int, str]:
    return {} if size <= FEW_ROWS else {0: "batch"}


class _Run:
    """The state of one generation."""

    def __init__(self, model: Writer, mask: Any, memory: Any) -> None:
        self.model, self.memory, self.mask = model, memory, mask
        self.device, self.batch = next(model.parameters()).device, batch_axis(len(mask))
        self.length, self.counts = mask.shape[1], mask.sum(axis=1)  # with and without padding
        self._step: Any = None

    def _tensor(self, array: Any) -> Tensor:
        return pb.asarray(array, device=self.device)

    def follow(self, rules: Rules) -> None:
        self.rules, self._step = rules, None

    def read(self, text: Any) -> Any:
        self.mask, self._step = self.mask[:, : self.length], None
        rows = self.batch | {1: "length + 1"}
        token, self.cache, self.seen = self.model._bound(
            _read,
            (self._tensor(text), rows),
            (self._tensor(self.mask), rows),
            (self.memory, self.batch),
            (self.rules, {}),
        )()
        return token

    def advance(self) -> None:
        """Count one more token, and make room for it."""
        self.length, self.counts = self.length + 1, self.counts + 1
        if self.length > self.mask.shape[1]:
            more = ((0, 0), (0, -self.length % BLOCK + 1))
            self.mask, self._step = np.pad(self.mask, more, constant_values=True), None
            mask = self._tensor(self.mask), self.batch | {1: "length + more"}
            grown = self.model._bound(_grown, (self.cache[0], self.batch | {2: "length"}), mask)
            for layer, pair in enumerate(self.cache):  # one by one, to free the old as it goes
                self.cache[layer] = grown(*pair)

    def step(self, token: Any) -> Any:
        slot, token, position = map(self._tensor, (self.length - 1, token, self.counts - 1))
        self._step = self._step or self.model._bound(
            _step,
            (slot, {}),
            ((token, position, self.seen, self.memory), self.batch),
            (self._tensor(self.mask), self.batch | {1: "capacity"}),
            (self.cache, self.batch | {2: "capacity"}),
            (self.rules, {}),
        )
        return self._step(slot, token, position)


def _written(run: _Run, text: Any, settings: Settings, count: int) -> Iterator[list[int]]:
    ended, columns, ends = np.zeros(len(text), bool), [text], np.array(settings.ends)
    for written in range(count):
        if written in (0, 1, settings.least_new):
            run.follow(settings.rules(written, run.device))
        if written:
            run.advance()
        if not written or any(run.counts.max() == n + 1 for n in run.model._rereads_after):
            chosen = run.read(np.column_stack(columns))
        else:
            chosen = run.step(columns[-1])
        columns.append(token := np.where(ended, settings.padding, np.asarray(chosen)))
        yield token.tolist()
        ended |= (token[:, None] == ends).any(axis=1)
        if ended.all():
            return
