"""Augmentations that change the colours of images."""

import math
from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import require
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.data._images import as_images, draw_each, from_float, interval, to_float
from pullback.random._generator import Generator

LUMA = 0.299, 0.587, 0.114  # ITU-R BT.601


def normalize(images: Any, mean: Any, std: Any) -> Tensor:
    """`(images - mean) / std`, where each is a number or has one for each channel.

    Raises:
        TypeError: For integer images. Call `to_tensor` first.
        ValueError: For a `std` of 0.

    >>> pb.data.normalize(pb.ones((2, 1, 1)), [0.5, 0.0], 0.5).ravel().tolist()
    [1.0, 2.0]
    """
    if KIND[(x := as_images("normalize", images)).dtype] != "f":
        raise TypeError(f"normalize: needs floats, not {x.dtype}. Call pb.data.to_tensor first.")
    wide = to_float(x)
    mean, std = (pb.asarray(given, wide.dtype) for given in (mean, std))
    for name, given in (("mean", mean), ("std", std)):
        if given.shape not in ((), (1,), (x.shape[-3],)):
            raise ValueError(
                f"normalize: {name} has the shape {given.shape}, but images of shape {x.shape} "
                f"have {x.shape[-3]} channels. They come before the height and the width."
            )
    std = require(std != 0, std, "normalize: std must not be 0")
    return from_float((wide - pb.reshape(mean, (-1, 1, 1))) / pb.reshape(std, (-1, 1, 1)), x)


def color_jitter(
    images: Any,
    brightness: Any = 0,
    contrast: Any = 0,
    saturation: Any = 0,
    hue: Any = 0,
    *,
    rng: Generator | None = None,
) -> Tensor:
    """Each grey or RGB image with four random changes, in a random order.

    Args:
        brightness, contrast, saturation: Factors, drawn from `(low, high)`, or for a number `n`,
            from `1 - n` to `1 + n`.
        hue: A shift of at most 0.5 turns, drawn from `(low, high)`, or from `-n` to `n`.

    Raises:
        ValueError: For floats far outside 0 to 1. So call this before `normalize`.

    >>> pb.data.color_jitter(pb.full((3, 1, 1), 0.25), brightness=(2, 2)).ravel().tolist()
    [0.5, 0.5, 0.5]
    """
    x = as_images("color_jitter", images)
    if KIND[x.dtype] not in "fu" or x.shape[-3] not in (1, 3):
        raise ValueError(
            "color_jitter: needs floats or unsigned integers with 1 or 3 channels before the "
            f"height and the width, not {x.dtype} of shape {x.shape}"
        )
    ranges = {
        _brighten: _range("brightness", brightness, 1, 0, math.inf),
        _stretch: _range("contrast", contrast, 1, 0, math.inf),
        _saturate: _range("saturation", saturation, 1, 0, math.inf),
        _turn_hue: _range("hue", hue, 0, -0.5, 0.5),
    }
    changes = {change: span for change, span in ranges.items() if span}
    if not changes:
        return pb.copy(x)
    top = 1 if KIND[x.dtype] == "f" else pb.iinfo(x.dtype).max
    y, draws = to_float(x) / top, draw_each(x.shape, 2 * len(changes), rng)
    # The margin is for the overshoot of bicubic resizing. NaN stays NaN.
    outside = pb.any((y < -0.5) | (y > 1.5))
    y = require(~outside, y, "color_jitter: needs values from 0 to 1; call it before normalize")
    amounts = [
        low + (high - low) * u for (low, high), u in zip(changes.values(), draws, strict=False)
    ]
    for chosen in pb.unstack(pb.argsort(pb.stack(draws[len(changes) :]), axis=0)):
        before = y
        for number, (change, amount) in enumerate(zip(changes, amounts, strict=True)):
            y = pb.where(chosen == number, change(before, amount), y)
        y = pb.clip(y, 0, 1)
    return from_float(y * top, x)


def _range(
    name: str, given: Any, centre: int, least: float, most: float
) -> tuple[float, float] | None:
    """None where nothing would change."""
    span = given
    if not np.ndim(given):
        span = max(centre - given, least), centre + given
    span = interval("color_jitter", name, span, least, most)
    return None if span == (centre, centre) else span


def _planes(x: Tensor) -> list[Tensor]:
    return [x[..., at : at + 1, :, :] for at in range(3)]


def _grey(x: Tensor) -> Tensor:
    if x.shape[-3] == 1:
        return x
    red, green, blue = _planes(x)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def _brighten(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor


def _stretch(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor + pb.mean(_grey(x), axis=(-2, -1), keepdims=True) * (1 - factor)


def _saturate(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor + _grey(x) * (1 - factor)


def _turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Through HSV, with the hue in sixths of a turn."""
    if x.shape[-3] == 1:
        return x
    r, g, b = _planes(x)
    value = pb.maximum(pb.maximum(r, g), b)
    chroma = value - pb.minimum(pb.minimum(r, g), b)
    rise = pb.where(value == r, g - b, pb.where(value == g, b - r, r - g))
    hue = rise / pb.where(chroma == 0, 1, chroma) + 6 * turns
    hue += pb.where(value == r, 0.0, pb.where(value == g, 2.0, 4.0)).astype(x.dtype)
    place = hue + pb.reshape(pb.asarray([5, 3, 1], x.dtype), (3, 1, 1))
    place -= 6 * pb.floor(place / 6)
    return value - chroma * pb.clip(pb.minimum(place, 4 - place), 0, 1)
