"""Matrix and tensor products, and diagonals."""

import math
from typing import Any

from pullback._array import reductions
from pullback._array.arguments import (
    axes_of,
    axis_of,
    check_ndim,
    is_sequence,
    rename_errors,
    size_of,
)
from pullback._array.arithmetic import multiply
from pullback._array.einsum.function import einsum
from pullback._array.lenses import REARRANGED, gives_part
from pullback._ir.node import Node
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._primitives import arithmetic as ops
from pullback._primitives import contraction
from pullback._primitives.arithmetic import cast
from pullback._primitives.indexing import gather
from pullback._primitives.reductions import sum_
from pullback._primitives.views import (
    broadcast,
    concat,
    iota,
    move_axis,
    narrow,
    permute,
    reshape,
    update,
    without,
    zeros,
)
from pullback._support import dtypes
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.autocast import lower_operands, precision
from pullback._tensor.conversion import (
    SCALAR_KIND,
    as_tensor,
    convert_sequence,
    node_of,
    promote_operands,
)
from pullback._tensor.patterned import Patterned, ask_operands
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Tensor, wrap


def _product(a: Node, b: Node) -> Node:
    if a.dtype is dtypes.bool_:
        return cast(contraction.matmul(cast(a, dtypes.float32), cast(b, dtypes.float32)), a.dtype)
    return contraction.matmul(a, b)


def _promote(x1: Any, x2: Any) -> list[Node]:
    nodes = promote_operands(x1, x2)
    return lower_operands(nodes) if precision.name else nodes


def _stack(a: Shape, b: Shape) -> Shape:
    """The leading axes of the product of tensors with these shapes, if there is one."""
    if not a or not b:
        raise ValueError(f"matmul: both sides need an axis: {a} @ {b}")
    if a[-1] != b[-2:][0]:
        raise ValueError(f"matmul: the inner sizes differ: {a} @ {b}")
    try:
        return a[:-2] if len(b) <= 2 else broadcast_shapes("matmul", a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"matmul: the stacks do not broadcast: {a} @ {b}") from None


def _matmul_patterned(x1: Any, x2: Any) -> Any:
    if (product := ask_operands("_matmul", x1, x2)) is not None:
        return product
    a, b = as_tensor(x1), as_tensor(x2)
    _stack(a.shape, b.shape)
    row, column = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    return einsum(f"...{row}j,...j{column}->...{row}{column}", x1, x2)


def multiply_rows(a: Node, b: Node) -> Node:
    """`a @ b` for a vector or matrix `b`. A stack joins the rows, which makes one larger matmul."""
    left = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    product = _product(left, reshape(b, (a.shape[-1], math.prod(b.shape[1:]))))
    return reshape(product, (*a.shape[:-1], *b.shape[1:]))


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """`x1 @ x2`. The axes before the last two broadcast, and a vector is a row or a column."""
    if isinstance(x1, Patterned) or isinstance(x2, Patterned):
        return _matmul_patterned(x1, x2)  # type: ignore[no-any-return]
    a, b = _promote(x1, x2)
    stack, inner, rows = _stack(a.shape, b.shape), a.shape[-1], a.shape[-2:-1]
    if b.ndim <= 2:
        return wrap(multiply_rows(a, b))
    left = broadcast(a, (*stack, math.prod(rows), inner))
    product = _product(left, broadcast(b, (*stack, *b.shape[-2:])))
    return wrap(reshape(product, (*stack, *rows, b.shape[-1])))


