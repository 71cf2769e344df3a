"""The commonest call of a jitted function: computed tensors like the last call's, and flat results.

Its whole cost is a few microseconds, so it is one generated function for each kind of arguments.
The tensors that it tests are the arguments, the parts of sparse ones, and those closed over. An
argument that is a constant has to be the very object that it was.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any
from weakref import ref

from pullback._ir.node import data
from pullback._support.options import options
from pullback._tensor.patterned import SparseBase
from pullback._tensor.tensor import Tensor, blank
from pullback._tracing.boundary import find_ties
from pullback._tracing.entry import Entry

MAX_ARGUMENTS = 64  # with more, the general way costs little beside them

_TEST = """type(x{0}) is Tensor and not (x{0}._scope or x{0}._strays or (n{0} := x{0}._node).flags)
            and n{0}.shape == s{0} and n{0}.dtype is t{0} and n{0}.device is d{0}
            and n{0}.value is not None"""
_SOURCE = """
def bind(entry, captured, forms, {types}):
    [{closure}], [{forms}] = captured, forms
    is_current, dtype, source = entry.is_current, entry.dtypes[0], entry.trace.source
    primal, sequence = entry.primal, entry.sequence
    def call(args):
        if len(args) != {count}:
            return None
        [{names}] = args
        {unpack}
        if ({tests}
            and entry.epoch is options.epoch and (run := entry.plain) and is_current()):
            if sequence:
                return entry.pack(run([{values}]), [{leaves}])
            result = blank(Tensor)
            result._node = data(run([{values}])[0], dtype, source, entry.device)
            if primal is not None:
                result._owner = ref([{leaves}][primal])
            return result
    return call
"""

_UNPACK = """if type(a{0}) is not k{0} or (p := a{0}._pattern).shape != z{0}:
            return None
        x{1}, (x{2}, x{3}) = a{0}._payload, p.indices"""

_SAME = "if a{0} is not c{0}:\n            return None"
_CONSTANTS = frozenset([int, float, bool, str, type(None)])

Shortcut = Callable[[tuple[Any, ...]], Any]


def no_shortcut(args: tuple[Any, ...]) -> None:
    return None


def list_tensors(args: Sequence[Any]) -> list[Any]:
    """The leaves of arguments that are tensors, sparse arrays or constants."""
    return [
        leaf
        for x in args
        if type(x) not in _CONSTANTS
        for leaf in ((x._payload, *x._pattern.indices) if isinstance(x, SparseBase) else (x,))
    ]


def list_forms(args: Sequence[Any]) -> list[Any]:
    """What a trace depends on, of sparse arrays and constants. A repr tells -0.0 from 0.0."""
    return [
        (at, type(x), x.shape if isinstance(x, SparseBase) else repr(x) if type(x) is float else x)
        for at, x in enumerate(args)
        if type(x) in _CONSTANTS or isinstance(x, SparseBase)
    ]


@cache
def _generate(leaves: tuple[int, ...], captured: int) -> Callable[..., Shortcut]:
    """For arguments with so many `leaves`: none for a constant, and three for a sparse array."""
    *starts, own = accumulate(leaves, initial=0)
    forms, names, unpack, count = [], [], [], own + captured
    for at, (start, size) in enumerate(zip(starts, leaves, strict=True)):
        names.append(f"x{start}" if size == 1 else f"a{at}")
        if size != 1:
            forms.append(f"(k{at}, z{at})" if size else f"c{at}")
            unpack.append((_UNPACK if size else _SAME).format(at, start, start + 1, start + 2))

    def list_all(pattern: str, numbers: Iterable[int] = range(count)) -> str:
        return ", ".join(map(pattern.format, numbers))

    distinct = "x0 is not x1" if own == 2 else f"len({{{list_all('x{}', range(own))}}}) == {own}"
    source = _SOURCE.format(
        types=list_all("s{0}, t{0}, d{0}"),
        closure=list_all("x{}", range(own, count)),
        forms=", ".join(forms),
        count=len(leaves),
        names=", ".join(names),
        unpack="\n        ".join(unpack),
        tests=" and ".join([*map(_TEST.format, range(count)), distinct if own > 1 else "True"]),
        values=list_all("n{}.value"),
        leaves=list_all("x{}"),
    )
    scope = {"Tensor": Tensor, "blank": blank, "data": data, "options": options, "ref": ref}
    exec(source, scope)
    bind: Callable[..., Shortcut] = scope["bind"]  # type: ignore[assignment]
    return bind


def describe_plain(tensors: Sequence[Any]) -> list[Any] | None:
    """The shape, type and device of each, if all are plain tensors outside any trace or tape."""
    types: list[Any] = []
    for x in tensors:
        if type(x) is not Tensor or x._scope or x._strays or x._node.flags:
            return None
        types += x._node.shape, x._node.dtype, x._node.device
    return types


def make_shortcut(entry: Entry, args: Sequence[Any]) -> Shortcut:
    """A function that gives the result of a call like this one, or None if `entry` may not hold."""
    if not entry.is_plain or len(args) + len(captured := entry.trace.captured) > MAX_ARGUMENTS:
        return no_shortcut
    tensors = list_tensors(args)
    if (types := describe_plain([*tensors, *captured])) is None or find_ties(tensors):
        return no_shortcut
    others = [x for x in args if type(x) is not Tensor]
    forms = [(type(x), x.shape) if isinstance(x, SparseBase) else x for x in others]
    leaves = (0 if type(x) in _CONSTANTS else 1 if type(x) is Tensor else 3 for x in args)
    return _generate(tuple(leaves), len(captured))(entry, captured, forms, *types)
