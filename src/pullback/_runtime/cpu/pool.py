"""The thread pool, written in the kernel language.

Its host starts the threads and lends it locks. A worker spins for a while after each job, since
waking one takes a thousand times longer.

Every atomic is sequentially consistent, and orders the plain accesses around it, on Arm too.
Opening the EPOCH publishes a job, leaving ACTIVE its results, and clearing BUSY the pool itself. A
worker touches a job's plain words only after it has joined ACTIVE and found the epoch still open.
"""

from collections.abc import Callable, Iterator
from typing import Any

from pullback._codegen.language import (
    NAME,
    POINTER,
    Kernel,
    Operand,
    Value,
    Variable,
    atomic,
    load,
    offset,
    store,
)
from pullback._support.dtypes import DType, int32, int64

# The shared state starts with the addresses of these C functions, which the host provides:
# `acquire(lock, 1)`, which waits, `release(lock)` and `yield()`.
FUNCTIONS = "acquire", "release", "yield"
# Then come these words, on cache lines of their own where threads contend for them.
LINE = 16
BUSY, ACTIVE = LINE, 2 * LINE
EPOCH, JOB, FRAME, THREADS, STOPPED = range(3 * LINE, 3 * LINE + 5)  # odd epochs have a job open
SLOTS = 4 * LINE
# And a slot for each thread.
NEXT, END, ASLEEP, LOCK, STATE, NUMBER = range(6)

SPINS = 1 << 15  # about a millisecond
SPINS_PER_YIELD = 1 << 8  # in case the thread that is waited for needs this core

RunBlock = Callable[[Value, Value, Value, Value], None]  # job, frame, block, thread


def _call_host(state: Value, name: str, result: DType | None, *args: Operand) -> Value:
    return state.kernel.call(load(state, FUNCTIONS.index(name), int64), result, *args)


def _slot(state: Value, thread: Value) -> Value:
    return offset(state, SLOTS + thread * LINE, int64)


def _spin(state: Value, spins: Variable) -> None:
    spins.set(count := spins.get() + 1)
    state.kernel.effect("pause", None, [])
    with state.kernel.when((count & SPINS_PER_YIELD - 1).eq(0)):
        _call_host(state, "yield", int32)


def _claimed_blocks(state: Value, thread: Value, threads: Value) -> Iterator[Value]:
    """A thread's own run of blocks, which its cache may still hold, and then others' leftovers."""
    kernel = state.kernel
    for turn in kernel.loop(0, threads):
        slot = _slot(state, (thread + turn) % threads)
        with kernel.forever():
            block = atomic("add", slot, NEXT, 1)
            kernel.leave_if(block >= load(slot, END, int64))
            yield block


def share(
    state: Value, job: Value, frame: Value, blocks: Value, threads: Value, run: RunBlock
) -> None:
    """Run a job's blocks on the pool, whose BUSY word the caller has taken."""
    kernel = state.kernel
    for thread in kernel.loop(0, threads):
        store(_slot(state, thread), NEXT, blocks * thread // threads)
        store(_slot(state, thread), END, blocks * (thread + 1) // threads)
    for word, value in ((JOB, job), (FRAME, frame), (THREADS, threads)):
        store(state, word, value)
    atomic("add", state, EPOCH, 1)
    for thread in kernel.loop(1, threads):
        slot = _slot(state, thread)
        with (
            kernel.when(atomic("load", slot, ASLEEP).ne(0)),
            kernel.when(atomic("xchg", slot, ASLEEP, 0).ne(0)),
        ):
            _call_host(state, "release", None, load(slot, LOCK, POINTER))
    for block in _claimed_blocks(state, kernel.index(0), threads):
        run(job, frame, block, kernel.index(0))
    # A worker that has not joined by now never will, so a sleeping one holds nothing up.
    atomic("add", state, EPOCH, 1)
    spins = Variable(kernel.index(0))
    with kernel.forever():
        kernel.leave_if(atomic("load", state, ACTIVE).eq(0))
        _spin(state, spins)
    atomic("xchg", state, BUSY, 0)


def _await_job(state: Value, slot: Value, seen: Variable, spins: Variable) -> None:
    kernel = state.kernel

    def is_new(epoch: Value) -> Any:
        return (epoch & 1).ne(0) & epoch.ne(seen.get())

    with kernel.forever():
        with kernel.when(is_new(epoch := atomic("load", state, EPOCH))):
            seen.set(epoch)
            kernel.leave_if(epoch.eq(epoch))  # always
        _spin(state, spins)
        with kernel.when(spins.get() > SPINS):
            atomic("xchg", slot, ASLEEP, 1)
            # A job may have opened before that was seen. Whoever clears the flag owns the wake-up.
            sleeps = Variable(~is_new(atomic("load", state, EPOCH)))
            with kernel.when(~sleeps.get()):
                sleeps.set(atomic("xchg", slot, ASLEEP, 0).eq(0))
            with kernel.when(sleeps.get()):
                lock = load(slot, LOCK, POINTER)
                _call_host(state, "acquire", int32, lock, kernel.constant(1, int32))
            spins.set(0)


def worker(run: RunBlock) -> Kernel:
    """The function that each worker runs, given its slot, until STOPPED is set."""
    kernel = Kernel(NAME)
    (slot,) = kernel.parameters
    state, thread = load(slot, STATE, POINTER), load(slot, NUMBER, int64)
    seen, spins = Variable(kernel.index(0)), Variable(kernel.index(0))
    with kernel.forever():
        _await_job(state, slot, seen, spins)
        kernel.leave_if(atomic("load", state, STOPPED).ne(0))
        atomic("add", state, ACTIVE, 1)
        with kernel.when(atomic("load", state, EPOCH).eq(seen.get())):
            threads = load(state, THREADS, int64)
            with kernel.when(thread < threads):
                spins.set(0)
                kernel.effect("refetch", None, [])  # the job's kernels may be newly compiled
                for block in _claimed_blocks(state, thread, threads):
                    run(load(state, JOB, POINTER), load(state, FRAME, POINTER), block, thread)
        atomic("add", state, ACTIVE, -1)
    return kernel
