"""The pool of memory."""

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
