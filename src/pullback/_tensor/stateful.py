"""Objects whose attributes transformations follow: the base of modules and optimisers."""

from typing import Any, Self

from pullback._support.options import options
from pullback._tensor.scope import tracing


class Stateful:
    """A mutable object and a tree. A trace notes its attributes when it first meets it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if scope := tracing.scope:
            scope.young[id(self)] = self
        return self

    def __getattribute__(self, name: str) -> Any:
        if tracing.scope:
            note_use(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        note_use(self)
        object.__setattr__(self, name, value)
        options.touch()

    def __delattr__(self, name: str) -> None:
        note_use(self)
        object.__delattr__(self, name)
        options.touch()


def attributes(module: Stateful) -> dict[str, Any]:
    """Its `__dict__`. A trace does not notice reads and writes that go through this."""
    found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return found


def note_use(module: Stateful) -> None:
    scope, key = tracing.scope, id(module)
    while scope and key not in scope.used and key not in scope.young:
        scope.used[key] = module, dict(attributes(module))
        scope = scope.parent
