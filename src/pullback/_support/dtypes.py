"""The element types, which are NumPy's own dtype objects, and how they combine."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from pullback._support.hints.table import explain

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

# NumPy's kind letters. Ask this table, not `dtype.kind`, which does not call bfloat16 a float.
KIND: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys((int8, int16, int32, int64), "i"),
    **dict.fromkeys((uint8, uint16, uint32, uint64), "u"),
    **dict.fromkeys((float16, bfloat16, float32, float64), "f"),
    **dict.fromkeys((complex64, complex128), "c"),
}
RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
HALF = frozenset((float16, bfloat16))
INEXACT = frozenset(dtype for dtype, kind in KIND.items() if kind in "fc")

_CANONICAL = {dtype: dtype for dtype in KIND}
_BFLOAT16_STATE: Any = bfloat16.__reduce__()[2]  # it ends with the flags


def canonical(dtype: Any) -> DType:
    """The one object that stands for `dtype`, so that types can be compared with `is`."""
    try:
        given = np.dtype(dtype)
    except TypeError:
        if type(dtype) is bool:  # PyTorch has `keepdim` in its place
            raise TypeError(explain(f"{dtype} is not a data type", "sum()")) from None
        raise
    if given.type is bfloat16.type and given.flags != _BFLOAT16_STATE[-1]:
        # A pickle from another release of ml_dtypes has other flags, and so another hash. Older
        # NumPy even writes them into the shared object, which every table then loses.
        if given is bfloat16:
            bfloat16.__setstate__(_BFLOAT16_STATE)
        return bfloat16
    found = _CANONICAL.get(given if given.isnative else given.newbyteorder("="))
    if found is None:
        raise TypeError(f"tensors cannot hold {given}; the types are {', '.join(map(str, KIND))}")
    return found


@cache
def promote(a: DType, b: DType) -> DType:
    """The type of an operation on tensors of types `a` and `b`."""
    low, high = sorted((a, b), key=lambda dtype: RANK[KIND[dtype]])
    if a is b or (high in INEXACT and low not in INEXACT):
        return high
    return canonical(np.promote_types(accumulator_type(a), accumulator_type(b)))


def accumulator_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is carried out in."""
    return float32 if dtype in HALF else dtype


def real_of(dtype: DType) -> DType:
    """The type of the real part."""
    return float32 if dtype is complex64 else float64 if dtype is complex128 else dtype


def complex_of(dtype: DType) -> DType:
    """The narrowest complex type that holds the floating type `dtype`."""
    return complex128 if real_of(dtype) is float64 else complex64


def unsigned_of(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return canonical(f"u{dtype.itemsize}")


def signed_of(dtype: DType) -> DType:
    """The signed integer type of the same width."""
    return canonical(f"i{dtype.itemsize}")


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and highest values of a real type."""
    if KIND[dtype] in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype is bool_ else (-np.inf, np.inf)


def part_count(dtype: DType) -> int:
    return 2 if KIND[dtype] == "c" else 1


def working_type(dtype: DType) -> DType:
    """The type of each part, in a kernel."""
    return accumulator_type(real_of(dtype))


def stored_type(dtype: DType) -> DType:
    """The type of each part, in memory."""
    return uint16 if dtype in HALF else real_of(dtype)
