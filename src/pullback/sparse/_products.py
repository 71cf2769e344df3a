"""Products of sparse arrays, in terms of their parts."""

import math
from collections.abc import Callable, Sequence

import pullback as pb
from pullback._ir.node import Node
from pullback._primitives import arithmetic as ops
from pullback._primitives.sparse import csr_matmul, csr_rmatmul, scatter_products
from pullback._primitives.views import move_axis, reshape
from pullback._support.dtypes import INEXACT, KIND, accumulator_type, int64, promote
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.sparse._patterns import expand

Product = Callable[[Node, Node], Node]  # from the entries and a dense matrix of their type


def by_coordinates(row: Tensor, col: Tensor, rows: int) -> Product:
    places = [ops.cast(read(index), int64) for index in (col, row)]
    return lambda data, x: scatter_products(data, x, places[0], places[1], rows)


def by_rows(indices: Tensor, indptr: Tensor, shape: Sequence[int], transposed: bool) -> Product:
    """With the CSR matrix of this `shape`, or with its transpose."""

    def product(data: Node, x: Node) -> Node:
        if KIND[x.dtype] == "f":
            primitive = csr_rmatmul if transposed else csr_matmul
            return primitive(read(indices), read(indptr), data, x, shape[1])
        if KIND[x.dtype] == "c":
            (a, b), (c, d) = ((ops.real(z), ops.imag(z)) for z in (data, x))
            real = ops.subtract(product(a, c), product(b, d))
            return ops.complex_(real, ops.add(product(a, d), product(b, c)))
        row, col = (expand(indptr, indices), indices)[:: -1 if transposed else 1]
        return by_coordinates(row, col, shape[transposed])(data, x)

    return product


def times_dense(product: Product, data: Tensor, dense: Tensor, axis: int) -> Tensor:
    """The product along one `axis` of `dense`. Its other axes all become columns."""
    entries, x = read(data), move_axis(read(dense), axis, 0)
    dtype = promote(entries.dtype, x.dtype)
    wide = accumulator_type(dtype) if dtype in INEXACT else int64 if KIND[dtype] == "b" else dtype
    columns = reshape(x, (x.shape[0], math.prod(x.shape[1:])))
    result = ops.cast(product(ops.cast(entries, wide), ops.cast(columns, wide)), dtype)
    return wrap(move_axis(reshape(result, (result.shape[0], *x.shape[1:])), 0, axis))


def pair_entries(col: Tensor, indptr: Tensor) -> tuple[Tensor, Tensor]:
    """The terms of a product of sparse matrices: for each, an entry of the left one, which has the
    columns `col`, and an entry of the right one, which is CSR.
    """
    starts = indptr[col]
    counts = indptr[1:][col] - starts
    left = pb.repeat(pb.arange(col.size), counts)
    return left, pb.arange(left.size) + (starts + counts - pb.cumsum(counts))[left]
