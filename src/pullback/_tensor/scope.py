"""What a tensor handle stands for, inside and outside the transformations that are tracing."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from pullback._ir.node import (
    ABSTRACT,
    DATA,
    INPUT,
    MAX_PENDING_COST,
    PICK,
    SATURATED_COST,
    SMOOTH,
    SPENT,
    TAPED,
    TRACED,
    VARIED,
    Node,
    data,
    fallible_nodes,
    placeholder,
)
from pullback._primitives.arithmetic import Identity, stop_gradient
from pullback._support.devices import CPU, GPUS
from pullback._support.options import options
from pullback._tensor.evaluation import KEEPS_INPUTS, evaluate, is_shared, snapshot
from pullback._tensor.failures import raise_errors_of
from pullback._tensor.in_place import UNFINISHED
from pullback._tensor.parts import Linkable, note_read
from pullback._tensor.unread import note_detached

MARK = Identity("mark")  # an input of a trace whose value Python may look at


class Handle(Linkable):
    """The base of `Tensor` that tracks which trace it belongs to, and its place on the tape."""

    __slots__ = ("_original", "_scope", "_taped", "_timeless")
    _scope: Scope | None  # the trace that made it
    _original: Self | None  # the argument that it stands for inside that trace
    _timeless: bool  # whether it is data that never changes, which no trace need capture
    _taped: int | None  # the generation in which it joined the tape, or 0 if it left; see `tape.py`

    _intercepts: ClassVar[bool] = False  # whether assignments to it go to `_intercept`
    _goes_anywhere: ClassVar[bool] = False  # whether programs on every device share it

    def _intercept(self, node: Node) -> None:
        raise NotImplementedError


class TapeLeaf(Node):
    """Where `backward` stops, with the tensor that collects the gradient."""

    __slots__ = ("owner",)
    owner: weakref.ref[Any] | None  # a `Tensor`; None where the tape goes on outside a trace


class ScopeTape(Protocol):
    """What `jit` keeps of the tape while it traces; see `_tracing/traced_tape.py`."""

    is_used: bool
    has_backward: bool

    def get_grad(self, x: Any) -> Any: ...
    def set_grad(self, x: Any, grad: Any) -> None: ...
    def note_mode(self, x: Any) -> None: ...


class NeedsTape(BaseException):
    """Stops the trace of an inner `jit` that uses the tape. Its function is then called plainly."""


class _Tracing(threading.local):
    scope: Scope | None = None
    no_grad = False

    def __init__(self) -> None:
        # The latest lazy values that were assigned, such as a batch's statistics.
        self.assigned: deque[weakref.ref[Node]] = deque(maxlen=MAX_PENDING_COST)


tracing = _Tracing()


class Cell:
    """A handle that is older than a scope, as the scope sees it."""

    __slots__ = ("_node", "first", "handle")

    def __init__(self, handle: Handle, first: Node, node: Node) -> None:
        self.handle: Any = handle  # a `Tensor`
        self.first, self._node = first, node


class Scope:
    """One call of a transformation. It keeps writes to older handles to itself."""

    remedy = (  # for code that needs a value where there is none
        "Branch with pb.where or pb.cond, loop with pb.scan or pb.while_loop, or return the tensor "
        "and use its value outside."
    )

    tape: ScopeTape | None = None  # only the outermost scope can have one
    can_inline = False  # whether its caller catches `NeedsTape`

    def __init__(self, name: str, concrete: bool) -> None:
        self.name, self.concrete = name, concrete
        self.parent, self.open = tracing.scope, True
        self.cells: dict[int, Cell] = {}
        # By `identity`: every way to reach an older tensor, and what was last written to it.
        self.aliases: dict[int, list[Cell | Handle]] = {}
        self.latest: dict[int, Node] = {}
        # Modules by id: those made here, and the older ones that were used, as they were found.
        self.young: dict[int, Any] = {}
        self.used: dict[int, tuple[Any, dict[str, Any]]] = {}
        # For sizes that depend on data: a number for each distinct node, and the size of each.
        self.numbers: dict[Any, int] = {}
        self.sizes: dict[int, Any] = {}
        self.varying: list[tuple[Node, int]] = []  # sizes of values that are declared to change

    def __enter__(self) -> Scope:
        self.outer_no_grad, tracing.no_grad, tracing.scope = tracing.no_grad, False, self
        return self

    def __exit__(self, *error: object) -> None:
        self.open, tracing.no_grad, tracing.scope = False, self.outer_no_grad, self.parent

    def abstract(self) -> Scope | None:
        """The innermost scope, from this one outwards, in which tensors have no values."""
        return (self.parent and self.parent.abstract()) if self.concrete else self

    def forget(self) -> None:
        """Let go of everything, since a tensor that escaped keeps its scope alive."""
        self.cells, self.aliases, self.latest, self.young, self.used = {}, {}, {}, {}, {}
        self.numbers, self.sizes, self.varying, self.tape = {}, {}, [], None

    def fresh(self, outer: Node, varied: bool = False) -> Node:
        """A new input for `outer`. Being new is what keeps nested derivatives apart."""
        if not self.concrete:
            return placeholder(outer.shape, outer.dtype, outer.device)
        node = Node(MARK, (outer,), (), outer.shape, outer.dtype)
        node.flags |= TRACED | VARIED if varied else TRACED
        node.value = outer.value
        return node

    def fresh_for(self, source: Handle | None, outer: Node, varied: bool = False) -> Node:
        """`fresh`, for the value of `source`. With a tape, the input is on it if `source` is."""
        node = self.fresh(outer, varied)
        if self.tape and source is not None and not self.outer_no_grad:
            if (flags := source._node.flags) & TAPED:
                node = TapeLeaf(INPUT, (), (), outer.shape, outer.dtype)
                node.flags, node.device = ABSTRACT | TRACED, outer.device
                node.owner = weakref.ref(source) if source._taped else None
            node.flags |= flags & (TAPED | SPENT)
        return node

    def cell(self, handle: Handle) -> Cell:
        if (cell := self.cells.get(id(handle))) is None:
            cell = self.capture(handle, current(handle, self.parent))
        return cell

    def capture(self, handle: Handle, outer: Node) -> Cell:
        first, key = self.fresh_for(handle, outer), identity(handle)
        cell = self.cells[id(handle)] = Cell(handle, first, self.latest.get(key, first))
        self.aliases.setdefault(key, []).append(cell)
        return cell

    def stand_in(self, handle: Handle, source: Handle) -> None:
        """Make the new `handle` another name for the older `source`."""
        handle._original = source if source._original is None else source._original
        self.aliases.setdefault(identity(source), []).append(handle)


def find_tape(operation: str | None = None) -> ScopeTape | None:
    """The tape of the `jit` that is tracing, if any.

    An `operation` changes the tape, which it cannot do inside any other transformation.
    """
    if (inner := tracing.scope) is None:
        return None
    scope = inner
    while scope.parent and not scope.can_inline:
        scope = scope.parent
    if scope.parent:
        raise NeedsTape
    if operation and not inner.tape:
        raise RuntimeError(
            f"{operation}: the tape does not work inside {inner.name}; use pb.grad there"
        )
    if scope.tape:
        scope.tape.is_used = True
    return scope.tape


H = TypeVar("H", bound=Handle)


def original(handle: H) -> H:
    """The tensor that `handle` is a stand-in for, or else itself."""
    return handle if handle._original is None else handle._original


def identity(handle: Handle) -> int:
    """The same number for a tensor and for its stand-ins, in traces at any depth."""
    return id(handle if handle._original is None else handle._original)


def current(handle: Handle, scope: Scope | None) -> Node:
    """The node that `handle` stands for in `scope`."""
    while (owner := handle._scope) is not None and owner.concrete and not owner.open:
        _adopt(handle, owner)
    if owner is scope or handle._timeless:
        return handle._node
    if scope is None:
        assert owner
        raise _make_escape_error(
            handle, f"{owner.name}, in another thread" if owner.open else owner.name
        )
    return scope.cell(handle)._node


def _adopt(handle: Handle, owner: Scope) -> None:
    """Hand a tensor that outlived its scope to the scope around that."""
    if owner.parent is None:
        handle._node = MARK(handle._node)
        handle._node.flags &= ~(TRACED | VARIED)
    handle._scope, handle._original = owner.parent, None


def _make_escape_error(handle: Handle, where: str) -> RuntimeError:
    return RuntimeError(
        f"this tensor escaped from a trace ({where}) and has no value. It was made at "
        f"{handle._node.source.quote()}\nReturn it, or assign it to a tensor from outside: "
        "`outer[...] = value`."
    )


def read(handle: Handle) -> Node:
    """The node that an operation on `handle` is to use."""
    if handle._strays:
        note_read(handle)
    scope = tracing.scope
    node = handle._node if handle._scope is scope else current(handle, scope)
    if (
        node.pending_cost > MAX_PENDING_COST
        and node.value is None
        and not node.flags & KEEPS_INPUTS
    ):
        evaluate([node])
    if node.flags and tracing.no_grad and (scope or node.flags & SMOOTH):
        return detach_node(node)
    return node


def read_to_update(handle: Handle) -> Node:
    """`read`, for an operation that does not look at all the elements; see `parts.py`."""
    if (strays := handle._strays) is None:
        return read(handle)
    handle._strays = None
    try:
        return read(handle)
    finally:
        handle._strays = strays


def assign(handle: Handle, node: Node) -> None:
    """Give `handle` a new value."""
    if handle._intercepts:
        return handle._intercept(node)
    return rebind(handle, node)


def rebind(handle: Handle, node: Node) -> None:
    """`assign`, past any interception."""
    scope = tracing.scope
    before = current(handle, scope)
    if before.dtype is not node.dtype or before.shape != node.shape:
        options.touch()
    if before.device is not node.device or handle._goes_anywhere:
        node = _keep_device(handle, before, node)
    if scope is None:
        if fallible_nodes:
            raise_errors_of([node])
        node = snapshot(node) if node.pending_cost == SATURATED_COST and not node.flags else node
        handle._node = on_tape(handle, node) if handle._taped else node
        if node.value is None and not node.flags:
            tracing.assigned.append(weakref.ref(node))
        if options.check_nans:
            evaluate([node])
        return
    if scope.tape and original(handle)._taped and not scope.outer_no_grad:
        node = on_tape(handle, node)
    if handle._scope is scope and handle._original is None:
        handle._node = node
    else:
        scope.latest[key := identity(handle)] = node
        for alias in scope.aliases[key]:
            alias._node = node


def pin_to_device(node: Node, device: str | None) -> Node:
    """`node`, which is on no GPU, as a node on `device`."""
    is_special = node.op in (PICK, UNFINISHED) or node.op.fallible
    if node.flags or is_special or (device in GPUS and node.value is not None):
        twin = Node(MARK, (node,), (), node.shape, node.dtype)
    else:
        twin = Node(node.op, node.inputs, node.params, node.shape, node.dtype)
        twin.source, twin.pending_cost = node.source, node.pending_cost
    twin.device, twin.value = device, None if device in GPUS else node.value
    return twin


def _keep_device(handle: Handle, before: Node, node: Node) -> Node:
    if not handle._goes_anywhere:
        return node if node.device else pin_to_device(node, before.device)
    if not node.device or tracing.scope:
        return node
    if node.device is CPU:
        return pin_to_device(node, None)
    evaluate([node])
    return data(np.asarray(node.value), node.dtype)


def on_tape(handle: Handle, node: Node) -> Node:
    """A new leaf of the tape, with the value of `node`. `backward` does not look behind it."""
    if tracing.scope:
        leaf = TapeLeaf(MARK, (node,), (), node.shape, node.dtype)
    elif node.value is None or is_shared(node):
        leaf = TapeLeaf(MARK, (detach_node(node),), (), node.shape, node.dtype)
    else:  # the only holder of its array, so that a step can update that in place
        leaf = TapeLeaf(DATA, (), (), node.shape, node.dtype)
        leaf.device, leaf.pending_cost = node.device, node.pending_cost
    leaf.flags = leaf.flags & (ABSTRACT | TRACED) | TAPED
    leaf.value, leaf.owner = node.value, weakref.ref(original(handle))
    return leaf


def strip_leaves(node: Node) -> Node:
    """The value that `on_tape` was given in a trace."""
    while type(node) is TapeLeaf and node.inputs:
        node = node.inputs[0]
    return node


def detach_node(node: Node) -> Node:
    """`node` with no derivative, and with no hold on its history once that is computed."""
    if node.value is None or node.flags & TRACED:
        detached = stop_gradient(node) if node.flags else node
        if node.flags == TAPED:
            note_detached(detached)
        return detached
    return data(node.value, node.dtype, None, node.device) if node.flags else node
