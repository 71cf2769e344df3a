"""What all optimisers share: finding parameters and gradients, the learning rate, and writing."""

from collections.abc import Callable, Iterator, ValuesView
from numbers import Real
from typing import Any, TypeAlias

import pullback as pb
from pullback._graph.dtypes import INEXACT, KIND, widened
from pullback._graph.node import describe
from pullback._tensor.conversion import node_of
from pullback._tensor.payloads import patterns, payloads
from pullback._tensor.scope import assign, tracing
from pullback._tensor.stateful import Stateful
from pullback._tensor.structured import stored
from pullback._tensor.tensor import Parameter, Tensor, wrap
from pullback._tensor.trees import Flat, is_numeric, matching, trainable
from pullback.nn._module import Module, Parameters
from pullback.tree import leaves_with_path

Rate: TypeAlias = float | Tensor | Callable[[Tensor], Any]
Writes: TypeAlias = Iterator[tuple[Tensor, Tensor]]  # each tensor with its next value


class _Layout:
    """Where each parameter's gradient lies in a tree of gradients."""

    def __init__(self, name: str, params: Any) -> None:
        flat = Flat(params, is_numeric)
        self.structure, self.classes = flat.structure, patterns(flat.structure)
        self.slots: list[int | None] = []  # for each leaf: which parameter, or None for a buffer
        numbers: dict[int, int] = {}
        for leaf, trained in zip(flat.leaves, trainable(flat.structure), strict=True):
            if trained and not (isinstance(leaf, Tensor) and leaf.dtype in INEXACT):
                path = next(path for path, x in leaves_with_path(params) if stored(x) is leaf)
                found = describe(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None
                raise TypeError(
                    f"{name}: can only update floating tensors, but the parameter at "
                    f"{list(path)} is {found or type(leaf).__name__}"
                )
            kept = trained or isinstance(leaf, Parameter)  # a frozen one may be thawed later
            self.slots.append(numbers.setdefault(id(leaf), len(numbers)) if kept else None)


class Optimizer(Stateful):
    """The base of the optimisers. Its state is tensors, so `step` works inside `jit`.

    `params` is a module, any tree of tensors, or an iterator such as `model.parameters()`.
    `lr` is a number, or a function of the number of steps taken so far, which it gets as a tensor.

    >>> x = pb.asarray([1.0, 2.0])
    >>> optimizer = optim.SGD(x, lr=0.25)
    >>> optimizer.step(pb.grad(lambda x: pb.sum(x * x))(x))
    >>> x.tolist()
    [0.5, 1.0]
    """

    def __init__(self, params: Any, lr: Rate) -> None:
        name = type(self).__name__
        module = params.module if isinstance(params, Parameters) else None
        if isinstance(params, Iterator | ValuesView):
            params = list(params)
        self._layout = _Layout(name, params)
        # `model.parameters()` takes gradients in the shape of the model, as well as in a list.
        whole = module is not None and len(params) == len(list(module.parameters()))
        self._module_layout = _Layout(name, module) if whole else None
        pairs = zip(self._layout.slots, Flat(params, is_numeric).leaves, strict=True)
        self.params: list[Tensor] = list({s: x for s, x in pairs if s is not None}.values())
        if not self.params:
            raise ValueError(f"{name}: there are no parameters in this {type(params).__name__}")
        self.step_count = pb.zeros((), dtype=pb.int64)
        self._lr = pb.zeros((), dtype=pb.float64)
        self._schedule: Callable[[Tensor], Any] | None = None
        self.lr = lr

    @property
    def lr(self) -> Any:
        """The learning rate, or its schedule. Setting another number needs no new trace."""
        return self._schedule or (self._rate() if tracing.scope else self._lr.item())

    @lr.setter
    def lr(self, lr: Rate) -> None:
        if not callable(lr):
            if isinstance(lr, Real):
                self._check_not_negative(lr=float(lr))
            assign(self._lr, node_of(self._as_rate(lr)))
        if (schedule := lr if callable(lr) else None) is not self._schedule:
            self._schedule = schedule

    def __setattr__(self, name: str, value: Any) -> None:
        # A rate is written to a tensor, which jitted functions read afresh with no new checks.
        (object.__setattr__ if name == "lr" else Stateful.__setattr__)(self, name, value)

    def _as_rate(self, lr: Any) -> Tensor:
        if not is_numeric(lr) or (rate := pb.asarray(lr)).shape or KIND[rate.dtype] == "c":
            raise TypeError(f"{type(self).__name__}: lr must be one real number, not {lr!r}")
        return pb.asarray(lr, dtype=pb.float64).detach()

    def _rate(self) -> Tensor:
        if self._schedule is None:
            return self._lr.detach()
        return self._as_rate(self._schedule(self.step_count.detach()))

    def _check_not_negative(self, **settings: float) -> None:
        for name, value in settings.items():
            if not value >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be 0 or more, not {value}")

    def step(self, grads: Any = None) -> None:
        """Update the parameters from `grads`, a tree like theirs, or else from their `.grad`.

        Frozen parameters, buffers and those whose gradient is None are left alone.
        """
        with pb.no_grad():
            found = self._taped_gradients() if grads is None else self._given_gradients(grads)
            found = {slot: g for slot, g in found.items() if not self.params[slot]._frozen}
            writes = [(x, pb.astype(new, x.dtype)) for x, new in self._update(found, self._rate())]
            writes.append((self.step_count, self.step_count + 1))
            del found  # or the gradients would be stored, as values that someone still holds
            if not tracing.scope:
                # One program for each step bounds the memory, and if it fails nothing has changed.
                pb.realize([new for _, new in writes])
            for x, new in writes:
                assign(x, node_of(new))

    def zero_grad(self) -> None:
        """Set the `grad` of each parameter to None."""
        for x in self.params:
            x.grad = None

    def _update(self, grads: dict[int, Tensor], lr: Tensor) -> Writes:
        """The writes of one step, given the gradients by their parameters' numbers."""
        raise NotImplementedError("Optimizer is only a base; use SGD, Adam or AdamW")

    def _taped_gradients(self) -> dict[int, Tensor]:
        name = f"{type(self).__name__}.step"
        if scope := tracing.scope:
            raise RuntimeError(f"{name}: .grad does not work inside {scope.name}; pass gradients")
        trained = [x for x in self.params if not x._frozen]
        if trained and not any(x._taped or x.grad is not None for x in trained):
            raise RuntimeError(
                f"{name}: no parameter has a .grad. Pass gradients, as in step(grads), or call "
                "requires_grad_() on the parameters and backward() on the loss."
            )
        pairs = enumerate(self.params)
        return {slot: self._fitted(x.grad, x) for slot, x in pairs if x.grad is not None}

    def _given_gradients(self, grads: Any) -> dict[int, Tensor]:
        layout = (isinstance(grads, Module) and self._module_layout) or self._layout
        name = f"{type(self).__name__}.step: the gradients must be a tree like the parameters"
        found: dict[int, Tensor] = {}
        leaves = payloads(name, layout.classes, matching(layout.structure, grads, name), True)
        for slot, leaf in zip(layout.slots, leaves, strict=True):
            if slot is not None and leaf is not None:
                part = self._fitted(leaf, self.params[slot])
                found[slot] = found[slot] + part if slot in found else part
        return found

    def _fitted(self, gradient: Any, x: Tensor) -> Tensor:
        """A gradient in the type that its parameter is updated in."""
        node = node_of(gradient)
        if node.shape != x.shape or (KIND[node.dtype] == "c" and KIND[x.dtype] != "c"):
            raise (ValueError if node.shape != x.shape else TypeError)(
                f"{type(self).__name__}.step: a gradient is {describe(*node.type)}, but its "
                f"parameter is {describe(x.shape, x.dtype)}"
            )
        return wrap(node_of(gradient, widened(x.dtype)))


def wide(x: Tensor) -> Tensor:
    """`x` in the type that it is updated in: float32 for the half types."""
    return pb.astype(x, widened(x.dtype))
