"""`pb.metrics` against scikit-learn and plain formulas. ranks.py has them on several ranks."""

import functools
import pickle

import numpy as np
import pytest
import scipy.special
from sklearn import metrics as sk

import pullback as pb
from pullback import metrics, nn, optim
from pullback.data import DataLoader

rng = np.random.default_rng(0)
N, C = 60, 4
CUTS = [1, 1, 8, 31]  # uneven batches, one of them empty
LOGITS = rng.integers(-2, 3, (N, C)).astype(np.float32)  # with many ties
LABELS, FLAGS = rng.integers(0, C, N), rng.integers(0, 2, (N, C))
KEPT = rng.random(N) < 0.8
TASKS = {
    "binary": ({}, LOGITS[:, 0], FLAGS[:, 0], LOGITS[:, 0] > 0),
    "multiclass": ({"num_classes": C}, LOGITS, LABELS, LOGITS.argmax(1)),
    "multilabel": ({"num_labels": C}, LOGITS, FLAGS, LOGITS > 0),
}
AVERAGES = ["micro", "macro", "weighted", None]
CASES = [("binary", "macro"), *((x, y) for x in ("multiclass", "multilabel") for y in AVERAGES)]


def total(metric, preds, target, wrap=lambda f: f):
    update = wrap(metric.update)
    for pair in zip(np.split(preds, CUTS), np.split(target, CUTS), strict=True):
        update(*pair)
    return np.asarray(metric.compute())


def masked(preds, target):
    preds, target = preds.copy(), target.copy()
    preds[~KEPT], target[~KEPT] = np.nan, -100
    return preds, target


@pytest.mark.parametrize(("task", "average"), CASES)
def test_scores_match_scikit_learn(task, average):
    settings, preds, target, chosen = TASKS[task]
    settings = settings | {"average": average, "logits": True, "ignore_index": -100}
    theirs = {"average": "binary" if task == "binary" else average, "zero_division": 0}
    for ours, reference in [
        (metrics.Precision, sk.precision_score),
        (metrics.Recall, sk.recall_score),
        (metrics.F1Score, sk.f1_score),
        (functools.partial(metrics.FBetaScore, beta=2), functools.partial(sk.fbeta_score, beta=2)),
    ]:
        expected = reference(target[KEPT], chosen[KEPT], **theirs)
        assert total(ours(task, **settings), *masked(preds, target)) == pytest.approx(expected)
    if task == "multiclass":
        shifted = np.sort(preds - preds.max(1, keepdims=True), 1).astype(float)
        scores = np.exp(preds - preds.max(1, keepdims=True), dtype=float)
        scores /= np.exp(shifted).sum(1, keepdims=True)  # in one order, so that ties survive
        expected = sk.roc_auc_score(target[KEPT], scores[KEPT], average=average, multi_class="ovr")
    else:
        expected = sk.roc_auc_score(target[KEPT], preds[KEPT], average=average)
    assert total(metrics.AUROC(task, **settings), *masked(preds, target)) == pytest.approx(expected)


@pytest.mark.parametrize("task", TASKS)
def test_accuracy_of_logits_probabilities_and_labels(task):
    settings, preds, target, chosen = TASKS[task]
    expected = pytest.approx(sk.accuracy_score(target.ravel(), chosen.ravel()))
    assert total(metrics.Accuracy(task, logits=True, **settings), preds, target) == expected
    for same in (scipy.special.expit(preds), chosen):
        assert total(metrics.Accuracy(task, **settings), same, target.astype("u1")) == expected


def test_top_k_thresholds_absent_classes_and_further_axes():
    top = metrics.Accuracy("multiclass", num_classes=C, top_k=2)
    expected = sk.top_k_accuracy_score(C - 1 - LABELS, LOGITS[:, ::-1], k=2)  # its last equal wins
    assert total(top, LOGITS, LABELS) == pytest.approx(expected)
    images = top(LOGITS.reshape(5, 3, 4, C).transpose(0, 3, 1, 2), LABELS.reshape(5, 3, 4))
    assert images.compute().item() == pytest.approx(expected)
    recall = metrics.Recall("binary", threshold=0.8, logits=True)
    expected = sk.recall_score(FLAGS[:, 0], scipy.special.expit(LOGITS[:, 0]) > 0.8)
    assert total(recall, LOGITS[:, 0], FLAGS[:, 0].astype(float)) == pytest.approx(expected)
    f1 = metrics.F1Score("multiclass", num_classes=9, average="macro")([0, 1, 5], [0, 1, 1])
    assert f1.compute().item() == pytest.approx(sk.f1_score([0, 1, 1], [0, 1, 5], average="macro"))
    assert np.isnan(metrics.AUROC("binary")([0.1, 0.2], [1, 1]).compute().item())


