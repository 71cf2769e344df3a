"""ONNX's own backend tests, as far as they need no download. docs/onnx.md states these counts."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.backend.test.runner import Runner

import pullback as pb

PASSED = 2136
# The tests that run and give another answer, by cause.
DIFFERENT = {
    "random numbers": (r"bernoulli.*|training_dropout(_default)?(_mask)?", 10),
    "rounding": (
        r"logsoftmax_small_log.*_expanded.*|dft_inverse.*|attention_4d_causal_fp16_expanded",
        21,
    ),
    "the overhang is no padding": (r"averagepool_3d_dilations_large.*_is_1_ceil_mode_is_True", 1),
    "the runner cannot compare scalars in a sequence": (r"loop16_seq_none", 1),
}


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def outcome(case):
    try:
        prepared = pb.onnx.backend.prepare(case.model)
    except NotImplementedError:
        return "refused"
    for inputs, expected in case.data_sets:
        results = prepared.run(arrays(inputs))
        try:
            Runner.assert_similar_outputs(arrays(expected), results, case.rtol, case.atol)
        except (AssertionError, TypeError):
            causes = (
                k for k, (names, _) in DIFFERENT.items() if re.fullmatch(names, case.name[5:])
            )
            return next(causes, f"{case.name} is wrong")
    return "passed"


@pytest.mark.slow
def test_node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # from making the cases
        cases = load_model_tests(kind="node")
    counts = Counter(map(outcome, cases))
    assert counts.keys() <= {"passed", "refused", *DIFFERENT}
    assert all(counts[cause] <= most for cause, (_, most) in DIFFERENT.items()), counts
    assert counts["passed"] >= PASSED, counts


@pytest.mark.parametrize("folder", sorted(Path(DATA_DIR, "simple").iterdir()), ids=lambda p: p.name)
def test_simple_models(folder):
    if re.search("strnorm|gradient", folder.name):
        assert not pb.onnx.backend.is_compatible(onnx.load(folder / "model.onnx"))
        return
    model = pb.onnx.load(folder / "model.onnx")
    inputs, expected = (
        arrays(map(onnx.load_tensor, sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))))
        for kind in ("input", "output")
    )
    for result, wanted in zip(model(*inputs), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_light_models(name):
    model = pb.onnx.load(Path(DATA_DIR, "light", f"light_{name}.onnx"))
    (wanted,) = arrays([onnx.load_tensor(Path(DATA_DIR, "light", f"light_{name}_output_0.pb"))])
    image = np.linspace(0, 1, 3 * 224 * 224, dtype=np.float32).reshape(1, 3, 224, 224)
    np.testing.assert_allclose(pb.jit(model)(image)[0], wanted, rtol=1e-3)
