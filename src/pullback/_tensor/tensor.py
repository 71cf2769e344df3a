"""The tensor: a mutable handle on an immutable node."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback._graph.dtypes import Array, DType
from pullback._graph.node import ABSTRACT, TAPED, VARIED, Node, describe
from pullback._graph.options import options
from pullback._graph.sizes import Shape
from pullback._graph.source import Source, here
from pullback._tensor.evaluation import evaluate
from pullback._tensor.extents import shown
from pullback._tensor.methods import Methods
from pullback._tensor.placement import device_named, moved
from pullback._tensor.scope import Scope, current, detached, read, tracing
from pullback._tensor.unread import note_unread


class Tensor(Methods):
    """An array whose value is computed when it is needed. Make one with `pb.asarray`.

    >>> x = pb.asarray([1.0, 2.0])
    >>> x[0] = 5
    >>> (x * 2).tolist()
    [10.0, 4.0]
    """

    _node: Node
    _scope: Scope | None  # the trace that made it
    _original: Tensor | None = None  # the argument that it stands for inside that trace
    _timeless = False  # whether it is data that never changes, which no trace need capture
    _intercepts = False  # whether assignments to it go to `_intercept`
    _goes_anywhere = False  # whether it is state that programs on every device share
    _taped = 0  # if it is a leaf of the tape, the generation in which it joined; see `tape.py`
    _frozen = False  # whether it is a parameter that is not to be trained
    _indexed_at: Source | None = None  # the line that made it by indexing another tensor
    _owner: Any = None  # of a gradient: a weak reference to its primal; see `owners.py`
    _carries: Tensor | None = None  # the tensor that it starts as, in a loop's carry
    _optional = False  # whether it is state that older files lack, and that then starts at zero
    grad: Tensor | None = None  # what `backward` has added up for it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a tensor with pb.asarray, or a function such as pb.zeros")

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        if (scope := tracing.scope) is None:
            return self._node.shape
        shape: Shape = shown((self._node if self._scope is scope else peek(self)).shape)
        return shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return (self._node if self._scope is tracing.scope else peek(self)).dtype

    @property
    def device(self) -> str:
        """Where it is kept and computed: "cpu", "cuda" or "webgpu"."""
        return self._placed_on() or options.device

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tensor:
        """The same value on `device`. A tensor that is traced or differentiated cannot move."""
        return self.copy()._on("to_device", device_named("to_device", device) or options.device)

    def _placed_on(self) -> str | None:
        return peek(self).device

    def _on(self, operation: str, device: str | None) -> Tensor:
        node = read(self)
        return self if (there := moved(operation, node, device)) is node else wrap(there)

    @property
    def axis_classes(self) -> tuple[int, ...]:
        """The class of each axis; see `pb.structured`. Ordinarily each has its own."""
        return tuple(range(self.ndim))

    @property
    def payload(self) -> Tensor:
        """The elements that it stores, as a new tensor with one axis for each class."""
        payload = wrap(read(self))
        payload._indexed_at = here()
        return payload

    @property
    def requires_grad(self) -> bool:
        """Whether `backward` can reach it."""
        return bool(peek(self).flags & TAPED)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Put it on the tape, so that `backward` fills in its `grad`, or take it off."""
        from pullback._tensor.tape import set_requires_grad

        set_requires_grad(self, requires_grad)
        return self

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Add its gradient to the `grad` of each tensor on the tape that it depends on."""
        from pullback._tensor.tape import backward

        backward(self, gradient, retain_graph)

    def detach(self) -> Tensor:
        """The same value, with no derivative."""
        return wrap(detached(read(self)))

    def _intercept(self, node: Node) -> None:
        raise NotImplementedError


class Parameter(Tensor):
    """A tensor that a module trains. One that appears twice in a tree is one leaf."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        from pullback._tensor.conversion import node_of

        node = detached(node_of(data))
        self._node = moved("Parameter", node, node.device or options.device)
        self._scope = tracing.scope
        self._frozen = not requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether it is trained."""
        return not self._frozen


class Shared(Tensor):
    """A little state that stays with the processor, and is lent to whichever device needs it."""

    _goes_anywhere = True


class Tally(Shared):
    """A count that only grows. If a batch's elements disagree on it, the largest is kept."""


_new = object.__new__


def wrap(node: Node, kind: type[Tensor] = Tensor) -> Tensor:
    tensor = _new(kind)
    tensor._node = node
    tensor._scope = scope = tracing.scope
    if scope is None and node.value is None:
        if options.check_nans:
            evaluate([node])  # at once, while the option is still on
        elif not node.flags:
            note_unread(node)
    return tensor


def peek(x: Tensor) -> Node:
    """The node of `x`, for its type. Unlike `read`, this computes nothing."""
    scope = tracing.scope
    return current(x, scope) if scope else x._node


def has_value(x: Tensor) -> bool:
    return not read(x).flags & ABSTRACT


def value_of(x: Tensor, purpose: str, drops_derivative: bool = False) -> Array:
    """`stored_value`, as an array that the caller must neither change nor hand out as writeable."""
    return np.asarray(stored_value(x, purpose, drops_derivative))


def stored_value(x: Tensor, purpose: str, drops_derivative: bool = False) -> Any:
    """The array behind `x`, or its `Resident` if it is on a GPU.

    `purpose` names the user's action in errors. `drops_derivative` says that the user might
    go on computing with the result, which would silently count as a constant.
    """
    node = read(x)
    if node.flags & ABSTRACT:
        scope = _abstract_scope()
        raise TypeError(
            f"{purpose} needs the value of a {describe(*node.type)} tensor, which has none while "
            f"{scope.name} traces, at {here().quoted()}\n{scope.remedy}"
        )
    if drops_derivative and node.flags & VARIED and tracing.scope:
        raise TypeError(
            f"{purpose} would drop the derivative of a tensor that is being differentiated, at "
            f"{here().quoted()}\nCall .detach() first if that is what you mean."
        )
    if node.value is None:
        evaluate([node])
    return node.value


def _abstract_scope() -> Scope:
    scope = tracing.scope
    while scope and scope.concrete:
        scope = scope.parent
    return scope or Scope("a transformation", concrete=False)
