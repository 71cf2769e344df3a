"""The VM: the native function that runs an execution plan. It knows nothing of Python.

A plan is a table of int64, so that new sizes need new numbers and no new machine code. Each
instruction starts with its code and its length:

    CALL    a call
    LAUNCH  threads, blocks, the blocks along the grid's second and third sides, calls...
    JUMP    where to, fuel
    UNLESS  where to, register, offset (of a bool)
    NEXT    where to at the end, register, offset (of a counter), count, 0 to start or 1 to go on
    FETCH   where in the table, register, offset (of an integer), a factor, an addend
    COMPUTE where in the table, an operation on sizes, its two operands
    TICK    what the profiler is told
    STOP

A call is its length, the kernel's address, a count of dynamic arguments, those, and the constant
arguments. A dynamic argument is a register and an offset. In a launch it also has what is added for
each thread and for each block along the three sides, and the greatest offset.

FETCH and COMPUTE fill in the words that follow a loop's counter or its data, so a table that has
them is copied for each run.

The frame is the start of the workspace: the words below, and then the registers. Those hold 0,
the workspace's address, and the address of each array that the host passed.
"""

from functools import partial

from pullback._codegen.formulas import OPERATIONS, apply_operation
from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Value,
    Variable,
    atomic,
    lesser,
    load,
    offset,
    store,
)
from pullback._codegen.status import FAILED_CHECK, FUEL_LEFT, RESUMING, STATUS_SIZE, SUSPENDED
from pullback._loops import tuning
from pullback._runtime.cpu import pool
from pullback._support.dtypes import bool_, int64, uint8

STOP, CALL, LAUNCH, JUMP, UNLESS, TICK, NEXT, FETCH, COMPUTE = range(9)
POSITION, REGISTERS = STATUS_SIZE, STATUS_SIZE + 1  # the frame starts with the status
HOST_FAILED = -1  # the status, in place of the number of a failed check
ZERO, WORKSPACE, ARRAYS = range(3)  # the registers
CALL_HEAD, LAUNCH_HEAD, MAX_DYNAMICS = 3, 6, 1024
NO_LIMIT = (1 << 63) - 1


def _call(most: int, call: Value, frame: Value, *multipliers: Value) -> None:
    kernel, width = call.kernel, 3 + len(multipliers) if multipliers else 2
    count, values = load(call, 2, int64), kernel.local(8 * most)
    for number in kernel.loop(0, count):
        words = offset(call, CALL_HEAD + number * width, int64)
        value = load(words, 1, int64)
        for at, multiplier in enumerate(multipliers, 2):
            value += load(words, at, int64) * multiplier
        value = lesser(value, load(words, width - 1, int64)) if multipliers else value
        store(values, number, load(frame, REGISTERS + load(words, 0, int64), int64) + value)
    kernel.call(load(call, 1, int64), None, values, offset(call, CALL_HEAD + count * width, int64))


def _run_block(most: int, launch: Value, frame: Value, block: Value, thread: Value) -> None:
    kernel, (second, third) = launch.kernel, (load(launch, word, int64) for word in (4, 5))
    coordinates = [Variable(block), Variable(kernel.index(0)), Variable(kernel.index(0))]
    with kernel.when(second * third > 1):
        row = block // third
        for variable, x in zip(
            coordinates, (row // second, row % second, block % third), strict=True
        ):
            variable.set(x)
    at = Variable(kernel.index(LAUNCH_HEAD))
    with kernel.forever():
        kernel.leave_if((here := at.get()) >= load(launch, 1, int64))
        _call(most, offset(launch, here, int64), frame, thread, *(x.get() for x in coordinates))
        at.set(here + load(launch, here, int64))


def _launch(state: Value | None, launch: Value, frame: Value, run: pool.RunBlock) -> None:
    kernel = launch.kernel
    threads, blocks = load(launch, 2, int64), load(launch, 3, int64)
    shares = Variable(kernel.constant(False, bool_))
    if state is not None:
        with kernel.when((threads > 1) & state.to(int64).ne(0)):
            shares.set(atomic("xchg", state, pool.BUSY, 1).eq(0))  # another thread may have it
        with kernel.when(shares.get()):
            pool.share(state, launch, frame, blocks, threads, run)
    with kernel.when(~shares.get()):
        for block in kernel.loop(0, blocks):
            run(launch, frame, block, kernel.index(0))


def _control(
    code: Value, instruction: Value, table: Value, frame: Value, counter: Variable
) -> None:
    kernel = code.kernel

    def word(at: int) -> Value:
        return load(instruction, at, int64)

    def locate() -> Value:
        return offset(load(frame, REGISTERS + word(3), POINTER), word(4), uint8)

    with kernel.when(code.eq(JUMP)):
        counter.set(word(2))
        store(frame, FUEL_LEFT, load(frame, FUEL_LEFT, int64) - word(3))
    with kernel.when(code.eq(UNLESS)), kernel.when(~load(locate(), 0, bool_)):
        counter.set(word(2))
    with kernel.when(code.eq(NEXT)):
        store(place := locate(), 0, step := (load(place, 0, int64) + 1) * word(6))
        with kernel.when(step >= word(5)):
            counter.set(word(2))
    with kernel.when(code.eq(FETCH)):
        store(table, word(2), load(locate(), 0, int64) * word(5) + word(6))
    with kernel.when(code.eq(COMPUTE)):
        for operation in OPERATIONS:
            with kernel.when(word(3).eq(operation)):
                store(table, word(2), apply_operation(operation, word(4), word(5)))


def interpreter(most: int = MAX_DYNAMICS, threaded: bool = True) -> Kernel:
    """`int64 run(table, frame, pool)` goes on from the frame's POSITION, and keeps that up to date.

    It returns the code of the instruction that it stopped at: STOP at the end or after a failure,
    TICK, or JUMP when a loop has used up its fuel. After the last two it can be called again.
    A call has at `most` so many dynamic arguments. The pool may be null.
    """
    kernel = Kernel(NAME, [POINTER, POINTER, POINTER], int64)
    table, frame, state = kernel.parameters
    counter, zero = Variable(load(frame, POSITION, int64)), kernel.index(0)
    kernel.effect("refetch", None, [])  # another thread may have compiled the plan's kernels
    store(frame, FUEL_LEFT, kernel.index(tuning.FUEL))
    store(frame, RESUMING, load(frame, SUSPENDED, int64))
    store(frame, SUSPENDED, zero)
    with kernel.forever():
        instruction = offset(table, at := counter.get(), int64)
        code = load(instruction, 0, int64)
        kernel.leave_if(load(frame, FAILED_CHECK, int64).ne(0))
        store(frame, POSITION, at)
        kernel.leave_if(code.eq(STOP))
        counter.set(at + load(instruction, 1, int64))
        with kernel.when(code.eq(CALL)):
            _call(most, offset(instruction, 2, int64), frame)
        with kernel.when(code.eq(LAUNCH)):
            _launch(state if threaded else None, instruction, frame, partial(_run_block, most))
        store(frame, RESUMING, zero)
        with kernel.when(load(frame, SUSPENDED, int64).ne(0)):
            kernel.give(kernel.index(JUMP))
        with kernel.when(code >= JUMP):
            _control(code, instruction, table, frame, counter)
        with kernel.when(code.eq(TICK) | (code.eq(JUMP) & (load(frame, FUEL_LEFT, int64) < 0))):
            store(frame, POSITION, counter.get())
            kernel.give(code)
    kernel.give(kernel.index(STOP))
    return kernel


def worker(most: int = MAX_DYNAMICS) -> Kernel:
    return pool.worker(partial(_run_block, most))
