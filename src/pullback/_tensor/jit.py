"""`jit`: trace once for each kind of arguments, and run the compiled program from then on."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

from pullback._backends import profiling
from pullback._backends.execute import Executable, executable
from pullback._graph import memory
from pullback._graph.cache import Cache
from pullback._graph.node import ABSTRACT, DATA, Node, data
from pullback._graph.options import options
from pullback._graph.source import warn
from pullback._tensor.boundary import Slot, Trace, get_slots, set_slots, sources_of, with_slots
from pullback._tensor.conversion import node_of
from pullback._tensor.evaluation import evaluate, lose, updates
from pullback._tensor.scope import assign, read, tracing
from pullback._tensor.stateful import Stateful, attributes, note_use
from pullback._tensor.tape import call_on_tape
from pullback._tensor.tensor import Tensor, peek, wrap
from pullback._tensor.trees import LEAF, STATIC, Flat, Static, Structure, ends, is_array

F = TypeVar("F", bound=Callable[..., Any])

MOST_SIGNATURES = 256  # for each function
MOST_VARIANTS = 8  # for each signature: states of the modules and options that it depends on
SPECIALISED_TRACES = 2  # later traces of a function only use kernels that fit any size
CHANGES_BEFORE_WARNING = 8
_NO_MODULES: list[Stateful] = []


class _Entry:
    """A trace, the conditions under which it holds, and how to run it."""

    def __init__(
        self, trace: Trace, sources: list[Any], slots: list[Slot], specialise: bool
    ) -> None:
        self.trace, self.slots, self.specialise = trace, slots, specialise
        self.modules = [module for module, _ in trace.used]
        self._free = {(id(module), name) for module, name in slots}
        self.conditions = self._conditions()
        self.aliases = self._aliases(sources)
        self.epoch: object = None
        types, results = trace.program.inputs, trace.program.results
        pairs = [(index, at) for at, index in enumerate(trace.written, trace.count)]
        self.reuse = tuple((index, at) for index, at in pairs if types[index] == results[at])
        # An argument that comes back updated is free to overwrite once the caller drops it,
        # which is after the call. So such a call waits until its result is needed.
        self.waits = any(at < trace.count for _, at in updates(trace.program))
        self.waits |= len(self.reuse) < len(pairs)
        self.dtypes = [dtype for _, dtype in results]
        self.bare = trace.structure.kind is LEAF and not trace.settings
        self.run: Executable | None = None

    def _conditions(self) -> tuple[Any, ...]:
        modules = [
            [
                (name, Static(value))
                for name, value in attributes(m).items()
                if (id(m), name) not in self._free
            ]
            for m in self.modules
        ]
        tensors = [(peek(x).type, x._frozen) for x in self.trace.captured]
        return modules, tensors, options.default_float

    def _aliases(self, sources: list[Any]) -> list[int] | None:
        """Which tensors are the same one. That only matters if something is written."""
        if not self.trace.written:
            return None
        captured = {id(x): ~index for index, x in enumerate(self.trace.captured)}
        return [
            captured.setdefault(id(x), i) if x is not None else i for i, x in enumerate(sources)
        ]

    def holds(self, sources: list[Any]) -> bool:
        if (epoch := options.epoch) is not self.epoch:
            if self._conditions() != self.conditions:
                return False
            self.epoch, self.run = epoch, None
        return self.aliases is None or self.aliases == self._aliases(sources)

    def __call__(self, nodes: list[Node], sources: list[Any], modules: list[Stateful]) -> Any:
        trace = self.trace
        if trace.captured:
            nodes += map(read, trace.captured)
        if tracing.scope or self.waits or not _ready(nodes):
            for module in self.modules:
                note_use(module)
            outputs = call_on_tape(trace.program, nodes, jitted=True)
            trace.write_back(outputs, sources, modules)
            return trace.result(outputs)
        if (run := self.run) is None:
            run = self.run = executable(trace.program, self.reuse, True, self.specialise)
        if self.reuse:
            arrays = self._run_in_place(run, nodes, [*sources, *trace.captured])
        else:
            arrays = run([node.value for node in nodes])
        source = trace.source
        if self.bare:
            return wrap(data(arrays[0], self.dtypes[0], source))
        outputs = [
            data(array, dtype, source) for array, dtype in zip(arrays, self.dtypes, strict=True)
        ]
        trace.set_attributes(outputs[trace.count + len(trace.written) :], modules)
        return trace.result(outputs)

    def _run_in_place(self, run: Executable, nodes: list[Node], handles: list[Any]) -> list[Any]:
        """Run with the written tensors updated in their own memory, if no one else sees that."""
        arrays = [node.value for node in nodes]
        in_place = []
        for index, _ in self.reuse:
            # The handle holds the node, and the node holds the array.
            shared = memory.held_elsewhere(nodes, index, 1) or nodes[index].op is not DATA
            if shared or not memory.is_exclusive(arrays, index, 1):
                arrays[index] = memory.copy(arrays[index])
            else:
                in_place.append(index)
        try:
            results = run(arrays)
        except BaseException as error:
            if getattr(error, "inputs_overwritten", False):
                for index in in_place:
                    lose(nodes[index], error)
            raise
        for index, at in self.reuse:
            if results[at] is not nodes[index].value and (handle := handles[index]) is not None:
                assign(handle, data(results[at], self.dtypes[at], self.trace.source))
        return results


def _ready(nodes: list[Node]) -> bool:
    """Whether `nodes` are off the tape. If so, they have their values afterwards."""
    pending = False
    for node in nodes:
        if node.flags:
            return False
        if node.value is None:
            pending = True
    if pending:
        evaluate(nodes)
    return True


class Jitted:
    def __init__(self, f: Callable[..., Any]) -> None:
        update_wrapper(self, f, updated=())
        self._f = f
        self._entries: Cache[list[_Entry]] = Cache(MOST_SIGNATURES)
        self._slots: list[Slot] = []
        self._traces = 0
        self._constants: dict[str, Static] = {}
        self._changes: Counter[str] = Counter()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs or self._slots):  # the common call, of tensors alone, skips the trees
            nodes, key = [], []
            for x in args:
                if type(x) is not Tensor:
                    break
                nodes.append(node := read(x))
                key += node.shape, node.dtype
            else:
                node = None  # type: ignore[assignment] # it must not count as another reader
                sources = list(args)
                for entry in self._entries.get(tuple(key)) or ():
                    if entry.holds(sources):
                        return entry(nodes, sources, _NO_MODULES)
                return self._call(args, kwargs, tuple(key))
        return self._call(args, kwargs, None)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any) -> Any:
        slots = self._slots
        flat = Flat((args, kwargs, get_slots(slots)), is_array)
        nodes, sources = list(map(node_of, flat.leaves)), sources_of(flat.leaves)
        if key is None:
            key = flat.structure, *[node.type for node in nodes]
        variants = self._entries.get(key) or self._entries.put(key, [])
        entry = next((entry for entry in variants if entry.holds(sources)), None)
        if entry is None:
            trace = self._trace(flat.structure, nodes, sources, slots)
            if more := trace.slots():
                self._slots, self._entries = slots + more, Cache(MOST_SIGNATURES)
                return self._call(args, kwargs, None)
            entry = _Entry(trace, sources, slots, self._traces <= SPECIALISED_TRACES)
            variants[:] = [entry, *variants[: MOST_VARIANTS - 1]]
        if not slots:
            return entry(nodes, sources, flat.modules)
        result, values = entry(nodes, sources, flat.modules)
        set_slots(slots, values)
        return result

    def _trace(
        self, structure: Structure, nodes: list[Node], sources: list[Any], slots: list[Slot]
    ) -> Trace:
        def run(arguments: Any) -> Any:
            args, kwargs, values = arguments
            if not slots:
                return self._f(*args, **kwargs)
            return with_slots(slots, values, lambda: self._f(*args, **kwargs))

        self._traces += 1
        profiling.count("traces")
        self._watch_constants(structure)
        return Trace("jit", run, [structure], nodes, sources)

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


def jit(f: F) -> F:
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


def realize(tree: Any) -> Any:
    """Compute the tensors in `tree` now, together, and return the tree."""
    if type(tree) is Tensor and tree._node.value is not None and tree._scope is None:
        return tree
    nodes = [read(leaf) for leaf in Flat(tree).leaves if isinstance(leaf, Tensor)]
    if pending := [node for node in nodes if node.value is None and not node.flags & ABSTRACT]:
        evaluate(pending)
    return tree
