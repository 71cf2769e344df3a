"""Joining many computed arrays straight away: a node for each would cost more than copying it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from pullback._ir.node import Node, data
from pullback._primitives.views import MAX_AXES, replace_axes
from pullback._support import dtypes, memory
from pullback._support.devices import CPU
from pullback._support.dtypes import HALF, KIND, Array
from pullback._support.options import options
from pullback._tensor.scope import tracing
from pullback._tensor.tensor import Tensor

MIN_OPERANDS = 65  # fewer stay lazy, so that they fuse


def is_wide(operands: Any) -> bool:
    return type(operands) in (list, tuple) and len(operands) >= MIN_OPERANDS


def _find_arrays(operands: Sequence[Any], device: str | None) -> list[Array] | None:
    """Their values, if all are on `device` and have no derivative. One not yet computed is None.

    This is `read` for the plain case, in one pass, since its cost is that of the cache misses.
    """
    arrays = [
        node.value if is_tensor else x
        for x in operands
        if (
            x._scope is None
            and not (x._strays or (node := x._node).flags)
            and node.device is device
            if (is_tensor := type(x) is Tensor)
            else type(x) is np.ndarray
        )
    ]
    return arrays if len(arrays) == len(operands) else None


def _concatenate(arrays: list[Array], axis: int, length: int, asked: Any) -> Array | None:
    """None unless NumPy converts each operand to the result's type as `cast` does."""
    shape, first = replace_axes(arrays[0].shape, axis, length), arrays[0].dtype
    if first in KIND and asked is None:
        with suppress(TypeError):  # their types differ
            joined = memory.allocate(shape, dtypes.canonical(first))
            return np.concatenate(arrays, axis, out=joined, casting="no")
    own = dict.fromkeys(x.dtype for x in arrays)
    if not own.keys() <= KIND.keys():
        return None
    dtype = reduce(dtypes.promote, map(dtypes.canonical, own if asked is None else [asked]))
    casting: Any = "no" if dtype in HALF else "same_kind"
    with np.errstate(all="ignore"):
        return np.concatenate(arrays, axis, out=memory.allocate(shape, dtype), casting=casting)


def _join(arrays: list[Array], axis: Any, dtype: Any, stacks: bool) -> Array | None:
    if axis is None and not stacks:
        arrays, axis = [x.ravel() for x in arrays], 0
    shape, rank = arrays[0].shape, arrays[0].ndim + stacks
    if type(axis) is not int or not -rank <= axis < rank <= MAX_AXES:
        return None
    if (axis := axis % rank) == len(shape):
        arrays = [x[..., None] for x in arrays]
    lengths = [x.shape[axis] for x in arrays] if axis else list(map(len, arrays))
    if stacks and lengths.count(lengths[0]) < len(lengths):
        return None
    if (joined := _concatenate(arrays, axis, sum(lengths), dtype)) is None or not stacks:
        return joined
    return joined.reshape(replace_axes(shape, axis, len(arrays), count=0))


def join_eagerly(operands: Any, axis: Any, dtype: Any, stacks: bool) -> Node | None:
    """`stack` or `concat`. None leaves all else, and every error, to the lazy way."""
    is_plain = not tracing.scope and options.device is CPU and options.compile != "always"
    if not (is_plain and is_wide(operands)):
        return None
    device = operands[0]._node.device if type(operands[0]) is Tensor else None
    if device not in (None, CPU) or (arrays := _find_arrays(operands, device)) is None:
        return None
    try:
        joined = _join(arrays, axis, dtype, stacks)
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    return None if joined is None else data(joined, None, None, device)
