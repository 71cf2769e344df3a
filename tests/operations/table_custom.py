"""The rows of users' own code."""

import numpy as np
from table import Row

import pullback as pb

FLOATS = ["float32", "float64"]


@pb.kernel
def running(i, x, out):
    for j in pb.kernel.range(i + 1):
        out[i] += x[j]


ROWS = [
    Row(
        "kernel",
        lambda x: running(x, grid=x.shape, out=pb.Spec(x.shape, x.dtype)),
        np.cumsum,
        FLOATS,
        low=0,
        smooth=False,
    ),
    Row(
        "callback",
        lambda x: pb.callback(np.sort, pb.Spec(x.shape, x.dtype), x),
        np.sort,
        FLOATS,
        smooth=False,
    ),
]
