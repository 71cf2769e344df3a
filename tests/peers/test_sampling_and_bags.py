"""Grids, patches, bags, segments and SparseAdam against PyTorch and JAX, in all their modes."""

import itertools

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
PADDINGS = ["zeros", "border", "reflection"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def close(ours, theirs, tolerance=1e-9):
    theirs = pb.tree.map(lambda x: x.detach().numpy() if torch.is_tensor(x) else x, theirs)
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def compare(call, *arrays):
    """`call(functions, convert, *tensors)`: values and gradients, taped, jitted and mapped."""
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = call(functional, torch.tensor, *inputs)
    cotangent = normal(*y.shape, seed=9)
    want = y, torch.autograd.grad(y, inputs, torch.tensor(cotangent), materialize_grads=True)

    def both(*xs):
        y, pull = pb.vjp(lambda *xs: call(nn, pb.asarray, *xs), *xs)
        return y, tuple(pull(cotangent))

    close(pb.jit(both)(*arrays), want)
    mapped = pb.vmap(both)(*(np.stack([x[::-1], x]) for x in arrays))
    close(pb.tree.map(lambda x: x[1], mapped), want)
    taped = [pb.asarray(x).requires_grad_() for x in arrays]
    anchor = pb.zeros(()).requires_grad_()  # an empty selection leaves the tape
    (anchor + pb.sum(call(nn, pb.asarray, *taped) * cotangent)).backward()
    close(tuple(pb.zeros_like(x) if x.grad is None else x.grad for x in taped), want[1])


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        *itertools.product(["bilinear", "nearest", "bicubic"], [(5, 4), (1, 2)]),
        *itertools.product(["bilinear", "nearest"], [(3, 5, 4)]),
    ],
)
def test_grid_sample(mode, sizes, padding, align):
    grid = 1.5 * normal(2, *[4] * (len(sizes) - 1), 9, len(sizes))
    grid[0] = np.round(grid[0] * 4) / 4  # edges, centres of pixels, and ties between them
    if padding == "reflection":  # a tie that was reflected falls to either side by rounding
        grid[0] = np.clip(grid[0], -1, 1)
    x = normal(2, 3, *sizes)
    compare(lambda f, _, x, grid: f.grid_sample(x, grid, mode, padding, align), x, grid)


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 1, 3), (2, 1, 3, 1, 4)])
def test_affine_grid(size, align):
    theta = normal(2, len(size) - 2, len(size) - 1)
    compare(lambda f, _, theta: f.affine_grid(theta, size, align), theta)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "settings",
    [
        (3,),
        (2, 1, 0, 2),
        (2, 1, 0, 3),
        ((2, 3), (3, 1), (4, 1), (2, 3)),
        (1, 2, 2, 5),
        (4, 2, 1, 3),
    ],
)
def test_unfold_and_fold(settings, batch):
    x = normal(*batch, 2, 7, 8)
    compare(lambda f, _, x: f.unfold(x, *settings), x)
    columns = normal(*nn.unfold(x, *settings).shape)
    compare(lambda f, _, x: f.fold(x, (7, 8), *settings), columns)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_pixel_shuffles(batch):
    compare(lambda f, _, x: f.pixel_shuffle(x, 3), normal(*batch, 18, 2, 4))
    compare(lambda f, _, x: f.pixel_unshuffle(x, 3), normal(*batch, 2, 6, 9))


INDICES = np.array([4, 1, 1, 2, 2, 0, 3, 5, 2, 1, 4, 0])
BAGS = {
    "matrix": (INDICES.reshape(6, 2), None, False),
    "ragged": (INDICES, [0, 0, 3, 5, 5, 11, 12], False),
    "ended": (INDICES, [0, 3, 5, 5, 12], True),
    "empty": (INDICES[:0], [0, 0], False),
}


