"""Attention."""

import math
from typing import Any, Literal

import pullback as pb
from pullback import nn
from pullback._ir.sizes import at_most
from pullback._support.dtypes import KIND
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import fitted
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._operators.shapes import concat
from pullback.onnx._registry import Type, lowers


def by_head(x: Tensor, heads: int | None) -> Tensor:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ValueError(f"an input of shape {x.shape} needs 4 axes, or 3 and a number of heads")
    return pb.swapaxes(pb.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _bias(mask: Tensor | None, shape: Any, dtype: Any) -> Tensor:
    if mask is None:
        return pb.zeros((), dtype)
    bias = pb.astype(pb.where(mask, 0, -math.inf) if KIND[mask.dtype] == "b" else mask, dtype)
    if bias.ndim and at_most(shape[-1], bias.shape[-1], likely=True) is False:
        widths = [*[(0, 0)] * (bias.ndim - 1), (0, shape[-1] - bias.shape[-1])]
        bias = pb.pad(bias, widths, constant_values=-math.inf)
    return fitted(bias, shape)


@lowers("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: Literal[0, 1, 2, 3],
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softmax_precision: Type | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    q, k, v = (
        by_head(query, q_num_heads),
        by_head(key, kv_num_heads),
        by_head(value, kv_num_heads),
    )
    offset: Any = None  # the place of the first query among the keys
    if past_key is not None and past_value is not None:
        offset, k, v = past_key.shape[2], concat(past_key, k, axis=2), concat(past_value, v, axis=2)
    elif lengths is not None:
        offset = pb.reshape(lengths, (-1, 1, 1, 1)) - q.shape[2]
    present = k, v
    q = pb.astype(q, pb.float64) if softmax_precision == pb.float64 else wide(q)

    bias = _bias(mask, (*q.shape[:3], k.shape[2]), q.dtype)
    is_square = bool(is_causal) and offset is None and outputs < 4 and not softcap
    places = pb.arange(k.shape[2])
    ahead = places - pb.arange(q.shape[2])[:, None] - (0 if offset is None else offset)
    hidden = [ahead > 0] * (bool(is_causal) and not is_square)
    hidden += [ahead > right_window_size] * (right_window_size >= 0)
    hidden += [ahead < -left_window_size] * (left_window_size >= 0)
    hidden += [] if lengths is None else [places >= pb.reshape(lengths, (-1, 1, 1, 1))]
    for is_hidden in hidden:
        bias = pb.where(is_hidden, -math.inf, bias)

    if outputs < 4 and not softcap:
        given, scores = bias if hidden or mask is not None else None, []
        y = nn.scaled_dot_product_attention(
            q, k, v, given, 0, is_square, scale=scale, enable_gqa=True
        )
    else:
        k, v = (pb.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        stages = _stages(q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale), softcap, bias)
        y, scores = stages[3] @ v, [pb.astype(stages[qk_matmul_output_mode], query.dtype)]
    if query.ndim == 3:
        y = pb.reshape(pb.swapaxes(y, 1, 2), (*query.shape[:2], y.shape[1] * y.shape[3]))
    return pb.astype(y, query.dtype), *present, *scores


def _stages(scores: Tensor, softcap: float, bias: Tensor) -> list[Tensor]:
    capped = softcap * pb.tanh(scores / softcap) if softcap else scores
    is_blind = pb.all(capped + bias == -math.inf, axis=-1, keepdims=True)
    shares = pb.where(is_blind, 0, nn.softmax(pb.where(is_blind, 0, capped + bias)))
    return [scores, capped, capped + bias, shares]
