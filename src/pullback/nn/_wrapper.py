"""Modules that only hold the settings of a function."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from pullback._support.hints.calls import explain_keywords
from pullback.nn._module import Module


class Wrapper(Module):
    """`class ELU(Wrapper, of=elu)` is a module that calls `elu`.

    The function's first `inputs` parameters come from the call. The rest are the module's
    arguments and attributes, except `training`, which is the module's mode. Those named in
    `last` come last, in that order.
    """

    _function: ClassVar[Callable[..., Any]]
    _signature: ClassVar[inspect.Signature]
    _passed: ClassVar[tuple[str, ...]]

    if TYPE_CHECKING:

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __init_subclass__(
        cls, of: Callable[..., Any] | None = None, inputs: int = 1, last: tuple[str, ...] = ()
    ) -> None:
        super().__init_subclass__()
        if of is None:  # a user's subclass
            return
        rest = list(inspect.signature(of).parameters.values())[inputs:]
        rest = [p for p in rest if p.name != "foreign"]  # see `_support/hints/calls.py`
        rest.sort(key=lambda p: last.index(p.name) if p.name in last else -1)
        cls._function, cls._passed = staticmethod(of), tuple(p.name for p in rest)
        cls._signature = inspect.Signature([p for p in rest if p.name != "training"])
        cls._shown_settings = tuple(name for name in cls._signature.parameters if name != "inplace")
        cls.__doc__ = cls.__doc__ or f"`{of.__name__}` as a module."

        def initialize(self: Wrapper, *args: Any, **kwargs: Any) -> None:
            self._configure(args, kwargs)

        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        shown = inspect.Signature([own, *cls._signature.parameters.values()])
        initialize.__signature__ = shown  # type: ignore[attr-defined]
        cls.__init__ = initialize  # type: ignore[method-assign]

    def _configure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            name, parameters = type(self).__name__, self._signature.parameters
            takes = ", ".join(parameters) or "no arguments"
            hint = explain_keywords(name, parameters, kwargs)
            raise TypeError(hint or f"{name}: {error}; it takes {takes}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            setattr(self, name, value)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        settings = {name: getattr(self, name) for name in self._passed}
        return type(self)._function(*inputs, **named, **settings)
