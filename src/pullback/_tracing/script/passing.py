"""Passing Python's variables through a traced loop or branch, as tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any, NamedTuple

from pullback._ir.node import Node
from pullback._ir.sizes import Shape
from pullback._primitives.views import zeros
from pullback._support.dtypes import DType
from pullback._tracing.script.state import Site, TracedBlock, Untranslatable, get_attempt
from pullback._tracing.script.values import (
    Integer,
    Rank,
    Traced,
    as_node,
    find_dtype,
    find_promoted,
    find_rank,
    lift,
    list_nested,
    map_nested,
)


class _Unbound:
    def __repr__(self) -> str:
        return "no value"


UNBOUND = _Unbound()
MAX_DEPTH = 24  # of loops and branches within each other


class Location(NamedTuple):
    """A variable, or an item or attribute that a loop or branch sets."""

    name: str
    owner: Any
    key: Any = "cell_contents"
    is_item: bool = False

    def get(self) -> Any:
        with suppress(ValueError, AttributeError, LookupError):
            value = self.owner[self.key] if self.is_item else getattr(self.owner, self.key)
            return map_nested(lift, value)
        return UNBOUND

    def set(self, value: Any) -> None:
        if value is not UNBOUND:
            (type(self.owner).__setitem__ if self.is_item else setattr)(self.owner, self.key, value)
        elif self.get() is not UNBOUND:
            (type(self.owner).__delitem__ if self.is_item else delattr)(self.owner, self.key)

    @property
    def title(self) -> str:
        return "the result" if self.name == ".result" else f"`{self.name}`"


def find_variables(
    blocks: Sequence[FunctionType], names: Sequence[str] | None = None
) -> list[Location]:
    cells: dict[str, CellType] = {}
    for block in blocks:
        cells.update(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True))
    return [Location(name, cells[name]) for name in (cells if names is None else names)]


@contextmanager
def enter_region(site: Site | None, blocks: Sequence[FunctionType]) -> Iterator[TracedBlock]:
    """Afterwards, its variables and the places that it has set are as they were."""
    attempt, region = get_attempt(), TracedBlock(site)
    if len(attempt.regions) >= MAX_DEPTH:
        raise Untranslatable(f"loops, branches or recursive calls nest more than {MAX_DEPTH} deep")
    before = [(place, place.get()) for place in find_variables(blocks)]
    attempt.regions.append(region)
    try:
        yield region
    finally:
        attempt.regions.pop()
        for place, value in (*before, *region.places.values()):
            place.set(value)


class LeafType(NamedTuple):
    """The type of a number or an array in a variable."""

    rank: Rank
    dtype: DType
    dims: Shape


class _Box:
    """Hides a `LeafType`, which is a tuple, from `map_nested`."""

    def __init__(self, leaf: LeafType) -> None:
        self.leaf = leaf

    def __eq__(self, other: object) -> bool:
        return type(other) is _Box and self.leaf == other.leaf

    def __hash__(self) -> int:
        return hash(self.leaf)


class Contents:
    """What a variable holds: tuples, lists and dicts of leaves, and of constants."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self.leaves = [x.leaf for x in list_nested(tree) if type(x) is _Box]

    @staticmethod
    def of(value: Any) -> "Contents":
        def describe(x: Any) -> Any:
            rank = find_rank(x)
            return (
                x if rank is None else _Box(LeafType(rank, find_dtype(x), getattr(x, "dims", ())))
            )

        return Contents(map_nested(describe, value))

    @property
    def is_unbound(self) -> bool:
        return self._tree is UNBOUND

    def _outline(self) -> Any:
        return map_nested(lambda x: _Box if type(x) is _Box else x, self._tree)

    def fill(self, values: Iterator[Any]) -> Any:
        return map_nested(lambda x: next(values) if type(x) is _Box else x, self._tree)

    def with_leaves(self, leaves: Sequence[LeafType]) -> "Contents":
        return Contents(self.fill(map(_Box, leaves)))

    def join(self, other: "Contents", fail: Callable[[str], BaseException]) -> "Contents":
        """One that holds either. It has the sizes of this one."""
        if self.is_unbound or other.is_unbound:
            return other if self.is_unbound else self
        if self._outline() != other._outline():
            raise fail(f"is both {self} and {other}")
        pairs = list(zip(self.leaves, other.leaves, strict=True))
        if any(len(a.dims) != len(b.dims) for a, b in pairs):
            raise fail(f"is both {self} and {other}")
        return self.with_leaves(
            [LeafType(max(a.rank, b.rank), _promote(a, b), a.dims) for a, b in pairs]
        )

    def to_nodes(self, value: Any) -> list[Node]:
        if value is UNBOUND:
            return [zeros(leaf.dims, leaf.dtype) for leaf in self.leaves]
        pairs = zip(list_values(value), self.leaves, strict=True)
        return [as_node(x, leaf.dtype) for x, leaf in pairs]

    def __str__(self) -> str:
        def show(x: Any) -> Any:
            if type(x) is not _Box:
                return x
            return (
                f"{x.leaf.dtype}[{', '.join(map(str, x.leaf.dims))}]" if x.leaf.dims else "a number"
            )

        return str(map_nested(show, self._tree))


def _promote(*leaves: LeafType) -> DType:
    return find_promoted(x.dtype.type(0) if x.rank else x.dtype.type(0).item() for x in leaves)


def list_values(value: Any) -> list[Any]:
    return [x for x in list_nested(value) if find_rank(x) is not None]


def is_same(a: Any, b: Any) -> bool:
    """Whether two variables surely hold the same."""
    if a is b or (type(a) is type(b) is Integer and a.symbol == b.symbol):
        return True
    if type(a) is type(b) and not isinstance(a, Traced) and find_rank(a) is not None:
        return repr(a) == repr(b)
    is_tuple = type(a) is type(b) is tuple and len(a) == len(b)
    return is_tuple and all(map(is_same, a, b))
