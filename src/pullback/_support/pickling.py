"""Stable names for what pickles hold, so that moving a private module breaks no stored file.

A pickle names a class by its `__module__`, which `inspect` needs to find its source. So objects
pickle as a call of `pullback._unpickle` with a registered name, such as "pullback.nn.Linear".
Stored files hold these names: never change one.
"""

import copyreg
import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T")
_by_name: dict[str, Any] = {}
_names: dict[Any, str] = {}


def pickles_as(name: str) -> Callable[[T], T]:
    """Register a class, or a function that rebuilds objects, under a name in a public package."""

    def register(thing: Any) -> Any:
        _by_name[name], _names[thing] = thing, name
        if isinstance(thing, type):
            copyreg.pickle(thing, _reduce_instance)  # by exact type, so not for users' subclasses
        return thing

    return register


def register_public_names(namespace: dict[str, Any]) -> None:
    """Make the classes and functions of a public package pickle under their names in it."""
    package = namespace["__name__"]
    for name in namespace["__all__"]:
        thing: Any = namespace.get(name)
        if isinstance(thing, type | FunctionType) and thing.__qualname__ == name:
            if isinstance(thing, type):
                pickles_as(f"{package}.{name}")(thing)
            elif thing.__module__.startswith("pullback._") or f"{package}._" in thing.__module__:
                thing.__module__ = package


def encode_class(kind: Any) -> Any:
    """The name of a registered class. Anything else stays as it is."""
    return _names.get(kind, kind)


def decode_class(kind: Any) -> Any:
    """The inverse of `encode_class`. It loads the package that registers the name."""
    if not (isinstance(kind, str) and kind.startswith("pullback.")):
        return kind
    importlib.import_module(kind.rpartition(".")[0])
    if kind not in _by_name:
        raise ValueError(f"unpickling: {kind} is unknown; a later release may have written it")
    return _by_name[kind]


def reduce_to(maker: Any, *args: Any) -> tuple[Any, ...]:
    """The result of `__reduce__` for the object `maker(*args)`, where `maker` is registered."""
    return _unpickle, (_names[maker], *args)


def _reduce_instance(instance: Any) -> tuple[Any, ...]:
    reduced: Any = object.__reduce_ex__(instance, 2)
    if reduced[0] is _unpickle:  # the class has its own `__reduce__`
        return tuple(reduced)
    _, (kind, *args), *state = reduced
    return *reduce_to(kind, *args), *state


def _unpickle(name: str, *args: Any) -> Any:
    """Call a registered function, or make an instance of a class and leave its state to pickle."""
    maker = decode_class(name)
    return maker.__new__(maker, *args) if isinstance(maker, type) else maker(*args)


_unpickle.__module__ = "pullback"
