"""The rows of norms, softmax, and the primitives that they are made of."""

import numpy as np
import scipy.special
from table import Row, on_nodes

import pullback as pb
from pullback import nn
from pullback._primitives import fallback, moments, softmax
from pullback._primitives.arithmetic import less

REAL, ANY = ["float64"], ["float64", "complex128"]


def rows(n):
    return [(3, n)]


def factors(n):
    return [(2, 3, n), (2, n, 5)]


def along_rows(name, op, reference, kinds=REAL):
    return Row(name, on_nodes(lambda x: op.bind((x,), ((1,),))), reference, kinds, rows, smallest=2)


def of_rows(name, f, reference, kinds=REAL):
    return Row(name, f, reference, kinds, rows, smallest=2)


def labelled(name, op, reference):
    return Row(
        name,
        on_nodes(lambda x, hit: op(x, [1], hit)),
        reference,
        REAL,
        rows,
        fixed=lambda rng, n: [np.arange(n) == rng.integers(n, size=(3, 1))],
        smallest=2,
    )


def centred(x):
    return x - x.mean(1, keepdims=True)


def shares(x):
    return scipy.special.softmax(x, 1)


def logs(x):
    return scipy.special.log_softmax(x, 1)


ROWS = [
    Row("multiply_add", on_nodes(moments.multiply_add), lambda a, b, c: a * b + c, REAL,
        lambda n: [(n,)] * 3),
    Row("exp_nonpositive", on_nodes(softmax.exp_nonpositive), np.exp, REAL, low=-9, high=-0.1),
    Row("nonpositive", on_nodes(softmax.nonpositive), np.copy, REAL, high=-0.1),
    Row("rarely", on_nodes(lambda x: fallback.rarely(less(0, x), x)), lambda x: x * (x > 0), REAL,
        smooth=False),
    Row("matmul_no_nan", on_nodes(fallback.matmul_no_nan), np.matmul, REAL, factors),
    Row("masked_matmul", on_nodes(fallback.masked_matmul), np.matmul, REAL, factors),
    of_rows("euclidean_norm", lambda x: pb.linalg.norm(x, axis=1),
            lambda x: np.linalg.norm(x, axis=1)),
    of_rows("power_norm", lambda x: pb.linalg.norm(x, 3, 1), lambda x: np.linalg.norm(x, 3, 1)),
    of_rows("variance", lambda x: pb.var(x, 1), lambda x: x.var(1)),
    of_rows("standard_deviation", lambda x: pb.std(x, 1, ddof=1), lambda x: x.std(1, ddof=1)),
    along_rows("centre", moments.centre, centred),
    along_rows("normalize", moments.normalize,
               lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), ANY),
    Row("standardize", lambda x, eps: nn.layer_norm(x, x.shape[1], eps=eps),
        lambda x, eps: centred(x) / np.sqrt(x.var(1, keepdims=True) + eps), REAL,
        lambda n: [(3, n), ()], low=0.1, smallest=2),
    along_rows("softmax", softmax.softmax, shares),
    along_rows("safe_softmax", softmax.safe_softmax, shares),
    along_rows("log_softmax", softmax.log_softmax, logs),
    of_rows("logsumexp", lambda x: pb.logsumexp(x, 1), lambda x: scipy.special.logsumexp(x, 1)),
    labelled("cross_entropy", softmax.cross_entropy, lambda x, hit: -logs(x)[hit][:, None]),
    labelled("cross_entropy_slope", softmax.cross_entropy_slope, lambda x, hit: shares(x) - hit),
]  # fmt: skip
