"""Softmax with SciPy's arguments."""

from typing import Any

from pullback._array.arguments import axes_of, widen_for_formula
from pullback._primitives import softmax as ops
from pullback._primitives.arithmetic import cast
from pullback._tensor.tensor import Tensor, wrap
from pullback.special._functions import real_operands


def softmax(x: Any, /, axis: Any = None) -> Tensor:
    """`exp(x)`, scaled to add up to 1 over some axes. Unlike `nn.softmax`, it takes all by default.

    >>> pb.special.softmax(pb.zeros((2, 2))).tolist()
    [[0.25, 0.25], [0.25, 0.25]]
    """
    node, dtype = widen_for_formula(*real_operands("softmax", x))
    return wrap(cast(ops.softmax(node, axes_of("softmax", axis, node.shape)), dtype))


def log_softmax(x: Any, /, axis: Any = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows.

    >>> pb.special.log_softmax(pb.asarray([0.0, -1000.0])).tolist()
    [0.0, -1000.0]
    """
    node, dtype = widen_for_formula(*real_operands("log_softmax", x))
    return wrap(cast(ops.log_softmax(node, axes_of("log_softmax", axis, node.shape)), dtype))
