"""Functions that `backward` calls on the gradients of chosen tensors."""

import weakref
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from pullback._ir.node import TAPED, Node
from pullback._ir.source import here
from pullback._tensor.scope import TapeLeaf, find_tape, identity, original
from pullback._tensor.tensor import Tensor, peek

Hook: TypeAlias = Callable[[Tensor], Any]

# A leaf's hooks outlast its values, so they go by its tensor's `id`. The others go by node.
of_leaves: dict[int, list[Hook]] = {}
of_nodes: weakref.WeakKeyDictionary[Node, list[Hook]] = weakref.WeakKeyDictionary()
retained: weakref.WeakKeyDictionary[Node, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()


class RemovableHandle:
    """What registering a hook gives. `remove()`, or the end of a `with` block, unregisters it."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove: Callable[[], None] | None = remove

    def remove(self) -> None:
        """Unregister the hook, if it is still there."""
        if remove := self._remove:
            self._remove = None
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def _find_taped_node(operation: str, x: Tensor) -> Node:
    find_tape(operation)
    if not (node := peek(x)).flags & TAPED:
        raise RuntimeError(
            f"{operation}: this tensor is not on the tape, at {here().quote()}\nIt must depend on "
            "one that called requires_grad_(), outside pb.no_grad() and before backward()."
        )
    return node


def retain_grad(x: Tensor) -> None:
    node = _find_taped_node("retain_grad", x)
    if not original(x)._taped and all(x is not y() for y in retained.setdefault(node, [])):
        retained[node].append(weakref.ref(x))


def register_hook(x: Tensor, hook: Hook) -> RemovableHandle:
    if not callable(hook):
        raise TypeError(f"register_hook: expected a function, not {type(hook).__name__}")
    node = _find_taped_node("register_hook", x)
    if not original(x)._taped or original(x)._scope:
        hooks = of_nodes.setdefault(node, [])
    else:
        if (key := identity(x)) not in of_leaves:
            weakref.finalize(original(x), of_leaves.pop, key)
        hooks = of_leaves.setdefault(key, [])
    hooks.append(hook)
    return RemovableHandle(lambda: hooks.remove(hook))


def find_hooks(node: Node) -> list[Hook]:
    owner = node.owner and node.owner() if isinstance(node, TapeLeaf) else None
    return [*of_nodes.get(node, ()), *of_leaves.get(id(owner), ())]
