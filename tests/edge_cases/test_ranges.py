"""Norms and normalisation at the ends of the range, and of rows that are nearly constant."""

import re

import numpy as np
import pytest
from edges import INF, NAN, wide

import pullback as pb
from pullback import nn, optim

norm = pb.linalg.vector_norm
SCALES = {"float32": [1, 1e20, 1e-25, 1e36, 1e-36], "float64": [1, 1e170, 1e-170, 1e305, 1e-305]}


def close(got, want, rtol=2e-5, atol=0.0):
    np.testing.assert_allclose(wide(got), np.broadcast_to(want, got.shape), rtol, atol)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_gradient(f, weights=1):
    def both(x):
        y, back = pb.vjp(f, x)
        return y, back(pb.ones_like(y) * pb.asarray(weights, y.dtype))[0]

    return both


def standardized(x, eps=0.0):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


@pytest.mark.parametrize(
    "dtype, order, length",
    [("float32", 2, 3), ("float32", 2, 37), ("float64", 2, 37), ("float32", 3, 5),
     ("float32", -2, 5), ("float64", 0.5, 5)],
)  # fmt: skip
def test_vector_norms_scale_with_their_rows(run, dtype, order, length):
    x, scales = normal(20, length), np.resize(SCALES[dtype], (20, 1))
    f = with_gradient(lambda x: norm(x, axis=1, ord=order, keepdims=True))
    got, slopes = run(f)((x * scales).astype(dtype))
    want = np.linalg.norm(x, order, 1, keepdims=True)
    close(got, want * scales)
    close(slopes, np.sign(x) * (abs(x) / want) ** (order - 1))


def test_norms_of_everything_and_of_columns(run, n):
    x = normal(n, 2) + 1j * normal(n, 2, seed=1)
    f = run(lambda x: (pb.linalg.norm(x), pb.linalg.norm(x, axis=0), pb.std(x, axis=0)))
    for scale in SCALES["float32"][:3]:
        wanted = np.linalg.norm(x), np.linalg.norm(x, axis=0), x.std(0)
        for got, want in zip(f((x * scale).astype("complex64")), wanted, strict=True):
            close(got, want * scale)


@pytest.mark.parametrize("order", ["fro", "nuc", 2, 1])
def test_matrix_norms(order):
    x, f = normal(3, 4), with_gradient(lambda x: pb.linalg.matrix_norm(x, ord=order))
    for scale in SCALES["float32"]:
        got, slopes = f(pb.asarray(x * scale, pb.float32))
        close(got, np.linalg.norm(x, order) * scale)
        close(slopes, wide(f(pb.asarray(x))[1]), atol=1e-6)


def test_norm_at_the_very_ends(run):
    x = np.float32([[0, 0], [3e38, 3e38], [3 * 2.0**-149, 4 * 2.0**-149], [INF, 1], [NAN, 1]])
    got, slopes = run(with_gradient(lambda x: norm(x, axis=1)))(x)
    close(got, [0, INF, 5 * 2.0**-149, INF, NAN])
    close(slopes[:3], [[0, 0], [0.5**0.5] * 2, [0.6, 0.8]])


def test_the_norm_of_an_expression_stores_nothing():
    report = pb.explain(lambda x: norm(pb.sin(x)), pb.ones(1 << 20))
    assert int(re.search(r"workspace: ([\d,]+)", str(report))[1].replace(",", "")) < 1 << 16


def test_layers_that_ignore_the_scale(run):
    x, other = normal(5, 24), normal(5, 24, seed=1).astype("float32")
    scales = np.array(SCALES["float32"])[:, None]
    layers = [
        lambda x: nn.normalize(x, eps=0),
        lambda x: nn.normalize(x, p=1, eps=0),
        lambda x: nn.cosine_similarity(x, other, eps=0)[:, None],
        lambda x: nn.rms_norm(x, 24, eps=0),
        lambda x: nn.layer_norm(x, 24, eps=0),
        lambda x: nn.group_norm(x, 2, eps=0),
    ]

    def f(x):
        return [with_gradient(lambda x, g=g: g(x) * other)(x) for g in layers]

    found = run(f)((x * scales).astype("float32"))
    for (y, slopes), (want, wanted_slopes) in zip(found, f(pb.asarray(x)), strict=True):
        close(y, wide(want), atol=1e-5)
        close(wide(slopes) * scales, wide(wanted_slopes), atol=1e-5)


def test_distances_and_clipping():
    x = pb.asarray([[3e20, 4e20]])
    close(nn.pairwise_distance(x, -x), 1e21)
    close(nn.cosine_embedding_loss(x, x[:, ::-1], pb.ones(1)), 1 - 24 / 25)
    close(nn.normalize(pb.full((1, 4), 3e38)), 0.5)
    close(nn.layer_norm(pb.asarray([3e38, -3e38, 3e38, -3e38]), 4), [1, -1, 1, -1])
    close(nn.embedding([0], pb.copy(x), max_norm=5), [[3, 4]])
    close(optim.clip_grad_norm([x[:, 0], x[:, 1]], 5)[1], 4)
    close(optim.get_total_norm([pb.asarray([3e-30]), pb.asarray([4e-30])]), 5e-30)


@pytest.mark.parametrize("length", [100, 30_000])
def test_constant_rows(run, length):
    x = np.float32([[0.1], [1234.567], [101325.3], [3e38], [1e-40]]).repeat(length, 1)
    weights = normal(length)

    def f(x):
        norms = nn.group_norm(x, 2), nn.instance_norm(x[None])
        layer = with_gradient(lambda x: nn.layer_norm(x, length), weights)(x)
        return *norms, pb.var(x, 1), *with_gradient(lambda x: pb.std(x, 1))(x), *layer

    *zeros, slopes = run(f)(x)
    assert not any(np.asarray(y).any() for y in zeros)
    close(slopes, (weights - weights.mean()) / 1e-5**0.5, atol=1e-3)


def test_nearly_constant_rows(run):
    x = (np.array([[1e3], [1e5], [1e7], [1e30]]) * (1 + 1e-7 * normal(4, 1000))).astype("float32")
    y, deviation = run(lambda x: (nn.layer_norm(x, 1000), pb.std(x, 1)))(x)
    close(y, standardized(wide(x), 1e-5), atol=1e-5)
    close(deviation, wide(x).std(1))


def test_a_variance_whose_sum_of_squares_overflows(run):
    x = (1e19 * normal(1000)).astype("float32")
    got, slopes = run(with_gradient(pb.var))(x)
    close(got, wide(x).var())
    close(slopes, (wide(x) - wide(x).mean()) / 500, rtol=1e-4)
