"""The collectives as one linear primitive, which holds each one's adjoint."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import ABSTRACT, Node, Params, Step, Tangents, data, describe
from pullback._primitives.ruled import attach_jvp
from pullback._support.dtypes import Array, accumulator_type
from pullback._tensor.effects import Effect, token
from pullback._tensor.evaluation import evaluate
from pullback._tensor.placement import move_node
from pullback._tensor.scope import assign, read
from pullback.distributed._world import world

_ADJOINTS = {"all_reduce": "all_reduce", "all_gather": "reduce_scatter", "broadcast": "reduce"}
_ADJOINTS |= {adjoint: name for name, adjoint in _ADJOINTS.items()}


class Exchange(NamedTuple):
    """What a collective does. The token that it gives is its number among all that have run.

    A derivative takes that token, so that ranks which go through derivatives in different orders
    get an error and not each other's numbers.
    """

    name: str
    root: int = 0
    axes: int = 0  # for gathering and scattering: how many follow the axis of the ranks
    derivative: bool = False

    def run(self, before: Array, x: Array) -> list[Array]:
        ranks, x = world(), np.asarray(x, order="C")
        text = f"{self.name} of {describe(x.shape, x.dtype)}"
        text += f" with root {self.root}" * (self.name in ("broadcast", "reduce"))
        ranks.agree(text + f" for the derivative of call {before.max(initial=0)}" * self.derivative)
        if self.name == "all_gather":
            y = np.moveaxis(ranks.gather(x), 0, -1 - self.axes)
        elif self.name == "broadcast":
            y = ranks.broadcast(x, self.root)
        else:
            y = ranks.sum(x.astype(accumulator_type(x.dtype), copy=False)).astype(
                x.dtype, copy=False
            )
            if self.name == "reduce_scatter":
                y = np.take(y, ranks.rank, -1 - self.axes)
            elif self.name == "reduce" and ranks.rank != self.root:
                y = np.zeros_like(y)
        return [np.full_like(before, ranks.collectives), np.asarray(y, order="C")]

    def tangents(self, outputs: list[Node], inputs: list[Node], tangents: Tangents) -> Tangents:
        """The tangents of its token and its result."""
        assert tangents[-1]
        linear = self._replace(derivative=True)
        return [None, COLLECTIVE(outputs[0], tangents[-1], params=(linear,))[1]]


class Collective(Effect):
    """Takes a token and a tensor. Its parameter is an `Exchange`."""

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Any:
        (shape, dtype), exchange = inputs[1].type, params[0]
        at = len(shape) - exchange.axes
        if exchange.name == "all_gather":
            shape = (*shape[:at], world().size, *shape[at:])
        elif exchange.name == "reduce_scatter":
            shape = (*shape[: at - 1], *shape[at:])
        return (inputs[0].type, (shape, dtype)), None

    def numpy(self, step: Step) -> Callable[..., Any]:
        exchange: Exchange = step.params[0]
        return exchange.run

    def jvp_all(
        self, inputs: list[Node], outputs: list[Node], tangents: Tangents, params: Params
    ) -> Tangents:
        exchange: Exchange = params[0]
        return exchange.tangents(outputs, inputs, tangents)

    def transpose(self, node: Node, cotangent: Any, linear: Sequence[bool]) -> Tangents:
        adjoint = node.params[0]._replace(name=_ADJOINTS[node.params[0].name])
        return [None, self(node.inputs[0], cotangent[1], params=(adjoint,))[1]]


COLLECTIVE = Collective("collective")


def run_collective(x: Node, exchange: Exchange) -> Node:
    before = read(token)
    if (before.flags | x.flags) & ABSTRACT:
        after, y = COLLECTIVE(before, x, params=(exchange,))
        assign(token, after)
        return y
    # It runs now. A derivative gets the result as data, and so does not run it again.
    evaluate([x])
    after, y = map(data, exchange.run(np.zeros((), before.dtype), x.value))
    results = [after, move_node(exchange.name, y, x.device)]
    return (attach_jvp(exchange.tangents, results, [x]) if x.flags else results)[1]
