"""The loop functions, tolerant indices, `debug_print`, and NumPy's functions on traced tensors."""

import numpy as np
import pytest
from numerics import close

import pullback as pb

X = np.random.default_rng(0).normal(size=(5, 4))


@pytest.mark.parametrize("bound", [int, pb.asarray])
@pytest.mark.parametrize(("first", "last"), [(1, 4), (3, 3), (4, 1)])
def test_fori_loop(tier, bound, first, last):
    def f(x):
        return pb.fori_loop(bound(first), bound(last), lambda i, total: total * x[i], x[0])

    close(pb.jit(f)(X), X[0] * X[first:last].prod(0))
    pb.testing.check_grads(f, (X,))


def test_switch_runs_one_branch_and_clips(tier):
    f = pb.jit(lambda i, x: pb.switch(i, [pb.sin, pb.cos, pb.exp], x))
    for i, expected in zip(range(-1, 4), [np.sin, np.sin, np.cos, np.exp, np.exp], strict=True):
        close(f(pb.asarray(i), X), expected(X))
    close(pb.vmap(f)(pb.arange(2), X[:2]), [np.sin(X[0]), np.cos(X[1])])


@pytest.mark.parametrize("length", [0, 1, 2, 7, 16])
def test_associative_scan_keeps_the_order(tier, length):
    a = np.random.default_rng(1).normal(size=(length, 2, 2))
    expected = a.copy()
    for i in range(1, length):
        expected[i] = expected[i - 1] @ a[i]
    close(pb.associative_scan(pb.matmul, a), expected)
    close(pb.associative_scan(pb.add, a, reverse=True, axis=1), a[:, ::-1].cumsum(1)[:, ::-1])


def test_dynamic_slices(tier):
    take = pb.jit(lambda x, i: pb.dynamic_slice(x, (i, 1), (2, 3)))
    close(take(X, pb.asarray(2)), X[2:4, 1:])
    close(take(X, pb.asarray(-2)), X[3:, 1:])
    expected = X.copy()
    expected[1:3, 2:3] = 1
    close(pb.dynamic_update_slice(X, np.ones((2, 1)), pb.asarray([1, 2])), expected)
    pb.testing.check_grads(lambda x: take(x, pb.asarray(1)), (X,))
    with pytest.raises(IndexError, match="starts at 4"):
        take(X, pb.asarray(4)).tolist()


def test_a_slice_from_the_counter_has_a_known_size(tier):
    def f(x, steps):
        return pb.fori_loop(0, steps, lambda i, total: total + X[:2, :2] @ x[i : i + 2], 0 * x[:2])

    close(pb.jit(f)(X[:, 0], 4), sum(X[:2, :2] @ X[i : i + 2, 0] for i in range(4)))
    with pytest.raises((IndexError, ValueError)):
        pb.jit(f)(X[:, 0], 5).tolist()


def test_linear_transpose(tier):
    matrix = X + 1j * X[::-1]
    transposed = pb.linear_transpose(lambda v: matrix @ v, matrix[0])
    close(transposed(matrix[:, 0])[0], matrix.T @ matrix[:, 0])
    with pytest.raises(TypeError, match="linear"):
        pb.linear_transpose(pb.sin, X)


def in_while(f, x):
    return pb.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def with_rule(f, x):
    ruled = pb.custom_jvp(f)
    ruled.defjvp(lambda primals, tangents: pb.jvp(f, primals, tangents))
    return ruled(x)


ENCLOSURES = {
    "scan": lambda f, x: pb.scan(lambda c, row: (c + f(row),) * 2, pb.zeros_like(x[0]), x)[1],
    "while": in_while,
    "cond": lambda f, x: pb.cond(pb.sum(pb.asarray(X)) < 99, f, pb.negative, x),
    "checkpoint": lambda f, x: pb.checkpoint(f)(x),
    "custom_jvp": with_rule,
    "nested": lambda f, x: in_while(lambda y: in_while(f, y), x),
}


def check_transpose(f):
    seed = np.random.default_rng(1).normal(size=X.shape)
    units = np.eye(X.size).reshape(-1, *X.shape)
    expected = [np.sum(np.asarray(f(pb.asarray(unit))) * seed) for unit in units]
    close(pb.linear_transpose(f, X)(seed)[0], np.reshape(expected, X.shape))


@pytest.mark.parametrize("name", ENCLOSURES)
def test_linear_transpose_looks_inside_control_flow(name):
    check_transpose(lambda x: ENCLOSURES[name](lambda y: 3 * y - y[::-1], x))
    for f in (lambda y: y * y, lambda y: y + 1, pb.sin, lambda y: pb.where(y > 0, y, 0)):
        with pytest.raises(TypeError, match="linear"):
            pb.linear_transpose(lambda x, f=f: ENCLOSURES[name](f, x), X)


