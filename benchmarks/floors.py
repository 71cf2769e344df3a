"""The least time that each workload of scale 1 could take on this machine.

It is the larger of its arithmetic over the peak rate and its bytes over the rate of reading. Both
rates are the best of many turns, on all cores. The counts are rough and low: `exp` or a division
is one operation, writing costs what reading does, and nothing waits for anything.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pullback._codegen.language import NAME, POINTER, Kernel, Variable, fma, load, store
from pullback._runtime.cpu.host import host
from pullback._runtime.cpu.jit import code_for
from pullback._support.dtypes import float32, int64

CHAINS, TURNS = 12, 60
LANES, CORES = host().machine.vector_bytes // 4, os.cpu_count() or 1


class Work(NamedTuple):
    operations: float  # in float32; one in float64 counts twice
    bytes: float = 0  # of the arguments, the results and the state


def _mlp(batch: int, *widths: int) -> Work:
    weights = [a * b for a, b in pairwise(widths)]
    return Work(batch * (6 * sum(weights) - 2 * weights[0]), 6 * 4 * sum(weights))


def _transformer(layers: int, width: int, vocabulary: int, length: int) -> float:
    weights = layers * 12 * width**2 + width * vocabulary
    return 8 * length * (6 * weights + layers * 6 * length * width)


WORK = {
    "gelu_chain": Work(2048 * 1024 * 12, 2 * 4 * 2048 * 1024),
    "softmax": Work(2048 * 1024 * 5, 2 * 4 * 2048 * 1024),
    "layer_norm_grad": Work(2048 * 768 * 16, 2 * 4 * 2048 * 768),
    "column_variance": Work(4096 * 1024 * 4, 4 * 4096 * 1024),
    "permute": Work(0, 2 * 8 * 16**3 * 8**3),
    "pairwise_forces": Work(17 * 1024**2),
    "matmul_f32": Work(2 * 1024**3),
    "matmul_f64": Work(2 * 2 * 768**3),
    "matmul_c128": Work(2 * 8 * 384**3),
    "matmul_skinny": Work(2 * 8 * 768 * 3072, 4 * 768 * 3072),
    "matmul_batched": Work(2 * 1024 * 16**3, 3 * 4 * 1024 * 16**2),
    "attention": Work(16 * 2 * 512**2 * 64),
    "mlp_step": _mlp(128, 784, 256, 128, 10),
    "cnn_step": Work(64 * (4 * 784 * 9 * 32 + 6 * 196 * 288 * 64 + 6 * 3136 * 10)),
    "transformer_step": Work(_transformer(4, 192, 512, 128)),
    "per_example_grads": Work(_mlp(256, 64, 64, 64, 10).operations),
    "hessian_vector": Work(2 * 35 * 384**2),
    "ode_grad": Work(2 * 1000 * 4 * 6 * 8**2),
    "circuit_grad": Work(2 * 40 * 3 * 8 * 2 * 1024),
    "mps_norm": Work(2 * 50 * 2 * 8 * 2 * 24**3),
    "ragged_training": Work(10 * sum(_transformer(2, 128, 256, n) for n in range(64, 104))),
    "adaptive_mps": Work(2 * 4 * 8 * 240e6),  # the sum of m n**2 over its 760 complex SVDs
    "tiny_jit_call": Work(16 * 3, 3 * 4 * 16),
    "tiny_eager_grad": Work(16 * 20 * 7, 2 * 4 * 16),
}


def _probe(reads: bool) -> Kernel:
    """Independent chains of multiply-adds, over `count` numbers that it reads or only counts."""
    kernel = Kernel(NAME, [POINTER, int64])
    array, count = kernel.parameters
    chains = [Variable(load(array, at * LANES, float32, LANES)) for at in range(CHAINS)]
    factor = chains[0].get() - 1
    for start in kernel.loop(0, count - CHAINS * LANES, CHAINS * LANES):
        for at, chain in enumerate(chains):
            term = load(array, start + at * LANES, float32, LANES) if reads else factor
            chain.set(fma(term, factor, chain.get()))
    for at, chain in enumerate(chains):
        store(array, at * LANES, chain.get())
    return kernel


def _rate(reads: bool, count: int) -> float:
    """Numbers a second. Each core times itself, so that starting threads does not count."""
    code = code_for(("probe", reads), lambda: _probe(reads))
    probe: Callable = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    count = max(count // CORES, 1 << 16)

    def best(_: int) -> float:
        array, times = np.ones(count * reads + (CHAINS + 1) * LANES, float32), []
        address = array.ctypes.data + -array.ctypes.data % (4 * LANES)
        for _ in range(TURNS):
            start = time.perf_counter()
            probe(address, count)
            times.append(time.perf_counter() - start)
        return count / min(times)

    with ThreadPoolExecutor(CORES) as threads:
        return sum(threads.map(best, range(CORES)))


@functools.cache
def operations_a_second() -> float:
    return 2 * _rate(False, 1 << 30)


@functools.cache
def bytes_a_second(size: int) -> float:
    """When reading this many again and again, from whichever cache holds them."""
    return 4 * _rate(True, size // 4)


def floor(name: str) -> float:
    """In seconds."""
    operations, size = WORK[name]
    return max(operations / operations_a_second(), size and size / bytes_a_second(int(size)))
