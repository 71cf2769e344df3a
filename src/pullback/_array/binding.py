"""Gives `Tensor` the methods that it only declares, since `_tensor` cannot import them."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from pullback._array import (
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
from pullback._array.lenses import FLATTENED, REARRANGED, RESHAPED, gives_part
from pullback._array.methods import Methods
from pullback._array.structured import wrap_payload
from pullback._primitives import views
from pullback._support.hints.calls import hide_foreign
from pullback._support.hints.names import hint_attributes
from pullback._support.hints.table import explain
from pullback._tensor.parameter import Parameter
from pullback._tensor.parts import write_through
from pullback._tensor.scope import read
from pullback._tensor.tensor import Tensor, wrap

_UNDER_THEIR_OWN_NAMES: list[Callable[..., Any]] = [
    *(reductions.sum, reductions.prod, reductions.mean, reductions.var, reductions.std),
    *(reductions.max, reductions.min, reductions.any, reductions.all),
    *(reductions.cumsum, reductions.cumprod, arithmetic.clip, mathematics.round, mathematics.conj),
    *(searching.argmax, searching.argmin, searching.argsort, searching.nonzero),
    *(searching.searchsorted, products.dot, products.diagonal, products.trace),
    *(exchange.astype, exchange.copy, indexing.take, shapes.squeeze, shapes.swapaxes),
    shapes.ravel,
]


@gives_part(RESHAPED)
def reshape(self: Tensor, *shape: Any) -> Tensor:
    """`pb.reshape`, with the sizes in a tuple or one by one."""
    return _reshape(self, shape[0] if len(shape) == 1 else shape)


@gives_part(REARRANGED)
def transpose(self: Tensor, *axes: Any) -> Tensor:
    """`pb.transpose`, with the axes in a tuple or one by one."""
    try:
        return _transpose(self, axes[0] if len(axes) == 1 else axes or None)
    except ValueError as error:
        if len(axes) != 2 or self.ndim <= 2 or isinstance(error, IndexError):
            raise
        raise ValueError(explain(error, "transpose()")) from None


@gives_part(FLATTENED)
def flatten(self: Tensor, /) -> Tensor:
    """The elements in one line, in row-major order."""
    node = read(self)
    return wrap(views.reshape(node, (node.size,)))


# A method links its own result, so it skips the functions' decorators.
_reshape: Callable[..., Tensor] = inspect.unwrap(shapes.reshape)
_transpose: Callable[..., Tensor] = inspect.unwrap(shapes.transpose)


def _part_property(take: Any, doc: str) -> property:
    """`x.T += y` ends by assigning to `x.T`, which writes to `x`."""

    def put(x: Tensor, value: Any) -> None:
        if isinstance(value, Tensor):
            value = exchange.copy(value)  # this reads it, before `x` is
        write_through(x, partial(take.lens.lift, (take, (), {}), indexing.assignment(..., value)))

    return property(take, put, doc=doc)


def _refuse_requires_grad(x: Tensor, value: Any) -> None:
    raise AttributeError(explain("requires_grad cannot be assigned to", "requires_grad_()"))


def bind_methods() -> None:
    methods = {
        **{name: x for name, x in vars(Methods).items() if isinstance(x, FunctionType | property)},
        **{function.__name__: function for function in _UNDER_THEIR_OWN_NAMES},
        **operators.special_methods(),
        "__neg__": arithmetic.negative,
        "__pos__": arithmetic.positive,
        "__abs__": arithmetic.abs,
        "__invert__": arithmetic.bitwise_invert,
        "__getitem__": indexing.getitem,
        "__setitem__": indexing.setitem,
        "_store": indexing.store,
        "_as_payload": wrap_payload,
        "conjugate": mathematics.conj,
        "reshape": reshape,
        "transpose": transpose,
        "flatten": flatten,
        "T": _part_property(shapes.transpose, "The tensor with its axes reversed."),
        "mT": _part_property(shapes.matrix_transpose, "The tensor with its last two axes swapped."),
        "real": _part_property(mathematics.real, "The real part."),
        "imag": _part_property(mathematics.imag, "The imaginary part."),
    }
    for name, method in methods.items():
        hide_foreign(method)
        setattr(Tensor, name, method)
    for kind in (Tensor, Parameter):
        flag = vars(kind)["requires_grad"]
        kind.requires_grad = flag.setter(_refuse_requires_grad)  # type: ignore[method-assign]
    hint_attributes(Tensor)
