"""Fine-tuning through corrections of low rank."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pullback as pb
from pullback._array.arguments import whole_number
from pullback._support.dtypes import accumulator_type
from pullback._support.pickling import pickles_as
from pullback._tensor.parameter import Parameter
from pullback._tensor.tensor import Tensor
from pullback.nn._linear import Linear, linear, start_uniform
from pullback.nn._module import Module, check_module
from pullback.nn._multihead import MultiheadAttention
from pullback.nn._parametrizations import (
    Correction,
    M,
    check_parametrizable,
    get_steps,
    list_weights,
    parametrize,
    remove_parametrizations,
)
from pullback.nn._quantization import adopt_scaled


@pickles_as("pullback.nn.LowRank")
class _LowRank(Correction):
    """It adds `gain * up @ down` to a weight, whose axes after the first count as one."""

    def __init__(self, weight: Tensor, rank: int, gain: float) -> None:
        inputs, dtype = math.prod(weight.shape[1:]), accumulator_type(weight.dtype)
        self.down = Parameter(pb.zeros((rank, inputs), dtype, device=weight.device))
        self.up = Parameter(pb.zeros((weight.shape[0], rank), dtype, device=weight.device))
        self.gain = gain
        start_uniform(inputs, self.down)
        self.requires_grad_()  # on the whole module, that would also thaw the rest

    def _expand(self, like: Tensor) -> Tensor:
        return pb.reshape(self.gain * self.up @ self.down, like.shape)

    def forward(self, weight: Tensor) -> Tensor:
        return pb.astype(weight + self._expand(weight), weight.dtype)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, ...]:
        return (weight - self._expand(weight).detach(),)

    def multiply(self, x: Tensor) -> Tensor:
        return linear(self.gain * linear(x, self.down), self.up)


def _choose(module: Module, targets: Any) -> list[tuple[Module, str, Any]]:
    weights = [x for x in list_weights(module) if len(x[3].shape) > 1]
    if targets is None:
        uses = Counter(id(x[3]) for x in weights)  # a head that is tied would part from its table
        kinds = Linear | MultiheadAttention
        return [
            x[1:]
            for x in weights
            if isinstance(x[1], kinds) and uses[id(x[3])] == 1 and len(x[3].shape) == 2
        ]

    def fits(target: str, path: str, name: str) -> bool:
        return any(f".{x}".endswith(f".{target}") for x in (path, f"{path}.{name}"))

    targets = [targets] if isinstance(targets, str) else list(targets)
    for target in targets:
        if not any(fits(target, path, name) for path, _, name, _ in weights):
            raise ValueError(f"lora: no layer with a matrix has a name that ends in {target!r}")
    return [x[1:] for x in weights if any(fits(target, x[0], x[2]) for target in targets)]


def lora(
    module: M,
    /,
    rank: int = 8,
    *,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
) -> M:
    """Freeze `module`, and give its weights corrections of low rank to train (Hu et al., 2021).

    A weight, which may be quantised, becomes `weight + alpha / rank * up @ down`, where `up` starts
    at zero. `up` and `down` are new parameters, so make the optimiser afterwards.

    Args:
        rank: The columns of `up`, and the rows of `down`.
        alpha: By default, `rank`.
        targets: The ends of the names of layers or of weights, such as `["q_proj", "v_proj"]`. By
            default, all linear and attention layers, except those whose weight is tied.

    Returns:
        `module`, which is changed in place.

    Raises:
        ValueError: If a target names no matrix, or there is nothing to adapt.
        TypeError: If a target is in a `ParameterList` or `ParameterDict`.

    >>> layer = nn.lora(nn.Linear(64, 32), rank=2)
    >>> [x.shape for x in layer.parameters() if x.requires_grad]
    [(2, 64), (32, 2)]
    """
    check_module("lora", module)
    rank = whole_number("lora", "rank", rank, 1)
    gain = 1.0 if alpha is None else float(alpha) / rank
    if not (chosen := _choose(module, targets)):
        raise ValueError(f"lora: {type(module).__name__} has no linear layer; name some targets")
    for layer, _, _ in chosen:
        check_parametrizable("lora", layer)
    module.requires_grad_(False)
    for layer, name, stored in chosen:
        if isinstance(stored, Tensor) and stored.dtype == pb.int8:
            adopt_scaled(layer, name)
        parametrize(layer, name, _LowRank(getattr(layer, name), rank, gain))
    return module


def merge_lora(module: M, /) -> M:
    """Add the corrections of `nn.lora` into the weights, and remove them.

    Each such weight becomes a plain parameter, as with `remove_parametrizations`, and stays frozen.
    One that was quantised is floating again, and `nn.quantize` can round it anew.

    Returns:
        `module`, which is changed in place.

    Raises:
        ValueError: If it has no corrections.

    >>> layer, x = nn.lora(nn.Linear(3, 2)), pb.ones(3)
    >>> before = layer(x)
    >>> sorted(nn.merge_lora(layer).state_dict())
    ['bias', 'weight']
    >>> pb.testing.assert_close(layer(x), before)
    """
    check_module("merge_lora", module)
    adapted = [
        (layer, name)
        for _, layer, name, _ in list_weights(module)
        if any(isinstance(step, _LowRank) for step in get_steps(layer, name) or ())
    ]
    if not adapted:
        raise ValueError(f"merge_lora: {type(module).__name__} has no corrections")
    for layer, name in adapted:
        remove_parametrizations(layer, name)
    return module
