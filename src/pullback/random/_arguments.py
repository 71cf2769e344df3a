"""Checking the shape, type and parameters of a draw."""

import math
from collections.abc import Sequence
from typing import Any

from pullback._array.arguments import (
    check_kind,
    dtype_or,
    peek_type,
    require_early,
    valid_shape,
)
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import cast
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType
from pullback._tensor.conversion import default_dtype, node_of, promote_operands
from pullback._tensor.tensor import Tensor, wrap

ShapeLike = int | Sequence[int]


def draw_shape(operation: str, shape: Any, *parameters: Shape) -> Shape:
    """The shape of a draw, which its parameters broadcast to. None takes theirs."""
    if shape is None:
        return broadcast_shapes(operation, *parameters)
    sizes = valid_shape(operation, shape)
    if broadcast_shapes(operation, sizes, *parameters) != sizes:
        listed = " and ".join(map(str, parameters))
        raise ValueError(f"{operation}: parameters of shape {listed} do not broadcast to {sizes}")
    return sizes


def draw_type(operation: str, dtype: Any, kinds: str) -> DType:
    found = dtype_or(dtype, default_dtype(kinds[0]))
    if KIND[found] not in kinds:
        raise TypeError(f"{operation}: cannot draw {found}")
    return found


def real_result_type(operation: str, dtype: Any, *parameters: Any) -> DType:
    """The floating type that was asked for, or else that of the parameters."""
    if dtype is not None:
        return draw_type(operation, dtype, "f")
    return check_kind(operation, promote_operands(*parameters, inexact=True)[0], "f").dtype


def real_parameter(operation: str, x: Any, dtype: DType | None = None) -> Tensor:
    """A parameter as a floating tensor of at least 32 bits, after rounding it to `dtype`."""
    own = check_kind(operation, peek_type(x), "biuf").dtype
    dtype = dtype or (own if KIND[own] == "f" else default_dtype("f"))
    return wrap(cast(node_of(x, dtype), dtypes.accumulator_type(dtype)))


def positive_parameter(operation: str, name: str, x: Any) -> Tensor:
    """A parameter in float64, which must be positive and finite."""
    x = real_parameter(operation, x, dtypes.float64)
    return require_early(
        (x > 0) & (x < math.inf), x, f"{operation}: {name} must be positive and finite"
    )
