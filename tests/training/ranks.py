"""A program for several ranks, which checks `fit` against a plain loop over whole batches.

Its argument is "never", "always" or "auto", for `pb.config(compile=)`; then the cases to run.
"""

import copy
import sys
import tempfile

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.data import DataLoader
from pullback.distributed import _partition, all_gather, all_reduce, rank, size
from pullback.train import evaluate, fit

rng = np.random.default_rng(0)
COUNT, BATCH, TIME = 12, 7, 5
X = rng.normal(size=(COUNT, TIME, 4))
LABELS = rng.integers(0, 3, (COUNT, TIME))
LABELS[rng.random(LABELS.shape) < 0.4] = LABELS[3:7] = -100  # so that a rank has only padding
CLASS_WEIGHTS = pb.asarray([0.2, 1.0, 5.0], dtype=pb.float64)
CASES = {}


def case(*layers, gathers=False):
    """A loss, on a model of these layers. Unless it `gathers`, no rank may see others' samples."""

    def add(loss):
        CASES[loss.__name__] = loss, nn.Sequential(*layers or [nn.Linear(4, 3)]).double(), gathers

    return add


def tokens(logits, y):
    return nn.cross_entropy(logits.reshape(-1, 3), y.reshape(-1), CLASS_WEIGHTS)


pb.random.seed(0)


@case()
def ignored_and_weighted(model, x, y):
    logits = model(x)
    right = pb.argmax(logits, axis=-1) == y
    return tokens(logits, y), {"accuracy": right.sum() / (y >= 0).sum(), "right": right}


@case()
def masked_by_hand(model, x, y):
    mask = y >= 0
    picked = pb.take_along_axis(nn.log_softmax(model(x), -1), (y * mask)[..., None], axis=-1)
    return -(picked[..., 0] * mask).sum() / mask.sum() + pb.sum(model[0].weight ** 2) / len(x)


@case(nn.Conv1d(5, 6, 3), nn.BatchNorm1d(6), nn.MaxPool1d(2), nn.Flatten(), nn.BatchNorm1d(6))
def batch_norm(model, x, y):
    return pb.mean((model(x) - y[:, :1] / 100) ** 3)


@case(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.5), nn.LayerNorm(8), nn.Linear(8, 3))
def dropout_time_first(model, x, y):
    return tokens(model(x.transpose(1, 0, 2)), y.T)


@case(nn.Embedding(3, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Linear(4, 3))
def transformer(model, x, y):
    return tokens(model[2](model[1](x + model[0](pb.maximum(y, 0)))), y)


@case(nn.LSTM(4, 3, batch_first=True))
def recurrent(model, x, y):
    return tokens(model[0](x)[0], y)


@case(nn.Linear(4, 3), nn.Tanh())
def checkpointed(model, x, y):
    return pb.checkpoint(lambda: tokens(model(x), y))()


@case()
def covariance_and_spectrum(model, x, y):
    z = model(x[:, 0])
    return pb.linalg.slogdet(z.T @ z + pb.eye(3))[1] + pb.abs(pb.fft.rfft(model(x), axis=1)).mean()


@case(gathers=True)
def contrastive(model, x, y):
    return nn.cross_entropy(model(x[:, 0]) @ model(x[:, 1]).T, pb.arange(x.shape[0]))


@case(gathers=True)
def mixed_and_ranked(model, x, y):
    z = model(pb.concat([x, x[pb.random.permutation(x.shape[0])] + x[::-1]]))
    worst = pb.sort(z[:, 0, 0])[-2:].mean() + pb.max(z, axis=0).mean() + pb.cumsum(z, axis=0).std()
    return worst + pb.zeros(3, dtype=z.dtype).at[y[:, 0] % 3].add(z[: len(y), 0, 1]).var()


@case(gathers=True)
def selected(model, x, y):
    return nn.cross_entropy(model(x)[y >= 0], y[y >= 0])


@case(gathers=True)
def branches_and_scans_the_batch(model, x, y):
    z = pb.cond(x.mean() > 0, pb.sin, pb.cos, model(x))
    return pb.scan(lambda total, row: (pb.tanh(total + row), None), 0 * z[0], z)[0].sum()


def one_process(model, loss, data):
    """The means of one epoch of gradient descent, with no part of `fit`."""
    sums = {}
    for batch in data:

        def both(model, batch=batch):
            result = loss(model, *batch)
            value, metrics = result if isinstance(result, tuple) else (result, {})
            return value, {"loss": value, **metrics}

        grads, figures = pb.grad(both, has_aux=True)(model)
        optim.SGD(model, 0.1).step(grads)
        for name, x in figures.items():
            sums[name] = sums.get(name, 0) + np.mean(np.asarray(x)) * data.samples
    return {name: total / len(data.dataset[0]) for name, total in sums.items()}


def matches(loss, model, data):
    plain = copy.deepcopy(model)
    pb.random.seed(1)
    with pb.config(compile="never"):
        expected = one_process(plain, loss, copy.copy(data))
    pb.random.seed(1)
    (row,) = fit(model, optim.SGD(model, 0.1), loss, data, progress=False)
    assert {name: row[name] for name in expected} == pytest.approx(expected), (row, expected)
    pb.testing.assert_close(model, plain, rtol=1e-7, atol=1e-10)


def run(name):
    loss, model, gathers = CASES[name]
    gather, calls = _partition.Share.gather, []
    _partition.Share.gather = lambda *arguments: calls.append(1) or gather(*arguments)
    matches(loss, model, DataLoader((X, LABELS), BATCH))
    _partition.Share.gather = gather
    assert bool(calls) == gathers, name


def small_last_batch_and_validation():
    loss, model, _ = CASES["batch_norm"]
    matches(loss, model, DataLoader((X, LABELS), COUNT - 2))
    loss, model, _ = CASES["ignored_and_weighted"]
    value, metrics = loss(model, pb.asarray(X), pb.asarray(LABELS))
    figures = evaluate(model, loss, DataLoader((X, LABELS), COUNT))
    assert figures["loss"] == pytest.approx(value.item())
    assert figures["accuracy"] == pytest.approx(metrics["accuracy"].item())


def padded_by_the_longest_of_the_whole_batch():
    samples = [X[at, : 1 + at * 3 % 5] for at in range(COUNT)]

    def padded(rows):
        longest = max(map(len, rows))
        return (pb.asarray(np.stack([np.pad(x, [(0, longest - len(x)), (0, 0)]) for x in rows])),)

    model, data = CASES["selected"][1], DataLoader(samples, 3, collate_fn=padded)
    expected = np.mean([pb.mean(model(x) ** 2).item() for (x,) in data])
    assert evaluate(model, lambda m, x: pb.mean(m(x) ** 2), data)["loss"] == pytest.approx(expected)


class Augmented:
    def __init__(self, labels):
        self.labels, self.rng = labels, np.random.default_rng()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, at):
        return X[at] * self.rng.choice([-1, 1]), self.labels[at], "name"


