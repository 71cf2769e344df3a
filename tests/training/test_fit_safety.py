"""`fit` trains what it is asked to, or raises and loses nothing."""

import copy
import gc
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.data import DataLoader
from pullback.testing import assert_close
from pullback.train import evaluate, fit, restore

pytestmark = pytest.mark.slow
X = np.linspace(-1, 1, 20, dtype=np.float32)[:, None]
ANOTHER = "belongs to another experiment"


@pytest.fixture(autouse=True)
def uncompiled():
    """Compiling each of these many small steps would take most of the time."""
    with pb.config(compile="never"):
        yield


def error(model, x, y):
    return nn.mse_loss(model(x), y)


def line(start=None):
    model = nn.Linear(1, 1)
    if start is not None:
        nn.init.constant_(model.weight, start)
        nn.init.zeros_(model.bias)
    return model


def train(model=None, loss=error, data=(X, 3 * X), lr=0.3, kind=optim.SGD, batch=5, **settings):
    model = line(0.5) if model is None else model
    data = data if isinstance(data, DataLoader) else DataLoader(data, batch)
    optimizer = settings.pop("optimizer", None) or kind(model, lr)
    return model, fit(model, optimizer, loss, data, progress=False, **{"epochs": 2} | settings)


def values(tree):
    return [np.asarray(x).tobytes() for x in pb.tree.leaves(tree) if isinstance(x, pb.Tensor)]


class Samples:
    def __init__(self, slope=3, noise=lambda: 0):
        self.slope, self.noise = slope, noise

    def __len__(self):
        return len(X)

    def __getitem__(self, at):
        return X[at] + np.float32(self.noise()), self.slope * X[at]


# What trains


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit, pb.checkpoint])
def test_a_loss_may_close_over_the_model(wrap):
    model = line(0.5)
    forward = wrap(lambda x: model(x))
    train(model, lambda _, x, y: error(forward, x, y))
    assert_close(model, train()[0])


def test_a_penalty_may_close_over_a_parameter():
    weight = (model := line(0.5)).weight
    train(model, lambda m, x, y: error(m, x, y) + pb.sum(weight**2), batch=20, epochs=60)
    assert weight.item() == pytest.approx(3 * np.mean(X**2) / (np.mean(X**2) + 1))


def test_what_would_not_train_is_refused():
    model, loose = line(), nn.Parameter(pb.ones(()))
    twin = copy.deepcopy(model)
    for params in (twin, [model, loose]):
        with pytest.raises(ValueError, match="are not parameters of the model"):
            train(model, optimizer=optim.SGD(params, 0.1))
    for loss in (lambda _, x, y: error(twin, x, y), lambda *given: error(*given).detach()):
        with pytest.raises(ValueError, match="has no gradient"):
            train(model, loss)
    with pytest.raises(ValueError, match="frozen"):
        train(model.requires_grad_(False))


def test_an_optimizer_may_hold_a_part_of_the_model():
    model = nn.Sequential(line(1.0), line(0.5))
    train(model, optimizer=optim.SGD(model[1], 0.3))
    assert_close([model[0], model[1]], [line(1.0), train()[0]])


OWN = np.random.default_rng(0)
DRAWS = {
    "numpy": lambda: np.random.normal(size=(5, 1)).astype(np.float32),
    "python": random.random,
    "generator": lambda: OWN.normal(),
    "fresh generator": lambda: np.random.default_rng().normal(),
    "rare branch": lambda: 1.0 if random.random() < 1e-9 else 0.0,
}


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_that_would_be_frozen_is_refused(name, prefetch):
    def loss(model, x, y):
        return error(model, x + DRAWS[name](), y)

    data = DataLoader((X, X), 5, prefetch=prefetch)
    with pytest.raises(RuntimeError, match=r"Draw with pb\.random"):
        train(loss=loss, data=data)
    with pytest.raises(RuntimeError, match=r"Draw with pb\.random"):
        evaluate(line(), loss, data)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_draw_for_a_later_shape_is_refused(prefetch):
    def loss(model, x, y):
        return error(model, x + (OWN.normal() if len(x) < 6 else 0), y)

    with pytest.raises(RuntimeError, match=r"Draw with pb\.random"):
        train(loss=loss, data=DataLoader((X, X), 6, prefetch=prefetch))


