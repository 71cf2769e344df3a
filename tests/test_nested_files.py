"""`pb.load` gives the parts of a nested tree, and its dotted keys too."""

import copy
import json
import pickle

import pytest
import safetensors.numpy

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

TREE = {"a": {"x.y": 1, 2: [3, (4, None)], "none": {}}, "a.z": "five", "log": []}
FLAT = {"a.x.y": 1, "a.2.0": 3, "a.2.1.0": 4, "a.2.1.1": None, "a.z": "five"}


@pytest.fixture
def loaded(tmp_path):
    def load(tree, name="x", **options):
        pb.save(tmp_path / name, tree)
        return pb.load(tmp_path / name, **options)

    return load


@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "x.pt"])
def test_both_kinds_of_key(loaded, name):
    found = loaded(TREE, name)
    assert isinstance(found, dict) and list(found.items()) == list(FLAT.items())
    assert {key: found[key] for key in TREE} == TREE and found["a.2"] == [3, (4, None)]
    assert "a" in found and "a.2.7" not in found and found.get("a.x") is None
    assert len(found) == 5 and {**found} == json.loads(json.dumps(found)) == FLAT
    assert found == TREE and found == FLAT
    assert repr(loaded(found, name, nested=True)) == repr(TREE)
    assert loaded((1, [2]), name, nested=True) == (1, [2])


def test_flat_keys_stay_flat(loaded):
    for tree in (FLAT, nn.Sequential(nn.Linear(1, 1))):
        assert type(loaded(tree)) is type(loaded(tree, nested=True)) is dict


def test_a_change_shows_through_both_and_is_saved(loaded):
    found = loaded(TREE)
    twins = found.copy(), copy.deepcopy(found), pickle.loads(pickle.dumps(found)), found | {}
    found["a"]["x.y"], found["a.2.1.0"], found["new"] = 10, 40, 6
    assert found.pop("a.2.0") == 3 and found["a"][2][1][0] == 40
    expected = {"a.x.y": 10, "a.2.1.0": 40, "a.2.1.1": None, "a.z": "five", "new": 6}
    assert dict(found) == dict(loaded(found)) == expected
    assert all(x["a"] == TREE["a"] and dict(x) == FLAT for x in twins)


def test_it_is_a_tree_of_its_dotted_keys(loaded):
    found = loaded({"w": {"a": pb.ones(2), "b": [pb.ones(1)]}})
    twice = {"w.a": pb.full(2, 2.0), "w.b.0": pb.full(1, 2.0)}
    assert_close(dict(pb.tree.map(pb.add, found, found)), twice)
    assert_close(dict(pb.grad(lambda p: p["w.a"] @ p["w.a"] + 2 * p["w.b.0"][0])(found)), twice)
    assert pb.jit(lambda p: p["w.a"].sum())(found).item() == 2
    closed = pb.jit(lambda: found["w"]["a"].sum())
    assert closed().item() == 2
    found["w.a"] = pb.zeros(2)
    assert closed().item() == 0


def test_a_checkpoint_in_pytorchs_style(loaded):
    def step(model, optimizer):
        optimizer.step(pb.grad(lambda m: pb.sum(m(pb.ones(2)) ** 2))(model))
        return model.state_dict()

    first, second = ((m := nn.Sequential(nn.Linear(2, 2)), optim.Adam(m, 0.1)) for _ in range(2))
    step(*first)
    found = loaded({"model": first[0], "optimizer": first[1].state_dict()})
    second[0].load_state_dict(found["model"])
    second[1].load_state_dict(found["optimizer"])
    second[1].load_state_dict(loaded(first[1].state_dict()))
    assert_close(step(*second), step(*first), rtol=0, atol=0)


def test_an_outline_that_does_not_match(tmp_path):
    def load(outline):
        ours = {"version": 1, "keys": {"a.1": {"value": 1}, "b": {"value": 2}}, "outline": outline}
        safetensors.numpy.save_file({}, tmp_path / "x", {"pullback": json.dumps(ours)})
        return pb.load(tmp_path / "x", nested=True)

    assert load([["dict", ["a"]], ["list", 2], None, None]) == {"a": {1: 1}, "b": 2}
    for outline in ([None], [["list", 10**12]], [["set", 1]], [["list", 1]] * 300, 7, "text"):
        with pytest.raises(ValueError, match="corrupt"):
            load(outline)