def _contract(operation: str, x1: Any, x2: Any, left: Any, right: Any) -> Tensor:
    a, b = _promote(x1, x2)
    left, right = axes_of(operation, left, a.shape), axes_of(operation, right, b.shape)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(
            f"{operation}: axes {left} of shape {a.shape} do not match axes {right} of {b.shape}"
        )
    if isinstance(x1, Patterned) or isinstance(x2, Patterned):
        paired = dict(zip(right, left, strict=True))
        labels = [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
        return einsum(x1, range(a.ndim), x2, labels)
    rows, columns = without(a.shape, left), without(b.shape, right)
    inner = math.prod(a.shape[axis] for axis in left)
    a = reshape(permute(a, (*without(range(a.ndim), left), *left)), (math.prod(rows), inner))
    b = reshape(permute(b, (*right, *without(range(b.ndim), right))), (inner, math.prod(columns)))
    return wrap(reshape(_product(a, b), (*rows, *columns)))


def tensordot(x1: Any, x2: Any, /, axes: Any = 2, **foreign: Unexpected) -> Tensor:
    """The sum of products over pairs of axes.

    `axes` lists those of `x1` and those of `x2`. A number `n` pairs the last `n` axes of `x1`
    with the first `n` of `x2`.
    """
    if foreign:
        refuse_keywords(tensordot, foreign)
    if not is_sequence(axes):
        if (count := size_of("tensordot", axes, "axes")) < 0:
            raise ValueError(f"tensordot: cannot contract {count} axes")
        axes = range(-count, 0), range(count)
    left, right = axes
    return _contract("tensordot", x1, x2, left, right)


def _operand(x: Any, other: Any) -> Any:
    return x if type(x) in SCALAR_KIND else as_tensor(convert_sequence(x, other))


def _have_axes(*operands: Any) -> bool:
    return all(getattr(x, "shape", ()) for x in operands)


def dot(a: Any, b: Any, /) -> Tensor:
    """The sum of products over the last axis of `a` and the second to last, or only, of `b`."""
    x, y = _operand(a, b), _operand(b, a)
    return _contract("dot", x, y, -1, max(y.ndim - 2, 0)) if _have_axes(x, y) else multiply(x, y)


def inner(a: Any, b: Any, /) -> Tensor:
    """The sum of products over the last axis of each."""
    x, y = _operand(a, b), _operand(b, a)
    return _contract("inner", x, y, -1, -1) if _have_axes(x, y) else multiply(x, y)


def _vectors(operation: str, x1: Any, x2: Any, axis: int) -> tuple[Node, Node]:
    """Both operands with `axis` last."""
    a, b = promote_operands(x1, x2)
    x, y = (move_axis(v, axis_of(operation, axis, v.shape), v.ndim - 1) for v in (a, b))
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"{operation}: the sizes at axis {axis} differ: {a.shape} and {b.shape}")
    broadcast_shapes(operation, x.shape, y.shape)
    return x, y


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, **foreign: Unexpected) -> Tensor:
    """The sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    if foreign:
        refuse_keywords(vecdot, foreign)
    a, b = _vectors("vecdot", x1, x2, axis)
    wide = dtypes.accumulator_type(a.dtype)
    terms = ops.multiply(ops.conjugate(cast(a, wide)), cast(b, wide))
    return wrap(cast(sum_(terms, [terms.ndim - 1]), a.dtype))


def vdot(a: Any, b: Any, /) -> Tensor:
    """The sum of `conj(a) * b`, with both flattened."""
    with rename_errors("vecdot", "vdot"):
        return vecdot(*(reshape(x, (x.size,)) for x in promote_operands(a, b)))


def cross(a: Any, b: Any, /, *, axis: int = -1, **foreign: Unexpected) -> Tensor:
    """The cross product of vectors of three elements along `axis`."""
    if foreign:
        refuse_keywords(cross, foreign)
    x, y = _vectors("cross", a, b, axis)
    if x.shape[-1] != 3:
        raise ValueError(f"cross: needs vectors of 3 elements, not {x.shape[-1]}")
    u, v = ([narrow(w, w.ndim - 1, i, 1) for i in range(3)] for w in (x, y))
    parts = [
        ops.subtract(ops.multiply(u[i], v[j]), ops.multiply(u[j], v[i]))
        for i, j in ((1, 2), (2, 0), (0, 1))
    ]
    last = parts[0].ndim - 1
    return wrap(move_axis(concat(parts, last), last, axis % (last + 1)))


def outer(a: Any, b: Any, /) -> Tensor:
    """The matrix of products `a[i] * b[j]`, with both flattened."""
    x, y = promote_operands(a, b)
    return wrap(ops.multiply(reshape(x, (x.size, 1)), reshape(y, (y.size,))))


def kron(a: Any, b: Any, /) -> Tensor:
    """The Kronecker product: blocks of `b`, each scaled by an element of `a`."""
    x, y = promote_operands(a, b)
    outer, inner = ((*[1] * (max(x.ndim, y.ndim) - v.ndim), *v.shape) for v in (x, y))
    x = reshape(x, (n for size in outer for n in (size, 1)))
    y = reshape(y, (n for size in inner for n in (1, size)))
    return wrap(reshape(ops.multiply(x, y), (m * n for m, n in zip(outer, inner, strict=True))))


def _diagonal(operation: str, x: Any, offset: int, axis1: int, axis2: int) -> Node:
    node, offset = check_ndim(operation, node_of(x), 2), size_of(operation, offset, "offset")
    axes, starts = axes_of(operation, (axis1, axis2), node.shape), (max(-offset, 0), max(offset, 0))
    count = max(min(node.shape[axes[0]] - starts[0], node.shape[axes[1]] - starts[1]), 0)
    if count == 0:
        return beside(zeros((*without(node.shape, axes), 0), node.dtype), node)
    return move_axis(gather(node, [iota(count, start) for start in starts], axes), 0, node.ndim - 2)


@gives_part(REARRANGED)
def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements `x[i, i + offset]` of the two axes, along a new last axis."""
    return wrap(_diagonal("diagonal", x, offset, axis1, axis2))


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum of the `diagonal`."""
    return reductions.sum(_diagonal("trace", x, offset, axis1, axis2), -1, dtype)


def diag(x: Any, /, k: int = 0, **foreign: Unexpected) -> Tensor:
    """The matrix with the vector `x` on diagonal `k`, or diagonal `k` of the matrix `x`."""
    if foreign:
        refuse_keywords(diag, foreign)
    node, k = check_ndim("diag", node_of(x), 1, 2), size_of("diag", k, "k")
    if node.ndim == 2:
        return diagonal(node, k)
    size = node.size + abs(k)
    window = (k if k >= 0 else -k * size, size + 1, node.size)
    return wrap(reshape(update(zeros((size * size,), node.dtype), node, [window]), (size, size)))
