"""Lazy tensors, never visibly so: assignment, errors, `check_nans` and bounded memory."""

import numpy as np
import pytest
from numerics import close, line_of, same

import pullback as pb
from pullback._ir.node import MAX_PENDING_COST, walk
from pullback._support import memory

both_ways = pytest.mark.parametrize("run", [lambda f: f, pb.jit], ids=["plain", "jit"])


def test_realize_computes_and_returns_the_tree(tier):
    tree = {"a": [pb.arange(3) * 2, "text"], "b": None}
    assert tree["a"][0]._node.value is None
    assert pb.realize(tree) is tree and tree["a"][0]._node.value.tolist() == [0, 2, 4]


@pytest.mark.parametrize("size", [4, 6000])
@pytest.mark.parametrize("computed", [False, True])
def test_assignment_changes_one_tensor_under_all_its_names(tier, size, computed):
    x = pb.realize(pb.arange(size) * 1.0)
    name = x
    others = [x[:], x.reshape(2, -1), x + 0, x.copy(), x.at[1].set(5), x.detach(), x[:2], x.T]
    if computed:
        pb.realize(others)

    def callee(y):
        y[0] = 7
        y += 1

    callee(x)
    assert name[:2].tolist() == [8, 2]
    assert [other.reshape(-1)[0].item() for other in others] == [0] * len(others)


def test_exported_and_shared_memory_is_never_written(tier):
    source = np.zeros(6000)
    shared, own = pb.asarray(source, copy=False), pb.asarray(source)
    exported = np.asarray(own)
    for x in (shared, own):
        x[0] = 1
        pb.jit(lambda x: x.__iadd__(1))(x)
        assert x[:2].tolist() == [2, 1]
    assert not source.any() and not exported.any() and not exported.flags.writeable


def test_an_update_may_read_what_it_overwrites(tier):
    def shuffle(x):
        x[1:] = x[:-1]
        x[::-1] = x
        x[:10] += x[5:15]
        x[[0, 1]] = x[[1, 0]]
        return x

    want = shuffle(np.arange(6000.0))
    for f in (shuffle, pb.jit(shuffle)):
        same(f(pb.asarray(np.arange(6000.0))), want)


def by_assignment(x):
    for i in range(1, 6):
        x[i] = x[i - 1] + 1
        x[i, 0].item()
    return x


def by_at(x):
    for i in range(1, 6):
        x = x.at[pb.asarray(i)].add(float(i))
        x[i, 0].item()
    return x


def by_scan(x):
    return pb.scan(lambda x, i: (x.at[i].set(x[i - 1] + 1), None), x, pb.arange(1, 6))[0]


def by_while_and_cond(x):
    def step(carry):
        i, x = carry
        return i + 1, pb.cond(i > 0, lambda: x.at[i].set(x[i - 1] + 1), lambda: x)

    return pb.while_loop(lambda c: c[0] < 6, step, (0, x))[1]


@pytest.mark.parametrize("update", [by_assignment, by_at, by_scan, by_while_and_cond])
def test_updates_do_not_copy_the_tensor_each_time(update, monkeypatch):
    copies, copy = [], memory.copy
    with pb.config(compile="never"):
        x = pb.realize(pb.zeros((1000, 100)))
        monkeypatch.setattr(
            memory, "copy", lambda a, *rest: copies.append(a.size) or copy(a, *rest)
        )
        assert update(x)[:7, 0].tolist() == [0, 1, 2, 3, 4, 5, 0]
    assert copies.count(100_000) <= (update is not by_assignment)  # the caller still holds `x`


@pytest.mark.parametrize("update", [by_at, by_scan, by_while_and_cond])
def test_an_update_takes_over_the_memory_of_a_tensor_that_nothing_else_reads(tier, update):
    holder = [pb.realize(pb.zeros((1000, 100)))]
    address = np.asarray(holder[0]).ctypes.data
    result = np.asarray(update(holder.pop()))
    assert result[:7, 0].tolist() == [0, 1, 2, 3, 4, 5, 0] and result.ctypes.data == address


