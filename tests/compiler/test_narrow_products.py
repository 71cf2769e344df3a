"""Products of narrow integers, and products with a quantised matrix."""

import gc

import numpy as np
import pytest

import pullback as pb
from pullback._runtime.cpu.host import host
from pullback._support import memory
from pullback.nn._blocks import Blocks, Codes

RNG = np.random.default_rng(0)


def draw_integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return RNG.choice(np.array([limits.min, limits.max, 0, 1, 77], dtype), shape)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "types", [("uint8", "int8"), ("int8", "uint8"), ("int16", "uint8"), ("int16", "int16")]
)
def test_integer_products_are_exact_and_wrap_as_numpys(types, transposed):
    def f(a, b):
        return a.astype("int32") @ (b.T if transposed else b).astype("int32") + 1

    jitted = pb.jit(f)
    for rows, depth, columns in [(37, 129, 53), (6, 1031, 200), (70, 2, 17), (128, 384, 96)]:
        a = draw_integers(types[0], rows, depth)
        b = draw_integers(types[1], *((columns, depth) if transposed else (depth, columns)))
        np.testing.assert_array_equal(jitted(a, b), f(a, b))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("outlier", [64, -64, 65, -65, 127, -128])
def test_one_large_byte_among_small_ones_does_not_saturate(outlier, transposed):
    def f(a, b):
        return a.astype("int32") @ (b.mT if transposed else b).astype("int32")

    jitted = pb.jit(f)
    for rows, depth, columns in [(37, 130, 53), (13, 2051, 300), (70, 18, 17), (40, 384, 700)]:
        a = np.full((2, rows, depth), 255, "u1") - RNG.integers(0, 2, (rows, 1), "u1")
        for step, column in (0, 0), (depth - 1, columns - 1), RNG.integers((depth, columns)):
            b = RNG.integers(-64, 65, (2, depth, columns), "i1")
            b[1, :, column] = 64 * np.sign(outlier)
            b[1, step, column] = outlier
            b = b.mT.copy() if transposed else b
            np.testing.assert_array_equal(jitted(a, b), f(a, b))


def test_a_scale_that_is_computed_joins_the_epilogue():
    def f(x, w, gain, variance):
        return (x.clip(-1, 1) @ w) * (gain / variance**0.5) - w.sum(0)

    given = [RNG.random(shape, "f") + 1 for shape in [(96, 64), (64, 80), 80, 80]]
    np.testing.assert_allclose(pb.jit(f)(*given), f(*given), 1e-4, 1e-4)
    last = pb.explain(f, *map(pb.asarray, given)).loops[-1]
    assert "reduce" in last and "subtract" in last


def draw_blocks(width, blocks, size, bits, has_offset):
    """With the matrix that they stand for."""
    codes = RNG.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (width, blocks, size), np.int8)
    scale, offset = RNG.normal(size=(2, width, blocks)).astype("f")
    matrix = (codes * scale[..., None] + has_offset * offset[..., None]).reshape(width, -1)
    given = Codes(codes, scale, offset if has_offset else None, matrix.shape, bits)
    return Blocks(given, None), matrix.astype("d")


def draw_inputs(*shape):
    """Rounding a block of these to 8 bits changes nothing."""
    x = RNG.integers(-127, 128, shape).astype("f")
    x[..., ::8] = RNG.choice([-127, 127], x[..., ::8].shape)
    return x


def assert_near(found, x, matrix):
    error = np.abs(np.asarray(found) - x.astype("d") @ matrix.T)
    assert (error <= 3e-5 * np.abs(x).max(-1, keepdims=True) * np.abs(matrix).sum(1)).all()


@pytest.mark.parametrize("integers", [True, False])
@pytest.mark.parametrize(
    ("size", "bits", "has_offset"), [(32, 8, False), (32, 4, True), (16, 4, False), (8, 8, True)]
)
def test_quantised_products_at_any_size(size, bits, has_offset, integers, monkeypatch):
    if not integers:
        monkeypatch.setattr(host(), "machine", host().machine._replace(integer_dots=""))
    for width, blocks in [(16, 1), (53 + integers, 3), (400 + integers, 19)]:
        layer, matrix = draw_blocks(width, blocks, size, bits, has_offset)
        np.testing.assert_allclose(layer(), matrix, 1e-6, 1e-6)
        f = pb.compile(layer.multiply, pb.Spec(("rows", blocks * size)))
        x = draw_inputs(131, blocks * size) * 10.0 ** RNG.integers(-20, 20, (131, 1))
        whole = np.asarray(f(x := x.astype("f")))
        assert_near(whole, x, matrix)
        for rows in (0, 1, 3, 4, 5, 6, 13, 14):
            np.testing.assert_array_equal(f(x[:rows]), whole[:rows])


