"""Casts, also to the types that tensors lack."""

from typing import Any, Literal

import ml_dtypes
import numpy as np

import pullback as pb
from pullback._primitives.arithmetic import bitcast
from pullback._support.dtypes import KIND, DType
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.onnx._registry import Flag, Type, Unread, lowers
from pullback.onnx._values import holder, tensor, typed

Rounding = Literal["up", "down", "nearest"]


def integer_range(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


def _binade(x: Tensor, lowest: int, highest: int) -> Tensor:
    """The power of two at or below `x`, with an exponent in this range."""
    powers = pb.asarray(np.ldexp(1.0, np.arange(lowest, highest + 1)))
    return powers[pb.maximum(pb.searchsorted(powers, x, side="right") - 1, 0)]


def _power_of_two(x: Tensor, saturate: int, mode: str) -> Tensor:
    """float8e8m0, which has an exponent and nothing else."""
    low = _binade(x, -127, 127)
    y = pb.where({"up": x > low, "down": False, "nearest": x >= 1.5 * low}[mode], 2 * low, low)
    is_inside = (x >= 2.0**-127) & (x <= 2.0**127)
    return pb.where(pb.isnan(x) | ~(is_inside | bool(saturate)), pb.nan, pb.minimum(y, 2.0**127))


def _narrow_float(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    spacing = _binade(pb.abs(x), info.minexp, info.maxexp) * float(info.eps)
    y, largest = pb.round(x / spacing) * spacing, float(info.max)
    # What the type itself makes of these values: it may have no infinity, NaN or negative zero.
    beyond, nan, zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(float).tolist()
    y = pb.where(pb.abs(y) > largest, pb.sign(y) * (largest if saturate else beyond), y)
    y = pb.where(pb.isnan(x), nan, y)
    return y if np.signbit(zero) else pb.where(y == 0, 0, y)


@lowers("Cast")
def cast(x: Tensor, *, to: Type, saturate: Flag = 1, round_mode: Rounding = "up") -> Any:
    if to in KIND:
        return pb.astype(x, to, copy=False)
    if KIND[holder(to)] != "f":
        low, high = integer_range(to)
        y = (pb.astype(x, pb.int64) - low) % (high - low + 1) + low
    elif to.name == "float8_e8m0fnu":
        y = _power_of_two(pb.abs(pb.astype(x, pb.float64)), saturate, round_mode)
    else:
        y = _narrow_float(pb.astype(x, pb.float64), to, saturate)
    return typed(pb.astype(y, holder(to)), to)


@lowers("CastLike")
def cast_like(x: Tensor, like: Unread, *, saturate: Flag = 1, round_mode: Rounding = "up") -> Any:
    return cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@lowers("BitCast")
def bit_cast(x: Unread, *, to: Type) -> Tensor:
    if {KIND.get(x.dtype), KIND.get(to)} & {None, "c"} or x.dtype.itemsize != to.itemsize:
        raise NotImplementedError(f"the bits of {x.dtype} cannot be taken as {to}")
    bits = pb.astype(tensor(x), pb.uint8) if KIND[x.dtype] == "b" else tensor(x)
    return bits != 0 if KIND[to] == "b" else wrap(bitcast(read(bits), to))
