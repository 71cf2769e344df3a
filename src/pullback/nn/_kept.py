"""Attributes in which a module keeps tensors while it runs, such as `self.last = x` in `forward`.

A fresh module lacks them, and a used one has them in any shape, so loading replaces them whole.
They are told from a wrong checkpoint by the bytecode of the class, since a file does not say.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from pullback._tensor.parameter import Parameter
from pullback._tensor.stateful import Stateful, attributes
from pullback._tensor.tensor import Tensor

Uses: TypeAlias = dict[str, set[str]]  # the attributes of `self`, by what is done to them
_MUTATORS = "append", "extend", "insert", "setdefault", "update"
_LAYER_KEYS = ".weight", ".bias"  # a layer that is built on first use cannot be made from its keys


class Kept(NamedTuple):
    """An attribute whose tensors are not like those to be loaded."""

    module: Stateful
    name: str
    key: str
    own: list[str]  # the keys of the tensors that it has
    given: list[str]  # and of those that it is to get

    def replace(self, value_of: Callable[[str], Tensor]) -> None:
        """With nothing given, a list or dict is emptied, and anything else stays as it is."""
        old = attributes(self.module).get(self.name)
        if self.given or isinstance(old, list | dict):
            leaves = {tuple(key[len(self.key) :].split(".")[1:]): key for key in self.given}
            setattr(self.module, self.name, _assemble(leaves, value_of, old))


def find_kept(
    modules: Mapping[str, Stateful], state: Mapping[str, Any], given: Mapping[Any, Any]
) -> list[Kept]:
    """The kept attributes of `modules`, by dotted name, in which `state` and `given` differ."""
    shapes = [{key: getattr(x, "shape", None) for key, x in xs.items()} for xs in (state, given)]
    odd = {key for key, _ in shapes[0].items() ^ shapes[1].items()}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in {**state, **given} if odd else ():
        if isinstance(key, str) and (home := _home(modules, key)):
            groups[home].append(key)
    found = []
    for (owner, name), keys in groups.items():
        module, key = modules[owner], f"{owner}.{name}" if owner else name
        own, theirs = ([x for x in keys if x in side] for side in (state, given))
        if (
            odd.intersection(keys)
            and _is_kept(module, name, bool(theirs))
            and name not in getattr(module, "_unsaved_buffers", ())
            and not any(isinstance(state[x], Parameter) for x in own)
            and not any(x.startswith(f"{key}.") for x in modules)
            and not any(x[len(key) :].endswith(_LAYER_KEYS) for x in theirs)
            and all(shapes[1][x] is not None for x in theirs)
            and (key not in theirs or len(theirs) == 1)
        ):
            found.append(Kept(module, name, key, own, theirs))
    return found


def _home(modules: Mapping[str, Stateful], key: str) -> tuple[str, str] | None:
    """The innermost module that a key is in, and the attribute."""
    words = key.split(".")
    homes = ((".".join(words[:at]), words[at]) for at in reversed(range(len(words))))
    return next((home for home in homes if home[0] in modules), None)


def _assemble(
    leaves: dict[tuple[str, ...], str], value_of: Callable[[str], Tensor], old: Any
) -> Any:
    """A tensor, or containers of them. Keys do not tell a list from a tuple, but `old` may."""
    if () in leaves:
        return value_of(leaves[()])
    groups: dict[Any, dict[tuple[str, ...], str]] = defaultdict(dict)
    for (first, *rest), key in leaves.items():
        groups[int(first) if first.isdecimal() else first][tuple(rest)] = key
    parts = {name: _assemble(group, value_of, None) for name, group in groups.items()}
    if isinstance(old, dict) or parts.keys() != set(range(len(parts))):
        fresh = old.copy() if isinstance(old, dict) else {}
        for name in [name for name, x in fresh.items() if isinstance(x, Tensor)]:
            del fresh[name]
        return fresh | parts
    return (list if isinstance(old, list) else tuple)(parts[at] for at in range(len(parts)))


def _is_kept(module: Stateful, name: str, is_given: bool) -> bool:
    """Whether it is filled after `__init__`. If it is not given, it must also start empty."""
    kind: type = type(module)
    early, late = _class_uses(kind)
    grows = name in late["mutated"] and isinstance(attributes(module).get(name), list | dict)
    # `self.x = y if z else None` ends like a blank, so those count among the late writes.
    if name in late["parameter"] or not (grows or name in late["set"] | late["blank"]):
        return False
    return is_given or name not in early["set"] | early["mutated"] | early["parameter"]


@lru_cache(maxsize=256)
def _class_uses(kind: type) -> tuple[Uses, Uses]:
    """What the methods that build a module do, and what those that run later do."""
    methods: dict[str, list[CodeType]] = defaultdict(list)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if callable(member) and inspect.isfunction(f := inspect.unwrap(member)):
                methods[name].append(f.__code__)
    building = _find_reachable(methods, "__init__")
    running = (methods.keys() - building) | _find_reachable(methods, "forward", "__call__")
    early, late = (
        _uses([code for name in names for code in methods[name]]) for names in (building, running)
    )
    return early, late


def _find_reachable(methods: Mapping[str, list[CodeType]], *start: str) -> set[str]:
    found, pending = set[str](), set(start)
    while pending := (pending & methods.keys()) - found:
        found |= pending
        codes = (inner for name in pending for code in methods[name] for inner in _inside(code))
        pending = {name for code in codes for name in code.co_names}
    return found


def _inside(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _inside(constant)


def _uses(methods: list[CodeType]) -> Uses:
    uses: Uses = defaultdict(set)
    for method in methods:
        for code in _inside(method) if method.co_argcount else ():
            for use, name in _accesses(code, method.co_varnames[0]):
                uses[use].add(name)
    return uses


def _accesses(code: CodeType, own: str) -> Iterator[tuple[str, str]]:
    """Each change to an attribute of the variable `own`: its kind, and the attribute."""
    setting = "parameter" if "Parameter" in code.co_names else "set"
    if {"register_buffer", "setattr"} & set(code.co_names):
        yield from ((setting, x) for x in code.co_consts if isinstance(x, str))
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    # `self.x[key] = y` and `self.x.append(y)` start where `self.x` does in the source.
    mutations = {_start(x) for x in steps if x.opname == "STORE_SUBSCR" or x.argval in _MUTATORS}
    for value, owner, step in zip(steps, steps[1:], steps[2:], strict=False):
        # From Python 3.13 on, one instruction may load two variables.
        loaded = owner.argval if isinstance(owner.argval, tuple) else (owner.argval,)
        if loaded[-1:] == (own,) and step.opname == "STORE_ATTR":
            yield "blank" if len(loaded) == 1 and _is_blank(value) else setting, step.argval
        elif loaded[-1:] == (own,) and step.opname == "LOAD_ATTR" and _start(step) in mutations:
            yield "mutated", step.argval


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _is_blank(value: dis.Instruction) -> bool:
    """Whether this instruction makes a constant or an empty container."""
    is_empty = value.opname in ("BUILD_LIST", "BUILD_MAP") and not value.arg
    return is_empty or value.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