@pytest.mark.parametrize("bits", [4, 8])
def test_scales_in_half_precision_round_no_weight(bits, tier):
    codes = RNG.integers(-7, 8, (70, 5, 32), np.int8)
    scale = (RNG.normal(size=(70, 5)) * 10.0 ** RNG.integers(-7, 4, (70, 1))).astype("f2")
    matrix = (codes * scale[..., None].astype("d")).reshape(70, -1)
    layer = Blocks(Codes(codes, scale, None, matrix.shape, bits, widens=True), None)
    assert layer().dtype == pb.float32 and layer.scale.dtype == pb.float16
    np.testing.assert_array_equal(layer(), matrix)
    for rows in (1, 13):
        assert_near(layer.multiply(pb.asarray(x := draw_inputs(rows, 160))), x, matrix)


def test_weights_that_share_a_slab_stay_apart_and_free_it():
    made = [draw_blocks(700 + at, 30, 32, 8, True) for at in range(30)]
    made[3][0].scale[...] *= 2
    for at, (layer, matrix) in enumerate(made):
        assert np.allclose(layer(), matrix, 1e-6, 1e-6) == (at != 3)
    assert np.shares_memory(memory._slab.pages(), layer.codes._node.value)
    del made, layer
    gc.collect()
    assert memory._slab.pages() is None


def test_a_row_that_is_not_finite_stays_so_and_alone(tier):
    layer, matrix = draw_blocks(32, 2, 32, 8, False)
    x = RNG.normal(size=(7, 64)).astype("f")
    x[1, 5], x[2, 40], x[3], x[4] = np.nan, np.inf, 0, 1e-42
    y = np.asarray(layer.multiply(pb.asarray(x)))
    assert not np.isfinite(y[1:3]).any() and not y[3].any() and np.abs(y[4]).max() < 1e-36
    assert_near(y[[0, 5, 6]], x[[0, 5, 6]], matrix)


def test_transformations_of_a_quantised_product(tier):
    layer, matrix = draw_blocks(32, 2, 32, 4, True)
    x, along = draw_inputs(2, 3, 5, 64)
    assert_near(pb.vmap(layer.multiply)(x), x, matrix)
    assert_near(pb.jvp(layer.multiply, (x,), (along,))[1], along, matrix)
    slope = pb.grad(lambda x: pb.sum(layer.multiply(x)))(pb.asarray(x))
    np.testing.assert_allclose(slope, np.broadcast_to(matrix.sum(0), x.shape), 1e-4, 1e-4)
    other, second = draw_blocks(32, 2, 32, 4, True)
    both = pb.tree.map(lambda *xs: pb.stack(xs), layer, other)
    assert_near(pb.vmap(Blocks.multiply)(both, x[:2])[1], x[1], second)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_greatest_sums_and_the_rounding_of_inputs(bits):
    codes = np.repeat(np.int8([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]), 8 * 32).reshape(16, 1, 32)
    layer = Blocks(Codes(codes, np.ones((16, 1), "f"), None, (16, 32), bits), None)
    signs = 1 - 2 * (np.arange(32) >> np.arange(6)[:, None] & 1)
    x, f = np.vstack([signs, -signs]).astype("f"), pb.jit(layer.multiply)
    assert_near(f(x), x, matrix := codes[:, 0].astype("d"))
    x = RNG.normal(size=x.shape).astype("f")
    half_step = np.abs(x).max(1, keepdims=True) / (2 ** (2 * bits) - 2)
    assert (np.abs(np.asarray(f(x)) - x @ matrix.T) <= half_step * np.abs(matrix).sum(1)).all()


@pytest.mark.parametrize("width", [400, 53])
def test_looking_up_rows_does_not_form_the_matrix(width):
    layer, matrix = draw_blocks(width, 3, 32, 4, True)
    rows = np.array([0, width - 1, 17, 15, -1])
    np.testing.assert_allclose(pb.jit(lambda at: layer()[at])(rows), matrix[rows], 1e-6, 1e-6)
    loops = pb.explain(lambda at: layer()[at], pb.asarray(rows)).loops
    assert all(x.startswith(("for i0 < 5", "for i0 < 8:")) for x in loops), loops
    x = RNG.normal(size=(6, 5, width))
    places = RNG.integers(-x.size, x.size, 9)
    f = pb.jit(lambda x, at: (x * 2).transpose(2, 0, 1).reshape(-1)[at])
    np.testing.assert_array_equal(f(x, places), (x * 2).transpose(2, 0, 1).reshape(-1)[places])
