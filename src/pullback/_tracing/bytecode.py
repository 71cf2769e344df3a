"""Which variables a function reads, and how far into each, from its bytecode.

`cfg.optimizer["lr"]` is one read, with a path of two steps. Whatever is not recognised ends a path
early, and so counts as a read of more than was needed, never of less.
"""

import dis
import re
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

GLOBAL, VARIABLE, MODULE = "global", "variable", "module"  # where a path starts
# Its steps: `.name`, `[constant]`, `[variable]`, `.get(constant)` and `len(...)`.
ATTRIBUTE, ITEM, ITEM_AT, GET, LENGTH = "attribute", "item", "item at", "get", "length"

_GETTERS = "LOAD_ATTR", "LOAD_METHOD"
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"

Path = tuple[tuple[str, Any], ...]


class Read(NamedTuple):
    scope: str
    name: str
    path: Path


class Summary(NamedTuple):
    reads: frozenset[Read]
    loose: frozenset[Path]  # paths that start at no variable, as in `f().x`
    assigned: frozenset[str]  # the variables that it sets
    names: frozenset[str]  # of its globals and attributes
    nested: tuple[CodeType, ...]  # its lambdas, comprehensions and inner functions


@lru_cache(maxsize=4096)
def summarise(code: CodeType) -> Summary:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    reads, loose, reached = set[Read](), set[Path](), 0
    cells = code.co_cellvars + code.co_freevars
    for at, instruction in enumerate(instructions):
        loads = _list_loads(instruction)
        if "LOAD_FAST" in instruction.opname:  # from 3.13 on, it also loads a closure's cells
            loads = [None if x and x[1] in cells else x for x in loads]
        *others, last = loads or [None]
        reads.update(Read(*start, ()) for start in filter(None, others))
        # Where two branches meet, the attribute may be either one's.
        is_loose = instruction.opname in _GETTERS and (at >= reached or instruction.is_jump_target)
        if last or is_loose:
            path, end = _path(instructions, at + 1 if last else at)
            reached = max(reached, end)
            if not last:
                loose.add(path)
            elif not _is_target(instructions[end : end + 2]):
                reads.add(Read(*last, path))
    if code.co_argcount and "super" in code.co_names:  # it reads `self` without naming it
        reads.add(Read(VARIABLE, code.co_varnames[0], ()))
    names = set(code.co_names)
    if not names.isdisjoint(["getattr", "hasattr"]):
        loose.update(((ATTRIBUTE, x),) for x in code.co_consts if isinstance(x, str))
        calls = [at for at, x in enumerate(instructions) if x.argval == "getattr"]
        if all(_is_call_with("la*k[kl]?", instructions, at + 1) for at in calls):
            names = names - {"getattr"} | {"hasattr"}
    names |= {"getattr" for x in instructions if x.opname == "MATCH_CLASS"}
    stores = (x.argval for x in instructions if re.match("STORE_(FAST|DEREF|GLOBAL)", x.opname))
    assigned = {name for x in stores for name in (x if isinstance(x, tuple) else [x])}
    nested = tuple(x for x in code.co_consts if isinstance(x, CodeType))
    return Summary(
        frozenset(reads), frozenset(loose), frozenset(assigned), frozenset(names), nested
    )


def _is_call_with(pattern: str, instructions: Sequence[dis.Instruction], start: int) -> bool:
    """Whether a call has such arguments: `k` is a constant, `l` another load, `a` an attribute."""
    letters = {"LOAD_ATTR": "a", "PRECALL": "c", "CALL": "c", "LOAD_CONST": "k", "PUSH_NULL": ""}
    names = (x.opname for x in instructions[start : start + 12])
    shape = "".join(letters.get(name, "l" if "LOAD" in name else "?") for name in names)
    return re.match(f"{pattern}c", shape) is not None


def _list_loads(instruction: dis.Instruction) -> list[tuple[str, str] | None]:
    """From Python 3.13, one instruction may load two variables."""
    name, argument = instruction.opname, instruction.argval
    if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
        return [(GLOBAL, argument)]
    if name == "IMPORT_NAME":
        return [(MODULE, argument), None]
    if "LOAD_FAST" in name or (name.startswith("LOAD_") and name.endswith("DEREF")):
        return [(VARIABLE, x) for x in (argument if isinstance(argument, tuple) else [argument])]
    return []


def _path(instructions: Sequence[dis.Instruction], at: int) -> tuple[Path, int]:
    """The steps from `at` on, and where they end."""
    path, callee = list[tuple[str, Any]](), instructions[at - 2]
    while True:
        this, following = (instructions[min(i, len(instructions) - 1)] for i in (at, at + 1))
        if this.opname in _GETTERS:
            if this.argval == "get" and _is_call_with("k[kl]?", instructions, at + 1):
                return (*path, (GET, following.argval)), at + 1
            path.append((ATTRIBUTE, this.argval))
            at += 1
        elif _is_subscript(following) and (step := _key(this)):
            path.append(step)
            at += 2
        else:
            is_length = this.opname in ("PRECALL", "CALL") and this.arg == 1
            is_length &= callee.opname == "LOAD_GLOBAL" and callee.argval == "len"
            return (*path, *[(LENGTH, None)] * is_length), at


def _key(instruction: dis.Instruction) -> tuple[str, Any] | None:
    if instruction.opname in _CONSTANTS:
        return (ITEM, instruction.argval) if type(instruction.argval) in (str, int) else None
    loaded = _list_loads(instruction)
    return (ITEM_AT, loaded[0]) if len(loaded) == 1 else None


def _is_target(following: Sequence[dis.Instruction]) -> bool:
    """Whether what was just loaded only has an attribute or a constant item assigned to it."""
    first, second = (x.opname for x in (following[0], following[-1]))
    return first == "STORE_ATTR" or (first in _CONSTANTS and second == "STORE_SUBSCR")


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
