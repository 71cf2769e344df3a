"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.models._attention import Pair
from pullback.models._config import Config

MAX_HEAD_SIZE = 1 << 16


@dataclass(frozen=True)
class Rotary:
    """The rates are numbers and not a buffer, which casting the model would round."""

    rates: tuple[float, ...]  # radians a position, for each pair of features
    gain: float = 1.0
    long_rates: tuple[float, ...] = ()  # for a sequence of more than `short` tokens
    short: int | None = None

    def at(self, positions: Tensor, dtype: Any) -> Pair:
        """The cosines and sines, as `(batch, 1, length, pairs)`."""
        rates = pb.asarray(self.rates, dtype)
        if self.short is not None:
            is_long = pb.any(positions >= self.short)
            rates = pb.where(is_long, pb.asarray(self.long_rates, dtype), rates)
        angles = positions.astype(dtype)[:, None, :, None] * rates
        return self.gain * pb.cos(angles), self.gain * pb.sin(angles)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Feature i pairs with i + pairs. Any further features stay as they are."""
    pairs = cos.shape[-1]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return pb.concat([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def rope_options(config: Config, given: dict[str, Any], theta: float, share: float = 1.0) -> Config:
    """Old configs keep at their top what new ones keep in `rope_parameters`."""
    options = Config(rope_theta=theta, partial_rotary_factor=share)
    options |= {key: value for key, value in given.items() if value is not None}
    options.setdefault("rope_type", options.get("type", "default"))
    options["max_position_embeddings"] = longest = config.get("max_position_embeddings")
    trained = "original_max_position_embeddings"
    options[trained] = config.get(trained) or options.get(trained) or longest
    if nested := [key for key, value in options.items() if isinstance(value, dict)]:
        options.refuse(nested[0])
    options.require(mrope_section=None, short_mscale=None, long_mscale=None)
    return options


def rotary(options: Config, head_size: int) -> Rotary:
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(
            f"the config's head_dim={head_size} is above the limit of {MAX_HEAD_SIZE:,}"
        )
    features = int(head_size * options.fraction("partial_rotary_factor"))
    if features % 2 or not 0 < features <= head_size:
        raise ValueError(
            f"the config's head_dim and partial_rotary_factor give {features} features to pair"
        )
    rates = options.number("rope_theta") ** (np.arange(0, features, 2) / -features)
    if (kind := options.text("rope_type")) not in _STRETCHES:
        raise ValueError(
            f"the config's rope_scaling or rope_parameters has the rope_type {kind!r:.200}, "
            f"which is not implemented; the choices are {', '.join(_STRETCHES)}"
        )
    try:
        stretched: Rotary = _STRETCHES[kind](rates, options)
    except ZeroDivisionError:  # a logarithm to the base 1
        raise ValueError(f"the config's numbers for {kind} lead to a division by zero") from None
    return stretched


def _floats(rates: Any) -> tuple[float, ...]:
    return tuple(rates.tolist())


def _slowed(rates: Any, factor: float, share: Any) -> tuple[float, ...]:
    """Each rate goes its `share` of the way to being `factor` times slower."""
    return _floats(rates * (1 + np.clip(share, 0, 1) * (1 / factor - 1)))


def _llama3(rates: Any, o: Config) -> Rotary:
    """Pairs that turned few times over the trained context are slowed."""
    turns = rates * o.size("original_max_position_embeddings") / math.tau
    few, many = o.number("low_freq_factor"), o.number("high_freq_factor")
    return Rotary(_slowed(rates, o.number("factor"), (many - turns) / (many - few)))


def _optional(o: Config, key: str) -> float:
    """0 stands for one that is left out, as in transformers."""
    return 0.0 if o.get(key) in (None, 0) else o.number(key)


def _context(o: Config) -> tuple[int, float]:
    """The length that was trained on, and the factor by which it is stretched."""
    trained = o.size("original_max_position_embeddings")
    return trained, _optional(o, "factor") or o.size("max_position_embeddings") / trained


def _yarn(rates: Any, o: Config) -> Rotary:
    """The same idea, with a ramp that is linear in the number of the pair (Peng et al., 2023)."""
    (trained, factor), pairs = _context(o), len(rates)
    first, last = (
        pairs * math.log(trained / (math.tau * turns), o.number("rope_theta"))
        for turns in (_optional(o, "beta_fast") or 32, _optional(o, "beta_slow") or 1)
    )
    if o.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    warmth = 0.1 * math.log(max(factor, 1))
    above, below = _optional(o, "mscale"), _optional(o, "mscale_all_dim")
    gain = (1 + above * warmth) / (1 + below * warmth) if above and below else 1 + warmth
    share = (np.arange(pairs) - first) / (last - first or 1e-3)
    return Rotary(_slowed(rates, factor, share), o.number("attention_factor", gain))


def _longrope(rates: Any, o: Config) -> Rotary:
    """Each pair has a factor for short sequences, and one for long ones (Ding et al., 2024)."""
    trained, factor = _context(o)
    for key in ("short_factor", "long_factor"):
        if len(o.each(key, Config.number)) != len(rates):
            raise ValueError(f"the config's {key} must have {len(rates)} numbers")
    gain = o.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), trained)))
    return Rotary(
        _floats(rates / o["short_factor"]), gain, _floats(rates / o["long_factor"]), trained
    )


_STRETCHES = {
    "default": lambda rates, o: Rotary(_floats(rates)),
    "linear": lambda rates, o: Rotary(_floats(rates / o.number("factor"))),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
