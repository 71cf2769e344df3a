"""Plans for many threads: enough blocks for each, and the same bits as on one."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._ir.loop_ops import SCAN, SORT
from pullback._loops import cost, tuning
from pullback._runtime.cpu.planning import describe

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import ordinary  # noqa: F401 (it adds its workloads)
from libraries import Pullback
from workloads import WORKLOADS

MILLISECOND = 1 << 25  # of work, on a slow core. Arithmetic on SIMD lanes does three times as much
UNJITTED = "stack_many", "ragged_training", "adaptive_mps", "tiny_eager_grad"


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def rows(count, size):
    return np.random.default_rng(1).integers(size, size=count)


def attend(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention_gradient(*qkv):
    return pb.grad(lambda qkv: pb.sum(attend(*qkv) ** 2))(qkv)


def positive(stack, n):
    a = normal(stack, n, n, dtype=float)
    return a @ a.mT + n * np.eye(n)


PROGRAMS = {
    "cumsum": (pb.cumsum, lambda: [normal(1_000_003, dtype=float)]),
    "cumsum of integers": (pb.cumsum, lambda: [rows(1_000_003, 100)]),
    "cumsum of columns": (lambda x: pb.cumsum(x, axis=0), lambda: [normal(40_001, 70)]),
    "sort": (pb.argsort, lambda: [rows(100_003, 5000)]),
    "sort of a few rows": (pb.sort, lambda: [normal(3, 30_001)]),
    "scatter": (
        lambda x, i, v: x.at[i].add(v),
        lambda: [normal(5000, 64), rows(30_000, 5000), normal(30_000, 64)],
    ),
    "scatter of single elements": (
        lambda x, i, v: x.at[i].set(v),
        lambda: [normal(999), rows(1_000_000, 999), normal(1_000_000)],
    ),
    "cholesky": (pb.linalg.cholesky, lambda: [positive(700, 32)]),
    "eigh": (pb.linalg.eigvalsh, lambda: [positive(700, 32)]),
    "one head": (attend, lambda: [normal(1100, 32)] * 3),
    "one head's gradient": (attention_gradient, lambda: [normal(1100, 32)] * 3),
    "32 heads": (attend, lambda: [normal(4, 8, 150, 32)] * 3),
    "32 heads' gradient": (attention_gradient, lambda: [normal(4, 8, 150, 32)] * 3),
    "sums of a few rows": (lambda x: pb.sum(pb.exp(x), axis=1), lambda: [normal(6, 300_001)]),
    "softmax of a few rows": (lambda x: nn.softmax(x, -1), lambda: [normal(8, 400_000)]),
    "matmul": (pb.matmul, lambda: [normal(3, 130, 400), normal(3, 400, 270)]),
    "deep matmul": (pb.matmul, lambda: [normal(40, 30_000), normal(30_000, 50)]),
}


def list_launches(f, *args):
    with pb.config(threads=64):
        steps = pb.explain(f, *args)._steps
    return [x for x in steps if hasattr(x, "parts")]  # loops are serial


def is_short_of_blocks(launch, least):
    is_carry = launch.parts[0].nest.find(SCAN) and not launch.parts[0].grid
    wanted = tuning.MAX_SORT_SHARDS if launch.parts[0].nest.find(SORT) else 64  # each reads it all
    return launch.work() >= least and launch.blocks < wanted and not is_carry


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in UNJITTED])
def test_the_benchmarks_long_launches_have_a_block_for_each_thread(name):
    lib = Pullback()
    lib.trainer = lambda loss, params: lambda *batch: pb.grad(loss)(params, *batch)
    lib.array = lib.images = lambda x: pb.asarray(x, copy=False) if x.ndim else x
    f, arguments = WORKLOADS[name].build(lib, lambda n: n)
    launches = list_launches(f, *arguments())
    assert [(describe(x), x.blocks) for x in launches if is_short_of_blocks(x, MILLISECOND)] == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_longest_launches_have_a_block_for_each_thread(name):
    f, arguments = PROGRAMS[name]
    launches = list_launches(f, *arguments())
    least = max(launch.work() for launch in launches) // 2
    assert least > 16 * cost.CALL * 64
    assert [(describe(x), x.blocks) for x in launches if is_short_of_blocks(x, least)] == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_bits_do_not_depend_on_the_threads(name):
    f, arguments = PROGRAMS[name]
    args = arguments()
    with pb.config(compile="never"):
        want = pb.tree.leaves(f(*map(pb.asarray, args)))
    found = []
    for threads in (1, 64):
        with pb.config(threads=threads):
            found.append([np.asarray(x) for x in pb.tree.leaves(pb.jit(f)(*args))])
    for one, many, reference in zip(*found, want, strict=True):
        np.testing.assert_array_equal(one, many)
        np.testing.assert_allclose(one, reference, 0, 1e-4 * np.abs(np.asarray(reference)).max())


def test_explain_says_how_a_launch_is_cut():
    with pb.config(threads=64):
        text = repr(pb.explain(attend, *[normal(4, 8, 150, 32)] * 3))
    assert re.search(r"in (\d+) blocks on 64 threads", text)
    assert re.search(
        r"schedule: parallelize\(i0, 1\), parallelize\(i1, \d+\), microkernel\(Att", text
    )
