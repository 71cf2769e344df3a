"""Attention."""

import math
from typing import Any

import pullback as pb
from pullback._control.attention import attention_forward, weights
from pullback._ir.node import Node, constant
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Shape
from pullback._primitives.arithmetic import cast, where
from pullback._primitives.fallback import matmul_no_nan
from pullback._primitives.views import broadcast, iota
from pullback._support.dtypes import KIND, DType
from pullback._tensor.autocast import lower_type
from pullback._tensor.conversion import node_of, promote_operands
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap
from pullback.nn._operands import check_fraction, floats

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention: `softmax(query @ key.mT * scale + mask) @ value`.

    Memory grows linearly with the length, in the gradient too. The scores are stored whole only for
    dropout, forward mode, second derivatives, and the gradient of the mask or the scale.

    A query that sees no key gives zeros. A masked key and its value may hold anything, even NaN:
    they reach neither the result nor a gradient.

    Args:
        query: `(..., queries, features)`.
        key: `(..., keys, features)`.
        value: `(..., keys, value_features)`.
        attn_mask: Broadcasts to `(..., queries, keys)`. A boolean mask is true where a query may
            look, and a floating one is added to the scores.
        dropout_p: The dropout on the weights. It always acts, so pass 0 to evaluate.
        is_causal: Query `i` sees the keys up to `i`.
        scale: By default, `1 / sqrt(features)`.
        enable_gqa: Grouped queries: each head of `key` and `value` (axis -3) serves a run of the
            heads of `query`.

    Returns:
        `(..., queries, value_features)`.

    >>> q, v = pb.zeros((2, 4)), pb.asarray([[2.0], [4.0]])
    >>> nn.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[2.0], [3.0]]
    """
    (q, k, v), dtype = floats(_NAME, query, key, value)
    dtype = lower_type(dtype)
    _check_shapes(q, k, v, enable_gqa)
    check_fraction(_NAME, "dropout_p", dropout_p)
    if enable_gqa:
        k, v = (_for_each_head(x, q.shape[-3]) for x in (k, v))
    inputs, biased = _inputs(q, k, v, attn_mask, is_causal, scale), attn_mask is not None
    if not dropout_p:
        return pb.astype(wrap(attention_forward(*inputs, params=(biased,))[0]), dtype)
    shares = wrap(weights(inputs, biased)[0])
    kept = pb.where(pb.random.uniform(shares.shape) >= dropout_p, shares, 0)
    return pb.astype(mix(kept, wrap(inputs[2])) / (1 - dropout_p or 1), dtype)


def attention_weights(query: Tensor, key: Tensor, mask: Any) -> Tensor:
    """Those that `scaled_dot_product_attention` gives the values, in at least float32."""
    (q, k), _ = floats(_NAME, query, key)
    return wrap(weights(_inputs(q, k, k, mask, False, None), mask is not None)[0])


def mix(shares: Tensor, values: Tensor) -> Tensor:
    """`shares @ values`, to which a value with no share adds nothing, even if it is NaN."""
    return wrap(matmul_no_nan(*promote_operands(shares, values)))


def _inputs(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: Any) -> list[Node]:
    nodes = [read(x) for x in (q, k, v)]
    stack = broadcast_shapes(_NAME, *(x.shape[:-2] for x in nodes))
    queries, keys = nodes[0].shape[-2], nodes[1].shape[-2]
    factor = pb.asarray(q.shape[-1], q.dtype) ** -0.5 if scale is None else scale
    return [
        *(broadcast(x, (*stack, *x.shape[-2:])) for x in nodes),
        broadcast(read(pb.asarray(factor, q.dtype)), stack),
        broadcast(iota(queries, 1) if causal else constant(keys, pb.int64), (*stack, queries)),
        *([] if mask is None else [_bias(node_of(mask), (*stack, queries, keys), q.dtype)]),
    ]


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> None:
    shapes = f"query {q.shape}, key {k.shape} and value {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 + grouped:
        raise ValueError(f"{_NAME}: {shapes} need at least {2 + grouped} axes")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{_NAME}: the features or lengths of {shapes} differ")
    if grouped and any(x.shape[-3] == 0 or q.shape[-3] % x.shape[-3] for x in (k, v)):
        raise ValueError(f"{_NAME}: the heads of {shapes} do not form whole groups")


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    *stack, own, length, features = x.shape
    repeated = pb.broadcast_to(x[..., None, :, :], (*stack, own, heads // own, length, features))
    return pb.reshape(repeated, (*stack, heads, length, features))


def _bias(mask: Node, shape: Shape, dtype: DType) -> Node:
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (wanted, 1) for size, wanted in pairs):
        raise ValueError(f"{_NAME}: a mask {mask.shape} does not fit the scores {shape}")
    if KIND[mask.dtype] not in "bf":
        raise TypeError(f"{_NAME}: the mask must be boolean or floating, not {mask.dtype}")
    if KIND[mask.dtype] == "b":
        mask = where(mask, constant(0, dtype), constant(-math.inf, dtype))
    return broadcast(cast(mask, dtype), shape)
