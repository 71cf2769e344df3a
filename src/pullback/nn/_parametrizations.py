"""Weights that are computed from other parameters whenever they are read, as in PyTorch."""

import copyreg
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import pullback as pb
from pullback import random
from pullback._array.arguments import axis_of, whole_number
from pullback._support.pickling import decode_class, encode_class, pickles_as, reduce_to
from pullback._tensor.parameter import Parameter
from pullback._tensor.parts import Lens, Write, link
from pullback._tensor.stateful import attributes, note_use
from pullback._tensor.tensor import Tensor
from pullback.nn._blocks import Blocks
from pullback.nn._containers import ModuleDict, ModuleList, ParameterDict, ParameterList
from pullback.nn._convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from pullback.nn._linear import Linear
from pullback.nn._module import Module, check_module
from pullback.nn._normalization import normalize
from pullback.nn._operands import floats

M = TypeVar("M", bound=Module)
WARM_UP = 15  # power iterations before the first use, as in PyTorch


@pickles_as("pullback.nn.WeightNorm")
class _WeightNorm(Module):
    """A weight from its lengths and its directions."""

    def __init__(self, axes: tuple[int, ...] | None) -> None:
        self.axes = axes

    def _measure(self, x: Tensor) -> Tensor:
        if self.axes == ():
            return pb.abs(x)
        return pb.linalg.vector_norm(x, axis=self.axes, keepdims=self.axes is not None)

    def forward(self, lengths: Tensor, directions: Tensor) -> Tensor:
        (g, v), dtype = floats("weight_norm", lengths, directions)
        return pb.astype(v * (g / self._measure(v)), dtype)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, ...]:
        lengths = self._measure(weight)
        return lengths, pb.where(lengths == 0, 1, weight)  # zeros have no direction to divide by


@pickles_as("pullback.nn.SpectralNorm")
class _SpectralNorm(Module):
    """A weight over its largest singular value, for which `_u` and `_v` are the vectors so far."""

    def __init__(self, weight: Tensor, n_power_iterations: int, axis: int, eps: float) -> None:
        self.n_power_iterations, self.axis, self.eps = n_power_iterations, axis, eps
        if weight.ndim > 1:
            matrix = self._as_matrix(weight.detach())
            self._u, self._v = pb.zeros_like(matrix[:, 0]), pb.zeros_like(matrix[0])
            self._v[...] = random.normal(matrix.shape[1:])
            self.warm_up(weight)

    def warm_up(self, weight: Tensor) -> None:
        """Fit the vectors to a new weight, so that it is normalised even before any training."""
        if weight.ndim > 1:
            (matrix, v), _ = floats("spectral_norm", self._as_matrix(weight.detach()), self._v)
            self._u[...], self._v[...] = self._iterate(matrix, v, WARM_UP)

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return pb.reshape(pb.moveaxis(weight, self.axis, 0), (weight.shape[self.axis], -1))

    def _iterate(self, matrix: Tensor, v: Tensor, count: int) -> tuple[Tensor, Tensor]:
        for _ in range(count):
            u = normalize(matrix @ v, axis=0, eps=self.eps)
            new = normalize(u @ matrix, axis=0, eps=self.eps)
            v = pb.where(pb.any(new != 0), new, v)  # or a weight of zeros would stop it for good
        return u, v

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, axis=0, eps=self.eps)
        (weight, u, v), dtype = floats("spectral_norm", weight, self._u, self._v)
        matrix = self._as_matrix(weight)
        if self.training:
            u, v = self._iterate(matrix.detach(), v, self.n_power_iterations)
            self._u[...], self._v[...] = u.detach(), v.detach()
        return pb.astype(weight / pb.vecdot(u.detach(), matrix @ v.detach()), dtype)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, ...]:
        return (weight,)


class Correction(Module):
    """A step that adds something to a weight. A linear layer need not form their sum."""

    def multiply(self, x: Tensor) -> Tensor:
        """What it adds to the layer's result."""
        raise NotImplementedError


