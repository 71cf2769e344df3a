"""Hints for names that do not exist: in classes, in modules, and in imports.

Type checkers see none of this, and so still flag those names.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from pullback._support.hints.calls import hide_foreign, with_hints
from pullback._support.hints.table import explain, find_hints, list_attributes


def _refuse_name(problem: str, key: str) -> NoReturn:
    # Given a `name`, Python would append its own guess, as in "Did you mean: 'tan'?".
    raise AttributeError(explain(problem, key), name=None)


class MissingAttribute:
    """A descriptor that raises. Unlike `__getattr__`, it does not slow other attributes down."""

    __slots__ = ("_home", "_name")

    def __init__(self, home: type, name: str) -> None:
        self._home, self._name = home, name

    def __get__(self, instance: object, kind: type) -> Any:
        home, name = self._home, self._name
        if any(name in vars(base) for base in kind.__mro__[kind.__mro__.index(home) + 1 :]):
            return getattr(super(home, kind if instance is None else instance), name)  # a mixin's
        _refuse_name(
            f"{kind.__name__!r} object has no attribute {name!r}", f"{home.__name__}.{name}"
        )


def _list_real_attributes(self: object) -> list[str]:
    """`dir`, without the names that only give hints."""
    bases = [vars(base) for base in reversed(type(self).__mro__)]
    namespaces = [*bases, getattr(self, "__dict__", {})]
    return [*{k for own in namespaces for k, x in own.items() if type(x) is not MissingAttribute}]


def hint_attributes(kind: type) -> None:
    """Give a class the hints for the attributes that it lacks."""
    for name in list_attributes(kind.__name__).difference(dir(kind)):
        setattr(kind, name, MissingAttribute(kind, name))
    kind.__dir__ = _list_real_attributes  # type: ignore[method-assign, assignment]


def refuse_in_module(module: str, name: str) -> NoReturn:
    problem = f"module {module!r} has no attribute {name!r}"
    if name.startswith("_") or not find_hints(f"{module}.{name}"):
        raise AttributeError(problem)
    _refuse_name(problem, f"{module}.{name}")


def hint_module(namespace: dict[str, Any], *wrapped: Callable[..., Any]) -> None:
    """Give a public module its hints. The `wrapped` functions and classes get `with_hints`."""
    namespace.setdefault("__getattr__", partial(refuse_in_module, namespace["__name__"]))
    for name in namespace["__all__"]:
        hide_foreign(namespace.get(name))
    for thing in wrapped:
        if isinstance(thing, type):
            thing.__init__ = with_hints(thing.__init__)  # type: ignore[misc]
        else:
            namespace[thing.__name__] = with_hints(thing)


class ImportHints:
    """The last finder on `sys.meta_path`, so it sees only the imports that have failed."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("pullback.") and "._" not in name and find_hints(name):
            # With a `name`, `from pullback import cat` would swallow the error and raise its own.
            raise ModuleNotFoundError(explain(f"cannot import {name}", name))


def hint_imports() -> None:
    if ImportHints not in sys.meta_path:
        sys.meta_path.append(ImportHints)
