"""The base of all layers and models."""

from __future__ import annotations

import reprlib
import textwrap
from collections.abc import Iterator
from typing import Any, Self

from pullback import tree
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.tensor import Parameter
from pullback._tensor.trees import Flat


class Module(Stateful):
    """A layer or a model: a mutable object, and a tree of the tensors in its attributes.

    A `Parameter` is trained; any other tensor is a buffer. Both may sit in lists, dicts and
    other modules. There is nothing to register, and no need to call `super().__init__()`.

    >>> class Scale(nn.Module):
    ...     def __init__(self, size):
    ...         self.gain = nn.Parameter(pb.ones(size))
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> pb.grad(lambda m: pb.sum(m(pb.asarray([2.0, 3.0]))))(Scale(2)).gain.tolist()
    [2.0, 3.0]
    """

    training: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        attributes(self)["training"] = True
        return self

    def __init__(self) -> None:
        pass  # so that a subclass without its own refuses arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and on all those inside it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {type(mode).__name__}")
        for module in Flat(self).modules:
            if isinstance(module, Module) and module.training is not mode:
                module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, frozen or not, after its dotted name."""
        pairs = tree.leaves_with_path(self)
        return ((_dotted(path), leaf) for path, leaf in pairs if isinstance(leaf, Parameter))

    def parameters(self) -> Iterator[Parameter]:
        """Each parameter once, frozen or not."""
        return Parameters(self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Train all parameters and put them on the tape, or freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self) -> None:
        """Set the `grad` of each parameter to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def extra_repr(self) -> str:
        """The settings to show when the module is printed."""
        return ""

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [
            f"({_dotted((name, *path))}): {_shown(leaf)}"
            for name, value in attributes(self).items()
            for path, leaf in tree.leaves_with_path(value, _is_module)
            if callable(leaf)
        ]
        inside = self.extra_repr()
        if lines:
            inside = "\n" + textwrap.indent("\n".join(filter(None, [inside, *lines])), "  ") + "\n"
        return f"{type(self).__name__}({inside})"


class Parameters(Iterator[Parameter]):
    """Remembers its module, so that an optimiser can take gradients of that module's shape."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._rest = (leaf for leaf in Flat(module).leaves if isinstance(leaf, Parameter))

    def __next__(self) -> Parameter:
        return next(self._rest)


def _is_module(x: Any) -> bool:
    return isinstance(x, Module)


def _shown(layer: Any) -> str:
    return getattr(layer, "__name__", None) or repr(layer)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
