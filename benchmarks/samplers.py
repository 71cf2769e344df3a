"""The time of a sample from each rejection sampler of `pb.random`, beside NumPy's.

python benchmarks/samplers.py [samples]
"""

import sys
import timeit
from functools import partial

import numpy as np

import pullback as pb

CASES = [
    ("gamma", "standard_gamma", (0.3,)),
    ("gamma", "standard_gamma", (2.5,)),
    ("beta", "beta", (2.0, 3.0)),
    ("t", "standard_t", (4.0,)),
    ("poisson", "poisson", (3.0,)),
    ("poisson", "poisson", (300.0,)),
    ("poisson", "poisson", (1e12,)),
    ("binomial", "binomial", (20, 0.2)),
    ("binomial", "binomial", (10**6, 0.2)),
]


def nanoseconds(draw, count):
    return min(timeit.repeat(lambda: np.asarray(draw(count)), number=1, repeat=4)) / count * 1e9


def main(count=1_000_000):
    rng = np.random.default_rng(0)
    print(f"{'ns for each sample':28}{'pullback':>10}{'NumPy':>10}")
    for name, numpy_name, parameters in CASES:
        ours = nanoseconds(partial(getattr(pb.random, name), *parameters), count)
        theirs = nanoseconds(partial(getattr(rng, numpy_name), *parameters), count)
        print(f"{name + str(list(parameters)):28}{ours:10.1f}{theirs:10.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
