"""What the tests on devices share."""

import numpy as np

import pullback as pb
from pullback._support.devices import Resident
from pullback.testing import assert_close


def on(device, tree):
    return pb.tree.map(lambda x: pb.asarray(x, device=device), tree)


def computed(device, tree):
    """The tensors as arrays, once they are seen to be in the GPU's memory."""
    for x in pb.tree.leaves(pb.realize(tree)):
        assert x.device == device
        assert type(x._node.value) is Resident
    return pb.tree.map(np.asarray, tree)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_as_on_the_processor(device, f, tolerance=1e-4):
    """`f` takes a device, and gives tensors on it. NumPy computes the reference."""
    with pb.config(compile="never", device="cpu"):
        pb.random.seed(0)
        want = [np.asarray(x) for x in pb.tree.leaves(f("cpu"))]
    pb.random.seed(0)
    got = computed(device, pb.tree.leaves(f(device)))
    assert_close(got, want, rtol=tolerance, atol=tolerance)
