"""Reductions, running totals and products of matrices."""

from collections.abc import Callable

import pullback as pb
from pullback._ir.sizes import at_most
from pullback._support.dtypes import KIND, extremes
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import along, common_shape, conformed, fitted
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._registry import Count, Flag, Number, Numbers, lowers


def _extreme(f: Callable[..., Tensor], end: int) -> Callable[..., Tensor]:
    """That of no elements is the far end of the type."""

    def reduced(x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
        if any(x.shape[at] == 0 for at in axis):
            shape = pb.sum(x, axis, keepdims=keepdims).shape
            return pb.full(shape, extremes(x.dtype)[end], x.dtype)
        return f(x, axis, keepdims=keepdims)

    return reduced


def _real(x: Tensor) -> Tensor:
    return pb.astype(x, pb.float64) if KIND[x.dtype] in "iu" else wide(x)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": pb.sum,
    "Prod": pb.prod,
    "Max": _extreme(pb.max, 0),
    "Min": _extreme(pb.min, 1),
    "Mean": lambda x, **how: pb.mean(_real(x), **how),
    "L1": lambda x, **how: pb.sum(pb.abs(x), **how),
    "L2": lambda x, **how: pb.linalg.vector_norm(_real(x), **how),
    "SumSquare": lambda x, **how: pb.sum(pb.square(wide(x)), **how),
    "LogSum": lambda x, **how: pb.log(pb.sum(_real(x), **how)),
    "LogSumExp": lambda x, **how: pb.logsumexp(_real(x), **how),
}


def _reduction(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(
        x: Tensor, axes: Numbers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axis = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        return pb.astype(f(x, axis=axis, keepdims=bool(keepdims)), x.dtype, copy=False)

    return lowering


def _position(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        found = f(pb.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return lowering


def _running(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, axis: Number, *, exclusive: int, reverse: int) -> Tensor:
        y = f(pb.flip(x, axis) if reverse else x, axis=axis, include_initial=bool(exclusive))
        y = pb.astype(along(y, axis, slice(x.shape[axis])), x.dtype)
        return pb.flip(y, axis) if reverse else y

    return lowering


for _name, _f in _REDUCTIONS.items():
    lowers(f"Reduce{_name}")(_reduction(_f))
lowers("ArgMax")(_position(pb.argmax))
lowers("ArgMin")(_position(pb.argmin))
lowers("CumSum")(_running(pb.cumulative_sum))
lowers("CumProd")(_running(pb.cumulative_prod))


@lowers("TopK")
def top_k(
    x: Tensor, k: Count, *, axis: int, largest: int = 1, sorted: Flag = 1
) -> tuple[Tensor, ...]:
    # The results are sorted, which is always allowed.
    if at_most(k, x.shape[axis], likely=True) is not None:
        return tuple(pb.topk(x, k, axis, largest=bool(largest)))
    places = pb.take(pb.argsort(x, axis, descending=bool(largest)), pb.arange(k), axis=axis)
    return pb.take_along_axis(x, places, axis), places


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim and b.ndim:
        a = conformed(a, -1, b.shape[-min(b.ndim, 2)])
    if min(a.ndim, b.ndim) > 2:
        stack = common_shape(a.shape[:-2], b.shape[:-2])
        a, b = (fitted(x, (*stack, *x.shape[-2:])) for x in (a, b))
    return a @ b


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transa: int,
    transb: int,
) -> Tensor:
    y = matmul(wide(a.mT if transa and a.ndim > 1 else a), wide(b.mT if transb else b))
    y = y if alpha == 1 else _real(y) * alpha
    if c is not None and beta != 0:
        y = y + pb.broadcast_to(fitted(c if beta == 1 else _real(c) * beta, y.shape), y.shape)
    return pb.astype(y, pb.result_type(a, b), copy=False)


@lowers("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return pb.astype(pb.einsum(equation.replace(" ", ""), *xs), pb.result_type(*xs), copy=False)


@lowers("Det")
def det(x: Tensor) -> Tensor:
    return pb.astype(pb.linalg.det(wide(x)), x.dtype)
