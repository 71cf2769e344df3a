"""A jitted function's writes to the lists, dicts, dataclasses and arrays among its arguments.

The function gets copies of them. What it changes leaves the trace beside its result, and each call
then makes the same changes in the caller's own objects.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pullback._ir.node import walk
from pullback._ir.source import here
from pullback._support.dtypes import Array
from pullback._tensor.conversion import foreign_array, node_of
from pullback._tensor.scope import read, tracing
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import FlatTree, Static, TreeDef, parts_of, rebuild
from pullback._tracing.boundary import is_output


class _Kept:
    """Stands for what one of the containers held under `key`, so that it stays the same object."""

    def __init__(self, container: int, key: Any) -> None:
        self.container, self.key = container, key


class _Layout:
    """How the distinct `leaves` of a `Mutated` make up the result and the new items."""

    def __init__(self, structure: TreeDef, places: list[int]) -> None:
        self.structure, self.places = structure, places


class Mutated(NamedTuple):
    leaves: list[Any]
    layout: _Layout


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(container)
    keys, children = parts_of(container) or ((), ())
    return dict(zip(keys or range(len(children)), children, strict=True))


def _containers(tree: Any) -> Iterator[Any]:
    """In an order that only depends on the structure. A trace itself follows modules."""
    if not isinstance(tree, Tensor | Stateful) and (opened := parts_of(tree)):
        if not isinstance(tree, tuple):
            yield tree
        for child in opened[1]:
            yield from _containers(child)


def _find_changes(arguments: Any, call: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """What `call` gives, and the number and the new items of each container that it changes."""
    if not (containers := list(_containers(arguments))):
        return call(), []
    before = list(map(_items, containers))
    result = call()
    kept = {id(x): _Kept(at, key) for at, old in enumerate(before) for key, x in old.items()}
    changes = []
    for at, (old, new) in enumerate(zip(before, map(_items, containers), strict=True)):
        if list(old) != list(new) or any(new[key] is not old[key] for key in old):
            changes.append((at, [(Static(key), kept.get(id(x), x)) for key, x in new.items()]))
    return result, changes


def refuse_lost_items(name: str, arguments: Any, call: Callable[[], Any]) -> Any:
    """`call()`, for a transformation whose function may change its containers only for itself."""
    result, changes = _find_changes(arguments, call)
    if changes and (scope := tracing.scope):
        outputs = [*map(node_of, FlatTree(result, is_output).leaves), *scope.latest.values()]
        used = set(walk(outputs))
        if any(isinstance(x, Tensor) and read(x) not in used for x in FlatTree(changes).leaves):
            raise TypeError(
                f"{name}: the function puts a new tensor in a container that it was passed, which "
                f"is a copy, and makes no use of that, at {here().quote()}\nWrite into the old "
                "tensor, as in x[...] = new, or return the new one."
            )
    return result


def record_mutations(arguments: Any, call: Callable[[], Any]) -> Any:
    """What `call` gives, or a `Mutated` if it changes a container among the `arguments`."""
    result, changes = _find_changes(arguments, call)
    if not changes:
        return result
    flat = FlatTree((result, changes), is_output)
    distinct = {id(leaf): leaf for leaf in flat.leaves}
    numbers = {key: number for number, key in enumerate(distinct)}
    layout = _Layout(flat.structure, [numbers[id(leaf)] for leaf in flat.leaves])
    return Mutated(list(distinct.values()), layout)


def apply_mutations(arguments: Any, mutated: Mutated) -> Any:
    """Make the changes in `arguments`, and give the function's own result."""
    leaves, layout = mutated
    result, changes = rebuild(layout.structure, map(leaves.__getitem__, layout.places))
    containers = list(_containers(arguments))
    before, counts = list(map(_items, containers)), Counter(map(id, containers))
    if any(counts[id(containers[at])] > 1 for at, _ in changes):
        raise ValueError(
            "jit: the function changes a container that it was passed twice, and each of its two "
            "copies would miss the other's changes. Pass it once."
        )
    for at, items in changes:
        new = {k.value: before[x.container][x.key] if type(x) is _Kept else x for k, x in items}
        _refill(containers[at], before[at], new)
    return result


def _refill(container: Any, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = new.values()
    elif isinstance(container, dict):
        if list(old) != list(new)[: len(old)]:
            container.clear()
        container.update(new)
    else:
        for name in old.keys() - new.keys():
            object.__delattr__(container, name)
        for name, value in new.items():
            object.__setattr__(container, name, value)


def writeable(array: Any) -> Array:
    """The memory of an argument that the function writes to, which is another library's array."""
    if not (target := foreign_array(array)).flags.writeable:
        raise ValueError(
            f"jit: the function writes to its argument, a read-only {type(array).__name__}. Pass a "
            "tensor, or compute a new value, as in x = x + 1."
        )
    return target


def find_written_arrays(leaves: list[Any], written: list[int]) -> dict[int, Array]:
    """Of the `written` leaves, those that are no tensors, each object once."""
    first = {id(leaves[at]): at for at in written[::-1] if not isinstance(leaves[at], Tensor)}
    targets = {at: writeable(leaves[at]) for at in first.values()}
    for at, target in targets.items():
        others = (x for x in leaves if isinstance(x, np.ndarray) and x is not leaves[at])
        if any(np.shares_memory(target, x) for x in others):
            raise ValueError(
                "jit: the function writes to a NumPy array that overlaps another argument, which "
                "would not see the write. Pass the whole array once, and slice it inside."
            )
    return targets
