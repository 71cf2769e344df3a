"""Boxes `(x1, y1, x2, y2)`: their overlaps, and non-maximum suppression, as in torchvision."""

from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._array.arguments import size_of
from pullback._ir.sizes import Dim, at_most
from pullback._tensor.tensor import Tensor
from pullback.nn._operands import floats


def _iou(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """Each box is its four coordinates, which broadcast."""
    width, height = (
        pb.maximum(pb.minimum(a[at + 2], b[at + 2]) - pb.maximum(a[at], b[at]), 0) for at in (0, 1)
    )
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (first + second - width * height)


def box_iou(boxes1: Any, boxes2: Any, /) -> Tensor:
    """The intersection over union of each pair of boxes `(x1, y1, x2, y2)`.

    The shapes `(..., n, 4)` and `(..., m, 4)` give `(..., n, m)`. Two boxes with no area give NaN.

    >>> nn.box_iou([[0, 0, 2, 2]], [[0, 0, 2, 1], [5, 5, 6, 6]]).tolist()
    [[0.5, 0.0]]
    """
    (a, b), dtype = floats("box_iou", boxes1, boxes2)
    if any(x.ndim < 2 or x.shape[-1] != 4 for x in (a, b)):
        raise ValueError(f"box_iou: the boxes {a.shape} and {b.shape} are not both (..., n, 4)")
    pairs = pb.unstack(a[..., :, None, :], axis=-1), pb.unstack(b[..., None, :, :], axis=-1)
    return pb.astype(_iou(*pairs), dtype)


def nms(
    boxes: Any, scores: Any, iou_threshold: Any, *, score_threshold: Any = None, size: Any = None
) -> Tensor:
    """Non-maximum suppression: drop each box that overlaps a better one.

    Args:
        boxes: `(n, 4)`, each as `(x1, y1, x2, y2)`.
        scores: `(n,)`. Of equal scores, the first is better.
        iou_threshold: A box is dropped if its `box_iou` with a better one that was kept is above
            this.
        score_threshold: A box is dropped if its score is not above this.
        size: Stop at this many boxes, and pad with -1. `vmap` needs it.

    Returns:
        The indices of the boxes that are kept, from the best score down.

    >>> boxes = pb.asarray([[0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]])
    >>> nn.nms(boxes, pb.asarray([0.5, 0.9, 0.1]), 0.5).tolist()
    [1, 2]
    """
    boxes, scores, threshold, size = _check("nms", boxes, scores, iou_threshold, size)
    floor = (
        None
        if score_threshold is None
        else pb.asarray(score_threshold, pb.result_type(scores, score_threshold))
    )
    kept: Tensor = _nms(boxes, scores, threshold, floor, size)
    return kept


@pb.jit  # so that calls outside `jit` do not each trace the loop
def _nms(
    boxes: Tensor, scores: Tensor, threshold: Tensor, floor: Tensor | None, size: Dim | None
) -> Tensor:
    stop: Any = boxes.shape[0]
    if floor is not None:
        scores, stop = pb.where(scores > floor, scores, floor), pb.sum(scores > floor)
    order = pb.argsort(scores, descending=True)
    return _list_kept(order, _suppress(boxes[order], None, threshold, stop, size), size)


def batched_nms(
    boxes: Any, scores: Any, idxs: Any, iou_threshold: Any, *, size: Any = None
) -> Tensor:
    """`nms` within each class. `idxs` has the class of each box, and classes never meet.

    >>> boxes = pb.asarray([[0, 0, 4, 4], [0, 0, 4, 5], [0, 0, 5, 4]])
    >>> nn.batched_nms(boxes, pb.asarray([0.5, 0.9, 0.1]), pb.asarray([0, 0, 1]), 0.5).tolist()
    [1, 2]
    """
    boxes, scores, threshold, size = _check("batched_nms", boxes, scores, iou_threshold, size)
    if (labels := pb.asarray(idxs).detach()).shape != scores.shape:
        raise ValueError(f"batched_nms: idxs {labels.shape} do not fit the boxes {boxes.shape}")
    kept: Tensor = _batched_nms(boxes, scores, labels, threshold, size)
    return kept


@pb.jit
def _batched_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: Tensor, size: Dim | None
) -> Tensor:
    order, count = pb.argsort(scores, descending=True), boxes.shape[0]
    boxes, labels = boxes[order], labels[order]
    if size is not None or count == 0:
        return _list_kept(order, _suppress(boxes, labels, threshold, count, size), size)
    # With each class in one run, a box need only be compared with the run that follows it.
    runs = pb.argsort(labels)
    boxes, labels = boxes[runs], labels[runs]
    places = pb.arange(count)
    longest = pb.max(pb.append(pb.searchsorted(labels, labels, side="right") - places, 0))
    kept = _suppress(boxes, labels, threshold, count, None, size_of("batched_nms", longest))
    return _list_kept(order, pb.zeros_like(kept).at[runs].set(kept), None)


