"""The products and diagonals that the main namespace lacks, or gives another meaning."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback._array import products
from pullback._array.arguments import check_ndim, rename_errors
from pullback._array.lenses import REARRANGED, gives_part
from pullback._ir.sizes import size_hint
from pullback._primitives.linalg.matrices import as_column, as_row
from pullback._primitives.views import reshape
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.tensor import Tensor, wrap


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


def multi_dot(arrays: Sequence[Any], /) -> Tensor:
    """The product of two or more matrices, in the order that takes the fewest multiplications.

    The first and the last may be vectors, and stacks broadcast. Sizes that differ raise
    `ValueError`.

    >>> pb.linalg.multi_dot([[1, 2], [[1, 0], [1, 1]], [3, 4]]).item()
    17
    """
    if len(arrays := list(arrays)) < 2:
        raise ValueError(f"multi_dot: needs at least 2 arrays, but got {len(arrays)}")
    nodes = promote_operands(*arrays)
    for at, x in enumerate(nodes):
        check_ndim("multi_dot", x, 1 if at in (0, len(nodes) - 1) else 2)
    first, *rest = nodes
    has_row, has_column = first.ndim == 1, rest[-1].ndim == 1
    chain = [as_row(first) if has_row else first, *rest[:-1]]
    chain.append(as_column(rest[-1]) if has_column else rest[-1])
    if any(x.shape[-1] != y.shape[-2] for x, y in pairwise(chain)):
        raise ValueError(f"multi_dot: the sizes differ: {' @ '.join(str(x.shape) for x in nodes)}")
    cuts = _plan_chain([size_hint(n) for n in (chain[0].shape[-2], *(x.shape[-1] for x in chain))])

    def multiply(start: int, stop: int) -> Tensor:
        if stop - start == 1:
            return wrap(chain[start])
        return products.matmul(multiply(start, cut := cuts[start, stop]), multiply(cut, stop))

    with rename_errors("matmul", "multi_dot"):
        result = node_of(multiply(0, len(chain)))
    *stack, m, n = result.shape
    return wrap(reshape(result, (*stack, *[m] * (not has_row), *[n] * (not has_column))))


def _plan_chain(sides: list[int]) -> NDArray[np.intp]:
    """For each run of matrices, `start:stop`, where its last multiplication best cuts it."""
    count, sizes = len(sides), np.array(sides, float)
    costs, cuts = np.zeros((count, count)), np.zeros((count, count), np.intp)
    for length in range(2, count):
        starts = np.arange(count - length)[:, None]
        # The middle comes first, so that equal costs give a shallow tree.
        offsets = np.arange(1, length)
        inner = starts + offsets[np.abs(2 * offsets - length).argsort(kind="stable")]
        stops = starts + length
        options = (
            costs[starts, inner] + costs[inner, stops] + sizes[starts] * sizes[inner] * sizes[stops]
        )
        best = options.argmin(1, keepdims=True)
        costs[starts, stops], cuts[starts, stops] = options[starts, best], inner[starts, best]
    return cuts
