"""Kernels with their references, which run on every device. Each case takes a `put` function."""

import doctest
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import pullback as pb

K = pb.kernel
CASES = []


def case(f):
    CASES.append(f)
    return f


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def close(got, want, tolerance=2e-5):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(np.asarray(got), want, tolerance, tolerance)


def like(x):
    return pb.Spec(x.shape, x.dtype)


@pb.kernel
def _row_norms(i, x, out):
    out[i] = pb.sqrt(K.sum(x[i, j] ** 2 for j in K.range(x.shape[1])))


def row_norms(x):
    return _row_norms(x, grid=x.shape[0], out=pb.Spec(x.shape[:1], x.dtype))


@pb.kernel
def _take(i, x, at, out):
    out[i] = x[at[i]]


def take(x, at):
    return _take(x, at, grid=at.shape, out=pb.Spec(at.shape, x.dtype))


@pb.kernel
def _bins(i, at, weights, out):
    out[at[i]] += weights[i]


def bins(at, weights, count):
    return _bins(at, weights, grid=at.shape, out=pb.Spec(count, weights.dtype))


@case
def reductions(put):
    @pb.kernel
    def statistics(i, x, low, high, count):
        low[i] = K.min(x[i, j, k] for j in K.range(x.shape[1]) for k in K.range(x.shape[2]))
        high[i] = K.max(x[i, j, k] for j in K.range(x.shape[1]) for k in range(2))
        count[i] = K.sum(x[i, j, -1] > 0 for j in K.range(x.shape[1]))

    x = normal(300, 7, 5)
    low, high, count = statistics(
        put(x), grid=300, out=(pb.Spec(300), pb.Spec(300), pb.Spec(300, pb.int64))
    )
    close(low, x.min((1, 2)), 0)
    close(high, x[..., :2].max((1, 2)), 0)
    close(count, (x[..., -1] > 0).sum(1), 0)
    close(row_norms(put(x[0])), np.linalg.norm(x[0], axis=1))


@case
def a_grid_of_three_axes_and_scalars(put):
    @pb.kernel
    def f(i, j, k, x, scale, shift, out):
        out[k, i, j] = pb.erf(x[i, j, k]) * scale + shift + pb.where(i == j, k, 0) / x.shape[2]

    x = normal(5, 6, 70)
    got = f(put(x), put(np.float32(3)), 0.5, grid=x.shape, out=pb.Spec((70, 5, 6)))
    want = scipy.special.erf(x) * 3 + 0.5 + np.eye(5, 6)[..., None] * np.arange(70) / 70
    close(got, want.transpose(2, 0, 1))


@case
def bounds_that_depend_on_data(put):
    @pb.kernel
    def product(i, starts, columns, values, x, out):
        for at in K.range(starts[i], starts[i + 1]):
            out[i] += values[at] * x[columns[at]]

    a = scipy.sparse.csr_array(normal(90, 40) * (normal(90, 40) > 1.5))
    parts = map(put, (a.indptr, a.indices, a.data, x := normal(40)))
    close(product(*parts, grid=90, out=pb.Spec(90)), a @ x)


@case
def variables_and_branches(put):
    @pb.kernel
    def argmax(i, x, out):
        best, place = x[i, -1], pb.asarray(x.shape[1] - 1)
        for j in K.range(x.shape[1] - 2, -1, -1):
            with K.when(x[i, j] >= best):
                best[...], place[...] = x[i, j], j
        out[i] = place

    @pb.kernel
    def fibonacci(i, steps, out):
        a, b = pb.asarray(0), pb.asarray(1)
        for _ in K.range(0, steps[i], 2):
            old = a.copy()
            a[...] = b
            b += old
        out[i] = a

    x = normal(40, 9).round()
    close(argmax(put(x), grid=40, out=pb.Spec(40, pb.int64)), x.argmax(1), 0)
    steps = put(np.array([-3, 0, 1, 2, 3, 19], np.int8))
    assert fibonacci(steps, grid=6, out=pb.Spec(6, pb.int32)).tolist() == [0, 0, 1, 1, 1, 55]


