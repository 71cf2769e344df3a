"""Symbolic sizes: their arithmetic, and programs that hold for every value of them."""

import itertools
import operator
import random

import numpy as np
import pytest
from numerics import close, normal, numeric_grad

from pullback._control.scan import scan
from pullback._ir.node import constant, placeholder
from pullback._ir.program import Program
from pullback._ir.shapes import broadcast_shapes
from pullback._ir.sizes import Name, substitute
from pullback._primitives.arithmetic import add, cast, divide, multiply
from pullback._primitives.contraction import matmul
from pullback._primitives.elementary import sin
from pullback._primitives.higher_order import Batch
from pullback._primitives.indexing import check_index, gather, scatter
from pullback._primitives.reductions import cumsum, max_, sum_
from pullback._primitives.views import (
    along,
    broadcast,
    concat,
    flip,
    iota,
    narrow,
    permute,
    reshape,
    update,
    zeros,
)
from pullback._runtime.execute import executable
from pullback._support.dtypes import float64, int64
from pullback._transforms.autodiff import jvp_program, vjp_program
from pullback._transforms.batching import batch_program

N, M, B = (Name(text).size for text in "nmb")
GRID = [{N.atom: n, M.atom: m} for n, m in itertools.product((0, 1, 2, 7, 30), repeat=2)]


def expression(rng, depth):
    """A random function of two sizes, which works on integers too."""
    if depth == 0:
        number = rng.randint(-4, 6)
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: number])
    left, right = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    if rng.random() < 0.3:
        op, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([-2, 1, 2, 3, None])
        return lambda n, m: op(left(n, m), divisor or m + 1)
    op = rng.choice([operator.add, operator.sub, operator.mul])
    return lambda n, m: op(left(n, m), right(n, m))


def test_arithmetic_agrees_with_integers():
    rng = random.Random(0)
    for f in (expression(rng, 3) for _ in range(200)):
        size = f(N, M)
        assert [substitute(size, sizes) for sizes in GRID] == [f(*sizes.values()) for sizes in GRID]
        assert substitute(substitute(size, {N.atom: M + 2}), {M.atom: 3}) == f(5, 3)


def test_a_comparison_is_right_for_all_sizes_or_raises():
    rng, decided = random.Random(1), 0
    comparisons = [operator.lt, operator.le, operator.gt, operator.ge]
    for _ in range(1000):
        f, g, compare = expression(rng, 2), expression(rng, 1), rng.choice(comparisons)
        try:
            answer = compare(f(N, M), g(N, M))
        except ValueError as error:
            assert "cannot tell for all sizes" in str(error)
        else:
            decided += 1
            assert {compare(f(*s.values()), g(*s.values())) for s in GRID} == {answer}
    assert 100 < decided < 900


def test_equal_polynomials_are_one_size():
    assert len({(N + 1) * (M + 2), M * N + 2 + 2 * N + M}) == 1
    assert (N - N, (6 * N * M) // (2 * M), (4 * N) % 2) == (0, 3 * N, 0)
    assert type(N + 1 - N) is int and N != M and str(2 * N * M - 1) == "2*m*n - 1"


def test_a_named_size_never_broadcasts_as_one():
    assert broadcast_shapes("add", (N, 1), (M,), ()) == (N, M)
    for other in (M, 3):
        with pytest.raises(ValueError, match=r"add: the shapes \(n,\) and"):
            broadcast_shapes("add", (N,), (other,))


def test_shapes_that_only_agree_for_some_sizes_are_refused():
    x = placeholder((N, M), float64)
    with pytest.raises(ValueError, match=r"matmul: .*\(n, m\) @ \(n, m\)"):
        matmul(x, x)
    with pytest.raises(ValueError, match="reshape: "):
        reshape(x, (N * M // 2, 2))
    with pytest.raises(ValueError, match="concat: "):
        concat([x, permute(x, (1, 0))], 0)


def views(x):
    padded = update(zeros((N + 2, M), float64), x, along((N + 2, M), 0, 1, N))
    joined = concat([flip(padded, 0), narrow(sin(x), 0, 0, (N + 1) // 2, 2)], 0)
    return reshape(permute(joined, (1, 0)), (joined.size,))


def plain_views(x):
    return np.concatenate([np.pad(x, ((1, 1), (0, 0)))[::-1], np.sin(x)[::2]]).T.ravel()


def reductions(x):
    mean = divide(sum_(x, [0], True), constant(N + 1, float64))
    ramp = broadcast(cast(iota(M, N), float64), (N, M))
    top = max_(concat([x, zeros((N, 1), float64)], 1), [1], True)
    return add(cumsum(multiply(add(x, mean), ramp), 1), top)


def plain_reductions(x):
    (n, m), top = x.shape, x.max(1, keepdims=True, initial=0)
    return np.cumsum((x + x.sum(0) / (n + 1)) * np.arange(n, n + m), 1) + top


def indexing(x):
    backwards = check_index(iota(N, -1, -1), N, True)
    return scatter(x, sin(gather(x, [backwards], [0])), [iota(N)], [0], add)


def recurrence(x):
    start, total = zeros((M,), float64), sum_(x, [0])
    step = lambda c, row: ([sin(add(c[0], multiply(row[0], total)))], c)  # noqa: E731
    (last,), (earlier,) = scan(step, [start], [x], [total], N, False)
    return concat([earlier, reshape(last, (1, M))], 0)


def plain_recurrence(x):
    carries = [np.zeros(x.shape[1])]
    for row in x:
        carries.append(np.sin(carries[-1] + row * x.sum(0)))
    return np.stack(carries)


CASES = {
    "views": (views, plain_views),
    "reductions": (reductions, plain_reductions),
    "contraction": (lambda x: matmul(x, permute(sin(x), (1, 0))), lambda x: x @ np.sin(x).T),
    "indexing": (indexing, lambda x: x + np.sin(x[::-1])),
    "scan": (recurrence, plain_recurrence),
}


@pytest.mark.parametrize(("f", "plain"), CASES.values(), ids=CASES)
def test_one_program_and_its_transforms_hold_for_every_size(tier, f, plain):
    program = Program.build([((N, M), float64)], lambda xs: [f(*xs)])
    forward, reverse = (g(program, (True,), (True,)) for g in (jvp_program, vjp_program))
    batched, _ = batch_program(reverse, (True, False), Batch(B, False))
    for n, m, b in [(5, 3, 2), (1, 1, 1), (0, 2, 3), (2, 0, 1)]:

        def run(program, *arrays, sizes={N.atom: n, M.atom: m, B.atom: b}):  # noqa: B006
            return executable(program, sizes=sizes)(list(arrays))

        xs = normal(n, b, n, m)
        x, weights = xs[0].copy(), normal(m, *plain(xs[0]).shape)
        gradients = [numeric_grad(lambda x, w=weights: np.sum(w * plain(x)), x, 1e-4) for x in xs]
        value, tangent = run(forward, x, x)
        assert value.shape == substitute(program.results[0][0], {N.atom: n, M.atom: m})
        close(value, plain(x))
        close(np.sum(tangent * weights), np.sum(gradients[0] * x), atol=1e-7)
        values, cotangents = run(batched, xs, weights)
        close(values, np.stack([plain(x) for x in xs]))
        close(cotangents, np.stack(gradients), atol=1e-7)


def test_a_size_is_also_a_value():
    program = Program.build([], lambda _: [add(constant(N * M, int64), 1)])
    assert executable(program.with_sizes({N.atom: 6}).with_sizes({M.atom: 7}))([])[0] == 43
