"""Dropout, of elements or of whole channels."""

from typing import Any

import pullback as pb
from pullback import random
from pullback._tensor.tensor import Tensor
from pullback.nn._operands import check_fraction, deliver, floats
from pullback.nn._wrapper import Wrapper


def _drop(operation: str, x: Any, p: float, training: bool, inplace: bool, shared: int) -> Tensor:
    """One draw decides for all the elements along the last `shared` axes."""
    check_fraction(operation, "p", p)
    given, x = x, pb.asarray(x)
    if shared and x.ndim - shared not in (1, 2):
        raise ValueError(f"{operation}: needs {shared + 1} or {shared + 2} axes, not {x.shape}")
    if not training or p == 0:
        return x if inplace else pb.copy(x)
    (x,), dtype = floats(operation, x)
    kept = random.bernoulli(1 - float(p), x.shape[: x.ndim - shared] + (1,) * shared)
    y = pb.where(kept, x * (1 / (1 - float(p) or 1)), 0)
    return deliver(operation, given, pb.astype(y, dtype), inplace)


def dropout(x: Any, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In `training`, zero each element with probability `p`, and divide the rest by `1 - p`.

    >>> sorted(set(nn.dropout(pb.ones(100), 0.5).tolist()))
    [0.0, 2.0]
    """
    return _drop("dropout", x, p, training, inplace, 0)


def dropout1d(x: Any, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, length)`, or of one example."""
    return _drop("dropout1d", x, p, training, inplace, 1)


def dropout2d(x: Any, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, height, width)`.

    As in PyTorch, an input of three axes is `(batch, channels, length)`.
    """
    return _drop("dropout2d", x, p, training, inplace, 1 if pb.ndim(x) == 3 else 2)


def dropout3d(x: Any, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, depth, height, width)`, or one example."""
    return _drop("dropout3d", x, p, training, inplace, 3)


# fmt: off
class Dropout(Wrapper, of=dropout): ...
class Dropout1d(Wrapper, of=dropout1d): ...
class Dropout2d(Wrapper, of=dropout2d): ...
class Dropout3d(Wrapper, of=dropout3d): ...
