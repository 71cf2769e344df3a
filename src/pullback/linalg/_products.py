"""The products and diagonals whose meaning here differs from that in the main namespace."""

from typing import Any

from pullback._array import products
from pullback._array.arguments import check_ndim
from pullback._array.lenses import REARRANGED, gives_part
from pullback._tensor.conversion import promote_operands
from pullback._tensor.tensor import Tensor


@gives_part(REARRANGED)
def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """The elements `x[..., i, i + offset]`."""
    return products.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of `x[..., i, i + offset]`."""
    return products.trace(x, offset, -2, -1, dtype)


def outer(x1: Any, x2: Any, /) -> Tensor:
    """The matrix of products `x1[i] * x2[j]` of two vectors."""
    return products.outer(*(check_ndim("outer", x, 1, 1) for x in promote_operands(x1, x2)))