class Noisy(Augmented):
    def __getitem__(self, at):  # only the first rank draws
        return X[at] + (pb.random.normal(()).item() if at % BATCH == 0 else 0)


def draws_stay_in_step():
    evaluate(nn.Identity(), lambda _, x: pb.mean(x), DataLoader(Noisy(LABELS), BATCH))
    assert len(set(all_gather(pb.random.get_state()["count"]).tolist())) == 1


def refusals():
    loss, model, _ = CASES["ignored_and_weighted"]
    other = LABELS.copy()
    other[8, 0] = rank()
    for dataset in ((X, other), (X[rank() :], LABELS[rank() :]), list(other), Augmented(other)):
        with pytest.raises(ValueError, match="different on different ranks"):
            evaluate(model, loss, DataLoader(dataset, BATCH))
    same = DataLoader(Augmented(LABELS), BATCH, shuffle=True, seed=rank())
    figures = evaluate(model, lambda _, x, y, names: (pb.mean(x * x), {"n": len(names)}), same)
    assert figures == pytest.approx({"loss": np.mean(X * X), "n": (7 * 7 + 5 * 5) / COUNT})
    with pytest.raises(ValueError, match="already sees the whole batch"):
        evaluate(model, lambda _, x: all_reduce(x.sum()), DataLoader(X, BATCH))
    spoilt, before = X.copy(), copy.deepcopy(model)
    spoilt[0] = np.nan
    with pytest.raises(FloatingPointError, match="at step 1"):
        fit(model, optim.SGD(model, 0.1), loss, DataLoader((spoilt, LABELS % 3), BATCH))
    pb.testing.assert_close(model, before, rtol=0, atol=0)


def metrics_add_up():
    """By hand, from shares of which the last leaves a rank empty; and in `fit`, which resumes."""
    x, y = X[:, 0], np.arange(COUNT) % 3
    model, settings = Keeping(), {"task": "multiclass", "num_classes": 3, "average": "macro"}
    metrics = {
        "f1": pb.metrics.F1Score(**settings),
        "auroc": pb.metrics.AUROC(**settings, logits=True),
        "perplexity": pb.metrics.Perplexity(),
    }
    whole = {k: m(model(x), y).compute(sync=False).item() for k, m in metrics.items()}
    for name, metric in metrics.items():
        for part, labels in (data := DataLoader((x, y), COUNT - 1, rank=rank(), size=size())):
            if data.weight:
                metric.update(model(part), labels)
        assert metric.compute().item() == pytest.approx(whole[name]), name

    def loss(model, x, y):
        logits = model(x)
        return nn.cross_entropy(logits, y), {k: m(logits, y) for k, m in metrics.items()}

    with tempfile.TemporaryDirectory() as folder:
        for epochs in (1, 2):
            model, data = Keeping(), DataLoader((x, y), BATCH)
            options = {"checkpoint": f"{folder}/run", "patience": 5, "progress": False}
            rows = fit(model, optim.SGD(model, 0.0), loss, data, epochs=epochs, **options)
            assert {name: rows[-1][name] for name in whole} == pytest.approx(whole)


class Keeping(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(pb.asarray(X[:4, 1, :3]))

    def forward(self, x):
        self.last = pb.asarray(x) @ self.weight
        return self.last


if __name__ == "__main__":
    pb.config(compile=sys.argv[1])
    for name in sys.argv[2:] or CASES:
        run(name)
    if not sys.argv[2:]:
        small_last_batch_and_validation()
        padded_by_the_longest_of_the_whole_batch()
        draws_stay_in_step()
        refusals()
        metrics_add_up()
    print(f"rank {rank()} of {size()} is right\n", end="")
