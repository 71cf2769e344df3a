"""Random draws under the transformations, beyond the pairs."""

import numpy as np
import pytest
from numerics import close, same

import pullback as pb

pytestmark = pytest.mark.usefixtures("tier")


def uniform(rng, shape=()):
    return pb.random.uniform(shape, dtype=pb.float64, rng=rng)


def test_each_jitted_call_continues_the_plain_stream():
    a, b = pb.random.Generator(1), pb.random.Generator(1)
    closed, passed = pb.jit(lambda: uniform(a, 4)), pb.jit(lambda rng: uniform(rng, 4))
    for draw in (closed, lambda: passed(a), closed, lambda: passed(a)):
        same(draw(), uniform(b, 4))
    a.seed(1)
    same(closed(), uniform(pb.random.Generator(1), 4))


def test_vmap_shares_draws_only_where_asked():
    rng = pb.random.Generator(2)

    def grid(outer, inner):
        row = pb.vmap(lambda: uniform(rng), axis_size=3, randomness=inner)
        return np.asarray(pb.vmap(row, axis_size=2, randomness=outer)())

    assert len(np.unique(grid("different", "different"))) == 6
    assert len(np.unique(grid("same", "same"))) == 1
    rows, columns = grid("different", "same"), grid("same", "different")
    assert len(np.unique(rows)) == 2 and (rows == rows[:, :1]).all()
    assert len(np.unique(columns)) == 3 and (columns == columns[:1]).all()


def test_draws_over_a_batch_and_over_steps_are_uncorrelated():
    rng = pb.random.Generator(3)
    chain = lambda: pb.scan(lambda c, _: (c, uniform(rng)), None, length=4)[1]  # noqa: E731
    draws = np.asarray(pb.vmap(chain, axis_size=4000)())
    close(np.corrcoef(draws.T), np.eye(4), atol=0.07)
    close(np.corrcoef(draws[1:, 0], draws[:-1, 0]), np.eye(2), atol=0.07)
    close(draws.mean(0), [0.5] * 4, atol=0.02)


def test_rejection_sampling_under_vmap():
    rng = pb.random.Generator(4)
    sample = pb.vmap(
        lambda: pb.while_loop(lambda u: u > 0.25, lambda _: uniform(rng), 1.0), axis_size=2000
    )
    draws = np.concatenate([sample(), sample()])
    assert len(np.unique(draws)) == 4000 and draws.max() <= 0.25
    close(draws.mean(), 0.125, atol=0.005)


def noisy(rng, kind):
    def scaled(x):
        return x * uniform(rng, 3)

    return {
        "checkpoint": pb.checkpoint(scaled),
        "scan": lambda x: pb.scan(lambda c, _: (scaled(c), None), x, length=2)[0],
        "cond": lambda x: pb.cond(x[0] > 0, scaled, pb.negative, x),
        "while_loop": lambda x: pb.while_loop(lambda c: c[0] > 0.1, scaled, x),
    }[kind]


@pytest.mark.parametrize("kind", ["checkpoint", "scan", "cond", "while_loop"])
def test_a_later_vmap_does_not_redraw_what_a_derivative_replays(kind):
    f, ones, basis = noisy(pb.random.Generator(6), kind), np.ones(3), np.eye(3)

    def by_rows(x):
        y, pullback = pb.vjp(f, x)
        return y, pb.vmap(pullback)(basis)[0]

    def by_columns(x):
        y, pushforward = pb.linearize(f, x)
        return y, pb.vmap(pushforward)(basis)

    def by_jacrev(x):
        return pb.jacrev(lambda x: (f(x),) * 2, has_aux=True)(x)[::-1]

    for jacobian in (by_rows, by_columns, by_jacrev):
        y, matrix = jacobian(ones)
        close(matrix, np.diag(y))
    ys, matrices = map(np.asarray, pb.vmap(by_rows)(np.ones((2, 3))))
    assert len(np.unique(ys)) == 6
    close(matrices, [np.diag(y) for y in ys])


def test_a_custom_rule_sees_the_draw_of_its_function():
    rng = pb.random.Generator(7)
    f = pb.custom_vjp(lambda x: x * uniform(rng))
    f.defvjp(lambda x: (x * (u := uniform(rng)), u), lambda u, g: (g * u,))
    value, gradient = pb.value_and_grad(f)(1.0)
    twin = pb.random.Generator(7)
    close([value, gradient], [uniform(twin).item()] * 2)
    same(uniform(rng), uniform(twin))


def test_draws_constants_and_ranges_have_no_tangent():
    def f(x):
        return pb.random.normal(x.shape), pb.ones_like(x), pb.arange(3.0), pb.full_like(x, 2)

    for tangent in pb.jvp(f, (pb.ones(3),), (pb.ones(3),))[1]:
        same(tangent, np.zeros(3, "float32"))
