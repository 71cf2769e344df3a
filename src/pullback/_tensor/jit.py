"""`jit`: trace once for each kind of arguments, and run the compiled program from then on."""

from __future__ import annotations

import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast
from weakref import ref

from pullback._backends import profiling
from pullback._graph.cache import Cache
from pullback._graph.devices import GPUS
from pullback._graph.node import ABSTRACT, Node, data
from pullback._graph.options import options
from pullback._graph.source import warn
from pullback._tensor.boundary import Slot, Trace, get_slots, set_slots, sources_of, with_slots
from pullback._tensor.conversion import node_of
from pullback._tensor.entry import Entry
from pullback._tensor.evaluation import evaluate
from pullback._tensor.general import Family
from pullback._tensor.scope import read, tracing
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import STATIC, Flat, Static, Structure, ends, is_array

F = TypeVar("F", bound=Callable[..., Any])

MOST_SIGNATURES = 256  # for each function
MOST_VARIANTS = 8  # for each signature: states of the modules and options that it depends on
MOST_FAMILIES = 64  # for each function
CHANGES_BEFORE_WARNING = 8
_new = object.__new__


class Jitted:
    _name = "jit"

    def __init__(self, f: Callable[..., Any]) -> None:
        update_wrapper(self, f, updated=())
        self._f = f
        self._entries: Cache[list[Entry]] = Cache(MOST_SIGNATURES)
        self._slots: list[Slot] = []
        self._latest: tuple[list[Any] | None, Any] = None, None
        self._by_types: Cache[Entry] = Cache(MOST_SIGNATURES)
        self._families: Cache[Any] = Cache(MOST_FAMILIES)
        self._constants: dict[str, Static] = {}
        self._changes: Counter[str] = Counter()

    def __reduce__(self) -> Any:
        """A copy starts with no traces. Where the decorator took the function's name, use that."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self._f,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The common call, of computed tensors like those of the last call, skips the trees."""
        if kwargs or tracing.scope:
            return self._call(args, kwargs)
        arrays = []
        types: list[Any] = []
        for x in args:
            if type(x) is not Tensor or x._scope or (node := x._node).flags or node.value is None:
                types.append(None)
                break
            arrays.append(node.value)
            types += node.shape, node.dtype, node.device
        expected, entry = self._latest
        if types == expected and entry.epoch is options.epoch and (run := entry.plain):
            result = _new(Tensor)
            result._node = data(run(arrays)[0], entry.dtypes[0], entry.trace.source, entry.device)
            result._scope = None
            if entry.primal is not None:
                result._owner = ref(args[entry.primal])
            return result
        arrays = node = None  # type: ignore[assignment]  # they would count as readers
        return self._call_as_before(args)

    def _call_as_before(self, args: tuple[Any, ...]) -> Any:
        """Plain tensors find an earlier call like theirs by their types alone."""
        types: list[Any] = []
        for x in args:
            if type(x) is not Tensor or x._scope or x._node.flags:
                return self._call(args, {})
            types += x._node.shape, x._node.dtype, x._node.device
        if (entry := self._by_types.get(tuple(types))) and entry.holds(sources := list(args)):
            self._latest = types, entry
            return entry([x._node for x in args], sources, [])
        return self._call(args, {}, types)

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], types: list[Any] | None = None
    ) -> Any:
        slots = self._slots
        flat = Flat((args, kwargs, get_slots(slots)), is_array)
        nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)
        key = flat.structure, *[(x.shape, x.dtype, x.device in GPUS and x.device) for x in nodes]
        variants = self._entries.get(key) or self._entries.put(key, [])
        entry = next((entry for entry in variants if entry.holds(sources)), None)
        if entry is None:
            entry = self._entry(flat, nodes, sources)
            if self._learn_slots(entry):
                return self._call(args, kwargs)
            variants[:] = [entry, *variants[: MOST_VARIANTS - 1]]
        if not slots:
            if types is not None:
                self._latest = types, self._by_types.put(tuple(types), entry)
            return entry(nodes, sources, flat.modules)
        result, values = entry(nodes, sources, flat.modules)
        set_slots(slots, values)
        return result

    def _entry(self, flat: Flat, nodes: list[Node], sources: list[Any]) -> Entry:
        key = flat.structure, *[(node.ndim, node.dtype) for node in nodes]
        family: Family = self._families.get(key) or self._families.put(key, Family())
        return family.entry(nodes, sources, partial(self._trace, flat.structure, sources))

    def _learn_slots(self, entry: Entry) -> bool:
        if more := entry.trace.slots():
            self._slots, self._entries = self._slots + more, Cache(MOST_SIGNATURES)
            self._latest, self._families = (None, None), Cache(MOST_FAMILIES)
            self._by_types = Cache(MOST_SIGNATURES)
        return bool(more)

    def _trace(self, structure: Structure, sources: list[Any], nodes: list[Node]) -> Entry:
        slots = self._slots

        def run(arguments: Any) -> Any:
            args, kwargs, values = arguments
            if not slots:
                return self._f(*args, **kwargs)
            return with_slots(slots, values, lambda: self._f(*args, **kwargs))

        self._watch_constants(structure)
        trace = Trace(self._name, run, [structure], nodes, sources)
        profiling.count("traces")
        return Entry(trace, sources, slots)

    def _watch_constants(self, structure: Structure) -> None:
        for path, end in ends(structure):
            if end.kind is STATIC and self._constants.setdefault(path, end.keys) != end.keys:
                self._constants[path] = end.keys
                self._changes[path] += 1
                if self._changes[path] == CHANGES_BEFORE_WARNING:
                    warn(
                        f"jit: the argument {self._name_of(path)} keeps changing (it is now "
                        f"{end.keys.value!r}), and each new value is traced again. If it is a "
                        "number, pass it as a tensor, with pb.asarray."
                    )

    def _name_of(self, path: str) -> str:
        found = re.fullmatch(r"\[(\d)\]\['?(\w+)'?\](.*)", path, re.DOTALL)
        assert found
        group, name, rest = found.groups()
        if group == "0":
            parameters = inspect.signature(self._f).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            name = names[int(name)] if int(name) < len(names) else f"args[{name}]"
        return f"`{name}{rest}`"


def jit(f: F, /) -> F:
    """Compile `f`. Python runs only while it is traced, once for each kind of arguments.

    Tensors that `f` closes over are read afresh at each call, and those that it assigns to
    have their new values afterwards. Arguments that are not arrays are constants.

    >>> total = pb.zeros(2)
    >>> @pb.jit
    ... def add(x):
    ...     total[...] += x
    >>> add(pb.ones(2)); add(pb.ones(2))
    >>> total.tolist()
    [2.0, 2.0]
    """
    if not callable(f):
        raise TypeError(f"jit: expected a function, not {type(f).__name__}")
    return cast(F, Jitted(f))


def _leaves(tree: Any, levels: int) -> list[Any]:
    """Training loops realise a tuple of lists at each step, and need no structure from that."""
    if levels and type(tree) in (tuple, list):
        return [leaf for item in tree for leaf in _leaves(item, levels - 1)]
    return [tree] if type(tree) is Tensor else Flat(tree).leaves


def realize(tree: Any) -> Any:
    """Compute the tensors in `tree` now, together, and return the tree."""
    if type(tree) is Tensor and tree._node.value is not None and tree._scope is None:
        return tree
    nodes = [read(leaf) for leaf in _leaves(tree, 2) if isinstance(leaf, Tensor)]
    if pending := [node for node in nodes if node.value is None and not node.flags & ABSTRACT]:
        evaluate(pending)
    return tree
