"""Adam and AdamW."""

from typing import Any

import pullback as pb
from pullback._graph.dtypes import KIND
from pullback._primitives.arithmetic import complex_
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.optim._optimizer import Optimizer, Rate, Writes, wide


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` is an L2 penalty, added to the gradient.

    The real and imaginary parts of a complex parameter are scaled separately.

    >>> x = pb.asarray([1.0, 2.0])
    >>> optim.Adam(x, lr=0.5).step(pb.asarray([100.0, -3.0]))
    >>> pb.testing.assert_close(x, [0.5, 2.5])
    """

    _decoupled = False

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr)
        self._check_not_negative(eps=eps, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__}: betas={betas} must be two numbers in [0, 1)")
        self.betas = float(betas[0]), float(betas[1])
        self.eps, self.weight_decay = float(eps), float(weight_decay)
        self.exp_avg = [pb.zeros_like(_as_real(wide(x))) for x in self.params]
        self.exp_avg_sq = [pb.zeros_like(x) for x in self.exp_avg]
        # How often each parameter has had a gradient, which its bias correction depends on.
        self.steps = pb.zeros(len(self.params), dtype=pb.float64)

    def _update(self, grads: dict[int, Tensor], lr: Tensor) -> Writes:
        (beta1, beta2), steps = self.betas, self.steps + 1
        stepped = [slot in grads for slot in range(len(self.params))]
        yield self.steps, steps if all(stepped) else self.steps + pb.asarray(stepped)
        # Both corrections go into these factors, which leaves each element a root and a division.
        root = pb.sqrt(1 - beta2**steps)
        rates, floors = lr * root / (1 - beta1**steps), self.eps * root
        shrinkage = 1 - lr * self.weight_decay
        for slot, gradient in grads.items():
            x, g = _as_real(wide(self.params[slot])), _as_real(gradient)
            if self.weight_decay and self._decoupled:
                x = x * pb.astype(shrinkage, x.dtype)
            elif self.weight_decay:
                g = g + self.weight_decay * x
            mean = beta1 * self.exp_avg[slot] + (1 - beta1) * g
            square = beta2 * self.exp_avg_sq[slot] + (1 - beta2) * g * g
            rate, floor = (pb.astype(factors, x.dtype)[slot] for factors in (rates, floors))
            x = x - rate * mean / (pb.sqrt(square) + floor)
            yield self.exp_avg[slot], mean
            yield self.exp_avg_sq[slot], square
            yield self.params[slot], _as_complex(x) if KIND[gradient.dtype] == "c" else x


class AdamW(Adam):
    """Adam that shrinks the parameters by `lr * weight_decay` (Loshchilov and Hutter, 2019)."""

    _decoupled = True

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


def _as_real(x: Tensor) -> Tensor:
    return pb.stack([pb.real(x), pb.imag(x)]) if KIND[x.dtype] == "c" else x


def _as_complex(parts: Tensor) -> Tensor:
    return wrap(complex_(read(parts[0]), read(parts[1])))
