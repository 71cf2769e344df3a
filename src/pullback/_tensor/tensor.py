"""The tensor: a mutable handle on an immutable node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn, Protocol, Self, TypeAlias

import numpy as np

from pullback._ir.node import ABSTRACT, SATURATED_COST, TAPED, VARIED, Node, data, describe
from pullback._ir.sizes import Shape
from pullback._ir.source import called_by_user, here
from pullback._support.dtypes import Array, DType
from pullback._support.hints.table import KEEP_DERIVATIVE
from pullback._support.options import options
from pullback._support.pickling import pickles_as
from pullback._tensor.evaluation import evaluate, is_shared, snapshot, snapshot_inputs
from pullback._tensor.parts import Lens, link
from pullback._tensor.placement import move_node, parse_device
from pullback._tensor.scope import Handle, Scope, current, detach_node, find_tape, read, tracing
from pullback._tensor.symint import expose_sizes
from pullback._tensor.unread import note_unread

Binary: TypeAlias = Callable[[Any, Any], "Tensor"]
Method: TypeAlias = Callable[..., "Tensor"]


class Updates(Protocol):
    """The type of `x.at[key]`."""

    def get(self, *, mode: str | None = None, fill_value: Any = None) -> Tensor: ...
    def set(self, values: Any, *, mode: str | None = None) -> Tensor: ...
    def add(self, values: Any, *, mode: str | None = None) -> Tensor: ...
    def multiply(self, values: Any, *, mode: str | None = None) -> Tensor: ...
    def min(self, values: Any, *, mode: str | None = None) -> Tensor: ...
    def max(self, values: Any, *, mode: str | None = None) -> Tensor: ...


class Indexer(Protocol):
    """The type of `x.at`."""

    def __getitem__(self, key: Any) -> Updates: ...


class _Refused:
    """An attribute of another library's tensors. Using it raises, and says what to write."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, *_: Any) -> NoReturn:
        raise AttributeError(self._message)

    __set__ = __get__


