"""The tensor: a mutable handle on an immutable node."""

from __future__ import annotations

from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from pullback._ir.node import ABSTRACT, SATURATED_COST, TAPED, VARIED, Node, data, describe
from pullback._ir.sizes import Shape
from pullback._ir.source import called_by_user, here
from pullback._support.dtypes import Array, DType
from pullback._support.options import options
from pullback._tensor.evaluation import evaluate, is_shared, snapshot
from pullback._tensor.methods import Methods
from pullback._tensor.parts import Lens, Link, Strays, link
from pullback._tensor.placement import device_named, moved
from pullback._tensor.scope import Scope, current, detached, read, tracing
from pullback._tensor.symint import shown
from pullback._tensor.unread import note_unread


class _Refused:
    """An attribute of another library's tensors. Using it raises, and says what to write."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, *_: Any) -> NoReturn:
        raise AttributeError(self._message)

    __set__ = __get__


class Tensor(Methods):
    """An array whose value is computed when it is needed. Make one with `pb.asarray`.

    >>> x = pb.asarray([1.0, 2.0])
    >>> x[0] = 5
    >>> (x * 2).tolist()
    [10.0, 4.0]
    """

    # With slots, assigning an unknown attribute raises. Each subclass needs `__slots__ = ()`.
    __slots__ = (
        "__weakref__",
        "_carries",
        "_classes",
        "_frozen",
        "_link",
        "_node",
        "_original",
        "_owner",
        "_payload",
        "_scope",
        "_strays",
        "_tags",
        "_taped",
        "_timeless",
        "_total",
        "grad",
    )
    _node: Node
    _scope: Scope | None  # the trace that made it
    _original: Tensor | None  # the argument that it stands for inside that trace
    _timeless: bool  # whether it is data that never changes, which no trace need capture
    _taped: int | None  # the generation in which it joined the tape, or 0 if it left; see `tape.py`
    _frozen: bool  # whether it is a parameter that is not to be trained
    _link: Link | None  # to the tensor that it is a part of; see `parts.py`
    _strays: Strays | None  # the writes to it, or to its parts, that nothing has read
    _owner: Any  # of a gradient: a weak reference to its primal; see `owners.py`
    _carries: Tensor | None  # the tensor that it starts as, in a loop's carry
    _tags: dict[str, Any]  # the attributes that an old pickle gave it, if any
    _total: tuple[Node, Node]  # of a `grad` in a half type: its node, and that before rounding
    grad: Tensor | None  # what `backward` has added up for it

    _intercepts: ClassVar[bool] = False  # whether assignments to it go to `_intercept`
    _goes_anywhere: ClassVar[bool] = False  # whether programs on every device share it
    _optional: ClassVar[bool] = False  # whether older files lack it, so that it starts at zero

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return blank(cls)  # type: ignore[return-value]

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
        if (there := moved(operation, node, device)) is node:
            return self
        return share(there) if is_shared(node) and there.value is node.value else wrap(there)

    @property
    def axis_classes(self) -> tuple[int, ...]:
        """The class of each axis; see `pb.structured`. Ordinarily each has its own."""
        return tuple(range(self.ndim))

    @property
    def payload(self) -> Tensor:
        """The elements that it stores, as a new tensor with one axis for each class."""
        payload = wrap(read(self))
        return link(payload, self, SAME) if called_by_user(1) else payload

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
        twin = wrap(detached(read(self)))
        return link(twin, self, DETACHED) if called_by_user(1) else twin

    data = _Refused(
        "a tensor has no `data`. To change its value, write x[...] = value, or x -= step inside "
        "pb.no_grad(); to read it with no derivative, use x.detach()."
    )

    def _holder(self) -> Tensor:
        """The handle that holds its elements."""
        return self

    def _intercept(self, node: Node) -> None:
        raise NotImplementedError


SAME = Lens(lambda _, write, whole, detached: write(whole, detached))
DETACHED = Lens(lambda _, write, whole, detached: write(whole, True))


class Parameter(Tensor):
    """A tensor that a module trains. One that appears twice in a tree is one leaf."""

    __slots__ = ()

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

    __slots__ = ()
    _goes_anywhere = True


class Tally(Shared):
    """A count that only grows. If a batch's elements disagree on it, the largest is kept."""

    __slots__ = ()


_new = object.__new__


def blank(kind: type[Tensor]) -> Tensor:
    """A handle with no node yet."""
    x = _new(kind)
    x._scope = x._original = x._taped = x._link = x._strays = x._owner = x._carries = x.grad = None
    x._timeless = x._frozen = False
    return x


def wrap(node: Node, kind: type[Tensor] = Tensor) -> Tensor:
    x = _new(kind)  # as in `blank`: every operation comes here, and a call would cost it 3%
    x._original = x._taped = x._link = x._strays = x._owner = x._carries = x.grad = None
    x._timeless = x._frozen = False
    x._node = node
    x._scope = scope = tracing.scope
    if scope is None:
        if node.pending_cost == SATURATED_COST and not node.flags:
            x._node = snapshot(node)
        elif options.check_nans:
            evaluate([node])  # at once, while the option is still on
        elif node.op.may_shrink and node.value is None and not node.flags:
            note_unread(node)
    return x


def share(node: Node) -> Tensor:
    """A tensor on memory that its owner may change. Whatever reads it is computed at once."""
    tensor = wrap(data(node.value, node.dtype, node.source, node.device))
    tensor._node.pending_cost = SATURATED_COST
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
        scope = (tracing.scope and tracing.scope.abstract()) or Scope("a transformation", False)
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
