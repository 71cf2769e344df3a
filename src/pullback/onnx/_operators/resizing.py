"""Resizing, one axis at a time, by gathering and weighting."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

import pullback as pb
from pullback._array.arguments import axis_of
from pullback._ir.sizes import Dim, defer
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.nn._interpolation import keys_kernel
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._registry import Fixed, Numbers, Sizes, lowers
from pullback.onnx._values import numbers

Transformation = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: pb.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: pb.floor(x + 0.5),
    "floor": pb.floor,
    "ceil": pb.ceil,
}


class _Axis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    scale: float | None = None  # if it was given: rounding makes it differ from new / old

    def sources(self, transformation: str, crop: Any, dtype: Any) -> Tensor:
        """Where in the input each output lies.

        A scale such as 0.6 is meant exactly. In float32, its error does not decide a tie.
        """
        old, new = (pb.asarray(n, pb.float64) for n in (self.old, self.new))
        exact = new if self.scale is None else old * self.scale
        at = pb.arange(self.new, dtype=pb.float64)
        if transformation == "align_corners":
            return pb.where(new > 1, at * (old - 1) / (new - 1), 0)
        if transformation == "tf_crop_and_resize":
            start, end = crop
            share = pb.where(
                new > 1, at * (end - start) * (old - 1) / (new - 1), (end - start) * (old - 1) / 2
            )
            return pb.add(share, (old - 1) * start)
        at = pb.astype((at if transformation == "asymmetric" else at + 0.5) * old / exact, dtype)
        if transformation == "pytorch_half_pixel":
            return pb.where(new > 1, at - 0.5, 0)
        if transformation == "half_pixel_symmetric":
            return at - 0.5 + old / 2 * (1 - new / exact)
        return at - 0.5 if transformation == "half_pixel" else at


def _rounded_down(length: int, scale: float) -> int:
    return int(np.float32(length) * np.float32(scale))


def _scaled(length: Dim, scale: float) -> Dim:
    top, bottom = scale.as_integer_ratio()
    if scale <= 0:
        raise ValueError(f"the scale {scale} is not positive")
    return length * top // bottom if bottom <= 1024 else defer(_rounded_down, length, scale)


def _axes(x: Tensor, axes: Any, scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    chosen = [axis_of("Resize", axis, x.shape) for axis in axes or range(x.ndim)]
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(chosen):
        raise ValueError(f"needs either scales or sizes, one for each of {len(chosen)} axes")
    olds = [x.shape[axis] for axis in chosen]
    if scales:
        return list(map(_Axis, chosen, olds, map(_scaled, olds, scales), scales))
    if policy == "stretch":
        return list(map(_Axis, chosen, olds, sizes))
    ratios = (int(new) / int(old) for old, new in zip(olds, sizes, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(a, n, int(n * scale + 0.5), scale) for a, n in zip(chosen, olds, strict=True)]


def _taken(x: Tensor, axis: _Axis, places: Tensor) -> Tensor:
    return pb.take(x, pb.clip(pb.astype(places, pb.int64), 0, axis.old - 1), axis=axis.number)


def _along(values: Tensor, x: Tensor, axis: _Axis) -> Tensor:
    return pb.reshape(values, (axis.new, *[1] * (x.ndim - 1 - axis.number)))


def _filtered(
    x: Tensor, axis: _Axis, sources: Tensor, a: float | None, antialias: int, inside_only: int
) -> Tensor:
    """Linear interpolation, or cubic with the coefficient `a`."""
    stretch = max(1, 1 / (axis.scale or int(axis.new) / int(axis.old) or 1)) if antialias else 1
    reach = math.ceil((1 if a is None else 2) * stretch)
    cells = pb.floor(sources) + pb.arange(1 - reach, 1 + reach)[:, None]
    distances = pb.abs(cells - sources) / stretch
    weights = pb.maximum(1 - distances, 0) if a is None else keys_kernel(distances, a)
    if inside_only:
        weights = pb.where((cells >= 0) & (cells < axis.old), weights, 0)
    weights = pb.astype(weights / pb.sum(weights, axis=0), x.dtype)
    terms = [
        _taken(x, axis, cells[tap]) * _along(weights[tap], x, axis) for tap in range(2 * reach)
    ]
    return sum(terms[1:], terms[0])


def _repeats(axis: _Axis, transformation: str, rounding: str) -> int:
    """How often each element is taken, if it is that simple."""
    count = axis.new // axis.old if axis.old != 0 else 0
    is_whole = type(count) is int and axis.new == count * axis.old and axis.scale in (None, count)
    is_centred = transformation == "half_pixel" and rounding.startswith("round")
    is_floored = (transformation, rounding) == ("asymmetric", "floor")
    return count if is_whole and (is_centred or is_floored) else 0


@lowers("Resize")
def resize(
    x: Tensor,
    roi: Fixed | None = None,
    scales: Numbers | None = None,
    sizes: Sizes | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    nearest_mode: Nearest = "floor",
    opset: int,
) -> Tensor:
    if opset == 10:  # which has no `roi`
        scales = numbers(roi)
    how, dtype = coordinate_transformation_mode, x.dtype
    crops = how == "tf_crop_and_resize"
    if mode != "nearest":
        x = wide(x) if KIND[dtype] == "f" else pb.astype(x, pb.float64)
    is_outside = pb.asarray(False)
    for at, axis in enumerate(chosen := _axes(x, axes, scales, sizes, keep_aspect_ratio_policy)):
        if axis.new == axis.old and axis.scale in (None, 1) and not crops:
            continue
        crop = (
            pb.astype(roi[at :: len(chosen)], pb.float64) if crops and roi is not None else (0, 1)
        )
        sources = axis.sources(how, crop, pb.float32 if mode == "nearest" else pb.float64)
        if crops:
            sources = pb.astype(pb.astype(sources, pb.float32), pb.float64)  # as `roi` is rounded
            is_outside = is_outside | _along((sources < 0) | (sources > axis.old - 1), x, axis)
        if mode != "nearest":
            a = cubic_coeff_a if mode == "cubic" else None
            x = _filtered(x, axis, sources, a, antialias, exclude_outside)
        elif count := _repeats(axis, how, nearest_mode):
            x = pb.repeat(x, count, axis.number)
        else:
            rounding = "ceil" if opset == 10 and (axis.scale or 1) < 1 else nearest_mode
            x = _taken(x, axis, _ROUNDINGS[rounding](sources))
    if crops:
        x = pb.where(is_outside, pb.astype(pb.asarray(extrapolation_value), x.dtype), x)
    return pb.astype(x if mode == "nearest" or KIND[dtype] == "f" else pb.round(x), dtype)


@lowers("Upsample")
def upsample(x: Tensor, scales: Numbers, *, mode: Literal["nearest", "linear"]) -> Tensor:
    return resize(x, None, scales, mode=mode, opset=9)
