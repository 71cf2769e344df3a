"""Random programs that write aliased tensors inside nested transformations, against NumPy."""

import random

import numpy as np
import pytest
from numerics import close, normal, slope

import pullback as pb

SIZE = 600  # large enough to be updated in place

WRITES = [
    lambda xp, a, b: a.__iadd__(0.5 * xp.sin(b)),
    lambda xp, a, b: a.__imul__(xp.cos(b[3])),
    lambda xp, a, b: a.__setitem__(..., b[::-1].copy()),
    lambda xp, a, b: a.__setitem__(..., b.copy()),
    lambda xp, a, b: a.__setitem__(slice(1, 4), b[:3] * 0.5),
    lambda xp, a, b: a.__setitem__([0, 3], xp.sum(b[:5]) * 0.2),
]


def transformed(name, f):
    """`f(a, b)` through a transformation, and what that means in plain Python."""

    def twice(a, b):
        return f(a, b) + f(a, b)

    def scanned(a, b):
        return pb.scan(lambda total, _: (total + f(a, b), None), 0.0, length=2)[0]

    def carried(a, b):
        return pb.sum(pb.scan(lambda c, _: (c, f(*c)), (a, b), length=2)[1])

    def looped(a, b):
        return pb.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + f(a, b)), (0, 0.0))[1]

    def swapped(a, b):
        return f(b, a)

    return {
        "jit": (pb.jit(f), f),
        "checkpoint": (pb.checkpoint(f), f),
        "vjp": (lambda a, b: pb.vjp(f, a, b)[0], f),
        "vmap": (pb.vmap(f, None, None, axis_size=2), f),
        "cond": (
            lambda a, b: pb.cond(a[5] > 0, f, swapped, a, b),
            lambda a, b: (f if a[5] > 0 else swapped)(a, b),
        ),
        "scan": (scanned, twice),
        "carry": (carried, twice),
        "while": (looped, twice),
    }[name]


def function(rng, xp, state, depth):
    """A function of two tensors that calls others on any of them and of the closed-over `state`."""
    if depth == 0:
        write = rng.choice(WRITES)
        callees = [lambda a, b: (write(xp, a, b), a[3] * b[0])[1]]
    else:
        names = ["jit", "jit", "checkpoint", "vjp", "vmap", "cond", "scan", "carry", "while"]
        callees = [
            transformed(rng.choice(names), function(rng, xp, state, rng.randrange(depth)))[xp is np]
            for _ in range(2)
        ]
    calls = [
        (f, rng.randrange(4), rng.randrange(4)) for f in callees for _ in range(1 + bool(depth))
    ]

    def run(a, b):
        tensors = [a, b, *state]
        return sum(f(tensors[i], tensors[j]) for f, i, j in calls)

    return run


def outcome(xp, seed, start):
    """Everything that a user could see afterwards, including copies taken on the way."""
    tensors = [start[i] * 1 for i in range(4)]
    rng, seen = random.Random(seed), []
    f = function(rng, xp, tensors[:2], 2)
    for _ in range(2):
        seen.append(rng.choice(tensors)[:].copy())
        seen.append(xp.reshape(f(rng.choice(tensors), rng.choice(tensors)), (1,)))
    return xp.concat(seen + tensors)


def check_values(seed):
    start = normal(seed, 4, SIZE)
    close(outcome(pb, seed, pb.asarray(start)), outcome(np, seed, start), 1e-9, 1e-9)


def check_gradient(seed):
    start, direction = normal(seed, 2, 4, 6)
    want = slope(lambda t: np.sum(np.sin(outcome(np, seed, start + t * direction))), 1e-6)
    gradient = pb.grad(lambda x: pb.sum(pb.sin(outcome(pb, seed, x))))(start)
    close(np.sum(np.asarray(gradient) * direction), want, 1e-5, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_on_the_reference_tier(seed):
    with pb.config(compile="never"):
        check_values(seed)
        check_gradient(seed)


@pytest.mark.parametrize("seed", range(12, 18))
def test_compiled(seed):
    with pb.config(compile="always"):
        check_values(seed)
