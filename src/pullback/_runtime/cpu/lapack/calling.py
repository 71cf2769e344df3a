"""Listing the copies and LAPACK calls for one matrix, to be run natively over a stack.

    def qr(job):
        a, packed, tau = job.arrays  # the inputs, then the results
        m, n = a.shape
        work = job.scratch((m, n))  # by columns, as LAPACK wants it
        job.copy(work, a)
        job.call("geqrf", m, n, work, m, tau, Workspace(n), job.scratch((), int32))
        job.copy(packed, work)

The steps are data, so the machine code is the same for all sizes. A recipe may set
`job.phase`, so that two threads can work on one matrix: see `Native`.
"""

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pullback._codegen.language import POINTER, Value, Variable, lesser, load, offset, select, store
from pullback._codegen.vectors import Lanes, load_columns
from pullback._ir.loop_ops import Invocation
from pullback._ir.sizes import ceiling
from pullback._loops import tuning
from pullback._loops.machine import Machine
from pullback._primitives.extern import check_lapack_count, choose_workspace
from pullback._runtime.cpu.native import FIRST, LAST, Address, Native
from pullback._support import dtypes
from pullback._support.dtypes import KIND, DType, int32, int64, uint8
from pullback._support.lapack import ONE_THREAD, find_address, thread_controls

_PREFIX = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}
_ALIGNMENT = 64
_STRIP = 16  # how many lines a transposition reads side by side

_LONG_STACK = 16  # matrices; from here on, threads take whole matrices, however large

_MAX_OPERANDS, _HEAD = 20, 4
_NUMBER, _CONSTANTS = -2, -1  # the homes of operands that are no `Matrix` of the recipe's

# For each kind of step, which is a key and which operands are pointers: its number and its code.
_Writers = dict[tuple[Hashable, tuple[bool, ...]], tuple[int, Callable[..., None]]]


class Matrix(NamedTuple):
    """One matrix, vector or number: of an input or a result, or in scratch memory."""

    home: int  # 0 is the scratch memory; the inputs and results follow
    start: int  # in bytes
    step: int  # the bytes from one element of the stack to the next
    dtype: DType
    shape: tuple[int, ...]
    leading: int  # the elements from one row to the next, or from one column if `by_columns`
    by_columns: bool

    @property
    def T(self) -> "Matrix":  # noqa: N802
        return self._replace(shape=self.shape[::-1], by_columns=not self.by_columns)

    def corner(self, *shape: int) -> "Matrix":
        """Its first rows and columns."""
        return self._replace(shape=shape)


class Workspace(NamedTuple):
    """Stands for two arguments, such as WORK and LWORK, whose size LAPACK is asked for."""

    minimum: int
    dtype: DType | None = None  # by default, that of the matrices


