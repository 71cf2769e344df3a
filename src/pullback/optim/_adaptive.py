"""RMSprop and Adagrad, which divide each element's step by the size of its past gradients."""

from typing import Any

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import Group, Rate, Settings
from pullback.optim._optimizer import Optimizer, Rule, State
from pullback.optim._updates import add_weight_decay


class RMSprop(Optimizer):
    """Divides each step by the root of a running mean of squared gradients.

    Args:
        alpha: The decay rate of that mean.
        eps: Added to the root.
        weight_decay: An L2 penalty, added to the gradient.
        momentum: The decay rate of a running sum of the divided gradients.
        centered: Divide by the running standard deviation instead.

    >>> x = pb.zeros(1)
    >>> optim.RMSprop(x, lr=0.5, alpha=0.75).step(pb.asarray([4.0]))
    >>> pb.testing.assert_close(x, [-1.0])
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    @classmethod
    def _check(cls, settings: Settings) -> None:
        cls._check_not_negative(settings, "alpha", "eps", "weight_decay", "momentum")
        if settings["alpha"] > 1:
            raise ValueError(f"{cls.__name__}: alpha must be 1 or less, not {settings['alpha']}")

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        optional = {"grad_avg": settings["centered"], "momentum_buffer": settings["momentum"]}
        return {"square_avg": 0.0} | {name: 0.0 for name, used in optional.items() if used}

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        alpha, momentum = group["alpha"], group["momentum"]

        def update(at: int, x: Tensor, g: Tensor, state: State) -> Tensor:
            g = add_weight_decay(g, x, group)
            square = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * g * g
            if group["centered"]:
                mean = state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * g
                square = pb.maximum(square - mean * mean, 0)  # rounding can make it negative
            g = g / (pb.sqrt(square) + group["eps"])
            if momentum:
                g = state["momentum_buffer"] = momentum * state["momentum_buffer"] + g
            return pb.subtract(x, pb.astype(lr, x.dtype) * g)

        return update


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far (Duchi and others, 2011).

    Args:
        lr_decay: After `n` steps the rate is `lr / (1 + n * lr_decay)`.
        weight_decay: An L2 penalty, added to the gradient.
        initial_accumulator_value: What the sum starts at.
        eps: Added to the root.

    >>> x = pb.zeros(1)
    >>> optim.Adagrad(x, lr=0.5).step(pb.asarray([4.0]))
    >>> pb.testing.assert_close(x, [-0.5])
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    @classmethod
    def _check(cls, settings: Settings) -> None:
        names = "lr_decay", "weight_decay", "initial_accumulator_value", "eps"
        cls._check_not_negative(settings, *names)

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        return {"sum": settings["initial_accumulator_value"]}

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        rates = lr / (1 + (steps - 1) * group["lr_decay"])

        def update(at: int, x: Tensor, g: Tensor, state: State) -> Tensor:
            g = add_weight_decay(g, x, group)
            total = state["sum"] = state["sum"] + g * g
            change = pb.astype(rates, x.dtype)[at] * g / (pb.sqrt(total) + group["eps"])
            return pb.subtract(x, change)

        return update
