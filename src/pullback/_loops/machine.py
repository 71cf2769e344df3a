"""The one description of a machine, for fusion, scheduling and tuning."""

from typing import NamedTuple

CACHE_LINE = 64  # bytes


class Machine(NamedTuple):
    # A CPU:
    threads: int = 1
    vector_bytes: int = 0  # of a SIMD register
    registers: int = 0  # SIMD registers
    cache_bytes: int = 0  # the L2 cache of one core
    pairs: str = ""  # its instructions for bfloat16 products: "amx", "avx512" or none
    fma_bytes: int = 8  # the widest float whose multiply-add it can round once
    own_side: int = 0  # of a single matrix, up to which a factorisation does without LAPACK
    integer_dots: str = ""  # its instructions for narrow integers' products: "vnni", "ssse3", none
    # A GPU:
    max_buffers: int | None = None  # that one kernel may bind, besides its arguments and status
    shared_bytes: int = 0  # the memory that a workgroup shares
    atomic_bytes: int = 0  # the widest element that can be updated atomically
    index_bits: int = 64  # for the divisions that find a thread's place; 32 are far quicker

    @property
    def is_gpu(self) -> bool:
        return not self.vector_bytes
