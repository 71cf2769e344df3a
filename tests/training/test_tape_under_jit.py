"""A step with `zero_grad`, `backward` and `step` does the same with and without `jit`."""

import copy

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback._ir.node import walk
from pullback._tensor.backward import ends_tape
from pullback.testing import assert_close

rng = np.random.default_rng(0)
BATCHES = [(rng.normal(size=(n, 4)), rng.normal(size=(n, 2))) for n in (5, 5, 5, 7, 9, 5)]


@pytest.fixture(autouse=True)
def float64():
    with pb.config(default_float="float64"):
        yield


@pytest.fixture(params=[lambda f: f, pb.jit], ids=["plain", "jit"])
def wrapper(request):
    return request.param


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def usual(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.mse_loss(guess := model(x), y)
    loss.backward()
    optimizer.step()
    return loss, guess


def clears_last(model, optimizer, x, y):
    (loss := nn.mse_loss(model(x), y)).backward()
    norm = optim.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss, norm


def keeps_zeros(model, optimizer, x, y):
    model.zero_grad(set_to_none=False)
    for part in (slice(2), slice(2, None)):
        nn.mse_loss(model(x[part]), y[part]).backward()
    model[0].weight.grad *= 0.5
    optimizer.step()


def never_clears(model, optimizer, x, y):
    nn.mse_loss(model(x), y).backward()
    optimizer.step()


def by_hand(model, optimizer, x, y):
    nn.mse_loss(model(x), y).backward()
    with pb.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
            p.grad = None


def twice(model, optimizer, x, y):
    return usual(model, optimizer, x, y), usual(model, optimizer, 2 * x, y), model(x)


def nested(model, optimizer, x, y):
    return pb.jit(usual)(model, optimizer, x, y), usual(pb.jit(model), optimizer, x, y)


def freezes(model, optimizer, x, y):
    model[0].requires_grad_(False)
    first = usual(model, optimizer, x, y)
    model[0].requires_grad_(True)
    return first, usual(model, optimizer, x, y)


def adversarial(model, optimizer, x, y):
    x = x.detach().requires_grad_()
    (loss := nn.mse_loss(model(x), y)).backward(retain_graph=True)
    (2 * loss).backward()
    return usual(model, optimizer, x.detach() + 0.1 * x.grad, y)


def penalised(model, optimizer, x, y):
    optimizer.zero_grad()
    slope = pb.grad(lambda x: pb.sum(pb.checkpoint(model)(x) ** 3))(x)
    pb.mean(0.1 * slope * slope).backward()
    optimizer.step()


def selects(model, optimizer, x, y):
    optimizer.zero_grad()
    guess = model(x)
    (loss := pb.sum((guess - y)[guess > 0] ** 2)).backward()
    optimizer.step()
    return loss, guess


STEPS = [usual, clears_last, keeps_zeros, never_clears, by_hand, twice, nested, freezes]
STEPS += [adversarial, penalised, selects]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("passed", ["none", "model", "both"])
def test_jit_gives_what_the_plain_step_gives(step, passed):
    def train(model, wrapper):
        optimizer = optim.SGD(model.requires_grad_().parameters(), 0.05, momentum=0.9)
        given = {"none": (), "model": (model,), "both": (model, optimizer)}[passed]
        rest = (model, optimizer)[len(given) :]
        run = wrapper(lambda x, y, *given: step(*given, *rest, x, y))
        results = [run(pb.asarray(x), pb.asarray(y), *given) for x, y in BATCHES[:4]]
        return results, model.state_dict(), [p.grad for p in model.parameters()]

    model = network()
    with pb.config(compile="auto" if passed == "none" else "never"):
        assert_close(train(copy.deepcopy(model), pb.jit), train(model, lambda f: f))


def test_a_step_follows_numpy(wrapper):
    w, traces = pb.zeros((4, 2)).requires_grad_(), []
    optimizer, wanted = optim.SGD([w], 0.01), np.zeros((4, 2))

    @wrapper
    def step(x, y):
        traces.append(1)
        optimizer.zero_grad()
        pb.sum((x @ w - y) ** 2).backward()
        optimizer.step()

    for x, y in BATCHES:
        step(x, y)
        wanted -= 0.01 * (gradient := 2 * x.T @ (x @ wanted - y))
        assert_close((w, w.grad), (wanted, gradient))
    assert len(traces) == (2 if wrapper is pb.jit else len(BATCHES))


def test_gradients_pass_between_jitted_and_plain_code():
    w = pb.asarray([1.0, 2.0]).requires_grad_()
    optimizer = optim.SGD([w], 0.5)
    add = pb.jit(lambda x: pb.sum(w * x).backward())
    add(pb.asarray([1.0, 0.0]))
    pb.sum(w * w).backward()
    add(pb.asarray([0.0, 10.0]))
    kept = w.grad
    assert kept.tolist() == [3.0, 14.0]
    pb.jit(lambda: (optimizer.step(), optimizer.zero_grad()))()
    assert (w.tolist(), w.grad, kept.tolist()) == ([-0.5, -5.0], None, [3.0, 14.0])


def test_an_argument_collects_its_own_gradient():
    square = pb.jit(lambda x: pb.sum(x.requires_grad_() ** 2).backward())
    for size in (2, 3, 4):
        square(x := pb.arange(float(size)))
        square(x)
        assert x.requires_grad
        assert_close(x.grad, 4 * np.arange(float(size)))


def test_a_jitted_step_notices_what_leaves_the_tape():
    a, b = (pb.ones(()).requires_grad_() for _ in "ab")
    step = pb.jit(lambda: (a * b).backward())
    step()
    b.requires_grad_(False)
    step()
    assert (a.grad.item(), b.grad.item()) == (2.0, 1.0)
    with pb.no_grad(), pytest.raises(RuntimeError, match="depends on none"):
        step()


def test_results_are_freed_or_stay_on_the_tape_as_without_jit(wrapper):
    a, b = (pb.asarray(3.0).requires_grad_() for _ in "ab")

    @wrapper
    def step():
        (hidden := a * a).backward()
        return hidden, b * b

    freed, whole = step()
    with pytest.raises(RuntimeError, match="has been freed"):
        (freed + b).backward()
    whole.backward()
    assert (a.grad.item(), b.grad.item()) == (6.0, 6.0)


def test_a_tape_that_leads_out_of_jit_is_refused():
    w = pb.ones(2).requires_grad_()
    with pytest.raises(RuntimeError, match="computed on the tape outside"):
        pb.jit(lambda x: pb.sum(x).backward())(2 * w)
    assert w.grad is None


def test_a_failed_step_changes_nothing(wrapper):
    table = pb.ones((3, 2)).requires_grad_()
    optimizer = optim.SGD([table], 1.0)

    @wrapper
    def step(index):
        pb.sum(table[index]).backward()
        optimizer.step()

    step(pb.asarray([0]))
    with pytest.raises(IndexError):
        step(pb.asarray([3]))
    assert_close(
        (table, table.grad), (np.outer([0, 1, 1], [1.0, 1]), np.outer([1, 0, 0], [1.0, 1]))
    )


def test_a_parameter_off_the_tape_is_refused(wrapper):
    model = network().requires_grad_()
    model[3] = nn.Linear(8, 2)
    with pytest.raises(RuntimeError, match="not on the tape"):
        wrapper(usual)(model, optim.SGD(model.parameters(), 0.1), *map(pb.asarray, BATCHES[0]))


def test_a_few_rows_of_a_large_table(wrapper):
    table = pb.asarray(wanted := rng.normal(size=(50_000, 4))).requires_grad_()
    optimizer = optim.SGD([table], 0.25)

    @wrapper
    def step(index):
        optimizer.zero_grad()
        pb.sum(table[index] ** 2).backward()
        pb.sum(table[index[:2]]).backward()
        optimizer.step()

    for count in (5, 5, 9, 11):
        step(pb.asarray(index := rng.integers(8, size=count)))
        np.add.at(gradient := np.zeros_like(wanted), index, 2 * wanted[index])
        np.add.at(gradient, index[:2], 1)
        wanted = wanted - 0.25 * gradient
        assert_close((table, table.grad), (wanted, gradient))


def test_changing_sizes_and_settings_stop_compiling():
    model = nn.Sequential(nn.Linear(4, 96), nn.Tanh(), nn.Linear(96, 96)).requires_grad_()
    optimizer = optim.AdamW(model.parameters())

    def step(rows):
        optimizer.zero_grad()
        optimizer.weight_decay = 1 / rows
        x = pb.asarray(rng.normal(size=(rows, 4)))
        wanted = pb.grad(lambda m: pb.mean(m(x) ** 2))(model) if rows > 300 else None
        pb.mean(model(x) ** 2).backward()
        if wanted:
            assert_close([p.grad for p in model.parameters()], pb.tree.leaves(wanted))
        optimizer.step()

    for rows in (100, 130, 170):
        step(rows)
    with pb.profile() as profile:
        for rows in (101, 250, 99):
            step(rows)
    assert profile.compilations == 0
    step(301)


def test_retain_grad(wrapper):
    w = pb.asarray([1.0, 2.0]).requires_grad_()

    @wrapper
    def run(x):
        hidden = w * x
        last = pb.sin(hidden)
        loss = pb.sum(last * hidden)
        for each in (hidden, last, hidden):
            each.retain_grad()
        loss.backward()
        return hidden.grad, last

    for x in np.array([[0.5, 1.0], [2.0, 3.0]]):
        (of_hidden, last), h = run(pb.asarray(x)), x * [1, 2]
        assert_close((of_hidden, last.grad), (np.cos(h) * h + np.sin(h), h))
    with pytest.raises(RuntimeError, match="not on the tape"):
        wrapper(lambda x: x.retain_grad())(pb.ones(2))


def test_hooks_replace_gradients_from_the_last_value_to_the_first(wrapper):
    w, scale = pb.asarray(2.0).requires_grad_(), [1]

    @wrapper
    def run():
        w.grad, seen = None, []
        first = 3 * w
        second = first * first
        first.register_hook(seen.append)
        first.register_hook(lambda g: g + 1)
        second.register_hook(lambda g: 10 * g)
        (5 * second + first).backward()
        return seen[0], w.grad

    assert_close(run(), (601.0, 1806.0))
    with w.register_hook(lambda g: -scale[0] * g):
        assert_close(run(), (601.0, -1806.0))
        scale[0] = 2
        assert_close(run(), (601.0, -3612.0))
    assert_close(run(), (601.0, 1806.0))


def test_forward_hooks(wrapper):
    model, seen, gain = nn.Sequential(nn.ReLU(), nn.Identity()), {}, [2]
    x, text = pb.asarray([-1.0, 2.0]), repr(model)
    run = wrapper(lambda x: (model(x), seen.pop("y", None)))
    assert_close(run(x), (np.array([0.0, 2.0]), None))
    with (
        model[0].register_forward_pre_hook(lambda _, args: -args[0]),
        model[0].register_forward_hook(lambda _, args, y: gain[0] * y),
        model[0].register_forward_hook(lambda _, args, y: seen.update(y=y), prepend=True),
    ):
        assert repr(model) == text
        assert_close(run(x), (np.array([2.0, 0.0]), np.array([1.0, 0.0])))
        gain[0] = 3
        assert_close(run(2 * x), (np.array([6.0, 0.0]), np.array([2.0, 0.0])))
    assert_close(run(x), (np.array([0.0, 2.0]), None))


def test_a_hook_keeps_a_value_and_its_gradient_on_the_module(wrapper):
    model = network().requires_grad_()
    optimizer = optim.SGD(model.parameters(), 0.1)

    def keep(module, args, output):
        output.retain_grad()
        module.kept = output

    model[2].register_forward_hook(keep)
    run = wrapper(lambda x: pb.sum(model(x)).backward())
    for x, _ in BATCHES:
        run(pb.asarray(x))
        wanted = np.tile(np.asarray(model[3].weight.detach()).sum(0), (len(x), 1))
        assert_close(model[2].kept.grad, wanted)
    optimizer.step()


def test_an_empty_selection_stays_on_the_tape(wrapper):
    w = pb.ones((3, 2)).requires_grad_()
    wrapper(lambda rows: pb.sum(w[rows]).backward())(pb.zeros(0, pb.int64))
    assert_close(w.grad, np.zeros((3, 2)))


def test_the_tape_reads_shared_memory_at_once():
    shared, w = np.ones(3), pb.ones(3).requires_grad_()
    total = pb.sum(w * pb.asarray(shared, copy=False))
    shared[:] = 5
    total.backward()
    assert_close((total, w.grad), (3.0, np.ones(3)))


def test_a_deep_plain_step_runs_its_forward_pass_once():
    """Masks and running statistics leave the tape, and are still computed with the gradients."""
    layers = [layer for _ in range(12) for layer in (nn.BatchNorm1d(4), nn.ReLU6())]
    model = nn.Sequential(*layers).requires_grad_()
    with pb.config(compile="never"):
        for x, _ in BATCHES:
            loss = pb.sum(model(pb.asarray(x)) ** 2)
            assert all(x.value is None for x in walk([loss._node], ends_tape) if not ends_tape(x))
            loss.backward()
            assert all(x.running_var._node.value is not None for x in layers[::2])


@pytest.mark.parametrize("dtype", [pb.float64, pb.bfloat16])
def test_parameters_that_come_and_go_keep_their_state(dtype):
    ours, theirs = ([pb.ones(2, dtype).requires_grad_() for _ in range(4)] for _ in "ab")
    taped, given = (
        optim.AdamW([{"params": x[:3]}, {"params": x[3:]}], 0.1) for x in (ours, theirs)
    )
    for pattern in rng.permutation(15) + 1:
        grads = [pb.full(2, at - 1.5, dtype) if pattern >> at & 1 else None for at in range(4)]
        for x, gradient in zip(ours, grads, strict=True):
            x.grad = gradient
        taped.step()
        given.step(grads, of=theirs)
    assert_close((ours, taped.state_dict()), (theirs, given.state_dict()), rtol=0, atol=0)


def test_experts_with_no_token_or_one(wrapper):
    weights = [pb.asarray(rng.normal(size=(40, 40))).requires_grad_() for _ in range(3)]

    @wrapper
    def run(x, choice):
        y = pb.zeros_like(x)
        for number, w in enumerate(weights):
            w.grad, y[choice == number] = None, x[choice == number] @ w
        pb.sum(y * y).backward()

    for loads in [(9, 8, 7), (12, 0, 12), (10, 0, 14), (1, 11, 12), (5, 9, 10)]:
        choice, x = rng.permutation(np.repeat(range(3), loads)), rng.normal(size=(24, 40))
        run(pb.asarray(x), pb.asarray(choice))
        for number, w in enumerate(weights):
            assert_close(w.grad, 2 * (own := x[choice == number]).T @ own @ np.asarray(w.detach()))
