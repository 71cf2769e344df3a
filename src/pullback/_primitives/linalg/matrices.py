"""Helpers for nodes that are stacks of matrices."""

import math
from functools import reduce

from pullback._ir.node import Node
from pullback._ir.sizes import Dim, Shape
from pullback._primitives.arithmetic import (
    add,
    cast,
    conjugate,
    equal,
    less,
    less_equal,
    multiply,
    subtract,
    where,
)
from pullback._primitives.contraction import matmul, swap_last
from pullback._primitives.indexing import gather
from pullback._primitives.reductions import min_
from pullback._primitives.views import broadcast, iota, iota_along, move_axis, narrow, reshape
from pullback._support.dtypes import DType, real_of


def stack_work(shape: Shape, least: int = 1024) -> int:
    """The work of a step that NumPy's tier does one matrix at a time, each costing `least`."""
    work: int = math.prod(shape[:-2]) * max(math.prod(shape[-2:]), least)
    return work


def adjoint(x: Node) -> Node:
    return conjugate(swap_last(x))


def product(*factors: Node) -> Node:
    """The matrix product, from left to right, of stacks of one shape."""
    return reduce(matmul, factors)


def per_matrix(x: Node, axes: int = 2) -> Node:
    """One value for each matrix, shaped to broadcast against the stack."""
    return reshape(x, (*x.shape, *[1] * axes))


def as_row(x: Node) -> Node:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Node) -> Node:
    return reshape(x, (*x.shape, 1))


def rows(x: Node, start: Dim, stop: Dim) -> Node:
    return narrow(x, x.ndim - 2, start, stop - start)


def columns(x: Node, start: Dim, stop: Dim) -> Node:
    return narrow(x, x.ndim - 1, start, stop - start)


def take_rows(x: Node, order: Node) -> Node:
    """The rows of each matrix in its own `order`."""
    stack = [iota_along(order.shape, axis) for axis in range(order.ndim - 1)]
    return gather(x, [*stack, order], range(order.ndim))


def offsets(m: Dim, n: Dim) -> Node:
    """Which diagonal each element of a matrix is on: its column minus its row."""
    return subtract(iota(n), as_column(iota(m)))


def on_diagonal(m: Dim, n: Dim) -> Node:
    return equal(iota(n), as_column(iota(m)))


def identity(n: Dim, dtype: DType) -> Node:
    return cast(on_diagonal(n, n), dtype)


def identity_like(x: Node) -> Node:
    return broadcast(cast(on_diagonal(*x.shape[-2:]), x.dtype), x.shape)


def diagonal(x: Node) -> Node:
    index = iota(min(x.shape[-2:]))
    return move_axis(gather(x, [index, index], [x.ndim - 2, x.ndim - 1]), 0, x.ndim - 2)


def diagonal_matrix(x: Node) -> Node:
    return where(on_diagonal(x.shape[-1], x.shape[-1]), as_row(x), 0)


def tril(x: Node, k: int = 0) -> Node:
    return where(less_equal(offsets(*x.shape[-2:]), k), x, 0)


def triu(x: Node, k: int = 0) -> Node:
    return where(less(offsets(*x.shape[-2:]), k), 0, x)


def hermitian_from_lower(x: Node) -> Node:
    """The Hermitian matrix that LAPACK sees in the lower triangle of `x`."""
    offset, real_part = offsets(*x.shape[-2:]), cast(cast(x, real_of(x.dtype)), x.dtype)
    return where(less(offset, 0), x, where(equal(offset, 0), real_part, adjoint(x)))


def hermitian_part(x: Node) -> Node:
    return multiply(add(x, adjoint(x)), 0.5)


def finite_columns(x: Node) -> Node:
    """As a row, which columns are free of infinities and NaNs."""
    return min_(equal(subtract(x, x), 0), [x.ndim - 2], True)


def all_finite(x: Node) -> Node:
    """For each matrix, whether it is free of infinities and NaNs."""
    return min_(equal(subtract(x, x), 0), [x.ndim - 2, x.ndim - 1])
