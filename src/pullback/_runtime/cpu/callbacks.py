"""Extern calls that have no native version: the plan calls back into Python."""

import ctypes
import itertools
import math
import threading
import weakref

import numpy as np

from pullback._ir.loop_ops import Invocation
from pullback._ir.node import Type
from pullback._support.dtypes import Array


class _Raised(threading.local):
    error: BaseException | None = None


_raised = _Raised()
_invocations: weakref.WeakValueDictionary[int, Invocation] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(invocation: Invocation) -> list[int]:
    """A C function and its first argument. The second is the call's dynamic arguments."""
    _invocations[number := next(_numbers)] = invocation
    return [ctypes.cast(_callback, ctypes.c_void_p).value or 0, number]


def take_error() -> BaseException:
    """The exception behind the status HOST_FAILED."""
    error, _raised.error = _raised.error, None
    return error or KeyboardInterrupt()  # only a signal can get past the handler below


def _array_at(address: int, type_: Type) -> Array:
    size = math.prod(type_[0]) * type_[1].itemsize
    return np.ndarray(*type_, memoryview((ctypes.c_char * size).from_address(address)))


def _run_in_python(number: int, dynamics: "ctypes._Pointer[ctypes.c_int64]") -> None:
    try:
        invocation = _invocations[number]
        step, count = invocation.step, len(invocation.inputs)
        arrays = [
            _array_at(dynamics[at], type_)
            for at, type_ in enumerate((*invocation.inputs, *step.shape), 2)
        ]
        with np.errstate(all="ignore"):
            for target, value in zip(
                arrays[count:], step.op.numpy(step)(*arrays[:count]), strict=True
            ):
                target[...] = value
        ctypes.c_int64.from_address(dynamics[0]).value = 0
    except BaseException as error:
        _raised.error = error.with_traceback(None)  # its frames hold views of the workspace


_callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))(_run_in_python)
