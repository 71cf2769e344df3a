"""Functions that are known by samples: their slopes, their phases, and where to take them."""

import math
from typing import Any

import pullback as pb
from pullback._array.arguments import axes_of, axis_of, check_kind, dtype_or, require
from pullback._extras.operands import widen
from pullback._ir.sizes import at_most
from pullback._support.dtypes import real_of
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.placement import creates
from pullback._tensor.tensor import Tensor, wrap


def _differentiate_evenly(f: Tensor, h: Tensor, edge_order: int) -> list[Tensor]:
    inner = (f[2:] - f[:-2]) / (2 * h)
    if edge_order == 1:
        return [(f[1:2] - f[:1]) / h, inner, (f[-1:] - f[-2:-1]) / h]
    return [2 * (f[1:2] - f[:1]) / h - inner[:1], inner, 2 * (f[-1:] - f[-2:-1]) / h - inner[-1:]]


def _differentiate_unevenly(f: Tensor, h: Tensor, edge_order: int) -> list[Tensor]:
    """The slopes of the parabolas through three neighbours, from their divided differences."""
    chords = pb.diff(f, axis=0) / h
    bends = pb.diff(chords, axis=0) / (h[1:] + h[:-1])
    first, last = chords[:1], chords[-1:]
    if edge_order == 2:
        first, last = first - h[:1] * bends[:1], last + h[-1:] * bends[-1:]
    return [first, chords[:-1] + h[:-1] * bends, last]


def _differentiate(f: Tensor, spacing: Any, axis: int, edge_order: int) -> Tensor:
    if at_most(edge_order + 1, length := f.shape[axis], likely=True) is False:
        raise ValueError(
            f"gradient: edge_order={edge_order} needs {edge_order + 1} samples, but axis {axis} "
            f"of shape {f.shape} has fewer"
        )
    shape, real = check_kind("gradient", node_of(spacing), "iuf").shape, real_of(f.dtype)
    if shape not in ((), (length,)):
        raise ValueError(
            f"gradient: a spacing of shape {shape} does not fit axis {axis} of {f.shape}"
        )
    f = pb.moveaxis(f, axis, 0)
    if shape:  # coordinates are subtracted before they are rounded to the type of `f`
        (points,), _ = widen(
            "gradient", spacing if hasattr(spacing, "dtype") else node_of(spacing, real)
        )
        gaps = pb.expand_dims(pb.astype(pb.diff(points), real), tuple(range(1, f.ndim)))
        parts = _differentiate_unevenly(f, gaps, edge_order)
    else:
        parts = _differentiate_evenly(f, wrap(node_of(spacing, real)), edge_order)
    return pb.moveaxis(pb.concat(parts), 0, axis)


def gradient(f: Any, /, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """The slopes of the samples `f` by central differences: a tuple, if there are several axes.

    A spacing is a distance or a vector of coordinates. Give one for each axis, or one distance for
    all. At the ends, the differences are one-sided and of `edge_order` 1 or 2.

    >>> pb.gradient(pb.asarray([0.0, 1.0, 4.0, 9.0]), edge_order=2).tolist()
    [0.0, 2.0, 4.0, 6.0]
    """
    (f,), dtype = widen("gradient", f, kinds="iufc")
    axes = axes_of("gradient", axis, f.shape)
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, not {edge_order!r}")
    if not spacings or (len(spacings) == 1 and pb.ndim(spacings[0]) == 0):
        spacings = (spacings or (1,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: {len(spacings)} spacings do not fit the axes {axes}")
    pairs = zip(spacings, axes, strict=True)
    slopes = tuple(pb.astype(_differentiate(f, *pair, edge_order), dtype) for pair in pairs)
    return slopes[0] if len(slopes) == 1 else slopes


def unwrap(p: Any, /, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Tensor:
    """`p` plus multiples of `period`, which undo each jump of more than half of that and `discont`.

    >>> pb.unwrap(pb.asarray([350.0, 10.0, 30.0]), period=360).tolist()
    [350.0, 370.0, 390.0]
    """
    result = promote_operands(p, period)[0].dtype
    (p, period), _ = widen("unwrap", p, period, kinds="iuf")
    p = pb.moveaxis(p, axis := axis_of("unwrap", axis, p.shape), 0)
    jumps = pb.diff(p, axis=0, prepend=p[:1]).detach()
    turns = pb.sign(jumps) * pb.ceil(pb.abs(jumps) / period - 0.5)
    if discont is not None:
        turns = pb.where(pb.abs(jumps) < discont, 0, turns)
    return pb.astype(pb.moveaxis(p - period * pb.cumsum(turns, 0), 0, axis), result)


@creates
def geomspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """`num` values from `start` to `stop` with a constant ratio. Both are real, and of one sign.

    >>> pb.geomspace(1, 1000, 4).tolist()
    [1.0, 10.0, 100.0, 1000.0]
    """
    dtype = dtype_or(dtype, widen("geomspace", start, stop, kinds="iuf")[1])
    first, last = (wrap(node_of(x, pb.float64)) for x in (start, stop))
    problem = "geomspace: the ends must have the same sign, and neither may be 0"
    sign = require(pb.sign(first) * pb.sign(last) > 0, pb.sign(first), problem)
    powers = pb.linspace(pb.log10(sign * first), pb.log10(sign * last), num, endpoint)
    index = pb.expand_dims(pb.arange(num), tuple(range(1, powers.ndim)))
    values = pb.where((index == num - 1) & bool(endpoint), last, sign * 10**powers)
    return pb.astype(pb.where(index == 0, first, values), dtype)
