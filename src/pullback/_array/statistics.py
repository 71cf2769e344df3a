"""Order statistics, counts, averages, and reductions that skip NaN."""

import math
from collections.abc import Callable
from typing import Any

from pullback._array import reductions
from pullback._array.arguments import (
    axes_of,
    check_choice,
    check_kind,
    check_ndim,
    require_early,
    size_of,
    widen_for_formula,
)
from pullback._array.calculus import between
from pullback._array.reductions import count_along, divide_by_count, nonempty
from pullback._array.selection import normalize_index
from pullback._ir.node import Node, constant
from pullback._primitives import arithmetic as ops
from pullback._primitives.arithmetic import cast, where
from pullback._primitives.indexing import Failure, ensure, gather, scatter
from pullback._primitives.reductions import Reduce, identity, keep_dims, max_, min_, sum_
from pullback._primitives.sorting import sort
from pullback._primitives.views import (
    MAX_ELEMENTS,
    broadcast,
    inverse,
    iota_along,
    narrow,
    permute,
    reshape,
    without,
    zeros,
)
from pullback._support import dtypes
from pullback._support.dtypes import INEXACT
from pullback._support.hints.calls import Unexpected, refuse_keywords
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.data_sizes import known_size
from pullback._tensor.tensor import Tensor, wrap


def _sort_lines(x: Node, axes: tuple[int, ...], skips_nan: bool) -> tuple[Node, Node]:
    """The elements along `axes`, sorted along one last axis, and the index of the last that counts.

    NaN sorts last. Unless it is skipped, it fills its whole line.
    """
    rest, count = without(range(x.ndim), axes), count_along(x, axes)
    axis = len(rest)
    lines = sort(reshape(permute(x, (*rest, *axes)), (*without(x.shape, axes), count)), axis)
    if skips_nan:
        present = sum_(cast(ops.equal(lines, lines), dtypes.int64), [axis])
        return lines, ops.maximum(ops.subtract(present, 1), 0)
    greatest = narrow(lines, axis, count - 1, 1)
    return where(ops.isnan(greatest), greatest, lines), constant(count - 1, dtypes.int64)


# For each method, the rank to read, which may lie between two elements, from the exact one.
_RANKS: dict[str, Callable[[Node], Node]] = {
    "linear": lambda rank: rank,
    "lower": ops.floor,
    "higher": ops.ceil,
    "nearest": ops.rint,
    "midpoint": lambda rank: ops.multiply(ops.add(ops.floor(rank), ops.ceil(rank)), 0.5),
}


def _read_ranks(lines: Node, last: Node, share: Node, method: str) -> Node:
    """The sorted `lines` at each `share` of the way to `last`, which is one index or one a line."""
    share = reshape(share, (*share.shape, *[1] * last.ndim))
    rank = _RANKS[method](ops.multiply(share, cast(last, share.dtype)))
    # A kernel runs on after a failed check of `share`, so the index is kept in range.
    index = ops.minimum(ops.maximum(cast(rank, dtypes.int64), 0), last)
    stack = [iota_along(last.shape, axis) for axis in range(last.ndim)]
    axes = [*range(last.ndim), lines.ndim - 1]
    if method not in ("linear", "midpoint"):
        return gather(lines, [*stack, index], axes)
    # The last rank is the far end of the last gap, so that it too has a slope.
    below = ops.minimum(index, ops.maximum(ops.subtract(last, 1), 0))
    above = ops.minimum(ops.add(below, 1), last)
    lines, dtype = widen_for_formula(lines)
    low, high = (gather(lines, [*stack, i], axes) for i in (below, above))
    part = ops.subtract(rank, cast(below, rank.dtype))
    part = reshape(part, (*part.shape, *[1] * (low.ndim - part.ndim)))
    return cast(between(low, high, part), dtype)


def find_quantiles(
    operation: str, x: Any, q: Any, whole: int, axis: Any, method: str, keepdims: bool
) -> Tensor:
    """For `q` from 0 to `whole`. The operations whose names start with "nan" skip NaN."""
    check_choice(operation, "method", method, *_RANKS)
    node, axes = nonempty(operation, axis, check_kind(operation, node_of(x), "biuf"))
    given, problem = wrap(node_of(q, dtypes.float64)), f"{operation}: q must be from 0 to {whole}"
    share = node_of(require_early((given >= 0) & (given <= whole), given, problem) / whole)
    result = _read_ranks(*_sort_lines(node, axes, operation.startswith("nan")), share, method)
    return wrap(
        reshape(result, (*share.shape, *keep_dims(node.shape, axes))) if keepdims else result
    )


def quantile(
    x: Any,
    /,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    **foreign: Unexpected,
) -> Tensor:
    """The values below which the fractions `q` of `x` lie. The axes of `q` come first.

    Between two elements, `method` is "linear", "lower", "higher", "nearest" or "midpoint".

    >>> pb.quantile(pb.asarray([4.0, 1.0, 2.0]), [0.25, 1]).tolist()
    [1.5, 4.0]
    """
    if foreign:
        refuse_keywords(quantile, foreign)
    return find_quantiles("quantile", x, q, 1, axis, method, keepdims)


