"""The guard pages catch a kernel that is one element out, in every kind of buffer."""

import faulthandler
import multiprocessing
import signal
import sys

import guards
import numpy as np
import pytest
from guards import SIDES, guarded

import pullback as pb
from pullback import nn
from pullback._codegen.spec import SCRATCH
from pullback._loops.ir import Buffer
from pullback._runtime.cpu import planning

resource = pytest.importorskip("resource", reason="needs mprotect and fork")
CRASHES = (-signal.SIGSEGV, -signal.SIGBUS)


def twice_summed(x):
    return pb.cumulative_sum(pb.cumulative_sum(x, axis=0), axis=1, dtype=pb.float64)


def convolved(x):
    return nn.conv2d(x[:48, :20].reshape(2, 4, 6, 20), x[:8, :36].reshape(8, 4, 3, 3))


# A program, and which of its buffers is to be missed.
KINDS = {
    "input": (twice_summed, lambda launch, b: b.pinned and b.dtype == pb.float32),
    "output": (twice_summed, lambda launch, b: b.pinned and b.dtype == pb.float64),
    "intermediate": (twice_summed, lambda launch, b: not b.pinned),
    "constant": (convolved, lambda launch, b: bool(b.tabulates)),
    "private": (nn.softmax, lambda launch, b: b in launch.private and b.size > 512),
    "scratch": (pb.argsort, None),
}


def run_shifted(kind, side, shift):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    (program, is_missed), layout = KINDS[kind], guards._Apart.encode

    def count_elements(launch, base):
        if is_missed is None:
            return 12288 * (base is SCRATCH)  # in bytes: a sort pads its lines, and has a spare
        return isinstance(base, Buffer) and is_missed(launch, base)

    def encode(self, launch, part, x):
        moved = x._replace(offset=x.offset + shift * count_elements(launch, x.base))
        return layout(self, launch, part, moved)

    guards._Apart.encode = encode
    x = np.random.default_rng(0).random((512, 333), np.float32)
    with guarded(side), pb.config(threads=3):
        got = np.asarray(pb.jit(program)(x))
    with pb.config(compile="never"):
        sys.exit(not np.allclose(got, program(pb.asarray(x))))


def status_of(target, *args):
    child = multiprocessing.get_context("fork").Process(target=target, args=args)
    child.start()
    child.join()
    return child.exitcode


@pytest.fixture(scope="module", autouse=True)
def _compiler_is_loaded():
    pb.jit(pb.negative)(np.ones(3))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", KINDS)
def test_one_element_out_of_bounds_crashes(kind, side):
    assert status_of(run_shifted, kind, side, 0) == 0
    assert status_of(run_shifted, kind, side, 1 if side == "after" else -1) in CRASHES


def test_a_write_to_an_input_raises(monkeypatch):
    make_call = planning.make_call

    def swapped(*args):
        call = make_call(*args)
        return call._replace(dynamics=call.dynamics[::-1])

    monkeypatch.setattr(planning, "make_call", swapped)
    with guarded("after"), pytest.raises(AssertionError, match="may only read"):
        pb.jit(pb.floor)(np.ones(37))


@pytest.mark.parametrize("shape", [(9, 8, 12, 8, 8, 11), (2, 2, 150, 2, 3, 150)])
def test_a_large_transpose_prefetches_within_its_tables(shape):
    x, axes = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), (4, 1, 5, 0, 3, 2)
    for side in SIDES:
        with guarded(side):
            got = pb.jit(lambda x: pb.permute_dims(x, axes) + 1)(x)
            np.testing.assert_array_equal(got, x.transpose(axes) + 1)