@pickles_as("pullback.nn.ParametrizationList")
class _ParametrizationList(ModuleList):
    """The steps that compute one weight, and the parameters that the first of them takes."""

    original: Parameter | Blocks

    def __init__(self, first: Any, weight: Parameter | Blocks) -> None:
        """A weight that is only quantised has no `first` step."""
        is_kept = first is None or isinstance(first, Correction | _SpectralNorm)
        if is_kept:  # the same tensor, so that ties and optimisers keep it
            self.original = weight
        elif isinstance(weight, Parameter):
            for at, value in enumerate(first.right_inverse(weight.detach())):
                setattr(self, f"original{at}", _new_parameter(value, weight))
        super().__init__([] if first is None else [first])

    def _is_item(self, value: Any) -> bool:
        return callable(value) and not isinstance(value, Blocks)

    def _originals(self) -> list[Any]:
        note_use(self)
        return [x for name, x in attributes(self).items() if name.startswith("original")]

    def _get_anchor(self) -> Tensor:
        """A tensor that is stored for the weight."""
        last: Tensor | Blocks = self._originals()[-1]
        return last.scale if isinstance(last, Blocks) else last

    def forward(self, count: int | None = None) -> Tensor:
        """The weight after `count` steps, or after all."""
        values = [x() if isinstance(x, Blocks) else x for x in self._originals()]
        for step in list(self)[:count]:
            values = [step(*values)]
        weight: Tensor = values[0]
        return weight

    def _store(self, weight: Any) -> None:
        """Give the parameters values that stand for `weight`."""
        originals = self._originals()
        if isinstance(originals[-1], Blocks):
            raise TypeError(
                "a quantised weight cannot change: call nn.remove_parametrizations first"
            )
        if (weight := pb.asarray(weight).detach()).shape != originals[-1].shape:
            raise ValueError(
                f"a parametrised weight of shape {originals[-1].shape} cannot become {weight.shape}"
            )
        with pb.no_grad():
            for step in list(self)[:0:-1]:
                (weight,) = step.right_inverse(weight)
            for x, value in zip(originals, self[0].right_inverse(weight), strict=True):
                x[...] = value
            for step in self:
                if isinstance(step, _SpectralNorm):
                    step.warm_up(weight)


def _lift(steps: _ParametrizationList, write: Write, whole: Tensor, is_detached: bool) -> None:
    weight = pb.copy(_peek(steps))
    write(weight, True)
    steps._store(weight)


def _peek(steps: _ParametrizationList) -> Tensor:
    """The present weight, with no further power iteration."""
    mode = steps.training
    try:
        weight: Tensor = steps.eval()()
    finally:
        steps.train(mode)
    return weight.detach()


_COMPUTED = Lens(_lift)  # so that `nn.init.normal_(layer.weight)` reaches the parameters


def _new_parameter(value: Tensor, like: Parameter | Blocks) -> Parameter:
    if isinstance(like, Blocks):
        return Parameter(value, requires_grad=False)
    x = Parameter(value, requires_grad=like.requires_grad)
    if like._taped:
        x.requires_grad_()
    return x


def get_steps(module: Module, name: str) -> _ParametrizationList | None:
    note_use(module)
    table = attributes(module).get("parametrizations")
    steps = getattr(table, name, None) if isinstance(table, ModuleDict) else None
    return steps if isinstance(steps, _ParametrizationList) else None


