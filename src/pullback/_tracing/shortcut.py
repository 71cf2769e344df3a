"""The commonest call of a jitted function: computed tensors like the last call's, and one result.

Its whole cost is a few microseconds, so it is one generated function for each number of arguments.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import ref

from pullback._ir.node import data
from pullback._support.options import options
from pullback._tensor.tensor import Tensor, blank
from pullback._tracing.entry import Entry

MAX_ARGUMENTS = 64  # with more, the general way costs little beside them

_TEST = """type(x{0}) is Tensor and not (x{0}._scope or x{0}._strays or (n{0} := x{0}._node).flags)
            and n{0}.shape == s{0} and n{0}.dtype is t{0} and n{0}.device is d{0}
            and n{0}.value is not None"""
_SOURCE = """
def bind(entry, {types}):
    is_current, dtype, source = entry.is_current, entry.dtypes[0], entry.trace.source
    primal = entry.primal
    def call(args):
        if len(args) != {count}:
            return None
        [{names}] = args
        if ({tests}
            and entry.epoch is options.epoch and (run := entry.plain) and is_current()):
            result = blank(Tensor)
            result._node = data(run([{values}])[0], dtype, source, entry.device)
            if primal is not None:
                result._owner = ref(args[primal])
            return result
    return call
"""

Shortcut = Callable[[tuple[Any, ...]], Tensor | None]


def no_shortcut(args: tuple[Any, ...]) -> None:
    return None


@cache
def _generate(count: int) -> Callable[..., Shortcut]:
    def list_all(pattern: str) -> str:
        return ", ".join(map(pattern.format, range(count)))

    distinct = "x0 is not x1" if count == 2 else f"len({{{list_all('x{}')}}}) == {count}"
    source = _SOURCE.format(
        types=list_all("s{0}, t{0}, d{0}"),
        count=count,
        names=list_all("x{}"),
        tests=" and ".join([*map(_TEST.format, range(count)), distinct if count > 1 else "True"]),
        values=list_all("n{}.value"),
    )
    scope = {"Tensor": Tensor, "blank": blank, "data": data, "options": options, "ref": ref}
    exec(source, scope)
    bind: Callable[..., Shortcut] = scope["bind"]  # type: ignore[assignment]
    return bind


def make_shortcut(entry: Entry, types: Sequence[Any]) -> Shortcut:
    """A function that gives the result of a call, or None if `entry` may not hold for it.

    `types` has the shape, type and device of each argument, and then any ties among them.
    """
    count = len(types) // 3
    if not entry.gives_tensor or count > MAX_ARGUMENTS or any(types[3 * count :]):
        return no_shortcut
    return _generate(count)(entry, *types[: 3 * count])
