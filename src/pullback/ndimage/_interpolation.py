"""Spline interpolation at arbitrary points."""

import math
from functools import reduce
from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice, check_kind, widen_for_formula
from pullback._array.repeating import SOURCES
from pullback._extras.convolution import Crop, convolve_directly
from pullback._extras.taps import Taps, corners, linear_taps
from pullback._ir.sizes import Dim, at_most
from pullback._support import dtypes
from pullback._tensor.conversion import node_of
from pullback._tensor.tensor import Tensor, wrap

POLE = math.sqrt(3) - 2  # of the filter that turns samples into the coefficients of a cubic spline
MARGIN = 12  # samples that SciPy adds before that filter, in the modes that do not repeat
# For each mode, the mode of `pad` by which the spline's coefficients go on past the ends.
_EXTENSIONS = {
    "constant": "reflect",
    "grid-constant": "reflect",
    "mirror": "reflect",
    "wrap": "reflect",
    "nearest": "symmetric",
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "grid-wrap": "wrap",
}


def _find_coefficients(x: Tensor, extension: str) -> Tensor:
    """The recursive filter decays so fast that a short convolution equals it to rounding."""
    reach = math.ceil(math.log(float(pb.finfo(x.dtype).eps) / 4, -POLE))
    kernel = pb.asarray([math.sqrt(3) * POLE ** abs(k) for k in range(-reach, reach + 1)], x.dtype)
    for axis in range(x.ndim):
        is_along = [other == axis for other in range(x.ndim)]
        crops = [Crop(2 * reach * along, n) for along, n in zip(is_along, x.shape, strict=True)]
        padded = pb.pad(x, [(reach * along,) * 2 for along in is_along], extension)
        x = convolve_directly(padded, pb.reshape(kernel, [-1 if a else 1 for a in is_along]), crops)
    return x


def _fold(at: Tensor, last: Tensor, mode: str) -> Tensor:
    """A position near the samples that stands for `at`. `last` is the index of the last one."""
    if mode == "constant":
        folded = pb.zeros_like(at)
    elif mode in ("nearest", "grid-constant"):  # further out nothing changes
        folded = pb.where(at < -3, -3, pb.where(at > last + 3, last + 3, at))
    elif mode == "grid-wrap":
        folded = at % (last + 1)
    elif mode == "wrap":
        period = pb.maximum(last, 1)
        folded = pb.where(at < 0, period - -at % period, at % period)
    else:
        low, span = (0, pb.maximum(last, 1)) if mode == "mirror" else (-0.5, last + 1)
        phase = (at - low) % (2 * span)
        # Mirrored taps serve the first gap past the end, and then a tie falls as it does in SciPy.
        is_back = pb.where((at > 0) & (mode == "mirror"), phase >= span + 1, phase > span)
        folded = low + pb.where(is_back, 2 * span - phase, phase)
    return pb.where((at < 0) | (at > last), folded, at)


def _cubic_taps(at: Tensor) -> Taps:
    low = pb.floor(at)
    t, s = at - low, 1 - (at - low)
    weights = s**3 / 6, t * t * (t / 2 - 1) + 2 / 3, s * s * (s / 2 - 1) + 2 / 3, t**3 / 6
    return [(low + offset, weight) for offset, weight in enumerate(weights, -1)]


def _find_taps(at: Tensor, length: Dim, order: int, mode: str) -> Taps:
    at = _fold(at, last := pb.asarray(length - 1, at.dtype), mode)
    if order == 0:
        taps = [(pb.floor(at) + (at - pb.floor(at) >= 0.5), pb.where(pb.isnan(at), at.detach(), 1))]
    elif order == 1:  # the last sample ends the last gap, since the mode may jump beyond it
        taps = linear_taps(at, pb.where(at == last, last - 1, pb.floor(at)))
    else:
        taps = _cubic_taps(at)
    if mode == "grid-constant":
        return taps
    locate = SOURCES["edge" if mode == "nearest" else _EXTENSIONS[mode]]
    return [(wrap(locate(node_of(pb.nan_to_num(cell), pb.int64), length)), w) for cell, w in taps]


def _convert(x: Tensor, dtype: dtypes.DType) -> Tensor:
    """Integers are rounded, with ties away from 0, and held within their range."""
    if dtype.kind not in "iu":
        return pb.astype(x, dtype)
    low, high = dtypes.extremes(dtype)
    x = pb.trunc(x + pb.copysign(0.5, x))
    return pb.where(x >= high, pb.asarray(high, dtype), pb.astype(pb.maximum(x, low), dtype))


def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Tensor:
    """`input` between its samples, at `coordinates`: a position for each axis, along the first.

    `order` is 0 for the nearest sample, 1 for linear interpolation, or 3 for a cubic spline, whose
    coefficients `input` already holds if `prefilter=False`. The result has the type `output`, or
    that of `input`. It is differentiable in `input`, `coordinates` and `cval`.

    `mode` says what lies outside, as in SciPy: "constant" or "grid-constant" for `cval`, "nearest",
    "mirror", "reflect" (or "grid-mirror"), "wrap" or "grid-wrap".

    >>> image = pb.asarray([[0.0, 4.0], [8.0, 12.0]])
    >>> pb.ndimage.map_coordinates(image, [[0.5], [0.25]], order=1).tolist()
    [5.0]
    """
    name = "map_coordinates"
    check_choice(name, "mode", mode, *_EXTENSIONS)
    if order not in (0, 1, 3):
        raise ValueError(f"{name}: order must be 0, 1 or 3, not {order!r}")
    if hasattr(output, "ndim") and not isinstance(output, type):
        raise TypeError(f"{name}: output must be a data type; assign the result to fill a tensor")
    dtype = node_of(input).dtype if output is None else dtypes.canonical(output)
    x = wrap(widen_for_formula(node_of(input))[0])
    if x.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name}: a complex input needs a complex output, not {dtype}")
    if (given := node_of(cval)).ndim or (given.dtype.kind == "c" and x.dtype.kind != "c"):
        raise ValueError(f"{name}: cval must be one number, and real for a real input")
    real = dtypes.promote(
        dtypes.real_of(x.dtype), check_kind(name, node_of(coordinates), "iuf").dtype
    )
    points = wrap(node_of(coordinates, real))
    if not x.ndim or points.shape[:1] != (x.ndim,):
        raise ValueError(
            f"{name}: coordinates of shape {points.shape} do not start with a position for each "
            f"axis of shape {x.shape}"
        )
    if any(at_most(1, n, likely=True) is False for n in x.shape):
        raise ValueError(f"{name}: the input of shape {x.shape} is empty")
    x = pb.astype(x, pb.result_type(x, real)) if node_of(input).dtype.kind in "biu" else x
    fill, margin = wrap(node_of(cval, x.dtype)), 0
    if order == 3 and prefilter:
        if mode in ("nearest", "grid-constant"):
            margin = MARGIN
            x = pb.pad(x, margin, "edge" if mode == "nearest" else "constant", constant_values=fill)
        x = _find_coefficients(x, _EXTENSIONS[mode])
    pairs = list(zip(pb.unstack(points + margin), x.shape, strict=True))
    axes = [_find_taps(at, length, order, mode) for at, length in pairs]
    result = reduce(pb.add, corners(x[..., None], (), axes, fill))[..., 0]
    if mode == "constant":
        is_outside = reduce(pb.logical_or, ((at < 0) | (at > length - 1) for at, length in pairs))
        result = pb.where(is_outside, fill, result)
    return _convert(result, dtype)
