"""How a write to each kind of part is made in its whole. See `_tensor/parts.py`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from pullback._ir.source import called_by_user
from pullback._primitives import arithmetic as ops
from pullback._primitives.indexing import scatter
from pullback._primitives.views import positions, reshape
from pullback._support.dtypes import KIND
from pullback._support.hints.calls import explain_call
from pullback._tensor.parts import Lens, Write, link
from pullback._tensor.scope import assign, read
from pullback._tensor.tensor import Tensor, wrap

F = TypeVar("F", bound=Callable[..., Any])
Taken = tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]  # a function and arguments


def _write_part(key: Taken, write: Write, whole: Tensor, detached: bool) -> Tensor:
    take, args, kwargs = key
    write(part := take(whole, *args, **kwargs), detached)
    return part


def _lift_reshaped(key: Taken, write: Write, whole: Tensor, detached: bool) -> None:
    part = read(_write_part(key, write, whole, detached))
    assign(whole, reshape(part, read(whole).shape))


def _lift_rearranged(key: Taken, write: Write, whole: Tensor, detached: bool) -> None:
    """The function that took the part says, given positions, where each element came from."""
    (take, args, kwargs), node = key, read(whole)
    part = read(_write_part(key, write, whole, detached))
    places = read(take(wrap(positions(node.shape)), *args, **kwargs))
    assign(whole, reshape(scatter(reshape(node, (node.size,)), part, [places], [0]), node.shape))


def _lift_component(key: Taken, write: Write, whole: Tensor, detached: bool) -> None:
    part, node = read(_write_part(key, write, whole, detached)), read(whole)
    if key[0].__name__ == "real":
        assign(whole, ops.complex_(part, ops.imag(node)) if KIND[node.dtype] == "c" else part)
    elif KIND[node.dtype] == "c":
        assign(whole, ops.complex_(ops.real(node), part))
    else:
        raise TypeError(f"imag: a tensor of type {node.dtype} has no imaginary part to write to")


RESHAPED, REARRANGED, COMPONENT = map(Lens, (_lift_reshaped, _lift_rearranged, _lift_component))
FLATTENED = Lens(_lift_reshaped, is_view=False)


def gives_part(lens: Lens) -> Callable[[F], F]:
    """For a function that gives a part of its first argument. The library's own calls link none."""

    def decorate(take: F) -> F:
        @wraps(take)
        def take_and_link(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                part = take(x, *args, **kwargs)
            except TypeError as error:
                explain_call(error, take, (x, *args), kwargs)
                raise
            if called_by_user(1) and isinstance(x, Tensor):
                link(part, x, lens, (take, args, kwargs))
            return part

        take_and_link.lens = lens  # type: ignore[attr-defined]
        return cast(F, take_and_link)

    return decorate
