"""Holding Ctrl-C back while Python does something that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# An alarm is how programs interrupt themselves after a time. Windows has none.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]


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
