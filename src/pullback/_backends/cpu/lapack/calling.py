"""Listing the copies and LAPACK calls for one matrix, to be run natively over a stack.

    def qr(job):
        a, packed, tau = job.arrays  # the inputs, then the results
        m, n = a.shape
        work = job.scratch((m, n))  # by columns, as LAPACK wants it
        job.copy(work, a)
        job.call("geqrf", m, n, work, m, tau, Workspace(), job.scratch((), int32))
        job.copy(packed, work)

Every integer becomes a fact, so the machine code is the same for all sizes. A recipe may set
`job.phase`, so that two threads can work on one matrix: see `Native`.
"""

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from pullback._backends.cpu.lapack import library
from pullback._backends.cpu.routines import Native
from pullback._compiler.nest import Invocation
from pullback._graph import dtypes
from pullback._graph.dtypes import KIND, DType, int32, uint8
from pullback._kernel.language import Value, lesser, load, offset, store

_PREFIX = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}
_MOST = 2**31 - 1  # SciPy's LAPACK counts in 32-bit integers
_ALIGNMENT = 64
_ONE_THREAD = 200 * 200  # elements; up to here, OpenBLAS's threads cost more than they save
_STRIP = 16  # how many lines a transposition reads side by side

_Place = tuple[int | None, int]  # an operand's home, or None for an integer, and its first fact


class Part(NamedTuple):
    """One matrix, vector or number: of an input or a result, or in scratch memory."""

    home: int  # 0 is the scratch memory; the inputs and results follow
    start: int  # in bytes
    step: int  # the bytes from one element of the stack to the next
    dtype: DType
    shape: tuple[int, ...]
    leading: int  # the elements from one row to the next, or from one column if `by_columns`
    by_columns: bool

    @property
    def T(self) -> "Part":  # noqa: N802
        return self._replace(shape=self.shape[::-1], by_columns=not self.by_columns)

    def corner(self, *shape: int) -> "Part":
        """Its first rows and columns."""
        return self._replace(shape=shape)


class Workspace(NamedTuple):
    """Stands for two arguments, such as WORK and LWORK, whose size LAPACK is asked for."""

    dtype: DType | None = None  # by default, that of the matrices