@case
def outputs_start_as_zeros(put):
    @pb.kernel
    def some(i, x, guarded, longer, unused):
        with K.when(i + 1 < x.shape[0]):
            guarded[i] = x[i + 1]
        longer[i] = x[i]

    @pb.jit
    def f(x):
        return [y + 1 for y in some(x * 2, grid=50, out=[like(x), pb.Spec(60), like(x)])]

    for _ in range(2):
        guarded, longer, unused = f(put(x := normal(50)))
        close(guarded, np.append(2 * x[1:], 0) + 1)
        close(longer, np.pad(2 * x, (0, 10)) + 1)
        close(unused, np.ones(50))


@case
def updates_where_points_meet(put):
    @pb.kernel
    def f(i, at, x, most, left, total):
        most[at[i]] = pb.maximum(x[i], most[at[i]])
        left[at[i] + 1] -= 1
        with K.when(i == 0):
            left[0] = 7
        total[()] += x[i] > 0

    at, x = np.arange(700) ** 2 % 11, normal(700)
    out = pb.Spec(11), pb.Spec(12, pb.int32), pb.Spec((), pb.int16)
    most, left, total = f(put(at), put(x), grid=700, out=out)
    close(most, [x[at == k].max(initial=0) for k in range(11)], 0)
    close(left, [7, *-np.bincount(at, minlength=11)], 0)
    assert total.item() == (x > 0).sum()
    for dtype in (np.float32, np.complex64, np.float16):
        weights = (np.arange(700) % 3 * (1 + 1j if dtype is np.complex64 else 1)).astype(dtype)
        close(bins(put(at), put(weights), 11), [weights[at == k].sum() for k in range(11)], 0)


@case
def an_update_tells_what_it_replaced(put):
    @pb.kernel
    def positives(i, x, count, out):
        with K.when(x[i] > 0):
            place = count[()]
            count[()] = place + 1
            out[place] = x[i]

    count, out = positives(put(x := normal(900)), grid=900, out=(pb.Spec((), pb.int32), like(x)))
    close(np.sort(np.asarray(out)[: count.item()]), np.sort(x[x > 0]), 0)


@case
def points_that_read_each_other_go_in_order(put):
    @pb.kernel
    def greatest(i, x, out):
        with K.when(x[i] > out[0]):
            out[0] = x[i]

    @pb.kernel
    def running(i, x, out):
        out[i + 1] = out[i] + x[i]

    @pb.kernel
    def positives(i, x, count, out):
        with K.when(x[i] > 0):
            out[count[()]] = x[i]
            count[()] += 1

    for x in (normal(9), normal(600)):
        close(greatest(put(x), grid=x.shape, out=pb.Spec(1)), [x.max()], 0)
        count, out = positives(put(x), grid=x.shape, out=(pb.Spec((), pb.int32), like(x)))
        close(out[: count.item()], x[x > 0], 0)
    sums = pb.vmap(lambda x: running(x, grid=40, out=pb.Spec(41)))(put(x := normal(3, 40)))
    close(sums[:, 1:], x.cumsum(1))


@case
def types_follow_the_library(put):
    def formula(x, y):
        return pb.where(x != y, x * y + 3, pb.abs(x) - y) / 7

    @pb.kernel
    def f(i, x, y, out):
        out[i] = formula(x[i], y[i])

    for a, b in [("int8", "uint8"), ("float16", "int32"), (ml_dtypes.bfloat16,) * 2, ("F", "f")]:
        x, y = put((9 * normal(33)).astype(a)), put(np.arange(33).astype(b))
        want = formula(x, y)
        got = f(x, y, grid=33, out=like(want))
        assert got.dtype == want.dtype
        close(got.astype(pb.complex64), np.asarray(want.astype(pb.complex64)), 1e-6)


