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
ATTRIBUTE, ITEM, LENGTH = "attribute", "item", "length"  # its steps

Path = tuple[tuple[str, Any], ...]


class Read(NamedTuple):
    scope: str
    name: str
    path: Path


class Summary(NamedTuple):
    reads: frozenset[Read]
    names: frozenset[str]  # every name or string that could be an attribute's
    nested: tuple[CodeType, ...]  # its lambdas, comprehensions and inner functions


@lru_cache(maxsize=4096)
def summarise(code: CodeType) -> Summary:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    reads = set[Read]()
    for at, instruction in enumerate(instructions):
        *others, last = _loaded(instruction) or [None]
        reads.update(Read(*start, ()) for start in filter(None, others))
        if last and (path := _path(instructions, at)) is not None:
            reads.add(Read(*last, path))
    if code.co_argcount and "super" in code.co_names:  # it reads `self` without naming it
        reads.add(Read(VARIABLE, code.co_varnames[0], ()))
    constants = [
        x for c in code.co_consts for x in (c if isinstance(c, tuple | frozenset) else [c])
    ]
    names = {*code.co_names, *(x for x in constants if isinstance(x, str))}
    calls = [at for at, x in enumerate(instructions) if x.argval == "getattr"]
    if all(_names_its_attribute(instructions[at + 1 : at + 12]) for at in calls):
        names.discard("getattr")
    nested = tuple(x for x in constants if isinstance(x, CodeType))
    return Summary(frozenset(reads), frozenset(names), nested)


def _names_its_attribute(arguments: Sequence[dis.Instruction]) -> bool:
    """Whether these are the arguments of `getattr(x.y, "name")`, perhaps with a simple default."""
    letters = {"LOAD_ATTR": "a", "PRECALL": "c", "CALL": "c", "LOAD_CONST": "k", "PUSH_NULL": ""}
    shape = "".join(letters.get(x.opname, "l" if "LOAD" in x.opname else "?") for x in arguments)
    return re.match("la*k[kl]?c", shape) is not None


def _loaded(instruction: dis.Instruction) -> list[tuple[str, str] | None]:
    """From Python 3.13, one instruction may load two variables."""
    name, argument = instruction.opname, instruction.argval
    if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
        return [(GLOBAL, argument)]
    if name == "IMPORT_NAME":
        return [(MODULE, argument), None]
    if "LOAD_FAST" in name or (name.startswith("LOAD_") and name.endswith("DEREF")):
        return [(VARIABLE, x) for x in (argument if isinstance(argument, tuple) else [argument])]
    return []


def _path(instructions: Sequence[dis.Instruction], start: int) -> Path | None:
    """The steps that follow a load. None if it only leads to the target of an assignment."""
    path, at = list[tuple[str, Any]](), start + 1
    while True:
        this, following = (instructions[min(i, len(instructions) - 1)] for i in (at, at + 1))
        is_constant = this.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append((ATTRIBUTE, this.argval))
            at += 1
        elif is_constant and type(this.argval) in (str, int) and _is_subscript(following):
            path.append((ITEM, this.argval))
            at += 2
        elif this.opname == "STORE_ATTR" or (is_constant and following.opname == "STORE_SUBSCR"):
            return None
        else:
            is_length = this.opname in ("PRECALL", "CALL") and this.arg == 1
            is_length &= instructions[start - 1].opname == "LOAD_GLOBAL"
            is_length &= instructions[start - 1].argval == "len"
            return (*path, (LENGTH, None)) if is_length else tuple(path)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
