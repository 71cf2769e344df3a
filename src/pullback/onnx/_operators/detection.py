"""Boxes: suppressing those that overlap, and pooling what lies in them."""

from functools import reduce
from typing import Any, Literal

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.sampling import corners, linear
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
    count, overlap = (0 if x is None else pb.reshape(x, ()) for x in (most, most_overlap))

    def chosen(low: Tensor, high: Tensor, scores: Tensor) -> Any:
        """The boxes from best to worst, and which of those are kept."""
        order = pb.argsort(scores, descending=True)
        low, high, places = low[order], high[order], pb.arange(scores.shape[0])
        areas = pb.prod(high - low, axis=1)

        def pick(state: Any) -> Any:
            done, left, kept = state
            best = pb.argmax(left)
            sides = pb.minimum(high, high[best]) - pb.maximum(low, low[best])
            shared = pb.prod(pb.maximum(sides, 0), axis=1)
            is_near = shared / (areas + areas[best] - shared) > overlap
            return done + 1, left & ~is_near & (places != best), kept | (places == best)

        none = pb.zeros(scores.shape, pb.bool)
        left = ~none if least_score is None else scores[order] > pb.reshape(least_score, ())
        return order, pb.while_loop(lambda s: (s[0] < count) & pb.any(s[1]), pick, (0, left, none))[
            2
        ]

    if 0 in scores.shape:
        return pb.zeros((0, 3), pb.int64)
    each = pb.vmap(pb.vmap(chosen, in_axes=(None, None, 0)))
    order, kept = each(pb.minimum(first, second), pb.maximum(first, second), scores.detach())
    image, kind, place = pb.nonzero(kept)
    return pb.stack([image, kind, order[image, kind, place]], axis=1)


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
            [(c[place], (w * is_inside)[place]) for c, w in linear(pb.clip(at, 0, length - 1))]
        )
        used, terms = used & (steps < counts)[place], terms * pb.maximum(counts, 1)[..., None]
    found = corners(pb.moveaxis(x, 1, -1), (images[:, None, None, None, None],), axes)
    if mode == "avg":
        y = pb.sum(pb.where(used[..., None], reduce(pb.add, found), 0), axis=(2, 4)) / terms
    else:  # ONNX takes the largest weighted corner, not the largest interpolated value
        y = pb.max(pb.where(used[..., None], reduce(pb.maximum, found), -pb.inf), axis=(2, 4))
        y = pb.where(pb.any(used, axis=(2, 4))[..., None], y, 0)
    return pb.astype(pb.moveaxis(y, -1, 1), x.dtype)
