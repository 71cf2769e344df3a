"""Random custom kernels, as steps of a program. All are exact, and no two of their points race."""

from maker import kind, need

import pullback as pb

K = pb.kernel


def _neighbour(m, n):
    """A function from an index to another, and to whether that lies in an axis of this size."""
    by = m.one_of(-2, -1, 1, 3)
    return m.one_of(
        lambda i: (i, None),
        lambda i: (n - 1 - i, None),
        lambda i: ((i + by) % n, None),
        lambda i: (pb.clip(i + by, 0, n - 1), None),
        lambda i: (i - n, None),  # it counts from the end
        lambda i: (i // 2, None),
        lambda i: ((i * 7 + by) % n, None),
        lambda i: (i + by, (i + by >= 0) & (i + by < n)),
        lambda i: (2 * i, 2 * i < n),
        lambda i: (i, i != 2),
    )


def _stencil(m, x):
    reads = [[_neighbour(m, n) for n in x.shape] for _ in range(m.one_of(1, 2, 3))]

    def point(*args):
        *at, x, out = args
        total = x[tuple(at)].copy()
        for read in reads:
            index, tests = zip(*(f(i) for f, i in zip(read, at, strict=True)), strict=True)
            inside = [test for test in tests if test is not None]
            if not inside:
                total += x[index]
                continue
            with K.when(inside[0] & inside[-1] & inside[len(inside) // 2]):
                total += x[index]
        out[tuple(at)] = total

    return point, x.shape, x.shape


def _rows(m, x):
    """A recurrence along the last axis, whose length may differ from point to point."""
    n, stop, stores = x.shape[-1], m.one_of(0, 0, 1, 2), m.chance(0.6)
    branches = m.chance(0.4)

    def point(*args):
        *at, x, out = args
        state, first = pb.zeros((), x.dtype), x[(*at, 0)]
        last = [n, pb.minimum(sum(at) + 1, n), pb.where(first == 0, n, n // 2)][stop]
        for j in K.range(last):
            if branches:
                with K.when(x[(*at, j)] != 0):
                    state[...] = x[(*at, j)] + state
            else:
                state[...] = pb.where(state == first, x[(*at, j)], state + first)
            if stores:
                out[(*at, j)] = state
        if not stores:
            out[tuple(at)] = state

    return point, x.shape[:-1], x.shape if stores else x.shape[:-1]


def _histogram(m, x):
    """Points meet, so they go in order."""
    bins = m.one_of(1, 3, 17)

    def point(*args):
        *at, x, out = args
        out[(at[-1] * 5) % bins] += x[tuple(at)]

    return point, x.shape, (bins,)


def kernel(m, x):
    need(0 < x.ndim < 4 and x.size != 0 and kind(x) != "b" and m.count(x.size) < 30_000)
    point, grid, shape = m.one_of(_stencil, _stencil, _rows, _rows, _histogram)(m, x)
    need(point.__qualname__.startswith("_stencil") or m.count(x.shape[-1]) < 600)
    return K(point)(x, grid=grid, out=pb.Spec(shape, x.dtype))