def test_a_generator_from_before_gc_freeze_is_seen():
    gc.freeze()
    with pytest.raises(RuntimeError, match=r"Draw with pb\.random"):
        train(loss=lambda model, x, y: error(model, x + DRAWS["rare branch"](), y))


def test_draws_that_are_not_frozen_are_allowed():
    def loss(model, x, y):
        fixed = np.random.default_rng(0).normal()
        return error(model, x, y) * fixed**2, {"drawn": pb.random.uniform(())}

    data = DataLoader(Samples(noise=lambda: OWN.normal() / 100), 3, prefetch=2)
    _, (first, second) = train(loss=loss, data=data, validation=data)
    assert first["drawn"] != second["drawn"]


# Early stopping


@pytest.mark.parametrize(("name", "sign"), [("accuracy", -1), ("F1", -1), ("top5_error", 1)])
def test_the_mode_follows_from_the_name(name, sign):
    def loss(model, x, y):
        return (value := error(model, x, y)), {name: sign * value}

    settings = {"validation": DataLoader((X, 3 * X), 20), "monitor": f"val_{name}", "patience": 1}
    assert len(train(loss=loss, epochs=4, **settings)[1]) == 4


@pytest.mark.parametrize("name", ["val_score", "neg_mse"])
def test_an_unclear_name_needs_a_mode(name):
    with pytest.raises(ValueError, match='mode="max"'):
        train(patience=1, monitor=name)


# Failures


@pytest.mark.parametrize(("bad", "every", "tier"), [(np.nan, 1, "always"), (np.inf, 2, "never")])
def test_a_bad_batch_changes_nothing(bad, every, tier):
    def run(x):
        pb.random.seed(0)
        model = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 1))
        optimizer = optim.Accumulate(optim.Adam(model), every)
        try:
            train(model, data=(x, x), optimizer=optimizer, epochs=1, clip=1.0)
        except FloatingPointError as raised:
            assert "at step 4" in str(raised)
        else:
            assert len(x) == 15
        return values([model, optimizer.state_dict()])

    with pb.config(compile=tier):
        assert run(np.where(np.arange(20)[:, None] == 17, bad, X)) == run(X[:15])


def test_a_finite_loss_with_a_nan_gradient_changes_nothing():
    model = nn.Sequential(line(0.5), nn.Tanh())
    with pytest.raises(FloatingPointError, match="gradient"):
        train(model, data=(X + np.inf, X))
    assert values(model) == values(line(0.5))


@pytest.mark.parametrize(
    "fault",
    [
        {"loss": lambda *_: 1 / 0},
        {"data": (X * np.nan, X)},
        {"data": Samples(noise=lambda: 1 / 0)},
        {"validation": DataLoader(X)},
        {"patience": 1, "monitor": "val_loss"},
    ],
)
def test_a_failed_start_leaves_the_folder_as_it_was(fault, tmp_path):
    (log := tmp_path / "log.csv").write_text("kept")
    with pytest.raises((ArithmeticError, TypeError, ValueError)):
        train(checkpoint=tmp_path / "run", log=log, **fault)
    assert (list(tmp_path.iterdir()), log.read_text()) == ([log], "kept")


# Whose checkpoint it is


def scaled_by(scale):
    return lambda model, x, y: error(model, x, y * scale)


OTHER_SUBJECTS = {
    "targets": lambda: {"data": (X, -X)},
    "length": lambda: {"data": (X[:15], 3 * X[:15])},
    "data set": lambda: {"data": Samples(slope=2)},
    "loss": lambda: {"loss": lambda model, x, y: nn.l1_loss(model(x), y)},
    "optimiser": lambda: {"kind": optim.Adam},
    "start": lambda: {"model": line(2.0)},
}


