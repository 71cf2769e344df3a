"""`jit`: trace once for each kind of arguments, and run the compiled program from then on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

import numpy as np

from pullback._ir.node import ABSTRACT, Node
from pullback._runtime import profiling
from pullback._support import memory
from pullback._support.cache import Cache
from pullback._support.devices import GPUS
from pullback._tensor.conversion import node_of
from pullback._tensor.evaluation import evaluate
from pullback._tensor.scope import NeedsTape, read, tracing
from pullback._tensor.tensor import Tensor, value_of, wrap
from pullback._tensor.trees import FlatTree, TreeDef, is_array_like
from pullback._tracing.boundary import (
    Slot,
    Ties,
    Trace,
    find_ties,
    get_slots,
    set_slots,
    sources_of,
    with_slots,
)
from pullback._tracing.dynamic_shapes import Family
from pullback._tracing.entry import Entry
from pullback._tracing.guards import Guards, is_constant
from pullback._tracing.mutations import (
    Mutated,
    apply_mutations,
    find_written_arrays,
    record_mutations,
)
from pullback._tracing.shortcut import (
    Shortcut,
    describe_plain,
    list_forms,
    list_tensors,
    make_shortcut,
    no_shortcut,
)
from pullback._tracing.staleness import Changes, Reads

F = TypeVar("F", bound=Callable[..., Any])

MAX_SIGNATURES = 256  # for each function
MAX_VARIANTS = 8  # for each signature: states of the modules, options and variables it reads
MAX_FAMILIES = 64  # for each function


class Jitted:
    _name = "jit"

    def __init__(self, f: Callable[..., Any]) -> None:
        update_wrapper(self, f, updated=())
        self._f = f
        self._slots: list[Slot] = []
        self._changes = Changes(f)
        self._uses_tape = False
        self._forget()

    def _forget(self) -> None:
        self._entries: Cache[list[Entry]] = Cache(MAX_SIGNATURES)
        self._latest: Shortcut = no_shortcut
        self.latest_entry: Entry | None = None
        self._by_types: Cache[Entry] = Cache(MAX_SIGNATURES)
        self._families: Cache[Any] = Cache(MAX_FAMILIES)

    def __reduce__(self) -> Any:
        """A copy starts with no traces. Where the decorator took the function's name, use that."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return sys.modules["pullback"].jit, (self._f,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The common call, of computed tensors like those of the last call, skips the trees."""
        if tracing.scope:
            return self._call(args, kwargs)
        if kwargs:
            return self._call_with_arrays(args, kwargs)
        result = self._latest(args)
        return self._call_as_before(args) if result is None else result

    def call_to_repeat(self, tensors: list[Tensor], count: int) -> tuple[Any, Any]:
        """The result, and `Entry.repeat` of the trace that gave it, if there is such a function."""
        types = describe_plain(tensors)
        result = self(*tensors)
        entry = None if tracing.scope else types and self._by_types.get((*types, ()))
        return result, entry.repeat(tensors, count) if entry and not find_ties(tensors) else None

    def _call_as_before(self, args: tuple[Any, ...]) -> Any:
        """Tensors, sparse arrays and numbers find an earlier call like theirs without a tree."""
        forms: list[Any] = []
        if (types := describe_plain(sources := list(args))) is None:
            forms = list_forms(args)
            if not forms or (types := describe_plain(sources := list_tensors(args))) is None:
                return self._call_with_arrays(args, {})
        types += sources[0] is sources[1] if len(sources) == 2 else find_ties(sources), *forms
        if (entry := self._by_types.get(tuple(types))) and entry.holds(sources):
            self._latest = make_shortcut(entry, args)
            return entry([x._node for x in sources], sources, [])
        return self._call(args, {}, tuple(types))

    def _call_with_arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """So do NumPy's arrays and keywords, as a model that serves requests is given them."""
        given = [*args, *map(kwargs.get, sorted(kwargs))]
        types = describe_plain([x for x in given if type(x) is not np.ndarray])
        if types is None:
            return self._call(args, kwargs)
        arrays = [(at, x.shape, x.dtype) for at, x in enumerate(given) if type(x) is np.ndarray]
        key, sources = (*types, *kwargs, find_ties(given), *arrays), sources_of(given)
        if (entry := self._by_types.get(key)) and entry.holds(sources):
            return entry(list(map(node_of, given)), sources, [])
        return self._call(args, kwargs, key)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any = None) -> Any:
        """Later calls with the same `key` are to find this one's entry."""
        if self._uses_tape and tracing.scope:  # the tape belongs to the outermost trace
            return self._f(*args, **kwargs)
        slots = self._slots
        flat = FlatTree((args, kwargs, get_slots(slots)), is_array_like)
        nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)
        ties = find_ties(flat.leaves)
        shapes = [(x.shape, x.dtype, x.device in GPUS and x.device) for x in nodes]
        signature = flat.structure, ties, *shapes
        variants = self._entries.get(signature) or self._entries.put(signature, [])
        entry = next((entry for entry in variants if entry.holds(sources)), None)
        if entry is None:
            if variants and self._drop_if_stale(variants[0]):
                return self._call(args, kwargs, key)
            with memory.collector_paused(), suppress(NeedsTape):
                entry = self._entry(flat, ties, nodes, sources)
            self._uses_tape |= entry is None
            if entry is None or self._learn_slots(entry):
                return self._call(args, kwargs)
            variants[:] = [entry, *variants[: MAX_VARIANTS - 1]]
        self.latest_entry = entry
        passed = [at for at in entry.trace.written if at < len(sources) and sources[at] is None]
        if key is not None and not (slots or passed):
            self._by_types.put(key, entry)
            self._latest = self._latest if kwargs else make_shortcut(entry, args)
        arrays = find_written_arrays(flat.leaves, passed) if passed else {}
        handles = {at: wrap(nodes[at]) for at in arrays}
        for at, handle in handles.items():
            sources[at] = handle
        result = entry(nodes, sources, flat.modules)
        for at, array in arrays.items():
            array[...] = value_of(handles[at], "a write to an array that was passed to jit")
        if slots:
            result, values = result
            set_slots(slots, values)
        return apply_mutations((args, kwargs), result) if type(result) is Mutated else result

    def _drop_if_stale(self, entry: Entry) -> bool:
        """Traces for another value of a flag or number are kept. Those that hold old data go."""
        self._changes.note_guards(failed := entry.guards.find_failed())
        if is_stale := not all(is_constant(guard.value) for guard in failed):
            self._forget()
        return is_stale

    def _entry(self, flat: FlatTree, ties: Ties, nodes: list[Node], sources: list[Any]) -> Entry:
        key = flat.structure, ties, *[(node.ndim, node.dtype) for node in nodes]
        family: Family = self._families.get(key) or self._families.put(key, Family())
        return family.entry(nodes, sources, partial(self._trace, flat.structure, ties, sources))

    def _learn_slots(self, entry: Entry) -> bool:
        if more := entry.trace.slots():
            self._slots = self._slots + more
            self._forget()
        return bool(more)

    def _trace(
        self, structure: TreeDef, ties: Ties, sources: list[Any], nodes: list[Node]
    ) -> Entry:
        slots = self._slots

        def run(arguments: Any) -> Any:
            args, kwargs, values = arguments
            call = partial(record_mutations, (args, kwargs), lambda: self._f(*args, **kwargs))
            return with_slots(slots, values, call) if slots else call()

        self._changes.note_arguments(structure)
        reads = Reads(self._f, structure)
        trace = Trace(self._name, run, [structure], nodes, sources, ties=ties, takes_tape=True)
        profiling.count("traces")
        return Entry(trace, sources, slots, reads.guard(trace.program), True)


