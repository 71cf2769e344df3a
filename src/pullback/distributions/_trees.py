"""What makes distributions and transforms trees, with tensors as their only leaves."""

from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from pullback._array.arguments import check_kind
from pullback._tensor.conversion import promote_operands
from pullback._tensor.tensor import Tensor, wrap

T = TypeVar("T")


@dataclass(init=False, repr=False, eq=False)
class Record:
    """A dataclass is a tree of all its attributes, and so are its subclasses."""

    def _replace(self, **attributes: Any) -> Self:
        new = object.__new__(type(self))
        vars(new).update(vars(self), **attributes)
        return new


class Setting(Generic[T]):
    """An attribute that is part of the tree's structure.

    A plain int or bool would be a leaf, which loops trace. So it is stored as the key of a dict.
    """

    def __init__(self, default: T) -> None:
        self._default = {default: None}

    def __set_name__(self, owner: type, name: str) -> None:
        self._slot = f"_setting_{name.lstrip('_')}"

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        stored: dict[T, None] = getattr(instance, self._slot, self._default)
        return next(iter(stored))

    def __set__(self, instance: Any, value: T) -> None:
        setattr(instance, self._slot, {value: None})


def as_reals(operation: str, *values: Any) -> list[Tensor]:
    """Tensors of one floating type. One that has it already stays the same object."""
    nodes = promote_operands(*values, inexact=True)
    dtype = check_kind(operation, nodes[0], "f").dtype
    return [
        x if isinstance(x, Tensor) and x.dtype == dtype else wrap(node)
        for x, node in zip(values, nodes, strict=True)
    ]
