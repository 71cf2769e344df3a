"""The rows of sparse arrays. Each has `n` entries, with duplicates, and an empty second row."""

import numpy as np
from table import Row, on_nodes

import pullback as pb
from pullback._primitives.sparse import sddmm

SHAPE, REAL = (4, 3), ["float64"]


def pattern(rng, n):
    """The rows in order, the columns, and `indptr`."""
    row = np.sort(rng.choice([0, 2, 3], n))
    return [row, rng.integers(3, size=n), np.searchsorted(row, np.arange(5))]


def rows(indptr):
    return np.repeat(np.arange(4), np.diff(indptr))


def dense(data, row, col):
    np.add.at(matrix := np.zeros(SHAPE, data.dtype), (row, col), data)
    return matrix


def csr(data, row, col, indptr):
    return pb.sparse.csr_array((data, col, indptr), SHAPE)


def coo(data, row, col, indptr):
    return pb.sparse.coo_array((data, (row, col)), SHAPE)


def with_operand(name, make, f, shape, kinds=REAL):
    """`f` takes the matrix, sparse or dense, and one more operand."""
    return Row(
        name,
        lambda data, x, *index: f(make(data, *index), x),
        lambda data, x, row, col, indptr: f(
            dense(data, row if make is coo else rows(indptr), col), x
        ),
        kinds,
        lambda n: [(n,), shape],
        low=-1,
        high=1,
        fixed=pattern,
    )


ROWS = [
    with_operand("csr_matmul", csr, lambda a, x: a @ x, (3,), ["float32", "float64"]),
    with_operand("csr_rmatmul", csr, lambda a, x: x @ a, (2, 4)),
    with_operand("coo_matmul", coo, lambda a, x: (a * x) @ x + a.sum(1) + a.diagonal(-2)[0], (3,)),
    Row(
        "sddmm",
        lambda x, y, row, col, indptr: on_nodes(lambda *xs: sddmm(*xs, 3))(col, indptr, x, y),
        lambda x, y, row, col, indptr: (y @ x.T)[rows(indptr), col],
        REAL,
        lambda n: [(3, 2), (4, 2)],
        fixed=pattern,
    ),
]
