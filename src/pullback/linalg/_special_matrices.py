"""Building block-diagonal and Toeplitz matrices."""

from typing import Any

from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Dim
from pullback._primitives.arithmetic import conjugate, subtract
from pullback._primitives.indexing import gather
from pullback._primitives.linalg.matrices import as_column, columns
from pullback._primitives.views import broadcast, concat, flip, iota, permute, reshape, zeros
from pullback._support.dtypes import float32
from pullback._tensor.conversion import promote_operands
from pullback._tensor.tensor import Tensor, wrap


def _stacked(operation: str, operands: tuple[Any, ...], axes: int) -> list[Node]:
    """The operands in one type, each with at least so many `axes`, and one stack before those."""
    nodes = [reshape(x, (*[1] * (axes - x.ndim), *x.shape)) for x in promote_operands(*operands)]
    stack = broadcast_shapes(operation, *(x.shape[:-axes] for x in nodes))
    return [broadcast(x, (*stack, *x.shape[-axes:])) for x in nodes]


def block_diag(*arrs: Any) -> Tensor:
    """The matrix with these blocks along its diagonal, and zeros elsewhere.

    A vector or a number counts as one row. Stacks broadcast, or raise `ValueError`.

    >>> pb.linalg.block_diag([[1, 2], [3, 4]], 5).tolist()
    [[1, 2, 0], [3, 4, 0], [0, 0, 5]]
    """
    if not arrs:
        return wrap(zeros((1, 0), float32))
    blocks = _stacked("block_diag", arrs, 2)
    before: Dim = 0
    width, last, bands = sum(x.shape[-1] for x in blocks), blocks[0].ndim - 1, []
    for x in blocks:
        after = width - before - x.shape[-1]
        left, right = (zeros((*x.shape[:-1], count), x.dtype) for count in (before, after))
        bands.append(concat([left, x, right], last))
        before += x.shape[-1]
    return wrap(concat(bands, last - 1))


def toeplitz(c: Any, r: Any = None) -> Tensor:
    """The matrix with constant diagonals whose first column is `c` and whose first row is `r`.

    `r` defaults to the conjugate of `c`, and its first element is ignored. Any axes before the last
    make a stack. Stacks broadcast, or raise `ValueError`.

    >>> pb.linalg.toeplitz([1, 2], [0, 3, 4]).tolist()
    [[1, 3, 4], [2, 1, 3]]
    """
    column, *given = _stacked("toeplitz", (c,) if r is None else (c, r), 1)
    row, last = given[0] if given else conjugate(column), column.ndim - 1
    m, n = column.shape[-1], row.shape[-1]
    if m == 0 or n == 0:
        return wrap(broadcast(as_column(column), (*column.shape, n)))
    values = concat([flip(column, last), columns(row, 1, n)], last)
    picked = gather(values, [subtract(iota(n, m - 1), as_column(iota(m)))], [last])
    return wrap(permute(picked, (*range(2, last + 2), 0, 1)))
