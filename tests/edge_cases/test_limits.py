"""Activations and losses at the infinities, `inplace`, and targets of another shape."""

import inspect

import numpy as np
import pytest
from edges import INF, NAN, put

import pullback as pb
from pullback import nn


def close(got, want):
    np.testing.assert_allclose(np.asarray(got), want, 1e-5)


def with_gradient(f):
    return lambda x, *rest: (f(x, *rest), pb.grad(lambda x: pb.sum(f(x, *rest)))(x))


RAMPS = [
    nn.relu, nn.silu, nn.gelu, lambda x: nn.gelu(x, "tanh"), nn.mish, nn.hardswish, nn.softplus,
    lambda x: nn.leaky_relu(x, 0), lambda x: -nn.logsigmoid(-x),
]  # fmt: skip


def test_activations_reach_their_limits(run):
    x = np.float32([-INF, -3e38, 3e38, INF, NAN])
    *ramps, sign, shrunk = run(
        lambda x: [with_gradient(f)(x) for f in (*RAMPS, nn.softsign, nn.tanhshrink)]
    )(x)
    for y, slopes in ramps:
        close(y, [0, 0, 3e38, INF, NAN])
        close(slopes[:4], [0, 0, 1, 1])
    close(sign[0], [-1, -1, 1, 1, NAN])
    close(sign[1][:4], 0)
    close(shrunk[0], x)
    close(shrunk[1][:4], 1)


def test_softmax_of_infinite_logits(run):
    x = np.float32([[INF, 0, -INF], [INF, INF, 1], [0, 0, -INF], [-INF] * 3, [INF, NAN, 0]])
    shares, logs, (total, slopes) = run(
        lambda x: (nn.softmax(x), nn.log_softmax(x), with_gradient(pb.logsumexp)(x, 1))
    )(x)
    want = np.array([[1, 0, 0], [0.5, 0.5, 0], [0.5, 0.5, 0], [NAN] * 3, [NAN] * 3])
    close(shares, want)
    close(np.exp(logs), want)
    close(total, [INF, INF, np.log(2), -INF, NAN])
    close(slopes, [*want[:3], [0] * 3, want[4]])


def test_cross_entropy_of_infinite_and_ignored_logits(run):
    x = np.float32([[INF, 0], [0, -INF], [-INF, 0], [NAN, INF], [30, 0], [NAN, 0]])
    f = with_gradient(lambda x, t: nn.cross_entropy(x, t, reduction="none"))
    losses, slopes = run(f)(x, np.array([0, 0, 0, -100, 0, 1]))
    tiny = np.exp(-30)
    close(losses, [0, 0, INF, 0, tiny, NAN])
    close(slopes, [[0, 0], [0, 0], [-1, 1], [0, 0], [-tiny, tiny], [NAN, NAN]])


def test_a_weight_or_probability_of_zero_hides_its_term():
    x, half = put([[0, 0, -INF]]), put([[0.5, 0.5, 0]])
    for got in (
        with_gradient(nn.cross_entropy)(x, half),
        with_gradient(lambda x: nn.cross_entropy(x, [0], half[0] * 2, label_smoothing=0.0))(x),
    ):
        close(got[0], np.log(2))
        assert np.isfinite(got[1]).all()
    close(nn.nll_loss(put([[NAN, NAN], [-1, -INF]]), [-100, 0]), 1)
    close(nn.kl_div(nn.log_softmax(x), half), 0)
    close(nn.poisson_nll_loss(put([-INF, INF]), put([0.0, 2]), reduction="none"), [0, INF])


def test_binary_logits(run):
    def f(x, target, weight):
        return nn.binary_cross_entropy_with_logits(x, target, weight, reduction="none")

    cases = [(-INF, 0, 1), (INF, 1, 1), (INF, 0, 1), (-INF, 0.5, 1), (NAN, 1, 0), (0, 1, 1)]
    losses, slopes = run(with_gradient(f))(*np.float32(cases).T)
    close(losses, [0, 0, INF, INF, 0, np.log(2)])
    close(slopes, [0, 0, 1, -0.5, 0, -0.5])


def accepts_inplace(f):
    return inspect.isfunction(f) and "inplace" in inspect.signature(f).parameters


@pytest.mark.parametrize(
    "name", [name for name in nn.__all__ if accepts_inplace(getattr(nn, name))]
)
def test_inplace_writes_to_the_input(name):
    shape = (8, *[2] * {"dropout2d": 3, "dropout3d": 3}.get(name, 1))
    values = np.resize(np.float32([-7, -1, 0.5, 7]), shape)

    def f(x, inplace):
        pb.random.seed(0)
        return getattr(nn, name)(x, *[0.6, 2] * (name == "threshold"), inplace=inplace)

    x, array = pb.asarray(values), values.copy()
    want = np.asarray(f(x, False))
    close(x, values)
    assert f(x, True) is x and not np.array_equal(want, values)
    close(x, want)
    close(f(array, True), want)
    close(array, want)


def test_inplace_under_transformations():
    layer, x = nn.ReLU(inplace=True), put([-1.0, 2.0])

    def loss(x):
        layer(y := 3 * x)
        return pb.sum(y)

    close(pb.grad(loss)(x), [0, 3])
    close(pb.grad(lambda x: pb.sum(layer(x)))(pb.copy(x)), [0, 1])
    leaf = pb.copy(x).requires_grad_()
    loss(leaf).backward()
    close(leaf.grad, [0, 3])
    pb.jit(layer)(x)
    close(x, [0, 2])


def test_inplace_refuses_what_it_cannot_write_to():
    with pytest.raises(TypeError, match="relu: inplace=True needs a tensor"):
        nn.relu([-1.0], inplace=True)
    with pytest.raises(TypeError, match="elu: inplace=True cannot write float32"):
        nn.elu(pb.asarray([-1]), inplace=True)


@pytest.mark.parametrize("loss", [nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.kl_div])
def test_a_column_is_not_compared_with_a_row(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\) and \(3,\) would broadcast to \(3, 3\)"):
        loss(pb.ones((3, 1)), pb.ones(3))
    assert loss(pb.ones(()), pb.ones(3)).shape == loss(pb.ones((2, 3)), pb.ones(3)).shape == ()
