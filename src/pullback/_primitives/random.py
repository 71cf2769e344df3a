"""The two primitives behind random samples."""

from typing import Any

import numpy as np

from pullback._primitives.arithmetic import Identity
from pullback._primitives.elementwise import Elementwise

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA


def threefry_rounds(k0: Any, k1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on anything that acts as uint32."""
    keys = (k0, k1, k0 ^ k1 ^ KEY_PARITY)
    x0, x1 = x0 + k0, x1 + k1
    for turn in range(20):
        bits = ROTATIONS[turn % 8]
        x0 = x0 + x1
        x1 = (x1 << bits | x1 >> (32 - bits)) ^ x0
        if turn % 4 == 3:
            count = turn // 4 + 1
            x0, x1 = x0 + keys[count % 3], x1 + (keys[(count + 1) % 3] + count)
    return x0, x1


def _threefry(key: Any, counter: Any) -> Any:
    words = [(x >> shift).astype(np.uint32) for x in (key, counter) for shift in (0, 32)]
    low, high = threefry_rounds(*words)
    return high.astype(np.uint64) << 32 | low


# 64 random bits from a uint64 key and a uint64 counter.
threefry = Elementwise("threefry", _threefry, "u")
# Marks the key of one sample. `vmap` gives each element of its batch another key here.
fork = Identity("fork", smooth=False)
