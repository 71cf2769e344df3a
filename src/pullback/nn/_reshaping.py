"""Layers that only rearrange or pad."""

import math
from collections.abc import Sequence
from typing import Any

import pullback as pb
from pullback._array.arguments import axis_of, check_choice, rename_errors, shape_of
from pullback._ir.sizes import at_most, larger
from pullback._primitives.views import replace_axes
from pullback._tensor.tensor import Tensor
from pullback.nn._module import Module
from pullback.nn._wrapper import Wrapper

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(x: Any, /, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """`x` with a border. `pad` is `(before, after)` for the last axis, then the one before, etc.

    A negative width crops. The modes are "constant", "reflect", "replicate" and "circular".

    >>> nn.pad(pb.asarray([[1, 2, 3]]), (1, -1, 0, 1)).tolist()
    [[0, 1, 2], [0, 0, 0]]
    """
    check_choice("pad", "mode", mode, *_MODES)
    x, widths = pb.asarray(x), shape_of("pad", pad)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(f"pad: {widths} is not a pair for each of the last axes of {x.shape}")
    if mode != "constant" and value:
        raise ValueError(f"pad: the mode {mode!r} takes no value")
    widths += (0,) * (2 * x.ndim - len(widths))
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    added = [tuple(larger(n, 0) for n in pair) for pair in pairs]
    if any(
        at_most(0, n + sum(p), likely=True) is False for n, p in zip(x.shape, pairs, strict=True)
    ):
        raise ValueError(f"pad: {tuple(pad)} crops more than there is of {x.shape}")

    def cropped(y: Tensor) -> Tensor:
        rows = zip(y.shape, pairs, added, strict=True)
        kept = tuple(
            slice(a[0] - p[0], n + p[1] - a[1]) if a != p else slice(None) for n, p, a in rows
        )
        return pb.copy(y[kept])

    if mode == "circular":  # what is cropped does not come round
        return pb.pad(cropped(x), added, "wrap")
    return cropped(pb.pad(x, added, _MODES[mode], constant_values=0 if value is None else value))


def _flatten(x: Any, start_axis: int = 1, end_axis: int = -1) -> Tensor:
    shape = pb.shape(x)
    start, end = (axis_of("Flatten", axis, shape) for axis in (start_axis, end_axis))
    if start > end:
        raise ValueError(f"Flatten: axis {start_axis} of {shape} comes after axis {end_axis}")
    return pb.reshape(x, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def _unflatten(x: Any, axis: int, unflattened_size: Sequence[int]) -> Tensor:
    shape = pb.shape(x)
    axis = axis_of("Unflatten", axis, shape)
    with rename_errors("reshape", "Unflatten"):
        return pb.reshape(x, replace_axes(shape, axis, *unflattened_size))


class Flatten(Wrapper, of=_flatten):
    """Joins the axes from `start_axis` to `end_axis` into one."""


class Unflatten(Wrapper, of=_unflatten):
    """Splits an axis into several. One of their sizes may be -1."""


class Identity(Module):
    """Gives its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any, /) -> Any:
        return x
