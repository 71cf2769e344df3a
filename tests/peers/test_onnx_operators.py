"""Operators agree with onnxruntime, over old opsets and mixes of attributes."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import pullback as pb

rng = np.random.default_rng(0)
CASES = []


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def whole(low, high, *shape, dtype=np.int64):
    return rng.integers(low, high, shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def reals(*values):
    return np.array(values, np.float32)


def add(operator, opsets, *inputs, outputs=1, **choices):
    """A case for each opset and each mix of the choices. The first input is the data."""
    for opset, *values in itertools.product(opsets, *choices.values()):
        attributes = {k: x for k, x in zip(choices, values, strict=True) if x is not None}
        name = "-".join([operator, str(opset), *(f"{k}={x}" for k, x in attributes.items())])
        CASES.append(pytest.param(operator, opset, inputs, outputs, attributes, id=name))


CUBE, IMAGE, SIGNED = floats(2, 3, 4), floats(2, 4, 7, 8), whole(-9, 9, 3, 4)
for operator in ("Softmax", "LogSoftmax", "Hardmax"):
    add(operator, [7, 11, 13], CUBE, axis=[None, 0, 2])
for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
    add(f"Reduce{kind}", [7, 12], CUBE, axes=[None, [0, 2]], keepdims=[0])
    add(f"Reduce{kind}", [18], CUBE, ints(), noop_with_empty_axes=[0, 1])
    add(f"Reduce{kind}", [18], SIGNED.astype(np.int32), ints(-1))
add("ArgMax", [13], whole(0, 2, 3, 5).astype(np.float32), axis=[0, -1], select_last_index=[0, 1])
add("TopK", [7], CUBE, outputs=2, k=[2], axis=[1])
add("TopK", [11], SIGNED, ints(2), outputs=2, axis=[0, -1], largest=[0, 1])
add("CumSum", [11], CUBE, np.array(-2), exclusive=[0, 1], reverse=[0, 1])
add("Div", [7, 14], SIGNED, ints(2, -2, 3, -5))
add("Mod", [13], SIGNED, ints(2, -2, 3, -5), fmod=[0, 1])
add("Mod", [13], CUBE, reals(0.3, -0.7, 2, -2), fmod=[1])
add("Pow", [15], SIGNED, ints(0, 1, 2, 3))
add("Pow", [15], CUBE, np.array(3))
add("Pow", [7], CUBE, reals(2, -1, 0.5, 0))
add("Clip", [7], CUBE, min=[None, -0.5], max=[None, 0.5])
add("Clip", [11, 13], CUBE, None, np.float32(0.2))
add("Cast", [9], CUBE * 9, to=[6, 9, 10, 11])
add("PRelu", [7, 16], CUBE, floats(3, 1))
add("Dropout", [7, 10], CUBE, ratio=[0.3])
add(
    "Gemm", [7, 13], floats(3, 3), floats(3, 3), floats(3), transA=[0, 1], transB=[0, 1], beta=[0.5]
)
add("MatMul", [7], CUBE, floats(4))
add("Einsum", [12], CUBE, floats(4, 3), equation=["...ij, ji -> ...", "bij,jk", "abc,cb->"])
add("Squeeze", [7, 11], floats(1, 3, 1), axes=[None, [2]])
add("Unsqueeze", [11], CUBE, axes=[[-1, 0], [3, 1]])
add("Flatten", [11], CUBE, axis=[0, -1, 3])
add("Split", [7, 11], CUBE, outputs=2, axis=[2], split=[None, [1, 3]])
add("Split", [18], IMAGE, outputs=3, axis=[2, -1], num_outputs=[3])
add("Slice", [7], CUBE, starts=[[1, -2]], ends=[[99, -1]], axes=[None, [2, 1]])
for start, end, step in [
    (-1, -(2**63), -1),
    (-99, -99, -2),
    (99, 1, -3),
    (-99, 2**63 - 1, 3),
    (3, 1, 1),
]:
    add("Slice", [10], IMAGE, ints(start), ints(end), ints(-1), ints(step))
add("Pad", [7], CUBE, pads=[[0, 1, 2, 0, 2, 1]], mode=["constant", "reflect", "edge"], value=[1.5])
add(
    "Pad", [19], IMAGE, ints(0, 0, 2, -1, 0, 0, -2, 3), mode=["constant", "reflect", "edge", "wrap"]
)
add("Gather", [11], CUBE, ints(-1, 0, 1, 1).reshape(2, 2), axis=[0, -1])
add("GatherElements", [11], CUBE, whole(-2, 2, 2, 2, 3), axis=[0, 1, -1])
add("GatherND", [12], CUBE, whole(0, 2, 2, 5, 1), batch_dims=[0, 1])
add(
    "ScatterElements",
    [18],
    CUBE,
    whole(-2, 2, 2, 2, 3),
    floats(2, 2, 3),
    axis=[1],
    reduction=["add", "mul", "min"],
)
add("OneHot", [11], whole(-5, 5, 3, 2), np.array(4), reals(-1, 2), axis=[0, 1, -1])
add(
    "Unique",
    [11],
    whole(0, 2, 6, 3).astype(np.float32),
    outputs=4,
    axis=[None, 0, 1],
    sorted=[0, 1],
)
add("DepthToSpace", [11], floats(1, 8, 2, 3), blocksize=[2], mode=["DCR", "CRD"])
add("Trilu", [14], CUBE, np.array(-1), upper=[0, 1])
add("LRN", [7], IMAGE, size=[3], alpha=[0.5])
add("BatchNormalization", [7, 9, 15], IMAGE, *floats(3, 4), floats(4) ** 2)
add("InstanceNormalization", [7], CUBE, *floats(2, 3))
add("GroupNormalization", [21], IMAGE, *floats(2, 4), num_groups=[2])
add("LayerNormalization", [17], CUBE, *floats(2, 3, 4), outputs=3, axis=[1])
add("MeanVarianceNormalization", [9, 13], IMAGE, axes=[None, [2, 3]])

STRIDES, SAME = [None, [2, 3]], ["SAME_UPPER", "SAME_LOWER", "VALID"]
PADS = [None, [1, 1, 1, 1], [0, 2, 1, 0]]
add(
    "Conv",
    [7],
    IMAGE,
    floats(6, 2, 3, 2),
    floats(6),
    group=[2],
    strides=STRIDES,
    pads=PADS,
    dilations=[None, [2, 1]],
)
add("Conv", [11], IMAGE, floats(3, 4, 2, 2), strides=STRIDES, auto_pad=SAME)
add("Conv", [11], CUBE, floats(3, 1, 3), group=[3], pads=[[2, 0]])
FILTER = floats(4, 3, 3, 4)
add(
    "ConvTranspose",
    [11],
    IMAGE,
    FILTER,
    floats(6),
    group=[2],
    strides=[[2, 3]],
    pads=PADS,
    output_padding=[None, [1, 2]],
    dilations=[None, [2, 1]],
)
add("ConvTranspose", [11], IMAGE, FILTER, strides=STRIDES, auto_pad=SAME)
add("ConvTranspose", [11], IMAGE, FILTER, strides=[[2, 3]], output_shape=[[14, 24], [15, 22]])
WINDOW = {"kernel_shape": [[3, 3]], "strides": STRIDES}
add("MaxPool", [12], IMAGE, **WINDOW, pads=PADS, ceil_mode=[0, 1], dilations=[None, [2, 1]])
add("MaxPool", [8], IMAGE, outputs=2, **WINDOW, pads=PADS, storage_order=[0, 1])
add("AveragePool", [11, 19], IMAGE, **WINDOW, pads=PADS, ceil_mode=[0, 1], count_include_pad=[0, 1])
add("LpPool", [18], IMAGE, **WINDOW, pads=PADS, p=[1, 3])
for operator in ("MaxPool", "AveragePool"):
    add(operator, [7], IMAGE, kernel_shape=[[2, 3]], strides=STRIDES, auto_pad=SAME)

HOW = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
for target in [
    (reals(1, 1, 2, 3),),
    (reals(1, 1, 0.6, 1.7),),
    (None, ints(2, 4, 13, 5)),
    (None, ints(2, 4, 14, 1)),
]:
    add(
        "Resize",
        [19],
        IMAGE,
        None,
        *target,
        mode=["linear", "cubic"],
        coordinate_transformation_mode=HOW,
    )
    add(
        "Resize",
        [19],
        IMAGE,
        None,
        *target,
        nearest_mode=["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
        coordinate_transformation_mode=["half_pixel", "asymmetric"],
    )
add(
    "Resize",
    [11],
    IMAGE,
    reals(),
    reals(),
    ints(2, 4, 9, 5),
    coordinate_transformation_mode=["tf_half_pixel_for_nn"],
)
add(
    "Resize",
    [18],
    IMAGE,
    None,
    None,
    ints(2, 4, 3, 5),
    mode=["linear", "cubic"],
    antialias=[1],
    exclude_outside=[1],
)
add("Resize", [10], IMAGE, reals(1, 1, 0.6, 1.7), mode=["nearest", "linear"])
add("Upsample", [9], IMAGE, reals(1, 1, 2, 1.5), mode=["nearest", "linear"])
add("Upsample", [7], IMAGE, scales=[[1.0, 1.0, 2.0, 3.0]], mode=["nearest", "linear"])
add(
    "GridSample",
    [20],
    IMAGE,
    floats(2, 3, 5, 2),
    mode=["linear", "nearest", "cubic"],
    padding_mode=["zeros", "border", "reflection"],
    align_corners=[0, 1],
)
add("AffineGrid", [20], floats(2, 2, 3), ints(2, 1, 3, 5), align_corners=[0, 1])
BOXES = reals([0, 0, 6, 5], [-2, 1, 3.5, 9], [2, 2, 2.4, 3])
add(
    "RoiAlign",
    [10, 16],
    IMAGE,
    BOXES,
    ints(1, 0, 1),
    output_height=[2],
    output_width=[3],
    sampling_ratio=[0, 2],
    mode=["avg", "max"],
)
add(
    "NonMaxSuppression",
    [11],
    floats(2, 30, 4) ** 2,
    floats(2, 3, 30),
    ints(6),
    reals(0.1),
    reals(-0.2),
    center_point_box=[0, 1],
)
add("DFT", [17], floats(2, 6, 5, 2), np.array(8), axis=[1, 2], inverse=[0, 1])
add("STFT", [17], floats(2, 30, 1), np.array(4), floats(8), onesided=[0, 1])

for operator, gates, states in [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)]:
    for direction, ways in [("forward", 1), ("reverse", 1), ("bidirectional", 2)]:
        weights = floats(ways, gates * 2, 4), floats(ways, gates * 2, 2), floats(ways, gates * 4)
        rest = np.int32([5, 2, 0]), *floats(states, ways, 3, 2), *[floats(ways, 6)] * (states - 1)
        own = {
            "RNN": {"activations": [["Relu"] * ways]},
            "GRU": {"linear_before_reset": [0, 1]},
            "LSTM": {
                "input_forget": [0, 1],
                "activations": [None, ["HardSigmoid", "Softsign", "Tanh"] * ways],
                "activation_alpha": [[0.3, 0.1]],
                "activation_beta": [[0.4, 0.6]],
            },
        }[operator]
        add(
            operator,
            [7],
            floats(5, 3, 4),
            *weights,
            *rest,
            outputs=1 + states,
            hidden_size=[2],
            direction=[direction],
            clip=[None, 0.7],
            **own,
        )

BYTES, STEP, ZERO = whole(0, 256, 1, 4, 5, 5, dtype=np.uint8), np.float32(0.02), np.uint8(120)
add("QuantizeLinear", [10], CUBE, STEP, ZERO)
add("QuantizeLinear", [13], CUBE, reals(0.1, 0.01, 1), np.int8([0, 5, -5]))
add("DequantizeLinear", [13], BYTES, reals(1, 2, 3, 4), np.uint8([0, 9, 99, 255]))
add("DynamicQuantizeLinear", [11], CUBE, outputs=3)
add("DynamicQuantizeLinear", [11], 0 * CUBE, outputs=3)
add("MatMulInteger", [10], BYTES, BYTES[0, 0], ZERO, np.uint8([1, 2, 3, 4, 5]))
KERNEL = whole(0, 256, 2, 4, 3, 3, dtype=np.uint8)
add("ConvInteger", [10], BYTES, KERNEL, ZERO, ZERO, pads=PADS)
add(
    "QLinearConv",
    [10],
    BYTES,
    STEP,
    ZERO,
    KERNEL,
    reals(0.001, 0.002),
    np.uint8([128, 128]),
    STEP,
    ZERO,
    np.int32([900, -900]),
    pads=PADS,
)
add(
    "Attention",
    [23],
    floats(2, 4, 3, 8),
    *floats(2, 2, 2, 5, 8),
    floats(3, 5),
    is_causal=[0, 1],
    softcap=[None, 2.0],
    scale=[None, 0.1],
)


def model_of(operator, opset, inputs, outputs, attributes):
    """The data is the graph's input, with named sizes. The rest are initializers."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)]
    code, sizes = helper.np_dtype_to_tensor_dtype(inputs[0].dtype), "abcd"[: inputs[0].ndim]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],
        "case",
        [helper.make_tensor_value_info("x0", code, list(sizes))],
        list(map(helper.make_empty_tensor_value_info, results)),
        [
            numpy_helper.from_array(np.asarray(x), n)
            for n, x in zip(names, inputs, strict=True)
            if n
        ][1:],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


@pytest.mark.parametrize(("operator", "opset", "inputs", "outputs", "attributes"), CASES)
def test_operator(operator, opset, inputs, outputs, attributes):
    proto = model_of(operator, opset, inputs, outputs, attributes)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x0": inputs[0]})
    model = pb.onnx.load(proto)
    for f in (model, pb.jit(model)):
        for result, wanted in zip(f(inputs[0]), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5, strict=True)
