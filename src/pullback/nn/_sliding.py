"""The checks that convolution and pooling share."""

from collections.abc import Sequence
from typing import Any

from pullback._ir.node import Node
from pullback._ir.shapes import as_size
from pullback._ir.sizes import Dim, at_most
from pullback._primitives.views import reshape


def per_axis(name: str, what: str, value: Any, count: int, least: int = 1) -> tuple[Dim, ...]:
    """A setting that is one int, or one for each of `count` axes. Only a size may be symbolic."""
    several = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    given = tuple(value) if several else (value,)
    if len(given) not in (1, count):
        raise ValueError(f"{name}: {what} must be one int or {count}, not {value!r}")
    sizes = tuple(as_size(f"{name}: {what}", n) for n in given) * (count // len(given))
    if any(at_most(least, n, likely=True) is False for n in sizes):
        raise ValueError(f"{name}: {what} must be at least {least}, not {value!r}")
    return sizes


def with_batch(name: str, x: Node, dimensions: int) -> Node:
    if x.ndim - dimensions not in (1, 2):
        raise ValueError(f"{name}: needs {dimensions + 1} or {dimensions + 2} axes, not {x.shape}")
    return reshape(x, (1, *x.shape)[-dimensions - 2 :])


def check_counts(name: str, x: Node, sizes: Sequence[Dim], counts: Sequence[Dim]) -> None:
    if any(at_most(1, count, likely=True) is False for count in counts):
        raise ValueError(f"{name}: the input {x.shape} is too small for a kernel of {tuple(sizes)}")
