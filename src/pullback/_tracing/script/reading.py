"""Finding the syntax tree of a function."""

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda
_TELLING = frozenset(["BINARY_OP", "COMPARE_OP", "LOAD_GLOBAL", "LOAD_SMALL_INT", "STORE_FAST"])


class SourceError(Exception):
    """The source of a function cannot be had. The message says why."""


@lru_cache(maxsize=64)
def _parse(text: str, file: str) -> tuple[ast.Module, list[CodeType]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has seen them
        tree = ast.parse(text, file)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as in a notebook
        return tree, list(list_code(compile(tree, file, "exec", flags, dont_inherit=True)))


def list_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from list_code(inner)


def _fingerprint(code: CodeType) -> Any:
    """What an edit would change, and the way in which a notebook compiles would not."""
    return [
        (
            [
                (x.opname, x.argrepr.replace("NULL + ", "").replace(" + NULL", ""))
                for x in dis.get_instructions(inner)
                if x.opname in _TELLING
            ],
            [repr(x) for x in inner.co_consts if isinstance(x, int | float | complex)],
            [x.positions for x in dis.get_instructions(inner) if x.opname == "RETURN_VALUE"],
            inner.co_names,
            inner.co_varnames,
        )
        for inner in list_code(code)
    ]


def _first_line(node: Definition) -> int:
    return min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))


def find_definition(f: FunctionType) -> Definition:
    code = f.__code__
    try:
        text = "".join(linecache.getlines(code.co_filename, f.__globals__))
        tree, compiled = _parse(text, code.co_filename)
    except SyntaxError:
        raise SourceError("its file has changed since it was loaded") from None
    if not text:
        raise SourceError("Python has not kept its source. Define it in a file or a notebook cell")
    place = code.co_name, code.co_firstlineno
    nodes = [
        x
        for x in ast.walk(tree)
        if isinstance(x, Definition) and (getattr(x, "name", "<lambda>"), _first_line(x)) == place
    ]
    twins = (x for x in compiled if (x.co_name, x.co_firstlineno) == place)
    is_rewritten = any(
        "@py" in name for x in list_code(code) for name in x.co_varnames
    )  # by pytest
    if not nodes or not (is_rewritten or _fingerprint(code) in map(_fingerprint, twins)):
        raise SourceError("its file has changed since it was loaded")
    return max(nodes, key=lambda node: _count_inside(node, code))


def _count_inside(node: Definition, code: CodeType) -> tuple[int, int]:
    """Of several lambdas on a line, it is the innermost that holds its instructions."""
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    spans = (((a, c), (b, d)) for a, b, c, d in code.co_positions() if None not in (a, b, c, d))
    return sum(first <= start and end <= last for start, end in spans), node.col_offset