def perplexity_of(logits, labels):
    probabilities = scipy.special.softmax(logits.astype(float), axis=1)
    return np.exp(sk.log_loss(labels, probabilities, labels=range(C)))


def test_perplexity():
    expected = pytest.approx(perplexity_of(LOGITS[KEPT], LABELS[KEPT]), rel=1e-6)
    assert total(metrics.Perplexity(ignore_index=-100), *masked(LOGITS, LABELS)) == expected
    probabilities = scipy.special.softmax(LOGITS[KEPT], axis=1)[None]
    assert metrics.Perplexity(logits=False)(probabilities, [LABELS[KEPT]]).compute() == expected


def test_word_error_rate():
    @functools.cache
    def distance(a, b):
        if not (a and b):
            return len(a + b)
        change = distance(a[1:], b[1:]) + (a[0] != b[0])
        return min(change, distance(a[1:], b) + 1, distance(a, b[1:]) + 1)

    heard, said = (["".join(rng.choice([*"abc"], rng.integers(8))) for _ in range(N)] for _ in "12")
    texts = (np.array([" ".join(x) for x in side]) for side in (heard, said))
    expected = sum(map(distance, heard, said)) / len("".join(said))
    assert total(metrics.WordErrorRate(), *texts) == pytest.approx(expected)


def test_under_jit_with_few_traces():
    settings = {"task": "multiclass", "num_classes": C, "logits": True}
    every = metrics.F1Score(**settings), metrics.AUROC(**settings), metrics.Perplexity()
    expected, traces = [x(LOGITS, LABELS).compute().item() for x in every], []

    @pb.jit
    def step(preds, target):
        traces.append(None)
        for metric in every:
            metric.update(preds, target)

    for _ in range(2):
        for metric in every:
            metric.reset()
        for start in range(0, N, 5):
            step(LOGITS[start : start + 5], LABELS[start : start + 5])
        with pytest.raises(ValueError, match="from 0 to 3"):
            step(LOGITS[:5], LABELS[:5] + C)
        assert [x.compute().item() for x in every] == pytest.approx(expected)
    assert len(traces) <= 4


@pytest.mark.parametrize("kind", [metrics.F1Score, metrics.AUROC])
def test_state_is_saved_and_merged(kind):
    first, second = kind("binary", logits=True), kind("binary", logits=True)
    whole = first(LOGITS, FLAGS).compute().item()
    first.update(LOGITS[:9], FLAGS[:9])
    second.load_state_dict(pickle.loads(pickle.dumps(first)).state_dict())
    second.merge_state(first(LOGITS[9:], FLAGS[9:]))
    assert second.compute().item() == whole != first.compute().item()
    with pytest.raises(ValueError, match="cannot add"):
        first.merge_state(kind("binary"))
    second.load_state_dict(kind("binary").state_dict())
    with pytest.raises(ValueError, match="no samples"):
        second.compute()


BINARY, THREE = metrics.Accuracy("binary"), metrics.Accuracy("multiclass", num_classes=3)


