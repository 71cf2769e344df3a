"""What lies in the padding, or behind a mask, reaches no result and no gradient."""

import numpy as np
import pytest
from edges import INF, NAN

import pullback as pb
from pullback import nn

attention = nn.scaled_dot_product_attention


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def same_with_garbage(f, clean, padding):
    """`f` gives a tree. `padding` marks the leading axes of `clean`."""
    want = [np.asarray(x) for x in pb.tree.leaves(f(clean))]
    assert all(np.isfinite(x).all() for x in want)
    for garbage in (NAN, -INF, 3e38):
        dirty = clean.copy()
        dirty[padding] = garbage
        for got, expected in zip(pb.tree.leaves(f(dirty)), want, strict=True):
            np.testing.assert_allclose(np.asarray(got), expected, 1e-4, 1e-5)


def masks(hidden):
    lowest = np.finfo("float32").min
    return [~hidden, *(np.float32(np.where(hidden, low, 0.5)) for low in (-INF, lowest))]


@pytest.mark.parametrize("queries", [2, 40])
def test_masked_keys_and_values(run, queries):
    hidden = (np.arange(200) < 100) | (np.arange(200) % 7 == 0)  # a whole block, and a few more
    q = normal(queries, 5)
    f = run(pb.value_and_grad(lambda q, kv, mask: pb.sum(attention(q, *kv, mask) ** 2), (0, 1)))
    for mask in masks(hidden):
        same_with_garbage(lambda kv, m=mask: f(q, kv, m), normal(2, 200, 5), np.s_[:, hidden])


@pytest.mark.parametrize("causal", [False, True])
def test_padded_queries_whose_results_are_not_used(run, causal):
    def loss(x):
        return pb.sum(attention(*x, None if causal else np.arange(40) < 21, 0, causal)[:21] ** 2)

    same_with_garbage(run(pb.value_and_grad(loss)), normal(3, 40, 5), np.s_[:, 21:])


def test_a_nan_that_is_seen_is_not_hidden(run):
    q, k, v = normal(3, 40, 4)
    v[30, 1] = NAN
    out, back = pb.vjp(run(lambda q: attention(q, k, v, is_causal=True)), q)
    spoilt = np.arange(40) >= 30
    assert (np.isnan(out) == spoilt[:, None] & (np.arange(4) == 1)).all()
    assert (np.isnan(back(pb.ones((40, 4)))[0]).all(1) == spoilt).all()


def test_dropout_forward_mode_and_second_derivatives():
    def loss(x, p=0):
        pb.random.seed(0)
        return pb.sum(attention(*x, np.arange(9) < 6, p)[:6] ** 2)

    def f(x):
        dropped = pb.value_and_grad(lambda x: loss(x, 0.3))(x)
        return dropped, pb.jvp(pb.value_and_grad(loss), (x,), (normal(3, 9, 4, seed=1),))

    same_with_garbage(f, normal(3, 9, 4), np.s_[:, 6:])


PADDING = np.arange(5)[:, None] >= [5, 2]  # (length, batch)


def with_gradients(run, layer, loss):
    f = run(pb.value_and_grad(loss, (0, 1)))
    return lambda x: f(layer, x)


def unpadded(y):
    return pb.sum(pb.sin(pb.where(PADDING[..., None], 0, y)))


def test_recurrent_layers(run):
    def loss(layer, x):
        y, (_, cell) = layer(x, lengths=[5, 2])
        return pb.sum(y) + pb.sum(cell)

    f = with_gradients(run, nn.LSTM(4, 3, bidirectional=True), loss)
    same_with_garbage(f, normal(5, 2, 4), PADDING)


@pytest.mark.parametrize("mask", [PADDING.T, masks(PADDING.T)[1]], ids=["boolean", "additive"])
def test_attention_layers(mask):
    def attends(layer, x):
        y, weights = layer(normal(3, 2, 4, seed=1), x, x, mask)
        return pb.sum(y**2) + pb.sum(weights**2)

    def transforms(layer, x):
        names = ("src", "tgt", "memory")
        return unpadded(layer(x, x, **{f"{name}_key_padding_mask": mask for name in names}))

    for layer, loss in (
        (nn.MultiheadAttention(4, 2), attends),
        (nn.MultiheadAttention(4, 2), lambda layer, x: unpadded(layer(x, x, x, mask)[0])),
        (nn.Transformer(4, 2, 1, 1, 8, dropout=0), transforms),
    ):
        same_with_garbage(with_gradients(lambda f: f, layer, loss), normal(5, 2, 4), PADDING)


def test_ctc():
    f = pb.value_and_grad(
        lambda x: nn.ctc_loss(nn.log_softmax(x), [[1, 2], [3, 0]], [5, 2], [2, 1])
    )
    same_with_garbage(f, normal(5, 2, 4), PADDING)
