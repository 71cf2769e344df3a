"""`nn.quantize` and `nn.lora`."""

import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

RNG = np.random.default_rng(0)


class Tied(nn.Module):
    """It reads a weight itself, and shares another."""

    def __init__(self):
        self.table, self.head = nn.Embedding(50, 40), nn.Linear(40, 50, bias=False)
        self.head.weight, self.mix = self.table.weight, nn.Linear(40, 40)

    def forward(self, x):
        return self.head(self.table(pb.argmax(x, axis=-1)) @ self.mix.weight.T)


def first(pair):
    return pair[0]


MODULES = {
    "mlp": lambda: nn.Sequential(nn.Linear(40, 33), nn.Tanh(), nn.Linear(33, 5)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(6, 6, 3, groups=3), nn.Linear(38, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(40, 4, 64, dropout=0.0),
    "recurrent": lambda: nn.Sequential(nn.LSTM(40, 8), first, nn.Linear(8, 3)),
    "tied": Tied,
}
X = np.float32(RNG.normal(size=(3, 6, 40)))


def build(name):
    pb.random.seed(0)
    return MODULES[name]()


def distance(x, y):
    return np.linalg.norm(np.asarray(x) - np.asarray(y)) / np.linalg.norm(np.asarray(y))


@pytest.mark.parametrize(("bits", "steps"), [(8, 127), (4, 8)])
@pytest.mark.parametrize("shape", [(5, 96), (3, 70), (4, 3), (2, 1)])
def test_each_block_is_rounded_to_its_own_scale(bits, steps, shape, tier):
    rng, sizes = np.random.default_rng(1), np.repeat([1e-4, 0, 1e4], 32)[: shape[1]]
    layer = nn.Linear(*shape[::-1])
    layer.weight[...] = weight = np.float32(rng.uniform(-1, 1, shape) * sizes)
    rounded = np.asarray(nn.quantize(layer, bits).weight)
    assert (np.abs(rounded - weight) <= 1.3 * sizes / steps).all()
    assert all(len(set(row[:32])) <= 2**bits for row in rounded)
    for rows in (2, 5):
        x = pb.asarray(rng.normal(size=(rows, shape[1])), pb.float32)
        assert distance(pb.jit(layer)(x), np.asarray(x) @ rounded.T + np.asarray(layer.bias)) < 1e-5


@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (4, 0.25)])
@pytest.mark.parametrize("name", MODULES)
def test_any_module_is_quantised(name, bits, error, tmp_path):
    exact, model = build(name), nn.quantize(build(name), bits)
    assert all(x.ndim < 2 for x in model.parameters())
    assert 0 < distance(y := model(X), exact(X)) < error
    pb.save(tmp_path / "model.safetensors", model)
    other = nn.quantize(MODULES[name](), bits)
    other.load_state_dict(pb.load(tmp_path / "model.safetensors"))
    for same in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert distance(same(X), y) < 1e-6


def test_sizes_ties_and_types():
    for bits, share in ((8, 9 / 32), (4, 5 / 32)):
        layer = nn.quantize(nn.Linear(256, 64, bias=False), bits)
        assert sum(x.nbytes for x in layer.buffers()) == share * 256 * 64 * 4
    assert len(list(nn.quantize(Tied()).buffers())) == 4
    half = nn.quantize(nn.Linear(40, 3).bfloat16())
    assert half(pb.asarray(X, pb.bfloat16)).dtype == pb.bfloat16
    assert half.double().weight.dtype == pb.float64


