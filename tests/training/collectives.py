"""A program for any number of ranks, which checks the collectives against NumPy."""

from unittest import mock

import numpy as np

import pullback as pb
from pullback.distributed import _world, all_gather, all_reduce, broadcast, rank, size
from pullback.distributed._world import world

RANK, SIZE = rank(), size()
ALL = np.random.default_rng(0).normal(size=(SIZE, 2, 3))
WEIGHTS = np.random.default_rng(1).normal(size=(SIZE, 2, 3))
x, w = pb.asarray(ALL[RANK]), pb.asarray(WEIGHTS[RANK])


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9)


def count(f):
    """How many collectives `f` runs."""
    before = world().collectives
    f()
    return world().collectives - before if SIZE > 1 else None


def everything(x):
    reduced = [all_reduce(x, op) for op in ("sum", "mean", "max", "min")]
    return *reduced, all_gather(x), broadcast(x, SIZE - 1)


def values():
    expected = ALL.sum(0), ALL.mean(0), ALL.max(0), ALL.min(0), ALL, ALL[-1]
    for f in (everything, pb.jit(everything), pb.vmap(everything, 1, -1)):
        for pair in zip(f(x), expected, strict=True):
            close(*pair)


def types_and_trees():
    types = pb.bool, pb.uint8, pb.int64, pb.float16, pb.bfloat16, pb.complex64
    tree = {str(t): pb.ones(2, dtype=t) for t in types} | {"none": None, "empty": pb.ones((0, 2))}
    total, gathered = all_reduce(tree), all_gather(tree)
    for t in types:
        assert total[str(t)].tolist() == [SIZE] * 2 and gathered[str(t)].dtype == t
    assert total["none"] is None and gathered["empty"].shape == (SIZE, 0, 2)
    assert all_reduce(pb.asarray(6e4, dtype=pb.float16), "mean").item() == 6e4
    assert np.isnan(all_reduce(np.nan if RANK == SIZE - 1 else 1.0, "max").item())
    assert broadcast(RANK + 5).item() == 5
    assert count(lambda: all_reduce([x, w, x[0]])) in (1, None)


def loss(x):
    return pb.sum(w * (all_reduce(x) ** 2 + broadcast(x, SIZE - 1) + all_gather(x)[0] * 3))


def derivatives():
    expected = 2 * ALL.sum(0) * WEIGHTS.sum(0)
    expected += WEIGHTS.sum(0) * ((RANK == SIZE - 1) + 3 * (RANK == 0))
    for f in (pb.grad(loss), pb.jit(pb.grad(loss)), pb.grad(pb.jit(loss))):
        close(f(x), expected)
    close(pb.grad(pb.checkpoint(loss))(x), expected)
    loss(taped := pb.copy(x).requires_grad_()).backward()
    close(taped.grad, expected)
    close(pb.jvp(all_gather, (x,), (w,))[1], WEIGHTS)
    second = pb.grad(lambda x: pb.sum(pb.grad(loss)(x)))(x)
    close(second, 2 * SIZE * WEIGHTS.sum(0))
    close(pb.vmap(pb.grad(lambda x: pb.sum(all_gather(x) ** 2)))(x), 2 * SIZE * ALL[RANK])


def loops():
    def twice(x):
        return pb.scan(lambda carry, _: (all_reduce(carry), None), x, None, length=2)[0]

    close(twice(x), SIZE * ALL.sum(0))
    gradient = pb.grad(lambda x: pb.sum(w * twice(x)) + pb.sum(all_reduce(x)))
    for f in (gradient, pb.jit(gradient)):
        close(f(x), SIZE * WEIGHTS.sum(0) + SIZE)
    branch = pb.jit(lambda go, x: pb.cond(go, all_reduce, lambda x: x, x))
    assert count(lambda: close(branch(pb.asarray(False), x), ALL[RANK])) in (0, None)
    close(branch(pb.asarray(True), x), ALL.sum(0))


def each_runs_once_whoever_reads_it():
    def pair(x):
        first, second = all_reduce(x), all_reduce(x)
        third = all_reduce(2 * x)
        return third if RANK else (third + first - second)

    def peeking(x):
        total = pb.sum(all_reduce(x))
        return total if RANK or total.item() < np.inf else None

    def taped():
        pb.sum(all_reduce(pb.copy(x).requires_grad_())).backward()

    jitted, gradient = pb.jit(pair), pb.grad(lambda x: pb.sum(all_reduce(x)))
    for f, expected in [
        (lambda: pair(x), 3),
        (lambda: jitted(x), 3),
        (lambda: jitted(pb.copy(x).requires_grad_()), 3),
        (lambda: pb.grad(peeking)(x), 2),
        (taped, 2),
        (lambda: pb.vjp(all_reduce, x)[1](w), 2),
        (lambda: pb.jit(lambda x: [gradient(x)][: RANK % 2])(x), 2),
        (lambda: pb.jit(lambda: all_reduce(pb.ones(2)))(), 1),
        (lambda: pb.eval_shape(pair, x), 0),
    ]:
        assert count(f) in (expected, None)
    close(jitted(x), 2 * ALL.sum(0))


def ranks_may_differ_in_sizes_and_traces():
    step = pb.jit(pb.grad(lambda x, rows: pb.sum(all_reduce(x * pb.sum(rows)) * all_reduce(x))))
    for rows in ([3, 3, 3], [3, 500, 1], [2, 3, 9]):
        scaled = sum(ALL[r] * rows[r] for r in range(SIZE))
        close(step(x, pb.ones(rows[RANK])), SIZE * (rows[RANK] * ALL.sum(0) + scaled))


def large_messages_go_in_pieces():
    class Limited:
        """A communicator that refuses long messages, as Open MPI does from 2 GiB."""

        def __getattr__(self, name):
            def call(sent, *rest):
                assert not isinstance(sent, np.ndarray) or sent.nbytes <= 1000
                return getattr(ranks, name)(sent, *rest)

            return call

    if SIZE > 1:
        ranks, every = world()._ranks, np.arange(SIZE * 777.0).reshape(SIZE, 7, 111)
        with (
            mock.patch.object(_world, "MAX_MESSAGE_BYTES", 1000),
            mock.patch.object(world(), "_ranks", Limited()),
        ):
            close(all_reduce(every[RANK]), every.sum(0))
            close(all_gather(every[RANK]), every)
            close(broadcast(every[RANK], 1), every[1])
            assert world().share("texts", "a" * 3000 * RANK) == [
                "a" * 3000 * r for r in range(SIZE)
            ]


for check in (
    large_messages_go_in_pieces,
    values,
    types_and_trees,
    derivatives,
    loops,
    each_runs_once_whoever_reads_it,
    ranks_may_differ_in_sizes_and_traces,
):
    check()
print(f"rank {RANK} of {SIZE} is right\n", end="")
