"""`autocast`, and the matmuls of bfloat16 that it leads to."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._runtime.cpu.host import LEVEL_VARIABLE, host
from pullback.testing import assert_close

rng = np.random.default_rng(0)


def whole_numbers(*shape):
    """Their products and sums are exact, in any order."""
    return rng.integers(-8, 9, shape).astype(np.float32)


def widened(x):
    return pb.astype(x, pb.float32)


@pytest.mark.parametrize("equation", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn"])
def test_matmuls_in_every_layout_and_at_awkward_sizes(equation):
    product = pb.jit(lambda a, b: pb.einsum(equation, widened(a), widened(b)) + 1)
    for m, k, n in [(32, 64, 32), (33, 47, 17), (5, 9, 131), (100, 2501, 70), (601, 33, 1100)]:
        a, b = (
            whole_numbers(*({"m": m, "k": k, "n": n}[x] for x in s))
            for s in equation[:5].split(",")
        )
        a[0, 0] = np.nan  # padding must not spread it
        found = product(*(pb.asarray(x, pb.bfloat16) for x in (a, b)))
        np.testing.assert_array_equal(found, np.einsum(equation, a, b, optimize=True) + 1)


def test_stacks_and_convolutions_with_their_gradients():
    def run(x, w):
        y = nn.conv2d(widened(x), widened(w), padding=1)
        return y, widened(x) @ widened(x).mT

    x, w, seed = (
        whole_numbers(3, 32, 9, 10),
        whole_numbers(48, 32, 3, 3),
        whole_numbers(3, 48, 9, 10),
    )
    halves = [pb.asarray(each, pb.bfloat16) for each in (x, w, seed)]

    def both(x, w, seed):
        slopes = pb.grad(lambda x, w: pb.sum(run(x, w)[0] * seed), argnums=(0, 1))(x, w)
        return run(x, w), pb.tree.map(lambda g: pb.astype(g, pb.bfloat16), slopes)

    with pb.config(compile="never"):
        wanted = pb.realize(both(*map(pb.asarray, (x, w, seed))))
    assert_close(pb.jit(both)(*halves), wanted, rtol=0, atol=0)


@pytest.mark.skipif(host().machine.pairs != "amx", reason="the tests above cover this CPU")
@pytest.mark.slow
def test_the_same_without_matrix_registers():
    tests = [__file__, "-q", "-p", "no:xdist", "-k", "layout and km"]
    level = {LEVEL_VARIABLE: "x86-64-v4+bf16"}
    subprocess.run([sys.executable, "-m", "pytest", *tests], env=os.environ | level, check=True)


def rounded(x, dtype=pb.bfloat16):
    return np.asarray(x).astype(dtype).astype(np.float64)


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float16])
def test_operands_and_results_are_rounded(dtype, tier):
    x, w, b = (pb.asarray(rng.normal(size=s), pb.float32) for s in [(6, 7), (5, 7), (5,)])
    with pb.autocast(dtype):
        found = x @ w.T, pb.einsum("ij,kj", x, w), pb.tensordot(x, w.T, 1), nn.linear(x, w, b) - 0
        found += (nn.conv1d(x[..., None], w[..., None], b)[..., 0],)
    product = rounded(x, dtype) @ rounded(w, dtype).T
    for y, wanted in zip(found, [product] * 3 + [product + np.asarray(b)] * 2, strict=True):
        assert y.dtype == dtype
        np.testing.assert_array_equal(rounded(y, dtype), rounded(wanted.astype("f"), dtype))


def test_what_stays_precise():
    x = pb.asarray(rng.normal(size=(4, 4)), pb.float32)
    wanted, seen = (pb.linalg.expm(x), pb.linalg.matrix_power(x, 3), x @ x), []
    with pb.autocast("cpu", dtype=pb.bfloat16):
        with pb.autocast(enabled=False):
            plain = x @ x
        assert_close(
            (pb.linalg.expm(x), pb.linalg.matrix_power(x, 3), plain), wanted, rtol=0, atol=0
        )
        assert (pb.astype(x, pb.float64) @ x).dtype == pb.float64
        assert nn.softmax(x @ x).dtype == nn.mse_loss(x @ x, x @ x).dtype == pb.float32
        (thread := threading.Thread(target=lambda: seen.append((x @ x).dtype))).start()
        thread.join()
    assert seen == [pb.float32] == [(x @ x).dtype]
    with pytest.raises(ValueError, match="bfloat16 or float16"):
        pb.autocast(pb.float32)


def test_jit_follows_the_block_that_it_is_called_in():
    square, x = pb.jit(lambda x: x @ x), pb.eye(2)
    with pb.profile() as profile:
        for _ in range(3):
            assert square(x).dtype == square(x).dtype == pb.float32
            assert pb.autocast()(square)(x).dtype == pb.bfloat16
    assert profile.traces == 2


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_keep_their_state_in_float32(kind):
    layer, x = kind(3, 4), pb.asarray(rng.normal(size=(5, 2, 3)), pb.float32)
    assert_close(pb.autocast()(layer)(x), layer(x), atol=0.03, rtol=0)


def test_training_reaches_the_loss_of_float32():
    def train(enabled):
        pb.random.seed(0)
        model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0).requires_grad_()
        optimizer, x = optim.Adam(model.parameters(), 0.01), pb.random.normal((8, 4, 16))
        for _ in range(30):
            optimizer.zero_grad()
            with pb.autocast(enabled=enabled):
                loss = nn.mse_loss(model(x), pb.roll(x, 1, axis=2))
            loss.backward()
            optimizer.step()
        assert all(p.dtype == p.grad.dtype == pb.float32 for p in model.parameters())
        return loss.item()

    with pb.config(compile="never"):
        mixed, plain = train(True), train(False)
    assert mixed != plain < 0.5
    assert mixed == pytest.approx(plain, rel=0.05)
