"""Every function of `nn` and every optimiser against PyTorch, in values and gradients."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as torch_nn

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

TOLERANCE = {np.float32: 2e-5, np.float64: 1e-11}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def close(ours, theirs, dtype):
    theirs = [x.detach().numpy() for x in theirs]
    assert_close(list(ours), theirs, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype], equal_nan=True)


def agree(f, arrays, dtype):
    """Compare `f(library, convert, *arrays)`, and its gradients for a random cotangent."""

    def typed(x):
        return x.astype(dtype) if x.dtype.kind == "f" else x

    theirs = [torch.tensor(typed(x), requires_grad=True) for x in arrays]
    result = f(torch_nn, lambda x: torch.tensor(typed(x)), *theirs)
    cotangent = typed(normal(*result.shape))
    expected = result, *torch.autograd.grad(result, theirs, torch.tensor(cotangent))
    value, pull = pb.vjp(lambda *xs: f(nn, typed, *xs), *map(typed, arrays))
    close(pb.realize((value, *pull(cotangent))), expected, dtype)


FUNCTIONS = {
    "linear": (lambda f, *xs: f.linear(*xs), normal(2, 7, 5), normal(3, 5), normal(3)),
    "linear_vector": (lambda f, *xs: f.linear(*xs), normal(5), normal(3, 5)),
    "linear_dot": (lambda f, *xs: f.linear(*xs), normal(7, 5), normal(5)),
    "relu": (lambda f, x: f.relu(x), np.array([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan])),
    "gelu": (lambda f, x: f.gelu(x), np.linspace(-12, 12, 97)),
    "gelu_tanh": (lambda f, x: f.gelu(x, approximate="tanh"), np.linspace(-12, 12, 97)),
    "softmax": (lambda f, x: f.softmax(x, -1), 5 * normal(6, 37)),
    "softmax_inner": (lambda f, x: f.softmax(x, 1), normal(3, 5, 4)),
    "softmax_masked": (lambda f, x: f.softmax(x, 1), np.array([[0, -np.inf, 1]])),
    "log_softmax": (lambda f, x: f.log_softmax(x, -1), 5 * normal(6, 37)),
    "log_softmax_first": (lambda f, x: f.log_softmax(x, 0), normal(3, 5, 4)),
    "layer_norm": (
        lambda f, x, w, b: f.layer_norm(x, (37,), w, b),
        *(normal(6, 37), normal(37), normal(37)[::-1]),
    ),
    "layer_norm_2d": (lambda f, x: f.layer_norm(x, (5, 4), eps=0.1), normal(3, 5, 4)),
    "layer_norm_bias": (lambda f, x, b: f.layer_norm(x, (4,), bias=b), normal(3, 4), normal(4)),
}


@dtypes
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, dtype, tier):
    f, *arrays = FUNCTIONS[name]
    agree(lambda library, _, *xs: f(library, *xs), arrays, dtype)


def check_cross_entropy(shape, indexed, weighted, dtype, **options):
    rng, axis = np.random.default_rng(0), min(1, len(shape) - 1)
    labels = np.asarray(rng.integers(0, 5, np.delete(shape, axis)))
    if labels.ndim:
        labels.flat[1] = options.get("ignore_index", -100)
    weight = rng.uniform(0.5, 2, 5)

    def loss(library, convert, x, shares=None):
        target = convert(labels) if indexed else shares
        return library.cross_entropy(x, target, convert(weight) if weighted else None, **options)

    agree(loss, [3 * normal(*shape)] + ([] if indexed else [rng.uniform(size=shape)]), dtype)


@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 5, 2, 4)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("indexed", "weighted", "smoothing"), list(product([True, False], [True, False], [0.0, 0.3]))
)
def test_cross_entropy_options(shape, reduction, indexed, weighted, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check_cross_entropy(shape, indexed, weighted, np.float64, **options)


@dtypes
def test_cross_entropy_on_both_tiers(dtype, tier):
    check_cross_entropy((7, 5), True, False, dtype, ignore_index=2)
    check_cross_entropy((3, 5, 2), True, True, dtype, label_smoothing=0.1)
    check_cross_entropy((7, 5), False, True, dtype)


def test_cross_entropy_with_everything_ignored():
    labels = np.full(3, -100)
    agree(lambda f, convert, x: f.cross_entropy(x, convert(labels)), [normal(3, 5)], np.float64)


OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
]


def mlp(library):
    return library.Sequential(library.Linear(6, 9), library.ReLU(), library.Linear(9, 4))


@dtypes
@pytest.mark.parametrize("how", ["jit", "tape"])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_training(name, options, how, dtype):
    torch.manual_seed(0)
    theirs = mlp(torch.nn).to(getattr(torch, dtype.__name__))
    state = theirs.state_dict()
    ours = pb.tree.map_with_path(lambda path, _: pb.asarray(state[".".join(path)]), mlp(nn))
    assert repr(ours) == repr(theirs)
    assert list(dict(ours.named_parameters())) == list(state)
    peer = getattr(torch.optim, name)(theirs.parameters(), **options)
    optimizer = getattr(optim, name)(ours.parameters(), **options)

    def loss(model, x, y):
        return nn.cross_entropy(model(x), y)

    def on_the_tape(x, y):
        optimizer.zero_grad()
        loss(ours.requires_grad_(), x, y).backward()
        optimizer.step()

    jitted = pb.jit(lambda x, y: optimizer.step(pb.grad(loss)(ours, x, y)))
    y = np.arange(8) % 4
    for x in normal(6, 8, 6).astype(dtype):
        (jitted if how == "jit" else on_the_tape)(x, y)
        peer.zero_grad()
        torch_nn.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y)).backward()
        peer.step()
        optimizer.lr *= 0.9
        peer.param_groups[0]["lr"] *= 0.9
    close(ours.parameters(), theirs.parameters(), dtype)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_complex_parameters_and_missing_gradients(name, options):
    start = [normal(3) + 1j * normal(3)[::-1], normal(2)]
    ours, theirs = list(map(pb.asarray, start)), list(map(torch.tensor, start))
    optimizer = getattr(optim, name)(ours, **options)
    peer = getattr(torch.optim, name)(theirs, **options)
    for turn, (a, b) in enumerate(normal(6, 2, 3)):
        grads = [a + 1j * b, a[:2] if turn % 3 else None]
        optimizer.step(grads)
        for x, g in zip(theirs, grads, strict=True):
            x.grad = None if g is None else torch.tensor(g)
        peer.step()
    close(ours, theirs, np.float64)
