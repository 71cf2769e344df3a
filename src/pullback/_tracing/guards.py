"""Guards: tests that what a jitted function read while it was traced is still the same."""

import operator
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pullback._tensor.trees import Static

MISSING: Any = object()
COMPARED_AT_ONCE = 1 << 16  # elements, so that comparing a large array needs no large temporary


class Kind(NamedTuple):
    """A kind of place. `read` and `write` are Python, in terms of a `holder` and a `key`."""

    read: str
    write: Callable[[Any, Any, Any], None] | None = None  # puts a value back
    test: str = "({read} is {value} or equal_constants({read}, {value}))"


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list(container)


def _refill(container: Any, _: None, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        container.update(zip(contents[:count], contents[count:], strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _has_contents(container: Any, before: list[Any]) -> bool:
    is_dict = isinstance(container, dict)
    if len(container) * (1 + is_dict) != len(before):
        return False
    now = chain(dict.keys(container), dict.values(container)) if is_dict else container
    return all(map(operator.is_, now, before)) or all(
        map(_equal_constants, _contents(container), before)
    )


def _equal_constants(a: Any, b: Any) -> bool:
    return a is b or (is_constant(a) and is_constant(b) and Static(a) == Static(b))


def is_constant(x: Any) -> bool:
    if type(x) is tuple:
        return all(map(is_constant, x))
    return x is None or isinstance(x, int | float | complex | str | bytes | np.number | np.bool_)


def _has_elements(array: Any, before: Any) -> bool:
    """To the bit, so that NaN equals itself and -0.0 is not 0.0."""
    if array.shape != before.shape or array.dtype != before.dtype:
        return False
    if array.nbytes <= COMPARED_AT_ONCE:
        return bool(array.tobytes() == before.tobytes())
    ours, theirs = (_as_words(x) for x in (array, before))
    starts = range(0, len(ours), COMPARED_AT_ONCE)
    return all((ours[i:][:COMPARED_AT_ONCE] == theirs[i:][:COMPARED_AT_ONCE]).all() for i in starts)


def _as_words(array: Any) -> Any:
    flat = array.ravel("K").view(np.uint8)
    return flat if len(flat) % 8 else flat.view(np.uint64)


ENTRY = Kind("get({holder}, {key}, MISSING)", operator.setitem)  # of a dict; also a global
ELEMENT = Kind("{holder}[{key}]", operator.setitem)  # of a list
ATTRIBUTE = Kind("getattr({holder}, {key}, MISSING)", setattr)  # of a class, in a slot, of a cell
LENGTH = Kind("len({holder})")
CONTENTS = Kind("contents({holder})", _refill, "has_contents({holder}, {value})")
ELEMENTS = Kind("{holder}.copy('K')", test="has_elements({holder}, {value})")
_HELPERS = {
    "__name__": __name__,
    "MISSING": MISSING,
    "get": dict.get,
    "contents": _contents,
    "has_contents": _has_contents,
    "has_elements": _has_elements,
    "equal_constants": _equal_constants,
}


def _functions(kind: Kind) -> tuple[Any, Any]:
    """Only the templates above go into generated code. Users' names and values are looked up."""
    read = kind.read.format(holder="holder", key="key")
    test = kind.test.format(read=read, holder="holder", value="value")
    return eval(f"(lambda holder, key: {read}), (lambda holder, key, value: {test})", _HELPERS)  # type: ignore[no-any-return]


_FUNCTIONS = {k: _functions(k) for k in (ENTRY, ELEMENT, ATTRIBUTE, LENGTH, CONTENTS, ELEMENTS)}


class Guard:
    """A place, and the value that it had. `label` is how the user's code spells it."""

    def __init__(self, kind: Kind, holder: Any, key: Hashable, label: str) -> None:
        self.kind, self.holder, self.key, self.label = kind, holder, key, label
        self.value, self._test = self.read(), _FUNCTIONS[kind][1]
        self.moves = False  # whether tracing changes it, so that `value` follows each trace

    def read(self) -> Any:
        with suppress(IndexError, ValueError):  # a shorter list, or an empty cell
            return _FUNCTIONS[self.kind][0](self.holder, self.key)
        return MISSING

    def holds(self) -> bool:
        try:
            return bool(self._test(self.holder, self.key, self.value))
        except (IndexError, ValueError):
            return self.value is MISSING

    def restore(self) -> None:
        if self.kind.write:
            self.kind.write(self.holder, self.key, self.value)


_HOLD = """
def hold():
    try:
        return {tests}
    except (IndexError, ValueError):
        return not failed()
"""


class Guards:
    """The guards of one trace. Each call tests them all, so that is one generated function."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.all = list(guards)
        names: dict[str, Any] = {}
        tests = []
        for n, guard in enumerate(self.all):
            names |= {f"h{n}": guard.holder, f"k{n}": guard.key, f"v{n}": guard.value}
            read = guard.kind.read.format(holder=f"h{n}", key=f"k{n}")
            test = guard.kind.test.format(read=read, holder=f"h{n}", value=f"v{n}")
            names[f"g{n}"] = guard
            tests.append(f"g{n}.holds()" if guard.moves else test)
        names["failed"] = self.find_failed
        exec(_HOLD.format(tests=" and ".join(tests) or "True"), namespace := _HELPERS | names)
        self.hold: Callable[[], bool] = namespace["hold"]

    def find_failed(self) -> list[Guard]:
        return [guard for guard in self.all if not guard.holds()]
