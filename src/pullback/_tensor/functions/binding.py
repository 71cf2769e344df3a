"""Gives `Tensor` the methods that `Methods` only declares: they are functions as they stand."""

from collections.abc import Callable
from typing import Any

from pullback._tensor.functions import (
    arithmetic,
    exchange,
    indexing,
    mathematics,
    operators,
    products,
    reductions,
    searching,
    shapes,
)
from pullback._tensor.methods import Methods

_UNDER_THEIR_OWN_NAMES: list[Callable[..., Any]] = [
    *(reductions.sum, reductions.prod, reductions.mean, reductions.var, reductions.std),
    *(reductions.max, reductions.min, reductions.any, reductions.all),
    *(reductions.cumsum, reductions.cumprod, arithmetic.clip, mathematics.round, mathematics.conj),
    *(searching.argmax, searching.argmin, searching.argsort, searching.nonzero),
    *(searching.searchsorted, products.dot, products.diagonal, products.trace),
    *(exchange.astype, exchange.copy, indexing.take, shapes.squeeze, shapes.swapaxes),
]


def bind_methods() -> None:
    methods = {
        **{function.__name__: function for function in _UNDER_THEIR_OWN_NAMES},
        **operators.special_methods(),
        "__neg__": arithmetic.negative,
        "__pos__": arithmetic.positive,
        "__abs__": arithmetic.abs,
        "__invert__": arithmetic.bitwise_invert,
        "__getitem__": indexing.getitem,
        "__setitem__": indexing.setitem,
        "conjugate": mathematics.conj,
        "flatten": shapes.ravel,
    }
    for name, method in methods.items():
        setattr(Methods, name, method)
