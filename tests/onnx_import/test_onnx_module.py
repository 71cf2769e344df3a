"""Loading, calling and training a model."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_text import loaded, parsed

import pullback as pb
from pullback import nn, optim

LAYER = """(float[n, 2] x, float[n] shift) => (float[n, 3] y, float total)
    <float[2, 3] w = {1, -2, 3, 4, 5, -6}, float[3] b = {1, 0, -1}, int64[1] last = {1}> {
        product = Gemm(x, w, b)
        column = Unsqueeze(shift, last)
        y = Add(product, column)
        total = ReduceSum<keepdims = 0>(y)
    }"""
W, B = np.float32([[1, -2, 3], [4, 5, -6]]), np.float32([1, 0, -1])
X, SHIFT = np.float32([[1, 2], [3, 4]]), np.float32([10, 20])
Y = X @ W + B + SHIFT[:, None]


def test_inputs_come_in_order_or_by_name():
    model = loaded(LAYER)
    assert isinstance(model, nn.Module)
    assert model.output_names == ["y", "total"]
    for f in (model, pb.jit(model)):
        for results in (f(X, SHIFT), f(shift=SHIFT, x=pb.asarray(X)), f(X, shift=[10, 20])):
            assert type(results) is tuple
            np.testing.assert_array_equal(results[0], Y, strict=True)


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit])
@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X,), {}, TypeError, "missing: shift"),
        ((X, SHIFT, X), {}, TypeError, "too many"),
        ((X, SHIFT), {"z": X}, TypeError, "no such input: z"),
        ((X, SHIFT), {"x": X}, TypeError, "twice: x"),
        ((X, None), {}, TypeError, "'shift' must be an array"),
        ((X.astype(float), SHIFT), {}, TypeError, "'x' must be float32, not float64"),
        ((X[0], SHIFT), {}, ValueError, r"'x' has the shape \(2,\), but .* \('n', 2\)"),
        ((X[:, :1], SHIFT), {}, ValueError, r"'x' has the shape \(2, 1\)"),
        ((X, SHIFT[:1]), {}, ValueError, "n is 2 in 'x'"),
    ],
)
def test_a_call_must_fit_the_declared_inputs(transform, args, kwargs, error, message):
    model = transform(loaded(LAYER))
    model(X, SHIFT)
    with pytest.raises(error, match=message):
        model(*args, **kwargs)


def test_an_initializer_that_is_an_input_is_a_default():
    model = loaded("(float[2] w, float[2] x) => (float[2] y) <float[2] w = {2, 3}> {y = Sub(x, w)}")
    assert list(model.input_specs) == ["x"]
    assert model(SHIFT)[0].tolist() == [8, 17]
    assert model(SHIFT, w=X[0])[0].tolist() == model(X[0], SHIFT)[0].tolist() == [9, 18]


def test_transformations():
    model = loaded(LAYER)
    grads = pb.jit(pb.grad(lambda m: m(X, SHIFT)[1]))(model)
    np.testing.assert_array_equal(grads.w, X.T @ np.ones((2, 3)))
    np.testing.assert_array_equal(grads.b, [2, 2, 2])
    slope = pb.grad(lambda x: model(x, SHIFT)[1])(pb.asarray(X))
    np.testing.assert_array_equal(slope, [W.sum(1)] * 2)
    batched = pb.vmap(model, in_axes=(0, None))(np.stack([X, 0 * X]), SHIFT)[0]
    np.testing.assert_array_equal(batched, [Y, Y - X @ W])


def test_a_setting_has_no_derivative():
    model = loaded("""(float[1, 2] x, float[2] scales) => (float[1, n] y) {
        y = Resize<mode = "linear">(x, "", scales)
    }""")

    def total(x, scales):
        return pb.sum(model(x, scales)[0])

    x, scales = pb.ones((1, 2)), pb.asarray([1.0, 2.0])
    assert pb.grad(total)(x, scales).tolist() == [[2, 2]]
    with pytest.raises(TypeError, match="no derivative"):
        pb.grad(total, 1)(x, scales)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    onnx.save(parsed(LAYER), tmp_path / "layer.onnx")
    np.testing.assert_array_equal(pb.onnx.load("~/layer.onnx")(X, SHIFT)[0], Y)


def test_training_and_saving(tmp_path):
    model = loaded(LAYER)
    optimizer, untrained = optim.SGD(model, lr=0.5), copy.deepcopy(model)
    pb.jit(lambda: optimizer.step(pb.grad(lambda m: m(X, SHIFT)[1])(model)))()
    np.testing.assert_array_equal(model.b, B - 1)
    np.testing.assert_array_equal(untrained.b, B)
    pb.save(tmp_path / "weights.safetensors", model.state_dict())
    untrained.load_state_dict(pb.load(tmp_path / "weights.safetensors"))
    for other in (untrained, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other(X, SHIFT)[0], model(X, SHIFT)[0])


def test_only_weights_are_trained():
    model = loaded("""(float[1, 1, 2] x) => (float[1, 1, 4] y) <
        float[1] gain = {2}, float[1] bias = {1}, float[1] mean = {3}, float[1] variance = {4},
        float[3] half = {0.5, 0.5, 1}, float[3] two = {2, 2, 2}, float epsilon = {0.25},
        float[1] step = {0.5}, int8[1] stored = {4}, float[1] power = {2}, float[1] mask = {1},
        float[1] forward = {1}> {
            alias = Identity(variance)
            a = BatchNormalization(x, gain, bias, mean, alias)
            scales = Mul(half, two)
            b = Resize(a, "", scales)
            c = DequantizeLinear(stored, step)
            d = Pow(b, power)
            e = Sum(d, c, epsilon, forward)
            test = Cast<to = 9>(mask)
            y = Where(test, e, b)
        }""")
    assert [name for name, _ in model.named_parameters()] == ["gain", "bias", "forward_"]
    assert "mean" in dict(model.named_buffers())
    result = pb.jit(model)(np.float32([[[3, 5]]]))[0]
    np.testing.assert_allclose(result, [[[4.25, 4.25, 12.25, 12.25]]], rtol=1e-5)


def test_assigning_to_an_output_changes_no_weight():
    model = loaded("() => (float[2] y) <float[2] w = {2, 3}> {y = Identity(w)}")
    model()[0][0] = 7
    assert model()[0].tolist() == [2, 3]


def test_all_that_is_unsupported_is_listed():
    proto = parsed("""(float[2] x, bool test, string[1] text) => (float[2] y) {
        a = local.Mystery(x)
        b = local.Mystery(a)
        c = Pad<mode = "spiral">(b, x)
        d = Relu<leak = 0.5>(c)
        words = StringNormalizer(text)
        y = If(test) <then_branch = yes () => (float[2] z) {z = Inner(d)},
                      else_branch = no () => (float[2] z) {z = Identity(d)}>
    }""")
    with pytest.raises(NotImplementedError) as caught:
        pb.onnx.load(proto)
    assert str(caught.value).splitlines()[1:] == [
        "- mode='spiral' in Pad",
        "- the attribute leak of Relu",
        "- the element type string",
        "- the operator Inner",
        "- the operator StringNormalizer",
        "- the operator local.Mystery (2 times)",
    ]


@pytest.mark.parametrize(("opset", "message"), [(6, "Add in opset 6"), (99, "opset 99")])
def test_opsets_that_are_refused(opset, message):
    with pytest.raises(NotImplementedError, match=message):
        loaded("(float[2] x) => (float[2] y) {y = Add(x, x)}", opset)


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Add(x, z)", "uses 'z' before"), ("y = Add(x)", "lacks B"), ("y = Cast(x)", "lacks to")],
)
def test_a_broken_graph_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        loaded(f"(float[2] x) => (float[2] y) {{{body}}}")


def test_an_error_names_its_node():
    model = loaded("(float[n, m] x) => (float[n, m] y) {[square] y = MatMul(x, x)}")
    with pytest.raises(ValueError, match=r"inner sizes differ.*\n.*the MatMul node 'square'"):
        model(W)


def test_files(tmp_path):
    data, path = parsed(LAYER).SerializeToString(), tmp_path / "model.onnx"
    path.write_bytes(data)
    for source in (path, str(path), data):
        np.testing.assert_array_equal(pb.onnx.load(source)(X, SHIFT)[0], Y)
    for damaged in (b"", b"version https://git-lfs", data[:-30]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is not an ONNX model"):
            pb.onnx.load(path)
    with pytest.raises(FileNotFoundError):
        pb.onnx.load(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="not int"):
        pb.onnx.load(3)


def test_an_axis_out_of_bounds_names_its_node():
    model = loaded("(float[2, 2] x) => (float[2, 2] y) { y = Softmax<axis = 2>(x) }")
    with pytest.raises(np.exceptions.AxisError, match="in the Softmax node"):
        model(X)


def test_external_data(tmp_path):
    proto, path, data = parsed(LAYER), tmp_path / "model.onnx", tmp_path / "weights"
    for x in proto.graph.initializer:
        x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x), x.name))
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_array_equal(pb.onnx.load(path)(X, SHIFT)[0], Y)
    with pytest.raises(ValueError, match="Pass the path"):
        pb.onnx.load(path.read_bytes())
    blob = data.rename(tmp_path / "blob")
    with pytest.raises(FileNotFoundError, match="'weights'"):
        pb.onnx.load(path)
    if sys.platform != "win32":  # as in Hugging Face's cache
        data.symlink_to(blob)
        np.testing.assert_array_equal(pb.onnx.load(path)(X, SHIFT)[0], Y)
    data.write_bytes(b"short")
    with pytest.raises(ValueError, match="too short"):
        pb.onnx.load(path)
    proto.graph.initializer[0].external_data[0].value = "../weights"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        pb.onnx.load(path)


def test_an_empty_tensor_in_external_data(tmp_path):
    proto = parsed("() => (float[2, 3] y) { y = Concat<axis = 0>(none, w) }")
    proto.graph.initializer.extend(map(numpy_helper.from_array, (W[:0], W), ("none", "w")))
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(pb.onnx.load(path)()[0], W)


def test_sparse_and_narrow_initializers():
    proto = parsed("""() => (float[2, 2] y) <float step = {0.5}> {
        turned = Transpose(packed)
        wide = DequantizeLinear(turned, step)
        y = Add(wide, sparse)
    }""")
    packed = np.array([[-8, 7], [1, 2]]).astype(ml_dtypes.int4)
    proto.graph.initializer.append(numpy_helper.from_array(packed, "packed"))
    parts = np.float32([10]), np.int64([[1, 0]])
    sparse = helper.make_sparse_tensor(
        *(numpy_helper.from_array(x, "sparse") for x in parts), [2, 2]
    )
    proto.graph.sparse_initializer.append(sparse)
    assert pb.onnx.load(proto)()[0].tolist() == [[-4, 0.5], [13.5, 1]]


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "float6_e3m2fn"]
)
def test_narrow_floats_round_as_ml_dtypes_does(name, tier):
    dtype = np.dtype(getattr(ml_dtypes, name))
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[::8].astype(np.float32)
    x = x[~np.isnan(x)]
    code = helper.np_dtype_to_tensor_dtype(dtype)
    model = loaded(f"(float[n] x) => (y) {{y = Cast<to = {code}, saturate = 0>(x)}}", 28)
    np.testing.assert_array_equal(model(x)[0], x.astype(dtype).astype(np.float32))


def test_functions_take_attributes():
    model = loaded("""(float[2] x) => (float[2] y) <float[2] w = {1, 1}> {
            a = local.Twice<slope = 0.5>(x, w)
            y = local.Twice(a, w)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope: float = 3.0> (x, w) => (y) {
            a = local.Once<leak: float = @slope>(x)
            b = local.Once<leak: float = @slope>(a)
            y = Mul(b, w)
        }
        <domain: "local", opset_import: ["": 21]>
        Once <leak> (x) => (y) {y = LeakyRelu<alpha: float = @leak>(x)}""")
    assert model(np.float32([-4, 4]))[0].tolist() == [-9, 4]
    assert list(model.state_dict()) == ["w"]


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ValueError, match="calls itself"):
        loaded("""(float x) => (float y) {y = local.F(x)}
            <domain: "local", opset_import: ["local": 1]> F (x) => (y) {y = local.F(x)}""")


def test_random_operators():
    text = """(float[n] x) => (normal, uniform, coins, dropped, picks)
        <float ratio = {0.25}, bool on = {1}, float[1, 2] logits = {0, 1.0986123}> {
            normal = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x)
            uniform = RandomUniform<shape = [4000], low = 1.0, high = 2.0, seed = 2.0>()
            coins = Bernoulli<seed = 3.0>(x)
            dropped = Dropout<seed = 4>(x, ratio, on)
            picks = Multinomial<sample_size = 4000, seed = 5.0>(logits)
        }"""
    x, model = np.full(4000, 0.3, np.float32), pb.jit(loaded(text))
    first = list(map(np.asarray, model(x)))
    np.testing.assert_allclose([y.mean() for y in first], [3, 1.5, 0.3, 0.3, 0.75], rtol=0.08)
    np.testing.assert_allclose([first[0].std(), first[3].max()], [2, 0.4], rtol=0.05)
    for draw, second, again in zip(first, model(x), loaded(text)(x), strict=True):
        assert not np.array_equal(draw, second)
        np.testing.assert_allclose(draw, again, atol=1e-5)


def test_backend():
    backend, node = pb.onnx.backend, helper.make_node("Softmax", ["x"], ["y"], axis=0)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:0")
    np.testing.assert_array_equal(backend.run_model(parsed(LAYER), [X, SHIFT])["y"], Y)
    np.testing.assert_array_equal(
        backend.prepare(parsed(LAYER)).run({"x": X, "shift": SHIFT})[0], Y
    )
    assert backend.run_node(node, [0 * X])[0].tolist() == [[0.5, 0.5]] * 2
    assert backend.run_node(node, [0 * X], opset_version=11)[0].tolist() == [[0.25, 0.25]] * 2


def test_without_the_extra():
    code = (
        "import sys; sys.modules['onnx'] = None; import pullback as pb; pb.onnx.load('model.onnx')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[onnx]"' in done.stderr.splitlines()[-1]


def test_corners_that_the_specification_settles():
    def run(text, x, opset=21):
        return loaded(text, opset)(x)[0].tolist()

    largest = float(np.finfo(np.float32).max)
    clip = "(float[2] x) => (float[2] y) { y = Clip(x) }"
    assert run(clip, np.float32([-np.inf, np.inf])) == [-largest, largest]
    pool = """(float[1, 1, 5] x) => (float[1, 1, n] y) {
        y = MaxPool <auto_pad = "VALID", ceil_mode = 1, kernel_shape = [2], strides = [2]> (x) }"""
    assert run(pool, np.float32([[[1, 2, 3, 4, 5]]])) == [[[2, 4]]]
    hot = """(int64[2] x) => (float[2, 2] y) <int64 n = {2}, float[2] v = {0, 1}> {
        y = OneHot(x, n, v) }"""
    assert run(hot, np.array([-1, 0]), 10) == [[0, 0], [1, 0]]
    assert run(hot, np.array([-1, 0]), 11) == [[0, 1], [1, 0]]
    spread = """(float[1, 1, 2] x) => (float[1, 1, 6] y) <float[1, 1, 1] w = {1}> {
        y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [3]> (x, w) }"""
    assert run(spread, np.float32([[[1, 2]]])) == [[[0, 1, 0, 0, 2, 0]]]  # both pads are -1


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_dequantised_int4_is_an_ordinary_float(domain):
    codes = np.array([-8, 7]).astype(ml_dtypes.int4)
    proto = parsed("""(float[2] x) => (float[2] y) <float scale = {0.5}> {
        w = DequantizeLinear(codes, scale)
        y = CastLike(x, w)
    }""")
    proto.graph.initializer.append(numpy_helper.from_array(codes, "codes"))
    proto.graph.node[0].domain = domain
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert pb.onnx.load(proto)(np.float32([0.25, 100]))[0].tolist() == [0.25, 100]
