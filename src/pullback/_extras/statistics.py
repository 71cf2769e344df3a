"""Correlation coefficients, and the bins of values."""

from typing import Any

import pullback as pb
from pullback._array.arguments import check_kind, check_ndim, is_sequence, rename_errors, require
from pullback._array.searching import comparable
from pullback._extras.operands import widen
from pullback._tensor.tensor import Tensor, wrap


def _clip_rounding(r: Tensor) -> Tensor:
    """Only rounding takes `r` past 1, so the derivatives stay those of `r`."""
    return r + (pb.clip(r, -1, 1) - r).detach()


def corrcoef(x: Any, /, y: Any = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlations of the variables in the rows of `x` and `y`, or in their columns.

    >>> pb.corrcoef(pb.asarray([0.0, 1.0, 2.0]), [4.0, 2.0, 0.0]).tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    (x, *others), dtype = widen("corrcoef", *([x] if y is None else [x, y]))
    with rename_errors("cov", "corrcoef"), rename_errors("concat", "corrcoef"):
        c = pb.cov(x, others[0] if others else None, rowvar)
    deviations = pb.sqrt(pb.real(pb.diagonal(pb.atleast_2d(c))))
    r = pb.reshape(c / deviations[:, None] / deviations, c.shape)
    is_complex = r.dtype.kind == "c"
    r = _clip_rounding(r.real) + 1j * _clip_rounding(r.imag) if is_complex else _clip_rounding(r)
    return pb.astype(r, dtype)


def digitize(x: Any, /, bins: Any, right: bool = False) -> Tensor:
    """For each value, the `i` with `bins[i - 1] <= x < bins[i]`. `right` closes the other end.

    The edges may fall instead. Edges that both rise and fall raise ValueError.

    >>> pb.digitize(pb.asarray([0.5, 1.0, 9.0]), [0, 1, 2]).tolist()
    [1, 2, 3]
    """
    line, values = comparable(bins, x)
    edges = wrap(check_kind("digitize", check_ndim("digitize", line, 1, 1), "biuf"))
    rises, falls = pb.all(edges[:-1] <= edges[1:]), pb.all(edges[:-1] >= edges[1:])
    index = pb.searchsorted(
        pb.where(rises, edges, edges[::-1]), values, "left" if right else "right"
    )
    index = pb.where(rises, index, edges.size - index)
    return require(rises | falls, index, "digitize: the bins must rise or fall throughout")


def histogram2d(
    x: Any, y: Any, /, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`histogram` of the points `(x, y)`: the counts, as floats, and the edges along each axis.

    `bins` is one number or vector of edges, or a pair of them. `range` is a pair of ranges.

    >>> pb.histogram2d(pb.asarray([0.0, 1.0, 1.0]), pb.asarray([0.0, 0.0, 1.0]), 2)[0].tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    points, dtype = widen("histogram2d", x, y, kinds="biuf")
    shapes = [pb.shape(v) for v in (*points, weights) if v is not None]
    if len(shapes[0]) != 1 or len(set(shapes)) > 1:
        raise ValueError(f"histogram2d: needs vectors of one length, not {shapes}")
    bins = bins if is_sequence(bins) and len(bins) == 2 else (bins, bins)
    ranges = (None, None) if range is None else range
    with rename_errors("histogram", "histogram2d"):
        edges = [pb.histogram(*given)[1] for given in zip(points, bins, ranges, strict=True)]
    # What lies outside goes to a border of spare bins.
    i, j = (
        pb.searchsorted(e, v, "right") - (v == e[-1]) * 1
        for e, v in zip(edges, points, strict=True)
    )
    rows, columns = (e.size + 1 for e in edges)
    totals = pb.bincount(i * columns + j, weights, length=rows * columns)
    counts = pb.reshape(totals, (rows, columns))[1:-1, 1:-1]
    counts = pb.astype(counts, pb.result_type(dtype, counts.dtype))
    if density:
        counts = counts / pb.outer(*map(pb.diff, edges)) / pb.sum(counts)
    return counts, edges[0], edges[1]
