"""Plain data in place of the objects in a pickle, whose classes are never imported."""

from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from pullback._files.limits import Budget
from pullback._files.pickles import Global, Instance, Opaque, is_plain
from pullback._support.dtypes import DType
from pullback._tensor.trees import MAX_DEPTH

ENTRY_BYTES = 32  # about what a dict takes for each


def _encode(text: str, encoding: str) -> bytes:
    """Protocol 2 has no bytes, and writes them as text."""
    if encoding != "latin1":
        raise ValueError(f"it holds bytes in the encoding {encoding!r:.80}, and not in latin1")
    return text.encode(encoding)


def _numpy_type(x: Any) -> DType | None:
    """None unless it is one of numbers or strings."""
    if type(x) is not Instance or x.maker != "numpy.dtype" or type(x.arguments[0]) is not str:
        return None
    return np.dtype(x.state[1] + x.arguments[0]) if x.arguments[0][0] in "biufcSU" else None


def _from_bytes(content: Any, dtype: DType) -> Any:
    content = content.encode("latin1") if type(content) is str else content  # from Python 2
    return np.frombuffer(content, dtype) if dtype.itemsize else np.zeros(1, dtype)


def _scalar(kind: Any, content: Any) -> Any:
    if (dtype := _numpy_type(kind)) is None:
        return Instance(Global("numpy.generic"), (kind, content))
    return _from_bytes(content, dtype)[0]


def _array(content: Any, kind: Any, shape: Any, order: str, axes: Any = None) -> Any:
    if (dtype := _numpy_type(kind)) is None or axes is not None:
        return Instance(Global("numpy.ndarray"), (content, kind, shape, order, axes))
    return _from_bytes(content, dtype).reshape(shape, order=order).copy()


_NUMPY = ("numpy.core", "numpy._core")
_ARRAYS = [f"{module}.multiarray._reconstruct" for module in _NUMPY]
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_PATHS = {"Posix": PurePosixPath, "Windows": PureWindowsPath}

# The calls that give plain data at once.
NAMES: dict[str, Any] = {
    "_codecs.encode": _encode,
    **{f"{module}.complex": complex for module in ("builtins", "__builtin__")},
    **{f"{module}.bytes": lambda: b"" for module in ("builtins", "__builtin__")},
    **{f"{module}.multiarray.scalar": _scalar for module in _NUMPY},
    **{f"{module}.numeric._frombuffer": _array for module in _NUMPY},
    **{
        f"{module}.{pure}{system}Path": lambda *parts, kind=kind: str(kind(*parts))
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system, kind in _PATHS.items()
    },
}


class Converter:
    """Copies what an `Unpickler` read. A part that occurs twice is converted once."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._done: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id is too
        self._open: dict[int, int] = {}  # the enclosing parts, with the objects around each

    def leaf(self, x: Opaque) -> Any:
        raise NotImplementedError

    def convert(self, x: Any, depth: int = 0, objects: int = 0) -> Any:
        if isinstance(x, Opaque):
            return self.leaf(x)
        if not isinstance(x, Instance | dict | list | tuple | set | frozenset):
            return str(x) if type(x) is Global else x
        if id(x) in self._done:
            return self._done[id(x)][1]
        if self._open.get(id(x), objects) < objects:
            return None  # an object refers back to what holds it, as a child does to its parent
        if depth > MAX_DEPTH or id(x) in self._open:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        self._open[id(x)] = objects
        if type(x) is Instance:
            new = self.convert(self._describe(x), depth + 1, objects + 1)
        else:
            new = self._copy(x, depth + 1, objects)
        del self._open[id(x)]
        self._done[id(x)] = x, new
        return new

    def _copy(self, x: Any, depth: int, objects: int) -> Any:
        if type(x) is not dict:
            kind = type(x) if isinstance(x, list | tuple) or all(map(is_plain, x)) else list
            return kind([self.convert(item, depth, objects) for item in x])
        if others := [pair for pair in x.items() if not is_plain(pair[0])]:
            x = {key: value for key, value in x.items() if is_plain(key)} | {"__items__": others}
        return {self.convert(key): self.convert(value, depth, objects) for key, value in x.items()}

    def _describe(self, x: Instance) -> Any:
        """What stands for an object. Its parts are still to be converted."""
        if x.pairs or x.items:  # a subclass of dict or list
            return x.pairs or x.items
        if (dtype := _numpy_type(x)) is not None:
            return dtype
        if x.maker in _ARRAYS:
            _, shape, kind, fortran, content = x.state
            self._pay(len(content))
            if type(content) is list:  # an array of objects, which becomes nested lists
                self._pay(len(content) * len(shape))
                return content and np.fromiter(content, object).reshape(shape).tolist()
            return _array(content, kind, shape, "F" if fortran else "C")
        attributes = self._attributes(x.state)
        if x.maker in _NAMESPACES:
            return attributes
        if type(x.maker) is Global and x.maker.startswith("omegaconf."):
            for key in attributes.keys() & {"_content", "_val"}:
                return attributes[key]
        call = {"__class__": x.maker, "__args__": x.arguments, "__kwargs__": x.keywords}
        return {key: value for key, value in call.items() if value} | attributes

    def _attributes(self, state: Any) -> dict[Any, Any]:
        match state:
            case None:
                return {}
            case dict():
                parts = [state]
            case (dict() | None as own, dict() as slots):
                parts = [own or {}, slots]
            case _:
                return {"__state__": state}
        self._pay(ENTRY_BYTES * sum(map(len, parts)))
        return {key: value for part in parts for key, value in part.items()}

    def _pay(self, count: int) -> None:
        """Many objects can share one state."""
        self.budget.spend(count, "copies of its own parts")
