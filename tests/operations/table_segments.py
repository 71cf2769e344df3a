"""The rows of segment reductions, and of the layers that gather and scatter by data."""

import numpy as np
import scipy.ndimage
from table import Row

import pullback as pb
from pullback import nn

REAL = ["float64"]


def by_segment(name, reduce, kinds=REAL):
    """The ids are 0, 1 and 3, so segment 2 is empty."""
    return Row(
        name,
        lambda x, ids: pb.tanh(getattr(pb, name)(x, ids, 4)),  # which keeps infinities out of sums
        lambda x, ids: np.tanh([reduce(x[ids == at]) for at in range(4)]),
        kinds,
        lambda n: [(n, 2)],
        low=-1,
        high=1,
        fixed=lambda rng, n: [rng.choice([0, 1, 3], n)],
    )


def shares(x, ids):
    return np.array([np.exp(v) / np.exp(x[ids == at]).sum() for v, at in zip(x, ids, strict=True)])


def sampled(image, grid):
    points = ((grid[0, 0, :, ::-1] + 1) * image.shape[2:] - 1) / 2
    values = scipy.ndimage.map_coordinates(image[0, 0], points.T, order=1, mode="grid-constant")
    return values[None, None, None]


def folded(x):
    """Patches of 3 at a stride of 2."""
    y = np.zeros(2 * x.shape[1] + 1)
    np.add.at(y, np.add.outer(np.arange(3), 2 * np.arange(x.shape[1])), x)
    return y[None, None]


ROWS = [
    by_segment("segment_sum", lambda x: x.sum(0)),
    by_segment("segment_prod", lambda x: x.prod(0)),
    by_segment("segment_max", lambda x: x.max(0, initial=-np.inf)),
    by_segment("segment_min", lambda x: x.min(0, initial=np.inf)),
    by_segment("segment_mean", lambda x: x.sum(0) / max(len(x), 1)),
    Row("segment_softmax", lambda x, ids: pb.segment_softmax(x, ids, 3), shares, REAL,
        fixed=lambda rng, n: [rng.integers(3, size=n)]),
    Row("embedding_bag", lambda w, x: nn.embedding_bag(x, w, [0, 1], mode="max"),
        lambda w, x: np.stack([w[x[0]], w[x[1:]].max(0)]), REAL, lambda n: [(n, 2)],
        fixed=lambda rng, n: [rng.integers(n, size=4)], smallest=1),
    Row("grid_sample", nn.grid_sample, sampled, REAL, lambda n: [(1, 1, 2, 3), (1, 1, n, 2)],
        low=-1.2, high=1.2),
    Row("fold", lambda x: nn.fold(x, (1, 2 * x.shape[1] + 1), (1, 3), stride=2), folded, REAL,
        lambda n: [(3, n)], smallest=1),
]  # fmt: skip
