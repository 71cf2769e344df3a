"""Quantised tensors, and their products."""

from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of
from pullback._support.dtypes import KIND, DType
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import along
from pullback.onnx._operators.casts import cast, integer_range
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.layers import by_channel
from pullback.onnx._operators.reductions import matmul
from pullback.onnx._operators.windows import AutoPad, Ints, conv
from pullback.onnx._registry import Fixed, Flag, Type, Unread, lowers
from pullback.onnx._values import holder, tensor, typed


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, for the whole tensor, an axis or blocks, ready to broadcast."""
    if values.size == 1:
        return pb.reshape(values, ())
    axis = axis_of("quantization", axis, x.shape)
    if block_size:
        return along(pb.repeat(values, block_size, axis), axis, slice(x.shape[axis]))
    return pb.reshape(values, (x.shape[axis], *[1] * (x.ndim - 1 - axis)))


def _quantized(x: Tensor, zero: Any, dtype: DType, saturate: Flag = 1) -> Any:
    if KIND[holder(dtype)] == "f":
        return cast(pb.where(zero == 0, x, x + zero), to=dtype, saturate=saturate)
    y = pb.clip(wide(pb.round(x)) + zero, *integer_range(dtype))
    return typed(pb.astype(y, holder(dtype)), dtype)


@lowers("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Fixed,
    zero: Unread = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Type | None = None,
    precision: Type | None = None,
    saturate: Flag = 1,
) -> Any:
    dtype = zero.dtype if zero is not None else pb.uint8 if output_dtype is None else output_dtype
    if precision is None:
        precision = scale.dtype if KIND[scale.dtype] == "f" else pb.float64
    y = pb.astype(x, precision) / pb.astype(_spread(scale, x, axis, block_size), precision)
    shift = 0 if zero is None else _spread(tensor(zero), x, axis, block_size)
    return _quantized(y, shift, dtype, saturate)


@lowers("DequantizeLinear")
def dequantize_linear(
    x: Fixed,
    scale: Fixed,
    zero: Fixed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Type | None = None,
) -> Tensor:
    y = pb.astype(x, pb.float32)
    if zero is not None:
        y = y - _spread(zero, x, axis, block_size)
    y = y * _spread(scale, x, axis, block_size)
    return pb.astype(y, scale.dtype if output_dtype is None else output_dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, ...]:
    low, high = pb.minimum(pb.min(x), 0), pb.maximum(pb.max(x), 0)
    scale = pb.where(high == low, 1, (high - low) / 255)
    zero = _quantized(-low / scale, 0, pb.uint8)
    return _quantized(x / scale, zero, pb.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    dtype = pb.float32 if KIND[x.dtype] == "f" else pb.int32
    return pb.astype(x, dtype) if zero is None else pb.astype(x, dtype) - pb.astype(zero, dtype)


def _by_row(values: Any) -> Any:
    return (
        values[:, None] if values is not None and values.ndim == 1 and values.size > 1 else values
    )


@lowers("MatMulInteger")
def matmul_integer(
    a: Fixed, b: Fixed, a_zero: Fixed | None = None, b_zero: Fixed | None = None
) -> Tensor:
    if "f" in (KIND[a.dtype], KIND[b.dtype]):
        return matmul(_centred(a, _by_row(a_zero)), _centred(b, b_zero))
    # The operands stay bytes, so the zero points are taken off afterwards.
    a, b = pb.astype(a, pb.int32), pb.astype(b, pb.int32)
    y, by_row = matmul(a, b), a.ndim > 1 and b.ndim > 1
    if a_zero is not None:
        columns = pb.sum(b, axis=-min(b.ndim, 2), keepdims=by_row, dtype=pb.int32)
        y = y - _centred(_by_row(a_zero), None) * columns
    if b_zero is not None:
        rows = pb.sum(_centred(a, _by_row(a_zero)), axis=-1, keepdims=b.ndim > 1, dtype=pb.int32)
        y = y - rows * _centred(b_zero, None)
    return y


@lowers("QLinearMatMul")
def qlinear_matmul(
    a: Fixed,
    a_scale: Fixed,
    a_zero: Fixed,
    b: Fixed,
    b_scale: Fixed,
    b_zero: Fixed,
    scale: Fixed,
    zero: Unread,
) -> Any:
    factor = wide(_by_row(a_scale)) * wide(b_scale) / wide(_by_row(scale))
    y = matmul_integer(a, b, a_zero, b_zero) * factor
    return _quantized(y, _by_row(tensor(zero)), zero.dtype)


@lowers("ConvInteger")
def conv_integer(
    x: Fixed,
    w: Fixed,
    x_zero: Fixed | None = None,
    w_zero: Fixed | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    w = _centred(w, None if w_zero is None else _spread(w_zero, w, 0, 0))
    y = conv(
        *(pb.astype(y, pb.float64) for y in (_centred(x, x_zero), w)),  # whose sums are exact
        auto_pad=auto_pad,
        group=group,
        dilations=dilations,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return pb.astype(y, pb.int32)


@lowers("QLinearConv")
def qlinear_conv(
    x: Fixed,
    x_scale: Fixed,
    x_zero: Fixed,
    w: Fixed,
    w_scale: Fixed,
    w_zero: Fixed,
    scale: Fixed,
    zero: Fixed,
    bias: Fixed | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    y = conv_integer(
        x,
        w,
        x_zero,
        w_zero,
        auto_pad=auto_pad,
        group=group,
        dilations=dilations,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y = y if bias is None else y + by_channel(bias, y)
    return _quantized(y * by_channel(x_scale * w_scale / scale, y), zero, zero.dtype)
