"""What stands for NumPy's arrays and scalars, and for Python's numbers, while a script is traced.

Unlike a tensor, an `Array` has NumPy's views and NumPy's rules for types.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback._array.view_map import ViewMap
from pullback._ir.node import ABSTRACT, Node, constant, describe
from pullback._ir.sizes import Dim, Shape, Size
from pullback._support.dtypes import KIND, DType, bool_, canonical, complex128, float64, int64
from pullback._tensor.conversion import node_of
from pullback._tensor.evaluation import evaluate
from pullback._tensor.scope import assign, read
from pullback._tensor.symint import Real, SymInt
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback._tracing.boundary import make_timeless
from pullback._tracing.script.state import Site, Untranslatable, get_attempt, tick

_REMEDY = "Use it in arithmetic, indices, conditions and NumPy's functions."
PYTHON_TYPES: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}


class Rank(IntEnum):
    """What a value is to plain Python. Only an array can be changed."""

    NUMBER = 0  # Python's own, which gives way to any type that it meets
    SCALAR = 1
    ARRAY = 2


class Storage:
    """The memory of an array and its views.

    Where a loop, a branch or a NumPy function leaves open whether two are one, they are `twins`.
    A write to either makes the other *stale*, and to read that raises.
    """

    def __init__(self, handle: Tensor, is_foreign: bool = False) -> None:
        self.handle, self.is_foreign, self.born = handle, is_foreign, tick()
        self.read_at = self.written_at = 0
        self.twins: set[Storage] = set()
        self.stale: Untranslatable | None = None

    def read(self) -> Node:
        if self.stale:
            raise self.stale
        self.read_at = tick()
        return read(self.handle)

    def write(self, node: Node) -> None:
        if self.is_foreign:
            error = Untranslatable("this writes to a NumPy array that is no argument")
            error.is_final = True
            raise error.add_remedy("Pass that array to the function, or make it a tensor.")
        self.written_at = tick()
        assign(self.handle, node)
        for twin in self.twins:
            twin.spoil()

    def spoil(self) -> None:
        attempt, before = get_attempt(), self.stale
        self.stale = Untranslatable(
            "an array is used after a write to another, which a loop, a branch or a NumPy function "
            "may or may not have made the same one. That write is",
            can_peel=True,
        ).add_remedy("Assign a copy there, as in a = b.copy(), or its elements, as in a[:] = b.")
        self.stale.sites = frozenset(site for site in attempt.sites.values() if site.aliases)
        attempt.storages.append(self)
        attempt.undo.append(lambda: setattr(self, "stale", before))

    def join(self, others: Iterable["Storage"]) -> None:
        """It may be any of these."""
        for other in {x for twin in others for x in (twin, *twin.twins)} - {self}:
            self.twins.add(other)
            other.twins.add(self)
            get_attempt().undo.append(lambda other=other: other.twins.discard(self))  # type: ignore[misc]


class Traced:
    """`operators.py` and `arrays.py` give it the rest of its behaviour."""

    rank: Rank
    dtype: DType
    dims: Shape
    sites: frozenset[Site]  # the loops that alone keep a Python number from having a value

    def read(self) -> Node:
        raise NotImplementedError

    def find_value(self) -> Any:
        """As NumPy or Python would have it. None unless it is made of constants."""
        if (node := self.read()).flags & ABSTRACT:
            return None
        evaluate([node])
        array = np.asarray(node.value).view()
        array.flags.writeable = False
        return array if self.rank is Rank.ARRAY else array[()] if self.rank else array.item()

    def get_value(self, purpose: str, remedy: str = _REMEDY) -> Any:
        if (value := self.find_value()) is None:
            error = Untranslatable(f"{purpose} needs a value that is not known yet", self.sites)
            raise error.add_remedy(remedy)
        return value

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return f"<{describe(self.dims, self.dtype)}>"


class Integer(Traced):
    """A Python int that is a symbolic size, such as the counter of a loop."""

    rank, dtype, dims = Rank.NUMBER, int64, ()

    def __init__(self, size: Size) -> None:
        self.symbol = size

    @property
    def sites(self) -> frozenset[Site]:  # type: ignore[override]
        counters = get_attempt().counters
        return frozenset(counters[name] for name in self.symbol.names if name in counters)

    def read(self) -> Node:
        return constant(self.symbol, int64)

    def find_value(self) -> Any:
        return None

    def get_value(self, purpose: str, remedy: str = _REMEDY) -> Any:
        size = SymInt(self.symbol)
        return int(size) if size.pretends else super().get_value(purpose, remedy)


class Array(Traced):
    """An array, a scalar or a number. Its `view` of the storage is None if that is the whole."""

    taken_by: tuple[Any, Any] | None = None  # the array and the index that it is a view by
    spread: Any = None  # of what a mask picked: an `Unpacked`

    def __init__(
        self,
        storage: Storage,
        view: ViewMap | None = None,
        rank: Rank = Rank.ARRAY,
        sites: frozenset[Site] = frozenset(),
    ) -> None:
        self.storage, self.map, self.rank, self.sites = storage, view, rank, sites
        self.dtype = peek(storage.handle).dtype

    @property
    def dims(self) -> Shape:  # type: ignore[override]
        return self.map.shape if self.map else peek(self.storage.handle).shape

    def get_map(self) -> ViewMap:
        return self.map or ViewMap.of(self.dims)

    def viewed(self, view: ViewMap) -> "Array":
        if self.rank is not Rank.ARRAY:
            return Array(Storage(wrap(view.select(self.read()))))
        return Array(
            self.storage,
            None if view.is_whole and view.base == peek(self.storage.handle).shape else view,
        )

    def read(self) -> Node:
        return self.map.select(self.storage.read()) if self.map else self.storage.read()

    def write(self, new: Node) -> None:
        """`new` has its type, and broadcasts to its shape."""
        self.storage.write(self.get_map().replace(self.storage.read(), new))


def from_node(node: Node, rank: Rank | None = None, sites: frozenset[Site] = frozenset()) -> Array:
    """A new value. As in NumPy, a result without axes is a scalar."""
    rank = (Rank.ARRAY if node.shape else Rank.SCALAR) if rank is None else rank
    return Array(Storage(wrap(node)), None, rank, sites)


def from_size(size: Dim) -> Any:
    return Integer(size) if type(size) is Size else size


def find_size(x: Any) -> Dim | None:
    """For one of Python's ints."""
    return x.symbol if type(x) is Integer else int(x) if type(x) in (int, bool) else None


