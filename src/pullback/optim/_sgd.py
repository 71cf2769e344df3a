"""Stochastic gradient descent."""

from typing import Any

import pullback as pb
from pullback._graph.dtypes import real_of
from pullback._tensor.tensor import Tensor
from pullback.optim._optimizer import Optimizer, Rate, Writes, wide


class SGD(Optimizer):
    """Gradient descent, with optional momentum (plain or Nesterov's) and an L2 penalty."""

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr)
        self._check_not_negative(momentum=momentum, weight_decay=weight_decay)
        if nesterov and not momentum:
            raise ValueError("SGD: nesterov needs a momentum above 0")
        self.momentum, self.weight_decay = float(momentum), float(weight_decay)
        self.nesterov = nesterov
        # Zeros take no memory until they are used.
        self.momentum_buffer = [pb.zeros_like(wide(x)) for x in self.params]

    def _update(self, grads: dict[int, Tensor], lr: Tensor) -> Writes:
        for slot, direction in grads.items():
            x = wide(self.params[slot])
            if self.weight_decay:
                direction = direction + self.weight_decay * x
            if self.momentum:
                velocity = self.momentum * self.momentum_buffer[slot] + direction
                yield self.momentum_buffer[slot], velocity
                direction = direction + self.momentum * velocity if self.nesterov else velocity
            yield self.params[slot], x - pb.astype(lr, real_of(x.dtype)) * direction
