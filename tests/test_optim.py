import copy
import gc
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

rng = np.random.default_rng(0)
START, GRADIENTS = rng.normal(size=3), rng.normal(size=(4, 3))


def sgd(x, gradients, lr=0.1, momentum=0.0, weight_decay=0.0, nesterov=False):
    velocity = 0
    for g in gradients:
        g = g + weight_decay * x
        velocity = momentum * velocity + g
        x = x - lr * (g + momentum * velocity if nesterov else velocity)
    return x


def adam(x, gradients, lr=0.1, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, decoupled=False):
    """As in the papers."""
    m = v = 0
    for t, g in enumerate(gradients, 1):
        x, g = (x - lr * weight_decay * x, g) if decoupled else (x, g + weight_decay * x)
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        x = x - lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return x


RULES = [
    (optim.SGD, sgd, {}),
    (optim.SGD, sgd, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, sgd, {"momentum": 0.5, "nesterov": True}),
    (optim.Adam, adam, {}),
    (optim.Adam, adam, {"betas": (0, 0.5), "eps": 0.1, "weight_decay": 0.2}),
    (optim.AdamW, partial(adam, decoupled=True), {"weight_decay": 0.2}),
]


@pytest.mark.parametrize("how", ["eager", "jit", "argument", "scan"])
@pytest.mark.parametrize(("kind", "definition", "options"), RULES)
def test_rules(kind, definition, options, how):
    x = pb.asarray(START)
    optimizer = kind({"x": x}, lr=0.1, **options)
    steps = {
        "eager": optimizer.step,
        "jit": pb.jit(optimizer.step),
        "argument": partial(pb.jit(kind.step), optimizer),
    }
    if how == "scan":
        pb.scan(lambda c, g: (c, optimizer.step(g)), 0, {"x": GRADIENTS})
    else:
        for g in GRADIENTS:
            steps[how]({"x": g})
    assert_close(x, definition(START, GRADIENTS, **options), rtol=1e-12, atol=0)
    assert optimizer.step_count.item() == len(GRADIENTS)


def test_adam_counts_the_steps_of_each_parameter():
    late, steady = nn.Parameter(START, requires_grad=False), nn.Parameter(START)
    optimizer = optim.Adam([late, steady], lr=0.1)
    for turn, g in enumerate(GRADIENTS):
        if turn == 1:
            late.requires_grad_()
        optimizer.step([None if turn == 2 else g, g])
    assert_close([late, steady], [adam(START, GRADIENTS[[1, 3]]), adam(START, GRADIENTS)])


@pytest.mark.parametrize(("kind", "definition"), [(optim.SGD, sgd), (optim.Adam, adam)])
def test_complex_parameters_are_pairs_of_real_ones(kind, definition):
    z = pb.asarray(START + 2j * START)
    optimizer = kind(z, lr=0.1)
    for g in GRADIENTS + 1j * GRADIENTS[::-1]:
        optimizer.step(g)
    assert_close(z, definition(START, GRADIENTS) + 1j * definition(2 * START, GRADIENTS[::-1]))


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16], ids=str)
def test_half_parameters_keep_their_type_and_small_gradients(dtype):
    x = pb.ones(2, dtype=dtype)
    optim.Adam(x, lr=0.25).step(pb.asarray([1e-4, 0], dtype=dtype))
    assert (x.dtype, x.tolist()) == (dtype, [0.75, 1])


class Model(nn.Module):
    def __init__(self):
        self.offset = pb.ones(2)
        self.frozen = nn.Parameter(pb.ones(2), requires_grad=False)
        self.weight = self.tied = nn.Parameter(pb.ones(2))

    def forward(self):
        return pb.sum(self.offset * self.frozen * (self.weight + self.tied))


@pytest.mark.parametrize("taped", [False, True])
@pytest.mark.parametrize("given", [lambda model: model, Model.parameters])
def test_only_trained_parameters_change(given, taped):
    model = Model()
    optimizer = optim.SGD(given(model), lr=0.25, weight_decay=1)
    if taped:
        model.weight.requires_grad_()
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step(model().backward() if taped else pb.grad(Model.forward)(model))
    assert [x.tolist() for x in pb.tree.leaves(model)] == [[1, 1], [1, 1], [-0.3125] * 2]


