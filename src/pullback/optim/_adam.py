"""Adam and AdamW."""

from typing import Any

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.optim._groups import Group, Rate, Settings
from pullback.optim._optimizer import Optimizer, Rule, State
from pullback.optim._updates import add_weight_decay


def check_betas(name: str, betas: Any) -> None:
    if not isinstance(betas, tuple) or len(betas) != 2 or not all(0 <= b < 1 for b in betas):
        raise ValueError(f"{name}: betas={betas} must be two numbers in [0, 1)")


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

    The real and imaginary parts of a complex parameter are scaled separately.

    Args:
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: An L2 penalty, added to the gradient.
        amsgrad: Divide by the largest second moment so far.
        decoupled_weight_decay: Apply `weight_decay` as `AdamW` does.

    >>> x = pb.asarray([1.0, 2.0])
    >>> optim.Adam(x, lr=0.5).step(pb.asarray([100.0, -3.0]))
    >>> pb.testing.assert_close(x, [0.5, 2.5])
    """

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    @classmethod
    def _check(cls, settings: Settings) -> None:
        cls._check_not_negative(settings, "eps", "weight_decay")
        check_betas(cls.__name__, settings["betas"])

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        largest = ["max_exp_avg_sq"] if settings["amsgrad"] else []
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *largest], 0.0)

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        beta1, beta2 = map(float, group["betas"])
        # Both corrections go into these factors, which leaves each element a root and a division.
        root = pb.sqrt(1 - beta2**steps)
        rates, floors = lr * root / (1 - beta1**steps), group["eps"] * root
        shrinkage = 1 - lr * group["weight_decay"]

        def update(at: int, x: Tensor, g: Tensor, state: State) -> Tensor:
            if not group["decoupled_weight_decay"]:
                g = add_weight_decay(g, x, group)
            elif group["weight_decay"]:
                x = x * pb.astype(shrinkage, x.dtype)
            mean = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
            square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g * g
            if group["amsgrad"]:
                square = state["max_exp_avg_sq"] = pb.maximum(state["max_exp_avg_sq"], square)
            rate, floor = (pb.astype(factors, x.dtype)[at] for factors in (rates, floors))
            return x - rate * mean / (pb.sqrt(square) + floor)

        return update


class AdamW(Adam):
    """`Adam` that shrinks the parameters by `lr * weight_decay` (Loshchilov and Hutter, 2019).

    >>> x = pb.asarray([10.0])
    >>> optim.AdamW(x, lr=1.0, weight_decay=0.1).step(pb.ones(1))
    >>> pb.testing.assert_close(x, [8.0])
    """

    _fixed_settings = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *settings, maximize=maximize, decoupled_weight_decay=True)
