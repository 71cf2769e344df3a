"""Boxes: suppressing those that overlap, and pooling what lies in them."""

from functools import reduce
from typing import Literal

import pullback as pb
from pullback import nn
from pullback._extras.taps import corners, linear_taps
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import conformed
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._registry import Fixed, Flag, lowers
from pullback.onnx._values import sizes


@lowers("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Fixed | None = None,
    most_overlap: Fixed | None = None,
    least_score: Fixed | None = None,
    *,
    center_point_box: Flag,
) -> Tensor:
    first, second = boxes.detach()[..., :2], boxes.detach()[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    if most is None or 0 in scores.shape:
        return pb.zeros((0, 3), pb.int64)
    scores = conformed(conformed(scores, 0, boxes.shape[0]), 2, boxes.shape[1])
    (size,) = sizes(pb.clip(pb.reshape(most, (1,)), 0, scores.shape[2]))
    overlap = 0 if most_overlap is None else pb.reshape(most_overlap, ())
    floor = None if least_score is None else pb.reshape(least_score, ())

    def choose(boxes: Tensor, scores: Tensor) -> Tensor:
        return nn.nms(boxes, scores, overlap, score_threshold=floor, size=size)

    boxes = pb.concat([pb.minimum(first, second), pb.maximum(first, second)], axis=-1)
    picks = pb.vmap(pb.vmap(choose, in_axes=(None, 0)))(boxes, scores)
    image, kind, place = pb.nonzero(picks >= 0)
    return pb.stack([image, kind, picks[image, kind, place]], axis=1)


@lowers("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Fixed,
    images: Tensor,
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Tensor:
    is_shifted = coordinate_transformation_mode == "half_pixel"
    boxes = pb.reshape(wide(boxes) * spatial_scale - 0.5 * is_shifted, (boxes.shape[0], 4, 1, 1))
    axes, used, terms = [], pb.asarray(True), pb.asarray(1)
    # The samples have the axes: box, row, sample in the row, column, sample in the column.
    for column, bins, place in (
        (1, output_height, (..., None, None)),
        (0, output_width, (slice(None), None, None)),
    ):
        start, length = boxes[:, column], x.shape[3 - column]
        size = boxes[:, column + 2] - start
        size = (size if is_shifted else pb.maximum(size, 1)) / bins
        counts = pb.full_like(size, sampling_ratio) if sampling_ratio > 0 else pb.ceil(size)
        steps = pb.arange(
            *sizes(pb.max(pb.append(counts, 1))) if sampling_ratio <= 0 else [sampling_ratio]
        )
        at = start + pb.arange(bins)[:, None] * size + (steps + 0.5) * size / pb.maximum(counts, 1)
        is_inside = (at >= -1) & (at <= length)
        axes.append(
            [(c[place], (w * is_inside)[place]) for c, w in linear_taps(pb.clip(at, 0, length - 1))]
        )
        used, terms = used & (steps < counts)[place], terms * pb.maximum(counts, 1)[..., None]
    found = corners(pb.moveaxis(x, 1, -1), (images[:, None, None, None, None],), axes)
    if mode == "avg":
        y = pb.sum(pb.where(used[..., None], reduce(pb.add, found), 0), axis=(2, 4)) / terms
    else:  # ONNX takes the largest weighted corner, not the largest interpolated value
        y = pb.max(pb.where(used[..., None], reduce(pb.maximum, found), -pb.inf), axis=(2, 4))
        y = pb.where(pb.any(used, axis=(2, 4))[..., None], y, 0)
    return pb.astype(pb.moveaxis(y, -1, 1), x.dtype)
