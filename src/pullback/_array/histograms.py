"""Histograms and covariances."""

from typing import Any

from pullback._array import (
    arithmetic,
    creation,
    joining,
    mathematics,
    products,
    reductions,
    searching,
    shapes,
)
from pullback._array.arguments import check_kind, check_ndim, require, size_of, widen_for_formula
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import gather, scatter
from pullback._primitives.views import narrow, zeros
from pullback._support import dtypes
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.placement import beside
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap


def _cut_evenly(x: Tensor, count: Any, ends: Any) -> tuple[Tensor, Tensor]:
    """The bin of each value by arithmetic, corrected by the edges where that has rounded."""
    if count < 1:
        raise ValueError(f"histogram: needs at least one bin, not {count}")
    if ends is None:
        ends = (reductions.min(x), reductions.max(x)) if x.size != 0 else (0, 1)
    low, high = (wrap(node_of(end, x.dtype)) for end in ends)
    is_valid = (low <= high) & mathematics.isfinite(high - low)
    low = require(is_valid, low, "histogram: the range must be finite, and must not decrease")
    half = wrap(node_of(low == high, x.dtype)) * 0.5
    low, high = low - half, high + half
    edges = creation.linspace(low, high, count + 1)
    problem = f"histogram: the range is too narrow for so many bins in {x.dtype}"
    edges = require(~reductions.any(edges[:-1] >= edges[1:]), edges, problem)
    guess = wrap(node_of(((x - low) * (count / (high - low))).detach(), dtypes.int64))
    guess = arithmetic.clip(guess, 0, count - 1)

    def find_edge(at: Tensor) -> Tensor:
        return wrap(gather(read(edges), [read(at)], [0]))

    above = (x >= find_edge(guess + 1)) & (guess < count - 1)
    return guess - wrap(node_of(x < find_edge(guess), dtypes.int64)) + above, edges


def histogram(
    a: Any, /, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """How many values lie in each bin, or the sum of their `weights`, and the edges of the bins.

    `bins` is their number, or their rising edges. The last bin holds its upper edge too.

    >>> pb.histogram(pb.asarray([0.0, 1.0, 1.5, 4.0]), 2)[0].tolist()
    [3, 1]
    """
    x = shapes.ravel(wrap(widen_for_formula(check_kind("histogram", node_of(a), "biuf"))[0]))
    if isinstance(bins, str):
        raise ValueError(f"histogram: bins must be a number or edges, not {bins!r}")
    if shapes.ndim(bins) == 0:
        index, edges = _cut_evenly(x, size_of("histogram", bins, "bins"), range)
    else:
        edges = wrap(
            check_ndim(
                "histogram", node_of(bins, None if hasattr(bins, "dtype") else x.dtype), 1, 1
            )
        )
        if edges.size == 0:
            raise ValueError("histogram: bins must hold at least one edge")
        edges = require(
            reductions.all(edges[:-1] <= edges[1:]), edges, "histogram: the edges must rise"
        )
        above = searching.searchsorted(edges, x, side="right")
        index = arithmetic.minimum(above, edges.shape[0] - 1) - 1
    count = read(edges).shape[0] - 1
    amounts = node_of(1) if weights is None else read(shapes.ravel(weights))
    if weights is not None and shapes.shape(weights) != shapes.shape(a):
        raise ValueError("histogram: the weights must have the shape of the values")
    wide = (
        dtypes.promote(amounts.dtype, dtypes.float64)
        if amounts.dtype in dtypes.INEXACT
        else amounts.dtype
    )
    # What lies outside goes to a spare last bin.
    places = ops.where(read((x >= edges[0]) & (x <= edges[-1])), read(index), count)
    totals = scatter(zeros((count + 1,), wide), ops.cast(amounts, wide), [places], [0], ops.add)
    counts = wrap(ops.cast(narrow(totals, 0, 0, count), amounts.dtype))
    if density:
        counts = counts / (edges[1:] - edges[:-1]) / reductions.sum(counts)
    return wrap(beside(read(counts), read(x))), wrap(beside(read(edges), read(x)))


def cov(
    m: Any, /, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Tensor:
    """The covariance matrix of the variables in the rows of `m` and `y`, or in their columns.

    >>> pb.cov(pb.asarray([[0.0, 1.0, 2.0], [4.0, 2.0, 0.0]])).tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    nodes = promote_operands(m) if y is None else promote_operands(m, y)
    parts = [wrap(check_ndim("cov", x, 1, 2)) for x in nodes]
    rows = [x if rowvar or x.ndim == 1 else x.T for x in parts]
    node, dtype = widen_for_formula(read(joining.concat([shapes.atleast_2d(x) for x in rows])))
    x = wrap(node) - reductions.mean(wrap(node), 1, keepdims=True)
    freedom = node.shape[1] - (int(not bias) if ddof is None else ddof)
    product = products.matmul(x, mathematics.conj(x).T) / arithmetic.maximum(
        wrap(node_of(freedom)), 0
    )
    return shapes.squeeze(wrap(node_of(product, dtype)))
