"""Activations."""

import math
from typing import Any

import pullback as pb
from pullback._primitives import elementary
from pullback._tensor.functions.arguments import axis_of, check_kind, typed
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._module import Module
from pullback.nn._operands import floats


def relu(x: Any) -> Tensor:
    """`x` where it is positive or NaN, and otherwise 0. The slope at 0 is 0.

    >>> nn.relu(pb.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    x = pb.asarray(x)
    check_kind("relu", typed(x), "iuf")
    return pb.where(x <= 0, 0, x)


class ReLU(Module):
    """`relu` as a module. `inplace` is accepted, and changes nothing."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Any) -> Tensor:
        return relu(x)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    (x,), dtype = floats("gelu", x)
    # Written without 1 + erf or 1 + tanh, which would cancel for negative x.
    if approximate == "none":
        gate = 0.5 * pb.erfc(x * -math.sqrt(0.5))
    elif approximate == "tanh":
        slope = 2 * math.sqrt(2 / math.pi)
        gate = wrap(elementary.logistic(read(x * (slope + slope * 0.044715 * (x * x)))))
    else:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return pb.astype(x * gate, dtype)


def below_maximum(operation: str, x: Tensor, axis: int) -> Tensor:
    """`x` less its maximum along an axis, so that its exponential cannot overflow."""
    axis = axis_of(operation, axis, x.shape)
    if x.shape[axis] == 0:
        return x
    return x - pb.max(x.detach(), axis=axis, keepdims=True)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """The exponentials of `x`, scaled to add up to 1 along an axis.

    >>> nn.softmax(pb.asarray([1000.0, 1000.0])).tolist()
    [0.5, 0.5]
    """
    (x,), dtype = floats("softmax", x)
    weights = pb.exp(below_maximum("softmax", x, axis))
    return pb.astype(weights * (1 / pb.sum(weights, axis=axis, keepdims=True)), dtype)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    (x,), dtype = floats("log_softmax", x)
    x = below_maximum("log_softmax", x, axis)
    return pb.astype(x - pb.log(pb.sum(pb.exp(x), axis=axis, keepdims=True)), dtype)
