"""Norms of vectors and matrices."""

import math
from typing import Any

from pullback._graph import dtypes
from pullback._primitives import arithmetic as ops
from pullback._primitives import elementary
from pullback._primitives.reductions import max_, min_, sum_
from pullback._tensor.conversion import node_of
from pullback._tensor.functions.arguments import axes_of, working
from pullback._tensor.functions.reductions import count_along, nonempty_axes, squared_magnitude
from pullback._tensor.tensor import Tensor, wrap


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord, axis) ** (1 / ord)`. Its gradient at the origin is 0.

    An `ord` of `inf` or `-inf` gives the largest or smallest magnitude, and 0 counts nonzeros.

    >>> pb.linalg.vector_norm(pb.asarray([3.0, -4.0])).item()
    5.0
    """
    node, dtype = working(node_of(x))
    axes, size = axes_of("vector_norm", axis, node.shape), ops.abs_(node)
    if ord == 2:
        norm = elementary.sqrt(sum_(squared_magnitude(node), axes, keepdims))
    elif ord == 1 or (ord == math.inf and count_along(node, axes) == 0):
        norm = sum_(size, axes, keepdims)
    elif ord == 0:
        norm = sum_(ops.cast(ops.not_equal(node, 0), size.dtype), axes, keepdims)
    elif math.isinf(ord):
        norm = (max_ if ord > 0 else min_)(size, nonempty_axes("vector_norm", axis, node), keepdims)
    else:
        norm = elementary.power(sum_(elementary.power(size, ord), axes, keepdims), 1 / ord)
    return wrap(ops.cast(norm, dtypes.real_of(dtype)))
