"""Normalisation."""

from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._tensor.functions.arguments import shape_of
from pullback._tensor.tensor import Tensor
from pullback.nn._operands import floats


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """`x` with mean 0 and variance 1 over its last axes, then times `weight` and plus `bias`.

    >>> nn.layer_norm(pb.asarray([[1.0, 5.0]]), 2, eps=0).tolist()
    [[-1.0, 1.0]]
    """
    (x, weight, bias), dtype = floats("layer_norm", x, weight, bias)
    shape = shape_of("layer_norm", normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm: the input {x.shape} does not end in the shape {shape}")
    for name, factor in (("weight", weight), ("bias", bias)):
        if factor is not None and factor.shape != shape:
            raise ValueError(f"layer_norm: the {name} has shape {factor.shape}, not {shape}")
    axes = tuple(range(-len(shape), 0))
    centred = x - pb.mean(x, axis=axes, keepdims=True)
    y = centred * (1 / pb.sqrt(pb.mean(centred * centred, axis=axes, keepdims=True) + eps))
    if weight is not None:
        y = y * weight
    return pb.astype(y if bias is None else y + bias, dtype)