def percentile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return find_quantiles("percentile", x, q, 100, axis, method, keepdims)


def median(x: Any, /, axis: Any = None, *, keepdims: bool = False, **foreign: Unexpected) -> Tensor:
    """The middle value along `axis`, or the mean of the two middle ones."""
    if foreign:
        refuse_keywords(median, foreign)
    return find_quantiles("median", x, 0.5, 1, axis, "linear", keepdims)


def ptp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest element along `axis` minus the smallest."""
    node = check_kind("ptp", node_of(x), "iuf")
    node, axes = nonempty("ptp", axis, node)
    return wrap(ops.subtract(max_(node, axes, keepdims), min_(node, axes, keepdims)))


def average(x: Any, /, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, with `weights` in the shape of `x` or of those axes."""
    if weights is None:
        return reductions.mean(x, axis, keepdims=keepdims)
    (node, dtype), (mass, _) = map(widen_for_formula, promote_operands(x, weights))
    axes = axes_of("average", axis, node.shape)
    if mass.shape != node.shape:
        if axis is None or mass.shape != tuple(node.shape[one] for one in axes):
            raise ValueError(f"average: weights of shape {mass.shape} do not fit {node.shape}")
        spread = keep_dims(node.shape, without(range(node.ndim), axes))
        mass = reshape(permute(mass, inverse(axes)), spread)
    total = sum_(ops.multiply(node, mass), axes, keepdims)
    return wrap(cast(ops.divide(total, sum_(mass, axes, keepdims)), dtype))


def nansum(
    x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """`sum`, skipping NaN."""
    if foreign:
        refuse_keywords(nansum, foreign)
    node = node_of(x)
    axes = axes_of("nansum", axis, node.shape)
    return reductions.sum(where(ops.isnan(node), 0, node), axes, dtype, keepdims=keepdims)


def nanmean(
    x: Any, /, axis: Any = None, *, keepdims: bool = False, **foreign: Unexpected
) -> Tensor:
    """`mean`, skipping NaN."""
    if foreign:
        refuse_keywords(nanmean, foreign)
    node, dtype = widen_for_formula(node_of(x))
    axes, present = axes_of("nanmean", axis, node.shape), ops.equal(node, node)
    count = sum_(cast(present, dtypes.int64), axes, keepdims)
    total = sum_(where(present, node, 0), axes, keepdims)
    return wrap(cast(divide_by_count(total, cast(count, dtypes.real_of(node.dtype))), dtype))


def _nan_extreme(operation: str, op: Reduce, x: Any, axis: Any, keepdims: bool) -> Tensor:
    node = check_kind(operation, node_of(x), "biuf")
    node, axes = nonempty(operation, axis, node)
    missing = ops.isnan(node)
    extreme = op(where(missing, identity(op.combine, node.dtype), node), axes, keepdims)
    if node.dtype in INEXACT:
        extreme = where(min_(missing, axes, keepdims), math.nan, extreme)
    return wrap(extreme)


def nanmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`max`, skipping NaN."""
    return _nan_extreme("nanmax", max_, x, axis, keepdims)


def nanmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`min`, skipping NaN."""
    return _nan_extreme("nanmin", min_, x, axis, keepdims)


def bincount(
    x: Any, /, weights: Any = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """How often each integer from 0 up occurs in the vector `x`, or the sum of its `weights`.

    `length` fixes the size of the result. A value beyond it raises IndexError.

    >>> pb.bincount(pb.asarray([0, 2, 2])).tolist()
    [1, 0, 2]
    """
    index = check_ndim("bincount", node_of(x), 1, 1)
    index = cast(check_kind("bincount", index, "biu") if index.size else index, dtypes.int64)
    size = size_of("bincount", minlength if length is None else length)
    if size < 0:
        raise ValueError(f"bincount: the length {size} is negative")
    if length is None and index.size:
        negative = Failure(ValueError, "bincount: there is a negative value")
        top = ensure(ops.less_equal(0, min_(index, [0])), max_(index, [0]), negative)
        size = known_size(ops.maximum(ops.add(ops.minimum(top, MAX_ELEMENTS), 1), size))
    amounts = broadcast(node_of(1), index.shape) if weights is None else node_of(weights)
    if amounts.shape != index.shape:
        raise ValueError(f"bincount: weights of shape {amounts.shape} do not fit {index.shape}")
    dtype = amounts.dtype if amounts.dtype in (*INEXACT, dtypes.uint64) else dtypes.int64
    # One at a time, a float32 sum would stall.
    wide = dtypes.promote(dtype, dtypes.float64) if dtype in INEXACT else dtype
    places = normalize_index("bincount", index, 0, (size,), wraps=False)
    return wrap(
        cast(scatter(zeros((size,), wide), cast(amounts, wide), [places], [0], ops.add), dtype)
    )
