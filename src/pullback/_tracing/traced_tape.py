"""The tape inside `jit`: what a trace does with `.grad` and `requires_grad_`, done at each call.

The tape itself works as it does outside, since an input is a leaf of it if its tensor is. A `.grad`
that is read before it is set becomes an argument of the program, and one that is set a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pullback._ir.node import SPENT, TAPED, Node, Type, walk
from pullback._ir.source import here
from pullback._primitives.arithmetic import stop_gradient
from pullback._support.options import options
from pullback._tensor import hooks
from pullback._tensor.backward import ends_tape, is_spent
from pullback._tensor.conversion import node_of
from pullback._tensor.scope import Scope, TapeLeaf, detach_node, identity, original, tracing
from pullback._tensor.sparse_rows import pack, unpack
from pullback._tensor.tape import join_tape
from pullback._tensor.tensor import Tensor, peek, wrap


class _Closed:
    """A tensor that the function closes over, compared by identity."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Closed) and other.x is self.x


# How a call finds a tensor. An int is its position among the arguments.
Place: TypeAlias = int | _Closed
Mode: TypeAlias = tuple[int | None, bool]  # a tensor's `_taped` and `_frozen`


def _find(place: Place, sources: Sequence[Any]) -> Any:
    return sources[place] if type(place) is int else place.x  # type: ignore[union-attr]


def _describe_grad(x: Tensor) -> Any:
    """None, True if it has the type of `x`, whatever that is at this call, or else its own."""
    if (grad := x._grad) is None:
        return None
    node, own = node_of(grad), x._node
    return (node.shape == own.shape and node.dtype is own.dtype) or node.type


class TapeEffects(NamedTuple):
    """What a finished trace needs of the tape, and what each call does to it."""

    seen: list[_Closed]
    reads: list[tuple[Place, Any]]  # the `.grad`s that it read, and what they were like
    cleared: list[Place]
    filled: list[Place]
    results: list[int]  # the leaves of its result that have a `.grad`
    counts: list[int]  # of the program's last outputs, for each gradient; see `sparse_rows.py`
    modes: list[tuple[Place, Mode]]
    spent: frozenset[int]  # the outputs whose tape it freed

    def describe(self, sources: Sequence[Any]) -> Any:
        """All that the trace may have depended on."""
        tensors = [*sources, *[held.x for held in self.seen]]
        states = [x is not None and (x._node.flags, not x._taped) for x in tensors]
        hooked = [tuple(hooks.of_leaves.get(id(x), ())) for x in tensors] if hooks.of_leaves else []
        return tracing.no_grad, states, any(hooked) and hooked

    def fits_grads(self, sources: Sequence[Any]) -> bool:
        return all(_describe_grad(_find(place, sources)) == form for place, form in self.reads)

    def find_grads(self, sources: Sequence[Any]) -> list[Any]:
        """The arguments that follow the function's own."""
        return [_find(place, sources)._grad for place, form in self.reads if form]

    def apply(
        self, outputs: Sequence[Node], sources: Sequence[Any], results: Sequence[Any]
    ) -> None:
        for place in self.cleared:
            _find(place, sources)._grad = None
        owners = [_find(place, sources) for place in self.filled]
        owners += [results[at] for at in self.results]
        parts = outputs[len(outputs) - sum(self.counts) :]
        types: list[Type] = [(x._node.shape, x._node.dtype) for x in owners]
        for x, node in zip(owners, unpack(parts, self.counts, types), strict=True):
            x._grad = wrap(node)
        for place, (taped, frozen) in self.modes:
            x = _find(place, sources)
            x._taped, x._frozen, x._node = taped, frozen, detach_node(x._node)
            if taped:
                join_tape(x)
            options.touch()


