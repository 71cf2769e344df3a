"""The public face of `_tensor/trees.py`."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pullback._tensor import trees
from pullback._tensor.trees import (
    LEAF,
    PARAMETER,
    FlatTree,
    count_leaves,
    match_leaves,
    rebuild,
)
from pullback._tracing.owners import inherit_owner

_IsLeaf = Callable[[Any], bool] | None
_Path = tuple[Any, ...]
_NOTHING: Any = object()


class TreeDef:
    """A tree without its leaves, from `structure` or `flatten`. It can be compared and hashed."""

    def __init__(self, structure: trees.TreeDef, /) -> None:
        self._structure, self._key = structure, _drop_key_order(structure)

    @property
    def num_leaves(self) -> int:
        """How many leaves the tree has."""
        return count_leaves(self._structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeDef) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"TreeDef({self._structure})"


def _drop_key_order(structure: trees.TreeDef) -> trees.TreeDef:
    """`structure` without the order in which the keys of its dicts were inserted."""
    kind, keys, children = structure
    if isinstance(kind, type) and issubclass(kind, dict):
        keys = keys._replace(order=())
    return trees.TreeDef(kind, keys, tuple(builtins.map(_drop_key_order, children)))


def _paths(structure: trees.TreeDef, path: _Path = ()) -> Iterator[_Path]:
    if structure.kind in (LEAF, PARAMETER):
        yield path
    elif structure.children:
        for name, child in zip(structure.names(), structure.children, strict=True):
            yield from _paths(child, (*path, name))


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], TreeDef]:
    """The leaves of `tree`, and its structure.

    >>> pb.tree.flatten({"a": 1, "b": (2, 3)})[0]
    [1, 2, 3]
    """
    flat = FlatTree(tree, is_leaf=is_leaf, whole=True)
    return flat.leaves, TreeDef(flat.structure)


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves.

    Raises:
        ValueError: If the number of leaves is not the structure's.

    >>> pb.tree.unflatten(pb.tree.structure({"a": 0, "b": (0, 0)}), [1, 2, 3])
    {'a': 1, 'b': (2, 3)}
    """
    if not isinstance(treedef, TreeDef):
        raise TypeError(f"tree.unflatten: the structure comes first, not {type(treedef).__name__}")
    given = list(leaves)
    if len(given) != treedef.num_leaves:
        raise ValueError(
            f"tree.unflatten: {treedef} has {treedef.num_leaves} leaves, not {len(given)}"
        )
    return rebuild(treedef._structure, given)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves of `tree`.

    >>> pb.tree.leaves({"b": [1, None], "a": 2})
    [2, 1]
    """
    return FlatTree(tree, is_leaf=is_leaf, whole=True).leaves


def structure(tree: Any, is_leaf: _IsLeaf = None) -> TreeDef:
    """`tree` without its leaves.

    >>> pb.tree.structure([1, (2, 3)]) == pb.tree.structure(["a", ("b", "c")])
    True
    """
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree like `tree`, with `f` applied to each leaf.

    Args:
        *rest: Further trees. `f` also gets what each of them holds in that leaf's place.

    Raises:
        ValueError: If one of them lacks the structure of `tree`.

    >>> pb.tree.map(lambda x, y: x + y, {"a": 1, "b": [2, 3]}, {"a": 10, "b": [20, 30]})
    {'a': 11, 'b': [22, 33]}
    """
    flat = FlatTree(tree, is_leaf=is_leaf, whole=True)
    others = [match_leaves(flat.structure, other, "tree.map") for other in rest]
    rows = zip(flat.leaves, *others, strict=True)
    return rebuild(flat.structure, [inherit_owner(f(*row), row) for row in rows])


def reduce(
    function: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = _NOTHING,
    is_leaf: _IsLeaf = None,
) -> Any:
    """Fold `function` over the leaves.

    >>> pb.tree.reduce(lambda count, x: count + x.size, nn.Linear(3, 2), 0)
    8
    """
    start = () if initializer is _NOTHING else (initializer,)
    return functools.reduce(function, leaves(tree, is_leaf), *start)


def all(tree: Any, *, is_leaf: _IsLeaf = None) -> bool:
    """Whether every leaf is true.

    >>> pb.tree.all(pb.tree.map(lambda x: x > 0, {"a": 1, "b": [2, -3]}))
    False
    """
    return builtins.all(leaves(tree, is_leaf))


def flatten_with_path(
    tree: Any, is_leaf: _IsLeaf = None
) -> tuple[list[tuple[_Path, Any]], TreeDef]:
    """`leaves_with_path(tree)`, and the structure."""
    found, treedef = flatten(tree, is_leaf)
    return list(zip(_paths(treedef._structure), found, strict=True)), treedef


def leaves_with_path(tree: Any, is_leaf: _IsLeaf = None) -> list[tuple[_Path, Any]]:
    """The pairs `(path, leaf)`. A path is a tuple of keys, positions and attribute names.

    >>> pb.tree.leaves_with_path({"a": [1, 2]})
    [(('a', 0), 1), (('a', 1), 2)]
    """
    return flatten_with_path(tree, is_leaf)[0]


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """Like `map`, but `f` gets each leaf's path first.

    >>> pb.tree.map_with_path(lambda path, x: path[-1] != "bias", {"weight": 1, "bias": 2})
    {'weight': True, 'bias': False}
    """
    paths = _paths(FlatTree(tree, is_leaf=is_leaf, whole=True).structure)
    return map(lambda *row: f(next(paths), *row), tree, *rest, is_leaf=is_leaf)
