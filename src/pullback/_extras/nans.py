"""Reductions that skip NaN. A NaN gets a gradient of 0."""

import math
from collections.abc import Callable
from typing import Any

import pullback as pb
from pullback._array.arguments import axes_of, check_kind, rename_errors, require
from pullback._array.reductions import count_along, nonempty
from pullback._array.statistics import find_quantiles
from pullback._extras.operands import widen
from pullback._support.dtypes import real_of
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap


def _fill(x: Any, value: int) -> Tensor:
    node = node_of(x)
    return pb.where(pb.isnan(node), node_of(value, node.dtype), node)


def nanprod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """`prod`, skipping NaN."""
    with rename_errors("prod", "nanprod"):
        return pb.prod(_fill(x, 1), axis, dtype, keepdims=keepdims)


def nancumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumsum`, with NaN as 0."""
    with rename_errors("cumsum", "nancumsum"):
        return pb.cumsum(_fill(x, 0), axis, dtype)


def nancumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumprod`, with NaN as 1."""
    with rename_errors("cumprod", "nancumprod"):
        return pb.cumprod(_fill(x, 1), axis, dtype)


def _find(operation: str, extreme: Callable[..., Tensor], x: Any, axis: Any, keep: bool) -> Tensor:
    x = wrap(nonempty(operation, axis, check_kind(operation, node_of(x), "biuf"))[0])
    best = extreme(x, axis, keepdims=True)
    index = pb.argmax(x == best, axis, keepdims=keep)
    return require(pb.all(best == best), index, f"{operation}: a slice holds nothing but NaN")


def nanargmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """`argmax`, skipping NaN. A slice with nothing else raises ValueError."""
    return _find("nanargmax", pb.nanmax, x, axis, keepdims)


def nanargmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """`argmin`, skipping NaN. A slice with nothing else raises ValueError."""
    return _find("nanargmin", pb.nanmin, x, axis, keepdims)


def _dispersion(
    operation: str, x: Any, axis: Any, correction: float, ddof: float, keepdims: bool
) -> Tensor:
    if correction and ddof:
        raise ValueError(f"{operation}: ddof is another name for correction; give only one")
    (x,), dtype = widen(operation, x)
    axes = axes_of(operation, axis, x.shape)
    # The mean adds no deviation, so `var` and `std` apply, with their care about overflow.
    filled = pb.where(pb.isnan(x), pb.nanmean(x, axes, keepdims=True), x)
    present = pb.astype(pb.sum(x == x, axes, keepdims=keepdims), real_of(x.dtype))
    freedom = present - (correction or ddof)
    scale = count_along(node_of(x), axes) / pb.where(freedom > 0, freedom, math.nan)
    if operation == "nanvar":
        return pb.astype(pb.var(filled, axes, keepdims=keepdims) * scale, real_of(dtype))
    return pb.astype(pb.std(filled, axes, keepdims=keepdims) * pb.sqrt(scale), real_of(dtype))


def nanvar(
    x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    """`var`, skipping NaN.

    >>> pb.nanvar(pb.asarray([1.0, pb.nan, 3.0, pb.nan])).item()
    1.0
    """
    return _dispersion("nanvar", x, axis, correction, ddof, keepdims)


def nanstd(
    x: Any, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    """`std`, skipping NaN."""
    return _dispersion("nanstd", x, axis, correction, ddof, keepdims)


def nanquantile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile`, skipping NaN. A slice with nothing else gives NaN."""
    return find_quantiles("nanquantile", x, q, 1, axis, method, keepdims)


def nanpercentile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`percentile`, skipping NaN."""
    return find_quantiles("nanpercentile", x, q, 100, axis, method, keepdims)


def nanmedian(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`median`, skipping NaN.

    >>> pb.nanmedian(pb.asarray([4.0, pb.nan, 1.0])).item()
    2.5
    """
    return find_quantiles("nanmedian", x, 0.5, 1, axis, "linear", keepdims)