class _Parametrized(Module):
    """Joins the class of a layer, whose parametrised attributes it reads and writes."""

    _plain_class: type[Module]

    def __getattr__(self, name: str) -> Any:
        if (steps := get_steps(self, name)) is not None:
            return link(steps(), steps._get_anchor(), _COMPUTED, steps)
        if fallback := getattr(super(), "__getattr__", None):
            return fallback(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if (steps := get_steps(self, name)) is None:
            super().__setattr__(name, value)
        elif isinstance(value, Parameter):
            raise TypeError(
                f"{type(self).__name__}: {name} is computed, so it cannot be a Parameter. Assign "
                "a plain tensor, or call nn.remove_parametrizations first."
            )
        else:
            steps._store(value)


class _ParametrizedLinear(_Parametrized):
    def forward(self: Any, x: Any, /) -> Any:
        steps = get_steps(self, "weight")
        if steps is None or not all(isinstance(step, Correction) for step in steps):
            return super().forward(x)
        blocks = getattr(steps, "original", None)
        if isinstance(blocks, Blocks) and isinstance(x, Tensor) and blocks.suits(x):
            y = blocks.multiply(x) if self.bias is None else blocks.multiply(x) + self.bias
        else:
            y = self._multiply(x, steps(0))
        return pb.astype(sum((step.multiply(x) for step in steps), y), y.dtype)


@cache
def _parametrized_class(plain: type[Module]) -> type[Module]:
    # A class that is made at run time can only be pickled through a metaclass of its own.
    meta: Any = type("ParametrizedType", (type(plain),), {})
    copyreg.pickle(meta, lambda _: reduce_to(_rebuild_class, encode_class(plain)))
    fields = {"_plain_class": plain, "__doc__": plain.__doc__, "__module__": plain.__module__}
    joined = _ParametrizedLinear if plain.forward is Linear.forward else _Parametrized
    made: type[Module] = meta(f"Parametrized{plain.__name__}", (joined, plain), fields)
    return made


@pickles_as("pullback.nn.parametrized_class")
def _rebuild_class(plain: Any) -> type[Module]:
    return _parametrized_class(decode_class(plain))


def check_parametrizable(operation: str, layer: Module) -> None:
    """A container lists its stored items, so a computed one would drop out of it."""
    if isinstance(layer, ParameterList | ParameterDict):
        raise TypeError(
            f"{operation}: an item of a {type(layer).__name__} cannot be computed; "
            "make the weight an attribute of a module"
        )


def _find_weight(operation: str, module: Module, name: str) -> Tensor:
    check_module(operation, module)
    check_parametrizable(operation, module)
    if (steps := get_steps(module, name)) is not None:
        return _peek(steps)
    if not isinstance(weight := getattr(module, name, None), Parameter):
        raise ValueError(f"{operation}: {type(module).__name__} has no parameter {name!r}")
    floats(operation, weight)
    return weight


def list_weights(module: Module) -> Iterator[tuple[str, Module, str, Any]]:
    """Each layer after its path, with the name of a weight and what is stored for that."""
    for path, layer in module.named_modules():
        if "parametrizations" in path.split("."):
            continue
        own = attributes(layer)
        for name, x in own.items():
            if isinstance(x, Parameter) or (name == "weight" and layer._widens_weights):
                yield path, layer, name, x
        for name in own.get("parametrizations", ()):
            if (steps := get_steps(layer, name)) is not None:
                yield (
                    path,
                    layer,
                    name,
                    steps.original if hasattr(steps, "original") else _peek(steps),
                )


def replace_original(module: Module, name: str, blocks: Blocks) -> None:
    """From now on the weight is computed from `blocks`."""
    if (steps := get_steps(module, name)) is None:
        setattr(module, name, blocks)
        parametrize(module, name, None)
    else:
        steps.original = blocks


def parametrize(module: M, name: str, step: Module | None) -> M:
    if (steps := get_steps(module, name)) is None:
        steps = _ParametrizationList(step, getattr(module, name))
        table = attributes(module).get("parametrizations", ModuleDict())
        setattr(table, name, steps)  # `table[name]` would refuse a weight called "keys"
        delattr(module, name)
        module.parametrizations = table
        if not isinstance(module, _Parametrized):
            module.__class__ = _parametrized_class(type(module))  # type: ignore[assignment, arg-type]
    else:
        steps.append(step)
    steps.train(module.training)
    return module


def weight_norm(module: M, /, name: str = "weight", axis: int | None = 0) -> M:
    """Train the length and the direction of a weight apart (Salimans and Kingma, 2016).

    The weight becomes `g * v / norm(v)`, where `g` and `v` are `original0` and `original1` in
    `module.parametrizations[name]`. They are new parameters, so make the optimiser afterwards.

    Args:
        name: The attribute of `module` that holds the weight.
        axis: There is one norm for each place along it. None gives one norm in all, and as in
            PyTorch so does -1.

    Returns:
        `module`, which is changed in place.

    Raises:
        ValueError: If it has no such parameter, or that is parametrised already.

    >>> list(nn.weight_norm(nn.Linear(3, 2, bias=False)).state_dict())
    ['parametrizations.weight.original0', 'parametrizations.weight.original1']
    """
    weight = _find_weight("weight_norm", module, name)
    if not isinstance(weight, Parameter):
        raise ValueError(f"weight_norm: {name} is parametrised already; weight_norm must be first")
    if axis is None or axis == -1:
        return parametrize(module, name, _WeightNorm(None))
    kept = axis_of("weight_norm", axis, weight.shape)
    return parametrize(module, name, _WeightNorm(tuple(a for a in range(weight.ndim) if a != kept)))


def spectral_norm(
    module: M,
    /,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    axis: int | None = None,
) -> M:
    """Divide a weight by its largest singular value (Miyato and others, 2018).

    The parameter itself stays as `module.parametrizations[name].original`.

    Args:
        name: The attribute of `module` that holds the weight.
        n_power_iterations: In training mode, each read of the weight improves the estimate by so
            many steps of power iteration.
        eps: The least norm that those steps divide by.
        axis: The weight is seen as a matrix with this axis as its rows. By default it is 0, or 1
            for a transposed convolution.

    Returns:
        `module`, which is changed in place.

    Raises:
        ValueError: If it has no such parameter.

    >>> layer = nn.spectral_norm(nn.Linear(3, 1))
    >>> round(pb.linalg.matrix_norm(layer.weight, ord=2).item(), 4)
    1.0
    """
    weight = _find_weight("spectral_norm", module, name)
    count = whole_number("spectral_norm", "n_power_iterations", n_power_iterations, 1)
    if axis is None:
        axis = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
    step = _SpectralNorm(weight, count, axis_of("spectral_norm", axis, weight.shape), eps)
    return parametrize(module, name, step)


def remove_parametrizations(module: M, /, tensor_name: str = "weight") -> M:
    """Undo `weight_norm`, `spectral_norm`, `quantize` and `lora` for one weight.

    The weight becomes a new parameter with its present value, so make the optimiser afterwards.

    Args:
        tensor_name: The attribute of `module` that gives the weight.

    Returns:
        `module`, which is changed in place.

    Raises:
        ValueError: If the weight is not parametrised.

    >>> list(nn.remove_parametrizations(nn.weight_norm(nn.Linear(3, 2))).state_dict())
    ['bias', 'weight']
    """
    if not isinstance(module, _Parametrized) or (steps := get_steps(module, tensor_name)) is None:
        raise ValueError(
            f"remove_parametrizations: {tensor_name!r} of {type(module).__name__} has none"
        )
    weight = _new_parameter(_peek(steps), steps._originals()[-1])
    del module.parametrizations[tensor_name]
    if not len(module.parametrizations):
        del module.parametrizations
        module.__class__ = module._plain_class  # type: ignore[assignment]
    setattr(module, tensor_name, weight)
    return module
