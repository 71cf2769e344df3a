"""Layers that only rearrange or pad."""

import math
from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of, check_choice, rename_errors, shape_of, whole_number
from pullback._ir.sizes import at_most, larger
from pullback._primitives.views import replace_axes
from pullback._tensor.tensor import Tensor
from pullback.nn._module import Module
from pullback.nn._wrapper import Wrapper

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(x: Any, /, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """`x` with a border. `pad` is `(before, after)` for the last axis, then the one before, etc.

    A negative width crops. The modes are "constant", "reflect", "replicate" and "circular".

    >>> nn.pad(pb.asarray([[1, 2, 3]]), (1, -1, 0, 1)).tolist()
    [[0, 1, 2], [0, 0, 0]]
    """
    check_choice("pad", "mode", mode, *_MODES)
    x, widths = pb.asarray(x), shape_of("pad", pad)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(f"pad: {widths} is not a pair for each of the last axes of {x.shape}")
    if mode != "constant" and value:
        raise ValueError(f"pad: the mode {mode!r} takes no value")
    widths += (0,) * (2 * x.ndim - len(widths))
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    added = [tuple(larger(n, 0) for n in pair) for pair in pairs]
    if any(
        at_most(0, n + sum(p), likely=True) is False for n, p in zip(x.shape, pairs, strict=True)
    ):
        raise ValueError(f"pad: {tuple(pad)} crops more than there is of {x.shape}")

    def cropped(y: Tensor) -> Tensor:
        rows = zip(y.shape, pairs, added, strict=True)
        kept = tuple(
            slice(a[0] - p[0], n + p[1] - a[1]) if a != p else slice(None) for n, p, a in rows
        )
        return pb.copy(y[kept])

    if mode == "circular":  # what is cropped does not come round
        return pb.pad(cropped(x), added, "wrap")
    return cropped(pb.pad(x, added, _MODES[mode], constant_values=0 if value is None else value))


def _flatten(x: Any, start_axis: int = 1, end_axis: int = -1) -> Tensor:
    shape = pb.shape(x)
    start, end = (axis_of("Flatten", axis, shape) for axis in (start_axis, end_axis))
    if start > end:
        raise ValueError(f"Flatten: axis {start_axis} of {shape} comes after axis {end_axis}")
    return pb.reshape(x, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def _unflatten(x: Any, axis: int, unflattened_size: Sequence[int]) -> Tensor:
    shape = pb.shape(x)
    axis = axis_of("Unflatten", axis, shape)
    with rename_errors("reshape", "Unflatten"):
        return pb.reshape(x, replace_axes(shape, axis, *unflattened_size))


class Flatten(Wrapper, of=_flatten):
    """Joins the axes from `start_axis` to `end_axis` into one.

    >>> nn.Flatten()(pb.ones((8, 3, 4))).shape
    (8, 12)
    """


class Unflatten(Wrapper, of=_unflatten):
    """Splits an axis into several. One of their sizes may be -1.

    >>> nn.Unflatten(1, (3, -1))(pb.ones((8, 12))).shape
    (8, 3, 4)
    """


def pixel_shuffle(x: Any, /, upscale_factor: int) -> Tensor:
    """`(..., channels * r * r, height, width)` as `(..., channels, height * r, width * r)`.

    Each run of `r * r` channels fills squares of pixels, row by row. Channels that do not come in
    such runs raise `ValueError`.

    >>> nn.pixel_shuffle(pb.arange(4).reshape(4, 1, 1), 2).tolist()
    [[[0, 1], [2, 3]]]
    """
    x, r = pb.asarray(x), whole_number("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % (r * r) != 0:
        raise ValueError(
            f"pixel_shuffle: the input {x.shape} is not (..., channels * {r * r}, height, width)"
        )
    *batch, depth, height, width = x.shape
    cells = pb.reshape(x, (*batch, depth // (r * r), r, r, height, width))
    shape = *batch, depth // (r * r), height * r, width * r
    return pb.reshape(pb.moveaxis(cells, (-4, -3), (-3, -1)), shape)


def pixel_unshuffle(x: Any, /, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`. The factor must divide the height and the width.

    >>> nn.pixel_unshuffle(pb.asarray([[[0, 1], [2, 3]]]), 2).tolist()
    [[[0]], [[1]], [[2]], [[3]]]
    """
    x, r = pb.asarray(x), whole_number("pixel_unshuffle", "downscale_factor", downscale_factor, 1)
    if x.ndim < 3 or any(n % r != 0 for n in x.shape[-2:]):
        raise ValueError(
            f"pixel_unshuffle: {x.shape} is not (..., channels, height * {r}, width * {r})"
        )
    *batch, channels, height, width = x.shape
    cells = pb.reshape(x, (*batch, channels, height // r, r, width // r, r))
    shape = *batch, channels * r * r, height // r, width // r
    return pb.reshape(pb.moveaxis(cells, (-3, -1), (-4, -3)), shape)


class PixelShuffle(Wrapper, of=pixel_shuffle):
    """`pixel_shuffle` as a module."""


class PixelUnshuffle(Wrapper, of=pixel_unshuffle):
    """`pixel_unshuffle` as a module."""


class Identity(Module):
    """Gives its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any, /) -> Any:
        return x
