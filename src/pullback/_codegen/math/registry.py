"""The kernel code of each elementary function, by the name of its primitive."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

REAL: dict[str, Callable[..., Any]] = {}
COMPLEX: dict[str, Callable[..., Any]] = {}


def implements(name: str, table: dict[str, Callable[..., Any]] = REAL) -> Callable[[F], F]:
    def enter(function: F) -> F:
        table[name] = function
        return function

    return enter
