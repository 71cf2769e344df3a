"""The thread pool of an exported program, on pthreads, in memory that the caller owns."""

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
from pullback._export.native.module import Label, LLVMModule
from pullback._runtime.cpu import pool
from pullback._support.dtypes import int32, int64

# The words that each thread has after the pool's own. No system's mutex or condition takes over 8.
MUTEX, CONDITION, IS_OPEN, HANDLE, IS_STARTED, WORDS = 0, 8, 16, 17, 18, 32


def count_words(threads: int) -> int:
    return pool.SLOTS + threads * (pool.LINE + WORDS)


def _call(name: str, own: Value, word: int, *args: Operand) -> Value:
    kernel = own.kernel
    return kernel.call(kernel.symbol(f"pthread_{name}"), int32, offset(own, word, int64), *args)


def _write_acquire() -> Kernel:
    kernel = Kernel(NAME, [POINTER, int32], int32)
    _call("mutex_lock", own := kernel.parameters[0], MUTEX)
    with kernel.forever():
        kernel.leave_if(load(own, IS_OPEN, int64).ne(0))
        _call("cond_wait", own, CONDITION, own)
    store(own, IS_OPEN, kernel.index(0))
    kernel.give(_call("mutex_unlock", own, MUTEX))
    return kernel


def _release(own: Value) -> None:
    _call("mutex_lock", own, MUTEX)
    store(own, IS_OPEN, own.kernel.index(1))
    _call("cond_signal", own, CONDITION)
    _call("mutex_unlock", own, MUTEX)


def _find_own(state: Value, thread: Value, threads: int) -> Value:
    return offset(state, pool.SLOTS + threads * pool.LINE + thread * WORDS, int64)


def write_start(module: LLVMModule, worker: Label) -> Kernel:
    """`int start(pool)` gives the number of threads, the caller's among them."""
    kernel, release, threads = Kernel(NAME, [POINTER], int32), Kernel(NAME), module.target.threads
    _release(release.parameters[0])
    (state,), count = kernel.parameters, Variable(kernel.constant(1, int32))
    for at in kernel.loop(0, count_words(threads)):
        store(state, at, kernel.index(0))
    labels = module.add_function(_write_acquire()), module.add_function(release), ("sched_yield",)
    for word, (name,) in enumerate(labels):
        store(state, word, kernel.symbol(name))
    for thread in kernel.loop(1, threads):
        slot = offset(state, pool.SLOTS + thread * pool.LINE, int64)
        own = _find_own(state, thread, threads)
        for word, value in ((pool.LOCK, own), (pool.STATE, state), (pool.NUMBER, thread)):
            store(slot, word, value)
        _call("mutex_init", own, MUTEX, 0)
        _call("cond_init", own, CONDITION, 0)
        is_started = _call("create", own, HANDLE, 0, kernel.symbol(worker.name), slot).eq(0)
        store(own, IS_STARTED, is_started.to(int64))
        count.set(count.get() + is_started.to(int32))
    kernel.give(count.get())
    return kernel


def write_stop(threads: int) -> Kernel:
    """`void stop(pool)`."""
    (state,) = (kernel := Kernel(NAME)).parameters
    atomic("xchg", state, pool.STOPPED, 1)
    atomic("add", state, pool.EPOCH, 1)
    for thread in kernel.loop(1, threads):
        with kernel.when(load(own := _find_own(state, thread, threads), IS_STARTED, int64).ne(0)):
            _release(own)
            kernel.call(kernel.symbol("pthread_join"), int32, load(own, HANDLE, int64), 0)
            store(own, IS_STARTED, kernel.index(0))
            _call("cond_destroy", own, CONDITION)
            _call("mutex_destroy", own, MUTEX)
    atomic("xchg", state, pool.BUSY, 1)  # so that a later call runs on its own thread
    return kernel