def lift(x: Any) -> Any:
    """A tensor, an array or a symbolic size as a script sees it. Anything else is left alone."""
    if type(x) is SymInt:
        return from_size(x.symbolic)
    if type(x) is Real:
        return from_node(x.node, Rank.NUMBER)
    is_array = type(x) is np.ndarray and x.dtype.kind not in "OSUVMm"
    if not (is_array or isinstance(x, Tensor)):
        return x
    lifted = get_attempt().lifted
    if id(x) not in lifted:
        storage = Storage(make_timeless(node_of(x)), True) if is_array else Storage(x)
        storage.born = 0
        lifted[id(x)] = x, Array(storage, None, Rank.ARRAY if x.ndim else Rank.SCALAR)
    return lifted[id(x)][1]


def adopt(x: Any) -> Any:
    """`lift`, for the new results of a function."""
    if type(x) is np.ndarray and x.dtype.kind not in "OSUVMm" and id(x) not in get_attempt().lifted:
        return from_node(node_of(x), Rank.ARRAY)
    if isinstance(x, Tensor) and id(x) not in get_attempt().lifted:
        value = lift(x)
        value.storage.born = tick() * (x._scope is not None and not x._original)
        return value
    return map_nested(adopt, x) if isinstance(x, tuple) else lift(from_size(x))


def to_tensor(x: Any) -> Any:
    """A value as pullback's functions take it. `lift` gives it back."""
    if not isinstance(x, Traced):
        return x
    if type(x) is Integer:
        return SymInt(x.symbol)
    assert type(x) is Array
    node, is_whole = x.read(), x.map is None and x.rank is Rank.ARRAY and not x.storage.is_foreign
    tensor = x.storage.handle if is_whole else wrap(node)
    get_attempt().lifted.setdefault(id(tensor), (tensor, x))
    return tensor


def map_nested(f: Callable[[Any], Any], x: Any) -> Any:
    """`f` on each item in tuples, lists, dicts and slices. One that does not change is kept."""
    if type(x) is slice:
        return slice(*map_nested(f, (x.start, x.stop, x.step)))
    if not (isinstance(x, tuple) or type(x) in (list, dict)):
        return f(x)
    old = list(x.values() if type(x) is dict else x)
    new = [map_nested(f, item) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return x
    if type(x) is dict:
        return dict(zip(x, new, strict=True))
    return type(x)(*new) if hasattr(x, "_fields") else type(x)(new)


def list_nested(x: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(lambda item: found.append(item) or item, x)  # type: ignore[func-returns-value]
    return found


def find_rank(x: Any) -> Rank | None:
    if isinstance(x, Traced):
        return x.rank
    if isinstance(x, np.number | np.bool_):
        return Rank.SCALAR
    return Rank.NUMBER if type(x) in PYTHON_TYPES else None


def find_dtype(x: Any) -> DType:
    return PYTHON_TYPES.get(type(x)) or canonical(x.dtype)


def as_node(x: Any, dtype: DType | None = None) -> Node:
    """Anything that NumPy makes an array of, with the type that NumPy gives it."""
    x = lift(x)
    if isinstance(x, Traced):
        return node_of(x.read(), dtype)
    if (rank := find_rank(x)) is not None:
        return node_of(
            x
            if rank is Rank.NUMBER and dtype
            else constant(x.item() if rank else x, find_dtype(x)),
            dtype,
        )
    leaves = list_nested(x := map_nested(lift, x))
    if not any(isinstance(leaf, Traced) for leaf in leaves):
        return node_of(np.asarray(x, dtype))
    dtype = dtype or canonical(np.result_type(*(find_dtype(leaf) for leaf in leaves)))
    return node_of(map_nested(lambda leaf: wrap(as_node(leaf, dtype)), x), dtype)


def as_array(x: Any) -> Array:
    x = lift(x)
    return x if type(x) is Array else from_node(as_node(x))


def find_promoted(values: Iterable[Any]) -> DType:
    """NumPy's common type, to which Python's numbers give way."""
    numbers = {"b": False, "i": 0, "f": 0.0, "c": 0j}
    types = ((find_dtype(x), find_rank(x)) for x in values)
    return canonical(np.result_type(*(t if rank else numbers[KIND[t]] for t, rank in types)))


def join_sites(values: Iterable[Any]) -> frozenset[Site]:
    return frozenset().union(*(x.sites for x in values if isinstance(x, Traced)))
