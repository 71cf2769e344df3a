"""Augmentations that resize, crop, flip or erase images of shape (..., channels, height, width)."""

import math
import operator
from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import check_choice, whole_number
from pullback._tensor.scope import tracing
from pullback._tensor.tensor import Tensor
from pullback.data._images import (
    as_images,
    draw_each,
    from_float,
    grey_or_rgb,
    interval,
    is_pillow,
    to_float,
    to_tensor,
)
from pullback.nn import interpolate
from pullback.random._generator import Generator

ATTEMPTS = 10  # at a random box that fits, as in torchvision
PILLOW_FILTERS = {"bilinear": 2, "bicubic": 3, "nearest": 0}  # PIL.Image.Resampling


def resize(
    images: Any, size: Any, interpolation: str = "bilinear", *, antialias: bool = True
) -> Tensor:
    """Images of `size`, a pair (height, width). A number is the shorter side, and keeps the aspect.

    `interpolation` is "bilinear", "bicubic" or "nearest", as in Pillow. Integers are rounded.

    >>> pb.data.resize(pb.ones((3, 40, 60)), 20).shape
    (3, 20, 30)
    """
    x, new = _resizable("resize", images), _pair("resize", size)
    check_choice("resize", "interpolation", interpolation, *PILLOW_FILTERS)
    if np.size(size) == 1:
        shorter = min(old := _sides("resize", x))
        new = new[0] * old[0] // shorter, new[0] * old[1] // shorter
    if is_pillow(x) and antialias:
        return to_tensor(x.resize(new[::-1], PILLOW_FILTERS[interpolation]))
    x = as_images("resize", x)
    batch = pb.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))
    if interpolation == "nearest":
        y = interpolate(batch, new, mode="nearest-exact")
    else:
        y = from_float(
            interpolate(to_float(batch), new, mode=interpolation, antialias=antialias), x
        )
    return pb.reshape(y, (*x.shape[:-2], *new))


