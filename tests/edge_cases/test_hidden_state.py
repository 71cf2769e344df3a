"""Laziness, caches and threads never show: in aliasing, depth, reuse or a fork."""

import multiprocessing

import numpy as np
import pytest
from edges import put
from numerics import close, normal, same

import pullback as pb


def test_results_ignore_later_writes_to_source(run, n):
    """Reusing a NumPy buffer does not change results already asked for."""
    spare = np.empty(n + 8)
    start = -spare.ctypes.data % 64 // 8  # Aligned memory invites zero-copy sharing.
    buffer = spare[start : start + n]
    double, results = run(lambda x: x * 2), []
    for step in range(20):
        buffer[:] = step
        results.append(double(pb.asarray(buffer, dtype=pb.float64)))
    buffer[:] = -1
    for step, got in enumerate(results):
        same(got, np.full(n, 2.0 * step))


def test_every_way_in_copies_a_numpy_array():
    x = pb.arange(3.0)

    def assigned(array):
        y = pb.zeros(3)
        y[:] = array
        return y

    ways = [
        *(pb.positive, pb.nn.Parameter, assigned, lambda a: x * 0 + a, lambda a: a + x * 0),
        *(lambda a: x[a], lambda a: pb.stack([a])[0], lambda a: pb.where(a > 0, a, x * 0)),
        *(pb.jit(lambda a: a), pb.vmap(lambda a: a), lambda a: pb.cond(True, abs, abs, a)),
        lambda a: pb.scan(lambda c, a: (c, a), None, a)[1],
        lambda a: pb.vjp(lambda x: x, x)[1](a)[0],
    ]
    for way in ways:
        array = np.array([2, 0, 1])
        result = way(array)
        array[:] = 0
        assert result.tolist() == [2, 0, 1]


def test_deep_graphs():
    """Long chains can be compiled, differentiated and dropped without recursion."""

    def chain(y, depth):
        for _ in range(depth):
            y = pb.sin(y)
        return y

    value, slope = 0.9, 1.0
    for _ in range(2000):
        value, slope = np.sin(value), slope * np.cos(value)
    x = put(0.9)
    close(pb.jit(lambda x: chain(x, 2000))(x), value)
    close(pb.grad(lambda x: chain(x, 2000))(x), slope)
    unread = chain(x, 100_000)
    del unread
    close(x + 1, 1.9)


def test_deep_graphs_under_the_other_transformations():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    x = put(0.0).requires_grad_()
    chain(x).backward()
    results = [
        x.grad + 2999,
        pb.jvp(chain, (0.0,), (3000.0,))[1],
        pb.vmap(chain)(put([0.0]))[0],
        pb.checkpoint(chain)(put(0.0)),
        pb.cond(True, chain, abs, put(0.0)),
    ]
    assert [result.item() for result in results] == [3000] * 5


def test_jit_cache_tells_scalars_apart():
    """Python scalars that compare or hash alike do not share a compiled result."""
    lift = pb.jit(lambda s: pb.asarray(s))
    kinds = [np.asarray(lift(s)).dtype.kind for s in (1, 1.0, True, 1 + 0j, 1)]
    assert kinds == ["i", "f", "b", "c", "i"]
    scale = pb.jit(lambda x, s: x * s)
    for s in (-1, -2, 0.5, 2**60):
        same(scale(put([3.0]), s), [3.0 * s])


def test_no_cache_confuses_numbers_that_compare_alike(run):
    x = put([3.0])
    for wrap in (run, pb.checkpoint, lambda f: lambda x: pb.vmap(f)(x[None])[0]):
        for s in (0.0, -0.0, -1, -2, 1, True, 2**61, 2**61 - 1 + 2**61):
            got = wrap(lambda x, s=s: 1 / (x * s))(x)
            with np.errstate(all="ignore"):
                same(got, 1 / (np.array([3.0]) * s))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_can_compute():
    """A child forked after parallel work can run old and new kernels."""
    x = normal(9, 400_000)
    energy = pb.jit(lambda x: pb.sum(x * x))
    close(energy(put(x)), np.sum(x * x))

    def work():
        close(energy(put(x + 1)), np.sum((x + 1) ** 2))
        close(pb.sum(pb.cos(put(x))), np.sum(np.cos(x)))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    status = child.exitcode
    child.kill()
    child.join()
    assert status == 0, "the child hung" if status is None else "the child failed"
