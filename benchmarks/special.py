"""The special functions under `jit`, against SciPy: `python benchmarks/special.py [size]`.

The target is twice SciPy's speed on a million elements. "First call" includes compiling unless the
code is cached on disk, and "eager" is a call on ten elements, with its result read.
"""

import sys
import time
import timeit
from functools import partial

import numpy as np
import scipy.special

import pullback as pb

TARGET = 2


def cases(size):
    rng = np.random.default_rng(0)
    x, p, q = rng.normal(0, 3, size), rng.random(size), rng.random(size)
    a, b = rng.uniform(0.1, 20, (2, size))
    c, d = 10 ** rng.uniform(-3, 5, (2, size))
    for names, label, arguments in (
        ("ndtr log_ndtr erfcx expit log_expit gamma i0 i0e i1 i1e j0 j1", "", [x]),
        ("i0e j0", ", wide", [10 * x]),
        ("ndtri erfcinv logit entr", "", [p]),
        ("xlogy xlog1py rel_entr", "", [p, q]),
        ("betaln beta gammainc gammaincc", "", [a, b]),
        ("betainc", "", [a, b, p]),
        ("gammainc", ", wide", [c, np.maximum(rng.gamma(c), 1e-30)]),
        ("betainc", ", wide", [c, d, np.maximum(rng.beta(c, d), 1e-30)]),
    ):
        for name in names.split():
            yield name + label, getattr(pb.special, name), getattr(scipy.special, name), arguments
    for name, fixed, arguments in (("polygamma", [1], [a]), ("sph_harm_y", [6, 2], [3 * p, 6 * q])):
        ours, theirs = (partial(getattr(s, name), *fixed) for s in (pb.special, scipy.special))
        yield name, ours, theirs, arguments


def best(f, *arguments, repeat=5):
    return min(timeit.repeat(lambda: np.asarray(f(*arguments)), number=1, repeat=repeat))


def main(size):
    print(f"{'':24} {'ns each':>8} {'SciPy':>8} {'ratio':>6} {'first call':>11} {'eager':>10}")
    missed = []
    for name, ours, theirs, wide in cases(size):
        for dtype in ("float64", "float32"):
            arrays = [x.astype(dtype) for x in wide]
            tensors, jitted = pb.realize(list(map(pb.asarray, arrays))), pb.jit(ours)
            start = time.perf_counter()
            result = np.asarray(jitted(*tensors))
            first = time.perf_counter() - start
            want = theirs(*(x.astype(float) for x in arrays)).astype(result.dtype)
            np.testing.assert_allclose(result, want, 1e-5, 1e-6, err_msg=name)
            fast, slow = best(jitted, *tensors), best(theirs, *arrays, repeat=3)
            eager = best(ours, *(pb.asarray(x[:10]) for x in arrays))
            print(
                f"{name:16} {dtype} {fast / size * 1e9:8.1f} {slow / size * 1e9:8.1f} "
                f"{slow / fast:6.1f} {first:9.2f} s {eager * 1e6:7.0f} us"
            )
            missed += [f"{name} {dtype}"] * (slow < TARGET * fast)
    print(f"Below {TARGET}x:", ", ".join(missed) or "none")


if __name__ == "__main__":
    np.seterr(over="ignore")
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
