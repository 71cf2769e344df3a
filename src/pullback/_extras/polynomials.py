"""Polynomials, as their coefficients from the highest power down."""

from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import check_ndim, size_of, whole_number
from pullback._extras.operands import promote, widen
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import at_most
from pullback._support import dtypes
from pullback._support.dtypes import HALF
from pullback._tensor.conversion import node_of
from pullback._tensor.placement import beside
from pullback._tensor.tensor import Tensor, wrap

MAX_UNROLLED = 32  # coefficients that fuse into one kernel; more of them run as a loop


def polyval(p: Any, x: Any, /) -> Tensor:
    """The polynomial `p[0] * x**(n - 1) + ... + p[n - 1]` at `x`, by Horner's rule.

    >>> pb.polyval([1, 0, -1], pb.asarray([0, 3])).tolist()
    [-1, 8]
    """
    p, x = promote("polyval", p, x, kinds="iufc")
    dtype, count = x.dtype, check_ndim("polyval", node_of(p), 1).shape[0]
    if dtype in HALF:
        (p, x), _ = widen("polyval", p, x)
    total = pb.zeros_like(x, shape=broadcast_shapes("polyval", p.shape[1:], x.shape))
    if type(count) is int and count <= MAX_UNROLLED:
        for power in range(count):
            total = total * x + p[power]
    else:
        total = pb.scan(lambda total, c: (total * x + c, None), total, p)[0]
    return wrap(beside(node_of(pb.astype(total, dtype)), node_of(p)))


def polyder(p: Any, /, m: int = 1) -> Tensor:
    """The coefficients of the `m`-th derivative.

    >>> pb.polyder(pb.asarray([1, 2, 3])).tolist()
    [2, 2]
    """
    result = wrap(check_ndim("polyder", node_of(p), 1, 1))
    for _ in range(whole_number("polyder", "m", m, 0)):
        result = result[:-1] * pb.arange(result.size - 1, 0, -1)
    return result


def polyint(p: Any, /, m: int = 1, k: Any = 0) -> Tensor:
    """The coefficients of the `m`-th antiderivative. `k` is one constant, or one for each step.

    >>> pb.polyint(pb.asarray([2.0, 2.0]), k=3).tolist()
    [1.0, 2.0, 3.0]
    """
    (result, k), dtype = widen("polyint", p, k)
    check_ndim("polyint", node_of(result), 1, 1)
    if k.shape not in ((), (1,), (m := whole_number("polyint", "m", m, 0),)):
        raise ValueError(f"polyint: constants of shape {k.shape} do not fit m={m}")
    for constant in pb.unstack(pb.broadcast_to(k, (m,))):
        result = pb.append(result / pb.arange(result.size, 0, -1), constant)
    return pb.astype(result, dtype)


def vander(x: Any, /, N: int | None = None, increasing: bool = False) -> Tensor:  # noqa: N803
    """A row of `N` powers for each element of the vector `x`, by default down to `x**0`.

    >>> pb.vander(pb.asarray([2, 3]), 3).tolist()
    [[4, 2, 1], [9, 3, 1]]
    """
    x = wrap(check_ndim("vander", node_of(x), 1, 1))
    if (count := x.size if N is None else size_of("vander", N, "N")) < 0:
        raise ValueError(f"vander: N must not be negative, but is {N}")
    powers = pb.cumprod(pb.where(pb.arange(count) == 0, 1, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1]


def _check_samples(x: Tensor, y: Tensor, weights: list[Tensor]) -> None:
    if x.ndim != 1 or y.ndim > 2 or y.shape[:1] != x.shape or x.size == 0:
        raise ValueError(
            f"polyfit: x must be a vector that is not empty, and y must have a value or a row for "
            f"each of its elements, but the shapes are {x.shape} and {y.shape}"
        )
    if weights and weights[0].shape != x.shape:
        raise ValueError(f"polyfit: weights of shape {weights[0].shape} do not fit {x.shape}")


def polyfit(
    x: Any,
    y: Any,
    /,
    deg: int,
    rcond: Any = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """The coefficients of the polynomial of degree `deg` that fits `y` at `x` in least squares.

    Each column of `y` gets its own. `w` multiplies the residuals. With `full`, the residuals, rank,
    singular values and `rcond` follow; with `cov`, the covariance of the coefficients, which is
    scaled by the residuals unless `cov="unscaled"`. The fit is made in double precision.

    >>> pb.round(pb.polyfit(pb.arange(4.0), pb.asarray([1.0, 3.0, 5.0, 7.0]), 1), 3).tolist()
    [2.0, 1.0]
    """
    given = [x, y] if w is None else [x, y, w]
    dtype, count = widen("polyfit", *given)[1], whole_number("polyfit", "deg", deg, 0) + 1
    x, y, *weights = (wrap(node_of(v, dtypes.promote(dtype, dtypes.float64))) for v in given)
    _check_samples(x, y, weights)
    a = vander(x, count)
    if weights:
        a, y = a * weights[0][:, None], (y.T * weights[0]).T
    squares = pb.sum(pb.real(a * pb.conj(a)), 0)
    scale = pb.sqrt(pb.where(squares == 0, 1, squares))  # columns of one length condition it better
    a = a / scale
    if rcond is None:
        rcond = pb.asarray(x.size, pb.float64) * float(np.finfo(float).eps)
    c, residuals, rank, s = pb.linalg.lstsq(a, y, rcond)
    c, real = pb.astype((c.T / scale).T, dtype), dtypes.real_of(dtype)
    if full:
        return c, pb.astype(residuals, real), rank, pb.astype(s, real), rcond
    if not cov:
        return c
    inverse = pb.linalg.pinv(a, rtol=rcond) / scale[:, None]
    covariance = pb.reshape(inverse @ pb.conj(inverse).T, (count, count, *[1] * (y.ndim - 1)))
    if cov != "unscaled":
        if not at_most(count + 1, x.size, likely=True):
            raise ValueError(f"polyfit: scaling the covariance needs more than {count} points")
        covariance = covariance * residuals / (x.size - count)
    return c, pb.astype(covariance, dtype)