class Job:
    """The steps for one matrix. The first input is the stack, and gives the type."""

    def __init__(self, invocation: Invocation, machine: Machine) -> None:
        (shape, self.dtype), self.machine = invocation.inputs[0], machine
        self.name, self.is_complex = invocation.step.op.name, KIND[self.dtype] == "c"
        self.arrays: list[Matrix] = []
        for home, (whole, dtype) in enumerate((*invocation.inputs, *invocation.step.shape), 1):
            own = whole[len(shape) - 2 :]
            step = self._check_count(math.prod(own)) * dtype.itemsize
            self.arrays.append(Matrix(home, 0, step, dtype, own, math.prod(own[-1:]), False))
        small = max(math.prod(part.shape) for part in self.arrays) <= ONE_THREAD
        self.phase, self.is_shared = FIRST, False
        self._count, self._steps, self._constants = math.prod(shape[:-2]), list[int](), bytearray()
        self._writers: _Writers = {}
        self._condition: Matrix | None = None
        self._scratch_bytes = _ALIGNMENT  # every call gets a pointer to it, so it must exist
        serial = small or self._count >= _LONG_STACK  # whether the library keeps to one thread
        work = math.prod(shape[-2:]) * min(shape[-2:]) + tuning.BLOCK_WORK // 16  # of one matrix
        share = max(self._count // tuning.BLOCKS, ceiling(tuning.SERIAL_WORK, work))
        self._share = min(share, self._count) if serial else self._count
        get, set_ = (Address.of(None, x) for x in (thread_controls() if serial else (0, 0)))
        self._threads = self.scratch((), int32), set_
        self.run("lower threads", _lower_threads, self._threads[0], get, set_)
        self.phase = 0

    def scratch(self, shape: tuple[int, ...], dtype: DType | None = None) -> Matrix:
        """Memory for one matrix at a time, laid out by columns."""
        dtype, start = self.dtype if dtype is None else dtype, self._scratch_bytes
        size = self._check_count(math.prod(shape)) * dtype.itemsize
        self._scratch_bytes += (size // _ALIGNMENT + 1) * _ALIGNMENT
        return Matrix(0, start, 0, dtype, shape, math.prod(shape[:1]), True)

    def run(self, key: Hashable, write: Callable[..., None], *operands: Matrix | int) -> None:
        """A step in the kernel language. `write` gets a pointer for each part and an int64 for
        each integer, and may depend on nothing else but `key`.
        """
        assert len(operands) <= _MAX_OPERANDS
        kinds = tuple(isinstance(x, Matrix) for x in operands)
        number, _ = self._writers.setdefault((key, kinds), (len(self._writers), write))
        condition = self._condition.start if self._condition else 0
        self._steps += number, self.phase, condition, len(operands)
        for x in operands:
            self._steps += x[:3] if isinstance(x, Matrix) else (_NUMBER, x, 0)

    def _constant(self, value: float, dtype: DType) -> Matrix:
        start = len(self._constants)
        self._constants += np.array(value, dtype).tobytes().ljust(16, b"\0")
        return Matrix(_CONSTANTS, start, 0, dtype, (), 1, True)

    @contextmanager
    def when(self, flag: Matrix) -> Iterator[None]:
        """The steps inside only run if this int32 is not 0."""
        self._condition = flag
        yield
        self._condition = None

    def copy(self, target: Matrix, source: Matrix) -> None:
        """Copy between parts of one shape and type, whatever their layouts."""
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        if len(source.shape) < 2:
            lines, length, transposes = 1, math.prod(source.shape), False
        else:
            lines, length = source.shape[:: -1 if source.by_columns else 1]
            transposes = source.by_columns != target.by_columns
        write, dtype = _transpose if transposes else _copy, source.dtype
        operands = target, target.leading, source, source.leading, lines, length
        self.run((write.__name__, dtype.name), lambda *xs: write(dtype, *xs), *operands)

    def call(
        self, name: str, *arguments: Matrix | Workspace | int | float | str, real: bool = False
    ) -> None:
        """Call LAPACK or BLAS. `name` lacks the letter for the type, or with `real` for its parts.

        Everything goes by reference: a string as a character, an integer as an INTEGER, and a
        float as a constant of the matrices' type.
        """
        dtype = dtypes.real_of(self.dtype) if real else self.dtype
        address = Address.of(f"{_PREFIX[dtype]}{name}_", find_address(_PREFIX[dtype] + name))
        pointers = [
            x
            if isinstance(x, Matrix)
            else self._constant(ord(x), uint8)
            if isinstance(x, str)
            else self._constant(x, dtype if isinstance(x, float) else int32)
            for x in self._with_workspaces(address, arguments)
        ]
        # C ignores arguments that a function does not expect, so one piece of code calls them all.
        self.run(
            "call", _call, address, *pointers, *pointers[:1] * (_MAX_OPERANDS - 1 - len(pointers))
        )

    def _with_workspaces(self, address: int, arguments: tuple[Any, ...]) -> list[Any]:
        """The arguments, with memory and its size in place of each `Workspace`."""
        if not any(isinstance(x, Workspace) for x in arguments):
            return [self._check_count(x) if isinstance(x, int) else x for x in arguments]
        probes, answers = [], []
        for x in arguments:
            if isinstance(x, Workspace):  # a size of -1 only asks, and the answer comes in WORK(1)
                answers.append(np.zeros(1, self.dtype if x.dtype is None else x.dtype))
                probes += [answers[-1], np.array([-1], int32)]
            elif isinstance(x, int):
                probes.append(np.array([self._check_count(x)], int32))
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
                size = choose_workspace(self.name, answer.real[0], x.minimum)
                given += [self.scratch((size,), answer.dtype), size]
            else:
                given.append(x)
        return given

    def _check_count(self, count: int) -> int:
        return check_lapack_count(self.name, count)

    def native(self) -> Native:
        self.phase = LAST
        self.run("restore threads", _restore_threads, *self._threads)
        # The matrices of a stack take turns in the scratch memory, so all their steps are phase 0.
        shared, end = self.is_shared and self._count == 1, _HEAD + len(self._steps)
        constants = np.frombuffer(self._constants, int64).tolist()
        words = [self._count, self._share, shared, end, *self._steps, *constants]
        key = "lapack", len(self.arrays), *self._writers
        write, blocks = partial(_run_steps, self._writers), ceiling(self._count, self._share)
        return Native(key, words, self._scratch_bytes, write, [blocks], 1 + shared)


def _run_steps(
    writers: _Writers, arrays: list[Value], words: Value, scratch: Value, phase: Value, block: Value
) -> None:
    """A step in `words` is its writer, phase, condition and count of operands, and then each of
    those as a home, a start and a step. So code is made once for each kind of step.
    """
    kernel = words.kernel
    count, share, shared, end = (load(words, at, int64) for at in range(_HEAD))
    homes = [kernel.constant(0, POINTER), offset(words, end, int64), scratch, *arrays]
    bases, values = kernel.local(8 * len(homes)), kernel.local(8 * _MAX_OPERANDS)
    for number, home in enumerate(homes):
        store(bases, number, home.to(int64))
    for element in kernel.loop(
        block * share, select(phase.eq(0), lesser((block + 1) * share, count), 1)
    ):
        at = Variable(kernel.index(_HEAD))
        with kernel.forever():
            kernel.leave_if(at.get() >= end)
            step = offset(words, at.get(), int64)
            kind, its_phase, condition, length = (load(step, word, int64) for word in range(4))
            at.set(at.get() + 4 + 3 * length)
            wanted = condition.eq(0) | load(offset(scratch, condition, uint8), 0, int32).ne(0)
            with kernel.when(
                phase.eq(select(its_phase < 0, its_phase, its_phase * shared)) & wanted
            ):
                for i in kernel.loop(0, length):
                    which, start, stride = (load(step, 4 + 3 * i + j, int64) for j in range(3))
                    store(values, i, load(bases, which - _NUMBER, int64) + start + element * stride)
                for (_, kinds), (number, write) in writers.items():
                    with kernel.when(kind.eq(number)):
                        write(
                            *(load(values, i, POINTER if x else int64) for i, x in enumerate(kinds))
                        )


def _call(function: Value, *pointers: Value) -> None:
    function.kernel.call(function, None, *pointers)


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
    kernel, side = target.kernel, 32 // dtype.itemsize
    word = {4: dtypes.float32, 8: dtypes.float64}.get(dtype.itemsize)  # that holds an element
    for first in kernel.loop(0, lines, _STRIP):
        whole = select(first + _STRIP <= lines, length & -side, 0) if word else 0
        for j in kernel.loop(0, whole, side):
            for i in kernel.loop(first, first + _STRIP, side):
                rows = [offset(source, (i + at) * source_leading + j, dtype) for at in range(side)]
                for at, column in enumerate(load_columns(rows, word, Lanes(side))):  # type: ignore[arg-type]
                    store(target, (j + at) * target_leading + i, column)
        for j in kernel.loop(whole, length):
            for i in kernel.loop(first, lesser(first + _STRIP, lines)):
                _move(dtype, target, j * target_leading + i, source, i * source_leading + j)
