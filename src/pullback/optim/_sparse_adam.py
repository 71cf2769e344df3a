"""Adam for tables of which each step uses a few rows."""

from typing import Any

import pullback as pb
from pullback._ir.node import PICK, Node
from pullback._loops.scatters import pool_rows
from pullback._primitives.arithmetic import barrier, stop_gradient
from pullback._primitives.higher_order import CALL, inline_calls
from pullback._primitives.indexing import gather, scatter
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.optim._adam import check_betas
from pullback.optim._groups import Group, Rate, Settings
from pullback.optim._optimizer import Optimizer, Rule, State


class SparseAdam(Optimizer):
    """`Adam` that leaves alone each row whose gradient is all zeros: its values and its moments.

    It is meant for `nn.Embedding` and `nn.EmbeddingBag`. As in PyTorch, the bias correction counts
    every step, and `eps` is added before it.

    >>> x = pb.ones((2, 1))
    >>> optimizer = optim.SparseAdam(x, lr=0.5)
    >>> optimizer.step(pb.asarray([[3.0], [0.0]]))
    >>> optimizer.step(pb.zeros((2, 1)))
    >>> pb.testing.assert_close(x, [[0.5], [1.0]])
    """

    _splits_complex = False

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    @classmethod
    def _check(cls, settings: Settings) -> None:
        cls._check_not_negative(settings, "eps")
        check_betas(cls.__name__, settings["betas"])

    @classmethod
    def _initial_state(cls, settings: Settings) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def _rule(self, group: Group, lr: Tensor, steps: Tensor) -> Rule:
        beta1, beta2 = map(float, group["betas"])
        rates = lr * pb.sqrt(1 - beta2**steps) / (1 - beta1**steps)

        def advance(rate: Tensor, g: Tensor, *old: Tensor) -> list[Tensor]:
            x, mean, square = old
            mean, square = mean + (1 - beta1) * (g - mean), square + (1 - beta2) * (g * g - square)
            new = x - rate * mean / (pb.sqrt(square) + group["eps"]), mean, square
            is_used = pb.any(g != 0, axis=tuple(range(1, g.ndim)), keepdims=True)
            return [pb.where(is_used, *pair) for pair in zip(new, old, strict=True)]

        def update(at: int, x: Tensor, g: Tensor, state: State) -> Tensor:
            if x.dtype.kind == "c":
                raise TypeError(f"SparseAdam: a parameter is {x.dtype}; use Adam for complex ones")
            rate, tables = pb.astype(rates, x.dtype)[at], (x, state["exp_avg"], state["exp_avg_sq"])
            if (written := pool_rows(_find_source(read(g)))) is None:
                new = advance(rate, g, *tables)
            else:
                places, nodes = [written.places], list(map(read, tables))
                old = (wrap(gather(table, places, [0])) for table in nodes)
                rows = advance(rate, wrap(stop_gradient(written.rows)), *old)
                # The barrier has the rows computed before the tables are overwritten in place.
                pairs = zip(nodes, (barrier(read(y)) for y in rows), strict=True)
                new = [wrap(scatter(table, y, places, [0])) for table, y in pairs]
            x, state["exp_avg"], state["exp_avg_sq"] = new
            return x

        return update


def _find_source(g: Node) -> Node:
    """The operation that computes a gradient, which is hidden in the call of a backward pass.

    The call's steps are copied, and the compiler merges the copies with the originals (CSE).
    """
    while g.value is None:
        if g.op is stop_gradient:
            g = g.inputs[0]
        elif g.op is PICK and (call := g.inputs[0]).op is CALL and not call.params[0].bound:
            g = inline_calls(call.params[0]).apply(*call.inputs)[g.params[0]]
        else:
            break
    return g
