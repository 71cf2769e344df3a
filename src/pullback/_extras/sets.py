"""Operations on sets of values. The sizes of their results depend on data."""

from typing import Any

import pullback as pb
from pullback._extras.operands import promote
from pullback._tensor.conversion import convert_sequence
from pullback._tensor.tensor import Tensor


def union1d(x1: Any, x2: Any, /) -> Tensor:
    """The sorted unique values that are in either."""
    values: Tensor = pb.unique(pb.concat(promote("union1d", x1, x2), None))
    return values


def intersect1d(x1: Any, x2: Any, /, assume_unique: bool = False) -> Tensor:
    """The sorted unique values that are in both. `assume_unique` skips the search for repeats.

    >>> pb.intersect1d([3, 1, 3], [3, 4]).tolist()
    [3]
    """
    first, second = promote("intersect1d", x1, x2)
    values: Tensor = pb.sort(first, None) if assume_unique else pb.unique(first)
    return values[pb.isin(values, second)]


def setdiff1d(x1: Any, x2: Any, /, assume_unique: bool = False) -> Tensor:
    """The unique values of `x1` that are not in `x2`: sorted, unless `assume_unique`."""
    x1 = convert_sequence(x1, x2)
    values: Tensor = pb.ravel(x1) if assume_unique else pb.unique(x1)
    return values[pb.isin(values, x2, invert=True)]
