"""Detecting user code that could behave differently with symbolic sizes than with ints."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from pullback._ir.source import is_users_code
from pullback._tensor.provenance import is_users_module
from pullback._tensor.symint import SizeGuards


@contextmanager
def monitor_users_code(guards: SizeGuards) -> Iterator[None]:
    """Pin the sizes if user code catches an error, since only some sizes may raise it."""

    def on_event(frame: FrameType, event: str, detail: Any) -> Any:
        is_error = event == "exception" and issubclass(detail[0], Exception)
        if is_error and not issubclass(detail[0], StopIteration):
            guards.pinned = True
        return on_event

    def enter(frame: FrameType, event: str, detail: Any) -> Any:
        """Another library's code counts if the user called it, and not if pullback did."""
        if not is_users_code(code := frame.f_code):
            return None
        if code not in is_own:
            is_own[code] = is_users_module(frame.f_globals)
        if not (is_own[code] or (frame.f_back and frame.f_back.f_trace is on_event)):
            return None
        ran[code], frame.f_trace_lines = frame.f_globals, False
        return on_event

    is_own: dict[CodeType, bool] = {}
    ran: dict[CodeType, dict[str, Any]] = {}
    outer, was_pinned = sys.gettrace(), guards.pinned
    sys.settrace(enter)
    try:
        yield
    except Exception:
        guards.pinned = was_pinned  # it was not caught, and a trace with ints will tell more
        raise
    finally:
        sys.settrace(outer)
    guards.is_inspected = any(map(_can_inspect, ran, ran.values()))


def _can_inspect(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Only `type`, `id` and `is` tell a symbolic size from an int."""
    for before, this in pairwise(dis.get_instructions(code)):
        if this.opname == "LOAD_GLOBAL":
            value = namespace.get(this.argval, {"type": type, "id": id}.get(this.argval))
            if value is type or value is id:
                return True
        elif this.opname == "IS_OP" and before.argrepr not in ("None", "True", "False"):
            return True
    return False
