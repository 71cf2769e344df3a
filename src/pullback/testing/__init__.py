"""Checks for your own tests."""

from pullback._support.hints import names as _hints
from pullback.testing._closeness import assert_close
from pullback.testing._gradients import check_grads

__all__ = ["assert_close", "check_grads"]

_hints.hint_module(globals())
