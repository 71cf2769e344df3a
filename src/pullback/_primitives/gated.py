"""Activations of the form `x * gate(x)`, with their slopes written out.

By the chain rule, the backward pass would keep both `x` and the gate, and multiply by each of
several factors. Here it keeps one number for each element.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pullback._ir.node import Node, Tangents
from pullback._primitives.arithmetic import (
    add,
    barrier,
    chain,
    less,
    mul_no_nan,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from pullback._primitives.elementary import erfc, exp, logistic
from pullback._primitives.ruled import attach_jvp

SATURATED = 1000  # beyond this, a smooth gate is 0 or 1 in every type
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


@dataclass(frozen=True)
class Gated:
    gate: Callable[[Node], Node]
    rise: Callable[[Node, Node], Node]  # `x` times the gate's slope, from `x` and the gate

    def of(self, x: Node) -> Node:
        fixed = stop_gradient(x)
        finite = where(less(fixed, -SATURATED), -SATURATED, fixed)  # or it is infinity times 0
        return attach_jvp(self, [multiply(finite, self.gate(fixed))], [x])[0]

    def __call__(self, results: list[Node], operands: list[Node], tangents: Tangents) -> Tangents:
        (x,), tangent = operands, tangents[1]
        gate = self.gate(x)
        return [tangent and chain(tangent, barrier(add(gate, self.rise(x, gate))))]


def _odd(x: Node, cubic: float) -> Node:
    return multiply(x, add(LINEAR, multiply(cubic, multiply(x, x))))


def _logistic_rise(factor: Node, gate: Node) -> Node:
    return mul_no_nan(factor, multiply(gate, subtract(1, gate)))


def _normal_density(x: Node) -> Node:
    return multiply(exp(multiply(-0.5, multiply(x, x))), 1 / math.sqrt(2 * math.pi))


# Written without 1 + erf or 1 + tanh, which would cancel for negative x.
silu = Gated(logistic, _logistic_rise)
gelu = Gated(
    lambda x: multiply(0.5, erfc(multiply(x, -math.sqrt(0.5)))),
    lambda x, gate: mul_no_nan(x, _normal_density(x)),
)
tanh_gelu = Gated(
    lambda x: logistic(_odd(x, CUBIC)), lambda x, gate: _logistic_rise(_odd(x, 3 * CUBIC), gate)
)