def center_crop(images: Any, size: Any) -> Tensor:
    """The middle of each image. `size` is (height, width) or one number. Zeros pad a smaller image.

    >>> pb.data.center_crop(pb.arange(9).reshape(1, 3, 3), 1).tolist()
    [[[4]]]
    """
    x, new = as_images("center_crop", images), _pair("center_crop", size)
    spare = [old - n for old, n in zip(_sides("center_crop", x), new, strict=True)]
    x = _pad(x, [(max(-n, 0) // 2, (max(-n, 0) + 1) // 2) for n in spare], "constant", 0)
    top, left = (round(max(n, 0) / 2) for n in spare)
    return x[..., top : top + new[0], left : left + new[1]]


def random_crop(
    images: Any,
    size: Any,
    padding: Any = 0,
    pad_if_needed: bool = False,
    fill: float = 0,
    padding_mode: str = "constant",
    *,
    rng: Generator | None = None,
) -> Tensor:
    """A window of `size` at a random place in each image, after padding it.

    Args:
        padding: A number, (left and right, top and bottom), or (left, top, right, bottom).
        pad_if_needed: Pad further an image that is still too small, which otherwise raises
            `ValueError`.
        fill, padding_mode: The constant and the mode of `pb.pad`.

    >>> pb.data.random_crop(pb.ones((8, 3, 32, 32)), 32, padding=4).shape
    (8, 3, 32, 32)
    """
    name = "random_crop"
    x, new = as_images(name, images), _pair(name, size)
    given = np.ravel(0 if padding is None else padding).tolist()
    widths = [whole_number(name, "padding", n, 0) for n in given]
    if len(widths) not in (1, 2, 4):
        raise ValueError(f"{name}: padding must have 1, 2 or 4 numbers, not {padding!r}")
    left, top, right, bottom = widths * (4 // len(widths))
    x = _pad(x, [(top, bottom), (left, right)], padding_mode, fill)
    lacking = [max(n - old, 0) for n, old in zip(new, _sides(name, x), strict=True)]
    if any(lacking) and not pad_if_needed:
        raise ValueError(
            f"{name}: a window of {new} does not fit images of {x.shape[-2:]}, with their padding. "
            "Resize them, or pass pad_if_needed=True."
        )
    x = _pad(x, [(n, n) for n in lacking], padding_mode, fill)
    for axis, n, u in zip((-2, -1), new, draw_each(x.shape, 2, rng), strict=True):
        x = _take(x, _start(u, x.shape[axis] - n) + _cells(n, axis), axis)
    return x


def random_resized_crop(
    images: Any,
    size: Any,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    interpolation: str = "bilinear",
    *,
    rng: Generator | None = None,
) -> Tensor:
    """A random box from each image, resized to `size` with antialiasing.

    If ten random boxes do not fit, it is the largest in the middle that `ratio` allows.

    Args:
        scale: The range of the box's fraction of the area.
        ratio: The range of its width over its height.
        interpolation: "bilinear" or "nearest".

    >>> pb.data.random_resized_crop(pb.ones((2, 3, 40, 60)), 16).shape
    (2, 3, 16, 16)
    """
    name = "random_resized_crop"
    x, new = _resizable(name, images), _pair(name, size)
    check_choice(name, "interpolation", interpolation, "bilinear", "nearest")
    starts, sides = _crop_boxes(name, x, scale, ratio, rng)
    if is_pillow(x):
        top, left, height, width = map(int, pb.stack([*starts, *sides]).ravel().tolist())
        return resize(x.crop((left, top, left + width, top + height)), new, interpolation)
    y = x if interpolation == "nearest" else to_float(x)
    for axis, n, start, side in zip((-2, -1), new, starts, sides, strict=True):
        if interpolation == "nearest":
            y = _take(y, start + (2 * _cells(n, axis) + 1) * side // (2 * n), axis)
        else:
            y = _resample(y, start, side, n, axis)
    return y if interpolation == "nearest" else from_float(y, x)


def random_horizontal_flip(images: Any, p: float = 0.5, *, rng: Generator | None = None) -> Tensor:
    """Each image mirrored left to right, with probability `p`.

    >>> pb.data.random_horizontal_flip(pb.asarray([[[1, 2]]]), p=1).tolist()
    [[[2, 1]]]
    """
    return _flip("random_horizontal_flip", images, p, rng, -1)


def random_vertical_flip(images: Any, p: float = 0.5, *, rng: Generator | None = None) -> Tensor:
    """Each image turned upside down, with probability `p`.

    >>> pb.data.random_vertical_flip(pb.asarray([[[1], [2]]]), p=1).tolist()
    [[[2], [1]]]
    """
    return _flip("random_vertical_flip", images, p, rng, -2)


def random_erasing(
    images: Any,
    p: float = 0.5,
    scale: tuple[float, float] = (0.02, 0.33),
    ratio: tuple[float, float] = (0.3, 3.3),
    value: Any = 0,
    *,
    rng: Generator | None = None,
) -> Tensor:
    """Each image with a random box filled in, with probability `p`.

    If ten random boxes do not fit, the image stays whole.

    Args:
        scale: The range of the box's fraction of the area.
        ratio: The range of its height over its width.
        value: A number, one for each channel, or "random" for standard normal noise in floats.

    >>> pb.data.random_erasing(pb.ones((1, 8, 8)), 1, (0.25, 0.25), (1, 1)).sum().item()
    48.0
    """
    name = "random_erasing"
    x = as_images(name, images)
    *draws, u, v, coin = draw_each(x.shape, 2 * ATTEMPTS + 3, rng)
    sides, fits = _random_sides(name, _sides(name, x.mT), scale, ratio, draws, 1)
    inside = fits & (coin < _probability(name, p))
    for axis, side, draw in zip((-1, -2), sides, (u, v), strict=True):
        offsets = _cells(x.shape[axis], axis) - _start(draw, x.shape[axis] - side)
        inside = inside & (offsets >= 0) & (offsets < side)
    if isinstance(value, str):
        check_choice(name, "value", value, "random")
        return pb.where(inside, pb.random.normal(x.shape, dtype=x.dtype, rng=rng), x)
    if (fill := pb.asarray(value, x.dtype)).shape not in ((), (1,), (x.shape[-3],)):
        raise ValueError(f"{name}: value needs one number or {x.shape[-3]}, not {fill.shape}")
    return pb.where(inside, pb.reshape(fill, (-1, 1, 1)), x)


def _pair(name: str, size: Any) -> tuple[int, int]:
    sides = [whole_number(name, "size", n, 1) for n in np.ravel(size).tolist()]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name}: size must be a number or (height, width), not {size!r}")
    return sides[0], sides[-1]


def _resizable(name: str, images: Any) -> Any:
    """Pillow resizes its own images, since a tensor of each new size would need a new plan."""
    if is_pillow(images) and not tracing.scope and (x := grey_or_rgb(images)).mode in ("L", "RGB"):
        return x
    return as_images(name, images)


def _sides(name: str, x: Any) -> tuple[int, int]:
    height, width = x.size[::-1] if is_pillow(x) else map(operator.index, x.shape[-2:])
    if not height or not width:
        raise ValueError(f"{name}: an image of {height} by {width} has no pixels")
    return height, width


def _probability(name: str, p: Any) -> Any:
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(f"{name}: p must be from 0 to 1, not {p}")
    return p


def _flip(name: str, images: Any, p: float, rng: Generator | None, axis: int) -> Tensor:
    x = as_images(name, images)
    return pb.where(draw_each(x.shape, 1, rng)[0] < _probability(name, p), pb.flip(x, axis=axis), x)


def _pad(x: Tensor, widths: list[tuple[int, int]], mode: str, fill: float) -> Tensor:
    return pb.pad(x, [(0, 0)] * (x.ndim - 2) + widths, mode, constant_values=fill)


def _cells(count: Any, axis: int) -> Tensor:
    return pb.arange(count)[:, None] if axis == -2 else pb.arange(count)


def _start(u: Tensor, room: Any) -> Tensor:
    """An integer from 0 to `room`, for a uniform draw."""
    return pb.minimum(pb.astype(u * (room + 1), pb.int64), room)


def _take(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return pb.take_along_axis(x, places, axis=axis)


def _random_sides(
    name: str, old: tuple[int, int], scale: Any, ratio: Any, draws: list[Tensor], margin: int
) -> tuple[list[Tensor], Tensor]:
    """The height and width of the first box that fits with `margin` to spare, and if one does."""
    low, high = interval(name, "scale", scale, 0, math.inf)
    narrow, wide = map(math.log, interval(name, "ratio", ratio, 1e-9, 1e9))
    height, width = old
    areas = height * width * (low + (high - low) * pb.stack(draws[:ATTEMPTS]))
    ratios = pb.exp(narrow + (wide - narrow) * pb.stack(draws[ATTEMPTS:]))
    h, w = (pb.astype(pb.round(pb.sqrt(y)), pb.int64) for y in (areas / ratios, areas * ratios))
    fits = (h > 0) & (w > 0) & (h <= height - margin) & (w <= width - margin)
    first = pb.argmax(fits, axis=0, keepdims=True)
    return [pb.take_along_axis(side, first, axis=0)[0] for side in (h, w)], pb.any(fits, axis=0)


def _crop_boxes(
    name: str, x: Any, scale: Any, ratio: Any, rng: Generator | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The top and left of each image's box, and its height and width."""
    height, width = old = _sides(name, x)
    *draws, u, v = draw_each(() if is_pillow(x) else x.shape, 2 * ATTEMPTS + 2, rng)
    sides, fits = _random_sides(name, old, scale, ratio, draws, 0)
    largest = min(height, round(width / ratio[0])), min(width, round(height * ratio[1]))
    sides = [pb.where(fits, side, max(n, 1)) for side, n in zip(sides, largest, strict=True)]
    rooms = zip((u, v), (height - sides[0], width - sides[1]), strict=True)
    return [pb.where(fits, _start(draw, room), room // 2) for draw, room in rooms], sides


def _resample(x: Tensor, start: Tensor, side: Tensor, new: int, axis: int) -> Tensor:
    """Each image's `side` cells from `start`, resized to `new` with Pillow's triangle filter."""
    spacing = pb.astype(side, x.dtype) / new
    radius, centres = (
        pb.maximum(spacing, 1),
        (pb.astype(_cells(new, axis), x.dtype) + 0.5) * spacing,
    )
    taps = math.ceil(2 * max(operator.index(x.shape[axis]) / new, 1))  # enough for the whole image
    cells = pb.astype(pb.floor(centres - radius + 0.5), pb.int64)
    cells = cells + pb.reshape(pb.arange(taps), (taps, *[1] * x.ndim))
    weights = pb.maximum(1 - pb.abs(pb.astype(cells, x.dtype) + 0.5 - centres) / radius, 0)
    weights = pb.where((cells >= 0) & (cells < side), weights, 0)
    taken = _take(x[None], start + pb.clip(cells, 0, side - 1), axis)
    return pb.sum(taken * (weights / pb.sum(weights, axis=0)), axis=0)
