"""The event files of `fit`, read back by TensorBoard's own loader."""

import sys
from collections import defaultdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import pullback as pb
from pullback import optim


class Samples:
    """Fails once it has given `count` samples, as if the run were killed."""

    def __init__(self, count=10**9):
        self.count = count

    def __len__(self):
        return 4

    def __getitem__(self, at):
        if (count := self.count) <= 0:
            raise InterruptedError
        self.count = count - 1
        return np.float32(at)


def fit(folder, samples, **options):
    w, data = pb.zeros(()), pb.data.DataLoader(samples, 1)
    options |= {"epochs": 2, "tensorboard": folder / "board", "progress": False}
    return pb.train.fit(w, optim.SGD(w, 0.1), lambda w, x: pb.sum((w - x) ** 2), data, **options)


def scalars(folder):
    """Every event, with none of the purging that could hide a repeated step."""
    found = defaultdict(list)
    for path in (folder / "board").iterdir():
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return {tag: sorted(points) for tag, points in found.items() if tag != "seconds"}


@pytest.mark.slow
def test_each_step_and_epoch_is_there_once(tmp_path, monkeypatch):
    history = fit(tmp_path / "alone", Samples())
    expected = scalars(tmp_path / "alone")
    assert expected["loss"] == [(row["step"], pytest.approx(row["loss"])) for row in history]
    steps, losses = zip(*expected["batch/loss"], strict=True)
    assert steps == tuple(range(1, 9)) and np.mean(losses[4:]) == pytest.approx(history[1]["loss"])

    options = {"checkpoint": tmp_path / "run"}
    with pytest.raises(InterruptedError):  # before the first checkpoint
        fit(tmp_path, Samples(2), **options)
    with pytest.raises(InterruptedError):  # two steps past one
        fit(tmp_path, Samples(6), **options)
    assert len(scalars(tmp_path)["batch/loss"]) == 6
    for path in (tmp_path / "board").iterdir():
        path.write_bytes(path.read_bytes()[:-3])  # a record that was cut short

    def save(path, tree, save=pb.save):
        if '"epoch": 2, "step": 8' in tree["run"]:
            raise InterruptedError
        save(path, tree)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(pb, "save", save)  # the epoch is logged, but only its last step is saved
        fit(tmp_path, Samples(), save_every=4, **options)
    for _ in range(2):
        fit(tmp_path, Samples(), **options)
        assert scalars(tmp_path) == expected

    fit(tmp_path / "alone", Samples(), checkpoint=tmp_path / "other")  # other runs' events stay
    assert len(scalars(tmp_path / "alone")["loss"]) == 4


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match=r"\[tensorboard\]"):
        fit(tmp_path, Samples())
