"""Guarding one trace of a jitted function, and saying why it has to be traced again."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection
from itertools import chain
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from pullback._ir.program import Program
from pullback._ir.source import here, warn
from pullback._primitives.opaque import Opaque
from pullback._tensor import hooks
from pullback._tensor.autocast import precision
from pullback._tensor.tensor import Tensor
from pullback._tensor.trees import STATIC, Static, TreeDef, ends, find_contents
from pullback._tracing.guards import ATTRIBUTE, CONTENTS, ELEMENTS, MISSING, Guard, Guards
from pullback._tracing.reach import Search

CHANGES_BEFORE_WARNING = 8
SLOW_COMPARISON_BYTES, SLOW_COMPARISON_ITEMS = 16 << 20, 50_000  # about a millisecond at each call

_moving: WeakValueDictionary[Any, Guard] = WeakValueDictionary()  # by place


class Reads:
    """All that `f` can read when it gets arguments of some structure, just before it is traced."""

    def __init__(self, f: Callable[..., Any], arguments: TreeDef) -> None:
        self._f, self._arguments = f, arguments
        self._before = self._search(())
        shared = ((place, _moving.get(place)) for place in self._before)
        self._moving = {place: guard for place, guard in shared if guard and guard.holds()}

    def _search(self, skipped: Collection[CodeType]) -> dict[Any, Guard]:
        search, (positional, named, _) = Search(skipped), self._arguments.children

        def look_up(argument: TreeDef) -> Any:
            if argument.kind is STATIC:
                return argument.keys.value
            _search_tree(search, argument)
            return MISSING

        keywords = dict(zip(named.names(), map(look_up, named.children), strict=True))
        search.call(self._f, tuple(map(look_up, positional.children)), keywords, "an argument")
        for hook in chain(*hooks.of_leaves.values()):  # `backward` calls these
            search.call(hook, label="a hook")
        return search.run().guards

    def guard(self, program: Program) -> Guards:
        """The guards of the finished trace.

        What tracing itself changes, such as a count of calls, is a side effect. Its guard is shared
        by all traces and follows them, so only a change from elsewhere fails it. What a callback
        reads gets none, since that runs at each call.
        """
        changed = {place: guard for place, guard in self._before.items() if not guard.holds()}
        _refuse_escapes(list(changed.values()))
        callbacks = [x.op.callee(x.params) for x in program.all_steps() if isinstance(x.op, Opaque)]
        skipped = {getattr(f, "__code__", None) for f in callbacks} - {None}
        after = self._search(skipped) if changed or skipped else self._before  # type: ignore[arg-type]
        for place in changed.keys() & after.keys():
            shared = self._moving.get(place) or after[place]
            shared.value, shared.moves = after[place].value, True
            _moving[place] = after[place] = shared
        for guard in after.values():
            _warn_if_slow(guard)
        return Guards([*after.values(), Guard(ATTRIBUTE, precision, "name", "autocast")])


def _warn_if_slow(guard: Guard) -> None:
    if guard.kind is ELEMENTS and guard.value.nbytes > SLOW_COMPARISON_BYTES:
        what, remedy = f"{guard.value.nbytes >> 20} MiB", "make it a tensor"
    elif guard.kind is CONTENTS and len(guard.value) > SLOW_COMPARISON_ITEMS:
        what, remedy = f"{len(guard.holder):,} items", "take what is needed from it beforehand"
    else:
        return
    warn(
        f"jit: each call compares the {what} of `{guard.label}` with what they were. To save that "
        f"time, {remedy}."
    )


def _search_tree(search: Search, structure: TreeDef) -> None:
    if structure.kind is STATIC:
        search.use(structure.keys.value, "an argument")
    elif isinstance(structure.kind, type):
        search.use_instances(structure.kind)
    for child in structure.children:
        _search_tree(search, child)


def _refuse_escapes(changed: list[Guard]) -> None:
    """A tensor that was replaced by a traced one, which has no value outside, is put back."""
    lost = [g for g in changed if False in _find_traced(g.value) and True in _find_traced(g.read())]
    for guard in lost:
        guard.restore()
    if lost:
        raise TypeError(
            f"jit: the function replaces the tensor in `{lost[0].label}`, which it cannot do at "
            f"each call, at {here().quote()}\nWrite into the tensor, as in x[...] = new, "
            "or keep it in a dict, dataclass or module that you pass as an argument."
        )


def _find_traced(value: Any) -> set[bool]:
    """For each tensor in `value`, whether it belongs to a trace that has ended."""
    scopes = (x._scope for x in find_contents(value) if isinstance(x, Tensor))
    return {scope is not None and not (scope.open or scope.concrete) for scope in scopes}


class Changes:
    """Counts the retraces that each guard has caused, to warn about frequent ones."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._constants: dict[str, Static] = {}
        self._counts: Counter[str] = Counter()

    def note_arguments(self, structure: TreeDef) -> None:
        for path, end in ends(structure):
            if end.kind is STATIC and self._constants.setdefault(path, end.keys) != end.keys:
                self._constants[path] = end.keys
                if self._is_frequent(path):
                    warn(
                        f"jit: the argument {name_argument(self._f, path)} keeps changing (it is "
                        f"now {end.keys.value!r}), and each new value is traced again. If it is a "
                        "number, pass it as a tensor, with pb.asarray."
                    )

    def note_guards(self, failed: list[Guard]) -> None:
        for label in {guard.label for guard in failed}:
            if self._is_frequent(label):
                warn(
                    f"jit: `{label}` keeps changing, and the function is traced again each time. "
                    "Pass it as an argument, and as a tensor if it is a number."
                )

    def _is_frequent(self, name: str) -> bool:
        self._counts[name] += 1
        return self._counts[name] == CHANGES_BEFORE_WARNING


def name_argument(f: Callable[..., Any], path: str) -> str:
    """How `f` spells what lies at `path` in the pair of its positional and named arguments."""
    found = re.fullmatch(r"\[(\d)\]\['?(\w+)'?\](.*)", path, re.DOTALL)
    assert found
    group, name, rest = found.groups()
    if group == "0":
        parameters = inspect.signature(f).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        name = names[int(name)] if int(name) < len(names) else f"args[{name}]"
    return f"`{name}{rest}`"