def test_linear_transpose_refuses_a_constant_start_and_a_test_of_its_argument():
    for f in (
        lambda x: pb.scan(lambda c, row: (c + row, c), pb.ones_like(x[0]), x)[1],
        lambda x: pb.cond(x[0, 0] > 0, pb.positive, pb.negative, x),
        lambda x: pb.while_loop(lambda c: c[0, 0] > 1, lambda c: c / 2, x),
    ):
        with pytest.raises(TypeError, match="not linear"):
            pb.linear_transpose(f, X)


def test_linear_transpose_allows_what_is_fixed_or_unused():
    def flow(x):
        return pb.sin(in_while(lambda y: pb.cos(in_while(pb.tanh, y)) * y, x))

    check_transpose(pb.checkpoint(lambda t: pb.jvp(flow, (pb.asarray(X),), (t,))[1]))
    check_transpose(lambda x: pb.scan(lambda c, _: (2 * c, c * c), x, length=2)[0])


def test_reading_out_of_range(tier):
    x, rows = pb.asarray(X), pb.asarray([-1, 5, 2, -6])
    filled = X[[-1, 0, 2, 0]]
    filled[1::2] = np.nan
    close(x.at[rows].get(mode="fill"), filled)
    close(x.T.at[..., rows].get(mode="drop"), filled.T)
    close(x.at[rows, 9].get(mode="clip"), X[[4, 4, 2, 0], 3])
    close(x.at[1:3, 4].get(mode="fill", fill_value=7), [7, 7])
    assert pb.arange(3, dtype=pb.int8).at[3].get(mode="fill").item() == -128
    pb.testing.check_grads(lambda x: pb.asarray(x).at[rows].get(mode="fill", fill_value=0), (X,))
    with pytest.raises(ValueError, match="mode"):
        x.at[0].get(mode="wrap")


def test_writing_out_of_range(tier):
    x, at, values = pb.zeros(3), pb.asarray([2, 3, -3, -4]), pb.arange(1.0, 5.0)
    assert x.at[at].set(values, mode="drop").tolist() == [3, 0, 1]
    assert x.at[at].add(values, mode="clip").tolist() == [7, 0, 3]
    assert [x.at[i].add(1, mode="drop").tolist() for i in (1, 3)] == [[0, 1, 0], [0, 0, 0]]


def noisy(x):
    pb.debug_print("a {:.0f}", x)
    y = pb.cond(x > 1, lambda: (pb.debug_print("b"), x * x)[1], lambda: x)
    return pb.fori_loop(0, 2, lambda i, y: (pb.debug_print("c {i}", i=i), pb.sin(y))[1], y)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        pb.jit,
        pb.grad,
        pb.hessian,
        lambda f: pb.jit(pb.grad(pb.checkpoint(f))),
        lambda f: lambda x: pb.jvp(f, (x,), (x,)),
        lambda f: pb.jit(lambda x: (f(x), 0)[1]),
        lambda f: pb.grad(lambda x: pb.scan(lambda y, _: (f(y), None), x, length=1)[0]),
        lambda f: pb.jit(pb.grad(lambda x: pb.while_loop(lambda y: y > 1, f, x))),
    ],
)
def test_debug_print_prints_once_and_in_order(tier, capsys, transform):
    pb.realize(transform(noisy)(pb.asarray(2.0)))
    assert capsys.readouterr().out == "a 2\nb\nc 0\nc 1\n"


@pytest.mark.parametrize("inner", [lambda f: f, pb.checkpoint, pb.grad])
def test_debug_print_under_vmap_follows_each_branch(tier, capsys, inner):
    def f(x):
        return pb.cond(x > 1, inner(lambda x: (pb.debug_print("{:.0f}", x), x)[1]), pb.sin, x)

    pb.jit(pb.vmap(f))(pb.asarray([2.0, 0.0, 3.0]))
    assert capsys.readouterr().out == "2\n3\n"


def test_numpys_functions_take_traced_tensors(tier):
    def f(x):
        return np.sum(np.sin(x) * np.linalg.norm(x, axis=0)) + np.maximum.reduce(np.ravel(x))

    close(pb.jit(f)(X), f(X))
    pb.testing.check_grads(f, (X,))
    assert type(np.sin(pb.ones(2))) is np.ndarray


@pytest.mark.parametrize("bins", [1, 7, [-1.0, 0.0, 0.5, 3.0]])
def test_histogram(tier, bins):
    for options in ({}, {"weights": X * X}, {"range": (-1, 1), "density": True}):
        pairs = zip(pb.histogram(X, bins, **options), np.histogram(X, bins, **options), strict=True)
        for actual, expected in pairs:
            close(actual, expected)


def test_cov_and_mgrid(tier):
    close(pb.cov(X), np.cov(X))
    close(pb.cov(X[:, 0], X[:, 1], ddof=0), np.cov(X[:, 0], X[:, 1], ddof=0))
    close(pb.cov(X * 1j + X[::-1], rowvar=False), np.cov(X * 1j + X[::-1], rowvar=False))
    close(pb.mgrid[1:3, 0:1:3j], np.mgrid[1:3, 0:1:3j])