def _check(name: str, boxes: Any, scores: Any, threshold: Any, size: Any) -> tuple[Any, ...]:
    ((boxes,), _), scores = floats(name, boxes), pb.asarray(scores)
    if scores.ndim != 1 or boxes.shape != (*scores.shape, 4):
        raise ValueError(
            f"{name}: the boxes {boxes.shape} and scores {scores.shape} are not (n, 4) and (n,)"
        )
    if (threshold := pb.asarray(threshold, boxes.dtype)).shape:
        raise ValueError(f"{name}: iou_threshold must be one number, not {threshold.shape}")
    if size is not None and at_most(0, size := size_of(name, size), likely=True) is False:
        raise ValueError(f"{name}: size={size} is negative")
    return boxes.detach(), scores.detach(), threshold.detach(), size


def _suppress(
    boxes: Tensor,
    labels: Tensor | None,
    threshold: Tensor,
    stop: Any,
    most: Dim | None,
    width: Dim | None = None,
) -> Tensor:
    """Which of the sorted boxes before `stop` are kept, up to `most` of them.

    Each turn of one native loop keeps a box and compares it with all the others at once, or with
    the next `width`, which must reach the end of its class.
    """
    count = boxes.shape[0]
    if count == 0:
        return pb.zeros(0, pb.bool)
    columns = [pb.copy(column) for column in pb.unstack(boxes, axis=1)]
    span = count if width is None else width

    def keep(state: tuple[Any, Any, Tensor]) -> tuple[Any, Any, Tensor]:
        best, found, left = state
        start = 0 if width is None else pb.minimum(best, count - width)

        def window(x: Tensor) -> Tensor:
            return x if width is None else x[start + pb.arange(width)]

        places = start + pb.arange(span)
        is_near = _iou([x[best] for x in columns], list(map(window, columns))) > threshold
        if labels is not None:
            is_near = is_near & (window(labels) == labels[best])
        rest = window(left) & ~(is_near & (places > best))
        following = pb.min(pb.where(rest & (places > best), places, start + span))
        return following, found + 1, rest if width is None else left.at[places].set(rest)

    def goes_on(state: tuple[Any, Any, Tensor]) -> Any:
        return (state[0] < stop) & (state[1] < (count if most is None else most))

    zero = pb.zeros((), pb.int64)
    end, _, left = pb.while_loop(goes_on, keep, (zero, zero, pb.ones(count, pb.bool)))
    kept: Tensor = left & (pb.arange(count) < pb.minimum(end, stop))
    return kept


def _list_kept(order: Tensor, kept: Tensor, size: Dim | None) -> Tensor:
    if size is None:
        return order[kept]
    places = pb.where(kept, pb.cumsum(kept) - 1, size)
    return pb.full(size + 1, -1, pb.int64).at[places].set(order)[:size]
