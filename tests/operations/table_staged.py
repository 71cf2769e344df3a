"""The rows of attention, of sizes that depend on data, and of effects."""

import numpy as np
import scipy.special
from table import Row, on_nodes

import pullback as pb
from pullback._primitives.views import zeros
from pullback._support.dtypes import int64
from pullback._tensor.effects import AFTER

FLOATS = ["float32", "float64"]


def heads(n):
    return [(2, n + 7, 3), (2, n + 1, 3), (2, n + 1, 4)]


def shares(q, k):
    return scipy.special.softmax(q @ k.mT / np.sqrt(3), axis=-1)


def to_values(q, k, v):
    return pb.grad(lambda v: pb.sum(pb.nn.scaled_dot_product_attention(q, k, v) ** 2) / 8)(v)


def doubled(x, trips):
    def step(carry):
        return carry[0] - 1, pb.concat([carry[1], pb.sin(carry[1])])

    return pb.sum(pb.while_loop(lambda carry: carry[0] > 0, step, (trips, x))[1])


def doubled_in_numpy(x, trips):
    for _ in range(trips):
        x = np.concat([x, np.sin(x)])
    return x.sum()


ROWS = [
    Row(
        "attend",
        pb.nn.scaled_dot_product_attention,
        lambda q, k, v: shares(q, k) @ v,
        FLOATS,
        heads,
    ),
    Row(
        "attend_back",
        to_values,
        lambda q, k, v: shares(q, k).mT @ shares(q, k) @ v / 4,
        FLOATS,
        heads,
    ),
    Row(
        "measure",
        pb.jit(lambda x, mask: pb.sum(x[mask] ** 2)),
        lambda x, mask: np.sum(x[mask] ** 2),
        ["float64"],
        fixed=lambda rng, n: [rng.random(n) < 0.5],
        sizing=1,
    ),
    Row(
        "grow",
        doubled,
        doubled_in_numpy,
        ["float64"],
        fixed=lambda rng, n: [np.array(rng.integers(1, 4))],
        sizing=1,
    ),
    Row("after", on_nodes(lambda x: AFTER(x, zeros((), int64))[0]), np.copy, FLOATS, smooth=False),
]
