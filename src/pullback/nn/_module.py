"""The base of all layers and models."""

from __future__ import annotations

import reprlib
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, ParamSpec, Protocol, Self, TypeVar, cast

import numpy as np

import pullback as pb
from pullback import tree
from pullback._support.dtypes import INEXACT, KIND, accumulator_type, canonical
from pullback._tensor.hooks import RemovableHandle
from pullback._tensor.parameter import Parameter
from pullback._tensor.parts import link
from pullback._tensor.patterned import SparseBase
from pullback._tensor.placement import parse_device
from pullback._tensor.scope import assign, read
from pullback._tensor.stateful import Stateful, attributes, note_use
from pullback._tensor.tensor import DETACHED, Tensor
from pullback._tensor.trees import FlatTree
from pullback.nn._hooks import Hooks, add_hook, run_hooks
from pullback.nn._state import IncompatibleKeys, load
from pullback.nn._summary import table


class _Switching(threading.local):
    modules: tuple[int, ...] = ()  # whose `train` is running; an inner one may link back to them


_switching = _Switching()


P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class _HasForward(Protocol[P, R_co]):
    """Tells type checkers that calling a module has the type of its `forward`."""

    _hooks: Hooks

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Module(Stateful):
    """A layer or a model: a mutable object, and a tree of the tensors in its attributes.

    A `Parameter` is trained; any other tensor is a buffer. Both may sit in lists, dicts and
    other modules. There is nothing to register, and no need to call `super().__init__()`.

    Attributes:
        training: Whether it is in training mode, as it is at first. See `train`.

    >>> class Scale(nn.Module):
    ...     def __init__(self, size):
    ...         self.gain = nn.Parameter(pb.ones(size))
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> pb.grad(lambda m: pb.sum(m(pb.asarray([2.0, 3.0]))))(Scale(2)).gain.tolist()
    [2.0, 3.0]
    """

    training: bool
    _shown_settings: ClassVar[tuple[str, ...]] = ()  # the attributes that `extra_repr` shows
    _has_wide_buffers: ClassVar[bool] = False  # they accumulate, so `to` keeps them from half types
    _casts_buffers: ClassVar[bool] = True  # if not, `to` only moves them
    _widens_weights: ClassVar[bool] = False  # it computes in float32 even if they are narrower
    _is_quantizable: ClassVar[bool] = True
    _hooks: Hooks = ()
    _unsaved_buffers: frozenset[str] = frozenset()  # these stay out of the state dict

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        attributes(self)["training"] = True
        return self

    def __init__(self) -> None:
        pass  # so that a subclass without its own refuses arguments

    def __call__(self: _HasForward[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if hooks := self._hooks:
            return cast(R, run_hooks(hooks, self, args, kwargs))
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each call. A result replaces the output.

        Under `jit` a hook runs while the function is traced, as `forward` does, so return what it
        collects from that function.

        Args:
            prepend: Run it before the other hooks.
            with_kwargs: Pass the keyword arguments too, after `args`.

        Returns:
            A handle. Its `remove()`, or the end of a `with` block, ends the calls.

        >>> layer, seen = nn.ReLU(), []
        >>> with layer.register_forward_hook(lambda module, args, y: seen.append(y.tolist())):
        ...     _ = layer(pb.asarray([-1.0, 2.0]))
        >>> seen
        [[0.0, 2.0]]
        """
        return add_hook(self, hook, True, prepend, with_kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each call. A result replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, whose result is such a pair.
        """
        return add_hook(self, hook, False, prepend, with_kwargs)

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module, and call `train` on those inside it.

        The mode decides whether dropout acts, and which statistics batch norm uses. It returns the
        module.

        >>> nn.Dropout().train(False)(pb.ones(2)).tolist()
        [1.0, 1.0]
        """
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {type(mode).__name__}")
        if self.training is not mode:
            self.training = mode
        outer = _switching.modules
        _switching.modules = around = (*outer, id(self))
        try:
            for member in FlatTree(list(attributes(self).values()), is_leaf=_is_module).leaves:
                if isinstance(member, Module) and id(member) not in around:
                    member.train(mode)
        finally:
            _switching.modules = outer
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def add_module(self, name: str, module: Module | None) -> None:
        """Set an attribute to a module."""
        _register(self, "add_module", name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set an attribute to a parameter."""
        _register(self, "register_parameter", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Set an attribute to a tensor that is not trained, nor saved unless `persistent`."""
        if tensor is not None:
            tensor = tensor.detach() if isinstance(tensor, Parameter) else pb.asarray(tensor)
        _register(self, "register_buffer", name, tensor, Tensor)
        if persistent == (name in self._unsaved_buffers):
            self._unsaved_buffers ^= {name}

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one, as `(name, module)`, once each."""
        return _once((name, x) for name, x in _members(self) if isinstance(x, Module))

    def children(self) -> Iterator[Module]:
        """Each module directly inside this one, once."""
        return (module for _, module in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module and all inside it, as `(dotted name, module)`, once each."""
        return _once((name, x) for name, x in _walk(self) if isinstance(x, Module))

    def modules(self) -> Iterator[Module]:
        """This module and each one inside it, once."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """The module with this dotted name. If there is none, it raises `AttributeError`."""
        for name, module in _walk(self):
            if name == target and isinstance(module, Module):
                return module
        raise AttributeError(f"get_submodule: {type(self).__name__} has no module {target!r}")

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, frozen or not, as `(dotted name, parameter)`, once each.

        Args:
            prefix: Put before each name.
            recurse: Include those of the modules inside this one.

        >>> [(name, x.shape) for name, x in nn.Linear(3, 2).named_parameters()]
        [('weight', (2, 3)), ('bias', (2,))]
        """
        return _tensors(self, True, prefix, recurse)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, frozen or not."""
        return Parameters(self) if recurse else (x for _, x in _tensors(self, True, "", False))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Like `named_parameters`, for the tensors that are not parameters."""
        return _tensors(self, False, prefix, recurse)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each tensor that is no parameter, once."""
        return (x for _, x in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` once on each module, inner ones first, and last on this one."""
        for _, module in list(_once(_walk(self, inner_first=True))):
            if isinstance(module, Module):
                fn(module)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The present values of the parameters and buffers, by their dotted names.

        Later training does not change them. A tied tensor stands under each of its names.

        >>> list(nn.Sequential(nn.Linear(2, 3)).state_dict())
        ['0.weight', '0.bias']
        """
        state = saved_state(self)
        values = {id(x): link(x.detach(), x, DETACHED) for x in state.values()}
        return {name: values[id(x)] for name, x in state.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Give the parameters and buffers these values: tensors, or NumPy's or PyTorch's arrays.

        They stay the same objects, of the same types, so optimisers and jitted functions follow.

        Args:
            strict: Require exactly the module's keys.

        Returns:
            A named tuple of the `missing_keys` and the `unexpected_keys`.

        Raises:
            ValueError: If a shape differs, or with `strict`, a key. Nothing is then changed.

        >>> layer = nn.Linear(2, 1)
        >>> layer.load_state_dict({"weight": np.ones((1, 2))}, strict=False).missing_keys
        ['bias']
        """
        return load(type(self).__name__, saved_state(self), state_dict, strict, saved_modules(self))

    def to(self, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Self:
        """Move the tensors to a device, and cast the floating ones to a type, in place.

        A dtype may stand in the place of `device`, and `non_blocking` is ignored. The running
        statistics of batch norm stay float32 in a half-precision module, and the totals of a
        metric keep their type.

        Returns:
            The module itself.

        Raises:
            TypeError: If `dtype` is not a floating or complex type.

        >>> nn.Linear(2, 3).to(pb.bfloat16).weight.dtype == pb.bfloat16
        True
        """
        if dtype is None and isinstance(device, type | np.dtype):
            device, dtype = None, device
        parse_device("to", device)
        if dtype is not None and (dtype := canonical(dtype)) not in INEXACT:
            raise TypeError(f"to: a module can only be cast to a floating type, not {dtype}")
        wide = {id(x) for m in self.modules() if m._has_wide_buffers for x in m.buffers(False)}
        kept = {id(x) for m in self.modules() if not m._casts_buffers for x in m.buffers(False)}
        for x in [*self.parameters(), *self.buffers()]:
            # A real type would drop the imaginary parts of a complex tensor.
            is_cast = (
                dtype is not None and KIND[x.dtype] in ("f", KIND[dtype]) and id(x) not in kept
            )
            wanted = (accumulator_type(dtype) if id(x) in wide else dtype) if is_cast else x.dtype
            if wanted is not x.dtype or device not in (None, x._get_device()):
                assign(x, read(pb.astype(x.detach(), wanted, device=device)))
                if x.grad is not None:
                    x.grad = pb.astype(x.grad, wanted, device=device)
        return self

    def float(self) -> Self:
        """The same as `to(pb.float32)`."""
        return self.to(pb.float32)

    def double(self) -> Self:
        """The same as `to(pb.float64)`."""
        return self.to(pb.float64)

    def half(self) -> Self:
        """The same as `to(pb.float16)`."""
        return self.to(pb.float16)

    def bfloat16(self) -> Self:
        """The same as `to(pb.bfloat16)`."""
        return self.to(pb.bfloat16)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Train all parameters and put them on the tape, or freeze them.

        `backward` needs this, and `pb.grad` does not. Optimisers leave frozen parameters alone.

        >>> layer = nn.Linear(2, 1).requires_grad_()
        >>> layer(pb.asarray([3.0, 4.0])).sum().backward()
        >>> layer.weight.grad.tolist()
        [[3.0, 4.0]]
        """
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        if requires_grad:  # or the first step would be another program than the later ones
            pb.realize(list(self.buffers()))
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the `grad` of each parameter to None, or else to zeros."""
        for x in self.parameters():
            x.grad = None if set_to_none or x.grad is None else pb.zeros_like(x.grad)

    def summary(self, depth: int = 2) -> str:
        """A table of the modules down to `depth`, with the number of parameters in each."""
        levels = {id(self): 0}
        for module in (named := dict(self.named_modules())).values():
            for child in module.children():
                levels.setdefault(id(child), levels[id(module)] + 1)
        rows = [
            ("  " * level + f"{name}: " * bool(name) + type(x).__name__, list(x.parameters()))
            for name, x in named.items()
            if (level := levels[id(x)]) <= depth
        ]
        return table(rows, list(self.buffers()))

    def extra_repr(self) -> str:
        """The settings to show when the module is printed."""
        names = type(self)._shown_settings
        return ", ".join(f"{name}={_format_setting(getattr(self, name))}" for name in names)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [
            f"({_join_path((name, *path))}): {_format_layer(leaf)}"
            for name, value in attributes(self).items()
            for path, leaf in tree.leaves_with_path(value, _is_module)
            if callable(leaf) and name != "_hooks"
        ]
        inside = self.extra_repr()
        if lines:
            inside = "\n" + textwrap.indent("\n".join(filter(None, [inside, *lines])), "  ") + "\n"
        return f"{type(self).__name__}({inside})"


class Parameters(Iterator[Parameter]):
    """Remembers its module, so that an optimiser can take gradients of that module's shape."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._rest = (leaf for leaf in FlatTree(module).leaves if isinstance(leaf, Parameter))

    def __next__(self) -> Parameter:
        return next(self._rest)


def check_module(operation: str, module: Any) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{operation}: expected a module, not {type(module).__name__}")


def _register(module: Module, operation: str, name: str, value: Any, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{operation}: expected a {kind.__name__}, not {type(value).__name__}")
    if not name or "." in name or hasattr(type(module), name):
        raise ValueError(f"{operation}: the name {name!r} is empty, has a dot or is taken")
    setattr(module, name, value)


def _tensors(
    module: Module, trained: bool, prefix: str, recurse: bool
) -> Iterator[tuple[str, Any]]:
    return _once(
        (_add_prefix(prefix, name), x)
        for name, x in (_walk if recurse else _members)(module)
        if isinstance(x, Tensor) and isinstance(x, Parameter) == trained
    )


def saved_state(module: Module) -> dict[str, Tensor]:
    return {name: x for name, x in _walk(module, saved=True) if isinstance(x, Tensor)}


def saved_modules(module: Module, name: str = "") -> dict[str, Module]:
    return {key: x for key, x in _walk(module, name, saved=True) if isinstance(x, Module)}


def _members(module: Module, saved: bool = False) -> Iterator[tuple[str, Any]]:
    """The tensors and modules in its attributes, and in the containers among those."""
    note_use(module)
    for name, value in list(attributes(module).items()):
        if not (saved and name in module._unsaved_buffers):
            for path, leaf in tree.leaves_with_path(
                value, lambda x: isinstance(x, Module | SparseBase)
            ):
                if isinstance(leaf, SparseBase):  # with its pattern, which `tree` leaves out
                    yield from (
                        (_join_path((name, *path, x)), getattr(leaf, x)) for x in leaf._parts
                    )
                elif isinstance(leaf, Tensor | Module):
                    yield _join_path((name, *path)), leaf


def _walk(
    module: Module,
    name: str = "",
    around: tuple[int, ...] = (),
    saved: bool = False,
    inner_first: bool = False,
) -> Iterator[tuple[str, Any]]:
    """The module and all in it, under every name, except through a link to an outer module."""
    around = (*around, id(module))
    if not inner_first:
        yield name, module
    for key, member in _members(module, saved):
        if isinstance(member, Tensor):
            yield _add_prefix(name, key), member
        elif id(member) not in around:
            yield from _walk(member, _add_prefix(name, key), around, saved, inner_first)
    if inner_first:
        yield name, module


def _once(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for pair in pairs:
        first.setdefault(id(pair[1]), pair)
    return iter(first.values())


def _add_prefix(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _format_setting(value: Any) -> str:
    return f"<{value.shape}>" if isinstance(value, Tensor | np.ndarray) else repr(value)


def _is_module(x: Any) -> bool:
    return isinstance(x, Module)


def _format_layer(layer: Any) -> str:
    return getattr(layer, "__name__", None) or repr(layer)


def _join_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
