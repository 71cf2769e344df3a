"""What flows along a graph's edges.

A value is a tensor; a NumPy array, for a constant; `Symbolic`, for a shape that holds symbolic
sizes; `Narrow`, for a type that tensors lack; a list, for a sequence; or None, for an empty
optional. A tensor that is computed from constants alone can be read while a function is traced.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

import pullback as pb
from pullback._array.arguments import tensor_size
from pullback._ir.node import SMOOTH
from pullback._ir.sizes import Dim, Shape, Size
from pullback._support.dtypes import KIND, Array, DType, canonical
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, has_value

SMALL = 256  # elements; a larger tensor is never taken for a shape


class Ratio(NamedTuple):
    """A symbolic size as a float, over a positive int."""

    top: Dim
    bottom: int


class Symbolic:
    """A small array whose elements are numbers, sizes, `Ratio`s or traced scalars."""

    def __init__(self, items: Sequence[Any], shape: Shape, dtype: DType) -> None:
        self.items, self.shape, self.dtype = list(items), shape, dtype


class Narrow(NamedTuple):
    """Numbers of a type of 8 bits or fewer, such as float8 or int4, held in a wider one."""

    values: Any
    dtype: DType


def element_type(code: int) -> DType:
    if code in (TensorProto.STRING, TensorProto.UNDEFINED) or code not in _CODES:
        name = TensorProto.DataType.Name(code).lower() if code in _CODES else code
        raise NotImplementedError(f"the element type {name}")
    dtype: DType = helper.tensor_dtype_to_np_dtype(code)
    return canonical(dtype) if dtype in KIND else dtype


_CODES = frozenset(TensorProto.DataType.values())


def holder(dtype: DType) -> DType:
    """The type of the tensors that hold numbers of this type."""
    if dtype in KIND:
        return canonical(dtype)
    return {"i": pb.int8, "u": pb.uint8, "f": pb.float32}[dtype.name[0]]


def typed(values: Any, dtype: DType) -> Any:
    return values if dtype in KIND else Narrow(values, dtype)


def constant(array: Array) -> Any:
    return typed(np.require(array, holder(array.dtype), ["C", "A"]), array.dtype)


def assembled(items: Sequence[Any], shape: Shape, dtype: DType) -> Any:
    """A constant, if the items are all numbers."""
    if any(isinstance(item, Size | Ratio | Tensor) for item in items):
        return Symbolic(items, shape, dtype)
    return np.array(items).astype(dtype).reshape(shape)


def _scalar(item: Any, dtype: DType) -> Tensor:
    if isinstance(item, Ratio):
        return pb.asarray(item.top, dtype) / item.bottom
    return pb.asarray(item, dtype)


def tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Symbolic):
        return pb.reshape(pb.stack([_scalar(x, value.dtype) for x in value.items]), value.shape)
    if isinstance(value, Narrow):
        return tensor(value.values)
    if isinstance(value, float):  # an attribute that later opsets made an input
        return pb.asarray(value, pb.float32)
    if not isinstance(value, np.ndarray):
        given = "an empty optional" if value is None else "a sequence"
        raise TypeError(f"expected a tensor, not {given}")
    if value.size == 1:  # as a number, it is seen by the compiler's rules
        return pb.full(value.shape, value.item(), value.dtype)
    return pb.asarray(value, copy=False)


def tensors(value: Any) -> Any:
    """`tensor`, through sequences and optionals."""
    if isinstance(value, list):
        return [tensors(item) for item in value]
    return None if value is None else tensor(value)


def shape_of(value: Any) -> Shape:
    return value.shape if isinstance(value, np.ndarray | Symbolic) else tensor(value).shape


def is_small(value: Any) -> bool:
    if not isinstance(value, Tensor | np.ndarray | Symbolic):
        return False
    return Size not in map(type, value.shape) and math.prod(value.shape) <= SMALL


def is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and not has_value(value)


def frozen(value: Any) -> Any:
    """A small tensor as a constant, if it is one, so that it is still known in an inner trace."""
    is_plain = isinstance(value, Tensor) and is_small(value) and not read(value).flags
    return np.asarray(value) if is_plain else value


def items(value: Any) -> list[Any]:
    """The elements of a value or an attribute: numbers, as far as they are known."""
    if isinstance(value, Symbolic):
        return list(value.items)
    if is_traced(value):
        return list(pb.unstack(pb.ravel(value)))
    found: list[Any] = np.ravel(value.detach() if isinstance(value, Tensor) else value).tolist()
    return found


def numbers(value: Any) -> list[Any]:
    """The elements of a setting, such as a list of axes, that cannot wait for the data."""
    if isinstance(value, Tensor) and read(value).flags & SMOOTH:
        raise TypeError(
            "this setting has no derivative, but it depends on what is being differentiated. "
            "If it is an input, pass it through pb.stop_gradient"
        )
    found = items(value)
    if any(isinstance(item, Tensor | Ratio) for item in found):
        raise TypeError(
            "this setting has to be known while the model is traced, but it depends on traced "
            "data. If it is an input, close over a NumPy array for it, or run without jit"
        )
    return [item.__index__() if type(item) is Size else item for item in found]


def measured(item: Any) -> Dim:
    """A size. One that is traced is found when the program runs."""
    if isinstance(item, Ratio):
        return item.top // item.bottom
    if isinstance(item, Tensor):
        return tensor_size("onnx", read(pb.astype(item, pb.int64)))
    return item if type(item) is Size else int(item)


def sizes(value: Any) -> list[Dim]:
    return [measured(item) for item in items(value)]
