"""`vmap`: its axes, and the state that it writes."""

import numpy as np
import pytest
from numerics import close, line_of, normal, same

import pullback as pb
from pullback import nn

pytestmark = pytest.mark.usefixtures("tier")


def test_axes_follow_trees():
    a, b, c = normal(0, 2, 4, 3), normal(1, 3), normal(2, 4)

    def f(pair, label, scale):
        return {"y": pair["a"] @ pair["b"] * scale, "b": pair["b"], "one": 1.0}

    each = pb.vmap(f, ({"a": np.int64(-2), "b": None}, None), {"y": 1, "b": None, "one": 0})
    got = each({"a": a, "b": b}, "text", scale=c)
    close(got["y"], a @ b * c)
    same(got["b"], b)
    same(got["one"], np.ones(4, "float32"))


def test_nesting_and_empty_batches():
    x, y = normal(3, 3), normal(4, 2)
    outer = pb.vmap(pb.vmap(pb.multiply, (None, 0)), (0, None))
    close(outer(x, y), np.outer(x, y))
    close(outer(x[:0], y), np.zeros((0, 2)))
    same(pb.vmap(lambda: pb.arange(2), axis_size=3)(), np.tile(np.arange(2), (3, 1)))


def test_an_empty_batch_draws_nothing():
    rng = pb.random.Generator(0)
    draw = pb.vmap(lambda x: pb.cond(x > 0, lambda: pb.random.normal((), rng=rng), lambda: x))
    assert draw(pb.ones(0)).tolist() == []
    same(pb.random.normal(2, rng=rng), pb.random.normal(2, rng=pb.random.Generator(0)))


def test_writes_to_a_mapped_argument_reach_it():
    x = pb.zeros((2, 3))

    def mark(column, i):
        column[i] = 1

    pb.vmap(mark, (1, 0))(x, pb.asarray([1, 0, 1]))
    assert x.tolist() == [[0, 1, 0], [1, 0, 1]]


def test_a_batched_write_to_an_unbatched_tensor_raises():
    total = pb.zeros(())

    def add(x, into=total):
        into += x

    with pytest.raises(ValueError, match=f"vmap: .* not batched.*{line_of('closed')}"):
        pb.vmap(add)(pb.ones(2))  # closed
    with pytest.raises(ValueError, match="not batched"):
        pb.vmap(add, (0, None))(pb.ones(2), total)
    with pytest.raises(ValueError, match="not batched"):
        pb.vmap(lambda x: pb.cond(x > 0, lambda: add(1), lambda: None))(pb.ones(2))
    assert total.item() == 0


def test_a_mapped_tensor_is_not_its_own_row():
    x = pb.ones((2, 3))
    assert pb.vmap(lambda row: pb.sum(row) + pb.sum(x))(x).tolist() == [9, 9]
    assert pb.vmap(lambda row: row.__iadd__(1)[0] * x.shape[0])(x).tolist() == [4, 4]
    with pytest.raises(ValueError, match="order of the elements"):
        pb.vmap(lambda row: row.__iadd__(1) + pb.sum(x))(x)


def test_an_ensemble_of_modules_with_state():
    class Member(nn.Module):
        def forward(self, x):
            self.last = self.last + self.weight * x
            return self.last

    members = Member()
    members.weight, members.last = nn.Parameter(pb.asarray([1.0, 2.0])), pb.zeros(2)
    for _ in range(2):
        pb.vmap(lambda m, x: m(x), (0, None))(members, 3.0)
    assert members.last.tolist() == [6, 12]


def test_bad_axes():
    x, p = pb.ones((2, 3)), nn.Parameter(pb.ones((2, 2)))
    for call, error, message in [
        (lambda: pb.vmap(pb.add)(x, x.T), ValueError, "vmap: the mapped axes differ"),
        (lambda: pb.vmap(pb.sin, 2)(x), np.exceptions.AxisError, r"vmap: shape \(2, 3\)"),
        (lambda: pb.vmap(pb.sin, None)(x), ValueError, "give axis_size"),
        (lambda: pb.vmap(pb.sin, (0, 0))(x), ValueError, "vmap: in_axes: the trees differ"),
        (lambda: pb.vmap(pb.sin, 0, None)(x), ValueError, "varies over the batch"),
        (lambda: pb.vmap(pb.sin, "0")(x), TypeError, "integers and None"),
        (lambda: pb.vmap(pb.add, (0, 1))(p, p), ValueError, "two different axes"),
        (lambda: pb.vmap(pb.add)(x, [1, 2]), TypeError, "a list of numbers"),
        (lambda: pb.vmap(pb.sin, None, axis_size=-1)(x), ValueError, "axis_size must not be neg"),
        (lambda: pb.vmap(pb.sin, randomness="x"), ValueError, "randomness"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_ragged_loops_share_a_counter_and_keep_their_own_counts(tier):
    table = np.arange(1.0, 9.0)

    def climb(goal, first):
        def step(state):
            count, place, total = state
            return count + 1, place + 1, total + pb.asarray(table)[count] * pb.asarray(table)[place]

        return pb.while_loop(lambda state: state[2] < goal, step, (0, first, 0 * goal))

    goals, firsts = np.array([0.0, 30.0, 200.0, 7.0]), np.array([3, 4, 0, 7])
    wanted = [[0, 3, 8, 1], [3, 7, 8, 8], [0.0, 38.0, 204.0, 8.0]]
    assert [x.tolist() for x in pb.jit(pb.vmap(climb))(goals, firsts)] == wanted
