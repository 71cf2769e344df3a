"""Random networks of convolutions and poolings, compiled, against PyTorch at second order."""

import os

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import nn
from pullback.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def layer(rng, x):
    """A function of a library, an input and weights; and the shapes of those weights."""
    d, channels = x.ndim - 2, x.shape[1]

    def each(low, high):
        return tuple(rng.integers(low, high + 1, d).tolist())

    size, stride, gap = each(1, 3), each(1, 3 - (d > 1)), each(1, 2)
    padding = tuple(int(rng.integers(n // 2 + 1)) for n in size)
    groups = int(rng.choice([1, *(n for n in range(1, channels + 1) if channels % n == 0)]))
    out, ceil = groups * int(rng.choice([1, 1, 2, 3, 17 // groups + 1])), bool(rng.integers(2))
    extra, target = tuple(int(rng.integers(n)) for n in stride), each(1, 6)

    def call(name, *settings):
        return lambda lib, *given: getattr(lib, f"{name}{d}d")(*given, *settings)

    def join(lib, x):
        return (pb if lib is nn else torch).concatenate(
            [x, lib.relu(x) - x.mean((0, 2), **keep(lib))], 1
        )

    conv = call("conv", stride, padding, gap, groups), [(out, channels // groups, *size), (out,)]
    back = call("conv_transpose", stride, padding, extra, groups, gap)
    choices = [
        *[conv] * 4,
        *[(back, [(channels, out // groups, *size), (out,)])] * 2,
        (call("max_pool", size, stride, padding, 1, ceil), []),
        (call("avg_pool", size, stride, padding, ceil, bool(rng.integers(2))), []),
        (call("adaptive_max_pool", target), []),
        (call("adaptive_avg_pool", target), []),
        (lambda lib, x, *w: lib.group_norm(x, groups, *w, 0.1), [(channels,)] * 2),
        (lambda lib, x, *w: lib.batch_norm(x, None, None, *w, True, eps=0.1), [(channels,)] * 2),
        (lambda lib, x, y: x * y.reshape(x.shape[1:]) + x, [(x[0].numel(),)]),
        (lambda lib, x: lib.interpolate(x.swapaxes(1, -1)[:, 1:], scale_factor=2), []),
        (join, []),
    ]
    return choices[rng.integers(len(choices))]


def keep(lib):
    return {"keepdims" if lib is nn else "keepdim": True}


def network(rng):
    """A loss, and its arguments. A layer that PyTorch refuses is drawn again."""
    d = int(rng.choice([1, 2, 2, 2, 3]))
    shape = rng.integers(1, 4), rng.choice([1, 3, 4, 18]), *rng.integers(3, 24 // d + 1, d)
    values, layers = [rng.normal(size=shape)], []
    x = torch.tensor(values[0])
    while len(layers) < 3:
        f, shapes = layer(rng, x)
        weights = [rng.normal(size=s) / np.sqrt(np.prod(s[1:])) for s in shapes]
        try:
            y = f(torch.nn.functional, x, *map(torch.tensor, weights))
        except (RuntimeError, ValueError):
            continue
        if 0 < y.numel() < 50_000:
            layers.append((f, slice(len(values), len(values) + len(weights))))
            x, values = y, values + weights

    def loss(lib, given):
        x = given[0]
        for f, own in layers:
            x = f(lib, x, *given[own])
        return (lib.softplus(x) * given[-1]).sum()

    return loss, [*values, rng.normal(size=x.shape)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PULLBACK_TEST_NETWORKS", 16))))
def test_random_networks(seed):
    loss, values = network(np.random.default_rng(seed))
    theirs = [torch.tensor(x, requires_grad=True) for x in values]
    value = loss(torch.nn.functional, theirs)
    slopes = torch.autograd.grad(value, theirs, create_graph=True)
    second = torch.autograd.grad(sum((g * g).sum() for g in slopes), theirs, materialize_grads=True)

    def penalty(given):
        value, slopes = pb.value_and_grad(lambda given: loss(nn, given))(given)
        return sum(pb.sum(g * g) for g in slopes), (value, slopes)

    expected = pb.tree.map(lambda x: x.detach().numpy(), (list(second), (value, list(slopes))))
    assert_close(pb.jit(pb.grad(penalty, has_aux=True))(values), expected, rtol=1e-7, atol=1e-7)
