"""Reading images between their pixels."""

import math
from functools import reduce
from typing import Literal

import pullback as pb
from pullback import nn
from pullback._extras.taps import corners, linear_taps
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import conformed
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.indexing import counter
from pullback.onnx._operators.layers import by_channel
from pullback.onnx._operators.windows import Ints, Windows, kernel_of
from pullback.onnx._registry import Flag, Sizes, lowers


@lowers("AffineGrid")
def affine_grid(theta: Tensor, size: Sizes, *, align_corners: Flag) -> Tensor:
    return nn.affine_grid(theta, (theta.shape[0], *size[1:]), bool(align_corners))


@lowers("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: Flag,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    grid = conformed(grid, 0, x.shape[0])
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return pb.astype(nn.grid_sample(x, grid, name, padding_mode, bool(align_corners)), x.dtype)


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
        axes.append(linear_taps(starts + counter(grid, 2 + axis) * at.dilations[axis] + offset))
    image = pb.reshape(x, (batch, offset_group, x.shape[1] // offset_group, *x.shape[2:]))
    terms = corners(pb.moveaxis(image, 2, -1), (counter(grid, 0), counter(grid, 1)), axes)
    patches = reduce(pb.add, terms)
    if mask is not None:
        patches = patches * pb.reshape(mask, (*grid, 1))
    inner, count = math.prod(w.shape[1:]), math.prod(at.counts)
    patches = pb.reshape(pb.moveaxis(patches, -1, 2), (batch, group, inner, count))
    y = pb.reshape(pb.reshape(w, (group, -1, inner)) @ patches, (batch, w.shape[0], *at.counts))
    return pb.astype(y if bias is None else y + by_channel(bias, y), x.dtype)
