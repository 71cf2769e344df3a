"""The running statistics of batch and instance norm in half-precision models."""

import numpy as np
import pytest

import pullback as pb
from pullback import nn

X = np.tile([90.0, 110.0], (2, 1, 2))  # each value is exact in both half types
STEPS, MOMENTUM = 300, 0.01
MAKERS = {
    "made": lambda kind, dtype: kind(1, momentum=MOMENTUM, track_running_stats=True, dtype=dtype),
    "cast": lambda kind, dtype: nn.Sequential(MAKERS["made"](kind, None)).to(dtype)[0],
    "mapped": lambda kind, dtype: pb.tree.map(
        lambda x: x.astype(dtype) if x.ndim else x, MAKERS["made"](kind, None)
    ),
}


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float16])
@pytest.mark.parametrize("how", MAKERS)
@pytest.mark.parametrize(("kind", "count"), [(nn.BatchNorm1d, 8), (nn.InstanceNorm1d, 4)])
def test_small_updates_add_up(kind, count, how, dtype):
    norm, x = MAKERS[how](kind, dtype), pb.asarray(X, dtype=dtype)
    step = pb.jit(norm)
    for _ in range(STEPS):
        step(x)
    left = (1 - MOMENTUM) ** STEPS
    variance = left + (1 - left) * 100 * count / (count - 1)
    assert norm.running_mean.item() == pytest.approx((1 - left) * 100, rel=1e-4)
    assert norm.running_var.item() == pytest.approx(variance, rel=1e-4)
    assert norm(x).dtype == norm.eval()(x).dtype == dtype


def test_the_plain_average_in_a_loop_and_beyond_the_range_of_float16():
    norm = nn.BatchNorm1d(1, momentum=None).half()
    batches = np.arange(600.0)[:, None, None] + [[-500], [500]]
    pb.scan(lambda _, x: (None, norm(x)), None, pb.asarray(batches, dtype=pb.float16))
    assert norm.running_mean.item() == pytest.approx(299.5, rel=1e-5)
    assert norm.running_var.item() == pytest.approx(500_000, rel=1e-5)
    assert norm.double().running_mean.dtype == pb.float64


def test_the_function_widens_the_statistics_that_it_is_given():
    mean, variance = pb.zeros(1, dtype=pb.bfloat16), pb.ones(1, dtype=pb.bfloat16)
    for _ in range(100):
        nn.batch_norm(pb.asarray(X, dtype=pb.bfloat16), mean, variance, training=True)
    assert mean.item() == pytest.approx(100 * (1 - 0.9**100), rel=1e-5)
