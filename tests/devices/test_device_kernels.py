"""`pb.kernel` and `pb.callback` on GPUs."""

import numpy as np
import pytest
from kernel_cases import CASES, close, documented, like, normal

import pullback as pb


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(device, case):
    case(lambda x: pb.asarray(x, device=device))


def test_the_documented_kernel_agrees_with_the_processor(device):
    f, arrays = documented(), (normal(300, 20), np.linspace(0, 0.9, 300, dtype=np.float32))
    both = pb.jit(pb.value_and_grad(lambda x, rate: pb.mean(pb.sin(f(x, rate))) * 300, (0, 1)))
    ours, theirs = (both(*(pb.asarray(x, device=d) for x in arrays)) for d in (device, "cpu"))
    for got, want in zip(pb.tree.leaves(ours), pb.tree.leaves(theirs), strict=True):
        assert (got.device, want.device) == (device, "cpu")
        close(got, np.asarray(want))


def test_a_kernel_without_inputs_runs_on_the_default_device(device):
    @pb.kernel
    def squares(i, out):
        out[i] = i * i

    with pb.config(device=device):
        y = squares(grid=4, out=pb.Spec(4))
    assert (y.device, y.tolist()) == (device, [0, 1, 4, 9])


def test_an_update_that_cannot_be_atomic_is_refused(device):
    @pb.kernel
    def turned(i, x, out):
        out[0] *= x[i]

    with pytest.raises(NotImplementedError, match=r"(?s)complex64 atomically.*to_device"):
        turned(pb.ones(3, dtype=pb.complex64, device=device), grid=3, out=pb.Spec(1, "F")).item()


def test_callbacks(device):
    def f(x):
        return pb.callback(np.sort, like(x), x * 2) + 1

    x = normal(3, 5)
    for g in (f, pb.jit(f), pb.jit(pb.vmap(f))):
        y = g(pb.asarray(x, device=device))
        assert y.device == device
        close(y, np.sort(x * 2) + 1)
    failing = pb.jit(lambda x: pb.callback(lambda x: 1 // 0, like(x), x))
    with pytest.raises(ZeroDivisionError):
        failing(pb.ones(2, device=device)).tolist()