def test_a_tensor_listed_twice_gets_the_sum_once():
    x = pb.asarray(START)
    optim.Adam([x, x], lr=0.1).step(list(GRADIENTS[:2]))
    assert_close(x, adam(START, [GRADIENTS[0] + GRADIENTS[1]]))


def test_the_rate_changes_without_a_new_trace():
    x = pb.zeros((), dtype=pb.float64)
    optimizer = optim.SGD(x, lr=0.1)
    step = pb.jit(lambda: optimizer.step(-1.0))
    step()
    with pb.profile() as p:
        optimizer.lr *= 3
        step()
    assert (p.traces, optimizer.lr, x.item()) == (0, 0.1 * 3, 0.1 + 0.1 * 3)


def test_schedules_count_from_zero_and_can_be_replaced():
    x = pb.zeros(())
    optimizer = optim.SGD(x, lr=lambda step: 10**step)
    step = pb.jit(lambda: optimizer.step(-1.0))
    step(), step()
    optimizer.lr = 0.5
    step()
    optimizer.lr = lambda step: 100 * step
    step()
    assert x.item() == 1 + 10 + 0.5 + 300


def test_the_rate_can_be_set_inside_jit():
    optimizer = optim.SGD(pb.zeros(()), lr=1)

    @pb.jit
    def halve():
        optimizer.lr /= 2

    halve(), halve()
    assert optimizer.lr == 0.25


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_model(clone):
    model = Model()
    pair = model, optim.Adam(model, lr=0.1)
    pair[1].step(pb.grad(Model.forward)(model))
    twins = clone(pair)
    for model, optimizer in (twins, pair):
        optimizer.step(pb.grad(Model.forward)(model))
        assert_close(model.weight, [0.8, 0.8])


def test_a_step_that_fails_changes_nothing():
    x = pb.ones(2)
    optimizer = optim.Adam(x, lr=0.5)
    with pytest.raises(IndexError):
        optimizer.step(pb.ones(2)[pb.asarray([0, 1]) * 2])
    optimizer.step(pb.ones(2))
    assert_close((x, optimizer.step_count), ([0.5, 0.5], 1))


@pytest.mark.slow
def test_an_eager_loop_that_reads_nothing_keeps_no_history():
    x = pb.zeros(4000)
    optimizer = optim.Adam(x)

    def allocated_after(steps):
        for _ in range(steps):
            optimizer.step(np.ones(4000, np.float32))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    allocated_after(3)
    tracemalloc.start()
    try:
        early, late = allocated_after(3), allocated_after(30)
    finally:
        tracemalloc.stop()
    assert late - early < 3 * 16000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: optim.SGD([]), ValueError, "SGD: there are no parameters"),
        (lambda x: optim.SGD({"w": np.ones(2)}), TypeError, r"\['w'\] is ndarray"),
        (lambda x: optim.SGD([x, pb.arange(2)]), TypeError, r"\[1\] is int64\[2\]"),
        (lambda x: optim.SGD(x, lr=-1), ValueError, "lr must be 0 or more"),
        (lambda x: optim.SGD(x, lr="0.1"), TypeError, "one real number"),
        (lambda x: optim.SGD(x, lr=lambda step: x).step(x), TypeError, "one real number"),
        (lambda x: optim.SGD(x, nesterov=True), ValueError, "nesterov"),
        (lambda x: optim.Adam(x, betas=(0.9, 1)), ValueError, "betas"),
        (lambda x: optim.AdamW(x, eps=np.nan), ValueError, "AdamW: eps"),
        (lambda x: optim.SGD([x]).step((x, x)), ValueError, "a tree like the parameters"),
        (lambda x: optim.SGD(x).step(pb.ones(1)), ValueError, r"float32\[1\].*float32\[2\]"),
        (lambda x: optim.SGD(x).step(x * 1j), TypeError, "complex64"),
        (lambda x: optim.SGD(x).step(), RuntimeError, "no parameter has a .grad"),
        (lambda x: pb.checkpoint(optim.SGD(x).step)(), RuntimeError, "inside checkpoint"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(pb.ones(2))


def test_adamw_stays_decoupled_with_the_state_of_adam():
    x = pb.asarray([10.0])
    optimizer = optim.AdamW(x)
    optimizer.load_state_dict(optim.Adam(pb.ones(1), lr=0.5, weight_decay=0.4).state_dict())
    optimizer.step(pb.ones(1))
    np.testing.assert_allclose(x, [10 * (1 - 0.5 * 0.4) - 0.5], rtol=1e-6)
