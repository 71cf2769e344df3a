"""Images as tensors of shape (..., channels, height, width), and their conversion from Pillow."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback as pb
from pullback._support.dtypes import KIND, Array, accumulator_type
from pullback._support.options import options

_GREY = "1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"


def to_tensor(image: Any) -> pb.Tensor:
    """A Pillow image, or a NumPy array of (height, width, channels), with its channels first.

    Unsigned integers become floats from 0 to 1. A Pillow image gets one channel if it is grey, and
    otherwise red, green and blue; alpha is dropped. A tensor is only scaled.

    >>> x = pb.data.to_tensor(np.full((4, 5, 3), 255, np.uint8))
    >>> x.shape, x.max().item()
    ((3, 4, 5), 1.0)
    """
    if is_pillow(image):
        return pb.asarray(pixels([image])[0])
    if isinstance(image, pb.Tensor):
        x = as_images("to_tensor", image)
        return x / pb.iinfo(x.dtype).max if KIND[x.dtype] == "u" else x
    if (array := np.asarray(image)).ndim not in (2, 3):
        raise ValueError(f"to_tensor: needs (height, width, channels), not the shape {array.shape}")
    return pb.asarray(_channels_first(array))


def is_pillow(x: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(x, module.Image)


def pixels(images: Sequence[Any]) -> list[Array]:
    """Arrays with three channels, or with one if all are grey."""
    arrays = [_channels_first(np.asarray(grey_or_rgb(image))) for image in images]
    channels = max(map(len, arrays))
    return [np.broadcast_to(x, (channels, *x.shape[1:])) for x in arrays]


def grey_or_rgb(image: Any) -> Any:
    if image.mode in ("P", "PA"):  # Pillow warns when a palette's transparency is dropped at once
        image = image.convert("RGBA")
    if image.mode in _GREY:  # a conversion would clip those of more than 8 bits
        return image.getchannel(0) if image.mode in ("LA", "La") else image
    return image if image.mode == "RGB" else image.convert("RGB")


def _channels_first(array: Array) -> Array:
    planes = np.moveaxis(np.atleast_3d(array), 2, 0)
    result = planes.astype(options.default_float, order="C")
    if array.dtype.kind == "u":
        result /= np.iinfo(array.dtype).max
    return result


def as_images(name: str, images: Any) -> pb.Tensor:
    x = to_tensor(images) if is_pillow(images) else pb.asarray(images)
    if x.ndim < 3 or KIND[x.dtype] == "c":
        raise ValueError(
            f"{name}: needs real images of shape (..., channels, height, width), not {x.dtype} "
            f"of shape {x.shape}"
        )
    return x


def to_float(x: pb.Tensor) -> pb.Tensor:
    """In a type to compute in, on the same scale."""
    return pb.astype(x, accumulator_type(x.dtype) if KIND[x.dtype] == "f" else pb.float32)


def from_float(x: pb.Tensor, like: pb.Tensor) -> pb.Tensor:
    """The inverse of `to_float`."""
    if KIND[like.dtype] in "iu":
        x = pb.clip(x, float(pb.iinfo(like.dtype).min), float(pb.iinfo(like.dtype).max))
    return pb.astype(x if KIND[like.dtype] == "f" else pb.round(x), like.dtype)


def draw_each(shape: tuple[Any, ...], count: int, rng: Any) -> list[pb.Tensor]:
    """`count` uniform numbers for each image, each in a shape that broadcasts over `shape`."""
    return list(
        pb.unstack(pb.random.uniform((count, *shape[:-3], 1, 1, 1), dtype=pb.float32, rng=rng))
    )


def interval(
    name: str, argument: str, given: Any, least: float, most: float
) -> tuple[float, float]:
    if np.shape(given) != (2,) or not least <= given[0] <= given[1] <= most:
        raise ValueError(
            f"{name}: {argument} must be (low, high), from {least} to {most}, not {given!r}"
        )
    return float(given[0]), float(given[1])
