"""The native function that runs a whole plan.

A plan is a table of int64, so that new sizes need new numbers and no new machine code. The table
starts with a word that says whether to release the GIL, and the position of the first instruction
to run. Each instruction starts with its code and its length:

    CALL    a call
    LAUNCH  threads, blocks, calls...
    JUMP    where to, fuel
    UNLESS  where to, register, offset (of a bool)
    TICK    what the profiler is told
    STOP

A call is its length, the kernel's address, a count of places, the places, and the facts. A place
is a register, an offset, and what is added for each block, for each thread, and in the last block.

The frame is the start of the workspace: the words below, and then the registers. Those hold 0,
the workspace's address, and the address of each array that Python passed.
"""

from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Value,
    Variable,
    atomic,
    load,
    offset,
    store,
)
from pullback._runtime.cpu import pool
from pullback._runtime.cpu.pool import c_call
from pullback._support.dtypes import bool_, int32, int64, uint8

STOP, CALL, LAUNCH, JUMP, UNLESS, TICK = range(6)
FAILED_CHECK, BAD_INDEX, STOPPED_AT, REGISTERS = range(4)  # the frame; the first two are STATUS
RELEASES_GIL, START, HEADER = range(3)  # the table's first words, and their number
PYTHON_RAISED = -1  # the status, in place of the number of a failed check
ZERO, WORKSPACE, ARRAYS = range(3)  # the registers
CALL_HEAD, PLACE_WORDS, MAX_PLACES = 3, 5, 512
FUEL = 1 << 27  # the work after which a loop looks for Ctrl-C: some milliseconds
DATA_POINTER = object.__basicsize__  # where a NumPy array keeps it, by NumPy's C interface


def _call(call: Value, frame: Value, *multipliers: Value) -> None:
    kernel = call.kernel
    count, places = load(call, 2, int64), kernel.local(8 * MAX_PLACES)
    for number in kernel.loop(0, count):
        place = offset(call, CALL_HEAD + number * PLACE_WORDS, int64)
        value = load(frame, REGISTERS + load(place, 0, int64), int64) + load(place, 1, int64)
        for word, multiplier in enumerate(multipliers, 2):
            value += load(place, word, int64) * multiplier
        store(places, number, value)
    kernel.call(
        load(call, 1, int64), None, places, offset(call, CALL_HEAD + count * PLACE_WORDS, int64)
    )


def run_block(launch: Value, frame: Value, block: Value, thread: Value) -> None:
    kernel = launch.kernel
    at, is_last = Variable(kernel.index(4)), (block + 1).eq(load(launch, 3, int64)).to(int64)
    with kernel.forever():
        kernel.leave_if((here := at.get()) >= load(launch, 1, int64))
        _call(offset(launch, here, int64), frame, block, thread, is_last)
        at.set(here + load(launch, here, int64))


def _launch(state: Value, launch: Value, frame: Value) -> None:
    kernel = state.kernel
    threads, blocks = load(launch, 2, int64), load(launch, 3, int64)
    shares = Variable(threads > 1)
    with kernel.when(shares.get()):
        shares.set(atomic("xchg", state, pool.BUSY, 1).eq(0))  # another thread may have the pool
    with kernel.when(shares.get()):
        pool.share(state, launch, frame, blocks, threads, run_block)
    with kernel.when(~shares.get()):
        for block in kernel.loop(0, blocks):
            run_block(launch, frame, block, kernel.index(0))


def _data(array: Value) -> Value:
    return load(offset(array, DATA_POINTER, uint8), 0, POINTER)


def driver() -> Kernel:
    """A builtin of Python's METH_FASTCALL kind: `run(table, workspace, *arrays)`.

    It returns the number of the index check that failed, or 0. Its `self` is the shared state.
    """
    kernel = Kernel(NAME, [POINTER, POINTER, int64], POINTER)
    shared, args, count = kernel.parameters
    state, table, frame = (
        _data(shared),
        _data(load(args, 0, POINTER)),
        _data(load(args, 1, POINTER)),
    )
    store(frame, FAILED_CHECK, kernel.index(0))
    store(frame, REGISTERS + ZERO, kernel.index(0))
    for number in kernel.loop(WORKSPACE, count):
        store(frame, REGISTERS + number, _data(load(args, number, POINTER)))
    releases, thread = load(table, RELEASES_GIL, int64).ne(0), Variable(kernel.constant(0, POINTER))
    with kernel.when(releases):
        thread.set(c_call(state, "PyEval_SaveThread", POINTER))
    counter, fuel = Variable(load(table, START, int64)), Variable(kernel.index(FUEL))
    with kernel.forever():
        instruction = offset(table, at := counter.get(), int64)
        code = load(instruction, 0, int64)
        kernel.leave_if(load(frame, FAILED_CHECK, int64).ne(0))
        store(frame, STOPPED_AT, at)
        kernel.leave_if(code.eq(STOP))
        counter.set(at + load(instruction, 1, int64))
        with kernel.when(code.eq(CALL)):
            _call(offset(instruction, 2, int64), frame)
        with kernel.when(code.eq(LAUNCH)):
            _launch(state, instruction, frame)
        with kernel.when(code.eq(UNLESS)):
            base = load(frame, REGISTERS + load(instruction, 3, int64), POINTER)
            with kernel.when(~load(base, load(instruction, 4, int64), bool_)):
                counter.set(load(instruction, 2, int64))
        with kernel.when(code.eq(TICK)):
            _tick(state, thread, load(instruction, 2, int64))
        with kernel.when(code.eq(JUMP)):
            counter.set(load(instruction, 2, int64))
            fuel.set(fuel.get() - load(instruction, 3, int64))
            with kernel.when(fuel.get() < 0):
                fuel.set(FUEL)
                _answer_signals(state, thread)
    with kernel.when(releases):
        c_call(state, "PyEval_RestoreThread", None, thread.get())
    kernel.give(c_call(state, "PyLong_FromLongLong", POINTER, load(frame, FAILED_CHECK, int64)))
    return kernel


def worker() -> Kernel:
    return pool.worker(run_block)


def _tick(state: Value, thread: Variable, what: Value) -> None:
    """Not through ctypes, which would swallow the Ctrl-C that Python raises in there."""
    kernel, tick = state.kernel, load(state, pool.FUNCTIONS.index("tick"), POINTER)
    c_call(state, "PyEval_RestoreThread", None, thread.get())
    number = c_call(state, "PyLong_FromLongLong", POINTER, what)
    result = c_call(state, "PyObject_CallOneArg", int64, tick, number)
    for reference in (number, result):
        c_call(state, "Py_DecRef", None, reference)
    with kernel.when(result.eq(0)):
        kernel.give(kernel.constant(0, POINTER))
    thread.set(c_call(state, "PyEval_SaveThread", POINTER))


def _answer_signals(state: Value, thread: Variable) -> None:
    kernel = state.kernel
    c_call(state, "PyEval_RestoreThread", None, thread.get())
    with kernel.when(c_call(state, "PyErr_CheckSignals", int32).ne(0)):
        kernel.give(kernel.constant(0, POINTER))
    thread.set(c_call(state, "PyEval_SaveThread", POINTER))
