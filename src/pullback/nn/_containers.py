"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from pullback._tensor.stateful import attributes
from pullback.nn._module import Module

Layer = Callable[..., Any]


class Sequential(Module):
    """Applies modules or functions one after another. They are named "0", "1" and so on.

    Give one dict instead to choose the names.

    >>> nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    Sequential(
      (0): Linear(in_features=4, out_features=8, bias=True)
      (1): ReLU()
    )
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        first = layers[0] if len(layers) == 1 else None
        for name, layer in first.items() if isinstance(first, Mapping) else enumerate(layers):
            self._add(str(name), layer)

    def _add(self, name: str, layer: Any) -> None:
        if hasattr(self, name):
            raise ValueError(f"Sequential: the name {name!r} is taken")
        setattr(self, name, _checked(layer))

    def _layers(self) -> list[tuple[str, Layer]]:
        return [pair for pair in attributes(self).items() if callable(pair[1])]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def append(self, layer: Layer) -> Self:
        """Add a layer at the end."""
        self._add(str(len(self)), layer)
        return self

    def __iter__(self) -> Iterator[Layer]:
        return (layer for _, layer in self._layers())

    def __len__(self) -> int:
        return len(self._layers())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(self._layers()[index]))
        return self._at(index)[1]

    def __setitem__(self, index: int, layer: Layer) -> None:
        setattr(self, self._at(index)[0], _checked(layer))

    def _at(self, index: int) -> tuple[str, Layer]:
        layers = self._layers()
        if not -len(layers) <= index < len(layers):
            raise IndexError(f"Sequential: index {index} is out of range for {len(layers)} layers")
        return layers[index]


def _checked(layer: Any) -> Any:
    if isinstance(layer, type):
        raise TypeError(f"Sequential: {layer.__name__} is a class; call it to make a layer")
    if not callable(layer):
        raise TypeError(f"Sequential: expected a module or a function, not {type(layer).__name__}")
    return layer
