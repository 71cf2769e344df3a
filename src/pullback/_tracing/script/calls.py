"""What a call in a script really calls, and the hooks that translated code uses."""

import builtins
import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pullback._support.dtypes import canonical
from pullback._tensor.provenance import is_users_class, is_users_module
from pullback._tensor.stateful import Stateful
from pullback._tracing.script import branches, loops
from pullback._tracing.script.arrays import (
    ScriptGrid,
    call_numpy,
    call_ufunc,
    call_with_values,
    is_traced,
)
from pullback._tracing.script.builtins import PURE, REPLACEMENTS, Formatted
from pullback._tracing.script.comprehensions import FOLDS
from pullback._tracing.script.passing import UNBOUND, Location
from pullback._tracing.script.reading import SourceError
from pullback._tracing.script.rewriting import is_translated, translate
from pullback._tracing.script.sequences import as_indexed
from pullback._tracing.script.state import Untranslatable, get_attempt, note_effect, note_new
from pullback._tracing.script.values import (
    Traced,
    adopt,
    as_array,
    as_node,
    from_node,
    lift,
    map_nested,
    to_tensor,
)

MAX_COPIES = 16  # of the element of a comprehension, beyond which a loop is better
_CONTAINERS = (list, dict, set)
_READERS = frozenset(["get", "keys", "values", "items", "index", "count", "copy", "__getitem__"])
_PURE_MODULES = frozenset(["_operator", "operator", "itertools", "_functools", "functools", "copy"])
_CONSTANT_MODULES = frozenset(["math", "cmath", "scipy"])  # the same arguments give the same result


def _remember(container: Any) -> None:
    """A trace that is given up must leave no mark on the caller's containers."""
    attempt = get_attempt()
    if type(container) in _CONTAINERS and id(container) not in attempt.born:
        attempt.born[id(container)], before = (container, 0), copy.copy(container)
        refill = container.extend if type(container) is list else container.update
        attempt.journal.append(lambda: (container.clear(), refill(before)))


def _export(owner: Any, value: Any) -> Any:
    """What outlives the script holds tensors."""
    return value if get_attempt().is_new(owner, 0) else map_nested(to_tensor, value)


def lift_updated(x: Any) -> Any:
    """For the target of `+=` and its like."""
    if type(x) in _CONTAINERS:
        note_effect(f"changing a {type(x).__name__} in place", x)
        _remember(x)
    return lift(x)


class _Target:
    """An object that is no array, to whose items or attributes a script assigns."""

    def __init__(self, owner: Any) -> None:
        vars(self)["owner"] = owner

    def __getattribute__(self, name: str) -> Any:
        if name == "__dict__":
            return object.__getattribute__(self, name)
        return lift_updated(getattr(vars(self)["owner"], name))

    def __getitem__(self, key: Any) -> Any:
        return lift_updated(vars(self)["owner"][key])

    def __setattr__(self, name: str, value: Any = UNBOUND) -> None:
        _store(Location(f".{name}", vars(self)["owner"], name), value)

    def __setitem__(self, key: Any, value: Any = UNBOUND) -> None:
        key = key.get_value("the index of a container") if isinstance(key, Traced) else key
        _store(Location(f"[{key!r}]", vars(self)["owner"], key, True), value)

    __delattr__, __delitem__ = __setattr__, __setitem__


def _store(place: Location, value: Any) -> None:
    """A loop or branch passes an item or attribute on as it does a variable."""
    attempt, owner = get_attempt(), place.owner
    is_plain = (
        type(owner) in (list, dict) and type(place.key) is not slice if place.is_item else True
    )
    if not is_plain or value is UNBOUND:
        note_effect(f"this change to a {type(owner).__name__}", owner)
    elif not isinstance(owner, Stateful):  # the trace follows a module by itself
        key = (
            place.key % len(owner)
            if type(owner) is list and owner and -len(owner) <= place.key < 0
            else place.key
        )
        place = place._replace(key=key)
        for region in (x for x in attempt.regions if not attempt.is_new(owner, x.start)):
            region.places.setdefault((id(owner), key), (place, place.get()))
        if not place.is_item and not attempt.is_new(owner, 0):
            attempt.journal.append(partial(place.set, getattr(owner, key, UNBOUND)))
    _remember(owner)
    if not attempt.is_new(owner, 0) and is_plain:
        attempt.exported.append(place)
    place.set(_export(owner, value) if isinstance(owner, Stateful) else value)