@pytest.mark.parametrize("epochs", [2, 3])
@pytest.mark.parametrize("name", OTHER_SUBJECTS)
def test_another_experiment_is_refused_and_nothing_changes(name, epochs, tmp_path):
    files = {"checkpoint": tmp_path / "run", "log": tmp_path / "log.csv"}
    train(**files)
    other = {"model": line(0.5)} | OTHER_SUBJECTS[name]()
    before = [path.read_bytes() for path in files.values()], values(other["model"])
    with pytest.raises(ValueError, match=f"{ANOTHER}|does not fit"):
        train(epochs=epochs, **other, **files)
    assert ([path.read_bytes() for path in files.values()], values(other["model"])) == before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"lr": 0.1}),
        ({}, {"lr": 0.1, "epochs": 1}),
        ({}, {"batch": 4}),
        ({}, {"clip": 0.1}),
        ({}, {"validation": DataLoader((X, X))}),
        ({"loss": scaled_by(2.0)}, {"loss": scaled_by(3.0)}),
        ({"loss": scaled_by(pb.asarray(X))}, {"loss": scaled_by(pb.asarray(-X))}),
    ],
)
def test_other_settings_need_epochs_to_act_on(first, second, tmp_path):
    shared = {"checkpoint": tmp_path / "run", "batch": 20}
    _, history = train(**shared | first)
    assert train(**shared | first)[1] == history
    with pytest.raises(ValueError, match="other settings"):
        train(**shared | second)
    assert train(**shared | second | {"epochs": 3})[1][:2] == history


def test_a_sweep_over_seeds_is_refused_but_an_unseeded_script_goes_on(tmp_path):
    def run(seed, path, epochs=2):
        pb.random.seed(seed)
        return train(line(), checkpoint=tmp_path / path, epochs=epochs)[1]

    assert run(0, "seeded") == run(0, "seeded")
    with pytest.raises(ValueError, match="other initial weights"):
        run(1, "seeded")
    assert run(None, "unseeded") == run(None, "unseeded") == run(None, "unseeded", 3)[:2]


@pytest.mark.parametrize(
    "noise",
    [np.random.normal, lambda: np.random.default_rng().normal(), lambda: pb.random.normal(())],
)
def test_a_run_with_random_loading_goes_on(noise, tmp_path):
    for epochs in (1, 2, 2):
        data = DataLoader(Samples(noise=noise), 5, shuffle=True)
        assert (
            len(train(data=data, lr=0.01, epochs=epochs, checkpoint=tmp_path / "run")[1]) == epochs
        )


def test_a_script_of_several_stages_runs_again(tmp_path):
    def script():
        model, _ = train(checkpoint=tmp_path / "run")
        return train(model, data=(X, -X), lr=0.1, epochs=4, checkpoint=tmp_path / "run")[1]

    assert script() == script()


def test_restoring_first_goes_on_with_other_data(tmp_path):
    train(checkpoint=(path := tmp_path / "run"))
    history = restore(path, model := line())
    assert train(model, data=(X, -X), epochs=30, checkpoint=path)[1][:2] == history
    assert model.weight.item() == pytest.approx(-1, abs=1e-3)


SECOND_RUN = """
import sys, pullback as pb
w = pb.zeros(1)
data = pb.data.DataLoader(pb.ones(2))
pb.train.fit(w, pb.optim.SGD(w, 0.1), lambda w, x: w @ x, data, checkpoint=sys.argv[1])
"""


def test_a_second_live_run_is_refused(tmp_path):
    path, started, done = tmp_path / "run", threading.Event(), threading.Event()
    waiting = Samples(noise=lambda: started.set() or not done.wait())
    first = threading.Thread(target=train, kwargs={"data": waiting, "checkpoint": path})
    first.start()
    try:
        assert started.wait(60)
        with pytest.raises(FileExistsError, match="another run is using"):
            train(checkpoint=path)
        second = subprocess.run([sys.executable, "-c", SECOND_RUN, path], capture_output=True)
        assert b"another run is using" in second.stderr
    finally:
        done.set()
        first.join()
    assert len(train(data=Samples(), checkpoint=path, epochs=3)[1]) == 3
    assert list(tmp_path.iterdir()) == [path]
