import csv
import io
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from runner import setup, train

import pullback as pb
from pullback import nn, optim
from pullback.data import DataLoader
from pullback.testing import assert_close
from pullback.train import evaluate, fit, restore

X = np.random.default_rng(0).normal(size=(11, 2))
Y = X @ [1.0, -2.0]
FIXTURE = Path(__file__).with_name("checkpoint_v1.safetensors")


def error(w, x, y):
    return pb.mean((x @ w - y) ** 2), {"size": abs(y)}


def descend(epochs=2, loss=error, lr=0.1, w=None, **settings):
    w = pb.zeros(2, dtype=pb.float64) if w is None else w
    return w, fit(w, optim.SGD(w, lr), loss, DataLoader((X, Y), 4), epochs=epochs, **settings)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_it_is_gradient_descent_with_means_over_samples(clip, capsys):
    w, history = descend(clip=clip, validation=DataLoader((X[:5], Y[:5]), 3))
    ours = np.zeros(2)
    for epoch, row in enumerate(history, 1):
        errors = []
        for at in range(0, 11, 4):
            errors.append(X[at : at + 4] @ ours - Y[at : at + 4])
            g = 2 * errors[-1] @ X[at : at + 4] / len(errors[-1])
            ours -= 0.1 * g * min(1, (clip or np.inf) / (np.linalg.norm(g) + 1e-6))
        expected = {"epoch": epoch, "step": 3 * epoch, "lr": 0.1, "seconds": row["seconds"]}
        expected |= {"loss": np.mean(np.concat(errors) ** 2), "size": abs(Y).mean()}
        expected |= {"val_loss": np.mean((X @ ours - Y)[:5] ** 2), "val_size": abs(Y[:5]).mean()}
        assert row == pytest.approx(expected)
    assert_close(w, ours)
    assert [line[:15] for line in capsys.readouterr().out.splitlines()] == [
        "epoch 1/2  loss",
        "epoch 2/2  loss",
    ]


def test_validation_is_in_eval_mode_and_modes_come_back():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0), nn.BatchNorm1d(2).eval())
    data = DataLoader(X, 4)

    def loss(model, x):
        return pb.mean(model(x) ** 2)

    (row,) = fit(model, optim.SGD(model, 0.0), loss, data, validation=data)
    assert row["loss"] == 0 < row["val_loss"] == evaluate(model, loss, data)["loss"]
    assert [layer.training for layer in model] == [True, True, False]
    assert data.epoch == 1


def test_evaluation_undoes_what_a_module_does_for_eval_mode():
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging())
    figures = evaluate(model, lambda model, x: pb.mean(x) * 0 + model[0].merged, DataLoader(X, 11))
    assert (figures["loss"], model[0].merged) == (1, False)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stopping_ends_with_the_best_weights(mode, sign, tmp_path):
    target = np.asarray(descend(3, lr=0.02)[0])

    def loss(w, x, y):
        return error(w, x, y)[0], {"away": sign * pb.sum((w - target) ** 2)}

    path, validation = tmp_path / "run", DataLoader((X, Y), 11)
    settings = {"patience": 2, "monitor": "val_away", "mode": mode, "checkpoint": path}
    for epochs, rows in ((4, 4), (50, 5), (50, 5)):
        w, history = descend(epochs, loss, 0.02, validation=validation, **settings)
        assert_close(w, target)
        assert len(history) == rows
    w = pb.zeros_like(w)
    assert restore(path, w) == history
    assert_close(w, target)


def test_ctrl_c_saves_and_the_run_goes_on_to_the_same_bits(tmp_path, ctrl_c):
    class Samples:
        pressed_at = None

        def __len__(self):
            return 11

        def __getitem__(self, at):
            if at == self.pressed_at:
                signal.raise_signal(signal.SIGINT)
            return X[at], Y[at]

    def run(path, pressed_at=None, seed=0):
        pb.random.seed(seed)
        w, samples, rng = pb.zeros(2, dtype=pb.float64), Samples(), pb.random.Generator(seed)
        samples.pressed_at = pressed_at

        def loss(w, x, y):
            return error(w, x, y + pb.random.normal(()) + pb.random.normal((), rng=rng))

        data = DataLoader(samples, 4)
        rows = fit(w, optim.Adam(w), loss, data, epochs=2, checkpoint=path, state=rng)
        return w.tolist(), [row["loss"] for row in rows]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", 5)
    assert pb.load(tmp_path / "run")["optimizer.step_count"] == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert run(tmp_path / "run", seed=1) == run(None)