def target(x: Any) -> Any:
    return x if isinstance(x, Traced) else _Target(x)


def call_translated(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function of the user's, for code that deals in tensors."""
    return map_nested(to_tensor, resolve(f)(*args, **kwargs))


def _call_pullback(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def convert(x: Any) -> Any:
        is_ours = isinstance(x, FunctionType) and is_users_module(x.__globals__)
        return (
            functools.wraps(x)(lambda *a, **k: call_translated(x, *a, **k))
            if is_ours
            else to_tensor(x)
        )

    args, kwargs = map_nested(convert, (args, kwargs))
    return adopt(f(*args, **kwargs))


def _call_method(f: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """A method of a list, a dict or a set."""
    if f.__name__ in _READERS:
        result = f(*args, **kwargs)
        return note_new(result) if f.__name__ == "copy" else result
    note_effect(f"`{type(owner).__name__}.{f.__name__}`", owner)
    _remember(owner)
    return f(*_export(owner, args), **kwargs)


def _name(f: Any) -> str:
    return getattr(f, "__qualname__", type(f).__name__)


def _is_random(f: Any, owner: Any) -> bool:
    modules = getattr(f, "__module__", None), type(owner).__module__
    return any(re.match(r"(numpy\.|_)?random\b", str(module)) for module in modules)


def _call_random(f: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a generator that the script seeds gives the same samples at every call."""
    is_seeding = isinstance(f, type) or _name(f) == "default_rng"
    has_seed = is_seeding and any(x is not None for x in (*args, *kwargs.values()))
    if not (has_seed or get_attempt().is_new(owner, 0)):
        error = Untranslatable(f"`{_name(f)}` would draw its samples only once, while tracing")
        error.is_final = True
        raise error.add_remedy("Use pb.random, or pass the samples in.")
    return _call_library(f, "random", owner, *args, **kwargs)


def _call_library(f: Any, package: str, owner: Any, *args: Any, **kwargs: Any) -> Any:
    if package not in _CONSTANT_MODULES:
        note_effect(f"`{_name(f)}`", owner)
    return note_new(call_with_values(f, _name(f), args, kwargs))


def _instantiate(kind: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = kind.__new__ is object.__new__ and type(kind) is type
    if not (isinstance(init := kind.__init__, FunctionType) and is_plain):
        return note_new(kind(*args, **kwargs))
    instance = note_new(object.__new__(kind))
    with suppress(SourceError):  # as for a dataclass, which only stores its arguments
        init = init if is_translated(init) else translate(init, HOOKS)
    init(instance, *args, **kwargs)
    return instance


def _resolve_function(f: FunctionType) -> Callable[..., Any]:
    if is_translated(f):
        return f
    try:
        return translate(f, HOOKS)
    except SourceError as error:
        note_effect(f"`{f.__qualname__}`, which is not translated since {error},")
        return (
            (lambda *args, **kwargs: note_new(f(*args, **kwargs)))
            if inspect.isgeneratorfunction(f)
            else f
        )


def _find_package(f: Any, owner: Any) -> str:
    namespace = (
        f.__globals__.get("__name__")
        if isinstance(f, FunctionType)
        else getattr(f, "__module__", None)
    )
    if not isinstance(f, FunctionType | type | MethodType) and not inspect.isbuiltin(f):
        namespace = type(f).__module__
    return str(namespace or type(owner).__module__).partition(".")[0]


def resolve(f: Any) -> Any:
    """What to call in place of `f`."""
    while "py_func" in getattr(f, "__dict__", ()):
        f = f.py_func  # a script's, or a function that Numba compiles
    if isinstance(f, partial):
        return partial(resolve(f.func), *f.args, **f.keywords)
    owner = getattr(f, "__self__", None)
    owner = None if isinstance(owner, ModuleType) else owner
    if isinstance(f, np.ufunc) or isinstance(owner, np.ufunc):
        return partial(call_ufunc, owner or f, f.__name__ if owner else "__call__")
    if isinstance(owner, Traced) or not callable(f):
        return f
    if _is_random(f, owner):
        return partial(_call_random, f, owner)
    if isinstance(f, MethodType):
        return partial(resolve(f.__func__), owner)
    if isinstance(f, FunctionType) and is_users_module(f.__globals__):
        return _resolve_function(f)
    if isinstance(f, type) or inspect.isbuiltin(f):
        if f in REPLACEMENTS or f in PURE:
            return REPLACEMENTS.get(f, f)
        if isinstance(f, type) and issubclass(f, BaseException):
            return f
    if isinstance(f, type) and issubclass(f, np.generic):
        return lambda x: from_node(as_node(x, canonical(f))) if is_traced(x) else adopt(f(x))
    if type(owner) in _CONTAINERS:
        return partial(_call_method, f, owner)
    if isinstance(owner, str | tuple | int | float | complex | range | np.generic | np.dtype):
        return f
    return _resolve_by_package(f, _find_package(f, owner), owner)


def _resolve_by_package(f: Any, package: str, owner: Any) -> Any:
    kind = f if isinstance(f, type) else type(f)
    if package == "pullback" or issubclass(kind, Stateful):
        return partial(_call_pullback, f)
    if f is np.apply_along_axis:
        return partial(_call_pullback, sys.modules["pullback"].apply_along_axis)
    if isinstance(f, np.vectorize) and f.otypes is None:
        each = partial(call_translated, f.pyfunc)
        mapped = sys.modules["pullback"].vectorize(each, excluded=f.excluded, signature=f.signature)
        return partial(_call_pullback, mapped)
    if package == "numpy" and owner is None:
        return partial(call_numpy, f)
    if package in _PURE_MODULES and hasattr(f, "__wrapped__"):
        return resolve(f.__wrapped__)  # a cache must not keep traced values
    if package in _PURE_MODULES or f is SimpleNamespace:
        return lambda *args, **kwargs: note_new(f(*args, **kwargs))
    if isinstance(f, type) and is_users_class(f):
        return partial(_instantiate, f)
    if not isinstance(f, type | FunctionType) and is_users_class(kind):
        return partial(resolve(kind.__call__), f)
    if f in (eval, exec, locals, vars, globals, setattr, delattr):
        raise Untranslatable(f"`{f.__name__}` cannot be translated")
    if f is next:
        return lambda items, *default: (note_effect("`next`", items), next(items, *default))[1]  # type: ignore[func-returns-value]
    return partial(_call_library, f, package, owner)


def _collect(count: Any, state: Any, item: Any) -> Any:
    """`state` is the array so far, and the number of its rows that are filled."""
    item = as_array(item)
    rows, filled = state or (call_numpy(np.empty, (count, *item.shape), item.dtype), 0)
    if item.dims != rows.dims[1:]:
        raise ValueError(f"the items have the shapes {rows.dims[1:]} and {item.dims}")
    rows = call_numpy(np.asarray, rows, np.result_type(rows.dtype, item.dtype))
    rows[filled] = item
    return rows, filled + 1


def call_on_loops(f: Any, name: str, items: Any, loops: Any, plain: Any) -> Any:
    """`f` on a comprehension over `items`. See `comprehensions.py`."""
    count: Any = getattr(as_indexed(items), "count", None)
    is_usual = f is getattr(builtins if name in FOLDS else np, name)
    is_long = count is not None and (type(count) is not int or count > MAX_COPIES)
    if is_usual and name in ("sum", "any", "all") and count is not None:
        return loops(items, None)
    if not (is_usual and is_long and type(count > 0) is bool and count > 0):
        return resolve(f)(plain(items))
    result = loops(items, partial(_collect, count))
    return result if name in FOLDS else result[0]


HOOKS = SimpleNamespace(
    lift=lambda x: ScriptGrid() if x is np.mgrid else lift(x),
    lift_updated=lift_updated,
    target=target,
    call_on_loops=call_on_loops,
    resolve=resolve,
    note_new=note_new,
    note_effect=note_effect,
    Formatted=Formatted,
    branch=branches.branch,
    choose=branches.choose,
    combine=branches.combine,
    compare=branches.compare,
    negate=branches.negate,
    make_error=branches.make_error,
    loop_over=loops.loop_over,
    loop_while=loops.loop_while,
)