class Job:
    """The steps for one matrix. The first input is the stack, and gives the type."""

    def __init__(self, invocation: Invocation) -> None:
        shape, self.dtype = invocation.inputs[0]
        self.name, self.is_complex = invocation.step.op.name, KIND[self.dtype] == "c"
        self.arrays: list[Part] = []
        for home, (whole, dtype) in enumerate((*invocation.inputs, *invocation.step.shape), 1):
            own = whole[len(shape) - 2 :]
            step = self._counted(math.prod(own)) * dtype.itemsize
            self.arrays.append(Part(home, 0, step, dtype, own, math.prod(own[-1:]), False))
        small = max(math.prod(part.shape) for part in self.arrays) <= _ONE_THREAD
        self.is_small, self.phase, self.is_shared = small, 0, False
        self._facts = [math.prod(shape[:-2])]
        self._steps: list[tuple[Hashable, int, Callable[..., None], list[_Place]]] = []
        self._condition: Part | None = None
        self._scratch_bytes = _ALIGNMENT  # every routine gets a pointer to it, so it must exist
        get, set_ = library.thread_controls() if small else (0, 0)
        self._threads = self.scratch((), int32), set_
        self.run("lower threads", _lower_threads, self._threads[0], get, set_)

    def scratch(self, shape: tuple[int, ...], dtype: DType | None = None) -> Part:
        """Memory for one matrix at a time, laid out by columns."""
        dtype, start = self.dtype if dtype is None else dtype, self._scratch_bytes
        size = self._counted(math.prod(shape)) * dtype.itemsize
        self._scratch_bytes += (size // _ALIGNMENT + 1) * _ALIGNMENT
        return Part(0, start, 0, dtype, shape, math.prod(shape[:1]), True)

    def run(self, key: Hashable, write: Callable[..., None], *operands: Part | int) -> None:
        """A step in the kernel language. `write` gets a pointer for each part and an int64 for
        each integer, and may depend on nothing else but `key`.
        """
        if self._condition:
            key, write = ("if", key), partial(_conditional, write)
            operands = self._condition, *operands
        places: list[_Place] = []
        for x in operands:
            places.append((x.home if isinstance(x, Part) else None, len(self._facts)))
            self._facts += (x.start, x.step) if isinstance(x, Part) else (x,)
        self._steps.append((key, self.phase, write, places))

    @contextmanager
    def when(self, flag: Part) -> Iterator[None]:
        """The steps inside only run if this int32 is not 0."""
        self._condition = flag
        yield
        self._condition = None

    def copy(self, target: Part, source: Part) -> None:
        """Copy between parts of one shape and type, whatever their layouts."""
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        if len(source.shape) < 2:
            lines, length, turned = 1, math.prod(source.shape), False
        else:
            lines, length = source.shape[:: -1 if source.by_columns else 1]
            turned = source.by_columns != target.by_columns
        write, dtype = _transpose if turned else _copy, source.dtype
        operands = target, target.leading, source, source.leading, lines, length
        self.run((write.__name__, dtype.name), lambda *xs: write(dtype, *xs), *operands)

    def call(
        self, name: str, *arguments: Part | Workspace | int | float | str, real: bool = False
    ) -> None:
        """Call LAPACK or BLAS. `name` lacks the letter for the type, or with `real` for its parts.

        Everything goes by reference: a string as a character, an integer as an INTEGER, and a
        float as a constant of the matrices' type.
        """
        dtype = dtypes.real_of(self.dtype) if real else self.dtype
        address = library.address(_PREFIX[dtype] + name)
        given = self._with_workspaces(address, arguments)
        kinds = tuple(x if isinstance(x, str | float) else isinstance(x, Part) for x in given)

        def write(function: Value, *operands: Value) -> None:
            kernel, rest, pointers = function.kernel, iter(operands), []
            for kind in kinds:
                if isinstance(kind, str):
                    pointers.append(kernel.table([ord(kind), 0], uint8))
                elif isinstance(kind, float):
                    pointers.append(kernel.table([kind], dtype))
                elif kind:
                    pointers.append(next(rest))
                else:
                    pointers.append(kernel.local(int32.itemsize))
                    store(pointers[-1], 0, next(rest).to(int32))
            kernel.call(function, None, *pointers)

        variables = (x for x in given if isinstance(x, Part | int))
        self.run(("call", dtype.name, *map(repr, kinds)), write, address, *variables)

    def _with_workspaces(self, address: int, arguments: tuple[Any, ...]) -> list[Any]:
        """The arguments, with memory and its size in place of each `Workspace`."""
        if not any(isinstance(x, Workspace) for x in arguments):
            return [self._counted(x) if isinstance(x, int) else x for x in arguments]
        probes, answers = [], []
        for x in arguments:
            if isinstance(x, Workspace):  # a size of -1 only asks, and the answer comes in WORK(1)
                answers.append(np.zeros(1, self.dtype if x.dtype is None else x.dtype))
                probes += [answers[-1], np.array([-1], int32)]
            elif isinstance(x, int):
                probes.append(np.array([self._counted(x)], int32))
            elif isinstance(x, str):
                probes.append(np.array([ord(x), 0], uint8))
            else:
                probes.append(np.full(8, x if isinstance(x, float) else 0, self.dtype))
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(probes))(address)
        function(*(probe.ctypes.data for probe in probes))
        given: list[Any] = []
        for x in arguments:
            if isinstance(x, Workspace):
                answer = answers.pop(0)
                wanted = answer.real[0]
                if wanted.dtype == dtypes.float32 and wanted >= 2**24:  # it may be rounded down
                    wanted = np.nextafter(wanted, np.inf)
                size = self._counted(int(wanted) if wanted >= 0 else _MOST + 1) or 1
                given += [self.scratch((size,), answer.dtype), size]
            else:
                given.append(x)
        return given

    def _counted(self, count: int) -> int:
        if count > _MOST:
            raise ValueError(
                f"{self.name}: the matrix is too large: it needs an array of {count} elements, "
                f"and LAPACK counts to {_MOST}"
            )
        return count

    def native(self) -> Native:
        self.run("restore threads", _restore_threads, *self._threads)
        steps = self._steps

        def write(arrays: list[Value], facts: list[Value], scratch: Value, phase: Value) -> None:
            homes = [scratch, *arrays]

            def operand(element: Value, home: int | None, at: int) -> Value:
                if home is None:
                    return facts[at]
                return offset(homes[home], facts[at] + element * facts[at + 1], uint8)

            for element in scratch.kernel.loop(0, facts[0]):
                for number, group in groupby(steps, itemgetter(1)):
                    with phase.kernel.when(phase.eq(number * facts[-1])):
                        for *_, step, places in group:
                            step(*(operand(element, *place) for place in places))

        key = "lapack", len(self.arrays), *((*step[:2], *step[3]) for step in steps)
        # The matrices of a stack take turns in the scratch memory, so all their steps are phase 0.
        shared = self.is_shared and self._facts[0] == 1
        return Native(key, [*self._facts, shared], self._scratch_bytes, write, 1 + shared)


def _conditional(write: Callable[..., None], flag: Value, *operands: Value) -> None:
    with flag.kernel.when(load(flag, 0, int32).ne(0)):
        write(*operands)


def _lower_threads(before: Value, get: Value, set_: Value) -> None:
    """Unless `get` is 0. The count is the process's, so only whoever lowered it puts it back."""
    store(before, 0, one := get.kernel.constant(1, int32))
    with get.kernel.when(get.ne(0)):
        store(before, 0, count := get.kernel.call(get, int32))
        with get.kernel.when(count > 1):
            get.kernel.call(set_, None, one)


def _restore_threads(before: Value, set_: Value) -> None:
    with set_.kernel.when((count := load(before, 0, int32)) > 1):
        set_.kernel.call(set_, None, count)


def _move(dtype: DType, target: Value, to: Value, source: Value, at: Value) -> None:
    lanes = 2 if KIND[dtype] == "c" else 1
    store(target, to * lanes, load(source, at * lanes, dtypes.real_of(dtype), lanes))


def _copy(dtype: DType, *operands: Value) -> None:
    target, target_leading, source, source_leading, lines, length = operands
    for i in target.kernel.loop(0, lines):
        for j in target.kernel.loop(0, length):
            _move(dtype, target, i * target_leading + j, source, i * source_leading + j)


def _transpose(dtype: DType, *operands: Value) -> None:
    target, target_leading, source, source_leading, lines, length = operands
    kernel = target.kernel
    for first in kernel.loop(0, lines, _STRIP):
        for j in kernel.loop(0, length):
            for i in kernel.loop(first, lesser(first + _STRIP, lines)):
                _move(dtype, target, j * target_leading + i, source, i * source_leading + j)
