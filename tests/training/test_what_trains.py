"""A step trains what is meant to train, or raises."""

import copy
import pickle
import weakref
from functools import partial

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

KINDS = {
    "SGD": partial(optim.SGD, momentum=0.5),
    "Adam": optim.Adam,
    "AdamW": optim.AdamW,
    "RMSprop": optim.RMSprop,
    "Adagrad": optim.Adagrad,
    "SparseAdam": optim.SparseAdam,
    "Muon": optim.Muon,
    "LBFGS": partial(optim.LBFGS, max_iter=1),
    "Accumulate": lambda params, lr: optim.Accumulate(optim.Adam(params, lr), 2),
}
FOREIGN = "belongs to another tensor"


def network():
    return nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))


def total(tree):
    return sum(pb.sum(x.payload) for x in pb.tree.leaves(tree))


def values(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in pb.tree.leaves(tree)])


def train(optimizer, model, loss=total):
    closure = partial(pb.value_and_grad(loss), model)
    optimizer.step(closure if isinstance(optimizer, optim.LBFGS) else closure()[1])


def unpickled(x):
    return pickle.loads(pickle.dumps(x))


def reloaded(tree, folder):
    pb.save(folder / "tree", tree)
    return pb.load(folder / "tree", like=tree)


# Gradients of other tensors


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["deepcopy", "load", "layer"])
def test_an_optimizer_of_other_tensors_raises_and_changes_nothing(kind, change, tmp_path):
    model = network()
    optimizer = KINDS[kind](model, lr=0.1)
    if change == "layer":
        model[1] = nn.Linear(2, 3, bias=False)
    else:
        model = copy.deepcopy(model) if change == "deepcopy" else reloaded(model, tmp_path)
    before = values(optimizer.params)
    for run in [train] if kind == "LBFGS" else [train, pb.jit(train)]:
        with pytest.raises(ValueError, match=FOREIGN):
            run(optimizer, model)
    assert_close(values(optimizer.params), before, rtol=0, atol=0)


TREES = {
    "module": network,
    "dict": lambda: {"a": pb.ones(2), "b": pb.ones(2)},
    "tensor": lambda: pb.realize(pb.ones(2)),
}
gradient = pb.grad(total)
ROUTES = {
    "vjp": lambda: lambda m: pb.vjp(total, m)[1](1.0)[0],
    "norm": lambda: lambda m: optim.clip_grad_norm(gradient(m), 1e9),
    "value": lambda: lambda m: optim.clip_grad_value(gradient(m), 9),
    "map": lambda: lambda m: pb.tree.map(lambda g, p: g + 0 * p, gradient(m), m),
    "sum": lambda: lambda m: pb.tree.map(pb.add, pb.tree.map(pb.zeros_like, m), gradient(m)),
    "all_reduce": lambda: lambda m: pb.distributed.all_reduce(gradient(m), "mean"),
    "jit": lambda: pb.jit(gradient),
    "jit of jit": lambda: pb.jit(pb.jit(gradient)),
    "closure": lambda: lambda m: pb.jit(lambda: gradient(m))(),
    "through jit": lambda: lambda m, f=pb.jit(optim.clip_grad_value): f(gradient(m), 9),  # noqa: B008
    "vmap": lambda: (
        lambda m: pb.tree.map(lambda g: g[0], pb.vmap(gradient, (None,), axis_size=2)(m))
    ),
}


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("route", ROUTES)
def test_gradients_keep_their_owners(route, tree):
    """Each call but the first reuses a trace that was made for other tensors."""
    first, gradient = TREES[tree](), ROUTES[route]()
    models = first, copy.deepcopy(first)
    optimizers = [optim.SGD(model, lr=1) for model in models]
    start = values(first)
    for own in (0, 1, 0, 1):
        optimizers[own].step(gradient(models[own]))
        with pytest.raises(ValueError, match=FOREIGN):
            optimizers[1 - own].step(gradient(models[own]))
    assert_close([values(m) for m in models], [start - 2] * 2, rtol=0, atol=1e-6)


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("inside", [False, True])
def test_a_warm_jitted_step_checks_each_call(tree, inside):
    model = TREES[tree]()
    optimizer, start = optim.SGD(model, lr=1), values(model)
    step = pb.jit(partial(train, optimizer) if inside else optimizer.step)
    argument = (lambda m: m) if inside else gradient
    if not inside:
        step(pb.tree.map(pb.zeros_like, model))
    step(argument(model))
    with pb.profile() as p:
        step(argument(model))
    with pytest.raises(ValueError, match=FOREIGN):
        step(argument(copy.deepcopy(model)))
    assert p.traces == 0
    assert_close(values(model), start - 2, rtol=0, atol=1e-6)


def test_swapped_and_structured_gradients():
    a, b = pb.ones(2), pb.structured(pb.ones(2), (0, 0))
    with pytest.raises(ValueError, match=FOREIGN):
        optim.SGD([a, pb.ones(2)]).step([gradient(a)] * 2)
    optim.SGD(b, lr=1).step(optim.clip_grad_norm(gradient(b), 9))
    for grads in (gradient(copy.deepcopy(b)), pb.tree.map(pb.negative, gradient(copy.copy(b)))):
        with pytest.raises(ValueError, match=FOREIGN):
            optim.SGD(b).step(grads)
    assert b.payload.tolist() == [0, 0]


