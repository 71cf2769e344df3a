"""Sparse products under `pb.jit`, against SciPy's. The target is 1.2 times its speed on two cores.

python benchmarks/sparse.py [--entries 1e4 1e5] [--columns 1 8 64] [--dtype float32] [--closure]

Each cell is SciPy's time over ours, from the best of several rounds that take turns. SciPy has no
derivatives, so for the gradient it runs the same product, transposed product and sampled product.
"""

import argparse
import time

import numpy as np
import scipy.sparse

import pullback as pb

MAX_SAMPLED = 2e8  # elements of the temporaries that NumPy needs for a gradient


def laplacian(entries, rng):
    side = round((entries / 5) ** 0.5)
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))


def from_rows(rows, size, rng):
    places = rows.astype(np.int32), rng.integers(size, size=len(rows), dtype=np.int32)
    return scipy.sparse.csr_array((rng.normal(size=len(rows)), places), (size, size))


def uniform(entries, rng):
    return from_rows(rng.integers(entries // 16, size=entries), entries // 16, rng)


def power_law(entries, rng):
    """The degrees have a Pareto tail, and the hubs come first."""
    weights = np.arange(1, entries // 10 + 1) ** -0.8
    return from_rows(
        rng.choice(len(weights), entries, p=weights / weights.sum()), len(weights), rng
    )


def compare(ours, theirs, seconds):
    """The best time of each, after a check that they agree."""
    for mine, reference in zip(*map(pb.tree.leaves, (ours(), theirs())), strict=True):
        np.testing.assert_allclose(mine, reference, atol=1e-4 * np.abs(reference).max())
    best = [np.inf, np.inf]
    for _ in range(5):
        for at, f in enumerate((ours, theirs)):
            start, calls = time.perf_counter(), 0
            while (spent := time.perf_counter() - start) < seconds / 10:
                f()
                calls += 1
            best[at] = min(best[at], spent / calls)
    return best


def list_cases(m, x, closure):
    a, tensor, transposed = pb.sparse.asarray(m), pb.realize(pb.asarray(x)), m.T
    rows = np.repeat(np.arange(m.shape[0]), np.diff(m.indptr))

    def compiled(f):
        if closure:
            run = pb.jit(lambda x: f(a, x))
            return lambda: pb.realize(run(tensor))
        run = pb.jit(f)
        return lambda: pb.realize(run(a, tensor))

    def by_hand():
        y = m @ x
        sampled = np.einsum("k...,k...->k...", y[rows], x[m.indices])
        return sampled if x.ndim == 1 else sampled.sum(1), transposed @ y

    yield "a @ x", compiled(lambda a, x: a @ x), lambda: m @ x
    yield "a.T @ x", compiled(lambda a, x: a.T @ x), lambda: transposed @ x
    if m.nnz * x[0].size <= MAX_SAMPLED:
        gradient = pb.grad(lambda a, x: pb.sum((a @ x) ** 2) / 2, (0, 1))
        yield "gradient", compiled(gradient), by_hand


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--entries", type=float, nargs="+", default=[1e4, 1e5, 1e6, 1e7])
    parser.add_argument("--columns", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each cell")
    parser.add_argument("--closure", action="store_true", help="close over the matrix")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for make in (laplacian, uniform, power_law):
        for entries in options.entries:
            m = make(int(entries), rng).astype(options.dtype)
            for columns in options.columns:
                shape = (m.shape[1], columns)[: 1 + (columns > 1)]
                x, cells = rng.normal(size=shape).astype(options.dtype), []
                for name, *calls in list_cases(m, x, options.closure):
                    ours, theirs = compare(*calls, options.seconds)
                    cells.append(f"{name} {ours * 1e6:9.1f} us {theirs / ours:5.2f}x")
                print(f"{make.__name__:10}{m.nnz:9} x {columns:2}  ", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
