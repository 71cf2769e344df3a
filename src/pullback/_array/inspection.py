"""Questions about types, and about the library itself."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from pullback._primitives.views import MAX_AXES
from pullback._runtime.execute import present
from pullback._support import dtypes
from pullback._support.dtypes import HALF, KIND, DType, canonical
from pullback._support.options import options
from pullback._tensor.conversion import SCALAR_KIND, default_dtype, with_scalar
from pullback._tensor.placement import parse_device
from pullback._tensor.tensor import Tensor

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype_of(x: Any) -> DType:
    return canonical(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a type, a name such as "real floating", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return canonical(dtype) is canonical(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: there is no kind {kind!r}; the kinds are {list(_KINDS)}")
    return KIND[canonical(dtype)] in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type of an operation on these tensors, types and Python numbers.

    >>> pb.result_type(pb.int64, pb.float16, 2.5)
    dtype('float16')
    """
    typed = [_dtype_of(x) for x in arrays_and_dtypes if type(x) not in SCALAR_KIND]
    dtype = reduce(dtypes.promote, typed) if typed else None
    for x in arrays_and_dtypes:
        if kind := SCALAR_KIND.get(type(x)):
            dtype = with_scalar(dtype, kind)
    if dtype is None:
        raise ValueError("result_type: needs at least one argument")
    return dtype


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether NumPy counts the conversion as safe."""
    return bool(np.can_cast(_dtype_of(from_), canonical(to)))


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating type, or of a tensor's, as Python numbers."""
    dtype = dtypes.real_of(_dtype_of(type))
    if KIND[dtype] != "f":
        raise ValueError(f"finfo: {dtype} is not a floating type")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    limits = ("eps", "max", "min", "smallest_normal", "smallest_subnormal", "tiny")
    return FloatInfo(info.bits, dtype=dtype, **{n: float(getattr(info, n)) for n in limits})


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer type, or of a tensor's."""
    dtype = _dtype_of(type)
    if KIND[dtype] not in "iu":
        raise ValueError(f"iinfo: {dtype} is not an integer type")
    low, high = dtypes.extremes(dtype)
    return IntegerInfo(8 * dtype.itemsize, high, low, dtype)


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MAX_AXES,
        }

    def default_device(self) -> str:
        return options.device

    def devices(self) -> tuple[str, ...]:
        return present()

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        parse_device("default_dtypes", device)
        kinds = {"real floating": "f", "complex floating": "c", "integral": "i", "indexing": "i"}
        return {name: default_dtype(kind) for name, kind in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        parse_device("dtypes", device)
        standard = (dtype for dtype in KIND if dtype not in HALF)  # it forbids listing others
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:  # noqa: N807
    """The Array API standard's view of the devices, types and capabilities."""
    return Info()
