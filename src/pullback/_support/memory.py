"""The memory pool for arrays, and the test of whether an array may be overwritten."""

import gc
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from pullback._support import forking, platform
from pullback._support.devices import Resident
from pullback._support.dtypes import Array, DType
from pullback._support.interrupts import FINALIZER

ALIGNMENT = 64
SMALL = 16 << 10  # below this, NumPy's own allocator is quicker than the pool
UNCACHED = 1 << 19  # elements; a larger array does not stay in the CPU's caches
HUGE_PAGE = 2 << 20
SLAB = 8 * HUGE_PAGE
MAX_IDLE_BYTES = 1 << 30
MAX_IDLE_BLOCKS = 256

# Fresh pages cost several times what filling them does, so freed blocks wait here, newest last.
# A large one is followed by a None for each further slot that it fills, so the deque's own limit
# bounds the bytes too. Single operations on it are atomic, so there is no lock.
_idle: "deque[_Allocation | None]" = deque(maxlen=MAX_IDLE_BLOCKS)


class _Pages(np.ndarray[Any, Any]):
    """The array type of a block. NumPy collapses a chain of plain bases, dropping the lease."""


class _Allocation:
    """Aligned memory. It is not an array, so that blocks compare by identity."""

    def __init__(self, size: int) -> None:
        try:
            if size < HUGE_PAGE:
                raw, alignment = np.empty(size + ALIGNMENT, np.uint8), ALIGNMENT
            else:
                raw, alignment = (
                    np.frombuffer(platform.map_pages(size + HUGE_PAGE), np.uint8),
                    HUGE_PAGE,
                )
        except (OSError, OverflowError, MemoryError):
            raise MemoryError(f"cannot allocate {size:,} bytes for a tensor") from None
        self.bytes = raw[-raw.ctypes.data % alignment :][:size].view(_Pages)
        self.size, self.padding = size, (None,) * ((size - 1) * MAX_IDLE_BLOCKS // MAX_IDLE_BYTES)


class _Lease(np.ndarray[Any, Any]):
    """The base of a pooled array. Its block is idle again when the last view is gone."""

    on_delete: Callable[[], None]
    __del__ = FINALIZER


class _Loan(np.ndarray[Any, Any]):
    """The base of an array whose owner lets it be overwritten."""


class _Slab(threading.local):
    """The block that `copy_to_slab` is filling."""

    pages: Callable[[], Array | None] = staticmethod(lambda: None)
    used = 0


_slab = _Slab()


def _claim(block: _Allocation) -> bool:
    try:
        _idle.remove(block)
    except (ValueError, IndexError):  # another thread was quicker
        return False
    if block.padding:
        with suppress(ValueError, IndexError):
            for _ in block.padding:
                _idle.remove(None)
    return True


def _new_block(size: int) -> _Allocation:
    try:
        return _Allocation(size)
    except MemoryError:
        _idle.clear()
    return _Allocation(size)


def has_room(size: int) -> bool:
    """For native code that would end the process if it found no memory."""
    try:
        return bool(_new_block(size))
    except MemoryError:
        return False


def size_class(needed: int) -> int:
    """A pool's blocks come in sizes that are an eighth apart."""
    grain = 1 << (needed.bit_length() - 4)
    return -(-needed // grain) * grain


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """An uninitialised contiguous array."""
    needed = math.prod(shape) * dtype.itemsize
    if needed < SMALL:
        return np.empty(shape, dtype)
    size = size_class(needed)
    for block in reversed(list(_idle)):
        if block and block.size == size and _claim(block):
            break
    else:
        block = None  # or it would keep that block from being freed
        block = _new_block(size)
    lease = block.bytes.view(_Lease)
    lease.on_delete = partial(_idle.extend, (block, *block.padding) * (size <= MAX_IDLE_BYTES))
    return np.ndarray(shape, dtype, lease)


def copy(array: Any, dtype: DType | None = None) -> Any:
    if type(array) is Resident:
        return array.home.copy(array)
    result = allocate(array.shape, array.dtype if dtype is None else dtype)
    result[...] = array
    return result


def copy_to_slab(array: Array) -> Array:
    """A copy that is never overwritten, for arrays that live and die together, as weights do.

    Middling ones share huge pages, from which they stream faster. Each keeps its whole slab alive.
    """
    if not 4 * SMALL <= array.nbytes < HUGE_PAGE:
        return copy(array)  # type: ignore[no-any-return]
    pages, start = _slab.pages(), _slab.used
    if pages is None or start + array.nbytes > SLAB:
        pages, start = _new_block(SLAB).bytes.view(_Pages), 0  # or NumPy would skip it as a base
        _slab.pages = weakref.ref(pages)
    _slab.used = start + array.nbytes + -array.nbytes % ALIGNMENT
    result: Array = np.ndarray(array.shape, array.dtype, pages, start)
    result[...] = array
    return result


def lend(array: Array) -> Array:
    """The same memory, in an array that `is_exclusive` although the caller keeps `array`."""
    return np.ndarray(array.shape, array.dtype, array.view(_Pages).view(_Loan))


def is_lent(array: Array) -> bool:
    return type(array.base) is _Loan


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which takes a fifth of the time of building large graphs."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausing.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_collector() -> None:
    if _pausing:
        gc.enable()
        _pausing.clear()


_pausing: set[int] = set()  # threads
forking.after_fork(_resume_collector)


def _references(items: list[Any], index: int) -> int:
    return sys.getrefcount(items[index])


def _base_references(array: Array) -> int:
    return sys.getrefcount(array.base)


_ALONE = _references([object()], 0)
_BASE_ALONE = _base_references(np.empty(2)[:1])


def is_held_elsewhere(items: list[Any], index: int, known: int = 0) -> bool:
    """Whether `items[index]` has references besides that slot and `known` others."""
    return sys.getrefcount(items[index]) > _ALONE + known


def is_exclusive(arrays: list[Any], index: int, known: int = 0) -> bool:
    """Whether no one else could see a write to `arrays[index]`."""
    if sys.getrefcount(arrays[index]) > _ALONE + known:
        return False
    array = arrays[index]
    if type(array) is Resident:
        return bool(array.memory.is_own and not is_held_elsewhere([array.memory], 0, known=1))
    if type(array) is not np.ndarray or not array.flags.writeable:
        return False
    if array.base is None:
        return True
    return _base_references(array) == _BASE_ALONE and (
        type(array.base) in (_Lease, _Loan)
        or (type(array.base) is np.ndarray and array.base.base is None)
    )
