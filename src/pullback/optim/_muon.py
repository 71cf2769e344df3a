"""Muon: momentum, orthogonalised by Newton-Schulz iterations."""

import math
from typing import Any

import pullback as pb
from pullback._support.dtypes import real_of
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import Group, Rate, Settings
from pullback.optim._optimizer import Optimizer, Rule, State

_ADJUSTMENTS = None, "original", "match_rms_adamw"


class Muon(Optimizer):
    """Steps along the momentum with its singular values brought near 1 (Jordan and others, 2024).

    It takes only matrices: give biases and the like to another optimiser.

    Args:
        weight_decay: Decoupled, as in `AdamW`.
        ns_coefficients, ns_steps: The quintic polynomial of the Newton-Schulz iteration, and how
            often it is applied. It runs in at least float32, where PyTorch's uses bfloat16.
        eps: The least norm that the momentum is divided by.
        adjust_lr_fn: The rate of an `m` by `n` matrix is scaled by `sqrt(max(1, m / n))`, or with
            "match_rms_adamw" by `0.2 * sqrt(max(m, n))`.

    Raises:
        ValueError: If a parameter that is not frozen is not a matrix.

    >>> layer = nn.Linear(4, 4)
    >>> optimizers = optim.Muon([layer.weight], lr=0.02), optim.AdamW([layer.bias])
    >>> grads = pb.grad(lambda layer: pb.sum(layer(pb.ones(4))))(layer)
    >>> for optimizer in optimizers:
    ...     optimizer.step(grads, of=layer)
    """

    _splits_complex = False

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        for x in self.params:
            if not x._frozen:
                _matrix_shape(x)

    @classmethod
    def _check(cls, settings: Settings) -> None:
        cls._check_not_negative(settings, "weight_decay", "momentum", "eps")
        if type(count := settings["ns_steps"]) is not int or not 0 <= count < 100:
            raise ValueError(f"Muon: ns_steps must be an integer from 0 to 99, not {count!r}")
        if not isinstance(given := settings["ns_coefficients"], tuple) or len(given) != 3:
            raise ValueError(f"Muon: ns_coefficients must be three numbers, not {given!r}")
        if (name := settings["adjust_lr_fn"]) not in _ADJUSTMENTS:
            raise ValueError(f"Muon: adjust_lr_fn must be one of {_ADJUSTMENTS}, not {name!r}")

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        momentum, shrinkage = group["momentum"], 1 - lr * group["weight_decay"]

        def update(at: int, x: Tensor, g: Tensor, state: State) -> Tensor:
            rows, columns = _matrix_shape(x)
            fresh = (1 - momentum) * g
            mean = state["momentum_buffer"] = momentum * state["momentum_buffer"] + fresh
            direction = momentum * mean + fresh if group["nesterov"] else mean
            if group["adjust_lr_fn"] == "match_rms_adamw":
                rate = lr * (0.2 * math.sqrt(max(rows, columns)))
            else:
                rate = lr * math.sqrt(max(1, rows / max(columns, 1)))
            kept, rate = (pb.astype(factor, real_of(x.dtype)) for factor in (shrinkage, rate))
            return kept * x - rate * _orthogonalize(direction, group)

        return update


def _matrix_shape(x: Tensor) -> tuple[int, int]:
    if x.ndim != 2:
        raise ValueError(
            f"Muon: takes only matrices, but a parameter has shape {x.shape}; "
            "give that to another optimiser, such as AdamW"
        )
    return int(x.shape[0]), int(x.shape[1])


def _orthogonalize(x: Tensor, group: Group) -> Tensor:
    """Apply an odd polynomial of degree 5 to the singular values, repeatedly."""
    if x.shape[0] > x.shape[1]:  # the Gram matrix of the shorter side is cheaper
        return pb.matrix_transpose(_orthogonalize(pb.matrix_transpose(x), group))
    linear, cubic, quintic = group["ns_coefficients"]
    x = x / pb.maximum(pb.linalg.vector_norm(x), group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ pb.conj(pb.matrix_transpose(x))
        x = linear * x + (cubic * gram + quintic * (gram @ gram)) @ x
    return x