def test_a_run_that_diverges_keeps_its_checkpoint(tmp_path):
    def cusp(w, x, y):  # its slope is inf - inf
        return pb.sum(pb.sqrt(w - w.detach()) - pb.sqrt(2 * (w - w.detach())))

    w, _ = descend(1, checkpoint=(path := tmp_path / "run"))
    with pytest.raises(FloatingPointError, match="loss is inf at step 5"):
        descend(2, lr=1e200, checkpoint=path)
    with pytest.raises(FloatingPointError, match="a parameter is NaN"):
        descend(2, cusp, checkpoint=path, save_every=1)
    assert pb.load(path)["model"].tolist() == w.tolist()


def test_the_log_has_each_epoch_once_and_names_stay_text(tmp_path):
    def loss(w, x, y):
        return error(w, x, y)[0], {"=1+1": 2.0, 'a,"é"\nb': 3.0}

    for epochs in (1, 3):
        _, history = descend(epochs, loss, checkpoint=tmp_path / "run", log=tmp_path / "a/log.csv")
    with open(tmp_path / "a/log.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["epoch", "step", "loss", "'=1+1", 'a,"é"\nb', "lr", "seconds"]
    assert [list(map(float, row)) for row in rows] == [list(row.values()) for row in history]


def test_the_dashboard(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    descend(loss=lambda w, x, y: (error(w, x, y)[0], {"[/bold]": 2.0}))
    assert all(part in terminal.getvalue() for part in ("\x1b[", "1/6", "[/bold] 2", "epoch 2/2"))


def test_another_file_is_never_overwritten(tmp_path):
    pb.save(path := tmp_path / "run", {"weight": pb.ones(2)})
    with pytest.raises(ValueError, match="not a checkpoint"):
        descend(checkpoint=path)
    pb.save(path, pb.load(FIXTURE) | {"checkpoint_version": 99})
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        descend(checkpoint=path)
    path.write_bytes(FIXTURE.read_bytes())
    with pytest.raises(ValueError, match="does not fit this run"):
        descend(checkpoint=path)
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_a_checkpoint_of_version_1_goes_on(tmp_path):
    """The fixture is `runner.train(folder, "ragged", 3, patience=9)` after 14 steps.

    It must never be made again.
    """
    (tmp_path / "run.safetensors").write_bytes(FIXTURE.read_bytes())
    resumed, history = train(tmp_path, "ragged", 3, patience=9)
    alone, expected = train(tmp_path / "alone", "ragged", 3, patience=9)
    assert_close(resumed, alone, rtol=1e-3, atol=1e-4)
    assert [row["loss"] for row in history] == pytest.approx([r["loss"] for r in expected], 1e-4)
    assert history[0] == restore(FIXTURE, setup("ragged")[0])[0] != expected[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda w, x, y: x @ w}, "must be one real number"),
        ({"loss": lambda w, x, y: (w[0], w[1])}, "dict of metrics"),
        ({"loss": lambda w, x, y: (w[0], {"lr": 1.0})}, "cannot be called 'lr'"),
        ({"validation": (X, Y)}, "validation must be a pb.data.DataLoader"),
        ({"validation": DataLoader(X[:0])}, "has no batches"),
        ({"validation": DataLoader(X, rank=1, size=2)}, "is for rank 1 of 2"),
        ({"patience": 1, "monitor": "val_loss"}, "cannot monitor 'val_loss'"),
        ({"patience": 0}, "patience must be 1 or more"),
        ({"save_every": 5}, "needs a checkpoint"),
        ({"state": {"count": 3}}, "state.count is a int"),
        ({"epochs": 1.5}, "epochs must be an integer"),
    ],
)
def test_errors_name_the_cause(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        descend(**settings)
