"""The plan cache: plans on disk, under all that their programs say, so that none is made twice."""

import io
import pickle
from collections.abc import Hashable
from typing import Any

import numpy as np

from pullback._ir.loop_ops import Opcode
from pullback._ir.node import Primitive
from pullback._ir.program import Program
from pullback._ir.sizes import Applied, Name, Size
from pullback._ir.source import Source
from pullback._primitives.extern import ExternCall
from pullback._primitives.indexing import CheckIndex
from pullback._runtime.cpu.execution_plan import ExecutionPlan, StaleError
from pullback._runtime.cpu.host import host
from pullback._runtime.cpu.jit import MachineCode, stored_code
from pullback._support import disk_cache
from pullback._support.dtypes import canonical

_PLAIN = frozenset([int, bool, float, complex, str, bytes, type(None)])  # their reprs are exact
_FIXED_MODULES = "pullback", "builtins", "_operator"  # `disk_cache` knows their versions


class _Unstorable(Exception):  # noqa: N818 (it is no error)
    """Something that another process could not recognise, such as a user's function."""


def _title(thing: Any) -> str:
    if thing is np.linalg.LinAlgError:  # what a factorisation's check raises
        return "LinAlgError"
    if thing.__module__.partition(".")[0] not in _FIXED_MODULES or "<" in thing.__qualname__:
        raise _Unstorable
    return f"{thing.__module__}.{thing.__qualname__}"


class CacheEntry:
    """Where a program's plan is kept. Names and source lines go by their numbers in it."""

    def __init__(self, program: Program, settings: Hashable) -> None:
        self._numbers: dict[Any, int] = {}
        self._things: list[Any] = []
        self._spellings: list[Any] = []
        spelled = self._spell(program)
        self._assumed = self._assumptions()
        identity = settings, spelled, self._assumed, self._spellings
        self._path = disk_cache.path_of(host().identity + repr(identity).encode())
        self._spellings.clear()

    def _assumptions(self) -> list[Any]:
        """With the examples, these decide the comparisons that cannot be proved."""
        lists = {id(x.assumed): x.assumed for x in self._things if type(x) is Name and x.assumed}
        return [self._spell(tuple(assumed)) for assumed in lists.values()]

    def _spell(self, value: Any) -> Any:
        """In plain values, of which a list refers to one of `_spellings`."""
        if (kind := type(value)) in _PLAIN or kind is Opcode:
            return value
        if kind is tuple:
            return tuple([x if type(x) is int else self._spell(x) for x in value])
        if isinstance(value, tuple) and not getattr(value, "is_opaque", False):
            return _title(kind), [], *map(self._spell, value)
        if isinstance(value, np.dtype):
            return [value.type.__name__]
        if id(value) not in self._numbers:
            spelling = self._spelling(value)
            self._numbers[id(value)] = len(self._things)
            self._things.append(value)
            self._spellings.append((kind.__name__, spelling))
        return [self._numbers[id(value)]]

    def _spelling(self, value: Any) -> Any:
        if isinstance(value, Primitive):
            return _title(type(value)), value.name
        if isinstance(value, type):
            return _title(value)
        if type(value) is Program:
            # Of the source lines, a plan only knows those that its errors may name.
            steps = (
                x[: None if isinstance(x.op, CheckIndex | ExternCall) else -1] for x in value.steps
            )
            return self._spell((value.inputs, *steps, value.outputs))
        if type(value) is Size:
            return self._spell(tuple(value.terms.items()))
        if type(value) is Applied:
            return _title(value.function), self._spell(value.args)
        if type(value) is Name:
            return value.example, value.natural, value.assumed is None, self._spell(value.most)
        if getattr(value, "is_opaque", False):  # a plan only passes it on
            return value.dtypes and self._spell(value.dtypes)
        if type(value) is not Source:
            raise _Unstorable

    def _reference(self, value: Any) -> tuple[str, Any] | None:
        """For the things of which there must be only one in a process."""
        if isinstance(value, Name | Source | Primitive) or getattr(type(value), "is_opaque", False):
            if id(value) not in self._numbers:
                raise _Unstorable
            return "thing", self._numbers[id(value)]
        if isinstance(value, np.dtype):
            return "dtype", value.type.__name__
        return ("code", value.file) if type(value) is MachineCode else None

    def _referent(self, reference: tuple[str, Any]) -> Any:
        kind, which = reference
        if kind != "code":
            return self._things[which] if kind == "thing" else canonical(which)
        if (code := stored_code(which)) is None:
            raise _Unstorable
        return code

    def write(self, plan: ExecutionPlan) -> None:
        class Writer(pickle.Pickler):
            persistent_id = staticmethod(self._reference)

        try:
            Writer(content := io.BytesIO()).dump(plan)
            if self._assumptions() == self._assumed:  # or only planning would note the new ones
                disk_cache.write(self._path, content.getvalue())
        except _Unstorable:
            pass

    def read(self) -> ExecutionPlan | None:
        """Unpickling can run any code, which is why `disk_cache` reads no file of another user."""

        class Reader(pickle.Unpickler):
            persistent_load = staticmethod(self._referent)

        if (content := disk_cache.read(self._path)) is None:
            return None
        try:
            plan: ExecutionPlan = Reader(io.BytesIO(content)).load()
        except (_Unstorable, StaleError):  # a kernel has been swept away, or a library changed
            return None
        return plan


def find_entry(program: Program, settings: Hashable) -> CacheEntry | None:
    try:
        return CacheEntry(program, settings)
    except _Unstorable:
        return None
