"""Keeping Ctrl-C from striking where it would leave something half done, or be lost."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

# An alarm is how programs interrupt themselves after a time. Windows has none.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]

# A `__del__` that calls the object's `on_delete`, which must be a builtin or a partial of one.
# Python drops an exception that is raised in a finaliser, so Python code there could lose a Ctrl-C.
FINALIZER: Any = property(attrgetter("on_delete"))


@contextmanager
def defer_signals() -> Iterator[None]:
    """Python's handlers for those signals run when the block ends."""
    in_main = threading.current_thread() is threading.main_thread()  # no other runs handlers
    handlers = {number: signal.getsignal(number) for number in _SIGNALS if in_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)
