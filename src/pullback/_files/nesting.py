"""The nesting of a saved tree: its outline in a file, and the dict that `load` makes of it.

An outline has one entry for each part of the tree, in pre-order: None for a leaf,
`["dict", keys]`, `["list", length]` or `["tuple", length]`.
"""

from abc import ABCMeta
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from pullback._support.pickling import pickles_as, reduce_to
from pullback._tensor.trees import MAX_DEPTH

Outline: TypeAlias = list[Any]
ZIP_MEMBER = "pullback.json"  # where the zip formats keep the outline
_SEQUENCES = {"list": list, "tuple": tuple}
_ABSENT = object()


def outline_entry(container: Any, names: list[Any]) -> list[Any]:
    if isinstance(container, list | tuple):
        return ["list" if isinstance(container, list) else "tuple", len(names)]
    return ["dict", [name if type(name) is int else str(name) for name in names]]


def is_flat(outline: Outline) -> bool:
    """Whether the dotted keys alone say all there is to say about the tree."""
    root, *rest = outline
    return not root or (root[0] == "dict" and int not in map(type, root[1]) and not any(rest))


def nest(outline: Outline, leaves: dict[str, Any]) -> Any:
    """The tree with these leaves. Other tools may have dropped some, or added some."""
    entries, left = iter(outline), dict(leaves)

    def build(path: tuple[str, ...]) -> Any:
        if (entry := next(entries, _ABSENT)) is None:
            return left.pop(".".join(path), _ABSENT)
        match entry:
            case ["dict", list(names)] if len(path) <= MAX_DEPTH:
                kind = None
            case ["list" | "tuple" as name, int(length)] if len(path) <= MAX_DEPTH:
                kind, names = _SEQUENCES[name], list(range(min(length, len(outline))))
            case _:
                raise ValueError("it is corrupt: its outline of the tree makes no sense")
        parts = {name: x for name in names if (x := build((*path, str(name)))) is not _ABSENT}
        return kind(parts.values()) if kind and len(parts) == len(names) else parts

    tree = build(())
    if not _is_branch(tree):
        raise ValueError("it is corrupt: its outline of the tree has no root")
    return _as_dict(tree) | left if left else tree


class _CountsAsDict(ABCMeta):
    """Trees know their containers by exact type. This makes a subclass pass as `dict`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict

    __hash__ = ABCMeta.__hash__


if TYPE_CHECKING:
    _Dict = dict[Any, Any]
else:

    class _Dict(MutableMapping, dict, metaclass=_CountsAsDict):
        """A dict whose methods all go through `__getitem__`, `__iter__` and their kin."""


class Loaded(_Dict):
    """A nested dict that lists its leaves by their dotted keys, and finds a part by either key.

    Only the nested form is stored, so a change through one kind of key shows through the other.
    """

    @classmethod
    def of(cls, tree: Any) -> Self:
        return cls(_as_dict(tree))

    def branches(self) -> dict[Any, Any]:
        """The top level of the nested form."""
        return dict(dict.items(self))

    def __iter__(self) -> Iterator[str]:
        return iter([".".join(path) for path in _leaf_paths(self)])

    def __reversed__(self) -> Iterator[str]:
        yield from reversed(list(self))

    def __len__(self) -> int:
        return sum(1 for _ in _leaf_paths(self))

    def __getitem__(self, key: Any) -> Any:
        return self._find(key)[1]

    def __setitem__(self, key: Any, value: Any) -> None:
        *path, name = self._find(key)[0] if key in self else (key,)
        if isinstance(parent := self._open(path, (tuple,)), list):
            parent[name] = value
        else:
            dict.__setitem__(parent, name, value)

    def __delitem__(self, key: Any) -> None:
        *path, name = self._find(key)[0]
        dict.__delitem__(self._open(path, (tuple, list)), name)  # later items keep their keys

    def __repr__(self) -> str:
        return repr(self.branches())

    def __eq__(self, other: object) -> bool:
        theirs = dict(other) if isinstance(other, Loaded) else other
        return dict(self) == theirs or self.branches() == theirs

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Any) -> Any:
        return self.copy().__ior__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(_rebuild_loaded, self.branches())

    def copy(self) -> Any:
        """New containers, with the same leaves."""
        return Loaded(_copied(self))

    __copy__ = copy

    def clear(self) -> None:
        dict.clear(self)

    def _find(self, key: Any) -> tuple[tuple[Any, ...], Any]:
        """The path to a part, and the part. Of two with one dotted key, the leaf wins."""
        if not (found := list(_matches(self, str(key).split(".")))):
            raise KeyError(key)
        return min(found, key=lambda match: _is_branch(match[1]))

    def _open(self, path: list[Any], fixed: tuple[type, ...]) -> Any:
        """The container at `path`. One of a `fixed` type on the way becomes a dict by position."""
        parent: Any = self
        for name in path:
            if type(child := _child(parent, name)) in fixed:
                child = _as_dict(child)
                (list if type(parent) is list else dict).__setitem__(parent, name, child)
            parent = child
        return parent


@pickles_as("pullback.rebuild_loaded")
def _rebuild_loaded(branches: dict[Any, Any]) -> Loaded:
    return Loaded(branches)


def _is_branch(x: Any) -> bool:
    return type(x) in (dict, list, tuple)


def _as_dict(branch: Any) -> dict[Any, Any]:
    return dict(dict.items(branch) if isinstance(branch, dict) else enumerate(branch))


def _copied(x: Any) -> Any:
    if not _is_branch(x):
        return x
    parts = {name: _copied(child) for name, child in _as_dict(x).items()}
    return parts if isinstance(x, dict) else type(x)(parts.values())


def _child(branch: Any, name: Any) -> Any:
    if isinstance(branch, dict):
        return dict.get(branch, name, _ABSENT)
    return branch[name] if type(name) is int and 0 <= name < len(branch) else _ABSENT


def _leaf_paths(branch: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, child in _as_dict(branch).items():
        inner = (*path, str(name))
        yield from _leaf_paths(child, inner) if _is_branch(child) else [inner]


def _matches(branch: Any, words: list[str]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each part whose dotted key has these words. A single key may have dots of its own."""
    for end in range(1, len(words) + 1):
        text = ".".join(words[:end])
        is_number = text.removeprefix("-").isdecimal() and str(int(text)) == text
        for name in (text, int(text)) if is_number else (text,):
            if (child := _child(branch, name)) is _ABSENT:
                continue
            if end == len(words):
                yield (name,), child
            elif _is_branch(child):
                yield from (((name, *path), x) for path, x in _matches(child, words[end:]))
