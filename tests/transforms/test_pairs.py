"""The transformations nested in every order, against Python loops and finite differences.

Each case turns a function on three numbers into another, once with pullback and once with NumPy.
"""

import itertools

import numpy as np
import pytest
from numerics import close, numeric_grad, slope

import pullback as pb

X, W, STEPS = np.array([0.3, -0.5, 0.8]), np.array([0.7, -0.4, 0.2]), np.array([0.9, -0.6])


class Real:
    def __init__(self, stateful):
        self.stateful, self.state = stateful, pb.asarray(0.5, dtype=pb.float64)

    def base(self, x):
        if self.stateful:
            self.state[...] = 0.75 * self.state + 0.3
        return pb.sin(x) * self.state + 0.25 * x * pb.sum(x)

    def grad(self, f, x):
        return pb.grad(lambda x: pb.sum(f(x) * W))(x)

    def jvp(self, f, x):
        return pb.jvp(f, (x,), (x * W,))[1]

    def vmap(self, f, x):
        return STEPS @ pb.vmap(f)(STEPS[:, None] * x)

    def jit(self, f, x):
        return pb.jit(f)(x)

    def checkpoint(self, f, x):
        return pb.checkpoint(f)(x)

    def scan(self, f, x):
        last, earlier = pb.scan(lambda c, s: (f(c * s + 0.1 * x), c), x, STEPS)
        return last + STEPS @ earlier

    def cond(self, f, x):
        # State cannot be written under a condition that differs over a batch.
        test = (self.state if self.stateful else x[0]) > 0
        return pb.cond(test, f, pb.cos, x) + pb.cond(~test, lambda x: f(0.5 * x), pb.tanh, x)

    def while_loop(self, f, x):
        trips = 2 if self.stateful else pb.where(x[0] > 0, 2, 1)
        return pb.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


class Plain:
    def __init__(self, stateful):
        self.stateful, self.state = stateful, 0.5

    def base(self, x):
        if self.stateful:
            self.state = 0.75 * self.state + 0.3
        return np.sin(x) * self.state + 0.25 * x * np.sum(x)

    def as_one_call(self, f):
        """However often the result is called, the state changes as if `f` ran once."""
        before = self.state

        def again(x):
            self.state = before
            return f(x)

        return again

    def grad(self, f, x):
        return numeric_grad(self.as_one_call(lambda x: f(x) @ W), x, 4e-3)

    def jvp(self, f, x):
        return slope(self.as_one_call(lambda t: f(x + t * x * W)), 4e-3)

    def vmap(self, f, x):
        return STEPS @ list(map(self.as_one_call(f), STEPS[:, None] * x))

    def jit(self, f, x):
        return f(x)

    checkpoint = jit

    def scan(self, f, x):
        carry, total = x, 0
        for s in STEPS:
            carry, total = f(carry * s + 0.1 * x), total + s * carry
        return carry + total

    def cond(self, f, x):
        if (self.state if self.stateful else x[0]) > 0:
            return f(x) + np.tanh(x)
        return np.cos(x) + f(0.5 * x)

    def while_loop(self, f, x):
        return f(f(x)) if self.stateful or x[0] > 0 else f(x)


NAMES = ["grad", "jvp", "vmap", "jit", "checkpoint", "scan", "cond", "while_loop"]


def nested(world, names):
    if not names:
        return world.base
    return lambda x: getattr(world, names[0])(nested(world, names[1:]), x)


def check(names, stateful):
    real, plain = Real(stateful), Plain(stateful)
    close(nested(real, names)(pb.asarray(X)), nested(plain, names)(X), rtol=1e-6, atol=1e-6)
    close(real.state, plain.state)


@pytest.mark.parametrize("stateful", [False, True], ids=["pure", "stateful"])
@pytest.mark.parametrize("inner", NAMES)
@pytest.mark.parametrize("outer", NAMES)
def test_every_ordered_pair(tier, outer, inner, stateful):
    check([outer, inner], stateful)


@pytest.mark.parametrize("outer", ["grad", "jvp", "vmap"])
@pytest.mark.parametrize("middle", NAMES)
def test_triples(outer, middle):
    with pb.config(compile="never"):
        for turn, inner in enumerate(NAMES):
            check([outer, middle, inner], stateful=(turn + NAMES.index(middle)) % 2)


# Each wraps a function that gives draws whatever its argument, and gives all that it drew.
DRAWING = {
    "grad": lambda f, x: pb.grad(lambda x: (x * x, f(x)), has_aux=True)(x)[1],
    "jvp": lambda f, x: pb.jvp(f, (x,), (x,))[0],
    "vmap": lambda f, x: pb.vmap(f)(pb.stack([x, x])),
    "jit": lambda f, x: pb.jit(f)(x),
    "checkpoint": lambda f, x: pb.checkpoint(f)(x),
    "scan": lambda f, x: pb.scan(lambda c, _: (c, f(c)), x, length=2)[1],
    "cond": lambda f, x: pb.cond(x > 0, f, lambda x: -f(x), x),
}


def drawing(names, rng):
    if not names:
        return lambda x: x * pb.random.uniform(3, dtype=pb.float64, rng=rng)
    return lambda x: DRAWING[names[0]](drawing(names[1:], rng), x)


@pytest.mark.parametrize("names", list(itertools.product(DRAWING, repeat=2)), ids="-".join)
def test_draws_are_independent_and_replayed(tier, names):
    rng, one = pb.random.Generator(5), pb.asarray(1.0, dtype=pb.float64)
    f = drawing(names, rng)
    first, second = np.asarray(f(one)), np.asarray(f(one))
    assert len({*first.flat, *second.flat}) == 2 * first.size
    if "vmap" not in names:  # then the stream is the one that a plain loop gets
        rng.seed(5)
        close(first.ravel(), np.ravel([drawing([], rng)(one) for _ in range(first.size // 3)]))
    rng.seed(5)
    # The function is linear, so the gradient is right only if it saw the forward pass's draws.
    close(pb.grad(lambda x: pb.sum(f(x) ** 2))(one), 2 * np.sum(first**2))
    close(f(one), second)