@pytest.mark.parametrize(
    "made",
    [
        lambda model, other: pb.tree.map(pb.ones_like, model),
        lambda model, other: [pb.ones((2, 2)), np.ones((2, 2), "f")],
        lambda model, other: pb.stop_gradient(gradient(other)),
        lambda model, other: unpickled(gradient(other)),
        lambda model, other: pb.tree.map(pb.multiply, gradient(other), gradient(model)),
        lambda model, other: pb.tree.map(lambda g, one=pb.ones((2, 2)): one, gradient(model)),  # noqa: B008
        lambda model, other: pb.tree.map(  # Reptile
            pb.subtract, model, pb.tree.map(pb.subtract, other, gradient(other))
        ),
    ],
)
def test_hand_made_gradients_are_taken(made):
    model = network()
    start = values(model)
    optim.SGD(model.parameters(), lr=1).step(made(model, copy.deepcopy(model)))
    assert_close(values(model), start - 1, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_and_its_optimizer_are_copied_together(kind, tmp_path):
    model = network()
    pair = KINDS[kind](model, lr=0.1), model
    train(*pair)
    twins = [copy.deepcopy(pair), unpickled(pair)]
    twins += [reloaded(pair, tmp_path)] * (kind != "LBFGS")
    start = values(model)
    for twin in (pair, *twins):
        train(*twin)
        assert_close(values(twin[1]), values(model))
    assert (values(model) < start).all()


@pytest.mark.parametrize("carried", ["both", "model", "optimizer"])
def test_training_in_a_compiled_loop(carried):
    model = network()
    outer = {"model": model, "optimizer": optim.SGD(model, lr=1)}
    start = values(model)

    def body(carry, _):
        train(**outer | carry)
        return carry, None

    carry = outer if carried == "both" else {carried: outer[carried]}
    final, _ = pb.scan(body, carry, length=3)
    assert_close(values((outer | final)["model"]), start - 3, rtol=0, atol=1e-6)


def test_a_gradient_does_not_keep_its_owner_alive():
    x = pb.ones(2)
    g, owner = gradient(x), weakref.ref(x)
    del x
    assert owner() is None and g.tolist() == [1, 1]


@pytest.mark.parametrize("run", [lambda f: f, pb.jit])
@pytest.mark.parametrize("remedy", ["group", "optimizer", "freeze"])
def test_a_layer_that_is_added_later(run, remedy):
    model = network()
    optimizer = optim.SGD(model, lr=1)
    step = run(lambda: optimizer.step(gradient(model), of=model))
    step()
    model.head = nn.Linear(2, 1, bias=False)
    with pytest.raises(ValueError, match=r"head\.weight joined its Sequential"):
        step()
    start = values(model)
    if remedy == "group":
        optimizer.add_param_group({"params": model.head})
    elif remedy == "optimizer":
        optim.SGD(model.head, lr=1).step(gradient(model), of=model)
    else:
        model.head.requires_grad_(False)
    step()
    assert_close(start - values(model), [1.0] * 8 + [float(remedy != "freeze")] * 2)


# The tape


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loose", [nn.Parameter, pb.asarray])
def test_a_parameter_that_is_off_the_tape(kind, loose):
    model, scale = network().requires_grad_(), loose(pb.ones((1, 1)))
    optimizer = KINDS[kind]([model, scale], lr=0.1)

    def closure():
        optimizer.zero_grad()
        (loss := total(model) + total(scale)).backward()
        return loss

    def step():
        closure()
        optimizer.step(closure if kind == "LBFGS" else None)

    with pytest.raises(RuntimeError, match=r"float32\[1, 1\], is not on the tape"):
        step()
    scale.requires_grad_(False)
    step(), step()
    assert scale.item() == 1
    scale.requires_grad_()
    step(), step()
    assert scale.item() < 1


def test_unused_parameters_on_the_tape_are_skipped():
    model = network().requires_grad_()
    start = values(model)
    whole, *parts = (optim.SGD(x, lr=1, weight_decay=0) for x in (model, *model))
    total(model[0]).backward()
    for optimizer in (whole, *parts):
        optimizer.step()
    assert_close(start - values(model), [2.0] * 4 + [0.0] * 4)


@pytest.mark.parametrize("change", ["deepcopy", "load", "layer", "taped layer"])
@pytest.mark.parametrize("trained", [False, True])
def test_an_optimizer_of_other_tensors_on_the_tape(change, trained, tmp_path):
    model = network().requires_grad_()
    optimizer = optim.SGD(model.parameters())
    if trained:  # which leaves each parameter a `.grad`
        total(model).backward()
        optimizer.step()
    if "layer" in change:
        model[1] = nn.Linear(2, 1)
    else:
        model = copy.deepcopy(model) if change == "deepcopy" else reloaded(model, tmp_path)
    if change == "taped layer":
        model.requires_grad_()
    total(model).backward()
    with pytest.raises((ValueError, RuntimeError), match="Make the optimiser afterwards"):
        optimizer.step()


@pytest.mark.parametrize("change", ["deepcopy", "load", "head"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_part_that_was_replaced_on_the_tape(change, set_to_none, tmp_path):
    layers = list(network().requires_grad_())
    optimizer = optim.SGD([layer.weight for layer in layers])
    total(layers).backward()
    optimizer.step()
    if change == "head":
        layers[1] = nn.Linear(2, 5).requires_grad_()
    else:
        layers[1] = reloaded(layers[1], tmp_path) if change == "load" else copy.deepcopy(layers[1])
    optimizer.zero_grad(set_to_none)
    total(layers).backward()
    before = values(optimizer.params)
    with pytest.raises(RuntimeError, match="that no optimiser has"):
        optimizer.step()
    assert_close(values(optimizer.params), before, rtol=0, atol=0)


@pytest.mark.parametrize("taped_first", [False, True])
def test_heads_take_turns_on_a_body_that_no_optimizer_has(taped_first):
    model = nn.Sequential(network(), network())
    body, heads = model.requires_grad_() if taped_first else model
    optimizer, start = optim.SGD(heads, lr=1), values(heads)
    model.requires_grad_()
    for head in heads:
        optimizer.zero_grad()
        total([body, head, pb.ones(2).requires_grad_()]).backward()
        optimizer.step()
    assert_close(values(heads), start - 1, rtol=0, atol=1e-6)


@pytest.mark.parametrize("taped", [False, True])
def test_a_grad_that_was_set_by_hand_is_taken(taped):
    shared = network().requires_grad_() if taped else network()
    local, optimizer = copy.deepcopy(shared).requires_grad_(), optim.SGD(shared, lr=1)
    for _ in range(2):
        local.zero_grad()
        total(local).backward()
        for x, y in zip(shared.parameters(), local.parameters(), strict=True):
            x.grad = y.grad
        optimizer.step()
    assert_close(values(shared), values(local) - 2, rtol=0, atol=1e-6)


# Master weights

halves = pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float16], ids=str)


def ones(dtype):
    layer = nn.Linear(2, 2, bias=False, dtype=dtype)
    layer.weight[...] = 1
    return layer


def widened(layer):
    return pb.sum(pb.astype(layer.weight, pb.float32))


@halves
@pytest.mark.parametrize("kind", KINDS)
def test_small_steps_add_up_as_in_float32(kind, dtype):
    results = []
    for layer in (ones(pb.float32), ones(dtype)):
        optimizer = KINDS[kind](layer, lr=2e-4)
        step = partial(train, optimizer, layer, widened)
        step = step if kind == "LBFGS" else pb.jit(step)
        for _ in range(120):
            step()
        results.append(layer.weight)
    assert results[1].dtype == dtype and (values(results[1]) < 1).all()
    assert results[1].tolist() == results[0].astype(dtype).tolist()


@halves
@pytest.mark.parametrize("how", ["eager", "jit", "argument", "scan"])
@pytest.mark.parametrize("cast_later", [False, True])
def test_master_weights_follow_other_writes(how, dtype, cast_later):
    layer = ones(pb.float32 if cast_later else dtype)
    optimizer = optim.SGD(layer, lr=2**-13)
    layer.to(dtype)
    plain = partial(train, optimizer, layer, widened)
    step = {
        "eager": plain,
        "jit": pb.jit(plain),
        "argument": partial(pb.jit(train), optimizer, layer, widened),
        "scan": lambda: pb.scan(lambda c, _: (c, plain()), 0, length=1),
    }[how]

    def masters():
        return optimizer.state_dict()["state"][0]["master_weight"]

    step(), step()
    layer.weight[0] = 0.5
    step()
    assert masters().tolist() == [[0.5 - 2**-13] * 2, [1 - 3 * 2**-13] * 2]
    layer.load_state_dict({"weight": pb.zeros((2, 2))})
    step()
    assert layer.weight.tolist() == masters().tolist() == [[-(2**-13)] * 2] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_master_weights_are_saved(kind, tmp_path):
    def fresh():
        return KINDS[kind](layer := ones(pb.bfloat16), lr=1e-4), layer

    def states(optimizer, layer):
        return optimizer.state_dict(), layer.state_dict()

    pair, resumed = fresh(), fresh()
    for _ in range(4):
        train(*pair, widened)
    pb.save(tmp_path / "run", states(*pair))
    for x, state in zip(resumed, pb.load(tmp_path / "run", like=states(*resumed)), strict=True):
        x.load_state_dict(state)
    found = []
    for twin in (unpickled(pair), resumed, pair):
        for _ in range(2):
            train(*twin, widened)
        found.append(twin[0].state_dict()["state"][0]["master_weight"].tolist())
    assert found[0] == found[1] == found[2] and found[0][0][0] < 1 - 1e-4
