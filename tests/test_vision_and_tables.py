"""Boxes, bags, grids, segments, weight norms and SparseAdam. `tests/peers` has all their modes."""

import copy
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from pullback.testing import assert_close


def detections(count, seed=0):
    """On a coarse grid, so that scores and overlaps tie."""
    rng = np.random.default_rng(seed)
    low = rng.integers(0, 8, (count, 2))
    boxes = np.hstack([low, low + rng.integers(1, 6, (count, 2))]).astype(float)
    return boxes, rng.integers(0, 9, count) / 8, rng.integers(0, 4, count)


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def greedy(boxes, scores, labels, threshold):
    kept = []
    for at in np.argsort(-scores, kind="stable"):
        if not any(
            labels[k] == labels[at] and overlap(boxes[k], boxes[at]) > threshold for k in kept
        ):
            kept.append(at)
    return kept


def test_suppression_is_greedy_and_needs_no_trace_for_new_sizes():
    traces = []
    for count in (30, 41, 52, 63, 0):
        boxes, scores, labels = detections(count, count)
        with pb.profile() as p:
            assert nn.nms(boxes, scores, 0.25).tolist() == greedy(boxes, scores, 0 * labels, 0.25)
            kept = nn.batched_nms(boxes, scores, labels, 0.25).tolist()
        assert kept == greedy(boxes, scores, labels, 0.25)
        traces.append(p.traces)
    assert traces[2:4] == [0, 0]
    boxes = detections(5)[0]
    assert_close(
        nn.box_iou(boxes[:2], boxes), np.array([[overlap(a, b) for b in boxes] for a in boxes[:2]])
    )


def test_suppression_of_a_fixed_size_maps():
    batch = [detections(20, seed) for seed in range(3)]

    def both(boxes, scores, labels):
        first = nn.nms(boxes, scores, 0.2, score_threshold=0.5, size=7)
        return first, nn.batched_nms(boxes, scores, labels, 0.2, size=7)

    got = pb.vmap(both)(*map(np.stack, zip(*batch, strict=True)))
    for first, second, (boxes, scores, labels) in zip(*got, batch, strict=True):
        good = [at for at in greedy(boxes, scores, 0 * labels, 0.2) if scores[at] > 0.5]
        assert first.tolist() == (good + [-1] * 7)[:7]
        assert second.tolist() == greedy(boxes, scores, labels, 0.2)[:7]


