"""Making the inputs of edge cases."""

import numpy as np

import pullback as pb

INF, NAN = np.inf, np.nan
FLOATS = [pb.float16, pb.bfloat16, pb.float32, pb.float64]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def put(values, dtype=None):
    return pb.asarray(np.array(values, dtype=dtype))


def tiled(values, n, dtype="float64"):
    return np.resize(np.array(values, dtype=dtype), n)


def wide(x):
    return np.asarray(x).astype("complex128" if np.iscomplexobj(x) else "float64")


def each(run, f, *cases):
    """`f` on each case, all in one program."""
    tensors = [pb.tree.map(pb.asarray, case) for case in cases]
    return pb.realize(run(lambda cases: [f(case) for case in cases])(tensors))
