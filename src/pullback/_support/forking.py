"""Fork safety: a child must not inherit work that another thread has half done.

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
    # Hooks run in reverse order of registration, so this lock is taken before any that its holder
    # may still need.
    if sys.platform != "win32":
        os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)


def _hold() -> None:
    """Acquire every lock. Threads take them in any order, so never block while holding one."""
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
    """Wait for other threads' imports, whose module locks the child would inherit."""
    importing, done = getattr(sys.modules["_frozen_importlib"], "_module_locks", {}), set[str]()
    while names := {name for name in list(importing) if name.startswith(_LOADED_LATE)} - done:
        done |= names
        for name in sorted(names):
            with suppress(ImportError):
                importlib.import_module(name)
