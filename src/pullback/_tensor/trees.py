"""Trees: nested containers, taken apart into their leaves and their structure."""

from __future__ import annotations

import dataclasses
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pullback._support.pickling import decode_class, encode_class, pickles_as, reduce_to
from pullback._tensor.parameter import Parameter
from pullback._tensor.patterned import SparseBase, Sparsity
from pullback._tensor.scope import read
from pullback._tensor.stateful import Stateful, attributes, note_use
from pullback._tensor.symint import Real, SymInt
from pullback._tensor.tensor import Tensor, wrap

MAX_DEPTH = 200
MAX_OPAQUE_DEPTH = 4  # a deeper search of an opaque object may reach the whole program


class Static:
    """A value that is part of a structure, told apart from others by its type and bits."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any, contents: Iterable[Any] = ()) -> None:
        self.value, self.key = value, (type(value), _bits(value), *map(Static, contents))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key

    def __reduce__(self) -> tuple[Any, ...]:
        """The key is worked out again, since it may hold an `id`, or a class with no name."""
        return reduce_to(_rebuild_static, self.value, [part.value for part in self.key[2:]])


@pickles_as("pullback.rebuild_static")
def _rebuild_static(value: Any, contents: list[Any]) -> Static:
    return Static(value, contents)


def _bits(value: Any) -> Any:
    if type(value) is SymInt:
        return value.symbolic
    if isinstance(value, float | complex | np.generic):
        return np.asarray(value).tobytes()
    if isinstance(value, slice):
        return Static(value.start), Static(value.stop), Static(value.step)
    if isinstance(value, tuple):
        return tuple(map(Static, value))
    if isinstance(value, set | frozenset):
        return frozenset(map(Static, value))
    # Comparing a record by value would compare the tensors in it.
    by_identity = isinstance(value, Tensor | SparseBase) or dataclasses.is_dataclass(value)
    return id(value) if by_identity or type(value).__hash__ is None else value


class TreeDef(NamedTuple):
    """A tree without its leaves. `kind` is a container's type, or one of the names below."""

    kind: Any
    keys: Any = None
    children: tuple[TreeDef, ...] = ()

    def __repr__(self) -> str:
        if self.kind in _ENDS:
            return repr(self.keys.value) if self.kind is STATIC else "*"
        names = self.names()
        parts = [
            f"{n!r}: {c}" if self.keys else str(c)
            for n, c in zip(names, self.children, strict=True)
        ]
        return f"{self.kind.__name__}({', '.join(parts)})"

    def names(self) -> Sequence[Any]:
        """The key, attribute or position of each child."""
        if self.keys is None:
            return range(len(self.children))
        if issubclass(self.kind, dict):
            return [key.value for key in self.keys.sorted]
        return list(self.keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(_rebuild_treedef, encode_class(self.kind), self.keys, self.children)


@pickles_as("pullback.rebuild_treedef")
def _rebuild_treedef(kind: Any, keys: Any, children: tuple[TreeDef, ...]) -> TreeDef:
    return TreeDef(decode_class(kind), keys, children)


@pickles_as("pullback.DictKeys")
class _DictKeys(NamedTuple):
    sorted: tuple[Static, ...]  # leaves come in this order, so that insertion order is no matter
    order: tuple[int, ...]  # but a rebuilt dict has the order that it had
    factory: Any


# `keys` holds: the axis classes, if the leaf is a payload; whether a parameter is frozen;
# a `Static`; the number of an earlier leaf or module.
LEAF, PARAMETER, STATIC, SAME_LEAF, SAME_MODULE = _ENDS = (
    "leaf",
    "parameter",
    "static",
    "tie",
    "shared",
)
_LEAF, _NONE = TreeDef(LEAF), TreeDef(STATIC, Static(None))

_SETTINGS = frozenset([bool, int, str, type(None)])  # most of a module's attributes
_NUMERIC = Tensor | np.ndarray | np.generic | int | float | complex | SymInt | Real


def is_array(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def is_array_like(x: Any) -> bool:
    """Also another library's array. NumPy's scalars and symbolic sizes count as numbers."""
    if isinstance(x, Tensor | np.ndarray | SparseBase):
        return not isinstance(x, SparseBase)
    has_protocol = hasattr(type(x), "__dlpack__") or hasattr(type(x), "__array__")
    return has_protocol and not isinstance(x, np.generic) and type(x) is not SymInt


def is_numeric(x: Any) -> bool:
    return isinstance(x, _NUMERIC) or is_array_like(x)


def find_contents(value: Any, depth: int = MAX_OPAQUE_DEPTH) -> Iterator[Any]:
    """The values reachable through the attributes and items of an object that is no tree."""
    parts: list[Any] = []
    if depth and not (
        is_numeric(value)
        or isinstance(value, str | Stateful | type | ModuleType)
        or inspect.isroutine(value)
    ):
        if isinstance(value, dict | MappingProxyType):
            parts += [*value, *value.values()]
        elif isinstance(value, list | tuple | deque):
            parts += value
        state: Any = object.__getstate__(value)  # its dict, or that and its slots
        for fields in filter(None, state if type(state) is tuple else [state]):
            parts += fields.values()
    if not parts:
        yield value
    for part in parts:
        yield from find_contents(part, depth - 1)


def parts_of(tree: Any) -> tuple[Any, Sequence[Any]] | None:
    """The keys and children of a container, or None for anything else."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return None, tree
    if kind in (dict, OrderedDict, defaultdict):
        given = list(tree)
        keys = given if kind is OrderedDict else sorted(given, key=_sortable)
        place = {key: index for index, key in enumerate(keys)}
        factory = getattr(tree, "default_factory", None)
        order = tuple(map(place.__getitem__, given))
        return _DictKeys(tuple(map(Static, keys)), order, factory), [tree[key] for key in keys]
    if isinstance(tree, SparseBase):
        return (*tree._parts, "shape"), [tree._payload, *tree._pattern.indices, tree._pattern.shape]
    if isinstance(tree, Stateful):
        note_use(tree)
        fields = attributes(tree)
    elif dataclasses.is_dataclass(kind):
        fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(kind)}
        fields |= getattr(tree, "__dict__", {})
    else:
        return None
    return tuple(fields), list(fields.values())


def _sortable(key: Any) -> tuple[str, Any]:
    return type(key).__name__, key if isinstance(key, str | int | float) else repr(key)


class FlatTree:
    """A tree taken apart. What `is_data` refuses stays in the structure, as does None.

    The leaf for a structured tensor is its payload, unless tensors are kept `whole`. Those of a
    sparse array are its payload and its indices, or if `whole` its payload alone.
    """

    def __init__(
        self,
        tree: Any,
        is_data: Callable[[Any], bool] | None = None,
        is_leaf: Callable[[Any], bool] | None = None,
        whole: bool = False,
    ) -> None:
        self._whole = whole
        self.leaves: list[Any] = []
        self.modules: list[Stateful] = []
        self.constants: list[Any] = []  # what stays in the structure, outside modules
        self.sparsities: list[Sparsity] = []  # of its sparse arrays
        self._is_leaf, self._seen = is_leaf, dict[int, TreeDef]()
        self.structure = self._visit(tree, is_data, False, 0)

    def _visit(self, tree: Any, is_data: Any, in_module: bool, depth: int) -> TreeDef:
        if isinstance(tree, Tensor):
            return self._tensor(tree, in_module)
        whole = self._is_leaf is not None and self._is_leaf(tree)
        if in_module and not whole and type(tree) in _SETTINGS:
            return _describe_setting(tree)
        if whole or (opened := parts_of(tree)) is None:
            if whole or (tree is not None and (is_data is None or is_data(tree))):
                self.leaves.append(tree)
                return _LEAF
            if tree is None:
                return _NONE
            if in_module:
                return TreeDef(STATIC, Static(tree))
            self.constants.append(tree)
            # An object with no hash, such as a namespace of options, has a value that may change.
            return TreeDef(
                STATIC, Static(tree, () if isinstance(tree, Hashable) else find_contents(tree))
            )
        if isinstance(tree, SparseBase):
            return self._sparse(tree, opened[0], is_data, in_module)
        if depth > MAX_DEPTH:
            raise ValueError(f"a tree is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(tree, Stateful):
            if id(tree) in self._seen:
                return self._seen[id(tree)]
            self._seen[id(tree)] = TreeDef(SAME_MODULE, len(self.modules))
            self.modules.append(tree)
            is_data, in_module = is_array, True
        children = [self._visit(child, is_data, in_module, depth + 1) for child in opened[1]]
        return TreeDef(type(tree), opened[0], tuple(children))

    def _sparse(self, array: SparseBase, names: Any, is_data: Any, in_module: bool) -> TreeDef:
        payload, pattern = self._visit(array._payload, is_data, in_module, 0), array._pattern
        self.sparsities.append(pattern)
        if self._whole:
            children = payload, TreeDef(STATIC, Static(pattern))
            return TreeDef(type(array), (names[0], "pattern"), children)
        self.leaves += pattern.indices
        indices = (_LEAF,) * len(pattern.indices)
        return TreeDef(type(array), names, (payload, *indices, _describe_shape(pattern.shape)))

    def _tensor(self, tensor: Tensor, in_module: bool) -> TreeDef:
        is_parameter = isinstance(tensor, Parameter)
        if in_module or is_parameter:
            if id(tensor) in self._seen:
                return self._seen[id(tensor)]
            self._seen[id(tensor)] = TreeDef(SAME_LEAF, len(self.leaves))
        if tensor._is_structured and not self._whole:
            self.leaves.append(tensor._payload)
            return TreeDef(LEAF, tensor._classes)
        self.leaves.append(tensor)
        return TreeDef(PARAMETER, tensor._frozen) if is_parameter else _LEAF


@lru_cache(4096, typed=True)
def _describe_setting(value: Any) -> TreeDef:
    return _NONE if value is None else TreeDef(STATIC, Static(value))


@lru_cache(256)
def _describe_shape(shape: tuple[int, ...]) -> TreeDef:
    return TreeDef(STATIC, Static(shape))


def find_sparse(tree: Any) -> list[SparseBase]:
    """The sparse arrays in a tree, in the order of its `sparsities`."""
    leaves = FlatTree(tree, is_leaf=lambda x: isinstance(x, SparseBase)).leaves
    return [x for x in leaves if isinstance(x, SparseBase)]


def rebuild(
    structure: TreeDef, leaves: Iterable[Any], modules: list[Stateful] | None = None
) -> Any:
    """The tree with these leaves. The modules that it makes are appended to `modules`."""
    if structure is _LEAF:
        return next(iter(leaves))
    return _Builder(iter(leaves), [] if modules is None else modules).build(structure)


class _Builder:
    def __init__(self, leaves: Iterator[Any], modules: list[Stateful]) -> None:
        self.leaves, self.modules, self.placed = leaves, modules, list[Any]()

    def build(self, structure: TreeDef) -> Any:
        kind, keys, children = structure
        if type(kind) is str:
            return self._end(kind, keys)
        if issubclass(kind, Stateful):
            self.modules.append(module := Stateful.__new__(kind))
            attributes(module).update(zip(keys, map(self.build, children), strict=True))
            return module
        values = [self.build(child) for child in children]
        if keys is None:
            return kind._make(values) if hasattr(kind, "_make") else kind(values)
        if issubclass(kind, SparseBase):
            payload, *indices, last = values
            return kind._of(payload, Sparsity(last, indices) if indices else last)
        if issubclass(kind, dict):
            items = [(keys.sorted[index].value, values[index]) for index in keys.order]
            return kind(keys.factory, items) if kind is defaultdict else kind(items)
        record = object.__new__(kind)
        for name, value in zip(keys, values, strict=True):
            object.__setattr__(record, name, value)
        return record

    def _end(self, kind: str, keys: Any) -> Any:
        if kind == STATIC:
            return keys.value
        if kind in (SAME_LEAF, SAME_MODULE):
            return (self.placed if kind == SAME_LEAF else self.modules)[keys]
        leaf = next(self.leaves)
        if kind == PARAMETER and type(leaf) is Tensor:
            owner, leaf = leaf._owner, wrap(read(leaf), Parameter)
            leaf._frozen, leaf._owner = keys, owner
        elif kind == LEAF and keys and isinstance(leaf, Tensor) and not leaf._is_structured:
            leaf = leaf._as_payload(keys)
        self.placed.append(leaf)
        return leaf


def match_leaves(structure: TreeDef, tree: Any, operation: str, path: str = "") -> list[Any]:
    """What `tree` holds at each leaf of `structure`."""
    if structure.kind in _ENDS:
        if structure == _NONE and tree is not None:
            raise ValueError(
                f"{operation}: expected None at {path or 'the root'}, not {type(tree).__name__}"
            )
        return [tree] if structure.kind in (LEAF, PARAMETER) else []
    if type(tree) is structure.kind and isinstance(tree, SparseBase):
        return _match_sparse(structure, tree, operation, path)
    opened, names = parts_of(tree), structure.names()
    theirs = opened and TreeDef(type(tree), opened[0], (_LEAF,) * len(opened[1]))
    if (
        not opened
        or not theirs
        or theirs.kind != structure.kind
        or not _same_names(structure, theirs)
    ):
        found = theirs or type(tree).__name__
        raise ValueError(
            f"{operation}: the trees differ at {path or 'the root'}: {structure} and {found}"
        )
    children = dict(zip(theirs.names(), opened[1], strict=True))
    return [
        leaf
        for name, child in zip(names, structure.children, strict=True)
        if name in children
        and not (issubclass(structure.kind, Stateful) and not count_leaves(child))
        for leaf in match_leaves(
            child, children[name], operation, _extend_path(path, structure, name)
        )
    ]


def _match_sparse(structure: TreeDef, array: SparseBase, operation: str, path: str) -> list[Any]:
    first, *indices, last = structure.children
    ours, theirs, payload = last.keys.value, array._pattern, array._payload
    if not indices:
        return match_leaves(first, ours.require(operation, theirs, payload), operation, path)
    if ours != theirs.shape:
        raise ValueError(
            f"{operation}: the sparse arrays at {path or 'the root'} have shapes {ours} and "
            f"{theirs.shape}"
        )
    return [*match_leaves(first, payload, operation, path), *theirs.indices]


def match_strictly(structure: TreeDef, tree: Any, operation: str) -> list[Any]:
    """The numeric leaves of `tree`. It raises if anything else differs from `structure`."""
    leaves = match_leaves(structure, tree, operation)
    theirs = dict(ends(FlatTree(tree, is_numeric).structure))
    for path, ours in ends(structure):
        other = theirs.get(path, ours)
        if ours.kind in (LEAF, PARAMETER):
            fits = other.kind != STATIC
        else:
            fits = ours == other if ours.kind == STATIC else ours.kind == other.kind
        if not fits:
            shown = (repr(end) if end.kind == STATIC else f"a {end.kind}" for end in (ours, other))
            raise TypeError(
                f"{operation}: only the values of tensors may differ, but {path or 'the root'} is "
                + " and then ".join(shown)
            )
    return leaves


def _same_names(ours: TreeDef, theirs: TreeDef) -> bool:
    if not issubclass(ours.kind, Stateful):
        return set(ours.names()) == set(theirs.names())
    needed = (
        name for name, child in zip(ours.keys, ours.children, strict=True) if count_leaves(child)
    )
    return set(theirs.keys).issuperset(needed)  # plain attributes may come and go


def _extend_path(path: str, parent: TreeDef, name: Any) -> str:
    return f"{path}[{name!r}]" if issubclass(parent.kind, tuple | list | dict) else f"{path}.{name}"


def ends(structure: TreeDef, path: str = "") -> Iterator[tuple[str, TreeDef]]:
    """Each leaf, tie and static value, with its path, such as `['layers'][0].weight`."""
    if structure.kind in _ENDS:
        yield path, structure
    else:
        for name, child in zip(structure.names(), structure.children, strict=True):
            yield from ends(child, _extend_path(path, structure, name))


def count_leaves(structure: TreeDef) -> int:
    return (structure.kind in (LEAF, PARAMETER)) + sum(map(count_leaves, structure.children))


def trainable(structure: TreeDef, in_module: bool = False) -> list[bool]:
    """For each leaf, whether it takes a gradient: buffers and frozen parameters do not."""
    if structure.kind in _ENDS:
        return {LEAF: [not in_module], PARAMETER: [not structure.keys]}.get(structure.kind, [])
    if issubclass(structure.kind, SparseBase):
        return trainable(structure.children[0], in_module) + [False] * len(structure.children[1:-1])
    inside = in_module or issubclass(structure.kind, Stateful)
    return [flag for child in structure.children for flag in trainable(child, inside)]
