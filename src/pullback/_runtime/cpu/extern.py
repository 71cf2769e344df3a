"""Calling a routine from a plan: natively, or else back into Python."""

import ctypes
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pullback._codegen.cpu.calls import Call
from pullback._codegen.cpu.custom_kernel import use_of
from pullback._codegen.language import NAME, POINTER, Kernel, Value, load, store
from pullback._codegen.spec import SCRATCH, STATUS, Place
from pullback._ir.node import Params, Step, Type
from pullback._ir.sizes import Shape, defer
from pullback._loops.ir import Invocation, Nest, routine_of
from pullback._runtime.cpu.jit import MachineCode, code_for
from pullback._runtime.cpu.vm import PYTHON_RAISED
from pullback._support.dtypes import Array, int64


class Native(NamedTuple):
    """A routine in the kernel language.

    `write(arrays, facts, scratch, phase)` gets pointers to the contiguous inputs, which it must not
    change, and then the results. Its code may depend on nothing but `key`, whose repr names it
    on disk: sizes, and the addresses of C functions, are `facts`, to which it gets a pointer.

    It is called with phase 0. If it has pairs of phases, it is then called with 1 and 2, perhaps at
    once on two `threads`, then with 3 and 4, and so on, and last with one more.
    """

    key: Hashable
    facts: Sequence[int]
    scratch_bytes: int
    write: Callable[[list[Value], Value, Value, Value], None]
    threads: int = 1


def native_version(invocation: Invocation) -> Native | None:
    from pullback._runtime.cpu.lapack import native  # it builds on this module

    return native(invocation)


def phases(nest: Nest) -> list[tuple[int, int]]:
    """For each turn of a routine, its first phase and how many run side by side."""
    from pullback._runtime.cpu.lapack import pairs_of_phases

    pairs = pairs_of_phases(nest.of_kind("routine")[0].detail.step)
    return [(0, 1), *((1 + 2 * at, 2) for at in range(pairs)), *[(1 + 2 * pairs, 1)] * (pairs > 0)]


class Prepared:
    """A routine at known sizes, which also decide whether it is native. It must stay alive."""

    def __init__(self, step: Step, params: Params, inputs: Shape, results: Shape) -> None:
        invocation = Invocation(step._replace(params=params, shape=results), inputs)
        empty = any(0 in shape for shape, _ in (*inputs, *results))
        self.native = None if empty else native_version(invocation)
        self._invocation, self._arrays = invocation, len(inputs) + len(results)
        self.key = self.native.key if self.native else ("python", self._arrays)
        self._code: MachineCode | None = None
        if self.native is None:
            _invocations[number := next(_numbers)] = invocation
        self._facts = np.array(
            self.native.facts if self.native else [_CALLBACK_ADDRESS, number], int64
        )

    def facts(self) -> int:
        return self._facts.ctypes.data

    def scratch_bytes(self) -> int:
        return self.native.scratch_bytes if self.native else 0

    def threads(self, most: int) -> int:
        return min(most, self.native.threads) if self.native else 1

    def address(self) -> int:
        self._code = self._code or code_for(self.key, self.kernel)
        return self._code.address

    def kernel(self) -> Kernel:
        kernel = Kernel(NAME, [POINTER, POINTER])
        places, facts = kernel.parameters[0], load(kernel.parameters[1], 0, POINTER)
        phase = load(places, 2 + self._arrays, int64)
        if self.native:
            scratch, *arrays = (load(places, 1 + i, POINTER) for i in range(1 + self._arrays))
            self.native.write(arrays, facts, scratch, phase)
        else:
            with kernel.when(phase.eq(0)):
                status = load(places, 0, POINTER)
                store(status, 0, kernel.index(PYTHON_RAISED))  # until Python says otherwise
                kernel.call(load(facts, 0, int64), None, load(facts, 1, int64), places)
        return kernel


def is_routine(nest: Nest) -> bool:
    """A user's kernel is one to the compiler, but here it is a kernel like any other."""
    return bool(nest.of_kind("routine")) and not use_of(nest)


def routine_call(nest: Nest) -> Call:
    step, inputs, buffers = routine_of(nest)
    places = [Place(STATUS), Place(SCRATCH), *map(Place, buffers)]
    prepared = defer(Prepared, step, step.params, inputs, step.shape)
    facts, scratch = (defer(f, prepared) for f in (Prepared.facts, Prepared.scratch_bytes))
    return Call(prepared, partial(Prepared.kernel, prepared), places, [facts], scratch)


class _Raised(threading.local):
    error: BaseException | None = None


_raised = _Raised()
_invocations: weakref.WeakValueDictionary[int, Invocation] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def take_error() -> BaseException:
    """The exception behind the status PYTHON_RAISED."""
    error, _raised.error = _raised.error, None
    return error or KeyboardInterrupt()  # only a signal can get past the handler below


def _array_at(address: int, type_: Type) -> Array:
    size = math.prod(type_[0]) * type_[1].itemsize
    return np.ndarray(*type_, memoryview((ctypes.c_char * size).from_address(address)))


def _run_in_python(number: int, places: "ctypes._Pointer[ctypes.c_int64]") -> None:
    try:
        invocation = _invocations[number]
        step, count = invocation.step, len(invocation.inputs)
        arrays = [
            _array_at(places[at], type_)
            for at, type_ in enumerate((*invocation.inputs, *step.shape), 2)
        ]
        with np.errstate(all="ignore"):
            for target, value in zip(
                arrays[count:], step.op.numpy(step)(*arrays[:count]), strict=True
            ):
                target[...] = value
        ctypes.c_int64.from_address(places[0]).value = 0
    except BaseException as error:
        _raised.error = error.with_traceback(None)  # its frames hold views of the workspace


_callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))(_run_in_python)
_CALLBACK_ADDRESS = ctypes.cast(_callback, ctypes.c_void_p).value or 0