class Replayed(Jitted):
    """`jit` for the library's own use, in place of the lazy operations that `f` would make.

    Python's numbers are inputs, so a changed setting costs a trace but no compilation. Unless it
    `compiles`, only a large program is compiled. It gives nothing, and only writes to tensors.
    """

    def __init__(self, f: Callable[..., None], compiles: bool) -> None:
        super().__init__(f)
        self._compiles = compiles

    def _trace(
        self, structure: TreeDef, ties: Ties, sources: list[Any], nodes: list[Node]
    ) -> Entry:
        def run(arguments: Any) -> None:
            self._f(*arguments[0])

        trace = Trace(self._name, run, [structure], nodes, sources, ties=ties, lifts_numbers=True)
        return Entry(trace, sources, [], Guards(()), self._compiles)


def jit(f: F, /) -> F:
    """Compile `f`. Its Python runs only while it is traced, once for each kind of arguments.

    Arguments that are not arrays are constants, so a new value is traced again. A new shape rarely
    is: see docs/shapes.md. If a variable, container, attribute or NumPy array that `f` read has
    changed, it is traced again too.

    Tensors that `f` closes over are read afresh at each call, and those that it assigns to have
    their new values afterwards. So a training step may call `zero_grad()`, `backward()` and
    `step()` as it does without `jit`.

    Returns:
        A function with the arguments, results and writes of `f`.

    Raises:
        TypeError: When called, if `f` needs the value of a traced tensor, as `if x > 0` and
            `x.item()` do. Use `pb.script`, `pb.cond` or `pb.where`.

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
    return [tree] if type(tree) is Tensor else FlatTree(tree).leaves


def realize(tree: Any) -> Any:
    """Compute the tensors in `tree` now, together, and return the tree.

    Tensors are lazy, and are otherwise computed when they are read. Use this to time a computation,
    or to compute several results in one program.

    >>> x = pb.arange(3.0)
    >>> total, largest = pb.realize((x.sum(), x.max()))
    >>> total.item(), largest.item()
    (3.0, 2.0)
    """
    if type(tree) is Tensor and tree._node.value is not None and tree._scope is None:
        return tree
    nodes = [read(leaf) for leaf in _leaves(tree, 2) if isinstance(leaf, Tensor)]
    if pending := [node for node in nodes if node.value is None and not node.flags & ABSTRACT]:
        evaluate(pending)
    return tree
