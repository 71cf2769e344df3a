"""Finding all that a function can read, other than tensors' values, and guarding each place.

The search starts from the function's bytecode, and follows its globals, its closure and its
constant arguments into containers, objects and the other functions of the user's program.
"""

import dataclasses
import functools
import inspect
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from pullback._tensor import bytecode, guards
from pullback._tensor.guards import MISSING, Guard, Kind, is_constant
from pullback._tensor.stateful import Stateful
from pullback._tensor.tensor import Tensor

# With one of these, code can read attributes that it does not name.
_REFLECTION = frozenset(["getattr", "vars", "__dict__", "attrgetter"])
_DATACLASS_REFLECTION = _REFLECTION | {"asdict", "astuple", "replace"}
# Calling one of these on a container is a side effect, and reads nothing.
_MUTATORS = frozenset(["append", "appendleft", "add", "extend", "insert", "update", "clear"])
_ARRAY_TYPE = frozenset(["shape", "ndim", "size", "dtype"])
_CONTAINERS = (dict, list, set, deque)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib")})
_clients: set[str] = set()  # installed packages that are written with pullback


def is_users_module(namespace: dict[str, Any]) -> bool:
    """Whether a module's code is the user's. Other libraries' settings are not followed."""
    package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    if package == "pullback":
        return False
    if not isinstance(file, str):  # a notebook, or a module that is built into Python
        return package not in sys.stdlib_module_names
    if not file.startswith(_INSTALLED) and "site-packages" not in file:
        return not file.startswith(_STANDARD_LIBRARY)
    if package not in _clients and any(map(_is_ours, list(namespace.values()))):
        _clients.add(package)
    return package in _clients


def _is_ours(value: Any) -> bool:
    if type(value) is ModuleType:
        return value.__name__.partition(".")[0] == "pullback"
    return type(value) in (type, FunctionType) and str(value.__module__).startswith("pullback.")


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return is_users_module(vars(module) if module else {"__name__": kind.__module__})


def _fields(x: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        if type(found := object.__getattribute__(x, "__dict__")) is dict:
            return found
    return {}


class Search:
    """`guards` holds one for each place that was reached. `skipped` code is not looked into."""

    def __init__(self, skipped: Collection[CodeType] = ()) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self._skipped = skipped
        self._seen: dict[Hashable, Any] = {}  # the values keep the ids in the keys unique
        self._queue = deque[Callable[[], None]]()
        # An object that is passed on whole may have any attribute read that some function names.
        self._names = {"__call__", "forward"}
        self._objects: list[tuple[Any, str, set[str], bool]] = []  # and whether it is a class

    def run(self) -> "Search":
        named = 0
        while self._queue or named != (len(self._names) + len(self._objects)):
            while self._queue:
                self._queue.popleft()()
            named = len(self._names) + len(self._objects)
            for x, label, done, is_class in list(self._objects):
                for name in self._readable(x, is_class) - done:
                    done.add(name)
                    self.follow(x, ((bytecode.ATTRIBUTE, name),), label)
        return self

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
        known = defaults | (f.__kwdefaults__ or {})
        known |= {name: x for name, x in given.items() if x is not MISSING}
        keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for x in (*args[len(named) :], *(kwargs[name] for name in kwargs if name not in keywords)):
            self.use(x, "an argument")
        self._run_code(code, f, known)

    def _run_code(self, code: CodeType, f: FunctionType, known: dict[str, Any]) -> None:
        if code in self._skipped:
            return
        reads, names, nested = bytecode.summarise(code)
        self._names |= names
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        for scope, name, path in reads:
            if scope is bytecode.MODULE:
                value = _imported(name, f.__globals__)
            elif scope is bytecode.GLOBAL:
                is_own = name in f.__globals__
                value = self._guard(guards.ENTRY, f.__globals__, name, name) if is_own else MISSING
            elif name in cells:
                value = self._guard(guards.ATTRIBUTE, cells[name], "cell_contents", name)
            else:
                value = known.get(name, MISSING)
            self.follow(value, path, name)
        for inner in nested:
            self._run_code(inner, f, known)

    def follow(self, x: Any, path: bytecode.Path, label: str) -> None:
        """`x` is read as far as `path` goes, and what lies there is used in any way."""
        for kind, key in path:
            if x is MISSING or isinstance(x, Tensor) or is_constant(x):
                return
            if kind is bytecode.LENGTH and type(x) in (*_CONTAINERS, np.ndarray):
                self._guard(guards.LENGTH, x, None, f"len({label})")
                return
            if kind is bytecode.ATTRIBUTE:
                x = self._attribute(x, key, label := f"{label}.{key}")
            elif kind is bytecode.ITEM:
                x = self._item(x, key, label := f"{label}[{key!r}]")
        self.use(x, label)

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
        if not members or not _is_users_class(members[0][0]):
            self.use(x, label.removesuffix(f".{name}"), unknown=not members)
        if not isinstance(x, Stateful | type) and _is_users_class(kind) and kind.__dictoffset__:
            self._guard(guards.ENTRY, fields, name, label)  # it may be set later
        found = [self._member(x, base, name, label) for base, _ in members if _is_users_class(base)]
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
        if self._once(("instances", id(kind)), kind) and _is_users_class(kind):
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
        elif _is_users_class(kind) or x is not kind:
            self._objects.append((x, label, set(), x is kind))
            if isinstance(x, Stateful) or not _is_users_class(kind):
                self._use_callables(_fields(x).values(), label)
            # A library's mapping or configuration keeps its items under names of its own.
            if not _is_users_class(kind) and (unknown or hasattr(kind, "keys")):
                for name in _fields(x):
                    self.follow(x, ((bytecode.ATTRIBUTE, name),), label)

    def _readable(self, x: Any, is_class: bool) -> set[str]:
        """The attributes of `x` that some code may read."""
        kind = x if isinstance(x, type) else type(x)
        bases = [
            base for base in kind.__mro__ if _is_users_class(base) or "__slots__" in vars(base)
        ]
        members = {name for base in bases if _is_users_class(base) for name in vars(base)}
        fields = {*_fields(x), *(n for base in bases for n in getattr(base, "__slots__", ()))}
        special = {name for name in members if _is_special(kind, name, is_class)}
        reflection = _DATACLASS_REFLECTION if dataclasses.is_dataclass(kind) else _REFLECTION
        is_record = _is_users_class(kind) or kind.__name__.endswith("Namespace")
        is_open = is_record and not self._names.isdisjoint(reflection)
        return (members | fields) & self._names | special | (fields if is_open else set())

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


def _imported(name: str, namespace: dict[str, Any]) -> Any:
    relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
    return sys.modules.get(name) or sys.modules.get(relative, MISSING)
