"""What made a symbolic size. Errors show that in place of its formula, which only we can read."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pullback._ir.source import here, is_in_package

MAX_EXPRESSION = 48  # characters; a longer one is shown by the name of its operation


class _Display(threading.local):
    formulas = False


display = _Display()


@contextmanager
def showing_formulas() -> Iterator[None]:
    """In this block, sizes print as formulas in short names, as programs and specs need."""
    before, display.formulas = display.formulas, True
    try:
        yield
    finally:
        display.formulas = before


def format_formula(size: object) -> str:
    with showing_formulas():
        return str(size)


def locate(what: str) -> str:
    """`what`, at the user's line."""
    source = here()
    return f"{what} at {os.path.basename(source.code.co_filename)}:{source.line}"


def describe_operation() -> str:
    """The expression of the user's that is running, or else the function that it called."""
    if 0 < len(expression := here().expression) <= MAX_EXPRESSION:
        return locate(expression)
    frame: Any = sys._getframe(1)
    name = ""
    while frame and is_in_package(code := frame.f_code):
        name = name if "<" in code.co_qualname else code.co_name  # not a decorator's wrapper
        frame = frame.f_back
    return locate("indexing" if name.strip("_") in ("getitem", "setitem") else name)
