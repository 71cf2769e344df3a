"""Tensors that a module keeps while it runs. Commit e5b6e08 wrote the files by running this."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

HERE = Path(__file__).parent
X = np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 2)


class Keeper(nn.Module):
    def __init__(self):
        self.layer, self.scale = nn.Linear(2, 2, bias=False), pb.ones(2)
        self.mean = None
        self.layer.weight[...] = [[1.0, 2.0], [-3.0, 0.5]]

    def forward(self, x):
        self.last = y = self.layer(x) * self.scale
        self.track(y.detach())
        return y - self.mean

    def track(self, y):
        self.mean = y.mean(axis=0) if self.mean is None else (self.mean + y.mean(axis=0)) / 2
        self.pair = y.min(), y.max()


def used(rows=5):
    (model := nn.Sequential(Keeper()))(pb.asarray(X[:rows]))
    return model


def fitted(path, epochs, model=None, **options):
    model, data = model or nn.Sequential(Keeper()), pb.data.DataLoader(X, 3)
    options |= {"epochs": epochs, "checkpoint": path, "progress": False}
    pb.train.fit(model, optim.SGD(model, 0.1), lambda m, x: pb.mean(m(x) ** 2), data, **options)
    return model


def check(model, expected):
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(model(pb.asarray(X[:2])), expected(pb.asarray(X[:2])))


def test_a_released_file_opens_whole_and_flat():
    found = pb.load(HERE / "kept_v1.safetensors")
    keys = [f"model.{key}" for key in used().state_dict()]
    assert type(found) is dict and list(found) == [*keys, "notes.epoch"]
    fresh = nn.Sequential(Keeper())
    like = {"model": fresh, "notes": {"epoch": 0}}
    check(pb.load(HERE / "kept_v1.safetensors", like=like)["model"], used())
    assert fresh[0].mean is None and not hasattr(fresh[0], "last")
    fresh.load_state_dict({key.removeprefix("model."): found[key] for key in keys})
    check(fresh, used())


def test_a_released_checkpoint_goes_on(tmp_path):
    path = shutil.copy(HERE / "kept_checkpoint_v1.safetensors", tmp_path)
    pb.train.restore(path, model := nn.Sequential(Keeper()))
    check(model, fitted(None, 1, used()))
    check(fitted(path, 2), fitted(None, 2, used()))


def test_a_run_resumes_with_its_best_epoch(tmp_path):
    fitted(tmp_path / "run", 1, patience=2)
    check(fitted(tmp_path / "run", 2, patience=2), fitted(None, 2, patience=2))


def test_a_used_model_takes_other_shapes_and_a_fresh_state(tmp_path):
    (model := used(2)).load_state_dict(used().state_dict())
    check(model, used())
    pb.save(tmp_path / "fresh", nn.Sequential(Keeper()))
    assert model.load_state_dict(pb.load(tmp_path / "fresh")) == ([], [])
    assert_close(pb.load(tmp_path / "fresh", like=model).state_dict(), model.state_dict())


class Containers(nn.Module):
    def __init__(self):
        self.seen = []
        self.cache = {}
        self.tables = []
        self.tables.append(pb.ones(1))

    def forward(self, x):
        self.seen.append(x * self.tables[0])
        self.cache["x"] = x
        self.register_buffer("late", x + 1)

    def grow(self):
        self.gain = nn.Parameter(pb.ones(1))

    def add_head(self):
        self.head = nn.Linear(1, 1)


def test_containers_are_filled_and_emptied():
    model, fresh = Containers(), Containers()
    model(pb.ones(1)), model(pb.ones(2))
    fresh.load_state_dict(model.state_dict())
    assert_close((fresh.seen, fresh.cache, fresh.late), (model.seen, model.cache, model.late))
    fresh.load_state_dict(Containers().state_dict())
    assert (fresh.seen, fresh.cache) == ([], {})


@pytest.mark.parametrize(
    "key", ["0.lost", "0.layer.bias", "0.scale", "1.tables.1", "1.gain", "1.head.weight"]
)
def test_a_wrong_checkpoint_still_raises_and_changes_nothing(key):
    model = nn.Sequential(Keeper(), Containers())
    with pytest.raises(ValueError, match=key):
        model.load_state_dict(model.state_dict() | used().state_dict() | {key: pb.ones(3)})
    assert model[0].mean is None and not hasattr(model[0], "last")


if __name__ == "__main__" and not (HERE / "kept_v1.safetensors").exists():
    pb.save(HERE / "kept_v1.safetensors", {"model": used(), "notes": {"epoch": 1}})
    fitted(HERE / "kept_checkpoint_v1.safetensors", 1, used())  # it could not fit a fresh one
