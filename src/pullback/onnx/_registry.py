"""The table of lowerings: functions that give an operator's meaning in our operations.

A lowering's signature says how it is called. The operator's inputs come in order, and are read as
their annotations say. Its attributes come by name, in lower case, with the defaults of the model's
opset; a `Literal` lists the values that are implemented. So a parameter such as `axes` serves the
opsets where it is an attribute and those where it is an input. A lowering may also ask for `opset`,
and for `outputs`, the number of results that the node names.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pullback._ir.sizes import Dim
from pullback._support.dtypes import DType
from pullback._tensor.tensor import Tensor
from pullback.onnx._values import element_type, items, numbers, sizes, tensor

F = TypeVar("F", bound=Callable[..., Any])


def _one(values: list[Any]) -> Any:
    if len(values) != 1:
        raise ValueError(f"expected one value, not {len(values)}")
    return values[0]


# Settings. An initializer that is read in one of these ways is never trained.
Fixed = Annotated[Tensor, tensor]
Numbers = Annotated[list[Any], numbers]
Number = Annotated[Any, lambda value: _one(numbers(value))]
Sizes = Annotated[list[Dim], sizes]
Count = Annotated[Dim, lambda value: _one(sizes(value))]
Items = Annotated[list[Any], items]
Unread = Annotated[Any, None]  # only its shape or type is used
Type = Annotated[DType, lambda code: element_type(code) if code else None]  # for attributes
Flag = Literal[0, 1]


def _core(annotation: Any) -> Any:
    """Without `| None`."""
    options = get_args(annotation)
    is_optional = get_origin(annotation) in (Union, type(int | None)) and type(None) in options
    return options[0] if is_optional else annotation


class Slot:
    """A parameter of a lowering."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        kind = _core(parameter.annotation)
        marks = getattr(kind, "__metadata__", ())
        self.is_setting, self.is_unread = bool(marks and marks[0]), marks == (None,)
        self.convert = marks[0] if marks else tensor if kind is Tensor else None
        self.choices = get_args(kind) if get_origin(kind) is Literal else ()
        self.is_type = kind is Type

    def read(self, value: Any) -> Any:
        return self.convert(value) if self.convert and value is not None else value


class Lowering:
    def __init__(self, function: Callable[..., Any], since: int) -> None:
        self.function, self.since = function, since
        parameters = inspect.signature(function).parameters.values()
        self.named = {p.name: Slot(p) for p in parameters}
        self._inputs = [self.named[p.name] for p in parameters if p.kind <= p.VAR_POSITIONAL]

    def slot(self, position: int) -> Slot:
        return self._inputs[min(position, len(self._inputs) - 1)]

    def __call__(self, inputs: Sequence[Any], attributes: dict[str, Any]) -> tuple[Any, ...]:
        given = (self.slot(position).read(x) for position, x in enumerate(inputs))
        named = {name: self.named[name].read(value) for name, value in attributes.items()}
        results = self.function(*given, **named)
        return results if type(results) is tuple else (results,)


LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str, since: int = 1) -> Callable[[F], F]:
    """Enter a function as the lowering of these operators, from the opset `since` on."""

    def enter(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(names, Lowering(function, since)))
        return function

    return enter