@pytest.mark.parametrize(
    ("metric", "preds", "target", "message"),
    [
        (BINARY, [0.5, 1.5], [0, 1], "logits=True"),
        (BINARY, [0.5, np.nan], [0, 1], "NaN"),
        (BINARY, [0.5, 0.5], [-1, 1], "target has a label"),
        (BINARY, [0.5, 0.5], [0.3, 1], "target has a label"),
        (BINARY, [0, 2], [0, 1], "preds has a label"),
        (BINARY, [[0.5], [0.5]], [0, 1], "one shape"),
        (THREE, [0, 1], [0, 3], "from 0 to 2"),
        (THREE, [0.0, 1.0, 2.0], [0, 1, 2], "floating scores"),
        (THREE, np.zeros((2, 4)), [0, 1], r"\(batch, 3, ...\)"),
        (THREE, np.zeros((3, 3)), np.eye(3), "floating scores"),
        (metrics.Recall("multilabel", num_labels=2), np.zeros((1, 2)), [[0, 0, 0]], "shape"),
        (metrics.AUROC("multiclass", num_classes=2), [[0.2, 0.3]], [0], "logits=True"),
        (metrics.AUROC("multiclass", num_classes=2), [0], [0], "not labels"),
        (metrics.Perplexity(), [[0.25, 0.75]], [0], "logits=False"),
        (metrics.Perplexity(), [[0.0, 2.0]], [-100], "ignore_index"),
        (metrics.Perplexity(), np.zeros((1, 5, 2)), [[0, 0]], "vocabulary"),
        (metrics.WordErrorRate(), ["a", "b"], "a b", "2 transcripts"),
        (metrics.WordErrorRate(), [["a"]], ["a"], "strings"),
    ],
)
def test_bad_input_raises_and_adds_nothing(metric, preds, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        metric.update(preds, target)
    with pytest.raises(ValueError, match="no samples"):
        metric.compute()


def test_fit_adds_them_up_and_resumes_within_an_epoch(tmp_path):
    settings = {"task": "multiclass", "num_classes": C, "average": "macro", "logits": True}
    f1, auroc = metrics.F1Score(**settings), metrics.AUROC(**settings)
    model = nn.ParameterList([pb.ones(())])

    def loss(model, x, y):
        figures = {"f1": f1(x, y), "auroc": auroc(x, y), "right": pb.argmax(x, axis=1) == y}
        return pb.mean(model[0] * x), figures

    class Failing(list):
        def __getitem__(self, at):
            if failing and at == 50 and (tmp_path / "run").exists():
                raise OSError
            return super().__getitem__(at)

    def fit():
        data = DataLoader(Failing(zip(LOGITS, LABELS, strict=True)), 25)
        options = {"checkpoint": tmp_path / "run", "save_every": 1, "progress": False}
        held_out = DataLoader((LOGITS[:30], LABELS[:30]), 30)
        return pb.train.fit(model, optim.SGD(model, 0), loss, data, validation=held_out, **options)

    with pytest.raises(OSError):
        failing = True
        fit()
    failing = False
    (row,) = fit()
    for prefix, n in (("", N), ("val_", 30)):
        x, y = LOGITS[:n], LABELS[:n]
        assert row[f"{prefix}f1"] == pytest.approx(sk.f1_score(y, x.argmax(1), average="macro"))
        assert row[f"{prefix}auroc"] == auroc(x, y).compute().item()
        assert row[f"{prefix}right"] == pytest.approx(sk.accuracy_score(y, x.argmax(1)))


@pytest.mark.parametrize(
    ("figure", "message"),
    [
        (lambda x, y: THREE, "its own batch"),
        (lambda x, y: THREE.update(y, y), "its own batch"),
        (lambda x, y: metrics.Recall("multiclass", num_classes=C, average=None)(x, y), "average"),
    ],
)
def test_fit_refuses_what_it_cannot_add_up(figure, message):
    data = DataLoader((LOGITS, LABELS % 3), N)
    with pytest.raises((TypeError, ValueError), match=message):
        pb.train.evaluate(nn.Identity(), lambda _, x, y: (pb.mean(x), {"m": figure(x, y)}), data)


def test_a_figure_is_averaged_over_the_batches_that_have_it():
    def loss(model, x):
        return pb.mean(x), {"full" if len(x) == 2 else "short": pb.mean(x)}

    loader = pb.data.DataLoader(np.array([1.0, 2.0, 3.0, 4.0, 10.0]), 2)
    assert pb.train.evaluate(nn.Identity(), loss, loader) == {"loss": 4, "full": 2.5, "short": 10}


@pytest.mark.parametrize("dtype", [pb.float32, pb.bfloat16])
def test_casting_a_model_leaves_the_totals_of_its_metric(dtype):
    metric = pb.metrics.Perplexity()
    metric.update(np.log([[[0.3, 0.7]]]), [[0]])
    pb.nn.ModuleList([metric]).to(dtype)
    assert metric.compute().item() == pytest.approx(1 / 0.3, rel=1e-12)
