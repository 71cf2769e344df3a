"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5).

The constants and safeguards are those that PyTorch uses, so that both take the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pullback._support.dtypes import Array

DECREASE, CURVATURE = 1e-4, 0.9


class Point(NamedTuple):
    """The loss at a distance `t` along the line, with its slope there and its whole gradient."""

    t: float
    loss: float
    slope: float
    gradient: Array


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, t: float, tries: int, finest: float
) -> Point:
    """The best point found from `t` on, in `tries` more probes, down to intervals of `finest`."""

    def too_high(point: Point) -> bool:  # as is a NaN, beyond the function's domain
        return not point.loss <= start.loss + DECREASE * point.t * start.slope

    def flat(point: Point) -> bool:
        return abs(point.slope) <= -CURVATURE * start.slope

    # Go further and further, until two points have an acceptable one between them.
    last, point, used = start, probe(t), 0
    while used < tries:
        if too_high(point) or (used > 1 and point.loss >= last.loss):
            break
        if flat(point):
            return point
        if point.slope >= 0:
            break
        further = _minimum(last, point, point.t + (point.t - last.t) / 100, 10 * point.t)
        last, point, used = point, probe(further), used + 1
    else:
        last = start

    best, other = _sort_by_loss(last, point)
    stalled = False
    for _ in range(used, tries):
        left, right = sorted((best.t, other.t))
        if right - left < finest:
            break
        t, margin = _minimum(best, other, left, right), (right - left) / 10
        # A point close to an end narrows little, so that is allowed only once in a row.
        close = min(t - left, right - t) < margin
        if close and (stalled or t in (left, right)):
            t, close = min(max(t, left + margin), right - margin), False
        stalled, point = close, probe(t)
        if too_high(point) or point.loss >= best.loss:
            best, other = _sort_by_loss(best, point)
        elif flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
    return best


def _sort_by_loss(a: Point, b: Point) -> tuple[Point, Point]:
    return (b, a) if b.loss < a.loss else (a, b)


def _minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Where the cubic through two points is least, within bounds; or else the middle of those."""
    a, b = sorted((a, b), key=lambda point: point.t)
    with np.errstate(all="ignore"):
        width = np.float64(b.t - a.t)
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = np.sqrt(bend * bend - a.slope * b.slope)
        t = float(b.t - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    return (low + high) / 2 if math.isnan(t) else min(max(t, low), high)
