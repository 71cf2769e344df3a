"""Keeping the weights of any module in 8 or 4 bits."""

from collections import Counter

import numpy as np

from pullback._support.dtypes import KIND, accumulator_type
from pullback._tensor.parameter import Parameter
from pullback._tensor.stateful import attributes
from pullback.nn._blocks import Blocks, Codes, cut_into_blocks, round_to_blocks
from pullback.nn._containers import ParameterDict, ParameterList
from pullback.nn._module import Module
from pullback.nn._parametrizations import M, list_weights, replace_original


def _is_matrix(x: object) -> bool:
    """A leading axis of 1 marks a learned token or a table of positions."""
    is_float = isinstance(x, Parameter) and KIND[x.dtype] == "f" and x.size > 0
    return is_float and x.ndim > 1 and x.shape[0] > 1  # type: ignore[attr-defined]


def quantize(module: M, /, bits: int = 8) -> M:
    """Keep the matrices and kernels of `module` in 8 or 4 `bits`, with a scale for every 32.

    It changes `module` and returns it. Each such parameter becomes buffers, from which it is
    computed inside the product that uses it. So gradients pass through it, and `nn.lora` can
    adapt it, but it is not trained itself. Vectors stay as they are. A tied weight stays tied,
    and always has 8 bits, since a language model loses most by rounding its output layer.
    On x86, a compiled linear layer rounds its input too, to twice the `bits`.

    Args:
        module: The module to change.
        bits: 8 or 4.

    Raises:
        ValueError: If it has no floating matrix, or one is not finite.

    >>> layer = nn.quantize(nn.Linear(64, 8), bits=4)
    >>> [x.nbytes for x in layer.buffers()], layer(pb.ones(64)).shape
    ([256, 64], (8,))
    """
    if not isinstance(module, Module):
        raise TypeError(f"quantize: expected a module, not {type(module).__name__}")
    if bits not in (4, 8):
        raise ValueError(f"quantize: bits must be 8 or 4, not {bits!r}")
    found = [
        (layer, name, x)
        for _, layer, name, x in list_weights(module)
        if _is_matrix(x) and layer._is_quantizable
        if not isinstance(layer, ParameterList | ParameterDict)
    ]
    if not found:
        raise ValueError(f"quantize: {type(module).__name__} has no floating matrix to quantise")
    made, uses = dict[int, Blocks](), Counter(id(x) for *_, x in found)
    for layer, name, x in found:  # all are rounded before any is replaced
        if id(x) not in made:
            if not np.isfinite(array := np.asarray(x)).all():
                raise ValueError(f"quantize: {name} of {type(layer).__name__} is not finite")
            dtype = accumulator_type(x.dtype) if layer._widens_weights else x.dtype
            made[id(x)] = Blocks(
                round_to_blocks(array, 8 if uses[id(x)] > 1 else bits, dtype), x.device
            )
    for layer, name, x in found:
        replace_original(layer, name, made[id(x)])
    return module


def adopt_scaled(layer: Module, name: str) -> None:
    """Make blocks of an int8 weight that has a `scale` for each row, as pretrained layers may."""
    weight, scale = np.asarray(attributes(layer)[name]), layer.scale
    codes = cut_into_blocks(weight)
    scales = np.broadcast_to(np.asarray(scale)[:, None], codes.shape[:2])
    replace_original(layer, name, Blocks(Codes(codes, scales, None, weight.shape, 8), scale.device))
    layer.scale = None
