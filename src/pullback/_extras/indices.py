"""Making indices."""

import math
from typing import Any

import pullback as pb
from pullback._array.arguments import (
    axis_of,
    cast_index,
    check_choice,
    check_kind,
    check_ndim,
    dtype_or,
    rename_errors,
    require,
    size_of,
    valid_shape,
    whole_number,
)
from pullback._array.selection import true_places
from pullback._ir.shapes import broadcast_shapes
from pullback._tensor.conversion import default_dtype, node_of
from pullback._tensor.placement import beside, creates
from pullback._tensor.tensor import Tensor, wrap


def indices(dimensions: Any, /, dtype: Any = None, sparse: bool = False) -> Any:
    """The index along each axis at each place of a grid: stacked, or a tuple that broadcasts.

    >>> pb.indices((2, 3))[1].tolist()
    [[0, 1, 2], [0, 1, 2]]
    """
    dtype = dtype_or(dtype, pb.int64)
    lines = [pb.arange(size, dtype=dtype) for size in valid_shape("indices", dimensions)]
    grids = pb.meshgrid(*lines, indexing="ij", sparse=sparse)
    return grids if sparse else pb.stack(grids) if grids else pb.zeros(0, dtype)


def ix_(*sequences: Any) -> tuple[Tensor, ...]:
    """Indices that pick every combination from these vectors of indices, or masks.

    >>> pb.arange(9).reshape(3, 3)[pb.ix_([0, 2], [1, 2])].tolist()
    [[1, 2], [7, 8]]
    """
    nodes = [check_ndim("ix_", node_of(x), 1, 1) for x in sequences]
    lines = [
        true_places(x) if x.dtype == pb.bool else node_of(x, pb.int64) if x.size == 0 else x
        for x in nodes
    ]
    return pb.meshgrid(*lines, indexing="ij", sparse=True)


class _OpenGrid:
    """`ogrid[0:2, 0:3]` gives the ranges of `mgrid` as a tuple of tensors that broadcast."""

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            return pb.mgrid[key]
        lines = [pb.mgrid[part] for part in key]
        dtype = pb.result_type(*lines)
        return pb.meshgrid(*(pb.astype(x, dtype) for x in lines), indexing="ij", sparse=True)


ogrid = _OpenGrid()