def test_bad_requests_change_nothing():
    model = build("mlp")
    model[2].weight[0, 0] = np.nan
    for call, message in [
        (lambda: nn.quantize(model), "not finite"),
        (lambda: nn.quantize(model, 3), "8 or 4"),
        (lambda: nn.quantize(nn.LayerNorm(3)), "no floating matrix"),
        (lambda: nn.lora(model, 0), "rank"),
        (lambda: nn.lora(model, 2, targets=["0", "q_proj"]), "q_proj"),
        (lambda: nn.lora(nn.Conv1d(2, 2, 1), 2), "no linear layer"),
        (lambda: nn.merge_lora(model), "no corrections"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert [x.requires_grad for x in model.parameters()] == [True] * 4
    layer = nn.quantize(nn.Linear(4, 4))
    with pytest.raises(TypeError, match="quantised weight cannot change"):
        nn.init.zeros_(layer.weight)


def test_a_correction_and_its_gradients(tier):
    layer = nn.lora(nn.Linear(40, 5), 3, alpha=6)
    steps = layer.parametrizations.weight
    nn.init.normal_(steps[0].up)
    weight, bias, down, up = map(
        np.asarray, (steps.original, layer.bias, steps[0].down, steps[0].up)
    )
    assert distance(layer.weight, weight + 2 * up @ down) < 1e-6
    y = layer(X[0])
    assert distance(y, X[0] @ (weight + 2 * up @ down).T + bias) < 1e-6
    grads = pb.grad(lambda m: pb.sum(m(X[0]) ** 2) / 2)(layer).parametrizations.weight[0]
    outer = np.asarray(y).T @ X[0]
    assert distance(grads.up, 2 * outer @ down.T) + distance(grads.down, 2 * up.T @ outer) < 1e-5


@pytest.mark.parametrize("order", ["lora", "quantize lora", "lora quantize"])
@pytest.mark.parametrize("name", MODULES)
def test_only_the_corrections_learn_and_they_merge(name, order):
    model = build(name)
    for change in order.split():
        before = model(X)
        getattr(nn, change)(model, 4)
        assert change == "quantize" or distance(model(X), before) < 1e-6
    start, goal = model.state_dict(), pb.roll(model(X).detach(), 1, axis=-1)
    optimizer = optim.Adam(model.parameters(), 0.01)

    @pb.jit
    def step():
        optimizer.zero_grad()
        (loss := nn.mse_loss(model(X), goal)).backward()
        optimizer.step()
        return loss.detach()

    with pb.config(compile="never"):
        losses = [step().item() for _ in range(8)]
    changed = {key for key, x in model.state_dict().items() if not pb.array_equal(x, start[key])}
    assert losses[-1] < losses[0] and {key.rpartition(".")[2] for key in changed} == {"up", "down"}
    adapted = np.asarray(model(X))
    assert distance(nn.merge_lora(model)(X), adapted) < 1e-5
    assert order != "lora" or model.state_dict().keys() == build(name).state_dict().keys()


def test_targets_name_layers_or_weights():
    model = nn.lora(build("recurrent"), 2, targets=["weight_hh_l0", "2"])
    assert [x.shape for x in model.parameters() if x.requires_grad] == [
        (2, 8),
        (32, 2),
        (2, 8),
        (3, 2),
    ]


@pytest.mark.parametrize("kind", [nn.ParameterList, nn.ParameterDict])
def test_an_item_of_a_container_is_refused_and_stays(kind):
    items = kind([pb.eye(2)] if kind is nn.ParameterList else {"0": pb.eye(2)})
    for adapt in (nn.weight_norm, nn.spectral_norm, lambda x, name: nn.lora(x, targets=name)):
        with pytest.raises(TypeError, match=f"an item of a {kind.__name__}"):
            adapt(items, "0")
        assert len(items) == 1 and all(x.requires_grad for x in items.parameters())
    with pytest.raises(TypeError, match="merge_lora: expected a module"):
        nn.merge_lora([items])


@pytest.mark.parametrize("name", ["keys", "values", "items", "update", "pop"])
def test_a_weight_may_have_the_name_of_a_dict_method(name):
    module, weight = nn.Module(), RNG.normal(size=(4, 8)).astype(np.float32)
    setattr(module, name, nn.Parameter(weight))
    nn.lora(nn.quantize(module), targets=name)
    np.testing.assert_allclose(getattr(module, name), weight, atol=0.03)
    np.testing.assert_allclose(nn.merge_lora(module).state_dict()[name], weight, atol=0.03)


def test_a_recurrent_layer_with_no_stored_weight():
    cell, x = nn.quantize(nn.RNNCell(4, 3, bias=False)), RNG.normal(size=4).astype(np.float32)
    np.testing.assert_allclose(cell(x), np.tanh(np.asarray(cell.weight_ih) @ x), atol=1e-6)


def test_resetting_a_recurrent_layer_does_not_skip_a_computed_weight_in_silence():
    cell = nn.weight_norm(nn.GRUCell(2, 4), "weight_hh")
    cell.reset_parameters()
    with pytest.raises(RuntimeError, match="did not change this one"):
        cell(pb.ones(2))
