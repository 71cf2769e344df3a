"""`optim.AveragedModel`, against its formulas."""

import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close

VALUES = [3.0, -1.0, 4.0, 1.5]


def averaged(values, decay):
    mean = values[0]
    for n, x in enumerate(values[1:], 1):
        kept = n / (n + 1) if decay is None else decay(n) if callable(decay) else decay
        mean = kept * mean + (1 - kept) * x
    return mean


@pytest.mark.parametrize(
    ("decay", "use_buffers", "wrap"),
    [(None, False, pb.jit), (0.9, True, lambda f: f), (lambda n: n / (n + 9), False, lambda f: f)],
)
def test_weights_and_buffers(decay, use_buffers, wrap):
    model = nn.BatchNorm1d(1)
    model.mask, model.tied = pb.asarray(-np.inf), model.weight
    average = optim.AveragedModel(model, decay=decay, use_buffers=use_buffers)
    update = wrap(average.update_parameters)
    for n, x in enumerate(VALUES):
        model.weight[...], model.running_mean[...], model.num_batches_tracked[...] = x, x, n
        update(model)
    expected, ours = averaged(VALUES, decay), average.module
    assert ours.weight.item() == pytest.approx(expected) and ours.tied is ours.weight
    assert ours.running_mean.item() == pytest.approx(expected if use_buffers else VALUES[-1])
    assert (ours.num_batches_tracked.item(), ours.mask.item()) == (3, -np.inf)
    assert model.weight.item() == VALUES[-1] and not ours.weight.requires_grad


def test_half_weights_add_up_small_steps_and_are_saved(tmp_path):
    model = nn.Linear(1, 1, bias=False, dtype=pb.bfloat16)
    model.weight[...] = 1
    average, fresh = (optim.AveragedModel(model, decay=0.999) for _ in range(2))
    update = pb.jit(lambda average: average.update_parameters(model))
    for n in range(51):
        update(average)
        model.weight[...] = 2
        if n == 2:  # the weight has not moved yet
            pb.save(tmp_path / "x", pickle.loads(pickle.dumps(average)))
            (average := fresh).load_state_dict(pb.load(tmp_path / "x"))
    assert average.masters["weight"].item() == pytest.approx(2 - 0.999**50, rel=1e-5)
    assert_close(average(pb.ones(1, pb.bfloat16)), pb.full(1, 2 - 0.999**50, pb.bfloat16))


def test_another_model_is_refused():
    average = optim.AveragedModel(nn.Linear(1, 2))
    for other in (nn.Linear(1, 1), nn.Linear(1, 2, bias=False)):
        with pytest.raises(ValueError, match="in this model"):
            average.update_parameters(other)
    assert average.n_averaged.item() == 0


class Keeping(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


@pytest.mark.parametrize("every", [1, 2])
def test_fit_updates_it_after_each_step_and_resumes(tmp_path, every):
    for epochs in (1, 2):
        model = Keeping(1, 1, bias=False)
        model.weight[...] = 0
        optimizer, average = optim.SGD(model, 1), optim.AveragedModel(model, decay=0.5)
        optimizer = optim.Accumulate(optimizer, every) if every > 1 else optimizer
        data = pb.data.DataLoader(np.ones((4, 1), np.float32), 1)
        options = {"average": average, "checkpoint": tmp_path / "run", "progress": False}
        pb.train.fit(model, optimizer, lambda m, x: -m(x).mean(), data, epochs=epochs, **options)
    assert average.module.weight.item() == averaged(range(1, 8 // every + 1), 0.5)
