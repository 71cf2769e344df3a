"""The fused operators that onnxruntime's optimiser and quantiser write into files.

They have no schema in the onnx package, so the defaults of their attributes stand here.
"""

import math
from typing import Any, Literal

import pullback as pb
from pullback import nn
from pullback._tensor.tensor import Tensor
from pullback.nn._normalization import standardize
from pullback.onnx._operators.attention import by_head
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
)
from pullback.onnx._operators.recurrent import Activations, Direction, make_recurrence
from pullback.onnx._operators.reductions import matmul
from pullback.onnx._registry import Fixed, Flag, lowers

DOMAIN = "com.microsoft."


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


lowers(DOMAIN + "QuantizeLinear")(quantize_linear)
lowers(DOMAIN + "DequantizeLinear")(dequantize_linear)


@lowers(DOMAIN + "Gelu", DOMAIN + "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(_plus(x, bias))


@lowers(DOMAIN + "FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(_plus(x, bias), "tanh")


@lowers(DOMAIN + "QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * nn.sigmoid(alpha * x)


@lowers(DOMAIN + "SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(wide(x) + skip, bias)
    y, mean, variance = standardize(total, (x.ndim - 1,), epsilon)
    y, total = (pb.astype(z, x.dtype) for z in (_plus(y * gain, shift), total))
    return y, mean, 1 / pb.sqrt(variance + epsilon), total


@lowers("SimplifiedLayerNormalization")  # onnxruntime puts this one in the standard's domain
def simplified_layer_normalization(
    x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, ...]:
    axes = tuple(range(x.ndim)[axis:])
    factor = 1 / pb.sqrt(pb.mean(pb.square(wide(x)), axes, keepdims=True) + epsilon)
    return pb.astype(x * factor * gain, gain.dtype), factor


@lowers(DOMAIN + "SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(wide(x) + skip, bias)
    y, factor = simplified_layer_normalization(total, gain, epsilon=epsilon)
    return y, pb.zeros_like(factor), factor, pb.astype(total, x.dtype)


@lowers(DOMAIN + "EmbedLayerNormalization")
def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor | None,
    words: Tensor,
    places: Tensor,
    kinds: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    x = nn.embedding(tokens, words)
    x = x + nn.embedding(pb.arange(tokens.shape[1]) if positions is None else positions, places)
    x = x if kinds is None else x + nn.embedding(segments, kinds)
    y = pb.astype(standardize(wide(x), (2,), epsilon)[0] * gain + shift, x.dtype)
    lengths = pb.zeros(tokens.shape[0]) if mask is None else pb.sum(mask == 1, axis=1)
    return y, pb.astype(lengths, pb.int32), x


def _oriented(x: Tensor, is_transposed: int, batch_is_inside: int) -> Tensor:
    x = pb.moveaxis(x, 0, -2) if batch_is_inside else x
    return x.mT if is_transposed and x.ndim > 1 else x


@lowers(DOMAIN + "FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transa: Flag = 0,
    transb: Flag = 0,
    transbatcha: Flag = 0,
    transbatchb: Flag = 0,
) -> Tensor:
    return alpha * matmul(_oriented(a, transa, transbatcha), _oriented(b, transb, transbatchb))


@lowers(DOMAIN + "MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Fixed,
    b: Fixed,
    a_scale: Fixed,
    b_scale: Fixed,
    a_zero: Fixed | None = None,
    b_zero: Fixed | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = pb.astype(matmul_integer(a, b, a_zero, b_zero), pb.float32) * (wide(a_scale) * b_scale)
    return pb.astype(_plus(y, bias), a_scale.dtype)


@lowers(DOMAIN + "DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Fixed, b_scale: Fixed, b_zero: Fixed | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


def _unpack(x: Tensor, bits: int, rows: int) -> Tensor:
    """The numbers in each row of bytes, with the lowest bits first."""
    shifts = pb.arange(0, 8, bits, dtype=pb.int32)
    parts = pb.reshape(pb.astype(x, pb.int32), (rows, -1, 1)) >> shifts & (1 << bits) - 1
    return pb.reshape(parts, (rows, -1))


@lowers(DOMAIN + "MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Fixed,
    scales: Fixed,
    zeros: Fixed | None = None,
    g_idx: Fixed | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if g_idx is not None:
        raise NotImplementedError("the input g_idx is not supported")
    blocks, zero = -(-k // block_size), 1 << bits - 1
    codes = pb.astype(pb.reshape(_unpack(b, bits, n), (n, blocks, block_size)), pb.float32)
    if zeros is not None:
        rows = _unpack(zeros, bits, n) if zeros.dtype == pb.uint8 else pb.reshape(zeros, (n, -1))
        codes, zero = codes - pb.astype(rows[:, :blocks, None], pb.float32), 0
    weight = pb.reshape((codes - zero) * pb.reshape(scales, (n, blocks, 1)), (n, -1))[:, :k]
    return pb.astype(_plus(wide(a) @ weight.T, bias), a.dtype)


def _round_to_bytes(x: Tensor) -> Tensor:
    return dequantize_linear(*dynamic_quantize_linear(x))


@lowers(DOMAIN + "DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Fixed,
    r: Fixed,
    b: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Fixed,
    w_zero: Fixed,
    r_scale: Fixed,
    r_zero: Fixed,
    *,
    direction: Direction = "forward",
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Activations | None = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    def widen(codes: Tensor, *parts: Tensor) -> Tensor:
        scale, zero = (pb.reshape(y, (codes.shape[0], 1, -1)) for y in parts)
        return ((pb.astype(codes, pb.float32) - zero) * scale).mT

    return make_recurrence("lstm", ["Sigmoid", "Tanh", "Tanh"], _round_to_bytes)(
        *(x, widen(w, w_scale, w_zero), widen(r, r_scale, r_zero), b, lengths, h, c, peepholes),
        direction=direction,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


def _find_visible(mask: Tensor, batch: Any, keys: Any) -> Tensor:
    """From a length for each row, or flags for each key or for each query and key."""
    if mask.ndim == 1 and mask.shape[0] == batch:
        return pb.arange(keys) < mask[:, None, None, None]
    if mask.ndim not in (2, 3):
        raise NotImplementedError(f"a mask of the shape {mask.shape} is not supported")
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


@lowers(DOMAIN + "MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Tensor, ...]:
    parts, width = [query, key, value], query.shape[2]
    if bias is not None:  # keys and values that have heads already have had theirs
        biases = bias[:width], bias[width : 2 * width], bias[2 * width :]
        parts = [x if x.ndim == 4 else x + b for x, b in zip(parts, biases, strict=True)]
    q, k, v = (by_head(x, num_heads) for x in parts)
    if past_key is not None and past_value is not None:
        k, v = pb.concat([past_key, k], axis=2), pb.concat([past_value, v], axis=2)
    (batch, _, queries, _), keys, added = q.shape, k.shape[2], attention_bias
    if mask is not None:
        added = _plus(pb.where(_find_visible(mask, batch, keys), 0, mask_filter_value), added)
    if unidirectional:
        is_ahead = pb.arange(keys) > pb.arange(keys - queries, keys)[:, None]
        added = _plus(pb.where(is_ahead, -math.inf, 0), added)
    added = None if added is None else pb.astype(added, wide(q).dtype)
    y = nn.scaled_dot_product_attention(wide(q), k, v, added, scale=scale or None)
    y = pb.reshape(pb.swapaxes(y, 1, 2), (batch, queries, num_heads * v.shape[3]))
    return pb.astype(y, query.dtype), k, v


@lowers(DOMAIN + "Attention")
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -1e4,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Tensor, ...]:
    y, width = _plus(x @ weight, bias), (qkv_hidden_sizes or [weight.shape[1] // 3])[0]
    y, k, v = multi_head_attention(
        y[..., :width],
        y[..., width : 2 * width],
        y[..., 2 * width :],
        None,
        mask,
        attention_bias,
        *(() if past is None else (past[0], past[1])),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y, pb.stack([k, v])) if k.shape == v.shape else (y,)
