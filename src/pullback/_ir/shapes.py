"""Shapes of symbolic sizes: checking the user's, broadcasting, and strides."""

import math
import operator
from typing import Any

from pullback._ir.sizes import Dim, Shape, Size, names_in


def as_size(what: str, value: Any) -> Dim:
    """A size that the user gave."""
    if type(value := getattr(value, "symbolic", value)) is Size:
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if (size := operator.index(value)) < 0:
        raise ValueError(f"{what} must not be negative, but is {size}")
    return size


def depends_on_data(size: Dim) -> bool:
    return any(name.origin and name.assumed is None for name in names_in(size))


_UNKNOWN_SIZES = (
    "\nA size in angle brackets is found when the program runs, so it only matches one that was "
    "computed alike. Select with the same mask or bounds, or keep the shape with pb.where."
)


def broadcast_shapes(operation: str, *shapes: Shape) -> Shape:
    """NumPy's broadcasting. A symbolic size is never taken for 1."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(map(str, shapes))
                note = _UNKNOWN_SIZES * depends_on_data((size, result[axis]))
                raise ValueError(
                    f"{operation}: the shapes {listed} do not broadcast together{note}"
                )
    return tuple(result)


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
