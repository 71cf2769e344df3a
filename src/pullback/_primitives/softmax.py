"""Softmax and its relatives, with their limits at infinite logits.

Each takes real logits in float32 or wider, and has its axes as its parameter. Logits of infinity
share everything equally, as any that tie do.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback._ir.node import Node, Params, Tangents, Type
from pullback._primitives.arithmetic import (
    add,
    chain,
    divide,
    equal,
    isnan,
    maximum,
    multiply,
    negative,
    slope,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.composite import Composite
from pullback._primitives.elementary import log, log1p
from pullback._primitives.elementwise import Elementwise, same
from pullback._primitives.reductions import keep_dims, max_, sum_

# `exp` in fewer instructions, for arguments that are at most 0.
exp_nonpositive = Elementwise("exp_nonpositive", np.exp, "f", [slope(lambda y, x: y)])
# For numbers that are at most 0. In one instruction, it makes 0 of the NaN from inf - inf.
nonpositive = Elementwise("nonpositive", lambda x: np.fmin(x, 0), "f", [same])


class _Exponentials(NamedTuple):
    top: Node  # the maximum
    shifted: Node  # the logits less that
    terms: Node
    axes: Sequence[int]

    def total(self, hidden: Node | None = None) -> Node:
        """The sum of the terms that are not `hidden`, or NaN if any logit is."""
        terms = where(hidden, 0, self.terms) if hidden else self.terms
        return where(isnan(self.top), math.nan, sum_(terms, self.axes, True))


def _exponentials(x: Node, axes: Sequence[int]) -> _Exponentials:
    top = max_(stop_gradient(x), axes, True)
    gaps = subtract(x, maximum(top, float(np.finfo(x.dtype).min)))
    shifted = nonpositive(gaps)
    return _Exponentials(top, shifted, exp_nonpositive(shifted), axes)


class OfLogits(Composite):
    def __init__(self, name: str, reduces: bool = False) -> None:
        super().__init__(name)
        self.reduces = reduces  # the axes, to size 1

    def __call__(self, x: Node, axes: Sequence[int], *rest: Node) -> Node:
        return self.bind((x, *rest), (tuple(axes),))

    def infer(self, inputs: tuple[Node, ...], params: Params) -> Type:
        x = inputs[0]
        return keep_dims(x.shape, params[0]) if self.reduces else x.shape, x.dtype


class Softmax(OfLogits):
    """A row that is minus infinity throughout gives NaN, or for `safe_softmax` zeros."""

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        found = _exponentials(inputs[0], params[0])
        total = found.total()
        total = where(equal(total, 0), 1, total) if self is safe_softmax else total
        return multiply(found.terms, divide(1, total))

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        mean = sum_(chain(tangents[0], node), node.params[0], True)
        return chain(add(tangents[0], negative(mean)), node)  # it transposes to one negation a row


class LogSoftmax(OfLogits):
    def expansion(self, inputs: list[Node], params: Params) -> Node:
        found = _exponentials(inputs[0], params[0])
        return subtract(found.shifted, log(found.total()))

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        # Dividing last keeps the transposed sum in the same kernel as the exponentials.
        found = _exponentials(node.inputs[0], node.params[0])
        along = sum_(chain(tangents[0], found.terms), found.axes, True)
        return add(tangents[0], chain(along, divide(-1, found.total())))


class LogSumExp(OfLogits):
    def expansion(self, inputs: list[Node], params: Params) -> Node:
        found = _exponentials(inputs[0], params[0])
        return add(log(found.total()), found.top)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        slopes = safe_softmax(node.inputs[0], *node.params)
        return sum_(chain(tangents[0], slopes), node.params[0], True)


def _apart(x: Node, hit: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """The exponentials, the shifted logit that is hit, and the sum of the other exponentials."""
    found = _exponentials(x, axes)
    return found.terms, sum_(where(hit, found.shifted, 0), axes, True), found.total(hit)


class CrossEntropy(OfLogits):
    """`-log_softmax(x)` at the one place in each row where the second input is true.

    The other classes are summed apart, so that nothing cancels if that one dominates.
    """

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        _, picked, rest = _apart(inputs[0], inputs[1], params[0])
        return subtract(log1p(add(subtract(exp_nonpositive(picked), 1), rest)), picked)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        slopes = cross_entropy_slope.bind(node.inputs, node.params)
        return sum_(chain(tangents[0], slopes), node.params[0], True)


class CrossEntropySlope(OfLogits):
    """`softmax(x) - hit`."""

    def expansion(self, inputs: list[Node], params: Params) -> Node:
        x, hit = inputs
        terms, picked, rest = _apart(x, hit, params[0])
        factor = divide(1, add(exp_nonpositive(picked), rest))
        return multiply(where(hit, negative(rest), terms), factor)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return softmax.jvp(softmax(node.inputs[0], *node.params), tangents)


softmax, safe_softmax = Softmax("softmax"), Softmax("safe_softmax")
log_softmax, logsumexp = LogSoftmax("log_softmax"), LogSumExp("logsumexp", reduces=True)
cross_entropy = CrossEntropy("cross_entropy", reduces=True)
cross_entropy_slope = CrossEntropySlope("cross_entropy_slope")
