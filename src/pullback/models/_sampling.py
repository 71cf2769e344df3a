"""The options of generation, and the choice of the next token."""

import math
import numbers
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback import Tensor, nn
from pullback.models._search import Beams, Constraint, ban_repeats, force

IMPLEMENTED = (
    "max_new_tokens", "max_length", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p",
    "repetition_penalty", "eos_token_id", "pad_token_id", "suppress_tokens",
    "begin_suppress_tokens", "min_length", "no_repeat_ngram_size", "forced_bos_token_id",
    "forced_eos_token_id", "num_beams", "length_penalty", "early_stopping",
)  # fmt: skip
# The other options of transformers that change the text, with the value that does not.
NEUTRAL: dict[str, Any] = {
    "num_return_sequences": 1, "num_beam_groups": 1,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "guidance_scale": 1,
    "penalty_alpha": 0, "bad_words_ids": [], "force_words_ids": [], "sequence_bias": [],
    "stop_strings": [], "max_time": None,
    "exponential_decay_length_penalty": None, "dola_layers": None, "watermarking_config": None,
    "token_healing": False, "return_timestamps": False,
}  # fmt: skip
NEUTRAL_IN_SAMPLING = {
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
KNOWN = {*IMPLEMENTED, *NEUTRAL, *NEUTRAL_IN_SAMPLING}
NAMED = "max_new_tokens", "temperature", "top_k", "top_p"  # in the signature of `generate`
NEW_TOKENS = 20  # if neither the caller nor the checkpoint says


class Rules(NamedTuple):
    """These are tensors, so that one compiled step serves all their values."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    penalty: Tensor
    allowed: Tensor  # for each token of the vocabulary


class Settings:
    """The caller's options, and the checkpoint's for those that the caller leaves out.

    As in transformers, None turns an option off, except where it is the default of `generate`.
    """

    def __init__(self, stored: dict[str, Any], given: dict[str, Any], vocabulary: int) -> None:
        if unknown := sorted(given.keys() - KNOWN):
            raise TypeError(f"generate: there is no option {unknown[0]!r}")
        asked = {key for key, value in given.items() if value is not None}
        self._vocabulary, self._options = vocabulary, dict(stored)
        if asked & {"temperature", "top_k", "top_p"}:
            self._options["do_sample"] = True
        if "max_length" in asked:
            self._options["max_new_tokens"] = None
        self._options |= {key: given[key] for key in given if key in asked or key not in NAMED}
        if (sampling := self._options.get("do_sample")) not in (None, True, False):
            raise ValueError(f"generate: do_sample must be True or False: {sampling!r}")
        temperature = self._number("temperature", 1.0) * bool(sampling)
        for key, neutral in (NEUTRAL | (NEUTRAL_IN_SAMPLING if temperature else {})).items():
            if (value := self._options.get(key)) not in (None, neutral):
                raise ValueError(
                    f"generate: {key}={value!r} is not implemented; pass {key}=None to go without"
                )
        if not (penalty := self._number("repetition_penalty", 1.0)):
            raise ValueError("generate: repetition_penalty must be above 0")
        top_k = min(self._number("top_k", 0) or vocabulary, vocabulary)
        self._numbers = temperature, top_k, self._number("top_p", 1.0, most=1), penalty
        self.beams = self._number("num_beams", 1)
        if not 1 <= self.beams <= vocabulary // 2 and self.beams != 1:
            raise ValueError(
                f"generate: num_beams must be from 1 to {vocabulary // 2}: {self.beams}"
            )
        if self.beams > 1 and temperature:
            raise ValueError("generate: sampling with beams is not implemented; pass num_beams=1")
        self.ends = self._tokens("eos_token_id")
        self.padding = [*self._tokens("pad_token_id"), *self.ends, -1][0]  # -1 is never written
        # Tokens that may be either padding or text. Many tokenizers pad with one of them.
        own = (self._tokens(key, stored) for key in ("bos_token_id", "eos_token_id"))
        self._delimiters = set(self.ends).union(*own)
        self._pads = self._tokens("pad_token_id") or self._tokens("pad_token_id", stored)

    def infer_mask(self, text: Any) -> Any:
        """False for the pad tokens that start a row. It raises where padding is in doubt."""
        pads = [token for token in self._pads if token not in self._delimiters]
        mask = ~np.logical_and.accumulate(np.isin(text, pads), axis=1)
        starts = text[:, :2, None] == list(self._delimiters)
        ends = text[:, :-3:-1, None] == [*self._delimiters, *pads]
        for edge, side in ((starts, "start"), (ends, "end")):
            # A delimiter that is text stands there once, and in every row.
            uneven = edge[:, 0].any(axis=0) & ~edge[:, 0].all(axis=0)
            if text.shape[1] > 1 and (uneven.any() or edge.all(axis=1).any()):
                raise ValueError(
                    f"generate: some prompts {side} in what looks like padding; pad on the left, "
                    "and pass attention_mask, with ones for the tokens that are text"
                )
        return mask | (text.shape[1] == 1)

    def _number(self, key: str, default: float, most: float = math.inf, least: float = 0) -> Any:
        """It has the type of its default."""
        if (value := self._options.get(key)) is None:
            return default
        value = value.item() if getattr(value, "shape", None) == () else value
        whole = type(default) is int
        kind = numbers.Integral if whole else numbers.Real
        if not isinstance(value, kind) or not least <= float(value) <= most or value == math.inf:
            span = "0 or more" if most == math.inf else f"from {least} to {most}"
            raise ValueError(
                f"generate: {key} must be a {'whole ' * whole}number, {span}: {value!r}"
            )
        return value

    def _tokens(self, key: str, options: dict[str, Any] | None = None) -> list[int]:
        """Those outside the vocabulary can never be chosen, and are left out."""
        given = (self._options if options is None else options).get(key)
        tokens = np.ravel([] if given is None else given).tolist()
        if any(type(token) is not int for token in tokens):
            raise ValueError(f"generate: {key} must be a token or a list of them: {given!r}")
        return [token for token in tokens if 0 <= token < self._vocabulary]

    def most_new(self, length: int, limit: int | None) -> int:
        """How many tokens may follow a prompt, in a model that has `limit` positions."""
        room = math.inf if limit is None else limit + 1 - length  # the last token is not read
        usual = self._number("max_length", length + NEW_TOKENS) - length
        count: int = self._number("max_new_tokens", int(min(usual, max(room - 1, 1))))
        if count < 1 and self._options.get("max_new_tokens") is None:
            raise ValueError("generate: the prompt reaches max_length; pass max_new_tokens")
        if count > room:
            raise ValueError(
                f"generate: the model has {limit} positions, too few for a prompt of {length} "
                f"tokens and max_new_tokens={count}"
            )
        return count

    def least_new(self, length: int) -> int:
        """How many tokens must follow a prompt before it may end."""
        count: int = self._number("min_new_tokens", max(self._number("min_length", 0) - length, 0))
        return count

    def list_constraints(self, length: int, count: int) -> list[Constraint]:
        """For a prompt of `length` tokens, after which `count` may follow."""
        found: list[Constraint] = []
        if size := self._number("no_repeat_ngram_size", 0):
            found.append(partial(ban_repeats, size))
        if (tokens := self._tokens("forced_bos_token_id")) and length == 1:
            found.append(partial(force, tokens, 0))
        if tokens := self._tokens("forced_eos_token_id"):
            found.append(partial(force, tokens, count - 1))
        return found

    def describe_beams(self, count: int) -> Beams:
        if (early := self._options.get("early_stopping") or False) not in (True, False, "never"):
            raise ValueError(f'generate: early_stopping must be True, False or "never": {early!r}')
        penalty = self._number("length_penalty", 1.0, least=-50, most=50)
        return Beams(self.beams, penalty, early, self.ends, count)

    def rules(self, written: int, least: int, device: Any) -> Rules:
        """Those that hold after `written` new tokens, of which there must be `least`."""
        allowed = np.ones(self._vocabulary, bool)
        allowed[self._tokens("suppress_tokens")] = False
        if written == 0:
            allowed[self._tokens("begin_suppress_tokens")] = False
        if written < least:
            allowed[self.ends] = False
        values = *self._numbers, allowed
        types = np.float32, np.int64, np.float32, np.float32, np.bool_
        return Rules(
            *(
                pb.asarray(np.asarray(x, t), device=device)
                for x, t in zip(values, types, strict=True)
            )
        )


def penalise(logits: Tensor, seen: Tensor, rules: Rules) -> Tensor:
    """Lower the tokens that were `seen`, and rule out those that are not allowed."""
    lowered = pb.where(logits > 0, logits / rules.penalty, logits * rules.penalty)
    return pb.where(rules.allowed, pb.where(seen, lowered, logits), -math.inf)


def choose(logits: Tensor, rules: Rules) -> Tensor:
    """A token for each row of `logits`."""
    token: Tensor = pb.cond(
        rules.temperature > 0, lambda: _sample(logits, rules), lambda: pb.argmax(logits, axis=-1)
    )
    return token


def _sample(logits: Tensor, rules: Rules) -> Tensor:
    scores = (logits - pb.max(logits, axis=-1, keepdims=True)) / rules.temperature
    is_cut = (rules.top_k < scores.shape[-1]) | (rules.top_p < 1)
    return pb.random.categorical(pb.cond(is_cut, lambda: _cut(scores, rules), lambda: scores))


def _cut(scores: Tensor, rules: Rules) -> Tensor:
    """Keep the best `top_k`, and of those the fewest whose probability reaches `top_p`."""
    scores = _keep_top(scores, 1, rules.top_k)
    return _keep_top(scores, nn.softmax(scores, axis=-1), rules.top_p)


def _keep_top(scores: Tensor, weights: Any, goal: Tensor) -> Tensor:
    """Keep the highest scores, until their weights add up to `goal`.

    Bisection finds the last of them in a small part of the time that sorting would take.
    """

    def least(chosen: Tensor) -> Tensor:
        return pb.min(pb.where(chosen, scores, math.inf), axis=-1, keepdims=True)

    def greatest(chosen: Tensor) -> Tensor:
        return pb.max(pb.where(chosen, scores, -math.inf), axis=-1, keepdims=True)

    def bisect(bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        low, high = bounds
        middle = low / 2 + high / 2
        above = scores >= pb.where(middle > low, middle, high)
        enough = pb.sum(pb.where(above, weights, 0), axis=-1, keepdims=True) >= goal
        return pb.where(enough, least(above), low), pb.where(enough, high, greatest(~above))

    possible = scores > -math.inf
    start = least(possible), greatest(possible)
    low, _ = pb.while_loop(lambda bounds: pb.any(bounds[0] < bounds[1]), bisect, start)
    return pb.where(scores >= low, scores, -math.inf)
