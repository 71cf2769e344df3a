"""Master weights: float32 copies of half-precision parameters, in which small steps add up."""

from pullback._support.dtypes import accumulator_type
from pullback._support.pickling import pickles_as
from pullback._tensor.tensor import Tensor


@pickles_as("pullback.optim.Master")
class Master(Tensor):
    """A master weight. It counts only where it rounds to its parameter, so zero is a safe start."""

    __slots__ = ()
    _optional = True


def is_half(x: Tensor) -> bool:
    return accumulator_type(x.dtype) is not x.dtype
