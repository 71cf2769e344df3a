"""Norms of vectors and matrices."""

import math
from typing import Any

from numpy.linalg import LinAlgError

from pullback._array.arguments import axes_of, check_ndim, rename_errors, widen_for_formula
from pullback._array.reductions import nonempty
from pullback._ir.node import Node
from pullback._primitives import arithmetic as ops
from pullback._primitives.linalg.matrices import all_finite
from pullback._primitives.moments import euclidean_norm, power_norm
from pullback._primitives.reductions import keep_dims, max_, min_, sum_
from pullback._primitives.views import permute, reshape, without
from pullback._support import dtypes
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap
from pullback.linalg._operands import matrices, square_matrices
from pullback.linalg._solving import inv
from pullback.linalg._spectral import svdvals


def vector_norm(
    x: Any,
    /,
    *surplus: Unexpected,
    axis: Any = None,
    keepdims: bool = False,
    ord: Any = 2,
    **foreign: Unexpected,
) -> Tensor:
    """`sum(abs(x) ** ord, axis) ** (1 / ord)`. Its gradient at the origin is 0.

    An `ord` of `inf` or `-inf` gives the largest or smallest magnitude, and 0 counts nonzeros.
    It overflows or underflows only if the result does.

    >>> pb.linalg.vector_norm(pb.asarray([3.0, -4.0])).item()
    5.0
    """
    if surplus or foreign:
        refuse_keywords(vector_norm, foreign)
    if ord is None or isinstance(ord, str):
        raise ValueError(f"vector_norm: ord must be a number for vectors, not {ord!r}")
    node, dtype = widen_for_formula(node_of(x))
    axes, size = axes_of("vector_norm", axis, node.shape), ops.abs_(node)
    if ord == 2:
        result = euclidean_norm(node, axes, keepdims)
    elif ord == 1:
        result = sum_(size, axes, keepdims)
    elif ord == 0:
        result = sum_(ops.cast(ops.not_equal(node, 0), size.dtype), axes, keepdims)
    elif ord == math.inf:
        result = max_(size, axes, keepdims)
        result = ops.where(ops.less(result, 0), 0, result)  # of no elements
    elif ord == -math.inf:
        result = min_(*nonempty("vector_norm", axis, size), keepdims)
    else:
        result = power_norm.bind((size,), (tuple(sorted(axes)), keepdims, float(ord)))
    return wrap(ops.cast(result, dtypes.real_of(dtype)))


def matrix_norm(
    x: Any,
    /,
    *,
    keepdims: bool = False,
    ord: Any = "fro",
    check: bool = True,
    **foreign: Unexpected,
) -> Tensor:
    """A norm of each matrix.

    `ord` is "fro" for the root of the sum of squares, "nuc" for the sum of the singular values,
    2 for the largest of them, 1 for the largest sum of a column's magnitudes, or `inf` for that
    of a row's. -2, -1 and `-inf` take the smallest instead. `check` is that of `svdvals`.

    >>> pb.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1).item()
    6.0
    """
    if foreign:
        refuse_keywords(matrix_norm, foreign)
    node = check_ndim("matrix_norm", node_of(x), 2)
    return _matrix_norm("matrix_norm", node, (node.ndim - 2, node.ndim - 1), keepdims, ord, check)


def _matrix_norm(
    operation: str, x: Node, axes: tuple[int, ...], keepdims: bool, order: Any, check: bool
) -> Tensor:
    if order in ("fro", "f", None):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    a, dtype = widen_for_formula(permute(x, (*without(range(x.ndim), axes), *axes)))
    if order in ("nuc", 2, -2):
        with rename_errors("svdvals", operation):
            sizes = svdvals(a, check=check)
    elif order in (1, -1, math.inf, -math.inf):
        sizes = vector_norm(a, axis=-1 if math.isinf(order) else -2, ord=1)
    else:
        raise ValueError(
            f"{operation}: ord must be 'fro', 'nuc', or plus or minus 1, 2 or inf for matrices, "
            f"not {order!r}"
        )
    with rename_errors("vector_norm", operation):
        size = vector_norm(sizes, axis=-1, ord=1 if order == "nuc" else order * math.inf)
    result = ops.cast(node_of(size), dtypes.real_of(dtype))
    return wrap(reshape(result, keep_dims(x.shape, axes)) if keepdims else result)


def norm(
    x: Any,
    /,
    ord: Any = None,
    axis: Any = None,
    keepdims: bool = False,
    *,
    check: bool = True,
    **foreign: Unexpected,
) -> Tensor:
    """NumPy's norm: `vector_norm` over one axis, or `matrix_norm` over two.

    With neither `ord` nor `axis`, it is the 2-norm of all the elements.

    >>> pb.linalg.norm([[3.0, 4.0], [0.0, 1.0]], axis=1).tolist()
    [5.0, 1.0]
    """
    if foreign:
        refuse_keywords(norm, foreign)
    node = node_of(x)
    axes = axes_of("norm", axis, node.shape)
    if len(axes) == 1 or (ord is None and axis is None):
        with rename_errors("vector_norm", "norm"):
            return vector_norm(node, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm: needs 1 or 2 axes, not {len(axes)} of the shape {node.shape}")
    return _matrix_norm("norm", node, axes, keepdims, ord, check)


def cond(x: Any, /, p: Any = None, *, check: bool = True) -> Tensor:
    """The condition number: the norm of a matrix times that of its inverse, or `inf` if singular.

    `p` is an `ord` of `matrix_norm`, and defaults to 2. With 2 and -2 the matrix need not be
    square. An empty matrix raises `LinAlgError`. So does an infinity or a NaN in one whose singular
    values are needed, unless `check` is false, and otherwise it gives NaN.

    >>> pb.linalg.cond([[4.0, 0.0], [0.0, 0.5]]).item()
    8.0
    """
    if p not in (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"cond: p must be 'fro', 'nuc', or plus or minus 1, 2 or inf, not {p!r}")
    a = matrices("cond", x) if p in (None, 2, -2) else square_matrices("cond", x)
    if 0 in a.shape[-2:]:
        raise LinAlgError(f"cond: not defined for empty matrices, but the shape is {a.shape}")
    if p in (None, 2, -2, "nuc"):
        with rename_errors("svdvals", "cond"):
            s = svdvals(a, check=check)
        top, bottom = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
        ratio = s.sum(axis=-1) * (1 / s).sum(axis=-1) if p == "nuc" else top / bottom
    else:
        ratio = matrix_norm(a, ord=p) * matrix_norm(inv(a, check=False), ord=p)
    singular = ops.bitwise_and(ops.isnan(node_of(ratio)), all_finite(a))
    return wrap(ops.where(singular, math.inf, node_of(ratio)))
