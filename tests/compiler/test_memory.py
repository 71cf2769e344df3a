"""The pool of memory."""

import sys

import numpy as np

import pullback as pb
from pullback._support import memory


def test_pooled_memory_is_reused_only_after_its_last_view():
    array = memory.allocate((123_457,), pb.float32)
    address, view = array.ctypes.data, array[5:][::2]
    assert address % memory.ALIGNMENT == 0
    del array
    other = memory.allocate((123_457,), pb.float32)
    assert not np.shares_memory(other, view)
    del view
    assert memory.allocate((123_457,), pb.float32).ctypes.data == address


def test_freeing_runs_no_python_code_that_could_drop_a_ctrl_c():
    arrays, calls = [memory.allocate((n,), pb.uint8) for n in (1 << 16, 1 << 24)], []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    arrays.clear()
    sys.setprofile(None)
    assert not calls


def test_idle_memory_stays_within_its_limits():
    sizes = np.random.default_rng(0).choice([1 << 15, 5 << 20, 70 << 20, 600 << 20, 5 << 28], 60)
    for batch in sizes.reshape(6, 10).tolist():
        arrays = [memory.allocate((size,), pb.uint8) for size in batch]  # no page is touched
        while arrays:
            arrays.pop()
            assert sum(block.size for block in memory._idle if block) <= memory.MAX_IDLE_BYTES
    assert any(memory._idle)
