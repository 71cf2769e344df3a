"""Stochastic gradient descent."""

from typing import Any

import pullback as pb
from pullback._support.dtypes import real_of
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import Group, Rate, Settings
from pullback.optim._optimizer import Optimizer, Rule, State
from pullback.optim._updates import add_weight_decay


class SGD(Optimizer):
    """Gradient descent, with optional momentum.

    Args:
        momentum: The decay rate of the velocity, a running sum of gradients.
        dampening: After the first step, gradients enter the velocity scaled by `1 - dampening`.
        weight_decay: An L2 penalty, added to the gradient.
        nesterov: Use Nesterov's momentum. It needs a `momentum`, and no `dampening`.

    >>> x = pb.zeros(())
    >>> optimizer = optim.SGD(x, lr=1.0, momentum=0.5)
    >>> for _ in range(2):
    ...     optimizer.step(pb.ones(()))
    >>> x.item()
    -2.5
    """

    _splits_complex = False

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    @classmethod
    def _check(cls, settings: Settings) -> None:
        cls._check_not_negative(settings, "momentum", "dampening", "weight_decay")
        if settings["nesterov"] and (settings["dampening"] or not settings["momentum"]):
            raise ValueError(f"{cls.__name__}: nesterov needs a momentum above 0, and no dampening")

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if settings["momentum"] else {}

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        momentum, dampening = group["momentum"], group["dampening"]

        def update(at: int, x: Tensor, g: Tensor, state: State) -> Tensor:
            g = add_weight_decay(g, x, group)
            if momentum:
                push = pb.where(steps[at] > 1, (1 - dampening) * g, g) if dampening else g
                velocity = state["momentum_buffer"] = momentum * state["momentum_buffer"] + push
                g = g + momentum * velocity if group["nesterov"] else velocity
            return x - pb.astype(lr, real_of(x.dtype)) * g

        return update
