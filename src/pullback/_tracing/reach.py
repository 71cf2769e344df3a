"""Finding all that a function can read, other than tensors' values, and guarding each place.

The search starts from the function's bytecode, and follows its globals, its closure and its
constant arguments into containers, objects and the other functions of the user's program.
"""

import dataclasses
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from pullback._tensor.provenance import is_users_class, is_users_module
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor
from pullback._tracing import bytecode, guards
from pullback._tracing.bytecode import Path
from pullback._tracing.guards import MISSING, Guard, Kind, is_constant

# With one of these, code can read attributes that it does not name.
_REFLECTION = frozenset(["getattr", "vars", "__dict__", "attrgetter"])
_DATACLASS_REFLECTION = _REFLECTION | {"asdict", "astuple", "replace"}
# Calling one of these on a container is a side effect, and reads nothing.
_MUTATORS = frozenset(["append", "appendleft", "add", "extend", "insert", "update", "clear"])
_ARRAY_TYPE = frozenset(["shape", "ndim", "size", "dtype"])
_CONTAINERS = (dict, list, set, deque)


def _fields(x: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        if type(found := object.__getattribute__(x, "__dict__")) is dict:
            return found
    return {}


def _step(name: str) -> Path:
    return ((bytecode.ATTRIBUTE, name),)


class Search:
    """`guards` holds one for each place that was reached. `skipped` code is not looked into."""

    def __init__(self, skipped: Collection[CodeType] = ()) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self._skipped = skipped
        self._seen: dict[Hashable, Any] = {}  # the values keep the ids in the keys unique
        self._queue = deque[Callable[[], None]]()
        # An object that is passed on whole may be the start of any path whose start is unknown.
        self._paths: dict[str, set[Path]] = {
            name: {_step(name)} for name in ("__call__", "forward")
        }
        self._objects: list[tuple[Any, str, set[Path], bool]] = []  # and whether it is a class
        self._names = set[str]()

    def run(self) -> "Search":
        while True:
            while self._queue:
                self._queue.popleft()()
            count = sum(map(len, self._paths.values()))
            for x, label, done, is_class in list(self._objects):
                for path in self._readable(x, label, is_class) - done:
                    done.add(path)
                    self.follow(x, path, label)
            if not self._queue and count == sum(map(len, self._paths.values())):
                return self

    def _note_loose(self, path: Path) -> None:
        """Any object may be the one that any part of this path is taken from."""
        for at, (kind, name) in enumerate(path):
            if kind is bytecode.ATTRIBUTE:
                self._paths.setdefault(name, set()).add(path[at:])

    def _once(self, key: Hashable, value: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _guard(self, kind: Kind, holder: Any, key: Hashable, label: str) -> Any:
        where = holder.ctypes.data if kind is guards.ELEMENTS else id(holder)  # views come and go
        if (guard := self.guards.get(place := (kind, where, key))) is None:
            guard = self.guards[place] = Guard(kind, holder, key, label)
        return guard.value

    def call(self, f: Any, args: tuple[Any, ...] = (), kwargs: Any = None, label: str = "") -> None:
        """`f` may be called, with these first arguments. MISSING stands for one that is unknown."""
        if isinstance(f, MethodType):
            return self.call(f.__func__, (f.__self__, *args), kwargs, label)
        if isinstance(f, functools.partial):
            return self.call(f.func, (*f.args, *args), f.keywords | (kwargs or {}), label)
        given = [*args, *(kwargs or {}).values()]
        if not (isinstance(f, FunctionType) and is_users_module(f.__globals__)):
            for x in (f, *given):
                self.use(x, label)
        elif self._once((id(f), *map(id, given), *(kwargs or ())), (f, given)):
            self._queue.append(lambda: self._run_function(f, args, kwargs or {}))
        return None

    def _run_function(self, f: FunctionType, args: tuple[Any, ...], kwargs: Any) -> None:
        code = f.__code__
        named = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(named[::-1], (f.__defaults__ or ())[::-1], strict=False))
        given = dict(zip(named, args, strict=False)) | kwargs
        known = {name: x for name, x in given.items() if x is not MISSING}
        for name, x in (defaults | (f.__kwdefaults__ or {})).items():
            self.use(MISSING if name in known else x, name)
        keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for x in (*args[len(named) :], *(kwargs[name] for name in kwargs if name not in keywords)):
            self.use(x, "an argument")
        self._run_code(code, f, known)

    def _run_code(self, code: CodeType, f: FunctionType, known: dict[str, Any]) -> None:
        if code in self._skipped:
            return
        reads, loose, assigned, names, nested = bytecode.summarise(code)
        self._names |= names
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        is_nested = code is not f.__code__
        own = assigned | set(code.co_varnames + code.co_cellvars if is_nested else ())
        for name in own & known.keys():  # from some point on, it is something else
            self.use(known[name], name)
        known = {name: x for name, x in known.items() if name not in own}

        def value_of(scope: str, name: str) -> Any:
            if scope is bytecode.MODULE:
                return _find_imported(name, f.__globals__)
            if scope is bytecode.GLOBAL:
                is_own = name in f.__globals__
                return self._guard(guards.ENTRY, f.__globals__, name, name) if is_own else MISSING
            if name in cells and name not in code.co_varnames:
                return self._guard(guards.ATTRIBUTE, cells[name], "cell_contents", name)
            return known.get(name, MISSING)

        def resolve(kind: str, key: Any) -> tuple[str, Any]:
            is_fixed = kind is bytecode.ITEM_AT and key[1] not in own
            value = value_of(*key) if is_fixed else None
            return (bytecode.ITEM, value) if type(value) in (str, int) else (kind, key)

        for scope, name, steps in reads:
            path = tuple(resolve(*step) for step in steps)
            self.follow(value_of(scope, name), path, name)
            self._note_loose(path if name in own else ())
        for steps in loose:
            self._note_loose(tuple(resolve(*step) for step in steps))
        for inner in nested:
            self._run_code(inner, f, known)

    def follow(self, x: Any, path: Path, label: str) -> None:
        """`x` is read as far as `path` goes, and what lies there is used in any way."""
        for at, (kind, key) in enumerate(path):
            if x is MISSING:
                return self._note_loose(path[at:])
            if isinstance(x, Tensor) or is_constant(x):
                return None
            if kind is bytecode.LENGTH and type(x) in (*_CONTAINERS, np.ndarray):
                self._guard(guards.LENGTH, x, None, f"len({label})")
                return None
            if kind is bytecode.ATTRIBUTE:
                x = self._attribute(x, key, label := f"{label}.{key}")
            elif kind is bytecode.ITEM or (kind is bytecode.GET and type(x) is dict):
                x = self._item(x, key, label := f"{label}[{key!r}]")
            elif kind is not bytecode.LENGTH:
                self.use(x, label)
                x = self._attribute(x, "get", label) if kind is bytecode.GET else MISSING
        return self.use(x, label)

    def _item(self, x: Any, key: Any, label: str) -> Any:
        if type(x) is dict:
            return self._guard(guards.ENTRY, x, key, label)
        if type(x) in (list, tuple) and type(key) is int and -len(x) <= key < len(x):
            return x[key] if type(x) is tuple else self._guard(guards.ELEMENT, x, key, label)
        if type(x) is np.ndarray and x.ndim and type(key) is int and -len(x) <= key < len(x):
            return x[key, ...]
        self.use(x, label)
        return MISSING

    def _attribute(self, x: Any, name: str, label: str) -> Any:
        """Its value, found without running any code. MISSING if there is no more to follow."""
        if isinstance(x, ModuleType):
            return (
                self._guard(guards.ENTRY, vars(x), name, label)
                if is_users_module(vars(x))
                else MISSING
            )
        if type(x) in _CONTAINERS and name in _MUTATORS:
            return MISSING
        if isinstance(x, np.ndarray) and name in _ARRAY_TYPE:
            return MISSING
        kind, fields = x if isinstance(x, type) else type(x), _fields(x)
        members = [(base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)]
        if name in fields:  # a module's own attributes are conditions of its `Entry`
            is_module = isinstance(x, Stateful)
            return fields[name] if is_module else self._guard(guards.ENTRY, fields, name, label)
        if members and type(members[0][1]) is MemberDescriptorType and x is not kind:
            return self._guard(guards.ATTRIBUTE, x, name, label)
        if not members or not is_users_class(members[0][0]):
            self.use(x, label.removesuffix(f".{name}"), unknown=not members)
        if not isinstance(x, Stateful | type) and is_users_class(kind) and kind.__dictoffset__:
            self._guard(guards.ENTRY, fields, name, label)  # it may be set later
        found = [self._member(x, base, name, label) for base, _ in members if is_users_class(base)]
        return found[0] if found else MISSING

    def _member(self, x: Any, base: type, name: str, label: str) -> Any:
        """A function runs, and all its overridden versions may. Anything else is a value."""
        member = vars(base)[name]
        if isinstance(member, staticmethod):
            self.call(member.__func__)
        elif isinstance(member, classmethod):
            self.call(member.__func__, (x if isinstance(x, type) else type(x),))
        elif isinstance(member, property | functools.cached_property):
            self.call(getattr(member, "fget", None) or getattr(member, "func", None), (x,))
        elif hasattr(type(member), "__get__"):
            if isinstance(member, FunctionType) and not name.startswith("__"):
                self._guard(guards.ATTRIBUTE, base, name, label)
            self.call(member, () if isinstance(x, type) else (x,), label=label)
        else:
            return self._guard(guards.ATTRIBUTE, x if isinstance(x, type) else type(x), name, label)
        return MISSING

    def use(self, x: Any, label: str, unknown: bool = False) -> None:
        """`x` is used in any way. If `unknown`, it was asked for an attribute that it computes."""
        if x is MISSING or is_constant(x) or isinstance(x, Tensor):
            return
        if self._once(("use", id(x), unknown), x):
            self._queue.append(lambda: self._explore(x, label, unknown))

    def use_instances(self, kind: type) -> None:
        """Some instances of a class are used, whose own attributes are no concern here."""
        if self._once(("instances", id(kind)), kind) and is_users_class(kind):
            self._objects.append((kind, kind.__name__, set(), False))

    def _explore(self, x: Any, label: str, unknown: bool) -> None:
        if isinstance(x, MethodType | functools.partial):
            return self.call(x, label=label)
        if isinstance(x, FunctionType):
            if is_users_module(x.__globals__):
                return self.call(x)
            cells = (Guard(guards.ATTRIBUTE, c, "cell_contents", "") for c in x.__closure__ or ())
            return self._use_callables([*vars(x).values(), *(c.value for c in cells)], label)
        if not isinstance(x, type | ModuleType) and hasattr(type(x), "__dlpack__"):
            return self._explore_array(x, label)
        if isinstance(x, (*_CONTAINERS, tuple, frozenset)):
            self._explore_container(x, label)
        if inspect.isbuiltin(x) and not (x.__name__ in _MUTATORS or x.__self__ is None):
            self.use(x.__self__, label)
        return self._explore_object(x, label, unknown)

    def _explore_container(self, x: Any, label: str) -> None:
        if isinstance(x, _CONTAINERS):
            x = self._guard(guards.CONTENTS, x, None, label)
        for item in x:
            self.use(item, f"an item of {label}")

    def _explore_array(self, x: Any, label: str) -> None:
        with suppress(Exception):  # another library's array may be on a GPU, and then is not seen
            array = x if isinstance(x, np.ndarray) else np.from_dlpack(x)
            if array.dtype.hasobject:
                self._explore_container(tuple(array.flat), label)
            elif _can_change(array):
                self._guard(
                    guards.ELEMENTS, array.view(np.ndarray), (array.shape, array.strides), label
                )

    def _explore_object(self, x: Any, label: str, unknown: bool) -> None:
        kind = x if isinstance(x, type) else type(x)
        if isinstance(x, ModuleType):
            if is_users_module(vars(x)):
                self._objects.append((x, label, set(), False))
        elif str(kind.__module__).startswith("pullback."):
            self._use_callables(_fields(x).values(), label)
        elif is_users_class(kind) or x is not kind:
            self._objects.append((x, label, set(), x is kind))
            if isinstance(x, Stateful) or not is_users_class(kind):
                self._use_callables(_fields(x).values(), label)
            # A library's mapping or configuration keeps its items under names of its own.
            is_mapping = unknown or hasattr(kind, "keys")
            is_matrix = hasattr(kind, "shape") or hasattr(kind, "__matmul__")  # as SciPy's sparse
            for name, value in () if is_users_class(kind) else list(_fields(x).items()):
                if is_mapping or (is_matrix and isinstance(value, np.ndarray)):
                    self.follow(x, _step(name), label)

    def _readable(self, x: Any, label: str, is_class: bool) -> set[Path]:
        """The paths from `x` that some code may follow."""
        kind = x if isinstance(x, type) else type(x)
        bases = [b for b in kind.__mro__ if is_users_class(b) or "__slots__" in vars(b)]
        members = {name for base in bases if is_users_class(base) for name in vars(base)}
        fields = {*_fields(x), *(n for base in bases for n in getattr(base, "__slots__", ()))}
        whole = {name for name in members if _is_special(kind, name, is_class)}
        if is_users_class(kind) or kind.__name__.endswith("Namespace"):
            reflection = _DATACLASS_REFLECTION if dataclasses.is_dataclass(kind) else _REFLECTION
            whole |= set() if self._names.isdisjoint(reflection) else fields
            asks = not self._names.isdisjoint(reflection | {"hasattr"})  # for what it may yet get
            if asks and kind.__dictoffset__ and not isinstance(x, type | Stateful):
                self._guard(guards.LENGTH, _fields(x), None, f"the attributes of {label}")
        named = (self._paths[name] for name in (members | fields) & self._paths.keys())
        return set(map(_step, whole)).union(*named)

    def _use_callables(self, values: Iterable[Any], label: str) -> None:
        """Library code holds these. Of the user's things, it only runs functions and modules."""
        for value in list(values):
            if type(value) in (list, tuple, dict):
                items = value.values() if type(value) is dict else value
                self._use_callables((x for x in items if callable(x)), label)
            elif callable(value) or isinstance(value, Stateful):
                self.use(value, label)


def _is_special(kind: type, name: str, is_class: bool) -> bool:
    """Whether Python may call this method without its name being written."""
    creates = name in ("__new__", "__init__", "__post_init__")
    is_idle = name in ("__repr__", "__str__", "__del__", "__getstate__", "__setstate__")
    is_method = isinstance(inspect.getattr_static(kind, name, None), FunctionType)
    return name.startswith("__") and is_method and not is_idle and (is_class or not creates)


def _can_change(array: Any) -> bool:
    """A read-only view still changes with its base."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return isinstance(array, np.ndarray | bytearray)


def _find_imported(name: str, namespace: dict[str, Any]) -> Any:
    relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
    return sys.modules.get(name) or sys.modules.get(relative, MISSING)
