"""Masks, infinities and the ends of the range, on GPUs."""

import numpy as np
import pytest
from checks import assert_as_on_the_processor, floats, on

import pullback as pb
from pullback import nn


@pytest.mark.parametrize("queries, causal", [(37, True), (37, False), (2, False)])
def test_attention_ignores_its_padding(device, queries, causal):
    q, k, v = floats(3, 37, 8)
    q[20:], k[20:], v[20:] = np.nan, np.inf, np.nan

    def loss(x):
        mask = None if causal else np.arange(37) < 20
        return pb.sum(nn.scaled_dot_product_attention(*x, mask, 0, causal)[:20] ** 2)

    def f(place):
        return pb.value_and_grad(loss)(on(place, (q[:queries], k, v)))

    assert all(np.isfinite(x).all() for x in pb.tree.leaves(f("cpu")))
    assert_as_on_the_processor(device, f)


@pytest.mark.parametrize("length", [5, 40_000])
def test_norms_of_huge_tiny_and_constant_rows(device, length):
    scales = np.float32([[1], [1e25], [1e-25], [1e3]])
    x = floats(4, length) * scales
    x[3] = 101325.3

    def f(place):
        y = on(place, x)
        norms = pb.linalg.vector_norm(y, axis=1, keepdims=True) / scales
        return norms, nn.layer_norm(y, length), nn.normalize(y, eps=0)

    assert_as_on_the_processor(device, f)


def test_infinite_logits(device):
    x = np.float32([[np.inf, 0, -np.inf], [1, 2, -np.inf]])

    def f(place):
        y = on(place, x)
        return nn.softmax(y), nn.silu(y), pb.value_and_grad(nn.cross_entropy)(y, [0, 1])

    assert_as_on_the_processor(device, f)