@pytest.mark.parametrize("padding", [None, 2, -1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("bags", BAGS)
def test_embedding_bag(bags, mode, padding):
    x, offsets, has_end = BAGS[bags]

    def call(f, convert, weight, scales=None):
        return f.embedding_bag(
            convert(x),
            weight,
            offsets and convert(offsets),
            mode="sum" if mode == "weighted" else mode,
            per_sample_weights=scales,
            include_last_offset=has_end,
            padding_idx=padding,
        )

    compare(call, np.round(normal(6, 7)), *[normal(*x.shape)] * (mode == "weighted"))  # with ties


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
def test_segments_against_jax(name):
    x = np.round(2 * normal(12, 3)).astype("float32")  # with ties and zeros
    ids = np.array([4, 1, 1, -1, 2, 0, 9, 4, 2, 1, 4, 0])
    ours, theirs = getattr(pb, f"segment_{name}"), getattr(jax.ops, f"segment_{name}")
    for values in (x, x.astype("int32")):
        close(ours(values, ids, 6, mode="drop"), np.asarray(theirs(values, ids, 6)))
        close(ours(values, abs(ids)), np.asarray(theirs(values, abs(ids))))
    if name != "prod":  # JAX has no derivative of that
        cotangent = normal(6, 3).astype("float32")
        want = jax.vjp(lambda x: theirs(x, ids, 6), x)[1](cotangent)[0]
        got = pb.vjp(lambda x: ours(x, ids, 6, mode="drop"), x)[1](cotangent)[0]
        close(got, np.asarray(want), 1e-6)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("style", ["tape", "grad", "jit"])
@pytest.mark.parametrize("rows", [12, 40_000])  # the larger is updated row by row
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_sparse_adam(kind, rows, style, maximize):
    theirs = getattr(torch.nn, kind)(rows, 16, padding_idx=3, sparse=True).double()
    ours = getattr(nn, kind)(rows, 16, padding_idx=3, sparse=True).double().requires_grad_()
    ours.load_state_dict(theirs.state_dict())
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": maximize}
    reference = torch.optim.SparseAdam(theirs.parameters(), **settings)
    optimizer = optim.SparseAdam(ours.parameters(), **settings)

    def step(x):
        if style == "tape":
            optimizer.zero_grad()
            pb.sum(pb.sin(ours(x))).backward()
            optimizer.step()
        else:
            optimizer.step(pb.grad(lambda m: pb.sum(pb.sin(m(x))))(ours))

    step, rng = pb.jit(step) if style == "jit" else step, np.random.default_rng(0)
    for count in range(6):
        x = rng.integers(0, 12, (2 + count, 3))
        reference.zero_grad()
        theirs(torch.tensor(x)).sin().sum().backward()
        reference.step()
        step(pb.asarray(x))
        close(ours.weight, theirs.weight)
        if count == 3:
            optimizer.load_state_dict(reference.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        close(optimizer.state_dict()["state"][0][key], reference.state_dict()["state"][0][key])


def test_one_trace_serves_all_batches():
    bag = nn.EmbeddingBag(9, 4, mode="max").double()

    def f(x, theta, tokens, offsets):
        y = nn.grid_sample(x, nn.affine_grid(theta, x.shape), padding_mode="border")
        y = nn.fold(nn.unfold(nn.pixel_shuffle(y, 2), 3, stride=2), 6, 3, stride=2)
        y = y * pb.sum(bag(tokens, offsets), axis=1)[:, None, None, None]
        return pb.sum(pb.segment_mean(pb.segment_softmax(y, offsets % 2), offsets % 3) ** 2)

    jitted, rng = pb.jit(f), np.random.default_rng(0)
    for batch in (5, 7, 8):
        x, theta = rng.normal(size=(batch, 4, 3, 3)), rng.normal(size=(batch, 2, 3))
        given = x, theta, rng.integers(9, size=2 * batch + 1), 2 * np.arange(batch)
        with pb.profile() as p:
            got = pb.realize(jitted(*given))
        assert_close(got, f(*given))
    assert p.traces == 0
