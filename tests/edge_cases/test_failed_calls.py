"""A call that fails or is interrupted leaves every tensor whole and readable."""

import gc
import signal
import weakref

import numpy as np
import pytest

import pullback as pb
from pullback._support import memory

SIZES = [8, 300_000]  # one is saved by a copy, and the other by its overwritten elements


def refuse(x):
    if x.min() < 0:
        raise ValueError("negative")
    return x


FAILURES = {  # each raises for a negative number
    "index": lambda t: pb.arange(2.0)[(t < 0) * 5],
    "cholesky": lambda t: pb.linalg.cholesky(t.reshape(1, 1))[0, 0],
    "callback": lambda t: pb.callback(refuse, pb.Spec(()), t),
    "loop": lambda t: pb.scan(lambda c, _: (FAILURES["index"](c), None), t, length=2)[0],
    "branch": lambda t: pb.cond(t < 9, FAILURES["index"], lambda t: t, t),
}
ERRORS = IndexError, ValueError, pb.linalg.LinAlgError


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("reads_state", [False, True], ids=["beside", "after"])
def test_a_failure_undoes_the_writes_before_it(failure, reads_state, size, tier):
    table, scaled = pb.realize((pb.ones(size), pb.ones(size)))

    @pb.jit
    def step(i, t):
        table[i] += 1
        table[2:4] = t
        scaled[...] *= 2
        pb.random.uniform(())
        return FAILURES[failure](table[3] * scaled[0] if reads_state else t)

    step(pb.asarray(1), pb.asarray(1.0))
    before = np.array(table), np.array(scaled), pb.random.get_state()
    with pytest.raises(ERRORS):
        step(pb.asarray(2), pb.asarray(-1.0))
    np.testing.assert_equal((np.array(table), np.array(scaled)), before[:2])
    assert repr(pb.random.get_state()) == repr(before[2])


def test_a_small_write_to_a_large_tensor_is_saved_without_a_copy(monkeypatch):
    cache, copied, copy = pb.realize(pb.zeros(300_000)), [], memory.copy

    @pb.jit
    def step(i):
        cache[i] = 1
        return pb.arange(2.0)[cache[i].astype(pb.int64)]

    step(pb.asarray(0))
    monkeypatch.setattr(memory, "copy", lambda a, *rest: copied.append(a.size) or copy(a, *rest))
    assert step(pb.asarray(1)).item() == 1 and cache.size not in copied


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_assignment_changes_nothing(failure, tier):
    total, bad = pb.ones(()), pb.asarray(-1.0) * 1
    with pytest.raises(ERRORS):
        total += FAILURES[failure](bad)
    with pytest.raises(ERRORS):
        pb.grad(lambda t: total.__iadd__(FAILURES[failure](t.detach())) * t)(bad)
    assert total.item() == 1


def test_a_failed_backward_keeps_the_gradients_so_far():
    w = pb.ones(2).requires_grad_()
    w.sum().backward()
    with pytest.raises(IndexError):
        w[pb.asarray([2]) * 1].sum().backward()
    assert w.grad.tolist() == [1, 1]


def test_a_lazy_call_that_fails_leaves_the_generator_usable():
    step = pb.jit(lambda x, i: x.at[i].set(pb.random.uniform(())))
    with pytest.raises(IndexError):
        step(pb.zeros(5000), pb.asarray(5000)).sum().item()
    assert 0 <= pb.random.uniform(()).item() < 1


def counter(table):
    def step(carry, _):
        i, stride = carry
        table[i] += 1
        return (i + stride, stride), None

    return pb.jit(lambda stride: pb.scan(step, (0, stride), length=4)[0][0])


def test_only_a_loop_that_fails_in_a_large_tensor_loses_it():
    small, large = pb.realize((pb.zeros(8), pb.zeros(300_000)))
    for table in (small, large):
        with pytest.raises(IndexError):
            counter(table)(pb.asarray(len(table) // 2))
    assert not small.any()
    with pytest.raises(RuntimeError, match=r"lost: a compiled loop failed.*IndexError"):
        large.sum().item()
    large[...] = 1
    assert large.all()


@pytest.fixture
def press_ctrl_c():
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)  # of the processor's time
    signal.signal(signal.SIGVTALRM, handler)


def count_up(table, steps):
    def step(carry):
        i, table = carry
        return i + 1, table.at[i % len(table)].add(1)

    return pb.while_loop(lambda carry: carry[0] < steps, step, (0, table))[1]


def test_ctrl_c_in_an_endless_loop_leaves_the_old_value(press_ctrl_c):
    table = pb.realize(pb.zeros(300_000))
    run = pb.jit(lambda steps: table.__setitem__(..., count_up(table, steps)))
    run(pb.asarray(3))
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        run(pb.asarray(1 << 60))
    assert table.sum().item() == 3


@pytest.mark.parametrize("lazy", [False, True], ids=["state", "result"])
def test_a_loop_over_a_huge_tensor_finishes_when_that_is_read(press_ctrl_c, lazy):
    table = pb.realize(pb.zeros(3_000_000))
    assign = pb.jit(lambda steps: table.__setitem__(..., count_up(table, steps)))
    compute = pb.jit(count_up)
    for steps in (3, 30_000_000):
        with pytest.raises(KeyboardInterrupt) if steps > 3 else pb.config():
            if steps > 3:
                press_ctrl_c()
            if lazy:
                table = compute(table, pb.asarray(steps))
                pb.realize(table)
            else:
                assign(pb.asarray(steps))
    assert table[:4].tolist() == [11, 11, 11, 10] and table[3:].std().item() == 0


def test_unread_results_let_go_of_their_inputs():
    results, batches = [], []
    weights = pb.ones((1024, 3)).requires_grad_()
    for _ in range(150):
        batch = pb.asarray(np.ones((256, 1024), np.float32))
        batches.append(weakref.ref(batch._node.value))
        results.append(pb.argmax(batch @ weights, axis=1) + 1)
    gc.collect()
    assert sum(reference() is not None for reference in batches) < 80
    assert pb.stack(results).sum().item() == 150 * 256
