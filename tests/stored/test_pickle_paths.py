"""New pickles name only public paths, and both old and new ones open in a fresh process."""

import copy
import inspect
import pickle
import pickletools
import re
import subprocess
import sys

import pytest
from test_stored import HERE, OPTIMIZERS, RATE, check_leaves, layers, learner, leaves, stepped

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

protocols = pytest.mark.parametrize("protocol", [2, 3, 4, 5])


def find_private_paths(data):
    """Any text counts, so that it is no matter how a protocol spells a global."""
    texts = {x.partition(" ")[0] for _, x, _ in pickletools.genops(data) if isinstance(x, str)}
    return {text for text in texts if re.match(r"pullback(\.\w+)*\._", text)}


def round_trip(value, protocol):
    data = pickle.dumps(value, protocol)
    assert not find_private_paths(data)
    return pickle.loads(data)


def list_classes(package):
    return {x for name in package.__all__ if inspect.isclass(x := getattr(package, name))}


def run_fresh(code, data=b""):
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


@pytest.fixture(scope="module")
def every_layer():
    others = nn.Module(), nn.CTCLoss(), nn.RotaryEmbedding(), nn.Sequential(pb.sin, pb.jit(pb.tanh))
    return [*layers(), *((x, (), {}, None, []) for x in others)]


@protocols
def test_a_private_path_is_noticed(protocol):
    assert find_private_paths(pickle.dumps(nn.Linear, protocol)) == {"pullback.nn._linear"}


@protocols
def test_tensors_and_generators(protocol):
    check_leaves(round_trip(leaves(), protocol))


@protocols
def test_every_layer(protocol, every_layer):
    assert {type(row[0]) for row in every_layer} == list_classes(nn) - {nn.Parameter}
    for layer, args, kwargs, expected, keys in every_layer:
        twin = round_trip(layer, protocol)
        assert type(twin) is type(layer) and list(twin.state_dict()) == keys
        if args and protocol == 5:
            assert_close(twin(*args, **kwargs), expected)


@protocols
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name, protocol):
    others = {optim.Optimizer, optim.AveragedModel, optim.SparseAdam}  # none in stored files
    assert {getattr(optim, key) for key in OPTIMIZERS} == list_classes(optim) - others
    twin = round_trip(stepped(*learner(name)), protocol)
    assert_close(stepped(*twin)[0].weight, stepped(*learner(name), 6)[0].weight)


@protocols
def test_sparse_adam_of_a_parametrised_layer(protocol):
    model = nn.spectral_norm(nn.weight_norm(nn.Embedding(3, 2)))
    pair = model, optim.SparseAdam(model, 0.1)
    twin = round_trip(pair, protocol)
    for layer, optimizer in (pair, twin):
        optimizer.step(pb.grad(lambda m: pb.sum(m([0, 2])))(layer))
    assert_close(twin[0].state_dict(), model.state_dict())


@protocols
def test_an_optimizer_of_a_tree_with_functions_and_half_types(protocol):
    model = nn.Sequential(nn.Linear(2, 2, dtype=pb.float16), nn.relu)
    tree, optimizer = round_trip((tree := {"model": model}, optim.SGD(tree, 1.0)), protocol)
    optimizer.step({"model": pb.tree.map(pb.ones_like, tree["model"])})
    assert_close(tree["model"][0].weight, model[0].weight - 1)


@protocols
def test_schedules(protocol):
    assert_close(round_trip(RATE, protocol)(pb.arange(8)), RATE(pb.arange(8)), rtol=0, atol=0)


class Doubled(nn.Linear):
    pass


def test_subclasses_and_copies_keep_their_class():
    for layer in nn.Linear(1, 1), Doubled(1, 1):
        twins = round_trip(layer, 4), copy.copy(layer), copy.deepcopy(layer)
        assert {type(twin) for twin in twins} == {type(layer)}


def test_a_name_from_a_later_release_is_refused():
    data = pickle.dumps(nn.Tanh(), 2).replace(b"nn.Tanh", b"nn.Next")
    with pytest.raises(ValueError, match=r"pullback\.nn\.Next is unknown"):
        pickle.loads(data)


def test_source_is_still_found():
    assert inspect.getsource(nn.Linear).startswith("class Linear")
    assert "def relu(" in inspect.getsource(nn.relu)


def test_a_new_pickle_opens_in_a_fresh_process():
    code = "import pickle, sys; print(*(type(x).__name__ for x in pickle.load(sys.stdin.buffer)))"
    assert run_fresh(code, pickle.dumps(learner("SGD")[::-1])) == ["SGD", "Linear"]


@pytest.mark.parametrize("path", sorted(HERE.glob("*.pickle.xz")), ids=lambda path: path.name)
def test_a_released_pickle_opens_in_a_fresh_process(path):
    code = "import lzma, pickle, sys; print(len(pickle.load(lzma.open(sys.stdin.buffer))))"
    assert int(*run_fresh(code, path.read_bytes())) > 0


def test_an_old_path_can_be_the_first_import_and_loads_nothing_lazy():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__name__, *sys.modules)"
    name, *loaded = run_fresh(code, b"cpullback._tensor.functions.shapes\nravel\n.")
    assert name == "ravel" and "pullback" in loaded
    assert not {"pullback.nn", "pullback.optim", "pullback.random"} & set(loaded)
