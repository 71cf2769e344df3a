"""Resizing signals, images and volumes, one axis at a time, by gathering and weighting."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Real
from typing import Any, NamedTuple

import pullback as pb
from pullback._array.arguments import check_choice
from pullback._ir.shapes import as_size
from pullback._ir.sizes import Dim, ceiling, defer, larger, smaller
from pullback._support.dtypes import DType, accumulator_type
from pullback._tensor.tensor import Tensor
from pullback.nn._operands import floats
from pullback.nn._wrapper import Wrapper

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in an output cell the input is sampled
_AXES = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}


class _Axis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    factor: float | None  # the given scale factor, which rounding makes differ from new / old

    def spacing(self, dtype: DType, align_corners: bool = False) -> Tensor:
        """The distance between two outputs, in cells of the input."""
        old, new = (pb.asarray(n, dtype=dtype) for n in (self.old, self.new))
        if align_corners:
            return pb.where(new > 1, (old - 1) / pb.maximum(new - 1, 1), 0)
        return old / new if self.factor is None else pb.asarray(1 / self.factor, dtype=dtype)

    def places(self, dtype: DType) -> Tensor:
        return pb.astype(pb.arange(self.new), dtype)


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize `input`, of shape `(batch, channels, ...)`.

    Args:
        size, scale_factor: Give one of the two: a number, or one for each axis after the channels.
        mode: "nearest", "nearest-exact", "area", "linear" (one axis), "bilinear" or "bicubic"
            (two), or "trilinear" (three).
        align_corners: Line up the centres of the corner cells instead of their outer edges.
        recompute_scale_factor: Sample by the ratio of the rounded sizes, and not by `scale_factor`.
        antialias: Widen the filter when shrinking, as Pillow does.

    Raises:
        ValueError: If `align_corners` or `antialias` is given with a nearest or "area" mode.

    >>> nn.interpolate(pb.asarray([[[0.0, 4.0]]]), scale_factor=2, mode="linear").tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    x = pb.asarray(input)
    _check_mode(x, mode, align_corners, antialias)
    axes = _axes(x, size, scale_factor)
    if recompute_scale_factor:
        axes = [axis._replace(factor=None) for axis in axes]
    if mode in _NEAREST:
        return reduce(lambda x, axis: _nearest(x, axis, _NEAREST[mode]), axes, pb.copy(x))
    (x,), dtype = floats("interpolate", x)
    for axis in axes:
        if mode == "area":
            x = _area(x, axis)
        elif antialias:
            x = _resample_antialiased(x, axis, mode == "bicubic", bool(align_corners))
        else:
            x = _resample(x, axis, mode == "bicubic", bool(align_corners))
    return pb.astype(x, dtype)


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    check_choice("interpolate", "mode", mode, *_NEAREST, "area", *_AXES)
    if x.ndim < 3 or x.ndim - 2 != _AXES.get(mode, x.ndim - 2):
        raise ValueError(
            f"interpolate: {mode} needs a batch, channels and {_AXES.get(mode, 'at least 1')} more "
            f"axes, not the shape {x.shape}"
        )
    if mode not in _AXES and (align_corners is not None or antialias):
        raise ValueError(f"interpolate: align_corners and antialias do not apply to {mode}")


def _axes(x: Tensor, size: Any, scale_factor: Any) -> list[_Axis]:
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    old, given = x.shape[2:], size if scale_factor is None else scale_factor
    several = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    if len(given := tuple(given) if several else (given,) * len(old)) != len(old):
        raise ValueError(f"interpolate: {given} needs one entry for each of the sizes {old}")
    factors: Sequence[float | None] = [None] * len(old)
    if scale_factor is None:
        new = tuple(as_size("interpolate: size", n) for n in given)
    elif all(isinstance(factor, Real) and 0 < float(factor) < math.inf for factor in given):
        factors = list(map(float, given))
        new = tuple(map(_scale_size, old, factors))
    else:
        raise ValueError(f"interpolate: scale_factor must be above 0, not {scale_factor!r}")
    if 0 in old or 0 in new:
        raise ValueError(f"interpolate: cannot resize {old} to {new}, since one is empty")
    return list(map(_Axis, range(2, x.ndim), old, new, factors))


def _scale_size(n: Dim, factor: Any) -> Dim:
    """Rounded down. Where the product is exact, a symbolic size stays plain arithmetic."""
    top, bottom = factor.as_integer_ratio()
    return n * top // bottom if bottom <= 1024 else defer(_floor_of_product, n, factor)


def _floor_of_product(n: int, factor: float) -> int:
    return math.floor(n * factor)


def _take_clamped(x: Tensor, places: Tensor, axis: _Axis) -> Tensor:
    """Beyond its ends, the input repeats them."""
    return pb.take(x, pb.clip(pb.astype(places, pb.int64), 0, axis.old - 1), axis=axis.number)


def _along(weights: Tensor, x: Tensor, axis: _Axis) -> Tensor:
    return pb.reshape(weights, (*weights.shape, *[1] * (x.ndim - 1 - axis.number)))


def _nearest(x: Tensor, axis: _Axis, offset: float) -> Tensor:
    whole = (k for k in (1, 2, 4, 8) if axis.new == k * axis.old and axis.factor in (None, k))
    if times := next(whole, 0):  # a broadcast, whose gradient is a sum instead of a scatter
        return pb.repeat(x, times, axis=axis.number)
    # PyTorch rounds these positions to float32, which decides the cell at a boundary.
    dtype = pb.float64 if accumulator_type(x.dtype) == pb.float64 else pb.float32
    return _take_clamped(
        x, pb.astype((axis.places(dtype) + offset) * axis.spacing(dtype), pb.float32), axis
    )


def _resample(x: Tensor, axis: _Axis, cubic: bool, align_corners: bool) -> Tensor:
    """Interpolate between the two or four nearest cells."""
    if axis.new == axis.old and axis.factor in (None, 1):
        return x
    places, spacing = axis.places(x.dtype), axis.spacing(x.dtype, align_corners)
    places = places * spacing if align_corners else (places + 0.5) * spacing - 0.5
    if not cubic:
        # PyTorch leaves an axis alone whose size stays the same, whatever the factor.
        stays = pb.asarray(axis.new) == axis.old
        places = pb.where(stays, axis.places(x.dtype), pb.maximum(places, 0))
    left = pb.floor(places)
    part = places - left
    weights = {k: keys_kernel(pb.abs(part - k), -0.75) for k in range(-1, 3)} if cubic else None
    terms = (weights or {0: 1 - part, 1: part}).items()
    return reduce(pb.add, (_take_clamped(x, left + k, axis) * _along(w, x, axis) for k, w in terms))


def keys_kernel(distance: Tensor, slope: float) -> Tensor:
    """Keys's kernel, which has this `slope` at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return pb.where(distance < 1, near, pb.where(distance < 2, far, 0))


