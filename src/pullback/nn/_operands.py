"""What layers and functions share: checks, the types that they compute in, and new parameters."""

from typing import Any

import numpy as np

import pullback as pb
from pullback._array.arguments import check_kind, shape_of
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import cast, mul_no_nan
from pullback._primitives.indexing import check_index
from pullback._support.dtypes import INEXACT, KIND, DType, accumulator_type
from pullback._tensor.autocast import raise_type
from pullback._tensor.conversion import promote_operands
from pullback._tensor.parameter import Parameter
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap


def floats(operation: str, *operands: Any) -> tuple[list[Any], DType]:
    """The operands as real tensors of at least float32, and the result's type. None stays."""
    nodes = promote_operands(*(x for x in operands if x is not None), inexact=True)
    dtype = check_kind(operation, nodes[0], "f").dtype
    wide = (wrap(cast(node, accumulator_type(dtype))) for node in nodes)
    return [None if x is None else next(wide) for x in operands], dtype


def precise_floats(operation: str, *operands: Any) -> tuple[list[Any], DType]:
    """`floats`, for an operation that gives at least float32 under `autocast`."""
    tensors, dtype = floats(operation, *operands)
    return tensors, raise_type(dtype)


def check_paired(operation: str, *shapes: Shape) -> None:
    """Operands may broadcast to the shape of one of them, but a column does not meet a row."""
    if (shape := broadcast_shapes(operation, *shapes)) not in shapes:
        raise ValueError(
            f"{operation}: the shapes {' and '.join(map(str, shapes))} would broadcast to {shape}, "
            "which compares all pairs. Reshape them to match, or use pb.broadcast_arrays if you "
            "mean that."
        )


def multiply_no_nan(weight: Any, x: Any) -> Tensor:
    """`weight * x`, which is 0 where either is, even if the other is infinite or NaN."""
    return wrap(mul_no_nan(*promote_operands(weight, x)))


def deliver(operation: str, x: Any, result: Tensor, inplace: bool) -> Tensor:
    """`result`, or if `inplace` the input `x`, to which it is written."""
    if not inplace:
        return result
    if not isinstance(x, Tensor | np.ndarray):
        raise TypeError(f"{operation}: inplace=True needs a tensor, not a {type(x).__name__}")
    if x.dtype != result.dtype:
        raise TypeError(
            f"{operation}: inplace=True cannot write {result.dtype} to an input of {x.dtype}; "
            "convert the input first, or leave inplace out"
        )
    x[...] = result
    return x if isinstance(x, Tensor) else result


def parameter(layer: Any, shape: Any, device: Any, dtype: Any, fill: float = 0.0) -> Parameter:
    """A new parameter for `layer`, from the sizes, device and type that its user gave."""
    name = type(layer).__name__
    sizes = shape_of(name, shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"{name}: sizes cannot be negative: {sizes}")
    value = pb.full(sizes, float(fill), dtype=dtype, device=device)
    if value.dtype not in INEXACT:
        raise TypeError(f"{name}: parameters must be floating, not {value.dtype}")
    return Parameter(value)


def check_fraction(operation: str, what: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{operation}: {what}={value} is not from 0 to 1")


def integers(operation: str, what: str, x: Any) -> Tensor:
    if KIND[(given := pb.asarray(x)).dtype] not in "iu":
        raise TypeError(f"{operation}: {what} must be integers, not {given.dtype}")
    return given


def below(count: Any, indices: Tensor) -> Tensor:
    """`indices`, which raise unless they are from 0 to `count - 1`."""
    return wrap(check_index(read(indices), count, False))
