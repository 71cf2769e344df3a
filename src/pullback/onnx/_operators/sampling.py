"""Reading images between their pixels."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce
from typing import Literal, TypeAlias

import pullback as pb
from pullback._ir.sizes import Dim
from pullback._tensor.tensor import Tensor
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.indexing import counter
from pullback.onnx._operators.layers import by_channel
from pullback.onnx._operators.resizing import cubic
from pullback.onnx._operators.windows import Ints, Windows, kernel_of
from pullback.onnx._registry import Flag, Sizes, lowers

Taps: TypeAlias = list[tuple[Tensor, Tensor]]  # cells along one axis, with their weights


def linear(at: Tensor) -> Taps:
    low = pb.floor(at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def corners(x: Tensor, leading: tuple[Tensor, ...], axes: list[Taps]) -> Iterator[Tensor]:
    """Each weighted term of an interpolation. `x` has its channels last, and zeros around it."""
    for taps in itertools.product(*axes):
        weight, places = pb.ones((), x.dtype), []
        for (cell, share), length in zip(taps, x.shape[len(leading) :], strict=False):
            weight = weight * pb.where((cell >= 0) & (cell < length), share, 0)
            places.append(pb.clip(pb.astype(cell, pb.int64), 0, length - 1))
        yield x[(*leading, *places)] * weight[..., None]


def _brought_inside(at: Tensor, length: Dim, padding: str, align_corners: int) -> Tensor:
    if padding == "reflection":
        low, width = (0.0, length - 1) if align_corners else (-0.5, length)
        span = pb.asarray(width, at.dtype)
        at = pb.where(span > 0, low + span - pb.abs((at - low) % (2 * span) - span), 0)
    return at if padding == "zeros" else pb.clip(at, 0, length - 1)


@lowers("AffineGrid")
def affine_grid(theta: Tensor, size: Sizes, *, align_corners: Flag) -> Tensor:
    lengths, grid = size[2:], pb.zeros((), theta.dtype)
    columns = pb.reshape(wide(theta), (theta.shape[0], *[1] * len(lengths), *theta.shape[1:]))
    for axis, length in enumerate(lengths):
        at, n = pb.astype(counter(lengths, axis), columns.dtype), pb.asarray(length)
        at = 2 * at / pb.maximum(n - 1, 1) if align_corners else (2 * at + 1) / n
        grid = grid + (at[..., None] - 1) * columns[..., -2 - axis]
    return pb.astype(grid + columns[..., -1], theta.dtype)


@lowers("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: Flag,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    axes: list[Taps] = []
    for length, at in zip(x.shape[2:], pb.unstack(wide(grid), axis=-1)[::-1], strict=True):
        at = (at + 1) / 2 * (length - 1) if align_corners else ((at + 1) * length - 1) / 2
        how = length, padding_mode, align_corners
        if mode.endswith("cubic"):
            cells = [pb.floor(at) + tap for tap in (-1, 0, 1, 2)]
            axes.append([(_brought_inside(c, *how), cubic(pb.abs(c - at), -0.75)) for c in cells])
        else:
            at = _brought_inside(at, *how)
            axes.append([(pb.round(at), pb.ones_like(at))] if mode == "nearest" else linear(at))
    terms = corners(pb.moveaxis(x, 1, -1), (counter(grid.shape[:-1], 0),), axes)
    return pb.astype(pb.moveaxis(reduce(pb.add, terms), -1, 1), x.dtype)


@lowers("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    at = Windows(x.shape[2:], kernel_of(w, kernel_shape), strides, dilations, pads)
    batch, rank = x.shape[0], x.ndim - 2
    grid = batch, offset_group, *at.kernel, *at.counts
    offsets = pb.reshape(wide(offsets), (*grid[: 2 + rank], rank, *at.counts))
    axes = []
    for axis, offset in enumerate(pb.unstack(offsets, axis=2 + rank)):
        starts = counter(grid, 2 + rank + axis) * at.strides[axis] - at.before[axis]
        axes.append(linear(starts + counter(grid, 2 + axis) * at.dilations[axis] + offset))
    image = pb.reshape(x, (batch, offset_group, x.shape[1] // offset_group, *x.shape[2:]))
    terms = corners(pb.moveaxis(image, 2, -1), (counter(grid, 0), counter(grid, 1)), axes)
    patches = reduce(pb.add, terms)
    if mask is not None:
        patches = patches * pb.reshape(mask, (*grid, 1))
    inner, count = math.prod(w.shape[1:]), math.prod(at.counts)
    patches = pb.reshape(pb.moveaxis(patches, -1, 2), (batch, group, inner, count))
    y = pb.reshape(pb.reshape(w, (group, -1, inner)) @ patches, (batch, w.shape[0], *at.counts))
    return pb.astype(y if bias is None else y + by_channel(bias, y), x.dtype)
