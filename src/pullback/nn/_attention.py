"""Attention."""

import math
from typing import Any

import pullback as pb
from pullback._tensor.functions.arguments import renamed
from pullback._tensor.tensor import Tensor
from pullback.nn._operands import floats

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
    """`softmax(query @ key.mT * scale + mask) @ value`, on shapes `(..., length, features)`.

    `scale` is one over the root of the features by default. A boolean `attn_mask` is true where a
    query may look, and any other is added to the scores. With `is_causal`, query i sees the keys
    up to i. A query that sees no key gives zeros. With `enable_gqa`, each head of `key` and
    `value` (axis -3) serves a run of the heads of `query`.

    >>> q, v = pb.zeros((2, 4)), pb.asarray([[2.0], [4.0]])
    >>> nn.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[2.0], [3.0]]
    """
    (q, k, v), dtype = floats(_NAME, query, key, value)
    _check_shapes(q, k, v, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p={dropout_p} is not from 0 to 1")
    if enable_gqa:
        k, v = (_for_each_head(x, q.shape[-3]) for x in (k, v))
    with renamed("matmul", _NAME):
        scores = q @ k.mT
        scores = scores * (pb.asarray(q.shape[-1], q.dtype) ** -0.5 if scale is None else scale)
        if attn_mask is not None:
            scores = _masked(scores, pb.asarray(attn_mask))
        if is_causal:
            scores = _masked(scores, pb.arange(k.shape[-2]) <= pb.arange(q.shape[-2])[:, None])
        weights = _weights(scores, may_be_blind=attn_mask is not None)
        if dropout_p:
            kept = pb.random.uniform(weights.shape) >= dropout_p
            weights = pb.where(kept, weights, 0) / (1 - dropout_p or 1)
        return pb.astype(weights @ v, dtype)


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


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    pairs = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
    if mask.ndim > scores.ndim or any(size != wanted and size != 1 for size, wanted in pairs):
        raise ValueError(f"{_NAME}: a mask {mask.shape} does not fit the scores {scores.shape}")
    if mask.dtype == pb.bool:
        return pb.where(mask, scores, -math.inf)
    if not pb.isdtype(mask.dtype, "real floating"):
        raise TypeError(f"{_NAME}: the mask must be boolean or floating, not {mask.dtype}")
    return scores + pb.astype(mask, scores.dtype)


def _weights(scores: Tensor, may_be_blind: bool) -> Tensor:
    if not may_be_blind or scores.shape[-1] == 0:
        return pb.nn.softmax(scores)
    blind = pb.all(scores == -math.inf, axis=-1, keepdims=True)
    return pb.where(blind, 0, pb.nn.softmax(pb.where(blind, 0, scores)))
