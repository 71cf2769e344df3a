"""Shapes that a model computes stay symbolic, so one trace serves all sizes."""

import numpy as np
import pytest
from onnx_text import loaded

import pullback as pb

# Each body makes y from x, which is (b, n, 4).
PRELUDE = """(float[b, n, 4] x) => (y) <
    int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
    int64[1] two = {2}, int64[1] rest = {-1}, int64[1] far = {9223372036854775807},
    float half = {1.5}, int64[2] zeros = {0, 0}> {
        shape = Shape(x)
        n = Gather(shape, one)
        length = Unsqueeze(n, first)
        batch = Slice(shape, first, second)"""
CASES = {
    "heads": (
        "to = Concat<axis = 0>(batch, length, rest, two)  y = Reshape(x, to)",
        lambda x: x.reshape(*x.shape[:2], 2, 2),
    ),
    "product": (
        "count = ReduceProd(shape)  y = Reshape(x, count)",
        np.ravel,
    ),
    "expand": (
        """asked = Concat<axis = 0>(batch, rest)  rank = Shape(asked)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)  is_kept = Equal(asked, rest)
        to = Where(is_kept, ones, asked)  places = Range(zero, n, one)  y = Expand(places, to)""",
        lambda x: np.tile(np.arange(x.shape[1]), (len(x), 1)),
    ),
    "second half": (
        "middle = Div(length, two)  y = Slice(x, middle, far, second)",
        lambda x: x[:, x.shape[1] // 2 :],
    ),
    "from the end": (
        """back = Neg(length)  both = Concat<axis = 1>(x, x)  tail = Slice(both, back, far, second)
        y = Mul(tail, x)""",
        lambda x: x * x,
    ),
    "pad to even": (
        """odd = Mod(length, two)  pads = Concat<axis = 0>(zeros, zeros, odd, first)
        even = Pad(x, pads)  to = Concat<axis = 0>(batch, rest, two, two, two)
        y = Reshape(even, to)""",
        lambda x: np.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0)]).reshape(len(x), -1, 2, 2, 2),
    ),
    "through floats": (
        """real = Cast<to = 1>(length)  more = Mul(real, half)  whole = Floor(more)
        count = Cast<to = 7>(whole)  filled = ConstantOfShape(count)  y = Add(filled, real)""",
        lambda x: np.full(x.shape[1] * 3 // 2, x.shape[1]),
    ),
    "branch on a size": (
        """is_long = Greater(n, one)
        y = If(is_long) <then_branch = yes () => (z) {z = Flatten(x)},
                         else_branch = no () => (z) {z = Squeeze(x, second)}>""",
        lambda x: x.reshape(len(x), -1),
    ),
}


def inputs(*sizes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(b, n, 4)).astype(np.float32) for b, n in sizes]


@pytest.mark.parametrize("name", CASES)
def test_one_trace_serves_all_sizes(name):
    body, reference = CASES[name]
    model = loaded(f"{PRELUDE} {body}}}")
    jitted, compiled = pb.jit(model), pb.compile(model, *model.input_specs.values())
    for x in inputs((2, 6), (3, 8)):
        jitted(x)
    with pb.profile() as profile:
        for x in inputs((5, 7), (1, 12), (4, 3), (7, 7)):
            for f in (model, jitted, compiled):
                np.testing.assert_array_equal(f(x)[0], reference(x))
    assert profile.traces == 0
    (x,) = inputs((2, 1))
    for f in (jitted, compiled):
        np.testing.assert_array_equal(f(x)[0], reference(x))
    assert "count" not in str(pb.eval_shape(model, *model.input_specs.values()))


def test_eval_shape_gives_formulas():
    model = loaded(f"{PRELUDE} {CASES['product'][0]}}}")
    assert pb.eval_shape(model, **model.input_specs) == (pb.Spec(("4*b*n",), pb.float32),)


def test_a_backward_slice_starts_inside_the_axis():
    body = "back = Constant<value_ints = [-99]>()  y = Slice(x, back, back, second, rest)"
    model, (x,) = loaded(f"{PRELUDE} {body}}}"), inputs((2, 5))
    for f in (model, pb.compile(model, *model.input_specs.values())):
        np.testing.assert_array_equal(f(x)[0], x[:, :1])


def test_an_operator_that_is_a_function_body_keeps_sizes():
    model = loaded(
        """(float[b, n, 4] x, float[b, n, 1] angle) => (y) {
            cos = Cos(angle)
            sin = Sin(angle)
            y = RotaryEmbedding<num_heads = 2>(x, cos, sin)
        }""",
        opset=23,
    )
    compiled = pb.compile(model, *model.input_specs.values())
    with pb.profile() as profile:
        for x in inputs((2, 5), (3, 1)):
            turned = x.view(np.complex64) * np.exp(1j * x[..., :1])
            np.testing.assert_allclose(compiled(x, x[..., :1])[0], turned.view(x.dtype), atol=1e-6)
    assert profile.traces == 0


def test_sizes_with_different_names_may_agree():
    model = loaded("""(float[past] old, float[new] x, float["past + 1"] mask) => (y) {
        both = Concat<axis = 0>(old, x)
        y = Mul(both, mask)
    }""")
    compiled = pb.compile(model, *model.input_specs.values())
    for past, new, total in [(2, 1, 3), (0, 4, 4), (5, 2, 1)]:
        old, x, mask = (np.arange(2, 2 + n, dtype=np.float32) for n in (past, new, total))
        np.testing.assert_array_equal(compiled(old, x, mask)[0], np.append(old, x) * mask)
    with pytest.raises(ValueError, match="do not broadcast"):
        compiled(old, x, x)


def test_sizes_from_data():
    model = loaded("""(float[n] x, int64[2] to) => (y, best)
        <float zero = {0}, int64[1] two = {2}> {
            is_positive = Greater(x, zero)
            positive = Compress(x, is_positive)
            y = Reshape(positive, to)
            best, places = TopK(positive, two)
        }""")
    jitted, x = pb.jit(model), np.float32([1, -2, 3, 4, -5, 6])
    for to in ([2, 2], [-1, 1], [0, 1]):
        y, best = jitted(x, np.int64(to))
        np.testing.assert_array_equal(y, x[x > 0].reshape(to[0] or 4, to[1]))
        assert best.tolist() == [6, 4]
    with pytest.raises(ValueError, match="must agree"):
        jitted(x, np.int64([3, 1]))[0].tolist()


def test_traced_axes_are_refused_clearly():
    model = loaded("(float[n] x, int64[1] axes) => (y) {y = Unsqueeze(x, axes)}")
    x, axes = np.float32([1, 2]), np.int64([1])
    assert pb.jit(lambda x: model(x, axes))(x)[0].shape == (2, 1)
    with pytest.raises(TypeError, match="has to be known"):
        pb.jit(model)(x, axes)


@pytest.mark.parametrize("wraps", [False, True])
def test_sizes_that_depend_on_data_compile_for_all_lengths_at_once(wraps):
    model = loaded("(float[b, n] x) => (y) { at = NonZero(x)  y = Add(at, at) }")
    f = pb.jit((lambda x: model(x[None] * 2)) if wraps else model)
    rows = [np.arange(n, dtype=np.float32) % 3 for n in (7, 12, 20)]
    f(rows[0] if wraps else rows[0][None])
    with pb.profile() as profile:
        for x in rows:
            (y,) = f(x if wraps else x[None])
            np.testing.assert_array_equal(y, 2 * np.array(np.nonzero(x[None])))
    assert profile.traces == 0
