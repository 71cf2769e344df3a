"""The tape style."""

import gc
import weakref

import numpy as np
import pytest
from numerics import close

import pullback as pb
from pullback import nn

pytestmark = pytest.mark.usefixtures("tier")

WRAPPERS = {
    "plain": lambda f: f,
    "jit": pb.jit,
    "checkpoint": pb.checkpoint,
    "vmap": lambda f: pb.vmap(f, None, None, axis_size=1),
    "scan": lambda f: lambda x: pb.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f: lambda x: pb.cond(True, f, f, x),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def leaf(value):
    return pb.asarray(value, dtype=pb.float64).requires_grad_()


def test_gradients_accumulate_until_cleared():
    x, constant = leaf([1, 2]), pb.asarray([3.0, 4.0])
    for _ in range(2):
        (x * x * constant).sum().backward()
    assert x.grad.tolist() == [12, 32] and constant.grad is None and not x.grad.requires_grad
    x.grad = None
    (x * 2).backward(pb.asarray([1.0, 10.0]))
    assert x.grad.tolist() == [2, 20]


@each_wrapper
def test_backward_goes_through_transformations(wrap):
    x, w = leaf(2), leaf(3)
    wrap(lambda x: x * x * w)(x).backward()
    assert (x.grad.item(), w.grad.item()) == (12, 4)


def test_backward_goes_through_a_gradient():
    x = leaf(2)
    pb.grad(lambda x: x**3)(x).backward()
    close(x.grad, 12.0)


@pytest.mark.parametrize("size", [3, 5000])
def test_backward_uses_the_values_of_the_forward_pass(size):
    x, w = leaf(np.full(size, 2)), pb.realize(pb.asarray(np.full(size, 3.0)))
    loss = pb.sum(x * x * w)
    w[0] = 100
    with pb.no_grad():
        x[0] = 100
    pb.realize((loss, w, x))
    loss.backward()
    assert (loss.item(), x.grad[0].item(), w[0].item()) == (12 * size, 12, 100)


def test_no_grad_covers_a_generator_and_not_its_caller():
    x, seen = pb.ones(2).requires_grad_(), []

    @pb.no_grad()
    def scaled():
        try:
            factor = yield x * 1
            yield x * factor
        finally:
            seen.append(x * 2)
        return "done"

    steps = scaled()
    seen += next(steps), steps.send(3)
    assert (x * 2).requires_grad
    with pytest.raises(StopIteration, match="done"):
        next(steps)
    next(steps := scaled())
    steps.close()
    assert [(y[0].item(), y.requires_grad) for y in seen] == [(n, False) for n in (1, 3, 2, 2)]


def test_detach_and_no_grad_cut_the_tape():
    x = leaf(3)
    with pb.no_grad():
        cut, jitted = x * x, pb.jit(pb.square)(x)
    inside = pb.jit(pb.no_grad()(pb.square))(x)
    assert not any(y.requires_grad for y in (cut, jitted, inside, x.detach(), x > 0))
    (x * (cut + jitted + inside + x.detach())).backward()
    assert x.grad.item() == 30


def test_the_tape_is_freed_unless_it_is_retained():
    x = leaf(3)
    shared = x * x
    y = shared * 2
    y.backward(retain_graph=True)
    y.backward()
    assert (x.grad.item(), y.item(), shared.item()) == (24, 18, 9)
    for again in (y, shared, shared * x):
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            again.backward()
    (shared.detach() * x).backward()
    assert x.grad.item() == 33


def test_a_freed_tape_lets_go_of_its_inputs():
    x, batch = leaf(1), pb.asarray(np.ones(5))
    memory, loss = weakref.ref(batch._node), pb.sum(x * batch)
    del batch
    loss.backward()
    pb.realize((loss, x.grad))
    gc.collect()
    assert memory() is None


@each_wrapper
def test_state_stays_off_the_tape(wrap):
    x, mean = leaf(2), pb.zeros((), dtype=pb.float64)

    def f(x):
        mean[...] += x.detach()
        return x * mean

    f = wrap(f)
    for _ in range(3):
        f(x).backward()
    assert (x.grad.item(), mean.requires_grad) == (12, False)


def test_an_input_of_a_call_that_the_loss_does_not_use_is_left_alone():
    x, unused, total = leaf(2), leaf(1), pb.zeros((), dtype=pb.float64)

    @pb.jit
    def f(x, _):
        total[...] += x
        return x * x

    for _ in range(3):
        f(x, unused).backward()
    assert (x.grad.item(), unused.grad, total.item()) == (12, None, 6)


def test_a_module_opts_in_and_descends():
    model, x = nn.Linear(1, 1, bias=False), pb.ones((1, 1))
    assert not model(x).requires_grad
    model.requires_grad_()
    forward = pb.jit(model)
    for _ in range(30):
        ((forward(x) - 3) ** 2).sum().backward()
        with pb.no_grad():
            model.weight -= 0.25 * model.weight.grad
        model.weight.grad = None
    close(model.weight, [[3.0]], rtol=1e-6)


def test_misuse():
    for call, error, message in [
        (lambda: pb.ones(()).backward(), RuntimeError, "requires_grad_"),
        (lambda: leaf([1, 2]).backward(), TypeError, "needs a gradient"),
        (lambda: (leaf(1) * 1j).backward(), TypeError, "needs a gradient"),
        (lambda: leaf([1, 2]).backward(pb.ones(3)), ValueError, r"\(3,\), not \(2,\)"),
        (lambda: pb.arange(2).requires_grad_(), TypeError, "int64 has no derivative"),
        (lambda: pb.grad(lambda x: x.backward())(leaf(1)), RuntimeError, "use pb.grad"),
    ]:
        with pytest.raises(error, match=message):
            call()
