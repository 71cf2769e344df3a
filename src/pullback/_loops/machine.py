"""What schedules need to know about a processor."""

from typing import NamedTuple


class Target(NamedTuple):
    vector_bytes: int
    registers: int  # vector registers
    cache_bytes: int  # the second-level cache of one core


class Machine(NamedTuple):
    target: Target
    threads: int
    block_bytes: int = 64 << 10  # what a block of several nests should touch