def test_patches_and_pixels():
    x = np.arange(2 * 4 * 6).reshape(2, 4, 6)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))[:, ::2, ::3]
    columns = nn.unfold(x, (2, 3), stride=(2, 3))
    assert_close(columns, windows.transpose(0, 3, 4, 1, 2).reshape(12, 4))
    assert_close(nn.fold(columns, (4, 6), (2, 3), stride=(2, 3)), x)
    assert_close(nn.pixel_unshuffle(x, 2)[1::4], x[:, ::2, 1::2])
    assert_close(nn.pixel_shuffle(nn.pixel_unshuffle(x, 2), 2), x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grids_keep_what_is_not_finite_in_its_place(mode):
    x = np.arange(12.0).reshape(1, 1, 3, 4)
    assert_close(nn.grid_sample(x, nn.affine_grid(np.eye(2, 3)[None], x.shape), mode), x)
    x[0, 0, 0, 0] = np.nan
    grid = np.array([[[[-9, -9], [np.inf, 0], [np.nan, 1]]]])
    np.testing.assert_array_equal(nn.grid_sample(x, grid, mode), [[[[0, 0, np.nan]]]])


def test_segments_at_the_edges():
    x, ids = pb.asarray([np.inf, 1e30, 1e30, -np.inf, np.nan]), pb.asarray([0, 1, 1, 0, -1])
    assert pb.segment_softmax(x, ids, mode="drop").tolist() == [1, 0.5, 0.5, 0, 0]
    assert pb.segment_mean(pb.ones(5000, pb.bfloat16), pb.zeros(5000, pb.int8)).tolist() == [1]
    assert pb.segment_sum(pb.ones((2, 2, 1)), [[0, 1], [1, 1]]).tolist() == [[1], [3]]
    with pytest.raises(IndexError, match="segment_sum: the id -1 is out of range for 2"):
        pb.segment_sum(x, ids).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.embedding_bag([0, 1], x[0, 0], [1]), "offsets must start at 0"),
        (lambda x: nn.embedding_bag([0, 1], x[0, 0], [0, 2, 1]), "never fall"),
        (lambda x: nn.embedding_bag([0, 1], x[0, 0], [0, 3]), "not pass"),
        (lambda x: nn.embedding_bag([0, 1], x[0, 0]), "a matrix with no offsets"),
        (lambda x: nn.embedding_bag([[0]], x[0, 0], per_sample_weights=[[1]]), "mode='sum'"),
        (lambda x: nn.pixel_shuffle(x, 2), r"channels \* 4"),
        (lambda x: nn.pixel_unshuffle(x, 2), r"height \* 2"),
        (lambda x: nn.unfold(x, 6), "too small"),
        (lambda x: nn.fold(x[0], 4, 2), r"channels \* 4, 9"),
        (lambda x: nn.grid_sample(x, x), "a coordinate for each"),
        (lambda x: nn.affine_grid(x[0], x.shape), "theta"),
        (lambda x: nn.nms(x[0, 0], x[0, 0, 0], 0.5), r"not \(n, 4\)"),
        (lambda x: pb.segment_sum(x, [0, 1]), "one entry for each row"),
        (lambda x: nn.weight_norm(nn.Linear(2, 2), "kernel"), "no parameter 'kernel'"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        pb.realize(call(pb.ones((1, 3, 5, 5))))


@pytest.mark.parametrize("wrap", [nn.weight_norm, nn.spectral_norm])
def test_a_parametrised_layer_is_saved_and_copied(wrap, tmp_path):
    def make():
        return nn.Sequential(wrap(nn.Linear(3, 2))).eval()

    model, fresh, x = make(), make(), pb.arange(3.0)
    pb.save(tmp_path / "model.safetensors", model)
    fresh.load_state_dict(model.state_dict())
    loaded = pb.load(tmp_path / "model.safetensors", like=make())
    for other in (fresh, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(other[0], nn.Linear)
        assert_close(other(x), model(x))
    assert_close(nn.remove_parametrizations(fresh[0])(x), model(x))
    assert type(fresh[0]) is nn.Linear


def test_writes_to_a_computed_weight_land_or_raise():
    layer = nn.weight_norm(nn.Linear(2, 2))
    nn.init.eye_(layer.weight)
    layer.weight[0] = pb.asarray([3.0, 4.0])
    layer.weight *= 2
    assert_close(layer.weight, [[6.0, 8.0], [0.0, 2.0]])
    assert_close(layer.parametrizations.weight.original0, [[10.0], [2.0]])
    nn.init.zeros_(layer.weight)
    assert layer.weight.tolist() == [[0, 0], [0, 0]]
    named = layer.weight
    named[0] = 1
    with pytest.raises(RuntimeError, match="was written to"):
        layer(pb.ones(2))


def test_spectral_norm_follows_a_changing_weight():
    layer, weight = nn.spectral_norm(nn.Linear(3, 2)), np.float32([[1, 2, 0], [0, 1, -1]])
    layer.eval().weight = weight[::-1, ::-1]
    assert_close(pb.linalg.matrix_norm(layer.weight, ord=2), 1.0)
    layer.train().parametrizations.weight.original[...] = weight
    for _ in range(20):
        pb.vmap(layer)(pb.ones((2, 3)))
    assert_close(layer.eval().weight, weight / np.linalg.norm(weight, 2))


def test_sparse_adam_moves_only_the_rows_that_were_used():
    table = pb.zeros((40_000, 16))
    optimizer = optim.SparseAdam(table, lr=0.5, betas=(0.5, 0.75), eps=0.0)
    step = pb.jit(lambda x, w: optimizer.step(pb.grad(lambda t: pb.sum(w @ t[x]))(table)))
    step(pb.asarray([1, 2, 2]), pb.asarray([1.0, 1.0, -3.0]))
    step(pb.asarray([1, 2, 3]), pb.asarray([1.0, 0.0, 1.0]))
    want = np.zeros(table.shape, "float32")
    want[1], want[2], want[3] = -1, 0.5, -0.5 * (0.5 / 0.75) / np.sqrt(0.25 / (1 - 0.75**2))
    assert_close(table, want)


def test_strides_and_padding_may_be_arrays():
    x = np.arange(12.0).reshape(1, 3, 4)
    np.testing.assert_array_equal(nn.max_pool2d(x, 2, np.array([1, 2])), x[:, 1:, 1::2])
    padded = np.pad(x, ((0, 0), (2, 2), (1, 1)))
    np.testing.assert_array_equal(pb.data.random_crop(x, (7, 6), np.array([1, 2])), padded)
