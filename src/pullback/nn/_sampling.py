"""Reading images between their pixels, at the points of a grid."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice, shape_of
from pullback._extras.taps import Taps, corners, linear_taps
from pullback._ir.sizes import Dim
from pullback._primitives.views import iota_along
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._interpolation import keys_kernel
from pullback.nn._operands import floats


def _clip(at: Tensor, low: Any, high: Any) -> Tensor:
    """As in PyTorch, the slope at either bound is 0."""
    return pb.where(at <= low, low, pb.where(at >= high, high, at))


def _bring_inside(at: Tensor, length: Dim, padding: str, align_corners: bool) -> Tensor:
    if padding == "reflection":
        low, width = (0.0, length - 1) if align_corners else (-0.5, length)
        span = pb.maximum(pb.asarray(width, at.dtype), 1)
        at = low + span - pb.abs((at - low) % (2 * span) - span)
    return at if padding == "zeros" else _clip(at, 0, pb.asarray(length - 1, at.dtype))


def _find_taps(at: Tensor, length: Dim, mode: str, padding: str, align_corners: bool) -> Taps:
    at = (at + 1) / 2 * (length - 1) if align_corners else ((at + 1) * length - 1) / 2
    if padding != "reflection":  # further out nothing changes, and an infinity has no fraction
        at = _clip(at, -3, pb.asarray(length + 2, at.dtype))
    if mode == "bicubic":
        cells = [pb.floor(at) + tap for tap in (-1, 0, 1, 2)]
        weights = [keys_kernel(pb.abs(cell - at), -0.75) for cell in cells]
        cells = [_bring_inside(cell, length, padding, align_corners) for cell in cells]
        return [(c, pb.where(pb.isnan(at), at, w)) for c, w in zip(cells, weights, strict=True)]
    at = _bring_inside(at, length, padding, align_corners)
    if mode == "nearest":
        return [(pb.round(at), pb.where(pb.isnan(at), at.detach(), 1))]
    return linear_taps(at)


def grid_sample(
    x: Any,
    /,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`x`, of shape `(batch, channels, height, width)`, read at the points of `grid`.

    Signals and volumes work alike. A point that is NaN gives NaN.

    Args:
        grid: `(batch, rows, columns, 2)`. A point is `(x, y)`, where -1 and 1 are the image's
            edges.
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies outside: "zeros", the "border" or a "reflection".
        align_corners: -1 and 1 are the centres of the outer pixels instead.

    Returns:
        `(batch, channels, rows, columns)`.

    >>> image = pb.asarray([[[[0.0, 4.0], [8.0, 12.0]]]])
    >>> nn.grid_sample(image, pb.asarray([[[[0.0, 0.0], [0.5, -0.5]]]])).tolist()
    [[[[6.0, 4.0]]]]
    """
    check_choice("grid_sample", "mode", mode, "bilinear", "nearest", "bicubic")
    check_choice("grid_sample", "padding_mode", padding_mode, "zeros", "border", "reflection")
    (image, grid), dtype = floats("grid_sample", x, grid)
    batch, lengths = image.shape[:1], image.shape[2:]
    if (
        not lengths
        or grid.ndim != image.ndim
        or grid.shape[:: grid.ndim - 1] != (*batch, len(lengths))
    ):
        raise ValueError(
            f"grid_sample: the input {image.shape} and the grid {grid.shape} are not (batch, "
            "channels, *sizes) and (batch, *new sizes, a coordinate for each size)"
        )
    if 0 in lengths:
        raise ValueError(f"grid_sample: the images {image.shape} have no pixels")
    axes = [
        _find_taps(at, length, mode, padding_mode, bool(align_corners))
        for length, at in zip(lengths, pb.unstack(grid, axis=-1)[::-1], strict=True)
    ]
    terms = corners(pb.moveaxis(image, 1, -1), (wrap(iota_along(grid.shape[:-1], 0)),), axes)
    return pb.astype(pb.moveaxis(reduce(pb.add, terms), -1, 1), dtype)


def affine_grid(theta: Any, /, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies affine maps, for a result of shape `size`.

    `theta` is `(batch, 2, 3)` for images, or `(batch, 3, 4)` for volumes. It takes each point of
    the result to one of the input. Give both functions the same `align_corners`.

    >>> nn.affine_grid(pb.eye(2, 3)[None], (1, 3, 1, 2)).tolist()
    [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    (theta,), dtype = floats("affine_grid", theta)
    size = shape_of("affine_grid", size)
    lengths, rank = size[2:], len(size) - 2
    if rank < 1 or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"affine_grid: theta {theta.shape} and the size {size} are not (batch, n, n + 1) and "
            "(batch, channels, n lengths)"
        )
    columns = pb.reshape(theta, (size[0], *[1] * rank, rank, rank + 1))
    grid: Tensor = columns[..., -1]
    for axis, length in enumerate(lengths):
        at, n = (
            pb.astype(wrap(iota_along(lengths, axis)), theta.dtype),
            pb.asarray(length, theta.dtype),
        )
        at = (2 * at + 1 - n) / (pb.maximum(n - 1, 1) if align_corners else n)
        grid = grid + at[..., None] * columns[..., -2 - axis]
    return pb.astype(grid, dtype)