class Tensor(Handle):
    """An array whose value is computed when it is needed. Make one with `pb.asarray`.

    It has NumPy's operators and indexing, and pending operations fuse. A slice or a reshape is a
    snapshot, and not a view. `np.asarray(x)` gives the value as a read-only array. See
    docs/differences.md.

    >>> x = pb.asarray([1.0, 2.0])
    >>> x[0] = 5
    >>> (x * 2).tolist()
    [10.0, 4.0]
    >>> x.at[[1, 1]].add(1).tolist(), x.tolist()
    ([5.0, 4.0], [5.0, 2.0])
    """

    # With slots, assigning an unknown attribute raises. Each subclass needs `__slots__ = ()`.
    __slots__ = (
        "_carries",
        "_classes",
        "_frozen",
        "_grad",
        "_is_applied",
        "_owner",
        "_payload",
        "_tags",
        "_total",
    )
    _frozen: bool  # whether it is a parameter that is not to be trained
    _owner: Any  # of a gradient: a weak reference to its primal; see `_tracing/owners.py`
    _carries: Tensor | None  # the tensor that it starts as, in a loop's carry
    _tags: dict[str, Any]  # the attributes that an old pickle gave it, if any
    _is_applied: bool  # of a `grad`: only set once an optimiser has used it
    _total: tuple[Node, Node]  # of a `grad` in a half type: its node, and that before rounding
    _payload: Tensor  # a structured tensor's stored elements, or a lent index; no user holds it
    _classes: tuple[int, ...]  # of a structured tensor: the class of each axis
    _grad: Tensor | None  # its `grad` outside all traces

    _is_structured: ClassVar[bool] = False  # whether it has a `_payload` and `_classes`
    _optional: ClassVar[bool] = False  # whether older files lack it, so that it starts at zero

    # These need array functions or the tape, so `_array/binding.py` supplies them.
    __add__: ClassVar[Binary]
    __radd__: ClassVar[Binary]
    __iadd__: ClassVar[Binary]
    __sub__: ClassVar[Binary]
    __rsub__: ClassVar[Binary]
    __isub__: ClassVar[Binary]
    __mul__: ClassVar[Binary]
    __rmul__: ClassVar[Binary]
    __imul__: ClassVar[Binary]
    __truediv__: ClassVar[Binary]
    __rtruediv__: ClassVar[Binary]
    __itruediv__: ClassVar[Binary]
    __floordiv__: ClassVar[Binary]
    __rfloordiv__: ClassVar[Binary]
    __ifloordiv__: ClassVar[Binary]
    __mod__: ClassVar[Binary]
    __rmod__: ClassVar[Binary]
    __imod__: ClassVar[Binary]
    __pow__: ClassVar[Binary]
    __rpow__: ClassVar[Binary]
    __ipow__: ClassVar[Binary]
    __matmul__: ClassVar[Binary]
    __rmatmul__: ClassVar[Binary]
    __imatmul__: ClassVar[Binary]
    __and__: ClassVar[Binary]
    __rand__: ClassVar[Binary]
    __iand__: ClassVar[Binary]
    __or__: ClassVar[Binary]
    __ror__: ClassVar[Binary]
    __ior__: ClassVar[Binary]
    __xor__: ClassVar[Binary]
    __rxor__: ClassVar[Binary]
    __ixor__: ClassVar[Binary]
    __lshift__: ClassVar[Binary]
    __rlshift__: ClassVar[Binary]
    __ilshift__: ClassVar[Binary]
    __rshift__: ClassVar[Binary]
    __rrshift__: ClassVar[Binary]
    __irshift__: ClassVar[Binary]
    __lt__: ClassVar[Binary]
    __le__: ClassVar[Binary]
    __gt__: ClassVar[Binary]
    __ge__: ClassVar[Binary]
    __getitem__: ClassVar[Binary]
    __eq__: ClassVar[Binary]  # type: ignore[assignment]
    __ne__: ClassVar[Binary]  # type: ignore[assignment]
    __neg__: ClassVar[Callable[[Any], Tensor]]
    __pos__: ClassVar[Callable[[Any], Tensor]]
    __abs__: ClassVar[Callable[[Any], Tensor]]
    __invert__: ClassVar[Callable[[Any], Tensor]]
    __divmod__: ClassVar[Callable[[Any, Any], tuple[Tensor, Tensor]]]
    __rdivmod__: ClassVar[Callable[[Any, Any], tuple[Tensor, Tensor]]]
    __setitem__: ClassVar[Callable[[Any, Any, Any], None]]
    _store: ClassVar[Callable[[Any, Any, Any], None]]
    nonzero: ClassVar[Callable[[Any], tuple[Tensor, ...]]]
    all: ClassVar[Method]
    any: ClassVar[Method]
    argmax: ClassVar[Method]
    argmin: ClassVar[Method]
    argsort: ClassVar[Method]
    astype: ClassVar[Method]
    clip: ClassVar[Method]
    conj: ClassVar[Method]
    conjugate: ClassVar[Method]
    copy: ClassVar[Method]
    cumprod: ClassVar[Method]
    cumsum: ClassVar[Method]
    diagonal: ClassVar[Method]
    dot: ClassVar[Method]
    flatten: ClassVar[Method]
    max: ClassVar[Method]
    mean: ClassVar[Method]
    min: ClassVar[Method]
    prod: ClassVar[Method]
    ravel: ClassVar[Method]
    reshape: ClassVar[Method]
    round: ClassVar[Method]
    searchsorted: ClassVar[Method]
    squeeze: ClassVar[Method]
    std: ClassVar[Method]
    sum: ClassVar[Method]
    swapaxes: ClassVar[Method]
    take: ClassVar[Method]
    trace: ClassVar[Method]
    transpose: ClassVar[Method]
    var: ClassVar[Method]
    T: Tensor
    mT: Tensor  # noqa: N815
    real: Tensor
    imag: Tensor

    at: Indexer
    size: int
    repeat: ClassVar[Method]
    requires_grad_: ClassVar[Method]
    retain_grad: ClassVar[Callable[[Any], None]]
    register_hook: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., None]]
    item: ClassVar[Callable[[Any], Any]]
    tolist: ClassVar[Callable[[Any], Any]]
    __bool__: ClassVar[Callable[[Any], bool]]
    __int__: ClassVar[Callable[[Any], int]]
    __index__: ClassVar[Callable[[Any], int]]
    __float__: ClassVar[Callable[[Any], float]]
    __complex__: ClassVar[Callable[[Any], complex]]
    __round__: ClassVar[Callable[..., Any]]
    __len__: ClassVar[Callable[[Any], int]]
    __iter__: ClassVar[Callable[[Any], Iterator[Tensor]]]
    __contains__: ClassVar[Callable[[Any, Any], bool]]
    __copy__: ClassVar[Callable[[Any], Tensor]]
    __deepcopy__: ClassVar[Binary]
    __array__: ClassVar[Callable[..., Array]]
    __array_namespace__: ClassVar[Callable[..., Any]]
    __dlpack__: ClassVar[Callable[..., Any]]
    __dlpack_device__: ClassVar[Callable[[Any], tuple[int, int]]]
    _as_payload: ClassVar[Binary]  # the structured tensor of these axis classes that stores it

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return blank(cls)  # type: ignore[return-value]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a tensor with pb.asarray, or a function such as pb.zeros")

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        if (scope := tracing.scope) is None:
            return self._node.shape
        shape: Shape = expose_sizes((self._node if self._scope is scope else peek(self)).shape)
        return shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return (self._node if self._scope is tracing.scope else peek(self)).dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        """The size of an element in bytes."""
        return int(self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        """The size of all the elements in bytes."""
        count: int = expose_sizes(self.size * self.itemsize)
        return count

    @property
    def device(self) -> str:
        """Where it is kept and computed: "cpu", "cuda" or "webgpu"."""
        return self._get_device() or options.device

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tensor:
        """The same value on `device`. A tensor that is traced or differentiated cannot move.

        >>> pb.ones(2).to_device("cpu").device
        'cpu'
        """
        return self.copy()._on("to_device", parse_device("to_device", device) or options.device)

    def _get_device(self) -> str | None:
        return peek(self).device

    def _on(self, operation: str, device: str | None) -> Tensor:
        node = read(self)
        if (there := move_node(operation, node, device)) is node:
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
        if (scope := tracing.scope) and scope.tape:
            scope.tape.is_used = True
        return bool(peek(self).flags & TAPED)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has added up for it, or None. Assign None to clear it."""
        if tracing.scope and (tape := find_tape()):
            found: Tensor | None = tape.get_grad(self)
            return found
        return self._grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if tracing.scope and (tape := find_tape()):
            tape.set_grad(self, gradient)
        else:
            self._grad = gradient

    def detach(self) -> Tensor:
        """The same value, with no derivative.

        >>> pb.grad(lambda x: x * x.detach())(3.0).item()
        3.0
        """
        twin = wrap(detach_node(read(self)))
        return link(twin, self, DETACHED) if called_by_user(1) else twin

    data = _Refused(
        "a tensor has no `data`. To change its value, write x[...] = value, or x -= step inside "
        "pb.no_grad(); to read it with no derivative, use x.detach()."
    )


SAME = Lens(lambda _, write, whole, detached: write(whole, detached))
DETACHED = Lens(lambda _, write, whole, detached: write(whole, True))


@pickles_as("pullback.Shared")
class Shared(Tensor):
    """Small state that stays on the CPU, and is lent to whichever device needs it."""

    __slots__ = ()
    _goes_anywhere = True


@pickles_as("pullback.Tally")
class Tally(Shared):
    """A count that only grows. If a batch's elements disagree on it, the largest is kept."""

    __slots__ = ()


_new = object.__new__


def blank(kind: type[Tensor]) -> Tensor:
    """A handle with no node yet."""
    x = _new(kind)
    x._scope = x._original = x._taped = x._link = x._strays = x._owner = x._carries = x._grad = None
    x._timeless = x._frozen = False
    return x


def wrap(node: Node, kind: type[Tensor] = Tensor) -> Tensor:
    x = _new(kind)  # as in `blank`: every operation comes here, and a call would cost it 3%
    x._original = x._taped = x._link = x._strays = x._owner = x._carries = x._grad = None
    x._timeless = x._frozen = False
    x._node = node
    x._scope = scope = tracing.scope
    if scope is None:
        if node.pending_cost == SATURATED_COST and not node.flags:
            x._node = snapshot(node)
        elif node.pending_cost == SATURATED_COST and node.flags & TAPED:
            snapshot_inputs(node)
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
            f"{scope.name} traces, at {here().quote()}\n{scope.remedy}"
        )
    if drops_derivative and node.flags & VARIED and tracing.scope:
        raise TypeError(
            f"{purpose} would drop the derivative of a tensor that is being differentiated, at "
            f"{here().quote()}\n{KEEP_DERIVATIVE}"
        )
    if node.value is None:
        evaluate([node])
    return node.value
