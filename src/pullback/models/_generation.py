"""Writing token by token, with a key-value cache.

A few programs serve all lengths. The cache is only as long as the text so far, rounded up to a
block, so a step's attention costs no more than that.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback._support.cache import Hashed
from pullback._tensor.trees import rebuild
from pullback.models._attention import Pair, Pass
from pullback.models._layers import batch_of, mask_for
from pullback.models._pretrained import Pretrained
from pullback.models._programs import Argument, Group, Programs
from pullback.models._sampling import Rules, Settings, choose, penalise
from pullback.models._search import Constraint, Search

BLOCK = 64  # tokens
FEW_ROWS = 8  # a batch of up to this many gets kernels for its very size


class Writer(Pretrained):
    """A model that can continue a sequence."""

    # A slot is no part of the module's tree, so a copy does not run the original's programs.
    __slots__ = ("_programs",)
    _programs: Programs

    generation_config: dict[str, Any]
    layers: Any  # each takes the states, the pass, and what `_share` gives
    vocab_size: int
    max_length: int | None
    lm_head: Any = None
    _memory_axes: ClassVar[dict[int, str]] = {}  # that vary, besides the batch
    _rereads_after: tuple[int, ...] = ()  # lengths past which the cached keys are wrong

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _embed(self, tokens: Tensor, this: Pass) -> Tensor:
        raise NotImplementedError

    def _share(self, x: Tensor, this: Pass) -> Any:
        """What all layers need to know about the positions."""

    def _normalize(self, x: Tensor) -> Tensor:
        """What follows the last layer."""
        return x

    def _hidden(self, tokens: Tensor, this: Pass) -> Tensor:
        x = self._embed(tokens, this)
        return self._normalize(this.run(self.layers, x, self._share(x, this)))

    def _logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _generate(
        self, tokens: Any, memory: Any, options: dict[str, Any], more: Sequence[Constraint] = ()
    ) -> Tensor:
        prompt = batch_of(tokens)
        run = self._start_run(prompt, memory, options, more)
        new = _search(run) if run.settings.beams > 1 else np.array(list(_write(run)), np.int64).T
        rows = np.column_stack([np.asarray(prompt, np.int64), new.reshape(prompt.shape[0], -1)])
        return pb.asarray(rows, device=prompt.device)

    def _stream(self, tokens: Any, memory: Any, options: dict[str, Any]) -> Iterator[list[int]]:
        """It checks the arguments now, and computes when it is iterated."""
        run = self._start_run(batch_of(tokens), memory, options)
        if run.settings.beams > 1:
            raise ValueError("stream: beams give no token before they end; pass num_beams=1")
        return _write(run)

    def _start_run(
        self, prompt: Tensor, memory: Any, options: dict[str, Any], more: Sequence[Constraint] = ()
    ) -> "_Run":
        if self.lm_head is None:
            raise ValueError("generate: this model was loaded without its language model head")
        options = dict(options)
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
        return _Run(self, text.astype(np.int64), mask, memory, settings, more)

    def _get_programs(self) -> Programs:
        if not hasattr(self, "_programs"):
            self._programs = Programs()
        return self._programs

    def _bound(self, f: Callable[..., Any], *arguments: Argument, **fixed: Any) -> Any:
        return self._get_programs().bind(f, self, *arguments, **fixed)


def _enter(model: Writer, tokens: Tensor, positions: Tensor, seen: Tensor) -> Tensor:
    seen[pb.arange(tokens.shape[0])[:, None], tokens] = True
    return model._embed(tokens, Pass(positions))


def _run_group(
    model: Writer, rows: Any, slot: Any, mask: Tensor, cache: Any, *rest: Any, kind: Hashed
) -> Any:
    """A step writes to `slot` of the cache. Without one, the result includes a new cache."""
    (x, positions), (memory, weights) = rows, rest
    this = Pass(positions, mask, slot, cache, memory)
    x = this.run(rebuild(kind.parts, weights), x, model._share(x, this))
    return (x, cache) if slot is None else x


def _leave(model: Writer, x: Tensor, seen: Tensor, rules: Rules, gives: str) -> Any:
    """It `gives` the next "token", or for each token its "logit" or its "log-probability"."""
    logits = model._logits(model._normalize(x[:, -1]))
    scores = penalise(
        nn.log_softmax(logits, -1) if gives == "log-probability" else logits, seen, rules
    )
    return choose(scores, rules) if gives == "token" else scores


def _reorder(model: Writer, order: Tensor, state: Any) -> None:
    for x in pb.tree.leaves(state):
        x[...] = x[order]


def _grown(model: Writer, pair: Pair, mask: Tensor) -> Any:
    more = mask.shape[1] - pair[0].shape[2]
    return tuple(pb.pad(x, ((0, 0), (0, 0), (0, more), (0, 0))) for x in pair)


def batch_axis(size: int) -> dict[int, str]:
    return {} if size <= FEW_ROWS else {0: "batch"}


class _Run:
    """The state of one generation. Each beam of a prompt is a row."""

    def __init__(
        self,
        model: Writer,
        text: Any,
        mask: Any,
        memory: Any,
        settings: Settings,
        more: Sequence[Constraint],
    ) -> None:
        self.model, self.settings, self.written = model, settings, 0
        self.text, self.mask = (np.repeat(x, settings.beams, axis=0) for x in (text, mask))
        if settings.beams > 1:
            memory = pb.tree.map(lambda x: pb.repeat(x, settings.beams, axis=0), memory)
        self.memory, self.counts = memory, self.mask.sum(axis=1)  # of tokens, without padding
        self._groups = list(model._get_programs().group(model.layers))
        self.device, self.batch = self._groups[0].weights[0].device, batch_axis(len(self.mask))
        self._rows = self.batch | {1: "length + 1"}
        self.seen = self._tensor(np.zeros((len(self.mask), model.vocab_size), bool))
        self.most = settings.most_new(longest := int(self.counts.max()), model.max_length)
        self._least = settings.least_new(longest)
        self._constraints = [*settings.list_constraints(longest, self.most), *more]
        self.gives = "logit" if self._constraints else "token"
        self.gives = "log-probability" if settings.beams > 1 else self.gives
        self._choose: Any = None
        self._steps: list[Any] = []  # the bound programs: the embedding's, and each group's

    def _tensor(self, array: Any) -> Tensor:
        return pb.asarray(array, device=self.device)

    def predict(self) -> Any:
        """What `_leave` gives after the text so far."""
        if self.written in (0, 1, self._least):
            self.rules = self.settings.rules(self.written, self._least, self.device)
            self._choose = None
        is_stale = any(self.counts.max() == n + 1 for n in self.model._rereads_after)
        x = self._read() if is_stale or not self.written else self._take_step()
        self._choose = self._choose or self.model._bound(
            _leave, (x, self._rows), (self.seen, self.batch), (self.rules, {}), gives=self.gives
        )
        found = np.array(self._choose(x, self.seen))  # which the other programs write
        for constrain in self._constraints:
            constrain(found, self.text, self.written)
        return found

    def append(self, token: Any, parents: Any = None) -> None:
        """Add a token to each row; or with `parents`, to a copy of that row."""
        if parents is not None and (parents != np.arange(len(parents))).any():
            self.text, state = self.text[parents], (self.seen, self.cache)
            order = self._tensor(parents), self.batch
            self.model._bound(_reorder, order, (state, self.batch | {2: "capacity"}))()
        self.text = np.column_stack([self.text, token])
        self.written, self.counts = self.written + 1, self.counts + 1

    def _bind_entry(self, tokens: Tensor, positions: Tensor) -> Any:
        return self.model._bound(
            _enter, *[(x, self._rows) for x in (tokens, positions)], (self.seen, self.batch)
        )

    def _bind_group(self, group: Group, rows: Any, slot: Tensor | None, mask: Tensor) -> Any:
        memory = self.memory and (self.memory[0][group.span], self.memory[1])
        return self.model._bound(
            _run_group,
            (rows, self._rows if slot is None else self.batch),
            (slot, {}),
            (mask, self._rows if slot is None else self.batch | {1: "capacity"}),
            (self.cache[group.span], self.batch | {2: "capacity"}),
            (memory, self.batch | self.model._memory_axes),
            (group.weights, {}),
            kind=group.kind,
        )

    def _read(self) -> Tensor:
        self.mask, self._steps = self._extend_mask()[:, : self.text.shape[1]], []
        positions = np.maximum(self.mask.cumsum(axis=1) - 1, 0)
        tokens, positions, mask = map(self._tensor, (self.text, positions, self.mask))
        x, self.cache = self._bind_entry(tokens, positions)(), list[Pair]()
        for group in self._groups:
            x, pairs = self._bind_group(group, (x, positions), None, mask)()
            self.cache += pairs
        return cast(Tensor, x)

    def _extend_mask(self) -> Any:
        more = ((0, 0), (0, -self.text.shape[1] % BLOCK + 1))
        return np.pad(self.mask, more, constant_values=True)

    def _make_room(self) -> None:
        self.mask, self._steps = self._extend_mask(), []
        mask = self._tensor(self.mask), self.batch | {1: "length + more"}
        grown = self.model._bound(_grown, (self.cache[0], self.batch | {2: "length"}), mask)
        for layer, pair in enumerate(self.cache):  # one by one, to free the old as it goes
            self.cache[layer] = grown(*pair)

    def _take_step(self) -> Tensor:
        if (length := self.text.shape[1]) > self.mask.shape[1]:
            self._make_room()
        given = length - 1, self.text[:, -1:], self.counts[:, None] - 1
        slot, token, position = map(self._tensor, given)
        self._steps = self._steps or [self._bind_entry(token, position)]
        x: Tensor = self._steps[0](token, position)
        if len(self._steps) == 1:
            mask = self._tensor(self.mask)
            self._steps += [self._bind_group(g, (x, position), slot, mask) for g in self._groups]
        for step in self._steps[1:]:
            x = step(x, position, slot)
        return x


def _write(run: _Run) -> Iterator[list[int]]:
    ended, ends = np.zeros(len(run.text), bool), np.array(run.settings.ends)
    while run.written < run.most and not ended.all():
        chosen = run.predict()
        if run.gives != "token":
            chosen = np.asarray(choose(pb.asarray(chosen, device=run.device), run.rules))
        run.append(token := np.where(ended, run.settings.padding, chosen))
        yield token.tolist()
        ended |= (token[:, None] == ends).any(axis=1)


def _search(run: _Run) -> Any:
    """The best continuation of each prompt, padded to the longest."""
    beams, start = run.settings.describe_beams(run.most), run.text.shape[1]
    searches = {at: Search(beams) for at in range(0, len(run.text), beams.width)}
    while run.written < run.most and not all(x.is_over for x in searches.values()):
        scores, parents, tokens = run.predict(), [], []
        for at, search in searches.items():
            rows = slice(at, at + beams.width)
            own, new = search.advance(scores[rows], run.text[rows, start:])
            parents.append(at + own)
            tokens.append(new)
        run.append(np.concatenate(tokens), np.concatenate(parents))
    best = [search.best if run.most else [] for search in searches.values()]
    longest = max(map(len, best))
    return np.array([x + [run.settings.padding] * (longest - len(x)) for x in best], np.int64)
