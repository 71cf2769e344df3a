"""Mixed precision: which operations run in a half type while the weights stay float32."""

import sys
import threading
from contextlib import ContextDecorator
from typing import Any

import numpy as np

from pullback._ir.node import Node
from pullback._primitives.arithmetic import cast
from pullback._support.dtypes import HALF, DType, bfloat16, canonical, float32
from pullback._tensor.placement import parse_device

_PRODUCTS = ("pullback._array.products", "pullback._array.operators", "pullback._array.einsum")


class _Precision(threading.local):
    name: str | None = None  # of the half type; a plain constant, which `jit` has a guard for
    outer: tuple[str | None, ...] = ()


precision = _Precision()


class autocast(ContextDecorator):  # noqa: N801 (it reads as a function)
    """Mixed precision: in this block or decorated function, matmuls run in a half type.

    `@`, `matmul`, `einsum`, `tensordot`, linear layers, convolutions and attention round float32
    operands to `dtype`, sum in float32, and give `dtype`. Losses and softmax give float32. Weights,
    their gradients, float64 and `pb.linalg` keep their precision. It holds in this thread.

    Args:
        device_type: Accepted as in PyTorch, but it holds on every device. A dtype may stand here.
        dtype: `bfloat16`, the default, or `float16`.
        enabled: False turns it off for an inner block.

    >>> layer = nn.Linear(4, 2).requires_grad_()
    >>> with pb.autocast():
    ...     loss = nn.cross_entropy(y := layer(pb.ones((1, 4))), pb.asarray([0]))
    >>> loss.backward()
    >>> str(y.dtype), str(loss.dtype), str(layer.weight.grad.dtype)
    ('bfloat16', 'float32', 'float32')
    """

    def __init__(self, device_type: Any = None, dtype: Any = None, enabled: bool = True) -> None:
        if dtype is None and isinstance(device_type, type | np.dtype):
            device_type, dtype = None, device_type
        parse_device("autocast", device_type)
        if (dtype := bfloat16 if dtype is None else canonical(dtype)) not in HALF:
            raise ValueError(f"autocast: dtype must be bfloat16 or float16, not {dtype}")
        self._name = dtype.name if enabled else None

    def __enter__(self) -> None:
        precision.outer, precision.name = (*precision.outer, precision.name), self._name

    def __exit__(self, *error: object) -> None:
        precision.outer, precision.name = precision.outer[:-1], precision.outer[-1]


def lower_type(dtype: DType) -> DType:
    """The type that a layer's matmul of this type runs in."""
    is_lowered = precision.name and (dtype is float32 or dtype in HALF)
    return canonical(np.dtype(precision.name)) if is_lowered else dtype


def raise_type(dtype: DType) -> DType:
    """The type of a loss, or of a softmax, of inputs of this type."""
    return float32 if precision.name and dtype in HALF else dtype


def lower_operands(nodes: list[Node]) -> list[Node]:
    """Those of a product that the user wrote. The library's own, as in `expm`, stay precise."""
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(_PRODUCTS):
        frame = frame.f_back
    if module.startswith("pullback.") and not module.startswith("pullback.models"):
        return nodes
    return [cast(x, lower_type(x.dtype)) for x in nodes]