@case
def halves_are_summed_in_float32(put):
    close(row_norms(put(np.ones((2, 2500), np.float16))), [50, 50], 0)


@case
def bad_indices(put):
    x = put(normal(4))
    close(take(x, put(np.array([-1, 0, -4]))), normal(4)[[-1, 0, -4]], 0)
    for source, index in [(x, 4), (x, -5), (x, 1 << 40), (x[:0], 0)]:
        with pytest.raises(IndexError, match=rf"index {index} .*cases.py:\d+: out\[i\] = x\[at"):
            take(source, put(np.array([index]))).tolist()

    for grid, steps in [(5, 4), (4, 5)]:

        @pb.kernel
        def outer(i, x, out, steps=steps):
            out[0] += K.sum(x[i] * x[j] for j in K.range(steps))

        with pytest.raises(IndexError, match="index 4 "):
            outer(x, grid=grid, out=pb.Spec(1)).tolist()

    @pb.kernel
    def both(i, x, first, second):
        first[i] = x[i]
        second[i // 2 * 3] += 1

    f = pb.compile(
        lambda x, y: both(x, grid=4, out=(like(x), like(y)))[0], pb.Spec(4), pb.Spec("n")
    )
    for count in (3, 0):
        with pytest.raises(IndexError, match=rf"index [03] .* size {count}.*second"):
            pb.realize(f(x, put(normal(count))))


@case
def empty_grids_and_loops(put):
    f = pb.compile(row_norms, pb.Spec(("n", "m")))
    for shape in [(0, 3), (3, 0), (1, 1), (3, 2)]:
        for g in (f, row_norms):
            close(g(put(x := normal(*shape))), np.linalg.norm(x, axis=1))


@case
def vmap_of_some_arguments(put):
    x, at = normal(3, 8), np.arange(20).reshape(4, 5) % 8
    nested = pb.vmap(pb.vmap(take, (None, 0)), (0, None))
    close(nested(put(x), put(at)), x[:, at], 0)
    got = pb.vmap(lambda at: bins(at, put(x[0]), 8), 1)(put(at))
    close(got, [np.bincount(column, x[0, :4], 8) for column in at.T])


@case
def in_loops_and_branches(put):
    def step(x, at):
        y = pb.cond(at[0] < 4, lambda: take(x, at), lambda: x + 1)
        return y, pb.sum(y)

    x, ats = normal(4), np.array([[1, 2, 3, 0], [9, 9, 9, 9], [3, 3, 1, 0]])
    last, _ = pb.jit(lambda x, ats: pb.scan(step, x, ats))(put(x), put(ats))
    close(last, (x[ats[0]] + 1)[ats[2]])


@case
def new_sizes_need_no_new_code(put):
    @pb.kernel
    def means(i, x, out):
        out[i] = K.sum(x[i, j] for j in K.range(x.shape[1])) / x.shape[1]

    def f(x):
        return means(x, grid=x.shape[0], out=pb.Spec(x.shape[:1]))

    for g in (f, pb.jit(f)):
        for n in (5, 6, 7):
            pb.realize(g(put(normal(n, 2 * n + 1))))
        arrays = [normal(*shape) for shape in [(9, 30), (700, 11), (17, 300)]]
        tensors = pb.realize(list(map(put, arrays)))
        with pb.profile() as p:
            results = pb.realize(list(map(g, tensors)))
        assert p.compilations == 0
        for got, x in zip(results, arrays, strict=True):
            close(got, x.mean(1))


def documented():
    """The differentiable function of docs/custom.md."""
    text = (Path(__file__).parents[1] / "docs/custom.md").read_text("utf-8")
    names = {"pb": pb, "np": np}
    for example in doctest.DocTestParser().get_examples(re.sub(r"(?m)^```.*$", "", text)):
        if "decay" in example.source and "check_grads" not in example.source and not example.want:
            exec(example.source, names)
    return names["decayed"]
