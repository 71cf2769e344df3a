"""The part of the kernel language that only GPUs have. All values are scalars there."""

from pullback._codegen.language import POINTER, Kernel, Operand, Value, offset
from pullback._support.dtypes import DType, bool_, int64

FAILED_CHECK, BAD_INDEX, CUT_SHORT, STATUS_WORDS = range(4)  # the words of the status buffer
THREADS = 256  # in every group; WebGPU promises no more


def thread(kernel: Kernel) -> Value:
    """This thread's number within its group."""
    return kernel.pure("thread", int64, [], lanes=1)


def group(kernel: Kernel) -> Value:
    return kernel.pure("group", int64, [], lanes=1)


def shared(kernel: Kernel, count: int, dtype: DType) -> Value:
    """A pointer to elements that all the threads of a group see."""
    return kernel.effect("shared", POINTER, [], (count, dtype))


def private(kernel: Kernel, count: int, dtype: DType) -> Value:
    """A pointer to elements that are this thread's own."""
    return kernel.effect("private", POINTER, [], (count, dtype))


def barrier(kernel: Kernel) -> None:
    """Wait for the group, and see what it has written to shared memory. All must reach it."""
    kernel.effect("barrier", None, [])


def add_atomically(pointer: Value, index: Operand, value: Value) -> None:
    """For types of 32 and 64 bits."""
    pointer.kernel.effect("add_atomically", None, [offset(pointer, index, value.dtype), value])


def exchange_if(pointer: Value, old: Value, new: Value) -> Value:
    """Store `new` if the bits of `old` are still there. It says whether it did, and may fail for
    no reason.
    """
    return pointer.kernel.effect("exchange_if", bool_, [pointer, old, new])
