"""Modules that hold modules or parameters. The items are attributes, named as in PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from pullback._tensor.parameter import Parameter
from pullback._tensor.stateful import attributes, note_use
from pullback._tensor.tensor import Tensor
from pullback.nn._module import Module

Layer = Callable[..., Any]


class _Holder(Module):
    """Holds layers: those of its attributes that can be called."""

    def _is_item(self, value: Any) -> bool:
        return callable(value)

    def _check_item(self, item: Any) -> Any:
        name = type(self).__name__
        if isinstance(item, type):
            raise TypeError(f"{name}: {item.__name__} is a class; call it to make a layer")
        if not callable(item):
            raise TypeError(f"{name}: expected a module or a function, not {type(item).__name__}")
        return item

    def _items(self) -> dict[str, Any]:
        note_use(self)
        is_item = self._is_item
        return {name: value for name, value in attributes(self).items() if is_item(value)}

    def _put(self, name: str, item: Any) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"{type(self).__name__}: {name!r} is no name, or has a dot")
        if hasattr(self, name) and name not in self._items():
            raise ValueError(f"{type(self).__name__}: the name {name!r} is taken")
        setattr(self, name, self._check_item(item))

    def __len__(self) -> int:
        return len(self._items())


class _ParameterHolder(_Holder):
    """Holds tensors, which it makes parameters."""

    def _is_item(self, value: Any) -> bool:
        return value is None or isinstance(value, Tensor)

    def _check_item(self, item: Any) -> Any:
        if not isinstance(item, Tensor | np.ndarray):
            raise TypeError(f"{type(self).__name__}: expected a tensor, not {type(item).__name__}")
        return item if isinstance(item, Parameter) else Parameter(item)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {np.shape(x)}" for name, x in self._items().items())


class _List(_Holder):
    def _place(self, index: int) -> str:
        names = list(self._items())
        if not -len(names) <= index < len(names):
            kind = "parameters" if isinstance(self, _ParameterHolder) else "layers"
            raise IndexError(
                f"{type(self).__name__}: index {index} is out of range for {len(names)} {kind}"
            )
        return names[index]

    def _renumber(self, items: list[Any]) -> None:
        for name in self._items():
            delattr(self, name)
        self.extend(items)

    def append(self, item: Any, /) -> Self:
        """Add an item at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[Any], /) -> Self:
        """Add items at the end."""
        free = (str(n) for n in itertools.count(len(self)) if not hasattr(self, str(n)))
        for item, name in zip(list(items), free, strict=False):
            self._put(name, item)
        return self

    def insert(self, index: int, item: Any, /) -> Self:
        """Add an item before `index`, and number all afresh."""
        items = list(self)
        items.insert(index, self._check_item(item))
        self._renumber(items)
        return self

    def pop(self, index: int = -1, /) -> Any:
        """Remove and return an item, and number the rest afresh."""
        item = self[index]
        del self[index]
        return item

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def __getitem__(self, index: int | slice) -> Any:
        return self._part(index) if isinstance(index, slice) else getattr(self, self._place(index))

    def _part(self, index: slice) -> _List:
        raise NotImplementedError

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._place(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    __iadd__ = extend


class Sequential(_List):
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
            self._put(str(name), layer)

    def _part(self, index: slice) -> Sequential:
        return Sequential(dict(list(self._items().items())[index]))

    def forward(self, x: Any, /) -> Any:
        for layer in self:
            x = layer(x)
        return x


class ModuleList(_List):
    """A list of modules. A plain list in an attribute works too, and gives the same keys.

    >>> layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    >>> list(layers.state_dict())
    ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _part(self, index: slice) -> ModuleList:
        return ModuleList(list(self)[index])


class ParameterList(_ParameterHolder, _List):
    """A list of parameters. Other tensors become parameters as they enter.

    >>> type(nn.ParameterList([pb.ones(2)])[0]).__name__
    'Parameter'
    """

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def _part(self, index: slice) -> ParameterList:
        return ParameterList(list(self)[index])


class _Dict(_Holder):
    def update(self, items: Any, /) -> None:
        """Set the items of a dict, or of a list of pairs."""
        for name, item in dict(items).items():
            self[name] = item

    def keys(self) -> Iterable[str]:
        """The names, in the order of their first setting."""
        return self._items().keys()

    def values(self) -> Iterable[Any]:
        """The items, in that order."""
        return self._items().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """The pairs `(name, item)`."""
        return self._items().items()

    def pop(self, name: str, /) -> Any:
        """Remove and return an item."""
        item = self[name]
        delattr(self, name)
        return item

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __getitem__(self, name: str) -> Any:
        return self._items()[name]

    __setitem__, __delitem__ = _Holder._put, pop


class ModuleDict(_Dict):
    """A dict of modules, whose keys are strings with no dot.

    >>> list(nn.ModuleDict({"head": nn.Linear(2, 1)}).state_dict())
    ['head.weight', 'head.bias']
    """

    def __init__(self, modules: Any = None) -> None:
        self.update(modules or {})


class ParameterDict(_ParameterHolder, _Dict):
    """A dict of parameters. Other tensors become parameters as they enter.

    >>> list(nn.ParameterDict({"gain": pb.ones(2)}).state_dict())
    ['gain']
    """

    def __init__(self, parameters: Any = None) -> None:
        self.update(parameters or {})
