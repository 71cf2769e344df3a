"""Transformations, and the rest of the array library, give what they give on the processor."""

import re

import numpy as np
import pytest
from checks import assert_as_on_the_processor, computed, floats, on
from numerics import line_of

import pullback as pb


def energy(x):
    return pb.sum(pb.tanh(x @ x.T) * pb.arange(len(x), device=x.device))


def taped(x):
    x = x.detach().requires_grad_()
    energy(x).backward()
    pb.jit(energy)(x).backward()
    return x.grad


def with_state(x):
    total = pb.zeros_like(x)

    @pb.jit
    def add(row):
        total[1] += row + pb.random.normal(3)

    add(x[0]), add(x[1])
    return total


def for_all_sizes(x):
    f = pb.compile(pb.grad(lambda x: pb.sum(pb.tanh(x @ x.T))), pb.Spec(("n", 3), pb.float32))
    return f(x), f(x[:1]), f(x[:0])


def structured(x):
    diagonal = pb.structured(x[0], (0, 0))
    gradient = pb.grad(lambda d: pb.sum((x @ d) ** 2))(diagonal)
    return (diagonal @ diagonal).payload, gradient.payload, diagonal + x[:3]


def drawn(x):
    noisy = pb.checkpoint(lambda x: pb.sum(x * pb.random.uniform(x.shape)))
    each = pb.vmap(lambda row: row + pb.random.uniform(3))
    return pb.grad(noisy)(x), each(x), pb.scan(lambda c, row: (c, each(row[None])), x, x)[1]


CASES = {
    "value_and_grad": pb.value_and_grad(energy),
    "unused": lambda x: pb.grad(lambda x, y: pb.sum(x), (0, 1))(x, x),
    "constant": lambda x: pb.jit(lambda x: (pb.ones(2), x))(x),
    "linearize": lambda x: pb.linearize(energy, x)[1](x),
    "jacobians": lambda x: (pb.jacfwd(pb.tanh)(x), pb.jacrev(pb.tanh)(x)),
    "hessian": pb.hessian(energy),
    "scan": pb.grad(lambda x: pb.scan(lambda c, row: (pb.tanh(c + row @ row), c), 0.0, x)[0]),
    "cond": pb.vmap(lambda row: pb.cond(row[0] > 0, pb.tanh, pb.negative, row)),
    "while_loop": lambda x: pb.while_loop(lambda y: pb.max(y) < 99, lambda y: y * 2, x),
    "tape": taped,
    "state": with_state,
    "compile": for_all_sizes,
    "structured": structured,
    "draws": drawn,
    "einsum": pb.grad(lambda x: pb.einsum("ij,kj,kl,il->", x, x, x, x)),
    "mask": lambda x: (x[x > 0], pb.jit(pb.grad(lambda x: pb.sum(x[x > 0] ** 2)))(x)),
    "unique": lambda x: (pb.unique_counts(pb.round(x)), pb.nonzero(x > 0)),
    "repeat": lambda x: pb.repeat(x, pb.astype(x[:, 0] > 0, pb.int64) + 1, axis=0),
    "searching": lambda x: (pb.searchsorted(pb.sort(x[0]), x), pb.argmax(x, axis=0)),
    "statistics": lambda x: (pb.std(x), pb.median(x, axis=0), pb.linalg.norm(x)),
}


@pytest.mark.parametrize("name", CASES)
def test_as_on_the_processor(place, name):
    assert_as_on_the_processor(place, lambda device: CASES[name](on(device, floats(4, 3))))


def test_arrays_passed_to_jit_go_to_the_default_device(device):
    with pb.config(device=device):
        assert computed(device, pb.jit(pb.negative)(np.ones(2))).tolist() == [-1, -1]


def test_check_grads(device):
    x, seen = on(device, floats(2, 3).astype(float)), set()
    pb.testing.check_grads(lambda x: seen.add(x.device) or pb.sum(x * x * x), (x,), order=2)
    assert seen == {device}
    with pytest.raises(AssertionError, match="finite differences"):
        pb.testing.check_grads(lambda x: x * pb.stop_gradient(x), (x,))


def test_profile(device):
    f, x = pb.jit(lambda x: pb.sum(x * 3 - x)), on(device, floats(77))  # made
    with pb.profile() as first:
        f(x)
    with pb.profile() as second:
        f(x), f(x)
    assert (first.traces, second.traces, second.compilations) == (1, 0, 0)
    assert second.launches == 2 * first.launches > 0
    assert re.search(line_of("made"), str(second))


def test_check_nans(device):
    x = on(device, floats(9))
    with pb.config(check_nans=True):
        assert computed(device, x * 2).shape == (9,)
        with pytest.raises(FloatingPointError, match=line_of("here")):
            pb.jit(lambda x: pb.sum(pb.sqrt(x)))(x)  # here
