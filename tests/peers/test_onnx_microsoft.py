"""onnxruntime's own operators, against onnxruntime."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import pullback as pb

RNG = np.random.default_rng(0)


def real(*shape):
    return np.float32(RNG.normal(size=shape))


def small(*shape):
    return np.float32(RNG.uniform(0.005, 0.02, shape))


def whole(low, high, *shape, dtype=np.int32):
    return RNG.integers(low, high, shape).astype(dtype)


def codes(*shape):
    return whole(-60, 60, *shape, dtype=np.int8)  # small, since onnxruntime's sums may saturate


def lstm(ways, scales):
    zeros = np.zeros(scales, np.int8)
    weights = codes(ways, 8, 24), codes(ways, 6, 24), real(ways, 48)
    return [X, *weights, None, None, None, None, small(*scales), zeros, small(*scales), zeros]


X, ROW = real(2, 5, 8), real(8)
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
BYTES = {"dtype": np.uint8}
CASES = [  # an operator, its inputs, the outputs that are compared, and its attributes
    ("FastGelu", [X, ROW], "y", {}),
    ("Gelu", [X], "y", {}),
    ("BiasGelu", [X, ROW], "y", {}),
    ("QuickGelu", [X], "y", {"alpha": 1.3}),
    ("SkipLayerNormalization", [X, real(5, 8), ROW, real(8), real(8)], "y,,,s", {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, X, ROW], "y", {}),
    ("SkipSimplifiedLayerNormalization", [X, X, ROW, real(8)], "y,,,s", {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [X, ROW], "y", {"epsilon": 0.1}),
    ("EmbedLayerNormalization",
     [whole(0, 9, 2, 5), MASK, real(9, 8), real(7, 8), real(2, 8), ROW, ROW, MASK], "y,n,s", {}),
    ("FusedMatMul", [X, real(3, 8)], "y", {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [X, real(2, 5, 3)], "y", {"transA": 1}),
    ("FusedMatMul", [X, real(3, 5, 8)], "y", {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ("DynamicQuantizeMatMul", [X, codes(8, 3), small(3), codes(3), real(3)], "y", {}),
    ("MatMulIntegerToFloat",
     [whole(0, 255, 4, 8, **BYTES), codes(8, 3), small(1), small(3), np.uint8([9])], "y", {}),
    ("MatMulNBits", [real(3, 40), whole(0, 255, 4, 3, 8, **BYTES), small(4, 3)], "y",
     {"K": 40, "N": 4, "bits": 4, "block_size": 16}),
    ("MatMulNBits",
     [real(3, 48), whole(0, 255, 4, 3, 8, **BYTES), small(4, 3), whole(0, 255, 4, 2, **BYTES)], "y",
     {"K": 48, "N": 4, "bits": 4, "block_size": 16}),
    ("DynamicQuantizeLSTM", lstm(1, (1,)), "y,h,c", {"hidden_size": 6}),
    ("DynamicQuantizeLSTM", lstm(2, (2, 24)), "y,h,c",
     {"hidden_size": 6, "direction": "bidirectional"}),
    ("Attention", [X, real(8, 24), real(24), MASK], "y", {"num_heads": 2}),
    ("Attention", [X, real(8, 20), real(20), np.int32([5, 2])], "y",
     {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "scale": 0.1}),
    ("Attention", [X, real(8, 24), real(24), None, real(2, 2, 2, 3, 4)], "y,p",
     {"num_heads": 2, "unidirectional": 1}),
    ("MultiHeadAttention", [real(2, 3, 8), X, X, real(24), MASK, real(1, 2, 3, 5)], "y",
     {"num_heads": 2}),
    ("MultiHeadAttention", [X, X, X, None, None, None, real(2, 2, 3, 4), real(2, 2, 3, 4)], "y,k,v",
     {"num_heads": 2, "unidirectional": 1}),
    ("DequantizeLinear", [codes(4, 3), small(3), codes(3)], "y", {"axis": 1}),
]  # fmt: skip


def build(name, inputs, outputs, attributes):
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    domain = "" if name == "SimplifiedLayerNormalization" else "com.microsoft"
    node = helper.make_node(name, names, outputs.split(","), domain=domain, **attributes)
    first = helper.make_tensor_value_info(
        "x0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), inputs[0].shape
    )
    results = [helper.make_empty_tensor_value_info(x) for x in node.output if x]
    stored = [numpy_helper.from_array(x, n) for n, x in zip(names, inputs, strict=True) if n]
    graph = helper.make_graph([node], "case", [first], results, stored[1:])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_against_onnxruntime(case):
    model, x = build(*case), case[1][0]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # each thread would round its own rows of an LSTM's state
    expected = ort.InferenceSession(model.SerializeToString(), options).run(None, {"x0": x})
    for found, wanted in zip(pb.jit(pb.onnx.load(model))(x), expected, strict=True):
        np.testing.assert_allclose(np.asarray(found), wanted, rtol=1e-4, atol=1e-4, strict=True)


def test_an_unknown_form_is_refused():
    with pytest.raises(NotImplementedError, match=r"(?s)do_rotary=1.*missing.*num_heads"):
        pb.onnx.load(build("Attention", [X, real(8, 24)], "y", {"do_rotary": 1}))