class TracedTape:
    """Keeps a trace's changes to older tensors to itself. `add_input` makes a late argument."""

    def __init__(self, scope: Scope, add_input: Callable[[Tensor, Node], Tensor]) -> None:
        self.is_used = self.has_backward = False
        self._scope, self._add_input = scope, add_input
        self._owners: dict[int, Tensor] = {}
        self._grads: dict[int, Tensor | None] = {}
        self._read: dict[int, tuple[Any, Tensor | None]] = {}
        self._modes: dict[int, tuple[Mode, Mode]] = {}  # before, and after

    def _find_older(self, x: Tensor) -> int | None:
        peek(x)  # so that the trace has seen it
        if (x := original(x))._scope:
            return None
        self._owners[id(x)] = x
        return id(x)

    def get_grad(self, x: Tensor) -> Tensor | None:
        if (key := self._find_older(x)) is None:
            return original(x)._grad
        if key not in self._grads:
            inner, tracing.scope = tracing.scope, None
            try:
                form, grad = _describe_grad(original(x)), original(x)._grad
            finally:
                tracing.scope = inner
            if grad is not None:
                if not isinstance(grad, Tensor):
                    raise TypeError(f"jit: a .grad is a {type(grad).__name__}, not a tensor")
                grad = self._add_input(grad, peek(x) if form is True else grad._node)
            self._read[key], self._grads[key] = (form, grad), grad
        return self._grads[key]

    def set_grad(self, x: Tensor, grad: Any) -> None:
        if (key := self._find_older(x)) is None:
            original(x)._grad = grad
            return
        self._refuse_inside("setting .grad")
        self._grads[key] = grad

    def note_mode(self, x: Tensor) -> None:
        if (key := self._find_older(x)) is not None:
            self._refuse_inside("requires_grad_")
            mode = original(x)._taped, original(x)._frozen
            self._modes.setdefault(key, (mode, mode))

    def _refuse_inside(self, operation: str) -> None:
        if (scope := tracing.scope) and scope is not self._scope:
            raise RuntimeError(
                f"{operation} does not work inside {scope.name} under jit, at {here().quote()}\n"
                f"Do it before or after {scope.name}."
            )

    def restore(self) -> None:
        """Undo `requires_grad_`: until the program has run, it has not happened."""
        for key, (before, _) in self._modes.items():
            x = self._owners[key]
            self._modes[key] = before, (x._taped, x._frozen)
            x._taped, x._frozen = before
            options.touch()

    def collect_grads(self, results: Sequence[Any]) -> list[Node]:
        """The outputs that give the new `.grad`s."""
        self._results = [at for at, x in enumerate(results) if self._has_own_grad(x)]
        unread = None, self  # never a gradient
        grads = self._grads.items()
        self._set = {k: x for k, x in grads if x is not self._read.get(k, unread)[1]}
        found = [x for x in self._set.values() if x is not None]
        found += [results[at]._grad for at in self._results]
        parts, self._counts = pack(list(map(node_of, found)))
        return parts

    def _has_own_grad(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x._scope is self._scope and x._grad is not None

    def seal(self, outputs: list[Node]) -> list[Node]:
        """After a `backward`, an output passes no derivative on unless its tape is whole."""
        ends = (walk([x], ends_tape) if x.flags & (TAPED | SPENT) else [] for x in outputs)
        self._spent = frozenset(
            at for at, nodes in enumerate(ends) if self.has_backward and any(map(_is_gone, nodes))
        )
        return [stop_gradient(x) if at in self._spent else x for at, x in enumerate(outputs)]

    def finish(self, sources: Sequence[Tensor | None], seen: Sequence[Tensor]) -> TapeEffects:
        passed = {identity(x): at for at, x in reversed(list(enumerate(sources))) if x is not None}
        place: dict[int, Place] = {k: passed.get(k, _Closed(x)) for k, x in self._owners.items()}
        return TapeEffects(
            list(map(_Closed, seen)),
            [(place[key], form) for key, (form, _) in self._read.items()],
            [place[key] for key, grad in self._set.items() if grad is None],
            [place[key] for key, grad in self._set.items() if grad is not None],
            self._results,
            self._counts,
            [(place[k], new) for k, (old, new) in self._modes.items() if _differ(old, new)],
            self._spent,
        )


def _is_gone(node: Node) -> bool:
    """Whether it is freed, or is a leaf that only exists inside the trace."""
    return is_spent(node) or (type(node) is TapeLeaf and bool(node.inputs))


def _differ(old: Mode, new: Mode) -> bool:
    return (not old[0], old[1]) != (not new[0], new[1])