def _area(x: Tensor, axis: _Axis) -> Tensor:
    """The mean of all the cells that each output touches."""
    places = pb.arange(axis.new)
    start, stop = places * axis.old // axis.new, -(-(places + 1) * axis.old // axis.new)
    most = _widest_window(axis, False, 1)
    return _average_windows(
        x, axis, start, stop, most, lambda cells: pb.ones_like(cells, dtype=x.dtype)
    )


def _resample_antialiased(x: Tensor, axis: _Axis, cubic: bool, align_corners: bool) -> Tensor:
    """Interpolate with a kernel that is stretched to the outputs' spacing, if that is wider."""
    spacing, radius = axis.spacing(x.dtype, align_corners), 2 if cubic else 1
    stretch, centres = pb.maximum(spacing, 1), (axis.places(x.dtype) + 0.5) * spacing
    stays = pb.asarray(axis.new) == axis.old
    stretch, centres = (
        pb.where(stays, 1, stretch),
        pb.where(stays, axis.places(x.dtype) + 0.5, centres),
    )
    start, stop = (
        pb.clip(pb.astype(centres + side * stretch + 0.5, pb.int64), 0, axis.old)
        for side in (-radius, radius)
    )

    def weigh(cells: Tensor) -> Tensor:
        distance = pb.abs(pb.astype(cells, x.dtype) + 0.5 - centres[:, None]) / stretch
        return keys_kernel(distance, -0.5) if cubic else pb.maximum(1 - distance, 0)

    most = _widest_window(axis, align_corners, 2 * radius)
    return _average_windows(x, axis, start, stop, most, weigh)


def _widest_window(axis: _Axis, align_corners: bool, spacings: int) -> Dim:
    old, new = larger(axis.old - align_corners, 0), larger(axis.new - align_corners, 1)
    return smaller(axis.old, larger(defer(ceiling, spacings * old, new), spacings) + 1)


def _average_windows(
    x: Tensor,
    axis: _Axis,
    start: Tensor,
    stop: Tensor,
    most: Dim,
    weigh: Callable[[Tensor], Tensor],
) -> Tensor:
    """For each output, a weighted mean of the cells from `start` to `stop`: `most` at most."""
    cells, stop = start[:, None] + pb.arange(most), stop[:, None]
    weights = pb.where(cells < stop, weigh(cells), 0)
    weights = weights / pb.sum(weights, axis=1, keepdims=True)
    # A weight of 0 would not keep out a NaN from beyond the window.
    inside = pb.where(_along(cells < stop, x, axis), _take_clamped(x, cells, axis), 0)
    return pb.sum(inside * _along(weights, x, axis), axis=axis.number + 1)


class Upsample(Wrapper, of=interpolate):
    """`interpolate` as a module.

    >>> nn.Upsample(scale_factor=2)(pb.ones((8, 3, 4, 5))).shape
    (8, 3, 8, 10)
    """