@both_ways
def test_shape_and_type_errors_come_from_the_line_that_causes_them(run):
    def f(x):
        with pytest.raises(ValueError, match=r"matmul: .*\(2, 3\) @ \(2, 3\)"):
            x @ x
        with pytest.raises(ValueError, match=r"add: .*\(2, 3\) and \(3, 2\)"):
            x + x.T
        with pytest.raises(TypeError, match=r"bitwise_and: .*float32"):
            x & x
        with pytest.raises(IndexError, match="out of bounds"):
            x[2]

    run(f)(pb.ones((2, 3)))


def test_an_error_in_the_data_names_its_line_through_every_transformation(tier):
    def f(x, i):
        return x[i] * 2  # read

    x, bad = pb.ones(3), pb.asarray(2) + 1
    for call in [
        lambda: f(x, bad),
        lambda: pb.jit(f)(x, bad),
        lambda: pb.grad(pb.checkpoint(f))(x, bad),
        lambda: pb.jacfwd(f)(x, bad),
        lambda: pb.vmap(f, (None, 0))(x, pb.stack([bad - 1, bad])),
        lambda: pb.scan(lambda c, i: (c + f(x, i), None), 0.0, pb.arange(4))[0],
        lambda: pb.while_loop(lambda i: f(x, i) > 0, lambda i: i + 1, 0),
    ]:
        with pytest.raises(IndexError, match=f"index 3 .* size 3.*{line_of('read')}"):
            call().tolist()
    assert x.tolist() == [1, 1, 1]


@both_ways
def test_check_nans_names_the_first_operation_and_its_line(tier, run):
    def forward(x):
        y = pb.log(x - 2)  # forward
        return pb.sum(y * 2)

    def backward(x):
        root = pb.sqrt(x - 1)  # backward
        return pb.sum(pb.cos(root))

    x, forward, gradient = pb.ones(2), run(forward), run(pb.grad(backward))
    assert np.isnan(forward(x).item()) and np.isnan(gradient(x)).all()
    with pb.config(check_nans=True):
        with pytest.raises(FloatingPointError, match=f"log made a NaN.*{line_of('forward')}"):
            forward(x)
        with pytest.raises(FloatingPointError, match=line_of("backward")):
            gradient(x)
        with pytest.raises(FloatingPointError, match=line_of("forward")):
            pb.scan(lambda c, x: (c, forward(x)), None, pb.asarray([3.0, 1.0]))
        assert pb.cond(False, forward, pb.sum, x).item() == 2
        assert np.isnan((pb.asarray(np.nan) + 1).item())  # it was given, not made
        close(gradient(x + 1), [-np.sin(1) / 2] * 2, rtol=1e-6)


def test_check_nans_sees_assignments_and_the_tape():
    x, y = pb.asarray([np.inf]), pb.zeros(()).requires_grad_()
    root = pb.sqrt(y)  # backward
    with pb.config(check_nans=True):
        with pytest.raises(FloatingPointError, match=line_of("assigned")):
            x -= x  # assigned
        with pytest.raises(FloatingPointError, match=line_of("backward")):
            pb.cos(root).backward()


def test_a_loop_that_never_reads_has_a_bounded_backlog():
    slope = pb.grad(lambda x: x * x)
    loops = {
        "operator": (10_000, lambda x: x + 1),
        "assignment": (5000, lambda x: x.__iadd__(1)),
        "derivative": (2500, lambda x: x + slope(0.5)),
        "off the tape": (5000, lambda x: (x + 1).requires_grad_().detach()),
    }
    for name, (steps, step) in loops.items():
        x = pb.zeros((), dtype=pb.float64)
        for _ in range(steps):
            x = step(x)
        assert len(walk([x._node])) <= 2 * MAX_PENDING_COST, name
        assert x.item() == steps


def test_a_loop_that_never_reads_keeps_few_arrays_alive():
    batch, total = np.ones(1 << 20), 0
    for _ in range(80):
        total = total + pb.asarray(batch)[0]
    assert sum(n.value.nbytes for n in walk([total._node]) if n.value is not None) <= 300 << 20
    assert total.item() == 80


@pytest.mark.slow
def test_chains_of_a_hundred_thousand_nodes():
    def chain(x):
        for _ in range(100_000):
            x = -x
        return x

    with pb.config(compile="never"):
        assert pb.grad(chain)(2.0).item() == 1
    unread = chain(pb.ones(()).requires_grad_())
    assert len(walk([unread._node])) > 100_000
    del unread
