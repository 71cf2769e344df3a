"""Keeping a forked child from inheriting work that another thread has half done.

That thread does not exist in the child, so a lock that it held would never be released there.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_LOADED_LATE = ("pullback", "llvmlite", "scipy", "opt_einsum")
_locks: list[Any] = []


class _Held(threading.local):
    locks: tuple[Any, ...] = ()


_held = _Held()


def before_fork(action: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=action)


def after_fork(action: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def around_fork(lock: Any) -> None:
    """Hold a reentrant `lock` across each fork."""
    _locks.append(lock)
    # The latest hook runs first, and so before any that locks what this lock's holder needs.
    if sys.platform != "win32":
        os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)


def _hold() -> None:
    """Threads take the locks in any order, so this never waits while it holds one."""
    while len(_held.locks) < len(_locks):
        _release()
        _finish_imports()
        for lock in _locks:
            if not lock.acquire(blocking=False):
                _release()
                with lock:
                    break
            _held.locks += (lock,)


def _release() -> None:
    locks, _held.locks = _held.locks, ()
    for lock in locks:
        lock.release()


def _finish_imports() -> None:
    """Python locks a module while it is imported, and importing it too waits for that."""
    importing, done = getattr(sys.modules["_frozen_importlib"], "_module_locks", {}), set[str]()
    while names := {name for name in list(importing) if name.startswith(_LOADED_LATE)} - done:
        done |= names
        for name in sorted(names):
            with suppress(ImportError):
                importlib.import_module(name)
