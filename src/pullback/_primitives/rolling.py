"""Rotating a tensor along an axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback._ir.node import Node, Params, Primitive, Step, Tangents
from pullback._primitives.arithmetic import negative, remainder, subtract
from pullback._primitives.indexing import take_along
from pullback._primitives.views import all_batched, iota_along, raise_rank


class Roll(Primitive):
    """`y[i] = x[(i - shift) % n]` along one axis. The shift is an int64 scalar, from -n to n."""

    may_shrink = False

    def __call__(self, x: Node, shift: Node, axis: int) -> Node:
        return self.bind((x, shift), (axis,))

    def numpy(self, step: Step) -> Callable[..., Any]:
        return lambda x, shift: np.roll(x, int(shift), step.params[0])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self(tangents[0], node.inputs[1], *node.params)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [self(cotangent, negative(node.inputs[1]), *node.params)]

    def batch(self, inputs: Sequence[Node], batched: Sequence[bool], params: Params) -> Node:
        axis = params[0] + 1
        if not batched[1]:
            return self(inputs[0], inputs[1], axis)
        x, shift = all_batched(inputs, batched)
        places = subtract(iota_along(x.shape, axis), raise_rank(shift, x.ndim))
        return take_along(x, remainder(places, x.shape[axis]), axis)


roll = Roll("roll")
