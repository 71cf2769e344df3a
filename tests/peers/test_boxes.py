"""Non-maximum suppression against onnxruntime's, which has torchvision's rule."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import pullback as pb
from pullback import nn

MODEL = """<ir_version: 8, opset_import: ["" : 17]>
suppress (float[1, n, 4] boxes, float[1, 1, n] scores, int64[1] most, float[1] overlap)
    => (int64[k, 3] kept) { kept = NonMaxSuppression(boxes, scores, most, overlap) }"""


def reference(boxes, scores, threshold):
    session = onnxruntime.InferenceSession(parser.parse_model(MODEL).SerializeToString())
    inputs = {"boxes": boxes[None], "scores": scores[None, None], "most": np.array([len(boxes)])}
    return session.run(None, inputs | {"overlap": np.float32([threshold])})[0][:, 2]


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("threshold", [0.0, 0.25, 0.5, 1.0])
@pytest.mark.parametrize("count", [2, 70, 3000])
def test_nms(count, threshold, transform):
    rng = np.random.default_rng(count)
    low = rng.integers(0, 30, (count, 2))  # a coarse grid, so that scores and overlaps tie
    boxes = np.hstack([low, low + rng.integers(1, 12, (count, 2))]).astype("float32")
    scores, labels = rng.integers(0, 50, count).astype("float32"), rng.integers(-2, 5, count) ** 2
    kept = transform(nn.nms)(boxes, scores, threshold)
    assert kept.tolist() == reference(boxes, scores, threshold).tolist()
    apart = boxes + np.float32(100 * labels[:, None])
    kept = transform(nn.batched_nms)(boxes, scores, labels, threshold)
    assert kept.tolist() == reference(apart, scores, threshold).tolist()


def test_a_mask_that_leaves_no_box():
    def detect(boxes, scores):
        good = scores > 0.5
        return nn.batched_nms(boxes[good], scores[good], pb.arange(3)[good], 0.5)

    assert pb.jit(detect)(pb.ones((3, 4)), pb.zeros(3)).tolist() == []
