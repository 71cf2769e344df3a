"""Elementwise functions."""

from typing import Any

from pullback._primitives import arithmetic, elementary
from pullback._tensor.conversion import promoted
from pullback._tensor.tensor import Tensor, wrap


def add(x1: Any, x2: Any, /) -> Tensor:
    """`x1 + x2`."""
    return wrap(arithmetic.add.bind(tuple(promoted(x1, x2))))


def exp(x: Any, /) -> Tensor:
    """e to the power of `x`."""
    return wrap(elementary.exp(*promoted(x, inexact=True)))
