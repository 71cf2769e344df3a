"""Interpolation as a weighted sum of neighbouring cells."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import pullback as pb
from pullback._support.dtypes import INEXACT
from pullback._tensor.tensor import Tensor

Taps: TypeAlias = list[tuple[Tensor, Tensor]]  # cells along one axis, with their weights


def linear_taps(at: Tensor, low: Tensor | None = None) -> Taps:
    low = pb.floor(at) if low is None else low
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def corners(
    x: Tensor, leading: tuple[Tensor, ...], axes: list[Taps], fill: Any = 0
) -> Iterator[Tensor]:
    """Each weighted term of an interpolation. `x` has its channels last, and `fill` around it.

    `leading` indexes the axes of `x` that come before the image's.
    """
    for taps in itertools.product(*axes):
        weight, is_inside, places = pb.ones((), x.dtype), pb.asarray(True), []
        for (cell, share), length in zip(taps, x.shape[len(leading) :], strict=False):
            weight, is_inside = weight * share, is_inside & (cell >= 0) & (cell < length)
            # Below AVX-512, only the narrow type converts in vectors.
            narrow = type(length) is int and length < 2**31 and cell.dtype in INEXACT
            places.append(pb.clip(pb.astype(cell, pb.int32 if narrow else pb.int64), 0, length - 1))
        # A weight of 0 would not keep out a NaN at the edge.
        yield pb.where(is_inside[..., None], x[(*leading, *places)], fill) * weight[..., None]
