"""Random numbers. ONNX fixes their distributions, not their values.

A node's `seed` reaches its lowering as a generator, which the model keeps.
"""

from typing import Any

import pullback as pb
from pullback._tensor.tensor import Tensor
from pullback.onnx._registry import Fixed, Type, Unread, lowers
from pullback.onnx._values import frozen, shape_of


@lowers("RandomNormal")
def normal(*, shape: Any, dtype: Type, mean: float, scale: float, seed: Any = None) -> Tensor:
    return pb.random.normal(tuple(shape), dtype=dtype, rng=seed) * scale + mean


@lowers("RandomUniform")
def uniform(*, shape: Any, dtype: Type, low: float, high: float, seed: Any = None) -> Tensor:
    return pb.random.uniform(tuple(shape), low=low, high=high, dtype=dtype, rng=seed)


@lowers("RandomNormalLike")
def normal_like(
    x: Unread, *, mean: float, scale: float, dtype: Type | None = None, seed: Any = None
) -> Tensor:
    return normal(shape=shape_of(x), dtype=_or(dtype, x), mean=mean, scale=scale, seed=seed)


@lowers("RandomUniformLike")
def uniform_like(
    x: Unread, *, low: float, high: float, dtype: Type | None = None, seed: Any = None
) -> Tensor:
    return uniform(shape=shape_of(x), dtype=_or(dtype, x), low=low, high=high, seed=seed)


def _or(dtype: Any, x: Any) -> Any:
    return x.dtype if dtype is None else dtype


@lowers("Bernoulli")
def bernoulli(p: Tensor, *, dtype: Type | None = None, seed: Any = None) -> Tensor:
    return pb.random.bernoulli(p, dtype=_or(dtype, p), rng=seed)


@lowers("Multinomial")
def multinomial(logits: Tensor, *, dtype: Type, sample_size: int, seed: Any = None) -> Tensor:
    rows = pb.broadcast_to(logits[:, None], (logits.shape[0], sample_size, logits.shape[1]))
    return pb.random.categorical(rows, dtype=dtype, rng=seed)


@lowers("Dropout")
def dropout(
    x: Tensor,
    ratio: Fixed | None = None,
    training: Fixed | None = None,
    *,
    seed: Any = None,
    opset: int,
) -> tuple[Tensor, Tensor]:
    if training is None or not (isinstance(known := frozen(training), Tensor) or known):
        return x, pb.ones(x.shape, pb.bool if opset >= 10 else x.dtype)
    share = pb.where(training, 0.5 if ratio is None else ratio, 0)
    is_kept = pb.random.uniform(x.shape, rng=seed) >= share
    return pb.astype(pb.where(is_kept, x / (1 - share), 0), x.dtype), is_kept