@creates
def tri(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """A matrix with ones on and below diagonal `k`, and zeros above it."""
    shape = valid_shape("tri", (n_rows, n_rows if n_cols is None else n_cols))
    with rename_errors("tril", "tri"):
        return pb.tril(pb.ones(shape, dtype_or(dtype, default_dtype("f"))), k)


def _triangle(operation: str, n: Any, k: Any, m: Any, is_upper: bool) -> tuple[Tensor, ...]:
    """The number of indices follows from the sizes, so that it does not count as data."""
    (rows, columns), k = (
        valid_shape(operation, (n, n if m is None else m)),
        size_of(operation, k, "k"),
    )

    def count_below(k: Any) -> Any:
        corners = ((1, rows + k), (-1, k), (-1, rows + k - columns), (1, k - columns))
        return sum(sign * (side * (side + 1) // 2) for sign, side in corners if side > 0)

    count = rows * columns - count_below(k - 1) if is_upper else count_below(k)
    edge = pb.clip(pb.arange(rows) + k + (not is_upper), 0, columns)
    lengths = columns - edge if is_upper else edge
    starts = pb.cumsum(lengths) - lengths
    row = pb.cumsum(pb.bincount(starts, length=count + 1))[:count] - 1
    return row, pb.arange(count) - (starts - edge if is_upper else starts)[row]


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns on and below diagonal `k` of an `n` by `m` matrix.

    >>> [index.tolist() for index in pb.tril_indices(2)]
    [[0, 1, 1], [0, 0, 1]]
    """
    return _triangle("tril_indices", n, k, m, is_upper=False)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns on and above diagonal `k` of an `n` by `m` matrix."""
    return _triangle("triu_indices", n, k, m, is_upper=True)


def _indices_into(x: Any, indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(wrap(beside(node_of(index), node_of(x))) for index in indices)


def tril_indices_from(x: Any, /, k: int = 0) -> tuple[Tensor, ...]:
    """`tril_indices` for the matrix `x`."""
    n, m = check_ndim("tril_indices_from", node_of(x), 2, 2).shape
    return _indices_into(x, tril_indices(n, k, m))


def triu_indices_from(x: Any, /, k: int = 0) -> tuple[Tensor, ...]:
    """`triu_indices` for the matrix `x`."""
    n, m = check_ndim("triu_indices_from", node_of(x), 2, 2).shape
    return _indices_into(x, triu_indices(n, k, m))


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The indices of the main diagonal of a tensor with `ndim` axes of size `n`."""
    (size,) = valid_shape("diag_indices", (n,))
    return tuple(pb.arange(size) for _ in range(whole_number("diag_indices", "ndim", ndim, 0)))


def diag_indices_from(x: Any, /) -> tuple[Tensor, ...]:
    """`diag_indices` for `x`, whose axes all have one size."""
    shape = check_ndim("diag_indices_from", node_of(x), 2).shape
    if len(set(shape)) > 1:
        raise ValueError(f"diag_indices_from: the sizes of shape {shape} differ")
    return _indices_into(x, diag_indices(shape[0], len(shape)))


def ravel_multi_index(
    multi_index: Any, /, dims: Any, mode: Any = "raise", order: str = "C"
) -> Tensor:
    """The positions in a flattened tensor of shape `dims`, from one index for each axis.

    `mode`, or one for each axis, is for an index out of range: "raise" ValueError, "wrap" or
    "clip". `order` is "C" for row-major, or "F".

    >>> pb.ravel_multi_index(([0, 2], [1, 3]), (3, 4)).tolist()
    [1, 11]
    """
    name = "ravel_multi_index"
    check_choice(name, "order", order, "C", "F")
    shape = valid_shape(name, dims)
    parts = [wrap(check_kind(name, node_of(x), "biu")) for x in multi_index]
    modes = [mode] * len(shape) if isinstance(mode, str) else list(mode)
    if not len(parts) == len(modes) == len(shape):
        raise ValueError(f"{name}: needs an index and a mode for each axis of shape {shape}")
    if type(count := math.prod(shape)) is int and (
        count >= 2**63 or (not count and mode != "raise")
    ):
        raise ValueError(f"{name}: the shape {shape} has no positions, or too many for int64")
    broadcast_shapes(name, *(x.shape for x in parts))
    place = pb.zeros((), pb.int64)
    for x, size, how in [*zip(parts, shape, modes, strict=True)][:: 1 if order == "C" else -1]:
        check_choice(name, "mode", how, "raise", "wrap", "clip")
        x = wrap(cast_index(node_of(x % size if how == "wrap" and x.dtype == pb.uint64 else x)))
        if how == "raise":
            x = require((x >= 0) & (x < size), x, f"{name}: an index is out of bounds")
        else:
            x = x % size if how == "wrap" else pb.clip(x, 0, size - 1)
        place = place * size + x
    return place


def lexsort(keys: Any, /, axis: int = -1) -> Tensor:
    """The indices that sort by the last of `keys`, with ties decided by those before it.

    >>> pb.lexsort(([3, 2, 1], [0, 1, 0])).tolist()
    [2, 0, 1]
    """
    columns = [wrap(node_of(key)) for key in keys]
    if len(shapes := {x.shape for x in columns}) != 1:
        raise ValueError(f"lexsort: needs keys of one shape, not {list(shapes)}")
    order = pb.argsort(columns[0], axis := axis_of("lexsort", axis, columns[0].shape))
    for key in columns[1:]:
        order = pb.take_along_axis(
            order, pb.argsort(pb.take_along_axis(key, order, axis), axis), axis
        )
    return order
